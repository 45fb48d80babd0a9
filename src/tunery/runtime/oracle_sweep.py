"""The sweep behind a `tn.Oracle`.

It has no controller thread. Each call is one turn of the controller, in the caller's thread.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tunery.controller.on_demand import UNLIMITED, OnDemandEngine
from tunery.controller.ports import Checkpoints
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import InputError, NotLiveError, SweepError
from tunery.model.facts import Closed, Opened
from tunery.model.spec import Target
from tunery.runtime.ask_tell import AskTellService, CheckedAskTell
from tunery.runtime.backends import InProcessBackend
from tunery.runtime.plan import Plan
from tunery.runtime.startup import ControllerSource, build_controller, dispatcher_for
from tunery.runtime.steering import RequestInbox, Steering
from tunery.transport.messages import ControlMessage, Envelope, Start

if TYPE_CHECKING:
    from tunery.runtime.job_role import Chief

T = TypeVar("T")
_open_sweeps: dict[Path, "OracleSweep"] = {}
"""The open sweeps of this process, by folder."""
_opening = threading.Lock()
# The sweeps that a forked child inherited. They are kept from the garbage collector, since closing
# an inherited SQLite connection could harm the record.
_inherited: list["OracleSweep"] = []


class OracleSweep(ControllerSource):
    """An open ask-and-tell sweep, and the `SweepSource` for its results."""

    def __init__(
        self, plan: Plan, folder: Path, notify: Callable[[str], None], chief: "Chief | None" = None
    ) -> None:
        if plan.options.confirm:
            raise InputError(
                "Tunery doesn't run these trials, so it can't give them fresh seeds. To judge each "
                "config by several runs, use `repeats`.",
                ("confirm",),
            )
        self.folder = folder
        self.objects: Mapping[str, object] = plan.space.objects
        self.is_live = True
        self._notify = notify
        self._key = folder.resolve()
        self._backend = _OracleBackend()
        self._unusable: str | None = None
        """The error message for all further calls, or None while calls are allowed."""
        self._inbox: RequestInbox | None = None
        self._dispatcher = dispatcher_for(plan, folder, notify)
        with _opening:
            # When a notebook's cell runs again, its variable still holds the previous Oracle.
            if earlier := _open_sweeps.get(self._key):
                earlier.close("a newer Oracle has taken this one's `path` over. Use that one.")
            with ExitStack() as cleanup:
                self._controller = build_controller(
                    plan, self._backend, folder, cleanup, notify, self._dispatcher, chief
                )
                self._cleanup = cleanup.pop_all()
            assert isinstance(self._controller.engine, OnDemandEngine)
            self._engine = self._controller.engine
            self._warnings_shown = len(self._engine.sweep_state.warnings)
            _open_sweeps[self._key] = self
            with self._turn():
                self._service = AskTellService(self._engine)
        self._inbox = self._listen(plan, chief.role.home.url if chief else str(folder))

    def _listen(self, plan: Plan, url: str) -> RequestInbox:
        """Start answering the steering and ask-and-tell requests of other processes."""
        steering = Steering(plan, self._controller, self._commit)
        ask_tell = CheckedAskTell(self.call, plan.options.objectives)
        verbs = (ask_tell.ask, ask_tell.report, ask_tell.tell, ask_tell.fail)
        inbox = RequestInbox(
            url, self._engine.sweep_state.epoch, steering, {v.__name__: v for v in verbs}
        )
        if not self.is_live:
            inbox.close()
        return inbox

    def _commit(self, change: Callable[[], T]) -> T:
        """Apply a steering change, and return its result once it is committed."""
        with self._controller.lock:
            if not self.is_live or self._engine.is_closing:
                raise NotLiveError("the sweep has ended. Make another Oracle on its `path`.")
            return self.call(lambda _: change())

    @property
    def now(self) -> float:
        return self._controller.now if self.is_live else self._engine.sweep_state.time

    def call(self, request: Callable[[AskTellService], T]) -> T:
        """Run `request` in a turn of the controller, and return its result once it is committed."""
        with self._locked():
            if self._unusable:
                raise InputError(self._unusable)
            if not self.is_live:
                return request(self._service)  # No trial is out and none can start.
            with self._turn():
                self._service.expire()
                try:
                    return request(self._service)
                except InputError as error:
                    refusal = error
            raise refusal

    def close(
        self, message: str = "this Oracle is closed. Make another on the same `path`."
    ) -> None:
        """Close the sweep and release its folder.

        Later calls raise with the `message`, unless the sweep had already ended by itself.
        """
        with self._locked():
            if self.is_live:
                self._unusable = message
                with self._turn():
                    self._engine.leave(Closed("its Oracle was closed", "interrupted"))
        if self._inbox:
            self._inbox.close()  # Its last reply may be on its way.

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the controller's lock. Afterwards, wait for the callbacks if the sweep has ended.

        That wait is outside the lock, since a callback may read the sweep.
        """
        try:
            with self._controller.lock:
                yield
        finally:
            if self._dispatcher and not self.is_live:
                self._dispatcher.wait()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Run one turn of the controller, and show its warnings. An error closes the Oracle."""
        sweep_state = self._engine.sweep_state
        with _deferring_ctrl_c():
            try:
                with self._controller.turn():
                    yield
            except BaseException as error:
                # What is in memory may now be ahead of the record, so it must not be built on.
                self._unusable = "an earlier call did not finish. Make a new Oracle on this `path`."
                self._release()
                if not isinstance(error, OSError):
                    raise
                raise SweepError(
                    f"the sweep in {self.folder} can't go on: {error.strerror or error}. Earlier "
                    "calls are safe. Fix the cause, and make an Oracle on the same `path`."
                ) from None
            if sweep_state.closed:
                self._release()
        for warning in sweep_state.warnings[self._warnings_shown :]:
            self._warnings_shown += 1
            self._notify(warning)

    def _release(self) -> None:
        """Release the folder, and stop answering requests."""
        self.is_live = False
        self._cleanup.close()
        _open_sweeps.pop(self._key, None)
        if self._inbox:
            self._inbox.close(wait=False)

    def disown(self) -> None:
        """Disable this copy in a forked child, which must not write the record or hold the lock."""
        self.is_live, self._inbox = False, None
        self._unusable = (
            "an Oracle serves only the process that made it. "
            "Send `trial.config` to other processes, and tell their results from that one."
        )
        self._controller.lock = threading.RLock()
        os.close(self._backend.lock)


class OutsideExecutor:
    """An `Executor` that does nothing, since the user runs the trials.

    It also serves as the checkpoint storage, which is always empty.
    """

    def now(self) -> float:
        return time.monotonic()

    def start(self, start: Start) -> None:
        pass

    def order(self, trial: int, order: ControlMessage) -> None:
        pass

    def poll(self, timeout: float | None) -> list[Envelope]:
        return []

    def request_capacity(self, capacity_request: object) -> None:
        pass

    def wake(self) -> None:
        pass

    def close(self) -> None:
        pass

    def stored(self) -> Iterable[str]:
        return ()

    def is_whole(self, path: str, size: int) -> bool:
        return False

    def remove(self, path: str) -> None:
        pass


class _OracleBackend(InProcessBackend):
    """The backend of an Oracle. It keeps the lock's descriptor, so that a fork can close it."""

    hosts = UNLIMITED
    lock: int

    def __init__(self) -> None:
        self._checkpoints = executor = OutsideExecutor()
        super().__init__(Target("ask and tell", code="", is_outside=True), executor)
        self.secrets: set[str] = set()

    def hold(self, lock: int) -> None:
        self.lock = lock

    def open(self, sweep_state: SweepState, opened: Opened) -> Checkpoints:
        return self._checkpoints


@contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Defer a first Ctrl-C until the block has ended, so that it can't interrupt a commit.

    A second one raises at once, in case a searcher hangs.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    presses: list[int] = []

    def hold(number: int, *_: object) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if presses:
        raise KeyboardInterrupt


def _disown_all() -> None:
    """Disable every open Oracle in a child process, just after a fork."""
    global _opening
    _opening = threading.Lock()
    while _open_sweeps:
        _inherited.append(sweep := _open_sweeps.popitem()[1])
        sweep.disown()


os.register_at_fork(after_in_child=_disown_all)
