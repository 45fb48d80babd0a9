"""A sweep, as users see it."""

from collections.abc import Generator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from tunery.analysis.history import schedule_of
from tunery.analysis.outcomes import best_trial, pareto_trials
from tunery.engine.status import reason_of
from tunery.model.errors import InputError
from tunery.model.gc_pause import gc_paused
from tunery.model.values import revive
from tunery.results.trial import SweepSource, Trial, data_frame, table_of, trial_from_state

if TYPE_CHECKING:
    import pandas


class SweepControl(Protocol):
    """Waits for a sweep and steers it, on behalf of a `Sweep`."""

    def wait(self) -> None:
        """Block until the sweep has ended. Raise if it failed or was interrupted."""

    async def wait_async(self) -> None:
        """Wait as `wait` does, without blocking the event loop."""

    def stop(self) -> None:
        """End the sweep, and return once its running trials have saved."""

    def add_trial(self, config: Mapping[str, Any]) -> int:
        """Queue a config to run next, and return the new trial's id."""

    def stop_trial(self, id: int) -> None:
        """Ask a trial to stop."""

    def update(self, trials: int | None, workers: int | None) -> None:
        """Change the number of trials or workers. None leaves one as it is."""


class ReadOnlyControl:
    """The control of a sweep that can't be steered from here.

    Args:
        source: The sweep's data. Waiting is allowed only if it says that the sweep has ended.
        message: The error's text, if the usual one doesn't fit.
    """

    def __init__(self, source: SweepSource, message: str | None = None) -> None:
        self._source = source
        self._message = message

    def wait(self) -> None:
        if self._is_live():
            self._refuse()

    async def wait_async(self) -> None:
        if self._is_live():
            self._refuse()

    def stop(self) -> None:
        self._refuse()

    def add_trial(self, config: Mapping[str, Any]) -> int:
        self._refuse()

    def stop_trial(self, id: int) -> None:
        self._refuse()

    def update(self, trials: int | None, workers: int | None) -> None:
        self._refuse()

    def _is_live(self) -> bool:
        with self._source.reading():  # Reading brings `is_live` up to date.
            return self._source.is_live

    def _refuse(self) -> NoReturn:
        if self._message:
            raise InputError(self._message)
        if not self._is_live():
            raise InputError("this sweep has ended, and is read-only. Run it again to go on.")
        raise InputError(
            "this sweep is read-only. Only the one that tn.start returns can be steered or "
            "waited for."
        )


class Sweep:
    """What `tn.run`, `tn.start` and `tn.load` return. While the sweep runs, it stays current."""

    def __init__(
        self, source: SweepSource, control: SweepControl | None = None, is_chief: bool = True
    ) -> None:
        self._is_chief = is_chief
        self._source = source
        self._control = control or ReadOnlyControl(source)
        self._trials: list[Trial] = []
        self._trials_version: tuple[int, bool] | None = None

    @property
    def path(self) -> Path | None:
        """The sweep's folder. Only a simulation may have none."""
        return self._source.folder

    @property
    def is_chief(self) -> bool:
        """Whether this process is the one that runs it. Of a launch's jobs, only the first is."""
        return self._is_chief

    @property
    def trials(self) -> list[Trial]:
        """In order of id. Ids begin at 1, so trial 1 is `trials[0]`."""
        with self._source.reading() as sweep_state:
            if (version := (sweep_state.size, self._source.is_live)) != self._trials_version:
                with gc_paused():
                    self._trials = [
                        trial_from_state(each, sweep_state, self._source)
                        for each in sweep_state.trials
                    ]
                self._trials_version = version
            return list(self._trials)

    @property
    def best(self) -> Trial | None:
        """The best completed trial, or else the best of those that went furthest.

        One that has collapsed gives way to a better one, even if that is unfinished.

        Under `score="best"` unfinished trials compete too. None if no trial has a score. Under
        `repeats` it is the best config's first full run, with its means as `score` and `scores`.
        """
        with self._source.reading() as sweep_state:
            best = best_trial(sweep_state.trials, sweep_state.spec)
            return trial_from_state(best, sweep_state, self._source) if best else None

    @property
    def pareto(self) -> list[Trial]:
        """The trials that no other beats on every objective, in order of the first objective.

        They are chosen among the same trials as `best`, and under `repeats` in the same way.
        """
        with self._source.reading() as sweep_state:
            front = pareto_trials(sweep_state.trials, sweep_state.spec)
            return [trial_from_state(trial, sweep_state, self._source) for trial in front]

    @property
    def reason(self) -> str | None:
        """Why the sweep ended, or None while it runs."""
        with self._source.reading() as sweep_state:
            return reason_of(sweep_state, self._source.is_live)

    def importance(self) -> dict[str, float]:
        """Each parameter's share in the differences between scores, largest first.

        The shares sum to 1. It is empty if too few trials have a score.
        """
        from tunery.analysis.importance import importance_of

        with self._source.reading() as sweep_state:
            return importance_of(sweep_state.trials, sweep_state.spec)

    def schedule(self) -> list[dict[str, Any]]:
        """The configs that led to the best trial under PBT, as `{"step", "config"}` entries.

        Each holds after its step. The `replay` scheduler trains a fresh trial on them.
        """
        with self._source.reading() as sweep_state:
            best = best_trial(sweep_state.trials, sweep_state.spec)
            entries = schedule_of(best, sweep_state.trials) if best else []
            entries = sweep_state.spec.scheduler.arguments.get("schedule", entries)
        return [revive(entry, self._source.objects) for entry in entries]

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each trial, with columns such as `score`, `config.lr` and `metrics.loss`."""
        return data_frame(table_of(self.trials, self._source))

    def wait(self) -> "Sweep":
        """Shows progress until the sweep ends, and raises as `tn.run` would."""
        self._control.wait()
        return self

    def stop(self) -> None:
        """Ends the sweep once its running trials have saved. Running it again goes on."""
        self._control.stop()

    def add_trial(self, config: Mapping[str, Any]) -> Trial:
        """Runs this config next, even if it has run before. Parameters left out are drawn."""
        trial_id = self._control.add_trial(config)
        with self._source.reading() as sweep_state:
            return trial_from_state(sweep_state.trial(trial_id), sweep_state, self._source)

    def stop_trial(self, id: int) -> None:
        """Has a trial end as `stopped`, at its next report or within a few seconds."""
        self._control.stop_trial(id)

    def update(self, *, trials: int | None = None, workers: int | None = None) -> None:
        """Raises the budget, or changes how many trials run at once."""
        self._control.update(trials, workers)

    def __await__(self) -> Generator[Any, None, "Sweep"]:
        yield from self._control.wait_async().__await__()
        return self

    def __repr__(self) -> str:
        with self._source.reading() as sweep_state:
            best = best_trial(sweep_state.trials, sweep_state.spec)
            score = f", best score {best.score:.6g} in trial {best.id}" if best else ""
            return f"<Sweep at {self.path}: {len(sweep_state.trials)} trials{score}>"

    def _repr_html_(self) -> str:
        from tunery.display.notebook import sweep_html
        from tunery.display.text import short_path

        with self._source.reading() as sweep_state:
            place = short_path(self.path) if self.path else None
            return sweep_html(sweep_state, place, self._source.is_live)
