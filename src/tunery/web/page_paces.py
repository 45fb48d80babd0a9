"""Measures how often running trials report, so that the page can tell when one has gone silent."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median

from tunery.model.facts import Ended, Launched, Reported

_REMEMBERED = 200
_USUAL_WAITS = 4
_LONGEST_WAITS = 1.5
_LEAST_LIMIT = 10.0
"""A silence is unusual once it exceeds this many seconds, and those multiples of earlier waits."""


def _recent() -> deque[float]:
    return deque(maxlen=_REMEMBERED)


@dataclass(slots=True)
class _Attempt:
    began: float
    heard: float
    """The time of its latest sign of life."""
    has_reported: bool = False
    waits: deque[float] = field(default_factory=_recent)
    """The seconds between its latest reports."""


class Paces:
    """The waits between the reports of each running trial, and of the sweep's trials in general."""

    def __init__(self) -> None:
        self._running: dict[int, _Attempt] = {}
        self._first_waits = _recent()
        """The seconds from a launch to the first report, which include starting up."""
        self._durations = _recent()
        self._step_times = _recent()

    def launch(self, fact: Launched) -> None:
        self._running[fact.trial] = _Attempt(fact.time, fact.time)

    def hear(self, trial: int, time: float) -> None:
        """Restart a trial's silence, as when it saves or the scheduler lets it go on."""
        if attempt := self._running.get(trial):
            attempt.heard = time

    def report(self, fact: Reported) -> None:
        if attempt := self._running.get(fact.trial):
            waits = attempt.waits if attempt.has_reported else self._first_waits
            waits.append(fact.time - attempt.heard)
            attempt.heard, attempt.has_reported = fact.time, True

    def end(self, fact: Ended) -> None:
        # A reader skips the reports of ended trials, so only their whole times are known.
        if (attempt := self._running.pop(fact.trial, None)) and fact.outcome == "completed":
            self._durations.append(fact.time - attempt.began)
            self._step_times.append((fact.time - attempt.began) / max(fact.step, 1))

    def of(self, trial: int) -> dict[str, float | None] | None:
        """Return when a running trial was last `heard`, its `usual` wait, and the `limit` of one.

        The last two are None until this trial or another has shown a pace.
        """
        if (attempt := self._running.get(trial)) is None:
            return None
        if attempt.waits:
            waits = attempt.waits
        elif attempt.has_reported:
            waits = self._step_times or self._first_waits
        else:
            waits = self._first_waits or self._durations
        if not waits:
            return {"heard": attempt.heard, "usual": None, "limit": None}
        usual = _usual_wait(waits) if attempt.waits else median(waits)
        limit = max(_LEAST_LIMIT, _USUAL_WAITS * usual, _LONGEST_WAITS * max(waits))
        return {"heard": attempt.heard, "usual": usual, "limit": limit}


def _usual_wait(waits: Sequence[float]) -> float:
    """Return the median wait, weighted by length, so that a burst of reports counts as one."""
    ordered, half = sorted(waits), sum(waits) / 2
    totals = zip(ordered, accumulate(ordered), strict=True)
    return next((wait for wait, total in totals if total >= half), ordered[-1])
