"""Changes that the user made to a live sweep outlast its controller."""

from tunery.engine.sweep_state import SweepState
from tunery.model.facts import Amended
from tunery.model.spec import Spec


def carried_over(sweep_state: SweepState, new: Spec) -> Amended | None:
    """Each holds for as long as the sweep is run with the value that it overruled."""
    if not sweep_state.size:
        return None
    given, amended = sweep_state.opened.spec, sweep_state.spec
    is_same_budget = (new.trials, new.expected) == (given.trials, given.expected)
    budget = amended if is_same_budget else new
    workers = amended.workers if new.workers == given.workers else new.workers
    if (budget.trials, workers) == (new.trials, new.workers):
        return None
    return Amended(budget.trials, budget.expected, workers)
