"""One run of the program, watched until it exits or has to be ended.

An attempt is one stretch, unless the command takes `{trial.until}`: then it is one for each grant.
"""

import math
import signal
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from tunery.model.values import Step
from tunery.protocol.channel import Channel
from tunery.protocol.local import FromWorker
from tunery.protocol.messages import Finished, Halt, Progress
from tunery.protocol.poller import Poller
from tunery.worker.commands.capture import Capture
from tunery.worker.commands.guests import Guests
from tunery.worker.commands.program import Program
from tunery.worker.commands.readings import Reading, Readings
from tunery.worker.commands.reporter import Reporter
from tunery.worker.commands.self_saved import SelfSaved
from tunery.worker.link import Link
from tunery.worker.signals import SignalPipe, death_by

_TICK = 0.1
_TERMINATION_GRACE = 4.0
_LINGER = 1.0
"""Seconds for the children of a program that has exited, such as `tee`, to finish writing."""
_WARNINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SAVES_TWO_WAYS = (
    "it gives tn.report something to save, and the command takes {trial.load} too. Keep one of them"
)


class Stretch:
    def __init__(
        self,
        link: Link,
        reporter: Reporter,
        readings: Readings,
        guests: Guests,
        self_saved: SelfSaved | None,
        capture: Capture | None,
    ) -> None:
        self.was_cut_short = False
        """The program was signalled, by us or from outside, so its exit status means little."""

        self._link = link
        self._reporter = reporter
        self._readings = readings
        self._guests = guests
        self._self_saved = self_saved
        self._capture = capture
        self._poller = Poller()
        self._verdict: Finished | None = None
        """How the stretch ended, where the exit status doesn't tell. The first one stands."""
        self._halted_at: Step | None = None
        self._deadline = math.inf

    def run(self, argv: list[str], env: dict[str, str]) -> Finished:
        with (
            closing(SignalPipe(signal.SIGCHLD, *_WARNINGS)) as self._signals,
            closing(Program(argv, env)) as self._program,
        ):
            self._watch()
            self._read_the_rest()
            finished = self._verdict or self._program.outcome()
        if finished.kind == "returned" and not self.was_cut_short:
            self._reporter.arrive()
        if self._self_saved and not self._has_overrun:
            self._self_saved.take_last(self._program.has_succeeded, self.was_cut_short)
        return finished

    # Watching

    def _watch(self) -> None:
        self._poller.listen(self._signals.fileno(), self._on_signals)
        self._poller.listen(self._link.channel.fileno(), self._link.take_orders)
        self._poller.listen(self._guests.door.fileno(), self._on_guest)
        if self._capture:
            self._poller.listen(self._capture.door.fileno(), partial(self._on_log, self._capture))
        for stream in self._program.streams:
            self._poller.listen(stream, partial(self._on_output, stream))
        while not self._is_over():
            self._poller.dispatch(_TICK)
            self._take(self._readings.from_files())
            if self._self_saved:
                self._self_saved.look()
            self._end_if_due()

    def _is_over(self) -> bool:
        if self._program.has_exited:
            if not self._program.streams:
                return True
            # A signal ends a wrapper script at once, while its children may be saving.
            self._wait_at_most(_TERMINATION_GRACE if self.was_cut_short else _LINGER)
        return time.monotonic() >= self._deadline

    def _wait_at_most(self, seconds: float) -> None:
        if self._deadline == math.inf:
            self._deadline = time.monotonic() + seconds

    def _read_the_rest(self) -> None:
        self._on_signals()
        while self._guests.has_caller:
            self._on_guest()
        for channel in self._guests.channels:
            while self._on_news(channel):
                pass
        for stream, data in self._program.drain():
            self._take(self._readings.from_output(stream, data))
        self._take(self._readings.rest())

    # Events

    def _on_signals(self) -> None:
        for number in self._signals.take():
            if number in _WARNINGS:  # They go to the whole group, so the program had it too.
                self._conclude(death_by(number))
                self.was_cut_short = True

    def _on_output(self, stream: int) -> None:
        if data := self._program.read(stream):
            self._take(self._readings.from_output(stream, data))
        elif stream not in self._program.streams:
            self._poller.ignore(stream)

    def _on_log(self, capture: Capture) -> None:
        with capture.hearing() as logged:
            if logged:
                self._take(self._readings.from_capture(logged))

    def _on_guest(self) -> None:
        channel = self._guests.admit()
        self._poller.listen(channel.fileno(), partial(self._on_news, channel))

    def _on_news(self, channel: Channel[FromWorker]) -> bool:
        """Says whether there was any."""
        if channel.ended:
            return False
        had_any = channel.fill()
        if channel.ended:
            self._poller.ignore(channel.fileno())
        for news in self._guests.news(channel):
            if isinstance(news, Finished):
                self._conclude(news)
            elif isinstance(news, Progress):
                self._on_guest_report(news)
            else:
                self._link.send(news)
        return had_any

    def _on_guest_report(self, report: Progress) -> None:
        self._readings.stop()  # What the script prints as well would count twice.
        if not report.metrics and not report.resumable:
            return  # It only says that reports will follow.
        if self._guests.are_in_charge:
            self._link.send(report)
        elif report.resumable:
            self._end(Finished("failed", _SAVES_TWO_WAYS))
        else:
            self._take([(report.step, report.metrics)])

    def _take(self, readings: Iterable[Reading]) -> None:
        for step, metrics in readings:
            # After a signal, steps matter only to a checkpoint that the script may still save.
            if not self.was_cut_short or (self._self_saved and not self._has_overrun):
                self._reporter.take(step, metrics)
                self._end_if_due()

    # Ending

    def _end_if_due(self) -> None:
        if self.was_cut_short:
            return
        if self._has_overrun:
            self._program.remark(f"ended at step {self._reporter.step:g}, which is max_steps")
            self._end(Finished("returned"))
        elif self._link.halt and not self._is_worth_waiting(self._link.halt):
            self._end(Finished("halted"))

    @property
    def _has_overrun(self) -> bool:
        """One result past `max_steps` is likely a summary, with the model still to be saved."""
        reporter = self._reporter
        return reporter.until is None and reporter.surplus > 1 and self._readings.counts_steps

    def _is_worth_waiting(self, halt: Halt) -> bool:
        """Whether the program, if it is left alone, is about to save or to exit."""
        step, until = self._reporter.step, self._reporter.until
        if self._guests.are_in_charge:
            return self._guests.have_reported
        if not halt.save:
            return False
        if until is not None:
            return step >= until
        if self._halted_at is None:
            self._halted_at = step
        # For this step's checkpoint, though not past the next step.
        return step == self._halted_at and bool(self._self_saved and self._self_saved.lacks(step))

    def _end(self, verdict: Finished) -> None:
        self._conclude(verdict)
        if not self.was_cut_short:
            self.was_cut_short = True
            self._wait_at_most(_TERMINATION_GRACE)
            self._program.terminate()

    def _conclude(self, verdict: Finished) -> None:
        self._verdict = self._verdict or verdict
