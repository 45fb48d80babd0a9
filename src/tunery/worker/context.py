"""`TrialExit` and `Span`, which code in a trial meets."""

import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tunery.worker.spans import SpanRecorder


class TrialExit(SystemExit):
    """Ends a trial that was paused or stopped. `tn.report` and `tn.stop` raise it.

    It is no `Exception`, so `except Exception` lets it through and `finally` blocks run.
    """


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
