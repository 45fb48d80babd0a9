"""Enforces the `budget` for the engine: how far trials may run, and whether another may start.

Workers run ahead of the controller, so trainings are reserved when steps are granted. A trial whose
grant the budget can't cover gets a ceiling: the step at which it has to ask again. `spending.py`
counts what is spent, and explains what a pass is.
"""

import math
from typing import NamedTuple

from msgspec.structs import replace

from tunery.engine.spending import ROUNDING, Meter, balances
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.interfaces import Left
from tunery.model.resources import Request
from tunery.model.spec import Budget, amount_of
from tunery.model.trials import TrialState
from tunery.model.units import format_duration

# A clock is read to a microsecond, so a shorter wait would never end.
_TICK = 1e-5
_MOST_OF_TIME = 0.5
"""The largest share of a limit on time that is kept from the search."""


class Reserve(NamedTuple):
    """What the search must leave for the fresh runs of a confirmation."""

    trainings: int
    worker_seconds: float
    seconds: float


class BudgetEnforcer:
    """Reserves the budget for running trials. `least` is the smallest request of a trial."""

    def __init__(self, sweep_state: SweepState, least: Request) -> None:
        self._sweep_state = sweep_state
        self._least = least
        self._reservations: dict[int, float] = {}
        """The trainings that each running trial's pass will count for, at the end of its grant."""
        self._reserved = 0.0
        self._ceilings: dict[int, float] = {}
        self.reserve: Reserve | None = None
        """While it is set, every limit is lower by that much."""

    @property
    def _limits(self) -> Budget | None:
        """Return the budget without the reserve."""
        budget, reserve = self._sweep_state.spec.budget, self.reserve
        if budget is None or reserve is None:
            return budget
        hours = reserve.worker_seconds * self._least.replicas / 3600
        return replace(
            budget,
            trainings=budget.trainings and budget.trainings - reserve.trainings,
            hours=_lowered(budget.hours, reserve.seconds / 3600),
            gpu_hours=_lowered(budget.gpu_hours, hours * (self._least.gpus or 1)),
            cost=_lowered(budget.cost, hours * (budget.per_hour or 0)),
        )

    @property
    def _timeout_at(self) -> float:
        """Return when this run's `timeout` is reached, without the reserve."""
        timeout = _lowered(
            self._sweep_state.spec.timeout, self.reserve.seconds if self.reserve else 0
        )
        return self._sweep_state.opened_at + (timeout or math.inf)

    def deadline(self, now: float) -> float:
        """Return when a limit on time will run out, if nothing happens before."""
        return min(now + self.seconds_to_go(now), self._timeout_at if self.reserve else math.inf)

    def end_of_search(self, now: float) -> facts.Closed | None:
        """Return why the search must end if only the reserve is left, or else None."""
        if self.reserve is None:
            return None
        if now > self._timeout_at - _TICK:
            timeout = format_duration(self._sweep_state.spec.timeout or 0)
            return facts.Closed(
                f"the search's share of the timeout of {timeout} is used", "stopped"
            )
        unit = self.used_up(now)
        # Running trials are limited in their trainings at each report.
        is_due = unit != "trainings" or not self._sweep_state.running
        return self.closing(unit) if unit and is_due else None

    def observe(self, fact: facts.Fact) -> None:
        sweep_state = self._sweep_state
        if type(fact) is facts.Opened:
            self._reservations, self._reserved, self._ceilings = {}, 0.0, {}
            for trial in sweep_state.running.values() if fact.spec.budget else ():
                self.renew(trial)
        elif sweep_state.spec.budget is None:
            return
        elif type(fact) is facts.Ended:
            self._reserved -= self._reservations.pop(fact.trial, 0.0)
            self._ceilings.pop(fact.trial, None)
            if not self._reservations:
                self._reserved = 0.0
        elif type(fact) is facts.Reported and fact.trial in self._reservations:
            # A sparse report, or a script that can't wait, may go past its grant.
            spent = sweep_state.spending.running[fact.trial]
            self._reserve(fact.trial, max(self._reservations[fact.trial], spent))
        elif isinstance(fact, facts.Launched | facts.Granted) and fact.trial in sweep_state.running:
            self.renew(sweep_state.trial(fact.trial))

    def renew(self, trial: TrialState) -> None:
        """Reserve as much of a running trial's grant as the budget still has.

        The caller must then tell the worker, which waits at the old ceiling.
        """
        spending = self._sweep_state.spending
        reserved, spent = self._reservations.get(trial.id, 0.0), spending.running[trial.id]
        due = self._sweep_state.due_step(trial)
        wanted = (
            1.0 if due is None or not spending.usual else spending.cost(trial, _rounded_up(due))
        )
        most = max(reserved + self._free, spent)
        # A fresh run is of no use unless it is whole.
        is_covered = most >= wanted - ROUNDING or trial.origin == "confirm"
        ceiling = math.inf if is_covered else spending.step_at(trial, most)
        self._ceilings[trial.id] = ceiling
        reservation = wanted if ceiling == math.inf else spending.cost(trial, ceiling)
        self._reserve(trial.id, max(reservation, spent))

    def _reserve(self, trial: int, trainings: float) -> None:
        self._reserved += trainings - self._reservations.get(trial, 0.0)
        self._reservations[trial] = trainings

    def has_run_out(self, trial: TrialState) -> bool:
        """Return True if the budget's trainings allow a running trial no further step."""
        if trial.step >= self.ceiling(trial):
            return True
        # A change in the usual length can use up what was reserved for a part of a training.
        budget, spending = self._limits, self._sweep_state.spending
        if budget is None or spending.usual == 1 or self._reservations[trial.id] >= 1:
            return False
        if trial.origin == "confirm":
            return False
        return spending.trainings > (budget.trainings or math.inf) - ROUNDING

    def ceiling(self, trial: TrialState) -> float:
        """Return the step at which the budget cuts the trial's grant short, or infinity."""
        return self._ceilings.get(trial.id, math.inf)

    @property
    def _free(self) -> float:
        """Return the trainings that are neither spent nor reserved."""
        budget, spending = self._limits, self._sweep_state.spending
        if budget is None or budget.trainings is None:
            return math.inf
        return budget.trainings - spending.completed - spending.idle.trainings - self._reserved

    def has_room(self, now: float) -> bool:
        """Return True if the budget has anything beyond what the running trials will use."""
        spending = self._sweep_state.spending
        if self._sweep_state.spec.budget is None:
            return True
        if self._free <= ROUNDING:
            return False
        seconds = self._worker_seconds(now)
        if seconds == math.inf or not spending.running:
            return seconds > ROUNDING
        if not spending.trainings:
            return False  # Until a step has been timed, the budget may cover only one trial.
        pace = spending.trial_seconds.at(now) / spending.trainings
        granted = self._reserved - spending.under_way
        # A new trial spends too, for as long as the others still need.
        return seconds > (granted + min(granted, 1)) * pace + ROUNDING

    def is_paid_for(self, trial: TrialState) -> bool:
        """Return True if a queued trial's checkpoint already counts as a whole training."""
        return bool(trial.latest and self._sweep_state.spending.cost(trial, trial.latest.step) >= 1)

    def used_up(self, now: float) -> str | None:
        """Return the unit of a limit that has run out, or None. Limits on time come first."""
        sweep_state = self._sweep_state
        limits = balances(self._limits, sweep_state.spending, now)
        is_due = min(self.seconds_to_go(now), self._worker_seconds(now)) < _TICK
        timed = [
            balance
            for balance in limits
            if balance.unit != "trainings" and (is_due or not balance.left)
        ]
        if timed:
            return max(timed, key=lambda balance: balance.spent / balance.limit).unit
        return next((balance.unit for balance in limits if not balance.left), None)

    def closing(self, unit: str) -> facts.Closed:
        """Return the fact that closes the sweep because the limit in `unit` has run out."""
        budget = self._sweep_state.spec.budget
        assert budget is not None
        limit = amount_of(unit, budget.limits[unit])
        share = "the search's share of " if self.reserve else ""
        return facts.Closed(f"{share}the budget of {limit} is used", "finished")

    def seconds_to_go(self, now: float) -> float:
        """Return the time until a limit runs out, if the same trials go on running."""
        if (budget := self._limits) is None:
            return math.inf
        waits = [left / meter.rate for meter, left, _ in self._metered(now) if meter.rate]
        return min([3600 * (budget.hours or math.inf) - now, *waits])

    def left(self, now: float) -> Left:
        """Return what the sweep may still spend, for the scheduler's view."""
        sweep_state = self._sweep_state
        spec, budget, end = sweep_state.spec, self._limits, self._timeout_at
        trainings = math.inf
        if budget:
            end = min(end, 3600 * (budget.hours or math.inf))
            trainings = (budget.trainings or math.inf) - sweep_state.spending.trainings
        trials = (spec.expected or spec.trials or math.inf) - sweep_state.originals
        amounts = (trainings, self._worker_seconds(now), end - now, trials)
        return Left(*(float(amount) if amount > ROUNDING else 0.0 for amount in amounts))

    def _worker_seconds(self, now: float) -> float:
        """Return how long trials can still run in all, if they are as large as those so far."""
        so_far, seconds = self._sweep_state.spending.trial_seconds.at(now), math.inf
        for meter, left, least in self._metered(now):
            size = meter.at(now) / so_far if so_far and meter.at(now) else least
            seconds = min(seconds, left / size)
        return seconds

    def _metered(self, now: float) -> list[tuple[Meter, float, float]]:
        """List the limits on running time: a meter, what is left on it, and a trial's rate."""
        budget, spending, least = self._limits, self._sweep_state.spending, self._least
        limits = []
        if budget and budget.gpu_hours:
            gpus = (least.gpus or 1) * least.replicas
            limits.append((spending.gpu_seconds, budget.gpu_hours, gpus))
        if budget and budget.cost and budget.per_hour:
            limits.append((spending.replica_seconds, budget.cost / budget.per_hour, least.replicas))
        return [(meter, 3600 * hours - meter.at(now), rate) for meter, hours, rate in limits]


def _lowered(limit: float | None, reserved: float) -> float | None:
    return limit and limit - min(reserved, _MOST_OF_TIME * limit)


def _rounded_up(step: float) -> float:
    return math.ceil(step) if math.isfinite(step) else step
