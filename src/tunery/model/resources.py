"""What a trial asks for, what a machine has, and what an attempt is given."""

import math
from collections.abc import Mapping

from msgspec import Struct

from tunery.model.errors import InputError, under, unknown
from tunery.model.spaces.expression import Expression, Inactive
from tunery.model.units import parse_size
from tunery.model.values import Json


class Request(Struct, frozen=True):
    cpus: float = 1
    gpus: float | None = None
    """None leaves the trial with whatever GPUs the sweep itself can see."""
    memory: int = 0


class Capacity(Struct, frozen=True):
    cpus: float
    memory: int
    devices: tuple[str, ...] = ()
    """The GPUs, as `CUDA_VISIBLE_DEVICES` names them."""


class Allocation(Request, frozen=True, omit_defaults=True):
    devices: tuple[str, ...] | None = None


class Demand:
    """The `resources` option, whose values may be expressions over the config."""

    def __init__(self, resources: Mapping[str, Json], names: tuple[str, ...]) -> None:
        self._amounts: dict[str, Json] = {}
        self._expressions: dict[str, Expression] = {}
        for kind, value in resources.items():
            with under("resources", kind):
                if kind not in Request.__struct_fields__:
                    raise InputError(unknown("resource", kind, Request.__struct_fields__))
                if isinstance(value, str) and not (kind == "memory" and _is_size(value)):
                    self._expressions[kind] = _expression(value, names)
                else:
                    self._amounts[kind] = _amount(kind, value)
        # Until a config is known, all that can be said of a varying amount is that it is small.
        least: dict[str, Json] = {"cpus": 0.001} if "cpus" in self._expressions else {}
        self.least = Request(**self._amounts, **least)

    @property
    def varies(self) -> bool:
        return bool(self._expressions)

    def request(self, values: Mapping[str, Json]) -> Request:
        """What the trial with these dotted parameter values asks for."""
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


def _amount(kind: str, value: Json) -> float:
    if kind == "memory":
        size = parse_size(value)
        if size < 1_000_000:
            raise InputError(f"{value!r} is {size} bytes. Add a unit, as in 8GB.")
        return size
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"{value!r} is not a number. Give one, or an expression over the config.")
    if value < 0.001 and (kind == "cpus" or value != 0):
        raise InputError(f"{value} is too little. Give 0.001 or more.")
    if kind == "gpus" and value > 1 and value % 1:
        raise InputError(f"{value} GPUs can't be placed. Give a fraction of one, or whole ones.")
    return value
