"""The `tn.Oracle` behind a `CloudOracle`, and conversions between the two libraries' trials."""

import os
import random
import sys
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_tuner.engine import trial as keras_trial

from tunery.api.oracle import Oracle
from tunery.integrations.keras_tuner._space import values_of, with_values
from tunery.model import layout
from tunery.model.errors import InputError, under
from tunery.model.launched_job import launched_job_in
from tunery.model.options import Options
from tunery.results.trial import Trial
from tunery.runtime.ask_tell import OWNER
from tunery.space.parameters import Parameter

# These options are refused, because an argument of `CloudOracle` sets them.
_ARGUMENT_FOR_OPTION = {"minimize": "objective", "maximize": "objective", "trials": "max_trials"}


class Study:
    """Holds the `tn.Oracle`. It opens late, since building a model can add to the space."""

    def __init__(self, study_id: str | None, objective: Any, options: Mapping[str, Any]) -> None:
        with under("options"):
            for name, argument in _ARGUMENT_FOR_OPTION.items():
                if name in options:
                    raise InputError(f"give `{argument}` in its place.", (name,))
            Options.parse(options)
        self._options = {
            "minimize" if objective.direction == "min" else "maximize": objective.name,
            # KerasTuner keeps a trial's best epoch.
            "score": "best",
            # The median rule doesn't need to know the number of epochs.
            "scheduler": "auto" if options.get("max_steps") else "median",
            **({} if study_id is None else {"path": _path_of(study_id)}),
            **options,
        }
        self._is_shared = launched_job_in(os.environ) is not None
        self._oracle: Oracle | None = None
        self._space: Mapping[str, Parameter] = {}
        self._trials: int | None = None
        self._late: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._oracle is not None

    @property
    def oracle(self) -> Oracle:
        assert self._oracle is not None
        return self._oracle

    def open(self, space: Mapping[str, Parameter], trials: int | None) -> None:
        """Open the oracle, or reopen it if the space or the number of trials has changed.

        A sweep that several jobs share keeps the space that it began with. If `trials` is None,
        that option is not set.
        """
        if self._oracle and (space, trials) == (self._space, self._trials):
            return
        if self._oracle and self._is_shared:
            self._warn_of_late_names(space.keys() - self._space.keys() - self._late)
            return
        if self._is_shared and not space:
            raise InputError(
                "jobs that share a sweep must know their hyperparameters before the first trial, "
                "and none is declared. Give `hyperparameters`."
            )
        if self._oracle:
            self._oracle.close()
            self._options |= {"path": self._oracle.sweep.path, "fresh": False}
        budget: dict[str, Any] = {} if trials is None else {"trials": trials}
        self._oracle = Oracle(space, **self._options, **budget)
        self._space, self._trials = space, trials

    def ask(self, tuner_id: str, running_ids: Container[str]) -> Trial | None:
        """Return a trial for the tuner, or None if there is none now.

        `running_ids` has the ids of the trials that this process is running.
        """
        if trial := self.oracle.ask(tuner_id):
            return trial
        if self._is_shared or self.oracle.sweep.reason:
            return None
        # No other process uses the folder, so any other running trial was left by an earlier run.
        left = (t for t in self.oracle.sweep.trials if t.status == "running")
        owners = (trial.notes.get(OWNER) for trial in left if str(trial.id) not in running_ids)
        return next(map(self.oracle.ask, owners), None)

    def _warn_of_late_names(self, names: set[str]) -> None:
        """Warn of hyperparameters that were declared after the shared sweep began."""
        self._late |= names
        if names:
            print(
                f"The shared sweep began without {', '.join(sorted(names))}, so values are drawn "
                "at random. To have them searched, put them in `hyperparameters`.",
                file=sys.stderr,
            )


def _path_of(study_id: object) -> Path:
    if not isinstance(study_id, str) or study_id in ("", "..") or Path(study_id).name != study_id:
        raise InputError(
            f"it names a folder, so it must be text without a slash, not {study_id!r}.",
            ("study_id",),
        )
    return Path(layout.RUNS, study_id)


Status = keras_trial.TrialStatus

_LATE_VALUES = "hyperparameters"
"""The metric that holds the values of hyperparameters that were declared too late for the space."""


class RunningTrial:
    """A trial that runs in this process. It passes KerasTuner's updates on to the oracle."""

    def __init__(self, oracle: Oracle, asked: Trial, space: Any, objective: Any) -> None:
        self._oracle = oracle
        self._id = asked.id
        self._objective = objective
        self._asked = values_of(asked.config, space)
        self._epochs = 0
        self._unsent: list[tuple[Mapping[str, Any], int]] = []

        def draw(each: Any) -> Any:
            # Seeded, so that a job's replicas draw alike.
            return each.prob_to_value(random.Random(f"{asked.id} {each.name}").random())

        self.trial = keras_trial.Trial(
            with_values(space, self._asked, draw), trial_id=str(asked.id)
        )

    def report_epoch(self, logs: Mapping[str, Any]) -> bool:
        """Report the next epoch, and return whether the trial should continue."""
        self._epochs += 1
        return self._report(logs, self._epochs)

    def update(self, metrics: Mapping[str, Any], step: int) -> None:
        """Record a call of `update_trial`, and report it as a step unless epochs are reported."""
        _observe(self.trial, _numbers(metrics, self._objective), step, self._objective)
        if self._epochs:
            return
        # A single update is the trial's final result. Updates count as steps once there are two.
        self._unsent.append((metrics, step + 1))
        while self._unsent and len(self.trial.metrics.get_history(self._objective.name)) > 1:
            if not self._report(*self._unsent.pop(0)):
                self.trial.status = Status.STOPPED

    def end(self, status: str, message: str | None) -> None:
        """Tell the oracle the metrics of the trial's best step, or that the trial failed."""
        tracker, name = self.trial.metrics, self._objective.name
        if status in (Status.INVALID, Status.FAILED):
            self._oracle.fail(self._id, _cause(message or f"its tuner called it {status}"))
        elif not tracker.exists(name) or (step := tracker.get_best_step(name)) is None:
            self._oracle.fail(self._id, f"{name} was NaN or missing")
        else:
            histories = ((metric, tracker.get_history(metric)) for metric in tracker.metrics)
            best = {m: o.mean() for m, history in histories for o in history if o.step == step}
            self._oracle.tell(self._id, best | self._late())

    def _report(self, metrics: Mapping[str, Any], step: int) -> bool:
        numbers = _numbers(metrics, self._objective)
        return self._oracle.report(self._id, numbers | self._late(), step)

    def _late(self) -> dict[str, Any]:
        """Return the values that are not in the config as a metric, or {} if there are none."""
        values = self.trial.hyperparameters.values
        late = {name: value for name, value in values.items() if name not in self._asked}
        return {_LATE_VALUES: late} if late else {}


def recorded(sweep_trial: Trial, space: Any, objective: Any) -> Any:
    """Convert a trial of the sweep to a KerasTuner trial."""
    values = values_of(sweep_trial.config, space) | sweep_trial.metrics.get(_LATE_VALUES, {})
    trial = keras_trial.Trial(with_values(space, values), trial_id=str(sweep_trial.id))
    if sweep_trial.status in ("pending", "running"):
        return trial
    for entry in sweep_trial.history:
        numbers = _numbers(entry["metrics"], objective)
        _observe(trial, numbers, max(0, int(entry["step"]) - 1), objective)
    # To KerasTuner, STOPPED is the end of the search, and only a COMPLETED trial is ranked.
    if sweep_trial.status == "failed" or sweep_trial.score is None:
        trial.status, trial.message = Status.FAILED, sweep_trial.reason
        return trial
    trial.status, trial.score = Status.COMPLETED, sweep_trial.score
    if trial.metrics.exists(objective.name):
        trial.best_step = trial.metrics.get_best_step(objective.name)
    if sweep_trial.status == "stopped":
        trial.message = f"Stopped early: {sweep_trial.reason}"
    return trial


def _numbers(logs: Mapping[str, Any], objective: Any) -> dict[str, Any]:
    """Return the logs that are single numbers, with the objective's value."""
    numbers = {}
    for name, value in logs.items():
        with suppress(TypeError, ValueError):  # Such as a score for each class.
            numbers[name] = float(value)
    if objective.has_value(numbers):  # Of several objectives, KerasTuner takes the sum.
        numbers[objective.name] = objective.get_value(numbers)
    return numbers


def _observe(trial: Any, numbers: Mapping[str, float], step: int, objective: Any) -> None:
    """Add one step's metrics to a KerasTuner trial."""
    if objective.name in numbers and not trial.metrics.exists(objective.name):
        trial.metrics.register(objective.name, objective.direction)
    for name, value in numbers.items():
        trial.metrics.update(name, value, step)


def _cause(message: str) -> str:
    """Extract the error's line from KerasTuner's message, which is usually a traceback."""
    _, has_frames, rest = message.rpartition('\n  File "')
    lines = rest.splitlines()[1:] if has_frames else [message]
    return next((line for line in lines if line[:1].strip()), message)
