"""Keeps a sweep up to date with a running Optuna study. No fault here reaches the user's program.

Optuna's storage stays the truth, and the sweep follows it. Of several processes that share a
storage, the one that has the folder's lock records the trials of all. When it leaves, another
takes over.
"""

import atexit
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import takewhile
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import FrozenTrial

from tunery.display.text import printable, short_path
from tunery.model import layout
from tunery.model.errors import FolderError, TuneryError
from tunery.model.secrets import Redactor
from tunery.optuna._recording import (
    Cause,
    StudyRecord,
    holds_other_study,
    import_history,
    is_other_study,
    other_study_error,
    write_study_file,
)
from tunery.optuna._steering import StudySteering
from tunery.optuna._values import Unfinished, objectives_of, trials_of
from tunery.record.folder import has_record, set_aside
from tunery.record.lock import FolderLock, is_locked
from tunery.runtime.start import dated_path
from tunery.runtime.steering import RequestInbox
from tunery.runtime.sweep_writer import SweepWriter

_COMMIT_INTERVAL = 0.5
"""Seconds for which a running trial's news may wait. A trial's end is committed at once."""
_IDLE_SECONDS = 2.0
"""The sweep is closed when no trial has been running for this long, as after `ask` and `tell`."""
_MOST_QUICK_RUNS = 10
"""After this many runs, the program is taken to call `optimize` in a loop, and closing waits."""
_OPENING_TRIES = 3
_UNNAMED = "no-name-"

_announced: set[Path] = set()
_open_mirrors: set["Mirror"] = set()
"""The mirrors that hold a folder. A forked child keeps its parent's here, and never closes them:
closing an inherited SQLite connection could harm the record.
"""


@atexit.register
def close_idle_mirrors(folder: Path | None = None) -> None:
    """Close this process's sweeps that no `optimize` is using: all, or only the one in `folder`."""
    for mirror in list(_open_mirrors):
        if folder in (None, mirror.folder) and not mirror.is_optimizing:
            mirror.close()


def notify(text: str) -> None:
    # One write, so that the lines of several processes don't mix.
    print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)


class Mirror:
    """The sweep of one study. It has no folder until `open` is called.

    Args:
        study: A plain study on the same storage, whose calls are not mirrored.
        folder: The folder that the user gave, or None for a default one.
        restored: How many of the study's trials came from that folder.
    """

    def __init__(self, study: optuna.Study, folder: Path | None, restored: int = 0) -> None:
        self.pid = os.getpid()
        self._study = study
        self._place = _place_of(study._storage)
        self._is_default = folder is None
        self.folder = folder or Path(_default_folder(study.study_name, self._place))
        self._restored = restored
        self.is_off = False
        """True once a fault has ended the recording."""
        self.causes: dict[int, Cause] = {}
        """Why trials failed or were pruned, by number. Optuna's storage doesn't keep that."""
        self._lock = threading.RLock()
        self._record: StudyRecord | None = None
        self._unfinished = Unfinished()
        self._running: set[int] = set()
        """The numbers of the trials that this process runs."""
        self._active_at = 0.0
        self._runs = 0
        self._is_announced = False
        """True once a trial has begun here, and the user has been told of the sweep."""
        self._stops: list[Callable[[], None]] = []
        """A function that stops it, for each running call of `optimize`."""
        self._inbox: RequestInbox | None = None
        with self._guarded():
            self.folder = self.folder.absolute()

    @property
    def is_open(self) -> bool:
        return self._record is not None

    @property
    def is_optimizing(self) -> bool:
        return bool(self._stops)

    def id_of(self, number: int) -> int:
        """Return the id that a trial has in the sweep, or will most likely get."""
        with self._lock:
            return (self._record and self._record.id_of(number)) or number + 1

    def announce(self, remark: str) -> None:
        """Say once where the sweep is. A program that has silenced Optuna gets one line in all."""
        if self._is_announced:
            return
        is_silenced = _announced and optuna.logging.get_verbosity() > optuna.logging.INFO
        if not (self.folder in _announced or self.is_off or is_silenced):
            path = shlex.quote(short_path(self.folder))
            notify(f"Tunery records this study. To see it, run `tunery status {path}`.{remark}")
            _announced.add(self.folder)
        self._is_announced = True

    def open(self) -> None:
        """Take the folder, unless another process has it."""
        with self._guarded():
            self._active_at = time.monotonic()
            for tries_left in reversed(range(_OPENING_TRIES)):
                if self._record or self.is_off or is_locked(self.folder):
                    return
                try:
                    self._open()
                except FolderError:
                    # Another process may have taken the folder at the same moment.
                    if not (tries_left or is_locked(self.folder)):
                        raise

    def begin(self, number: int) -> None:
        """Record that this process has started a trial."""
        with self._guarded():
            self._running.add(number)
            self._pull()

    def follow(self, trial: FrozenTrial) -> None:
        """Record a running trial's new parameters and reports."""
        with self._guarded():
            if self._record:
                self._record.update(trial)

    def note(self, number: int, name: str, value: object) -> None:
        with self._guarded():
            if self._record:
                self._record.note(number, name, value)

    def sync(self) -> None:
        """Record and commit whatever the storage has that the sweep lacks."""
        self.open()
        with self._guarded():
            self._pull()
            if self._record:
                self._record.writer.commit()

    def catch_up(self) -> None:
        """Bring the sweep up to date for a reader, and leave it open or closed as it was."""
        with self._lock:
            if self._record:
                self.sync()
            elif not self._runs or self._unfinished.has_news(trials_of(self._study)):
                self.sync()
                self.close()

    @contextmanager
    def optimizing(self, stop: Callable[[], None]) -> Iterator[None]:
        """Keep the sweep open during a call of `optimize`, which `stop` ends."""
        error = ""
        self._stops.append(stop)
        try:
            yield
        except BaseException as raised:
            error = type(raised).__name__
            raise
        finally:
            self._stops.remove(stop)
            if self._is_announced:  # Otherwise no trial has begun.
                self.sync()
                if error:
                    self.close(f"`optimize` was ended by {error}")
                elif self._runs <= _MOST_QUICK_RUNS:
                    self.close()

    def close(self, reason: str = "its Optuna study has no trial running") -> None:
        """Record what is left, and release the folder."""
        if self.pid != os.getpid():
            return
        with self._guarded():
            while self._record:
                self._pull()
                self._record.give_up(self._running)
                write_study_file(self.folder, self._study.study_name, self._study.user_attrs)
                self._release(reason)
                # Another process may have ended its last trial while this one had the folder.
                if self._place and self._unfinished.has_news(trials_of(self._study)):
                    self.open()

    def _open(self) -> None:
        study, self._unfinished = self._study, Unfinished()
        if self._is_default and not self._runs and holds_other_study(self.folder, study):
            self._set_aside()
        if not has_record(self.folder):
            past = list(takewhile(lambda trial: trial.state.is_finished(), trials_of(study)))
            if past:
                import_history(study, past, self.folder)
        objectives = objectives_of(study.directions, study.metric_names)
        writer = SweepWriter(self.folder, objectives, name="an Optuna study")
        self._record = record = StudyRecord(writer, self._restored)
        self._runs += 1
        _open_mirrors.add(self)
        if not self._restored and is_other_study(writer.sweep_state, writer.id_of, study):
            self._release("")
            raise other_study_error(self.folder)
        steering: Any = StudySteering(study, self._recorded_id, self._stops)
        self._inbox = RequestInbox(str(self.folder), writer.sweep_state.epoch, steering)
        threading.Thread(target=self._tend, args=(record,), name="tunery", daemon=True).start()

    def _recorded_id(self, number: int) -> int:
        self.sync()
        return self.id_of(number)

    def _release(self, reason: str) -> None:
        record, self._record = self._record, None
        _open_mirrors.discard(self)
        if self._inbox:
            self._inbox.close(wait=False)
        if record:
            record.writer.close(reason)

    def _set_aside(self) -> None:
        """Move away the sweep of a study that was deleted, and whose name this one has taken."""
        lock = FolderLock(self.folder)
        try:
            earlier = (
                set_aside(self.folder) if holds_other_study(self.folder, self._study) else None
            )
        finally:
            lock.release()
        if earlier:
            notify(f"The sweep of an earlier study of this name is now in {short_path(earlier)}.")

    def _pull(self) -> None:
        if self._record is None:
            return
        for trial in self._unfinished.among(trials_of(self._study)):
            if trial.state.is_finished():
                self._running.discard(trial.number)
                self._record.update(trial, self.causes.pop(trial.number, None))
            else:
                self._record.update(trial)

    def _tend(self, record: StudyRecord) -> None:
        """Commit the news of running trials, and close an idle sweep. This is a thread's body."""
        while self._record is record:
            time.sleep(_COMMIT_INTERVAL)
            with self._guarded():
                if self._record is not record:
                    return
                record.writer.commit()
                is_idle = time.monotonic() - self._active_at > _IDLE_SECONDS
                if is_idle and not (self._running or self._stops) and self._is_for_any_thread:
                    self.close()

    @property
    def _is_for_any_thread(self) -> bool:
        """False for a SQLite database in memory, which only the thread that made it can see."""
        return bool(self._place) or isinstance(self._study._storage, InMemoryStorage)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the lock. On an error, warn once and stop recording, so that the study goes on."""
        with self._lock:
            try:
                yield
            except BaseException as error:
                with suppress(Exception):
                    self._release("its recording was cut short")
                if not isinstance(error, Exception):
                    raise  # After Ctrl-C, the next call opens the sweep again.
                if not self.is_off:
                    self.is_off = True
                    notify(_warning(error, self.folder))


def _warning(error: Exception, folder: Path) -> str:
    is_plain = isinstance(error, TuneryError | OSError)
    cause = str(error) if is_plain else f"{type(error).__name__}: {error}"
    cause = Redactor(()).text(cause).partition("\n")[0].partition(". ")[0].rstrip(".")
    return (
        f"Tunery can't record this study in {short_path(folder)}: {cause}. The study goes on. "
        "To record it elsewhere, give `create_study` a `path`."
    )


def _place_of(storage: BaseStorage) -> str:
    """Describe where a storage keeps its studies. It is empty for one that lives in memory."""
    if isinstance(storage, InMemoryStorage):
        return ""
    backend = getattr(storage, "_backend", storage)
    if file := getattr(backend, "_file_path", None):
        return os.path.relpath(str(file))
    if (url := getattr(getattr(backend, "engine", None), "url", None)) is None:
        return type(backend).__name__
    if url.get_backend_name() != "sqlite":
        return f"{url.host}:{url.port}/{url.database}"
    return "" if url.database in (None, "", ":memory:") else os.path.relpath(url.database)


def _default_folder(study_name: str, place: str) -> str:
    """Return a new folder for a study in memory, and always the same one for a stored study."""
    name = "" if study_name.startswith(_UNNAMED) else re.sub(r"\W+", "_", study_name)[:40]
    name = name.strip("_") or "study"
    if not place:
        return dated_path(name)
    digest = sha256(os.fsencode(f"{place} {study_name}")).hexdigest()
    return f"{layout.RUNS}/{name}-{digest[:8]}"
