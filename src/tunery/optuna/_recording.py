"""Brings a sweep's record up to date with the trials of an Optuna study.

The live mirror and `tunery import optuna` both use it, so each can go on from the other's sweep.
A trial is known by its number, and only what the record lacks is written.
"""

import json
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from tunery.display.text import short_path
from tunery.engine.sweep_state import SweepState
from tunery.model.choices import is_literal
from tunery.model.errors import FolderError
from tunery.model.facts import Created, Fact
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.trials import ENDED, as_score
from tunery.model.trials import TrialState as RecordedTrial
from tunery.model.values import Json
from tunery.optuna._values import constraints_of, draws_of, is_infeasible, objectives_of, trials_of
from tunery.record.folder import has_record
from tunery.record.reader import RecordReader
from tunery.runtime.importing import Imported, ImportedReport, ImportedTrial, import_trials
from tunery.runtime.startup import explaining_write_errors
from tunery.runtime.sweep_writer import SweepWriter
from tunery.worker.link import encode_within_limit, plain_value

STUDY_FILE = "optuna-study.json"
"""The file in the sweep's folder that has the study's name and attributes."""
WAS_RUNNING = "it was left running in Optuna"
"""The reason of a trial that is recorded as failed, and whose result may still come."""
BREAKS_CONSTRAINT = "it breaks a constraint"

Cause = tuple[str, str]
"""Why a trial failed or was pruned, and the traceback if there is one."""


def key_of(number: int) -> str:
    return f"optuna:{number}"


def import_study(study: optuna.Study, folder: Path) -> Imported:
    """Add a stored study's trials to the sweep in `folder`, or to a new one."""
    trials = trials_of(study)
    if holds_other_study(folder, study):
        raise other_study_error(folder)
    imported = import_history(study, trials, folder)
    with explaining_write_errors(folder):
        write_study_file(folder, study.study_name, study.user_attrs)
    return imported


def import_history(study: optuna.Study, trials: Sequence[FrozenTrial], folder: Path) -> Imported:
    """Record past trials at the times that they had. A running one counts as failed."""
    objectives = objectives_of(study.directions, study.metric_names)
    names = [objective.metric for objective in objectives]
    return import_trials(folder, objectives, (_imported(trial, names) for trial in trials))


def _imported(trial: FrozenTrial, names: Sequence[str]) -> ImportedTrial:
    if trial.state == TrialState.WAITING:
        return ImportedTrial(key_of(trial.number), "pending", _fixed(trial), notes=_notes(trial))
    status, reason = _ending(trial)
    draws, reports = list(_draws(trial)), sorted(trial.intermediate_values.items())
    return ImportedTrial(
        key_of(trial.number),
        status,
        config={name: value for name, value, _ in draws},
        domains={name: domain for name, _, domain in draws},
        reports=[ImportedReport(step, {names[0]: value}) for step, value in reports],
        result=dict(zip(names, trial.values or (), strict=False)),
        reason=reason,
        notes=_notes(trial),
        started=_seconds(trial.datetime_start),
        ended=_seconds(trial.datetime_complete),
    )


def holds_other_study(folder: Path, study: optuna.Study) -> bool:
    """Return True if `folder` has a sweep whose trials are not from this study."""
    if not has_record(folder):
        return False
    sweep_state, ids = SweepState(), {}

    def observe(fact: Fact) -> None:
        sweep_state.apply(fact)
        if isinstance(fact, Created) and fact.key:
            ids[fact.key] = fact.trial

    RecordReader(folder).replay(observe)
    # The study is read last, since another process may be adding trials to both.
    return is_other_study(sweep_state, ids.get, study)


def is_other_study(
    sweep_state: SweepState, id_of: Callable[[str], int | None], study: optuna.Study
) -> bool:
    """Return True if a sweep's trials are not from this study. `id_of` finds one by its key."""
    if not sweep_state.trials:
        return False
    trials, goals = trials_of(study), [each.goal for each in objectives_of(study.directions)]
    if goals != [each.goal for each in sweep_state.spec.objectives]:
        return True
    if not id_of(key_of(0)) or id_of(key_of(len(trials))):
        return True
    ids = (id_of(key_of(trial.number)) for trial in trials)
    return any(id and _differs(sweep_state.trial(id), t) for id, t in zip(ids, trials, strict=True))


def _differs(recorded: RecordedTrial, trial: FrozenTrial) -> bool:
    """Return True if a recorded trial has a result that the study's trial doesn't have."""
    # One that has a code hash was waiting when it was imported, and Tunery has run it since.
    if recorded.code or recorded.status not in ENDED or recorded.reason == WAS_RUNNING:
        return False
    if not trial.state.is_finished() or recorded.status != _ending(trial)[0]:
        return True
    if recorded.status != "completed" or (score := as_score((trial.values or [None])[0])) is None:
        return False
    # A database may round what it stores.
    return recorded.score is None or not math.isclose(recorded.score, score, rel_tol=1e-5)


def other_study_error(folder: Path, can_load: bool = False) -> FolderError:
    fix = ", or go on from its trials with `load_if_exists=True`" if can_load else ""
    return FolderError(
        f"{short_path(folder)} holds the trials of another study. Give another folder{fix}."
    )


def write_study_file(folder: Path, name: str, attributes: Mapping[str, object]) -> None:
    """Keep the study's name and attributes beside the record, which has no place for them."""
    content = Redactor(secrets_in(os.environ)).value(
        {"study_name": name, "user_attrs": plain_attributes(attributes)}
    )
    draft = folder / f"{STUDY_FILE}.draft"
    draft.write_text(json.dumps(content, indent=2))
    draft.replace(folder / STUDY_FILE)


def read_study_file(folder: Path) -> dict[str, Json]:
    """Return the study's attributes that `write_study_file` has kept, if any."""
    file = folder / STUDY_FILE
    return dict(json.loads(file.read_text())["user_attrs"]) if file.exists() else {}


def plain_attributes(attributes: Mapping[str, object]) -> dict[str, Json]:
    """Return the attributes that are JSON of up to 1 MB. A model, say, stays only in the study."""
    plain = {}
    for name, value in dict(attributes).items():
        size = getattr(value, "nbytes", 0)
        if not (isinstance(size, int) and size > 1_000_000):
            with suppress(Exception):  # The value's own `tolist` may raise anything.
                encode_within_limit(converted := plain_value(value, str(name)))
                plain[str(name)] = converted
    return plain


class StudyRecord:
    """Writes a study's trials with `writer`.

    The study's first `restored` trials came from this sweep, in order of id.
    """

    def __init__(self, writer: SweepWriter, restored: int = 0) -> None:
        self.writer = writer
        self._restored = restored
        self._names = [objective.metric for objective in writer.sweep_state.spec.objectives]
        self._steps: dict[int, set[int]] = {}
        """The recorded steps of each running trial."""
        self._drawn: dict[int, int] = {}
        """How many parameters of each running trial are recorded."""
        self._orphans = set(writer.sweep_state.running)
        """The trials that were running already, in another process or in one that was killed."""

    def give_up(self, own: Iterable[int]) -> None:
        """Record as failed the trials that have run since before this run, apart from its `own`.

        Optuna keeps a killed trial as running for ever. If a result does come, it is recorded.
        """
        running = self._orphans & self.writer.sweep_state.running.keys()
        for id in sorted(running - set(map(self.id_of, own))):
            self.writer.end(id, "failed", WAS_RUNNING)

    def id_of(self, number: int) -> int | None:
        return number + 1 if number < self._restored else self.writer.id_of(key_of(number))

    def update(self, trial: FrozenTrial, cause: Cause | None = None) -> None:
        """Record what is new in a trial."""
        if (id := self._begin(trial)) is None:
            return
        self._add_draws(id, trial)
        self._add_reports(id, trial)
        if not trial.state.is_finished():
            return
        for name, value in _notes(trial).items():
            self.note(trial.number, name, value)
        status, reason = _ending(trial)
        reason, error = cause if cause and trial.state != TrialState.COMPLETE else (reason, "")
        result = dict(zip(self._names, trial.values, strict=False)) if trial.values else None
        moment = _seconds(trial.datetime_complete or trial.datetime_start)
        self.writer.end(id, status, reason, error, result, moment)
        del self._steps[id], self._drawn[id]

    def note(self, number: int, name: str, value: object) -> None:
        """Record an attribute of a running trial, if it is plain and new."""
        if (id := self.id_of(number)) and id in self._steps:
            values, notes = plain_attributes({name: value}), self.writer.sweep_state.trial(id).notes
            if any(key not in notes or notes[key] != plain for key, plain in values.items()):
                self.writer.note(id, values)

    def _begin(self, trial: FrozenTrial) -> int | None:
        """Create or start the recorded trial as needed. Return its id, unless it takes no news."""
        id, moment = self.id_of(trial.number), _seconds(trial.datetime_start)
        if trial.state == TrialState.WAITING:
            if id is None:
                self.writer.create(key_of(trial.number), queued=_fixed(trial))
            return None
        if id is None:
            return self.writer.create(key_of(trial.number), time=moment)
        recorded = self.writer.sweep_state.trial(id)
        has_news = recorded.reason == WAS_RUNNING and trial.state.is_finished()
        if recorded.status == "pending" or (has_news and trial.state != TrialState.FAIL):
            self.writer.start(id, time=moment)
        return id if recorded.status == "running" else None

    def _add_draws(self, id: int, trial: FrozenTrial) -> None:
        if self._drawn.get(id) != len(trial.params):
            self._drawn[id] = len(trial.params)
            known = self.writer.sweep_state.trial(id).draws
            for name, value, domain in _draws(trial, known):
                self.writer.draw(id, name, value, domain)

    def _add_reports(self, id: int, trial: FrozenTrial) -> None:
        steps = self._steps.setdefault(id, set())
        if len(steps) >= len(trial.intermediate_values):
            return
        values = dict(trial.intermediate_values)
        # Optuna keeps no time for a report, so only one that has just come has its own.
        moment = _seconds(trial.datetime_complete)
        for step in sorted(values.keys() - steps):
            self.writer.report(id, step, {self._names[0]: values[step]}, moment)
            steps.add(step)


def _draws(trial: FrozenTrial, known: Container[str] = ()) -> Iterator[tuple[str, object, Json]]:
    """Yield what `draws_of` does, but with a tuple as it was given, so that it is read as one."""
    given = {str(name): value for name, value in dict(trial.params).items()}
    for name, form, domain in draws_of(trial, known):
        value = given.get(name)
        yield name, value if isinstance(value, tuple | dict) and is_literal(value) else form, domain


def _fixed(trial: FrozenTrial) -> dict[str, object]:
    """Return the values that a waiting trial was given."""
    return dict(trial.system_attrs.get("fixed_params", trial.params))


def _notes(trial: FrozenTrial) -> dict[str, Json]:
    constraints = constraints_of(trial)
    return plain_attributes(
        ({"constraints": constraints} if constraints else {}) | trial.user_attrs
    )


def _ending(trial: FrozenTrial) -> tuple[Literal["completed", "stopped", "failed"], str]:
    """Return the status and the reason with which a trial ends in the sweep."""
    if trial.state == TrialState.RUNNING:
        return "failed", WAS_RUNNING
    if trial.state == TrialState.PRUNED:
        return "stopped", "it was pruned"
    if trial.state == TrialState.FAIL:
        return "failed", "it failed in Optuna"
    # A trial that breaks a constraint must not be the sweep's best, since it isn't the study's.
    return ("failed", BREAKS_CONSTRAINT) if is_infeasible(trial) else ("completed", "")


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
