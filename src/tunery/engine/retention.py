"""Decides, for the engine, which checkpoints to discard under the `keep` option.

A checkpoint that a trial is expected to resume from is never discarded. The others are called
spares here. `rerun_models.py` says how reruns change which of them are wanted.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from tunery.engine.rerun_models import RerunModels, rerun_models
from tunery.engine.sweep_state import SweepState
from tunery.model.facts import Discarded
from tunery.model.ranking import (
    have_all_run,
    is_proven,
    losses,
    pool_repeats,
    rank_key,
    rank_tier,
    winner,
)
from tunery.model.spec import Keep
from tunery.model.trials import ENDED, TrialState
from tunery.numerics.front import Front, Point, crowding_distances, non_dominated


class _Spare(NamedTuple):
    """The checkpoints of one trial that is over, with what is needed to rank them."""

    is_minor: bool
    """True if it goes before any other, whatever its score."""
    rank: tuple[float, ...]
    """The trial's `rank_key`. Under `repeats`, it is that of the config's mean."""
    is_extra: bool
    """True if another run represents the trial's config."""
    trial: int
    size: int
    judged: TrialState
    """The trial, or under `repeats` the result of `pool_repeats` for its config."""


class OwnFolders(Protocol):
    """Measures and deletes the checkpoints that scripts write in their trials' own folders."""

    def size_of(self, trial: int) -> int: ...

    def discard(self, trial: int) -> None: ...


class _Spares:
    """A sorted collection of spares, the best first, with their total size in bytes."""

    def __init__(self) -> None:
        self.ranked: list[_Spare] = []
        self.size = 0
        self._by_trial: dict[int, _Spare] = {}

    def add(self, spare: _Spare) -> None:
        insort(self.ranked, spare, key=_order)
        self._by_trial[spare.trial] = spare
        self.size += spare.size

    def forget(self, trial: int) -> None:
        if spare := self._by_trial.pop(trial, None):
            del self.ranked[bisect_left(self.ranked, _order(spare), key=_order)]
            self.size -= spare.size


class Retention:
    """Ranks the spare checkpoints, and yields `Discarded` facts for those beyond the limits.

    The caller must record each yielded fact before it asks for the next.
    """

    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self.own: OwnFolders | None = None
        """It is set if `keep` has a size, which the scripts' own checkpoints count toward."""
        self._recorded = _Spares()
        self._in_own_folders = _Spares()
        # Trials that ended under a `keep` that has been lowered since, each with its last attempt.
        self._exempt: set[tuple[int, int]] = set()
        self._front = Front()
        self._endings_seen = 0
        self._models: RerunModels | None = None

    @property
    def size(self) -> int:
        """Return the bytes that count against the limit."""
        return self._recorded.size + self._in_own_folders.size

    def reopen(self, keep: Keep) -> None:
        """Exempt the checkpoints that earlier runs kept, if the new run's `keep` is lower."""
        if self._sweep_state.size and self._sweep_state.spec.keep.exceeds(keep):
            self._exempt.update((t.id, t.attempts) for t in self._sweep_state.trials if _is_over(t))

    def review(self, trial: TrialState, keep: Keep, is_last: bool = False) -> Iterator[Discarded]:
        """Yield what to discard, after a trial's checkpoints or its need for them changed.

        The runs of a config all keep their checkpoints until its mean is known. `is_last` says that
        no more runs will come.
        """
        for other in self._update_models(trial, keep):
            yield from self._review(other, keep, is_last=True)
        yield from self._review(trial, keep, is_last or trial.origin == "confirm")

    def _update_models(self, trial: TrialState, keep: Keep) -> list[TrialState]:
        """Work out again what reruns need, and return the trials for which that has changed."""
        if not self._sweep_state.reruns or (self._models and not trial.source):
            return []
        old, self._models = self._models or RerunModels(), rerun_models(self._sweep_state, keep)
        changed = sorted((old.kept ^ self._models.kept) | (old.minor ^ self._models.minor))
        for id in changed:
            self._recorded.forget(id)
            self._in_own_folders.forget(id)
        return list(map(self._sweep_state.trial, changed))

    def _review(self, trial: TrialState, keep: Keep, is_last: bool) -> Iterator[Discarded]:
        spec, runs = self._sweep_state.spec, self._sweep_state.runs_of(trial)
        if not (holders := [run for run in runs if run.held or self.own]):
            return
        for run in holders:
            self._recorded.forget(run.id)
            self._in_own_folders.forget(run.id)
            yield from _outdated(run)
        if is_last or self._sweep_state.closed or have_all_run(runs, spec):
            judged = pool_repeats(runs, spec)
            for run in holders:
                if _is_over(run) and (run.id, run.attempts) not in self._exempt:
                    self._remember(run, judged)
            yield from self._trim(keep)

    def _remember(self, run: TrialState, judged: TrialState) -> None:
        if self._models and run.id in self._models.kept:
            return
        size = sum(checkpoint.size for checkpoint in run.held)
        is_minor = self._models is not None and run.id in self._models.minor
        rank = rank_key(judged, self._sweep_state.spec)
        spare = _Spare(is_minor, rank, run.id != judged.id, run.id, size, judged)
        if run.held:
            self._recorded.add(spare)
        if self.own and (size := self.own.size_of(run.id)):
            self._in_own_folders.add(spare._replace(size=size))

    def _trim(self, keep: Keep) -> Iterator[Discarded]:
        """Discard the least wanted spares until the limits of `keep` are met."""
        models = self._models or RerunModels()
        to_beat = models.rank_to_beat
        # A confirmed winner's checkpoints are no spares, but they count toward the number.
        most = None if keep.best is None else max(keep.best - len(models.winners), 0)
        while most is not None and len(self._recorded.ranked) > most:
            worst, is_on_front = self._least_wanted()
            is_newcomer = to_beat and not worst.is_minor and worst.rank < to_beat
            if (is_on_front and keep.front) or (is_newcomer and len(self._recorded.ranked) == 1):
                break
            yield from self._discard(worst)
        # The best trial's checkpoints stay whatever their size. The sweep was run for them.
        while keep.size is not None and self.size > keep.size:
            # A script's own checkpoints go first, since the one for its score has been copied.
            best = self._best_of([*self._recorded.ranked, *self._in_own_folders.ranked])
            owners = (
                spare
                for spare in reversed(self._in_own_folders.ranked)
                if spare.trial != best.trial
            )
            if self.own and (owner := next(owners, None)):
                self._in_own_folders.forget(owner.trial)
                self.own.discard(owner.trial)
            elif len(self._recorded.ranked) > 1:
                yield from self._discard(self._least_wanted()[0])
            else:
                return

    def _discard(self, spare: _Spare) -> Iterator[Discarded]:
        self._recorded.forget(spare.trial)
        for checkpoint in self._sweep_state.trial(spare.trial).held:
            yield Discarded(spare.trial, checkpoint.path)

    def _best_of(self, spares: Sequence[_Spare]) -> _Spare:
        """Return the spare of the sweep's winner, which is not always the first by rank."""
        ranked = sorted([spare for spare in spares if not spare.is_minor] or spares, key=_order)
        best = winner(ranked[0].judged, [spare.judged for spare in ranked], self._sweep_state.spec)
        return next(spare for spare in ranked if spare.judged is best)

    def _least_wanted(self) -> tuple[_Spare, bool]:
        """Return the spare to discard next, and whether it is on the Pareto front."""
        spec, best = self._sweep_state.spec, self._best_of(self._recorded.ranked)
        if not (others := [spare for spare in self._recorded.ranked if spare is not best]):
            return best, False
        if len(spec.objectives) < 2 or others[-1].is_minor:
            return others[-1], False
        lowest = rank_tier(others[-1].judged, spec)
        rivals = [
            spare for spare in self._recorded.ranked if rank_tier(spare.judged, spec) == lowest
        ]
        points = [losses(spare.judged, spec) for spare in rivals]
        priorities = self._keep_priorities(rivals, points)
        # In a tie, the later trial is discarded. The sweep's best never is.
        indices = [index for index, spare in enumerate(rivals) if spare is not best]
        index = min(reversed(indices), key=priorities.__getitem__)
        return rivals[index], priorities[index] >= 0 and len(rivals) == len(self._recorded.ranked)

    def _keep_priorities(self, rivals: Sequence[_Spare], points: Sequence[Point]) -> list[float]:
        """Return a priority for each rival. The lowest is discarded first.

        It is -2 for a dominated trial, and -1 for an extra run of a config on the front. For the
        rest it is the crowding distance, so that the front's dense parts are thinned first.
        """
        self._update_front()
        spec, front = self._sweep_state.spec, non_dominated(points)
        priorities, members = [-2.0] * len(rivals), []
        for index, (spare, point) in enumerate(zip(rivals, points, strict=True)):
            # The trial that dominates it may have lost its own checkpoint already.
            is_beaten = is_proven(spare.judged, spec) and self._front.dominates(point)
            if point in front and not is_beaten and None not in spare.judged.scores:
                priorities[index] = -1.0
                members += [] if spare.is_extra else [index]
        for index, distance in zip(
            members, crowding_distances([points[at] for at in members]), strict=True
        ):
            priorities[index] = distance
        return priorities

    def _update_front(self) -> None:
        """Add the trials that have ended since the last call to the Pareto front."""
        sweep_state = self._sweep_state
        for trial in sweep_state.endings[self._endings_seen :]:
            runs = sweep_state.runs_of(sweep_state.trial(trial))
            judged = pool_repeats(runs, sweep_state.spec)
            is_whole = have_all_run(runs, sweep_state.spec) and is_proven(judged, sweep_state.spec)
            if is_whole and judged.origin != "confirm":
                self._front.add(losses(judged, sweep_state.spec))
        self._endings_seen = len(sweep_state.endings)


def _is_over(trial: TrialState) -> bool:
    return trial.status in ENDED or trial.released


def _order(spare: _Spare) -> tuple[bool, tuple[float, ...], bool, int]:
    return spare.is_minor, spare.rank, spare.is_extra, spare.trial


def _outdated(trial: TrialState) -> Iterator[Discarded]:
    """Yield a fact for each checkpoint that the trial holds and can no longer use."""
    has_ended = trial.status in ENDED
    needed = (trial.checkpoint,) if has_ended else (trial.latest, trial.best, trial.loaded)
    paths = {checkpoint.path for checkpoint in needed if checkpoint}
    for checkpoint in trial.held:
        if checkpoint.path not in paths:
            yield Discarded(trial.id, checkpoint.path)
