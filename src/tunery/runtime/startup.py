"""Building a controller from a plan: lock the folder, replay its record and open a new run.

Live sweeps, Oracles and simulations all start here. Nothing is written until all checks pass.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tunery.controller.loop import Controller
from tunery.controller.on_demand import OnDemandEngine
from tunery.controller.ports import Executor, Record
from tunery.display.longer import longer_run_notices
from tunery.engine.engine import Engine
from tunery.engine.snapshot import SnapshotWriter
from tunery.engine.spending import balances
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError, InputError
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
from tunery.space.edits import still_in_force
from tunery.transport.messages import TimedSpan
from tunery.version import __version__
from tunery.worker import context
from tunery.worker.spans import SpanRecorder

if TYPE_CHECKING:
    from tunery.callbacks.dispatcher import CallbackDispatcher
    from tunery.runtime.job_role import Chief


def build_controller(
    plan: Plan,
    backend: Backend,
    folder: Path,
    cleanup: ExitStack,
    notify: Callable[[str], None],
    dispatcher: "CallbackDispatcher | None" = None,
    chief: "Chief | None" = None,
) -> Controller:
    """Start a new sweep in `folder`, or resume the one there. Return its controller, ready to run.

    Args:
        plan: The checked space and options.
        backend: Where the trials run.
        folder: The sweep's folder.
        cleanup: Gets all that must be closed when the controller is done, or when this raises.
        notify: Shows a message to the user.
        dispatcher: Calls the sweep's callbacks, if it has any.
        chief: Mirrors the record to `storage`, in the first job of a launch.
    """
    if dispatcher:
        cleanup.callback(dispatcher.close)
    # This closes after the rest: the workers must be gone before the folder is free for others.
    folder_cleanup = cleanup.enter_context(ExitStack())
    if chief:
        chief.take_over(folder_cleanup)
    folders.check_writable(folder)
    # The executor starts first, so that it imports libraries while the record is read.
    executor = backend.start(cleanup)

    def new_engine(plan: Plan, earlier: Spec | None) -> tuple[Engine, Spec]:
        owner = 0 if chief else folders.identity_of(folder)
        return _new_engine(plan, backend, plan.spec(backend.target, earlier, folder.name, owner))

    with explaining_write_errors(folder):
        # Read what is there, and check that the sweep can run.
        lock = _lock(folder, folder_cleanup) if folders.has_record(folder) else None
        resumed = _recover(folder, plan, new_engine, notify) if lock else None
        if not (lock or plan.options.fresh):
            folders.check_whole(folder)
        if resumed is None:
            plan.refuse_secrets()
        backend.check()

        # Take the folder. This is the first write.
        lock = lock or _lock_new(folder, folder_cleanup)
        lock.sign()
        backend.hold(lock.descriptor)
        if resumed:
            _protect_earlier_files(folder, resumed[0].sweep_state, resumed[1], notify)
            _say_if_spent(resumed[0].sweep_state, resumed[1], notify)
        elif earlier := folders.set_aside(folder):
            where = f"{chief.role.home.shown}/{layout.EARLIER}" if chief else earlier
            notify(f"The sweep that was here is now in {where}.")
        writer = RecordWriter(folder)
        folder_cleanup.callback(writer.close)
        engine, spec = resumed or new_engine(plan, None)
        sweep_state = engine.sweep_state
        trials, warnings = len(sweep_state.trials), len(sweep_state.warnings)

        # Wrap the record in all that must follow its commits.
        record = chief.mirrored(writer) if chief else _SnapshottingRecord(writer, sweep_state)
        if dispatcher:
            record = dispatcher.follow(record, sweep_state, partial(_reports, folder, sweep_state))
        if spec.keep.size is not None:
            record = SizeLimit(record, engine, folder, plan.executor.storage, notify)

        controller = _open(plan, backend, engine, spec, executor, record, writer, cleanup)
        _say_what_goes_on(sweep_state, trials, warnings, notify)
        if dispatcher:
            dispatcher.begin()
        if chief:
            chief.announce(sweep_state.added)
        return controller


def build_memory_controller(
    plan: Plan,
    backend: Backend,
    memory: MemoryRecord,
    cleanup: ExitStack,
    dispatcher: "CallbackDispatcher | None" = None,
) -> Controller:
    """Return the controller of a new sweep that has no folder, such as a simulation."""
    if dispatcher:
        cleanup.callback(dispatcher.close)
    engine, spec = _new_engine(plan, backend, plan.spec(backend.target))
    record = dispatcher.follow(memory, engine.sweep_state, memory.reports) if dispatcher else memory
    controller = _open(plan, backend, engine, spec, backend.start(cleanup), record, None, cleanup)
    if dispatcher:
        dispatcher.begin()
    return controller


def dispatcher_for(
    plan: Plan, folder: Path | None, notify: Callable[[str], None]
) -> "CallbackDispatcher | None":
    """Return the dispatcher of the plan's callbacks. With none, return None and import nothing."""
    if not plan.options.callbacks:
        return None
    from tunery.callbacks.dispatcher import CallbackDispatcher

    return CallbackDispatcher(
        plan.options.callbacks, plan.space.objects, plan.directory, folder, notify
    )


class ControllerSource:
    """The part of a `SweepSource` that `LiveSweep` and `OracleSweep` share."""

    folder: Path
    _controller: Controller

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        with self._controller.lock:
            yield self._controller.engine.sweep_state

    def reports(self, trial: int) -> list[Reported]:
        return _reports(self.folder, self._controller.engine.sweep_state, trial)


def _new_engine(plan: Plan, backend: Backend, spec: Spec) -> tuple[Engine, Spec]:
    """Return a new engine of the kind that the target needs, together with `spec`."""
    kind = OnDemandEngine if spec.target.is_outside else Engine
    engine: Engine = plan.engine(
        spec, backend.hosts, lambda: engine.sweep_state.spec.target.code, kind
    )
    return engine, spec


def _recover(
    folder: Path,
    plan: Plan,
    new_engine: Callable[[Plan, Spec], tuple[Engine, Spec]],
    notify: Callable[[str], None],
) -> tuple[Engine, Spec] | None:
    """Replay the recorded sweep into an engine. Return None if there is none to go on with."""
    reader = RecordReader(folder)
    if plan.options.fresh:
        return None
    if (opened := reader.last_opened()) is None:
        reader.replay(SweepState().apply)  # This raises, unless the record is merely empty.
        return None
    engine, spec = new_engine(plan, opened.spec)
    reader.replay(engine.observe)
    if (edited := _with_live_edits(plan, engine.sweep_state.spec, notify)) is not plan:
        # Only the replay has shown which space the searcher needs.
        engine, spec = new_engine(edited, opened.spec)
        reader.replay(engine.observe)
    resumed = resumed_spec(engine.sweep_state, spec, plan.options, folder)
    return (engine, resumed) if resumed else None


def _with_live_edits(plan: Plan, earlier: Spec, notify: Callable[[str], None]) -> Plan:
    """Return the plan with those edits of the live space that the user has not overridden."""
    if not (earlier.edits and (edits := still_in_force(earlier.edits, plan.space.describe()))):
        return plan
    names = ", ".join(".".join(edit.path) for edit in edits)
    try:
        edited = plan.edited(edits)
    except InputError as error:
        notify(f"The live changes to the space ({names}) no longer fit, and are dropped: {error}")
        return plan
    notify(f"The live changes to the space still apply ({names}).")
    return edited


def _open(
    plan: Plan,
    backend: Backend,
    engine: Engine,
    spec: Spec,
    executor: Executor,
    record: Record,
    writer: RecordWriter | None,
    cleanup: ExitStack,
) -> Controller:
    """Make the controller, and commit the `Opened` fact with which it takes over."""
    sweep_state = engine.sweep_state
    date = datetime.now(UTC).isoformat(timespec="seconds")
    # If no trial has a score yet, retry the failed ones, since their cause may now be fixed.
    # Ask and tell does so only after giving up, since each call may come from a new controller.
    has_given_up = sweep_state.closed is not None and sweep_state.closed.ending == "aborted"
    may_be_fixed = not sweep_state.has_results and (has_given_up or not spec.target.is_outside)
    sweep = sweep_state.sweep or uuid.uuid4().hex
    last_commit, replay = (writer.last_commit, writer.replay) if writer else (0, None)
    opened = Opened(sweep, sweep_state.epoch + 1, spec, __version__, date, last_commit)
    controller = Controller(engine, executor, record, backend.open(sweep_state, opened), replay)
    controller.open(opened, plan.options.retry_failed or may_be_fixed, plan.edited(spec.edits).has)
    if (secrets := backend.secrets) is not None:
        cleanup.enter_context(_recording_controller_spans(controller, secrets))
    return controller


def _lock(folder: Path, cleanup: ExitStack) -> FolderLock:
    lock = FolderLock(folder)
    cleanup.callback(lock.release)
    return lock


def _lock_new(folder: Path, cleanup: ExitStack) -> FolderLock:
    """Make and lock a folder that had no record when it was last looked at."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder, cleanup)
    if folders.has_record(folder):
        raise FolderError(f"another sweep has just begun in {folder}. Run again.")
    return lock


def _reports(folder: Path, sweep_state: SweepState, trial: int) -> list[Reported]:
    return RecordReader(find_sweep(folder, sweep_state.sweep)).reports(trial)


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `FolderError` that says what to do."""
    try:
        yield
    except OSError as error:
        raise FolderError(
            f"{folder} can't be written to: {error.strerror or error}. "
            "Fix that, or give another `path`."
        ) from None


def _say_what_goes_on(
    sweep_state: SweepState, trials: int, warnings: int, notify: Callable[[str], None]
) -> None:
    """Tell the user of the longer runs and the warnings that came with the start of this run.

    `trials` and `warnings` count those of earlier runs.
    """
    for line in (*longer_run_notices(sweep_state, trials), *sweep_state.warnings[warnings:]):
        notify(line)


def _say_if_spent(sweep_state: SweepState, spec: Spec, notify: Callable[[str], None]) -> None:
    """Tell the user if earlier runs have used up the budget."""
    count, is_first_run = sweep_state.originals, sweep_state.spec.target.is_unknown
    if is_first_run and spec.trials and count >= spec.trials:
        notify(
            f"`trials` is {spec.trials}, and counts the {count} that were imported. To run more, "
            "raise it."
        )
    for balance in balances(spec.budget, sweep_state.spending, sweep_state.time):
        if not (balance.left or sweep_state.running):
            notify(
                f"Earlier runs have used the budget of {amount_of(balance.unit, balance.limit)}, "
                "which is for the whole sweep. Raise `budget` to go on, or use `fresh` to start "
                "anew."
            )
            return


def _protect_earlier_files(
    folder: Path, sweep_state: SweepState, spec: Spec, notify: Callable[[str], None]
) -> None:
    """Make sure that resuming loses no file of an earlier run, and tell the user what that took."""
    if paths := unrecorded_in(folder, sweep_state):
        destination = move_aside(folder, paths)
        notify(
            f"Moved {counted(len(paths), 'folder')} that the record doesn't know to {destination}. "
            "A crash or a restored record leaves such folders. Delete what you don't need."
        )
    if sweep_state.holders and sweep_state.spec.keep.exceeds(spec.keep):
        notify(
            "`keep` is lower than before, which holds only for trials that end from now on. "
            "`tunery clean` removes earlier checkpoints."
        )


class _SnapshottingRecord:
    """A `Record` that keeps a snapshot of the state up to date, so that readers open it quickly."""

    def __init__(self, record: RecordWriter, sweep_state: SweepState) -> None:
        self._record = record
        self._snapshots = SnapshotWriter(sweep_state)
        self.maintain = record.maintain

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        try:
            if parts := self._snapshots.after(facts):
                self._record.update_snapshot(parts)
        except (OSError, OverflowError):
            # The disk is full, or a number exceeds 64 bits. The commit is safe, and readers can
            # do without a snapshot.
            self._snapshots.start_over()


@contextmanager
def _recording_controller_spans(controller: Controller, secrets: set[str]) -> Iterator[None]:
    """Record the `tn.span` blocks that run in the controller's process, with secrets hidden."""
    hide = Redactor(secrets_in(os.environ) | secrets).value
    origin = controller.now - time.monotonic()

    def send(timed: TimedSpan) -> None:
        controller.submit(lambda: controller.record_span(timed.redacted(hide), origin))

    context.controller_recorders.append(recorder := SpanRecorder(send))
    try:
        yield
    finally:
        context.controller_recorders.remove(recorder)
