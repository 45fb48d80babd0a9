"""A shim of `wandb`: its config is the trial's, and its logs go to the sweep.

The public names mirror W&B's own. `runs.py` has the run, its config and its summary.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import channel
from .frameworks import callback_for
from .runs import Artifact, Config, Run, Summary, generate_id

__version__ = "0.22.0"
__all__ = [
    "Artifact",
    "Config",
    "Run",
    "_attach",
    "agent",
    "config",
    "define_metric",
    "finish",
    "generate_id",
    "init",
    "join",
    "log",
    "login",
    "restore",
    "run",
    "summary",
    "sweep",
    "termerror",
    "termlog",
    "termwarn",
    "use_artifact",
    "use_model",
]

# Each stays one object, since `from wandb import config` comes before `init`.
config = _config = Config()
summary = _summary = Summary()
run: Run | None = None
_first: Run | None = None


def environment(trial: int, config: dict[str, Any], folder: Path) -> dict[str, str]:
    """Write the trial's config as a W&B sweep does, and return the script's extra variables."""
    parameters = folder / "wandb-config.yaml"
    described = {name: {"value": value} for name, value in config.items()}
    parameters.write_text(json.dumps({"wandb_version": 1, **described}))
    return {
        "WANDB_SWEEP_ID": "tunery",
        "WANDB_RUN_ID": f"trial-{trial}-{generate_id()}",
        "WANDB_SWEEP_PARAM_PATH": str(parameters),
        # For a process that has lost its PYTHONPATH, and finds the real library.
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }


def find(module: str, name: str) -> object:
    """Return a name that only one submodule has, such as a framework's callback, or None."""
    if module == "wandb.env" and name.isupper():
        return f"WANDB_{name}"
    return callback_for(module.split("."), name, log, define_metric, _summary)


def init(*positional: Any, **options: Any) -> Run:
    global run, config, summary, _first
    channel.claim()
    config = _config
    config._start(options)
    if options.get("sync_tensorboard"):
        termwarn("what is written to TensorBoard doesn't reach the sweep. Call wandb.log too.")
    if run is None or options.get("reinit") in (True, "finish_previous", "create_new"):
        is_first = _first is None or options.get("id") == _first.id
        run = Run(config, _summary if is_first else Summary(), options, _forget_run, _first)
        _first = _first or run
    summary = run.summary
    return run


def _forget_run(finished: Run) -> None:
    global run
    if run is finished:
        run = None


def _attach(*arguments: Any, **keywords: Any) -> Run:
    """Return the active run, and start one if there is none."""
    return run or init()


def log(*arguments: Any, **keywords: Any) -> None:
    _attach().log(*arguments, **keywords)


def define_metric(*arguments: Any, **keywords: Any) -> Any:
    return _attach().define_metric(*arguments, **keywords)


def use_artifact(*arguments: Any, **keywords: Any) -> Artifact:
    return Artifact()


def use_model(*arguments: Any, **keywords: Any) -> str:
    return Artifact().download()


def restore(*arguments: Any, **keywords: Any) -> None:
    """Return None, as W&B does for a file that the run lacks."""


def finish(*arguments: Any, **keywords: Any) -> None:
    if run:
        run.finish()


def login(*arguments: Any, **keywords: Any) -> bool:
    return True


def sweep(*arguments: Any, **keywords: Any) -> str:
    return "tunery"


def agent(sweep_id: str, function: Callable[[], object] | None = None, *_: Any, **__: Any) -> None:
    """Call the function once, because this process is one trial."""
    if function:
        function()


def termlog(string: str = "", *arguments: Any, **keywords: Any) -> None:
    print(f"wandb: {string}", file=sys.stderr)


join = finish
termwarn = termerror = termlog
