"""The engine: events and the scheduler's decisions go in, facts come out.

It owns concurrency, retries and budgets, so that no scheduler can get them wrong. The facts are
also the instructions: the controller commits them, and then does what they say.
"""

import math
from collections.abc import Callable, Container
from contextlib import suppress
from random import Random

from tunery.engine.admission import Admission
from tunery.engine.allowances import BudgetEnforcer
from tunery.engine.endings import (
    AttemptExit,
    StepCaps,
    abort_if_all_failed,
    closed_by_error,
    ending_for_exit,
    ending_for_halt,
    final_score,
    why_finished,
)
from tunery.engine.proposals import NoProposal, Proposal, ProposalSource, Proposer
from tunery.engine.retention import Retention
from tunery.engine.slots import Slots
from tunery.engine.stop_rules import StopRules
from tunery.engine.sweep_state import SweepState, carried_over_amendment
from tunery.engine.view import SweepView, estimate_startable, why_invalid
from tunery.model import facts
from tunery.model.code import WRITTEN
from tunery.model.errors import InputError, SweepError
from tunery.model.facts import Fact
from tunery.model.interfaces import (
    Create,
    Decision,
    Release,
    Run,
    Scheduler,
    SearchAlgorithm,
    Stop,
    Suspend,
    Warn,
)
from tunery.model.resources import CapacityRequest, Demand
from tunery.model.seeds import derive_seed
from tunery.model.trials import ENDED, TrialState, next_report
from tunery.model.user_values import plain
from tunery.model.values import Config, Metrics, Step

STOP_GRACE = 5.0
"""Seconds for a stopped trial to run its `finally` blocks."""
SAVE_GRACE = 30.0
"""Seconds for an interrupted trial to reach its next report and save."""
_PAUSE_GRACE = 3600.0
"""Seconds for a trial that waits at a report to write its checkpoint, which may be very large."""


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        searcher: SearchAlgorithm,
        rules: StopRules,
        slots: Slots,
        demand: Demand,
        code: Callable[[], str],
    ) -> None:
        self.sweep_state = SweepState()
        self.now = 0.0
        self.scheduler = scheduler
        self.base_proposer = Proposer(searcher)
        self.proposer: ProposalSource = self.base_proposer
        self.retention = Retention(self.sweep_state)
        self._caps = StepCaps(self.sweep_state)
        self._rules = rules
        self._admission = Admission(self.sweep_state, slots, demand, code, self._startable)
        self.allocator = self._admission.allocator
        self._budget = BudgetEnforcer(self.sweep_state, demand.least)
        self._view = SweepView(
            self.sweep_state,
            self._has_room,
            self._admission.count_slots,
            lambda: self.now,
            self._budget.left,
        )
        self._rng = Random(0)
        self._fresh: list[Fact] = []
        self._closing: facts.Closed | None = None
        self._refusal: facts.Closed | None = None
        self._awaits_proposal = False
        self._overruled: set[int] = set()
        """The trials that the scheduler would have ended at a late report."""

    # Recovery

    def observe(self, fact: Fact) -> None:
        if type(fact) is facts.Opened:
            self.retention.reopen(fact.spec.keep)
        self.sweep_state.apply(fact)
        if type(fact) is facts.Timed or type(fact) is facts.Loaded:
            return
        self._rules.observe(fact, self.sweep_state)
        self._budget.observe(fact)
        if self.allocator:
            self.allocator.observe(fact)
        try:
            self.proposer.observe(fact)
        except Exception as error:
            self._refusal = self._refusal or closed_by_error(error, "the searcher")
        try:
            self.scheduler.observe(fact)
        except Exception as error:
            self._refusal = self._refusal or closed_by_error(error, "the scheduler")

    def open(
        self,
        opened: facts.Opened,
        retry_failed: bool,
        fits: Callable[[Config], bool],
        lost: Container[str],
    ) -> None:
        """Takes over. `fits` is for today's space, and `lost` are checkpoints that have gone."""
        self.now, self.base_proposer.fits = self.sweep_state.time, fits
        amended = carried_over_amendment(self.sweep_state, opened.spec)
        self._record(opened)
        if amended:
            self.amend(amended)
        for host in self._admission.slots.fixed:
            self._record(host)
        self._rng.seed(derive_seed(opened.spec.seed, "scheduler", opened.epoch))
        for trial in self.sweep_state.trials:
            is_retried = retry_failed and trial.status == "failed"
            may_run = is_retried or trial.status not in ENDED
            # A scheduler's own configs need never have been in the space.
            is_outdated = may_run and trial.origin != "scheduler" and not fits(trial.config)
            for checkpoint in trial.held:
                if (is_retried and not is_outdated) or checkpoint.path in lost:
                    self._record(facts.Discarded(trial.id, checkpoint.path))
            if trial.status == "running":
                self._inherit(trial)
            if is_outdated:
                self.stop_trial(Stop(trial.id, "its config is no longer in the space"))
            elif is_retried:
                self._record(facts.Reopened(trial.id))
            self._review(trial)

    def _inherit(self, trial: TrialState) -> None:
        """An attempt that the last controller left running went down with it."""
        self._record(final_score(ending_for_halt(trial), trial, self.sweep_state.spec))

    def take_facts(self) -> list[Fact]:
        fresh, self._fresh = self._fresh, []
        return fresh

    # News of running attempts

    def report(
        self,
        trial: TrialState,
        step: Step,
        metrics: Metrics,
        resumable: bool,
        loads: bool = True,
        is_late: bool = False,
    ) -> bool:
        """Record a report. Return True if the caller must tell the worker that it may go on.

        A late report is one that the program has already gone on from. The scheduler learns from
        it, but it can't end the trial.
        """
        if trial.halt and trial.halt.is_final:
            if is_late:  # The program ended by itself before it could be stopped.
                self._record(facts.Reported(trial.id, trial.attempts, step, metrics))
            return False
        self._record(facts.Reported(trial.id, trial.attempts, step, metrics))
        spec = self.sweep_state.spec
        is_granted = trial.until is None or trial.position < trial.until
        if is_granted and spec.budget is None and not (self._overruled or self._is_in_lockstep):
            return False  # Most reports end here, with nothing to decide.
        is_scored = spec.objective is None or spec.objective.metric in metrics
        is_paused = trial.halt and trial.halt.outcome == "paused"
        if not is_scored or is_paused or step >= (trial.max_steps or math.inf):
            return False
        if spec.budget is None:
            return self._judge(trial, resumable, loads, is_late)
        # At a ceiling the worker waits for the budget alone, and no grant will answer it.
        # On another clock than the step, it is covered for only one step at a time.
        is_covered = spec.clock == "step" and step < self._budget.ceiling(trial)
        if is_held := not (is_covered or self._is_due(trial)):
            self._budget.renew(trial)
        may_go_on = self._judge(trial, resumable, loads, is_late)
        return self._afford(trial) and (may_go_on or is_held)

    def _afford(self, trial: TrialState) -> bool:
        """Interrupt a trial that has used its part of the budget. Return True if it goes on."""
        if not self._budget.has_run_out(trial):
            return True
        self.interrupt(trial, self._budget.closing("trainings").reason, _PAUSE_GRACE)
        return False

    def _judge(self, trial: TrialState, resumable: bool, loads: bool, is_late: bool) -> bool:
        if is_late:
            self._judge_late(trial, resumable)
            return False
        self._overruled.discard(trial.id)
        if self._rules.watches_reports and self._apply_rules(trial):
            return False
        if not self._is_due(trial) or trial.id in self.sweep_state.waiting:
            self._check_clock(trial)
            return self._is_in_lockstep and not (resumable and loads and self._resize(trial))
        assert trial.until is not None
        progress = (trial.until, trial.position, trial.score)
        self._record(facts.Reached(trial.id, *progress, resumable, trial.others))
        self._consult()
        if resumable and loads:
            self._resize(trial)
        return False

    def _is_due(self, trial: TrialState) -> bool:
        """Tell whether the trial has used its grant, and may be judged."""
        if trial.until is None or trial.position < trial.until:
            return False
        return not self._is_protected(trial)

    def _is_protected(self, trial: TrialState) -> bool:
        """Tell whether `min_steps` keeps the trial from being stopped or paused."""
        spec = self.sweep_state.spec
        if spec.min_steps is None or trial.step >= spec.min_steps:
            return False
        has_reported = spec.objective is not None and spec.objective.metric in trial.metrics
        return not (has_reported and trial.score is None)

    def _judge_late(self, trial: TrialState, resumable: bool) -> None:
        """Consult the scheduler, but put off a stop or a pause until the trial's newest report."""
        if (
            not self._is_due(trial)
            or trial.id in self._overruled
            or trial.id in self.sweep_state.waiting
        ):
            return
        assert trial.until is not None
        progress = (trial.until, trial.position, trial.score)
        self._record(facts.Reached(trial.id, *progress, resumable, trial.others))
        self._consult(spared=trial)

    def _resize(self, trial: TrialState) -> bool:
        if self.allocator and not trial.halt:
            if halted := self.allocator.resize(trial, _PAUSE_GRACE):
                self._record(halted)
            self._refusal = self._refusal or self.allocator.refusal
        return trial.is_resizing

    def steps_granted(self, trial: TrialState) -> Step | None:
        """The step at which the trial's worker must next wait."""
        soonest = next_report(trial.step)
        if self._is_in_lockstep:
            return soonest
        due, ceiling = self.sweep_state.due_step(trial), self._budget.ceiling(trial)
        return max(ceiling, soonest) if ceiling < (due or math.inf) else due

    @property
    def _is_in_lockstep(self) -> bool:
        """Workers only count steps. Another clock, a rule or an allocator sees each report."""
        is_watched = self._rules.watches_reports or self.allocator is not None
        return is_watched or self.sweep_state.spec.clock != "step"

    def _apply_rules(self, trial: TrialState) -> bool:
        try:
            if stop := self._rules.for_trial(trial):
                self.stop_trial(stop, save=True)
        except Exception as error:
            self._refusal = self._refusal or closed_by_error(error, "the `stop` function")
            return True
        return stop is not None

    def _check_clock(self, trial: TrialState) -> None:
        clock = self.sweep_state.spec.clock
        if clock not in ("step", "time") and clock not in trial.metrics:
            text = f"A report lacks {clock!r}, the scheduler's `time_attr`, and so is not judged."
            if text not in self.sweep_state.warnings:
                self._record(facts.Warned(text))

    def save(self, saved: facts.Saved) -> None:
        self._record(saved)
        self._review(self.sweep_state.trial(saved.trial))

    def note_step_cap(self, trial: TrialState, steps: int) -> None:
        """Hears that `tn.steps(n)` will end the trial before `max_steps`."""
        if warning := self._caps.note(trial, steps):
            self._record(warning)

    def note(self, trial: TrialState, values: Metrics) -> None:
        self._record(facts.Noted(trial.id, values))

    def note_loaded_files(self, trial: TrialState, parts: dict[str, str]) -> None:
        """Records those of an attempt's files that the ledger doesn't have as they are."""
        known = self.sweep_state.code
        if news := {part: now for part, now in parts.items() if known.get(part, WRITTEN) != now}:
            self._record(facts.Loaded(trial.id, news))

    def record_span(self, timed: facts.Timed) -> None:
        self._record(timed)

    def end(self, trial: TrialState, exit: AttemptExit) -> None:
        objective = self.sweep_state.spec.objective
        has_reported = objective.metric in trial.metrics if objective else trial.metrics
        if exit.result and not has_reported:
            self._record(facts.Reported(trial.id, trial.attempts, trial.step or 1, exit.result))
            exit = exit._replace(result=None)
        if exit.kind == "lost" and trial.loaded:
            self._record(facts.Discarded(trial.id, trial.loaded.path))
            self._record(facts.Warned(f"Trial {trial.id} starts over: {exit.reason}."))
        assert trial.allocation is not None
        self._admission.slots.give_back(trial.allocation)
        self._overruled.discard(trial.id)
        self._settle(trial, ending_for_exit(trial, exit, self.sweep_state.spec))
        if exit.is_fatal and not self.sweep_state.counts["completed"]:
            self.begin_shutdown(
                facts.Closed(f"trial {trial.id} failed: {exit.reason}.", "refused"), 0
            )

    # Hosts

    def handle_event(self, event: facts.HostEvent) -> None:
        match event:
            case facts.Closed():
                self._refusal = self._refusal or event
                return
            case facts.Joined():
                self._admission.slots.join(event)
            case facts.Left():
                self._admission.slots.leave(event.host)
        self._record(event)

    def interrupt(self, trial: TrialState, reason: str, grace: float) -> None:
        """Has a running trial save, to go on elsewhere."""
        if trial.halt is None:
            self._record(facts.Halted(trial.id, "interrupted", reason, grace))

    def has_idle(self, count: int) -> bool:
        return self._admission.has_idle(count)

    def capacity_request(self) -> CapacityRequest:
        if self._closing or self._refusal:
            return CapacityRequest(0, self._admission.demand.least)
        return self._admission.capacity_request()

    def _startable(self) -> int:
        if not self._budget.has_room(self.now):
            return 0
        count = estimate_startable(self.scheduler, self.sweep_state, self._view)
        # Under fifo, each machine that is asked for would take a whole training.
        is_whole = self.sweep_state.spec.scheduler.name == "fifo"
        return math.ceil(min(count, self._view.left.trainings)) if is_whole else count

    # Requests from the user

    def add_trial(self, config: Config) -> TrialState:
        """With all of its `repeats`, since the budget doesn't hold an added trial back."""
        first = self._create(Proposal(config, "added"), Create())
        for _ in range(self.sweep_state.spec.repeats - 1):
            self._create(Proposal(config, "repeat"), Create())
        return first

    def amend(self, amended: facts.Amended) -> None:
        """With fewer workers, running trials finish their attempts."""
        self._record(amended)
        self._admission.slots.limit(amended.workers)

    def stop_trial(self, stop: Stop, save: bool = False) -> None:
        if why_invalid(stop, self.sweep_state, can_create=False):
            return
        trial, save = self.sweep_state.trial(stop.trial), save or stop.completed
        if trial.status == "running":
            grace = _PAUSE_GRACE if save else STOP_GRACE
            self._record(facts.Halted(trial.id, stop.outcome, stop.reason, grace, save))
        else:
            self._settle(trial, facts.Ended(trial.id, stop.outcome, stop.reason))

    def begin_shutdown(self, closing: facts.Closed, grace: float) -> None:
        """Starts nothing more, and gives running trials `grace` seconds to save and leave."""
        self._closing = self._closing or closing
        for trial in self.sweep_state.running.values():
            if (halt := trial.halt) is None:
                self._record(facts.Halted(trial.id, "interrupted", self._closing.reason, grace))
            elif grace < halt.grace:
                self._record(
                    facts.Halted(trial.id, halt.outcome, halt.reason, grace, halt.save, halt.memo)
                )

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    # Deciding

    def advance(self) -> None:
        """Does all that can be done now, and closes the sweep if nothing is left."""
        if not self._closing and (reason := self._rules.for_sweep()):
            self.begin_shutdown(facts.Closed(reason, "finished"), STOP_GRACE)
        self._keep_to_budget()
        self._launch_queued()
        self._consult()
        if self._refusal and not self._closing:
            self.begin_shutdown(self._refusal, STOP_GRACE)
        if not (self.sweep_state.running or self._closing) and (
            unit := self._budget.used_up(self.now)
        ):
            self._closing = self._budget.closing(unit)
        awaits_host = self._admission.slots.can_grow and self.sweep_state.queued
        may_go_on = not self._closing and (self._awaits_proposal or awaits_host)
        if not (self.sweep_state.running or may_go_on):
            self._close()

    def _keep_to_budget(self) -> None:
        """End the sweep if a limit of time has run out. Trainings are limited at each report."""
        if self._closing or self.sweep_state.spec.budget is None:
            return
        if (unit := self._budget.used_up(self.now)) and unit != "trainings":
            self._run_out(self._budget.closing(unit))

    def _run_out(self, closing: facts.Closed) -> None:
        self._closing = closing
        for trial in self.sweep_state.running.values():
            if not trial.is_at_end:
                self.interrupt(trial, closing.reason, SAVE_GRACE)

    @property
    def budget_deadline(self) -> float:
        """Return when the budget will run out, if nothing happens before."""
        return math.inf if self._closing else self.now + self._budget.seconds_to_go(self.now)

    def _has_room(self) -> bool:
        if self._closing or self.sweep_state.queued:
            return False
        return self._admission.has_room() and self._budget.has_room(self.now)

    def _consult(self, spared: TrialState | None = None) -> None:
        """Carry out the scheduler's decisions, except one that would end the `spared` trial.

        A `Create` that finds the searcher busy is dropped. The scheduler will say it again.
        """
        self._awaits_proposal = False
        try:
            while not (self._refusal or self._awaits_proposal):
                decision = self.scheduler.decide(self._view, self._rng)
                if spared and spared.id in self.sweep_state.waiting and _cuts(decision, spared):
                    self._overruled.add(spared.id)
                    decision = None
                if isinstance(decision, Stop) and self._is_too_early(decision):
                    decision = None
                if decision:
                    # A trial that a child takes the place of must end.
                    spared = None if isinstance(decision, Create) else spared
                    self._carry_out(decision)
                elif trial := self._view.waiting:
                    # Left without an answer, it would hold its slot for ever.
                    self._record(facts.Granted(trial.id, next_report(trial.position)))
                else:
                    return
        except Exception as error:
            self._refusal = closed_by_error(error, "the scheduler")

    def _is_too_early(self, stop: Stop) -> bool:
        """Tell whether a stop must wait for `min_steps`. The scheduler will ask for it again."""
        trial = self.sweep_state.running.get(stop.trial) if type(stop.trial) is int else None
        return trial is not None and self._is_protected(trial)

    def _carry_out(self, decision: Decision) -> None:
        can_create = isinstance(decision, Create) and self._view.can_create
        if cause := why_invalid(decision, self.sweep_state, can_create):
            raise SweepError(f"the scheduler asked for {decision!r}, but {cause}.")
        match decision:
            case Run(trial, until):
                config, memo = plain(decision.config), plain(decision.memo)
                if config is not None:
                    self._check_length(config, self.sweep_state.trial(trial))
                self._record(facts.Granted(trial, plain(until), decision.save, config, memo))
                self._review(self.sweep_state.trial(trial))
                self._launch_queued()
            case Create(None):
                self._create_proposed(decision)
            case Create(config):
                self._create(Proposal(plain(config), "scheduler"), decision)
            case Suspend(trial, reason):
                memo = plain(decision.memo)
                self._record(facts.Halted(trial, "paused", reason, _PAUSE_GRACE, memo=memo))
            case Stop():
                self.stop_trial(decision)
            case Release(trial):
                self._release(self.sweep_state.trial(trial))
            case Warn(text):
                self._record(facts.Warned(text))

    def _check_length(self, config: Config, source: TrialState) -> None:
        """Refuse a config that would go on from a trial of another length."""
        if (length := self._admission.length_of(config)) not in (None, source.max_steps):
            raise SweepError(
                f"the scheduler changed the config of trial {source.id} midway, so that "
                f"`max_steps` is {length} and not {source.max_steps}. Leave the parameters in "
                "`max_steps` as they are."
            )

    def _create_proposed(self, asked: Create) -> None:
        try:
            proposal = self.proposer.propose(asked.is_check)
        except Exception as error:
            self._refusal = closed_by_error(error, "the searcher")
            return
        self._awaits_proposal = proposal is NoProposal.NOT_YET
        self._view.is_used_up = proposal is NoProposal.USED_UP
        if isinstance(proposal, Proposal):
            self._create(proposal, asked)

    def _create(self, proposal: Proposal, asked: Create) -> TrialState:
        trial = len(self.sweep_state.trials) + 1
        seed = self.sweep_state.spec.seed_of(trial)
        config, origin, position = proposal
        lineage = (asked.parent, asked.reason, plain(asked.memo))
        if asked.parent is not None:
            self._check_length(config, self.sweep_state.trial(asked.parent))
        length = None
        with suppress(InputError):  # The trial fails with this error when it is to start.
            length = self._admission.length_of(config)
        self._record(facts.Created(trial, config, seed, origin, position, *lineage, length))
        return self.sweep_state.trial(trial)

    def _launch_queued(self) -> None:
        while self.sweep_state.queued and not self._closing and not self._refusal:
            trial = self._admission.next_in_line()
            if not (self._budget.has_room(self.now) or self._budget.is_paid_for(trial)):
                return
            match fact := self._admission.admit(trial):
                case facts.Launched():
                    self._record(fact)
                case facts.Ended():
                    self._settle(trial, fact)
                case facts.Closed():
                    self._refusal = fact
                case facts.Delayed():
                    if fact.reason != trial.reason:
                        self._record(fact)
                        if warning := self._admission.warning_of(fact):
                            self._record(warning)
                    return

    # Ending

    def _settle(self, trial: TrialState, ended: facts.Ended) -> None:
        self._record(final_score(ended, trial, self.sweep_state.spec))
        self._review(trial)
        if trial.status == "failed" and (aborted := abort_if_all_failed(self.sweep_state)):
            self.begin_shutdown(aborted, grace=0)

    def _close(self) -> None:
        reason = why_finished(self.sweep_state, self._view.is_used_up)
        if not self._closing:
            for trial in self.sweep_state.trials:
                if trial.status == "paused" and not trial.released:
                    self._release(trial)
                if trial.held and self.sweep_state.spec.repeats > 1:
                    self._review(trial, is_last=True)
        if warning := self._caps.warning():
            self._record(warning)
        self._record(self._closing or facts.Closed(reason, "finished"))

    def _release(self, trial: TrialState) -> None:
        self._record(facts.Released(trial.id))
        self._review(trial)

    def _review(self, trial: TrialState, is_last: bool = False) -> None:
        for discarded in self.retention.review(trial, self.sweep_state.spec.keep, is_last):
            self._record(discarded)

    def _record(self, fact: Fact) -> None:
        fact.time = self.now
        self._fresh.append(fact)
        self.observe(fact)


def _cuts(decision: Decision | None, trial: TrialState) -> bool:
    """Tell whether a decision would end a trial short of completing it."""
    is_cut = isinstance(decision, Suspend) or (
        isinstance(decision, Stop) and not decision.completed
    )
    return is_cut and getattr(decision, "trial", None) == trial.id
