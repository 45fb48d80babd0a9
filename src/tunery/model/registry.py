"""Loads built-in searchers, schedulers and executors by name, and checks their arguments.

Each is a dataclass, whose keyword-only fields are the arguments that users may give.
"""

import dataclasses
import typing
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, TypeVar

import msgspec

from tunery.model.errors import InputError, unknown
from tunery.model.spec import Algorithm
from tunery.model.user_values import plain

T = TypeVar("T")


def argument(default: T, help: str) -> T:
    """Declare a field of a scheduler or a searcher that users may set.

    Args:
        default: Its value if the user gives none.
        help: What it means. Editors show this in a sweep file.
    """
    return dataclasses.field(default=default, metadata={"help": help})


class Registry:
    """The classes of one kind, by name. Each is imported on first use, since some need numpy.

    Args:
        kind: The word for one of them in a message, such as "scheduler".
        package: The package of Tunery that holds them.
        classes: For each name, its class as `module.Class` within that package.
    """

    def __init__(self, kind: str, package: str, classes: Mapping[str, str]) -> None:
        self._kind = kind
        self._package = package
        self.classes = classes

    def load(self, name: str) -> Any:
        module, attribute = self.classes[name].rsplit(".", 1)
        return getattr(import_module(f"tunery.{self._package}.{module}"), attribute)

    def check(self, algorithm: Algorithm, others: Iterable[str] = ()) -> None:
        """Raise `InputError` for an unknown name or an unknown argument.

        `others` are valid names that have no class and take no arguments, such as `auto`.
        """
        name = algorithm.name
        if name not in (names := dict.fromkeys([*others, *self.classes])):
            raise InputError(unknown(self._kind, name, names))
        arguments = self.types(name) if name in self.classes else ()
        for key in algorithm.arguments:
            if key not in arguments:
                raise InputError(unknown(f"{name} argument", key, arguments), (key,))

    def make(self, algorithm: Algorithm) -> Any:
        """Check an algorithm and build it. Its class must need only the user's arguments."""
        self.check(algorithm)
        return self.load(algorithm.name)(**self.convert(algorithm.name, algorithm.arguments))

    def convert(self, name: str, arguments: Mapping[str, object]) -> dict[str, Any]:
        """Convert the user's arguments to their fields' types, or raise `InputError`."""
        types = self.types(name)
        return {key: _convert(key, value, types[key]) for key, value in arguments.items()}

    def arguments_of(self, name: str, built: object) -> dict[str, Any]:
        """Return all arguments of a built algorithm as JSON, for the record.

        Defaults are included, so that a sweep keeps them if a later release changes them.
        """
        return {key: plain(getattr(built, key), _recorded_text) for key in self.types(name)}

    def types(self, name: str) -> dict[str, Any]:
        """Return the type of each argument that users may give to the named class."""
        kind = self.load(name)
        types = typing.get_type_hints(kind, include_extras=True)
        fields = (field for field in dataclasses.fields(kind) if field.kw_only and field.init)
        # Tunery passes a required `context`. One with a default, as in Kubernetes, is the user's.
        settable = (
            f for f in fields if f.name != "context" or f.default is not dataclasses.MISSING
        )
        return {field.name: types[field.name] for field in settable}


def custom_algorithm(instance: object) -> Algorithm:
    """Return the name under which the record keeps a user's own scheduler or searcher."""
    return Algorithm(f"{type(instance).__module__}:{type(instance).__qualname__}")


def _convert(key: str, value: object, kind: Any) -> object:
    if isinstance(value, float) and value.is_integer() and key in ("max_t", "reduction_factor"):
        value = int(value)
    try:
        return value if kind is Any else msgspec.convert(plain(value, _recorded_text), kind)
    except (msgspec.ValidationError, InputError) as error:
        expected = str(error).partition(", got")[0].replace("`", "").removesuffix(".")
        raise InputError(f"{value!r} won't do. {expected}.", (key,)) from None


def _recorded_text(value: object) -> str:
    """Return the text that is recorded for a function or a parameter, which JSON can't hold."""
    return str(getattr(value, "__qualname__", type(value).__name__) if callable(value) else value)
