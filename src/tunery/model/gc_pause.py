"""Pauses the garbage collector while a large sweep is read into memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn off the garbage collector for a block that creates many long-lived objects.

    The collector would scan them again and again, and free nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
