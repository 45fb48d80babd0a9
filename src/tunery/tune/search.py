"""Defines Ray Tune's `Searcher` interface, its default search, and the wrapping searchers."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

from tunery.tune._refusals import UsageError, not_supported, refuse_methods
from tunery.tune.sample import generator_of, grid_search, merged, variants

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Repeater", "Searcher", "grid_search"]

TRIAL_INDEX = "__trial_index__"
"""The key of a config under which `Repeater` numbers its runs."""


class BasicVariantGenerator:
    """The default search. Each sample runs the whole grid, and draws the rest at random."""

    metric = mode = None

    def __init__(
        self,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        self.max_concurrent = max_concurrent
        self._points = list(points_to_evaluate or ())
        self._shares_draws = constant_grid_search
        self._random_state = random_state

    def __init_subclass__(cls) -> None:
        hooks = "add_configurations next_trial on_trial_result on_trial_complete is_finished"
        refuse_methods(cls, hooks, "Write it as a subclass of `Searcher`.")

    def _configs(self, space: Any, samples: int | None) -> Iterator[Any]:
        """Yield the config of each trial. With None for `samples`, there is no end."""
        rng = generator_of(self._random_state)
        more = count() if samples is None else range(samples - len(self._points))
        for each in chain((merged(space, point) for point in self._points), (space for _ in more)):
            yield from variants(each, rng, self._shares_draws)


class Searcher:
    """The base class of searchers. Override `suggest` and `on_trial_complete`.

    To let an experiment be restored, also override `save` and `restore`.
    """

    FINISHED = "FINISHED"
    """What `suggest` returns when it has no more configs."""

    def __init__(self, metric: Any = None, mode: Any = None) -> None:
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        return getattr(self, "_metric", None)

    @property
    def mode(self) -> Any:
        return getattr(self, "_mode", None)

    def set_search_properties(self, metric: Any, mode: Any, config: Any, **spec: Any) -> bool:
        """Take the experiment's metric, mode and space. Return False if it has its own space."""
        return False

    def suggest(self, trial_id: str) -> Any:
        """Return a config, None to wait for running trials, or `FINISHED`."""
        raise NotImplementedError

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Handle a result of a running trial."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Handle the end of a trial."""
        raise NotImplementedError

    def add_evaluated_point(self, parameters: Mapping[str, Any], value: Any) -> None:
        """Take the score of a config that was tried elsewhere."""
        raise UsageError(not_supported(f"`add_evaluated_point` of {type(self).__name__}"))

    def save(self, checkpoint_path: str) -> None:
        """Write the searcher's state to a file."""
        raise NotImplementedError

    def restore(self, checkpoint_path: str) -> None:
        """Read the state that `save` wrote."""
        raise NotImplementedError

    @property
    def _can_replay(self) -> bool:
        """True if the searcher can be restored from the record, and needs no file."""
        return False

    def _replay(self, trial_id: str, config: Any) -> None:
        """Take a recorded trial as one that it has suggested."""

    def _shown_space(self) -> tuple[Any, list[Any]]:
        """Return the searcher's own space if it has one, and configs that are typical of it."""
        return {}, []


class _Wrapper(Searcher):
    """A searcher that passes every call on to another."""

    def __init__(self, searcher: Searcher) -> None:
        if not isinstance(searcher, Searcher):
            raise UsageError(
                f"{type(self).__name__} needs a Searcher, not a {type(searcher).__name__}. "
                "To limit the default search, set `max_concurrent_trials`."
            )
        self.searcher = searcher

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    @property
    def mode(self) -> Any:
        return self.searcher.mode

    def set_search_properties(self, metric: Any, mode: Any, config: Any, **spec: Any) -> bool:
        return self.searcher.set_search_properties(metric, mode, config)

    def add_evaluated_point(self, *arguments: Any, **named: Any) -> None:
        self.searcher.add_evaluated_point(*arguments, **named)

    def save(self, checkpoint_path: str) -> None:
        self.searcher.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self.searcher.restore(checkpoint_path)

    @property
    def _can_replay(self) -> bool:
        return self.searcher._can_replay

    def _shown_space(self) -> tuple[Any, list[Any]]:
        return self.searcher._shown_space()


class ConcurrencyLimiter(_Wrapper):
    """Limits how many trials run at once. With `batch`, all must end before the next ones start."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        super().__init__(searcher)
        self.max_concurrent, self.batch = max_concurrent, batch
        self._started = self._running = 0

    def suggest(self, trial_id: str) -> Any:
        if self.batch and self._started >= self.max_concurrent:
            return None
        config = self.searcher.suggest(trial_id)
        if isinstance(config, Mapping):
            self._count_start()
        return config

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self.searcher.on_trial_complete(trial_id, result=result, error=error)
        self._running = max(0, self._running - 1)
        self._started *= self._running > 0

    def _replay(self, trial_id: str, config: Any) -> None:
        self.searcher._replay(trial_id, config)
        self._count_start()

    def _count_start(self) -> None:
        self._started += 1
        self._running += 1


class Repeater(_Wrapper):
    """Runs each config `repeat` times, and tells the searcher the mean. Each run is a sample."""

    def __init__(self, searcher: Searcher, repeat: int = 1, set_index: bool = True) -> None:
        super().__init__(searcher)
        self.repeat, self._sets_index = repeat, set_index
        self._config: Any = None
        self._group: dict[str, float | None] = {}
        """The latest config's trials, each with its score once it has ended."""
        self._groups: dict[str, dict[str, float | None]] = {}

    def suggest(self, trial_id: str) -> Any:
        if self._needs_config:
            if not isinstance(config := self.searcher.suggest(trial_id), Mapping):
                return config
            self._config, self._group = config, {}
        index = {TRIAL_INDEX: len(self._group)} if self._sets_index else {}
        self._join(trial_id)
        return {**self._config, **index}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        group = self._groups.get(trial_id, {})
        group[trial_id] = (result or {}).get(self.metric, math.nan)
        if len(group) == self.repeat and None not in group.values():
            scores = [score for score in group.values() if score is not None and score == score]
            mean = {self.metric: statistics.fmean(scores)} if scores else None
            self.searcher.on_trial_complete(next(iter(group)), result=mean, error=not scores)

    def _replay(self, trial_id: str, config: Any) -> None:
        if self._needs_config:
            self.searcher._replay(trial_id, config)
            self._config, self._group = config, {}
        self._join(trial_id)

    @property
    def _needs_config(self) -> bool:
        return not 0 < len(self._group) < self.repeat

    def _join(self, trial_id: str) -> None:
        self._group[trial_id] = None
        self._groups[trial_id] = self._group


def concurrency_of(searcher: object) -> int | None:
    """Return the least limit that a searcher, or one inside it, sets on the running trials."""
    inner = concurrency_of(searcher.searcher) if isinstance(searcher, _Wrapper) else None
    return min(filter(None, (getattr(searcher, "max_concurrent", None), inner)), default=None)
