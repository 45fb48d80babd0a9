"""Bounds that W&B and Azure ML take as exponents, and that people often write as values."""

import math

from tunery.formats.translation import Translation
from tunery.model.errors import InputError, Key

# Further out than this, an exponential is no float.
_MOST_EXPONENT = 700
_MOST_LIKELY_EXPONENT = math.log(1e9)


def powers(
    exponents: tuple[float, float],
    into: Translation,
    key: Key,
    *,
    subject: str,
    mend: str,
    base: float = math.e,
    sign: int = 1,
) -> list[float]:
    """The values' bounds, in order. `mend` says how to have the bounds taken as values."""
    low, high = exponents
    scale, meaning = abs(math.log(base)), f"{subject} are exponents"
    if max(-low, high) * scale > _MOST_EXPONENT:
        raise InputError(f"{meaning}, and these are too large. {mend}", key)
    power = math.exp if base == math.e else float(base).__pow__
    ends = sorted(power(sign * each) for each in exponents)
    if (low > 0 and (high <= 1 or low < 0.01)) or high * scale > _MOST_LIKELY_EXPONENT:
        into.warn(f"{meaning}, so values run from {ends[0]:.6g} to {ends[1]:.6g}. {mend}", key)
    return ends
