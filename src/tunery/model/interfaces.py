"""What the engine expects of schedulers and searchers.

Both learn only from facts. Recovery hands them the recorded facts and asks nothing, so a later
release that would have decided otherwise still resumes an old sweep.
"""

from collections.abc import Callable
from random import Random
from typing import NamedTuple, Protocol

from tunery.model.decisions import Decision
from tunery.model.facts import Fact
from tunery.model.trials import TrialState
from tunery.model.values import Config, Metrics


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


StopFunction = Callable[[int, Metrics], object]
"""Given a trial's id and its latest metrics, says whether to stop it."""


class Suggestion(NamedTuple):
    config: Config
    position: int | None = None
    """Where it is in a sequence that the searcher walks, if it is from one."""


class Searcher(Protocol):
    def observe(self, fact: Fact) -> None: ...

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """A new config that meets the constraints, or None if it can find no more."""
