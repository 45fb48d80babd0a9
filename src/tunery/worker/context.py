"""The public types that code in a trial meets."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tunery.worker.session import Session
    from tunery.worker.spans import SpanRecorder


class TrialExit(SystemExit):
    """Ends a trial that was paused or stopped. `tn.report` and `tn.stop` raise it.

    It is no `Exception`, so `except Exception` lets it through and `finally` blocks run.
    """


class TrialContext:
    """The running trial, as `tn.trial()` gives it. Outside a sweep its values are neutral."""

    def __init__(self, session: "Session | None") -> None:
        self._session = session

    @property
    def id(self) -> int:
        return self._session.start.trial if self._session else 0

    @property
    def step(self) -> int | float:
        """The step in progress inside `tn.steps()`, and elsewhere the last one reported."""
        return self._session.current_step if self._session else 0

    @property
    def seed(self) -> int:
        """The same in every attempt of the trial."""
        return self._session.start.seed if self._session else 0

    @property
    def dir(self) -> Path:
        """A folder of the trial's own, made when it is first asked for."""
        return self._session.make_work_folder() if self._session else Path.cwd()

    @property
    def checkpoint(self) -> Path | None:
        """The folder that `save=` wrote, if the trial is resuming. Treat it as read-only."""
        return self._session.use_checkpoint() if self._session else None

    @property
    def changed(self) -> dict[str, Any]:
        """The parameters, by dotted name, that differ from those of the checkpoint's trial."""
        return dict(self._session.start.changed) if self._session else {}

    @property
    def rank(self) -> int:
        """Which of the trial's replicas this is, from 0. Only rank 0's reports count."""
        return self._session.start.rank if self._session else 0

    @property
    def replicas(self) -> int:
        """How many there are in this attempt. An elastic trial's next may have more or fewer."""
        return len(self._session.start.seats) if self._session else 1

    def __repr__(self) -> str:
        return f"TrialContext(id={self.id}, step={self.step})"


controller_recorders: "list[SpanRecorder]" = []
"""One for each sweep that is live in this process."""


class Span:
    """Times the block of a `with`. An exception marks the span, and passes through."""

    def __init__(
        self, name: str, attributes: Mapping[str, Any], recorders: "Sequence[SpanRecorder]"
    ) -> None:
        self._recorders = recorders
        self._name = name
        self._attributes: dict[str, Any] = {}
        self._start = 0.0
        self._add(attributes)

    def set_attribute(self, name: str, value: Any) -> None:
        """Attaches a JSON value, such as a result that is known only inside the block."""
        self._add({str(name): value})

    def __enter__(self) -> Self:
        self._start = time.monotonic()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        end = time.monotonic()
        failure = None if isinstance(error, TrialExit | GeneratorExit) else error
        for recorder in self._recorders:
            recorder.record(self._name, self._start, end, self._attributes, failure)

    def _add(self, attributes: Mapping[str, Any]) -> None:
        """Bad input is refused here, so that leaving the block never hides the block's error."""
        if self._recorders:
            self._attributes = self._recorders[0].merge_attributes(
                self._name, self._attributes, attributes
            )
