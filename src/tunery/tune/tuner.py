"""Provides Ray Tune's two ways to run an experiment: `Tuner` and `tune.run`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from tunery.tune import _saved
from tunery.tune._configs import ConfigCodec
from tunery.tune._experiment import Request, Resuming, folder_for, run_experiment
from tunery.tune._refusals import TuneError, UsageError, not_supported, refuse_given, refuse_others
from tunery.tune.analysis import ExperimentAnalysis, ResultGrid
from tunery.tune.checkpoint import local_path
from tunery.tune.config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from tunery.tune.trainable import bound, with_resources
from tunery.tune.trials import History, Trial, is_experiment, is_rays_own

__all__ = ["Experiment", "TuneError", "Tuner", "run", "run_experiments"]

_HARMLESS = "progress_reporter queue_trials reuse_actors sync_config global_checkpoint_period"
"""The arguments of `tune.run` that concern only Ray's own display and processes."""


class Tuner:
    """An experiment that is ready to run."""

    def __init__(
        self,
        trainable: Any,
        *,
        param_space: dict[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        tuning, running = tune_config or TuneConfig(), run_config or RunConfig()
        if not (isinstance(tuning, TuneConfig) and isinstance(running, RunConfig)):
            fix = "Make `import tunery.ray` the program's first line."
            raise UsageError(not_supported("the real Ray's TuneConfig or RunConfig", fix))
        space = {} if param_space is None else param_space
        self._request = Request(bound(trainable), space, tuning, running)
        self._results: ResultGrid | None = None

    def fit(self) -> ResultGrid:
        """Run the experiment, and return its results, even if trials fail or you press Ctrl-C."""
        request = self._request
        if request.trainable.code is _missing_trainable:
            raise UsageError("to go on with an experiment, give `Tuner.restore` its `trainable`.")
        settings = (request.space, request.tuning, request.running, request.trainable.resources)
        analysis, _ = run_experiment(replace(request, saved_settings=_saved.pickled(settings)))
        _raise_first_error(analysis, request.running)
        self._results = ResultGrid(analysis)
        return self._results

    def get_results(self) -> ResultGrid:
        """Return the results of `fit`, or those so far of a restored experiment."""
        if self._results is not None:
            return self._results
        if (folder := self._request.folder) is None:
            raise RuntimeError("this Tuner has no results yet. Call `fit` first.")
        tuning = self._request.tuning
        return ResultGrid(ExperimentAnalysis(folder, None, tuning.metric, tuning.mode))

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: object = None) -> bool:
        """Return True if a `Tuner` has run in this folder.

        That includes Ray's own, which `restore` refuses. A program would otherwise start over.
        """
        refuse_given("Tuner.can_restore", storage_filesystem=storage_filesystem)
        return _has_saved_tuner(folder := local_path(path)) or is_rays_own(folder)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any = None,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: dict[str, Any] | None = None,
        storage_filesystem: object = None,
    ) -> "Tuner":
        """Return a tuner whose `fit` goes on with the experiment in a folder.

        This unpickles the experiment's settings, so restore only one that you trust.
        """
        refuse_given("Tuner.restore", storage_filesystem=storage_filesystem)
        folder = local_path(path)
        if not _has_saved_tuner(folder):
            History.read(folder, ConfigCodec({}))  # This raises if the folder has no experiment.
            raise UsageError(
                f"{folder} has no saved Tuner. Either `tune.run` wrote it, or the Tuner's settings "
                "could not be pickled. Use `tune.run` with `resume=True`."
            )
        space, tuning, running, resources = _saved.read(folder / _saved.SETTINGS)
        code = bound(trainable or _missing_trainable)
        tuner = cls(
            code if code.resources or not resources else with_resources(code, resources),
            param_space=space if param_space is None else param_space,
            tune_config=tuning,
            run_config=running,
        )
        resuming = Resuming(resume_unfinished, resume_errored, restart_errored)
        tuner._request = replace(tuner._request, folder=folder, resuming=resuming)
        return tuner


def _has_saved_tuner(folder: Path) -> bool:
    return is_experiment(folder) and (folder / _saved.SETTINGS).exists()


def _missing_trainable(config: dict[str, Any]) -> None:
    """Stand for the trainable of a tuner that was restored only to read its results."""


def _raise_first_error(analysis: ExperimentAnalysis, running: RunConfig) -> None:
    """Raise a trial's own exception, if `fail_fast` is "raise"."""
    if running.failure_config and isinstance(running.failure_config.fail_fast, str):
        for error in filter(None, (trial.get_error() for trial in analysis.trials)):
            raise error


class Experiment:
    """A trainable with arguments for `tune.run`."""

    def __init__(self, name: str, run: Any, **arguments: Any) -> None:
        self.name, self._trainable, self._arguments = name, run, arguments


def run(
    run_or_experiment: Any,
    name: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    **arguments: Any,
) -> ExperimentAnalysis:
    """Run an experiment, and return its results. The arguments are those of Ray's `tune.run`."""
    if isinstance(experiment := run_or_experiment, Experiment):
        arguments |= experiment._arguments
        run_or_experiment, name = experiment._trainable, experiment.name
    return _run(run_or_experiment, name, metric, mode, **arguments)


def _run(
    trainable: Any,
    name: str | None,
    metric: str | None,
    mode: str | None,
    *,
    config: dict[str, Any] | None = None,
    num_samples: int = 1,
    search_alg: Any = None,
    scheduler: Any = None,
    stop: Any = None,
    time_budget_s: float | timedelta | None = None,
    resources_per_trial: Any = None,
    max_concurrent_trials: int | None = None,
    storage_path: str | None = None,
    local_dir: str | None = None,
    checkpoint_config: CheckpointConfig | Mapping[str, Any] | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    raise_on_failed_trial: bool = True,
    restore: str | None = None,
    resume: bool | str | None = None,
    callbacks: Sequence[Any] | None = None,
    verbose: int | None = None,
    log_to_file: bool | str | Sequence[str] = False,
    trial_name_creator: Callable[[Trial], str] | None = None,
    trial_dirname_creator: Callable[[Trial], str] | None = None,
    chdir_to_trial_dir: bool = True,
    **others: Any,
) -> ExperimentAnalysis:
    refuse_others("tune.run", others, _HARMLESS)
    code = (
        with_resources(trainable, resources_per_trial) if resources_per_trial else bound(trainable)
    )
    if isinstance(checkpoint_config, Mapping):
        checkpoint_config = CheckpointConfig(**checkpoint_config)
    older = {
        "num_to_keep": keep_checkpoints_num,
        "checkpoint_score_attribute": (checkpoint_score_attr or "").removeprefix("min-"),
        "checkpoint_score_order": (checkpoint_score_attr or "").startswith("min-") and "min",
        "checkpoint_frequency": checkpoint_freq,
        "checkpoint_at_end": checkpoint_at_end,
    }
    given: dict[str, Any] = {key: value for key, value in older.items() if value}
    running = RunConfig(
        name=name,
        storage_path=storage_path or local_dir,
        failure_config=FailureConfig(max_failures, fail_fast),
        checkpoint_config=replace(checkpoint_config or CheckpointConfig(), **given),
        verbose=verbose,
        stop=stop,
        callbacks=callbacks,
        log_to_file=log_to_file,
    )
    tuning = TuneConfig(
        mode=mode,
        metric=metric,
        search_alg=search_alg,
        scheduler=scheduler,
        num_samples=num_samples,
        max_concurrent_trials=max_concurrent_trials,
        time_budget_s=time_budget_s,
        trial_name_creator=trial_name_creator,
        trial_dirname_creator=trial_dirname_creator,
        chdir_to_trial_dir=chdir_to_trial_dir,
    )
    folder = folder_for(running, code)
    first = str(local_path(restore)) if restore else None
    if first and not os.path.exists(first):
        raise UsageError(f"`restore` names {first}, which does not exist.")
    resuming = _resuming(resume, is_experiment(folder) or is_rays_own(folder))
    request = Request(
        code, {} if config is None else config, tuning, running, folder, resuming, first
    )
    analysis, is_interrupted = run_experiment(request)
    _raise_first_error(analysis, running)
    failed = [trial for trial in analysis.trials if trial.status == Trial.ERROR]
    if failed and raise_on_failed_trial and not is_interrupted:
        raise TuneError(f"These trials failed: {failed}") from failed[0].get_error()
    return analysis


def _resuming(resume: bool | str | None, exists: bool) -> Resuming | None:
    """Return how to resume, given `tune.run`'s `resume`. Return None to start a new experiment."""
    if not resume:
        return None
    words = set(("LOCAL" if resume is True else resume).split("+"))
    errored = {word.removesuffix("_ONLY") for word in words - {"AUTO", "LOCAL"}}
    if not errored <= {"ERRORED", "RESTART_ERRORED"}:
        raise UsageError(not_supported(f"resume={resume!r}", 'Use True or "AUTO".'))
    if "AUTO" in words and not exists:
        return None
    is_only = any(word.endswith("_ONLY") for word in words)
    return Resuming(not is_only, "ERRORED" in errored, "RESTART_ERRORED" in errored)


def run_experiments(experiments: Any, **arguments: Any) -> list[Trial]:
    """Run experiments one after another, and return all their trials."""
    if isinstance(experiments, Mapping):
        experiments = [Experiment(name, **settings) for name, settings in experiments.items()]
    listed = [experiments] if isinstance(experiments, Experiment) else experiments
    arguments.pop("concurrent", None)
    return [trial for experiment in listed for trial in run(experiment, **arguments).trials]
