"""Which trial is the best."""

from collections.abc import Iterable
from heapq import nsmallest

from tunery.model.spec import Spec
from tunery.model.trials import TrialState, standing


def leaders(trials: Iterable[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """The completed come first, then those that went furthest, so never a lucky early stop."""
    scored = (trial for trial in trials if trial.score is not None)
    return nsmallest(count, scored, key=lambda trial: standing(trial, spec.objective, spec.score))


def best_of(trials: Iterable[TrialState], spec: Spec) -> TrialState | None:
    return next(iter(leaders(trials, spec, 1)), None)


def promising_rival(
    trials: Iterable[TrialState], best: TrialState, spec: Spec
) -> TrialState | None:
    """The unfinished trial with the best score, if that beats the best trial's."""
    if (objective := spec.objective) is None:
        return None
    unfinished = (trial for trial in trials if trial.status not in ("completed", "failed"))
    rival = min(unfinished, key=lambda trial: objective.loss(trial.score), default=None)
    return rival if rival and objective.loss(rival.score) < objective.loss(best.score) else None
