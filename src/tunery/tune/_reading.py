"""Checks the settings of a Ray Tune program, and turns them into options of a sweep."""

import inspect
import math
import os
from collections.abc import Mapping
from importlib.util import find_spec
from numbers import Real
from typing import Any

from tunery.executors.local.machine import capacity
from tunery.model.spec import Objective
from tunery.model.user_values import accepts
from tunery.tune._refusals import UsageError, not_supported
from tunery.tune.config import RunConfig, TuneConfig, bundle_of
from tunery.tune.core import Cluster
from tunery.tune.logger import Callback, TBXLoggerCallback
from tunery.tune.sample import (
    generator_of,
    parsed,
    variants,
)
from tunery.tune.schedulers import (
    FIFOScheduler,
    PopulationBasedTraining,
    TrialScheduler,
    create_scheduler,
)
from tunery.tune.search import BasicVariantGenerator, Searcher, concurrency_of
from tunery.tune.searchers import create_searcher
from tunery.tune.session import DEFAULT_METRIC
from tunery.tune.stopper import CombinedStopper, FunctionStopper, Stopper
from tunery.tune.trainable import Bound, Trainable


def scheduler_of(tuning: TuneConfig) -> TrialScheduler:
    given = tuning.scheduler or FIFOScheduler()
    scheduler = create_scheduler(given) if isinstance(given, str) else given
    if not isinstance(scheduler, TrialScheduler):
        raise UsageError(not_supported(f"the scheduler {_full_name(scheduler)}", _FIRST_LINE))
    return scheduler


def search_of(tuning: TuneConfig, scheduler: TrialScheduler) -> Searcher | BasicVariantGenerator:
    given = BasicVariantGenerator() if tuning.search_alg is None else tuning.search_alg
    search = create_searcher(given) if isinstance(given, str) else given
    if not isinstance(search, Searcher | BasicVariantGenerator):
        raise UsageError(not_supported(f"the searcher {_full_name(search)}", _FIRST_LINE))
    if isinstance(search, Searcher) and isinstance(scheduler, PopulationBasedTraining):
        raise UsageError(f"{type(scheduler).__name__} does its own search. Remove `search_alg`.")
    return search


_FIRST_LINE = "If it is one of Ray's, make `import tunery.ray` the program's first line."


def _full_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def objectives_of(tuning: TuneConfig, scheduler: TrialScheduler, search: Any) -> list[Objective]:
    """Return the sweep's objectives. A scheduler's metric wins, since it judges by that."""
    metric, mode = scheduler.metric or tuning.metric, scheduler.mode or tuning.mode
    if scheduler._name != "fifo" and not mode:
        name = type(scheduler).__name__
        raise UsageError(f"{name} needs a `metric` and a `mode`. Give them to it or to Tune.")
    if scheduler._name == "fifo":
        metric, mode = metric or search.metric, mode or search.mode
    pairs = zip(metric, mode, strict=True) if isinstance(mode, list) else [(metric, mode)]
    return [
        Objective(name or DEFAULT_METRIC, "minimize" if goal == "min" else "maximize")
        for name, goal in pairs
        if goal in ("min", "max")
    ]


def goals_of(objectives: list[Objective]) -> dict[str, list[str]]:
    return {o.goal: [each.metric for each in objectives if each.goal == o.goal] for o in objectives}


def stopping_of(stop: Any) -> tuple[Mapping[str, Any], Stopper | None]:
    """Return the limits that each trial checks itself, and the stopper that the driver asks."""
    if stop is None or isinstance(stop, Mapping):
        for name, limit in (stop or {}).items():
            if not isinstance(limit, Real):
                fix = 'Name a nested metric as in "eval/loss".'
                raise UsageError(f"the limit for {name!r} in `stop` is not a number. {fix}")
        return dict(stop or {}), None
    if isinstance(stop, Stopper):
        return {}, stop
    if isinstance(stop, list | tuple):
        return {}, CombinedStopper(
            *(each if isinstance(each, Stopper) else FunctionStopper(each) for each in stop)
        )
    if not accepts(stop, "", {}) or hasattr(stop, "stop_all"):
        raise UsageError("`stop` must be a dict, a Stopper, or a function of an id and a result.")
    return {}, FunctionStopper(stop)


def callbacks_of(running: RunConfig) -> list[Callback]:
    """Return the program's callbacks. As in Ray, TensorBoard's is added if it can be."""
    callbacks = list(running.callbacks or ())
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(not_supported(f"the callback {_full_name(callback)}", _FIRST_LINE))
    is_wanted = os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") != "1" and find_spec(
        "tensorboardX"
    )
    if is_wanted and not any(isinstance(each, TBXLoggerCallback) for each in callbacks):
        callbacks.append(TBXLoggerCallback())
    return callbacks


def log_names(log_to_file: Any) -> list[str]:
    if isinstance(log_to_file, bool | None):
        return ["stdout", "stderr"] if log_to_file else []
    names = [log_to_file] if isinstance(log_to_file, str) else list(log_to_file)
    if any(os.path.dirname(name) for name in names):
        raise UsageError(not_supported("a path in `log_to_file`", "Give only a file's name."))
    return names


def resources_of(trainable: Bound, space: Any) -> dict[str, float]:
    """Return what each trial needs, by Ray's names."""
    if trainable.resources or not trainable.is_class:
        return bundle_of(trainable.resources)
    configs = (next(variants(parsed(space), generator_of(seed))) for seed in range(5))
    if (
        inspect.getattr_static(trainable.code, name := "default_resource_request")
        is vars(Trainable)[name]
    ):
        return bundle_of(None)
    first, *others = (bundle_of(trainable.code.default_resource_request(each)) for each in configs)
    if any(other != first for other in others):
        raise UsageError(not_supported("a `default_resource_request` that differs between trials"))
    return first


def placement(
    bundle: dict[str, float], cluster: Cluster, tuning: TuneConfig, search: object
) -> dict[str, Any]:
    """Return the options that say where trials run, with what, and how many at once."""
    custom = {
        name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")
    }
    most = [tuning.max_concurrent_trials, concurrency_of(search)]
    cpus, options = bundle.get("CPU", 0), dict[str, Any]()
    if cluster.address:
        options["executor"] = {
            "name": "ray",
            "address": cluster.address,
            "runtime_env": cluster.runtime_env,
            "resources": custom,
        }
    else:
        for name, amount in bundle.items():
            limit = cluster.limits.get(name, 0 if name in custom else math.inf)
            if amount > limit:
                raise UsageError(
                    f"a trial needs {amount:g} {name}, and `ray.init` gives {limit:g}."
                )
            most.append(int(limit / amount + 1e-9) if limit < math.inf else None)
        # As in Ray, `num_cpus` may be more than the machine has.
        cpus *= min(1, capacity().cpus / (cluster.limits.get("CPU") or 1))
    resources = {"cpus": max(math.floor(cpus * 1000) / 1000, 0.001), "gpus": bundle.get("GPU", 0)}
    resources |= {"memory": int(bundle["memory"])} if "memory" in bundle else {}
    return options | {"resources": resources, "workers": min(filter(None, most), default=None)}
