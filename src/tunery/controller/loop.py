"""The controller's loop: take news in, let the engine decide, commit, and only then act."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain

from tunery.analysis.history import replayed_seed
from tunery.controller.background import BackgroundProposer
from tunery.controller.ports import Checkpoints, Executor, Record
from tunery.engine.endings import AttemptExit
from tunery.engine.engine import SAVE_GRACE, STOP_GRACE, Engine
from tunery.model import facts
from tunery.model.facts import Fact, HostEvent
from tunery.model.trials import TrialState
from tunery.model.units import format_duration
from tunery.model.values import Config, Json, flatten
from tunery.transport import messages
from tunery.transport.messages import Envelope

_NOTHING_TO_SAVE_GRACE = 1.0
_PLAIN = (facts.Reported, facts.Timed)
_REPORT_DELAY = 0.1
"""Seconds that plain facts may wait for a commit, so that they share one."""


@dataclass(slots=True)
class _Attempt:
    number: int
    started_at: float
    heard: int = 0
    resumable: bool = False
    seconds_to_save: float = 0.0
    notice: facts.Left | None = None
    """One of its hosts is about to go."""


class Controller:
    def __init__(
        self, engine: Engine, executor: Executor, record: Record, checkpoints: Checkpoints
    ) -> None:
        self.engine = engine
        self.lock = threading.RLock()
        """Other threads hold it to read the ledger, which is then between two commits."""
        self._executor = executor
        self._record = record
        self._checkpoints = checkpoints
        self._attempts: dict[int, _Attempt] = {}
        self._uncommitted: list[Fact] = []
        self._commit_due = math.inf
        self._requests: list[Callable[[], None]] = []
        self._clock_offset = 0.0
        self._deadline = math.inf

    def open(
        self, opened: facts.Opened, retry_failed: bool, fits: Callable[[Config], bool]
    ) -> None:
        """Takes over, once the engine has observed the recorded facts."""
        sweep_state = self.engine.sweep_state
        stored = set(self._checkpoints.stored())
        self.engine.open(opened, retry_failed, fits, lost=sweep_state.holders.keys() - stored)
        self._clock_offset = sweep_state.time - self._executor.now()
        self._deadline = sweep_state.time + (opened.spec.timeout or math.inf)
        self._commit_and_act()
        # Drafts, and checkpoints that a crash left published but not recorded, or not yet removed.
        for path in stored - sweep_state.holders.keys():
            self._checkpoints.remove(path)

    @property
    def now(self) -> float:
        return round(self._executor.now() + self._clock_offset, 6)

    def search_in_background(self, cleanup: ExitStack) -> None:
        engine = self.engine
        background = BackgroundProposer(engine.base_proposer, self._executor.wake, engine.has_idle)
        engine.proposer = background
        cleanup.callback(background.close)

    def run(self) -> None:
        envelopes: Iterable[Envelope | HostEvent] = ()
        while True:
            with self.lock:
                self._step(envelopes)
            if self.engine.sweep_state.closed:
                return
            upkeep = self._record.maintain()
            wait = min(self._commit_due, self._deadline, self.engine.budget_deadline) - self.now
            wait = min(wait, math.inf if upkeep is None else upkeep)
            envelopes = self._executor.poll(None if wait == math.inf else max(wait, 0))

    def submit(self, request: Callable[[], None]) -> None:
        """Has the loop call `request`, which may change the engine. Any thread may call it."""
        self._requests.append(request)
        self._executor.wake()

    def flush(self) -> None:
        """For a request: makes what it did durable before it answers."""
        self._commit_and_act(now=True)

    def record_span(
        self, timed: messages.TimedSpan, origin: float, trial: int | None = None
    ) -> None:
        """Records a span whose times count from `origin` on the sweep's clock."""
        sweep_state = self.engine.sweep_state
        earliest = sweep_state.opened_at if trial is None else origin
        start, end = (
            min(max(round(origin + moment, 6), earliest), self.now)
            for moment in (timed.start, timed.end)
        )
        # It may have come in since the turn began, and its attempt must not end before it.
        self.engine.now = max(self.engine.now, end)
        details = (timed.rank, timed.thread, timed.attributes, timed.error)
        self.engine.record_span(facts.Timed(timed.name, start, end, timed.kind, trial, *details))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """In place of `run`: the block changes the engine, and all that follows is committed."""
        with self.lock:
            self.engine.now = self.now
            self._serve_requests()
            if self.engine.now >= self._deadline:
                self._time_out()
            yield
            self.engine.advance()
            self.flush()
            self._record.maintain()

    def _step(self, envelopes: Iterable[Envelope | HostEvent]) -> None:
        engine = self.engine
        engine.now = self.now
        self._serve_requests()
        if engine.now >= self._deadline - 1e-6:
            self._time_out()
        if envelopes:
            # What has come in meanwhile can share the commit, which costs more than all the rest.
            for envelope in chain(envelopes, self._latecomers()):
                if isinstance(envelope, Envelope):
                    self._receive(envelope)
                else:
                    self._handle_event(envelope)
        engine.advance()
        self._commit_and_act()
        self._executor.request_capacity(engine.capacity_request)

    def _serve_requests(self) -> None:
        while self._requests:
            self._requests.pop(0)()

    def _latecomers(self) -> Iterator[Envelope | HostEvent]:
        yield from self._executor.poll(0)

    def _time_out(self) -> None:
        timeout = self.engine.sweep_state.spec.timeout or 0
        self._deadline = math.inf
        closing = facts.Closed(f"the timeout of {format_duration(timeout)} was reached", "stopped")
        self.engine.begin_shutdown(closing, grace=min(SAVE_GRACE, max(1.0, timeout / 20)))

    def _handle_event(self, event: HostEvent) -> None:
        self.engine.handle_event(event)
        if isinstance(event, facts.Left) and event.grace:
            for trial in self.engine.sweep_state.running.values():
                seats = trial.allocation.seats if trial.allocation else ()
                attempt = self._attempts.get(trial.id)
                if attempt and any(seat.host == event.host for seat in seats):
                    attempt.notice = event
                    self._heed_notice(trial, attempt)

    def _heed_notice(self, trial: TrialState, attempt: _Attempt) -> None:
        """A trial that can't save is left to run, since it may yet finish."""
        if (notice := attempt.notice) and attempt.resumable:
            self.engine.interrupt(trial, notice.reason, notice.grace)

    def _receive(self, envelope: Envelope) -> None:
        attempt = self._attempts.get(envelope.trial)
        # Of an attempt that is over, or heard before. One that is early will be sent again.
        if (
            not attempt
            or envelope.attempt != attempt.number
            or envelope.number != attempt.heard + 1
        ):
            return
        attempt.heard += 1
        engine, trial = self.engine, self.engine.sweep_state.trials[envelope.trial - 1]
        match envelope.news:
            case messages.Progress() as progress:
                self._report(trial, attempt, progress)
            case messages.Published() as published:
                self._save(trial, published)
            case messages.Notice() as notice:
                self._notify(notice)
            case messages.Capped(steps):
                engine.note_step_cap(trial, steps)
            case messages.Notes(values):
                engine.note(trial, values)
            case messages.FilesLoaded(parts):
                engine.note_loaded_files(trial, parts)
            case messages.TimedSpan() as timed:
                self.record_span(timed, attempt.started_at, trial.id)
                if timed.kind == "save":
                    attempt.seconds_to_save = timed.end - timed.start
            case messages.Finished(kind, reason, error, result, by_itself, is_fatal):
                del self._attempts[trial.id]
                exit = AttemptExit(kind, reason, error, result, by_itself, is_fatal)
                engine.end(trial, self._checked(exit, trial))

    def _save(self, trial: TrialState, published: messages.Published) -> None:
        step, path, size, best = published.step, published.path, published.size, published.best
        # A stopped trial may have run ahead of the last report that counts.
        if trial.halt and trial.halt.is_final and step > trial.step and trial.checkpoint:
            self._checkpoints.remove(path)
        else:
            metrics = published.metrics if step < trial.step else None
            self.engine.save(facts.Saved(trial.id, step, path, size, best, metrics, published.memo))

    def _notify(self, notice: messages.Notice) -> None:
        if notice.is_fatal:
            self.engine.handle_event(facts.Closed(notice.text, "refused"))
        elif notice.text not in self.engine.sweep_state.warnings:
            self.engine.handle_event(facts.Warned(notice.text))

    def _checked(self, exit: AttemptExit, trial: TrialState) -> AttemptExit:
        """One host's failure to read a checkpoint is no reason to remove a good one."""
        lost = trial.loaded if exit.kind == "lost" else None
        if lost and self._checkpoints.is_whole(lost.path, lost.size):
            return AttemptExit("killed", f"on its worker, {exit.reason}")
        return exit

    def _report(self, trial: TrialState, attempt: _Attempt, progress: messages.Progress) -> None:
        engine, loads = self.engine, not progress.never_loads
        attempt.resumable = progress.resumable
        # Saving only to keep the model is fine, unless the user has asked for pauses.
        resumable = progress.resumable and (
            loads or not engine.sweep_state.spec.scheduler.automatic
        )
        if attempt.notice:
            self._heed_notice(trial, attempt)
        if engine.report(
            trial, progress.step, progress.metrics, resumable, loads, progress.is_late
        ):
            self._executor.order(trial.id, messages.Continue(engine.steps_granted(trial)))

    def _commit_and_act(self, now: bool = False) -> None:
        fresh = self.engine.take_facts()
        self._uncommitted += fresh
        weighty = [fact for fact in fresh if type(fact) not in _PLAIN]
        if not self._uncommitted:
            return
        if not (weighty or now or self.engine.now >= self._commit_due - 1e-6):
            self._commit_due = min(self._commit_due, self.engine.now + _REPORT_DELAY)
            return
        self._record.commit(self._uncommitted)
        self._uncommitted, self._commit_due = [], math.inf
        for fact in weighty:
            self._instruct(fact)
        # Last, since removing a large one is slow.
        for fact in weighty:
            if (
                isinstance(fact, facts.Discarded)
                and fact.path not in self.engine.sweep_state.holders
            ):
                self._checkpoints.remove(fact.path)

    def _instruct(self, fact: Fact) -> None:
        match fact:
            case facts.Launched():
                self._attempts[fact.trial] = _Attempt(fact.attempt, self.now)
                self._executor.start(self._start_message(self.engine.sweep_state.trial(fact.trial)))
            case facts.Granted() if fact.trial in self._attempts:
                trial = self.engine.sweep_state.trial(fact.trial)
                # One that is interrupted as well must leave from the report at which it waits.
                if not (trial.is_resizing or (trial.halt and trial.halt.outcome == "interrupted")):
                    until = self.engine.steps_granted(trial)
                    self._executor.order(fact.trial, messages.Continue(until, fact.save))
            case facts.Halted() if attempt := self._attempts.get(fact.trial):
                save = fact.save and attempt.resumable
                enough = STOP_GRACE if fact.is_final else _NOTHING_TO_SAVE_GRACE
                grace = fact.grace if save else min(fact.grace, enough)
                step = self.engine.sweep_state.trial(fact.trial).step if fact.is_final else None
                if fact.is_final and grace == STOP_GRACE:
                    grace += 2 * attempt.seconds_to_save  # It saves its last step as it leaves.
                self._executor.order(fact.trial, messages.Halt(save, grace, step))

    def _start_message(self, trial: TrialState) -> messages.Start:
        limit, allocation = self.engine.sweep_state.spec.trial_timeout, trial.allocation
        assert allocation is not None
        return messages.Start(
            trial=trial.id,
            attempt=trial.attempts,
            config=trial.config,
            seed=trial.seed,
            until=self.engine.steps_granted(trial),
            checkpoint=trial.loaded.path if trial.loaded else None,
            checkpoint_size=trial.loaded.size if trial.loaded else 0,
            step=trial.step,
            score=trial.score,
            metrics=trial.loaded.metrics if trial.loaded and trial.loaded.memo else {},
            memo=trial.loaded.memo if trial.loaded else None,
            kept_score=trial.kept_score,
            steps_seed=replayed_seed(self.engine.sweep_state.spec, trial),
            changed=self._changes(trial),
            max_steps=trial.max_steps,
            cpus=allocation.cpus,
            seats=tuple((seat.host, seat.devices) for seat in allocation.seats),
            time_limit=None if limit is None else max(limit - trial.seconds, 0),
        )

    def _changes(self, trial: TrialState) -> dict[str, Json]:
        """What differs from the config that the trial's checkpoint was trained with."""
        sweep_state = self.engine.sweep_state
        if trial.loaded is None or trial.loaded.config is trial.config:
            return {}
        before = flatten(trial.loaded.config, sweep_state.paths)
        after = flatten(trial.config, sweep_state.paths)
        return {name: value for name, value in after.items() if before.get(name) != value}
