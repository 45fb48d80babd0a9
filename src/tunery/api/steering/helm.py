"""The changes that a user can make to a live sweep. Any thread may make them."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tunery.engine.engine import SAVE_GRACE, Engine
from tunery.model.decisions import Stop
from tunery.model.errors import InputError, UnknownTrialError
from tunery.model.facts import Amended, Closed
from tunery.model.options import Options
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.values import Config

if TYPE_CHECKING:
    from tunery.api.plan import Plan

_LONGEST_NAME = 200


class Helm:
    """`commit` calls a change in the controller's turn, and returns once that is durable."""

    def __init__(
        self, plan: "Plan", engine: Engine, commit: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._plan = plan
        self._engine = engine
        self._sweep_state = engine.sweep_state
        self._commit = commit
        self._adding = threading.Lock()

    def add_trial(self, config: Mapping[str, object], name: str | None = None) -> int:
        if name is not None and not (name.isprintable() and len(name) <= _LONGEST_NAME):
            raise InputError(f"must be one line of up to {_LONGEST_NAME} characters.", ("name",))

        def add(whole: Config) -> int:
            trial = self._engine.add_trial(whole)
            if name:
                self._engine.note(trial, {"name": Redactor(secrets_in(os.environ)).text(name)})
            return trial.id

        # The draw depends on how many were added before, so calls take turns.
        with self._adding:
            whole = self.completed(config, self._sweep_state.added)
            trial_id: int = self._commit(lambda: add(whole))
        return trial_id

    def completed(self, config: Mapping[str, object], added_before: int) -> Config:
        """With the parameters that it leaves out drawn, the same whenever this is asked."""
        if not isinstance(config, Mapping):
            raise InputError(f"a config is a dict of parameters, not a {type(config).__name__}.")
        return self._plan.complete(config, self._sweep_state.spec.seed, f"added {added_before}")

    def stop_trial(self, id: int) -> None:
        if type(id) is not int or not 1 <= id <= len(self._sweep_state.trials):
            raise UnknownTrialError.among(id, len(self._sweep_state.trials))
        self._commit(lambda: self._engine.stop_trial(Stop(id, "stopped by the user")))

    def stop(self) -> None:
        """It doesn't wait for the running trials to save."""
        closing = Closed("the sweep was stopped by the user", "stopped")
        self._commit(lambda: self._engine.wind_down(closing, SAVE_GRACE))

    def update(self, trials: int | None = None, workers: int | None = None) -> None:
        given = {"trials": trials, "workers": workers}
        checked = Options.parse({name: value for name, value in given.items() if value is not None})
        if trials is None and workers is None:
            raise InputError("there is nothing to change. Give `trials`, `workers` or both.")
        if checked.trials:
            self._check_budget(checked.trials)

        def amend() -> None:
            spec = self._sweep_state.spec
            budget = checked.trials or spec.trials
            self._engine.amend(
                Amended(budget, self._plan.expected(budget), checked.workers or spec.workers)
            )

        self._commit(amend)

    def _check_budget(self, trials: int) -> None:
        spec = self._sweep_state.spec
        if self._plan.is_population:
            cause = "it is the size of the population, which can't change while it trains."
        elif spec.trials is None:
            cause = "this sweep has no such budget: it runs to its timeout or its grid's end."
        elif trials < spec.trials:
            cause = f"it is {spec.trials}, and can only be raised. To end early, stop the sweep."
        elif trials % spec.repeats:
            cause = f"it counts runs, so give a multiple of `repeats`, which is {spec.repeats}."
        else:
            return
        raise InputError(cause, ("trials",))
