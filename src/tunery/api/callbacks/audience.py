"""A sweep's callbacks, and the thread that tells them of what has been committed."""

import copy
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tunery.api.callbacks.backlog import Backlog
from tunery.api.callbacks.events import Event, Retelling
from tunery.api.callbacks.loggers import Logger, prepare_logger
from tunery.api.plan import Plan
from tunery.controller.ports import Record
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import under
from tunery.model.facts import Fact, Reported
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.spec import Algorithm

_PATIENCE = 5.0
"""Seconds of waiting before the user is told what for."""
_GLANCE = 0.1


class Audience:
    """Making one checks the callbacks, and writes nothing."""

    def __init__(self, plan: Plan, folder: Path | None, notify: Callable[[str], None]) -> None:
        self._folder = folder
        self._objects = plan.space.objects
        self._notify = notify
        self._callbacks: list[object] = []
        for index, given in enumerate(plan.options.callbacks):
            with under("callbacks", index):
                is_named = isinstance(given, Algorithm)
                self._callbacks.append(
                    prepare_logger(given, plan.directory, folder) if is_named else given
                )
        self._have_raised: set[int] = set()
        self._is_dismissed = False
        self._backlog = Backlog()
        # A daemon, since a callback may never return.
        self._thread = threading.Thread(target=self._work, name="tunery-callbacks", daemon=True)

    def follow(
        self, record: Record, sweep_state: SweepState, reports: Callable[[int], list[Reported]]
    ) -> Record:
        """The record to commit to. `sweep_state` is the sweep before this run."""
        self._retelling = Retelling(
            copy.deepcopy(sweep_state), self._folder, self._objects, reports
        )
        for callback in self._callbacks:
            if isinstance(callback, Logger):
                callback.told = self._retelling
        return _Overheard(record, self._backlog)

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
                self._tell(self._retelling.events_of(fact))
            if self._backlog.is_empty:
                loggers = [each for each in self._callbacks if isinstance(each, Logger)]
                self._tell([("flush", tuple)], loggers)
        if error := self._backlog.error:
            self._notify(
                "The callbacks will hear no more of this run, since its events can't be kept in "
                f"the temporary folder: {error.strerror or error}. The sweep is unharmed."
            )
        self._tell(self._retelling.last_events())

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


class _Overheard:
    def __init__(self, record: Record, backlog: Backlog) -> None:
        self._record = record
        self._backlog = backlog

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        self._backlog.put(facts)

    def tend(self) -> float | None:
        return self._record.tend()
