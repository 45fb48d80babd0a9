"""Turns the state of a running sweep into frames, which the progress displays draw.

The cost of a frame depends on what is new since the last one, and not on the size of the sweep.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from tunery.analysis.outcomes import best_trial
from tunery.display.placements import PlacementWatcher
from tunery.display.summary import balances_of, budget_lines, named_scores, runs_text, score_cells
from tunery.display.text import format_counts, printable
from tunery.engine.sweep_state import SweepState
from tunery.model.ranking import pool_repeats, rank_key, winner
from tunery.model.spec import Spec, aim_of
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted, format_duration
from tunery.model.values import Json, Step, flatten

_MOST_ACTIVE = 200
_MOST_RECENT = 200


@dataclass(frozen=True)
class TrialRow:
    """What a display shows of one trial."""

    id: int
    status: str
    step: Step
    max_steps: int | None
    score: float | None
    scores: list[str]
    """The formatted score of each objective."""
    result: str
    """The scores with their names."""
    seconds: float
    reason: str
    values: dict[str, Json]
    """The config, by dotted name."""
    is_best: bool = False
    mean: str = ""
    """A phrase on the mean of its config's runs, if that has made it the best."""


@dataclass(frozen=True)
class ProgressFrame:
    """A copy of all that a display shows at one moment."""

    spec: Spec
    title: str
    done: int
    total: int | None
    share: float | None
    """How much of the sweep is done, from 0 to 1, or None if it has no known end."""
    timing: str
    """The time elapsed, and an estimate of the time left."""
    tally: str
    """The number of trials by status."""
    best: TrialRow | None
    active: list[TrialRow]
    ended: list[TrialRow]
    """The trials that ended since the last frame. If they are many, only the latest and best."""
    skipped: int
    """How many trials were left out of `ended`."""
    remarks: list[str]
    """Lines on the budget, the workers and the scheduler, such as one for each bracket."""
    changes: list[str]
    """A line for each trial that has moved or was resized since the last frame."""

    @property
    def caption(self) -> str:
        """The text beside a progress bar."""
        total = f"/{self.total:,}" if self.total else ""
        return f"{self.done:,}{total} trials, {self.timing}"


class ProgressTracker:
    """Makes the frames of one run of a sweep, and remembers the best trial between them.

    `ended_before` and `tried_before` count the trials of earlier runs, if the sweep was resumed.
    """

    def __init__(
        self, location: str, ended_before: int, tried_before: int, scheduler: object
    ) -> None:
        self._location = location
        self._seen = ended_before
        self._tried_before = tried_before
        # Both methods are optional. A scheduler that pauses trials knows best how much is left.
        self._remarks: Callable[[], list[str]] = getattr(scheduler, "describe", list)
        self._share: Callable[[], float | None] = getattr(scheduler, "share_done", lambda: None)
        self._share_at_first: float | None = None
        self._best: TrialState | None = None
        self._title = ""
        self._placements = PlacementWatcher()

    def frame(self, sweep_state: SweepState, now: float) -> ProgressFrame:
        """Return the next frame. Each trial that ends is reported in only one frame."""
        spec = sweep_state.spec
        if not self._title:
            self._title = self._describe(sweep_state)
            earlier = map(sweep_state.trial, sweep_state.endings[: self._seen])
            self._best = best_trial(sweep_state.trials if sweep_state.reruns else earlier, spec)
        new = [sweep_state.trial(trial_id) for trial_id in sweep_state.endings[self._seen :]]
        self._seen = len(sweep_state.endings)
        ended = []
        if sweep_state.reruns and new:
            self._best = best_trial(sweep_state.trials, spec)
        for index, trial in enumerate(new):
            if sweep_state.reruns:
                is_best = trial is self._best
            else:
                is_best = trial.status != "failed" and self._takes_lead(trial, sweep_state)
            if is_best or index >= len(new) - _MOST_RECENT:
                row = _row(trial, sweep_state, now, is_best)
                if is_best and self._best and self._best.pooled:
                    mean = f"{runs_text(self._best, spec)} is {named_scores(self._best, spec)}"
                    row = replace(row, mean=mean)
                ended.append(row)

        done, total, share = _progress(sweep_state, self._share())
        if spent := [
            min(1.0, balance.spent / balance.limit) for balance in balances_of(sweep_state, now)
        ]:
            share = max(share or 0.0, *spent)
        elapsed = now - sweep_state.opened_at
        shares = [part for part in (share, spec.timeout and elapsed / spec.timeout) if part]
        active = (
            *islice(sweep_state.running.values(), _MOST_ACTIVE),
            *islice(sweep_state.queued.values(), 1),
        )
        # One run that is under way says too little of its config.
        best = (
            self._best
            if spec.repeats > 1 or sweep_state.reruns
            else best_trial(filter(None, (self._best, *active)), spec)
        )
        remarks = (
            *budget_lines(sweep_state, now),
            *_worker_remarks(sweep_state),
            *(_confirming_remarks(sweep_state) or self._remarks()),
        )
        return ProgressFrame(
            spec=spec,
            title=self._title,
            done=done,
            total=total,
            share=min(1.0, max(shares, default=0)) if total or spent or spec.timeout else None,
            timing=self._timing(spec, elapsed, share),
            tally=format_counts(sweep_state.counts),
            best=_row(best, sweep_state, now, is_best=True) if best else None,
            active=[_row(trial, sweep_state, now) for trial in active if trial is not best],
            ended=ended,
            skipped=len(new) - len(ended),
            remarks=[printable(line) for line in remarks],
            changes=[printable(line) for line in self._placements.changes(sweep_state, new)],
        )

    def _takes_lead(self, trial: TrialState, sweep_state: SweepState) -> bool:
        """Update the best trial with one that has ended. Return True if that is the new best."""
        spec, runs = sweep_state.spec, sweep_state.runs_of(trial)
        judged = pool_repeats([run for run in runs if run.status in ENDED] or runs, spec)
        if self._best and len(runs) > spec.repeats and any(self._best.id == run.id for run in runs):
            # A run beyond `repeats` can make the best config's mean worse.
            self._best = best_trial(
                (other for other in sweep_state.trials if other.status in ENDED), spec
            )
        elif judged.score is not None and (
            self._best is None or _better_of(judged, self._best, spec) is judged
        ):
            self._best = judged
            # Several of a config's runs may end between two frames, and one line will do.
            is_whole = len(judged.pooled) >= spec.repeats and trial is judged.pooled[-1]
            return spec.repeats == 1 or is_whole
        return False

    def _timing(self, spec: Spec, elapsed: float, share: float | None) -> str:
        """Format the time elapsed, and the time left once that can be estimated."""
        estimates = [max(0.0, spec.timeout - elapsed)] if spec.timeout else []
        if share is not None:
            self._share_at_first = share if self._share_at_first is None else self._share_at_first
            # A first trial or two say little of the rest.
            enough = min(0.05 if spec.budget else 0.2, 2.5 / (spec.expected or 1))
            if (gained := share - self._share_at_first) >= enough:
                estimates.append(elapsed / gained * (1 - share))
        left = f", about {format_duration(max(1, round(min(estimates))))} left" if estimates else ""
        return f"{format_duration(round(elapsed))} elapsed{left}"

    def _describe(self, sweep_state: SweepState) -> str:
        """Return the title, which says what is tuned, how and where."""
        spec = sweep_state.spec
        aim = f" to {aim_of(spec.objectives)}" if spec.objective else ""
        tried = self._tried_before
        verb = f"Resuming after {counted(tried, 'trial')}: tuning" if tried else "Tuning"
        if spec.only_confirms:
            return printable(
                f"Confirming the best configs of {spec.target.name}, in {self._location}"
            )
        how = f"search: {spec.search.name}, scheduler: {spec.scheduler.name}"
        return printable(f"{verb} {spec.target.name}{aim} ({how}), in {self._location}")


def _worker_remarks(sweep_state: SweepState) -> list[str]:
    """Return a line on the workers that have joined or are awaited, unless all is local."""
    if sweep_state.spec.executor == "local" and len(sweep_state.hosts) < 2:
        return []
    if not sweep_state.hosts:
        return [f"Waiting for workers: {sweep_state.awaited}"] if sweep_state.awaited else []
    return [
        f"Workers: {len(sweep_state.hosts)}"
        + f"; {sweep_state.awaited}" * bool(sweep_state.awaited)
    ]


def _confirming_remarks(sweep_state: SweepState) -> list[str]:
    """Return a line on the fresh runs, while some have yet to end."""
    fresh = sweep_state.reruns_of("confirm")
    if not (left := [run for run in fresh if run.status not in ENDED]):
        return []
    ids = ", ".join(
        map(str, dict.fromkeys(run.source for run in fresh if run.stage == left[0].stage))
    )
    return [f"Confirming trials {ids} on fresh seeds: {counted(len(left), 'run')} to go"]


def _progress(sweep_state: SweepState, share: float | None) -> tuple[int, int | None, float | None]:
    """Return the number of trials done, the number expected, and the share of the work done.

    The last two are None if the number of trials is open. `share` is the scheduler's own estimate.
    """
    # Each child stands in for a member that has ended.
    done = max(0, sum(sweep_state.counts[status] for status in ENDED) - sweep_state.children)
    spec, reruns = sweep_state.spec, len(sweep_state.reruns)
    if spec.expected is None and not spec.only_confirms:
        return done, None, None
    total = max(0 if spec.only_confirms else spec.expected or 0, sweep_state.originals) + reruns
    if spec.confirm and not reruns:
        total += spec.confirm.most_runs(spec.has_baseline)
    if share is not None and not (reruns or spec.confirm):
        return done, total, min(1.0, share)
    done += sweep_state.counts["paused"]  # Few of them will run again.
    return done, total, done / total


def _row(trial: TrialState, sweep_state: SweepState, now: float, is_best: bool = False) -> TrialRow:
    values, seconds = flatten(trial.config, sweep_state.paths), trial.seconds_at(now)
    scores = (trial.score, score_cells(trial), named_scores(trial, sweep_state.spec))
    reason = printable(trial.reason)
    state = (trial.id, trial.status, trial.step, trial.max_steps)
    return TrialRow(*state, *scores, seconds, reason, values, is_best)


def _better_of(first: TrialState, second: TrialState, spec: Spec) -> TrialState:
    pair = sorted((first, second), key=lambda trial: rank_key(trial, spec))
    return winner(pair[0], pair, spec)
