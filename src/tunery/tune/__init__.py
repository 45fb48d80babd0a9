"""Runs Ray Tune programs on Tunery. This module has the names of `ray.tune`.

```python
from tunery import tune

space = {"x": tune.uniform(-1, 1)}
tuner = tune.Tuner(lambda config: {"loss": config["x"] ** 2}, param_space=space)
print(tuner.fit().get_best_result("loss", "min").config)
```

Importing it also makes later imports of `ray` give Tunery's names, unless the real Ray has been
imported already. A name is loaded when it is first used.
"""

from importlib import import_module
from typing import Any

from tunery.tune import _aliases
from tunery.tune._refusals import UnsupportedName, not_supported

_NAMES_BY_MODULE = {
    "analysis": "Analysis ExperimentAnalysis Result ResultGrid",
    "checkpoint": "Checkpoint",
    "config": """
        CheckpointConfig CLIReporter FailureConfig JupyterNotebookReporter PlacementGroupFactory
        ProgressReporter RunConfig SyncConfig TuneConfig
    """,
    "logger": "Callback",
    "sample": """
        choice grid_search lograndint loguniform qlograndint qloguniform qrandint qrandn quniform
        randint randn sample_from uniform
    """,
    "schedulers": "create_scheduler",
    "searchers": "create_searcher",
    "session": """
        checkpoint_dir get_checkpoint get_context get_trial_dir get_trial_id get_trial_name
        get_trial_resources is_session_enabled report TuneContext
    """,
    "stopper": "Stopper",
    "trainable": "register_trainable Trainable with_parameters with_resources",
    "tuner": "Experiment run run_experiments TuneError Tuner",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_SUBMODULES = ("analysis", "logger", "sample", "schedulers", "search", "stopper")

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    raise UnsupportedName(not_supported(f"`tune.{name}`"))


def __dir__() -> list[str]:
    return __all__


_aliases.install()
