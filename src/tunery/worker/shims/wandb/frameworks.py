"""Shims of W&B's callbacks for Keras, XGBoost and LightGBM. They log under W&B's names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

Log = Callable[[dict[str, Any]], None]


def callback_for(module: Sequence[str], name: str, log: Log) -> object:
    """Return the callback `name` of the submodule with this path, or None if there is none."""
    if "keras" in module and name.startswith("Wandb"):
        prefixes = {"WandbMetricsLogger": "epoch/", "WandbCallback": ""}
        return _keras(prefixes.get(name), log)
    if "xgboost" in module and name == "WandbCallback":
        return _xgboost(log)
    if "lightgbm" in module and name == "wandb_callback":
        return lambda *arguments, **keywords: _lightgbm(log)
    return None


def _subclass(base: type, **methods: object) -> type:
    """Return a subclass of a framework's callback that ignores its constructor's arguments."""

    def ignore_arguments(self: Any, *arguments: Any, **keywords: Any) -> None:
        base.__init__(self)  # type: ignore[misc]

    return type("WandbCallback", (base,), {"__init__": ignore_arguments, **methods})


def _keras(prefix: str | None, log: Log) -> type:
    """Return a Keras callback class that logs each epoch. With no `prefix` it logs nothing."""

    def on_epoch_end(self: Any, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if prefix is not None:
            log({prefix + name: value for name, value in {**(logs or {}), "epoch": epoch}.items()})

    return _subclass(import_module("keras").callbacks.Callback, on_epoch_end=on_epoch_end)


def _xgboost(log: Log) -> type:
    def after_iteration(self: Any, model: object, epoch: int, results: dict[str, Any]) -> bool:
        latest = {
            f"{data}-{metric}": values[-1]
            for data, metrics in results.items()
            for metric, values in metrics.items()
        }
        log({**latest, "epoch": epoch})
        return False

    base = import_module("xgboost.callback").TrainingCallback
    return _subclass(base, after_iteration=after_iteration)


def _lightgbm(log: Log) -> Callable[[Any], None]:
    def after_iteration(state: Any) -> None:
        latest = {f"{result[0]}_{result[1]}": result[2] for result in state.evaluation_result_list}
        # It counts the rounds that are done, since iteration 0 would be before any training.
        log({**latest, "iteration": state.iteration + 1})

    return after_iteration
