"""Answers `tunery stop`, `tunery add` and the dashboard's buttons for a running Optuna study."""

from collections.abc import Callable, Mapping

import optuna
from optuna.trial import TrialState

from tunery.model.errors import InputError, unknown
from tunery.optuna._values import trials_of, value_within


class StudySteering:
    """The changes that another process can make to a study, in the form of a sweep's `Steering`.

    Args:
        study: The study.
        record: Records the trial that has this number, and returns its id.
        stops: A function for each running call of `optimize`, which makes it start no more trials.
    """

    def __init__(
        self, study: optuna.Study, record: Callable[[int], int], stops: list[Callable[[], None]]
    ) -> None:
        self._study = study
        self._record = record
        self._stops = stops

    def add_trial(self, config: Mapping[str, object], name: str | None = None) -> int:
        """Queue a trial, as `enqueue_trial` does. A bad value would raise in the objective."""
        if not isinstance(config, Mapping):
            raise InputError(f"a config is a dict of parameters, not a {type(config).__name__}.")
        trials, params = trials_of(self._study), {}
        known = {key: each for trial in trials for key, each in trial.distributions.items()}
        for key, value in config.items():
            if key not in known:
                raise InputError(unknown("parameter", key, known))
            if not (values := value_within(known[key], value)):
                raise InputError(f"{value!r} is not in {known[key]}. Give a value that is.", (key,))
            params[key] = values[0]
        waiting = optuna.create_trial(
            state=TrialState.WAITING,
            system_attrs={"fixed_params": params},
            user_attrs={"name": name} if name else {},
        )
        storage = self._study._storage
        trial_id = storage.create_new_trial(self._study._study_id, waiting)
        return self._record(storage.get_trial_number_from_id(trial_id))

    def stop(self) -> None:
        if not self._stops:
            raise InputError("this study's program asks for each trial itself. End that program.")
        for stop in list(self._stops):
            stop()

    def stop_trial(self, id: int) -> None:
        raise InputError("only the pruner of an Optuna study can stop one of its trials.")

    def update(self, *changes: object) -> None:
        raise InputError("an Optuna program sets its own trials, workers and space. Edit it.")
