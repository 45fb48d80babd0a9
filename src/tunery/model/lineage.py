"""Traces which configs a trial's model was trained with, through its parents and its sources."""

from collections.abc import Sequence

from tunery.model.trials import TrialState
from tunery.model.values import Step


def original_of(trial: TrialState, trials: Sequence[TrialState]) -> TrialState:
    """Return the trial of the search that a rerun trains again. Any other trial is its own."""
    while trial.source is not None:
        trial = trials[trial.source - 1]
    return trial


def ancestry_of(trial: TrialState, trials: Sequence[TrialState]) -> list[tuple[Step, TrialState]]:
    """Return the trials that trained this one's model in turn, each with the step it began after.

    Only a population's member has more than one. A rerun has those of its original.
    """
    trial = original_of(trial, trials)
    found: list[tuple[Step, TrialState]] = []
    while True:
        # A child that lost its parent's checkpoint started over, and owes it nothing.
        start = 0 if None in trial.starts else trial.inherited
        if not found or start < found[0][0]:
            found.insert(0, (start, trial))
        if trial.parent is None or not start:
            return found
        trial = trials[trial.parent - 1]
