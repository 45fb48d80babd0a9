"""`TrialExit` and `Span`: two classes that training code meets through the in-trial calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tunery.worker.spans import SpanRecorder

controller_recorders: "list[SpanRecorder]" = []
"""The span recorder of each sweep that is live in this process."""
simulated_suggest: ContextVar[Callable[[str, Any], Any] | None] = ContextVar(
    "simulated_suggest", default=None
)
"""Answers `tn.suggest` while a simulation runs a trial's curve."""


class TrialExit(SystemExit):
    """The exception that ends a paused or stopped trial. `tn.report` and `tn.stop` raise it.

    It is not an `Exception`, so `except Exception` lets it through. `finally` blocks still run.

    Example:
        ```python
        try:
            for epoch in tn.steps(10):
                tn.report({"loss": 1 / epoch})
        except tn.TrialExit:
            print("The trial was paused or stopped.")
            raise
        ```
    """


class Span:
    """A context manager that times its block for the timeline. `tn.span` returns one.

    An exception in the block is recorded on the span, and then passes through.

    Example:
        ```python
        with tn.span("evaluate") as span:
            span.set_attribute("accuracy", 0.9)
        ```
    """

    def __init__(
        self, name: str, attributes: Mapping[str, Any], recorders: "Sequence[SpanRecorder]"
    ) -> None:
        self._recorders = recorders
        self._name = name
        self._attributes: dict[str, Any] = {}
        self._start = 0.0
        self._add(attributes)

    def set_attribute(self, name: str, value: Any) -> None:
        """Attach a value to the span, such as a result that is known only inside the block.

        Args:
            name: The attribute's name.
            value: A JSON value.
        """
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
        """Check and add attributes now, so that `__exit__` never hides the block's own error."""
        if self._recorders:
            self._attributes = self._recorders[0].merge_attributes(
                self._name, self._attributes, attributes
            )
