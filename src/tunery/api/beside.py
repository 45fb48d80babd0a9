"""Gives a live sweep the spans of the process that runs it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tunery.controller.loop import Controller
from tunery.model.secrets import Redactor, secrets_in
from tunery.transport.messages import TimedSpan
from tunery.worker import context
from tunery.worker.spans import SpanRecorder


@contextmanager
def recording_spans(controller: Controller, secrets: set[str]) -> Iterator[None]:
    hide = Redactor(secrets_in(os.environ) | secrets).value
    origin = controller.now - time.monotonic()

    def send(timed: TimedSpan) -> None:
        controller.submit(lambda: controller.place(timed.redacted(hide), origin))

    context.controller_recorders.append(recorder := SpanRecorder(send))
    try:
        yield
    finally:
        context.controller_recorders.remove(recorder)
