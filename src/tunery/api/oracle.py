"""`tn.Oracle`: ask and tell, for users who run trials themselves.

This is only the public class. The rules of each call are in runtime/ask_tell.py.
"""

import os
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsFloat, Unpack

from tunery.model.errors import InputError
from tunery.model.launched_job import launched_job_in
from tunery.results.opening import absolute_folder
from tunery.results.status import raise_if_failed
from tunery.results.sweep import ReadOnlyControl, Sweep
from tunery.results.trial import SweepSource, Trial, trial_from_state
from tunery.runtime import ask_tell
from tunery.runtime.ask_tell import CheckedAskTell
from tunery.runtime.oracle_sweep import OracleSweep
from tunery.runtime.plan import Plan
from tunery.runtime.start import dated_path

if TYPE_CHECKING:
    from tunery.api.options import SweepOptions
    from tunery.runtime.shared_oracle import SharedOracle

Result = Mapping[str, Any] | SupportsFloat | Sequence[SupportsFloat]
"""A trial's result: a dict of metrics, the objective's value, or one value for each objective."""


class Oracle:
    """A sweep whose trials you run yourself: `ask` for a config, and `tell` its result.

    Use it to run trials in a lab, on your own queue, or in another framework's loop. Tunery chooses
    the configs, says when to stop early, and keeps the results.

    Each call is on disk when it returns, and a new Oracle on the same `path` resumes from there.
    Any thread may call an Oracle, but only in the process that created it. A call that raises
    `TuneryError` for bad input has changed nothing.

    Args:
        space: The parameters by name, as for `tn.run`.
        **options: The sweep's options, as for `tn.run`. `workers` limits how many trials may be
            outstanding (handed out and not yet ended). By default there is no limit. Options about
            processes and checkpoints are refused, and so are schedulers that pause trials.

    Raises:
        TuneryError: The input is wrong, or another process is using `path`.

    Example:
        ```python
        import tunery as tn

        space = {"x": tn.Float(-10, 10)}
        with tn.Oracle(space, minimize="loss", trials=10, path="runs/asked") as oracle:
            while trial := oracle.ask():
                oracle.tell(trial.id, (trial.config["x"] - 2) ** 2)
        print(oracle.sweep.best.config)
        ```
    """

    def __init__(self, space: Mapping[str, Any], **options: "Unpack[SweepOptions]") -> None:
        parsed = ask_tell.options_from(options)
        self._source: SweepSource
        self._service: OracleSweep | SharedOracle
        if launched_job := launched_job_in(os.environ):
            from tunery.runtime import shared_oracle

            shared = self._service = shared_oracle.SharedOracle(
                launched_job, space, parsed, _notify
            )
            plan, self._source = shared.plan, shared.source
            is_chief = shared.is_chief
        else:
            plan = Plan(space, parsed, Path.cwd())
            folder = absolute_folder(parsed.path or dated_path("oracle"))
            self._source = self._service = OracleSweep(plan, folder, _notify)
            is_chief = True
        self._sweep = Sweep(self._source, _OracleControl(self._source), is_chief)
        self._ask_tell = CheckedAskTell(self._service.call, parsed.objectives)
        # Close when the Oracle is garbage collected, or else when the program exits.
        weakref.finalize(self, self._service.close)
        if plan.warning:
            _notify(plan.warning)

    @property
    def sweep(self) -> Sweep:
        """The results so far. They stay up to date, and can still be read after `close`."""
        return self._sweep

    def ask(self, tuner_id: str | int | None = None) -> Trial | None:
        """Return the next trial to run. This never waits for other trials.

        Args:
            tuner_id: A name or a whole number that identifies who is asking. The same id gets the
                same trial until that trial has ended, even after a restart.

        Returns:
            The trial, with its `id` and `config`, or None if there is none to hand out now. If
            `sweep.reason` is None too, ask again later: an outstanding trial may yet free a worker
            or need a retry. Otherwise the sweep is over.

        Raises:
            TuneryError: The sweep gave up, as it does after `abort_after` failures.
        """
        trial_id = self._ask_tell.ask(tuner_id)
        with self._source.reading() as sweep_state:
            if sweep_state.closed and sweep_state.closed.ending in ("aborted", "refused"):
                raise_if_failed(self._source)
            return (
                trial_from_state(sweep_state.trial(trial_id), sweep_state, self._source)
                if trial_id
                else None
            )

    def report(self, id: int, metrics: Result, step: float | None = None) -> bool:
        """Record one step of a trial, and say if the trial should continue.

        Args:
            id: The trial's id.
            metrics: A dict of metrics, or the objective's value.
            step: The step's number. By default, each report that holds the objective is the next
                step.

        Returns:
            True if the trial should continue. False if it has ended, so you should stop training.

        Raises:
            TuneryError: The id is unknown, the trial was told already, or the step goes back.
        """
        return self._ask_tell.report(id, metrics, step)

    def tell(self, id: int, metrics: Result | None = None) -> None:
        """Complete a trial. If `report` has already ended it, do nothing.

        Args:
            id: The trial's id.
            metrics: The objective's value, or a dict of metrics. Leave it out to score the trial by
                its reports.

        Raises:
            TuneryError: The id is unknown, the trial was told already, or an objective is missing.
        """
        self._ask_tell.tell(id, metrics)

    def fail(self, id: int, reason: str | BaseException) -> None:
        """End a trial as failed. If it has `retries` left, `ask` hands it out again.

        Args:
            id: The trial's id.
            reason: A sentence, or the exception that the trial raised.
        """
        self._ask_tell.fail(id, reason)

    def close(self) -> None:
        """Release the sweep's folder. Leaving a `with` block does the same.

        You can tell the results of outstanding trials to the next Oracle on the same `path`.
        """
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._sweep).replace("Sweep", "Oracle", 1)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "an Oracle can't be copied or sent to another process. Send `trial.config`, and tell "
            "the result from here."
        )


class _OracleControl(ReadOnlyControl):
    """The control of an Oracle's sweep, which can be waited for but not steered."""

    def __init__(self, source: SweepSource) -> None:
        super().__init__(
            source, "an Oracle's sweep is read-only. Use its `ask`, `fail` and `close`."
        )

    def wait(self) -> None:
        """Block while other threads, or callers of the REST API, ask and tell."""
        sweep = Sweep(self._source)
        while sweep.reason is None:
            time.sleep(0.1)
        raise_if_failed(self._source)


def _notify(notice: str) -> None:
    print(notice, file=sys.stderr)
