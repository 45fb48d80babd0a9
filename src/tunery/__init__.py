"""Hyperparameter search that spends little compute and never loses work.

Give `tn.run` a training function and a search space, and it returns the results as a `Sweep`:

```python
import tunery as tn

space = {"x": tn.Float(-10, 10)}
sweep = tn.run(lambda config: (config["x"] - 2) ** 2, space, minimize="loss", trials=20)
print(sweep.best.config, sweep.best.score)
```

Start with `help(tn.run)`. The names in `__all__` are the public interface of this module. The
manual's page on compatibility lists the submodules that are public too.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tunery.version import __version__ as __version__

if TYPE_CHECKING:
    from tunery.api.client import Client
    from tunery.api.entry import load, run, simulate, start
    from tunery.api.options import SweepOptions
    from tunery.api.oracle import Oracle
    from tunery.callbacks.base import Callback
    from tunery.command.command import Command
    from tunery.model.errors import TuneryError
    from tunery.results.sweep import Sweep
    from tunery.results.trial import Trial
    from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, Value
    from tunery.worker.calls import config, note, report, restore, span, steps, stop, suggest, trial
    from tunery.worker.context import TrialExit
    from tunery.worker.sharing import share

__all__ = [
    "Callback",
    "Choice",
    "Client",
    "Command",
    "Files",
    "Float",
    "Int",
    "Normal",
    "Oracle",
    "Repeat",
    "Sweep",
    "SweepOptions",
    "Trial",
    "TrialExit",
    "TuneryError",
    "Value",
    "config",
    "load",
    "note",
    "report",
    "restore",
    "run",
    "share",
    "simulate",
    "span",
    "start",
    "steps",
    "stop",
    "suggest",
    "trial",
]

# Each name loads its module when first used, so a training script pays only for the calls it makes.
_NAMES_BY_MODULE = {
    "callbacks.base": ("Callback",),
    "api.client": ("Client",),
    "api.entry": ("load", "run", "simulate", "start"),
    "api.options": ("SweepOptions",),
    "api.oracle": ("Oracle",),
    "results.sweep": ("Sweep",),
    "results.trial": ("Trial",),
    "command.command": ("Command",),
    "model.errors": ("TuneryError",),
    "space.parameters": ("Choice", "Files", "Float", "Int", "Normal", "Repeat", "Value"),
    "worker.calls": (
        "config",
        "note",
        "report",
        "restore",
        "span",
        "steps",
        "stop",
        "suggest",
        "trial",
    ),
    "worker.context": ("TrialExit",),
    "worker.sharing": ("share",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"tunery.{module}"), name)
                return value
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
