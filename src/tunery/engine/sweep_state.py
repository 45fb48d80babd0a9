"""The state of a sweep, folded from its facts. A live controller and a reader use the same fold."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any

from msgspec.structs import replace

from tunery.engine.spending import Spending
from tunery.model import facts
from tunery.model.code import WRITTEN, hash_after_edit
from tunery.model.facts import Amended, Fact, Status
from tunery.model.spec import Objective, Spec
from tunery.model.trends import Trend
from tunery.model.trials import ENDED, Checkpoint, Curve, TrialState, as_score, next_report
from tunery.model.values import Step, config_key


class SweepState:
    spec: Spec
    """The latest controller's, as amended since. It is there from the first fact on."""
    opened: facts.Opened
    """The latest, whose spec is without the amendments."""

    def __init__(self) -> None:
        self.size = 0
        self.sweep = ""
        self.epoch = 0
        self.time = 0.0
        self.opened_at = 0.0
        self.closed: facts.Closed | None = None
        self.warnings: list[str] = []
        self.hosts: dict[str, facts.Joined] = {}
        self.awaited = ""
        self.paths: dict[tuple[str, ...], None] = {}
        """Every parameter that the space has ever had."""
        self.code: dict[str, str] = {}
        """The hash of each part of the code, as this run began or as a trial first loaded it."""

        self.trials: list[TrialState] = []
        self.counts: Counter[Status] = Counter()
        self.children = 0
        self.added = 0
        self.endings: list[int] = []
        """Trial ids in the order that they ended."""
        self.has_results = False
        self.spending = Spending()
        self.holders: Counter[str] = Counter()
        """How many trials hold each checkpoint."""

        # Trials by id, each group in order of arrival.
        self.unstarted: dict[int, TrialState] = {}
        self.queued: dict[int, TrialState] = {}
        self.running: dict[int, TrialState] = {}
        self.waiting: dict[int, TrialState] = {}

        self._objective: Objective | None = None
        self._others: tuple[Objective, ...] = ()
        # Filled only under `repeats`.
        self._runs_by_config: dict[Hashable, list[TrialState]] = {}
        self._runs_by_trial: dict[int, list[TrialState]] = {}

    @property
    def originals(self) -> int:
        """How many trials count against the budget, which children don't."""
        return len(self.trials) - self.children

    def trial(self, trial_id: int) -> TrialState:
        return self.trials[trial_id - 1]

    def runs_of(self, trial: TrialState) -> Sequence[TrialState]:
        """The trials that are judged as one with it, itself included."""
        return self._runs_by_trial.get(trial.id) or (trial,)

    def due_step(self, trial: TrialState) -> Step | None:
        """Return the step at which the trial's grant ends, as far as steps can tell."""
        spec, until = self.spec, trial.until
        if until is None:
            return None
        if spec.clock != "step":
            until = math.floor(trial.step) + 1
        elif spec.max_steps and trial.max_steps and trial.max_steps != spec.max_steps:
            step = math.floor(min(until / spec.max_steps, 1) * trial.max_steps)
            until = step + (spec.scaled(step, trial.max_steps) < until)
        # A sparse report may have passed the new grant too, and its worker would wait for ever.
        return max(until, spec.min_steps or 0, next_report(trial.step))

    def apply(self, fact: Fact) -> None:
        self.size += 1
        self.time = fact.time
        if update := _UPDATES.get(type(fact)):
            update(self, self.trials[fact.trial - 1], fact)  # type: ignore[union-attr, operator]
            return
        match fact:
            case facts.Created():
                self._create(fact)
            case facts.Opened():
                self._open(fact)
            case facts.Amended(trials, expected, workers):
                self.spec = replace(self.spec, trials=trials, expected=expected, workers=workers)
            case facts.Closed():
                self.closed = fact
            case facts.Warned():
                self.warnings.append(fact.text)
            case facts.Joined():
                self.hosts[fact.host] = fact
            case facts.Left():
                self.hosts.pop(fact.host, None)
            case facts.Awaited():
                self.awaited = fact.reason

    def _open(self, fact: facts.Opened) -> None:
        self.spec, self.epoch, self.opened_at, self.closed = fact.spec, fact.epoch, fact.time, None
        self.sweep, self.opened, self.hosts, self.awaited = fact.sweep, fact, {}, ""
        self.paths.update(dict.fromkeys(fact.spec.paths))
        self.code = dict(fact.spec.target.parts)
        self._objective, self._others = fact.spec.objective, fact.spec.objectives[1:]
        self.spending.open(has_max_steps=fact.spec.max_steps is not None)
        for trial in self.running.values():
            self.spending.advance(trial)
        if fact.spec.repeats > 1:
            for trial in self.trials[len(self._runs_by_trial) :]:
                self._join_runs(trial)

    def _join_runs(self, trial: TrialState) -> None:
        runs = self._runs_by_config.setdefault(config_key(trial.config), [])
        runs.append(trial)
        self._runs_by_trial[trial.id] = runs

    def _create(self, fact: facts.Created) -> None:
        trial = TrialState(fact.trial, fact.config, fact.seed, fact.origin, fact.parent)
        trial.reason, trial.others = fact.reason, (None,) * len(self._others)
        trial.max_steps = fact.max_steps or self.spec.max_steps
        self.added += fact.origin == "added"
        if self.spec.repeats > 1:
            self._join_runs(trial)
        if self._objective and self.spec.score != "last":
            trial.curve = Curve(self._objective, self.spec.score)
            trial.other_curves = tuple(Curve(other, self.spec.score) for other in self._others)
        if fact.parent is not None:
            parent = self.trial(fact.parent)
            self.children += 1
            if parent.latest:
                step = trial.inherited = parent.latest.step
                trial.curve = parent.curve and parent.curve.for_child(step)
                trial.other_curves = tuple(each.for_child(step) for each in parent.other_curves)
                if parent.best and parent.best.path != parent.latest.path:
                    self._hold(trial, parent.best)
                trial.best = parent.best
                self._hold(trial, parent.latest)
                self._rewind(trial, parent.latest)
        self.trials.append(trial)
        self.counts["pending"] += 1
        self.unstarted[trial.id] = trial

    def _grant(self, trial: TrialState, fact: facts.Granted) -> None:
        trial.until, trial.released = fact.until, False
        if fact.config is not None:
            trial.config = fact.config
        if trial.status == "running":
            self.waiting.pop(trial.id, None)
        else:
            self._move(trial, "pending", self.queued)

    def _launch(self, trial: TrialState, fact: facts.Launched) -> None:
        self._rewind(trial, trial.latest)
        trial.starts += (trial.latest.step if trial.latest else None,)
        trial.loaded, trial.allocation, trial.code = trial.latest, fact.allocation, fact.code
        trial.launched_at, trial.reason, trial.error, trial.released = fact.time, "", "", False
        self._move(trial, "running", self.running)
        self.spending.launch(trial, fact.allocation, fact.time)

    def _load(self, trial: TrialState, fact: facts.Loaded) -> None:
        for part, now in fact.parts.items():
            if now == WRITTEN:
                self.code.pop(part, None)
            elif trial.code and (before := self.code.setdefault(part, now)) != now:
                trial.code = hash_after_edit(trial.code, before, now)

    def _reach(self, trial: TrialState, fact: facts.Reached) -> None:
        trial.resumable = fact.resumable
        self.waiting[trial.id] = trial

    def _release(self, trial: TrialState, fact: facts.Released) -> None:
        trial.released = True

    def _note(self, trial: TrialState, fact: facts.Noted) -> None:
        trial.notes.update(fact.values)

    def _delay(self, trial: TrialState, fact: facts.Delayed) -> None:
        trial.reason = fact.reason

    def _reopen(self, trial: TrialState, fact: facts.Reopened) -> None:
        trial.failures = trial.kills = 0
        trial.reason = trial.error = ""
        self._rewind(trial, None)
        self._move(trial, "pending", self.unstarted)

    def _halt(self, trial: TrialState, fact: facts.Halted) -> None:
        trial.halt = fact
        # One that is only interrupted still needs the scheduler's answer, for when it resumes.
        if fact.outcome != "interrupted":
            self.waiting.pop(trial.id, None)

    def _report(self, trial: TrialState, fact: facts.Reported) -> None:
        if fact.step > trial.step:
            trial.step = fact.step
            if self.spec.budget and trial.allocation:
                self.spending.advance(trial)
        trial.metrics.update(fact.metrics)
        if (clock := self.spec.clock) == "step":
            trial.position = self._scaled(trial, trial.step) if self.spec.length else trial.step
        elif clock == "time":
            trial.position = trial.seconds_at(fact.time)
        elif isinstance(reading := fact.metrics.get(clock), int | float) and reading == reading:
            trial.position = reading
        if self._objective and (value := fact.metrics.get(self._objective.metric)) is not None:
            score = as_score(value)
            if trial.trend is None:
                trial.trend = Trend(fact.step, self._objective.loss(score))
            else:
                trial.trend.add(fact.step, self._objective.loss(score))
            if trial.curve is None:
                trial.score = score
            else:
                trial.curve.add(fact.step, value)
                trial.score = trial.curve.score
            self.has_results |= trial.score is not None
        if self._others:
            for curve in trial.other_curves:
                if (value := fact.metrics.get(curve.objective.metric)) is not None:
                    curve.add(fact.step, value)
            self._score_others(trial)

    def _scaled(self, trial: TrialState, step: Step) -> Step:
        return self.spec.scaled(step, trial.max_steps)

    def _score_others(self, trial: TrialState) -> None:
        if trial.other_curves:
            trial.others = tuple(curve.score for curve in trial.other_curves)
        else:
            trial.others = tuple(as_score(trial.metrics.get(each.metric)) for each in self._others)

    def _save(self, trial: TrialState, fact: facts.Saved) -> None:
        position = self._scaled(trial, fact.step) if self.spec.clock == "step" else trial.position
        metrics, seconds = dict(fact.metrics or trial.metrics), trial.seconds_at(fact.time)
        saved = Checkpoint(
            fact.path,
            trial.config,
            fact.step,
            position,
            fact.size,
            metrics,
            seconds,
            copy(trial.trend),
            fact.memo,
        )
        self._hold(trial, saved)
        trial.kills = 0
        if fact.best:
            trial.best = trial.latest

    def _hold(self, trial: TrialState, checkpoint: Checkpoint) -> None:
        trial.held += (checkpoint,)
        trial.latest = checkpoint
        self.holders[checkpoint.path] += 1

    def _discard(self, trial: TrialState, fact: facts.Discarded) -> None:
        path = fact.path
        trial.held = tuple(checkpoint for checkpoint in trial.held if checkpoint.path != path)
        if trial.latest and trial.latest.path == path:
            trial.latest = None
        if trial.best and trial.best.path == path:
            trial.best = None
        self.holders[path] -= 1
        if not self.holders[path]:
            del self.holders[path]

    def _end(self, trial: TrialState, fact: facts.Ended) -> None:
        trial.seconds = trial.seconds_at(fact.time)
        trial.reason, trial.error = fact.reason, fact.error
        if allocation := trial.allocation:
            self.spending.leave(trial, allocation, fact.time)
        trial.halt = trial.loaded = trial.allocation = None
        trial.failures += fact.outcome == "failed"
        trial.kills += fact.killed
        trial.step = max(trial.step, fact.step)
        trial.metrics.update(fact.metrics)
        trial.metrics.update(fact.result or ())
        trial.score, trial.others, status = fact.score, fact.others, fact.status
        self._move(trial, status, self.queued if status == "pending" else None)
        if status in ENDED:
            self.endings.append(trial.id)
            trial.trend = fact.trend  # A reader passes over the reports of an ended trial.
        is_scored = trial.score is not None or (status == "completed" and not self._objective)
        self.has_results |= is_scored
        self.spending.settle(
            trial,
            has_run=allocation is not None,
            is_whole=is_scored and status == "completed",
            has_given_up=status in ENDED or fact.retry,
        )

    def _rewind(self, trial: TrialState, checkpoint: Checkpoint | None) -> None:
        """Forgets what the trial reported after a checkpoint, since it will do that work again."""
        self.spending.rewind(trial, checkpoint.step if checkpoint else 0)
        trial.step = checkpoint.step if checkpoint else 0
        trial.position = checkpoint.position if checkpoint else 0
        trial.metrics = dict(checkpoint.metrics) if checkpoint else {}
        trial.seconds = checkpoint.seconds if checkpoint else 0.0
        trial.trend = copy(checkpoint.trend) if checkpoint else None
        if trial.curve:
            last_step = checkpoint.step if checkpoint else -1
            for curve in (trial.curve, *trial.other_curves):
                curve.rewind(last_step)
            trial.score = trial.curve.score
        elif self._objective:
            trial.score = as_score(trial.metrics.get(self._objective.metric))
        if self._others:
            self._score_others(trial)

    def _move(self, trial: TrialState, status: Status, group: dict[int, TrialState] | None) -> None:
        if trial.status == "running":
            del self.running[trial.id]
            self.waiting.pop(trial.id, None)
        elif not self.queued.pop(trial.id, None):
            self.unstarted.pop(trial.id, None)
        if group is not None:
            group[trial.id] = trial
        self.counts[trial.status] -= 1
        self.counts[status] += 1
        trial.status = status


# What each fact about one trial does to it. A table, since a `match` tries its cases one by one.
_UPDATES: dict[type, Callable[[SweepState, TrialState, Any], None]] = {
    facts.Granted: SweepState._grant,
    facts.Delayed: SweepState._delay,
    facts.Launched: SweepState._launch,
    facts.Loaded: SweepState._load,
    facts.Reported: SweepState._report,
    facts.Reached: SweepState._reach,
    facts.Saved: SweepState._save,
    facts.Released: SweepState._release,
    facts.Discarded: SweepState._discard,
    facts.Noted: SweepState._note,
    facts.Halted: SweepState._halt,
    facts.Ended: SweepState._end,
    facts.Reopened: SweepState._reopen,
}


def carried_over_amendment(sweep_state: SweepState, new: Spec) -> Amended | None:
    """Each holds for as long as the sweep is run with the value that it overruled."""
    if not sweep_state.size:
        return None
    given, amended = sweep_state.opened.spec, sweep_state.spec
    is_same_budget = (new.trials, new.expected) == (given.trials, given.expected)
    budget = amended if is_same_budget else new
    workers = amended.workers if new.workers == given.workers else new.workers
    if (budget.trials, workers) == (new.trials, new.workers):
        return None
    return Amended(budget.trials, budget.expected, workers)
