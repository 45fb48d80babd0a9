"""The space of `TunerySearchCV`: `Candidates` turns `param_distributions` into one.

This module's name is hashed into the name of a saved search's folder, so it must not change.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.model.errors import InputError, under
from tunery.model.user_values import native, short_repr
from tunery.model.values import merge_repeats, numeric_key
from tunery.space.parameters import Choice, Float, Int, Parameter

Decode = Callable[[Any], Any]
# The parameter that chooses a dict, when `param_distributions` is a list of them.
_ALTERNATIVE = "alternative"
_TAIL = 1e-9
"""The share left out at each end of a distribution, whose last quantiles may be infinite."""


class Candidates:
    """The space for `param_distributions`, and the way back from a config to parameters.

    The record holds only JSON. So a config holds any other value as a label, a quantile or a seed.
    """

    def __init__(self, given: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        alternatives = [given] if isinstance(given, Mapping) else list(given)
        if not alternatives or not all(isinstance(each, Mapping) for each in alternatives):
            raise InputError(f"must be a dict, or a list of dicts, not {short_repr(given)}.")
        groups: list[dict[str, Any]] = [{} for _ in alternatives]
        self._decoders: list[dict[str, Decode]] = [{} for _ in alternatives]
        for index, alternative in enumerate(alternatives):
            for name, values in alternative.items():
                with under(name):
                    groups[index][name], self._decoders[index][name] = _translate(values)
        self._is_flat = len(groups) == 1 and bool(groups[0])
        self.space = groups[0] if self._is_flat else _one_of(groups)

    def parameters(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Decode a config into the estimator's parameters."""
        index = 0 if self._is_flat else config[_ALTERNATIVE]
        values = config if self._is_flat else config.get(f"{_ALTERNATIVE}_{index}", {})
        return {name: self._decoders[index][name](value) for name, value in values.items()}


def _one_of(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Build a space that chooses one of `groups`, and has only that group's parameters."""
    return {_ALTERNATIVE: Choice(range(len(groups)))} | {
        f"{_ALTERNATIVE}_{index}": {"when": {_ALTERNATIVE: index}, **group}
        for index, group in enumerate(groups)
        if group
    }


def _translate(values: Any) -> tuple[Parameter, Decode]:
    """Return the parameter for a list or a distribution, and a decoder for its values."""
    if isinstance(values, Parameter):
        return values, _same
    if hasattr(values, "rvs"):
        return _distribution(values)
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(
            f"{short_repr(values)} is no list, "
            "distribution or Tunery parameter. For a fixed value, "
            "put it in a list."
        )
    return _choice(list(values))


def _distribution(frozen: Any) -> tuple[Parameter, Decode]:
    """Translate a distribution to a range if one matches, or else to a quantile or a seed."""
    family = getattr(getattr(frozen, "dist", None), "name", None)
    if family == "randint":
        low, high = map(int, frozen.support())
        return Choice([low]) if low == high else Int(low, high), _same
    if family == "uniform":
        return Float(*frozen.support()), _same
    if family in ("loguniform", "reciprocal") and len(frozen.args) == 2 and not frozen.kwds:
        return Float(*frozen.support(), log=True), _same
    if hasattr(frozen, "random_state"):
        # It holds numpy's global generator, which would make it differ in each process.
        frozen = copy.deepcopy(frozen)
        frozen.random_state = 0
    if hasattr(frozen, "ppf"):
        return Float(_TAIL, 1 - _TAIL), _Quantile(frozen)
    return Int(0, 2**32 - 1), _Draw(frozen)


def _choice(values: list[Any]) -> tuple[Parameter, Decode]:
    """Translate a list to a `Choice`. A repeated value is more likely, as in scikit-learn."""
    table: dict[Any, Any] = {}
    labels = []
    for index, value in enumerate(values):
        label = _label(value)
        key = numeric_key(label)
        # 1 and 1.0 differ to `max_features`, and two estimators may look alike.
        if key in table and not _is_repeat(value, table[key]):
            key = label = f"{label} #{index}"
        table.setdefault(key, value)
        labels.append(label)
    are_numbers = all(type(label) in (int, float) for label in labels)
    distinct, counts = merge_repeats(sorted(labels) if are_numbers else labels)
    weights = counts if len(distinct) < len(values) else None
    return Choice(distinct, weights=weights, ordered=are_numbers), _Look(table)


def _label(value: Any) -> Any:
    """Return the JSON value that represents `value` in a config."""
    plain = native(value) if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(plain, int | float) and abs(plain) < 2**63
    if plain is None or is_number or isinstance(plain, str):
        return plain
    # Remove memory addresses, so that the same list gives the same space in the next process.
    return re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(plain).split()))


def _is_repeat(value: Any, earlier: Any) -> bool:
    is_plain = type(value) is type(earlier) and isinstance(native(value), int | float | str)
    return value is earlier or is_plain


# The decoders are pickled and hashed into the name of a search's folder. If a name or a field
# changes, even in a table's keys, a search that was saved under `path` starts over.
def _same(value: Any) -> Any:
    """Decode a value that the config holds as it is."""
    return value


@dataclass
class _Look:
    """Decodes a label to the value that it represents."""

    table: dict[Any, Any]

    def __call__(self, label: Any) -> Any:
        return self.table[numeric_key(label)]


@dataclass
class _Quantile:
    """Decodes a quantile to the distribution's value there."""

    frozen: Any

    def __call__(self, share: float) -> float:
        value = self.frozen.ppf(share)
        return int(value) if hasattr(self.frozen, "pmf") else float(value)


@dataclass
class _Draw:
    """Decodes a seed to a sample, for a distribution that has no quantile function."""

    frozen: Any

    def __call__(self, seed: int) -> Any:
        return self.frozen.rvs(random_state=np.random.RandomState(seed))
