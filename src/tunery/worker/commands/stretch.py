"""One run of the program, watched until it exits or has to be ended.

An attempt is one stretch, unless the command takes `{trial.until}`: then it is one for each grant.
"""

import math
import selectors
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunery.model.values import Metrics, Step
from tunery.protocol.channel import Channel
from tunery.protocol.local import FromWorker
from tunery.protocol.messages import Finished, Progress
from tunery.worker.commands.guests import Guests
from tunery.worker.commands.program import Program
from tunery.worker.commands.readings import Reading, Readings
from tunery.worker.commands.self_saved import SelfSaved
from tunery.worker.link import Link
from tunery.worker.signals import SignalPipe, death_by

_TICK = 0.1
_TERMINATION_GRACE = 4.0
_WARNINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass
class Stretch:
    link: Link
    readings: Readings
    guests: Guests
    self_saved: SelfSaved | None
    step: Step
    until: Step | None
    """The step at which the program was told to exit."""
    reads_output: bool

    def __post_init__(self) -> None:
        self.scored = False
        self._last_objective: Metrics = {}
        self._held: Reading | None = None
        self._overruns = 0
        self._halted_at: Step | None = None
        self._verdict: Finished | None = None
        """How the stretch ended, where the program's exit status doesn't tell."""
        self._give_up_at = math.inf
        self._selector = selectors.PollSelector()

    def run(self, argv: list[str], env: dict[str, str]) -> Finished:
        with (
            closing(SignalPipe(signal.SIGCHLD, *_WARNINGS)) as self._signals,
            closing(Program(argv, env)) as self._program,
        ):
            self._watch()
            if self._program.has_exited:
                self._read_the_rest()
            finished = self._verdict or self._program.outcome()
        if finished.kind == "returned":
            self._complete()
        return finished

    def _watch(self) -> None:
        self._listen(self._signals, self._on_signals)
        self._listen(self.link.channel, self.link.take_orders)
        self._listen(self.guests.door, self._on_guest)
        for stream in (self._program.stdout, self._program.stderr):
            self._listen(stream, partial(self._on_output, stream))
        while not self._program.has_exited and time.monotonic() < self._give_up_at:
            for key, _ in self._selector.select(_TICK):
                key.data()
            if self.readings.follows_files:
                self._take(self.readings.from_files())
            if self.self_saved:
                self.self_saved.look(urgently=self.link.halt is not None or self.link.save_asked)
            if self.link.halt and not self._may_leave_by_itself():
                self._end(Finished("halted"))

    def _read_the_rest(self) -> None:
        self._on_signals()
        while self._has_callers():
            self._on_guest()
        for channel in self.guests.channels:
            while self._on_news(channel):
                pass
        for stream, data in self._program.drain():
            self._take(self.readings.from_output(stream, data))
        self._take(self.readings.rest())

    def _has_callers(self) -> bool:
        return any(key.fileobj is self.guests.door for key, _ in self._selector.select(0))

    def _complete(self) -> None:
        """A program that was told where to stop, and exits cleanly, has got there."""
        if self.until is not None and self.scored and self.step < self.until:
            metrics, self._held = self._held[1] if self._held else self._last_objective, None
            self._report(self.until, metrics)
        if self.self_saved:
            self.self_saved.take_last()

    # Events

    def _listen(self, source: Any, handler: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _on_signals(self) -> None:
        # The program had the signal too. Whatever its exit status, it was cut short.
        for number in self._signals.take():
            if number in _WARNINGS:
                self._verdict = self._verdict or death_by(number)

    def _on_output(self, stream: int) -> None:
        data = self._program.read(stream)
        if data == b"":
            self._selector.unregister(stream)
        elif data and self.reads_output:
            self._take(self.readings.from_output(stream, data))

    def _on_guest(self) -> None:
        channel = self.guests.admit()
        self._listen(channel, partial(self._on_news, channel))

    def _on_news(self, channel: Channel[FromWorker]) -> bool:
        if channel.ended:
            return False
        had_any = channel.fill()
        if channel.ended:
            self._selector.unregister(channel)
        for news in self.guests.news(channel):
            if isinstance(news, Finished):
                self._verdict = self._verdict or news
                continue
            if isinstance(news, Progress):
                self.reads_output, self.step, self.scored = False, news.step, True
                news.resumable |= self._is_resumable
            self.link.send(news)
        return had_any

    # Steps

    def _take(self, readings: Iterable[Reading]) -> None:
        metric = self.link.rules.metric
        for step, metrics in readings:
            if self._verdict or not self.reads_output:
                return
            if metric is not None and metric not in metrics:
                self.link.send(Progress(self.step, metrics, self._is_resumable))
            elif self.scored and self._is_past_end(step):
                self._overrun({name: metrics[name] for name in metrics if name != metric})
            elif self.until is not None and step < self.until and not self.scored:
                # If this line stays the only one, it is the result at `until`.
                self.scored, self._held = True, (step, metrics)
            else:
                self._report(step, metrics)

    def _is_past_end(self, step: Step) -> bool:
        end = self.until or self.link.rules.max_steps
        return end is not None and step > self.step >= end

    def _overrun(self, others: Metrics) -> None:
        """One more line is most likely a summary, with the model still to be saved. Two are not."""
        self._overruns += 1
        if self._overruns > 1 and self.until is None:
            self._end(Finished("returned"))
        elif others and self.link.rules.metric:
            self.link.send(Progress(self.step, others, self._is_resumable))

    def _report(self, step: Step, metrics: Metrics) -> None:
        if held := self._held:
            self._held = None
            self._report(*held)
        self.step, self.scored = step, True
        if metric := self.link.rules.metric:
            self._last_objective = {metric: metrics[metric]} if metric in metrics else {}
        if self.self_saved:
            self.self_saved.saw_step(step)
        self.link.send(Progress(step, metrics, self._is_resumable))
        self.link.await_grant(step)
        if self.link.halt and not self._may_leave_by_itself():
            self._end(Finished("halted"))

    # Ending

    @property
    def _is_resumable(self) -> bool:
        return self.until is not None or self.self_saved is not None

    def _may_leave_by_itself(self) -> bool:
        """Whether an order to halt is best left to the program, for now."""
        assert self.link.halt is not None
        if self.until is not None:
            return self.link.halt.save and self.step >= self.until
        if self.guests.reporter:
            return True
        if self.self_saved is None or not self.link.halt.save:
            return False
        # Wait for this step's checkpoint, though not past the next step.
        self._halted_at = self.step if self._halted_at is None else self._halted_at
        saved = self.self_saved.step
        return self.step == self._halted_at and (saved is None or saved < self.step)

    def _end(self, verdict: Finished) -> None:
        if self._give_up_at == math.inf:
            self._verdict = self._verdict or verdict
            self._give_up_at = time.monotonic() + _TERMINATION_GRACE
            self._program.terminate()
