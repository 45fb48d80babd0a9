"""Reads the result folder of a real Ray Tune, for `tunery import ray`.

Only JSON and text are read. The folder also holds pickles, which are never opened, so the space is
inferred from the configs.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from tunery.model.errors import InputError, unknown
from tunery.model.spec import Objective
from tunery.model.trials import as_score
from tunery.model.values import Config, Json, Metrics
from tunery.runtime.importing import ImportedReport, ImportedTrial
from tunery.tune._configs import as_json, flattened, inferred_space

_BOOKKEEPING = re.compile(
    r"config|date|done|timestamp|pid|hostname|node_ip|trial_id|experiment_(id|tag)|warmup_time"
    r"|checkpoint_dir_name|should_checkpoint|time_this_iter_s|\w+_since_restore"
)
"""The names in a result that are no metrics."""
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TENSOR = re.compile(r"tensor\(\[?([^,\])]+)\]?(,.*)?\)")
_FAILURE = re.compile(r"^Failure # \d+ \(occurred at (\S+)\)$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_UNFINISHED = ("PENDING", "RUNNING", "PAUSED")


@dataclass
class _Trial:
    """What Ray has written of one trial."""

    folder: Path
    rows: list[dict[str, Json]]
    config: Config
    state: dict[str, Json] = field(default_factory=dict)
    """Its entry in the experiment's state, if there is one."""

    @property
    def step(self) -> float:
        return _step_of(self.rows[-1], len(self.rows)) if self.rows else 0


def read_results(
    folder: Path, objectives: Sequence[Objective]
) -> tuple[list[ImportedTrial], dict[str, Any]]:
    """Return the trials of an experiment's folder, oldest first, and a space that holds them."""
    try:
        states = _states_in(folder)
        trials = [_read_trial(each, states.get(each.name, {})) for each in _trial_folders(folder)]
    except OSError as error:
        raise InputError(f"{error.filename} can't be read: {error.strerror}.") from None
    trials.sort(key=_order)
    reports = [_reports_of(trial, objectives) for trial in trials]
    names = dict.fromkeys(name for each in reports for report in each for name in report.metrics)
    for objective in objectives:
        if objective.metric not in names:
            raise InputError(unknown("metric", objective.metric, names), (objective.goal,))

    first = objectives[0]
    losses = [_last_loss(each, first) for each in reports]
    longest = max(trial.step for trial in trials)
    to_beat = min(loss for loss, t in zip(losses, trials, strict=True) if t.step == longest)
    imported = [
        _as_imported(trial, each, is_behind=trial.step < longest and loss > to_beat)
        for trial, each, loss in zip(trials, reports, losses, strict=True)
    ]
    return imported, inferred_space([trial.config for trial in trials])


def _is_trial(folder: Path) -> bool:
    return (folder / "params.json").is_file() or (folder / "result.json").is_file()


def _trial_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}. Give one such as ~/ray_results/NAME.")
    below = sorted(each for each in folder.iterdir() if each.is_dir())
    if found := list(filter(_is_trial, below)):
        return found
    if _is_trial(folder):
        raise InputError(f"{folder} is the folder of one trial. Give the folder above it.")
    if experiments := [each for each in below if any(map(_is_trial, each.iterdir()))]:
        raise InputError(f"{folder} holds experiments. Give one of them, such as {experiments[0]}.")
    raise InputError(f"{folder} has no Ray Tune trials: no folder in it has a result.json.")


def _states_in(folder: Path) -> dict[str, dict[str, Json]]:
    """Return Ray's last word on each trial, by the name of its folder.

    Each run of an experiment writes a file. One that is damaged is passed over, since a trial's own
    files say nearly as much.
    """
    states = {}
    for run, file in enumerate(sorted(folder.glob("experiment_state-*.json"))):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            saved = json.loads(file.read_bytes())
            for entry in saved.get("trial_data") or saved["checkpoints"]:
                state = entry[0] if isinstance(entry, list) else entry
                state = json.loads(state) if isinstance(state, str) else state
                if name := state.get("relative_logdir") or state.get("logdir"):
                    states[Path(name).name] = state | {"run": run}
    return states


def _read_trial(folder: Path, state: dict[str, Json]) -> _Trial:
    rows = list(_rows_in(folder / "result.json"))
    # Under PBT a config changes, and the last result says which one the score belongs to.
    config = rows[-1].get("config") if rows else None
    if config is None and (file := folder / "params.json").exists():
        try:
            config = json.loads(file.read_bytes())
        except ValueError as error:
            raise InputError(
                f"{file} is not JSON ({error}). Mend it, or move its trial away."
            ) from None
    if not isinstance(config, dict):
        raise InputError(f"{folder} has no config in params.json. Mend that, or move it away.")
    return _Trial(folder, rows, _steady(config), state)


def _rows_in(file: Path) -> Iterator[dict[str, Json]]:
    """Yield the results in a file. The last line may be torn, as when Ray was killed."""
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        row = None
        with suppress(ValueError):
            row = json.loads(line)
        if isinstance(row, dict):
            yield row
        elif line.endswith((b"\n", b"\r")):
            raise InputError(f"line {number} of {file} is not a JSON object. Mend or remove it.")


def _steady(config: Config) -> Config:
    """Return a config in which an object has the same text in every trial, and with no secrets."""
    return as_json(json.loads(_ADDRESS.sub("", json.dumps(config))))


def _order(trial: _Trial) -> tuple[float, float, str]:
    """Return a key that sorts trials as Ray made them."""
    number = re.match(r"\d+", str(trial.state.get("experiment_tag", "")))
    position = int(number[0]) if number else _start_of(trial) or math.inf
    return (trial.state.get("run", math.inf), position, trial.folder.name)


def _number(value: Json) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _start_of(trial: _Trial) -> float | None:
    first = trial.rows[0] if trial.rows else {}
    stamp = _number(first.get("timestamp"))
    return stamp and stamp - (_number(first.get("time_this_iter_s")) or 0)


def _step_of(row: dict[str, Json], default: float) -> float:
    step = _number(row.get("training_iteration"))
    return default if step is None or step < 0 else step


def _reports_of(trial: _Trial, objectives: Sequence[Objective]) -> list[ImportedReport]:
    """Return a trial's reports. Where it went back to a checkpoint, the later ones count."""
    reports: list[ImportedReport] = []
    for number, row in enumerate(trial.rows, 1):
        step = _step_of(row, number)
        metrics: Metrics = flattened(
            {k: v for k, v in row.items() if not _BOOKKEEPING.fullmatch(k)}
        )
        for name in (objective.metric for objective in objectives):
            if (value := metrics.pop(name, None)) is not None:
                metrics[name] = _as_objective(value, name, trial.folder)
        while reports and reports[-1].step >= step:
            reports.pop()
        reports.append(ImportedReport(step, metrics, _number(row.get("timestamp"))))
    return reports


def _as_objective(value: Json, name: str, folder: Path) -> float:
    """Return an objective's value. Ray writes a tensor, and in some releases NaN, as text."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    found = _TENSOR.fullmatch(value) if isinstance(value, str) else None
    try:
        return float(found[1] if found else value)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} is {value!r:.60} in {folder / 'result.json'}. Choose a numeric metric."
        ) from None


def _last_loss(reports: list[ImportedReport], objective: Objective) -> float:
    values = (
        r.metrics[objective.metric] for r in reversed(reports) if objective.metric in r.metrics
    )
    return objective.loss(as_score(cast(float | None, next(values, None))))


def _as_imported(trial: _Trial, reports: list[ImportedReport], is_behind: bool) -> ImportedTrial:
    """Return a trial for the record. `is_behind` says that a longer one has beaten it."""
    last = trial.rows[-1] if trial.rows else {}
    ray_id = str(last.get("trial_id") or trial.state.get("trial_id") or trial.folder.name)
    error = _error_of(trial)
    status: Any = "completed"
    reason = "it ran to its end under Ray"
    if error is not None:
        status, reason = "failed", error.rstrip().rpartition("\n")[2] or "it failed under Ray"
    elif trial.state.get("status") in _UNFINISHED or not reports:
        status, reason = "failed", "Ray had not finished it"
    elif is_behind and (last.get("done") or not trial.state):
        # Ray doesn't say whether a scheduler ended a trial, or its own `stop` condition.
        status, reason = "stopped", "it ended under Ray before others did"
    notes: dict[str, Json] = {"ray_trial_id": ray_id, "ray_folder": str(trial.folder.absolute())}
    if schedule := _schedule_of(trial):
        notes["earlier_configs"] = schedule
    checkpoints = [each for each in trial.folder.glob("checkpoint_*") if each.name[11:].isdecimal()]
    latest = max(checkpoints, key=lambda each: int(each.name[11:]), default=None)
    return ImportedTrial(
        key=f"ray:{ray_id}:{trial.folder.name}",
        status=status,
        config=trial.config,
        reports=reports,
        reason=reason,
        error=error or "",
        notes=notes,
        checkpoint=latest and latest.absolute(),
        started=_start_of(trial),
        ended=_number(last.get("timestamp")),
    )


def _error_of(trial: _Trial) -> str | None:
    """Return the traceback that ended a trial, or None. A good retry leaves one behind too."""
    status, file = trial.state.get("status"), trial.folder / "error.txt"
    if not file.exists():
        return "" if status == "ERROR" else None
    *earlier, text = _FAILURE.split(_COLOUR.sub("", file.read_text(errors="replace")))
    has_gone_on = earlier and trial.rows and str(trial.rows[-1].get("date", "")) > earlier[-1]
    has_recovered = status == "TERMINATED" or (status != "ERROR" and has_gone_on)
    return None if has_recovered else text.strip()


def _schedule_of(trial: _Trial) -> list[dict[str, Json]]:
    """Return each config that PBT replaced in a trial, with the last step that it had."""
    pairs = zip(trial.rows, trial.rows[1:], strict=False)
    return [
        {"until_step": _step_of(row, 0), "config": _steady(row["config"])}
        for row, following in pairs
        if isinstance(row.get("config"), dict) and isinstance(following.get("config"), dict)
        if row["config"] != following["config"]
        and _steady(row["config"]) != _steady(following["config"])
    ]
