"""Gathers what is known about an exported trial, and writes it as JSON and as a README."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tunery.analysis.history import checkpoint_mismatch, history_of, schedule_of
from tunery.analysis.outcomes import best_trial
from tunery.display.text import exact_value, format_table, printable
from tunery.engine.status import status_of
from tunery.model.errors import SweepError, UnknownTrialError
from tunery.model.facts import Fact, Joined, Launched, Opened, Saved
from tunery.model.ranking import pool_repeats
from tunery.model.resources import LOCAL
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted, format_duration, format_number
from tunery.model.values import Json, copied, flatten
from tunery.record.reader import RecordReader
from tunery.results.folder_source import FolderSource
from tunery.results.trial import SweepSource, confirmed_as_json, confirmed_text, files_of
from tunery.storage.saved_state import AS_REPORTED
from tunery.targets.provenance import Provenance, provenance_of, read_provenance

CHECKPOINT = "checkpoint"
FILES = "files"
_MOST_LISTED = 10
_WELL_KNOWN = (
    *("torch", "tensorflow", "jax", "keras", "lightning", "transformers", "scikit-learn"),
    *("xgboost", "lightgbm", "numpy"),
)


class _Launches:
    """Collects, from a sweep's facts, the runs and the machines that trained some trials."""

    def __init__(self, trial: int, lineage: set[int]) -> None:
        self.runs: dict[int, Opened] = {}
        self.has_saved = False
        self.ran_elsewhere = False
        self._trial, self._lineage = trial, lineage
        self._nodes: dict[str, str] = {}

    def observe(self, fact: Fact) -> None:
        match fact:
            case Opened():
                self._opened = fact
            case Joined():
                self._nodes[fact.host] = fact.node
            case Launched() if fact.trial in self._lineage:
                self.runs[self._opened.epoch] = self._opened
                nodes = (self._nodes.get(seat.host, seat.host) for seat in fact.allocation.seats)
                self.ran_elsewhere |= any(node != LOCAL for node in nodes)
            case Saved() if fact.trial == self._trial:
                self.has_saved = True


class ExportedTrial:
    """The trial that is to be exported, as it was at one moment.

    Attributes:
        trial: The trial, with its own score and not a mean.
        spec: The settings of the last run that trained it.
        remarks: What the reader of the export should know.
    """

    def __init__(self, source: SweepSource, trial_id: int | None) -> None:
        with source.reading() as sweep_state:
            trials, spec = sweep_state.trials, sweep_state.spec
            best = best_trial(trials, spec)
            if trial_id is None and best is None:
                raise SweepError("no trial has a score, so none is the best. Name one to export.")
            if trial_id is not None and trial_id not in range(1, len(trials) + 1):
                raise UnknownTrialError.among(trial_id, len(trials))
            original = sweep_state.trial(best.id if trial_id is None and best else trial_id or 0)
            self.trial = trial = replace(original, metrics=copied(original.metrics))
            self._status, self._reason = status_of(trial, sweep_state, source.is_live)
            self._is_best = best is not None and best.id == trial.id
            self._confirmed = confirmed_as_json(original, sweep_state)
            self._repeats = _repeats(pool_repeats(sweep_state.runs_of(original), spec))
            self._schedule = spec.scheduler.arguments.get("schedule") or schedule_of(trial, trials)
            self._values = flatten(trial.config, sweep_state.paths)
            self._sweep, self._count = sweep_state.sweep, sweep_state.originals
            lineage = {(ancestor := trial).id}
            while ancestor.parent:
                lineage.add((ancestor := sweep_state.trial(ancestor.parent)).id)
        self.remarks: list[str] = []
        self._launches = _Launches(trial.id, lineage)
        self._provenances: dict[int, Provenance | None] = {}
        if files := files_of(source):
            RecordReader(files.folder).skim(self._launches.observe, after=0)
            for epoch in self._launches.runs:
                if isinstance(source, FolderSource):
                    source.fetch(provenance_of(self._sweep, epoch))
                self._provenances[epoch] = read_provenance(files.folder, self._sweep, epoch)
        self.spec = [spec, *(opened.spec for opened in self._launches.runs.values())][-1]
        self.ran_elsewhere = self._launches.ran_elsewhere
        self._history = history_of(trial, reports := source.reports(trial.id))
        self._mismatch = checkpoint_mismatch(trial, lambda _: reports, spec)

    def record(
        self,
        draft: Path,
        *,
        project: Path,
        base_config: str | None,
        imports: set[tuple[str, str]] | None,
        hidden: list[str],
        left_out: dict[str, str],
    ) -> dict[str, Json]:
        """Return the record of the export in `draft`. `imports` is what its `state` needs."""
        trial, spec = self.trial, self.spec
        has_checkpoint = (draft / CHECKPOINT).exists()
        was_removed = not has_checkpoint and bool(self._launches.has_saved or trial.checkpoint)
        has_command = (draft / "train.sh").exists()
        remarks = [
            *([] if has_checkpoint else [self._why_no_checkpoint(draft, has_command)]),
            *self._remarks_on_score(has_checkpoint),
            *self.remarks,
            *_remarks_on_secrets(hidden, left_out),
        ]
        if not has_command:
            remarks.append(
                f"There is no train.sh, since {spec.target.name} can't be run from a command "
                "line with this config. Call it with the values in config.json."
            )
        return {
            "trial": trial.id,
            "sweep": {"id": self._sweep, "trials": self._count},
            "target": spec.target.name,
            "status": self._status,
            "origin": trial.origin,
            "source": trial.source,
            "is_best": self._is_best,
            "objectives": msgspec.to_builtins(spec.objectives),
            "score_mode": spec.score,
            "score": trial.score,
            "scores": {o.metric: s for o, s in zip(spec.objectives, trial.scores, strict=False)},
            "step": trial.step,
            "seconds": trial.seconds,
            "seed": trial.seed,
            "checkpoint": self._checkpoint(draft, imports, project) if has_checkpoint else None,
            "checkpoint_was_removed": was_removed,
            "confirmed": self._confirmed,
            "repeats": self._repeats,
            "config": trial.config,
            "parameters": self._values,
            "base_config": base_config,
            "has_files": (draft / FILES).exists(),
            "schedule": self._schedule if len(self._schedule) > 1 else None,
            "metrics": trial.metrics,
            "notes": trial.notes,
            "remarks": remarks,
            "code": trial.code,
            "ran_elsewhere": self.ran_elsewhere,
            "runs": [
                {"date": opened.date, "tunery": opened.release}
                | msgspec.to_builtins(self._provenances[epoch] or Provenance())
                | {"is_recorded": self._provenances[epoch] is not None}
                for epoch, opened in self._launches.runs.items()
            ],
            "history": self._history,
        }

    def _checkpoint(
        self, draft: Path, imports: set[tuple[str, str]] | None, project: Path
    ) -> dict[str, Json]:
        kept = self.trial.checkpoint
        assert kept is not None
        metrics = next((e["metrics"] for e in self._history if e["step"] == kept.step), None)
        # A checkpoint between two evaluations has no score of its own.
        if metrics is None and (kept.step <= self.trial.inherited or len(self._history) <= 1):
            metrics = kept.metrics
        objective, name = self.spec.objective, self.spec.target.name
        recipe = self.spec.target.recipe
        file = re.match(r"(.*\.py):", (recipe and recipe.function) or "")
        script = self.spec.target.script if name.startswith("__main__:") else None
        module = project / file[1] if file else Path(script or project / name)
        return {
            "step": kept.step,
            "score": (metrics or {}).get(objective.metric) if objective else None,
            "files": sorted(f"{CHECKPOINT}/{entry}" for entry in os.listdir(draft / CHECKPOINT)),
            "state_imports": None if imports is None else sorted(map(":".join, imports)),
            "modules_in": str(module.parent),
        }

    def _why_no_checkpoint(self, draft: Path, has_command: bool) -> str:
        name, has_files = f"trial {self.trial.id}", (draft / FILES).exists()
        own = f" What it wrote in its own folder is in {FILES}/." if has_files else ""
        again = "run train.sh" if has_command else "train its config again"
        if kept := self.trial.checkpoint:
            return (
                f"The checkpoint of {name} is gone from the sweep's folder, so the export has "
                f"none.{own} To get the model, put {kept.path} back, or {again}."
            )
        if self._launches.has_saved:
            return (
                f"The checkpoint of {name} was not kept, so the export has none.{own} To get the "
                f"model, {again}. To keep more checkpoints in later sweeps, raise `keep`."
            )
        if has_files:
            return f"Tunery has no checkpoint of {name}, so it can't tie a model to the score.{own}"
        recipe = self.spec.target.recipe
        how = (
            "have the script save in {trial.dir}, or name its output folder in `own_folders`"
            if recipe and recipe.command
            else "pass it to tn.report as `state`"
        )
        return f"The export has no model, since {name} saved none with Tunery. Next time, {how}."

    def _remarks_on_score(self, has_checkpoint: bool) -> Iterable[str]:
        if self._status != "completed":
            reason = f": {self._reason.removesuffix('.')}" if self._reason else ""
            verb = "is" if self._status in (*ENDED, "paused") else "is still"
            yield f"The trial did not complete. Its status {verb} {self._status}{reason}."
        if self._mismatch and has_checkpoint:
            yield f"The checkpoint is {self._mismatch}."
        steps = self._confirmed and self._confirmed["max_steps"]
        if steps and steps != self.trial.max_steps:
            yield (
                f"The confirmed score is for trainings of {counted(steps, 'step')}. The "
                "score at this model's length comes from its one run."
            )
        if self._is_best and self._count > 1 and not (self._confirmed or self._repeats):
            yield (
                f"This is the best of {counted(self._count, 'trial')}, and was not confirmed. If "
                "training is noisy, another run of this config will likely score worse."
            )


def _repeats(pooled: TrialState) -> dict[str, Json] | None:
    """Return the mean of a config's runs under `repeats`, with the runs, or None."""
    runs = [{"trial": run.id, "seed": run.seed, "score": run.score} for run in pooled.pooled]
    return {"mean": pooled.score, "runs": runs} if len(runs) > 1 else None


def _remarks_on_secrets(hidden: list[str], left_out: dict[str, str]) -> Iterable[str]:
    if hidden:
        yield f"Secrets were hidden in {_listed(hidden)}. Fill in any that the program needs."
    for cause in dict.fromkeys(left_out.values()):
        names = [name for name, why in left_out.items() if why == cause]
        yield f"Left out, since {cause}: {_listed(names)}."


def _listed(names: Iterable[object]) -> str:
    texts = list(map(str, names))
    more = f" and {len(texts) - _MOST_LISTED:,} more" if len(texts) > _MOST_LISTED else ""
    return ", ".join(texts[:_MOST_LISTED]) + more


def result_rows(record: dict[str, Json]) -> list[list[str]]:
    """Return the rows that give an export's scores, each as a label and a text."""
    scores = ", ".join(f"{name} {_figure(score)}" for name, score in record["scores"].items())
    mode = "" if record["score_mode"] == "last" else f" (the {record['score_mode']} of its steps)"
    steps = counted(record["step"], "step")
    rows = [["this run", f"{scores or 'no score'}{mode}, after {steps}, seed {record['seed']}"]]
    metric = next(iter(record["scores"]), None)
    if kept := record["checkpoint"]:
        where = f", where {metric} was {_figure(kept['score'])}"
        text = f"from step {format_number(kept['step'])}"
        rows.append(["checkpoint", text + (where if kept["score"] is not None else "")])
    if confirmed := record["confirmed"]:
        rows.append(["confirmed", f"{metric} {confirmed_text(confirmed)}"])
        rows.append(["confirming seeds", _listed(run["seed"] for run in confirmed["runs"])])
    if repeats := record["repeats"]:
        seeds = _listed(run["seed"] for run in repeats["runs"])
        rows.append(["mean of repeats", f"{metric} {_figure(repeats['mean'])}, with seeds {seeds}"])
    return [[label, printable(text)] for label, text in rows]


def readme_of(record: dict[str, Json]) -> str:
    """Return the record as Markdown. The user's text is in code blocks, where it stays text."""
    lines = [f"# Trial {record['trial']} of a Tunery sweep", ""]
    lines += _block([["target", record["target"]], *result_rows(record)])
    if record["remarks"]:
        lines += ["## Remarks", "", *_block([[remark] for remark in record["remarks"]])]
    lines += ["## Config", "", *_block(record["parameters"].items())]
    lines += ["The same values are in `config.json`.", ""]
    if record["base_config"]:
        lines[-2] += " The `base_config` file beside it is the one that the program was given."
    if schedule := record["schedule"]:
        lines += ["The model was trained on a schedule. The config above is only its last.", ""]
        lines += _block((f"after step {entry['step']}", entry["config"]) for entry in schedule)
    if record["checkpoint"]:
        lines += ["## Loading the model", "", *_loading_lines(record["checkpoint"])]
    if record["has_files"]:
        lines += [f"`{FILES}/` is the trial's own folder, as it was after its last step.", ""]
    lines += ["## Code and packages", "", *_block(_provenance_rows(record))]
    if record["ran_elsewhere"]:
        lines += ["The trial ran on a worker. The versions are those of the controller's machine."]
    lines += ["`record.json` has all of this, with every package and every step's metrics."]
    return "\n".join(lines) + "\n"


def _loading_lines(kept: dict[str, Json]) -> list[str]:
    own = [[name] for name in kept["files"] if name != f"{CHECKPOINT}/{AS_REPORTED}"]
    lines = ["The program saved these itself, so load them as it does:", "", *_block(own)]
    if (imports := kept["state_imports"]) is None:
        return lines
    names = [name.partition(":")[::2] for name in imports]
    modules = sorted({module.partition(".")[0] for module, _ in names} - {"__main__", "builtins"})
    code = [
        "import pickle, sys",
        "",
        f"sys.path.append({kept['modules_in']!r})  # Where your own modules are.",
        f'with open("{CHECKPOINT}/{AS_REPORTED}", "rb") as file:',
        "    state = pickle.load(file)",
    ]
    text = ["This gives the `state` that the trial reported. It is a pickle, which can run code."]
    if modules:
        text.append(f"It imports {_listed(f'`{module}`' for module in modules)}.")
    if defined := [f"`{name}`" for module, name in names if module == "__main__"]:
        text.append(f"First define or import {_listed(defined)}, from the script that trained it.")
    return [" ".join(text), "", "```python", *code, "```", "", *(lines if own else [])]


def _provenance_rows(record: dict[str, Json]) -> Iterable[tuple[str, str]]:
    yield "code hash", record["code"] or "unknown"
    yield "training time", format_duration(record["seconds"])
    for run in record["runs"]:
        yield "run of", f"{run['date']}, with Tunery {run['tunery']}"
        if not run["is_recorded"]:
            yield "  git and packages", "unknown, since this run did not record them"
            continue
        if git := run["git"]:
            changes = f"with uncommitted changes in {_listed(git['uncommitted'])}"
            yield "  git commit", f"{git['commit']}, {changes if git['dirty'] else 'clean'}"
        else:
            yield "  git commit", "unknown, since git gave none for the project's folder"
        if python := run["python"]:
            doubt = "" if python["is_certain"] else " (on PATH; the command may have used another)"
            yield "  Python", f"{python['version']} at {python['executable']}{doubt}"
            packages = python["packages"]
            yield from ((f"  {name}", packages[name]) for name in _WELL_KNOWN if name in packages)
        else:
            yield "  Python", "unknown"


def _block(rows: Iterable[Iterable[Json]]) -> list[str]:
    return [*format_table([list(map(exact_value, row)) for row in rows], "    "), ""]


def _figure(score: Json) -> str:
    return f"{score:.6g}" if isinstance(score, int | float) else "none"
