"""The errors of a launch.

Each is a `TuneryError`, and also the built-in error that code written for TensorFlow Cloud catches.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tunery.model.errors import InputError, TuneryError


class BadValue(InputError, ValueError):
    """An argument has a value that can't be used."""


class UnknownKeyword(InputError, TypeError):
    """A function was given a keyword that it doesn't take."""


class LaunchError(TuneryError, RuntimeError):
    """A service could not be reached, or a job could not be submitted or did not succeed."""


@contextmanager
def as_bad_values() -> Iterator[None]:
    """Turn any plain `InputError` from the block into a `BadValue`."""
    try:
        yield
    except InputError as error:
        if isinstance(error, ValueError | TypeError):
            raise
        raise BadValue(error.message, error.key) from None
