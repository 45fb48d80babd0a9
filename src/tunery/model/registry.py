"""Loading an algorithm by name, and checking its arguments, which are its keyword-only fields."""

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
    """The classes of one kind, by name. Each is loaded when asked for, since some need numpy."""

    def __init__(self, kind: str, package: str, classes: Mapping[str, str]) -> None:
        self._kind = kind
        self._package = package
        self.classes = classes

    def load(self, name: str) -> Any:
        module, attribute = self.classes[name].rsplit(".", 1)
        return getattr(import_module(f"tunery.{self._package}.{module}"), attribute)

    def check(self, algorithm: Algorithm, others: Iterable[str] = ()) -> None:
        """`others` are names that have no class and take no arguments, such as `auto`."""
        name = algorithm.name
        if name not in (names := dict.fromkeys([*others, *self.classes])):
            raise InputError(unknown(self._kind, name, names))
        arguments = self.types(name) if name in self.classes else ()
        for key in algorithm.arguments:
            if key not in arguments:
                raise InputError(unknown(f"{name} argument", key, arguments), (key,))

    def make(self, algorithm: Algorithm) -> Any:
        """For a class that takes nothing but the user's arguments."""
        self.check(algorithm)
        return self.load(algorithm.name)(**self.convert(algorithm.name, algorithm.arguments))

    def convert(self, name: str, given: Mapping[str, object]) -> dict[str, Any]:
        types = self.types(name)
        return {key: _convert(key, value, types[key]) for key, value in given.items()}

    def arguments_of(self, name: str, built: object) -> dict[str, Any]:
        """All of them, as the record keeps them, so that a sweep outlives a change of default."""
        return {key: plain(getattr(built, key), _stand_in) for key in self.types(name)}

    def types(self, name: str) -> dict[str, Any]:
        kind = self.load(name)
        types = typing.get_type_hints(kind, include_extras=True)
        fields = (field for field in dataclasses.fields(kind) if field.kw_only and field.init)
        # An algorithm is handed its `context`. That of Kubernetes has a default, and is the user's.
        given = (f for f in fields if f.name != "context" or f.default is not dataclasses.MISSING)
        return {field.name: types[field.name] for field in given}


def custom_algorithm(own: object) -> Algorithm:
    """How the record names an object that the user gave."""
    return Algorithm(f"{type(own).__module__}:{type(own).__qualname__}")


def _convert(key: str, value: object, kind: Any) -> object:
    if isinstance(value, float) and value.is_integer() and key in ("max_t", "reduction_factor"):
        value = int(value)
    try:
        return value if kind is Any else msgspec.convert(plain(value, _stand_in), kind)
    except (msgspec.ValidationError, InputError) as error:
        expected = str(error).partition(", got")[0].replace("`", "").removesuffix(".")
        raise InputError(f"{value!r} won't do. {expected}.", (key,)) from None


def _stand_in(value: object) -> str:
    """The record keeps only a function's name, or how a parameter was written."""
    return str(getattr(value, "__qualname__", type(value).__name__) if callable(value) else value)
