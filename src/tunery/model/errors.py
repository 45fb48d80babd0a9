"""The errors that Tunery raises on purpose, and helpers for their messages.

Each message gives the cause and the fix.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = tuple[str | int, ...]
"""The path to a setting, such as `("space", "lr")`."""


class TuneryError(Exception):
    """The base of every error that Tunery raises on purpose.

    It is raised for bad input, before anything is written. It is also raised when no trial
    succeeds, or when a sweep can't go on. The message gives the cause and the fix.

    Example:
        ```python
        import tunery as tn

        try:
            tn.Float(1, 0)
        except tn.TuneryError as error:
            print(error)
        ```
    """


class InputError(TuneryError):
    """Something that the user gave is wrong. Nothing was written.

    Args:
        message: The cause and the fix.
        key: The path to the setting at fault, such as `("space", "lr")`. It is shown before the
            message, and lets the reader of a sweep file name the line.
    """

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.message = message
        self.key = key

    def __str__(self) -> str:
        setting = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key)
        setting = (
            setting.removeprefix(".") if setting.isprintable() else repr(setting.removeprefix("."))
        )
        return f"{setting}: {self.message}" if setting else self.message


class FolderError(InputError):
    """A sweep folder is missing, damaged, in use, or holds another sweep. It was left as it is."""


class UnknownTrialError(InputError):
    """No trial has that id."""

    @classmethod
    def among(cls, id: object, count: int) -> "UnknownTrialError":
        """Return the error for `id`, in a sweep that has `count` trials."""
        has = f"The ids are 1 to {count}" if count else "The sweep has none yet"
        return cls(f"there is no trial {id!r:.30}. {has}.")


class NotLiveError(InputError):
    """A change needs a running controller, and the sweep has none."""


class SweepError(TuneryError):
    """No trial succeeded, or the sweep could not go on. What had finished is in the record."""


@contextmanager
def under(*key: str | int) -> Iterator[None]:
    """Put `key` in front of the key of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        error.key = (*key, *error.key)
        raise


def not_installed(library: str, extra: str) -> InputError:
    """Return the error for a missing optional library, which names the extra to install."""
    return InputError(f"{library} is not installed. Run `pip install 'tunery[{extra}]'`.")


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is most like `name`, or None if none is close."""
    import difflib  # Only errors need it, and every trial's process loads this module.

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Return a message for an unknown name. It suggests the nearest one, or lists them all."""
    names = list(known)
    if match := nearest(name, names):
        return f"unknown {kind} {name!r}. Did you mean {match!r}?"
    if not names:
        return f"unknown {kind} {name!r}. There are none here, so remove it."
    return f"unknown {kind} {name!r}. Use one of: {', '.join(names)}."
