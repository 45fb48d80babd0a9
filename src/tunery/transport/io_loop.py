"""The thread that serves the TCP transport's sockets, in the controller and in an agent.

Those sockets belong to one process, so a forked child closes its copies.
"""

import os
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_forks(sock: socket.socket) -> socket.socket:
    """Have forked children close their copy of a socket, and return the socket.

    A child that kept it open would hide this process's death from the other end.
    """
    _sockets.add(sock)
    return sock


def _close_all() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_all)


class IOLoop:
    """A thread that serves sockets, and calls `tick` with the time at regular intervals.

    Once it has started, other threads may use only `call` and `stop`.
    """

    def __init__(self, tick: Callable[[float], None], seconds_between_ticks: float) -> None:
        self.seconds_between_ticks = seconds_between_ticks
        self._tick = tick
        self._selector = selectors.DefaultSelector()
        self._calls: deque[Callable[[], object]] = deque()
        self._wakeup_reader, self._wakeup_writer = map(close_in_forks, socket.socketpair())
        self._wakeup_writer.setblocking(False)
        self._is_running = True
        self.watch(self._wakeup_reader, lambda _: self._wakeup_reader.recv(4096))
        self._thread = threading.Thread(target=self._run, name="tunery-connections", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, work: Callable[[], object]) -> None:
        """Have the loop's thread run `work` soon."""
        self._calls.append(work)
        with suppress(OSError):  # Wakeups are already pending, or the thread has ended.
            self._wakeup_writer.send(b"!")

    def stop(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Stop the loop and close every socket, once `is_done` returns True or after `seconds`."""
        deadline, tick = time.monotonic() + seconds, self._tick

        def last_ticks(now: float) -> None:
            tick(now)
            self._is_running = now < deadline and not is_done()

        def begin() -> None:
            self._tick, self.seconds_between_ticks = last_ticks, 0.01

        self.call(begin)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds + 1)

    def watch(
        self, sock: socket.socket, serve: Callable[[int], object], writing: bool = False
    ) -> None:
        """Call `serve` with the events when a socket is readable, or writable if `writing`."""
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0)
        try:
            self._selector.modify(sock, events, serve)
        except KeyError:
            self._selector.register(sock, events, serve)

    def ignore(self, sock: socket.socket) -> None:
        """Stop watching a socket."""
        with suppress(KeyError):
            self._selector.unregister(sock)

    def drop(self, sock: socket.socket) -> None:
        """Stop watching a socket, and close it."""
        self.ignore(sock)
        sock.close()

    def _run(self) -> None:
        ticked, watched = time.monotonic(), self._selector.get_map()
        while self._is_running:
            wait = ticked + self.seconds_between_ticks - time.monotonic()
            for key, events in self._selector.select(max(wait, 0)):
                # Serving one socket may have dropped another.
                if (current := watched.get(key.fd)) and current.fileobj is key.fileobj:
                    current.data(events)
            while self._calls:
                self._calls.popleft()()
            if (now := time.monotonic()) >= ticked + self.seconds_between_ticks:
                ticked = now
                self._tick(now)
        for key in list(watched.values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()
        self._wakeup_writer.close()
