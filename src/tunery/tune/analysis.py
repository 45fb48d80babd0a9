"""Presents an experiment's results as Ray Tune does: `ResultGrid` and `ExperimentAnalysis`."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.model.errors import not_installed
from tunery.tune import _saved
from tunery.tune._configs import ConfigCodec, flattened
from tunery.tune._refusals import UsageError, check_mode, refuse_given
from tunery.tune.checkpoint import Checkpoint, local_path
from tunery.tune.session import DEFAULT_METRIC
from tunery.tune.trials import History, Trial, is_experiment

if TYPE_CHECKING:
    import pandas

__all__ = ["Analysis", "ExperimentAnalysis", "Result", "ResultGrid"]

_SCOPES = ("all", "last", "avg", "last-5-avg", "last-10-avg")


def _table(rows: list[dict[str, Any]]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise not_installed("pandas", "pandas") from None
    return pandas.DataFrame(list(map(flattened, rows)))


def _best(values: dict[Any, Any], mode: str | None) -> Any:
    """Return the key of the best value, the first in a tie. Return None if there is no number."""
    known = {key: value for key, value in values.items() if value is not None and value == value}
    return (max if mode == "max" else min)(known, key=known.__getitem__, default=None)


def _best_checkpoint(trial: Trial, metric: str, mode: str) -> Checkpoint | None:
    values = {each: flattened(result).get(metric) for each, result in trial.kept_checkpoints()}
    best: Checkpoint | None = _best(values, mode)
    return best


class _ByTrial(dict[str, Any]):
    """Values by trial id. They can also be looked up by folder, as in Ray before 2.7."""

    def __init__(self, values: dict[Trial, Any]) -> None:
        super().__init__({trial.trial_id: value for trial, value in values.items()})
        self._by_path = {trial.path: value for trial, value in values.items()}

    def __missing__(self, path: str) -> Any:
        return self._by_path[os.fspath(path)]


class ExperimentAnalysis:
    """The results of `tune.run`, or of the experiment in a folder.

    Reading a folder unpickles the objects of its space, so open only one that you trust.
    """

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str],
        trials: list[Trial] | None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
        storage_filesystem: object = None,
    ) -> None:
        check_mode(default_mode)
        refuse_given("ExperimentAnalysis", storage_filesystem=storage_filesystem)
        folder = local_path(experiment_checkpoint_path)
        self.experiment_path = str(folder)
        self.default_metric = default_metric or (DEFAULT_METRIC if default_mode else None)
        self.default_mode = default_mode
        if trials is None:
            codec = _saved.read(folder / _saved.CODEC) if is_experiment(folder) else None
            trials = History.read(folder, codec or ConfigCodec({})).trials
        self.trials = trials

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """Return the best trial whatever its status, or None if none has the metric.

        `scope` says which of a trial's values counts: the `last`, the best of `all`, their `avg`,
        or the `last-5-avg` or `last-10-avg`.
        """
        if len(self.trials) == 1:
            return self.trials[0]
        metric, mode = self._aim(metric, mode)
        if scope not in _SCOPES:
            raise UsageError(f"`scope` must be one of {', '.join(_SCOPES)}, not {scope!r}.")
        scores = {
            trial: found[mode if scope == "all" else scope]
            for trial in self.trials
            if (found := trial.metric_analysis.get(metric))
        }
        if filter_nan_and_inf:
            scores = {trial: score for trial, score in scores.items() if math.isfinite(score)}
        best: Trial | None = _best(scores, mode) or next(iter(scores), None)
        return best

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> Any:
        trial = self.get_best_trial(metric, mode, scope)
        return trial.config if trial else None

    def get_best_logdir(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> str | None:
        trial = self.get_best_trial(metric, mode, scope)
        return trial.path if trial else None

    def get_best_checkpoint(
        self,
        trial: Trial | str,
        metric: str | None = None,
        mode: str | None = None,
        return_path: bool = False,
    ) -> Checkpoint | str | None:
        """Return the best of the checkpoints that a trial has kept, or None."""
        metric, mode = self._aim(metric or self.default_metric or "training_iteration", mode)
        best = _best_checkpoint(self._find(trial), metric, mode)
        return best.path if best and return_path else best

    def get_last_checkpoint(
        self,
        trial: Trial | str | None = None,
        metric: str = "training_iteration",
        mode: str = "max",
    ) -> Checkpoint | str | None:
        """Return a trial's latest kept checkpoint. The default trial is the best by `metric`."""
        trial = trial or self.get_best_trial(metric, mode)
        return self.get_best_checkpoint(trial, "training_iteration", "max") if trial else None

    def get_trial_checkpoints_paths(
        self, trial: Trial | str, metric: str | None = None
    ) -> list[tuple[str, Any]]:
        """Return the path of each kept checkpoint of a trial, with its value of the metric."""
        metric = metric or self.default_metric or "training_iteration"
        kept = self._find(trial).kept_checkpoints()
        return [(checkpoint.path, flattened(result).get(metric)) for checkpoint, result in kept]

    def get_all_configs(self, prefix: bool = False) -> dict[str, Any]:
        """Return each trial's config. With `prefix`, it is flat, with names as in `config/lr`."""
        return _ByTrial(
            {t: flattened({"config": t.config}) if prefix else t.config for t in self.trials}
        )

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> "pandas.DataFrame":
        """Return a row for each trial: its last result, or its best by `metric` and `mode`."""
        check_mode(mode)
        if mode and not metric:
            raise UsageError("a `mode` needs a `metric` too.")
        rows = []
        for trial in self.trials:
            results = list(map(flattened, trial.results))
            values = {at: result[metric] for at, result in enumerate(results) if metric in result}
            if results and (at := _best(values, mode) if mode and values else -1) is not None:
                rows.append(results[at] | flattened({"config": trial.config, "logdir": trial.path}))
        return _table(rows)

    @cached_property
    def trial_dataframes(self) -> dict[str, "pandas.DataFrame"]:
        """Each trial's results, with one row for each."""
        return _ByTrial({trial: _table(trial.results) for trial in self.trials})

    def fetch_trial_dataframes(self) -> dict[str, "pandas.DataFrame"]:
        return self.trial_dataframes

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """Each trial's last result, by its id."""
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> "pandas.DataFrame":
        return _by_trial_id(list(self.results.values()))

    @property
    def best_trial(self) -> Trial | None:
        return self.get_best_trial(*self._aim(None, None))

    @property
    def best_config(self) -> Any:
        return self.get_best_config(*self._aim(None, None))

    @property
    def best_logdir(self) -> str | None:
        return self.get_best_logdir(*self._aim(None, None))

    @property
    def best_checkpoint(self) -> Checkpoint | str | None:
        return self.get_best_checkpoint(self._require_best())

    @property
    def best_result(self) -> dict[str, Any]:
        return self._require_best().last_result

    @property
    def best_result_df(self) -> "pandas.DataFrame":
        return _by_trial_id([self.best_result])

    @property
    def best_dataframe(self) -> "pandas.DataFrame":
        return _table(self._require_best().results)

    def _require_best(self) -> Trial:
        if (trial := self.best_trial) is None:
            raise UsageError(f"no trial has a finite value of {self.default_metric!r}.")
        return trial

    def _aim(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        """Return the metric and the mode, with the experiment's for any that is not given."""
        check_mode(mode)
        metric, mode = metric or self.default_metric, mode or self.default_mode
        if not (metric and mode):
            raise UsageError("give a `metric` and a `mode` here, or to `TuneConfig` or `tune.run`.")
        return metric, mode

    def _find(self, trial: Trial | str) -> Trial:
        for each in self.trials:
            if trial in (each, each.path, each.trial_id):
                return each
        raise UsageError(f"this experiment has no trial {trial!r}.")


class Analysis(ExperimentAnalysis):
    """The results of the experiment in a folder, by the name that they had in Ray 1."""

    def __init__(
        self,
        experiment_dir: str,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        super().__init__(experiment_dir, None, default_metric, default_mode)


def _by_trial_id(results: list[dict[str, Any]]) -> "pandas.DataFrame":
    delimiter = os.environ.get("TUNE_RESULT_DELIM", "/")
    table = _table([flattened(result, delimiter) for result in results])
    return table.set_index("trial_id") if results else table


@dataclass(repr=False)
class Result:
    """The outcome of one trial."""

    metrics: dict[str, Any]
    """The last result, with its `config`."""
    checkpoint: Checkpoint | None
    error: Exception | None
    path: str
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]]
    _trial: Trial = field(compare=False)

    @classmethod
    def _of(cls, trial: Trial) -> "Result":
        kept = trial.kept_checkpoints()
        return cls(trial.last_result, trial.checkpoint, trial.get_error(), trial.path, kept, trial)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> "Result":
        """Return the result of the trial that has this folder."""
        folder = local_path(path)
        return cls._of(ExperimentAnalysis(folder.parent)._find(str(folder)))

    @property
    def config(self) -> Any:
        return self.metrics["config"]

    @property
    def log_dir(self) -> Path:
        return Path(self.path)

    @cached_property
    def metrics_dataframe(self) -> "pandas.DataFrame":
        """All of the trial's results, with one row for each."""
        return _table(self._trial.results)

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """Return the best of the checkpoints that the trial has kept."""
        check_mode(mode)
        if (best := _best_checkpoint(self._trial, metric, mode)) is None:
            raise RuntimeError(f"this trial has no checkpoint with a value of {metric!r}.")
        return best

    def __repr__(self) -> str:
        names = list(self.metrics)
        own = (
            names[: names.index("training_iteration") + 1] if "training_iteration" in names else []
        )
        error = f"error={type(self.error).__name__!r}, " if self.error else ""
        metrics = {name: self.metrics[name] for name in own}
        return f"Result({error}metrics={metrics}, path={self.path!r}, checkpoint={self.checkpoint})"


class ResultGrid:
    """The results of `Tuner.fit`: a sequence with one `Result` for each trial."""

    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        self._experiment_analysis = experiment_analysis
        self._results = {trial: Result._of(trial) for trial in experiment_analysis.trials}

    @property
    def experiment_path(self) -> str:
        """The experiment's folder, which `tunery status` and `tn.load` can read too."""
        return self._experiment_analysis.experiment_path

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """Return the best trial's result, as `ExperimentAnalysis.get_best_trial` ranks them."""
        analysis = self._experiment_analysis
        if (trial := analysis.get_best_trial(metric, mode, scope, filter_nan_and_inf)) is None:
            name = metric or analysis.default_metric
            raise RuntimeError(f"no trial has reported a finite value of {name!r}.")
        return self._results[trial]

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> "pandas.DataFrame":
        """Return a row for each trial: its last result, or its best by the two arguments."""
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    @property
    def errors(self) -> list[Exception]:
        return [result.error for result in self if result.error]

    @property
    def num_errors(self) -> int:
        return sum(trial.status == Trial.ERROR for trial in self._results)

    @property
    def num_terminated(self) -> int:
        return sum(trial.status == Trial.TERMINATED for trial in self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results.values())

    def __getitem__(self, index: int) -> Result:
        return list(self)[index]

    def __repr__(self) -> str:
        return "".join(["ResultGrid<[\n", *(f"  {result},\n" for result in self), "]>"])
