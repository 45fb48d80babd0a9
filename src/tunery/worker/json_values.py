"""Turns what a trial reports into plain JSON values."""

import os
import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from tunery.model.errors import InputError
from tunery.model.values import Json, Metrics

_MAX_DEPTH = 32


def plain_metrics(metrics: object, objective: str | None, others: Sequence[str] = ()) -> Metrics:
    # `dict` first: a new fork's first check against an abstract class is slow.
    if not isinstance(metrics, (dict, Mapping)):
        raise InputError(
            f"metrics must be a dict such as {{{objective or 'loss'!r}: 0.3}}, "
            f"not a {type(metrics).__name__}."
        )
    plain = {
        str(name): value if type(value) is float else plain_value(value, str(name))
        for name, value in metrics.items()
    }
    for name in (objective, *others):
        if name in plain and type(plain[name]) is not float:
            plain[name] = _number(plain[name], name)
    return plain


def plain_value(value: Any, name: str, depth: int = 0) -> Json:
    if depth > _MAX_DEPTH:
        raise InputError(f"{name!r} is nested more than {_MAX_DEPTH} deep. Flatten it.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if abs(value) > sys.float_info.max:
            raise InputError(f"{name!r} is too large for a float. Give its logarithm.")
        return int(value) if abs(value) < 2**63 else float(value)
    if isinstance(value, str | os.PathLike):
        return plain_text(os.fsdecode(value))
    if isinstance(value, Mapping):
        return {str(key): plain_value(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item, name, depth + 1) for item in value]
    # Scalars and arrays of numpy, torch and JAX; and of TensorFlow, by way of numpy.
    for conversion in ("tolist", "numpy"):
        if hasattr(value, conversion):
            return plain_value(getattr(value, conversion)(), name, depth + 1)
    if isinstance(value, Number) and hasattr(value, "__float__"):
        return float(value)
    raise InputError(
        f"{name!r} is a {type(value).__name__}, which the record can't hold. "
        "Give numbers, text, lists and dicts; a model goes in `state=`."
    )


def plain_text(text: str) -> str:
    """Without the lone surrogates that odd file names bring, and that UTF-8 can't carry."""
    return text.encode(errors="replace").decode()


def _number(value: Json, name: str) -> float:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, int | float):
        raise InputError(f"the objective {name!r} must be one number, not {value!r:.60}.")
    return float(value) if isinstance(value, bool) else value
