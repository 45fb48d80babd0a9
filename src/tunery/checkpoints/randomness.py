"""The global random generators of Python, numpy and torch. It imports neither library itself."""

import pickle
import random
import sys
from pathlib import Path
from typing import Any

_FILE = "tunery-random.pkl"


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def name_of_generator(obj: object) -> str | None:
    """`module:name`, if the object is one of the global generators."""
    for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
        if module in sys.modules and getattr(sys.modules[module], name) is obj:
            return f"{module}:{name}"
    return None


def write_generators(folder: Path) -> None:
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state_all()
    (folder / _FILE).write_bytes(pickle.dumps(states, protocol=5))


def restore_generators(folder: Path) -> None:
    if not (folder / _FILE).exists():
        return
    # Loading imports the libraries whose states are there.
    states = pickle.loads((folder / _FILE).read_bytes())
    random.setstate(states["python"])
    if "numpy" in states:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(states["torch"])
        if "cuda" in states:
            torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
