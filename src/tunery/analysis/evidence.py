"""Gathers what all parts of an explanation rest on: the trials, their ranks and a model of them."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, cached_property
from random import Random
from statistics import mode
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace
from scipy.special import ndtri

from tunery.analysis.axes import Axis, axes_of
from tunery.analysis.confirmation import confirmation_of
from tunery.analysis.history import curve_of
from tunery.analysis.outcomes import best_trials
from tunery.model.ranking import scaled_steps
from tunery.model.spec import Objective
from tunery.model.trials import Curve, TrialState
from tunery.model.values import Json, Step, config_key
from tunery.numerics.effects import Effects, Floats, Indices, Input

if TYPE_CHECKING:
    from tunery.engine.sweep_state import SweepState

History = Callable[[int], list[dict[str, Json]]]
"""Gives a trial's history, from its id."""

FEWEST_TRIALS = 8
"""With fewer trials than this, nothing is said about the parameters."""
_MOST_TRIALS = 200
_MOST_ENTRIES = 100_000
"""The most history entries that are read in order to rank the trials."""
_MOST_RUNGS = 10
_PROBABLE = 0.9
"""A parameter is said to matter if it does with this probability."""
_RANK_WEIGHT = 0.05
_FURTHEST = 100
"""A loss is an outlier if it is this many times further from the good ones than the median is."""
_LEADERS = 10
_TOP = 10
_HUGE = 1e50


class Evidence:
    """A sweep's settled trials. What is slow to compute is computed on first use.

    Attributes:
        searched: The trials of the search, without those that confirm or lengthen another.
        confirmation: The result of running the finalists on fresh seeds, if that was done.
        settled: The searched trials that have a result, or have failed.
        scored: Those of them that have a score and did not fail.
    """

    def __init__(self, sweep_state: "SweepState", history: History) -> None:
        self.sweep_state, self.spec = sweep_state, sweep_state.spec
        self.history = cache(history)
        self.is_population = bool(sweep_state.children)
        self.searched = [trial for trial in sweep_state.trials if trial.source is None]
        self.confirmation = confirmation_of(sweep_state.trials, self.spec)
        if self.spec.stage and self.searched and not self.spec.length:
            # Count steps as most of the search did, although `max_steps` has been raised since.
            self.spec = replace(self.spec, max_steps=mode(t.max_steps for t in self.searched))
        self.settled = [
            trial
            for trial in self.searched
            if trial.status in ("failed", "completed")
            or (trial.status in ("stopped", "paused") and self._has_reported(trial))
        ]
        self.scored = [t for t in self.settled if t.status != "failed" and t.score is not None]

    def _has_reported(self, trial: TrialState) -> bool:
        return self.spec.objective is not None and self.spec.objective.metric in trial.metrics

    def has_diverged(self, trial: TrialState) -> bool:
        """Return True if the trial's objective ended as NaN or infinite, without a crash."""
        return trial.status != "failed" and trial.score is None and self._has_reported(trial)

    @cached_property
    def leaders(self) -> list[TrialState]:
        """The best few trials, the winner first. Under `repeats`, each stands for a config."""
        return best_trials(self.scored, self.spec, _LEADERS) if self.spec.objective else []

    @cached_property
    def models(self) -> list["ScoreModel"]:
        """A model for each objective that has enough trials, and scores that differ."""
        # A child in a population owes its score to the configs of its ancestors too.
        own = [t for t in self.settled if t.status != "failed" and t.parent is None]
        # Scores from before and after `max_steps` was raised can't be compared.
        stage = mode([trial.stage for trial in own] or [0])
        own = [trial for trial in own if trial.stage == stage]
        # A run that only repeats another's config and score is no further evidence.
        distinct = {(config_key(t.config), t.scores): t for t in reversed(self._sample(own))}
        trials = sorted(distinct.values(), key=lambda trial: trial.id)
        axes = axes_of(self.spec.space, [trial.config for trial in trials])
        if len(trials) < FEWEST_TRIALS or not axes:
            return []
        return [
            ScoreModel(self, trials, axes, index, is_sample=len(own) > _MOST_TRIALS)
            for index in range(len(self.spec.objectives))
            if len({_score(trial, index) for trial in trials} - {None}) > 1
        ]

    def _sample(self, trials: list[TrialState]) -> list[TrialState]:
        """Return at most `_MOST_TRIALS`: the first, which spread widest, the best, and others."""
        if len(trials) <= _MOST_TRIALS:
            return trials
        scored = [trial for trial in trials if trial.score is not None]
        best = best_trials(scored, self.spec, _MOST_TRIALS // 8)
        ids = {trial.id for trial in (*trials[: _MOST_TRIALS // 4], *best)}
        others = [trial.id for trial in trials if trial.id not in ids]
        ids.update(Random(0).sample(others, _MOST_TRIALS - len(ids)))
        return [trial for trial in trials if trial.id in ids]

    def losses_of(self, trial: TrialState) -> dict[Step, float]:
        """Return a trial's finite losses on the first objective, by step."""
        objective = self.spec.objectives[0]
        curve = curve_of(self.history(trial.id), objective.metric)
        return {step: loss_of(value, objective) for step, value in curve.items()}

    def scores_at(
        self, trial: TrialState, steps: list[Step], objective: Objective
    ) -> list[float | None]:
        """Return the scores that a scheduler saw at these steps, or None past the curve's end."""
        values = curve_of(self.history(trial.id), objective.metric)
        reached = [self.spec.scaled(step, trial.max_steps) for step in values]
        scores: list[float | None] = list(values.values())
        if self.spec.score != "last":
            curve, scores = Curve(objective, self.spec.score), []
            for step, value in values.items():
                curve.add(step, value)
                scores.append(curve.score)
        return [[*scores, None][bisect_left(reached, step)] for step in steps]


class ScoreModel:
    """How the parameters affect the trials' scores on one objective.

    Attributes:
        losses: Each trial's score as a loss, wherever it stopped.
        order: The trials' indices, the best first.
    """

    def __init__(
        self,
        evidence: Evidence,
        trials: list[TrialState],
        axes: list[Axis],
        index: int,
        is_sample: bool,
    ) -> None:
        self.trials, self.axes, self.is_sample = trials, axes, is_sample
        self.objective = evidence.spec.objectives[index]
        self._evidence = evidence
        self.losses = np.array([loss_of(_score(trial, index), self.objective) for trial in trials])
        self.is_complete = np.array([trial.status == "completed" for trial in trials])
        self._rungs, self._ends, self._table = self._losses_by_rung()
        self.order = self._ranked()

    def _losses_by_rung(self) -> tuple[Floats, Floats, Floats]:
        """Return the steps at which trials stopped, each trial's end, and the losses by step.

        The last step is infinite, and is the end of the trials that completed or diverged.
        """
        evidence, losses = self._evidence, self.losses
        is_cut = ~self.is_complete & np.isfinite(losses)
        ends = np.where(is_cut, [scaled_steps(t, evidence.spec) for t in self.trials], math.inf)
        rungs = np.unique(ends[is_cut])
        if len(rungs) > _MOST_RUNGS:
            rungs = np.unique(
                np.quantile(ends[is_cut], np.linspace(0, 1, _MOST_RUNGS), method="lower")
            )
        table, entries = np.tile(losses, (len(rungs) + 1, 1)), 0
        for row in np.flatnonzero(np.isfinite(losses) & (ends > rungs.min(initial=math.inf))):
            if entries > _MOST_ENTRIES:
                table[:-1, row][rungs < ends[row]] = -math.inf  # It survived those rungs.
                continue
            entries += len(evidence.history(self.trials[row].id))
            early = evidence.scores_at(self.trials[row], rungs.tolist(), self.objective)
            for rung, score in enumerate(early):
                if score is not None:
                    table[rung, row] = loss_of(score, self.objective)
        return np.append(rungs, math.inf), ends, table

    def _ranked(self) -> Indices:
        """Order the trials, comparing their scores only at the same step.

        All are ranked at the first step at which any was stopped. At each later such step, those
        that went on swap places among themselves. So going further earns a trial nothing by itself,
        which matters because a scheduler trains some trials in full only as a check.
        """
        # Ties are broken at random, so that the ranks of pure noise are always in a random order.
        order = np.random.default_rng(len(self.trials)).permutation(len(self.trials))
        for rung, at_rung in zip(self._rungs, self._table, strict=True):
            places = np.flatnonzero(self._ends[order] >= rung)
            order[places] = order[places][np.argsort(at_rung[order[places]], kind="stable")]
        return order

    def _final_losses(self) -> Floats:
        """Return the losses, each moved by what those that went on usually gained after its end."""
        losses = self._table[0].copy()
        for rung, before, after in zip(self._rungs[1:], self._table, self._table[1:], strict=False):
            went_on = (self._ends >= rung) & np.isfinite(before) & np.isfinite(after)
            losses += np.median(after[went_on] - before[went_on]) if went_on.any() else 0
            losses[self._ends >= rung] = after[self._ends >= rung]
        return np.where(np.isfinite(losses), losses, self.losses)

    @cached_property
    def effects(self) -> Effects:
        """The posterior over the parameters' effects on the losses, whose outliers are pulled in.

        Ranks alone would stretch the tiny gaps between a search's last trials, and hide the rest.
        """
        ranks, losses = np.argsort(self.order), np.sort(self._final_losses())
        output = _RANK_WEIGHT * ndtri((ranks + 0.5) / len(ranks))
        finite = losses[np.isfinite(losses)]
        losses = np.clip(losses, finite[0], finite[-1])
        good, middle, poor = np.quantile(losses, [0.1, 0.5, 0.8])
        if (width := min(poor - good, _FURTHEST * (middle - good) or math.inf)) > 0:
            scaled = (losses[ranks] - good) / width
            output += np.clip(scaled, 0, 1) + np.tanh(np.maximum(scaled - 1, 0))
            output += np.tanh(2 * np.minimum(scaled, 0)) / 2
        inputs = [Input(axis.levels, axis.positions, axis.is_ordered) for axis in self.axes]
        return Effects(inputs, output)

    def matters(self, at: int) -> bool:
        """Return True if the axis at this index clearly affects the objective."""
        doubt = (1 - _PROBABLE) / len(self._evidence.spec.objectives)
        return bool(self.effects.probabilities[at] >= 1 - doubt)

    @property
    def has_signal(self) -> bool:
        return any(map(self.matters, range(len(self.axes))))

    def ranked_with(self, axis: Axis) -> Indices:
        """Return the indices of the trials that have this parameter, the best first."""
        return self.order[axis.levels[self.order] >= 0]

    @cached_property
    def profiles(self) -> dict[int, Floats]:
        """For each axis that matters, draws of the loss at its levels, the others being good."""
        tops = {at: self.ranked_with(axis) for at, axis in enumerate(self.axes) if self.matters(at)}
        return {
            at: self.effects.profile(at, rows[: min(max(len(rows) // 4, 3), _TOP)])
            for at, rows in tops.items()
        }


def loss_of(score: float | None, objective: Objective) -> float:
    """Return a score as a loss that is small enough to add and square. None becomes infinity."""
    return math.inf if score is None else float(min(max(objective.loss(score), -_HUGE), _HUGE))


def _score(trial: TrialState, index: int) -> float | None:
    return trial.scores[index] if index < len(trial.scores) else None
