"""The built-in `mlflow` callback.

Each trial is one MLflow run. A resumed sweep finds its runs again by their tags.
"""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from tunery.callbacks.logger import CleanNames, Logger, as_text, whole_step
from tunery.model.trials import ENDED
from tunery.results.sweep import Sweep
from tunery.results.trial import Trial

_STATUSES = {"completed": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_VALUE = 5000
_MOST_UNSENT = 1000
_MOST_FAILURES = 3
"""Logging stops after this many failed calls in a row.

MLflow's client retries each call for minutes, and `tn.run` would wait for all of them.
"""


class MLflow(Logger):
    """A logger that creates an MLflow run for each trial, and sends its metrics in batches."""

    def __init__(
        self, directory: Path, experiment: str | None = None, tracking_uri: str | None = None
    ) -> None:
        super().__init__()
        self._experiment_name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._uri = tracking_uri and _resolve_uri(tracking_uri, directory)
        self._experiment: str | None = None
        self._earlier_trials = 0
        self._runs: dict[int, str] = {}
        self._unsent: defaultdict[str, list[Any]] = defaultdict(list)
        self._unsent_count = 0
        self._failures = 0
        self._last_stamp = 0
        self._metric_names = CleanNames(_clean)
        self._parameter_names = CleanNames(_clean)

    def on_sweep_start(self, sweep: Sweep) -> None:
        from mlflow import MlflowClient

        # Otherwise MLflow prints two links for each trial, among the sweep's results.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        self._client = MlflowClient(self._uri)
        self._experiment = self._open_experiment(
            self._experiment_name or getattr(sweep.path, "name", "tunery")
        )
        trials = sweep.trials
        self._earlier_trials = len(trials)
        # A controller that was killed may have recorded an end that it had yet to log.
        for run in self._find_runs("attributes.status = 'RUNNING'") if trials else ():
            number = int(run.data.tags["tunery.trial"])
            if number <= len(trials) and trials[number - 1].status in ENDED:
                self._runs[number] = run.info.run_id
                self.on_trial_end(trials[number - 1])

    def on_trial_start(self, trial: Trial) -> None:
        super().on_trial_start(trial)
        self._run_of(trial)

    def log(self, trial: Trial, numbers: dict[str, float]) -> None:
        from mlflow.entities import Metric

        if not numbers or not (run := self._run_of(trial)):
            return
        # Timestamps must increase: of two values at one step, MLflow shows the later.
        stamp = self._last_stamp = max(self._milliseconds, self._last_stamp + 1)
        for name, value in numbers.items():
            metric = Metric(self._metric_names[name], value, stamp, whole_step(trial.step))
            self._unsent[run].append(metric)
        self._unsent_count += len(numbers)
        if self._unsent_count >= _MOST_UNSENT:
            self.flush()

    def on_trial_end(self, trial: Trial) -> None:
        from mlflow.entities import RunTag

        if trial.status in ENDED:
            self.log_outcome(trial)
        if run := self._run_of(trial):
            del self._runs[trial.id]
            tags = [
                RunTag("tunery.status", trial.status),
                RunTag("tunery.reason", trial.reason[:_LONGEST_VALUE]),
            ]
            self._call("log_batch", run, metrics=self._unsent.pop(run, []), tags=tags)
            status = _STATUSES.get(trial.status, "SCHEDULED")
            self._call("set_terminated", run, status, self._milliseconds)

    def flush(self) -> None:
        self._unsent_count = 0
        while self._unsent:
            run, metrics = self._unsent.popitem()
            self._call("log_batch", run, metrics=metrics)

    def _open_experiment(self, name: str) -> str:
        """Return the id of the experiment with this name, which is created if necessary."""
        from mlflow.exceptions import MlflowException

        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:
                # Another sweep may have just made it.
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _run_of(self, trial: Trial) -> str | None:
        """Return the id of the trial's run, which is created if necessary.

        Return None if MLflow can't be reached.
        """
        if self._experiment is None or self._failures >= _MOST_FAILURES:
            return None
        if trial.id not in self._runs:
            may_have_one = trial.id <= self._earlier_trials
            if may_have_one and (found := self._find_runs(f"tags.`tunery.trial` = '{trial.id}'")):
                self._runs[trial.id] = found[0].info.run_id
                self._call("update_run", self._runs[trial.id], status="RUNNING")
            else:
                self._create_run(trial)
        return self._runs[trial.id]

    def _create_run(self, trial: Trial) -> None:
        from mlflow.entities import Param

        tags = {"tunery.sweep": self.translator.sweep_state.sweep, "tunery.trial": str(trial.id)}
        if trial.parent:
            tags["tunery.parent"] = str(trial.parent)
        name = f"{self.sweep_name}/trial-{trial.id:04}"
        run = self._call("create_run", self._experiment, self._milliseconds, tags, name)
        self._runs[trial.id] = run.info.run_id
        parameters = [
            Param(self._parameter_names[name], as_text(value)[:_LONGEST_VALUE])
            for name, value in self.parameters_of(trial).items()
        ]
        self._call("log_batch", run.info.run_id, params=parameters)

    def _find_runs(self, condition: str) -> Any:
        """Return this sweep's runs that meet a condition in MLflow's filter syntax."""
        query = f"tags.`tunery.sweep` = '{self.translator.sweep_state.sweep}' and {condition}"
        return self._call("search_runs", [self._experiment], query)

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        """Call a method of MLflow's client. Do nothing and return None after too many failures."""
        if self._failures >= _MOST_FAILURES:
            return None
        self._failures += 1
        result = getattr(self._client, method)(*arguments, **keywords)
        self._failures = 0
        return result

    @property
    def _milliseconds(self) -> int:
        return int(self.translator.timestamp * 1000)


def _clean(name: str) -> str:
    """Return a name that MLflow accepts: a normal relative path with few special characters."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


def _resolve_uri(uri: str, directory: Path) -> str:
    """Return the tracking URI with any relative path resolved against `directory`.

    All relative paths in a sweep file start from that file's folder.
    """
    scheme, _, file = uri.partition(":///")
    if scheme == "sqlite":
        return f"sqlite:///{directory / os.path.expanduser(file)}"
    return uri if ":" in uri or uri == "databricks" else str(directory / os.path.expanduser(uri))
