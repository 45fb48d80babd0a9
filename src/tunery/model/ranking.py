"""How trials compare, and under `repeats` how configs do."""

import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tunery.model.spec import Objective, Spec
from tunery.model.trends import CLEAR_SHARE, Trend
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Step


def losses(trial: TrialState, spec: Spec) -> tuple[float, ...]:
    """One for each objective, infinite where it has no score."""
    return tuple(map(Objective.loss, spec.objectives, trial.scores))


def scaled_steps(trial: TrialState, spec: Spec) -> Step:
    """Return how far the trial went, on one scale for trials of all lengths."""
    return spec.scaled(trial.step, trial.max_steps)


def rank_tier(trial: TrialState, spec: Spec) -> tuple[bool, float, int]:
    """What counts before a score, which may be luck: getting further, and in more runs."""
    is_out = trial.status == "failed" or (trial.score is None and bool(spec.objectives))
    is_through = spec.score == "best" or trial.status == "completed"
    runs = min(len(trial.pooled), spec.repeats) or 1
    return is_out, -math.inf if is_through else -scaled_steps(trial, spec), -runs


def rank_key(trial: TrialState, spec: Spec) -> tuple[float, ...]:
    """Orders trials, best first. Later objectives settle ties."""
    return *rank_tier(trial, spec), *losses(trial, spec), trial.id


def winner(first: TrialState, trials: Sequence[TrialState], spec: Spec) -> TrialState:
    """Return the best of `trials`: `first`, which has the best standing, unless it is overtaken."""
    while rivals := _overtakers(first, trials, spec):
        first = min(rivals, key=partial(rank_key, spec=spec))
    return first


def _overtakers(trial: TrialState, trials: Sequence[TrialState], spec: Spec) -> list[TrialState]:
    if spec.objective is None:
        return []
    loss = spec.objective.loss
    own = loss(trial.score)
    rivals = [each for each in trials if loss(each.score) < own and overtakes(each, trial, spec)]
    if rivals and has_collapsed(trial, spec) and any(_is_sound(each, spec) for each in trials):
        # The winner also beats that sound trial, and one lucky value is not enough for that.
        far = scaled_steps(trial, spec)
        return [
            each for each in rivals if _lasting_loss(each) < own or scaled_steps(each, spec) >= far
        ]
    return rivals


def overtakes(rival: TrialState, trial: TrialState, spec: Spec) -> bool:
    """Tell whether a better score counts for `rival`, although `trial` has the better standing.

    It does where being completed, or having gone further, is no sign of a good training.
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
    own, rivals = scaled_steps(trial, spec), scaled_steps(rival, spec)
    is_short = trial.status == "completed" and own < (spec.max_steps or 0)
    if rivals > own or (is_short and rivals == own):
        return True
    trend = trial.trend or Trend(trial.step, loss)
    margin = max(trend.noise, CLEAR_SHARE * abs(loss))
    return (is_short or trend.has_stalled(loss)) and _lasting_loss(rival) < loss - margin


def has_collapsed(trial: TrialState, spec: Spec) -> bool:
    """Tell whether the trial's score is far worse than its own best value."""
    if spec.score != "last" or not spec.objective or trial.trend is None:
        return False
    # What a function returns may be its best value, or be on another scale than its reports.
    return trial.trend.has_collapsed(min(trial.trend.last, spec.objective.loss(trial.score)))


def _is_sound(trial: TrialState, spec: Spec) -> bool:
    if trial.status != "completed" or trial.score is None or has_collapsed(trial, spec):
        return False
    return not (trial.trend and trial.trend.has_stalled(trial.trend.last))


def _lasting_loss(trial: TrialState) -> float:
    """Return the worse of the trial's last two losses. One value alone may be luck."""
    trend = trial.trend
    return max(trend.last, trend.previous) if trend and trend.count else math.inf


def is_proven(trial: TrialState, spec: Spec) -> bool:
    """Whether it is in the top tier, with a score on every objective."""
    return rank_tier(trial, spec) == (False, -math.inf, -spec.repeats) and None not in trial.scores


def have_all_run(runs: Sequence[TrialState], spec: Spec) -> bool:
    return len(runs) >= spec.repeats and all(run.status in ENDED or run.released for run in runs)


def pool_repeats(runs: Sequence[TrialState], spec: Spec) -> TrialState:
    """A config as one trial: the first of the runs that went furthest, with their mean scores."""
    if spec.repeats == 1:
        return runs[0]
    # A run with NaN on a later objective counts as little as one with NaN on the first.
    tiers = [(*rank_tier(run, spec), None in run.others) for run in runs]
    top = min(tiers)
    counted = tuple(run for run, each in zip(runs, tiers, strict=True) if each == top)
    score, *others = map(_mean, zip(*(run.scores for run in counted), strict=True))
    return replace(counted[0], score=score, others=tuple(others), pooled=counted)


def _mean(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return math.fsum(score / len(known) for score in known) if len(known) == len(scores) else None
