"""The user's program as a process: its start, its output and its exit."""

import os
import signal
import subprocess
import termios
import tty
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from tunery.protocol.messages import Finished
from tunery.worker.commands.lines import LineSplitter
from tunery.worker.family import die_with_parent
from tunery.worker.signals import death_by

_CHUNK = 1 << 16
_MOST_CHUNKS = 64
_REMEMBERED = 4000
_SHELL_SIGNAL_BASE = 128


class Program:
    def __init__(self, argv: list[str], env: dict[str, str]) -> None:
        self._name = PurePath(argv[0]).name
        # Python is unbuffered here. Most others hold their lines back unless they see a terminal.
        self.stdout, their_stdout = os.pipe() if self._name.startswith("python") else _terminal()
        self.stderr, their_stderr = os.pipe()
        self._ends = {self.stdout: b"", self.stderr: b""}
        for stream in self._ends:
            os.set_blocking(stream, False)
        try:
            self._process = subprocess.Popen(
                argv, env=env, stdout=their_stdout, stderr=their_stderr, preexec_fn=die_with_parent
            )
        finally:
            os.close(their_stdout)
            os.close(their_stderr)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def read(self, stream: int) -> bytes | None:
        """Passes output on to the log, and returns it: empty at the end, None if nothing yet."""
        try:
            data = os.read(stream, _CHUNK)
        except BlockingIOError:
            return None
        except OSError:
            return b""  # How a terminal says that its other end has closed.
        self._ends[stream] = (self._ends[stream] + data[-_REMEMBERED:])[-_REMEMBERED:]
        unwritten = memoryview(data)
        while unwritten:
            unwritten = unwritten[os.write(1, unwritten) :]
        return data

    def drain(self) -> Iterator[tuple[int, bytes]]:
        """The output that is left. Its children may go on writing, so there is a bound."""
        for stream in self._ends:
            budget = _MOST_CHUNKS * _CHUNK
            while budget > 0 and (data := self.read(stream)):
                budget -= len(data)
                yield stream, data

    def terminate(self) -> None:
        """Sends SIGTERM to the whole trial, this process included."""
        os.killpg(0, signal.SIGTERM)

    def outcome(self) -> Finished:
        status = self._process.wait()
        lines = self._last_lines(self.stderr) or self._last_lines(self.stdout)
        if status == 0:
            finished = Finished("returned")
        elif status < 0:
            finished = death_by(-status)
        elif status - _SHELL_SIGNAL_BASE in signal.valid_signals() and status < 160:
            finished = death_by(status - _SHELL_SIGNAL_BASE)
        else:
            last_words = f": {lines[-1].strip()[:300]}" if lines else ""
            finished = Finished("failed", f"{self._name} exited with status {status}{last_words}")
        finished.error = "\n".join(lines[-30:])
        return finished

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in self._ends:
            os.close(stream)

    def _last_lines(self, stream: int) -> list[str]:
        splitter = LineSplitter()
        lines = [*splitter.feed(self._ends[stream]), *splitter.finish()]
        return [line for line in lines if line.strip()]


def _terminal() -> tuple[int, int]:
    with suppress(OSError):
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        termios.tcsetwinsize(theirs, (50, 250))
        return ours, theirs
    return os.pipe()
