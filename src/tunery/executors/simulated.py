"""Attempts in virtual time, played from learning curves. They speak as real workers do."""

import heapq
import math
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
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
from tunery.worker.link import plain_metrics

Curve = Callable[[Config], Iterable[tuple[float, Mapping[str, Any]]]]
Speedup = Callable[[Config, int, int], float]
"""For a config, its replicas and their nodes: how many times faster it steps than the curve."""
# A worker yields the seconds that it works for, or None to wait for an order.
_Life = Generator[float | None, None, Finished]


@dataclass
class _Attempt:
    start: Start
    until: float | None
    life: _Life = field(init=False)
    halt: Halt | None = None
    save_asked: bool = False
    is_waiting: bool = False
    sent: int = 0


class SimulatedExecutor:
    """It also stands for the checkpoints' storage, of which it keeps only the names."""

    def __init__(
        self,
        curve: Curve,
        rules: AttemptSettings,
        checkpoints: bool,
        restart: float,
        speedup: Speedup | None = None,
    ) -> None:
        self.saved: set[str] = set()
        self._curve = curve
        self._rules = rules
        self._checkpoints = checkpoints
        self._restart = restart
        self._speedup = speedup
        self._now = 0.0
        self._agenda: list[tuple[float, int, _Attempt, Finished | None]] = []
        self._ties = count()
        self._attempts: dict[int, _Attempt] = {}
        self._outbox: list[Envelope] = []

    def now(self) -> float:
        return self._now

    def start(self, start: Start) -> None:
        attempt = self._attempts[start.trial] = _Attempt(start, start.until)
        attempt.life = self._live(attempt)
        self._plan(0, attempt)
        if (limit := start.time_limit) is not None:
            self._plan(limit, attempt, Finished("failed", "ran past trial_timeout, and was killed"))

    def order(self, trial: int, order: ControlMessage) -> None:
        if (attempt := self._attempts.get(trial)) is None:
            return
        if isinstance(order, Continue):
            attempt.until = order.until
            attempt.save_asked |= order.save
        elif isinstance(order, Halt):
            attempt.halt = order
            self._plan(order.grace, attempt, Finished("halted"))
        if attempt.is_waiting:
            attempt.is_waiting = False
            self._plan(0, attempt)

    def kill(self, trial: int, after: float = 0) -> None:
        """As a person or a failing machine would."""
        if attempt := self._attempts.get(trial):
            self._plan(after, attempt, Finished("killed", "killed by SIGKILL"))

    def poll(self, timeout: float | None) -> list[Envelope]:
        end = math.inf if timeout is None else self._now + timeout
        while not self._outbox:
            if not self._agenda or self._agenda[0][0] > end:
                assert end < math.inf, "the controller waits for something that will never happen"
                self._now = end
                break
            when, _, attempt, ending = heapq.heappop(self._agenda)
            if self._attempts.get(attempt.start.trial) is attempt:
                self._now = when
                self._proceed(attempt, ending)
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

    def _plan(self, delay: float, attempt: _Attempt, ending: Finished | None = None) -> None:
        heapq.heappush(self._agenda, (self._now + delay, next(self._ties), attempt, ending))

    def _proceed(self, attempt: _Attempt, ending: Finished | None) -> None:
        if ending is None:
            try:
                seconds = next(attempt.life)
            except StopIteration as stop:
                ending = stop.value
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                ending = Finished("failed", reason, traceback.format_exc())
            else:
                attempt.is_waiting = seconds is None
                if seconds is not None:
                    self._plan(seconds, attempt)
        if ending:
            del self._attempts[attempt.start.trial]
            self._send(attempt, ending)

    def _live(self, attempt: _Attempt) -> _Life:
        start, rules = attempt.start, self._rules
        step = saved_step = int(start.step)
        if start.checkpoint and start.checkpoint not in self.saved:
            return Finished("failed", f"its checkpoint {start.checkpoint} is gone")
        if start.attempt > 1 or start.checkpoint:
            yield self._restart
        speed, end = self._speed(start), start.max_steps or rules.max_steps
        for seconds, given in islice(self._curve(start.config), step, end):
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
        attempt.save_asked = False
        if self._checkpoints:
            path = f"{layout.checkpoints_of(attempt.start.trial)}/{step}.{attempt.start.attempt}"
            self.saved.add(path)
            self._send(attempt, Published(step, path, size=1))
        return step

    def _send(self, attempt: _Attempt, news: WorkerMessage) -> None:
        attempt.sent += 1
        start = attempt.start
        self._outbox.append(Envelope(start.trial, start.attempt, attempt.sent, news))
