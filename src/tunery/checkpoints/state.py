"""The `state` that a trial gives to `tn.report`, as a file in its checkpoint."""

import pickle
import pkgutil
import sys
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle

AS_REPORTED = "tunery-state.pkl"
AT_END_OF_STEP = "tunery-state-resume.pkl"
"""Written only if the state changed between its report and the end of the step."""


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes lambdas and local classes too, but only names those of the user's script.

    A state then restores as an instance of the script's class, even after that class is edited.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and _is_public(obj):
            return pkgutil.resolve_name, (f"tunery:{obj.__qualname__}",)
        is_in_script = isinstance(obj, type | FunctionType) and obj.__module__ == "__main__"
        if is_in_script and getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
            return NotImplemented
        return super().reducer_override(obj)


def _is_public(obj: type | FunctionType) -> bool:
    """Tunery's own go by their public names, since the modules that define them may move."""
    is_ours = str(obj.__module__).startswith("tunery.")
    return is_ours and getattr(sys.modules["tunery"], obj.__qualname__, None) is obj


def dump_state(state: object, file: IO[bytes]) -> None:
    _StatePickler(file, protocol=5).dump(state)


def write_state(folder: Path, state: object) -> None:
    with (folder / AS_REPORTED).open("wb") as file:
        dump_state(state, file)


def has_state(folder: Path) -> bool:
    return (folder / AS_REPORTED).exists()


def read_state(folder: Path, to_resume: bool = False) -> Any:
    is_later = to_resume and (folder / AT_END_OF_STEP).exists()
    with (folder / (AT_END_OF_STEP if is_later else AS_REPORTED)).open("rb") as file:
        return pickle.load(file)
