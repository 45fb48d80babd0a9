"""The sweep as it is in every job but the chief: this machine works for it until it ends."""

import asyncio
import signal
import sys
import threading
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn

from tunery.api.clones.notices import before_exit
from tunery.api.clones.part import PATIENCE, Part
from tunery.api.plan import Plan
from tunery.api.sweep import Sweep
from tunery.api.verdict import raise_if_failed
from tunery.api.waiting import handling
from tunery.display.text import printable, write
from tunery.engine.engine import SAVE_GRACE
from tunery.executors.remote.agent import Agent
from tunery.model import layout
from tunery.model.errors import InputError, TuneryError
from tunery.transport.mailbox import MailboxConnector


class HelpedSweep(Sweep):
    def __init__(self, part: Part, plan: Plan) -> None:
        self._part = part
        self._is_quiet = plan.options.quiet
        self._offer = part.offer(part.await_chief(), plan.usual_request())
        self._mirrored = part.read(plan.space.objects)
        super().__init__(self._mirrored, is_chief=False)
        self._host: Agent | None = None
        self._is_going = threading.Event()
        self._failure: BaseException | None = None
        self._done: Future[None] = Future()
        self._done.set_running_or_notify_cancel()
        for work in (self._work, self._watch):
            threading.Thread(target=work, name="tunery-clone", daemon=True).start()
        before_exit.append(self._leave)

    def wait(self) -> Sweep:
        received: list[int] = []

        def interrupt(number: int, *_: object) -> None:
            received.append(number)
            self._go(f"was told to leave by {signal.Signals(number).name}")

        with handling(interrupt):
            self._done.result()
        if signal.SIGINT in received:
            raise KeyboardInterrupt
        if received:
            raise SystemExit(128 + received[0])
        return self._ended()

    def __await__(self) -> Generator[Any, None, Sweep]:
        yield from asyncio.wrap_future(self._done).__await__()
        return self._ended()

    def _own(self) -> NoReturn:
        raise InputError("only the first job can steer a shared sweep. Check `sweep.is_chief`.")

    def _ended(self) -> Sweep:
        if self._failure:
            raise self._failure
        self._mirrored.refresh()
        raise_if_failed(self._mirrored)
        return self

    def _work(self) -> None:
        """It is dismissed by a chief that is preempted too, and then waits for the next."""
        mailbox = self._part.home.below(layout.MAILBOX)
        try:
            while not self._is_going.is_set():
                self._host = Agent(MailboxConnector(mailbox), self._offer, say=self._say)
                if not self._is_going.is_set():
                    self._host.run(PATIENCE)
                self._is_going.wait(2 * self._part.interval)
        except BaseException as error:
            self._failure = self._failure or error
        self._is_going.set()
        self._done.set_result(None)

    def _watch(self) -> None:
        try:
            while not (self._part.is_over() or self._is_going.wait(self._part.interval)):
                pass
        except TuneryError as error:
            self._failure = error
        if not self._is_going.is_set():
            self._go("is needed no more")

    def _go(self, reason: str) -> None:
        self._is_going.set()
        if self._host:
            self._host.warn(reason, SAVE_GRACE)

    def _leave(self) -> None:
        self._go("has come to the end of its script")
        with suppress(TimeoutError):
            self._done.result(2 * SAVE_GRACE)

    def _say(self, text: str) -> None:
        if not (self._is_quiet or self._is_going.is_set()):
            write([printable(text)], sys.stderr)
