"""A sweep's settings with every default resolved, as the record keeps them."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tunery.model.seeds import derive_seed
from tunery.model.values import Config, Json

ScoreMode = Literal["last", "best", "worst", "mean"]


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

    def seed_of(self, trial: int) -> int:
        given = self.trial_seed
        return derive_seed(self.seed, "trial", trial) if given is None else given
