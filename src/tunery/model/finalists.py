"""Groups the fresh runs of a confirmation by finalist, and ranks the finalists.

The engine uses this to keep the winner's model. `analysis/confirmation.py` adds the statistics.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from tunery.model.spec import Objective
from tunery.model.trials import ENDED, TrialState

LEAST_SEEDS = 2
"""The fewest runs of a config that show how much its score varies."""


class FinalRound:
    """The fresh runs that were made at one `max_steps`. Finalists are named by their trials' ids.

    Attributes:
        stage: The `stage` of the runs.
        trials: Each finalist's own trial.
        runs: Each finalist's fresh runs, in the order of their seeds.
        counted: The runs that are compared. Each finalist here has the same seeds, and all of them
            have ended. While the runs are under way, it may lack seeds or finalists.
        losses: The loss of each counted run. One without a score gets the worst of any other.
        ranking: The finalists in `losses`, the winner first. It is empty if nothing is known yet.
    """

    def __init__(
        self, runs: Sequence[TrialState], trial_of: Callable[[int], TrialState], goal: Objective
    ) -> None:
        self.stage = runs[0].stage
        self.runs = _by_finalist(runs)
        self.trials = {id: trial_of(id) for id in self.runs}
        self.counted = _by_finalist(_comparable(runs))
        self._goal = goal
        known = {
            run.id: goal.loss(run.score)
            for own in self.counted.values()
            for run in filter(has_result, own)
        }
        worst = max(known.values(), default=math.inf)
        self.losses = {
            id: [known.get(run.id, worst) for run in own]
            for id, own in self.counted.items()
            if known
        }
        self.ranking = sorted(self.losses, key=self.rank_key)

    @property
    def is_complete(self) -> bool:
        return all(run.status in ENDED for own in self.runs.values() for run in own)

    @property
    def table(self) -> list[list[float]]:
        """Return the finalists' losses, the winner's first."""
        return [self.losses[id] for id in self.ranking]

    def rank_key(self, finalist: int) -> tuple[int, float]:
        """Return a key that puts fewer failures first, and then the better mean."""
        losses = self.losses[finalist]
        failures = sum(not has_result(run) for run in self.counted[finalist])
        return failures, math.fsum(loss / len(losses) for loss in losses)

    def model_of(self, finalist: int) -> TrialState:
        """Return the run whose checkpoint and files stand for a finalist.

        That is the finalist's own trial if it was trained in full at this length. If it was not, or
        if only fresh runs have a checkpoint, it is the best of those.
        """
        own = self.trials[finalist]
        fresh = sorted(
            filter(has_result, self.runs[finalist]), key=lambda run: self._goal.loss(run.score)
        )
        is_whole = own.status == "completed" and own.stage == self.stage and own.score is not None
        choices = [own, *fresh] if is_whole or not fresh else fresh
        return next((run for run in choices if run.checkpoint), choices[0])


def final_rounds(
    trials: Iterable[TrialState], trial_of: Callable[[int], TrialState], goal: Objective | None
) -> list[FinalRound]:
    """Return a round for each length at which any of `trials` is a fresh run, shortest first."""
    by_stage: defaultdict[int, list[TrialState]] = defaultdict(list)
    for trial in trials:
        if trial.origin == "confirm":
            by_stage[trial.stage].append(trial)
    return [FinalRound(by_stage[stage], trial_of, goal) for stage in sorted(by_stage) if goal]


def deciding_round(rounds: Sequence[FinalRound]) -> FinalRound | None:
    """Return the round with the best winner, since a longer training may be a worse one."""
    decided = (each for each in reversed(rounds) if each.ranking)
    return min(decided, key=lambda each: each.rank_key(each.ranking[0]), default=None)


def has_result(run: TrialState) -> bool:
    """Return True if a run has ended with a score, and did not fail."""
    return run.status in ("completed", "stopped") and run.score is not None


def _by_finalist(runs: Iterable[TrialState]) -> dict[int, list[TrialState]]:
    grouped: dict[int, list[TrialState]] = {}
    for run in runs:
        assert run.source is not None
        grouped.setdefault(run.source, []).append(run)
    return grouped


def _comparable(runs: Sequence[TrialState]) -> Sequence[TrialState]:
    """Return the most runs, from the first on, that have ended and give each finalist as many.

    Taking whichever runs have ended would favour those that end early, as failures do.
    """
    counts: Counter[int | None] = Counter()
    end = 0
    for number, run in enumerate(runs, 1):
        if run.status not in ENDED:
            break
        counts[run.source] += 1
        if counts[run.source] >= LEAST_SEEDS and len(set(counts.values())) == 1:
            end = number
    return runs[:end]
