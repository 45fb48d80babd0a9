"""What a callback is."""

from typing import Any

from tunery.results.sweep import Sweep
from tunery.results.trial import Trial


class Callback:
    """Is told what has happened in a sweep. Any object with some of these methods will do.

    They are called in order, in a thread of their own, once the event is on the disk. The sweep
    doesn't wait for them, and what they are given shows how things stood at the event.
    """

    def on_sweep_start(self, sweep: Sweep) -> None:
        """First in each run. `sweep` is read-only, and keeps pace with the events."""

    def on_trial_start(self, trial: Trial) -> None:
        """Before all else of this trial in this run. A pause or a retry is no new start."""

    def on_trial_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        """`metrics` are those of this report alone, which is at `trial.step`."""

    def on_trial_end(self, trial: Trial) -> None:
        """Once for each start. In an interrupted sweep the status may be `paused` or `pending`."""

    def on_sweep_end(self, sweep: Sweep) -> None:
        """Last in each run, whatever ended it."""
