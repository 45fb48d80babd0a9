"""Starts a sweep in this process."""

import os
import re
from datetime import datetime
from typing import TYPE_CHECKING

from tunery.model import layout
from tunery.targets.preparation import prepare_target

if TYPE_CHECKING:
    from tunery.runtime.live_sweep import LiveSweep
    from tunery.runtime.plan import Plan


def start_sweep(target: object, plan: "Plan") -> "LiveSweep":
    from tunery.results.opening import absolute
    from tunery.runtime.live_sweep import LiveSweep

    prepared = prepare_target(target, plan)
    return LiveSweep(plan, prepared, absolute(plan.options.path or dated_path(prepared.name)))


def dated_path(target: str) -> str:
    name = re.sub(r"\W+", "", re.split("[:.]", target.removesuffix(".py"))[-1]) or "sweep"
    return f"{layout.RUNS}/{name}-{datetime.now():%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
