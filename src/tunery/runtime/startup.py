"""Builds a controller from a plan. Nothing is written until all checks have passed."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tunery import __version__
from tunery.controller.loop import Controller
from tunery.controller.on_demand import OnDemandEngine
from tunery.controller.ports import Executor, Record
from tunery.engine.engine import Engine
from tunery.engine.snapshot import Snapshots
from tunery.engine.spending import balances
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.facts import Fact, Opened, Reported
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.spec import Spec, amount_of
from tunery.model.units import counted
from tunery.record import folder as folders
from tunery.record.lock import FolderLock
from tunery.record.reader import RecordReader, find_sweep
from tunery.record.writer import MemoryRecord, RecordWriter
from tunery.runtime.backends import Backend
from tunery.runtime.disk_space import SizeLimit
from tunery.runtime.plan import Plan
from tunery.runtime.resume import move_aside, resumed_spec, unrecorded_in
from tunery.transport.messages import TimedSpan
from tunery.worker import context
from tunery.worker.spans import SpanRecorder

if TYPE_CHECKING:
    from tunery.callbacks.dispatcher import CallbackDispatcher
    from tunery.runtime.job_role import Chief


def dispatcher_for(
    plan: Plan, folder: Path | None, notify: Callable[[str], None]
) -> "CallbackDispatcher | None":
    """None for a sweep without callbacks, which then loads none of their code."""
    if not plan.options.callbacks:
        return None
    from tunery.callbacks.dispatcher import CallbackDispatcher

    return CallbackDispatcher(plan, folder, notify)


class Launch:
    """`cleanup` gets what has to be closed when the controller is done, or when this raises."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        cleanup: ExitStack,
        dispatcher: "CallbackDispatcher | None" = None,
    ) -> None:
        self._plan = plan
        self._backend = backend
        self._cleanup = cleanup
        self._dispatcher = dispatcher
        if dispatcher:
            cleanup.callback(dispatcher.close)
        # Closed after the rest: the workers must be gone before the folder is free for others.
        self._folder_cleanup = cleanup.enter_context(ExitStack())
        self._lock: FolderLock | None = None
        self._name = ""
        self._lasting_folder: Path | None = None

    def on_record(self, record: MemoryRecord) -> Controller:
        """For a new sweep that has no folder."""
        engine, spec = self._engine(None)
        heard = self._overheard(record, engine, record.reports)
        return self._open(engine, spec, self._backend.start(self._cleanup), heard, follows=0)

    def in_folder(
        self, folder: Path, notify: Callable[[str], None], chief: "Chief | None" = None
    ) -> Controller:
        if chief:
            chief.take_over(self._folder_cleanup)
        folders.check_writable(folder)
        self._name, self._lasting_folder = folder.name, None if chief else folder
        # First, so that libraries are being imported while the record is read.
        executor = self._backend.start(self._cleanup)
        try:
            resumed = self._recover(folder)
            if resumed is None:
                self._plan.refuse_secrets()
            self._backend.check()
            self._claim(folder)
            if resumed is None and (earlier := folders.set_aside(folder)):
                where = f"{chief.role.home.shown}/{layout.EARLIER}" if chief else earlier
                notify(f"The sweep that was here is now in {where}.")
            if resumed:
                _protect(folder, resumed[0].sweep_state, resumed[1], notify)
                _say_if_spent(resumed[0].sweep_state, resumed[1], notify)
            record = RecordWriter(folder)
            self._folder_cleanup.callback(record.close)
            engine, spec = resumed or self._engine(None)
            heard = self._overheard(
                chief.mirrored(record)
                if chief
                else _SnapshottingRecord(record, engine.sweep_state),
                engine,
                lambda trial: RecordReader(find_sweep(folder, engine.sweep_state.sweep)).reports(
                    trial
                ),
            )
            if spec.keep.size is not None:
                heard = SizeLimit(heard, engine, folder, self._plan.executor.storage, notify)
            controller = self._open(engine, spec, executor, heard, record.last_commit)
            if chief:
                chief.announce(engine.sweep_state.added)
            return controller
        except OSError as error:
            raise FolderError(
                f"{folder} can't be written to: {error.strerror or error}. "
                "Mend that, or give another `path`."
            ) from None

    def _open(
        self, engine: Engine, spec: Spec, executor: Executor, record: Record, follows: int
    ) -> Controller:
        sweep_state = engine.sweep_state
        date = datetime.now(UTC).isoformat(timespec="seconds")
        # Until something has a score, what failed did so for a cause that may now be mended.
        # Not so under ask and tell, where each call may come from a new controller.
        has_given_up = sweep_state.closed is not None and sweep_state.closed.ending == "aborted"
        may_be_mended = not sweep_state.has_results and (has_given_up or not spec.target.is_outside)
        retry_failed = self._plan.options.retry_failed or may_be_mended
        sweep = sweep_state.sweep or uuid.uuid4().hex
        opened = Opened(sweep, sweep_state.epoch + 1, spec, __version__, date, follows)
        controller = Controller(engine, executor, record, self._backend.open(sweep_state, opened))
        controller.open(opened, retry_failed, self._plan.has)
        if (secrets := self._backend.secrets) is not None:
            self._cleanup.enter_context(_recording_controller_spans(controller, secrets))
        if self._dispatcher:
            self._dispatcher.begin()
        return controller

    def _overheard(
        self, record: Record, engine: Engine, reports: Callable[[int], list[Reported]]
    ) -> Record:
        return (
            self._dispatcher.follow(record, engine.sweep_state, reports)
            if self._dispatcher
            else record
        )

    def _recover(self, folder: Path) -> tuple[Engine, Spec] | None:
        """An engine with the recorded sweep in it, if there is one and it is to go on."""
        options = self._plan.options
        if not folders.has_record(folder):
            if not options.fresh:
                folders.check_whole(folder)
            return None
        self._take_lock(folder)
        reader = RecordReader(folder)
        if options.fresh:
            return None
        if (opened := reader.last_opened()) is None:
            reader.replay(SweepState().apply)  # Which raises, unless the record is merely empty.
            return None
        engine, spec = self._engine(opened.spec)
        reader.replay(engine.observe)
        resumed = resumed_spec(engine.sweep_state, spec, options, folder)
        return (engine, resumed) if resumed else None

    def _engine(self, earlier: Spec | None) -> tuple[Engine, Spec]:
        owner = folders.identity_of(self._lasting_folder) if self._lasting_folder else 0
        spec = self._plan.spec(self._backend.target, earlier, self._name, owner)
        kind = OnDemandEngine if spec.target.is_outside else Engine
        engine: Engine = self._plan.engine(
            spec, self._backend.hosts, lambda: engine.sweep_state.spec.target.code, kind
        )
        return engine, spec

    def _claim(self, folder: Path) -> None:
        if (lock := self._lock) is None:
            folder.mkdir(parents=True, exist_ok=True)
            lock = self._take_lock(folder)
            if folders.has_record(folder):
                raise FolderError(f"another sweep has just begun in {folder}. Run again.")
        lock.sign()
        self._backend.hold(lock.descriptor)

    def _take_lock(self, folder: Path) -> FolderLock:
        self._lock = FolderLock(folder)
        self._folder_cleanup.callback(self._lock.release)
        return self._lock


def _say_if_spent(sweep_state: SweepState, spec: Spec, notify: Callable[[str], None]) -> None:
    for each in balances(spec.budget, sweep_state.spending, sweep_state.time):
        if not (each.left or sweep_state.running):
            notify(
                f"Earlier runs have used the budget of {amount_of(each.unit, each.limit)}, which "
                "is for the whole sweep. Raise `budget` to go on, or use `fresh` to start anew."
            )
            return


def _protect(
    folder: Path, sweep_state: SweepState, spec: Spec, notify: Callable[[str], None]
) -> None:
    """Sees to it that going on with a sweep loses no file of an earlier run."""
    if paths := unrecorded_in(folder, sweep_state):
        place = move_aside(folder, paths)
        notify(
            f"Moved {counted(len(paths), 'folder')} that the record doesn't know to {place}. A "
            "crash or a restored record leaves such folders. Delete what you don't need."
        )
    if sweep_state.holders and sweep_state.spec.keep.exceeds(spec.keep):
        notify(
            "`keep` is lower than before, which holds only for trials that end from now on. "
            "`tunery clean` removes earlier checkpoints."
        )


class _SnapshottingRecord:
    def __init__(self, record: RecordWriter, sweep_state: SweepState) -> None:
        self._record = record
        self._snapshots = Snapshots(sweep_state)
        self.tend = record.tend

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        try:
            if parts := self._snapshots.after(facts):
                self._record.update_snapshot(parts)
        except (OSError, OverflowError):
            # No room, or a number beyond 64 bits. The commit is safe, and readers can do without.
            self._snapshots.start_over()


@contextmanager
def _recording_controller_spans(controller: Controller, secrets: set[str]) -> Iterator[None]:
    hide = Redactor(secrets_in(os.environ) | secrets).value
    origin = controller.now - time.monotonic()

    def send(timed: TimedSpan) -> None:
        controller.submit(lambda: controller.place(timed.redacted(hide), origin))

    context.controller_recorders.append(recorder := SpanRecorder(send))
    try:
        yield
    finally:
        context.controller_recorders.remove(recorder)


class ControllerSource:
    """The part of a `Source` that doesn't depend on who turns the controller."""

    folder: Path
    _controller: Controller

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        with self._controller.lock:
            yield self._controller.engine.sweep_state

    def reports(self, trial: int) -> list[Reported]:
        home = find_sweep(self.folder, self._controller.engine.sweep_state.sweep)
        return RecordReader(home).reports(trial)
