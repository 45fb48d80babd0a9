"""Derives random numbers from the sweep's seed, a purpose and a counter.

No generator's state has to be stored, so a resumed or repeated sweep gets the same numbers.
"""

import struct
from hashlib import shake_128


def derive_seed(seed: int, purpose: str, counter: int) -> int:
    """Return a seed of 31 bits, which every library accepts."""
    return int.from_bytes(_digest(seed, purpose, counter, 4)) >> 1


def seed_of_child(seed: int, trial: int, step: float) -> int:
    """Return the seed for a trial that starts from another trial's checkpoint, at `step`."""
    return derive_seed(seed, f"steps after {step}", trial)


def uniform_point(seed: int, purpose: str, counter: int, dimensions: int) -> list[float]:
    """Return a random point whose coordinates are all in [0, 1)."""
    words = struct.unpack(f"<{dimensions}Q", _digest(seed, purpose, counter, 8 * dimensions))
    return [(word >> 11) / 2**53 for word in words]


def _digest(seed: int, purpose: str, counter: int, length: int) -> bytes:
    return shake_128(f"{seed}/{purpose}/{counter}".encode()).digest(length)
