"""The `hyperband` and `bohb` schedulers: synchronous successive halving in brackets.

A bracket starts a group of trials and pauses each at a milestone. When all are there, the best
1/`reduction_factor` go on to the next milestone, and so on up to `max_t`. A band is a set of
brackets, from a few trials that are never cut to many that are cut early. Bands repeat until the
sweep has no more trials.

The paper is "Hyperband: A Novel Bandit-Based Approach to Hyperparameter Optimization" (Li et al.,
2018). BOHB (Falkner et al., 2018) runs the same brackets, with the searcher in `searchers/bohb.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Annotated, NamedTuple

from msgspec import Meta

from tunery.model import facts
from tunery.model.errors import InputError
from tunery.model.interfaces import Create, Decision, Run, Stop, Suspend, View, Warn
from tunery.model.registry import argument
from tunery.model.spec import Spec
from tunery.model.trials import ENDED, TrialState
from tunery.numerics.ranking import Ranking
from tunery.schedulers.base import HalvingScheduler

_STARTS_OVER = (
    "Trials offer no checkpoint, so each one that is promoted runs again from step 0. To save "
    "that time, give tn.report a `state`, or the command {trial.until}, {trial.save} and "
    "{trial.load}."
)
"""A warning. A resumed sweep looks for these exact words, so that it doesn't warn again."""


class BracketStage(NamedTuple):
    """One stage of a bracket: how many trials run in it, and the milestone that they run to."""

    trials: int
    until: int


@dataclass
class Bracket:
    """The progress of one bracket, and which trials are in it."""

    index: int
    stages: list[BracketStage]
    stage: int = 0
    admitted: int = 0
    granted: int = 0
    """The steps granted so far, which measure how complete the bracket is."""
    climbing: set[int] = field(default_factory=set)
    """The trials that are on their way to this stage's milestone."""
    arrived: Ranking = field(default_factory=Ranking)
    """The trials that have reached that milestone."""
    promoted: Ranking = field(default_factory=Ranking)
    """Survivors of the last halving that have yet to resume."""

    @property
    def vacancies(self) -> int:
        """How many more trials it takes. After a halving it takes none, even in an extension."""
        return 0 if self.stage else self.stages[0].trials - self.admitted

    @property
    def has_members(self) -> bool:
        return bool(self.climbing or self.arrived or self.promoted)

    @property
    def completion(self) -> float:
        return self.granted / _steps_for(self.stages[0].trials, [self.stages])

    def send_up(self, trial: int, stage: int) -> None:
        """Note that a trial runs in a stage. The first trial in a new stage marks the halving."""
        if stage > self.stage:
            self.stage, self.promoted, self.arrived = stage, self.arrived, Ranking()
        self.promoted.discard(trial)
        self.climbing.add(trial)
        self.admitted += not stage
        self.granted += _stage_length(self.stages, stage)

    def remove(self, trial: int) -> None:
        self.arrived.discard(trial)
        self.promoted.discard(trial)

    def __str__(self) -> str:
        shape = " > ".join(f"{stage.trials}@{stage.until}" for stage in self.stages)
        waiting = len(self.arrived) + len(self.promoted)
        return (
            f"bracket {self.index + 1} ({shape}), heading for {self.stages[self.stage].until}: "
            f"{len(self.climbing)} running, {waiting} paused, {self.completion:.0%} under way"
        )


@dataclass(kw_only=True)
class HyperBand(HalvingScheduler):
    """Pauses each bracket's trials at a milestone, and resumes the best once all are there."""

    name = "hyperband"

    reduction_factor: Annotated[int, Meta(ge=2)] = argument(
        3, "One trial in this many goes on from each rung"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.max_t, int):
            raise InputError(
                f"give the {self.time_attr} of a full training, as a whole number.", ("max_t",)
            )
        self._shapes = self._order(band(self.max_t, self.reduction_factor))
        self._brackets: dict[int, Bracket] = {}
        self._bracket_of: dict[int, Bracket] = {}
        self._first_band = 0
        """The number of the earliest band that is not over."""
        self._unplaced: float = math.inf
        """How many more trials the sweep will put in brackets."""
        self._placed: set[int] = set()
        self._last_arrival: Bracket | None = None
        self._has_warned = False
        self._work, self._work_done = 1, 0

    def _order(self, shapes: list[list[BracketStage]]) -> list[list[BracketStage]]:
        """Return a band's brackets in the order in which they are filled."""
        return shapes

    def _priority(self, bracket: Bracket) -> float:
        """Return the bracket's sort key. The least complete comes first, so that all advance."""
        return bracket.completion

    def describe(self) -> list[str]:
        """Return a line for the progress display on each bracket that has trials."""
        return [str(bracket) for bracket in self._brackets.values() if bracket.has_members]

    def share_done(self) -> float:
        """Return the share of the planned steps that are done, for the progress bar."""
        return self._work_done / self._work

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Granted(trial, memo={"bracket": index, "stage": stage}):
                self._bracket_of[trial] = self._brackets[index] = self._bracket(index)
                self._bracket_of[trial].send_up(trial, stage)
                self._unplaced -= trial not in self._placed
                self._placed.add(trial)
            case facts.Reached(trial) if bracket := self._bracket_of.get(trial):
                self._stop_climbing(trial, bracket)
                bracket.arrived.add(trial, self._objective.loss(fact.score))
                self._last_arrival = bracket
            case facts.Halted(trial) if fact.is_final:
                self._leave(trial)
            case facts.Ended(trial) if fact.status in ENDED:
                self._leave(trial)
            case facts.Opened(spec=Spec(expected=expected)) | facts.Amended(expected=expected):
                self._unplaced = (expected or math.inf) - len(self._placed)
                self._work = _steps_for(expected or 1, self._shapes)
            case facts.Warned(text):
                self._has_warned |= text == _STARTS_OVER

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            return self._complete_at_end(trial) or self._eliminate(view) or self._hold(trial, view)
        if not view.has_room:
            return None
        for brackets in self._bands(view):
            for bracket, vacancies in sorted(brackets, key=lambda pair: self._priority(pair[0])):
                if decision := self._serve(bracket, vacancies, view):
                    return decision
        return None

    def _eliminate(self, view: View) -> Stop | None:
        """Stop the worst trial at the latest milestone if it can't be promoted, or return None.

        A trial that enough others have beaten need not wait for the rest of its bracket.
        """
        bracket = self._last_arrival
        assert bracket is not None
        worst = view.trial(bracket.arrived[-1])
        if worst.score is None:
            return Stop(worst.id, self._result(worst))
        if len(bracket.arrived) <= (quota := bracket.stages[bracket.stage + 1].trials):
            return None
        among = f"among the best {quota}" if quota > 1 else "the best"
        return Stop(
            worst.id, f"{self._result(worst)} was not {among} in bracket {bracket.index + 1}"
        )

    def _hold(self, trial: TrialState, view: View) -> Decision:
        """Pause a trial at its milestone, or continue it if the bracket waits for no other."""
        bracket = self._bracket_of[trial.id]
        vacancies = next(
            n for brackets in self._bands(view) for other, n in brackets if other is bracket
        )
        if not (vacancies or bracket.climbing or bracket.promoted):
            return self._send(trial.id, bracket, bracket.stage + 1)
        if not trial.resumable and not self._has_warned:
            return Warn(_STARTS_OVER)
        return Suspend(trial.id, f"{self._result(trial)} waits for the rest of its bracket")

    def _serve(self, bracket: Bracket, vacancies: int, view: View) -> Decision | None:
        """Start or resume one of the bracket's trials, or return None if none is ready."""
        if vacancies:
            return self._send(view.unstarted.id, bracket, 0) if view.unstarted else Create()
        if bracket.promoted:
            survivors, stage = bracket.promoted, bracket.stage
        elif not bracket.climbing:
            survivors, stage = bracket.arrived, bracket.stage + 1
        else:
            return None
        # One may still be writing its checkpoint.
        ready = (trial for trial in survivors if view.trial(trial).status == "paused")
        return next((self._send(trial, bracket, stage) for trial in ready), None)

    def _send(self, trial: int, bracket: Bracket, stage: int) -> Run:
        """Run the trial to the milestone of a stage."""
        until = self._end if stage == len(bracket.stages) - 1 else bracket.stages[stage].until
        return Run(trial, until, memo={"bracket": bracket.index, "stage": stage})

    def _bands(self, view: View) -> Iterator[list[tuple[Bracket, int]]]:
        """Yield each band's brackets in order, each with the vacancies that the budget can fill."""
        left = max(self._unplaced, 1) if view.can_create or view.unstarted else 0
        for number in count(self._first_band):
            brackets = []
            for bracket in self._band(number):
                vacancies = int(min(bracket.vacancies, left))
                left -= vacancies
                brackets.append((bracket, vacancies))
            yield brackets
            if not left and brackets[-1][0].index >= max(self._brackets, default=0):
                return

    def _band(self, number: int) -> list[Bracket]:
        size = len(self._shapes)
        return [self._bracket(index) for index in range(number * size, (number + 1) * size)]

    def _bracket(self, index: int) -> Bracket:
        return self._brackets.get(index) or Bracket(index, self._shapes[index % len(self._shapes)])

    def _stop_climbing(self, trial: int, bracket: Bracket) -> None:
        if trial in bracket.climbing:
            bracket.climbing.remove(trial)
            self._work_done += _stage_length(bracket.stages, bracket.stage)

    def _leave(self, trial: int) -> None:
        """Take a trial out of its bracket, and forget the bands that are over."""
        if bracket := self._bracket_of.pop(trial, None):
            self._stop_climbing(trial, bracket)
            bracket.remove(trial)
            while not any(b.vacancies or b.has_members for b in self._band(self._first_band)):
                for over in self._band(self._first_band):
                    del self._brackets[over.index]
                self._first_band += 1


@dataclass(kw_only=True)
class Bohb(HyperBand):
    """Runs one bracket at a time, widest first, so that its searcher has results to learn from."""

    name = "bohb"

    def _order(self, shapes: list[list[BracketStage]]) -> list[list[BracketStage]]:
        return shapes[::-1]

    def _priority(self, bracket: Bracket) -> float:
        return bracket.index


def band(max_t: int, factor: int) -> list[list[BracketStage]]:
    """Return the stages of each bracket, from the bracket that never halves to the widest."""
    # One more than the logarithm of max_t, rounded. In floats, 729 and 3 would lose a bracket.
    count = 1
    while max_t**2 >= factor ** (2 * count - 1):
        count += 1
    brackets = []
    for halvings in range(count):
        trials = _divide_up(count * factor**halvings, halvings + 1)
        stages = [
            BracketStage(_divide_up(trials, factor**done), max_t // factor ** (halvings - done))
            for done in range(halvings + 1)
        ]
        if stages[0].until:
            brackets.append(stages)
    return brackets


def _stage_length(stages: list[BracketStage], stage: int) -> int:
    """Return the steps that one trial trains in a stage."""
    return stages[stage].until - (stages[stage - 1].until if stage else 0)


def _steps_for(trials: int, shapes: list[list[BracketStage]]) -> int:
    """Return the steps that so many trials take, if they fill these brackets over and over."""
    bands, left = divmod(trials, sum(stages[0].trials for stages in shapes))
    work = 0
    for stages in shapes:
        for index, stage in enumerate(stages):
            work += (bands * stage.trials + min(stage.trials, left)) * _stage_length(stages, index)
        left = max(0, left - stages[0].trials)
    return work


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
