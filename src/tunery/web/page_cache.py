"""What the dashboard's page needs to know about a sweep, beyond what `SweepState` keeps.

It is built from the same facts, in the process of `tunery dashboard` or `tunery report`.
"""

import math
import time
from collections import defaultdict
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from tunery.analysis.timeline import Timeline
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.ranking import is_proven, pool_repeats, rank_key
from tunery.model.spec import POPULATIONS
from tunery.model.trials import ENDED
from tunery.model.values import Json, Step
from tunery.web.page_paces import Paces


class LeadChange(NamedTuple):
    """The moment at which a trial became the best so far."""

    version: int
    time: float
    trial: int
    score: float
    spent: dict[str, float]
    """The compute that the sweep had used by then, as `spent_by` gives it."""


def spent_by(sweep_state: SweepState) -> dict[str, float]:
    """Return the compute that the sweep has used, in each measure that sweeps are compared by."""
    spending, now = sweep_state.spending, sweep_state.time
    return {
        "worker": spending.replica_seconds.at(now),
        "gpu": spending.gpu_seconds.at(now),
        "trainings": spending.trainings,
        "clock": now,
    }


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
        """Changes with the record, and whenever the settings may have: at an edit or a new run."""
        self.spaces: list[dict[str, Json]] = []
        """The space at the start of each run, and after each edit."""
        self.space_version = 0
        """The version at which the space last changed. A draw with `tn.suggest` can change it."""
        self._space: dict[str, Json] = {}
        self._timeline = Timeline()
        self._backlog: list[facts.Fact] = []
        """Facts not yet applied to the timeline. The first page load need not wait for them."""
        self.paces = Paces()
        self.replaced_by: dict[int, int] = {}
        """In a population, the child that took each trial's place."""
        self.failed_attempts: list[facts.Ended] = []
        self.code_parts: dict[str, dict[str, str]] = {}
        """For each hash of the whole code, the hashes of its parts."""
        self.metrics: dict[str, object] = {}
        """The names of the reported metrics, as keys. The values are unused."""
        self.notes: dict[str, object] = {}
        """The same for the values that `tn.note` attached."""
        self.pauses: set[Step] = set()
        """The steps at which trials have waited for the scheduler."""
        self.leads: list[LeadChange] = []
        self.attempts: defaultdict[int, list[facts.Launched | facts.Ended]] = defaultdict(list)
        self._best_rank: tuple[float, ...] | None = None
        self._loss_to_beat = math.inf
        """The loss of a leader that only a better score can pass. It saves ranking most trials."""
        self._versions: dict[int, int] = {}
        """The version of each trial's last change, oldest first."""
        self._clock_zero = 0.0
        self._last_look = 0, 0.0
        """The version and the time of the latest call of `now`."""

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
            self.paces.report(fact)
            return
        self._backlog.append(fact)
        if sweep_state.spec.space is not self._space:
            self._space, self.space_version = sweep_state.spec.space, sweep_state.size
        if type(fact) is facts.Reached:
            self.pauses.add(fact.until)
        elif type(fact) is facts.Launched:
            self.attempts[fact.trial].append(fact)
            self.paces.launch(fact)
        elif type(fact) is facts.Ended:
            self._end(fact, sweep_state)
        elif type(fact) is facts.Granted or type(fact) is facts.Saved:
            self.paces.hear(fact.trial, fact.time)
        elif type(fact) is facts.Created:
            self._create(fact, sweep_state)
        else:
            self._observe_rare(fact, sweep_state)

    def _create(self, fact: facts.Created, sweep_state: SweepState) -> None:
        if not (fact.parent and sweep_state.spec.scheduler.name in POPULATIONS and fact.memo):
            return
        if replaced := fact.memo.get("replaces"):
            self.replaced_by[replaced] = fact.trial
            self._versions.pop(replaced, None)
            self._versions[replaced] = sweep_state.size

    def _end(self, fact: facts.Ended, sweep_state: SweepState) -> None:
        self.attempts[fact.trial].append(fact)
        self.metrics.update(sweep_state.trial(fact.trial).metrics)
        self.paces.end(fact)
        if fact.outcome == "failed" or fact.killed:
            self.failed_attempts.append(fact)
        self._update_lead(fact, sweep_state)

    def _observe_rare(self, fact: facts.Fact, sweep_state: SweepState) -> None:
        match fact:
            case facts.Loaded() if code := sweep_state.trial(fact.trial).code:
                self.code_parts.setdefault(code, dict(sweep_state.code)).update(fact.parts)
            case facts.Noted():
                self.notes.update(fact.values)
            case facts.Edited():
                self._begin_edition(sweep_state)
            case facts.Opened():
                self._begin_edition(sweep_state)
                self._clock_zero = datetime.fromisoformat(fact.date).timestamp() - fact.time
                self.code_parts.setdefault(fact.spec.target.code, {}).update(sweep_state.code)

    def _begin_edition(self, sweep_state: SweepState) -> None:
        self.edition = f"{time.time_ns():x}"
        if sweep_state.spec.space not in self.spaces[-1:]:
            self.spaces.append(sweep_state.spec.space)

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
        if not is_live or sweep_state.closed:
            return sweep_state.time
        # A new fact is later than the previous look. That corrects for a machine that has slept or
        # whose clock is behind, which would make every trial seem silent.
        (size, looked_at), now = self._last_look, time.time()
        if sweep_state.size != size:
            self._clock_zero = max(self._clock_zero, looked_at - sweep_state.time - 1)
        self._last_look = sweep_state.size, now
        return max(sweep_state.time, now - self._clock_zero - 1)

    def _update_lead(self, fact: facts.Ended, sweep_state: SweepState) -> None:
        """Record a `LeadChange` if the trial that has ended is the best so far."""
        if fact.score is None or fact.outcome in ("failed", "interrupted"):
            return
        if (trial := sweep_state.trial(fact.trial)).origin == "confirm":
            return
        runs, spec = sweep_state.runs_of(trial), sweep_state.spec
        if spec.repeats == 1 and spec.objectives[0].loss(fact.score) > self._loss_to_beat:
            return
        pooled = pool_repeats([run for run in runs if run.status in ENDED] or runs, spec)
        rank = rank_key(pooled, spec)
        if pooled.score is not None and (self._best_rank is None or rank < self._best_rank):
            self._best_rank = rank
            if is_proven(pooled, spec):
                self._loss_to_beat = spec.objectives[0].loss(pooled.score)
            spent = spent_by(sweep_state)
            self.leads.append(
                LeadChange(sweep_state.size, fact.time, pooled.id, pooled.score, spent)
            )
