"""Checkpoints that a script saves by itself, and that the `checkpoints` glob finds.

The script may overwrite or remove them at any time, so the newest complete one is copied.
"""

import shutil
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunery.checkpoints.folders import Draft
from tunery.checkpoints.timer import SafetyTimer
from tunery.model.values import Step
from tunery.protocol.messages import Published
from tunery.worker.link import Link

# Nothing marks a checkpoint as complete. One that is closed is taken to be, if there is a newer one
# or if it has not changed for this many seconds.
_QUIET = 1.0


class _Match(NamedTuple):
    changed_at: float
    path: Path


class SelfSaved:
    def __init__(self, link: Link, work: Path, pattern: str) -> None:
        self._link = link
        self._work = work.resolve()
        self._pattern = pattern
        self._timer = SafetyTimer()
        self._steps: deque[tuple[float, Step]] = deque(maxlen=10_000)
        self._taken_at = max(map(_changed_at, work.glob(pattern)), default=0.0)
        self.latest: Published | None = None

    def saw_step(self, step: Step) -> None:
        self._steps.append((time.time(), step))

    def lacks(self, step: Step) -> bool:
        return self.latest is None or self.latest.step < step

    def look(self) -> None:
        if self._link.halt or self._link.save_asked or self._timer.is_due:
            with self._timer.saving():
                self._take(self._complete(self._new_matches()))

    def take_last(self, exited_cleanly: bool, was_cut_short: bool) -> None:
        """Once the program has gone. After a clean exit, whatever it saved is complete."""
        matches = self._new_matches()
        is_final = exited_cleanly and not was_cut_short
        self._take(matches if exited_cleanly else self._complete(matches), is_final)

    def _new_matches(self) -> list[_Match]:
        """The oldest first."""
        matches = (_Match(_changed_at(path), path) for path in self._work.glob(self._pattern))
        return sorted(match for match in matches if match.changed_at > self._taken_at)

    @staticmethod
    def _complete(matches: list[_Match]) -> list[_Match]:
        return (
            matches if matches and matches[-1].changed_at < time.time() - _QUIET else matches[:-1]
        )

    def _take(self, matches: list[_Match], is_final: bool = False) -> None:
        if not matches or not self._steps or _is_open(matches[-1].path):
            return
        match, start = matches[-1], self._link.start
        draft = Draft(Path(self._link.rules.folder), start.trial, start.attempt)
        if not _copy(match, draft.folder):
            draft.abandon()
            return
        step = self._steps[-1][1] if is_final else self._step_near(match.changed_at)
        self._taken_at, self._link.save_asked = match.changed_at, False
        self.latest = Published(step, *draft.publish(step))
        self._link.send(self.latest)

    def _step_near(self, moment: float) -> Step:
        """A script saves just before or just after it prints a step's metrics."""
        return min(self._steps, key=lambda seen: abs(seen[0] - moment))[1]


def _copy(match: _Match, folder: Path) -> bool:
    """False if the script changed or removed it meanwhile."""
    copy = shutil.copytree if match.path.is_dir() else shutil.copy2
    try:
        copy(match.path, folder / match.path.name)
    except OSError:
        if _changed_at(match.path) == match.changed_at:
            raise
    return _changed_at(match.path) == match.changed_at


def _changed_at(match: Path) -> float:
    with suppress(FileNotFoundError):
        return max(path.stat().st_mtime for path in (match, *match.rglob("*")))
    return 0.0


def _is_open(match: Path) -> bool:
    import psutil  # Most commands never need it.

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(Path(file.path).is_relative_to(match) for file in process.open_files()):
                return True
    return False
