"""The `state` that a trial gives to `tn.report`, as a file in its checkpoint."""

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


_STATES = "tunery-random.pkl"
_ORIGIN = "tunery-origin.pkl"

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
    """Returns `module:name` if the object is one of the global generators."""
    for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
        if module in sys.modules and getattr(sys.modules[module], name) is obj:
            return f"{module}:{name}"
    return None


def generator_types() -> tuple[type, ...]:
    types: tuple[type, ...] = (random.Random,)
    if numpy_random := sys.modules.get("numpy.random"):
        types += (numpy_random.Generator, numpy_random.RandomState)
    if torch := sys.modules.get("torch"):
        types += (torch.Generator,)
    return types


def get_states(named: Mapping[str, Any]) -> bytes:
    """Returns the states of the global generators, and of the user's own ones in `named`."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = _Bytes(torch.get_rng_state())
        if torch.cuda.is_initialized():
            states["cuda"] = [_Bytes(each) for each in torch.cuda.get_rng_state_all()]
    if named:
        states["named"] = {name: (type(each), _state_of(each)) for name, each in named.items()}
    return pickle.dumps(states, protocol=5)


def set_states(pickled: bytes, named: Mapping[str, Any]) -> None:
    # Loading imports the libraries whose states are there.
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
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


class _Bytes:
    """Pickles as a tensor of bytes. A tensor's own pickle is slow, and holds its address."""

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
        return _Bytes(generator.get_state())
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def write_generators(folder: Path, states: bytes, origin: RandomOrigin) -> None:
    (folder / _STATES).write_bytes(states)
    (folder / _ORIGIN).write_bytes(pickle.dumps(tuple(origin), protocol=5))


def read_states(folder: Path) -> bytes | None:
    file = folder / _STATES
    return file.read_bytes() if file.exists() else None


def read_origin(folder: Path) -> RandomOrigin | None:
    file = folder / _ORIGIN
    return RandomOrigin(*pickle.loads(file.read_bytes())) if file.exists() else None
