"""The `asha` scheduler: asynchronous successive halving.

Trials are compared at rungs. The first rung is at `grace_period`, and each later one is
`reduction_factor` times as far. A trial goes on from a rung if it is in the best
1/`reduction_factor` of the trials that have arrived there so far, so no trial waits for another.

The paper is "A System for Massively Parallel Hyperparameter Tuning" (Li et al., 2020). Beyond the
paper, the best trial is also resumed in time to complete within the sweep's limits.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import Annotated

from msgspec import Meta

from tunery.model import facts
from tunery.model.errors import InputError
from tunery.model.interfaces import Create, Decision, Release, Run, Stop, Suspend, View
from tunery.model.ranking import has_collapsed, overtakes
from tunery.model.registry import argument
from tunery.model.spec import Objective, Spec
from tunery.model.trials import TrialState
from tunery.model.units import format_number
from tunery.model.values import Step
from tunery.numerics.front import Point, is_no_worse
from tunery.numerics.ranking import Ranking
from tunery.schedulers.base import HalvingScheduler, Positive

_MOST_RIVALS = 64
"""With several objectives, an arrival is ranked among this many trials, which bounds the work."""
_MOST_LEADERS = 10
"""The most trials of a Pareto front that tie for first.

Otherwise a wide front would stop nothing.
"""

_SAFETY_FACTOR = 2
"""Multiplies the time that a trial is estimated to need.

A slot may not be free at once, and the first steps give only a rough pace.
"""

_MOST_RUNGS = 200
_RELEASE_MARGIN = 1.5
"""A paused trial keeps its checkpoint until its rank is this many times the number promoted."""
_LEAST_LEFT = 0.33
"""Under `taper`, the least share of a training after a rung. A later rung would save too little."""
_MOST_SECOND_TRIES = 3
"""The most collapsed trials that complete after the first completed one.

If every run overfits, an endless search for one that doesn't would train them all in full.
"""


@dataclass
class _Rung:
    """The trials that have arrived at one rung of one bracket."""

    position: Step
    factor: float
    """One trial in this many goes on."""
    ranker: "ParetoRanker | None"
    """With several objectives, it computes the losses that the rankings hold."""
    arrivals: Ranking = field(default_factory=Ranking)
    paused: Ranking = field(default_factory=Ranking)
    held: Ranking = field(default_factory=Ranking)
    """The paused trials that have not been released, and so keep their checkpoints."""

    def rescore(self, trial: int, loss: float) -> None:
        """Change the trial's loss in each ranking that has the trial."""
        for ranking in (self.arrivals, self.paused, self.held):
            if trial in ranking:
                ranking.add(trial, loss)


@dataclass(kw_only=True)
class Asha(HalvingScheduler):
    """Lets a trial go on from a rung if it is in the best 1/`reduction_factor` so far.

    The other trials are stopped. With `promote` they are paused instead, and can resume once enough
    worse trials have arrived. With several objectives, the best trials are those on the first
    Pareto fronts.
    """

    name = "asha"
    weighs_all_objectives = True

    grace_period: Positive = argument(1, "No trial is judged before this")
    reduction_factor: Annotated[int, Meta(ge=2)] | Annotated[float, Meta(ge=1.1, le=1e6)] = (
        argument(3, "One trial in this many goes on from each rung")
    )
    brackets: Annotated[int, Meta(ge=1, le=_MOST_RUNGS)] = argument(
        1, "Each further bracket begins a rung later"
    )
    promote: bool = argument(False, "Pause trials in place of stopping them")
    taper: bool = argument(False, "Let fewer trials go on from later rungs")
    """Late in a training, less is left that could change which trial leads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_start("grace_period", self.grace_period)
        if self.taper and self.max_t is None:
            raise InputError("it needs the length of a full training. Set `max_t`.", ("taper",))
        positions = rungs(self.grace_period, self.reduction_factor, self.max_t)
        positions = [position for position in positions if self._part_left(position) >= _LEAST_LEFT]
        # Each bracket begins one rung later than the one before.
        count = min(self.brackets, len(positions) + 1)
        self._ladders = [list(map(self._new_rung, positions[first:])) for first in range(count)]
        """The rungs of each bracket, lowest first."""
        every_rung = (rung for ladder in self._ladders for rung in ladder)
        self._from_the_top = sorted(every_rung, key=lambda rung: -rung.position)
        self._bracket_of: dict[int, int] = {}
        self._rung_of: dict[int, _Rung] = {}
        """The latest rung that each trial has reached."""
        self._cut_off = math.inf
        """The worst loss with which the latest arrival may go on, from the arrivals before it."""
        self._completed = Ranking()
        """The completed trials, except those with no score or that ended before their first rung.
        """
        self._second_tries = 0
        """How many trials have completed, after the first, with a curve that collapsed."""
        self._under_way: set[int] = set()
        self._spec: Spec

    def _new_rung(self, position: Step) -> _Rung:
        others = self.context.others
        ranker = ParetoRanker((self._objective, *others)) if others else None
        return _Rung(position, self.reduction_factor / self._part_left(position), ranker)

    def _part_left(self, position: Step) -> float:
        """Return the share of a training that is left after a position, or 1 without `taper`."""
        return 1 - position / self.max_t if self.taper and self.max_t else 1

    def observe(self, fact: facts.Fact) -> None:
        if type(fact) is facts.Reported:
            return  # Most facts are reports, and no case below needs them.
        match fact:
            case facts.Reached(trial) if rung := self._rung_at(trial, fact.position):
                self._rung_of[trial] = rung
                loss = (
                    self._rank_arrival(rung, fact)
                    if rung.ranker
                    else self._objective.loss(fact.score)
                )
                self._cut_off = rung.arrivals.quantile(1 / rung.factor)
                rung.arrivals.add(trial, loss)
            case facts.Opened():
                self._spec = fact.spec
            case facts.Granted(trial):
                self._under_way.add(trial)
                self._set_paused(trial, False)
                if fact.memo is not None:
                    self._bracket_of[trial] = fact.memo["bracket"]
            case facts.Ended(trial):
                self._note_ending(fact)
            case facts.Released(trial) if trial in self._rung_of:
                self._rung_of[trial].held.discard(trial)
            case facts.Reopened(trial):
                self._rung_of.pop(trial, None)
                for passed in self._ladder_of(trial):
                    passed.arrivals.discard(trial)
                    if passed.ranker:
                        passed.ranker.leave(trial)
            case facts.Warned(text):
                self._note_warning(text)

    def _note_ending(self, ended: facts.Ended) -> None:
        self._set_paused(ended.trial, ended.status == "paused")
        if ended.status != "pending":
            self._under_way.discard(ended.trial)
        was_judged = ended.trial in self._rung_of or not self._ladder_of(ended.trial)
        if ended.status == "completed" and ended.score is not None and was_judged:
            if self._completed and ended.trend:
                self._second_tries += ended.trend.has_collapsed(ended.trend.last)
            self._completed.add(ended.trial, self._objective.loss(ended.score))

    def _rank_arrival(self, rung: _Rung, arrival: facts.Reached) -> float:
        """Rank an arrival on several objectives, update the rung's losses, and return its own."""
        assert rung.ranker is not None
        losses = rung.ranker.enter(arrival.trial, (arrival.score, *arrival.others))
        for trial, loss in losses.items():
            rung.rescore(trial, loss)
        return losses[arrival.trial]

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            early = self._complete_at_end(trial) or self._warn_of_unknown(trial)
            return early or self._extend_if_urgent(self._judge(trial, view), view)
        if self.promote and (hopeless := self._hopeless()):
            return Release(hopeless)
        if not view.has_room:
            return None
        if self.promote and (promoted := self._promotable(view)):
            return self._extend_if_urgent(self._go_on(promoted), view)
        if self._would_starve_leader(view):
            return None
        if trial := view.unstarted:
            return self._begin(trial.id, rng)
        if view.can_create:
            return Create()
        return None if view.running else next(map(self._go_on, self._finalists(view)), None)

    def _extend_if_urgent(self, decision: Decision, view: View) -> Decision:
        """Grant an urgent trial its whole length, so that the budget sets that much aside."""
        if isinstance(decision, Run) and self._spec.budget:
            trial = view.trial(decision.trial)
            if _lacks_trainings(trial, self.max_t, view) and self._is_urgent(trial, view):
                return Run(trial.id, self._end)
        return decision

    def _would_starve_leader(self, view: View) -> bool:
        """Tell whether a further trial would leave too little of the budget to complete any."""
        if self._completed or not (self._spec.budget and self._ladders[0] and self.max_t):
            return False
        first = max(self._ladders[0][0].position, self.context.min_steps or 0) / self.max_t
        return bool(view.running) and view.left.trainings < 1 + view.running * first

    def _finalists(self, view: View) -> Iterator[int]:
        """Yield the paused trials to resume once no more trials can be created.

        No more rivals will arrive to promote them, but the best must still be trained in full.
        """
        for rung in self._from_the_top:
            for best in map(view.trial, islice(rung.paused, 1)):
                is_wanted = not rung.arrivals.rank(best.id) or self._is_needed(best, view)
                if is_wanted and not self._is_overtaken(best, view):
                    yield best.id

    def _is_needed(self, trial: TrialState, view: View) -> bool:
        """Tell whether the sweep has yet to complete a trial that it would return over this one."""
        if not self._completed:
            return True
        best = view.trial(self._completed[0])
        return self._second_tries < _MOST_SECOND_TRIES and overtakes(trial, best, self._spec)

    def _is_urgent(self, trial: TrialState, view: View) -> bool:
        """Tell whether the trial must go on now, for a sound one to complete within the limits."""
        if not (self._spec.timeout or self._spec.budget):
            return False
        if not (_must_continue_now(trial, self.max_t, view) and self._is_needed(trial, view)):
            return False
        needed = (leader for leader in self._leaders(view) if self._is_needed(leader, view))
        return (
            next((leader for leader in needed if not self._is_overtaken(leader, view)), None)
            is trial
        )

    def _is_overtaken(self, trial: TrialState, view: View) -> bool:
        """Tell whether the trial has collapsed, and a better one can still be trained."""
        if not has_collapsed(trial, self._spec):
            return False
        return any(overtakes(rival, trial, self._spec) for rival in self._leaders(view))

    def _leaders(self, view: View) -> Iterator[TrialState]:
        """Yield the trials under way and each rung's best paused one, from the top rung down."""
        for rung in self._from_the_top:
            trials = [id for id in self._under_way if self._rung_of.get(id) is rung]
            trials += islice(rung.paused, 1)
            yield from map(view.trial, sorted(trials, key=rung.arrivals.rank))

    def _is_within_quota(self, trial: TrialState, rung: _Rung, view: View) -> bool:
        """Tell whether the trial is in the rung's best share.

        A trial that is let through beyond that share must also not be overtaken.
        """
        rank = rung.arrivals.rank(trial.id)
        if rank >= self._quota(rung):
            return False
        return rank + 1 <= len(rung.arrivals) / rung.factor or not self._is_overtaken(trial, view)

    def _judge(self, trial: TrialState, view: View) -> Decision:
        """Continue, pause or stop a trial that waits at a rung."""
        if trial.score is None:
            return Stop(trial.id, self._result(trial))
        is_unknown = any(other.metric not in trial.metrics for other in self.context.others)
        if is_unknown and self._spec.scheduler.automatic:
            return self._go_on(trial.id)  # It may be the best on the objective that is to come.
        rung = self._rung_of[trial.id]
        share = _share_name(rung.factor)
        if not (self.promote and trial.resumable):
            if rung.arrivals.loss(trial.id) <= self._cut_off:
                return self._go_on(trial.id)
            return Stop(trial.id, self._reason_for_cut(trial, share, self._cut_off))
        quota, rank = self._quota(rung), rung.arrivals.rank(trial.id)
        is_last = view.running == 1 and not (view.can_create or view.unstarted)
        if self._is_within_quota(trial, rung, view) or self._is_urgent(trial, view):
            return self._go_on(trial.id)
        if self._is_overtaken(trial, view):
            return Suspend(trial.id, f"{self._result(trial)} was far worse than its own best")
        if is_last and not rank:
            return self._go_on(trial.id)
        if not quota:
            early = f"{self._result(trial)} had too few others to compare with"
            return Suspend(trial.id, f"{early}, and has not been in the best {share} since")
        cut_off = rung.arrivals.loss(rung.arrivals[quota - 1])
        return Suspend(trial.id, self._reason_for_cut(trial, share, cut_off))

    def _reason_for_cut(self, trial: TrialState, share: str, cut_off: float) -> str:
        """Return the reason for stopping or pausing a trial that is outside the best share."""
        if ranker := self._rung_of[trial.id].ranker:
            result = f"{self._format_scores(trial.scores)} at {self._where(trial)}"
            if dominator := ranker.dominator_of(trial.id):
                cause = f"trial {dominator[0]} beat it with {self._format_scores(dominator[1])}"
            else:
                cause = "it was on the Pareto front, but where that is crowded"
            return f"{result} was outside the best {share}: {cause}"
        cut_off_score = format_number(self._objective.score(cut_off))
        return f"{self._result(trial)} was outside the best {share} (cut-off {cut_off_score})"

    def _format_scores(self, scores: Sequence[float | None]) -> str:
        """Format one score for each objective, such as "loss 0.3, size 12"."""
        pairs = zip((self._objective, *self.context.others), scores, strict=True)
        return ", ".join(
            f"{objective.metric} {format_number(score)}"
            for objective, score in pairs
            if score is not None
        )

    def _begin(self, trial: int, rng: Random) -> Run:
        """Run a new trial to its first rung, in a random bracket. Later brackets are rarer."""
        if trial in self._bracket_of or len(self._ladders) == 1:
            return self._go_on(trial)
        odds = [math.exp(-bracket) for bracket in range(len(self._ladders))]
        (bracket,) = rng.choices(range(len(odds)), odds)
        ladder = self._ladders[bracket]
        return Run(trial, ladder[0].position if ladder else self._end, memo={"bracket": bracket})

    def _go_on(self, trial: int) -> Run:
        """Run the trial to its next rung, or to the end if none is left."""
        last = self._rung_of[trial].position if trial in self._rung_of else -math.inf
        above = (rung.position for rung in self._ladder_of(trial) if rung.position > last)
        return Run(trial, next(above, self._end))

    def _quota(self, rung: _Rung) -> int:
        """Return how many of the rung's arrivals may go on."""
        quota = math.floor(len(rung.arrivals) / rung.factor)
        if self.taper and rung is self._from_the_top[0]:
            quota = max(quota, 1)  # Otherwise the first trial would complete very late.
        if quota and rung.ranker:
            return max(quota, rung.arrivals.count_below(math.ulp(0)))  # All of the leaders.
        return quota

    def _promotable(self, view: View) -> int | None:
        """Return the paused trial to resume, from the highest rung that has one, or None."""
        for rung in self._from_the_top:
            if rung.paused:
                best = view.trial(rung.paused[0])
                if self._is_within_quota(best, rung, view) or self._is_urgent(best, view):
                    return best.id
        return None

    def _hopeless(self) -> int | None:
        """Return a paused trial that is too far behind to keep its checkpoint, or None."""
        for rung in self._from_the_top:
            if rung.held:
                worst = rung.held[-1]
                if rung.arrivals.rank(worst) >= _RELEASE_MARGIN * (self._quota(rung) + 1):
                    return worst
        return None

    def _ladder_of(self, trial: int) -> list[_Rung]:
        return self._ladders[self._bracket_of.get(trial, 0)]

    def _rung_at(self, trial: int, position: Step) -> _Rung | None:
        """Return the trial's last rung at or before a position. It is None once at the end."""
        ladder = self._ladder_of(trial)
        passed = bisect_right(ladder, position, key=lambda rung: rung.position)
        is_at_end = self._end is not None and position >= self._end
        return ladder[passed - 1] if passed and not is_at_end else None

    def _set_paused(self, trial: int, is_paused: bool) -> None:
        if self.promote and (rung := self._rung_of.get(trial)):
            for ranking in (rung.paused, rung.held):
                ranking.discard(trial)
                if is_paused:
                    ranking.add(trial, rung.arrivals.loss(trial))


class ParetoRanker:
    """Ranks the trials at one rung on several objectives, by giving each a single loss.

    A trial's loss is the share of its rivals that are ahead of it, and 0 for a leader on the Pareto
    front. The rivals are the latest arrivals and the leaders. An objective that no trial has
    reported is left out.
    """

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._objectives = objectives
        self._points: dict[int, Point] = {}
        self._losses: dict[int, float] = {}
        self._is_full = False

    def enter(self, trial: int, scores: Sequence[float | None]) -> dict[int, float]:
        """Add a trial, and return the losses that are new, by trial.

        The other trials get new losses too, until so many have arrived that some are dropped.
        """
        self.leave(trial)
        if scores[0] is None:
            return {trial: math.inf}
        if len(self._points) == _MOST_RIVALS:
            oldest = next(iter(self._points))
            self.leave(next((rival for rival in self._points if self._losses[rival]), oldest))
            self._is_full = True
        self._points[trial] = tuple(map(Objective.loss, self._objectives, scores))
        self._losses = self._rank()
        return {trial: self._losses[trial]} if self._is_full else self._losses

    def leave(self, trial: int) -> None:
        self._points.pop(trial, None)

    def dominator_of(self, trial: int) -> tuple[int, list[float | None]] | None:
        """Return the best rival that dominates the trial and its scores, or None if none does."""
        if (trial_point := self._points.get(trial)) is None:
            return None
        dominators = (
            other
            for other, point in self._points.items()
            if point != trial_point and is_no_worse(point, trial_point)
        )
        if (rival := min(dominators, key=self._losses.__getitem__, default=None)) is None:
            return None
        pairs = zip(self._objectives, self._points[rival], strict=True)
        return rival, [
            objective.score(loss) if loss < math.inf else None for objective, loss in pairs
        ]

    def _rank(self) -> dict[int, float]:
        """Return the loss of every rival, by trial."""
        import numpy as np

        from tunery.numerics.pareto import fronts, pareto_order

        distinct = list(dict.fromkeys(self._points.values()))
        rows = np.array(distinct, dtype=float)
        rows = rows[:, np.isfinite(rows).any(axis=0)]
        front_numbers = fronts(rows)
        leaders = min(_MOST_LEADERS, int((front_numbers == 0).sum()))
        losses = {
            distinct[row]: 0.0 if rank < leaders else rank / len(distinct)
            for rank, row in enumerate(pareto_order(rows, front_numbers).tolist())
        }
        return {trial: losses[point] for trial, point in self._points.items()}


def _must_continue_now(trial: TrialState, end: Step | None, view: View) -> bool:
    """Tell whether the trial must go on now, if it is to reach `end` at all."""
    if end is None or not trial.position:
        return False
    left, needed = view.left, trial.seconds_at(view.now) * (end / trial.position - 1)
    if (
        left.seconds < _SAFETY_FACTOR * needed
        or left.worker_seconds < _SAFETY_FACTOR * needed * view.slots
    ):
        return True
    return _lacks_trainings(trial, end, view)


def _lacks_trainings(trial: TrialState, end: Step | None, view: View) -> bool:
    """Tell whether the next grants, of a training at most for each slot, could leave too little."""
    return end is not None and view.left.trainings < 1 - trial.position / end + view.slots


def rungs(first: Step, factor: float, end: Step | None) -> list[Step]:
    """Return the positions at which trials are compared.

    There is none at `end`, because stopping a trial there would save nothing.
    """
    positions: list[Step] = []
    exact = first
    while len(positions) < _MOST_RUNGS:
        position = round(exact) if isinstance(first, int) else exact
        if position >= (end or 2**62):
            break
        if position not in positions[-1:]:
            positions.append(position)
        exact *= factor
    return positions


def _share_name(factor: float) -> str:
    return {2.0: "half", 3.0: "third", 4.0: "quarter"}.get(factor, f"{1 / factor:.0%}")
