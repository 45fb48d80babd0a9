"""Copies trials' logs between a sweep's folder and its place in `storage`."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunery.model import layout
from tunery.model.facts import Ended, Fact, Launched, Opened
from tunery.storage.location import Storage
from tunery.storage.parallel import for_each

_INTERVAL = 10.0
_BYTES_A_SECOND = 100_000
"""A running trial's log is sent whole, so a long one is sent less often."""


def fetch_log(depot: Storage, folder: Path, path: str) -> None:
    with suppress(FileNotFoundError):
        text = depot.read(path)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text)


class LogSender:
    """It works in the background. A log that can't be sent holds nothing up."""

    def __init__(self, home: Storage, folder: Path) -> None:
        self._home = self._depot = home
        self._folder = folder
        self._open: dict[int, list[str]] = {}
        self._ended: list[str] = []
        self._sent: dict[str, tuple[int, float]] = {}
        self._stirred = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="tunery-logs", daemon=True)
        self._thread.start()

    def observe(self, facts: Sequence[Fact]) -> None:
        """Before they are acted on."""
        for fact in facts:
            match fact:
                case Opened():
                    self._depot = self._home.below(layout.depot_of(fact.sweep))
                case Launched():
                    ranks = range(fact.allocation.replicas)
                    logs = self._open[fact.trial] = [layout.log_of(fact.trial, r) for r in ranks]
                    for path in logs if fact.attempt > 1 else ():
                        self._go_on_with(path)
                case Ended():
                    self._ended += self._open.pop(fact.trial, ())
                    self._stirred.set()

    def close(self) -> None:
        self._is_closing = True
        self._stirred.set()
        self._thread.join()

    def _go_on_with(self, path: str) -> None:
        """It may have been begun under another controller."""
        if not (self._folder / path).exists():
            with suppress(OSError):
                fetch_log(self._depot, self._folder, path)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._stirred.wait(_INTERVAL)
            self._stirred.clear()
            is_last = self._is_closing
            ended = {self._ended.pop() for _ in range(len(self._ended))}
            running = (path for paths in list(self._open.values()) for path in paths)
            for_each(ended.union(filter(self._is_due, running)), self._send, at_once=8)
            for path in ended:
                self._sent.pop(path, None)

    def _is_due(self, path: str) -> bool:
        size, when = self._sent.get(path, (0, 0.0))
        return time.monotonic() - when > max(_INTERVAL, size / _BYTES_A_SECOND)

    def _send(self, path: str) -> None:
        with suppress(OSError):
            if (self._folder / path).stat().st_size != self._sent.get(path, (0, 0.0))[0]:
                self._depot.write(path, text := (self._folder / path).read_bytes())
                self._sent[path] = (len(text), time.monotonic())
