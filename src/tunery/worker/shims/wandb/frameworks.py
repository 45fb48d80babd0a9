"""Shims of W&B's callbacks for Keras, XGBoost and LightGBM. They log under W&B's names."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from importlib import import_module
from typing import Any

Log = Callable[[dict[str, Any]], None]
Define = Callable[..., object]
Summary = MutableMapping[str, Any]

_XGBOOST_SUMMARIES = {
    **dict.fromkeys(("rmse", "rmsle", "mae", "mape", "mphe", "error", "merror"), "min"),
    **dict.fromkeys(("auc", "aucpr", "ndcg", "map"), "max"),
}
_LIGHTGBM_SUMMARIES = {
    **dict.fromkeys(("l1", "l2", "rmse", "mape", "huber", "fair", "poisson", "gamma"), "min"),
    **dict.fromkeys(("map", "auc", "average_precision"), "max"),
}
"""The summary that W&B's callback defines for each metric. Any loss gets a minimum too."""


def callback_for(
    module: Sequence[str], name: str, log: Log, define: Define, summary: Summary
) -> object:
    """Return the callback `name` of the submodule with this path, or None if there is none."""
    if "keras" in module and name.startswith("Wandb"):
        prefixes = {"WandbMetricsLogger": "epoch/", "WandbCallback": ""}
        return _keras(prefixes.get(name), log)
    if "xgboost" in module and name == "WandbCallback":
        return _xgboost(log, define, summary)
    if "lightgbm" in module and name == "wandb_callback":
        return lambda log_params=True, define_metric=True: _lightgbm(
            log, define if define_metric else None
        )
    if "lightgbm" in module and name == "log_summary":
        return lambda model, *arguments, **keywords: summary.update(
            best_iteration=model.best_iteration, best_score=model.best_score
        )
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


def _define_best(define: Define, name: str, metric: str, summaries: dict[str, str]) -> None:
    if kind := "min" if "loss" in metric.lower() else summaries.get(metric.lower()):
        define(name, summary=kind)


def _xgboost(log: Log, define: Define, summary: Summary) -> type:
    base = import_module("xgboost.callback").TrainingCallback

    def initialize(self: Any, *arguments: Any, define_metric: bool = True, **keywords: Any) -> None:
        base.__init__(self)
        self.define_metric = define_metric

    def after_iteration(self: Any, model: object, epoch: int, results: dict[str, Any]) -> bool:
        latest = {}
        for data, metrics in results.items():
            for metric, values in metrics.items():
                latest[f"{data}-{metric}"] = values[-1]
                if self.define_metric:
                    _define_best(define, f"{data}-{metric}", metric, _XGBOOST_SUMMARIES)
        log({**latest, "epoch": epoch})
        return False

    def after_training(self: Any, model: Any) -> Any:
        if (score := model.attr("best_score")) is not None:
            summary.update(
                best_iteration=int(model.attr("best_iteration")), best_score=float(score)
            )
        return model

    return _subclass(
        base, __init__=initialize, after_iteration=after_iteration, after_training=after_training
    )


def _lightgbm(log: Log, define: Define | None) -> Callable[[Any], None]:
    def after_iteration(state: Any) -> None:
        latest = {}
        for data, metric, value, *_ in state.evaluation_result_list:
            latest[f"{data}_{metric}"] = value
            if define:
                _define_best(define, f"{data}_{metric}", metric, _LIGHTGBM_SUMMARIES)
        # It counts the rounds that are done, since iteration 0 would be before any training.
        log({**latest, "iteration": state.iteration + 1})

    return after_iteration
