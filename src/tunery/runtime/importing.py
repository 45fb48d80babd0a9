"""Turns the past trials of another tool into a sweep, for `tunery import`.

A reader of that tool's files gives `ImportedTrial`s. Importing them again adds nothing twice.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Literal, NamedTuple

from tunery.model.spec import Objective
from tunery.model.trials import OUTSIDE_CHECKPOINT, TrialState
from tunery.model.units import counted
from tunery.model.values import Json, Step
from tunery.runtime.sweep_writer import SweepWriter

__all__ = ["Imported", "ImportedReport", "ImportedTrial", "SweepWriter", "import_trials"]

_Event = tuple[float, Callable[[], object]]
"""A Unix time, and the call that writes what happened then."""


class ImportedReport(NamedTuple):
    """The metrics of one step. `time` is in Unix seconds, if it is known."""

    step: Step
    metrics: Mapping[str, object]
    time: float | None = None


@dataclass(frozen=True)
class ImportedTrial:
    """One trial of another tool."""

    key: str
    """Identifies the trial in its source, so that it is imported only once."""
    status: Literal["completed", "stopped", "failed", "pending"]
    config: Mapping[str, object] = field(default_factory=dict)
    """Its values. Those of a `pending` trial are fixed, and the rest are chosen when it runs."""
    domains: Mapping[str, Json] = field(default_factory=dict)
    """The domain of each value that it drew, in order of drawing."""
    reports: Sequence[ImportedReport] = ()
    result: Mapping[str, object] | None = None
    """Its final metrics, if they are not its last report."""
    reason: str = ""
    error: str = ""
    notes: Mapping[str, object] = field(default_factory=dict)
    checkpoint: str | Path | None = None
    """The sweep only refers to it, and never copies or removes it."""
    started: float | None = None
    ended: float | None = None


class Imported(NamedTuple):
    """How many trials were added, were brought up to date, and were there already."""

    added: int
    updated: int
    known: int

    def summary(self, place: object) -> str:
        """Return a sentence about the import into the sweep at `place`."""
        text = f"Imported {counted(self.added, 'trial')} into {place}."
        if self.updated:
            text += f" Updated {self.updated} that had not finished before."
        return f"{text} It already had {self.known}." if self.known else text


def import_trials(
    folder: Path,
    objectives: Sequence[Objective],
    trials: Iterable[ImportedTrial],
    space: Mapping[str, object] | None = None,
) -> Imported:
    """Add trials to the sweep in `folder`, or to a new one. All of them are added, or none.

    `space` has the parameters that the trials' configs hold without a domain.
    """
    listed = list({trial.key: trial for trial in trials}.values())
    with SweepWriter(folder, objectives, space) as writer:
        states = {
            trial.key: writer.sweep_state.trial(id)
            for trial in listed
            if (id := writer.id_of(trial.key))
        }
        due = [t for t in listed if t.key not in states or _has_gone_on(t, states[t.key])]
        try:
            for _, write in sorted(_events(writer, due), key=itemgetter(0)):
                write()
        except BaseException:
            writer.abandon()
            raise
    added = len(listed) - len(states)
    return Imported(added, len(due) - added, len(listed) - len(due))


def _has_gone_on(trial: ImportedTrial, state: TrialState) -> bool:
    """Return True if a trial was unfinished when it was imported, and its source knows more now."""
    has_run_here = bool(state.code)
    is_open = state.status in ("pending", "running", "failed") and not has_run_here
    return is_open and trial.status not in ("pending", state.status)


def _events(writer: SweepWriter, trials: Sequence[ImportedTrial]) -> Iterator[_Event]:
    """Yield what happened to the trials. They are created in order, so that their ids follow it."""
    times = [moment for trial in trials for moment in (trial.started, trial.ended) if moment]
    starts, latest = [], min(times, default=time.time())
    for trial in trials:
        starts.append(trial.started or trial.ended or latest)
        latest = max(starts[-1], trial.ended or 0)
    creations = list(accumulate(reversed(starts), min))[::-1]
    for trial, created, started in zip(trials, creations, starts, strict=True):
        if writer.id_of(trial.key) is None:
            yield created, partial(_create, writer, trial, created)
        if trial.status != "pending":
            yield from _events_of_run(writer, trial, started)


def _create(writer: SweepWriter, trial: ImportedTrial, moment: float) -> None:
    is_queued = trial.status == "pending"
    config, queued = ({}, trial.config) if is_queued else (trial.config, {})
    id = writer.create(trial.key, config, queued, moment)
    if is_queued:
        writer.note(id, trial.notes)


def _events_of_run(writer: SweepWriter, trial: ImportedTrial, started: float) -> Iterator[_Event]:
    def id() -> int:
        return writer.id_of(trial.key) or 0

    def start() -> None:
        state = writer.sweep_state.trial(id())
        is_changed = bool(state.attempts) or not state.config
        writer.start(id(), trial.config if is_changed else None, started)
        for name, domain in trial.domains.items():
            if name in trial.config:
                writer.draw(id(), name, trial.config[name], domain)
        path = trial.checkpoint and {OUTSIDE_CHECKPOINT: str(Path(trial.checkpoint).absolute())}
        writer.note(id(), {**trial.notes, **(path or {})})

    def report(entry: ImportedReport, moment: float) -> None:
        writer.report(id(), entry.step, entry.metrics, moment)

    def end(moment: float) -> None:
        assert trial.status != "pending"
        writer.end(id(), trial.status, trial.reason, trial.error, trial.result, moment)

    yield started, start
    moment, seconds = started, max((trial.ended or started) - started, 0)
    for count, entry in enumerate(trial.reports, 1):
        # Reports that have no time are spread evenly over the trial's.
        moment = max(moment, entry.time or started + seconds * count / len(trial.reports))
        yield moment, partial(report, entry, moment)
    moment = max(moment, started + seconds)
    yield moment, partial(end, moment)
