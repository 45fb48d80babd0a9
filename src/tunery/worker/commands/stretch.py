"""One run of the program, watched until it exits or has to be ended.

An attempt is one stretch, unless the command takes `{trial.until}`: then it is one for each grant.
"""

import math
import signal
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from tunery.model.values import Step
from tunery.protocol.channel import Channel
from tunery.protocol.local import FromWorker
from tunery.protocol.messages import Finished, Halt, Progress
from tunery.protocol.poller import Poller
from tunery.worker.commands.capture import Capture
from tunery.worker.commands.evaluations import AmbiguousObjectiveError, OutputError
from tunery.worker.commands.guests import Guests
from tunery.worker.commands.numbering import Report
from tunery.worker.commands.program import Program
from tunery.worker.commands.readings import Readings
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
        self._evaluated_at = -math.inf
        self._has_skipped = False
        """It has passed over evaluations that came after the trial was ended."""

    def run(self, argv: list[str], env: dict[str, str], cwd: Path | None = None) -> Finished:
        with (
            closing(SignalPipe(signal.SIGCHLD, *_WARNINGS)) as self._signals,
            closing(Program(argv, env, cwd)) as self._program,
        ):
            self._watch()
            self._read_the_rest()
            finished = self._verdict or self._program.outcome(self._unfinished_since)
        self._reporter.finish(finished.kind == "returned" and not self.was_cut_short)
        if finished.kind == "returned":
            is_whole = self._has_ended_by_itself and not self._has_skipped
            is_midway = self._reporter.until and not self._link.is_last(self._reporter.step)
            finished.by_itself = is_whole and not (is_midway or self._guests.have_reported)
        if self._self_saved:
            has_succeeded = self._program.has_succeeded and finished.kind != "failed"
            self._note_final_halt()
            self._self_saved.take_last(has_succeeded, self.was_cut_short)
        return finished

    @property
    def _unfinished_since(self) -> float | None:
        """When the last evaluation came, unless the program has reached its end."""
        reporter = self._reporter
        is_done = reporter.is_at_until or self._link.is_last(reporter.step)
        return None if is_done else self._evaluated_at

    @property
    def _has_ended_by_itself(self) -> bool:
        return self._program.has_succeeded and not self.was_cut_short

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
                self._note_final_halt()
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
        self._take(self._readings.rest(self._has_ended_by_itself))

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
            self._take([[Report(report.step, report.metrics)]])

    def _take(self, rows: Iterable[list[Report]]) -> None:
        """Send the reports of rows that were read together. Only the last can end the trial."""
        batch: list[list[Report]] = []
        try:
            batch.extend(rows)
        except OutputError as error:
            self._readings.stop()
            is_fatal = isinstance(error, AmbiguousObjectiveError)
            self._end(Finished("failed", str(error), is_fatal=is_fatal))
        scoring = [reports for reports in batch if any(report.place for report in reports)]
        has_ended = bool(batch) and self._has_ended_by_itself and self._reporter.until is None
        for reports in batch:
            is_late = has_ended or (bool(scoring) and reports is not scoring[-1])
            for report in reports:
                self._take_one(report, is_late)
        if batch:
            self._end_if_due()

    def _take_one(self, report: Report, is_late: bool) -> None:
        self._evaluated_at = report.seen_at or self._evaluated_at
        halt = self._link.halt
        if halt and halt.step is not None and (self._has_skipped or not self._has_ended_by_itself):
            self._has_skipped |= report.place is not None
            report.is_past_end = True
            if self._self_saved and report.place:
                self._self_saved.saw(report)
        # After a signal, steps matter only to a checkpoint that the script may still save.
        elif not self.was_cut_short or self._self_saved:
            self._reporter.take(report, is_late)

    def _note_final_halt(self) -> None:
        """Keep a state from after the trial's last step from becoming its checkpoint."""
        halt = self._link.halt
        if self._self_saved and halt and halt.step is not None and not self._has_ended_by_itself:
            self._self_saved.last_wanted = halt.step

    # Ending

    def _end_if_due(self) -> None:
        if self.was_cut_short:
            return
        if self._has_ended_by_itself and not self._has_skipped:
            return  # It is too late to stop it, and its rows may be still on their way.
        if len(self._reporter.surplus) > 1:
            # One step past `max_steps` is let go, since the model may be still to be saved.
            self._program.remark(f"ended at step {self._reporter.step:g}, which is max_steps")
            self._end(Finished("returned"))
        elif self._link.halt and not self._is_worth_waiting(self._link.halt):
            self._end(Finished("halted"))

    def _is_worth_waiting(self, halt: Halt) -> bool:
        """Whether the program, if it is left alone, is about to save or to exit."""
        step = self._reporter.step
        if self._guests.are_in_charge:
            return self._guests.have_reported
        if halt.step is None and self._link.is_last(step):
            return True
        if not halt.save or self._has_skipped:
            return False
        if self._reporter.until is not None:
            return self._reporter.is_at_until
        if self._halted_at is None:
            self._halted_at = step
        # For this step's checkpoint, though not past the next step.
        return step == self._halted_at and bool(self._self_saved and self._self_saved.lacks(step))

    def _end(self, verdict: Finished) -> None:
        self._conclude(verdict)
        if not (self.was_cut_short or self._has_ended_by_itself):
            self.was_cut_short = True
            self._wait_at_most(_TERMINATION_GRACE)
            self._program.terminate()

    def _conclude(self, verdict: Finished) -> None:
        self._verdict = self._verdict or verdict
