"""Keeps the readers' snapshot in step with a record."""

from collections.abc import Sequence

from tunery.engine.snapshot import Snapshots
from tunery.engine.sweep_state import SweepState
from tunery.model.facts import Fact
from tunery.record.writer import RecordWriter


class Snapshotting:
    def __init__(self, record: RecordWriter, sweep_state: SweepState) -> None:
        self._record = record
        self._snapshots = Snapshots(sweep_state)
        self.tend = record.tend

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        try:
            if parts := self._snapshots.after(facts):
                self._record.update_snapshot(parts)
        except (OSError, OverflowError):
            # No room, or a number beyond 64 bits. The commit is safe, and readers can do without.
            self._snapshots.start_over()
