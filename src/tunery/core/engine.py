"""The engine: events and the scheduler's decisions go in, facts come out.

It owns concurrency, retries and budgets, so that no scheduler can get them wrong. The facts are
also the instructions: the controller commits them, and then does what they say.
"""

import math
from collections.abc import Callable, Iterable
from random import Random

from tunery.core.endings import Exit, judge, obey
from tunery.core.ledger import Ledger
from tunery.core.proposals import Proposal, Proposer
from tunery.core.retention import Retention
from tunery.core.slots import Slots
from tunery.model import facts
from tunery.model.configs import flatten
from tunery.model.decisions import Create, Decision, Run, Stop, Suspend
from tunery.model.errors import InputError, SweepError
from tunery.model.facts import Fact
from tunery.model.interfaces import Scheduler, Searcher
from tunery.model.resources import Demand, Request
from tunery.model.seeds import derive_seed
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted
from tunery.model.values import Config, Metrics, Step

STOP_GRACE = 5.0
"""Seconds for a stopped trial to run its `finally` blocks."""
PAUSE_GRACE = 3600.0
"""Seconds for a paused trial to write its checkpoint, which may be very large."""


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        searcher: Searcher,
        slots: Slots,
        demand: Demand,
        code: Callable[[], str],
    ) -> None:
        self.ledger = Ledger()
        self.now = 0.0
        self._scheduler = scheduler
        self._proposer = Proposer(searcher)
        self._retention = Retention(self.ledger)
        self._slots = slots
        self._demand = demand
        self._code = code
        self._rng = Random(0)
        self._fresh: list[Fact] = []
        self._closing: facts.Closed | None = None

    # Recovery

    def observe(self, fact: Fact) -> None:
        self.ledger.apply(fact)
        self._scheduler.observe(fact)
        self._proposer.observe(fact)

    def open(self, opened: facts.Opened, retry_failed: bool, lost: Iterable[str]) -> None:
        """Takes over from the recorded facts. `lost` are checkpoints that are no longer there."""
        self.now = self.ledger.time
        self._record(opened)
        self._rng.seed(derive_seed(opened.spec.seed, "scheduler", opened.epoch))
        lost = set(lost)
        for trial in self.ledger.trials:
            is_retried = retry_failed and trial.status == "failed"
            for checkpoint in trial.held:
                if is_retried or checkpoint.path in lost:
                    self._record(facts.Discarded(trial.id, checkpoint.path))
            if is_retried:
                self._record(facts.Reopened(trial.id))
            elif trial.status == "running":
                self._record(obey(trial))
            self._review(trial)

    def take_facts(self) -> list[Fact]:
        fresh, self._fresh = self._fresh, []
        return fresh

    # News of running attempts

    def report(self, trial: TrialState, step: Step, metrics: Metrics, resumable: bool) -> None:
        if trial.halt and trial.halt.outcome == "stopped":
            return
        self._record(facts.Reported(trial.id, trial.attempts, step, metrics))
        if trial.until is None or step < trial.until or trial.id in self.ledger.waiting:
            return
        spec = self.ledger.spec
        is_judged = spec.objective is None or spec.objective.metric in metrics
        is_paused = trial.halt and trial.halt.outcome == "paused"
        if is_judged and not is_paused and step < (spec.max_steps or math.inf):
            self._record(facts.Reached(trial.id, step, trial.score, resumable))
            self._consult()

    def save(self, trial: TrialState, step: Step, path: str, size: int, best: bool) -> None:
        self._record(facts.Saved(trial.id, step, path, size, best))
        self._review(trial)

    def note(self, trial: TrialState, values: Metrics) -> None:
        self._record(facts.Noted(trial.id, values))

    def end(self, trial: TrialState, exit: Exit) -> None:
        objective = self.ledger.spec.objective
        has_reported = objective.metric in trial.metrics if objective else trial.metrics
        if exit.result and not has_reported:
            self._record(facts.Reported(trial.id, trial.attempts, trial.step or 1, exit.result))
            exit = exit._replace(result=None)
        assert trial.allocation is not None
        self._slots.give_back(trial.allocation)
        self._settle(trial, judge(trial, exit, self.ledger.spec))

    # Requests from the user

    def add_trial(self, config: Config) -> TrialState:
        return self._create(Proposal(config, "added"))

    def stop_trial(self, trial: TrialState, reason: str) -> None:
        if trial.status == "running":
            self._record(facts.Halted(trial.id, "stopped", reason, STOP_GRACE))
        elif trial.status not in ENDED:
            self._settle(trial, facts.Ended(trial.id, "stopped", reason))

    def wind_down(self, closing: facts.Closed, grace: float) -> None:
        """Starts nothing more, and gives running trials `grace` seconds to save and leave."""
        self._closing = self._closing or closing
        for trial in self.ledger.running.values():
            if trial.halt is None:
                self._record(facts.Halted(trial.id, "interrupted", self._closing.reason, grace))
            elif grace < trial.halt.grace:
                self._record(facts.Halted(trial.id, trial.halt.outcome, trial.halt.reason, grace))

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    # The scheduler's view

    @property
    def waiting(self) -> TrialState | None:
        return next(iter(self.ledger.waiting.values()), None)

    @property
    def unstarted(self) -> TrialState | None:
        return next(iter(self.ledger.unstarted.values()), None)

    @property
    def has_room(self) -> bool:
        return not (
            self._closing or self.ledger.queued or self._slots.shortfall(self._demand.least)
        )

    @property
    def can_create(self) -> bool:
        budget = self.ledger.spec.trials
        has_budget = budget is None or len(self.ledger.trials) - self.ledger.children < budget
        return has_budget and not self._proposer.used_up

    # Deciding

    def advance(self) -> None:
        """Does all that can be done now, and closes the sweep if nothing is left."""
        self._launch_queued()
        self._consult()
        if not self.ledger.running:
            self._record(self._closing or facts.Closed(self._why_finished(), "finished"))

    def _consult(self) -> None:
        while True:
            if decision := self._scheduler.decide(self, self._rng):
                self._carry_out(decision)
            elif trial := self.waiting:
                # Left without an answer, it would hold its slot for ever.
                self._record(facts.Granted(trial.id, math.nextafter(trial.step, math.inf)))
            else:
                return

    def _carry_out(self, decision: Decision) -> None:
        if isinstance(decision, Create):
            self._create_for_scheduler(decision)
            return
        trial = self.ledger.trial(decision.trial)
        match decision:
            case Run() if trial.status not in ENDED and trial.id not in self.ledger.queued:
                self._record(facts.Granted(trial.id, decision.until, decision.save, decision.memo))
                self._launch_queued()
            case Suspend() if trial.id in self.ledger.waiting:
                self._record(facts.Halted(trial.id, "paused", decision.reason, PAUSE_GRACE))
            case Stop() if trial.status not in ENDED:
                self.stop_trial(trial, decision.reason)
            case _:
                raise SweepError(f"the scheduler asked for {decision}, but it is {trial.status}.")

    def _create_for_scheduler(self, decision: Create) -> None:
        if decision.parent is None and not self.can_create:
            raise SweepError("the scheduler asked for a trial, but `view.can_create` is false.")
        if decision.config is not None:
            self._create(Proposal(decision.config, "scheduler"), decision.parent, decision.reason)
        elif proposal := self._proposer.propose():
            self._create(proposal)

    def _create(self, proposal: Proposal, parent: int | None = None, why: str = "") -> TrialState:
        trial_id = len(self.ledger.trials) + 1
        seed = derive_seed(self.ledger.spec.seed, "trial", trial_id)
        config, origin, position = proposal
        self._record(facts.Created(trial_id, config, seed, origin, position, parent, why))
        return self.ledger.trial(trial_id)

    def _launch_queued(self) -> None:
        """In order of arrival, so that small trials can't starve a large one."""
        while self.ledger.queued and not self._closing:
            trial = next(iter(self.ledger.queued.values()))
            try:
                request = self._request(trial)
            except InputError as error:
                self._settle(trial, facts.Ended(trial.id, "failed", str(error)))
                continue
            if shortfall := self._slots.shortfall(request):
                if shortfall != trial.reason:
                    self._record(facts.Delayed(trial.id, shortfall))
                return
            allocation = self._slots.take(request)
            self._record(facts.Launched(trial.id, trial.attempts + 1, allocation, self._code()))

    def _request(self, trial: TrialState) -> Request:
        if not self._demand.varies:
            return self._demand.least
        request = self._demand.request(flatten(trial.config, self.ledger.paths))
        if excess := self._slots.excess(request):
            raise InputError(excess)
        return request

    # Ending

    def _settle(self, trial: TrialState, ended: facts.Ended) -> None:
        self._record(ended)
        self._review(trial)
        if trial.status == "failed" and self._first_trials_all_failed():
            first = counted(self.ledger.spec.abort_after, "trial")
            self.wind_down(facts.Closed(f"the first {first} failed", "aborted"), grace=0)

    def _first_trials_all_failed(self) -> bool:
        count = self.ledger.spec.abort_after
        first = self.ledger.trials[:count]
        if not 0 < count <= len(first) or self.ledger.counts["completed"]:
            return False
        return all(trial.status == "failed" for trial in first)

    def _why_finished(self) -> str:
        trials = counted(len(self.ledger.trials), "trial")
        if self._proposer.used_up:
            return f"the space is used up after {trials}"
        return f"the budget of {trials} is used"

    def _review(self, trial: TrialState) -> None:
        for discarded in self._retention.review(trial):
            self._record(discarded)

    def _record(self, fact: Fact) -> None:
        fact.time = self.now
        self._fresh.append(fact)
        self.observe(fact)
