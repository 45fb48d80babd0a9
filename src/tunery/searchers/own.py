"""The public interface for a user's own searcher: `Searcher`, `Problem` and `Outcome`.

`CustomSearch` runs such a searcher in the controller. It turns facts into calls of `tell`, and
checks each config that `ask` returns.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from tunery.model import facts
from tunery.model.errors import InputError, SweepError
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.spec import Algorithm, Spec, losses_of
from tunery.model.user_values import short_repr
from tunery.model.values import Config, Json, Step, config_key, copied, flatten
from tunery.searchers.sampling import SobolSearch
from tunery.space.domains import Scalar
from tunery.space.space import Space

_MOST_REJECTIONS = 50
"""After this many rejected configs in a row, a Sobol point is used instead."""


class Problem:
    """A description of what to search, which `Searcher.start` receives.

    It also presents the space as a unit cube, in which each config is a point with coordinates from
    0 to 1. Tunery makes this object for you.

    Attributes:
        space: The space, in the form of a sweep file.
        objectives: `"minimize"` or `"maximize"` by metric, in the order of an outcome's scores.
        max_steps: The steps of a full training, or None if the sweep doesn't set them.
        seed: A seed derived from the sweep's. It changes when the sweep resumes with results.
        dimensions: The number of coordinates of a point.
        categories: For each coordinate, its number of unordered choices, or 0 if it is ordered.

    Example:
        ```python
        def middle_config(problem):
            return problem.decode([0.5] * problem.dimensions)
        ```
    """

    def __init__(self, space: Space, spec: Spec, seed: int) -> None:
        self._space = space
        self.space: dict[str, Json] = space.describe()
        self.objectives = {objective.metric: objective.goal for objective in spec.objectives}
        self.max_steps = spec.max_steps
        self.seed = seed
        self.dimensions = space.dimensions
        self.categories = space.categories

    def decode(self, point: Sequence[float]) -> Config:
        """Return the config at a point of the unit cube.

        Args:
            point: One number for each dimension. Numbers outside the cube are clipped to it.

        Raises:
            ValueError: The point has the wrong number of coordinates.
        """
        if len(point) != self.dimensions:
            raise ValueError(f"a point has {self.dimensions} coordinates, not {len(point)}")
        pairs = zip(point, (domain.reach for domain in self._space.coordinates), strict=True)
        return self._space.decode([min(max(float(at), low), high) for at, (low, high) in pairs])

    def encode(self, config: Config) -> list[float | None]:
        """Return the point of a config, with None for each inactive parameter.

        Args:
            config: A config of the space, such as that of an outcome.
        """
        return self._space.encode(config)

    def allows(self, config: Config) -> bool:
        """Return True if the config meets the sweep's constraints.

        Args:
            config: A config of the space, such as one from `decode`.
        """
        return self._space.allows(config)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of a config, which `Searcher.tell` receives.

    A `paused` outcome is followed by another for the same trial. Every other status is final.

    Example:
        ```python
        def tell(self, outcome):
            if outcome.status == "completed" and outcome.scores:
                self.results.append((outcome.losses, outcome.config))
        ```
    """

    config: Config
    """The config, with its constants filled in."""
    status: Literal["completed", "stopped", "failed", "paused", "rejected"]
    """How its trial ended, or `rejected` if the config was not run."""
    scores: tuple[float, ...] | None = None
    """One score for each objective. It is None if the trial failed, or any is not finite."""
    losses: tuple[float, ...]
    """The scores, converted so that lower is better. They are infinite if `scores` is None."""
    step: Step = 0
    """The step that the scores are from."""
    trial: int | None = None
    """The trial's id, or None if the config was rejected."""
    asked: int | None = None
    """Which call of `ask` gave the config, counted from 0 since `start`, or None if none did."""


class Searcher(Protocol):
    """The methods of a searcher of your own. Pass such an object as the `search` option.

    Your class need not inherit from this one. All calls come from one thread.

    Example:
        ```python
        import random

        import tunery as tn


        class Uniform:
            def start(self, problem):
                self.problem, self.rng = problem, random.Random(problem.seed)

            def ask(self):
                point = [self.rng.random() for _ in range(self.problem.dimensions)]
                return self.problem.decode(point)

            def tell(self, outcome):
                print(outcome.config, outcome.scores)


        def train(config):
            return (config["x"] - 0.3) ** 2


        tn.run(train, {"x": tn.Float(0, 1)}, minimize="loss", trials=6, search=Uniform())
        ```
    """

    def start(self, problem: Problem) -> None:
        """Forget any earlier run. If the sweep resumes, `tell` gets its earlier trials next.

        Args:
            problem: The space and the objectives to search.
        """

    def ask(self) -> Mapping[str, object] | None:
        """Return the next config, or None to end the search. Earlier trials may still run."""

    def tell(self, outcome: Outcome) -> None:
        """Learn from a trial that ended or paused, or from a config that was rejected.

        Args:
            outcome: The config and what became of it.
        """


class CustomSearch:
    """Adapts a user's `Searcher` to the interface that the built-in searchers have.

    It calls no user code until the sweep is under way, because a record may be read for a sweep
    that then refuses to resume.
    """

    def __init__(self, space: Space, seed: int, searcher: Searcher, recorded: Algorithm) -> None:
        self._space, self._seed, self._searcher, self._recorded = space, seed, searcher, recorded
        self._fallback = SobolSearch(space, seed)
        self._spec: Spec
        self._is_live = self._is_started = self._has_raised = False
        self._asks = 0
        self._free_duplicates = 0
        """How many more duplicate configs don't count toward `_MOST_REJECTIONS`."""
        self._suggested: dict[Hashable, Outcome] = {}
        """The suggested configs that have no trial yet, each with its outcome if it gets none."""
        self._trials: dict[int, Outcome] = {}
        self._steps: dict[int, Step] = {}
        self._open: dict[int, None] = {}
        """The trials that have no final outcome yet."""
        self._untold: dict[int, None] = {}
        """The trials whose latest outcome has yet to be passed to `tell`."""

    def observe(self, fact: facts.Fact) -> None:
        self._fallback.observe(fact)
        match fact:
            case facts.Opened():
                # An earlier controller's spec was read from the record, and so is a copy.
                self._spec, self._is_live = fact.spec, fact.spec.search is self._recorded
            case facts.Created(trial, config):
                known = self._suggested.pop(config_key(config), None) or self._unscored(config)
                self._trials[trial] = replace(known, status="stopped", trial=trial)
                self._open[trial] = None
            case facts.Reported(trial):
                self._steps[trial] = fact.step
            case facts.Ended():
                self._end(fact)
            case facts.Reopened(trial):
                self._open[trial] = None
                self._untold.pop(trial, None)
            case facts.Launched() if self._is_live:
                self._catch_up()
            case facts.Closed() if self._is_live:
                self._close()

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        self._catch_up()
        rejections = 0
        while rejections < _MOST_REJECTIONS:
            if (outcome := self._ask()) is None:
                return None
            config = outcome.config
            if is_new(config) and self._space.allows(config):
                self._suggested[config_key(config)] = outcome
                return Suggestion(config)
            self._tell(outcome)
            # A searcher that walks a list starts over on a resume, and must get past what has run.
            if self._free_duplicates and not is_new(config):
                self._free_duplicates -= 1
            else:
                rejections += 1
        return self._fallback.suggest(is_new)

    def _end(self, ended: facts.Ended) -> None:
        trial, status = ended.trial, ended.status
        if status in ("pending", "running"):
            return
        objectives = self._spec.objectives
        score = None if status == "failed" else ended.score
        losses = losses_of(objectives, score, ended.others)
        scores = tuple(
            objective.score(loss) for objective, loss in zip(objectives, losses, strict=True)
        )
        self._trials[trial] = replace(
            self._trials[trial],
            status=status,
            scores=None if math.inf in losses else scores,
            losses=losses,
            step=self._steps.get(trial, 0),
        )
        self._untold[trial] = None
        if status != "paused":
            self._open.pop(trial, None)
        if self._is_started:
            self._catch_up()

    def _close(self) -> None:
        """Give every open config a final outcome, so that no outside service is left waiting."""
        for trial in self._open:
            self._trials[trial] = replace(self._trials[trial], status="stopped")
            self._untold[trial] = None
        self._catch_up()
        for outcome in self._suggested.values():
            self._tell(outcome)

    def _catch_up(self) -> None:
        """Start the searcher if that is still to do, and tell it the outcomes that it lacks."""
        if not self._is_started:
            self._is_started, self._free_duplicates = True, len(self._trials)
            seed = derive_seed(self._seed, "own search", len(self._untold))
            with self._calling():
                self._searcher.start(Problem(self._space, self._spec, seed))
        untold, self._untold = self._untold, {}
        for trial in untold:
            outcome = self._trials[trial]
            # The space may have been edited since.
            with suppress(_OutsideSpace):
                self._tell(replace(outcome, config=self._checked(outcome.config)))

    def _ask(self) -> Outcome | None:
        """Ask for a config, and return it as an outcome with no score. None ends the search."""
        with self._calling():
            proposed = self._searcher.ask()
        if proposed is None:
            return None
        try:
            config = self._checked(proposed)
        except _OutsideSpace as error:
            raise SweepError(
                f"the searcher gave {short_repr(proposed)}, which is not in the space: {error} "
                "Fix the searcher and run again to go on."
            ) from None
        self._asks += 1
        return replace(self._unscored(config), asked=self._asks - 1)

    def _tell(self, outcome: Outcome) -> None:
        if not self._has_raised:
            with self._calling():
                self._searcher.tell(replace(outcome, config=copied(outcome.config)))

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Note whether the user's code raises. If so, it is told nothing while the sweep ends."""
        self._has_raised = True
        yield
        self._has_raised = False

    def _unscored(self, config: Config) -> Outcome:
        losses = losses_of(self._spec.objectives, None, ())
        return Outcome(config=config, status="rejected", losses=losses)

    def _checked(self, proposed: Mapping[str, object]) -> Config:
        """Return the config with its constants filled in, or raise `_OutsideSpace`.

        It is completed from two different points. A value that differs between them was left out.
        """
        space = self._space
        try:
            config, other = (
                space.complete(proposed, [share] * space.dimensions) for share in Scalar.reach
            )
        except InputError as error:
            raise _OutsideSpace(error) from None
        low, high = flatten(config, space.paths), flatten(other, space.paths)
        missing = [
            name for name in space.names if config_key(low.get(name)) != config_key(high.get(name))
        ]
        if missing:
            raise _OutsideSpace(f"it lacks {missing[0]}.")
        return config


class _OutsideSpace(Exception):
    """Raised for a config that is not in the space."""
