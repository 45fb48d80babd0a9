"""`tn.Trial`, and the conversion of trials to JSON and to tables.

It also defines `SweepSource`, from which a `Trial` or a `Sweep` reads its data.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from tunery.analysis.history import curve_of, history_of
from tunery.engine.status import status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.choices import from_literals
from tunery.model.errors import TuneryError, UnknownTrialError, not_installed
from tunery.model.facts import Origin, Reported, Status
from tunery.model.hints import GIVEN
from tunery.model.trials import ENDED, OUTSIDE_CHECKPOINT, TrialState
from tunery.model.units import counted
from tunery.model.values import config_key, copied, flatten, revive
from tunery.record.reader import find_sweep
from tunery.results.folder_source import FolderSource
from tunery.results.trial_files import TrialFiles
from tunery.storage.saved_state import has_state, read_state

if TYPE_CHECKING:
    import pandas

_JSON_FIELDS = [
    "id",
    "status",
    "config",
    "metrics",
    "score",
    "step",
    "reason",
    "parent",
    "attempts",
    "origin",
    "source",
]
_TABLE_FIELDS = ("id", "status", "score", "step", "reason", "parent", "attempts")

Columns = dict[str, list[Any]]
"""A table, as the cells of each column by the column's name."""


class SweepSource(Protocol):
    """Where a sweep's state comes from: its controller, its folder, or a mirror of the folder."""

    @property
    def folder(self) -> Path | None:
        """The sweep's folder on this machine, or None if it has none."""

    @property
    def objects(self) -> Mapping[str, object]:
        """The Python objects in the space, by the names that stand for them in recorded configs."""

    @property
    def is_live(self) -> bool:
        """True while a controller is running the sweep."""

    @property
    def now(self) -> float:
        """The time on the sweep's clock, in seconds."""

    def reading(self) -> AbstractContextManager[SweepState]:
        """Give the latest state to a `with` block. The state does not change within the block."""

    def reports(self, trial: int) -> list[Reported]:
        """Return all of a trial's recorded reports, which the state does not hold."""


@dataclass(frozen=True)
class Trial:
    """One trial of a sweep: its config, its results and its checkpoint.

    You get trials from `Sweep.trials`, `Sweep.best` or `Oracle.ask`. Don't create one yourself. A
    `Trial` is a snapshot, so read it from the sweep again to see later progress.

    Attributes:
        id: The trial's number. The first trial is 1.
        status: One of `pending`, `running`, `paused`, `completed`, `stopped` and `failed`.
        config: The parameter values by name.
        metrics: The latest value of each metric.
        score: The value of the first objective that the trial is judged by, or None if it has none.
            The sweep's `score` option says which value that is.
        scores: The score on each objective, by metric name. The first is `score`.
        step: The step that the trial has reached.
        reason: Why the trial has its status.
        parent: Under population based training, the id of the trial whose checkpoint it started
            from. A longer run that continues a trial has one too. Otherwise None.
        origin: Where its config came from, such as `search` or `initial`. It is `confirm` for a
            fresh run of a finalist, and `longer` for a run with a raised `max_steps`.
        source: For those two kinds of run, the id of the trial whose config it trains.
        attempts: How many times the trial has been started, including retries and resumes.
        notes: The values that `tn.note` attached.
        checkpoint_step: The step that the kept checkpoint is from, or None if there is none.
        max_steps: The steps of the trial's full training, or None if the sweep sets none.

    Example:
        ```python
        import tunery as tn

        trial = tn.load("runs/line").best
        print(trial.config, trial.score)
        losses = [entry["metrics"]["loss"] for entry in trial.history]
        state = trial.restore()  # What the trial passed to tn.report as `state`.
        ```
    """

    id: int
    status: Status
    config: dict[str, Any]
    metrics: dict[str, Any]
    score: float | None
    scores: dict[str, float | None] = field(repr=False)
    step: int | float
    reason: str = field(repr=False)
    parent: int | None = field(repr=False)
    origin: Origin = field(repr=False)
    source: int | None = field(repr=False)
    attempts: int = field(repr=False)
    notes: dict[str, Any] = field(repr=False)
    checkpoint_step: int | float | None = field(repr=False)
    max_steps: int | None = field(repr=False)
    _checkpoint: str | None = field(repr=False)
    _source: SweepSource = field(repr=False, compare=False)

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the kept checkpoint, or None.

        `checkpoint_step` says which step it is from. That of an imported trial is wherever
        the other tool left it.
        """
        if self.origin == "imported" and self._checkpoint is None:
            return (
                Path(path) if isinstance(path := self.notes.get(OUTSIDE_CHECKPOINT), str) else None
            )
        if self._checkpoint is None or self._source.folder is None:
            return None
        if isinstance(self._source, FolderSource):
            self._source.fetch(self._checkpoint)
        return self._source.folder / self._checkpoint

    @property
    def dir(self) -> Path | None:
        """The trial's own folder, with the files that it wrote there, or None if it has none.

        It is what the trial knew as `tn.trial().dir` or `{trial.dir}`. If the files are only in
        `storage`, this downloads them to a temporary folder, which lasts until the program ends or
        drops the sweep.
        """
        files = files_of(self._source)
        return files.work(self.id, self.attempts, self._source) if files else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """A list with one `{"step", "time", "metrics"}` dict for each step.

        `time` is the sweep's running time in seconds.
        """
        with self._source.reading() as sweep_state:
            state = replace(sweep_state.trial(self.id))
        return history_of(state, self._source.reports(self.id))

    def restore(self) -> Any:
        """Load the `state` that the trial saved with `tn.report`.

        This unpickles a file, which can run code. Restore only from a sweep that you trust.

        Returns:
            The saved state, or None if the trial has no checkpoint or saved no `state`.

        Raises:
            TuneryError: The checkpoint has been removed, or holds an object whose class can't be
                imported.
        """
        folder = self._source.folder
        if self._checkpoint is None or (kept := self.checkpoint) is None or folder is None:
            return None
        with self._source.reading() as sweep_state:
            home, stored = sweep_state.spec.target.home, sweep_state.spec.storage
            sweep = sweep_state.sweep
        path = kept.relative_to(folder)
        checkpoint = find_sweep(folder, sweep) / path
        with ExitStack() as cleanup:
            if stored and not checkpoint.exists():
                from tunery.storage.stored_checkpoints import temporary_copy

                checkpoint = cleanup.enter_context(temporary_copy(stored, sweep, path.as_posix()))
            if not checkpoint.exists():
                raise TuneryError(
                    f"trial {self.id}'s checkpoint, {checkpoint}, has been removed. If the sweep "
                    "has gone on since, read the trial again. Otherwise put the folder back, or "
                    "train its config anew."
                )
            import_paths = [os.path.normpath(folder / home)] if home else []
            return self._read_state(checkpoint, import_paths) if has_state(checkpoint) else None

    def _repr_html_(self) -> str:
        from tunery.display.notebook import trial_html

        with self._source.reading() as sweep_state:
            values = flatten(sweep_state.trial(self.id).config, sweep_state.paths)
        metric = next(iter(self.scores), "")
        reason = f": {self.reason}" if self.reason else ""
        sections = {"Config": values, "Metrics": self.metrics, "Notes": self.notes}
        curve = list(curve_of(self.history, metric).items())
        return trial_html(f"Trial {self.id}, {self.status}{reason}", sections, metric, curve)

    def _read_state(self, checkpoint: Path, import_paths: list[str]) -> Any:
        """Unpickle the state, with `import_paths` on `sys.path` so that its classes are found."""
        sys.path += import_paths
        try:
            return read_state(checkpoint)
        except (AttributeError, ImportError) as error:
            raise TuneryError(
                f"trial {self.id} saved an object whose class can't be found here ({error}). "
                "Define or import that class first, as the script that ran the sweep did."
            ) from error
        finally:
            for entry in import_paths:
                sys.path.remove(entry)


def files_of(source: SweepSource) -> TrialFiles | None:
    """Return the files of the sweep's trials, or None if it has no folder."""
    if source.folder is None:
        return None
    mirror = source.trial_storage if isinstance(source, FolderSource) else None
    with source.reading() as sweep_state:
        return TrialFiles(source.folder, sweep_state, mirror)


def confirmed_as_json(trial: TrialState, sweep_state: SweepState) -> dict[str, Any] | None:
    """Return what the fresh runs of the trial's config showed, or None if it has no such mean.

    For the winner, `score` and `interval` are corrected for its having been chosen.
    """
    if not any(each.origin == "confirm" for each in sweep_state.trials):
        return None
    from tunery.analysis.confirmation import confirmation_of

    found = confirmation_of(sweep_state.trials, sweep_state.spec)
    key = config_key(trial.config)
    finalist = (
        next((f for f in found.finalists if config_key(f.config) == key), None) if found else None
    )
    if found is None or finalist is None or finalist.mean is None:
        return None
    is_winner = finalist is found.winner
    runs = zip(finalist.runs, finalist.seeds, finalist.scores, strict=True)
    return {
        "score": found.score if is_winner else finalist.mean,
        "interval": found.interval if is_winner else finalist.interval,
        "confidence": found.confidence,
        "mean": finalist.mean,
        "is_winner": is_winner,
        "is_complete": found.is_complete,
        "max_steps": found.max_steps,
        "runs": [{"trial": id, "seed": seed, "score": score} for id, seed, score in runs],
    }


def confirmed_text(confirmed: Mapping[str, Any]) -> str:
    """Return what `confirmed_as_json` gives as a phrase."""
    text = f"{confirmed['score']:.6g}"
    if interval := confirmed["interval"]:
        text += f" ({confirmed['confidence']:.0%} interval {interval[0]:.6g} to {interval[1]:.6g})"
    text += f", from {counted(len(confirmed['runs']), 'fresh run')}"
    text += f" of {counted(steps, 'step')}" if (steps := confirmed["max_steps"]) else ""
    if f"{confirmed['mean']:.6g}" != f"{confirmed['score']:.6g}":
        text += f" with mean {confirmed['mean']:.6g}, corrected for the choice among finalists"
    return text if confirmed["is_complete"] else f"{text}; confirming is unfinished"


def trial_as_json(trial: Trial) -> dict[str, Any]:
    """Return the trial in the form that the command line and the REST API show."""
    return {name: getattr(trial, name) for name in _JSON_FIELDS}


def read_trial(source: SweepSource, trial_id: int) -> Trial:
    """Return the trial with this id, or raise `UnknownTrialError`."""
    with source.reading() as sweep_state:
        if not 1 <= trial_id <= len(sweep_state.trials):
            raise UnknownTrialError.among(trial_id, len(sweep_state.trials))
        return trial_from_state(sweep_state.trial(trial_id), sweep_state, source)


def objects_of(sweep_state: SweepState, source: SweepSource) -> Mapping[str, object]:
    """Return the user's own values, for `revive`. The record has enough to rebuild some."""
    if not sweep_state.literals:
        return source.objects
    return {**from_literals(sweep_state.literals), **source.objects}


def trial_from_state(state: TrialState, sweep_state: SweepState, source: SweepSource) -> Trial:
    """Build a `Trial` snapshot from the engine's state. Call it within `source.reading()`."""
    status, reason = status_of(state, sweep_state, source.is_live)
    given = state.hints.get(GIVEN, {}) if state.status not in ENDED else {}
    return Trial(
        id=state.id,
        status=status,
        config=revive(given | state.config, objects_of(sweep_state, source)),
        metrics=copied(state.metrics),
        score=state.score,
        scores={
            o.metric: s for o, s in zip(sweep_state.spec.objectives, state.scores, strict=False)
        },
        step=state.step,
        reason=reason,
        parent=state.parent,
        origin=state.origin,
        source=state.source,
        attempts=state.attempts,
        notes=copied(state.notes),
        checkpoint_step=state.checkpoint.step if state.checkpoint else None,
        max_steps=state.max_steps,
        _checkpoint=state.checkpoint.path if state.checkpoint else None,
        _source=source,
    )


def table_of(trials: Sequence[Trial], source: SweepSource) -> Columns:
    """Return the trials as a table, with None in the empty cells.

    Every parameter has a column, even one that was never active.
    """
    with source.reading() as sweep_state:
        paths = list(sweep_state.paths)
        objectives = [objective.metric for objective in sweep_state.spec.objectives]
        has_reruns = any(trial.source for trial in sweep_state.trials)
    fields = (*_TABLE_FIELDS, "origin", "source") if has_reruns else _TABLE_FIELDS
    configs = [flatten(trial.config, paths) for trial in trials]
    metrics = dict.fromkeys(name for trial in trials for name in trial.metrics)
    columns = {name: [getattr(trial, name) for trial in trials] for name in fields}
    # Under `score: best` or `mean`, these are not the latest metrics.
    for name in objectives if len(objectives) > 1 else ():
        columns[f"scores.{name}"] = [trial.scores.get(name) for trial in trials]
    for name in map(".".join, paths):
        columns[f"config.{name}"] = [config.get(name) for config in configs]
    for name in metrics:
        columns[f"metrics.{name}"] = [trial.metrics.get(name) for trial in trials]
    return columns


def data_frame(columns: Columns) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise not_installed("pandas", "pandas") from None
    return pandas.DataFrame(
        {name: pandas.Series(cells, dtype=_dtype(name, cells)) for name, cells in columns.items()}
    )


def _dtype(name: str, cells: list[Any]) -> str | None:
    """Choose a column's pandas type, or return None to let pandas choose.

    By itself, pandas would turn a parameter's 3 into 3.0 in any column that has an empty cell.
    """
    if name == "score" or name.startswith("scores."):
        return "float64"
    if name in ("parent", "source"):
        return "Int64"
    if name.startswith("config.") and set(map(type, cells)) == {int, type(None)}:
        return "Int64" if all(cell is None or cell < 2**63 for cell in cells) else "object"
    if name.startswith("config.") and {int, float} <= set(map(type, cells)):
        return "object"
    return None
