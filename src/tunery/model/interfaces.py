"""The interfaces of schedulers and built-in searchers, and the decisions of a scheduler.

The engine calls both in the controller's process. They learn only from facts. On a resume they
observe the recorded facts and are asked nothing, so an old sweep resumes even under a release that
would have decided differently.

A `memo` is any JSON value. It comes back in the fact, so that a scheduler can remember what the
fact alone wouldn't tell it, such as a trial's bracket.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Literal, NamedTuple, Protocol

from tunery.model.facts import Fact
from tunery.model.trials import TrialState
from tunery.model.values import Config, Json, Metrics, Step

StopFunction = Callable[[int, Metrics], object]
"""Takes a trial's id and its latest metrics, and returns a true value to stop the trial."""


@dataclass(frozen=True, slots=True)
class Create:
    """Create a trial. It appears as `view.unstarted`, and starts when it gets a `Run`.

    Args:
        config: The trial's config. None takes the searcher's next one.
        parent: The id of a trial whose latest checkpoint the new trial starts from. A trial with
            a parent needs a `config`, and doesn't count toward `trials`.
        reason: Why the trial was created, as the user sees it.
        memo: Any JSON value. It comes back in the `Created` fact.

    Example:
        ```python
        def decide(self, view, rng):
            if view.has_room and view.unstarted:
                return Run(view.unstarted.id)
            return Create() if view.has_room and view.can_create else None
        ```
    """

    config: Config | None = None
    _: KW_ONLY
    parent: int | None = None
    is_check: bool = False
    """True if the trial will be trained in full, so the searcher should ignore early values."""
    reason: str = ""
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Run:
    """Start, resume or continue a trial.

    Args:
        trial: The id of an unstarted, paused or waiting trial.
        until: The trial runs until it reports the objective at or past this position, and then
            waits for the next decision. None lets it run to its end.
        save: If true, a waiting trial writes a checkpoint before it goes on.
        config: A new config for a paused trial.
        memo: Any JSON value. It comes back in the `Granted` fact.

    Example:
        ```python
        def decide(self, view, rng):
            if trial := view.waiting:
                return Run(trial.id, until=2 * trial.position)
        ```
    """

    trial: int
    until: Step | None = None
    _: KW_ONLY
    save: bool = False
    config: Config | None = None
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Suspend:
    """Pause a waiting trial. It writes a checkpoint and frees its slot, until a `Run` resumes it.

    Args:
        trial: The id of a waiting trial.
        reason: Why it is paused, as the user sees it.

    Example:
        ```python
        def decide(self, view, rng):
            if (trial := view.waiting) and trial.resumable:
                return Suspend(trial.id, "it waits for the others to reach this step")
        ```
    """

    trial: int
    reason: str
    _: KW_ONLY
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Stop:
    """End a trial for good.

    Args:
        trial: The id of a trial that has not ended.
        reason: Why it ends, as the user sees it.
        completed: If true, the trial counts as completed instead of stopped. A running trial
            then writes a checkpoint first.

    Example:
        ```python
        def decide(self, view, rng):
            if (trial := view.waiting) and trial.score is None:
                return Stop(trial.id, "its loss was NaN")
        ```
    """

    trial: int
    reason: str
    _: KW_ONLY
    completed: bool = False

    @property
    def outcome(self) -> Literal["completed", "stopped"]:
        """Return the status that the trial will have."""
        return "completed" if self.completed else "stopped"


@dataclass(frozen=True, slots=True)
class Release:
    """Allow `keep` to remove the checkpoint of a paused trial that is unlikely to go on.

    If the trial gets a `Run` after it has lost its checkpoint, it starts over.

    Args:
        trial: The id of a paused trial that has not been released.

    Example:
        ```python
        decision = Release(7)
        ```
    """

    trial: int


@dataclass(frozen=True, slots=True)
class Warn:
    """Show the user a message. It comes back as a `Warned` fact.

    Args:
        text: The message. Returning the same text twice in a sweep is an error.

    Example:
        ```python
        def decide(self, view, rng):
            if view.slots == 1 and not self.has_warned:  # Set it on observing `Warned`.
                return Warn("This scheduler works best with several workers.")
        ```
    """

    text: str


Decision = Create | Run | Suspend | Stop | Release | Warn
"""Anything that a scheduler's `decide` may return, besides None."""


class Left(NamedTuple):
    """What the sweep may still spend. Each member is `math.inf` if nothing limits it.

    Example:
        ```python
        def decide(self, view, rng):
            if view.has_room and view.can_create and view.left.trainings >= 1:
                return Create()
        ```
    """

    trainings: float
    """The trainings that are left in the `budget`."""
    worker_seconds: float
    """The running time that `gpu_hours` and `cost` still allow, summed over all workers."""
    seconds: float
    """The time until the `hours` budget or this run's `timeout` is reached."""
    trials: float
    """The number of trials that may still be created."""


class View(Protocol):
    """The current state of the sweep, as a scheduler's `decide` sees it.

    Each member takes constant time. Don't modify the trials that it gives.

    Example:
        ```python
        def decide(self, view, rng):
            if view.has_room and view.unstarted:
                return Run(view.unstarted.id, until=2)
        ```
    """

    @property
    def waiting(self) -> TrialState | None:
        """A running trial that has reached its `until`, or None.

        It needs a `Run`, a `Suspend` or a `Stop`. Without one, it goes on to its next report.
        """

    @property
    def unstarted(self) -> TrialState | None:
        """A trial that has yet to get its first `Run`, or None."""

    @property
    def has_room(self) -> bool:
        """True if another trial could start now."""

    @property
    def can_create(self) -> bool:
        """True if the budget and the space allow another trial."""

    @property
    def running(self) -> int:
        """The number of trials that hold a slot, including those that were told to end."""

    @property
    def slots(self) -> int:
        """The best estimate of how many trials can run at once. It is at least 1."""

    @property
    def now(self) -> float:
        """Seconds on the sweep's clock, which does not advance between runs."""

    @property
    def left(self) -> Left:
        """What the sweep may still spend. The engine enforces it, whatever is granted."""

    def trial(self, id: int) -> TrialState:
        """Return a trial.

        Args:
            id: The trial's id, from 1.
        """


class Scheduler(Protocol):
    """An object that decides which trials run, and how far. Pass one as `scheduler`.

    It needs only the two methods below, and no base class.

    Example:
        ```python
        from tunery.scheduling import Create, Run


        class RunAll:
            def observe(self, fact):
                pass

            def decide(self, view, rng):
                if view.has_room and view.unstarted:
                    return Run(view.unstarted.id)
                return Create() if view.has_room and view.can_create else None
        ```
    """

    def observe(self, fact: Fact) -> None:
        """Update the scheduler's state from a fact.

        Change the state only here. On a resume, it is rebuilt by observing the recorded facts.

        Args:
            fact: What has happened. Ignore the kinds that you don't know.
        """

    def decide(self, view: View, rng: Random) -> Decision | None:
        """Return the next thing to do, without changing the scheduler's state.

        The scheduler then observes the resulting facts and is asked again, until it returns None.

        Args:
            view: The current state of the sweep.
            rng: A seeded generator. Use it for every random choice.

        Returns:
            A decision, or None if there is nothing to do now.
        """


class Suggestion(NamedTuple):
    """A config that a searcher suggests."""

    config: Config
    position: int | None = None
    """The config's index in the searcher's sequence, if it came from one."""


class SearchAlgorithm(Protocol):
    """The interface of built-in searchers. A user's `Searcher` is adapted to it."""

    def observe(self, fact: Fact) -> None:
        """Update the searcher's state from a fact."""

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """Return a config that passes `is_new` and the constraints, or None if none is found."""
