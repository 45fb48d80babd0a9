"""Collects the learning curves of a sample of trials from the facts.

The sample has a fixed greatest size, so a forecast costs the same however large the sweep grows.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import nsmallest
from itertools import chain
from typing import TYPE_CHECKING

from tunery.forecasts.observations import Losses, Observation, State
from tunery.forecasts.rungs import Rungs
from tunery.model import facts
from tunery.model.spec import Objective, ScoreMode, Spec
from tunery.model.trials import ENDED, Curve, as_score
from tunery.model.values import Step

if TYPE_CHECKING:
    from tunery.forecasts.forecast import Forecast


# A long curve keeps only the points that are this many times further than the one before.
_SPACING = 1.015

# Of the trials that got about equally far, the sample keeps the latest and the best.
_GROUP_SIZE = 40
_BEST_IN_GROUP = 8
# A large sweep makes a new forecast only after several results: one for so many trials in all,
# or for so many that run at once.
_TRIALS_PER_RESULT = 100
_RUNNING_PER_RESULT = 4
_MOST_RESULTS = 256
_LARGEST_LOSS = 1e300


@dataclass(frozen=True)
class Snapshot:
    """The sample at one moment, with its oldest observation first."""

    spec: Spec
    rungs: Rungs
    observations: tuple[Observation, ...] = ()

    @cached_property
    def forecast(self) -> "Forecast":
        # Imported late, so that the first trials need not wait for numpy.
        from tunery.forecasts.forecast import Forecast

        return Forecast(self.spec, self.rungs, self.observations)


class _GrowingCurve:
    """Collects one objective's losses from a trial's reports, and thins out a long curve."""

    def __init__(self, objective: Objective, mode: ScoreMode) -> None:
        self.objective = objective
        self._scores = None if mode == "last" else Curve(objective, mode)
        self._positions: list[Step] = []
        self._values: list[float] = []

    def add(self, position: Step, value: float) -> None:
        positions, values = self._positions, self._values
        if positions and position <= positions[-1]:  # The trial went back to a checkpoint.
            kept = bisect_left(positions, position)
            del positions[kept:], values[kept:]
            if self._scores:
                self._scores.rewind(position)
        elif len(positions) > 1 and positions[-1] < _SPACING * positions[-2]:
            del positions[-1], values[-1]
        if self._scores:
            self._scores.add(position, value)
        positions.append(position)
        values.append(
            _loss(self.objective, self._scores.score if self._scores else as_score(value))
        )

    def freeze(self) -> Losses:
        return Losses(tuple(self._positions), tuple(self._values))


@dataclass
class _Unfinished:
    """A trial that may still report, and its curves so far."""

    created: facts.Created
    curves: list[_GrowingCurve] = field(default_factory=list)


class Sample:
    """Keeps the latest and the best trials of each length of curve."""

    snapshot: Snapshot
    """What forecasts are made from. It lags a little in a large sweep."""

    def __init__(self) -> None:
        self._spec: Spec | None = None
        self._unfinished: dict[int, _Unfinished] = {}
        self._observations: dict[int, Observation] = {}
        self._groups: dict[object, dict[int, Observation]] = {}
        self._created = 0
        self._running: set[int] = set()
        self.newer: list[int] = []
        """The trials of the results that the snapshot lacks."""
        self._completed = 0
        self._completed_length = 0.0
        self._longest: Step = 0
        self._first_finite: Step = math.inf

    def get(self, trial: int) -> Observation | None:
        """Return the newest observation of a trial, if the trial is in the sample."""
        return self._observations.get(trial)

    def position_of(self, trial: int, step: Step) -> Step:
        """Return where one of an unfinished trial's steps is on the scheduler's clock."""
        return self.snapshot.spec.scaled(step, self._unfinished[trial].created.max_steps)

    def observe(self, fact: facts.Fact) -> None:
        if type(fact) is facts.Reported:
            self._add_report(fact)
            return
        match fact:
            case facts.Opened():
                self._open(fact.spec)
            case facts.Created():
                self._unfinished[fact.trial] = _Unfinished(fact)
                self._created += 1
            case facts.Reached():
                self._note(fact, "failed" if fact.score is None else "unfinished", fact.position)
            case facts.Launched():
                self._running.add(fact.trial)
            case facts.Ended():
                self._running.discard(fact.trial)
                if fact.status in ENDED:
                    self._end(fact)
            case facts.Reopened():
                self._forget(fact.trial)
                self._take_snapshot()

    def _open(self, spec: Spec) -> None:
        if self._spec and (self._spec.paths, self._spec.stage) != (spec.paths, spec.stage):
            for observation in list(self._observations.values()):
                self._keep(replace(observation, is_outdated=True))
        self._spec = spec
        self._take_snapshot()

    def _add_report(self, report: facts.Reported) -> None:
        trial, spec = self._unfinished[report.trial], self.snapshot.spec
        if not trial.curves:
            trial.curves = [_GrowingCurve(objective, spec.score) for objective in spec.objectives]
        position = spec.scaled(report.step, trial.created.max_steps) if spec.length else report.step
        for curve in trial.curves:
            if (value := report.metrics.get(curve.objective.metric)) is not None:
                curve.add(position, value)

    def _end(self, ended: facts.Ended) -> None:
        position = self.position_of(ended.trial, ended.step)
        state: State = "failed"
        if ended.score is not None and ended.status == "completed":
            state = "completed"
            self._completed += 1
            self._completed_length += position
            self._longest = max(self._longest, position)
        elif ended.status == "stopped" and ended.trial in self._observations:
            state = "failed" if ended.score is None else "stopped"
        self._note(ended, state, position)
        if ended.status == "failed":
            self._unfinished[ended.trial].curves = []  # It may be reopened.
        else:
            del self._unfinished[ended.trial]

    def _note(self, fact: facts.Reached | facts.Ended, state: State, position: Step) -> None:
        """Store a new observation of the trial, and take a snapshot if one is due."""
        trial, objectives = self._unfinished[fact.trial], self.snapshot.spec.objectives
        curves = tuple(curve.freeze() for curve in trial.curves)
        curves = curves or (Losses((), ()),) * len(objectives)
        scores = chain([fact.score], fact.others, [None] * len(objectives))
        losses = tuple(map(_loss, objectives, scores))
        earlier = self._observations.get(fact.trial)
        self._first_finite = min(self._first_finite, curves[0].first_finite_position)
        is_outdated = earlier is not None and earlier.is_outdated
        config = trial.created.config
        self._keep(Observation(fact.trial, config, state, position, curves, losses, is_outdated))
        self.newer.append(fact.trial)
        due = max(self._created // _TRIALS_PER_RESULT, len(self._running) // _RUNNING_PER_RESULT)
        if len(self.newer) >= min(due, _MOST_RESULTS):
            self._take_snapshot()

    def _keep(self, observation: Observation) -> None:
        """Store an observation.

        If its group is full, drop the oldest that is not among the best.
        """
        self._forget(observation.trial)
        group = self._groups.setdefault(_group_of(observation), {})
        self._observations[observation.trial] = group[observation.trial] = observation
        if len(group) > _GROUP_SIZE * (2 if observation.state == "completed" else 1):
            best = set(_best_of(list(group.values())))
            oldest = next(trial for trial in group if trial not in best)
            self._forget(oldest)
            if unfinished := self._unfinished.get(oldest):
                unfinished.curves = []

    def _forget(self, trial: int) -> None:
        if observation := self._observations.pop(trial, None):
            del self._groups[_group_of(observation)][trial]

    def _take_snapshot(self) -> None:
        spec = self._spec
        assert spec is not None
        usual = self._completed_length / self._completed if self._completed else spec.max_steps
        if spec.learns_length:
            usual = self._longest  # It is 0 at first, which gives no rungs.
        first = self._first_finite if self._first_finite < math.inf else 0
        rungs = Rungs.for_length(usual or 1, max(spec.min_steps or 0, first))
        self.snapshot = Snapshot(spec, rungs, tuple(self._observations.values()))
        self.newer = []


def _loss(objective: Objective, score: float | None) -> float:
    """Return a score as a loss that is small enough to be added to others without overflow."""
    loss = objective.loss(score)
    return (
        loss if abs(loss) < _LARGEST_LOSS or score is None else math.copysign(_LARGEST_LOSS, loss)
    )


def _group_of(observation: Observation) -> object:
    """Return the key that trials share if they got about equally far, within a factor of 2."""
    if observation.state in ("completed", "failed"):
        return observation.state
    return math.frexp(observation.position)[1]


def _best_of(group: list[Observation]) -> Iterator[int]:
    """Yield the trials that are best on each objective."""
    objectives = len(group[0].losses)
    for at in range(min(objectives, _BEST_IN_GROUP)):
        count = max(1, _BEST_IN_GROUP // objectives)
        best = nsmallest(
            count, ((observation.losses[at], observation.trial) for observation in group)
        )
        yield from (trial for _, trial in best)
