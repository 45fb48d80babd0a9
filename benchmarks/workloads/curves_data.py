"""The learning-curve tasks, read from a data folder that holds curves.py and tasks.json."""

import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from workloads.functions import Axis, Config

STEPS, WORKERS, TRAININGS = 50, 4, 30


@dataclass(frozen=True)
class CurveTask:
    axes: dict[str, Axis]
    curve: Callable[[Config], list[tuple[float, float]]]
    """Each step's length in seconds, and its loss."""
    best: float
    median: float
    mean_seconds: float

    @property
    def timeout(self) -> float:
        return TRAININGS * self.mean_seconds / WORKERS


def figures(folder: Path) -> dict[str, dict[str, float]]:
    """Each task's name, with its `best`, `median` and `mean_seconds`."""
    return json.loads((folder / "tasks.json").read_text())


@cache
def load_task(folder: Path, name: str) -> CurveTask:
    source = _loader(folder).load(name)

    def curve(config: Config) -> list[tuple[float, float]]:
        losses, seconds = source.curve(config)
        return list(zip(seconds.tolist(), losses.tolist(), strict=True))

    axes = {key: Axis(r.low, r.high, r.log, r.integer) for key, r in source.space.items()}
    return CurveTask(axes, curve, **figures(folder)[name])


@cache
def _loader(folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("curves", folder / "curves.py")
    module = sys.modules["curves"] = importlib.util.module_from_spec(spec)
    # The import system would leave bytecode in a folder that isn't ours.
    exec(compile(Path(spec.origin).read_bytes(), spec.origin, "exec"), vars(module))
    return module
