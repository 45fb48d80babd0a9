"""Defines Ray Tune's schedulers. Each holds Ray's arguments, and builds one of Tunery's."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

from tunery.model.errors import under
from tunery.model.interfaces import Decision, Run, Scheduler, View
from tunery.model.spec import Objective
from tunery.model.trials import TrialState
from tunery.model.values import Config
from tunery.schedulers.base import SchedulerContext
from tunery.schedulers.pbt import PopulationScheduler
from tunery.schedulers.registry import SCHEDULERS
from tunery.space.parameters import Float
from tunery.space.space import Space
from tunery.tune._configs import ConfigCodec
from tunery.tune._refusals import UsageError, check_mode, not_supported, refuse_methods
from tunery.tune.sample import Domain, Function, choice, merged, replaced, uniform

__all__ = [
    "PB2",
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandForBOHB",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "TrialScheduler",
    "create_scheduler",
]

_HOOKS = """
    on_trial_add on_trial_result on_trial_complete on_trial_error on_trial_remove
    choose_trial_to_run set_search_properties _get_new_config _exploit _quantiles
    _checkpoint_or_exploit _save_trial_state _process_bracket _median_result _best_result
"""
"""The methods by which a subclass changes the rules of Ray's schedulers."""
_ANY_CLOCK = "a metric"
"""A `time_attr` to build with. Tunery would replace Ray's names with clocks of its own."""


class TrialScheduler:
    """The base class of schedulers. A subclass with rules of its own is refused."""

    metric: str | None = None
    mode: str | None = None
    _name: ClassVar[str] = "fifo"
    """The name of Tunery's scheduler."""

    @property
    def _may_pause(self) -> bool:
        return self._name not in ("fifo", "asha")

    def __init_subclass__(cls) -> None:
        refuse_methods(cls, _HOOKS, "Use a `Stopper`, or write it as a scheduler for `tn.run`.")

    def _build(self, objective: Objective | None, space: Space, codec: ConfigCodec) -> Scheduler:
        """Return a new scheduler of Tunery's that does what this one describes."""
        built: Scheduler = SCHEDULERS.load(self._name)(context=SchedulerContext(space, None, None))
        return built

    def _extra_space(self) -> dict[str, Any]:
        """Return the parameters that the scheduler tunes, which the space may lack."""
        return {}


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end. This is the default."""


@dataclass
class _Comparing(FIFOScheduler):
    """A scheduler that compares trials by a metric, at points on the clock `time_attr`."""

    time_attr: str = "training_iteration"
    metric: str | None = None
    mode: str | None = None
    _arguments: ClassVar[str] = ""
    """The names of the fields that Tunery's scheduler takes as they are."""

    def __post_init__(self) -> None:
        check_mode(self.mode)

    def _build(self, objective: Objective | None, space: Space, codec: ConfigCodec) -> Scheduler:
        given = {name: getattr(self, name) for name in self._arguments.split()}
        with under(type(self).__name__):
            built = self._class(codec)(
                context=SchedulerContext(space, objective, None),
                time_attr=_ANY_CLOCK,
                **SCHEDULERS.convert(self._name, given),
            )
        built.time_attr = self.time_attr
        return built  # type: ignore[no-any-return]

    def _class(self, codec: ConfigCodec) -> Any:
        return SCHEDULERS.load(self._name)


@dataclass
class AsyncHyperBandScheduler(_Comparing):
    """Stops a trial that is not among the best at a rung. It never pauses one."""

    max_t: float = 100
    grace_period: float = 1
    reduction_factor: float = 4
    brackets: int = 1
    stop_last_trials: bool = True
    _name = "asha"
    _arguments = "max_t grace_period reduction_factor brackets stop_last_trials"


ASHAScheduler = AsyncHyperBandScheduler


@dataclass
class HyperBandScheduler(_Comparing):
    """Pauses the trials of a bracket at each rung, and resumes the best of them."""

    max_t: int = 81
    reduction_factor: int = 3
    stop_last_trials: bool = True
    _name = "hyperband"
    _arguments = "max_t reduction_factor stop_last_trials"


class HyperBandForBOHB(HyperBandScheduler):
    """Runs HyperBand's brackets one at a time, so that a searcher has results to learn from."""

    _name = "bohb"


@dataclass
class MedianStoppingRule(_Comparing):
    """Stops a trial whose best value is worse than the median of the others' running means."""

    time_attr: str = "time_total_s"
    grace_period: float = 60.0
    min_samples_required: int = 3
    min_time_slice: float = 0
    hard_stop: bool = True
    _name = "median"
    _arguments = "grace_period min_samples_required min_time_slice hard_stop"


class _AnyLength(PopulationScheduler):
    """Lets a population train with no `max_steps`, and with members that have no checkpoint."""

    def _require_max_steps(self) -> int:
        return 1  # It sets only defaults, and Ray has its own.

    def decide(self, view: View, rng: Random) -> Decision | None:
        trial = view.waiting
        if trial and not trial.resumable and trial.id not in self._replaced:
            return Run(trial.id, trial.position + self._interval)
        return super().decide(view, rng)


@dataclass
class PopulationBasedTraining(_Comparing):
    """Replaces the worst trials with copies of the best, whose configs are changed at random."""

    time_attr: str = "time_total_s"
    perturbation_interval: float = 60.0
    burn_in_period: float = 0.0
    hyperparam_mutations: Mapping[str, Any] | None = None
    quantile_fraction: float = 0.25
    resample_probability: float = 0.25
    perturbation_factors: tuple[float, float] = (1.2, 0.8)
    custom_explore_fn: Callable[[Any], Any] | None = None
    log_config: bool = True
    require_attrs: bool = True
    synch: bool = False
    _name = "pbt"
    _arguments = "perturbation_interval burn_in_period quantile_fraction require_attrs synch"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self._extra_space() or self.custom_explore_fn):
            raise UsageError("give `hyperparam_mutations` or `custom_explore_fn`.")

    def _extra_space(self) -> dict[str, Any]:
        return _each_leaf(self.hyperparam_mutations or {}, _mutation_as_domain)

    def _class(self, codec: ConfigCodec) -> Any:
        mutate = self._mutated

        class Population(_AnyLength):
            name = "pbt"

            def _explore(self, donor: TrialState, rng: Random) -> Config:
                return codec.encode(customised(mutate(codec.decode(donor.config))))

        customised = self._customised
        return Population

    def _customised(self, config: Any) -> Any:
        """Return the config after `custom_explore_fn`, if there is one, has changed it."""
        if self.custom_explore_fn is None:
            return config
        if not isinstance(changed := self.custom_explore_fn(config), dict):
            raise UsageError("`custom_explore_fn` must return the config.")
        return changed

    def _mutated(self, config: Any, mutations: Mapping[str, Any] | None = None) -> Any:
        """Return the config with each mutable value redrawn, scaled or moved along its list."""
        for name, mutation in (mutations or self.hyperparam_mutations or {}).items():
            if isinstance(mutation, Mapping):
                value = self._mutated(config[name], mutation) if mutation else config[name]
            else:
                value = self._changed(config[name], mutation)
            config = replaced(config, (name,), value)
        return config

    def _changed(self, value: Any, mutation: Any) -> Any:
        is_redrawn = random.random() < self.resample_probability
        if isinstance(mutation, list | tuple):
            if is_redrawn or value not in mutation:
                return random.choice(mutation)
            index = mutation.index(value) + random.choice((-1, 1))
            return mutation[min(max(index, 0), len(mutation) - 1)]
        if is_redrawn or isinstance(value, bool) or not hasattr(value, "__float__"):
            new = _mutation_as_domain(mutation).sample()
        else:
            new = value * random.choice(self.perturbation_factors)
        return round(new) if type(value) is int else new


class PB2(PopulationBasedTraining):
    """Replaces the worst trials with copies of the best, and picks their values by a model."""

    _name = "pb2"

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        hyperparam_bounds: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
        custom_explore_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        if not hyperparam_bounds:
            raise UsageError("PB2 takes `hyperparam_bounds`, with [low, high] for each name.")
        self.hyperparam_bounds = hyperparam_bounds
        super().__init__(
            time_attr,
            metric,
            mode,
            perturbation_interval,
            quantile_fraction=quantile_fraction,
            custom_explore_fn=custom_explore_fn,
            log_config=log_config,
            require_attrs=require_attrs,
            synch=synch,
        )

    def _extra_space(self) -> dict[str, Any]:
        return _each_leaf(self.hyperparam_bounds, lambda bounds: uniform(*bounds))

    def _build(self, objective: Objective | None, space: Space, codec: ConfigCodec) -> Scheduler:
        bounded = Space(_each_leaf(self.hyperparam_bounds, lambda bounds: Float(*bounds)))
        return super()._build(objective, bounded, codec)

    def _class(self, codec: ConfigCodec) -> Any:
        from tunery.schedulers.pb2 import Pb2  # It loads scipy.

        bounds, customised = self.hyperparam_bounds, self._customised

        class Population(_AnyLength, Pb2):
            def __post_init__(self) -> None:
                self.hyperparam_bounds = bounds
                super().__post_init__()

            def _explore(self, donor: TrialState, rng: Random) -> Config:
                config = codec.decode(donor.config)
                picked = _like(config, Pb2._explore(self, donor, rng))
                return codec.encode(customised(merged(config, picked)))

        return Population


def _each_leaf(nested: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        name: _each_leaf(value, convert) if isinstance(value, Mapping) else convert(value)
        for name, value in nested.items()
    }


def _like(old: Any, new: Any) -> Any:
    """Return new values, rounded wherever the old ones were whole numbers."""
    if isinstance(new, dict):
        return {name: _like(old[name], value) for name, value in new.items()}
    return round(new) if type(old) is int else new


def _mutation_as_domain(mutation: Any) -> Domain:
    if isinstance(mutation, list | tuple):
        return choice(mutation)
    if isinstance(mutation, Domain) and not isinstance(mutation, Function):
        return mutation
    if not callable(mutation):
        raise UsageError(f"a mutation is a list, a range or a function, not {mutation!r}.")
    return Function(lambda: mutation())


_BY_NAME: dict[str, type[TrialScheduler]] = {
    "fifo": FIFOScheduler,
    **dict.fromkeys(("asha", "async_hyperband", "asynchyperband"), ASHAScheduler),
    **dict.fromkeys(("median_stopping_rule", "medianstopping"), MedianStoppingRule),
    "hyperband": HyperBandScheduler,
    "hb_bohb": HyperBandForBOHB,
    "pbt": PopulationBasedTraining,
    "pb2": PB2,
}


def create_scheduler(scheduler: str, **arguments: Any) -> TrialScheduler:
    """Make a scheduler by its name, such as `"async_hyperband"`."""
    if scheduler.lower() not in _BY_NAME:
        fix = f"Use one of: {', '.join(_BY_NAME)}."
        raise UsageError(not_supported(f"the scheduler {scheduler!r}", fix))
    return _BY_NAME[scheduler.lower()](**arguments)
