"""A sweep that the chief had begun, and not finished, before it was started again."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from tunery.api.running import Running
from tunery.api.sweep import Sweep
from tunery.api.trial import Trial
from tunery.model.configs import config_key


class RestartedSweep(Sweep):
    """The script steers it as it did before, and some of that has been done already."""

    def __init__(self, running: Running, added_before: int) -> None:
        super().__init__(running, running)
        with running.reading() as sweep_state:
            added = (trial for trial in sweep_state.trials if trial.origin == "added")
            self._added = dict(islice(enumerate(added), added_before, None))
            self._budget = sweep_state.spec.trials or 0

    def add_trial(self, config: Mapping[str, Any]) -> Trial:
        for number, trial in self._added.items():
            if config_key(self._own().helm.completed(config, number)) == config_key(trial.config):
                del self._added[number]
                return self.trials[trial.id - 1]
        return super().add_trial(config)

    def update(self, *, trials: int | None = None, workers: int | None = None) -> None:
        if not (isinstance(trials, int) and trials < self._budget):
            super().update(trials=trials, workers=workers)
        elif workers is not None:
            super().update(workers=workers)
