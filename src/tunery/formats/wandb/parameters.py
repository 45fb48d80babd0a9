"""W&B's `parameters` as a native space."""

import math
from collections.abc import Mapping

from tunery.formats.exponents import powers
from tunery.formats.translation import Translation
from tunery.formats.wandb.section import Section
from tunery.model.configs import merge_repeats
from tunery.model.errors import InputError, Key, nearest, under
from tunery.model.values import Json
from tunery.space.decimals import exact
from tunery.space.plain import brief, number

_BOUNDS, _BELL = ("min", "max"), ("mu", "sigma")
_QUANTIZABLE = {
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "normal": _BELL,
    "log_normal": _BELL,
    "beta": ("a", "b"),
}
# The keys that each distribution takes.
_DISTRIBUTIONS: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    **_QUANTIZABLE,
    **{f"q_{name}": (*keys, "q") for name, keys in _QUANTIZABLE.items()},
}
_DEFINING = ("distribution", "value", "values", "min", "max")
_EXAMPLE = "{values: [1, 2]}, {min: 0.1, max: 0.9} or {value: 1}"


class SpaceWriter:
    def __init__(self, translation: Translation, is_grid: bool) -> None:
        self._translation = translation
        self._is_grid = is_grid

    def members(self, written: Json, key: Key, path: Key = ("space",)) -> dict[str, Json]:
        """Sorted, which is the order of W&B's grid and of its arguments."""
        if not isinstance(written, Mapping) or not written:
            found = brief(written) if written else "nothing"
            raise InputError(
                f"must name some parameters, as in `lr: {{values: [0.01, 0.1]}}`, not {found}.", key
            )
        entries = {
            name: self._entry(written[name], (*key, name), (*path, name)) for name in written
        }
        return dict(sorted(entries.items()))

    def _entry(self, written: Json, key: Key, path: Key) -> Json:
        self._translation.origins[path] = key
        section = Section(written, key, _EXAMPLE)
        if "parameters" in section:
            if any(name in section for name in _DEFINING):
                raise InputError(
                    "it is both a group of `parameters` and one itself. Keep one.", key
                )
            section.warn_of_others(["parameters"], self._translation)
            inner = section.get("parameters")
            return {"group": self.members(inner, section.key_of("parameters"), path)}
        name = section.keyword("distribution", _DISTRIBUTIONS, _implied(section))
        entry = self._parameter(section, name)
        section.warn_of_others(["distribution", *_DISTRIBUTIONS[name]], self._translation)
        return entry

    def _parameter(self, section: Section, name: str) -> Json:
        if name == "constant":
            return _constant(section)
        if name.startswith("categorical"):
            return _categorical(section, name, self._is_grid)
        if name == "int_uniform":
            return {"int": _bounds(section)}
        if self._is_grid:
            return _grid_of(section, name)
        entry = self._continuous(section, name.removeprefix("q_"))
        return entry | {"round": section.positive("q", 1.0)} if name.startswith("q_") else entry

    def _continuous(self, section: Section, name: str) -> dict[str, Json]:
        if name == "beta":
            return {"float": [0, 1], "beta": [section.positive(shape, 1) for shape in "ab"]}
        if name.endswith("normal"):
            bell = {"normal": [section.number("mu", 0), section.positive("sigma", 1)]}
            return bell if name == "normal" else {**bell, "log": True}
        low, high = _bounds(section)
        if name == "uniform":
            return {"float": [low, high]}
        if not name.endswith("_values"):
            low, high = powers(
                (low, high),
                self._translation,
                section.key,
                subject=f"the bounds of {name}",
                mend=f"For values from {low} to {high}, use {name}_values.",
                sign=-1 if name.startswith("inv") else 1,
            )
        elif low <= 0:
            raise InputError(
                f"{name} takes the values themselves, which must be above 0, not {low}. For "
                f"exponents, use {name.removesuffix('_values')}.",
                section.key_of("min"),
            )
        return {"float": [low, high], "log": True}


def _implied(section: Section) -> str | None:
    if section.get("distribution") is not None:
        return None
    if "value" in section and "values" in section:
        raise InputError("it has both `value` and `values`. Keep one.", section.key)
    if "value" in section or "values" in section:
        return "constant" if "value" in section else "categorical"
    if "min" in section or "max" in section:
        return "int_uniform" if all(type(end) is int for end in _bounds(section)) else "uniform"
    names = section.others(())
    if names and all(isinstance(section.get(name.lower()), Mapping) for name in names):
        raise InputError(
            f"it nests {', '.join(names)} without a `parameters` key, which W&B requires. Put "
            f"`parameters:` between this line and them, or write dotted names.",
            section.key,
        )
    slips = [(name, match) for name in names if (match := nearest(name, _DEFINING))]
    hint = " Is {!r} meant to be {!r}?".format(*slips[0]) if slips else ""
    raise InputError(
        f"it has no `value`, `values`, `min` and `max`, or `distribution`. Add one.{hint}",
        section.key,
    )


def _constant(section: Section) -> Json:
    if "value" not in section:
        raise InputError("there is no `value`. Add it.", section.key)
    value = section.get("value")
    # Bare, the text of a parameter named `when` would be a condition.
    is_bare = isinstance(value, int | float | str) and section.key[-1] != "when"
    return value if is_bare else {"value": value}


def _categorical(section: Section, name: str, is_grid: bool) -> Json:
    values = section.get("values")
    if not isinstance(values, list) or not values:
        found = "nothing" if values in (None, []) else brief(values)
        raise InputError(
            f"must be a list such as [a, b], not {found}. For one value, write `value`.",
            section.key_of("values"),
        )
    odds = [1.0] * len(values)
    if "probabilities" in section or name != "categorical":
        if is_grid:
            mend = "Remove them, or use `method: random`."
            raise InputError(f"a grid has no `probabilities`. {mend}", section.key)
        with under(*section.key_of("probabilities")):
            odds = _probabilities(section.get("probabilities"), len(values))
    distinct, shares = merge_repeats(values, odds)
    choices = [value for value, share in zip(distinct, shares, strict=True) if share]
    weights = [share for share in shares if share]
    if len(set(weights)) > 1 and not is_grid:
        return {"choice": choices, "weights": weights}
    return {"choice": choices} if any(isinstance(v, list | dict) for v in choices) else choices


def _probabilities(given: Json, count: int) -> list[float]:
    if not isinstance(given, list) or len(given) != count:
        raise InputError(f"must be a list of {count} numbers, one for each of the `values`.")
    odds = [number(share, "a probability") for share in given]
    if min(odds) < 0 or not math.isclose(sum(odds), 1, abs_tol=1e-6):
        raise InputError(f"must be 0 or more and add up to 1, unlike {brief(odds)}.")
    return odds


def _grid_of(section: Section, name: str) -> Json:
    """From `min` in steps of `q`, short of `max`."""
    if name != "q_uniform":
        raise InputError(
            f"a grid can't take every value of a {name} distribution. Give `values`, or use "
            "`method: random` or `bayes`.",
            section.key,
        )
    (low, high), step = _bounds(section), section.positive("q", 1.0)
    steps = math.ceil((exact(high) - exact(low)) / exact(step)) - 1
    kind = int if type(step) is int and low == int(low) else float
    ends = [kind(low), kind(exact(low) + steps * exact(step))]
    return {kind.__name__: ends, "step": step} if steps else ends[:1]


def _bounds(section: Section) -> list[float]:
    low, high = map(section.number, _BOUNDS)
    if low >= high:
        mend = "Swap them." if low > high else "For a constant, write `value`."
        raise InputError(f"`min` ({low}) must be below `max` ({high}). {mend}", section.key)
    return [low, high]
