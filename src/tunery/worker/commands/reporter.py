"""Sends the steps of one run of a program to the controller.

A command that takes `{trial.until}` runs several times in one attempt. The steps of each run are
kept within the step at which it was told to exit.
"""

import math
from collections.abc import Callable

from msgspec import structs

from tunery.model.values import Metrics, Step
from tunery.transport.messages import Notes, Progress
from tunery.worker.commands.steps import ScriptPosition, StepReport
from tunery.worker.link import Link, plain_value

STEP_NOTE = "tunery.step"
"""The name of the note that tells `tunery check` where the next step was read from."""


class Reporter:
    """Sends the reports of one run of a program. `until` is the step at which it is to exit."""

    def __init__(
        self,
        link: Link,
        start: ScriptPosition,
        until: Step | None,
        resumable: bool,
        best: float | None,
    ) -> None:
        self.best_score = best
        """The best value that has been sent. It is the trial's score under `score: best`."""
        self.position = start
        """The script's position at the last report that was sent."""
        self.until = until
        self.scored = False
        """True once the program has given the objective in this run."""
        self.surplus: list[StepReport] = []
        """The evaluations past `max_steps`, which are not sent."""
        self.on_step: Callable[[StepReport], None] = lambda _: None
        """Called with each evaluation, so that checkpoints can be matched with it."""
        self.has_yet_to_save: Callable[[], bool] = lambda: False
        self.notes_steps = False

        self._link = link
        self._objective = link.rules.metric
        self._resumable = resumable
        self._start = start
        self._names: set[str] = set()
        self._last: StepReport | None = None
        self._held: StepReport | None = None

    @property
    def step(self) -> Step:
        return self.position.step

    @property
    def is_at_until(self) -> bool:
        """True once the program has reached the step at which it is to exit."""
        step = self._held.step if self._held else self.step
        return self.until is not None and step >= self.until

    def take(self, report: StepReport, is_late: bool = False) -> None:
        """Send a report. At a step that the scheduler judges, return only once it has.

        A report is late if the program is known to have gone on from it.
        """
        if self._objective and self._objective not in report.metrics:
            self._add_to_last_step(report.metrics)
        elif report.is_past_end:
            self.surplus.append(report)
            self.on_step(report)
        elif self._would_spoil_best(report):
            self.scored = True
        elif self.until is None:
            self._send(report, is_late)
        else:
            self._take_before_exit(report, self.until)

    def finish(self, has_succeeded: bool) -> None:
        """Send what was held back, once the program has exited."""
        if has_succeeded and len(self.surplus) == 1 and self.surplus[0].may_be_last:
            self.surplus[0].is_past_end = False
            self._send(self.surplus.pop(), is_late=True)
        elif has_succeeded and len(self.surplus) == 1:
            summary = self.surplus[0].metrics
            self._add_to_last_step({k: summary[k] for k in summary.keys() - self._names})
        held, self._held = self._held, None
        if has_succeeded and self.until is not None and self.scored and not self.is_at_until:
            # A program that was told where to stop, and has exited cleanly, has got there.
            last = (
                held
                or self._last
                or StepReport(self.step, {str(self._objective): self.position.value})
            )
            self._send(_at_step(last, self.until))
        elif held:
            self._send(held)

    def _take_before_exit(self, report: StepReport, until: Step) -> None:
        """Hold the result at `until`, since only the exit shows which is the last."""
        held, is_first, self.scored = self._held, not self.scored, True
        if held and held.step < until:
            self._held = None
            self._send(held)
        if report.step >= until:
            self._held = _at_step(report, until)
            self.on_step(self._held)
        elif is_first and report.step > self.step:
            # If this stays the only result, it is the one at `until`.
            self._held = report
        else:
            self._send(report)

    def _would_spoil_best(self, report: StepReport) -> bool:
        """Return True if evaluating again on resuming would undo a checkpoint's best value."""
        rules, before = self._link.rules, self._start.value
        if not rules.keeps_best or before is None or report.step != self._start.step:
            return False
        return not self._beats(report.metrics[str(self._objective)], before)

    def _beats(self, value: float, other: float | None) -> bool:
        return other is None or (value > other if self._link.rules.maximize else value < other)

    def _add_to_last_step(self, metrics: Metrics) -> None:
        if self._held:
            self._held.metrics.update(metrics)
        elif metrics:
            self._link.send(Progress(self.step, metrics, self._resumable))

    def _send(self, report: StepReport, is_late: bool = False) -> None:
        self.position = report.position or structs.replace(self.position, step=report.step)
        self.scored, self._last = True, report
        self._names.update(report.metrics)
        if self._objective:
            value = report.metrics[self._objective]
            self.position = structs.replace(self.position, value=value)
            if math.isfinite(value) and self._beats(value, self.best_score):
                self.best_score = value
        self.on_step(report)
        if self.notes_steps:
            note = {"line": report.line, "untrained": report.untrained_line}
            counted = {**note, "counters": self.position.counters}
            self._link.send(Notes({STEP_NOTE: plain_value(counted, STEP_NOTE)}))
        never_loads = self.has_yet_to_save()
        self._link.send(
            Progress(report.step, report.metrics, self._resumable, never_loads, is_late)
        )
        if is_late:
            self._link.receive_messages()
        else:
            self._link.await_grant(report.step)


def _at_step(report: StepReport, step: Step) -> StepReport:
    """Return a copy of a report at another step."""
    position = report.position and structs.replace(report.position, step=step)
    return StepReport(step, report.metrics, position, report.seen_at, line=report.line)
