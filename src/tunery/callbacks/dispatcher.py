"""Calling a sweep's callbacks in a thread of their own, once each event is committed.

The controller only adds each commit to a queue, so a slow callback never delays a trial.
"""

import copy
import os
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import msgspec

from tunery.callbacks.events import Event, EventTranslator
from tunery.callbacks.logger import Logger
from tunery.controller.ports import Record
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import InputError, not_installed, under
from tunery.model.facts import Fact, Reported
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.spec import Algorithm
from tunery.record.schema import from_json, to_json

_MOST_IN_MEMORY = 4 << 20
"""Bytes of queued commits beyond which the queue moves to a temporary file."""
_COMMIT_DECODER: "msgspec.json.Decoder[list[Fact]]" = msgspec.json.Decoder(list[Fact])
_SECONDS_BEFORE_NOTICE = 5.0
"""Seconds to wait for the callbacks before telling the user about the wait."""

_POLL_SECONDS = 0.1

_LIBRARIES = {"tensorboard": "tensorboardX", "mlflow": "mlflow"}
"""The module that each built-in logger needs."""


class CallbackDispatcher:
    """The thread that delivers a sweep's events to its callbacks.

    Creating a dispatcher checks the callbacks and writes nothing. Then call `follow` and `begin` to
    start it, and `close` and `wait` to finish.

    Args:
        callbacks: The user's objects, and the names and arguments of built-in loggers.
        objects: The Python objects in the space, to put back into recorded configs.
        directory: The directory that a logger's relative paths start from.
        folder: The sweep's folder, or None for a simulation that has none.
        notify: Shows a message to the user.
    """

    def __init__(
        self,
        callbacks: Sequence[object],
        objects: Mapping[str, object],
        directory: Path,
        folder: Path | None,
        notify: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._objects = objects
        self._notify = notify
        self._callbacks: list[object] = []
        for index, callback in enumerate(callbacks):
            with under("callbacks", index):
                if isinstance(callback, Algorithm):
                    callback = _make_logger(callback, directory, folder)
                self._callbacks.append(callback)
        self._have_raised: set[int] = set()
        self._is_dismissed = False
        self._queue = CommitQueue()
        # A daemon, since a callback may never return.
        self._thread = threading.Thread(target=self._run, name="tunery-callbacks", daemon=True)

    def follow(
        self, record: Record, sweep_state: SweepState, reports: Callable[[int], list[Reported]]
    ) -> Record:
        """Return a wrapper of `record` that also queues each commit for the callbacks.

        `sweep_state` is the state before this run. `reports` reads a trial's recorded reports.
        """
        self._translator = EventTranslator(
            copy.deepcopy(sweep_state), self._folder, self._objects, reports
        )
        for callback in self._callbacks:
            if isinstance(callback, Logger):
                callback.translator = self._translator
        return _QueueingRecord(record, self._queue)

    def begin(self) -> None:
        """Start delivering events."""
        self._thread.start()

    def close(self) -> None:
        """Mark the end of the commits. Those that are queued are still delivered."""
        self._queue.close()

    @property
    def is_calling(self) -> bool:
        """True in the callbacks' own thread, which must not wait for the callbacks."""
        return threading.current_thread() is self._thread

    def wait(self) -> None:
        """Block until every event has been delivered, or `dismiss` is called."""
        waited = 0.0
        try:
            while self._thread.is_alive() and not (self._is_dismissed or self.is_calling):
                self._thread.join(_POLL_SECONDS)
                if waited < _SECONDS_BEFORE_NOTICE <= (waited := waited + _POLL_SECONDS):
                    self._notify("Waiting for the callbacks. To skip them, press Ctrl-C twice.")
        except KeyboardInterrupt:
            self.dismiss()
            raise

    def dismiss(self) -> None:
        """Drop the events that have not been delivered. This is safe in a signal handler."""
        self._is_dismissed = True

    def _run(self) -> None:
        while (commit := self._queue.take()) is not None:
            for fact in commit:
                self._deliver(self._translator.events_of(fact))
            if self._queue.is_empty:
                loggers = [c for c in self._callbacks if isinstance(c, Logger)]
                self._deliver([("flush", tuple)], loggers)
        if error := self._queue.error:
            self._notify(
                "The callbacks get no more events in this run, since events can't be queued in "
                f"the temporary folder: {error.strerror or error}. The sweep is not affected."
            )
        self._deliver(self._translator.last_events())

    def _deliver(self, events: Iterable[Event], only: Sequence[object] | None = None) -> None:
        """Call each event's method on all the callbacks, or just on those in `only`."""
        for name, arguments in events:
            for callback in self._callbacks if only is None else only:
                try:
                    if not self._is_dismissed and (method := getattr(callback, name, None)):
                        method(*arguments())
                except BaseException as error:  # `sys.exit` would end this thread in silence.
                    self._show_error(callback, name, error)

    def _show_error(self, callback: object, method: str, error: BaseException) -> None:
        """Show a callback's error to the user, unless that callback has raised before."""
        if id(callback) in self._have_raised:
            return
        self._have_raised.add(id(callback))
        if isinstance(callback, Logger):
            head = f"Logging to {type(callback).__name__} failed"
        else:
            last = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{Path(last.filename).name}, line {last.lineno}"
            head = f"The callback {type(callback).__name__} raised in {method} ({location})"
        cause = " ".join("".join(traceback.format_exception_only(error)).split()).removesuffix(".")
        text = f"{head}: {cause}. The sweep goes on, and further errors from it won't be shown."
        self._notify(Redactor(secrets_in(os.environ, [text])).text(text))


class CommitQueue:
    """An unbounded queue of commits, which moves to a temporary file when it grows large.

    The controller's thread puts commits in and never waits for the callbacks' thread to take them.
    """

    def __init__(self) -> None:
        self.error: OSError | None = None
        """The error that closed the queue early, if there was one."""
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._changed = threading.Condition()
        self._waiting = 0
        self._next_at = 0
        self._is_closed = False

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def put(self, commit: Sequence[Fact]) -> None:
        line = f"{to_json(commit)}\n".encode()
        with self._changed:
            if self._is_closed:
                return
            try:
                self._file.seek(0, os.SEEK_END)
                self._file.write(line)
                self._file.flush()
                self._waiting += 1
            except OSError as error:
                self.error, self._is_closed = error, True
            self._changed.notify()

    def take(self) -> list[Fact] | None:
        """Wait for the next commit and return it. Return None if there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            try:
                if not self._waiting:
                    self._file.close()
                    return None
                line = self._read()
            except OSError as error:
                self.error, self._is_closed = error, True
                return None
        commit: list[Fact] = from_json(line, _COMMIT_DECODER)
        return commit

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _read(self) -> bytes:
        self._file.seek(self._next_at)
        line = self._file.readline()
        self._next_at += len(line)
        self._waiting -= 1
        if not self._waiting:
            self._next_at = 0
            self._file.truncate(0)
        return line


class _QueueingRecord:
    """A `Record` that queues each commit for the callbacks once it is stored."""

    def __init__(self, record: Record, queue: CommitQueue) -> None:
        self._record = record
        self._queue = queue

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        self._queue.put(facts)

    def maintain(self) -> float | None:
        return self._record.maintain()


def _make_logger(named: Algorithm, directory: Path, folder: Path | None) -> Logger:
    """Create the built-in logger that the `callbacks` option names."""
    if find_spec(library := _LIBRARIES[named.name]) is None:
        raise not_installed(library, named.name)
    if named.name == "mlflow":
        from tunery.callbacks.mlflow import MLflow

        return MLflow(directory, **named.arguments)
    from tunery.callbacks.tensorboard import TensorBoard

    if logdir := named.arguments.get("logdir"):
        return TensorBoard(directory / Path(logdir).expanduser())
    if folder is None:
        raise InputError("this simulation has no folder to log to. Give `path` or `logdir`.")
    return TensorBoard(folder / "tensorboard")
