"""Ranks trials and picks the best one. Under `repeats`, it ranks configs by their mean.

Results, displays and checkpoint retention all use it, so that they agree on the winner.
"""

import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tunery.model.spec import Objective, Spec
from tunery.model.trends import CLEAR_SHARE, Trend
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Step


def losses(trial: TrialState, spec: Spec) -> tuple[float, ...]:
    """Return the trial's loss on each objective. It is infinite where there is no score."""
    return tuple(map(Objective.loss, spec.objectives, trial.scores))


def scaled_steps(trial: TrialState, spec: Spec) -> Step:
    """Return how far the trial went, on one scale for trials of all lengths."""
    return spec.scaled(trial.step, trial.max_steps)


def rank_tier(trial: TrialState, spec: Spec) -> tuple[bool, float, int]:
    """Return the part of a trial's rank that counts before its score, which may be luck.

    Lower is better. A trial that failed or has no score is last. Then it is better to have trained
    further, and then to be the mean of more runs.
    """
    is_out = trial.status == "failed" or (trial.score is None and bool(spec.objectives))
    is_complete = spec.score == "best" or trial.status == "completed"
    runs = min(len(trial.pooled), spec.repeats) or 1
    return is_out, -math.inf if is_complete else -scaled_steps(trial, spec), -runs


def rank_key(trial: TrialState, spec: Spec) -> tuple[float, ...]:
    """Return a sort key that puts the best trial first. Later objectives break ties."""
    return *rank_tier(trial, spec), *losses(trial, spec), trial.id


def winner(first: TrialState, trials: Sequence[TrialState], spec: Spec) -> TrialState:
    """Return the best of `trials`. That is `first`, the best by rank, unless one overtakes it."""
    while rivals := _overtakers(first, trials, spec):
        first = min(rivals, key=partial(rank_key, spec=spec))
    return first


def _overtakers(trial: TrialState, trials: Sequence[TrialState], spec: Spec) -> list[TrialState]:
    """Return the trials that should win instead of `trial`, although it ranks higher."""
    if spec.objective is None:
        return []
    loss = spec.objective.loss
    trial_loss = loss(trial.score)
    rivals = [
        other
        for other in trials
        if loss(other.score) < trial_loss and overtakes(other, trial, spec)
    ]
    if rivals and has_collapsed(trial, spec) and any(_is_sound(other, spec) for other in trials):
        # The winner also beats that sound trial, and one lucky value is not enough for that.
        trial_steps = scaled_steps(trial, spec)
        return [
            other
            for other in rivals
            if _lasting_loss(other) < trial_loss or scaled_steps(other, spec) >= trial_steps
        ]
    return rivals


def overtakes(rival: TrialState, trial: TrialState, spec: Spec) -> bool:
    """Return True if `rival` wins by its better score, although `trial` ranks higher.

    That happens when having completed, or having gone further, is no sign of a good training.
    """
    if spec.score != "last" or not spec.objective or rival.status == "failed":
        return False
    loss = spec.objective.loss(trial.score)
    if spec.objective.loss(rival.score) >= loss:
        return False
    if trial.score is None or has_collapsed(trial, spec):
        return True
    if len(rival.pooled) < min(len(trial.pooled), spec.repeats):
        return False
    trial_steps, rival_steps = scaled_steps(trial, spec), scaled_steps(rival, spec)
    is_short = trial.status == "completed" and trial_steps < (spec.max_steps or 0)
    if rival_steps > trial_steps or (is_short and rival_steps == trial_steps):
        return True
    trend = trial.trend or Trend(trial.step, loss)
    margin = max(trend.noise, CLEAR_SHARE * abs(loss))
    return (is_short or trend.has_stalled(loss)) and _lasting_loss(rival) < loss - margin


def has_collapsed(trial: TrialState, spec: Spec) -> bool:
    """Return True if the trial's score is far worse than its own best value."""
    if spec.score != "last" or not spec.objective or trial.trend is None:
        return False
    # What a function returns may be its best value, or be on another scale than its reports.
    return trial.trend.has_collapsed(min(trial.trend.last, spec.objective.loss(trial.score)))


def _is_sound(trial: TrialState, spec: Spec) -> bool:
    """Return True if the trial completed with a score, and neither collapsed nor stalled."""
    if trial.status != "completed" or trial.score is None or has_collapsed(trial, spec):
        return False
    return not (trial.trend and trial.trend.has_stalled(trial.trend.last))


def _lasting_loss(trial: TrialState) -> float:
    """Return the worse of the trial's last two losses. One value alone may be luck."""
    trend = trial.trend
    return max(trend.last, trend.previous) if trend and trend.count else math.inf


def is_proven(trial: TrialState, spec: Spec) -> bool:
    """Return True if the trial is in the top tier, and has a score on every objective."""
    return rank_tier(trial, spec) == (False, -math.inf, -spec.repeats) and None not in trial.scores


def have_all_run(runs: Sequence[TrialState], spec: Spec) -> bool:
    """Return True if a config has all of its `repeats`, and each has ended or was released."""
    return len(runs) >= spec.repeats and all(run.status in ENDED or run.released for run in runs)


def pool_repeats(runs: Sequence[TrialState], spec: Spec) -> TrialState:
    """Return one trial that represents all the runs of a config.

    It is a copy of the first of the runs that went furthest, with the mean scores of those runs.
    """
    if spec.repeats == 1:
        return runs[0]
    # A run with NaN on a later objective counts as little as one with NaN on the first.
    tiers = [(*rank_tier(run, spec), None in run.others) for run in runs]
    top = min(tiers)
    counted = tuple(run for run, tier in zip(runs, tiers, strict=True) if tier == top)
    score, *others = map(_mean, zip(*(run.scores for run in counted), strict=True))
    return replace(counted[0], score=score, others=tuple(others), pooled=counted)


def _mean(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return math.fsum(score / len(known) for score in known) if len(known) == len(scores) else None
