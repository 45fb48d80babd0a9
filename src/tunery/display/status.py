"""Scores as text, with several objectives and with the means of `repeats`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tunery.display.text import printable, score_text, table
from tunery.engine.slots import Room
from tunery.engine.spending import Balance, balances
from tunery.engine.sweep_state import SweepState
from tunery.model.spec import Spec, amount_of
from tunery.model.trials import TrialState
from tunery.model.units import counted, format_number, format_size
from tunery.model.values import Json

_MOST_SHOWN = 20

_TITLES = {"cpus": "CPUs", "gpus": "GPUs", "tpus": "TPUs", "memory": "memory"}


def metric_names(spec: Spec) -> list[str]:
    return [printable(objective.metric) for objective in spec.objectives] or ["score"]


def score_cells(trial: TrialState) -> list[str]:
    """One for each objective. A mean comes with the standard deviation of its runs."""
    cells = [score_text(score) for score in trial.scores]
    if len(trial.pooled) > 1:
        for place, mean in enumerate(trial.scores):
            if mean is not None:
                gaps = ((run.scores[place] or 0) - mean for run in trial.pooled)
                cells[place] += f" (sd {math.hypot(*gaps) / math.sqrt(len(trial.pooled) - 1):.2g})"
    return cells


def named_scores(trial: TrialState, spec: Spec) -> str:
    """Such as "loss 0.3, latency 12"."""
    return ", ".join(map("{} {}".format, metric_names(spec), score_cells(trial)))


def runs_text(trial: TrialState, spec: Spec) -> str:
    """Such as "the mean of 3 runs (trials 4, 5, 6)"."""
    count = len(trial.pooled)
    of = f" of {spec.repeats}" if count < spec.repeats else ""
    if count == 1:
        return f"only 1{of} runs"
    ids = ", ".join(str(run.id) for run in trial.pooled[:10]) + (", ..." if count > 10 else "")
    return f"the mean of {count}{of} runs (trials {ids})"


def balances_of(sweep_state: SweepState, now: float) -> list[Balance]:
    return balances(sweep_state.spec.budget, sweep_state.spending, max(now, sweep_state.time))


def is_used_up(sweep_state: SweepState) -> bool:
    return any(not each.left for each in balances_of(sweep_state, sweep_state.time))


def budget_lines(sweep_state: SweepState, now: float) -> list[str]:
    """Return a line such as "Budget: 12.5 of 30 trainings spent, 17.5 left", if there is one."""
    parts = [
        f"{_figure(each.spent)} of {amount_of(each.unit, each.limit)} spent, "
        f"{_figure(each.left) if each.left else 'none'} left"
        for each in balances_of(sweep_state, now)
    ]
    return [f"Budget: {'; '.join(parts)}"] if parts else []


def budget_as_json(sweep_state: SweepState, now: float) -> dict[str, Json] | None:
    return {
        each.unit: {"limit": each.limit, "spent": round(each.spent, 9), "left": round(each.left, 9)}
        for each in balances_of(sweep_state, now)
    } or None


def _figure(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


class Worker(NamedTuple):
    name: str
    total: dict[str, float]
    free: dict[str, float]
    trials: list[int]


def workers_of(sweep_state: SweepState) -> list[Worker]:
    rooms = {name: Room(host) for name, host in sweep_state.hosts.items()}
    totals = {name: _amounts(room) for name, room in rooms.items()}
    trials: defaultdict[str, dict[int, None]] = defaultdict(dict)
    for trial in sweep_state.running.values():
        assert trial.allocation is not None
        for seat in trial.allocation.seats:
            if seat.host in rooms:
                rooms[seat.host].count(trial.allocation, seat, +1)
                trials[seat.host][trial.id] = None
    return [Worker(name, totals[name], _amounts(rooms[name]), [*trials[name]]) for name in rooms]


def waits_of(sweep_state: SweepState) -> Iterator[tuple[int, str]]:
    """Each trial that is ready to run and doesn't, with the reason."""
    first = next(iter(sweep_state.queued), None)
    for trial in sweep_state.queued.values():
        yield trial.id, trial.reason if trial.id == first else f"in line behind trial {first}"
    for trial in sweep_state.unstarted.values():
        yield trial.id, "waiting for the scheduler to start it, once there is room"


def worker_lines(sweep_state: SweepState) -> list[str]:
    workers = workers_of(sweep_state)
    kinds = [kind for kind in _TITLES if any(worker.total[kind] for worker in workers)]
    rows = [["worker", *(f"free {_TITLES[kind]}" for kind in kinds), "trials"]]
    for name, total, free, trials in workers[:_MOST_SHOWN]:
        shares = [_share(kind, free[kind], total[kind]) for kind in kinds]
        rows.append([printable(name), *shares, ", ".join(map(str, trials)) or "idle"])
    if len(workers) > 1:
        sums = [[sum(w.free[k] for w in workers), sum(w.total[k] for w in workers)] for k in kinds]
        shares = [_share(kind, *both) for kind, both in zip(kinds, sums, strict=True)]
        rows.append([f"all {len(workers)}", *shares, counted(len(sweep_state.running), "trial")])
    lines = ["Workers:", *table(rows, "  ")] if workers else ["No worker has joined."]
    return lines + [f"Asked for: {printable(sweep_state.awaited)}"] * bool(sweep_state.awaited)


def _amounts(room: Room) -> dict[str, float]:
    free = room.free
    return {kind: getattr(free, kind) for kind in _TITLES}


def _share(kind: str, free: float, total: float) -> str:
    if kind == "memory":
        return f"{format_size(int(free))} of {format_size(int(total))}"
    return f"{format_number(round(free, 3))} of {format_number(total)}"
