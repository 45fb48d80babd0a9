"""What the dashboard's page needs to know about a sweep, beyond what `SweepState` keeps.

It is built from the same facts, in the process of `tunery dashboard` or `tunery report`.
"""

import threading
import time
from collections import defaultdict
from copy import copy
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from tunery.analysis.timeline import Timeline
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.ranking import pool_repeats, rank_key
from tunery.model.trials import ENDED
from tunery.model.values import Json, Step
from tunery.results.folder_source import FolderSource

_MIN_WAIT = 5.0
"""The fewest seconds between two analyses of a live sweep."""
_WAIT_PER_SECOND = 20
"""Seconds to wait for each second of analysis, so that it takes a twentieth of a core at most."""


class LeadChange(NamedTuple):
    """The moment at which a trial became the best so far."""

    version: int
    time: float
    trial: int
    score: float


class PageCache:
    """Data for the page, which is updated as a sweep's facts are replayed.

    A version is the `size` of the sweep state at some moment. Use the cache only inside the
    `reading()` block of its sweep's source, which holds the lock.
    """

    def __init__(self) -> None:
        self._reset(None)

    def _reset(self, sweep_state: SweepState | None) -> None:
        """Clear the cache, to follow a new sweep state."""
        self._sweep_state = sweep_state
        self.edition = ""
        """Changes with the record, and whenever the space may have: at an edit or a new run."""
        self._timeline = Timeline()
        self._backlog: list[facts.Fact] = []
        """Facts not yet applied to the timeline. The first page load need not wait for them."""
        self.findings = AnalysisCache()
        self.metrics: dict[str, object] = {}
        """The names of the reported metrics, as keys. The values are unused."""
        self.pauses: set[Step] = set()
        """The steps at which trials have waited for the scheduler."""
        self.leads: list[LeadChange] = []
        self.attempts: defaultdict[int, list[facts.Launched | facts.Ended]] = defaultdict(list)
        self._best_rank: tuple[float, ...] | None = None
        self._versions: dict[int, int] = {}
        """The version of each trial's last change, oldest first."""
        self._clock_zero = 0.0

    def observe(self, fact: facts.Fact, sweep_state: SweepState) -> None:
        """Update the cache with a fact that has been applied to `sweep_state`."""
        if sweep_state is not self._sweep_state:
            self._reset(sweep_state)
        if trial := getattr(fact, "trial", None):
            self._versions.pop(trial, None)
            self._versions[trial] = sweep_state.size
        # `match` is not used, since its class patterns are slow over a large record.
        if type(fact) is facts.Reported:
            self.metrics.update(fact.metrics)
            return
        self._backlog.append(fact)
        if type(fact) is facts.Reached:
            self.pauses.add(fact.until)
        elif type(fact) is facts.Launched:
            self.attempts[fact.trial].append(fact)
        elif type(fact) is facts.Ended:
            self.attempts[fact.trial].append(fact)
            self.metrics.update(sweep_state.trial(fact.trial).metrics)
            self._update_lead(fact, sweep_state)
        elif type(fact) is facts.Edited:
            self.edition = f"{time.time_ns():x}"
        elif type(fact) is facts.Opened:
            self.edition = f"{time.time_ns():x}"
            self._clock_zero = datetime.fromisoformat(fact.date).timestamp() - fact.time

    def timeline(self, sweep_state: SweepState) -> Timeline:
        """Bring the timeline up to date, and return it."""
        for fact in self._backlog:
            self._timeline.observe(fact, sweep_state)
        self._backlog.clear()
        return self._timeline

    def changed_since(self, version: int) -> list[int]:
        """List the trials that have changed after `version`, the most recent first."""
        latest_first = reversed(self._versions.items())
        return [trial for trial, _ in takewhile(lambda item: item[1] > version, latest_first)]

    def now(self, sweep_state: SweepState, is_live: bool) -> float:
        """Return the time on the sweep's clock.

        A live sweep's clock keeps running between facts. Its start is known only to the second, so
        a second is subtracted.
        """
        if is_live and not sweep_state.closed:
            return max(sweep_state.time, time.time() - self._clock_zero - 1)
        return sweep_state.time

    def _update_lead(self, fact: facts.Ended, sweep_state: SweepState) -> None:
        """Record a `LeadChange` if the trial that has ended is the best so far."""
        if fact.score is None or fact.outcome in ("failed", "interrupted"):
            return
        if (trial := sweep_state.trial(fact.trial)).origin == "confirm":
            return
        runs = sweep_state.runs_of(trial)
        pooled = pool_repeats(
            [run for run in runs if run.status in ENDED] or runs, sweep_state.spec
        )
        rank = rank_key(pooled, sweep_state.spec)
        if pooled.score is not None and (self._best_rank is None or rank < self._best_rank):
            self._best_rank = rank
            self.leads.append(LeadChange(sweep_state.size, fact.time, pooled.id, pooled.score))


class AnalysisCache:
    """Caches a sweep's parameter importance and advice, which are slow to compute."""

    def __init__(self) -> None:
        self._analysis: dict[str, Json] = {}
        self._version: int | None = None
        self._wait_until = 0.0
        self._lock = threading.Lock()

    def of(self, source: FolderSource) -> dict[str, Json]:
        """Return the analysis. Compute it again if the sweep has changed and the wait is over.

        If `stale` is true in the result, asking again later gives a newer one, even with no new
        facts.
        """
        with self._lock:
            with source.reading() as sweep_state:
                is_stale = sweep_state.size != self._version
                if not is_stale or (source.is_live and time.monotonic() < self._wait_until):
                    return {**self._analysis, "stale": is_stale}
                snapshot = _snapshot(sweep_state)
            began = time.monotonic()
            self._analysis, self._version = _analyse(snapshot, source), snapshot.size
            took = time.monotonic() - began
            self._wait_until = began + took + max(_MIN_WAIT, _WAIT_PER_SECOND * took)
            return {**self._analysis, "stale": False}


def _snapshot(sweep_state: SweepState) -> SweepState:
    """Copy the sweep state, so that it can be analysed while other requests update the original."""
    snapshot = copy(sweep_state)
    snapshot.paths, snapshot.endings = dict(sweep_state.paths), list(sweep_state.endings)
    snapshot.trials = [
        trial if trial.status in ENDED else replace(trial, metrics=dict(trial.metrics))
        for trial in sweep_state.trials
    ]
    return snapshot


def _analyse(sweep_state: SweepState, source: FolderSource) -> dict[str, Json]:
    """Compute the parameters' importance and the advice."""
    # These load scipy, which the first page must not wait for.
    from tunery.analysis.advice import advice_on
    from tunery.analysis.history import history_of
    from tunery.analysis.importance import importance_of

    return {
        "importance": list(importance_of(sweep_state.trials, sweep_state.spec).items()),
        "advice": advice_on(
            sweep_state, lambda id: history_of(sweep_state.trial(id), source.reports(id))
        ),
    }
