"""Failures, grouped by cause."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunery.model.spec import Spec
from tunery.model.standings import reach
from tunery.model.trials import TrialState


class Cause(NamedTuple):
    reason: str
    """That of the first trial."""
    trials: list[int]


def causes(trials: Iterable[TrialState]) -> list[Cause]:
    """The most common first."""
    groups: dict[str, Cause] = {}
    for trial in trials:
        if trial.status == "failed":
            group = groups.setdefault(cause_of(trial.reason), Cause(trial.reason, []))
            group.trials.append(trial.id)
    return sorted(groups.values(), key=lambda cause: -len(cause.trials))


def cause_of(reason: str) -> str:
    """The same for reasons that differ only in figures, other than a line or an exit status."""
    return re.sub(r"(?<!\.py:)(?<!status )\b(0x[0-9a-f]+|\d[\d.e+-]*)", "#", reason)


class Savings(NamedTuple):
    """In steps, against what the completed trials took, which may be fewer than `max_steps`."""

    full: float
    ran: float
    would: float


def savings_of(trials: Sequence[TrialState], spec: Spec) -> Savings | None:
    """None where the scheduler has stopped nothing early, or no trial shows the full length."""
    completed = [trial for trial in trials if trial.status == "completed"]
    # One that was stopped before its first step was never judged.
    cut = [trial for trial in trials if trial.status in ("stopped", "paused") and trial.step]
    full = max((trial.step for trial in completed), default=0)
    is_bred = any(trial.parent for trial in trials)
    if not (full and cut and spec.max_steps) or spec.scheduler.name == "fifo" or is_bred:
        return None
    ran = sum(trial.step for trial in (*completed, *cut))
    furthest = max(reach(trial, spec) for trial in completed)
    ends = (furthest * (trial.max_steps or spec.max_steps) / spec.max_steps for trial in cut)
    saved = sum(max(0, round(end) - trial.step) for end, trial in zip(ends, cut, strict=True))
    return Savings(full, ran, ran + saved)
