"""Makes a resumed attempt draw the random numbers that an uninterrupted one would.

An attempt has two parts. Its set-up, such as a split of the data, must draw what the first attempt
drew. Its steps must go on from the generators' states in the checkpoint, except that a PBT child
gets new ones, or it would repeat its donor.

After `tn.restore()` a fresh attempt and a resumed one take different branches, as in
`tn.restore() or Net()`, and so use up different numbers. The first attempt therefore notes the
states at each line from there to its steps, and later attempts put them back at the same lines.
"""

import pickle
import random
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from tunery.transport.messages import Start
from tunery.worker.libraries import after_import
from tunery.worker.loops import is_in_reporting_loop, is_user_frame, loops_around, user_frames

_seed = 0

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


class RandomGenerators:
    """Seeds, saves and restores the random generators of one attempt."""

    def __init__(self, start: Start, checkpoint: Path | None) -> None:
        self._start = start
        self._checkpoint = checkpoint
        self._saved = read_origin(checkpoint) if checkpoint else None
        self._lines = self._saved.lines if self._saved else {}
        """The generators' states at each line of the set-up, in the first attempt."""
        self._loop: CodeLocation | None = None
        self._named: dict[str, Any] | None = None
        self.has_begun = False
        """True once the set-up is over and the steps have begun."""
        self._restored_at: dict[CodeType, int] = {}
        self._passed: set[CodeLocation] = set()
        self._checksums: dict[CodeType, int] = {}
        self._is_tracing = False

    @property
    def is_inherited(self) -> bool:
        """True if the checkpoint is another trial's, as for a PBT child."""
        is_others = self._saved is not None and self._saved.trial != self._start.trial
        return is_others and not self._start.is_longer

    @property
    def origin(self) -> RandomOrigin:
        """What a checkpoint must store so that a later attempt can repeat the set-up."""
        seed = self._saved.seed if self._saved else self._start.seed
        return RandomOrigin(self._start.trial, seed, self._lines, self._loop)

    def seed(self) -> None:
        """Seed the global generators as the first attempt did."""
        _seed_generators(self._saved.seed if self._saved else self._start.seed)

    def follow_setup(self) -> None:
        """Trace the code that has just asked for its checkpoint, until its steps begin."""
        if self.has_begun or self._restored_at:
            return
        frames = user_frames()
        self._restored_at = {frame.f_code: frame.f_lasti for frame in frames}
        if self._checkpoint and not self._saved:
            # A checkpoint of format 1 doesn't say where a loop of the user's own begins.
            if not any("steps" in frame.f_code.co_names for frame in frames):
                self._resume()
            return
        if sys.gettrace() is not None:
            # A debugger is at work, so a loop of the user's own can't be waited for.
            if self._saved and self._saved.loop:
                self._resume()
            return
        self._is_tracing = True
        sys.settrace(self._on_call)
        for frame in frames:
            frame.f_trace = self._on_line

    def begin_steps(self) -> None:
        """End the set-up, and give the generators the states that the steps start from."""
        self.stop_following()
        self.has_begun = True
        self._resume()

    def note_report(self) -> None:
        """Record where the steps began. Call it at the first report outside `tn.steps()`."""
        self.stop_following()
        self.has_begun = True
        self._loop = self._start_of_loop() if self._restored_at else None

    def stop_following(self) -> None:
        """Remove the trace function that `follow_setup` installed."""
        if self._is_tracing and sys.gettrace() == self._on_call:
            sys.settrace(None)
            for frame in user_frames():
                frame.f_trace = None
        self._is_tracing = False

    def states(self) -> bytes:
        """Return the current states of the generators, for a checkpoint."""
        if self._named is None:
            self._named = _named_generators()
        return get_states(self._named)

    def _resume(self) -> None:
        """Restore the checkpoint's generator states, or reseed them for a PBT child."""
        if self._checkpoint is None:
            return
        # This loads OpenSSL, which in the fork server would make every fork slower.
        from tunery.model.seeds import derive_seed, seed_of_child

        named = _named_generators()
        start, seed = self._start, self._start.steps_seed
        if self.is_inherited:
            seed = seed_of_child(start.seed, start.trial, start.step)
        if seed is not None:
            _seed_generators(seed)
            for name, generator in named.items():
                reseed(generator, derive_seed(seed, name, 0))
        elif states := read_states(self._checkpoint):
            set_states(states, named)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Trace a new frame only if it holds the loop in which the steps begin."""
        loop = self._saved.loop if self._saved else None
        is_awaited = loop and is_user_frame(frame) and self._location(frame)[0] == loop[0]
        return self._on_line if is_awaited else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        """Record the generators' states at a line, or restore them in a resumed attempt."""
        if not self._is_tracing:
            return None
        if event != "line" or (location := self._location(frame)) in self._passed:
            return self._on_line
        self._passed.add(location)
        if self._checkpoint is None:
            if "steps" not in frame.f_code.co_names and is_in_reporting_loop(frame):
                self.stop_following()
                return None
            states = get_states({})
            # Equal states are one object, which a pickle holds once.
            self._lines[location] = next((s for s in self._lines.values() if s == states), states)
        elif (
            (loop := self._saved and self._saved.loop)
            and location[0] == loop[0]
            and location >= loop
        ):
            self.stop_following()
            self._resume()
            return None
        elif location in self._lines:
            set_states(self._lines[location], {})
        return self._on_line

    def _location(self, frame: FrameType, offset: int | None = None) -> CodeLocation:
        """Return a location that is the same in every process: a code checksum and an offset."""
        code = frame.f_code
        if code not in self._checksums:
            self._checksums[code] = zlib.crc32(code.co_code)
        return self._checksums[code], frame.f_lasti if offset is None else offset

    def _start_of_loop(self) -> CodeLocation | None:
        """Find the outermost loop around the running report that began after `tn.restore()`."""
        frames = user_frames()
        shared = [at for at, frame in enumerate(frames) if frame.f_code in self._restored_at]
        if not shared:
            return None
        for frame in frames[shared[-1] :]:
            for loop in loops_around(frame):
                if loop.start > self._restored_at.get(frame.f_code, -1):
                    return self._location(frame, loop.start)
        # The loop is a library's, so the steps begin with the line that calls it.
        frame = frames[shared[-1]]
        starts = (start for start, _, line in frame.f_code.co_lines() if line == frame.f_lineno)
        return self._location(frame, min(starts))


def _seed_generators(seed: int) -> None:
    global _seed
    _seed = seed
    random.seed(seed)
    after_import("numpy.random", _seed_numpy)
    after_import("torch", _seed_torch)


def _seed_numpy(numpy_random: ModuleType) -> None:
    numpy_random.seed(_seed)


def _seed_torch(torch: ModuleType) -> None:
    torch.manual_seed(_seed)


def _named_generators() -> dict[str, Any]:
    """Find the generators that the running code holds in variables or in data loaders."""
    types, found = generator_types(), {}
    loader = getattr(sys.modules.get("torch.utils.data"), "DataLoader", None)
    for frame in user_frames():
        scopes = {frame.f_globals.get("__name__"): frame.f_globals}
        if frame.f_code.co_name != "<module>":
            scopes[frame.f_code.co_qualname] = frame.f_locals
        for scope, variables in scopes.items():
            for name, value in list(variables.items()):
                if type(held := value.generator if type(value) is loader else value) in types:
                    found[f"{scope}:{name}"] = held
    return found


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
