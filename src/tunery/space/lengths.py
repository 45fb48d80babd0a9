"""Evaluates `max_steps` when it is an expression, which gives each trial its own length.

The plan uses the greatest length, and the engine computes each trial's.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice, product

from tunery.model.errors import InputError, under, unknown
from tunery.model.expression import Expression, Inactive
from tunery.model.seeds import uniform_point
from tunery.model.values import Config, Json, flatten
from tunery.space.space import Space

_SAMPLES = 200
_MOST_CORNERS = 64
_ALMOST_ONE = 1 - 1e-12


class Length:
    """A compiled `max_steps` expression."""

    def __init__(self, text: str) -> None:
        with under("max_steps"):
            self.expression = Expression(text)

    def of(self, values: Mapping[str, Json]) -> int:
        """Return the steps of a full training for these dotted parameter values."""
        text = self.expression.text
        with under("max_steps"):
            try:
                steps = self.expression.evaluate(values)
            except Inactive:
                raise InputError(
                    f"{text!r} names a parameter that is inactive in some configs. "
                    "Use only parameters that are always there."
                ) from None
            is_number = isinstance(steps, int | float) and not isinstance(steps, bool)
            # Rounding first keeps 0.1 * 30 from becoming 4.
            if is_number and 1 <= round(steps, 9) < 2**63:
                return math.ceil(round(float(steps), 9))
            inputs = ", ".join(f"{name}={values.get(name)!r}" for name in self.expression.names)
            raise InputError(
                f"{text!r} gives {steps!r}{f' where {inputs}' if inputs else ''}, and a training "
                "takes 1 step or more. Change the expression, or narrow the space."
            )

    def greatest(self, space: Space) -> int:
        """Return the greatest length at the space's corners and at a fixed sample of it."""
        for name in self.expression.names:
            if name not in space.names:
                raise InputError(unknown("parameter", name, space.names), ("max_steps",))
        configs = list(self._probes(space))
        allowed = [config for config in configs if space.allows(config)]
        return max(self.of(flatten(config, space.paths)) for config in allowed or configs)

    def _probes(self, space: Space) -> Iterator[Config]:
        """Yield random configs, then those at the ends of the ranges that the expression names."""
        size = space.dimensions
        points = [uniform_point(0, "length", draw, size) for draw in range(_SAMPLES)]
        yield from (space.complete({}, point) for point in points)
        ends = [space.complete({}, [end] * size) for end in (0.0, _ALMOST_ONE)]
        yield from ends
        flat = [flatten(config, space.paths) for config in ends]
        names = [name for name in self.expression.names if all(name in end for end in flat)]
        corners = product(*([end[name] for end in flat] for name in names))
        for corner, point in zip(islice(corners, _MOST_CORNERS), points, strict=False):
            try:
                yield space.complete(dict(zip(names, corner, strict=True)), point)
            except InputError:
                continue  # These values don't go together.
