"""Builds Ray Tune's trials from the facts of a sweep, whether it runs or has ended.

Under PBT, Tunery replaces a poor trial with a new one, where Ray changes the poor trial itself. So
one `Trial` here may stand for several of the record's, one after another.
"""

import csv
import json
import math
import pickle
from contextlib import suppress
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

from tunery.model import facts, layout
from tunery.model.spec import Objective
from tunery.model.values import Config, Json, Step, flatten
from tunery.record.folder import has_record
from tunery.record.reader import RecordReader
from tunery.tune._configs import HIDDEN, ConfigCodec, flattened, without_hidden
from tunery.tune._refusals import TuneError, UsageError
from tunery.tune.checkpoint import Checkpoint, Entry, Index
from tunery.tune.session import objects_file
from tunery.tune.trainable import ERROR_FILE

__all__ = ["Trial"]

TARGET_PREFIX = "ray.tune:"
"""How the record's name for the target of a Ray Tune program begins."""

Result = dict[str, Any]


class Trial:
    """One trial of an experiment, as results, callbacks and name creators see it."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(self, trainable_name: str, trial_id: str, config: Any, tag: str) -> None:
        self.trainable_name = trainable_name
        self.trial_id = trial_id
        self.config = config
        self.experiment_tag = tag
        self.evaluated_params: dict[str, Any] = {}
        """The values of the parameters, without the constants."""
        self.status = self.PENDING
        self.path = ""
        """The trial's folder."""
        self.results: list[Result] = []
        self.name = f"{trainable_name}_{trial_id}"
        self.recorded_config: Config = {}
        """The config as JSON, with no secrets."""
        self.recorded_id = 0
        """The id, in Tunery's record, of the trial that now stands for this one."""
        self._rows: list[tuple[dict[str, Json], Config]] = []
        """Each result as JSON, with its config."""
        self._results_at: dict[tuple[int, Step], Result] = {}
        self._error: str | None = None

    @property
    def last_result(self) -> Result:
        """The latest result. A trial that has none gives only its id and its config."""
        last = (
            self.results[-1] if self.results else {"trial_id": self.trial_id, "config": self.config}
        )
        done = {"done": True} if self.status == self.TERMINATED else {}
        return last | done | {"experiment_tag": self.experiment_tag}

    @property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        """The least, greatest, mean and last value of each metric, and its recent means."""
        values: dict[str, list[Any]] = {}
        for result in self.results:
            for name, value in flattened(result).items():
                if isinstance(value, Real) and not str(name).startswith("config/"):
                    values.setdefault(name, []).append(value)
        return {name: _analysis_of(each) for name, each in values.items()}

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The latest checkpoint, or None."""
        entries = Index.read(Path(self.path)).entries
        return Checkpoint(Path(self.path, entries[-1].name)) if entries else None

    def kept_checkpoints(self) -> list[tuple[Checkpoint, Result]]:
        """Return the checkpoints that `num_to_keep` covers, worst first, each with its result."""
        return [self._with_result(entry) for entry in Index.read(Path(self.path)).best]

    def _with_result(self, entry: Entry) -> tuple[Checkpoint, Result]:
        result = self._results_at.get((entry.trial, entry.counters.iteration), {})
        return Checkpoint(Path(self.path, entry.name)), result

    @property
    def logdir(self) -> str:
        return self.path

    local_path = logdir

    @property
    def relative_logdir(self) -> str:
        return Path(self.path).name

    @property
    def experiment_dir_name(self) -> str:
        return Path(self.path).parent.name

    @property
    def error_file(self) -> str | None:
        return None if self._error is None else str(Path(self.path, "error.txt"))

    def get_error(self) -> Exception | None:
        """Return the exception that the trial failed with, or None if it has not failed."""
        if self._error is None:
            return None
        error: Exception = TuneError(self._error)
        with suppress(Exception):  # There may be no file, and not every exception unpickles.
            error = pickle.loads(Path(self.path, ERROR_FILE).read_bytes())
            error.add_note(self._error)
        return error

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def write_files(self) -> None:
        """Write the files that Ray keeps in a trial's folder, from the record's values."""
        folder = Path(self.path)
        rows = [
            row | {"done": result["done"]}
            for (row, _), result in zip(self._rows, self.results, strict=True)
        ]
        (folder / "params.json").write_text(json.dumps(self.recorded_config, indent=2))
        with (folder / "result.json").open("w") as file:
            for row, (_, config) in zip(rows, self._rows, strict=True):
                print(json.dumps(row | {"config": config}), file=file)
        if flat := list(map(flattened, rows)):
            with (folder / "progress.csv").open("w", newline="") as file:
                table = csv.DictWriter(file, list(dict.fromkeys(k for row in flat for k in row)))
                table.writeheader()
                table.writerows(flat)
        if self._error is None:
            (folder / "error.txt").unlink(missing_ok=True)
        else:
            (folder / "error.txt").write_text(self._error)

    def __repr__(self) -> str:
        return self.name


def _analysis_of(values: list[float]) -> dict[str, float]:
    known = [value for value in values if not math.isnan(value)] or [math.nan]
    means = {"avg": values, "last-5-avg": values[-5:], "last-10-avg": values[-10:]}
    return {"max": max(known), "min": min(known), "last": values[-1]} | {
        scope: sum(part) / len(part) for scope, part in means.items()
    }


def details_of(trial: Trial) -> dict[str, Json]:
    """Return what a `Created` fact must remember of a new trial."""
    return {
        "id": trial.trial_id,
        "name": trial.name,
        "tag": trial.experiment_tag,
        "folder": Path(trial.path).name,
    }


class History:
    """The trials of the sweep in `folder`. Give it each fact, in order."""

    def __init__(self, folder: Path, codec: ConfigCodec) -> None:
        self.folder = folder
        self.trials: list[Trial] = []
        self.by_recorded_id: dict[int, Trial] = {}
        self.objective: Objective | None = None
        self._codec = codec
        self._trainable = ""
        self._paths: tuple[tuple[str, ...], ...] = ()
        self._reopened: set[int] = set()

    @classmethod
    def read(cls, folder: Path, codec: ConfigCodec) -> "History":
        """Return the history of a sweep that a Ray Tune program has run."""
        if not is_experiment(folder):
            raise UsageError(
                f"Ray itself wrote {folder}. Read it with `tunery import ray`, and give this "
                "experiment another name."
                if is_rays_own(folder)
                else f"there is no experiment in {folder}. Give its `experiment_path`."
            )
        history = cls(folder, codec)
        RecordReader(folder).replay(history.observe)
        return history

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Opened(spec=spec):
                self._trainable = spec.target.name.removeprefix(TARGET_PREFIX)
                self.objective, self._paths = spec.objective, spec.paths
            case facts.Created():
                self._create(fact)
            case facts.Closed(ending="finished" | "stopped"):
                for each in self.trials:
                    each.status = each.status if each.is_finished() else Trial.TERMINATED
            case _ if trial := self.trial_of(fact):
                self._update(trial, fact)

    def trial_of(self, fact: facts.Fact) -> Trial | None:
        """Return the trial that a fact is about. One that PBT has replaced no longer counts."""
        trial = self.by_recorded_id.get(recorded_id := getattr(fact, "trial", None) or 0)
        return trial if trial and trial.recorded_id == recorded_id else None

    def _create(self, fact: facts.Created) -> None:
        memo, config = fact.memo or {}, self._codec.decode(fact.config)
        if "replaces" in memo:
            trial = self.by_recorded_id[memo["replaces"]]
            trial.config, trial.status = config, Trial.PAUSED
        else:
            # A trial that the user adds to the live sweep has no details.
            details = memo.get(HIDDEN, {})
            tag = details.get("tag", str(len(self.trials)))
            trial = Trial(self._trainable, details.get("id", str(fact.trial)), config, tag)
            trial.name = details.get("name", trial.name)
            trial.path = str(self.folder / details.get("folder", layout.work_of(fact.trial)))
            self.trials.append(trial)
        trial.recorded_id, trial.recorded_config = fact.trial, without_hidden(fact.config)
        trial.evaluated_params = values_at(config, self._paths)
        self.by_recorded_id[fact.trial] = trial

    def _update(self, trial: Trial, fact: facts.Fact) -> None:
        match fact:
            case facts.Launched():
                trial.status, trial._error = Trial.RUNNING, None
            case facts.Reported():
                self._add_result(trial, fact)
            case facts.Halted() if fact.is_final and trial.results:
                trial.results[-1]["done"] = True
            case facts.Reopened():
                self._reopened.add(fact.trial)
                trial.status, trial._error = Trial.PENDING, None
            case facts.Ended():
                statuses = {"failed": Trial.ERROR, "paused": Trial.PAUSED, "pending": Trial.PENDING}
                trial.status = statuses.get(fact.status, Trial.TERMINATED)
                if trial.is_finished() and trial.results:
                    # A PBT child of a donor that had done all its steps never tries its config.
                    trial.config, trial.recorded_config = (
                        trial.results[-1]["config"],
                        trial._rows[-1][1],
                    )
                trial._error = fact.error or fact.reason if fact.status == "failed" else None

    def _add_result(self, trial: Trial, fact: facts.Reported) -> None:
        if fact.trial in self._reopened and fact.step == 1:  # It has started again.
            trial.results, trial._rows = [], []
        self._reopened.discard(fact.trial)
        hidden = fact.metrics.get(HIDDEN, {})
        row = {
            k: v
            for k, v in without_hidden(fact.metrics).items()
            if k not in hidden.get("nested", ())
        }
        row = row | {"done": False} | hidden.get("values", {}) | {"trial_id": trial.trial_id}
        row["date"] = f"{datetime.fromtimestamp(row.get('timestamp', 0)):%Y-%m-%d_%H-%M-%S}"
        result = row | {"config": trial.config}
        if hidden.get("has_objects"):
            with suppress(Exception):  # The record's JSON then stands in for them.
                file = objects_file(Path(trial.path), fact.trial, fact.step)
                result |= pickle.loads(file.read_bytes())
        trial.results.append(result)
        trial._rows.append((row, trial.recorded_config))
        trial._results_at[fact.trial, fact.step] = result


def values_at(config: Any, paths: tuple[tuple[str, ...], ...]) -> dict[str, Any]:
    """Return the values that a config has at these paths, by names such as `model/width`."""
    return {"/".join(path): value for path in paths for value in flatten(config, [path]).values()}


def is_rays_own(folder: Path) -> bool:
    """Return True if a real Ray has run in this folder, and Tunery has not."""
    return any(folder.glob("experiment_state-*.json")) and not is_experiment(folder)


def is_experiment(folder: Path) -> bool:
    """Return True if a Ray Tune program has run on Tunery in this folder."""
    opened = RecordReader(folder).last_opened() if has_record(folder) else None
    return opened is not None and opened.spec.target.name.startswith(TARGET_PREFIX)
