"""A live sweep's workers, what they have free, and why trials wait."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tunery.display.text import printable, table
from tunery.engine.slots import Room
from tunery.engine.sweep_state import SweepState
from tunery.model.units import counted, format_number, format_size

_MOST_SHOWN = 20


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


_TITLES = {"cpus": "CPUs", "gpus": "GPUs", "tpus": "TPUs", "memory": "memory"}


def _amounts(room: Room) -> dict[str, float]:
    free = room.free
    return {kind: getattr(free, kind) for kind in _TITLES}


def _share(kind: str, free: float, total: float) -> str:
    if kind == "memory":
        return f"{format_size(int(free))} of {format_size(int(total))}"
    return f"{format_number(round(free, 3))} of {format_number(total)}"
