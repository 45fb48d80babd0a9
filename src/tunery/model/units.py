"""Parses durations and sizes in options, and formats them and other numbers for messages."""

import math
import re

from tunery.model.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power}
    _BYTES |= {f"{_prefix}i": 1024**_power, f"{_prefix}ib": 1024**_power}

_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-z]+) ?"


def parse_duration(value: object) -> float:
    """Return the seconds in a number, or in text such as `1h 30m`."""
    seconds = _parse(value, _SECONDS)
    if seconds is None:
        raise InputError(f"{value!r} is not a duration. Give seconds above 0, or 90s, 10m or 2h.")
    return seconds


def parse_size(value: object) -> int:
    """Return the bytes in a number, or in text such as `8GB`."""
    size = _parse(value, _BYTES)
    if size is None:
        raise InputError(f"{value!r} is not a size. Give bytes above 0, or 500MB or 8GB.")
    return math.ceil(size)


def _parse(value: object, units: dict[str, float] | dict[str, int]) -> float | None:
    """Return a positive amount in the base unit, or None if `value` is not one."""
    if isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(r"\d+(\.\d+)?", text):
            return _parse(float(text), units)
        if not re.fullmatch(f"(?:{_AMOUNT})+", text):
            return None
        parts = re.findall(_AMOUNT, text)
        value = sum(float(amount) * units.get(unit, math.nan) for amount, unit in parts)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 < value < 1e30 else None


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1 if seconds >= 1 else 2):g}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_number(value: float | None) -> str:
    """Format a score or a step briefly. None becomes "NaN"."""
    if value is None:
        return "NaN"
    if isinstance(value, int) or 1e4 <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:.4g}"


def counted(count: float, noun: str) -> str:
    """Return a count with its noun, such as "1 trial" or "2,000 trials"."""
    figures = f"{count:,}" if isinstance(count, int) else f"{count:,g}"
    return f"{figures} {noun}" + ("" if count == 1 else "s")
