"""Follows a running sweep for a display. Each look costs only as much as what is new."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tunery.analysis.ranking import best_of
from tunery.core.ledger import Ledger
from tunery.display.text import printable, short_path, tally
from tunery.model.configs import flatten
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.units import counted, format_duration
from tunery.model.values import Json, Step

_MOST_ACTIVE = 200
_MOST_RECENT = 200


@dataclass(frozen=True)
class Row:
    id: int
    status: str
    step: Step
    score: float | None
    seconds: float
    reason: str
    values: dict[str, Json]
    is_best: bool = False


@dataclass(frozen=True)
class Frame:
    spec: Spec
    title: str
    done: int
    total: int | None
    share: float | None
    """How much of the budget is used, from 0 to 1."""
    timing: str
    tally: str
    best: Row | None
    active: list[Row]
    ended: list[Row]
    """Since the last frame, or the latest of those."""
    skipped: int


class Tracker:
    def __init__(self, folder: Path, ended_before: int) -> None:
        self._folder = folder
        self._ended_before = self._seen = ended_before
        self._best: TrialState | None = None
        self._title = ""

    def frame(self, ledger: Ledger, now: float) -> Frame:
        spec = ledger.spec
        if not self._title:
            self._title = self._describe(ledger)
            self._best = best_of(map(ledger.trial, ledger.endings[: self._seen]), spec)
        new = [ledger.trial(trial_id) for trial_id in ledger.endings[self._seen :]]
        self._seen = len(ledger.endings)
        ended = []
        for index, trial in enumerate(new):
            if trial.status != "failed":
                self._best = best_of(filter(None, (self._best, trial)), spec)
            if self._best is trial or index >= len(new) - _MOST_RECENT:
                ended.append(_row(trial, ledger, now, is_best=self._best is trial))

        done = sum(ledger.counts[status] for status in ("completed", "stopped", "failed"))
        total = spec.expected and max(spec.expected + ledger.children, len(ledger.trials))
        elapsed = now - ledger.opened_at
        shares = [done / total] if total else []
        shares += [elapsed / spec.timeout] if spec.timeout else []
        active = (
            *islice(ledger.running.values(), _MOST_ACTIVE),
            *islice(ledger.queued.values(), 1),
        )
        return Frame(
            spec=spec,
            title=self._title,
            done=done,
            total=total,
            share=min(1.0, max(shares)) if shares else None,
            timing=self._timing(spec, elapsed, None if total is None else total - done),
            tally=tally(ledger.counts),
            best=_row(self._best, ledger, now, is_best=True) if self._best else None,
            active=[_row(trial, ledger, now) for trial in active],
            ended=ended,
            skipped=len(new) - len(ended),
        )

    def _timing(self, spec: Spec, elapsed: float, remaining: int | None) -> str:
        estimates = [max(0.0, spec.timeout - elapsed)] if spec.timeout else []
        if remaining is not None and (ended := self._seen - self._ended_before) >= 3:
            estimates.append(elapsed / ended * remaining)
        left = f", about {format_duration(max(1, round(min(estimates))))} left" if estimates else ""
        return f"{format_duration(round(elapsed))} elapsed{left}"

    def _describe(self, ledger: Ledger) -> str:
        spec = ledger.spec
        aim = f" to {spec.objective}" if spec.objective else ""
        verb = f"Resuming after {counted(self._seen, 'trial')}: tuning" if self._seen else "Tuning"
        return printable(
            f"{verb} {spec.target.name}{aim} with {spec.search.name} and {spec.scheduler.name}, "
            f"in {short_path(self._folder)}"
        )


def _row(trial: TrialState, ledger: Ledger, now: float, is_best: bool = False) -> Row:
    values, seconds = flatten(trial.config, ledger.paths), trial.seconds_at(now)
    reason = printable(trial.reason)
    return Row(trial.id, trial.status, trial.step, trial.score, seconds, reason, values, is_best)
