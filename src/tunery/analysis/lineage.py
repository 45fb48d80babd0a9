"""The configs that a trial's weights were trained with, back through its ancestors."""

from collections.abc import Sequence

from tunery.model.trials import TrialState
from tunery.model.values import Config, Json, Step


def schedule_of(trial: TrialState, trials: Sequence[TrialState]) -> list[dict[str, Json]]:
    """`{"step", "config"}` entries from step 0 up. Each config holds after its step."""
    entries: list[tuple[Step, Config]] = []
    while True:
        # A child that lost its parent's checkpoint started over, and owes it nothing.
        start = 0 if None in trial.starts else trial.inherited
        if not entries or start < entries[-1][0]:
            entries.append((start, trial.config))
        if trial.parent is None or not start:
            return [{"step": step, "config": config} for step, config in reversed(entries)]
        trial = trials[trial.parent - 1]
