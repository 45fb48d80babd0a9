"""A sweep's settings with every default resolved, as the record keeps them."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tunery.model.seeds import derive_seed
from tunery.model.units import counted
from tunery.model.values import Config, Json, Step

ScoreMode = Literal["last", "best", "worst", "mean"]

POPULATIONS = {"pbt": 8, "pb2": 8, "replay": 1}


class Objective(Struct, frozen=True):
    metric: str
    goal: Literal["minimize", "maximize"]

    def loss(self, score: float | None) -> float:
        """Orders scores: lower is better, and no score is worst."""
        if score is None:
            return math.inf
        return score if self.goal == "minimize" else -score

    def score(self, loss: float) -> float:
        return loss if self.goal == "minimize" else -loss

    def __str__(self) -> str:
        return f"{self.goal} {self.metric}"


def losses_of(
    objectives: Sequence[Objective], score: float | None, others: Sequence[float | None]
) -> tuple[float, ...]:
    """A loss for each objective. Without a score on every one, all are infinite."""
    scores = (score, *others)
    if None in scores or len(scores) < len(objectives):
        return (math.inf,) * len(objectives)
    return tuple(map(Objective.loss, objectives, scores))


def aim_of(objectives: Sequence[Objective]) -> str:
    """Such as "minimize loss and maximize speed"."""
    *most, last = map(str, objectives)
    return f"{', '.join(most)} and {last}" if most else last


class Algorithm(Struct, frozen=True):
    """A searcher or a scheduler, with all of its arguments."""

    name: str
    arguments: dict[str, Json] = {}
    # Chosen by `auto`. A later release may choose otherwise, but a sweep keeps what it began with.
    automatic: bool = False

    @property
    def is_own(self) -> bool:
        """The user's object, named by its module and class."""
        return ":" in self.name

    def __str__(self) -> str:
        given = ((name, value) for name, value in self.arguments.items() if value is not None)
        arguments = ", ".join(f"{name}={value}" for name, value in given)
        return f"{self.name} ({arguments})" if arguments else self.name


class Recipe(Struct, frozen=True, omit_defaults=True):
    """How to name the target on a command line. It holds no secret."""

    function: str | None = None
    command: dict[str, Json] | None = None
    """The arguments of its `Command`."""
    withheld: tuple[str, ...] = ()
    """The variables in `env` whose values are left out."""
    uses_tunery: bool = False
    """The command's script makes in-trial calls, or logs to a library that is captured."""
    directory: str | None = None
    """Where trials run, relative to the sweep's folder."""


class Target(Struct, frozen=True):
    """What the trials run. Another `name` is another sweep, and an edit gives another `code`."""

    name: str
    code: str
    # Where the target's modules are, relative to the sweep's folder: checkpoints may name them.
    home: str | None = None
    # The user runs the trials, so they outlive the controller.
    is_outside: bool = False
    recipe: Recipe | None = None
    parts: dict[str, str] = {}
    """The hash of each part of the code, by its name in `model.code`. Format 1 has none."""
    # Absolute, so that a later run can tell which of the code's files have moved along.
    directory: str | None = None
    script: str | None = None
    """The one that started the sweep."""


class Keep(Struct, frozen=True):
    """How many checkpoints of ended trials stay, and in how many bytes. None is no limit."""

    best: int | None = 3
    size: int | None = None
    front: bool = False
    """The Pareto front stays whole, even if it has more than `best` members."""

    def exceeds(self, other: "Keep") -> bool:
        """Tells whether this may keep a checkpoint that `other` would remove."""
        if self.front and not other.front:
            return (other.best, other.size) != (None, None)
        limits = ((self.best, other.best), (self.size, other.size))
        return any(their is not None and (own is None or own > their) for own, their in limits)


class Stopping(Struct, frozen=True):
    target: float | None = None
    plateau: int | None = None
    trial_plateau: int | None = None


class Budget(Struct, frozen=True, omit_defaults=True):
    """What the sweep may spend in all of its runs. The first limit to run out ends it."""

    trainings: float | None = None
    hours: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    per_hour: float | None = None
    """The price of one running trial or replica. It is no limit itself."""

    @property
    def limits(self) -> dict[str, float]:
        units = ("trainings", "hours", "gpu_hours", "cost")
        return {unit: limit for unit in units if (limit := getattr(self, unit))}

    def __str__(self) -> str:
        return " or ".join(amount_of(unit, limit) for unit, limit in self.limits.items())


def amount_of(unit: str, amount: float) -> str:
    """Return an amount in one of a budget's units, such as "40 GPU hours"."""
    if unit == "cost":
        return f"{amount:,g} in cost"
    return counted(amount, {"trainings": "training", "hours": "hour"}.get(unit, "GPU hour"))


class Stored(Struct, frozen=True):
    """A sweep's place in `storage`. The name stays when its folder gets another."""

    url: str
    """Without credentials."""
    name: str
    owner: int = 0
    """The identity of the folder that it serves, which that folder's copies lack. 0 is any."""

    def belongs_to(self, owner: int) -> bool:
        return self.owner in (0, owner)


class Spec(Struct, frozen=True, kw_only=True):
    target: Target
    space: dict[str, Json]
    paths: tuple[tuple[str, ...], ...]
    constraints: tuple[str, ...] = ()
    initial: tuple[Config, ...] = ()
    objectives: tuple[Objective, ...] = ()
    score: ScoreMode = "last"
    search: Algorithm
    scheduler: Algorithm
    clock: str = "step"
    """What the scheduler measures a trial's progress in: `step`, `time` or a metric."""
    stop: Stopping = Stopping()
    seed: int
    trial_seed: int | None = None
    trials: int | None = None
    expected: int | None = None
    """How many trials there will be, where the budget or the space tells."""
    repeats: int = 1
    max_steps: int | None = None
    """Under a `length`, the greatest that the space gave when the sweep began."""
    length: str | None = None
    """The expression that gives each trial its own `max_steps`."""
    min_steps: int | None = None
    earlier_trust: tuple[tuple[float, float], ...] = ()
    """From `warm_start`: shares of a training, each with how its values correlated with the end."""
    budget: Budget | None = None
    timeout: float | None = None
    trial_timeout: float | None = None
    executor: str = "local"
    storage: Stored | None = None
    workers: int | None = None
    resources: dict[str, Json] = {}
    retries: int = 0
    abort_after: int = 5
    keep: Keep = Keep()

    @property
    def objective(self) -> Objective | None:
        return self.objectives[0] if self.objectives else None

    def scaled(self, step: Step, own: int | None) -> Step:
        """Return the step that is the same share of `max_steps` as `step` is of an `own` length."""
        if not (own and self.max_steps) or own == self.max_steps:
            return step
        whole, rest = divmod(step * self.max_steps, own)
        return step * self.max_steps / own if rest else whole

    def seed_of(self, trial: int) -> int:
        given = self.trial_seed
        return derive_seed(self.seed, "trial", trial) if given is None else given
