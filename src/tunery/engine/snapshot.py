"""Encodes a sweep state as bytes, so that a reader of a large sweep needn't replay every fact.

The controller writes snapshots into the record. They are only a cache, and not part of the stored
format: a reader ignores one that it doesn't understand.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import DecodeError, Struct, msgpack

from tunery.engine.spending import Spending
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.gc_pause import gc_paused
from tunery.model.spec import Spec
from tunery.model.trends import Trend
from tunery.model.trials import Checkpoint, Curve, TrialState
from tunery.space.discovery import Discovery

_STATE_VERSION = 3
"""Raise this whenever `SweepState` starts to compute something else from the same facts."""
_BLOCK = 100
"""The trials in one part of a snapshot. Parts that have not changed are not written again."""
_LEAST_ENTRIES = 5000
"""The least number of facts between two snapshots."""
_BYTES_PER_ENTRY = 100
"""The most that snapshots may write for each fact, so that their cost stays linear."""
_GROUPS = ("unstarted", "queued", "running", "waiting")


class _Totals(Struct):
    """The attributes of `SweepState` that are stored as they are, under the same names."""

    spec: Spec
    size: int
    time: float
    closed: facts.Closed | None
    warnings: list[str]
    hosts: dict[str, facts.Joined]
    awaited: str
    paths: dict[tuple[str, ...], None]
    code: dict[str, str]
    children: int
    reruns: list[int]
    added: int
    imported: int
    discovery: Discovery
    literals: dict[str, str]
    baseline: int
    endings: list[int]
    has_results: bool
    spending: Spending


class _Head(Struct):
    """Part 0 of a snapshot, which holds everything but the trials."""

    shape: str
    opened: facts.Opened
    totals: _Totals
    groups: list[list[int]]
    counts: dict[facts.Status, int]
    holders: dict[str, int]


_SHAPE = repr(
    [_STATE_VERSION, *(kind.__struct_fields__ for kind in (TrialState, Checkpoint, Curve, Trend))]
)
"""Identifies the layout of a snapshot. One with another shape is ignored."""


class SnapshotWriter:
    """Tracks which trials have changed, and encodes their parts when a snapshot is due."""

    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self._taken_at = sweep_state.size
        self._interval = 0
        self._changed: set[int] = set()
        self.start_over()

    def after(self, commit: Iterable[facts.Fact]) -> dict[int, bytes]:
        """Return the parts to write after a commit, by number. Usually there are none.

        The sweep state must have applied this commit, and nothing later.
        """
        sweep_state = self._sweep_state
        self._changed.update([getattr(fact, "trial", None) or 1 for fact in commit])
        # The head grows with the trials and a curve with its steps, so the interval grows too.
        interval = max(_LEAST_ENTRIES, len(sweep_state.trials) // 5, self._interval)
        is_due = sweep_state.size - self._taken_at >= interval
        if not (is_due or (sweep_state.closed and sweep_state.size >= _LEAST_ENTRIES)):
            return {}
        blocks = {(trial - 1) // _BLOCK for trial in self._changed}
        self._taken_at, self._changed = sweep_state.size, set()
        parts = {0: msgpack.encode(_head_of(sweep_state))}
        for block in blocks:
            parts[block + 1] = msgpack.encode(
                sweep_state.trials[block * _BLOCK : (block + 1) * _BLOCK]
            )
        self._interval = sum(map(len, parts.values())) // _BYTES_PER_ENTRY
        return parts

    def start_over(self) -> None:
        """Make the next snapshot include every part."""
        self._changed.update(range(1, len(self._sweep_state.trials) + 1, _BLOCK))


def _head_of(sweep_state: SweepState) -> _Head:
    totals = _Totals(*(getattr(sweep_state, name) for name in _Totals.__struct_fields__))
    groups = [list(getattr(sweep_state, name)) for name in _GROUPS]
    return _Head(
        _SHAPE, sweep_state.opened, totals, groups, sweep_state.counts, sweep_state.holders
    )


def state_from_snapshot(parts: Sequence[bytes]) -> SweepState | None:
    """Decode a snapshot. Return None if it is incomplete, or has another release's layout."""
    sweep_state, decode = SweepState(), msgpack.Decoder(list[TrialState]).decode
    try:
        head = msgpack.decode(parts[0], type=_Head) if parts else None
        if head is None or head.shape != _SHAPE:
            return None
        with gc_paused():
            for part in parts[1:]:
                sweep_state.trials += decode(part)
    except (DecodeError, TypeError):
        return None
    if len(sweep_state.trials) != sum(head.counts.values()):
        return None
    sweep_state.apply(head.opened)
    for name in _Totals.__struct_fields__:
        setattr(sweep_state, name, getattr(head.totals, name))
    for name, ids in zip(_GROUPS, head.groups, strict=True):
        setattr(sweep_state, name, {id: sweep_state.trial(id) for id in ids})
    sweep_state.counts, sweep_state.holders = Counter(head.counts), Counter(head.holders)
    return sweep_state
