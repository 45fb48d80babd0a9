"""Holds a sweep's folder to the `size` in `keep`, and says when that is not possible."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tunery.controller.ports import Record
from tunery.engine.engine import Engine
from tunery.model import layout
from tunery.model.facts import Closed, Fact
from tunery.model.units import format_size
from tunery.storage.checkpoints.script import ScriptCheckpoints

if TYPE_CHECKING:
    from tunery.storage.location import Storage


class SizeLimit:
    """Measures ended trials' folders for the engine, and removes what it gives up.

    It stands between the controller and its record, so that nothing goes before its commit.
    """

    def __init__(
        self,
        record: Record,
        engine: Engine,
        folder: Path,
        storage: "Storage | None",
        notify: Callable[[str], None],
    ) -> None:
        self._record = record
        self._sweep_state = engine.sweep_state
        self._retention = engine.retention
        self._folder = folder
        self._storage = storage
        self._notify = notify
        self._others: dict[int, int] = {}
        self._others_size = 0
        self._unwanted: set[int] = set()
        self._has_warned = False
        self.tend = record.tend
        engine.retention.own = self

    @cached_property
    def _own(self) -> ScriptCheckpoints:
        """Is made once the controller has taken over, which settles the place in `storage`."""
        spec, depot = self._sweep_state.spec, None
        if self._storage and spec.storage:
            depot = self._storage.below(
                f"{spec.storage.name}/{layout.depot_of(self._sweep_state.sweep)}"
            )
        return ScriptCheckpoints(self._folder, spec, depot)

    def size_of(self, trial: int) -> int:
        others = self._own.size_of_other_files(trial)
        self._others_size += others - self._others.get(trial, 0)
        self._others[trial] = others
        return 0 if trial in self._unwanted else sum(self._own.sizes(trial).values())

    def discard(self, trial: int) -> None:
        self._unwanted.add(trial)

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        while self._unwanted:
            self._own.remove(self._unwanted.pop())
        limit, kept = self._sweep_state.spec.keep.size or 0, self._retention.size
        if not self._has_warned and (excess := excess_of(limit, kept, self._others_size)):
            self._has_warned = True
            self._notify(excess)
        if isinstance(facts[-1], Closed) and kept > limit:
            self._notify(
                f"The best trial's checkpoints alone take {format_size(kept)}, which is over the "
                f"`keep` size of {format_size(limit)}. They are kept all the same."
            )


def excess_of(limit: int, checkpoints: int, others: int) -> str | None:
    """Says so if files that are no checkpoints have a real share in a folder that is too large."""
    if checkpoints + others <= limit or others < limit / 10:
        return None
    return (
        f"The trials' folders exceed the `keep` size of {format_size(limit)}: other files than "
        f"checkpoints take {format_size(others)}, and Tunery never removes those. Have the trials "
        "write less, or name a script's own checkpoints with `checkpoints`."
    )
