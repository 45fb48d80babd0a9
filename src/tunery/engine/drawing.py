"""Holds the engine's rules for trials that draw parameters with `tn.suggest`.

While a trial may still draw, the space may still grow. So the sweep waits where it would otherwise
call the space used up.
"""

import math

from tunery.engine.proposals import NoProposal, Proposal
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.errors import nearest
from tunery.model.hints import GIVEN, VARIANT, request_of
from tunery.model.trials import TrialState

_WAIT_FOR_FIRST_DRAW = 10.0
"""Seconds that idle workers wait for the first draw. After that, trials draw all at random."""


class DrawRules:
    """Checks each draw, and decides what a lack of new configs means."""

    def __init__(self, sweep_state: SweepState) -> None:
        self.deadline = math.inf
        """When the searcher is to be asked again, even if nothing has happened."""
        self._sweep_state = sweep_state
        self._changes = 0
        self._asked_at: int | None = None

    @property
    def is_growing(self) -> bool:
        """True if the searcher chooses values for parameters that trials draw."""
        search = self._sweep_state.spec.search
        return bool(self._sweep_state.discovery.names) and search.follows_draws

    @property
    def _is_open(self) -> bool:
        declared = self._sweep_state.opened.spec
        return declared.omits_space and not declared.paths

    def may_grow_after(self, fact: facts.Fact) -> bool:
        """Take note of an applied fact. Return True if a space that was used up may not be now."""
        if type(fact) not in (facts.Drawn, facts.Ended) or not (self.is_growing or self._is_open):
            return False
        self._changes += 1
        return True

    def why_refused(self, drawn: facts.Drawn) -> str | None:
        """Return why the sweep can't go on after this draw, or None if it can."""
        discovery, search = self._sweep_state.discovery, self._sweep_state.spec.search
        if not (search.follows_draws or discovery.declares(drawn.name)):
            return (
                f"trial {drawn.trial} asked tn.suggest for {drawn.name!r}, but the search "
                f"{search.name} knows only the parameters in `space`. Declare it there, or use "
                "another search"
            )
        return discovery.conflict(drawn.name, drawn.domain)

    def is_news(self, drawn: facts.Drawn) -> bool:
        """Return False for a draw that an earlier attempt, or the trial's source, has made."""
        trial = self._sweep_state.trial(drawn.trial)
        known = self._sweep_state.discovery.names.get(drawn.name)
        is_repeat = drawn.name in trial.drawn and trial.config[drawn.name] == drawn.value
        return not is_repeat or (known is not None and not known.is_current)

    def review(self, proposal: Proposal | NoProposal, now: float) -> Proposal | NoProposal | None:
        """Return what to make of the searcher's answer, or None to ask it again."""
        if self._asked_at is None:
            self._asked_at = self._changes
        if proposal is NoProposal.NOT_YET:
            return proposal
        is_outdated, self._asked_at = self._asked_at != self._changes, None
        if proposal is not NoProposal.USED_UP or not (self.is_growing or self._is_open):
            return proposal
        if is_outdated:
            return None
        sweep_state = self._sweep_state
        running = sweep_state.running.values()
        has_reports = any(trial.metrics for trial in running)
        if self._is_open and not (sweep_state.discovery.is_explored or has_reports):
            began = min((trial.launched_at for trial in running), default=-math.inf)
            self.deadline = began + _WAIT_FOR_FIRST_DRAW
            if now < self.deadline - 1e-6:
                return NoProposal.NOT_YET
            return Proposal(request_of({}, {VARIANT: len(sweep_state.trials)}), "search")
        return NoProposal.NOT_YET if any(not trial.metrics for trial in running) else proposal


def warning_of_unused(trial: TrialState) -> facts.Warned | None:
    """Return a warning if a completed trial never asked for a value that the user gave it."""
    given = trial.hints.get(GIVEN, ()) if trial.status == "completed" else ()
    if trial.source or trial.origin == "repeat":
        return None
    if (name := next((name for name in given if name not in trial.config), None)) is None:
        return None
    hint = f" Did you mean {match!r}?" if (match := nearest(name, trial.drawn)) else ""
    return facts.Warned(
        f"Trial {trial.id} was given a value for {name!r}, but never asked tn.suggest for it.{hint}"
    )
