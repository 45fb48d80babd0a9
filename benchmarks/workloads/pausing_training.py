"""The training that both libraries tune. It logs its own steps, so both are counted alike."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

WORKERS = 2
STEP_SECONDS = 0.01
PBT_INTERVAL = 5
TRIALS = {"pbt": 8, "hyperband": 27}
MAX_STEPS = {"pbt": 20, "hyperband": 27}
LOG_VARIABLE = "PAUSING_LOG"


@dataclass
class State:
    step: int = 0
    loss: float = 1.0
    weights: bytes = field(default_factory=lambda: os.urandom(1024))


class Attempt:
    """A trial's stay on a worker, from a start or a checkpoint to a pause or its end."""

    def __init__(self, x: float, state: State | None = None) -> None:
        self.state = state or State()
        self._x = x
        self._is_new = True

    def train(self) -> dict[str, float]:
        began = time.time()
        time.sleep(STEP_SECONDS)
        self.state.step += 1
        self.state.loss *= 1 - self._x / 10
        entry = {
            "step": self.state.step,
            "began": began,
            "ended": time.time(),
            "opens_attempt": self._is_new,
        }
        with Path(os.environ[LOG_VARIABLE]).open("a") as log:
            log.write(json.dumps(entry) + "\n")
        self._is_new = False
        return {"loss": self.state.loss}
