"""Progress in a Jupyter notebook: one output, which is replaced as the sweep goes on."""

import time

from IPython.display import DisplayHandle

from tunery.display.markup import line, progress_bar, sweep_html
from tunery.display.tracker import Tracker
from tunery.engine.sweep_state import SweepState

_INTERVAL = 0.5
_PATIENCE = 20
"""The controller waits while its ledger is read, so that gets at most one part in so many."""
_MOST_REMARKS = 8


class NotebookProgress:
    def __init__(self, tracker: Tracker, place: str) -> None:
        self._tracker = tracker
        self._place = place
        self._handle = DisplayHandle()
        self._publish = self._handle.display
        self._due = 0.0
        self._fresh: dict[str, str] | None = None

    def read(self, sweep_state: SweepState, now: float, is_last: bool) -> None:
        if (began := time.monotonic()) < self._due and not is_last:
            return
        frame = self._tracker.frame(sweep_state, now)
        remarks = "".join(map(line, frame.remarks[:_MOST_REMARKS]))
        progress = "" if is_last else progress_bar(frame.share, frame.caption) + remarks
        self._fresh = {
            "text/html": sweep_html(sweep_state, self._place, not is_last, progress),
            "text/plain": f"{frame.title}\n{frame.tally}",
        }
        self._due = began + max(_INTERVAL, _PATIENCE * (time.monotonic() - began))

    def draw(self) -> None:
        if self._fresh:
            self._publish(self._fresh, raw=True)
            self._publish, self._fresh = self._handle.update, None
