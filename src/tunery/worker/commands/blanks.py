"""Decides what a row means whose objective is `null`, `None` or the like.

JSON loggers write NaN as null. Other scripts print None in each epoch that they don't evaluate.
"""

from tunery.worker.commands.metrics import Row

_MAX_HELD = 2000


class Blanks:
    """Tells a blank that stands for NaN from one that stands between two evaluations."""

    def __init__(self, has_resumed: bool) -> None:
        self._numbers = int(has_resumed)
        self._last: Row | None = None
        self._held: list[Row] = []
        self._usual = 0
        """The most blanks that the script has printed on its way to a number."""

    def saw_number(self, row: Row) -> None:
        # A single blank at the start is more likely a setting or an untrained model's value.
        if self._numbers or len(self._held) > 1:
            self._usual = max(self._usual, len(self._held))
        self._numbers, self._last, self._held = self._numbers + 1, row, []

    def add(self, row: Row) -> list[Row]:
        """Take a blank row, and return those that are now known to stand for NaN."""
        if last := self._last:
            if row.counters.keys() != last.counters.keys() or set(last.words) - set(row.words):
                return []
            row.words = last.words  # Another blank metric's name would count among them.
        if len(self._held) < _MAX_HELD:
            self._held.append(row)
        knows_spacing = self._usual or self._numbers > 1
        return self.finish() if knows_spacing else []

    def finish(self) -> list[Row]:
        """Return the latest blanks, if an evaluation was due among them."""
        if not self._numbers or len(self._held) <= self._usual:
            return []
        due, self._held = self._held[self._usual :], []
        return due
