"""What the page needs of a sweep and the ledger doesn't keep. It is folded from the same facts."""

import time
from collections import defaultdict
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from tunery.analysis.timeline import Timeline
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.standings import pool, standing
from tunery.model.trials import ENDED
from tunery.model.values import Step
from tunery.web.page.findings import Findings


class Lead(NamedTuple):
    """A trial became the best."""

    version: int
    time: float
    trial: int
    score: float


class Digest:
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
        self.findings = Findings()
        self.metrics: dict[str, object] = {}
        """Only the names count."""
        self.pauses: set[Step] = set()
        """Where trials have waited for the scheduler."""
        self.leads: list[Lead] = []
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
        judged = pool([run for run in runs if run.status in ENDED] or runs, sweep_state.spec)
        place = standing(judged, sweep_state.spec)
        if judged.score is not None and (self._lead is None or place < self._lead):
            self._lead = place
            self.leads.append(Lead(sweep_state.size, fact.time, judged.id, judged.score))
