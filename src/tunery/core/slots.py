"""Which of a machine's CPUs, memory and GPUs are taken."""

import math

from tunery.model.resources import Allocation, Capacity, Request
from tunery.model.units import counted, format_size

# Shares are counted in whole parts, rounded down, so that three thirds fit in one.
_PARTS = 100_000


def _parts(amount: float) -> int:
    return math.floor(amount * _PARTS + 1e-6)


class Slots:
    def __init__(self, capacity: Capacity, workers: int | None) -> None:
        self._capacity = capacity
        self._workers = workers
        self._taken = 0
        self._cpus = _parts(capacity.cpus)
        self._memory = capacity.memory
        self._devices = dict.fromkeys(capacity.devices, _PARTS)

    def excess(self, request: Request) -> str | None:
        """Why the request could never be met, if so."""
        has = self._capacity
        if request.cpus > has.cpus:
            wanted, there = counted(request.cpus, "CPU"), f"{has.cpus:g}"
        elif request.memory > has.memory:
            wanted, there = f"{format_size(request.memory)} of memory", format_size(has.memory)
        elif request.gpus and request.gpus > len(has.devices):
            wanted, there = counted(request.gpus, "GPU"), str(len(has.devices))
        else:
            return None
        return f"a trial asks for {wanted}, and this machine has {there}. Ask for less."

    def shortfall(self, request: Request) -> str | None:
        """What the request has to wait for, if anything."""
        if self._workers is not None:
            # A worker count that is given outright may exceed the cores.
            if self._taken >= self._workers:
                return "waiting for a free worker"
        elif _parts(request.cpus) > self._cpus:
            return f"waiting for {counted(request.cpus, 'CPU')}, {self._cpus / _PARTS:.3g} free"
        if request.memory > self._memory:
            wanted, free = format_size(request.memory), format_size(self._memory)
            return f"waiting for {wanted} of memory, {free} free"
        if request.gpus and self._pick_devices(request.gpus) is None:
            shares = [parts / _PARTS for parts in self._devices.values()]
            room = shares.count(1) if request.gpus >= 1 else max(shares, default=0)
            return f"waiting for {counted(request.gpus, 'GPU')}, {room:.3g} free"
        return None

    def take(self, request: Request) -> Allocation:
        """Grants a request that has no shortfall."""
        devices = None if request.gpus is None else self._pick_devices(request.gpus)
        allocation = Allocation(request.cpus, request.gpus, request.memory, devices)
        self._count(allocation, +1)
        return allocation

    def give_back(self, allocation: Allocation) -> None:
        self._count(allocation, -1)

    def _count(self, allocation: Allocation, sign: int) -> None:
        self._taken += sign
        self._cpus -= sign * _parts(allocation.cpus)
        self._memory -= sign * allocation.memory
        for device in allocation.devices or ():
            self._devices[device] -= sign * _parts(min(allocation.gpus or 0, 1))

    def _pick_devices(self, gpus: float) -> tuple[str, ...] | None:
        share, count = _parts(min(gpus, 1)), math.ceil(gpus)
        # The emptiest first: trials that share a GPU slow each other down.
        fitting = [device for device, free in self._devices.items() if free >= share]
        fitting.sort(key=lambda device: -self._devices[device])
        return tuple(fitting[:count]) if len(fitting) >= count else None
