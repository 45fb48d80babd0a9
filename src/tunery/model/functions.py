"""Checks on the functions that users give to the controller."""

import inspect


def accepts(function: object, *arguments: object) -> bool:
    """Whether it can be called with these, as far as its signature tells."""
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-in functions have no signature.
    return True
