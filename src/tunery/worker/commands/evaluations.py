"""Decides which of the rows that hold the objective are evaluations of the model.

A script prints its objective more often than it evaluates: before training, for each batch, when
it has a new best, and in a summary. A row's counters tell one evaluation from the next. Where it
has none, its wording and its value do. What stays in doubt raises `OutputError`.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from tunery.model.errors import InputError
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.numbers import BATCHES, EPOCH, EPOCHS, FOLD, STEPS, Counters, Number

_MAX_HELD = 2000
"""The most rows that a filter holds back before it decides."""
_REMEMBERED = 500
"""The number of recent evaluations that a row is compared with, to find a repeat."""
_SPARSE = 5
"""Evaluations at every so many counts or more leave one at count 0 next to no training."""
_DATA_SETS = {"train": r"train(?:ing)?", "val": r"val|valid(?:ation)?|eval(?:uation)?|dev"}
_DATA_SETS["test"] = r"test(?:ing)?"
_REMARK = re.compile(r"best|lowest|highest|record|improv\w*|sav(?:ed|ing)|checkpoint|restor\w*")
_AVERAGE = re.compile(r"(?i)(?:avg|average|mean|overall|total|epoch) ")
_BEFORE_TRAINING = re.compile(
    r"init(?:ial)?|before|untrained|sanity|baseline|start(?:ing)?|pretrained|loaded|resum\w*"
)

_WITHIN_EPOCH = frozenset((*STEPS, *BATCHES))
_OUTERMOST_FIRST = (FOLD, *EPOCHS, *STEPS, *BATCHES)


class OutputError(InputError):
    """The script's output can't be read without a guess."""


class AmbiguousObjectiveError(OutputError):
    """The script gives several things the objective's name, and so will in every trial."""


@dataclass
class Evaluation:
    """A row that has been accepted as an evaluation of the model."""

    row: MetricRow
    replaces: bool = False
    """True if it repeats the last evaluation, whose value it then replaces."""
    restarts: bool = False
    """True if its counters have begun again, as in a second phase of training."""
    is_summary: bool = False
    """True if it is a final value that the script printed after its last evaluation."""


@dataclass(frozen=True)
class EvaluationRules:
    """The settings of the sweep that decide how rows are read."""

    objective: str
    max_steps: int | None = None
    counts_batches: bool = False
    """The length of training is in steps or iterations, so a row for a batch is an evaluation."""
    pools_folds: bool = False
    """The score is a mean or a worst value, which may be taken over folds."""
    added_steps: Number | None = None
    """How many steps the script was told to add to those of its checkpoint."""


class EvaluationFilter:
    """Turns the rows that hold the objective into evaluations. Some are held back for a while.

    `resumed` is the evaluation of the checkpoint that the script goes on from.
    """

    def __init__(self, rules: EvaluationRules, resumed: MetricRow | None = None) -> None:
        self.untrained: MetricRow | None = None
        """The latest row from before any training."""
        self._objective = rules.objective
        self._names = _NameFilter(rules)
        self._batches = _BatchFilter(rules)
        self._zero = _EpochZeroFilter(rules.max_steps, is_fresh=resumed is None)
        self._series = _Series(rules, resumed)
        self._has_trained = False

    def add(self, row: MetricRow) -> list[Evaluation]:
        """Take a row with the objective, and return the evaluations that are now certain."""
        if self._is_untrained(row):
            self.untrained = row
            return []
        self._has_trained = True
        return self._from_rows(self._from_names(self._names.add(row)))

    def see(self, counters: Counters) -> list[Evaluation]:
        """Take the counters of a line without the objective, which may show that an epoch ended."""
        return self._from_rows(self._batches.see(counters))

    def finish(self) -> list[Evaluation]:
        """Return what was held back, once the script has ended."""
        rows = [*self._from_names(self._names.finish()), *self._batches.release()]
        # A script may call its only result a baseline.
        if not self._has_trained and self.untrained and not _counts_nothing(self.untrained):
            rows.append(self.untrained)
        evaluations = self._from_rows(rows)
        evaluations += [new for row in self._zero.release() for new in self._series.add(row)]
        return [*evaluations, *self._series.finish()]

    def _from_names(self, rows: Iterable[MetricRow]) -> list[MetricRow]:
        """Pass rows from the name filter through the batch filter."""
        return [kept for row in rows for kept in self._batches.add(row)]

    def _from_rows(self, rows: Iterable[MetricRow]) -> list[Evaluation]:
        """Pass rows from the batch filter through the remaining filters."""
        kept = [released for row in rows for released in self._zero.add(row)]
        self.untrained = self._zero.dropped or self.untrained
        return [evaluation for row in kept for evaluation in self._series.add(row)]

    def _is_untrained(self, row: MetricRow) -> bool:
        """Return True if a row's counters or words show that it is from before training."""
        if _counts_nothing(row):
            if (epoch := _epoch_of(row.context | row.counters)) is None:
                return True
            # A counter that is 0 again in a later epoch counts within each epoch.
            earlier = self.untrained and _epoch_of(self.untrained.context | self.untrained.counters)
            return not (self._has_trained or (earlier == 0 and epoch > 0))
        is_counted = any(count.value > 0 for count in row.counters.values())
        return not (self._has_trained or is_counted) and _has_word(row, _BEFORE_TRAINING)


class _EpochZeroFilter:
    """Holds a first row such as `epoch 0/10`, which may be from before any training.

    The next count may show that it is. If not, it is released late, and so can't stop the trial.
    """

    def __init__(self, max_steps: int | None, is_fresh: bool) -> None:
        self._max_steps = max_steps
        self.dropped: MetricRow | None = None
        self._is_deciding = is_fresh
        self._held: list[MetricRow] = []

    def add(self, row: MetricRow) -> list[MetricRow]:
        if not self._is_deciding:
            return [row]
        counters = _counters(row)
        count = next((counters[name] for name in EPOCHS if name in counters), None)
        if count is None and self._held and is_remark(row):
            self._held.append(row)
            return []
        if count is None or not count.total or row.is_bar or row.counters.keys() & _WITHIN_EPOCH:
            return [*self.release(), row]
        # `Epoch 0/9` is the first of ten.
        if count.value == 0 and count.total + 1 != self._max_steps and len(self._held) < _MAX_HELD:
            self._held.append(row)
            return []
        is_sparse = count.value >= _SPARSE and count.total % count.value == 0
        if is_sparse or count.value == count.total == self._max_steps:
            self.dropped, self._held = next(iter(self._held), None), []
        return [*self.release(), row]

    def release(self) -> list[MetricRow]:
        """Return the held rows, and hold no more."""
        held, self._held, self._is_deciding = self._held, [], False
        return held


class _NameFilter:
    """Lets a longer name, such as `Average loss`, stand for an objective that is never printed."""

    def __init__(self, rules: EvaluationRules) -> None:
        self._objective = rules.objective
        self._counts_batches = rules.counts_batches
        self._chosen: MetricRow | None = None
        self._candidates: dict[str, MetricRow] = {}

    def add(self, row: MetricRow) -> list[MetricRow]:
        if self._chosen and row.longer_name == self._chosen.longer_name:
            self._chosen = row
            return [row]
        if not row.longer_name and (self._chosen or self._candidates) and is_remark(row):
            return []
        if self._chosen and not row.longer_name:
            raise _ambiguity_error(self._objective, self._chosen, row)
        if self._chosen:
            self._check_is_no_average(row, self._chosen)
            return []
        if not row.longer_name:
            self._chosen, self._candidates = row, {}
            return [row]
        # Once it has come twice without the plain name, that name is not likely to come.
        if row.longer_name in self._candidates:
            return [*self.finish(), row]
        self._candidates[row.longer_name] = row
        return []

    def _check_is_no_average(self, row: MetricRow, last: MetricRow) -> None:
        """Raise an error if a longer name has the average of batches that the plain name gives."""
        is_after_batch = _is_for_a_batch(last) and not (self._counts_batches or last.longer_name)
        if is_after_batch and _AVERAGE.match(row.longer_name) and not _is_for_a_batch(row):
            raise AmbiguousObjectiveError(
                f"it prints {self._objective} for single batches, in {last.text!r}, and an average "
                f"in {row.text!r}. For the average, make {row.longer_name!r} the objective. For "
                "the batches, give a `regex` in `metrics`"
            )

    def finish(self) -> list[MetricRow]:
        rows, self._candidates = list(self._candidates.values()), {}
        if len(rows) > 1:
            raise _ambiguity_error(self._objective, rows[0], rows[1])
        self._chosen = self._chosen or next(iter(rows), None)
        return rows


class _BatchFilter:
    """Drops the rows for single batches, if the script also prints a row for each epoch.

    The first epoch's rows are held until that is known.
    """

    def __init__(self, rules: EvaluationRules) -> None:
        self._objective = rules.objective
        # Nobody validates on a single batch.
        is_held_out = _data_sets([rules.objective]) - {"train"}
        self._is_deciding = not (rules.counts_batches or is_held_out)
        self._drops = False
        self._held: list[MetricRow] = []

    def add(self, row: MetricRow) -> list[MetricRow]:
        is_batch = _is_for_a_batch(row)
        if self._drops or not self._is_deciding:
            return [] if self._drops and is_batch else [row]
        if not self._held:
            self._is_deciding = is_batch
            self._held = [row] if is_batch else []
            return [] if is_batch else [row]
        last = self._held[-1]
        if is_batch and (_is_in_next_epoch(row, last) or len(self._held) >= _MAX_HELD):
            return [*self.release(), row]
        if is_batch or is_remark(row):
            self._held.append(row)
            return []
        if _data_sets(row.words) and _data_sets(row.words) != (_data_sets(last.words) or {"train"}):
            raise _ambiguity_error(self._objective, last, row)
        self._held, self._drops = [], True
        return [row]

    def see(self, counters: Counters) -> list[MetricRow]:
        """Release the held rows if these counters show that their epoch ended with no row."""
        if self._held and (epoch := _epoch_of(counters)) is not None:
            held_epoch = _epoch_of(self._held[-1].context | self._held[-1].counters)
            if held_epoch is not None and epoch > held_epoch:
                return self.release()
        return []

    def release(self) -> list[MetricRow]:
        """Return the held rows, and hold no more."""
        held, self._held, self._is_deciding = self._held, [], False
        return held


class _Series:
    """Follows one series of evaluations, and tells a new one from a repeat or an unrelated row."""

    def __init__(self, rules: EvaluationRules, resumed: MetricRow | None) -> None:
        self._rules = rules
        self._objective = rules.objective
        self._resumed = self._last = resumed
        self._count = 0
        self._recent: deque[MetricRow] = deque([resumed] if resumed else [], maxlen=_REMEMBERED)
        self._first: Counters = {}
        self._shapes: set[object] = set()
        self._folds: set[Number] = set()
        self._outliers: list[MetricRow] = []
        """Rows of another shape, with new values. What follows them shows what they are."""
        self._unconfirmed: MetricRow | None = None
        """A first row without counters that has the value of the resumed evaluation."""
        self._open: Evaluation | None = None
        """An evaluation that another row is expected to replace."""
        self._rows_in_last = 0
        self._rows_in_each: int | None = None

    def add(self, row: MetricRow) -> Iterator[Evaluation]:
        """Take a row, and yield the evaluations that are now certain."""
        if unconfirmed := self._unconfirmed:
            self._unconfirmed = None
            is_flat = self._agree(row, unconfirmed) and _shape(row) == _shape(unconfirmed)
            yield from self._accept(Evaluation(unconfirmed, replaces=not is_flat))
        if self._last is None:
            yield from self._accept(Evaluation(row))
        elif self._last is self._resumed:
            yield from self._after_resuming(row, self._last)
        elif not self._is_repeat(row, self._last):
            yield from self._after(row, self._last)

    def finish(self) -> Iterator[Evaluation]:
        """Yield what was held back and any final summary, once the script has ended."""
        if self._unconfirmed:
            yield from self._accept(Evaluation(self._unconfirmed, replaces=True))
        if self._last and is_remark(self._last) and not self._last.counters:
            yield from self._accept_outliers(self._last)
        yield from self._close()
        if (last := self._last) is None:
            return
        summaries = [row for row in self._outliers if self._is_summary(row, last)]
        if any(not self._agree(row, summaries[0]) for row in summaries):
            raise _ambiguity_error(self._objective, summaries[0], summaries[-1])
        if summaries:
            yield Evaluation(summaries[-1], replaces=True, is_summary=True)
        elif len(self._folds) > 1 and FOLD in _counters(last) and not self._rules.pools_folds:
            raise AmbiguousObjectiveError(
                f"it prints {self._objective} for each fold, as in {last.text!r}, so one fold "
                "would give the score. Make the objective a mean that it prints under another "
                "name, or set `score: mean`"
            )

    def _after_resuming(self, row: MetricRow, resumed: MetricRow) -> Iterator[Evaluation]:
        """Handle the first row after resuming, which may repeat the checkpoint's evaluation."""
        now, before = _counters(row), resumed.counters
        shared = [name for name in _OUTERMOST_FIRST if name in now and name in before]
        if not shared and not now and self._agree(row, resumed):
            self._unconfirmed = row
            return
        values = [now[name].value for name in shared], [before[name].value for name in shared]
        # Keras numbers its epochs from 1 again, unless it is given `initial_epoch`.
        is_renumbered = any(
            now[name].value <= 1 and now[name].total == (self._rules.added_steps or -1)
            for name in shared
        )
        restarts = is_renumbered or values[0] < values[1]
        is_again = bool(shared) and values[0] == values[1] and not restarts
        yield from self._accept(Evaluation(row, replaces=is_again, restarts=restarts))

    def _is_repeat(self, row: MetricRow, last: MetricRow) -> bool:
        """Return True if a row only restates a recent evaluation."""
        if row.is_call:
            return False
        if self._count == 1 and self._agree(row, last) and _says_more(row, last):
            self._last, self._shapes = row, {_shape(row)}
            return True
        if _shape(row) in self._shapes and not row.counters:
            return False
        key = _key(row) if row.counters else None
        return any(
            self._agree(row, earlier) and (key is None or key.items() <= _key(earlier).items())
            for earlier in reversed(self._recent)
        )

    def _after(self, row: MetricRow, last: MetricRow) -> Iterator[Evaluation]:
        """Accept a row that continues the series, or hold it as an outlier."""
        self._outliers = [outlier for outlier in self._outliers if not self._agree(row, outlier)]
        if self._count == 1 and not _counters(last) and _is_first_counted(row):
            self._shapes = set()  # The last was from before training.
            yield from self._accept(Evaluation(row, replaces=True))
        elif self._belongs(row, last):
            yield from self._accept_outliers(row)
            yield from self._accept_next(row)
        elif self._outliers and _shape(row) == _shape(self._outliers[-1]):
            # The series has changed its wording, as at midnight a date does.
            if self._is_of_other_data(row, last):
                raise _ambiguity_error(self._objective, last, row)
            outliers, self._outliers = self._outliers, []
            for outlier in (*outliers, row):
                yield from self._accept_next(outlier)
        else:
            self._outliers.append(row)

    def _belongs(self, row: MetricRow, last: MetricRow) -> bool:
        """Return True if a row is of the same kind as those in the series."""
        if row.is_call:
            return True
        if _shape(row) in self._shapes:
            # Keras prints the results of `evaluate` as it does those of the last epoch.
            is_again = (
                _changed_counter(row, last) is None and EPOCH in row.context and not row.is_bar
            )
            return not (is_again and self._has_other_metrics(row, last))
        if self._is_of_other_data(row, last) or _changed_counter(row, last) is None:
            return False
        is_held_out = bool(_data_sets([self._objective]) - {"train"})
        return is_held_out or row.counters.keys() == last.counters.keys()

    def _accept_outliers(self, row: MetricRow) -> Iterator[Evaluation]:
        """Accept rows that stood in for the usual one, as `New best: ...` does in some scripts."""
        outliers, self._outliers = self._outliers, []
        for outlier in outliers:
            if not (is_remark(outlier) or is_remark(row)):
                raise _ambiguity_error(self._objective, row, outlier)
            if not outlier.counters and not row.counters:
                yield from self._accept_next(outlier)

    def _accept_next(self, row: MetricRow) -> Iterator[Evaluation]:
        """Accept a row as a new evaluation, a replacement or a restart, by its counters."""
        assert self._last is not None
        now, before = _counters(row), _counters(self._last)
        if (name := _changed_counter(row, self._last)) is None:
            yield from self._accept(Evaluation(row, replaces=_is_counted(row)))
        elif name == FOLD or name not in before or now[name].value > before[name].value:
            yield from self._accept(Evaluation(row, restarts=name == FOLD))
        elif row.is_call or now[name].value <= max(1, self._first[name].value):
            yield from self._accept(Evaluation(row, restarts=True))
        # Any other row goes back to an evaluation in the middle, to say which was the best.

    def _accept(self, evaluation: Evaluation) -> Iterator[Evaluation]:
        """Record an evaluation and yield it, unless a later row is expected to replace it."""
        row, last = evaluation.row, self._last
        # Until it has validated, an epoch's bar goes on showing the value of the epoch before.
        is_stale = bool(row.is_bar and last and not evaluation.replaces and self._agree(row, last))
        if evaluation.replaces and self._count:
            self._rows_in_last += 1
            if self._open:
                evaluation, self._open = self._open, None
                evaluation.row = row
        else:
            yield from self._close()
            if self._count:
                self._rows_in_each = min(self._rows_in_each or _MAX_HELD, self._rows_in_last)
            self._count, self._rows_in_last = self._count + 1, 1
        self._last, self._first = row, _counters(row) | self._first
        self._shapes.add(_shape(row))
        if FOLD in _counters(row):
            self._folds.add(_counters(row)[FOLD].value)
        if (is_stale and not row.ends_epoch) or self._rows_in_last < (self._rows_in_each or 0):
            self._open = evaluation
        else:
            self._recent.append(row)
            yield evaluation

    def _close(self) -> Iterator[Evaluation]:
        """Yield the evaluation that was waiting for a replacement, if it still counts."""
        evaluation, self._open = self._open, None
        # Lightning, which shows `v_num`, draws the bar again if it has validated in that epoch.
        if evaluation and not (evaluation.row.is_bar and "v_num" in evaluation.row.metrics):
            self._recent.append(evaluation.row)
            yield evaluation

    def _is_summary(self, row: MetricRow, last: MetricRow) -> bool:
        """Return True if a row after the last evaluation is a final value of the same measure."""
        if is_remark(row) and not is_remark(last):
            return False
        is_other = self._is_of_other_data(row, last) or self._has_other_metrics(row, last)
        if not is_other and (self._count > 1 or self._resumed or last.counters):
            return True
        # With `max_steps` the user has asked for the curve, and not for what follows it.
        if self._rules.max_steps is not None:
            return False
        raise _ambiguity_error(self._objective, last, row)

    def _is_of_other_data(self, row: MetricRow, last: MetricRow) -> bool:
        """Return True if the words of two rows name different data sets."""
        objective_sets = _data_sets([self._objective])
        passed_over = objective_sets | {"train"} if objective_sets else objective_sets
        return _data_sets(row.words) - passed_over != _data_sets(last.words) - passed_over

    def _has_other_metrics(self, row: MetricRow, last: MetricRow) -> bool:
        """Return True if the metrics beside a plain objective show that it is of other data."""
        is_plain = not _data_sets([self._objective])
        return is_plain and _data_sets(row.metrics) != _data_sets(last.metrics)

    def _agree(self, row: MetricRow, other: MetricRow) -> bool:
        """Return True if two rows hold one value, perhaps printed to more or fewer digits."""
        value, other_value = row.metrics[self._objective], other.metrics[self._objective]
        if value != value:
            return other_value != other_value
        # Python prints 0.5 for 0.500, so few digits don't show that a value was rounded.
        rounding = min(max(row.rounding, other.rounding), abs(value) / 50)
        is_rounded = row.rounding != other.rounding and _shape(row) != _shape(other)
        return value == other_value or (is_rounded and abs(value - other_value) <= rounding * 1.01)


def _counts_nothing(row: MetricRow) -> bool:
    """Return True if a row's own counters say that no training has been done."""
    epoch = _epoch_of(row.context | row.counters)
    # Transformers counts the epochs that are done, where others number the one that has ended.
    if epoch is not None and (epoch < 0 or (epoch == 0 and "eval_runtime" in row.metrics)):
        return True
    is_zero = any(row.counters[name].value <= 0 for name in row.counters.keys() & _WITHIN_EPOCH)
    return is_zero and (epoch is None or epoch <= 1)


def _is_for_a_batch(row: MetricRow) -> bool:
    if row.is_call or row.is_bar or row.counters.keys() & BATCHES:
        return not row.is_call
    return bool(row.counters.keys() & STEPS) and EPOCH in row.context | row.counters


def _is_in_next_epoch(row: MetricRow, last: MetricRow) -> bool:
    epochs = [_epoch_of(one.context | one.counters) for one in (row, last)]
    if epochs[0] is not None:
        return epochs[0] != epochs[1]
    shared = row.counters.keys() & last.counters.keys()
    return row.is_bar or any(
        row.counters[name].value <= last.counters[name].value for name in shared
    )


def _counters(row: MetricRow) -> Counters:
    """Return a row's own counters, with those that earlier lines left standing."""
    return row.context | row.counters


def _is_counted(row: MetricRow) -> bool:
    """Return True if a row has a counter that would have changed for a new evaluation."""
    unfinished = {name for name, count in row.counters.items() if count.value != count.total}
    return not row.is_call and (bool(unfinished - {FOLD, *BATCHES}) or EPOCH in _counters(row))


def _key(row: MetricRow) -> dict[str, Number]:
    """Return the counters that say which evaluation a row is of."""
    outer = ((name, row.context[name]) for name in row.context.keys() - _WITHIN_EPOCH)
    return {name: count.value for name, count in chain(outer, row.counters.items())}


def _changed_counter(row: MetricRow, last: MetricRow) -> str | None:
    """Return the outermost counter that has changed from one row to the next, if any has."""
    now, before = _counters(row), _counters(last)
    differs = (
        name
        for name in _OUTERMOST_FIRST
        if name in now and (name not in before or now[name].value != before[name].value)
    )
    return next(differs, None)


def _shape(row: MetricRow) -> object:
    """Return what rows from the same print statement share: their words and counter names."""
    return row.words, frozenset(row.counters)


def _says_more(row: MetricRow, last: MetricRow) -> bool:
    """Return True if `row` is a better example of the series than `last`, which has no counter."""
    return not last.counters and (bool(row.counters) or (is_remark(last) and not is_remark(row)))


def _is_first_counted(row: MetricRow) -> bool:
    """Return True if a printed row has a counter, and is not past the first epoch."""
    heading = row.context.get(EPOCH)
    is_counted = bool(row.counters) or (heading is not None and not heading.is_setting)
    return is_counted and not row.is_call and (_epoch_of(_counters(row)) or 0) <= 1


def _epoch_of(counters: Counters) -> Number | None:
    return next((counters[name].value for name in EPOCHS if name in counters), None)


def _has_word(row: MetricRow, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, row.words))


def is_remark(row: MetricRow) -> bool:
    """Return True for a side remark, such as `New best` or `Saved checkpoint`."""
    return _has_word(row, _REMARK)


def _data_sets(names: Iterable[str]) -> set[str]:
    """Return which of "train", "val" and "test" the names mention."""
    words = [word for name in names for word in re.split(r"[\W\d_]+", name.lower())]
    return {kind for kind, form in _DATA_SETS.items() for word in words if re.fullmatch(form, word)}


def _ambiguity_error(objective: str, one: MetricRow, other: MetricRow) -> OutputError:
    """Return the error for an objective that is printed on two kinds of line."""
    return AmbiguousObjectiveError(
        f"it prints {objective} on two kinds of line, {one.text!r} and {other.text!r}, and only "
        f"one can be the objective. Say which with a regex that matches no other line, as in "
        f"`metrics: {{{objective}: {{regex: '^Validation.*{objective}: (\\S+)'}}}}`"
    )
