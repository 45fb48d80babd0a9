"""A shim of MLflow's logging calls, for a script whose Python has no MLflow.

The public names mirror MLflow's own. Metrics go to the sweep, and the rest is dropped.
"""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import channel
from .facade import Inert

__version__ = "3.0.0"
__all__ = [
    "Metric",
    "MlflowClient",
    "active_run",
    "autolog",
    "end_run",
    "get_artifact_uri",
    "get_tracking_uri",
    "last_active_run",
    "log_metric",
    "log_metrics",
    "log_model",
    "log_param",
    "log_params",
    "save_model",
    "set_tag",
    "set_tags",
    "start_run",
]


def environment(trial: int, config: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Return the variables to add to the script's environment."""
    return {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}


class Metric(NamedTuple):
    key: str
    value: Any
    timestamp: int | None = None
    step: int | None = None


inner_runs: set[str] = set()
"""The ids of the runs that are nested in another."""


def log_metric(
    key: str, value: Any, step: int | None = None, *_: Any, run_id: str | None = None, **__: Any
) -> Inert:
    return log_metrics({key: value}, step, run_id=run_id)


def log_metrics(
    metrics: Mapping[str, Any],
    step: int | None = None,
    *_: Any,
    run_id: str | None = None,
    **__: Any,
) -> Inert:
    log_params()
    run_id = run_id or _active[-1].info.run_id
    numbers = {name: _unquoted(value) for name, value in metrics.items()}
    # MLflow's step is 0 where none is given, so that one doesn't tie calls together.
    row, step = (f"{run_id} {step}", int(step)) if step else (None, None)
    channel.send(numbers, row, step=step, run=run_id, is_inner=run_id in inner_runs)
    return Inert()


def _unquoted(value: Any) -> Any:
    """Convert a number that is written as text, as MLflow does."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def send_batch(run_id: str, metrics: Iterable[Metric]) -> None:
    """Send a batch of metrics, with one call for each step in it."""
    by_step: dict[int | None, dict[str, Any]] = {}
    for metric in metrics:
        by_step.setdefault(metric.step, {})[metric.key] = metric.value
    for step, values in by_step.items():
        log_metrics(values, step, run_id=run_id)


def get_tracking_uri() -> str:
    """Return a folder on this machine, even if the environment names a server."""
    given = os.environ.get("MLFLOW_TRACKING_URI", "")
    if given.startswith("file:"):
        return given
    scratch = Path(os.environ[channel.FOLDER_VARIABLE], "mlruns")
    return (Path(given) if os.path.isabs(given) else scratch).as_uri()


def get_artifact_uri(artifact_path: str | None = None) -> str:
    return f"{get_tracking_uri()}/{artifact_path or ''}".rstrip("/")


class _RunInfo(Inert):
    experiment_id = "0"

    def __init__(self, run_id: str) -> None:
        self.run_id = self.run_uuid = self.run_name = run_id


class _Run(Inert):
    def __init__(self, run_id: str | None = None) -> None:
        self.info = _RunInfo(run_id or uuid.uuid4().hex)

    def __exit__(self, *error: object) -> None:
        end_run()


_IMPLICIT = "tunery"
"""The id of the run that starts when a script logs without `start_run`."""
_active: list[_Run] = []
_ended: list[_Run] = []


def start_run(run_id: str | None = None, *_: Any, **options: Any) -> _Run:
    _active.append(run := _Run(run_id))
    if options.get("nested") or options.get("parent_run_id"):
        inner_runs.add(run.info.run_id)
    return run


def end_run(*_: Any, **__: Any) -> None:
    _ended[:] = _active[-1:] or _ended
    del _active[-1:]


def active_run() -> _Run | None:
    return _active[-1] if _active else None


def last_active_run(*_: Any, **__: Any) -> _Run:
    return (_active or _ended or [_Run(_IMPLICIT)])[-1]


def log_params(*_: Any, **__: Any) -> Inert:
    """Start a run if there is none, as MLflow does, because scripts then ask for its id."""
    if not _active:
        start_run(_IMPLICIT)
    return Inert()


log_param = set_tag = set_tags = log_params


class MlflowClient(Inert):
    def create_run(self, *_: Any, **__: Any) -> _Run:
        return _Run()

    def get_run(self, run_id: str) -> _Run:
        return _Run(run_id)

    def log_metric(
        self, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, **_: Any
    ) -> Inert:
        return log_metric(key, value, step, run_id=run_id)

    def log_batch(self, run_id: str, metrics: Iterable[Metric] = (), *_: Any, **__: Any) -> Inert:
        send_batch(run_id, metrics)
        return Inert()


def autolog(*_: Any, **options: Any) -> None:
    if not options.get("disable"):
        _needs_mlflow("autolog logs nothing")


def save_model(*_: Any, **__: Any) -> Inert:
    _needs_mlflow("the model is not saved")
    return Inert()


log_model = save_model


def _needs_mlflow(consequence: str) -> None:
    sys.stderr.write(f"tunery: {consequence} without MLflow. Run `pip install mlflow`.\n")
