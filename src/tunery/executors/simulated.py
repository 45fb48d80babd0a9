"""The simulated executor, which plays attempts from learning curves in virtual time.

It runs in the controller's process, and sends the same messages as real workers do.
"""

import heapq
import math
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from numbers import Real
from typing import Any

from tunery.model import layout
from tunery.model.errors import InputError
from tunery.model.values import Config
from tunery.transport.messages import (
    AttemptSettings,
    Continue,
    ControlMessage,
    Envelope,
    Finished,
    Halt,
    Progress,
    Published,
    Start,
    WorkerMessage,
)
from tunery.worker.context import simulated_suggest
from tunery.worker.drawing import Drawer
from tunery.worker.link import plain_metrics

Curve = Callable[[Config], Iterable[tuple[float, Mapping[str, Any]]]]
"""Given a config, yields the seconds and the metrics of each step."""
Speedup = Callable[[Config, int, int], float]
"""Given a config and its numbers of replicas and nodes, returns how many times faster it runs."""
# A simulated worker yields the seconds that it works for, or None to wait for the controller.
_WorkerGenerator = Generator[float | None, None, Finished]


@dataclass
class _Attempt:
    start: Start
    until: float | None
    generator: _WorkerGenerator = field(init=False)
    drawer: Drawer | None = None
    halt: Halt | None = None
    save_asked: bool = False
    is_waiting: bool = False
    sent: int = 0


class SimulatedExecutor:
    """An executor whose clock jumps from one event to the next.

    It also acts as the checkpoint store, which keeps only the checkpoints' paths.

    Args:
        curve: The learning curves.
        rules: The settings that a real worker would get.
        checkpoints: True if trials can save checkpoints.
        restart: The seconds that an attempt takes to resume or restart.
        speedup: The gain from replicas. If it is None, the speed is proportional to their number.
        takes_seed: True if `curve` takes the trial's seed after the config.
    """

    def __init__(
        self,
        curve: Callable[..., Iterable[tuple[float, Mapping[str, Any]]]],
        rules: AttemptSettings,
        checkpoints: bool,
        restart: float,
        speedup: Speedup | None = None,
        takes_seed: bool = False,
    ) -> None:
        self.saved: set[str] = set()
        self._curve = curve
        self._takes_seed = takes_seed
        self._rules = rules
        self._checkpoints = checkpoints
        self._restart = restart
        self._speedup = speedup
        self._now = 0.0
        self._event_queue: list[tuple[float, int, _Attempt, Finished | None]] = []
        """A heap of (time, tie breaker, attempt, ending). With no ending, the attempt goes on."""
        self._tie_breakers = count()
        self._attempts: dict[int, _Attempt] = {}
        self._outbox: list[Envelope] = []

    def now(self) -> float:
        return self._now

    def start(self, start: Start) -> None:
        attempt = self._attempts[start.trial] = _Attempt(start, start.until)
        attempt.generator = self._run_attempt(attempt)
        self._schedule(0, attempt)
        if (limit := start.time_limit) is not None:
            self._schedule(
                limit, attempt, Finished("failed", "ran past trial_timeout, and was killed")
            )

    def order(self, trial: int, order: ControlMessage) -> None:
        if (attempt := self._attempts.get(trial)) is None:
            return
        if isinstance(order, Continue):
            attempt.until = order.until
            attempt.save_asked |= order.save
        elif isinstance(order, Halt):
            attempt.halt = order
            self._schedule(order.grace, attempt, Finished("halted"))
        if attempt.is_waiting:
            attempt.is_waiting = False
            self._schedule(0, attempt)

    def kill(self, trial: int, after: float = 0) -> None:
        """Kill the trial's attempt in `after` seconds, as a person or a failing machine would."""
        if attempt := self._attempts.get(trial):
            self._schedule(after, attempt, Finished("killed", "killed by SIGKILL"))

    def poll(self, timeout: float | None) -> list[Envelope]:
        end = math.inf if timeout is None else self._now + timeout
        while not self._outbox:
            if not self._event_queue or self._event_queue[0][0] > end:
                assert end < math.inf, "the controller waits for something that will never happen"
                self._now = end
                break
            when, _, attempt, ending = heapq.heappop(self._event_queue)
            if self._attempts.get(attempt.start.trial) is attempt:
                self._now = when
                self._advance(attempt, ending)
        envelopes, self._outbox = self._outbox, []
        return envelopes

    def request_capacity(self, capacity_request: object) -> None:
        pass

    def wake(self) -> None:
        pass

    def close(self) -> None:
        self._attempts.clear()

    def stored(self) -> Iterable[str]:
        return self.saved

    def is_whole(self, path: str, size: int) -> bool:
        return path in self.saved

    def remove(self, path: str) -> None:
        self.saved.discard(path)

    def _schedule(self, delay: float, attempt: _Attempt, ending: Finished | None = None) -> None:
        heapq.heappush(
            self._event_queue, (self._now + delay, next(self._tie_breakers), attempt, ending)
        )

    def _advance(self, attempt: _Attempt, ending: Finished | None) -> None:
        """Run the attempt until it next yields. If `ending` is given, end it with that instead."""
        if ending is None:
            outer = simulated_suggest.set(partial(self._suggest, attempt))
            try:
                seconds = next(attempt.generator)
            except StopIteration as stop:
                ending = stop.value
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                ending = Finished("failed", reason, traceback.format_exc())
            else:
                attempt.is_waiting = seconds is None
                if seconds is not None:
                    self._schedule(seconds, attempt)
            finally:
                simulated_suggest.reset(outer)
        if ending:
            del self._attempts[attempt.start.trial]
            self._send(attempt, ending)

    def _suggest(self, attempt: _Attempt, name: str, parameter: object) -> Any:
        if attempt.drawer is None:
            start = attempt.start
            attempt.drawer = Drawer(start, start.config, {}, partial(self._send, attempt))
        return attempt.drawer.suggest(name, parameter)

    def _run_attempt(self, attempt: _Attempt) -> _WorkerGenerator:
        """Play one attempt: report each step, wait when a grant ends, and save when asked."""
        start, rules = attempt.start, self._rules
        step = saved_step = int(start.step)
        if start.checkpoint and start.checkpoint not in self.saved:
            return Finished("failed", f"its checkpoint {start.checkpoint} is gone")
        if start.attempt > 1 or start.checkpoint:
            yield self._restart
        speed, end = self._speed(start), start.max_steps or rules.max_steps
        curve = self._curve(start.config, *[start.seed] * self._takes_seed)
        for seconds, given in islice(curve, step, end):
            if not 0 <= seconds < math.inf:
                raise InputError(f"a step takes 0 seconds or more, not {seconds}.")
            yield float(seconds) / speed
            step += 1
            metrics = plain_metrics(given, rules.metric, rules.others)
            self._send(attempt, Progress(step, metrics, self._checkpoints))
            if step == end or (rules.metric and rules.metric not in metrics):
                continue
            while attempt.until is not None and step >= attempt.until and not attempt.halt:
                yield None
            if attempt.save_asked or (attempt.halt and attempt.halt.save):
                saved_step = self._save(attempt, step)
            if attempt.halt:
                return Finished("halted")
        if step > saved_step:
            self._save(attempt, step)
        return Finished("returned")

    def _speed(self, start: Start) -> float:
        if self._speedup is None:
            return len(start.seats)
        speed = self._speedup(start.config, len(start.seats), len(dict(start.seats)))
        if not isinstance(speed, Real) or not 0 < float(speed) < math.inf:
            raise InputError(f"`speedup` must give a number above 0, not {speed!r:.60}.")
        return float(speed)

    def _save(self, attempt: _Attempt, step: int) -> int:
        """Publish a checkpoint if trials can save. Return `step`."""
        attempt.save_asked = False
        if self._checkpoints:
            path = f"{layout.checkpoints_of(attempt.start.trial)}/{step}.{attempt.start.attempt}"
            self.saved.add(path)
            self._send(attempt, Published(step, path, size=1))
        return step

    def _send(self, attempt: _Attempt, message: WorkerMessage) -> None:
        attempt.sent += 1
        start = attempt.start
        self._outbox.append(Envelope(start.trial, start.attempt, attempt.sent, message))
