"""Reading a sweep in the process that has its controller."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunery.controller.loop import Controller
from tunery.engine.sweep_state import SweepState
from tunery.model.facts import Reported
from tunery.record.reader import RecordReader, find_sweep


class Controlled:
    """The part of a `Source` that doesn't depend on who turns the controller."""

    folder: Path
    _controller: Controller

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        with self._controller.lock:
            yield self._controller.engine.sweep_state

    def reports(self, trial: int) -> list[Reported]:
        home = find_sweep(self.folder, self._controller.engine.sweep_state.sweep)
        return RecordReader(home).reports(trial)
