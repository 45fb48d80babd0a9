"""`CloudTuner`: KerasTuner's tuner with a `CloudOracle`, which hears of every epoch."""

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
    """Trains its trials in this process, and ends the poor ones early.

    It takes `CloudOracle`'s arguments. The rest, such as `directory`, go to `keras_tuner.Tuner`.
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
            # A late clone, or one that is started again, would wipe the others' work.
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
            # The other clones would wait for it. Alone, the mended script takes it up again.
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
        """Named for the config too, so that another study's weights are never taken for its own."""
        number = int(trial_id)
        if number not in self._configs:
            self._configs = {
                trial.id: json.dumps(trial.config, sort_keys=True)
                for trial in self.oracle.sweep.trials
            }
        digest = sha256(self._configs[number].encode()).hexdigest()[:8]
        return str(super().get_trial_dir(f"{trial_id}_{digest}"))

    def load_model(self, trial: Any) -> Any:
        weights = self._get_checkpoint_fname(trial.trial_id)
        # A URL is for TensorFlow to look at, and Keras 2 adds endings to the name.
        folder, name = os.path.split(weights)
        if "://" not in folder and not any(f.startswith(name) for f in os.listdir(folder)):
            raise TuneryError(
                f"trial {trial.trial_id}'s weights are not in {folder}. If another clone trained "
                "it, give every clone a `directory` that they share. Or train it again: "
                "tuner.hypermodel.build(tuner.get_best_hyperparameters()[0]).fit(...)"
            )
        return super().load_model(trial)

    def reload(self) -> None:
        """The hypermodel may have been edited. The project adds what only trials declare."""
        self._populate_initial_space()
        if self.oracle.study_id and not launched_job_in(os.environ):
            super().reload()

    def _populate_initial_space(self) -> None:
        if self.hypermodel is not None:
            discover(self.hypermodel, self.oracle)


_MAX_BUILDS = 200
# A larger number is a size and no count of parts, and a model of that size is dear to build.
_MAX_COUNT = 64
_FEW = 8

_Values = dict[str, Any]


def discover(hypermodel: Any, oracle: Any) -> None:
    """Builds with the defaults, and then with each value that may lead to more."""
    declared = oracle.get_space()
    hypermodel.declare_hyperparameters(declared)
    oracle.update_space(declared)
    probes: list[_Values] = [{}]
    built: list[_Values] = []
    known = 0
    for probe in islice(probes, _MAX_BUILDS):  # It grows meanwhile.
        hyperparameters = with_values(oracle.get_space(), probe)
        if any(hyperparameters.values.items() <= values.items() for values in built):
            continue
        try:
            hypermodel.build(hyperparameters)
        except Exception:
            if not probe:  # Other values may well make no model. A trial will tell.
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
    return map(_values_satisfying, hyperparameters.inactive_scopes)


def _probes_for(each: Any) -> Iterator[_Values]:
    if isinstance(each, kinds.Float):
        return
    first = islice(each.values, _MAX_COUNT + 1)
    values = [v for v in first if isinstance(v, str) or _is_count(v)]
    if isinstance(each, kinds.Int) and len(values) > _FEW:
        values = [min(values), max(values)]
    for value in values:
        yield _values_satisfying(each.conditions) | {each.name: value}


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value <= _MAX_COUNT


def _values_satisfying(conditions: list[Any]) -> _Values:
    return {condition.name: condition.values[0] for condition in conditions}
