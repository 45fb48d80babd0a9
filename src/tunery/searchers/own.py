"""The public interface for searchers, and what turns facts into calls of it."""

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


class Problem:
    """What a searcher is to search.

    Attributes:
        space: The space as a sweep file would have it.
        objectives: `"minimize"` or `"maximize"` by metric, in the order of an outcome's scores.
        max_steps: The steps of a full training, if the sweep sets them.
        seed: It follows from the sweep's, and is another once there are trials to resume from.
        dimensions: How many coordinates a point has.
        categories: For each coordinate, the number of choices if they have no order, and else 0.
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
        """The config at a point of the unit cube. Coordinates are clipped to it."""
        if len(point) != self.dimensions:
            raise ValueError(f"a point has {self.dimensions} coordinates, not {len(point)}")
        pairs = zip(point, (domain.reach for domain in self._space.coordinates), strict=True)
        return self._space.decode([min(max(float(at), low), high) for at, (low, high) in pairs])

    def encode(self, config: Config) -> list[float | None]:
        """Undoes `decode`. The coordinate of an inactive parameter is None."""
        return self._space.encode(config)

    def allows(self, config: Config) -> bool:
        """Whether the config meets the constraints."""
        return self._space.allows(config)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of a config. Only `paused` is not the last word on it."""

    config: Config
    status: Literal["completed", "stopped", "failed", "paused", "rejected"]
    scores: tuple[float, ...] | None = None
    """One for each objective, or None unless all are finite and the trial didn't fail."""
    losses: tuple[float, ...]
    """The scores turned so that lower is better, or infinities."""
    step: Step = 0
    trial: int | None = None
    """The trial's id. A rejected config has none."""
    asked: int | None = None
    """Which call of `ask` since `start` gave it, counted from 0, if one did."""


class Searcher(Protocol):
    def start(self, problem: Problem) -> None:
        """Begins afresh. On a resumed sweep the recorded trials are told next."""

    def ask(self) -> Mapping[str, object] | None:
        """The next config, or None to end the search."""

    def tell(self, outcome: Outcome) -> None: ...


class CustomSearch:
    """Calls nothing until the sweep is under way: a record may be read, and then refused."""

    def __init__(self, space: Space, seed: int, own: Searcher, recorded: Algorithm) -> None:
        self._space, self._seed, self._own, self._recorded = space, seed, own, recorded
        self._fallback = SobolSearch(space, seed)
        self._spec: Spec
        self._is_live = self._is_started = self._has_raised = False
        self._asks = 0
        self._forgiven = 0
        self._suggested: dict[Hashable, Outcome] = {}
        """Those that have no trial yet, as they are told if they never get one."""
        self._trials: dict[int, Outcome] = {}
        self._steps: dict[int, Step] = {}
        self._open: dict[int, None] = {}
        self._untold: dict[int, None] = {}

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
            # One that walks a list begins it again on resuming, and has to get past what has run.
            if self._forgiven and not is_new(config):
                self._forgiven -= 1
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
        scores = tuple(each.score(loss) for each, loss in zip(objectives, losses, strict=True))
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
        """Settles all that is open, so that an outside service is not left waiting."""
        for trial in self._open:
            self._trials[trial] = replace(self._trials[trial], status="stopped")
            self._untold[trial] = None
        self._catch_up()
        for outcome in self._suggested.values():
            self._tell(outcome)

    def _catch_up(self) -> None:
        if not self._is_started:
            self._is_started, self._forgiven = True, len(self._trials)
            seed = derive_seed(self._seed, "own search", len(self._untold))
            with self._calling():
                self._own.start(Problem(self._space, self._spec, seed))
        untold, self._untold = self._untold, {}
        for trial in untold:
            outcome = self._trials[trial]
            # The space may have been edited since.
            with suppress(_Outside):
                self._tell(replace(outcome, config=self._checked(outcome.config)))

    def _ask(self) -> Outcome | None:
        with self._calling():
            given = self._own.ask()
        if given is None:
            return None
        try:
            config = self._checked(given)
        except _Outside as error:
            raise SweepError(
                f"the searcher gave {short_repr(given)}, which is not in the space: {error} "
                "Mend the searcher and run again to go on."
            ) from None
        self._asks += 1
        return replace(self._unscored(config), asked=self._asks - 1)

    def _tell(self, outcome: Outcome) -> None:
        if not self._has_raised:
            with self._calling():
                self._own.tell(replace(outcome, config=copied(outcome.config)))

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """One that has raised is left alone while the sweep winds down."""
        self._has_raised = True
        yield
        self._has_raised = False

    def _unscored(self, config: Config) -> Outcome:
        losses = losses_of(self._spec.objectives, None, ())
        return Outcome(config=config, status="rejected", losses=losses)

    def _checked(self, given: Mapping[str, object]) -> Config:
        """With its constants filled in. Whatever else is left out differs between two points."""
        space = self._space
        try:
            config, other = (
                space.complete(given, [share] * space.dimensions) for share in Scalar.reach
            )
        except InputError as error:
            raise _Outside(error) from None
        low, high = flatten(config, space.paths), flatten(other, space.paths)
        missing = [n for n in space.names if config_key(low.get(n)) != config_key(high.get(n))]
        if missing:
            raise _Outside(f"it lacks {missing[0]}.")
        return config


class _Outside(Exception):
    """A config is not one of the space's."""
