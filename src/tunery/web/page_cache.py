"""What the page needs of a sweep and the ledger doesn't keep. It is folded from the same facts."""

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

_LEAST_REST = 5.0
_REST_PER_WORK = 20
"""So that they take a twentieth of a core at most."""


class LeadChange(NamedTuple):
    """A trial became the best."""

    version: int
    time: float
    trial: int
    score: float


class PageCache:
    """A version is the ledger's size. Read it under the lock of its sweep's `reading`."""

    def __init__(self) -> None:
        self._start(None)

    def _start(self, sweep_state: SweepState | None) -> None:
        self._sweep_state = sweep_state
        self.edition = ""
        """It changes with the record and with each controller, who may bring another space."""
        self._timeline = Timeline()
        self._backlog: list[facts.Fact] = []
        """What the timeline has yet to be told. The first page need not wait for it."""
        self.findings = AnalysisCache()
        self.metrics: dict[str, object] = {}
        """Only the names count."""
        self.pauses: set[Step] = set()
        """Where trials have waited for the scheduler."""
        self.leads: list[LeadChange] = []
        self.attempts: defaultdict[int, list[facts.Launched | facts.Ended]] = defaultdict(list)
        self._lead: tuple[float, ...] | None = None
        self._versions: dict[int, int] = {}
        """Of each trial's last change, oldest first."""
        self._clock_zero = 0.0

    def observe(self, fact: facts.Fact, sweep_state: SweepState) -> None:
        if sweep_state is not self._sweep_state:
            self._start(sweep_state)
        if trial := getattr(fact, "trial", None):
            self._versions.pop(trial, None)
            self._versions[trial] = sweep_state.size
        # Not `match`, whose class patterns are slow over a large record.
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
            self._contend(fact, sweep_state)
        elif type(fact) is facts.Opened:
            self.edition = f"{time.time_ns():x}"
            self._clock_zero = datetime.fromisoformat(fact.date).timestamp() - fact.time

    def timeline(self, sweep_state: SweepState) -> Timeline:
        for fact in self._backlog:
            self._timeline.observe(fact, sweep_state)
        self._backlog.clear()
        return self._timeline

    def changed_since(self, version: int) -> list[int]:
        latest_first = reversed(self._versions.items())
        return [trial for trial, _ in takewhile(lambda item: item[1] > version, latest_first)]

    def now(self, sweep_state: SweepState, is_live: bool) -> float:
        """A live sweep's clock runs on between facts. Its start is known only to the second."""
        if is_live and not sweep_state.closed:
            return max(sweep_state.time, time.time() - self._clock_zero - 1)
        return sweep_state.time

    def _contend(self, fact: facts.Ended, sweep_state: SweepState) -> None:
        if fact.score is None or fact.outcome in ("failed", "interrupted"):
            return
        runs = sweep_state.runs_of(sweep_state.trial(fact.trial))
        judged = pool_repeats(
            [run for run in runs if run.status in ENDED] or runs, sweep_state.spec
        )
        place = rank_key(judged, sweep_state.spec)
        if judged.score is not None and (self._lead is None or place < self._lead):
            self._lead = place
            self.leads.append(LeadChange(sweep_state.size, fact.time, judged.id, judged.score))


class AnalysisCache:
    def __init__(self) -> None:
        self._found: dict[str, Json] = {}
        self._version: int | None = None
        self._rest_until = 0.0
        self._lock = threading.Lock()

    def of(self, source: FolderSource) -> dict[str, Json]:
        """With `stale`, it is worth asking again though nothing more happens."""
        with self._lock:
            with source.reading() as sweep_state:
                is_stale = sweep_state.size != self._version
                if not is_stale or (source.is_live and time.monotonic() < self._rest_until):
                    return {**self._found, "stale": is_stale}
                still = _still(sweep_state)
            began = time.monotonic()
            self._found, self._version = _analyse(still, source), still.size
            took = time.monotonic() - began
            self._rest_until = began + took + max(_LEAST_REST, _REST_PER_WORK * took)
            return {**self._found, "stale": False}


def _still(sweep_state: SweepState) -> SweepState:
    """A copy to work on while other requests move the ledger on."""
    still = copy(sweep_state)
    still.paths, still.endings = dict(sweep_state.paths), list(sweep_state.endings)
    still.trials = [
        trial if trial.status in ENDED else replace(trial, metrics=dict(trial.metrics))
        for trial in sweep_state.trials
    ]
    return still


def _analyse(sweep_state: SweepState, source: FolderSource) -> dict[str, Json]:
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
