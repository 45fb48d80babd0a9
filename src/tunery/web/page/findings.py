"""The analyses that take long. They are kept, and made again only now and then."""

import threading
import time
from copy import copy

from msgspec.structs import replace

from tunery.api.recorded import Recorded
from tunery.engine.sweep_state import SweepState
from tunery.model.trials import ENDED
from tunery.model.values import Json

_LEAST_REST = 5.0
_REST_PER_WORK = 20
"""So that they take a twentieth of a core at most."""


class Findings:
    def __init__(self) -> None:
        self._found: dict[str, Json] = {}
        self._version: int | None = None
        self._rest_until = 0.0
        self._lock = threading.Lock()

    def of(self, source: Recorded) -> dict[str, Json]:
        """With `stale`, it is worth asking again though nothing more happens."""
        with self._lock:
            with source.reading() as sweep_state:
                is_stale = sweep_state.size != self._version
                if not is_stale or (source.is_live and time.monotonic() < self._rest_until):
                    return {**self._found, "stale": is_stale}
                still = _still(sweep_state)
            began = time.monotonic()
            self._found, self._version = _analyse(still, source), still.size
            took = time.monotonic() - began
            self._rest_until = began + took + max(_LEAST_REST, _REST_PER_WORK * took)
            return {**self._found, "stale": False}


def _still(sweep_state: SweepState) -> SweepState:
    """A copy to work on while other requests move the ledger on."""
    still = copy(sweep_state)
    still.paths, still.endings = dict(sweep_state.paths), list(sweep_state.endings)
    still.trials = [
        trial if trial.status in ENDED else replace(trial, metrics=dict(trial.metrics))
        for trial in sweep_state.trials
    ]
    return still


def _analyse(sweep_state: SweepState, source: Recorded) -> dict[str, Json]:
    # These load scipy, which the first page must not wait for.
    from tunery.analysis.advice import advice_on
    from tunery.analysis.history import history_of
    from tunery.analysis.importance import importance_of

    return {
        "importance": list(importance_of(sweep_state.trials, sweep_state.spec).items()),
        "advice": advice_on(
            sweep_state, lambda id: history_of(sweep_state.trial(id), source.reports(id))
        ),
    }
