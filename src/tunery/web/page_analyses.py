"""Computes and caches the page's slow analyses: the advice, the importance and the explanation.

They load scipy, which the first page must not wait for. So each imports its module on first use.
"""

import threading
import time
from collections.abc import Callable
from copy import copy

from msgspec.structs import replace

from tunery.analysis.history import Reports, history_of
from tunery.engine.sweep_state import SweepState
from tunery.model.trials import ENDED
from tunery.model.values import Json
from tunery.results.folder_source import FolderSource
from tunery.web.page_parameters import entries_in

_MIN_WAIT = 5.0
"""The fewest seconds between two analyses of a live sweep."""
_WAIT_PER_SECOND = 20
"""Seconds to wait for each second of analysis, so that it takes a twentieth of a core at most."""


def _advice(sweep_state: SweepState, reports: Reports) -> Json:
    from tunery.analysis.advice import advice_on

    return advice_on(sweep_state, lambda id: history_of(sweep_state.trial(id), reports(id)))


def _importance(sweep_state: SweepState, reports: Reports) -> Json:
    """Return the parameters' shares for each objective."""
    from tunery.analysis.importance import importance_of

    spec, shares = sweep_state.spec, []
    for index, objective in enumerate(spec.objectives):
        trials = sweep_state.trials
        if index:
            trials = [
                replace(trial, score=trial.others[index - 1] if trial.others else None, others=())
                for trial in trials
            ]
        shares.append(list(importance_of(trials, replace(spec, objectives=(objective,))).items()))
    return shares


def _explanation(sweep_state: SweepState, reports: Reports) -> Json:
    from tunery.analysis.explanation import explain

    found = explain(sweep_state, reports)
    return {
        "findings": [{"topic": each.topic, "text": each.text} for each in found.findings],
        "changes": found.changes,
        "entries": list(entries_in(found.as_json()["next_space"], sweep_state).items()),
    }


ANALYSES = {"advice": _advice, "importance": _importance, "explanation": _explanation}


class Analyses:
    """The cached analyses of one sweep."""

    def __init__(self, source: FolderSource) -> None:
        self._cached = {name: _Cached(source, analyse) for name, analyse in ANALYSES.items()}

    def get(self, name: str) -> dict[str, Json]:
        """Return an analysis as `result`. If `stale` is true, asking later gives a newer one."""
        return self._cached[name].get()


class _Cached:
    """One analysis, which is computed again if the sweep has changed and the wait is over."""

    def __init__(
        self, source: FolderSource, analyse: Callable[[SweepState, Reports], Json]
    ) -> None:
        self._source, self._analyse = source, analyse
        self._result: Json = None
        self._version: int | None = None
        self._space: Json = None
        self._wait_until = 0.0
        self._lock = threading.Lock()

    def get(self) -> dict[str, Json]:
        with self._lock:
            with self._source.reading() as sweep_state:
                is_stale = sweep_state.size != self._version
                # Advice on a range that has since been edited would mislead.
                can_wait = self._source.is_live and sweep_state.spec.space == self._space
                if not is_stale or (can_wait and time.monotonic() < self._wait_until):
                    return {"result": self._result, "stale": is_stale}
                snapshot = _snapshot(sweep_state)
            began = time.monotonic()
            self._result = self._analyse(snapshot, self._source.reports)
            self._version, self._space = snapshot.size, snapshot.spec.space
            took = time.monotonic() - began
            self._wait_until = began + took + max(_MIN_WAIT, _WAIT_PER_SECOND * took)
            return {"result": self._result, "stale": False}


def _snapshot(sweep_state: SweepState) -> SweepState:
    """Copy the sweep state, so that it can be analysed while other requests update the original."""
    snapshot = copy(sweep_state)
    snapshot.paths, snapshot.endings = dict(sweep_state.paths), list(sweep_state.endings)
    snapshot.reruns = list(sweep_state.reruns)
    snapshot.trials = [
        trial if trial.status in ENDED else replace(trial, metrics=dict(trial.metrics))
        for trial in sweep_state.trials
    ]
    return snapshot
