"""How a sweep's trials came out: which are the best, why others failed, and what was saved."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunery.engine.standings import contenders, standings
from tunery.model.ranking import losses, rank_key, rank_tier, scaled_steps, winner
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.numerics.front import non_dominated


def best_trials(trials: Iterable[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """Return at most `count` trials: the winner, then the completed, then the furthest trained.

    The finalists of a confirmation come first, as copies with the scores of their fresh runs.
    """
    return standings(trials, spec, count)


def best_trial(trials: Iterable[TrialState], spec: Spec) -> TrialState | None:
    """Return the winner, or None if no trial has a score."""
    return next(iter(best_trials(trials, spec, 1)), None)


def baseline_trial(trials: Sequence[TrialState], spec: Spec) -> TrialState | None:
    """Return the trial of the first config in `initial`, or None if there is none.

    Under `repeats`, its runs are pooled as one.
    """
    if not spec.has_baseline:
        return None
    own = (trial for trial in trials if trial.origin in ("initial", "repeat"))
    runs = [trial for trial in own if spec.is_baseline(trial.config)]
    return next(iter(contenders(runs, spec)), runs[0] if runs else None)


def pareto_trials(trials: Iterable[TrialState], spec: Spec) -> list[TrialState]:
    """Return the Pareto front of the trials that went as far as the winner, by first objective."""
    scored = [trial for trial in contenders(trials, spec) if None not in trial.others]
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
    """Return at most `count` trials of a front, evenly spread from end to end."""
    if len(front) <= count:
        return front
    return [front[round(index * (len(front) - 1) / max(1, count - 1))] for index in range(count)]


def promising_rival(
    trials: Iterable[TrialState], best: TrialState, spec: Spec
) -> TrialState | None:
    """Return the unfinished trial with the best score if that beats `best`, or else None."""
    if (objective := spec.objective) is None:
        return None
    scored = contenders(trials, spec)
    unfinished = (trial for trial in scored if trial.status not in ("completed", "failed"))
    rival = min(unfinished, key=lambda trial: objective.loss(trial.score), default=None)
    return rival if rival and objective.loss(rival.score) < objective.loss(best.score) else None


class FailureGroup(NamedTuple):
    """The ids of the trials that failed for the same cause."""

    reason: str
    """The reason of the first trial."""
    trials: list[int]


def group_failures(trials: Iterable[TrialState]) -> list[FailureGroup]:
    """Group the failed trials by their cause, the most common first."""
    groups: dict[str, FailureGroup] = {}
    for trial in trials:
        if trial.status == "failed":
            group = groups.setdefault(failure_key(trial.reason), FailureGroup(trial.reason, []))
            group.trials.append(trial.id)
    return sorted(groups.values(), key=lambda cause: -len(cause.trials))


def failure_key(reason: str) -> str:
    """Return the reason with its figures masked, except a line number or an exit status."""
    return re.sub(r"(?<!\.py:)(?<!status )\b(0x[0-9a-f]+|\d[\d.e+-]*)", "#", reason)


class Savings(NamedTuple):
    """The steps that early stopping saved."""

    full: float
    """The steps of the longest completed trial, which may be fewer than `max_steps`."""
    ran: float
    """The steps that the trials ran."""
    would: float
    """The steps that they would have run with no early stopping."""


def savings_of(trials: Sequence[TrialState], spec: Spec) -> Savings | None:
    """Return the savings, or None if no trial was stopped early or none shows the full length."""
    trials = [trial for trial in trials if trial.source is None]
    completed = [trial for trial in trials if trial.status == "completed"]
    # One that was stopped before its first step was never judged.
    cut = [trial for trial in trials if trial.status in ("stopped", "paused") and trial.step]
    full = max((trial.step for trial in completed), default=0)
    is_population = any(trial.parent for trial in trials)
    has_length = spec.max_steps or spec.learns_length
    if not (full and cut and has_length) or spec.scheduler.name == "fifo" or is_population:
        return None
    ran = sum(trial.step for trial in (*completed, *cut))
    furthest = max(scaled_steps(trial, spec) for trial in completed)
    ends = (furthest * (trial.max_steps or 1) / (spec.max_steps or 1) for trial in cut)
    saved = sum(max(0, round(end) - trial.step) for end, trial in zip(ends, cut, strict=True))
    return Savings(full, ran, ran + saved)
