"""Speaks up about a target that is slow to load, as is a script that trains when imported."""

import sys
from collections.abc import Mapping

from tunery.model.errors import InputError, Key
from tunery.model.units import format_duration

_PATIENCE = 5.0
_MEND = 'If it trains or waits when imported, put that code under `if __name__ == "__main__":`.'


class LoadWatch:
    """`limits` are seconds, by the name of their option."""

    def __init__(self, target: str, key: Key, limits: Mapping[str, float | None]) -> None:
        self._target = target
        self._key = key
        self._limits = {name: limit for name, limit in limits.items() if limit is not None}
        self._has_spoken = False

    def after(self, seconds: float) -> None:
        # However short a limit is: the first load imports libraries that trials will find ready.
        if seconds < _PATIENCE:
            return
        for name, limit in self._limits.items():
            if seconds >= limit:
                raise InputError(
                    f"can't load {self._target}: it was still being imported when `{name}` "
                    f"({format_duration(limit)}) had passed. {_MEND}",
                    self._key,
                )
        if not self._has_spoken:
            self._has_spoken = True
            # Not a notice: those are shown only once the sweep has begun.
            print(
                f"Waiting for {self._target} to be imported. {_MEND}", file=sys.stderr, flush=True
            )
