"""MLflow's logging calls, for a script whose Python has no MLflow."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import channel
from .inert import Inert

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
    return {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}


class Metric(NamedTuple):
    key: str
    value: Any
    timestamp: int | None = None
    step: int | None = None


def log_metric(key: str, value: Any, step: int | None = None, *_: Any, **__: Any) -> Inert:
    return log_metrics({key: value}, step)


def log_metrics(metrics: Mapping[str, Any], step: int | None = None, *_: Any, **__: Any) -> Inert:
    numbers = {name: _unquoted(value) for name, value in metrics.items()}
    # MLflow's step is 0 where none is given, so that one doesn't tie calls together.
    channel.send(numbers, row=str(step) if step else None)
    return log_params()


def _unquoted(value: Any) -> Any:
    """MLflow takes a number that is written as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def send_batch(metrics: Iterable[Metric]) -> None:
    """A batch may span several steps."""
    by_step: dict[int | None, dict[str, Any]] = {}
    for metric in metrics:
        by_step.setdefault(metric.step, {})[metric.key] = metric.value
    for step, values in by_step.items():
        log_metrics(values, step)


def get_tracking_uri() -> str:
    """A folder on this machine, whatever the script or the user's environment asks for."""
    given = os.environ.get("MLFLOW_TRACKING_URI", "")
    if given.startswith("file:"):
        return given
    scratch = Path(os.environ[channel.FOLDER_VARIABLE], "mlruns")
    return (Path(given) if os.path.isabs(given) else scratch).as_uri()


def get_artifact_uri(artifact_path: str | None = None) -> str:
    return f"{get_tracking_uri()}/{artifact_path or ''}".rstrip("/")


class _RunInfo(Inert):
    run_id = run_uuid = run_name = "tunery"
    experiment_id = "0"


class _Run(Inert):
    info = _RunInfo()

    def __exit__(self, *error: object) -> None:
        end_run()


_active: list[_Run] = []


def start_run(*_: Any, **__: Any) -> _Run:
    _active.append(_Run())
    return _active[-1]


def end_run(*_: Any, **__: Any) -> None:
    del _active[-1:]


def active_run() -> _Run | None:
    return _active[-1] if _active else None


def last_active_run(*_: Any, **__: Any) -> _Run:
    return _Run()


def log_params(*_: Any, **__: Any) -> Inert:
    """Logging starts a run if there is none, and scripts then ask for its id."""
    if not _active:
        start_run()
    return Inert()


log_param = set_tag = set_tags = log_params


class MlflowClient(Inert):
    create_run = get_run = last_active_run

    def log_metric(
        self, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, **_: Any
    ) -> Inert:
        return log_metric(key, value, step)

    def log_batch(self, run_id: str, metrics: Iterable[Metric] = (), *_: Any, **__: Any) -> Inert:
        send_batch(metrics)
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
