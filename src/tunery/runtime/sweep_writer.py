"""Writes trials that ran outside Tunery into a sweep's record, one event at a time.

The importers use it, and so does the mirror of an Optuna study. A new sweep gets an unknown target,
which the first run of Tunery's own adopts.
"""

import os
import threading
import time as clock
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from tunery.engine.endings import final_score
from tunery.engine.sweep_state import SweepState, carried_over_amendment
from tunery.model import facts
from tunery.model.choices import literal_of, recorded
from tunery.model.errors import FolderError, InputError
from tunery.model.hints import GIVEN
from tunery.model.resources import LOCAL, Allocation, Seat
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.spec import Objective, Spec, aim_of, is_same_aim, spec_without_target
from tunery.model.units import counted
from tunery.model.values import Config, Json, Metrics, Step
from tunery.record import folder as folders
from tunery.record.lock import FolderLock
from tunery.record.reader import RecordReader
from tunery.record.writer import RecordWriter
from tunery.runtime.startup import explaining_write_errors
from tunery.space.draws import usable_domain
from tunery.space.space import Space
from tunery.version import __version__
from tunery.worker.link import plain_metrics, plain_text

_LONGEST_REASON = 1000
_LONGEST_TRACEBACK = 20_000
_ALLOCATION = Allocation(seats=(Seat(LOCAL),))
_REASONS = {"completed": "ran to its end", "stopped": "was stopped early", "failed": "failed"}


class SweepWriter:
    """An open sweep that takes the events of outside trials. Any thread may call it.

    Nothing is on disk until `commit` or `close`. Each `time` is in Unix seconds, and None means
    now. Secrets are hidden, and a metric or a note that JSON can't hold is left out.

    Args:
        folder: The sweep's folder. It is created if need be.
        objectives: The objectives, which must be those of any sweep that is there.
        space: The parameters that the trials' configs hold without having drawn them.
        name: What to show in place of the target's name, while that is unknown.

    Raises:
        FolderError: The folder is in use, or holds a sweep with other objectives.
    """

    def __init__(
        self,
        folder: Path,
        objectives: Sequence[Objective],
        space: Mapping[str, object] | None = None,
        name: str = "",
    ) -> None:
        self.sweep_state = SweepState()
        self._folder = folder
        self._lock = threading.RLock()
        self._hide: Callable[[Json], Json] = Redactor(secrets_in(os.environ)).value
        self._unwritten: list[facts.Fact] = []
        self._origin: float | None = None
        """The Unix time at which the sweep's clock was at zero."""
        self._ids: dict[str, int] = {}
        declared = Space(space) if space else None
        folders.check_writable(folder)
        with ExitStack() as cleanup, explaining_write_errors(folder):
            if not folders.has_record(folder):
                folders.check_whole(folder)
                folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback((lock := FolderLock(folder)).release)
            if folders.has_record(folder):
                RecordReader(folder).replay(self._apply)
            spec = self._spec(objectives, declared)
            if name and spec.target.is_unknown:
                spec = replace(spec, target=replace(spec.target, name=plain_text(self._hide(name))))
            lock.sign()
            self._writer = RecordWriter(folder)
            cleanup.callback(self._writer.close)
            self._names = {
                given.metric: kept.metric
                for given, kept in zip(objectives, spec.objectives, strict=True)
            }
            self._open(spec)
            self._cleanup = cleanup.pop_all()

    def id_of(self, key: str) -> int | None:
        """Return the id of the trial that was created with this key, or None."""
        return self._ids.get(plain_text(key))

    def create(
        self,
        key: str,
        config: Mapping[str, object] | None = None,
        queued: Mapping[str, object] | None = None,
        time: float | None = None,
    ) -> int:
        """Add a running trial, and return its id. With `queued` values, it waits to be run."""
        with self._lock:
            id = len(self.sweep_state.trials) + 1
            seed, hints = self.sweep_state.spec.seed_of(id), {GIVEN: self._config(queued)}
            created = facts.Created(id, self._config(config), seed, "imported", key=plain_text(key))
            self._record(replace(created, hints=hints) if queued else created, time)
            if queued is None:
                self.start(id, time=time)
            return id

    def start(
        self, id: int, config: Mapping[str, object] | None = None, time: float | None = None
    ) -> None:
        """Begin a trial that was queued, or begin one anew that has failed or is running."""
        with self._lock:
            trial = self.sweep_state.trial(id)
            if trial.status == "running":
                self._record(facts.Ended(id, "interrupted", "it started over"), time)
            elif trial.status == "failed":
                self._record(facts.Reopened(id), time)
            if config:
                self._record(facts.Granted(id, config=self._config(config)), time)
            self._record(facts.Launched(id, trial.attempts + 1, _ALLOCATION, ""), time)

    def draw(self, id: int, name: str, value: object, domain: Json) -> None:
        """Record a value that a trial uses, and the domain that it is from."""
        if not name:
            return
        name, form = plain_text(name), recorded(value)
        hidden = self._hide({name: form})[name]
        if "choice" in domain:
            choices = [self._hide({name: choice})[name] for choice in domain["choice"]]
            domain = {**domain, "choice": choices}
        literal = literal_of(value) if hidden == form else None
        with self._lock:
            drawn = facts.Drawn(id, name, hidden, usable_domain(domain, hidden), literal)
            self._record(drawn, self._latest_time)

    def report(
        self, id: int, step: Step, metrics: Mapping[str, object], time: float | None = None
    ) -> None:
        with self._lock:
            attempt = self.sweep_state.trial(id).attempts
            self._record(facts.Reported(id, attempt, step, self._metrics(metrics)), time)

    def note(self, id: int, values: Mapping[str, object]) -> None:
        if notes := self._plain(values, ()):
            with self._lock:
                self._record(facts.Noted(id, notes), self._latest_time)

    def end(
        self,
        id: int,
        status: facts.Outcome,
        reason: str = "",
        error: str = "",
        result: Mapping[str, object] | None = None,
        time: float | None = None,
    ) -> None:
        """End a trial as `completed`, `stopped` or `failed`. A `result` overrides its reports."""
        reason = plain_text(self._hide(reason))[:_LONGEST_REASON] or _REASONS.get(status, "")
        error = plain_text(self._hide(error))[-_LONGEST_TRACEBACK:]
        with self._lock:
            trial, last = self.sweep_state.trial(id), self._metrics(result or {})
            if trial.status != "running":
                self.start(id, time=time)
            if status == "stopped" and trial.step > 0 and trial.score is not None:
                # This tells the searcher that the score is from early in the training.
                progress = (trial.step, trial.step, trial.score)
                self._record(facts.Reached(id, *progress, False, trial.others), time)
            if last and not trial.metrics:
                self._record(facts.Reported(id, trial.attempts, trial.step or 1, last), time)
                last = {}
            ended = facts.Ended(id, status, reason, error, result=last or None)
            self._record(final_score(ended, trial, self.sweep_state.spec), time)

    def commit(self) -> None:
        """Put all events so far on disk."""
        with self._lock, explaining_write_errors(self._folder):
            if self._unwritten:
                self._writer.commit(self._unwritten)
                self._unwritten = []
                self._writer.maintain()

    def close(self, reason: str = "") -> None:
        """Commit, and release the folder. `reason` is what `tunery status` will say."""
        with self._lock, self._cleanup:
            if not self.sweep_state.closed:
                count = counted(
                    sum(t.origin == "imported" for t in self.sweep_state.trials), "trial"
                )
                is_whole = not (self.sweep_state.counts["pending"] or self.sweep_state.running)
                ending: facts.Ending = "finished" if is_whole else "interrupted"
                closed = facts.Closed(reason or f"it holds {count} from another tool", ending)
                self._record(closed, self._latest_time)
                self.commit()

    def abandon(self) -> None:
        """Release the folder, and drop all events since the last commit."""
        with self._lock, self._cleanup:
            self._unwritten = []
            self.close("an import was cut short")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spec(self, objectives: Sequence[Objective], declared: Space | None) -> Spec:
        """Return the spec to go on with. A sweep that has a target keeps its own."""
        spec = self.sweep_state.opened.spec if self.sweep_state.size else None
        if spec and not is_same_aim(objectives, spec.objectives):
            old, new = (aim_of(aim) if aim else "none" for aim in (spec.objectives, objectives))
            raise FolderError(
                f"{self._folder} holds a sweep with another objective: {old}, not {new}. Nothing "
                "was changed. Give another folder."
            )
        spec = spec or spec_without_target(objectives)
        if not (declared and spec.target.is_unknown):
            return spec
        paths = tuple(dict.fromkeys([*spec.paths, *declared.paths]))
        space = spec.space | self._hide(declared.describe())
        if self._hide(literals := spec.literals | declared.literals) != literals:
            literals = spec.literals
        return replace(spec, space=space, paths=paths, literals=literals)

    def _open(self, spec: Spec) -> None:
        sweep_state, date = self.sweep_state, datetime.now(UTC).isoformat(timespec="seconds")
        sweep, epoch = sweep_state.sweep or uuid.uuid4().hex, sweep_state.epoch + 1
        amended = carried_over_amendment(sweep_state, spec)
        opened = facts.Opened(sweep, epoch, spec, __version__, date, self._writer.last_commit)
        first_facts: list[facts.Fact] = [opened, amended] if amended else [opened]
        for fact in first_facts:
            fact.time = sweep_state.time
            self._apply(fact)
            self._unwritten.append(fact)
        self.commit()

    @property
    def _latest_time(self) -> float | None:
        return None if self._origin is None else self._origin + self.sweep_state.time

    def _record(self, fact: facts.Fact, time: float | None) -> None:
        """Apply a fact, and keep it for the next commit. The sweep's clock never goes back."""
        moment = clock.time() if time is None else time
        if self._origin is None:
            self._origin = moment - self.sweep_state.time
        fact.time = max(round(moment - self._origin, 6), self.sweep_state.time)
        self._apply(fact)
        self._unwritten.append(fact)

    def _apply(self, fact: facts.Fact) -> None:
        self.sweep_state.apply(fact)
        if isinstance(fact, facts.Created) and fact.key:
            self._ids[fact.key] = fact.trial

    def _config(self, values: Mapping[str, object] | None) -> Config:
        config: Config = self._hide(recorded(values or {}))
        return config

    def _metrics(self, values: Mapping[str, object]) -> Metrics:
        renamed = {self._names.get(name, name): value for name, value in values.items()}
        return self._plain(renamed, list(self._names.values()))

    def _plain(self, values: Mapping[str, object], objectives: Sequence[str]) -> Metrics:
        """Return the values that the record can hold, with secrets hidden."""
        kept: Metrics = {}
        for name, value in values.items():
            with suppress(InputError):
                kept |= plain_metrics({name: value}, None, objectives)
        hidden: Metrics = self._hide(kept)
        return hidden
