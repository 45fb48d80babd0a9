"""Which checkpoints can go. One that a trial may still resume from never does."""

from bisect import insort
from collections.abc import Iterator

from tunery.core.ledger import Ledger
from tunery.model.facts import Discarded
from tunery.model.trials import ENDED, TrialState, standing


class Retention:
    """Its methods yield facts, and count on each being recorded before the next is asked for."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._kept: list[tuple[tuple[float, ...], int, int]] = []
        self._size = 0

    def review(self, trial: TrialState) -> Iterator[Discarded]:
        """Call when a trial has saved, or its attempt has ended."""
        if not trial.held:
            return
        has_ended = trial.status in ENDED
        needed = (trial.checkpoint,) if has_ended else (trial.latest, trial.best, trial.loaded)
        for checkpoint in trial.held:
            if checkpoint not in needed:
                yield Discarded(trial.id, checkpoint.path)
        if has_ended and trial.checkpoint:
            spec = self._ledger.spec
            size = trial.checkpoint.size
            insort(self._kept, (standing(trial, spec.objective, spec.score), trial.id, size))
            self._size += size
            yield from self._trim()

    def _trim(self) -> Iterator[Discarded]:
        while self._is_over_limit():
            _, trial_id, size = self._kept.pop()
            self._size -= size
            for checkpoint in self._ledger.trial(trial_id).held:
                yield Discarded(trial_id, checkpoint.path)

    def _is_over_limit(self) -> bool:
        keep = self._ledger.spec.keep
        if keep.best is not None and len(self._kept) > keep.best:
            return True
        # The best one stays whatever its size: it is what the sweep was run for.
        return keep.size is not None and self._size > keep.size and len(self._kept) > 1
