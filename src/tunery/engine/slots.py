"""Which of the hosts' CPUs, memory and accelerators are taken."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import asdict

from tunery.model.facts import Joined
from tunery.model.resources import Allocation, Capacity, Request, Seat
from tunery.model.units import counted, format_size

# Shares are counted in whole parts, rounded down, so that three thirds fit in one.
_PARTS = 100_000
_MANY = 1_000_000


def _parts(amount: float) -> int:
    return math.floor(amount * _PARTS + 1e-6)


class HostSlots:
    """What is free on one host. A request here stands for one of its replicas."""

    def __init__(self, host: Joined, counts_cpus: bool = True) -> None:
        self.host = host
        self.counts_cpus = counts_cpus
        self._cpus = _parts(host.capacity.cpus)
        self._memory = host.capacity.memory
        self._tpus = host.capacity.tpus
        self._devices = dict.fromkeys(host.capacity.devices, _PARTS)

    @property
    def free(self) -> Request:
        cpus, gpus = max(self._cpus, 0) / _PARTS, sum(self._devices.values()) / _PARTS
        return Request(cpus, gpus, self._memory, self._tpus)

    def places(self, request: Request) -> int:
        """How many such replicas fit."""
        most = self._cpus // _parts(request.cpus) if self.counts_cpus else _MANY
        if request.memory:
            most = min(most, self._memory // request.memory)
        if request.tpus:
            most = min(most, self._tpus // request.tpus)
        if request.gpus and most:
            share = _parts(min(request.gpus, 1))
            shares = sum(free // share for free in self._devices.values())
            most = min(most, shares // math.ceil(request.gpus))
        return most

    def shortfall(self, request: Request) -> str:
        """For a request that has no place."""
        if self.counts_cpus and _parts(request.cpus) > self._cpus:
            return f"waiting for {counted(request.cpus, 'CPU')}, {self._cpus / _PARTS:.3g} free"
        if request.memory > self._memory:
            wanted, free = format_size(request.memory), format_size(self._memory)
            return f"waiting for {wanted} of memory, {free} free"
        if request.tpus > self._tpus:
            return f"waiting for {counted(request.tpus, 'TPU')}, {self._tpus} free"
        gpus, shares = request.gpus or 0, [parts / _PARTS for parts in self._devices.values()]
        room = shares.count(1) if gpus >= 1 else max(shares, default=0)
        return f"waiting for {counted(gpus, 'GPU')}, {room:.3g} free"

    def take(self, request: Request) -> Seat:
        devices = None
        if request.gpus is not None:
            # The emptiest first: trials that share a GPU slow each other down.
            emptiest = sorted(self._devices, key=lambda device: -self._devices[device])
            devices = tuple(emptiest[: math.ceil(request.gpus)])
        seat = Seat(self.host.host, devices)
        self.count(request, seat, +1)
        return seat

    def count(self, request: Request, seat: Seat, sign: int) -> None:
        self._cpus -= sign * _parts(request.cpus)
        self._memory -= sign * request.memory
        self._tpus -= sign * request.tpus
        for device in seat.devices or ():
            self._devices[device] -= sign * _parts(min(request.gpus or 0, 1))


def why_never_fits(request: Request, has: Capacity, workers: int | None = None) -> str | None:
    """Why one machine could never meet the request, if so."""
    if request.cpus > has.cpus:
        wanted, there = counted(request.cpus, "CPU"), f"{has.cpus:g}"
    elif request.memory > has.memory:
        wanted, there = f"{format_size(request.memory)} of memory", format_size(has.memory)
    elif request.gpus and request.gpus > len(has.devices):
        wanted, there = counted(request.gpus, "GPU"), str(len(has.devices))
    elif request.tpus > has.tpus:
        wanted, there = counted(request.tpus, "TPU"), str(has.tpus)
    elif (
        places := HostSlots(Joined("", "", has), workers is None).places(request)
    ) < request.replicas:
        wanted, there = counted(request.replicas, "replica"), f"room for {places}"
    else:
        return None
    return f"a trial asks for {wanted}, and this machine has {there}. Ask for less."


class Slots:
    """`fixed` are the hosts by name, or None where they come and go."""

    def __init__(
        self, fixed: Mapping[str, Capacity] | None, workers: int | None, least: Request
    ) -> None:
        self.can_grow = fixed is None
        self.fixed = [Joined(name, name, capacity) for name, capacity in (fixed or {}).items()]
        self._workers = workers
        self._least = least
        self._taken = 0
        self._rooms: dict[str, HostSlots] = {}
        # Those with a place for the least request, so that no question visits the busy ones.
        self._open: dict[str, HostSlots] = {}
        for host in self.fixed:
            self.join(host)

    def join(self, host: Joined) -> None:
        room = HostSlots(host, self._counts_cpus)
        self._rooms[host.host] = room
        self._reconsider(room)

    def leave(self, host: str) -> None:
        self._rooms.pop(host, None)
        self._open.pop(host, None)

    def limit(self, workers: int | None) -> None:
        self._workers = workers
        for room in self._rooms.values():
            room.counts_cpus = self._counts_cpus
            self._reconsider(room)

    @property
    def _counts_cpus(self) -> bool:
        """On the user's own machine, a worker count that is given outright may exceed the cores."""
        return self.can_grow or self._workers is None

    @property
    def is_full(self) -> bool:
        """As many trials run as `workers` allows."""
        return self._workers is not None and self._taken >= self._workers

    def excess(self, request: Request) -> str | None:
        """Why the request could never be met, if so."""
        if len(self.fixed) != 1:
            return None
        return why_never_fits(request, self.fixed[0].capacity, self._workers)

    def fits(self, request: Request) -> bool:
        return not self.is_full and self.places(request, request.replicas) >= request.replicas

    def places(self, request: Request, enough: int = _MANY) -> int:
        """How many of the request's replicas would fit now. Counting stops at `enough`."""
        found = 0
        for room in self._open.values():
            if (found := found + room.places(request)) >= enough:
                break
        return found

    def places_on_a_node(self, request: Request, own: Sequence[Seat] = ()) -> int:
        """The most of the request's replicas that one node would hold, once `own` are free."""
        places = Counter(self._rooms[s.host].host.node for s in own if s.host in self._rooms)
        for room in self._open.values():
            places[room.host.node] += room.places(request)
        return max(places.values(), default=0)

    def shortfall(self, request: Request) -> str | None:
        """What the request has to wait for, if anything."""
        if self.fits(request):
            return None
        if self.is_full:
            return "waiting for a free worker"
        if not self._rooms:
            return "waiting for a worker to join"
        if request.replicas > 1:
            return f"waiting for room for {request.replicas} replicas, {self.places(request)} free"
        rooms = (self._open or self._rooms).values()
        return next(iter(rooms)).shortfall(request)

    def take(self, request: Request) -> Allocation:
        """Grants all the replicas of a request that has no shortfall."""
        seats: list[Seat] = []
        for room in self._candidates(request):
            wanted = request.replicas - len(seats)
            seats += [room.take(request) for _ in range(min(wanted, room.places(request)))]
            self._reconsider(room)
            if len(seats) == request.replicas:
                break
        self._taken += 1
        return Allocation(**asdict(request), seats=tuple(seats))

    def give_back(self, allocation: Allocation) -> None:
        self._taken -= 1
        for seat in allocation.seats:
            if room := self._rooms.get(seat.host):
                room.count(allocation, seat, -1)
                self._reconsider(room)

    def _candidates(self, request: Request) -> list[HostSlots]:
        if request.replicas == 1:
            # The last to be freed, so that hosts which are not needed stay idle and can go.
            return [next(room for room in reversed(self._open.values()) if room.places(request))]
        # Replicas talk faster within a node: the fullest that holds all, or else as few as can be.
        nodes: defaultdict[str, list[HostSlots]] = defaultdict(list)
        for room in self._open.values():
            nodes[room.host.node].append(room)
        places = {node: sum(room.places(request) for room in nodes[node]) for node in nodes}
        if whole := [node for node in nodes if places[node] >= request.replicas]:
            return nodes[min(whole, key=places.__getitem__)]
        return [room for node in sorted(nodes, key=lambda n: -places[n]) for room in nodes[node]]

    def _reconsider(self, room: HostSlots) -> None:
        """Puts it last among the open ones, or takes it out."""
        self._open.pop(room.host.host, None)
        if room.places(self._least):
            self._open[room.host.host] = room
