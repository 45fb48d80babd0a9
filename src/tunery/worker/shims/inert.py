"""What a script gets for a part of a library that has no bearing on a sweep."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def refuse_private(name: str) -> None:
    """Python and other libraries probe for such names, and act on what they find."""
    if name.startswith("_"):
        raise AttributeError(name)


class _InertClass(type):
    def __getattr__(cls, name: str) -> Any:
        refuse_private(name)
        return Inert


class Inert(metaclass=_InertClass):
    """Can be called, subclassed, entered and asked for anything, and does nothing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        refuse_private(name)
        return Inert()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return Inert()

    def __getitem__(self, key: object) -> Any:
        return Inert()

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def inert_class(name: str) -> type:
    """One that `except` accepts, where its name is that of an error."""
    return type(name, (Exception if name.endswith(("Error", "Exception")) else Inert,), {})
