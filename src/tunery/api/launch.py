"""From a plan to a controller that is ready to run. Nothing is written until all checks pass."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from tunery import __version__
from tunery.api import algorithms
from tunery.api.plan import Plan
from tunery.api.resuming import starts_anew
from tunery.checkpoints.folders import CheckpointFolders
from tunery.controller.loop import Controller
from tunery.core.engine import Engine
from tunery.core.slots import Slots
from tunery.executors.local.executor import LocalExecutor
from tunery.executors.local.machine import capacity
from tunery.model.errors import FolderError, InputError
from tunery.model.facts import Opened
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.spec import Spec, Target
from tunery.model.units import counted
from tunery.protocol.local import Rules, Setup
from tunery.store import folder as folders
from tunery.store.lock import FolderLock
from tunery.store.reader import RecordReader
from tunery.store.writer import RecordWriter
from tunery.targets.prepared import Prepared

# Workers listen on sockets in the scratch folder, and a socket's path holds about 100 bytes.
_LONGEST_SCRATCH_PARENT = 60


class Launch:
    """`cleanup` gets what has to be closed when the controller is done, or when this raises."""

    def __init__(
        self,
        plan: Plan,
        target: Prepared,
        folder: Path,
        cleanup: ExitStack,
        notify: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._options = plan.options
        self._target = target
        self._folder = folder
        self._cleanup = cleanup
        self._notify = notify
        self._lock: FolderLock | None = None
        self._capacity = capacity()

    def controller(self) -> Controller:
        self._check_resources()
        folders.check_writable(self._folder)
        # Closed in reverse: the workers must be gone before the folder is free for others.
        folder_cleanup = self._cleanup.enter_context(ExitStack())
        # The template imports libraries while the record is read.
        executor = self._start_executor()
        try:
            resumed = self._recover(folder_cleanup)
            self._check_target(executor)
            lock = self._claim_folder(folder_cleanup, is_new=resumed is None)
            executor.hold(lock.descriptor)
            record = RecordWriter(self._folder)
            folder_cleanup.callback(record.close)
            engine, spec = resumed or self._engine(None)
            controller = Controller(engine, executor, record, CheckpointFolders(self._folder))
            date = datetime.now(UTC).isoformat(timespec="seconds")
            opened = Opened(engine.ledger.epoch + 1, spec, __version__, date, record.last_commit)
            # Until something has a score, what failed did so for a cause that may now be mended.
            controller.open(opened, self._options.retry_failed or not engine.ledger.has_results)
        except OSError as error:
            raise FolderError(
                f"{self._folder} can't be written to: {error.strerror or error}. "
                "Mend that, or give another `path`."
            ) from None
        return controller

    def _check_resources(self) -> None:
        demand = self._plan.demand
        if excess := Slots(self._capacity, None).excess(demand.least):
            raise InputError(excess, ("resources",))
        if self._capacity.devices and "gpus" not in (self._options.resources or {}):
            self._notify(
                f"This machine has {counted(len(self._capacity.devices), 'GPU')}, which all trials "
                "will see. To give each its own, set `resources` to {gpus: 1} or a fraction."
            )

    def _start_executor(self) -> LocalExecutor:
        options, target = self._options, self._target
        fits = len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT
        scratch = Path(tempfile.mkdtemp(prefix="tunery-", dir=None if fits else "/tmp"))
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        rules = Rules(
            folder=str(self._folder),
            metric=options.minimize or options.maximize,
            maximize=options.maximize is not None,
            keeps_best=options.score == "best",
            max_steps=options.max_steps,
        )
        setup = Setup(
            rules=rules,
            runner=pickle.dumps(target.runner(scratch)),
            directory=str(self._plan.directory),
            import_path=target.import_path,
            sources=target.sources,
            libraries=target.libraries,
            reuse=options.reuse and target.can_reuse,
        )
        if target.libraries is None:
            self._notify(
                "Each trial imports its libraries itself, since the code sets environment "
                "variables first. Set those in the shell, and trials will start faster."
            )
        redactor = Redactor(secrets_in(os.environ) | target.secrets)
        executor = LocalExecutor(scratch, setup, redactor, self._notify)
        self._cleanup.callback(executor.close)
        return executor

    def _recover(self, cleanup: ExitStack) -> tuple[Engine, Spec] | None:
        """An engine with the recorded sweep in it, if there is one and it is to go on."""
        if not folders.has_record(self._folder):
            if not self._options.fresh:
                folders.check_whole(self._folder)
            return None
        self._take_lock(cleanup)
        reader = RecordReader(self._folder)
        if self._options.fresh or (opened := reader.last_opened()) is None:
            return None
        engine, spec = self._engine(opened.spec)
        # The scheduler of a changed sweep might make no sense of the old facts.
        is_same = str(spec.scheduler) == str(opened.spec.scheduler)
        reader.replay(engine.observe if is_same else engine.ledger.apply)
        if starts_anew(opened.spec, spec, engine.ledger.has_results, self._options, self._folder):
            return None
        return engine, spec

    def _engine(self, earlier: Spec | None) -> tuple[Engine, Spec]:
        plan, target = self._plan, self._target
        home = os.path.relpath(target.home, self._folder) if target.home else None
        spec = plan.spec(Target(target.name, target.code(), home), earlier)
        engine = Engine(
            algorithms.build_scheduler(spec.scheduler),
            algorithms.build_searcher(spec.search, plan.space, spec.seed),
            Slots(self._capacity, spec.workers),
            plan.demand,
            target.code,
        )
        return engine, spec

    def _check_target(self, executor: LocalExecutor) -> None:
        finished = executor.check()
        if finished.kind != "returned":
            reason = finished.reason.removesuffix(".")
            raise InputError(f"can't load {self._target.name}: {reason}.", self._target.key)

    def _claim_folder(self, cleanup: ExitStack, is_new: bool) -> FolderLock:
        if (lock := self._lock) is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = self._take_lock(cleanup)
            if folders.has_record(self._folder):
                raise FolderError(f"another sweep has just begun in {self._folder}. Run again.")
        lock.sign()
        if is_new and (earlier := folders.set_aside(self._folder)):
            self._notify(f"The sweep that was here is now in {earlier}.")
        return lock

    def _take_lock(self, cleanup: ExitStack) -> FolderLock:
        self._lock = FolderLock(self._folder)
        cleanup.callback(self._lock.release)
        return self._lock
