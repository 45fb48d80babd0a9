"""Copies what a report offers to save, and publishes a copy as a checkpoint when one is needed.

Training goes on changing a model after its report, so a checkpoint is never made from the live
object at a later time. A copy is cheap: it is not synced, and a small state stays in memory.
"""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tunery.model.errors import TuneryError
from tunery.model.values import Step
from tunery.storage.checkpoints import CANNOT_WRITE, CheckpointDraft, Save
from tunery.storage.saved_state import AS_REPORTED, AT_END_OF_STEP, dump_state, write_state
from tunery.transport.messages import Published, TimedSpan
from tunery.worker.link import Link
from tunery.worker.random_state import RandomGenerators, write_generators
from tunery.worker.save_timer import CopyBudget, SafetyTimer

_MAX_BYTES_IN_MEMORY = 64_000_000
_CHUNK = 1 << 20


@dataclass
class _Copy:
    """A snapshot of what one report offered to save."""

    step: Step
    score: float | None
    generators: bytes = b""
    files: dict[str, IO[bytes]] | None = None
    """The pickled state by file name, unless it is in `draft`."""
    draft: CheckpointDraft | None = None
    """The folder that `save` has filled."""
    is_published: bool = False


class Saver:
    """Holds the latest copy of an attempt's state. The `Session` decides when to use it."""

    def __init__(self, link: Link, generators: RandomGenerators, began: float) -> None:
        self.timer = SafetyTimer(began)
        self.copy_budget = CopyBudget(began)
        self.changes_late = False
        """True once the state has changed between a report and the end of its step."""
        self._link = link
        self._generators = generators
        self._copy: _Copy | None = None
        self._copy_seconds = 0.0
        """Seconds that the last copy took."""
        self._kept_score = link.start.kept_score
        self._kept_step: Step | None = None
        self._score_kept_before = self._kept_score

    @property
    def step(self) -> Step | None:
        """The step of the copy that is held, or None if there is none."""
        return self._copy.step if self._copy else None

    @property
    def is_published(self) -> bool:
        return self._copy is not None and self._copy.is_published

    @property
    def has_best(self) -> bool:
        """True if the sweep has `score: best`, and the trial has a checkpoint to keep."""
        return self._link.rules.keeps_best and self._kept_score is not None

    def is_best(self, step: Step, score: float | None) -> bool:
        """Return True if the sweep has `score: best`, and `score` beats every saved state."""
        rules = self._link.rules
        if not rules.keeps_best or score is None or not math.isfinite(score):
            return False
        # A step's later score replaces its earlier one.
        best = self._score_kept_before if step == self._kept_step else self._kept_score
        return best is None or (score > best if rules.maximize else score < best)

    def copy(self, step: Step, score: float | None, state: object, save: Save | None) -> None:
        """Replace the held copy with one of `state`, or of the files that `save` writes."""
        self.drop()
        began = time.monotonic()
        copy = self._copy = _Copy(step, score)
        with self._writing(is_pickling=save is None):
            if save is None:
                copy.files = {AS_REPORTED: self._pickled(state)}
            else:
                copy.draft = self._new_draft()
                if state is not None:
                    write_state(copy.draft.folder, state)
                save(copy.draft.folder)
            copy.generators = self._generators.states()
        self._copy_seconds = time.monotonic() - began
        self.copy_budget.spend(self._copy_seconds)

    def end_step(self, state: object) -> None:
        """Add what the rest of the step has changed, which a resumed trial must not lose."""
        if (copy := self._copy) is None or (copy.is_published and not copy.files):
            return
        generators = self._generators.states()
        has_changed, copy.generators = generators != copy.generators, generators
        if copy.files and state is not None:
            with self._writing(is_pickling=True):
                later = self._pickled(state)
            if _are_equal(later, copy.files[AS_REPORTED]):
                later.close()
            else:
                copy.files[AT_END_OF_STEP], has_changed = later, True
                self.changes_late = True
        copy.is_published &= not has_changed

    def publish(self, is_just_copied: bool = False) -> None:
        """Write the held copy as a checkpoint and tell the controller, unless that is done.

        With `is_just_copied`, the span on the timeline includes the time of the copy.
        """
        if (copy := self._copy) is None or copy.is_published:
            return
        began = time.monotonic()
        with self._writing(is_pickling=False):
            draft = copy.draft = copy.draft or self._new_draft()
            for name, pickled in (copy.files or {}).items():
                pickled.seek(0)
                with (draft.folder / name).open("wb") as file:
                    shutil.copyfileobj(pickled, file, _CHUNK)
            write_generators(draft.folder, copy.generators, self._generators.origin)
            path, size = draft.publish(copy.step)
        copy.draft, copy.is_published, self._link.save_asked = None, True, False
        if is_best := self.is_best(copy.step, copy.score):
            if copy.step != self._kept_step:
                self._score_kept_before = self._kept_score
            self._kept_step, self._kept_score = copy.step, copy.score
        ended, attributes = time.monotonic(), {"step": copy.step, "bytes": size}
        self.timer.note_save(ended - began + self._copy_seconds)
        began -= self._copy_seconds if is_just_copied else 0
        self._link.send(TimedSpan("save checkpoint", began, ended, "save", "", attributes))
        self._link.send(Published(copy.step, path, size, is_best))

    def drop(self) -> None:
        """Discard the held copy."""
        if copy := self._copy:
            self._copy = None
            for file in (copy.files or {}).values():
                file.close()
            if copy.draft:
                copy.draft.abandon()

    def _pickled(self, state: object) -> IO[bytes]:
        folder = self._link.rules.folder
        file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115
        dump_state(state, file)
        return file

    def _new_draft(self) -> CheckpointDraft:
        start = self._link.start
        return CheckpointDraft(Path(self._link.rules.folder), start.trial, start.attempt)

    @contextmanager
    def _writing(self, is_pickling: bool) -> Iterator[None]:
        """Discard the copy if the block fails, and raise the failure as a `TuneryError`."""
        try:
            yield
        except BaseException as error:
            self.drop()
            if not isinstance(error, Exception):
                raise
            is_unpicklable = is_pickling and not isinstance(error, OSError)
            fix = ". Give a `state` that can be pickled, or use `save=`." if is_unpicklable else ""
            raise TuneryError(f"{CANNOT_WRITE}: {error}{fix}") from error


def _are_equal(first: IO[bytes], second: IO[bytes]) -> bool:
    first.seek(0)
    second.seek(0)
    while (chunk := first.read(_CHUNK)) == second.read(_CHUNK):
        if not chunk:
            return True
    return False
