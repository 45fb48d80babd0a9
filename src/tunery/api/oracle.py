"""`tn.Oracle`: ask and tell, for people who run trials themselves."""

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


class Oracle:
    """A sweep whose trials you run: `ask` for a config, and `tell` its result.

    Each call is on the disk when it returns, and an Oracle on the same `path` goes on from there.
    Any thread may call it. A call that raises `TuneryError` for bad input has changed nothing.

    Args:
        space: As for `tn.run`.
        options: As for `tn.run`, without those about processes and checkpoints. Any number of
            trials may be out at once, unless `workers` is given.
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
        self._calls = CheckedAskTell(self._service.call, parsed.objectives)
        # When it is dropped, or else when the program exits.
        weakref.finalize(self, self._service.close)
        if plan.warning:
            _notify(plan.warning)

    @property
    def sweep(self) -> Sweep:
        """The results so far. It stays current, and can still be read after `close`."""
        return self._sweep

    def ask(self, tuner_id: str | int | None = None) -> Trial | None:
        """A trial to run. One `tuner_id` gets the same trial until that has ended.

        None means that there is none to give now. If `sweep.reason` is None too, trials are still
        out, and their ends may free a worker or lead to a retry. Otherwise the sweep is over.

        Raises:
            TuneryError: The sweep gave up, as after `abort_after` failures.
        """
        trial_id = self._calls.ask(tuner_id)
        with self._source.reading() as sweep_state:
            if sweep_state.closed and sweep_state.closed.ending in ("aborted", "refused"):
                raise_if_failed(self._source)
            return (
                trial_from_state(sweep_state.trial(trial_id), sweep_state, self._source)
                if trial_id
                else None
            )

    def report(self, id: int, metrics: Result, step: float | None = None) -> bool:
        """Records a step, and says whether to go on. After False, the trial has ended.

        Without `step`, each report that holds the objective is the next one.
        """
        return self._calls.report(id, metrics, step)

    def tell(self, id: int, metrics: Result | None = None) -> None:
        """Completes a trial with its objective or a dict of metrics, or else with its reports.

        For a trial that `report` has ended, this does nothing.
        """
        self._calls.tell(id, metrics)

    def fail(self, id: int, reason: str | BaseException) -> None:
        """Ends a trial as failed. While it has `retries` left, it is handed out again."""
        self._calls.fail(id, reason)

    def close(self) -> None:
        """Frees the folder. Trials that are out can be told to the next Oracle on its `path`."""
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
