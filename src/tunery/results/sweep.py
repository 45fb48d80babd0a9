"""`tn.Sweep`: the results of a sweep, and the methods that steer it.

A `Sweep` reads from a `SweepSource`, and passes waiting and steering on to a `SweepControl`.
"""

import os
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from tunery.analysis.confirmation import Confirmation, confirmation_of
from tunery.analysis.history import schedule_of
from tunery.analysis.outcomes import best_trial, pareto_trials
from tunery.engine.status import reason_of
from tunery.model.errors import InputError
from tunery.model.gc_pause import gc_paused
from tunery.model.values import revive
from tunery.results.trial import (
    SweepSource,
    Trial,
    data_frame,
    objects_of,
    table_of,
    trial_from_state,
)

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from tunery.analysis.explanation import Explanation


class SweepControl(Protocol):
    """The object that waits for a sweep and steers it, on behalf of a `Sweep`."""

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

    def update(
        self, trials: int | None, workers: int | None, space: Mapping[str, Any] | None
    ) -> None:
        """Change the number of trials or workers, or the space. None leaves one as it is."""


class Sweep:
    """A sweep's trials and results, and the means to steer it while it runs.

    You get one from `tn.run`, `tn.start`, `tn.load`, `tn.simulate` or `Oracle.sweep`. Don't create
    one yourself. While the sweep runs, every read returns its latest results.

    Only a sweep from `tn.start` can be steered with `add_trial`, `stop_trial`, `update` and `stop`.
    You can also `wait` for that sweep, or `await` it.

    Example:
        ```python
        import tunery as tn

        space = {"x": tn.Float(-10, 10), "y": tn.Float(-1, 1)}
        sweep = tn.run(lambda c: c["x"] ** 2 + c["y"] ** 2, space, minimize="loss", trials=20)
        print(sweep.best.config, sweep.best.score)
        print(sweep.importance())
        for trial in sweep.trials:
            print(trial.id, trial.status, trial.score)
        ```
    """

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
        """The sweep's folder, or None for a simulation that was given no `path`."""
        return self._source.folder

    @property
    def is_chief(self) -> bool:
        """True if this process runs the sweep. Among the jobs of a launch, only the first does."""
        return self._is_chief

    @property
    def trials(self) -> list[Trial]:
        """All the trials, in order of id. Ids begin at 1, so trial 1 is `trials[0]`."""
        with self._source.reading() as sweep_state:
            if (version := (sweep_state.size, self._source.is_live)) != self._trials_version:
                with gc_paused():
                    self._trials = [
                        trial_from_state(trial, sweep_state, self._source)
                        for trial in sweep_state.trials
                    ]
                self._trials_version = version
            return list(self._trials)

    @property
    def best(self) -> Trial | None:
        """The completed trial with the best score, or None if no trial has a score.

        There are some special cases:

        - If no trial has completed, it is the best of those that went furthest.
        - If that trial's training collapsed or stalled, a better unfinished trial may replace it.
        - Under `score="best"`, unfinished trials compete too.
        - Under `repeats`, it is the best config's first full run. Its `score` and `scores` are the
          means over that config's runs.
        - After a confirmation, it is the run that has the winner's model. Its `score` is what the
          config is worth by its fresh runs. `trials` has that run with its own score.
        """
        with self._source.reading() as sweep_state:
            best = best_trial(sweep_state.trials, sweep_state.spec)
            return trial_from_state(best, sweep_state, self._source) if best else None

    @property
    def confirmation(self) -> Confirmation | None:
        """The result of `confirm`, or None if no config has been run on fresh seeds.

        It has the `winner`, its `score` and `interval`, and all the `finalists`. Each of those says
        whether it `is_beaten` by the winner beyond what chance explains.
        """
        with self._source.reading() as sweep_state:
            found = confirmation_of(sweep_state.trials, sweep_state.spec)
            objects = objects_of(sweep_state, self._source)
        return found and found.with_configs(lambda config: revive(config, objects))

    @property
    def pareto(self) -> list[Trial]:
        """The Pareto front: the trials that no other trial beats on every objective.

        They are in order of the first objective. They are chosen among the same trials as `best`,
        and under `repeats` in the same way.
        """
        with self._source.reading() as sweep_state:
            front = pareto_trials(sweep_state.trials, sweep_state.spec)
            return [trial_from_state(trial, sweep_state, self._source) for trial in front]

    @property
    def reason(self) -> str | None:
        """The reason why the sweep ended, or None while it runs."""
        with self._source.reading() as sweep_state:
            return reason_of(sweep_state, self._source.is_live)

    def importance(self) -> dict[str, float]:
        """Estimate how much each parameter affects the score.

        Returns:
            Each parameter's share by dotted name, largest first. The shares sum to 1, and are rough
            with fewer than about 50 trials. The dict is empty if fewer than four trials have a
            score, or if all scores are equal.
        """
        from tunery.analysis.importance import importance_of

        with self._source.reading() as sweep_state:
            return importance_of(sweep_state.trials, sweep_state.spec)

    def explain(self) -> "Explanation":
        """Say what the sweep found, how sure that is, and what to try next.

        Returns:
            The findings. Print them to read them as text.
        """
        from tunery.analysis.explanation import explain

        with self._source.reading() as sweep_state:
            return explain(sweep_state, self._source.reports)

    def export(self, folder: str | os.PathLike[str], *, trial: int | None = None) -> Path:
        """Write a trial's config, command, checkpoint and files to a folder that stands alone.

        Args:
            folder: Where to write them. It must be new or empty.
            trial: The trial's id. By default it is the best trial.

        Returns:
            The folder.

        Raises:
            TuneryError: There is no such trial, or the folder already has files.
        """
        from tunery.results.export import export

        return export(self._source, Path(folder), trial)

    def plot_history(self) -> "Figure":
        """Plot each trial's score and the best so far. All the plots need matplotlib."""
        from tunery.results.plots import plot_history

        return plot_history(self._source)

    def plot_curves(
        self, metric: str | None = None, *, trials: Sequence[int] | None = None
    ) -> "Figure":
        """Plot a metric against the step, with one line for each trial.

        Args:
            metric: The metric's name. By default it is the first objective.
            trials: The ids of the trials to show. By default Tunery chooses them.
        """
        from tunery.results.plots import plot_curves

        return plot_curves(self._source, metric, trials)

    def plot_importance(self) -> "Figure":
        """Plot how much each parameter affects the score."""
        from tunery.results.plots import plot_importance

        return plot_importance(self._source)

    def plot_parameters(self, names: Sequence[str] | None = None) -> "Figure":
        """Plot the score against each parameter.

        Args:
            names: The dotted names of the parameters to show. By default it shows all of them.
        """
        from tunery.results.plots import plot_parameters

        return plot_parameters(self._source, names)

    def schedule(self) -> list[dict[str, Any]]:
        """Return the configs that led to the best trial under population based training.

        Returns:
            A list of `{"step", "config"}` dicts. Each config applies after its step. The `replay`
            scheduler trains a new trial on such a schedule.
        """
        with self._source.reading() as sweep_state:
            best = best_trial(sweep_state.trials, sweep_state.spec)
            entries = schedule_of(best, sweep_state.trials) if best else []
            entries = sweep_state.spec.scheduler.arguments.get("schedule", entries)
            objects = objects_of(sweep_state, self._source)
        return [{**entry, "config": revive(entry["config"], objects)} for entry in entries]

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the trials as a pandas table, with one row for each.

        The columns are `id`, `status`, `score`, `step`, `reason`, `parent` and `attempts`. There is
        also one for each parameter and each metric, such as `config.lr` and `metrics.loss`.

        Raises:
            TuneryError: pandas is not installed.
        """
        return data_frame(table_of(self.trials, self._source))

    def wait(self) -> "Sweep":
        """Show progress until the sweep ends, and then return this sweep.

        Raises:
            TuneryError: Every trial failed, or the sweep could not continue. It is also raised for
                a sweep from `tn.load` that is still running.
            KeyboardInterrupt: You pressed Ctrl-C. The running trials have saved.
        """
        self._control.wait()
        return self

    def stop(self) -> None:
        """End the sweep, and return once its running trials have saved.

        To resume the sweep, run it again with the same `path`.
        """
        self._control.stop()

    def add_trial(self, config: Mapping[str, Any]) -> Trial:
        """Queue a config to run next, even if it has run before.

        Args:
            config: Parameter values by name. Tunery draws the ones that you leave out.

        Returns:
            The new trial.

        Raises:
            TuneryError: The config does not fit the space, or the sweep has ended or is read-only.
        """
        trial_id = self._control.add_trial(config)
        with self._source.reading() as sweep_state:
            return trial_from_state(sweep_state.trial(trial_id), sweep_state, self._source)

    def stop_trial(self, id: int) -> None:
        """Ask a trial to stop. It ends as `stopped`, at its next report or within a few seconds.

        Args:
            id: The trial's id.

        Raises:
            TuneryError: There is no such trial, or the sweep has ended or is read-only.
        """
        self._control.stop_trial(id)

    def update(
        self,
        *,
        trials: int | None = None,
        workers: int | None = None,
        space: Mapping[str, Any] | None = None,
    ) -> None:
        """Change the number of trials or workers, or the space, while the sweep runs.

        Args:
            trials: The new number of trials in the whole sweep. It can only be raised.
            workers: The new number of trials that run at once.
            space: The parameters to change or to add, such as `{"lr": tn.Float(0.1, 1)}`. The
                others stay as they are, and the searcher keeps what it has learned.

        Raises:
            TuneryError: A value is not allowed, or the sweep has ended or is read-only.
        """
        self._control.update(trials, workers, space)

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
            location = short_path(self.path) if self.path else None
            return sweep_html(sweep_state, location, self._source.is_live)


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

    def update(
        self, trials: int | None, workers: int | None, space: Mapping[str, Any] | None
    ) -> None:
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
