"""A sweep that the chief had seen to its end before it was started again."""

from collections.abc import Generator, Mapping
from typing import Any

from tunery.api.clones.part import Part
from tunery.api.plan import Plan
from tunery.api.sweep import Sweep
from tunery.api.trial import Trial
from tunery.api.verdict import raise_if_failed


class PastSweep(Sweep):
    """The script steers it as it did before, and all that has been done already."""

    def __init__(self, part: Part, plan: Plan) -> None:
        part.await_chief()
        super().__init__(part.read(plan.space.objects))
        with self._source.reading() as sweep_state:
            self._added = iter(
                [trial.id for trial in sweep_state.trials if trial.origin == "added"]
            )

    def wait(self) -> Sweep:
        raise_if_failed(self._source)
        return self

    def stop(self) -> None:
        pass

    def add_trial(self, config: Mapping[str, Any]) -> Trial:
        trials = self.trials
        return trials[next(self._added, len(trials)) - 1]

    def stop_trial(self, id: int) -> None:
        pass

    def update(self, *, trials: int | None = None, workers: int | None = None) -> None:
        pass

    def __await__(self) -> Generator[Any, None, Sweep]:
        yield from ()
        return self.wait()
