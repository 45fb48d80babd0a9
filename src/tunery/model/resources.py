"""The resources that a trial asks for, that a host has, and that an attempt is given.

`Demand` parses the `resources` option. The engine and the executors share the other types.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from tunery.model.errors import InputError, under, unknown
from tunery.model.expression import Expression, Inactive
from tunery.model.units import parse_size
from tunery.model.user_values import accepts
from tunery.model.values import Json


class Request(Struct, frozen=True):
    """The resources that one trial asks for. The amounts are for each replica."""

    cpus: float = 1
    gpus: float | None = None
    """None leaves the trial with whatever GPUs the sweep itself can see."""
    memory: int = 0
    """The memory in bytes. 0 asks for none in particular."""
    tpus: int = 0
    replicas: int = 1

    def covering(self, other: "Request") -> "Request":
        """Return the smallest request that is at least as large as both."""
        gpus = max(filter(None, (self.gpus, other.gpus)), default=self.gpus)
        return Request(
            max(self.cpus, other.cpus),
            gpus,
            max(self.memory, other.memory),
            max(self.tpus, other.tpus),
            max(self.replicas, other.replicas),
        )


_KEYS = (*Request.__struct_fields__, "allocate")


class Capacity(Struct, frozen=True):
    """The resources that one host has. `memory` is in bytes."""

    cpus: float
    memory: int
    devices: tuple[str, ...] = ()
    """The GPUs, as `CUDA_VISIBLE_DEVICES` names them."""
    tpus: int = 0


class Seat(Struct, frozen=True, array_like=True):
    """The host and the GPUs on which one replica runs."""

    host: str
    devices: tuple[str, ...] | None = None


class Allocation(Request, frozen=True, omit_defaults=True):
    """A request that has been met, with the place of each replica."""

    seats: tuple[Seat, ...] = ()
    """One seat for each replica, in order of rank."""


class CapacityRequest(Struct, frozen=True):
    """The sweep could use room for `count` trials that each ask for `shape`."""

    count: int
    shape: Request


LOCAL = "local"
"""The name of the controller's own machine, as a host."""

AllocationFunction = Callable[[Any, int], object]
"""Takes a trial's state and the most replicas that it could have, and returns how many it gets."""


class Demand:
    """The checked `resources` option, whose values may be expressions over the config.

    `names` are the dotted names of the parameters that an expression may use.
    """

    def __init__(self, resources: Mapping[str, Json], names: tuple[str, ...]) -> None:
        self._amounts: dict[str, Json] = {}
        self._expressions: dict[str, Expression] = {}
        self.has_replicas = "replicas" in resources
        self.most_replicas: int | None = None
        """The upper end of `replicas`, if that is a range. Requests are for the lower end."""
        self.allocate: AllocationFunction | None = resources.get("allocate")
        self.recorded = {kind: value for kind, value in resources.items() if kind != "allocate"}
        """The option as the record keeps it, without the `allocate` function."""
        for kind, value in self.recorded.items():
            with under("resources", kind):
                if kind not in Request.__struct_fields__:
                    raise InputError(unknown("resource", kind, _KEYS))
                if kind == "replicas" and isinstance(value, list | tuple):
                    self._amounts[kind], self.most_replicas = _bounds(value)
                elif isinstance(value, str) and not (kind == "memory" and _is_size(value)):
                    self._expressions[kind] = _expression(value, names)
                else:
                    self._amounts[kind] = _amount(kind, value)
        if self.allocate is not None:
            with under("resources", "allocate"):
                _check_function(self.allocate, is_elastic=self.most_replicas is not None)
        # Until a config is known, all that can be said of a varying amount is that it is small.
        least: dict[str, Json] = {"cpus": 0.001} if "cpus" in self._expressions else {}
        """A request that no trial's request is smaller than."""
        self.least = Request(**self._amounts, **least)

    @property
    def varies(self) -> bool:
        """Return True if the request depends on the config."""
        return bool(self._expressions)

    def request(self, values: Mapping[str, Json]) -> Request:
        """Return the request of the trial that has these dotted parameter values."""
        amounts = dict(self._amounts)
        for kind, expression in self._expressions.items():
            with under("resources", kind):
                try:
                    amounts[kind] = _amount(kind, expression.evaluate(values))
                except Inactive:
                    raise InputError(
                        f"{expression.text!r} names a parameter that is inactive in this config. "
                        "Use only parameters that are always there."
                    ) from None
        return Request(**amounts)


def _check_function(allocate: object, is_elastic: bool) -> None:
    if not accepts(allocate, None, 1):
        raise InputError(
            "must be a Python function of two arguments. Write `def allocate(trial, room):`, and "
            "return a number of replicas."
        )
    if not is_elastic:
        raise InputError("it chooses within a range. Set `replicas` to [least, most].")


def _is_size(text: str) -> bool:
    try:
        parse_size(text)
    except InputError:
        return False
    return True


def _expression(text: str, names: tuple[str, ...]) -> Expression:
    expression = Expression(text)
    for name in expression.names:
        if name not in names:
            raise InputError(unknown("parameter", name, names))
    return expression


def _bounds(pair: Sequence[Json]) -> tuple[int, int]:
    bounds = [int(_amount("replicas", bound)) for bound in pair]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise InputError(f"{pair!r} is not a range. Give [least, most], as in [1, 8].")
    return bounds[0], bounds[1]


def _amount(kind: str, value: Json) -> float:
    """Check the amount of one kind of resource, and return it as a number."""
    if kind == "memory":
        size = parse_size(value)
        if size < 1_000_000:
            raise InputError(f"{value!r} is {size} bytes. Add a unit, as in 8GB.")
        return size
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"{value!r} is not a number. Give one, or an expression over the config.")
    if kind in ("replicas", "tpus"):
        if value % 1 or value < (least := int(kind == "replicas")):
            raise InputError(f"must be a whole number, {least} or more, not {value}.")
        return int(value)
    if value < 0.001 and (kind == "cpus" or value != 0):
        raise InputError(f"{value} is too little. Give 0.001 or more.")
    if kind == "gpus" and value > 1 and value % 1:
        raise InputError(f"{value} GPUs can't be placed. Give a fraction of one, or whole ones.")
    return value
