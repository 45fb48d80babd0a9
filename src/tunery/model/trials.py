"""The state of one trial, with its checkpoints and its learning curve.

`SweepState` updates it as it applies facts. All other code only reads it.
"""

import math
from collections.abc import Iterable
from copy import copy
from functools import reduce
from itertools import islice

from msgspec import Struct

from tunery.model.facts import Halted, Hindrance, Origin, Status
from tunery.model.hints import request_of, split_request
from tunery.model.resources import Allocation
from tunery.model.spec import Objective, ScoreMode
from tunery.model.trends import Trend
from tunery.model.values import Config, Json, Metrics, Step, copied

ENDED: frozenset[Status] = frozenset({"completed", "stopped", "failed"})
OUTSIDE_CHECKPOINT = "outside_checkpoint"
"""The note that holds the path of an imported trial's checkpoint."""


class Checkpoint(Struct, frozen=True, array_like=True, gc=False):
    """A recorded checkpoint, with the state that its trial goes back to on resuming from it."""

    path: str
    config: Config
    """The config that it was trained with."""
    step: Step
    position: Step
    size: int
    metrics: Metrics
    seconds: float
    trend: Trend | None = None
    memo: Json = None


class _Summary(Struct, frozen=True, array_like=True, gc=False):
    """The least and the greatest loss of some values, their sum and their number."""

    least: int | float = math.inf
    most: int | float = -math.inf
    total: float = 0.0
    count: int = 0

    def plus(self, value: float, objective: Objective) -> "_Summary":
        loss = objective.loss(as_score(value))
        least, most = min(self.least, loss), max(self.most, loss)
        return _Summary(least, most, self.total + value, self.count + 1)


class Curve(Struct, array_like=True, gc=False):
    """An objective's values by step, with their `best`, `worst` or `mean` kept up to date.

    Adding a step, replacing the latest and rewinding to the latest all take constant time.
    """

    objective: Objective
    mode: ScoreMode
    _values: dict[Step, int | float] = {}
    _top_step: Step = -1
    _inherited: _Summary = _Summary()
    """The summary of a parent's steps, which are not in `_values`."""
    _earlier: _Summary = _Summary()
    """The summary of all steps but the last one in `_values`."""
    _whole: _Summary = _Summary()

    def add(self, step: Step, value: float) -> None:
        """Add the value of a step, or replace it if the step was reported before."""
        if step not in self._values:
            self._earlier, self._top_step = self._whole, max(self._top_step, step)
        elif step != next(reversed(self._values)):
            self._refill(self._values | {step: value})
            return
        self._values[step] = value
        self._whole = self._earlier.plus(value, self.objective)

    def rewind(self, last_step: Step) -> None:
        """Forget the steps after `last_step`. A negative one also forgets a parent's steps."""
        if last_step < 0:
            self._inherited = _Summary()
            self._refill({})
        elif last_step < self._top_step:
            self._refill({step: v for step, v in self._values.items() if step <= last_step})

    def for_child(self, last_step: Step) -> "Curve":
        """Return the curve that a child begins with, from a checkpoint at `last_step`."""
        source = copy(self)  # Rewinding gives it another dict, so the parent's is left alone.
        source.rewind(last_step)
        child = Curve(self.objective, self.mode)
        child._inherited = child._whole = source._earlier
        for step in islice(reversed(source._values), 1):
            child.add(step, source._values[step])
        return child

    def value_at(self, step: Step) -> float | None:
        return self._values.get(step)

    def _refill(self, values: dict[Step, int | float]) -> None:
        self._values, self._top_step = {}, -1
        self._earlier = self._whole = self._inherited
        for step, value in values.items():
            self.add(step, value)

    @property
    def score(self) -> float | None:
        whole = self._whole
        if self.mode == "best":
            return as_score(self.objective.score(whole.least))
        if self.mode == "worst":
            return as_score(self.objective.score(whole.most))
        return as_score(whole.total / whole.count) if whole.count else None


def next_report(position: Step) -> float:
    """Return an `until` that lets a trial go on to its next report, and no further."""
    return math.nextafter(position, math.inf)


def as_score(value: float | None) -> float | None:
    """Return the value, or None if it is NaN or infinite."""
    return value if value is not None and math.isfinite(value) else None


class TrialState(Struct, array_like=True, gc=False):
    """All that is known about one trial. Schedulers see it through the view."""

    id: int
    config: Config
    seed: int
    origin: Origin
    parent: int | None = None
    inherited: Step = 0
    """The step of the parent's checkpoint that it started from."""
    max_steps: int | None = None
    """The steps of its full training."""
    pass_start: Step = 0
    """The steps up to this one were trained by its parent, and cost it no budget."""
    source: int | None = None
    """For a rerun, the id of the trial whose config it trains. It is None for any other trial."""
    stage: int = 0
    """How many times the sweep's `max_steps` had been raised when the trial was created."""
    unextendable: Hindrance | None = None
    """Why it would start over under a larger `max_steps`, if it has given a cause."""
    hints: dict[str, Json] = {}
    """The values that it is to use if it asks `tn.suggest` for them."""
    drawn: tuple[str, ...] = ()
    """The names in its config that are from `tn.suggest`, in order of drawing."""

    status: Status = "pending"
    reason: str = ""
    error: str = ""
    notes: dict[str, Json] = {}

    step: Step = 0
    position: Step = 0
    """Its progress on the scheduler's clock, which is usually its step."""
    metrics: Metrics = {}
    """The latest value of each metric."""
    score: int | float | None = None
    curve: Curve | None = None
    """The first objective's values. It is kept only if the score needs more than the last."""
    trend: Trend | None = None
    """How the first objective has moved, once it has been reported."""
    others: tuple[int | float | None, ...] = ()
    """Its scores on the objectives after the first."""
    other_curves: tuple[Curve, ...] = ()
    pooled: tuple["TrialState", ...] = ()
    """The runs whose mean this is. It is set only in the copy that `pool_repeats` returns."""

    until: Step | None = None
    """The position at which its grant ends. None lets it run to its end."""
    resumable: bool = False
    """True if it could write a checkpoint when it last reached its `until`."""
    halt: Halted | None = None
    """The order that told the running attempt to end, if there is one."""
    allocation: Allocation | None = None
    code: str | None = None
    """The hash of the code that its latest attempt ran."""
    starts: tuple[Step | None, ...] = ()
    """For each attempt, the step of the checkpoint that it began from, if there was one."""
    launched_at: float = 0.0
    seconds: float = 0.0
    """Running time that led to `step`, without the attempt in progress."""
    failures: int = 0
    kills: int = 0
    """Attempts in a row that were killed from outside before they saved anything."""

    released: bool = False
    """True if it is paused and unlikely to go on, so that `keep` may remove its checkpoint."""
    held: tuple[Checkpoint, ...] = ()
    """Its checkpoints that have not been discarded."""
    latest: Checkpoint | None = None
    best: Checkpoint | None = None
    """The checkpoint of its best step, under `score: best`."""
    loaded: Checkpoint | None = None
    """The checkpoint that the running attempt began from."""

    @property
    def attempts(self) -> int:
        return len(self.starts)

    @property
    def draws(self) -> dict[str, Json]:
        return {name: self.config[name] for name in self.drawn}

    @property
    def request(self) -> Config:
        """Return the config and the hints that it was created with."""
        if not self.drawn:
            return request_of(self.config, self.hints)
        config = {name: value for name, value in self.config.items() if name not in self.drawn}
        return request_of(config, self.hints)

    def declared_config(self, paths: Iterable[tuple[str, ...]]) -> Config:
        """Return its config without the draws, except for those that are now among the `paths`."""
        if not self.drawn:
            return self.config
        config: Config = copied(split_request(self.request)[0])
        for *groups, last in paths:
            if (name := ".".join((*groups, last))) in self.drawn:
                group = reduce(lambda outer, part: outer.setdefault(part, {}), groups, config)
                group[last] = self.config[name]
        return config

    @property
    def replicas(self) -> int:
        """Return the replicas of the running attempt, or 0 if the trial is not running."""
        return self.allocation.replicas if self.allocation else 0

    @property
    def is_at_end(self) -> bool:
        return self.max_steps is not None and self.step >= self.max_steps

    @property
    def is_resizing(self) -> bool:
        return self.halt is not None and self.halt.replicas is not None

    @property
    def scores(self) -> tuple[float | None, ...]:
        return (self.score, *self.others)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint that goes with the score, or None if there is none."""
        return self.best or self.latest

    @property
    def kept_score(self) -> float | None:
        """Return the objective at the step of the `best` checkpoint, if there is one."""
        if not (self.best and self.curve):
            return None
        value = self.curve.value_at(self.best.step)
        # A child's curve lacks its parent's steps.
        return self.best.metrics.get(self.curve.objective.metric) if value is None else value

    def seconds_at(self, now: float) -> float:
        """Return the trial's running time at `now`, including the attempt in progress."""
        return self.seconds + (now - self.launched_at if self.status == "running" else 0.0)
