"""`CloudTuner`, a KerasTuner tuner that reports every epoch to a `CloudOracle`.

`discover` finds the hypermodel's conditional hyperparameters before the first trial.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import islice
from typing import Any

import keras_tuner
from keras_tuner.engine import hyperparameters as kinds

from tunery.integrations.keras_tuner._oracle import CloudOracle
from tunery.integrations.keras_tuner._space import with_values
from tunery.integrations.keras_tuner._study import Status
from tunery.model.errors import TuneryError
from tunery.model.launched_job import TUNER_ID, launched_job_in


class CloudTuner(keras_tuner.Tuner):  # type: ignore[misc]
    """A KerasTuner tuner that uses Tunery's search, and stops poor trials early.

    It trains its trials in this process. The jobs of a launch share one sweep.

    Args:
        hypermodel: A `HyperModel`, or a function that builds a model from `hp`. It may be None in a
            subclass that overrides `run_trial`.
        project_id: Unused. The sweep is kept in a folder, or in the launch's `storage`.
        region: Unused, like `project_id`.
        objective: The metric to tune. It may be None only with a `study_config`.
        hyperparameters: Hyperparameters to tune besides those that the hypermodel declares.
        study_config: A Vizier study configuration, in place of `objective` and `hyperparameters`.
        max_trials: The number of trials in the whole study, as for `CloudOracle`.
        study_id: The sweep's name. A later search with the same id resumes the sweep.
        options: Options of `tn.Oracle`, such as `search`, `scheduler` and `seed`.
        **kwargs: More arguments for `keras_tuner.Tuner`, such as `directory`.

    Example:
        ```python
        tuner = CloudTuner(build_model, objective="val_loss", max_trials=20, study_id="mnist")
        tuner.search(x, y, epochs=10, validation_split=0.2)
        model = tuner.get_best_models()[0]
        ```
    """

    def __init__(
        self,
        hypermodel: Any = None,
        project_id: str | None = None,
        region: str | None = None,
        objective: Any = None,
        hyperparameters: Any = None,
        study_config: Mapping[str, Any] | None = None,
        max_trials: int | None = None,
        study_id: str | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("overwrite") and launched_job_in(os.environ):
            # A job that starts late, or is restarted, would erase the other jobs' work.
            print("`overwrite` is ignored in a launch. Give a new study_id.", file=sys.stderr)
            kwargs["overwrite"] = False
        elif kwargs.get("overwrite"):
            options = {"fresh": True, **(options or {})}
        study = objective, hyperparameters, study_config, max_trials, study_id
        oracle = CloudOracle(project_id, region, *study, options=options)
        defaults = {"project_name": study_id, "tuner_id": os.environ.get(TUNER_ID[0])}
        self._configs: dict[int, str] = {}
        super().__init__(oracle, hypermodel, **defaults | kwargs)

    def search(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().search(*args, **kwargs)
        except Exception as error:
            # In a launch, fail the trial, or the other jobs would wait for it. Otherwise leave it
            # running, so that the script gets it again once it is fixed.
            if launched_job_in(os.environ) and (
                trial := self.oracle.ongoing_trials.get(self.tuner_id)
            ):
                trial.status, trial.message = Status.FAILED, f"{type(error).__name__}: {error}"
                self.oracle.end_trial(trial)
            raise

    def on_epoch_end(self, trial: Any, model: Any, epoch: int, logs: Any = None) -> None:
        if not self.oracle.report_epoch(trial.trial_id, logs or {}):
            model.stop_training = True

    def get_trial_dir(self, trial_id: str) -> str:
        """Return a trial's folder.

        Its name includes a hash of the config, so that another study's weights are never mistaken
        for this trial's.
        """
        number = int(trial_id)
        if number not in self._configs:
            self._configs = {
                trial.id: json.dumps(trial.config, sort_keys=True)
                for trial in self.oracle.sweep.trials
            }
        digest = sha256(self._configs[number].encode()).hexdigest()[:8]
        return str(super().get_trial_dir(f"{trial_id}_{digest}"))

    def load_model(self, trial: Any) -> Any:
        """Load a trial's model, or explain why its weights are not on this machine."""
        weights = self._get_checkpoint_fname(trial.trial_id)
        # Only TensorFlow can check a URL. Match by prefix, since Keras 2 adds suffixes to the name.
        folder, name = os.path.split(weights)
        if "://" not in folder and not any(f.startswith(name) for f in os.listdir(folder)):
            raise TuneryError(
                f"trial {trial.trial_id}'s weights are not in {folder}. If another job trained "
                "it, give every job a `directory` that they share. Or train it again: "
                "tuner.hypermodel.build(tuner.get_best_hyperparameters()[0]).fit(...)"
            )
        return super().load_model(trial)

    def reload(self) -> None:
        """Discover the space again, since the hypermodel may have been edited.

        The saved project then adds the hyperparameters that are declared only during trials.
        """
        self._populate_initial_space()
        if self.oracle.study_id and not launched_job_in(os.environ):
            super().reload()

    def _populate_initial_space(self) -> None:
        if self.hypermodel is not None:
            discover(self.hypermodel, self.oracle)


_MAX_BUILDS = 200
# A larger number is probably a size, not a count of layers, and would be expensive to build.
_MAX_COUNT = 64
_MAX_INT_PROBES = 8

_Values = dict[str, Any]


def discover(hypermodel: Any, oracle: Any) -> None:
    """Find a hypermodel's hyperparameters, and add them to the oracle's space.

    It builds the model with the defaults, and then with each value that may reveal more
    hyperparameters. Such a set of values is called a probe.
    """
    declared = oracle.get_space()
    hypermodel.declare_hyperparameters(declared)
    oracle.update_space(declared)
    probes: list[_Values] = [{}]
    built: list[_Values] = []
    known = 0
    for probe in islice(probes, _MAX_BUILDS):  # The list grows during the loop.
        hyperparameters = with_values(oracle.get_space(), probe)
        if any(hyperparameters.values.items() <= values.items() for values in built):
            continue
        try:
            hypermodel.build(hyperparameters)
        except Exception:
            if not probe:  # Only the defaults must build. A trial will show other failures.
                raise
        built.append(hyperparameters.values)
        oracle.update_space(hyperparameters)
        space = oracle.get_space().space
        next_probes = [
            *_scopes(hyperparameters),
            *(v for each in space[known:] for v in _probes_for(each)),
        ]
        known = len(space)
        for next_probe in next_probes:
            if not any(next_probe.items() <= other.items() for other in probes):
                probes.append(probe | next_probe)


def _scopes(hyperparameters: Any) -> Iterator[_Values]:
    """Yield the values that would activate each inactive conditional scope."""
    return map(_values_satisfying, hyperparameters.inactive_scopes)


def _probes_for(each: Any) -> Iterator[_Values]:
    """Yield a probe for each value of a hyperparameter that may change the model's structure."""
    if isinstance(each, kinds.Float):
        return
    first = islice(each.values, _MAX_COUNT + 1)
    values = [v for v in first if isinstance(v, str) or _is_count(v)]
    if isinstance(each, kinds.Int) and len(values) > _MAX_INT_PROBES:
        values = [min(values), max(values)]
    for value in values:
        yield _values_satisfying(each.conditions) | {each.name: value}


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value <= _MAX_COUNT


def _values_satisfying(conditions: list[Any]) -> _Values:
    return {condition.name: condition.values[0] for condition in conditions}
