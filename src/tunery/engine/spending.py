"""Counts what a sweep has spent, in each unit that a `budget` can have.

`SweepState` updates the counts as it applies facts. A trial's steps count as a share of the usual
length of a training, and as at most 1 training for each pass. A pass is a trial's steps so far, or
a run of steps that were lost and have to be trained again.
"""

import math
from typing import NamedTuple

from msgspec import Struct, field

from tunery.model.resources import Allocation
from tunery.model.spec import Budget
from tunery.model.trials import TrialState
from tunery.model.values import Step

_GROUPS_PER_DOUBLING = 16
ROUNDING = 1e-7
"""A remainder below this, in trainings or in seconds, comes from rounding."""


class Meter(Struct, array_like=True):
    """A total that grows at a steady rate between changes."""

    total: float = 0.0
    rate: float = 0.0
    since: float = 0.0

    def at(self, now: float) -> float:
        return self.total + self.rate * (now - self.since)

    def change(self, now: float, by: float) -> None:
        """Add `by` to the rate, from `now` on."""
        self.total += self.rate * (now - self.since)
        rate, self.since = self.rate + by, now
        self.rate = round(rate, 9) if rate % 1 else rate  # Rounding to digits is slow.


class _Passes(Struct, array_like=True):
    """Passes, grouped by length so that a new usual length costs the same however many there are.

    Only a group that straddles the usual length is valued a little too high.
    """

    groups: dict[int, tuple[int, float]] = {}
    """The number of passes in each group, and the sum of their lengths."""
    trainings: float = 0.0

    def change(self, share: float, count: int, usual: float | None) -> None:
        """Add a pass, or remove it with a `count` of -1."""
        if share <= 0:
            return
        key = math.floor(_GROUPS_PER_DOUBLING * math.log2(share))
        before = self.groups.pop(key, (0, 0.0))
        after = (before[0] + count, before[1] + count * share)
        if after[0]:
            self.groups[key] = after
        self.trainings += _trainings(*after, usual) - _trainings(*before, usual)

    def revalue(self, usual: float | None) -> None:
        """Compute `trainings` again for a new usual length."""
        self.trainings = sum(_trainings(*group, usual) for group in self.groups.values())


def _trainings(count: int, shares: float, usual: float | None) -> float:
    return min(count, shares / usual) if usual else count


class Spending(Struct, array_like=True):
    """The trainings and the running time that a sweep has used."""

    completed: int = 0
    """Trials that completed with a score. Each is one training."""
    completed_shares: float = 0.0
    """The sum of their lengths, in the unit of `usual`."""
    usual: float | None = None
    """The usual length, as a share of `max_steps`, or in steps where there is none."""
    idle: _Passes = field(default_factory=_Passes)
    """The passes that are neither running nor completed."""
    running: dict[int, float] = {}
    """The trainings that each running trial's pass counts for."""
    under_way: float = 0.0
    """The sum of the values in `running`."""
    trial_seconds: Meter = field(default_factory=Meter)
    replica_seconds: Meter = field(default_factory=Meter)
    gpu_seconds: Meter = field(default_factory=Meter)

    @property
    def trainings(self) -> float:
        return self.completed + self.idle.trainings + self.under_way

    def cost(self, trial: TrialState, step: Step) -> float:
        """Return the trainings that the trial's pass will count for at that step."""
        return min(1.0, _share(trial, step) / self.usual) if self.usual else 0.0

    def step_at(self, trial: TrialState, cost: float) -> float:
        """Return the first whole step at which the trial's pass costs that much."""
        if self.usual is None or cost >= 1 - ROUNDING:
            return math.inf
        steps = (cost - ROUNDING) * self.usual * (trial.max_steps or 1)
        return math.ceil(trial.pass_start + steps)

    def open(self, has_max_steps: bool) -> None:
        """Set the usual length at the start of a run, unless completed trials have shown it."""
        if not self.completed:
            self.usual = 1.0 if has_max_steps else None

    def rewind(self, trial: TrialState, step: Step) -> None:
        """Note that a trial which is not running goes back to that step."""
        if step == trial.step:
            return
        whole, kept = _share(trial, trial.step), _share(trial, min(step, trial.step))
        self.idle.change(whole, -1, self.usual)
        self.idle.change(whole - kept, +1, self.usual)
        # A child's first checkpoint holds steps that its parent paid for.
        trial.pass_start = min(trial.pass_start, step) if trial.attempts else step
        self.idle.change(_share(trial, step), +1, self.usual)

    def launch(self, trial: TrialState, allocation: Allocation, now: float) -> None:
        """Count a trial as running, and start the meters for its resources."""
        self.idle.change(_share(trial, trial.step), -1, self.usual)
        self.advance(trial)
        self._occupy(allocation, now, +1)

    def advance(self, trial: TrialState) -> None:
        """Count the steps that a running trial has reported."""
        cost = self.cost(trial, trial.step)
        self.under_way += cost - self.running.get(trial.id, 0.0)
        self.running[trial.id] = cost

    def leave(self, trial: TrialState, allocation: Allocation, now: float) -> None:
        """Note the end of an attempt. `settle` then counts its steps."""
        cost = self.running.pop(trial.id)
        self.under_way = self.under_way - cost if self.running else 0.0
        self._occupy(allocation, now, -1)

    def settle(self, trial: TrialState, has_run: bool, is_whole: bool, has_given_up: bool) -> None:
        """Count a trial whose attempt has ended, or that was ended while it was not running."""
        share = _share(trial, trial.step)
        if not has_run:
            self.idle.change(share, -1, self.usual)
        if not is_whole or trial.parent is not None:
            self.idle.change(share, +1, self.usual)
            if has_run and has_given_up and not share:
                # Count the step that it began, or such trials would never use up a budget.
                self.idle.change(1 / (trial.max_steps or 1), +1, self.usual)
            return
        self.completed += 1
        self.completed_shares += share or 1 / (trial.max_steps or 1)
        if (usual := self.completed_shares / self.completed) != self.usual:
            self.usual = usual
            self.idle.revalue(usual)

    def _occupy(self, allocation: Allocation, now: float, sign: int) -> None:
        self.trial_seconds.change(now, sign)
        self.replica_seconds.change(now, sign * allocation.replicas)
        if allocation.gpus:
            self.gpu_seconds.change(now, sign * allocation.replicas * allocation.gpus)


def _share(trial: TrialState, step: Step) -> float:
    """Return the length of the trial's pass at `step`, in the unit of `Spending.usual`."""
    return max(step - trial.pass_start, 0) / (trial.max_steps or 1)


class Balance(NamedTuple):
    """One limit of a budget, in its own unit."""

    unit: str
    limit: float
    spent: float

    @property
    def left(self) -> float:
        left = self.limit - self.spent
        return left if left > (ROUNDING if self.unit == "trainings" else 1e-9 * self.limit) else 0.0


def balances(budget: Budget | None, spending: Spending, now: float) -> list[Balance]:
    """Return each limit of the budget, with what is spent of it."""
    if budget is None:
        return []
    spent = {
        "trainings": spending.trainings,
        "hours": now / 3600,
        "gpu_hours": spending.gpu_seconds.at(now) / 3600,
        "cost": spending.replica_seconds.at(now) / 3600 * (budget.per_hour or 0),
    }
    return [Balance(unit, limit, spent[unit]) for unit, limit in budget.limits.items()]
