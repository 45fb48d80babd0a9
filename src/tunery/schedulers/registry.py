"""Lists the built-in schedulers by name, and turns the `scheduler` option into one.

To add a scheduler, add its name and class to `SCHEDULERS`. A module is imported only when its
scheduler is used.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunery.model.errors import InputError, under
from tunery.model.interfaces import Scheduler
from tunery.model.options import Options
from tunery.model.registry import Registry, custom_algorithm
from tunery.model.spec import POPULATIONS, Algorithm
from tunery.model.units import parse_duration
from tunery.schedulers.base import ComparingScheduler, SchedulerContext
from tunery.space.parameters import Float
from tunery.space.space import Space

SCHEDULERS = Registry(
    "scheduler",
    "schedulers",
    {
        "adaptive": "adaptive.Adaptive",
        "fifo": "fifo.Fifo",
        "asha": "asha.Asha",
        "hyperband": "hyperband.HyperBand",
        "bohb": "hyperband.Bohb",
        "median": "median.MedianRule",
        "bandit": "policies.Bandit",
        "median_stopping": "policies.MedianStopping",
        "truncation_selection": "policies.TruncationSelection",
        "pbt": "pbt.Pbt",
        "pb2": "pb2.Pb2",
        "replay": "replay.Replay",
        "wandb_hyperband": "wandb_hyperband.WandbHyperband",
    },
)
ON_THE_CLOCK = {
    "grace_period",
    "max_t",
    "min_time_slice",
    "perturbation_interval",
    "burn_in_period",
    "evaluation_interval",
    "delay_evaluation",
}
"""The arguments that are measured on the scheduler's clock, and so may be durations."""
_DEFAULT_TRIALS = 100


class SchedulerChoice:
    """The checked `scheduler` option, which makes a new scheduler for each controller.

    `recorded` is the name and the arguments that the sweep's record stores.
    """

    def __init__(self, options: Options, space: Space) -> None:
        first, others = next(iter(options.objectives), None), options.objectives[1:]
        self._context = SchedulerContext(
            space,
            first,
            options.max_steps,
            others,
            options.min_steps,
            options.length,
            options.learns_length,
        )
        self._custom: Scheduler | None = None
        self._arguments: dict[str, Any] = {}
        with under("scheduler"):
            if isinstance(options.scheduler, Algorithm):
                self.recorded = self._resolve(options.scheduler, options)
            else:
                self._custom, self.recorded = options.scheduler, custom_algorithm(options.scheduler)
            built = self.build(self.recorded)
        self.clock = str(getattr(built, "time_attr", "step"))
        self.warnings = (
            list(_warnings(built, options)) if isinstance(built, ComparingScheduler) else []
        )

    def build(self, algorithm: Algorithm) -> Scheduler:
        """Make a new scheduler. A user's own scheduler object is copied.

        `algorithm` is `recorded`, or what `auto` meant when a resumed sweep began.
        """
        if self._custom is not None:
            try:
                return copy.deepcopy(self._custom)
            except Exception as error:
                raise InputError(
                    f"each run takes a copy of it, which failed: {error}. "
                    "Keep only plain data in its attributes."
                ) from None
        arguments = self._arguments if algorithm is self.recorded else algorithm.arguments
        built: Scheduler = SCHEDULERS.load(algorithm.name)(context=self._context, **arguments)
        return built

    def _resolve(self, requested: Algorithm, options: Options) -> Algorithm:
        """Check the arguments, and return the algorithm with `auto` and the defaults filled in."""
        SCHEDULERS.check(requested, ["auto"])
        resolved = _meaning_of_auto(options) if requested.name == "auto" else requested
        name = resolved.name
        self._arguments = SCHEDULERS.convert(name, _with_durations_read(resolved.arguments))
        built = SCHEDULERS.load(name)(context=self._context, **self._arguments)
        return Algorithm(name, SCHEDULERS.arguments_of(name, built), requested.name == "auto")


def _meaning_of_auto(options: Options) -> Algorithm:
    """Return `adaptive` if stopping trials early suits the sweep, or else `fifo`."""
    is_grid = isinstance(options.search, Algorithm) and options.search.name == "grid"
    has_length = options.max_steps or options.learns_length
    if not (has_length and options.objectives) or is_grid or options.repeats > 1:
        return Algorithm("fifo")
    return Algorithm("adaptive")


def _warnings(scheduler: ComparingScheduler, options: Options) -> Iterator[str]:
    """Yield a warning for each way in which the scheduler doesn't suit the options."""
    if scheduler.warning:
        yield scheduler.warning
    if len(options.objectives) > 1 and not scheduler.weighs_all_objectives:
        yield (
            f"{scheduler.name} judges trials by {options.objectives[0].metric} alone, so it may "
            "end some that belong on the Pareto front. asha weighs every objective."
        )
    if options.repeats > 1:
        yield (
            f"{scheduler.name} judges each run by itself, and a config with a run cut short ranks "
            "behind those with all. Use fifo to compare every config by its full mean."
        )


def default_trials(options: Options, search: Algorithm, scheduler: Algorithm) -> int | None:
    """Return the default of the `trials` option, or None for no limit."""
    if search.name == "grid" and scheduler.name != "replay":
        return None
    is_limited = options.timeout or options.budget
    return POPULATIONS.get(scheduler.name, None if is_limited else _DEFAULT_TRIALS)


def with_mutated(space: Mapping[str, object], options: Options) -> Mapping[str, object]:
    """Return the space, with the parameters that only the arguments of `pbt` or `pb2` name."""
    if not isinstance(options.scheduler, Algorithm) or not isinstance(space, Mapping):
        return space
    arguments = options.scheduler.arguments
    if isinstance(bounds := arguments.get("hyperparam_bounds"), Mapping):
        with under("scheduler", "hyperparam_bounds"):
            return _merged(space, bounds, _as_range)
    mutations = arguments.get("hyperparam_mutations")
    return (
        _merged(space, mutations, lambda entry: entry) if isinstance(mutations, Mapping) else space
    )


def _merged(
    space: Mapping[str, object], extra: Mapping[str, object], convert: Callable[[object], object]
) -> dict[str, object]:
    """Return the space with the entries of `extra` that it lacks, each passed through `convert`."""
    merged = dict(space)
    for name, entry in extra.items():
        existing = space.get(name, {})
        if isinstance(entry, Mapping) and isinstance(existing, Mapping):
            merged[name] = _merged(existing, entry, convert)
        elif name not in space and "." not in str(name) and not callable(entry):
            with under(name):
                merged[name] = convert(entry)
    return merged


def _as_range(bounds: object) -> Float:
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise InputError(f"must be [low, high], not {bounds!r}.")
    return Float(*bounds)


def _with_durations_read(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with durations such as `10m` in seconds, if the clock is `time`."""
    read = dict(arguments)
    if str(arguments.get("time_attr")).startswith("time"):
        for key in ON_THE_CLOCK.intersection(arguments):
            if isinstance(arguments[key], str):
                with under(key):
                    read[key] = parse_duration(arguments[key])
    return read
