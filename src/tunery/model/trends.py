"""Summarizes how a trial's objective has moved, so that ranking can spot a run that went wrong."""

import math

from msgspec import Struct

from tunery.model.values import Step

CLEAR_SHARE = 0.1
"""A change of less than this share of a score is too small to draw a conclusion from."""
# A collapsed run is at least this share worse than its best value.
_LEAST_DROP = 0.2
# It has also lost this share of its gain, or its loss has grown so many times.
_LOST_SHARE = 1 / 3
_GROWTH = 3
# Under Gaussian noise, this many mean setbacks are more than five standard deviations.
_SETBACKS = 10


class Trend(Struct, array_like=True, gc=False):
    """A summary of a trial's losses, where lower is better. Its size doesn't grow with the steps.

    The latest step's value may still be replaced. So it stays in `last`, and the fields after it
    cover only the finite values of earlier steps.
    """

    step: Step
    last: float
    count: int = 0
    first: float = 0.0
    previous: float = 0.0
    least: float = 0.0
    least_step: Step = 0
    rises: float = 0.0
    """The sum of all changes for the worse."""

    def add(self, step: Step, loss: float) -> None:
        """Take the loss of a new step, or replace that of the latest."""
        if step > self.step:
            if (last := self.last) != math.inf:
                if not self.count:
                    self.first = self.least = last
                    self.least_step = self.step
                elif last < self.least:
                    self.least, self.least_step = last, self.step
                elif last > self.previous:
                    self.rises += last - self.previous
                self.previous = last
                self.count += 1
            self.step = step
        self.last = loss

    @property
    def best_step(self) -> Step:
        """Return the first step with the least loss, or 0 if no loss was finite."""
        is_best = self.last < self.least if self.count else self.last != math.inf
        return self.step if is_best else self.least_step

    @property
    def noise(self) -> float:
        """Estimate how far chance may move the loss, from the rises that it recovered from."""
        made_good = self.rises - (self.previous - self.least)
        return _SETBACKS * max(made_good, 0.0) / max(self.count, 1)

    def has_collapsed(self, loss: float) -> bool:
        """Return True if ending at `loss` is far worse than the run's own best."""
        lost = loss - self.least
        if not self.count or lost <= max(self.noise, _LEAST_DROP * abs(self.least)):
            return False
        is_multiple = lost > (_GROWTH - 1) * min(abs(self.least), abs(loss))
        return is_multiple or lost > _LOST_SHARE * (self.first - self.least)

    def has_stalled(self, loss: float) -> bool:
        """Return True if ending at `loss` is not a clear improvement on the first value."""
        return bool(self.count) and self.first - loss <= CLEAR_SHARE * abs(self.first)
