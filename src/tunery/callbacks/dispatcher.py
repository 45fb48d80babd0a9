"""Calls a sweep's callbacks in a thread of their own, once each event is committed."""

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
_COMMIT: "msgspec.json.Decoder[list[Fact]]" = msgspec.json.Decoder(list[Fact])
_PATIENCE = 5.0
"""Seconds of waiting before the user is told what for."""

_GLANCE = 0.1

_LIBRARIES = {"tensorboard": "tensorboardX", "mlflow": "mlflow"}


class CommitQueue:
    """One thread puts, and never waits for the other, which takes."""

    def __init__(self) -> None:
        self.error: OSError | None = None
        """Why it closed early."""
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
        """Waits for the next commit. None means that there will be no more."""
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
        commit: list[Fact] = from_json(line, _COMMIT)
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


class CallbackDispatcher:
    """Making one checks the callbacks, and writes nothing."""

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
        for index, given in enumerate(callbacks):
            with under("callbacks", index):
                if isinstance(given, Algorithm):
                    given = _make_logger(given, directory, folder)
                self._callbacks.append(given)
        self._have_raised: set[int] = set()
        self._is_dismissed = False
        self._backlog = CommitQueue()
        # A daemon, since a callback may never return.
        self._thread = threading.Thread(target=self._work, name="tunery-callbacks", daemon=True)

    def follow(
        self, record: Record, sweep_state: SweepState, reports: Callable[[int], list[Reported]]
    ) -> Record:
        """The record to commit to. `sweep_state` is the sweep before this run."""
        self._translator = EventTranslator(
            copy.deepcopy(sweep_state), self._folder, self._objects, reports
        )
        for callback in self._callbacks:
            if isinstance(callback, Logger):
                callback.translator = self._translator
        return _QueueingRecord(record, self._backlog)

    def begin(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Nothing more will be committed."""
        self._backlog.close()

    @property
    def is_calling(self) -> bool:
        """Whether this is a callback's own thread, which must not wait for the callbacks."""
        return threading.current_thread() is self._thread

    def wait(self) -> None:
        """Until every event has been told, or the callbacks are dismissed."""
        waited = 0.0
        try:
            while self._thread.is_alive() and not (self._is_dismissed or self.is_calling):
                self._thread.join(_GLANCE)
                if waited < _PATIENCE <= (waited := waited + _GLANCE):
                    self._notify("Waiting for the callbacks. To skip them, press Ctrl-C twice.")
        except KeyboardInterrupt:
            self.dismiss()
            raise

    def dismiss(self) -> None:
        """Drops the events that are still to be told. Safe in a signal handler."""
        self._is_dismissed = True

    def _work(self) -> None:
        while (commit := self._backlog.take()) is not None:
            for fact in commit:
                self._tell(self._translator.events_of(fact))
            if self._backlog.is_empty:
                loggers = [each for each in self._callbacks if isinstance(each, Logger)]
                self._tell([("flush", tuple)], loggers)
        if error := self._backlog.error:
            self._notify(
                "The callbacks will hear no more of this run, since its events can't be kept in "
                f"the temporary folder: {error.strerror or error}. The sweep is unharmed."
            )
        self._tell(self._translator.last_events())

    def _tell(self, events: Iterable[Event], only: Sequence[object] | None = None) -> None:
        for name, arguments in events:
            for callback in self._callbacks if only is None else only:
                try:
                    if not self._is_dismissed and (method := getattr(callback, name, None)):
                        method(*arguments())
                except BaseException as error:  # `sys.exit` would end this thread in silence.
                    self._report(callback, name, error)

    def _report(self, callback: object, method: str, error: BaseException) -> None:
        if id(callback) in self._have_raised:
            return
        self._have_raised.add(id(callback))
        if isinstance(callback, Logger):
            head = f"Logging to {type(callback).__name__} failed"
        else:
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(last.filename).name}, line {last.lineno}"
            head = f"The callback {type(callback).__name__} raised in {method} ({place})"
        cause = " ".join("".join(traceback.format_exception_only(error)).split()).removesuffix(".")
        text = f"{head}: {cause}. The sweep goes on, and further errors from it won't be shown."
        self._notify(Redactor(secrets_in(os.environ, [text])).text(text))


class _QueueingRecord:
    def __init__(self, record: Record, backlog: CommitQueue) -> None:
        self._record = record
        self._backlog = backlog

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        self._backlog.put(facts)

    def maintain(self) -> float | None:
        return self._record.maintain()


def _make_logger(named: Algorithm, directory: Path, folder: Path | None) -> Logger:
    if find_spec(library := _LIBRARIES[named.name]) is None:
        raise not_installed(library, named.name)
    if named.name == "mlflow":
        from tunery.callbacks.mlflow import MLflow

        return MLflow(directory, **named.arguments)
    from tunery.callbacks.tensorboard import TensorBoard

    if given := named.arguments.get("logdir"):
        return TensorBoard(directory / Path(given).expanduser())
    if folder is None:
        raise InputError("this simulation has no folder to log to. Give `path` or `logdir`.")
    return TensorBoard(folder / "tensorboard")
