"""Turning the record's facts into the events that callbacks get, in the callbacks' thread."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tunery.engine.status import has_ended
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.trials import ENDED
from tunery.model.values import Metrics, copied
from tunery.results.sweep import ReadOnlyControl, Sweep
from tunery.results.trial import Trial, trial_from_state

Event = tuple[str, Callable[[], tuple[object, ...]]]
"""The name of a callback method, and a function that builds its arguments.

The arguments are built anew for each callback, so that one can't change what another gets.
"""

_READ_ONLY = (
    "a callback's sweep is read-only. Use the `stop` option, or steer the sweep that "
    "tn.start returned."
)


class EventTranslator:
    """A copy of the sweep's state that advances one fact at a time, and yields the events.

    It is also the `SweepSource` of the `Sweep` and `Trial` objects that callbacks get. So they see
    the state at the time of the event, which may be well behind the record.
    """

    def __init__(
        self,
        sweep_state: SweepState,
        folder: Path | None,
        objects: Mapping[str, object],
        reports: Callable[[int], list[facts.Reported]],
    ) -> None:
        self.sweep_state = sweep_state
        self.folder = folder
        self.objects = objects
        self.is_live = True
        self._reports = reports
        self._lock = threading.RLock()
        self._sweep = Sweep(self, ReadOnlyControl(self, _READ_ONLY))
        self._opened_on = time.time()
        self._started: dict[int, None] = {}
        # An interrupted run left these trials unfinished. This run may end before it resumes them.
        left_open = () if has_ended(sweep_state) else sweep_state.trials
        self._left_open = [t.id for t in left_open if t.attempts and t.status not in ENDED]

    @property
    def now(self) -> float:
        return self.sweep_state.time

    @property
    def timestamp(self) -> float:
        """The time of the latest event, in seconds since 1970."""
        return self._opened_on + self.sweep_state.time - self.sweep_state.opened_at

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        with self._lock:
            yield self.sweep_state

    def reports(self, trial: int) -> list[facts.Reported]:
        """Return the trial's reports up to the current event, without the later ones."""
        state = self.sweep_state.trial(trial)
        latest = (state.attempts, state.step)
        return [r for r in self._reports(trial) if (r.attempt, r.step) <= latest]

    def events_of(self, fact: facts.Fact) -> Iterator[Event]:
        """Apply a fact to the state, and yield the events that it causes."""
        with self._lock:
            self.sweep_state.apply(fact)
        match fact:
            case facts.Opened():
                yield "on_sweep_start", lambda: (self._sweep,)
            case facts.Launched():
                yield from self._start(fact.trial)
            case facts.Reported():
                yield from self._report(fact.trial, fact.metrics)
            case facts.Ended() if fact.status in ENDED:
                yield from self._end(fact.trial)

    def last_events(self) -> Iterator[Event]:
        """Yield the end of each trial that is still open, and then the end of the sweep.

        Only at the end of a run is it known that a paused trial will not continue.
        """
        self.is_live = False
        given_up = self._left_open if has_ended(self.sweep_state) else []
        unended = (id for id in given_up if self.sweep_state.trial(id).status not in ENDED)
        for trial in sorted({*self._started, *unended}):
            yield from self._end(trial)
        yield "on_sweep_end", lambda: (self._sweep,)

    def _start(self, trial: int) -> Iterator[Event]:
        """Yield the trial's start event, unless it has had one in this run."""
        if trial not in self._started:
            self._started[trial] = None
            yield "on_trial_start", lambda: (self._trial(trial),)

    def _report(self, trial: int, metrics: Metrics) -> Iterator[Event]:
        yield from self._start(trial)  # An earlier Oracle may have handed it out.
        yield "on_trial_report", lambda: (self._trial(trial), copied(metrics))

    def _end(self, trial: int) -> Iterator[Event]:
        yield from self._start(trial)
        del self._started[trial]
        yield "on_trial_end", lambda: (self._trial(trial),)

    def _trial(self, trial: int) -> Trial:
        return trial_from_state(self.sweep_state.trial(trial), self.sweep_state, self)
