"""Makes `import ray`, and the modules below it, give Tunery's names in place of Ray's."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tunery.tune._refusals import UnsupportedModule, UnsupportedName, not_supported

RAY_VERSION = "2.61.0"
"""The release of Ray whose behaviour is followed where releases differ."""

_TRAIN = "session checkpoint config analysis"
_SEARCH = {
    "": "search",
    ".sample": "sample",
    **dict.fromkeys((".basic_variant", ".concurrency_limiter", ".repeater"), "search"),
    **dict.fromkeys((".searcher", ".suggestion"), "search"),
    **dict.fromkeys((".optuna", ".optuna.optuna_search", ".bayesopt", ".bohb"), "searchers"),
    **dict.fromkeys((".hyperopt", ".hyperopt.hyperopt_search"), "searchers"),
}
_SCHEDULERS = "async_hyperband hb_bohb hyperband median_stopping_rule pb2 pbt trial_scheduler"
_SOURCES = {
    "ray": "core",
    "ray.air": _TRAIN,
    "ray.air.checkpoint": "checkpoint",
    "ray.air.config": "config",
    "ray.air.result": "analysis",
    "ray.air.session": "session",
    # The second is the name that the first had before Ray 2.2.
    **{f"ray.air.{name}": "" for name in ("integrations", "callbacks")},
    **{
        f"ray.air.{a}.{b}": "logger"
        for a in ("integrations", "callbacks")
        for b in ("mlflow", "wandb")
    },
    "ray.air.integrations.keras": "integration.keras",
    "ray.cloudpickle": "",
    "ray.train": _TRAIN,
    "ray.train.torch": "checkpoint",
    "ray.train.tensorflow": "",
    "ray.train.tensorflow.keras": "integration.keras",
    "ray.tune": ".",
    "ray.tune.analysis": "analysis",
    "ray.tune.analysis.experiment_analysis": "analysis",
    "ray.tune.callback": "logger",
    "ray.tune.error": "tuner",
    "ray.tune.execution": "",
    "ray.tune.execution.placement_groups": "config",
    "ray.tune.experiment": "tuner trials",
    "ray.tune.experiment.trial": "trials",
    "ray.tune.integration": "",
    "ray.tune.integration.keras": "integration.keras",
    "ray.tune.integration.lightgbm": "integration.lightgbm",
    "ray.tune.integration.mlflow": "logger",
    "ray.tune.integration.pytorch_lightning": "integration.pytorch_lightning",
    "ray.tune.integration.wandb": "logger",
    "ray.tune.integration.xgboost": "integration.xgboost",
    "ray.tune.logger": "logger",
    **{f"ray.tune.logger.{name}": "logger" for name in ("csv", "json", "logger", "tensorboardx")},
    "ray.tune.progress_reporter": "config",
    "ray.tune.registry": "trainable",
    "ray.tune.result_grid": "analysis",
    "ray.tune.sample": "sample",
    "ray.tune.schedulers": "schedulers",
    **{f"ray.tune.schedulers.{name}": "schedulers" for name in _SCHEDULERS.split()},
    # `suggest` is the name that `search` had before Ray 2.0.
    **{f"ray.tune.{a}{b}": source for a in ("search", "suggest") for b, source in _SEARCH.items()},
    "ray.tune.stopper": "stopper",
    "ray.tune.syncer": "config",
    "ray.tune.trainable": "trainable",
    "ray.tune.trial": "trials",
    "ray.tune.tune": "tuner",
    "ray.tune.tune_config": "config",
    "ray.tune.tuner": "tuner",
    **{f"ray.tune.{name}": "utils" for name in ("result", "utils", "utils.log", "utils.util")},
}
"""For each of Ray's modules, the modules of this package whose `__all__` it offers."""

_ELSEWHERE = {
    "ray.rllib": "RLlib",
    "ray.data": "Ray Data",
    "ray.serve": "Ray Serve",
    "ray.train": "Ray Train's trainers",
    "ray.remote": "Ray's tasks and actors",
}


def _refusal(name: str) -> str:
    part = _ELSEWHERE.get(".".join(name.split(".")[:2]))
    fix = "Remove it, or run this program on Ray, without Tunery's import."
    return not_supported(f"`{name}` ({part})" if part else f"`{name}`", fix)


def _look_up(module: str, name: str) -> Any:
    """Return what a stand-in module has under a name, or refuse that name."""
    if name in ("__version__", "__all__"):
        return RAY_VERSION if name == "__version__" else _names_of(module)
    if name.startswith("__"):
        raise AttributeError(name)
    for source in _sources_of(module):
        if name in source.__all__:
            return getattr(source, name)
    if f"{module}.{name}" in _SOURCES:
        return import_module(f"{module}.{name}")
    raise UnsupportedName(_refusal(f"{module}.{name}"))


def _sources_of(module: str) -> list[ModuleType]:
    return [import_module(f".{name.strip('.')}", __package__) for name in _SOURCES[module].split()]


def _names_of(module: str) -> list[str]:
    return [name for source in _sources_of(module) for name in source.__all__]


class _Finder:
    """An import hook that makes the stand-in modules, and refuses the rest of Ray."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        if name in _SOURCES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name.startswith("ray."):
            raise UnsupportedModule(_refusal(name))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "ray.cloudpickle":
            sys.modules[module.__name__] = import_module("cloudpickle")
        else:
            vars(module)["__getattr__"] = partial(_look_up, module.__name__)


_finder = _Finder()


def are_installed() -> bool:
    return _finder in sys.meta_path


def install() -> bool:
    """Install the aliases and return True, or return False if the real Ray is already imported."""
    if not are_installed() and "ray" not in sys.modules:
        sys.meta_path.insert(0, _finder)
    return are_installed()


@dataclass
class AliasedRunner:
    """Runs a function's attempts in workers that have the aliases if the program has them.

    A worker unpickles this before it imports anything else of the program's. That imports this
    package, which installs the aliases.
    """

    has_aliases: bool
    inner: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if are_installed() and not self.has_aliases:
            sys.meta_path.remove(_finder)

    def check(self) -> Any:
        return self.inner.check()

    def run(self, link: Any) -> Any:
        return self.inner.run(link)
