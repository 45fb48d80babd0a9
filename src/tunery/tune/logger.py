"""Defines Ray Tune's callbacks, and those that log to TensorBoard, MLflow and Weights & Biases."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from tunery.model.errors import not_installed
from tunery.tune import session
from tunery.tune._configs import as_json, flattened
from tunery.tune._refusals import refuse_given
from tunery.tune.checkpoint import Checkpoint
from tunery.tune.trials import Trial

__all__ = [
    "CSVLoggerCallback",
    "Callback",
    "JsonLoggerCallback",
    "LoggerCallback",
    "MLflowLoggerCallback",
    "TBXLoggerCallback",
    "WandbLoggerCallback",
    "pretty_print",
    "setup_mlflow",
    "setup_wandb",
]


class Callback:
    """The base class of callbacks. They run in the program's process, and trials wait for them."""

    def setup(self, **info: Any) -> None:
        """Handle the start of the experiment."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Run before each of the trial events below."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Run after each of the trial events below."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a trial's start, or its return after a pause or a failure."""

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a trial's start from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """Handle one result."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """Handle a new checkpoint."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Run after `on_checkpoint`."""

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle the end of a trial that has not failed."""

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a failure after which the trial is tried again."""

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a trial's last failure."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Handle the end of the experiment."""

    def get_state(self) -> Any:
        """Return what `set_state` should get if the experiment is restored."""

    def set_state(self, state: Any) -> None:
        """Take back what `get_state` returned."""


class LoggerCallback(Callback):
    """A callback with simpler methods, for logging each trial somewhere."""

    def log_trial_start(self, trial: Trial) -> None:
        """Handle a trial's start, or its return."""

    def log_trial_restore(self, trial: Trial) -> None:
        """Handle a trial's start from a checkpoint."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """Handle one result."""

    def log_trial_save(self, trial: Trial) -> None:
        """Handle a new checkpoint."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """Handle a trial's end."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_restore(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=True)


class JsonLoggerCallback(LoggerCallback):
    """Adds nothing, since every trial's folder gets `params.json` and `result.json`."""


class CSVLoggerCallback(LoggerCallback):
    """Adds nothing, since every trial's folder gets `progress.csv`."""


def _numbers(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the metrics of a result that are worth plotting, by flat name."""
    left_out = ("config", "pid", "timestamp")
    flat = flattened({name: value for name, value in result.items() if name not in left_out})
    return {name: float(value) for name, value in flat.items() if isinstance(value, Real)}


class TBXLoggerCallback(LoggerCallback):
    """Writes TensorBoard events into each trial's folder."""

    def __init__(self) -> None:
        self._writers: dict[Trial, Any] = {}

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        if trial not in self._writers:
            try:
                from tensorboardX import SummaryWriter
            except ImportError:
                raise not_installed("tensorboardX", "tensorboard") from None
            self._writers[trial] = SummaryWriter(trial.path, flush_secs=30)
        step = result.get("timesteps_total") or result["training_iteration"]
        for name, value in _numbers(result).items():
            self._writers[trial].add_scalar(f"ray/tune/{name}", value, step)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if (writer := self._writers.pop(trial, None)) is None:
            return
        from tensorboardX.summary import hparams

        config = flattened(trial.recorded_config)
        values = {k: v if isinstance(v, Real | str) else str(v) for k, v in config.items()}
        metrics = {f"ray/tune/{k}": v for k, v in _numbers(trial.last_result).items()}
        for summary in hparams(values, metrics):
            writer.file_writer.add_summary(summary)
        writer.close()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in list(self._writers):
            self.log_trial_end(trial)


class MLflowLoggerCallback(LoggerCallback):
    """Logs each trial as an MLflow run. `save_artifact` also uploads the trial's folder."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        self._uris = (tracking_uri, registry_uri)
        self._experiment, self._tags, self._token = experiment_name, tags or {}, tracking_token
        self._saves_artifacts, self._logs_late = save_artifact, log_params_on_trial_end
        self._runs: dict[Trial, str] = {}

    def setup(self, **info: Any) -> None:
        mlflow = _mlflow(*self._uris, self._token)
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        known_id = None if name else os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        self._experiment_id = mlflow.set_experiment(name, known_id).experiment_id
        self._client = mlflow.MlflowClient()

    def log_trial_start(self, trial: Trial) -> None:
        if trial not in self._runs:
            tags = {**self._tags, "trial_name": str(trial)}
            run = self._client.create_run(self._experiment_id, tags=tags, run_name=str(trial))
            self._runs[trial] = run.info.run_id
            if not self._logs_late:
                self._log_config(trial)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        from mlflow.entities import Metric

        step = int(result.get("timesteps_total") or result["training_iteration"])
        stamp = result["timestamp"] * 1000
        metrics = [Metric(name, value, stamp, step) for name, value in _numbers(result).items()]
        self._client.log_batch(self._runs[trial], metrics)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if trial not in self._runs:
            return
        if self._logs_late:
            self._log_config(trial)
        if self._saves_artifacts:
            self._client.log_artifacts(self._runs[trial], trial.path)
        self._client.set_terminated(self._runs.pop(trial), "FAILED" if failed else "FINISHED")

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in list(self._runs):
            self.log_trial_end(trial)

    def _log_config(self, trial: Trial) -> None:
        for name, value in flattened(trial.recorded_config).items():
            self._client.log_param(self._runs[trial], name, value)


def _mlflow(tracking_uri: str | None, registry_uri: str | None, token: str | None) -> Any:
    """Import MLflow, and point it at a server."""
    try:
        import mlflow
    except ImportError:
        raise not_installed("MLflow", "mlflow") from None
    if token:
        os.environ["MLFLOW_TRACKING_TOKEN"] = token
    if tracking_uri:
        mlflow.set_tracking_uri(tracking_uri)
    if registry_uri:
        mlflow.set_registry_uri(registry_uri)
    return mlflow


def setup_mlflow(
    config: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    experiment_id: str | None = None,
    experiment_name: str | None = None,
    tracking_token: str | None = None,
    artifact_location: str | None = None,
    run_name: str | None = None,
    create_experiment_if_not_exists: bool = False,
    tags: Mapping[str, Any] | None = None,
    rank_zero_only: bool = True,
) -> Any:
    """Start an MLflow run for this trial, log its config, and return the `mlflow` module."""
    mlflow = _mlflow(tracking_uri, registry_uri, tracking_token)
    name = None if experiment_id else experiment_name or session.get_experiment_name()
    if artifact_location and name and mlflow.get_experiment_by_name(name) is None:
        mlflow.create_experiment(name, artifact_location)
    mlflow.set_experiment(name, experiment_id)
    mlflow.start_run(run_name=run_name or session.get_trial_name(), tags=tags)
    mlflow.log_params(flattened(as_json(config or {})))
    return mlflow


def _wandb(api_key: str | None, api_key_file: str | None) -> Any:
    """Import `wandb`, and give it the key."""
    import wandb

    if key := api_key or (api_key_file and Path(api_key_file).expanduser().read_text().strip()):
        os.environ["WANDB_API_KEY"] = key
    return wandb


class WandbLoggerCallback(LoggerCallback):
    """Logs each trial as a Weights & Biases run. Further arguments go to `wandb.init`."""

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: Sequence[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        save_checkpoints: bool = False,
        **settings: Any,
    ) -> None:
        refuse_given(
            "WandbLoggerCallback",
            **{k: settings.pop(k, None) for k in ("video_kwargs", "image_kwargs")},
        )
        settings.pop("upload_timeout", None)
        self._group, self._keys = group, (api_key, api_key_file)
        self._settings = {"project": project or os.environ.get("WANDB_PROJECT_NAME"), **settings}
        self._excluded = tuple(excludes or ())
        self._logs_config, self._uploads = log_config, upload_checkpoints or save_checkpoints
        self._runs: dict[Trial, Any] = {}

    def log_trial_start(self, trial: Trial) -> None:
        if trial not in self._runs:
            group = self._group or os.environ.get("WANDB_GROUP_NAME") or trial.experiment_dir_name
            usual: dict[str, Any] = {
                "id": trial.trial_id,
                "name": str(trial),
                "group": group,
                "dir": trial.path,
            }
            usual |= {"config": self._allowed(trial.recorded_config), "reinit": "create_new"}
            self._runs[trial] = _wandb(*self._keys).init(**usual | self._settings)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        config = flattened({"config": trial.recorded_config}) if self._logs_config else {}
        own = flattened({name: value for name, value in result.items() if name != "config"})
        self._runs[trial].log(self._allowed(own | config))

    def log_trial_save(self, trial: Trial) -> None:
        if self._uploads and (checkpoint := trial.checkpoint):
            self._runs[trial].log_artifact(checkpoint.path, f"checkpoint_{trial}", "model")

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if run := self._runs.pop(trial, None):
            run.finish(int(failed))

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in list(self._runs):
            self.log_trial_end(trial)

    def _allowed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        below = tuple(f"{name}/" for name in self._excluded)
        return {k: v for k, v in values.items() if not f"{k}/".startswith(below)}


def setup_wandb(
    config: Mapping[str, Any] | None = None,
    api_key: str | None = None,
    api_key_file: str | None = None,
    rank_zero_only: bool = True,
    **settings: Any,
) -> Any:
    """Start a Weights & Biases run for this trial, and return it."""
    config = dict(config or {})
    settings = config.pop("wandb", {}) | settings  # Before Ray 2.5, they were given there.
    api_key = settings.pop("api_key", api_key)
    api_key_file = settings.pop("api_key_file", api_key_file)
    usual = {
        "id": settings.pop("trial_id", None) or session.get_trial_id(),
        "name": settings.pop("trial_name", None) or session.get_trial_name(),
        "group": session.get_experiment_name(),
        "config": as_json(config or {}),
        "resume": "allow",
    }
    return _wandb(api_key, api_key_file).init(**usual | settings)


def pretty_print(result: Mapping[str, Any]) -> str:
    """Return a result as text, with a line for each metric."""
    own = flattened({name: value for name, value in result.items() if name != "config"})
    return "".join(f"{name}: {value}\n" for name, value in sorted(own.items()) if value is not None)
