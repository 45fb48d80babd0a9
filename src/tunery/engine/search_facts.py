"""Selects the facts that the searcher and the scheduler observe. Neither sees a rerun's facts."""

from msgspec.structs import replace

from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.facts import Fact
from tunery.model.trials import TrialState


def trial_of(fact: Fact, sweep_state: SweepState) -> TrialState | None:
    """Return the trial that an applied fact is about, or None if it is about the whole sweep."""
    id: int | None = getattr(fact, "trial", None)
    return sweep_state.trials[id - 1] if id else None


def for_searcher(fact: Fact, sweep_state: SweepState) -> Fact | None:
    """Return a fact as the searcher is to see it, or None if it is not to.

    An edit of the space looks like the start of a run, at which the space may change too.
    """
    if trial := trial_of(fact, sweep_state):
        return None if trial.source else fact
    if type(fact) is facts.Edited:
        return replace(sweep_state.opened, spec=fact.spec, time=fact.time)
    return fact


def for_scheduler(fact: Fact, sweep_state: SweepState, stage: int) -> Fact | None:
    """Return a fact as the scheduler of `stage` is to see it, or None if it is not to.

    A scheduler's rungs follow from `max_steps`. So after that was raised, it sees a sweep that
    began then, and that has only the trials which are still to come. It never sees imported
    trials.
    """
    if trial := trial_of(fact, sweep_state):
        is_own = trial.source is None and trial.origin != "imported"
        return fact if is_own and trial.stage == stage and type(fact) is not facts.Drawn else None
    if sweep_state.spec.target.is_unknown:
        return None
    if not ((stage or sweep_state.imported) and isinstance(fact, facts.Opened | facts.Amended)):
        return fact
    if sweep_state.spec.stage != stage:
        return None
    earlier = sum(
        (t.stage < stage or t.origin == "imported") and not (t.source or t.parent)
        for t in sweep_state.trials
    )
    trials, expected = (
        None if count is None else max(count - earlier, 0)
        for count in (sweep_state.spec.trials, sweep_state.spec.expected)
    )
    if isinstance(fact, facts.Amended):
        return replace(fact, trials=trials, expected=expected)
    return replace(fact, spec=replace(fact.spec, trials=trials, expected=expected))
