"""Checkpoints that a script saves by itself, and that the `checkpoints` glob finds.

The script may overwrite or remove them at any time, so the newest complete one is copied.
"""

import shutil
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from tunery.checkpoints.folders import Draft
from tunery.checkpoints.timer import SafetyTimer
from tunery.model.values import Step
from tunery.protocol.messages import Published
from tunery.worker.link import Link

# Nothing marks a checkpoint as complete. One that is closed and has not changed for this many
# seconds is taken to be.
_QUIET = 1.0


class SelfSaved:
    def __init__(self, link: Link, work: Path, pattern: str) -> None:
        self._link = link
        self._work = work
        self._pattern = pattern
        self._timer = SafetyTimer()
        self._steps: deque[tuple[float, Step]] = deque(maxlen=10_000)
        self._taken_at = max(map(_changed_at, work.glob(pattern)), default=0.0)
        # Of the last copy.
        self.step: Step | None = None
        self.path: str | None = None

    def saw_step(self, step: Step) -> None:
        self._steps.append((time.time(), step))

    def look(self, urgently: bool) -> None:
        if urgently or self._timer.is_due:
            with self._timer.saving():
                self._take(self._newest(before=time.time() - _QUIET), None)

    def take_last(self) -> None:
        """After a clean exit, when whatever the script saved is complete."""
        if self._steps:
            self._take(self._newest(before=float("inf")), self._steps[-1][1])

    def _newest(self, before: float) -> tuple[float, Path] | None:
        matches = [(_changed_at(match), match) for match in self._work.glob(self._pattern)]
        return max((match for match in matches if self._taken_at < match[0] < before), default=None)

    def _take(self, newest: tuple[float, Path] | None, step: Step | None) -> None:
        if newest is None or not self._steps or _is_open(newest[1]):
            return
        changed_at, match = newest
        if step is None:
            # A script saves just before or just after it prints a step's metrics.
            _, step = min(self._steps, key=lambda seen: abs(seen[0] - changed_at))
        start = self._link.start
        draft = Draft(Path(self._link.rules.folder), start.trial, start.attempt)
        with suppress(FileNotFoundError):
            (shutil.copytree if match.is_dir() else shutil.copy2)(match, draft.folder / match.name)
        if _changed_at(match) != changed_at:
            draft.abandon()
            return
        self._taken_at, self.step = changed_at, step
        self.path, size = draft.publish(step)
        self._link.save_asked = False
        self._link.send(Published(step, self.path, size))


def _changed_at(match: Path) -> float:
    with suppress(FileNotFoundError):
        return max(path.stat().st_mtime for path in (match, *match.rglob("*")))
    return 0.0


def _is_open(match: Path) -> bool:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(Path(file.path).is_relative_to(match) for file in process.open_files()):
                return True
    return False
