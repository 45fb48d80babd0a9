"""A ledger as bytes, so that a reader of a large sweep need not fold all of its facts.

It is only a cache, and no part of the format: one that is not understood is passed over.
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

_FOLD = 2
"""Raise it with a change to what the ledger makes of the same facts."""
_BLOCK = 100
"""Trials in a part, so that those which have not changed are not written again."""
_LEAST_ENTRIES = 5000
_BYTES_PER_ENTRY = 100
"""The most that snapshots may write for each fact, so that their cost stays linear."""
_GROUPS = ("unstarted", "queued", "running", "waiting")


class _Totals(Struct):
    """The ledger's attributes of the same names."""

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
    added: int
    endings: list[int]
    has_results: bool
    spending: Spending


class _Head(Struct):
    shape: str
    opened: facts.Opened
    totals: _Totals
    groups: list[list[int]]
    counts: dict[facts.Status, int]
    holders: dict[str, int]


_SHAPE = repr([_FOLD, *(kind.__struct_fields__ for kind in (TrialState, Checkpoint, Curve, Trend))])


class SnapshotWriter:
    """Follows a ledger, and now and then gives the parts that have changed, by number."""

    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self._taken_at = sweep_state.size
        self._interval = 0
        self._changed: set[int] = set()
        self.start_over()

    def after(self, commit: Iterable[facts.Fact]) -> dict[int, bytes]:
        """The ledger must hold that commit, and nothing later."""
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
        """The next parts will be all of them."""
        self._changed.update(range(1, len(self._sweep_state.trials) + 1, _BLOCK))


def _head_of(sweep_state: SweepState) -> _Head:
    totals = _Totals(*(getattr(sweep_state, name) for name in _Totals.__struct_fields__))
    groups = [list(getattr(sweep_state, name)) for name in _GROUPS]
    return _Head(
        _SHAPE, sweep_state.opened, totals, groups, sweep_state.counts, sweep_state.holders
    )


def state_from_snapshot(parts: Sequence[bytes]) -> SweepState | None:
    """None unless the parts are whole, and of this release's making."""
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
