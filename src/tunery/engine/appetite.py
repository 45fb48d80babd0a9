"""How much more room a sweep could use, for whoever asks for hosts or shares out replicas."""

import math
from contextlib import suppress
from random import Random

from tunery.engine.sweep_state import SweepState
from tunery.engine.view import SweepView
from tunery.model.decisions import Create, Run
from tunery.model.interfaces import Scheduler

_ENDLESS = 1_000_000


def startable(scheduler: Scheduler, sweep_state: SweepState, view: SweepView) -> int:
    """About how many more trials would start if there were room.

    Paused trials and a budget don't tell: they may be waiting for a rung to fill. So the scheduler
    is asked what it would do, which changes nothing.
    """
    roomy = view.with_room()
    decision = None
    with suppress(Exception):  # The scheduler's error is for when it is asked in earnest.
        decision = scheduler.decide(roomy, Random(0))
    if not isinstance(decision, Create | Run):
        return 0
    unmade = (
        (sweep_state.spec.expected or math.inf) - sweep_state.originals if roomy.can_create else 0
    )
    return int(
        min(len(sweep_state.unstarted) + sweep_state.counts["paused"] + max(unmade, 0), _ENDLESS)
    )
