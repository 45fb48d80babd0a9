"""What the engine expects of schedulers and searchers, and the decisions of a scheduler.

Both learn only from facts. Recovery hands them the recorded facts and asks nothing, so a later
release that would have decided otherwise still resumes an old sweep.

A `memo` is any JSON value. It comes back in the fact, which is how a scheduler remembers what the
outcome alone wouldn't tell it, such as a trial's bracket.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Literal, NamedTuple, Protocol

from tunery.model.facts import Fact
from tunery.model.trials import TrialState
from tunery.model.values import Config, Json, Metrics, Step

StopFunction = Callable[[int, Metrics], object]
"""Given a trial's id and its latest metrics, says whether to stop it."""


@dataclass(frozen=True, slots=True)
class Create:
    """Make a trial: the searcher's next, or one with `config`.

    One with a `parent` starts from that trial's latest checkpoint, and is outside the budget.
    """

    config: Config | None = None
    _: KW_ONLY
    parent: int | None = None
    is_check: bool = False
    """It will be trained in full, so the searcher should not go by early values."""
    reason: str = ""
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Run:
    """Start, resume or continue a trial, until it reports the objective at or past `until`."""

    trial: int
    until: Step | None = None
    _: KW_ONLY
    save: bool = False
    """A waiting trial writes a checkpoint first."""
    config: Config | None = None
    """A paused trial goes on with this config."""
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Suspend:
    """Have a waiting trial write a checkpoint and give up its slot."""

    trial: int
    reason: str
    _: KW_ONLY
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Stop:
    trial: int
    reason: str
    _: KW_ONLY
    completed: bool = False
    """It has done all that was wanted of it, and keeps a checkpoint."""

    @property
    def outcome(self) -> Literal["completed", "stopped"]:
        return "completed" if self.completed else "stopped"


@dataclass(frozen=True, slots=True)
class Release:
    """A paused trial is unlikely to go on. It may lose its checkpoint, and then starts over."""

    trial: int


@dataclass(frozen=True, slots=True)
class Warn:
    """Tell the user something. It comes back as `Warned`, and may not be said again."""

    text: str


Decision = Create | Run | Suspend | Stop | Release | Warn


class Left(NamedTuple):
    """What the sweep may still spend. Each is `math.inf` where nothing limits it."""

    trainings: float
    worker_seconds: float
    """Running time of trials, summed over workers, that `gpu_hours` and `cost` allow."""
    seconds: float
    """On the sweep's clock, until the `hours` budget or this run's `timeout` is reached."""
    trials: float
    """Those that may still be created."""


class View(Protocol):
    """The sweep as a scheduler sees it. Each answer takes constant time."""

    @property
    def waiting(self) -> TrialState | None:
        """A running trial that has used its grant. It needs a `Run`, a `Suspend` or a `Stop`."""

    @property
    def unstarted(self) -> TrialState | None:
        """A trial that has yet to get its first `Run`."""

    @property
    def has_room(self) -> bool:
        """Whether another trial could start now."""

    @property
    def can_create(self) -> bool:
        """Whether the budget and the space allow another trial."""

    @property
    def running(self) -> int:
        """How many trials hold a slot, with those that are on their way out."""

    @property
    def slots(self) -> int:
        """How many trials can run at once, as well as is known. It is at least 1."""

    @property
    def now(self) -> float:
        """Seconds on the sweep's clock."""

    @property
    def left(self) -> Left:
        """What the sweep may still spend. The engine enforces it, whatever is granted."""

    def trial(self, id: int) -> TrialState: ...


class Scheduler(Protocol):
    def observe(self, fact: Fact) -> None:
        """Takes in a fact. Nothing else may change the scheduler."""

    def decide(self, view: View, rng: Random) -> Decision | None:
        """The next thing to do. After the resulting facts it is asked again, until None."""


class Suggestion(NamedTuple):
    config: Config
    position: int | None = None
    """Where it is in a sequence that the searcher walks, if it is from one."""


class SearchAlgorithm(Protocol):
    def observe(self, fact: Fact) -> None: ...

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """A new config that meets the constraints, or None if it can find no more."""
