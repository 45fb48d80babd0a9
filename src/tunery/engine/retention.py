"""Which checkpoints can go. One that a trial is expected to resume from never does."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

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
    standing: tuple[float, ...]
    """Under `repeats`, that of its config."""
    is_extra: bool
    """Another run stands for its config."""
    trial: int
    size: int
    judged: TrialState


class OwnFolders(Protocol):
    """Measures and gives up the checkpoints that scripts write in their trials' own folders."""

    def size_of(self, trial: int) -> int: ...

    def discard(self, trial: int) -> None: ...


class _Spares:
    """Checkpoints that no trial needs, by trial and in order, the best first."""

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
    """Its methods yield facts, and count on each being recorded before the next is asked for."""

    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self.own: OwnFolders | None = None
        """Set where `keep` has a size, which counts them too."""
        self._recorded = _Spares()
        self._own = _Spares()
        # Trials that ended under a `keep` that has been lowered since, each with its last attempt.
        self._exempt: set[tuple[int, int]] = set()
        self._front = Front()
        self._endings_seen = 0

    @property
    def size(self) -> int:
        """The bytes that count against the limit."""
        return self._recorded.size + self._own.size

    def reopen(self, keep: Keep) -> None:
        """Spares what earlier runs have kept, if the next run's `keep` is lower than theirs."""
        if self._sweep_state.size and self._sweep_state.spec.keep.exceeds(keep):
            self._exempt.update((t.id, t.attempts) for t in self._sweep_state.trials if _is_over(t))

    def review(self, trial: TrialState, keep: Keep, is_last: bool = False) -> Iterator[Discarded]:
        """Call when a trial's checkpoints, or its need for them, may have changed.

        A config's runs all keep theirs until its mean is known, or no more of them will come.
        """
        spec, runs = self._sweep_state.spec, self._sweep_state.runs_of(trial)
        if not (holders := [run for run in runs if run.held or self.own]):
            return
        for run in holders:
            self._recorded.forget(run.id)
            self._own.forget(run.id)
            yield from _outdated(run)
        if is_last or self._sweep_state.closed or have_all_run(runs, spec):
            judged = pool_repeats(runs, spec)
            for run in holders:
                if _is_over(run) and (run.id, run.attempts) not in self._exempt:
                    self._remember(run, judged)
            yield from self._trim(keep)

    def _remember(self, run: TrialState, judged: TrialState) -> None:
        size = sum(checkpoint.size for checkpoint in run.held)
        spare = _Spare(
            rank_key(judged, self._sweep_state.spec), run.id != judged.id, run.id, size, judged
        )
        if run.held:
            self._recorded.add(spare)
        if self.own and (size := self.own.size_of(run.id)):
            self._own.add(spare._replace(size=size))

    def _trim(self, keep: Keep) -> Iterator[Discarded]:
        while keep.best is not None and len(self._recorded.ranked) > keep.best:
            worst, is_on_front = self._least_wanted()
            if is_on_front and keep.front:
                break
            yield from self._discard(worst)
        # The best one's stay whatever their size: they are what the sweep was run for.
        while keep.size is not None and self.size > keep.size:
            # A script's own go first, since the one that goes with the score has been copied.
            best = self._best_of([*self._recorded.ranked, *self._own.ranked])
            owners = (spare for spare in reversed(self._own.ranked) if spare.trial != best.trial)
            if self.own and (owner := next(owners, None)):
                self._own.forget(owner.trial)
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
        """Picks the sweep's winner, which is not always the first by its standing."""
        ranked = sorted(spares, key=_order)
        best = winner(ranked[0].judged, [spare.judged for spare in ranked], self._sweep_state.spec)
        return next(spare for spare in ranked if spare.judged is best)

    def _least_wanted(self) -> tuple[_Spare, bool]:
        """Picks the next to go, and tells whether that is on the Pareto front."""
        spec, best = self._sweep_state.spec, self._best_of(self._recorded.ranked)
        if not (others := [spare for spare in self._recorded.ranked if spare is not best]):
            return best, False
        if len(spec.objectives) < 2:
            return others[-1], False
        lowest = rank_tier(others[-1].judged, spec)
        rivals = [
            spare for spare in self._recorded.ranked if rank_tier(spare.judged, spec) == lowest
        ]
        points = [losses(spare.judged, spec) for spare in rivals]
        wanted = self._how_wanted(rivals, points)
        # Of equals the later goes, and the sweep's best never does.
        places = [place for place, spare in enumerate(rivals) if spare is not best]
        place = min(reversed(places), key=wanted.__getitem__)
        return rivals[place], wanted[place] >= 0 and len(rivals) == len(self._recorded.ranked)

    def _how_wanted(self, rivals: Sequence[_Spare], points: Sequence[Point]) -> list[float]:
        """Least the dominated, then a config's further runs, then the front's crowded parts."""
        self._catch_up()
        spec, front = self._sweep_state.spec, non_dominated(points)
        wanted, members = [-2.0] * len(rivals), []
        for place, (spare, point) in enumerate(zip(rivals, points, strict=True)):
            # The trial that dominates it may have lost its own checkpoint already.
            is_beaten = is_proven(spare.judged, spec) and self._front.dominates(point)
            if point in front and not is_beaten and None not in spare.judged.scores:
                wanted[place] = -1.0
                members += [] if spare.is_extra else [place]
        for place, room in zip(
            members, crowding_distances([points[at] for at in members]), strict=True
        ):
            wanted[place] = room
        return wanted

    def _catch_up(self) -> None:
        sweep_state = self._sweep_state
        for trial in sweep_state.endings[self._endings_seen :]:
            runs = sweep_state.runs_of(sweep_state.trial(trial))
            judged = pool_repeats(runs, sweep_state.spec)
            if have_all_run(runs, sweep_state.spec) and is_proven(judged, sweep_state.spec):
                self._front.add(losses(judged, sweep_state.spec))
        self._endings_seen = len(sweep_state.endings)


def _is_over(trial: TrialState) -> bool:
    return trial.status in ENDED or trial.released


def _order(spare: _Spare) -> tuple[tuple[float, ...], bool, int]:
    return spare.standing, spare.is_extra, spare.trial


def _outdated(trial: TrialState) -> Iterator[Discarded]:
    has_ended = trial.status in ENDED
    needed = (trial.checkpoint,) if has_ended else (trial.latest, trial.best, trial.loaded)
    paths = {checkpoint.path for checkpoint in needed if checkpoint}
    for checkpoint in trial.held:
        if checkpoint.path not in paths:
            yield Discarded(trial.id, checkpoint.path)
