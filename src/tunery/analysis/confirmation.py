"""Says what the fresh runs of a confirmation show: which finalist wins, and what it is worth."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tunery.model.finalists import FinalRound, deciding_round, final_rounds, has_result
from tunery.model.spec import Objective, Spec
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Config
from tunery.numerics.winners import (
    CONFIDENCE,
    Interval,
    advantage_interval,
    mean_interval,
    mean_of,
    winner_estimate,
    winner_interval,
)


@dataclass(frozen=True)
class Finalist:
    """One config of a confirmation, with the results of its fresh runs.

    Attributes:
        trial: The id of the trial that made it a finalist.
        config: Its parameter values.
        is_baseline: True for the first config of `initial`.
        search_score: That trial's own score, which may be luck.
        runs: The ids of its fresh runs.
        seeds: The seed of each run.
        scores: The score of each run. It is None if the run failed, gave NaN or has not ended.
        failures: How many runs failed or gave NaN.
        mean: The mean of its runs, or None if too few have ended. A failure counts as the worst
            score of any fresh run.
        interval: The interval of that mean, lower end first, or None if it has none.
        difference: By how much the winner is better, on average over the same seeds. It is None
            for the winner itself.
        difference_interval: The interval of that difference, or None if it has none.
        is_beaten: True if the winner is better beyond what chance explains.
    """

    trial: int
    config: Config
    is_baseline: bool
    search_score: float | None
    runs: tuple[int, ...]
    seeds: tuple[int, ...]
    scores: tuple[float | None, ...]
    failures: int
    mean: float | None
    interval: Interval | None
    difference: float | None
    difference_interval: Interval | None
    is_beaten: bool


@dataclass(frozen=True)
class Confirmation:
    """The result of running a sweep's best configs again on fresh seeds.

    Attributes:
        finalists: All the finalists, the best first.
        winner: The finalist with the fewest failures and the best mean. It is None until every
            finalist has two runs that ended, and if no run has a score.
        score: What the winner's config is worth: its mean, corrected for having been chosen.
        interval: The interval of `score`, lower end first. It is None if there is no winner, or if
            `has_identical_runs` is true.
        confidence: How often an interval is meant to hold the truth, such as 0.95.
        model: The id of the trial whose checkpoint and files stand for the winner.
        max_steps: The length of the fresh runs, or None if the sweep sets none.
        is_complete: True once every fresh run has ended.
        has_identical_runs: True if each config gave the same score with every seed. The runs then
            say nothing about noise.
    """

    finalists: tuple[Finalist, ...]
    winner: Finalist | None
    score: float | None
    interval: Interval | None
    confidence: float
    model: int | None
    max_steps: int | None
    is_complete: bool
    has_identical_runs: bool

    @property
    def rivals(self) -> tuple[Finalist, ...]:
        """The finalists other than the winner."""
        return tuple(finalist for finalist in self.finalists if finalist is not self.winner)

    def with_configs(self, convert: Callable[[Config], Config]) -> "Confirmation":
        """Return a copy in which each finalist's config has been passed through `convert`."""
        finalists = tuple(replace(each, config=convert(each.config)) for each in self.finalists)
        return replace(self, finalists=finalists, winner=finalists[0] if self.winner else None)


def confirmation_of(trials: Iterable[TrialState], spec: Spec) -> Confirmation | None:
    """Return the confirmation among all of a sweep's trials, or None if it has no fresh run.

    If finalists were confirmed at several lengths, it is the one whose winner is best.
    """
    by_id = {trial.id: trial for trial in trials}
    if not (rounds := final_rounds(by_id.values(), by_id.__getitem__, spec.objective)):
        return None
    assert spec.objective is not None
    final = deciding_round(rounds) or rounds[-1]
    losses = final.table
    are_identical = bool(losses) and all(
        len({run.score for run in runs if has_result(run)}) < 2 for runs in final.counted.values()
    )
    has_intervals = bool(losses) and not are_identical
    finalists = tuple(
        _finalist(id, final, spec, losses if has_intervals else ())
        for id in dict.fromkeys([*final.ranking, *final.runs])
    )
    winner, score, interval = None, None, None
    if losses:
        estimate = winner_estimate(losses)
        winner, score = finalists[0], spec.objective.score(estimate)
        # A baseline that is clearly worse says nothing about the noise of good configs.
        pairs = zip(losses, finalists, strict=False)
        peers = [row for row, each in pairs if not (each.is_baseline and each.is_beaten)]
        if has_intervals:
            interval = _as_scores(winner_interval(peers, estimate), spec.objective)
    return Confirmation(
        finalists=finalists,
        winner=winner,
        score=score,
        interval=interval,
        confidence=CONFIDENCE,
        model=final.model_of(winner.trial).id if winner else None,
        max_steps=final.runs[finalists[0].trial][0].max_steps,
        is_complete=all(each.is_complete for each in rounds),
        has_identical_runs=are_identical and _has_repeated_result(final),
    )


def _finalist(id: int, final: FinalRound, spec: Spec, table: Sequence[Sequence[float]]) -> Finalist:
    """Describe one finalist. `table` has the losses by rank, or is empty if they show no noise."""
    assert spec.objective is not None
    trial, runs, losses = final.trials[id], final.runs[id], final.losses.get(id)
    interval = difference = difference_interval = None
    if losses:
        rank = final.ranking.index(id)
        if rank:
            difference = mean_of(losses) - mean_of(final.losses[final.ranking[0]])
        if table:
            interval = _as_scores(mean_interval(table, rank), spec.objective)
            difference_interval = advantage_interval(table, rank) if rank else None
    return Finalist(
        trial=id,
        config=trial.config,
        is_baseline=spec.is_baseline(trial.config),
        search_score=trial.score,
        runs=tuple(run.id for run in runs),
        seeds=tuple(run.seed for run in runs),
        scores=tuple(run.score if has_result(run) else None for run in runs),
        failures=sum(run.status in ENDED and not has_result(run) for run in runs),
        mean=spec.objective.score(mean_of(losses)) if losses else None,
        interval=interval,
        difference=difference,
        difference_interval=difference_interval,
        is_beaten=difference_interval is not None and difference_interval[0] > 0,
    )


def _has_repeated_result(final: FinalRound) -> bool:
    return any(sum(map(has_result, runs)) > 1 for runs in final.counted.values())


def _as_scores(losses: Interval, objective: Objective) -> Interval:
    low, high = sorted(map(objective.score, losses))
    return low, high
