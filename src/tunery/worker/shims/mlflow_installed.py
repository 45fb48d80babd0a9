"""Patches the script's installed MLflow to log locally, and to send its metrics to the sweep."""

from __future__ import annotations

import functools
import inspect
import os
import shutil
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

from . import channel, facade
from . import mlflow as shim

# These would name things on a server that the script no longer reaches.
_REMOTE = ("RUN_ID", "EXPERIMENT_ID", "REGISTRY_URI")


def install(library: str) -> None:
    """Load and patch MLflow, or else its shim. This is called while the script imports it."""
    channel.claim()
    folder = os.environ[channel.FOLDER_VARIABLE]
    spec = PathFinder.find_spec("mlflow", [path for path in sys.path if path != folder])
    if spec is None or spec.loader is None or spec.origin is None:
        facade.install(library)
        return
    # MLflow writes its own version into the models that it saves.
    shutil.rmtree(f"{folder}/mlflow-{shim.__version__}.dist-info", ignore_errors=True)
    os.environ["MLFLOW_TRACKING_URI"] = shim.get_tracking_uri()
    for name in _REMOTE:
        os.environ.pop(f"MLFLOW_{name}", None)
    sys.modules["mlflow"] = real = module_from_spec(spec)
    spec.loader.exec_module(real)
    _keep_local(real)
    client = real.tracking.MlflowClient
    client.log_metric = _followed_by(client.log_metric, shim.log_metric)
    client.create_run = _noting_parent(client.create_run)
    client.log_batch = _followed_by(client.log_batch, _send_batch)


def _keep_local(real: Any) -> None:
    """Make MLflow ignore any server that the script names."""
    for module in (real, real.tracking):
        module.set_tracking_uri = module.set_registry_uri = lambda uri: None
    client = real.tracking.MlflowClient
    initialise = client.__init__
    client.__init__ = lambda self, *_, **__: initialise(self)


def _send_batch(run_id: str, metrics: Any = (), **_: Any) -> None:
    shim.send_batch(run_id, metrics)


def _noting_parent(create_run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create_run` so that nested runs are recorded as inner ones."""

    @functools.wraps(create_run)
    def create(*arguments: Any, **keywords: Any) -> Any:
        run = create_run(*arguments, **keywords)
        if "mlflow.parentRunId" in run.data.tags:
            shim.inner_runs.add(run.info.run_id)
        return run

    return create


def _followed_by(method: Callable[..., Any], forward: Callable[..., object]) -> Callable[..., Any]:
    """Wrap an MLflow method so that `forward` is called after it, with the same arguments.

    MLflow goes first, because the trial may be stopped as soon as the sweep has the metrics.
    """
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        forward(**signature.bind(*arguments, **keywords).arguments)
        return result

    return wrapper
