"""How a sweep's trials came out: which are the best, why others failed, and what was saved."""

import re
from collections.abc import Hashable, Iterable, Sequence
from heapq import nsmallest
from typing import NamedTuple

from tunery.model.ranking import losses, pool_repeats, rank_key, rank_tier, scaled_steps, winner
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.values import config_key
from tunery.numerics.front import non_dominated


def best_trials(trials: Iterable[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """Return the winner, and then the completed, and then those that went furthest."""
    contenders = list(_contenders(trials, spec))
    ranked = nsmallest(count, _shortlist(contenders, spec, count), key=lambda t: rank_key(t, spec))
    if not ranked:
        return []
    best = winner(ranked[0], contenders, spec)
    return [best, *(trial for trial in ranked if trial is not best)][:count]


def _shortlist(contenders: list[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """Drops those that `count` completed ones beat outright, as a standing is slow to work out."""
    if spec.objective is None or spec.repeats > 1:
        return contenders
    loss = spec.objective.loss
    least = nsmallest(count, [loss(t.score) for t in contenders if t.status == "completed"])
    if len(least) < count or not least:
        return contenders
    return [trial for trial in contenders if loss(trial.score) <= least[-1]]


def best_trial(trials: Iterable[TrialState], spec: Spec) -> TrialState | None:
    return next(iter(best_trials(trials, spec, 1)), None)


def pareto_trials(trials: Iterable[TrialState], spec: Spec) -> list[TrialState]:
    """Those that no other which went as far dominates, in order of the first objective."""
    scored = [trial for trial in _contenders(trials, spec) if None not in trial.others]
    if not scored:
        return []
    best = winner(min(scored, key=lambda trial: rank_key(trial, spec)), scored, spec)
    lowest, least = rank_tier(best, spec), losses(best, spec)
    # One that is ahead of the winner in its score, but did not overtake, is no rival.
    rivals = [t for t in scored if rank_tier(t, spec) <= lowest and losses(t, spec) >= least]
    points = [losses(trial, spec) for trial in rivals]
    front = non_dominated(points)
    members = (trial for trial, point in zip(rivals, points, strict=True) if point in front)
    return sorted(members, key=lambda trial: (*losses(trial, spec), trial is not best, trial.id))


def spread_over_front(front: list[TrialState], count: int) -> list[TrialState]:
    """At most `count` of a front, from end to end."""
    if len(front) <= count:
        return front
    return [front[round(place * (len(front) - 1) / max(1, count - 1))] for place in range(count)]


def promising_rival(
    trials: Iterable[TrialState], best: TrialState, spec: Spec
) -> TrialState | None:
    """The unfinished trial with the best score, if that beats the best trial's."""
    if (objective := spec.objective) is None:
        return None
    contenders = _contenders(trials, spec)
    unfinished = (trial for trial in contenders if trial.status not in ("completed", "failed"))
    rival = min(unfinished, key=lambda trial: objective.loss(trial.score), default=None)
    return rival if rival and objective.loss(rival.score) < objective.loss(best.score) else None


def _contenders(trials: Iterable[TrialState], spec: Spec) -> Iterable[TrialState]:
    scored = (trial for trial in trials if trial.score is not None)
    if spec.repeats == 1:
        return scored
    by_config: dict[Hashable, list[TrialState]] = {}
    for trial in scored:
        by_config.setdefault(config_key(trial.config), []).append(trial)
    return (pool_repeats(runs, spec) for runs in by_config.values())


class FailureGroup(NamedTuple):
    reason: str
    """That of the first trial."""
    trials: list[int]


def group_failures(trials: Iterable[TrialState]) -> list[FailureGroup]:
    """The most common first."""
    groups: dict[str, FailureGroup] = {}
    for trial in trials:
        if trial.status == "failed":
            group = groups.setdefault(failure_key(trial.reason), FailureGroup(trial.reason, []))
            group.trials.append(trial.id)
    return sorted(groups.values(), key=lambda cause: -len(cause.trials))


def failure_key(reason: str) -> str:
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
    furthest = max(scaled_steps(trial, spec) for trial in completed)
    ends = (furthest * (trial.max_steps or spec.max_steps) / spec.max_steps for trial in cut)
    saved = sum(max(0, round(end) - trial.step) for end, trial in zip(ends, cut, strict=True))
    return Savings(full, ran, ran + saved)
