"""Which checkpoints can go. One that a trial is expected to resume from never does."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple

from tunery.core.ledger import Ledger
from tunery.model.facts import Discarded
from tunery.model.spec import Keep
from tunery.model.trials import ENDED, TrialState, standing


class _Spare(NamedTuple):
    standing: tuple[float, ...]
    trial: int
    size: int


class Retention:
    """Its methods yield facts, and count on each being recorded before the next is asked for."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._spares: list[_Spare] = []
        self._by_trial: dict[int, _Spare] = {}
        self._size = 0

    def review(self, trial: TrialState, keep: Keep) -> Iterator[Discarded]:
        """Call when a trial's checkpoints, or its need for them, may have changed."""
        if not trial.held:
            return
        self._forget(trial.id)
        has_ended = trial.status in ENDED
        needed = (trial.checkpoint,) if has_ended else (trial.latest, trial.best, trial.loaded)
        for checkpoint in trial.held:
            if not any(checkpoint is other for other in needed):
                yield Discarded(trial.id, checkpoint.path)
        if trial.held and (has_ended or trial.released):
            spec = self._ledger.spec
            size = sum(checkpoint.size for checkpoint in trial.held)
            spare = _Spare(standing(trial, spec.objective, spec.score), trial.id, size)
            insort(self._spares, spare)
            self._by_trial[trial.id] = spare
            self._size += size
            yield from self._trim(keep)

    def _trim(self, keep: Keep) -> Iterator[Discarded]:
        while self._is_over(keep):
            worst = self._spares[-1].trial
            self._forget(worst)
            for checkpoint in self._ledger.trial(worst).held:
                yield Discarded(worst, checkpoint.path)

    def _is_over(self, keep: Keep) -> bool:
        if keep.best is not None and len(self._spares) > keep.best:
            return True
        # The best one stays whatever its size: it is what the sweep was run for.
        return keep.size is not None and self._size > keep.size and len(self._spares) > 1

    def _forget(self, trial: int) -> None:
        if spare := self._by_trial.pop(trial, None):
            del self._spares[bisect_left(self._spares, spare)]
            self._size -= spare.size
