"""The files in a checkpoint that hold a trial's `state` and its random generators' states.

A worker writes them when a trial saves, and reads them when it resumes. The user's own process
reads the `state` to load a trial's result. `worker/random_state.py` decides when the generators are
saved and restored.
"""

import pickle
import pkgutil
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import IO, Any, NamedTuple

import cloudpickle

AS_REPORTED = "tunery-state.pkl"
"""The file that holds the `state` as it was given to `tn.report`."""
AT_END_OF_STEP = "tunery-state-resume.pkl"
"""Written only if the state changed between its report and the end of the step."""


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles lambdas and local classes by value, but the script's top-level ones by name.

    So a state is restored as an instance of the script's class, even after that class is edited.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and _is_public(obj):
            return pkgutil.resolve_name, (f"tunery:{obj.__qualname__}",)
        is_in_script = isinstance(obj, type | FunctionType) and obj.__module__ == "__main__"
        if is_in_script and getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
            return NotImplemented
        return super().reducer_override(obj)


def _is_public(obj: type | FunctionType) -> bool:
    """Return True if `obj` is one of Tunery's public classes or functions.

    Those are pickled by their public names, since the modules that define them may move.
    """
    is_ours = str(obj.__module__).startswith("tunery.")
    return is_ours and getattr(sys.modules["tunery"], obj.__qualname__, None) is obj


def dump_state(state: object, file: IO[bytes]) -> None:
    """Pickle a trial's state to an open file."""
    _StatePickler(file, protocol=5).dump(state)


def write_state(folder: Path, state: object) -> None:
    """Write a trial's reported state into a checkpoint's folder."""
    with (folder / AS_REPORTED).open("wb") as file:
        dump_state(state, file)


def has_state(folder: Path) -> bool:
    return (folder / AS_REPORTED).exists()


def read_state(folder: Path, to_resume: bool = False) -> Any:
    """Load the state from a checkpoint's folder, as it was reported.

    With `to_resume`, load the state at the end of the step instead, if that was saved too.
    """
    is_later = to_resume and (folder / AT_END_OF_STEP).exists()
    with (folder / (AT_END_OF_STEP if is_later else AS_REPORTED)).open("rb") as file:
        return pickle.load(file)


_STATES_FILE = "tunery-random.pkl"
_ORIGIN_FILE = "tunery-origin.pkl"

CodeLocation = tuple[int, int]
"""A place in the user's code: a checksum of a function's bytecode, and an offset in it."""


class RandomOrigin(NamedTuple):
    """What a later attempt needs to draw the same numbers before its first step."""

    trial: int
    """The trial that wrote the checkpoint."""
    seed: int
    """The seed of the first attempt, which under PBT is an ancestor's."""
    lines: dict[CodeLocation, bytes]
    """The states at each line that the first attempt ran between `tn.restore()` and its steps."""
    loop: CodeLocation | None
    """Where the steps begin, in code that doesn't use `tn.steps()`."""


def name_of_generator(obj: object) -> str | None:
    """Return `module:name` if `obj` is a global random generator, and otherwise None."""
    for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
        if module in sys.modules and getattr(sys.modules[module], name) is obj:
            return f"{module}:{name}"
    return None


def generator_types() -> tuple[type, ...]:
    """Return the classes of random generators in the libraries that are already imported."""
    types: tuple[type, ...] = (random.Random,)
    if numpy_random := sys.modules.get("numpy.random"):
        types += (numpy_random.Generator, numpy_random.RandomState)
    if torch := sys.modules.get("torch"):
        types += (torch.Generator,)
    return types


def get_states(named: Mapping[str, Any]) -> bytes:
    """Pickle the states of the global generators, and of the user's own generators in `named`."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = _PicklableTensor(torch.get_rng_state())
        if torch.cuda.is_initialized():
            states["cuda"] = [_PicklableTensor(each) for each in torch.cuda.get_rng_state_all()]
    if named:
        states["named"] = {name: (type(each), _state_of(each)) for name, each in named.items()}
    return pickle.dumps(states, protocol=5)


def set_states(pickled: bytes, named: Mapping[str, Any]) -> None:
    """Restore the states that `get_states` pickled.

    A generator in `named` is restored only if it has the same name and type as before.
    """
    # Unpickling imports numpy and torch if it needs them, so they are in `sys.modules` below.
    states = pickle.loads(pickled)
    random.setstate(states["python"])
    if "numpy" in states:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(states["torch"])
        if "cuda" in states:
            torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    for name, (kind, state) in states.get("named", {}).items():
        if type(named.get(name)) is kind:
            _set_state(named[name], state)


def reseed(generator: Any, seed: int) -> None:
    """Seed a Python, numpy or torch generator in place."""
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


class _PicklableTensor:
    """Wraps a byte tensor for pickling. A tensor's own pickle is slow, and holds its address."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        torch = sys.modules["torch"]
        if "numpy" not in sys.modules:
            return torch.ByteTensor, (self._tensor.tolist(),)
        return torch.tensor, (self._tensor.numpy(),)


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    if hasattr(generator, "manual_seed"):
        return _PicklableTensor(generator.get_state())
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def write_generators(folder: Path, states: bytes, origin: RandomOrigin) -> None:
    """Write the generators' states and their origin into a checkpoint's folder."""
    (folder / _STATES_FILE).write_bytes(states)
    (folder / _ORIGIN_FILE).write_bytes(pickle.dumps(tuple(origin), protocol=5))


def read_states(folder: Path) -> bytes | None:
    """Return a checkpoint's pickled generator states, or None if it has none."""
    file = folder / _STATES_FILE
    return file.read_bytes() if file.exists() else None


def read_origin(folder: Path) -> RandomOrigin | None:
    """Return a checkpoint's `RandomOrigin`, or None if it has none."""
    file = folder / _ORIGIN_FILE
    return RandomOrigin(*pickle.loads(file.read_bytes())) if file.exists() else None
