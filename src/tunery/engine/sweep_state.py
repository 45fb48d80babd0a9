"""The current state of a sweep, which is built by applying its facts in order.

The engine keeps one for a live sweep. A reader, such as `tn.load` or the dashboard, builds its own
from the record with the same code, so both see the same state.
"""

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
from tunery.model.hints import hinted_values, split_request
from tunery.model.spec import Objective, Spec
from tunery.model.trends import Trend
from tunery.model.trials import ENDED, Checkpoint, Curve, TrialState, as_score, next_report
from tunery.model.values import Step, config_key, object_key
from tunery.space.discovery import Discovery


class SweepState:
    """The trials of a sweep, and its totals. Only `apply` changes them."""

    spec: Spec
    """The settings of the latest run, with any amendments. The first fact sets it.

    Its space also has the parameters that trials have drawn.
    """
    opened: facts.Opened
    """The latest `Opened` fact. Its spec has any edits of the space, but no amendments or draws."""

    def __init__(self) -> None:
        self.size = 0
        """The number of facts that have been applied."""
        self.sweep = ""
        """The sweep's unique id."""
        self.epoch = 0
        """The number of the latest run."""
        self.time = 0.0
        """The time of the latest fact, in seconds on the sweep's clock."""
        self.opened_at = 0.0
        """The time at which the latest run began."""
        self.closed: facts.Closed | None = None
        """The fact that ended the latest run. It is None during a run, and after a crash."""
        self.warnings: list[str] = []
        self.hosts: dict[str, facts.Joined] = {}
        self.awaited = ""
        """Why requested hosts have not joined yet. It is empty if none is missing."""
        self.paths: dict[tuple[str, ...], None] = {}
        """The path of every parameter that the space has ever had, as an ordered set."""
        self.discovery = Discovery()
        """The parameters that trials have drawn with `tn.suggest`."""
        self.literals: dict[str, str] = {}
        """The values that JSON changes, such as tuples, as Python writes them."""
        self.code: dict[str, str] = {}
        """The hash of each part of the code, as this run began or as a trial first loaded it."""

        self.trials: list[TrialState] = []
        """All trials, in order of id. Ids start at 1."""
        self.counts: Counter[Status] = Counter()
        self.children = 0
        """The number of trials that a scheduler gave a parent, as in population based training."""
        self.reruns: list[int] = []
        """The ids of the fresh runs of confirmations, and of the longer runs."""
        self.added = 0
        """The number of trials that the user added to the live sweep."""
        self.imported = 0
        """The number of trials that are from another tool."""
        self.baseline = 0
        """The id of the trial that runs the first config of `initial`, or 0."""
        self.endings: list[int] = []
        """Trial ids in the order that they ended."""
        self.has_results = False
        """True once a trial has a score, or has completed in a sweep without objectives."""
        self.spending = Spending()
        self.holders: Counter[str] = Counter()
        """The number of trials that hold each checkpoint, by its path."""

        # Trials by id, each group in order of arrival.
        self.unstarted: dict[int, TrialState] = {}
        """The trials that the scheduler has yet to give a `Run`."""
        self.queued: dict[int, TrialState] = {}
        """The trials that may run, and need resources."""
        self.running: dict[int, TrialState] = {}
        """The trials that have an attempt in progress."""
        self.waiting: dict[int, TrialState] = {}
        """The running trials that have used their grant, and need the scheduler's decision."""

        self._objective: Objective | None = None
        self._other_objectives: tuple[Objective, ...] = ()
        # These group the trials that have the same config. They are filled only under `repeats`.
        self._runs_by_config: dict[Hashable, list[TrialState]] = {}
        self._runs_by_trial: dict[int, list[TrialState]] = {}

    @property
    def originals(self) -> int:
        """Return the number of trials that count toward `trials`. Children and reruns don't."""
        return len(self.trials) - self.children - len(self.reruns)

    def reruns_of(self, origin: facts.Origin) -> list[TrialState]:
        """Return the fresh runs for `confirm`, or the longer runs for `longer`."""
        return [run for run in map(self.trial, self.reruns) if run.origin == origin]

    def trial(self, trial_id: int) -> TrialState:
        return self.trials[trial_id - 1]

    def runs_of(self, trial: TrialState) -> Sequence[TrialState]:
        """Return the trials that repeat this trial's config, including the trial itself."""
        return self._runs_by_trial.get(trial.id) or (trial,)

    def due_step(self, trial: TrialState) -> Step | None:
        """Return the step at which the trial's grant ends, or None if it may run to its end.

        With a `time_attr` that step can't be known, so this is the next step.
        """
        spec, until = self.spec, trial.until
        if until is None:
            return None
        if spec.clock != "step":
            until = math.floor(trial.step) + 1
        elif spec.length and spec.max_steps and trial.max_steps not in (None, spec.max_steps):
            assert trial.max_steps is not None
            step = math.floor(min(until / spec.max_steps, 1) * trial.max_steps)
            until = step + (spec.scaled(step, trial.max_steps) < until)
        # A sparse report may have passed the new grant too, and its worker would wait for ever.
        return max(until, spec.min_steps or 0, next_report(trial.step))

    def apply(self, fact: Fact) -> None:
        """Update the state with the next fact."""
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
                self.spec = self.spec.with_counts(trials, expected, workers)
            case facts.Edited(spec):
                self.opened, old = replace(self.opened, spec=spec), self.spec
                self.spec = spec.with_counts(old.trials, old.expected, old.workers)
                self._declare(spec)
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
        self._declare(fact.spec)
        self.code = dict(fact.spec.target.parts)
        self._objective, self._other_objectives = fact.spec.objective, fact.spec.objectives[1:]
        self.spending.open(has_max_steps=fact.spec.max_steps is not None)
        for trial in self.running.values():
            self.spending.advance(trial)
        if fact.spec.repeats > 1:
            for trial in self.trials[len(self._runs_by_trial) :]:
                self._group_by_config(trial)

    def _declare(self, spec: Spec) -> None:
        """Take on the declared parameters of a run, or of an edit."""
        self.paths.update(dict.fromkeys(spec.paths))
        self.literals |= spec.literals
        self.discovery.open(spec)
        first = spec.initial[0] if spec.has_baseline else None
        self.baseline = next((t.id for t in self.trials if first and t.request == first), 0)
        self._show_draws()

    def _show_draws(self) -> None:
        """Bring the drawn parameters into the spec, so that readers see one whole space."""
        declared, drawn = self.opened.spec, self.discovery.entries()
        requests = map(split_request, declared.initial)
        initial = [config | hinted_values(hints) for config, hints in requests]
        if self.baseline:
            initial[0] = self.trial(self.baseline).config
        paths = (*declared.paths, *((name,) for name in drawn))
        space = declared.space | drawn
        self.spec = replace(self.spec, space=space, paths=paths, initial=tuple(initial))

    def _draw(self, trial: TrialState, fact: facts.Drawn) -> None:
        name, version = fact.name, self.discovery.version
        self.discovery.draw(name, fact.domain, trial.config, trial.draws)
        trial.config = trial.config | {name: fact.value}
        if name not in trial.drawn:
            trial.drawn += (name,)
        self.paths[name,] = None
        if fact.literal:
            self.literals[object_key(name, fact.value)] = fact.literal
        if self.discovery.version != version or trial.id == self.baseline:
            self._show_draws()

    def _group_by_config(self, trial: TrialState) -> None:
        is_alone = trial.origin in ("confirm", "imported")
        key = trial.id if is_alone else (config_key(trial.request), trial.stage)
        runs = self._runs_by_config.setdefault(key, [])
        runs.append(trial)
        self._runs_by_trial[trial.id] = runs

    def _create(self, fact: facts.Created) -> None:
        """Add a new trial. One with a parent inherits that trial's checkpoints and scores."""
        trial = TrialState(fact.trial, fact.config, fact.seed, fact.origin, fact.parent)
        trial.reason, trial.others = fact.reason, (None,) * len(self._other_objectives)
        trial.max_steps, trial.source = fact.max_steps or self.spec.max_steps, fact.source
        trial.stage = self.spec.stage
        trial.hints = fact.hints
        if earlier := fact.source or fact.parent:
            donor = self.trial(earlier)
            trial.config, trial.drawn = trial.config | donor.draws, donor.drawn
            trial.hints = donor.hints if fact.source else {}
        if fact.origin == "initial" and self.spec.has_baseline and not self.baseline:
            self.baseline = trial.id if trial.request == self.opened.spec.initial[0] else 0
        self.added += fact.origin == "added"
        self.imported += fact.origin == "imported"
        if fact.source is not None:
            self.reruns.append(trial.id)
        if self.spec.repeats > 1:
            self._group_by_config(trial)
        if self._objective and self.spec.score != "last":
            trial.curve = Curve(self._objective, self.spec.score)
            trial.other_curves = tuple(
                Curve(other, self.spec.score) for other in self._other_objectives
            )
        if fact.parent is not None:
            parent = self.trial(fact.parent)
            self.children += fact.source is None
            # Under `score: best`, a trial that has ended keeps only its best checkpoint.
            if start := parent.latest or (parent.best if fact.source else None):
                self._inherit(trial, parent, start)
        self.trials.append(trial)
        self.counts["pending"] += 1
        self.unstarted[trial.id] = trial

    def _inherit(self, trial: TrialState, parent: TrialState, start: Checkpoint) -> None:
        trial.inherited, trial.unextendable = start.step, parent.unextendable
        trial.curve = parent.curve and parent.curve.for_child(start.step)
        trial.other_curves = tuple(curve.for_child(start.step) for curve in parent.other_curves)
        if parent.best and parent.best.path != start.path:
            self._hold_checkpoint(trial, parent.best)
        trial.best = parent.best
        self._hold_checkpoint(trial, start)
        self._rewind(trial, start)

    def _grant(self, trial: TrialState, fact: facts.Granted) -> None:
        trial.until, trial.released = fact.until, False
        if fact.config is not None:
            trial.config = fact.config | trial.draws
        if trial.status == "running":
            self.waiting.pop(trial.id, None)
        else:
            self._set_status(trial, "pending", self.queued)

    def _launch(self, trial: TrialState, fact: facts.Launched) -> None:
        """Start an attempt. The trial goes back to its latest checkpoint, or to step 0."""
        self._rewind(trial, trial.latest)
        trial.starts += (trial.latest.step if trial.latest else None,)
        trial.loaded, trial.allocation, trial.code = trial.latest, fact.allocation, fact.code
        trial.launched_at, trial.reason, trial.error, trial.released = fact.time, "", "", False
        if self.spec.run_options is None:
            trial.unextendable = "unknown"
        self._set_status(trial, "running", self.running)
        self.spending.launch(trial, fact.allocation, fact.time)

    def _load(self, trial: TrialState, fact: facts.Loaded) -> None:
        """Remember the hashes of new files, and update the trial's code hash for edited ones."""
        for part, digest in fact.parts.items():
            if digest == WRITTEN:
                self.code.pop(part, None)
            elif trial.code and (recorded := self.code.setdefault(part, digest)) != digest:
                trial.code = hash_after_edit(trial.code, recorded, digest)

    def _reach(self, trial: TrialState, fact: facts.Reached) -> None:
        trial.resumable = fact.resumable
        self.waiting[trial.id] = trial

    def _release(self, trial: TrialState, fact: facts.Released) -> None:
        trial.released = True

    def _note(self, trial: TrialState, fact: facts.Noted) -> None:
        trial.notes.update(fact.values)

    def _hinder(self, trial: TrialState, fact: facts.Unextendable) -> None:
        trial.unextendable = fact.cause

    def _delay(self, trial: TrialState, fact: facts.Delayed) -> None:
        trial.reason = fact.reason

    def _reopen(self, trial: TrialState, fact: facts.Reopened) -> None:
        trial.failures = trial.kills = 0
        trial.reason = trial.error = ""
        self._rewind(trial, None)
        self._set_status(trial, "pending", self.unstarted)

    def _halt(self, trial: TrialState, fact: facts.Halted) -> None:
        trial.halt = fact
        # An interrupted trial still needs the scheduler's decision, for when it resumes.
        if fact.outcome != "interrupted":
            self.waiting.pop(trial.id, None)

    def _report(self, trial: TrialState, fact: facts.Reported) -> None:
        """Update the trial's step, metrics, position and scores from a report."""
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
        if self._other_objectives:
            for curve in trial.other_curves:
                if (value := fact.metrics.get(curve.objective.metric)) is not None:
                    curve.add(fact.step, value)
            self._score_others(trial)

    def _scaled(self, trial: TrialState, step: Step) -> Step:
        """Convert a step of this trial to the scale that trials of all lengths share."""
        return self.spec.scaled(step, trial.max_steps)

    def _score_others(self, trial: TrialState) -> None:
        """Update the trial's scores on the objectives after the first."""
        if trial.other_curves:
            trial.others = tuple(curve.score for curve in trial.other_curves)
        else:
            trial.others = tuple(
                as_score(trial.metrics.get(objective.metric))
                for objective in self._other_objectives
            )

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
        self._hold_checkpoint(trial, saved)
        trial.kills = 0
        if fact.best:
            trial.best = trial.latest

    def _hold_checkpoint(self, trial: TrialState, checkpoint: Checkpoint) -> None:
        """Make a checkpoint the trial's latest, and count the trial as one of its holders."""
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
        """Finish the trial's attempt, if it has one, and set its new status and its scores."""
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
        self._set_status(trial, status, self.queued if status == "pending" else None)
        if status in ENDED:
            self.endings.append(trial.id)
            trial.trend = fact.trend  # A reader skips the reports of an ended trial.
        is_scored = trial.score is not None or (status == "completed" and not self._objective)
        self.has_results |= is_scored
        if fact.has_result and status != "pending":
            version = self.discovery.version
            self.discovery.finish(trial.config)
            if self.discovery.version != version:
                self._show_draws()
        self.spending.settle(
            trial,
            has_run=allocation is not None,
            is_whole=is_scored and status == "completed",
            has_given_up=status in ENDED or fact.retry,
        )

    def _rewind(self, trial: TrialState, checkpoint: Checkpoint | None) -> None:
        """Take the trial back to a checkpoint, or to its start if that is None.

        Its later reports are forgotten, since it will do that work again.
        """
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
        if self._other_objectives:
            self._score_others(trial)

    def _set_status(
        self, trial: TrialState, status: Status, group: dict[int, TrialState] | None
    ) -> None:
        """Change the trial's status, and move it from its current group to `group`, if any."""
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


# The method that applies each kind of fact about one trial. A table is faster than a `match`,
# which tries its cases one by one.
_UPDATES: dict[type, Callable[[SweepState, TrialState, Any], None]] = {
    facts.Drawn: SweepState._draw,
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
    facts.Unextendable: SweepState._hinder,
    facts.Halted: SweepState._halt,
    facts.Ended: SweepState._end,
    facts.Reopened: SweepState._reopen,
}


def carried_over_amendment(sweep_state: SweepState, new: Spec) -> Amended | None:
    """Return the earlier amendments that still apply in a new run, or None if none does.

    An amendment of `trials` or `workers` lasts for as long as the sweep is run with the same value
    of that option as before. Giving another value overrides the amendment.
    """
    if not sweep_state.size:
        return None
    original, amended = sweep_state.opened.spec, sweep_state.spec
    is_same_budget = (new.trials, new.expected) == (original.trials, original.expected)
    budget = amended if is_same_budget else new
    workers = amended.workers if new.workers == original.workers else new.workers
    if (budget.trials, workers) == (new.trials, new.workers):
        return None
    return Amended(budget.trials, budget.expected, workers)
