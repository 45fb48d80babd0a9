"""Decides which printed name gives a wanted metric, if a script spells it in another way.

The parser reads `Val Loss: 0.3` as `val_loss`, and notes the spelling on the row. A
`SpellingFilter` keeps that reading only while no other name could be meant.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from tunery.worker.commands.evaluations import AmbiguousObjectiveError, is_remark
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.numbers import EPOCHS, STEPS

_MAX_HELD = 2000
_REMEMBERED = 500


class SpellingFilter:
    """Passes rows on in order, with one spelling standing for the wanted `name`.

    The exact name wins if it comes by the end of the first evaluation, so the rows from the first
    other spelling until then are held.
    """

    def __init__(self, name: str, is_objective: bool) -> None:
        self._name = name
        self._is_objective = is_objective
        self._chosen: str | None = None
        self._choice: list[MetricRow] = []
        """The first row with the chosen spelling, once there is one."""
        self._held: list[MetricRow] = []
        self._candidates: dict[str, MetricRow] = {}
        self._recent: deque[MetricRow] = deque(maxlen=_REMEMBERED)
        self._has_exact = False
        self._passed_over: list[MetricRow] = []
        """The last rows in another spelling, with other values, since the exact name came."""

    def add(self, row: MetricRow) -> Iterator[MetricRow]:
        """Take a row, and yield those whose names are now certain."""
        spelling = self._spelling_on(row)
        # An unreadable value is held too. If its spelling is chosen, it must fail the trial.
        is_unreadable = self._name in row.unreadable and not (
            is_remark(row) or spelling == self._name
        )
        is_candidate = self._chosen is None and (self._name in row.metrics or is_unreadable)
        # A line such as `New best` may have the exact name, though the evaluations don't.
        is_echo = is_candidate and is_remark(row) and self._agrees(row, self._candidates.values())
        if is_candidate and spelling == self._name and not is_echo:
            self._choose(row)
            is_candidate = False
        if not (self._held or is_candidate):
            yield self._settled(row)
            return
        self._held.append(row)
        is_again = is_candidate and spelling in self._candidates
        if is_candidate:
            self._candidates.setdefault(str(spelling), row)
        if self._chosen or is_again or self._has_moved_on(row) or len(self._held) >= _MAX_HELD:
            yield from self._release()

    def finish(self) -> Iterator[MetricRow]:
        """Yield the rows that are still held, once the script has ended."""
        yield from self._release()
        # A name that came once, before a whole series, may be a setting or a starting value.
        if len(self._recent) == 1 and len(self._passed_over) > 1:
            raise self._ambiguity_error(self._recent[0], self._passed_over[-1])

    def _release(self) -> Iterator[MetricRow]:
        held, self._held = self._held, []
        if held and self._chosen is None:
            self._choose(min(self._candidates.values(), key=is_remark))
        return iter([self._settled(row) for row in held])

    def _choose(self, row: MetricRow) -> None:
        self._chosen, self._choice = (
            self._spelling_on(row),
            [replace(row, metrics=dict(row.metrics))],
        )
        self._has_exact = self._is_exact(row)

    def _has_moved_on(self, row: MetricRow) -> bool:
        """Return True if a row's counters are past those of the first held row."""
        before = self._held[0].context | self._held[0].counters
        shared = (name for name in (*EPOCHS, *STEPS) if name in before and name in row.counters)
        return any(row.counters[name].value > before[name].value for name in shared)

    def _spelling_on(self, row: MetricRow) -> str | None:
        """Return how a row spells the name, or None if the row doesn't have it."""
        name = self._name
        if name in row.metrics or name in row.unreadable or name in row.blank:
            return row.spellings[name][0] if name in row.spellings else name
        return None

    def _is_exact(self, row: MetricRow) -> bool:
        return self._name in row.metrics and self._name not in row.spellings

    def _settled(self, row: MetricRow) -> MetricRow:
        """Leave the row's value under either the wanted name or the printed one."""
        name, spelling = self._name, self._spelling_on(row)
        if spelling is None:
            return row
        if len(spellings := row.spellings.get(name, ())) > 1 and not self._has_exact:
            if name in row.unreadable:
                raise self._error(f"{' and '.join(map(repr, spellings))}, in {row.text!r}")
            spelling = self._chosen if self._chosen in spellings else spelling
        if spelling == self._chosen or (spelling == name and name not in row.metrics):
            if name in row.metrics:
                self._has_exact |= self._is_exact(row)
                self._recent.append(replace(row, metrics={name: row.metrics[name]}))
            if spelling != name:
                row.metrics.pop(str(spelling), None)
            return row
        if name in row.metrics and not self._is_restated(row):
            if not self._has_exact:
                raise self._ambiguity_error(self._choice[0], row)
            self._passed_over = [*self._passed_over[-1:], row] if self._recent else []
        row.metrics = {key: value for key, value in row.metrics.items() if key != name}
        row.unreadable.pop(name, None)
        row.blank.discard(name)
        return row

    def _is_restated(self, row: MetricRow) -> bool:
        """Return True if a row is a remark, or repeats a value of the chosen spelling."""
        is_aside = self._is_objective and is_remark(row)
        return is_aside or self._agrees(row, chain(reversed(self._recent), self._choice))

    def _agrees(self, row: MetricRow, others: Iterable[MetricRow]) -> bool:
        """Return True if another row has this row's value, perhaps to more or fewer digits."""
        value = row.metrics[self._name]
        return any(
            abs(value - other.metrics[self._name]) <= 1.01 * max(row.rounding, other.rounding)
            or repr(value) == repr(other.metrics[self._name])
            for other in others
            if self._name in other.metrics
        )

    def _ambiguity_error(self, one: MetricRow, other: MetricRow) -> AmbiguousObjectiveError:
        name = self._name
        names = [
            (self._is_objective and row.longer_name) or row.spellings.get(name, [name])[0]
            for row in (one, other)
        ]
        return self._error(f"{names[0]!r}, in {one.text!r}, and {names[1]!r}, in {other.text!r}")

    def _error(self, found: str) -> AmbiguousObjectiveError:
        return AmbiguousObjectiveError(
            f"it prints two names that could be {self._name}: {found}. Use the one that you mean, "
            "exactly as it is printed. If you did, give a `regex` for its line in `metrics`"
        )
