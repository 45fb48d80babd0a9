"""Refuses, by name, the parts of Ray that Tunery does not provide."""

from collections.abc import Mapping

from tunery.model.errors import InputError, TuneryError


class TuneError(TuneryError):
    """Trials failed, or an experiment could not go on."""


class UsageError(InputError, ValueError):
    """A program has made a mistake for which Ray raises a `ValueError`."""


class UnsupportedName(TuneryError, AttributeError):
    """A program has asked a module or an object for a name that Tunery does not provide."""


class UnsupportedModule(TuneryError, ModuleNotFoundError):
    """A program has imported something that Tunery does not provide."""


def not_supported(what: str, fix: str = "Remove it, or run this program on Ray.") -> str:
    """Return the message that refuses `what`."""
    return f"Tunery does not support {what}. {fix}"


def refuse_given(owner: str, **arguments: object) -> None:
    """Refuse the first of these arguments that has a true value."""
    for name, value in arguments.items():
        if value:
            raise UsageError(not_supported(f"the argument `{name}` of {owner}"))


def refuse_others(owner: str, arguments: Mapping[str, object], harmless: str = "") -> None:
    """Refuse the first argument that is not None, unless it is among the words of `harmless`."""
    names = (name for name, value in arguments.items() if value is not None)
    refuse_given(owner, **{name: name not in harmless.split() for name in names})


def refuse_methods(subclass: type, names: str, fix: str) -> None:
    """Refuse a program's subclass that has one of these methods, which Tunery would never call."""
    for name in names.split():
        owner = next((each for each in subclass.__mro__ if name in vars(each)), None)
        if owner and not owner.__module__.startswith(f"{__package__}."):
            raise UsageError(not_supported(f"{subclass.__name__} with its own `{name}`", fix))


def check_mode(mode: object) -> None:
    """Raise unless `mode` is "min", "max" or None."""
    if mode not in ("min", "max", None):
        raise UsageError(f'`mode` must be "min" or "max", not {mode!r}.')
