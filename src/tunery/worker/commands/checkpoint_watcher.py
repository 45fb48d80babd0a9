"""Finds the checkpoints that a script saves by itself, through the command's `checkpoints` glob.

The script may overwrite or remove them at any time, so those that are needed are copied. Each is
matched with the evaluation of the state that it holds: by a number in its name if it has one, and
otherwise by when it was written.
"""

import math
import os
import re
import shutil
import tempfile
import time
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tunery.model.values import Metrics, Step
from tunery.storage.checkpoints import CheckpointDraft
from tunery.transport.messages import Published
from tunery.worker.commands.numbers import EPOCHS
from tunery.worker.commands.restoring import SAVED_IN, modified_time
from tunery.worker.commands.steps import ScriptPosition, StepReport
from tunery.worker.link import Link, plain_text
from tunery.worker.save_timer import SafetyTimer

# Nothing marks a checkpoint as complete. One that is closed is taken to be, if there is a newer one
# or if it has not changed for this many seconds. A folder is closed between two of its files too.
_QUIET_FILE = 0.1
_QUIET_FOLDER = 1.0
_JITTER = 0.03
"""Seconds by which reading a line may come after printing it."""
_NEAR = 1 / 25
"""A save is made right at an evaluation if it is within this share of the time between two."""
_POLLING_TIME_SHARE = 0.02
"""The share of the worker's time that scanning for files may take."""
_REMEMBERED = 10_000
"""The most evaluations, and the most saves, that are kept in memory."""
# The 3 of `ck-3`, `3.pt` and `epoch3`, but not of `resnet3` or `loss=0.3`.
_NUMBER_IN_NAME = re.compile(
    r"(?i)(?:(?<![a-z\d])(?:epoch|ep?|step|iter|it|ck|ckpt|checkpoint|model)?)"
    r"(?<!\d\.)(\d{1,12})(?!\d|\.\d)"
)


@dataclass
class _Evaluated:
    """An evaluation that the script has reported. `seen_at` is in monotonic seconds."""

    position: ScriptPosition
    seen_at: float
    metrics: Metrics
    """The latest value of each metric, as of this evaluation."""
    is_past_end: bool = False

    @property
    def counts(self) -> set[float]:
        return set(self.position.counters.values())


@dataclass
class _Save:
    """One version of a file or folder that matches the glob."""

    path: Path
    changed: float
    """Its time of modification, by the file system's clock."""
    began_at: float
    changed_at: float
    """The same time by the monotonic clock. `began_at` is when writing was first seen."""
    numbers: set[int] = field(default_factory=set)
    """The numbers in its name that may be a counter."""
    taken_as: Step | None = None
    """The step that it was published as, or None if it has not been copied."""


class CheckpointWatcher:
    """Copies the checkpoints that the sweep needs: the newest, and that of the best evaluation."""

    def __init__(
        self, link: Link, work: Path, pattern: str, start: ScriptPosition, best_score: float | None
    ) -> None:
        self.latest: Published | None = None
        """The last checkpoint that was published."""
        self.last_wanted: Step = math.inf
        """The step at which the trial was stopped, or infinity. Later saves are ignored."""
        self.alive_at = time.monotonic()
        """When the program was last known to run. A save that its death cut off is quiet too."""
        self._link = link
        self._earlier_best = best_score
        self._work = work.resolve()
        self._pattern = pattern
        self._timer = SafetyTimer()
        self._began_at = self._next_poll = time.monotonic()
        self._start = _Evaluated(start, -math.inf, link.start.metrics)
        self._evaluations: list[_Evaluated] = []
        self._saves: list[_Save] = []
        self._count_before_first = 0
        """The number of saves that came before the first evaluation."""
        self._has_saved_zero = False
        self._best_taken: _Save | None = None
        # Saves are told apart by their modification times, which a rename keeps. A later save
        # may have an earlier time, if the clock was set back.
        self._known = {path: modified_time(path) for path in self._work.glob(pattern)}

    def add_report(self, report: StepReport) -> None:
        """Record an evaluation, so that saves can be matched with it."""
        last = (self._evaluations or [self._start])[-1]
        position = report.position or ScriptPosition(report.step)
        seen_at = report.seen_at or time.monotonic()
        if self._link.rules.metric:
            position = msgspec.structs.replace(
                position, value=report.metrics[self._link.rules.metric]
            )
        evaluated = _Evaluated(position, seen_at, last.metrics | report.metrics, report.is_past_end)
        if self._evaluations and last.position.step == position.step and not report.is_past_end:
            self._evaluations.pop()
        self._evaluations.append(evaluated)
        del self._evaluations[:-_REMEMBERED]

    def lacks(self, step: Step) -> bool:
        """Return True if no checkpoint of `step` or a later one has been published."""
        return self.latest is None or self.latest.step < step

    def has_yet_to_save(self) -> bool:
        """Return True if the script is past its first step and has saved nothing to resume."""
        if len(self._evaluations) < 2 or self.latest or self._link.start.checkpoint:
            return False
        return not any(self._work.glob(self._pattern))

    def poll(self) -> None:
        """Note what is new, and copy what is complete and wanted now."""
        link, now = self._link, time.monotonic()
        if now < self._next_poll:
            return
        self._scan()
        self._next_poll = now + (time.monotonic() - now) / _POLLING_TIME_SHARE
        self._take_best(self._complete())
        if link.halt or link.save_asked or self._timer.is_due:
            self._take_newest(self._complete())

    def take_last(self, has_succeeded: bool, was_cut_short: bool) -> None:
        """Copy what is wanted once the program has gone. After a clean exit, all is complete."""
        self._scan()
        saves = self._saves if has_succeeded else self._complete(has_died=True)
        is_final = has_succeeded and not was_cut_short
        self._take_best(saves, is_final)
        self._take_newest(saves, is_final)

    # Finding

    def _scan(self) -> None:
        """Record the matches that are new or have changed since the last scan."""
        found = {path: modified_time(path) for path in self._work.glob(self._pattern)}
        old_times = set(self._known.values())
        new = sorted((at, path) for path, at in found.items() if at and at not in old_times)
        for save in self._saves[-10:]:
            if save.path not in found:  # It may have been renamed.
                save.path = next((p for p, at in found.items() if at == save.changed), save.path)
        if new:
            # The file system's clock is another machine's on a network.
            with tempfile.TemporaryFile(dir=self._work.parent) as file:
                shift = time.monotonic() - os.fstat(file.fileno()).st_mtime
            for changed, path in new:
                self._add(path, changed, changed + shift)
        self._known = found

    def _add(self, path: Path, changed: float, moment: float) -> None:
        """Record a save. `changed` is its file time, and `moment` the same in monotonic time."""
        last = self._saves[-1] if self._saves else None
        follows = bool(
            last
            and moment - last.changed_at < _QUIET_FOLDER
            and not (self._evaluations and self._evaluations[-1].seen_at > last.began_at + _JITTER)
        )
        if last and follows and last.path == path:  # It was still being written.
            last.changed, last.changed_at, last.taken_as = changed, moment, None
            return
        numbers = set()
        if path not in self._known and re.search(r"[*?[]", self._pattern):
            numbers = _numbers_in(path.relative_to(self._work))
            if last and last.path != path:
                numbers -= _numbers_in(last.path.relative_to(self._work)) & last.numbers
        self._has_saved_zero |= 0 in numbers
        # Such as `best.pt` and then `last.pt`, which hold the same state.
        began_at = last.began_at if last and follows and not numbers else moment
        if not (last and began_at == last.began_at) and began_at < self._first_seen - _JITTER:
            self._count_before_first += 1
        self._saves.append(_Save(path, changed, began_at, moment, numbers))
        del self._saves[:-_REMEMBERED]

    @property
    def _first_seen(self) -> float:
        return self._evaluations[0].seen_at if self._evaluations else math.inf

    def _complete(self, has_died: bool = False) -> list[_Save]:
        """Return the saves that the script has finished writing."""
        if not self._saves:
            return []
        newest = self._saves[-1]
        quiet = _QUIET_FOLDER if has_died or newest.path.is_dir() else _QUIET_FILE
        return self._saves if self.alive_at - newest.changed_at > quiet else self._saves[:-1]

    # Matching

    def _match(self, save: _Save, is_final: bool) -> tuple[_Evaluated, Step] | None:
        """Return the last evaluation up to a save's state, and the state's step.

        Return None while it may hold a state whose evaluation is still to come.
        """
        evaluations = self._evaluations
        index = bisect_right(
            evaluations, save.began_at + _JITTER, key=lambda evaluation: evaluation.seen_at
        )
        before = evaluations[index - 1] if index else self._start
        after = evaluations[index] if index < len(evaluations) else None
        if named := self._named_by(save, index):
            return named, named.position.step
        is_last = is_final and save is self._saves[-1] and after is None
        unit = before.position.unit
        counter = before.position.counters.get(unit or "") or max(before.counts, default=math.inf)
        numbers = (n for n in save.numbers if self._may_be_count(n, before))
        ahead = min((n - counter for n in numbers if n > counter + 1), default=0)
        if ahead and self._names_count and (after or is_final or ahead != self._spacing(index)):
            return before, before.position.step + (ahead if unit else 0.5)
        if is_last or (not ahead and self._follows(save, before, after, index)):
            return (before, before.position.step) if index else None
        if ahead or self._precedes(save, before, after):
            return (after, after.position.step) if after else None
        return (before, before.position.step + 0.5) if index else None

    def _may_be_count(self, number: int, evaluated: _Evaluated) -> bool:
        """Return False if a number in a name counts batches, and the lines count only epochs."""
        if evaluated.position.counters.keys() - set(EPOCHS):
            return True
        # Transformers names its checkpoints by their global step, which it does not print.
        is_trainer = "eval_runtime" in evaluated.metrics
        max_steps = self._link.rules.max_steps if evaluated.position.unit else None
        return not is_trainer and number <= (max_steps or math.inf)

    def _named_by(self, save: _Save, index: int) -> _Evaluated | None:
        """Return the one evaluation near a save whose counter, or else step, is in its name."""
        if not save.numbers:
            return None
        near = self._evaluations[max(0, index - 1) : index + 1]
        # The order in which things happened is lost for lines that were read together.
        if near:
            moments = [evaluation.seen_at for evaluation in near]
            earliest, latest = moments[0] - 3 * _JITTER, moments[-1] + 3 * _JITTER
            near = [
                evaluation
                for evaluation in self._evaluations
                if earliest <= evaluation.seen_at <= latest
            ]
        first = self._evaluations[0] if self._evaluations else self._start
        prints_zero = 0 in first.counts
        if self._has_saved_zero and not prints_zero and self._count_before_first < 2:
            return None  # The names count from 0 and the lines from 1, or it saved before training.
        by_step = (prints_zero and not self._has_saved_zero) or not first.counts
        named = [
            evaluation
            for evaluation in near
            if save.numbers & ({evaluation.position.step} if by_step else evaluation.counts)
        ]
        return named[0] if len(named) == 1 else None

    @property
    def _names_count(self) -> bool:
        """True if the numbers in the names may be of a counter that the lines have too."""
        counts = [max(evaluation.counts, default=0) for evaluation in self._evaluations[:2]]
        return bool(counts) and counts[-1] > len(counts)

    def _spacing(self, index: int) -> float:
        """Return how far the counter moved between the two evaluations before `index`."""
        counts = [
            max(evaluation.counts, default=0) for evaluation in self._evaluations[:index][-2:]
        ]
        return counts[-1] - (counts[0] if len(counts) > 1 else max(self._start.counts, default=0))

    def _follows(
        self, save: _Save, before: _Evaluated, after: _Evaluated | None, index: int
    ) -> bool:
        """Return True if a save holds the state of the evaluation before it."""
        if not index:
            return False
        next_count = {count + 1 for count in before.counts} or {before.position.step + 1}
        if self._count_before_first and save.numbers & next_count and not self._has_saved_zero:
            return False
        earlier = self._evaluations[index - 2].seen_at if index > 1 else self._began_at
        interval = after.seen_at - before.seen_at if after else before.seen_at - earlier
        if save.began_at - before.seen_at <= max(_JITTER, interval * _NEAR):
            return True
        others = (other.began_at for other in self._saves[-10:])
        is_first = not any(before.seen_at - _JITTER <= at < save.began_at for at in others)
        return is_first and not self._count_before_first

    def _precedes(self, save: _Save, before: _Evaluated, after: _Evaluated | None) -> bool:
        """Return True if a save holds, or may hold, the state of the evaluation after it."""
        if self._count_before_first == 1:
            return True  # The script saves, validates, and then prints.
        # It saves on a schedule of its own.
        interval = after.seen_at - max(before.seen_at, self._began_at) if after else 0
        return bool(after and after.seen_at - save.began_at <= interval * 5 * _NEAR)

    # Copying

    def _take_best(self, saves: list[_Save], is_final: bool = False) -> None:
        """Publish the save that holds the best evaluation's state, if there is one."""
        if not saves or (best := self._best()) is None:
            return
        for save in reversed(saves):
            matched = self._match(save, is_final)
            if matched and matched[1] == best.position.step:
                if save is not self._best_taken or save.taken_as is None:
                    self._take(save, *matched, is_best=True)
                return
            if matched and matched[1] < best.position.step:
                return

    def _best(self) -> _Evaluated | None:
        """Return the evaluation that gives the score under `score: best`, if this run made it."""
        rules, score = self._link.rules, self._earlier_best
        if not rules.keeps_best:
            return None
        sign, best = -1 if rules.maximize else 1, None
        for evaluation in self._evaluations:
            value = evaluation.position.value
            if (
                value is None
                or evaluation.is_past_end
                or evaluation.position.step > self.last_wanted
            ):
                continue
            if math.isfinite(value) and (score is None or sign * value < sign * score):
                best, score = evaluation, value
        return best

    def _take_newest(self, saves: list[_Save], is_final: bool = False) -> None:
        """Publish the newest save. A trial that has ended prefers that of its last evaluation."""
        matches = []
        for save in reversed(saves[-100:]):
            matched = self._match(save, is_final)
            if matched and not matched[0].is_past_end and matched[1] <= self.last_wanted:
                matches.append((save, *matched))
                if not is_final or matched[1] == matched[0].position.step:
                    break
        if not matches:
            return
        save, evaluated, step = matches[-1]
        if evaluated is not matches[0][1] or self._known.get(save.path) != save.changed:
            save, evaluated, step = matches[0]
        is_latest = self.latest is not None and self.latest.step == step
        if not (save.taken_as == step and is_latest) and (is_final or self._is_newer(step)):
            with self._timer.saving():
                self._take(save, evaluated, step)

    def _is_newer(self, step: Step) -> bool:
        return self.latest is None or step >= self.latest.step

    def _take(self, save: _Save, evaluated: _Evaluated, step: Step, is_best: bool = False) -> None:
        """Copy and publish a save, unless the script has changed it or still has it open."""
        if self._known.get(save.path) != save.changed or _is_open(save.path):
            return
        start = self._link.start
        draft = CheckpointDraft(Path(self._link.rules.folder), start.trial, start.attempt)
        if not _copy(save, draft.folder):
            draft.abandon()
            return
        save.taken_as, self._link.save_asked = step, False
        self._best_taken = save if is_best else self._best_taken
        memo = msgspec.to_builtins(evaluated.position)
        if (parent := save.path.parent) != self._work:
            memo[SAVED_IN] = plain_text(str(parent.relative_to(self._work)))
        self.latest = Published(step, *draft.publish(step), is_best, evaluated.metrics, memo)
        self._link.send(self.latest)


def _numbers_in(name: Path) -> set[int]:
    return set(map(int, _NUMBER_IN_NAME.findall(str(name))))


def _copy(save: _Save, folder: Path) -> bool:
    """Copy a save. Return False if the script changed or removed it meanwhile."""
    copy = shutil.copytree if save.path.is_dir() else shutil.copy2
    try:
        copy(save.path, folder / save.path.name)
    except OSError:
        if modified_time(save.path) == save.changed:
            raise
    return modified_time(save.path) == save.changed


def _is_open(match: Path) -> bool:
    """Return True if one of the trial's processes has the file, or a file in the folder, open."""
    import psutil  # Most commands never need it.

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(Path(file.path).is_relative_to(match) for file in process.open_files()):
                return True
    return False
