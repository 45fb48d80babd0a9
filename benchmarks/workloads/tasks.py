"""Tasks made from real trainings, read from the folders that hold them.

A folder's tasks.json gives each task's `best`, `median` and `mean_seconds`, and may give its
`family`. Beside it is one of:

- raw_curves.py, whose `load(name)` gives `space`, `steps`, `score`, `truth(config)` and
  `curve(config, seed)`, which returns an array of losses and one of seconds;
- curves.py, whose `load(name)` gives `space` and `curve(config)`, of 50 steps without noise;
- NAME.npz for each task, as make_tables.py writes it.
"""

import json
import sys
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
from workloads.functions import Axis, Config

FINAL_FAMILIES = ("final values", "conditional")
"""The families of raw tasks that are searched by their final values only."""

Kind = Literal["raw", "smooth", "own"]
Curve = list[tuple[float, float]]
"""Each step's length in seconds, and its validation loss. NaN means that the run diverged."""


@dataclass(frozen=True)
class Task:
    """A task, whose data is loaded when it is first needed."""

    folder: Path
    kind: Kind
    name: str
    best: float
    median: float
    mean_seconds: float
    family: str = ""

    @property
    def identity(self) -> tuple[object, ...]:
        """Return what changes when the task does, but not when its folder moves."""
        return self.name, self.best, self.median, self.mean_seconds

    @property
    def axes(self) -> dict[str, Axis]:
        return {name: _axis(given) for name, given in _load(self).space.items()}

    @property
    def steps(self) -> int:
        """Return the most steps that a curve has."""
        return _load(self).steps

    @property
    def score(self) -> str:
        return _load(self).score

    def curve(self, config: Config, seed: int = 0) -> Curve:
        losses, seconds = _load(self).curve(config, seed)
        return list(zip(seconds.tolist(), losses.tolist(), strict=True))

    def truth(self, config: Config) -> float:
        """Return what the config is worth when it is trained in full."""
        return _load(self).truth(config)

    def regret(self, config: Config | None) -> float:
        """Return 0 for the best config, and 1 for the median, for any worse, and for none."""
        if config is None:
            return 1
        return min(1, (self.truth(config) - self.best) / (self.median - self.best))


class OwnTable:
    """A table from make_tables.py. A config gets the nearest run, by axes weighted by influence."""

    score = "last"

    def __init__(self, file: Path) -> None:
        self._table = table = dict(np.load(file))
        described = json.loads(table["space"].item())
        self.space = {name: _axis(Axis(**given)) for name, given in described.items()}
        self.steps = table["valid"].shape[-1]

    def curve(self, config: Config, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest run, which is the same for any seed."""
        table, run = self._table, self._nearest(config)
        steps = slice(table["length"][run])
        return table["valid"][run, 0, steps], table["seconds"][run, steps]

    def truth(self, config: Config) -> float:
        return self._table["truth"][self._nearest(config)].item()

    def _nearest(self, config: Config) -> np.intp:
        gaps = self._table["points"] - [axis.share(config[n]) for n, axis in self.space.items()]
        return np.linalg.norm(gaps * self._table["influence"], axis=1).argmin()


class SmoothTask:
    """A task of curves.py, with the interface of the others."""

    steps, score = 50, "last"

    def __init__(self, source: Any) -> None:
        self._source, self.space = source, source.space

    def curve(self, config: Config, seed: int) -> tuple[np.ndarray, np.ndarray]:
        return self._source.curve(config)

    def truth(self, config: Config) -> float:
        return self._source.curve(config)[0][-1].item()


def tasks_in(folder: Path) -> list[Task]:
    kind: Kind = "own"
    if (folder / "raw_curves.py").exists():
        kind = "raw"
    elif (folder / "curves.py").exists():
        kind = "smooth"
    listed = json.loads((folder / "tasks.json").read_text())
    return [Task(folder, kind, name, **figures) for name, figures in listed.items()]


def _axis(given: object) -> Axis:
    """Return the axis with the same fields as another loader's range or choice."""
    values = {f.name: getattr(given, f.name, f.default) for f in fields(Axis)}
    return Axis(**values | {"choices": tuple(values["choices"])})


@cache
def _load(task: Task) -> Any:
    if task.kind == "raw":
        return _import(task.folder / "raw_curves.py").load(task.name)
    if task.kind == "smooth":
        return SmoothTask(_import(task.folder / "curves.py").load(task.name))
    return OwnTable(task.folder / f"{task.name}.npz")


@cache
def _import(file: Path) -> ModuleType:
    module = sys.modules[file.stem] = ModuleType(file.stem)
    module.__file__ = str(file)
    # The import system would leave bytecode in a folder that isn't ours.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
