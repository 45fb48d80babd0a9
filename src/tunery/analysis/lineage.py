"""The configs that a trial's weights were trained with, back through its ancestors."""

from collections.abc import Sequence

from tunery.model.seeds import seed_of_child
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.values import Json


def schedule_of(
    trial: TrialState, trials: Sequence[TrialState], with_seeds: bool = False
) -> list[dict[str, Json]]:
    """Return `{"step", "config"}` entries from step 0 up. Each config holds after its step.

    `with_seeds` adds to each child's entry the `seed` from which its steps drew.
    """
    entries: list[dict[str, Json]] = []
    while True:
        # A child that lost its parent's checkpoint started over, and owes it nothing.
        start = 0 if None in trial.starts else trial.inherited
        if not entries or start < entries[0]["step"]:
            entries.insert(0, {"step": start, "config": trial.config})
            if with_seeds and start:
                entries[0]["seed"] = seed_of_child(trial.seed, trial.id, start)
        if trial.parent is None or not start:
            return entries
        trial = trials[trial.parent - 1]


def replayed_seed(spec: Spec, trial: TrialState) -> int | None:
    """Return the seed that a replayed schedule gives for the steps after the trial's, if any."""
    if spec.scheduler.name != "replay" or trial.origin != "scheduler":
        return None
    schedule = spec.scheduler.arguments["schedule"]
    return next((entry.get("seed") for entry in schedule if entry["step"] == trial.step), None)
