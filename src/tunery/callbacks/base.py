"""`tn.Callback`: the base class that lists the events of a sweep."""

from typing import Any

from tunery.results.sweep import Sweep
from tunery.results.trial import Trial


class Callback:
    """The base class for objects that react to a sweep's events.

    Override the methods that you need, and pass an instance in the `callbacks` option. Inheriting
    is optional: any object with some of these methods works.

    The methods are called in order, in one separate thread, after each event is on disk. Their
    arguments show the state at the time of the event. Trials never wait for a callback, but
    `tn.run` returns only after all events are delivered. If a callback raises, Tunery shows its
    first error and the sweep continues.

    Example:
        ```python
        import tunery as tn

        class PrintScores(tn.Callback):
            def on_trial_end(self, trial):
                print(trial.id, trial.status, trial.score)

        space = {"x": tn.Float(-1, 1)}
        tn.run(lambda c: c["x"] ** 2, space, minimize="loss", trials=4, callbacks=PrintScores())
        ```
    """

    def on_sweep_start(self, sweep: Sweep) -> None:
        """Handle the start of a run. This is the first call, in a resumed sweep too.

        Args:
            sweep: A read-only view of the sweep. You may keep it: it advances with the events.
        """

    def on_trial_start(self, trial: Trial) -> None:
        """Handle a trial's start, before its other events in this run.

        This is not called again after a pause or a retry.

        Args:
            trial: The trial that has started.
        """

    def on_trial_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        """Handle one report of a trial.

        Args:
            trial: The trial that reported. `trial.step` is the report's step.
            metrics: The metrics of this report alone.
        """

    def on_trial_end(self, trial: Trial) -> None:
        """Handle a trial's end. This is called once for each `on_trial_start`.

        Args:
            trial: The trial. If the sweep was interrupted, its status may be `paused` or `pending`.
        """

    def on_sweep_end(self, sweep: Sweep) -> None:
        """Handle the end of a run. This is the last call, whatever ended the run.

        Args:
            sweep: A read-only view of the sweep. `sweep.reason` says why it ended.
        """
