"""The user's program as a process: its start, its output and its exit."""

import os
import re
import shutil
import signal
import subprocess
import termios
import textwrap
import time
import tty
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from tunery.model.commands.shell import script_place
from tunery.model.commands.words import without_env
from tunery.protocol.family import die_with_parent, kill_strays
from tunery.protocol.messages import Finished
from tunery.worker.commands.lines import LineSplitter
from tunery.worker.signals import death_by

_CHUNK = 1 << 16
_MOST_CHUNKS = 64
_REMEMBERED = 4000
_SHELLS = re.compile(r"(?:ba|da|z|k)?sh|.*\.(?:ba)?sh")
# Python prints the first as it dies, and the shell the others of a child that was killed.
_CRASH = re.compile(
    rb"(?m)^(?P<survived>Exception (?:ignored|in thread).*\r?\n)?"
    rb"Traceback \(most recent call last\):"
    rb"|(?:^| \d+ )(?:Killed|Segmentation fault|Aborted|Bus error)(?: |\r?$)"
)
_CRASH_JITTER = 0.1
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception): ")
# How a shell tells of a child's death. Any other status above 128 is likely the program's own.
_SIGNAL_OF_STATUS = {
    128 + signal.Signals[f"SIG{name}"]: signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "ILL", "ABRT", "BUS", "FPE", "KILL", "SEGV", "TERM")
}
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
# `yes` always dies of the pipe that it writes to.
_PIPEFAIL = '(set -o pipefail) 2>/dev/null && set -o pipefail; yes() { command yes "$@" || :; }; '


def with_pipefail(argv: list[str]) -> list[str]:
    """Make a pipeline in `sh -c SCRIPT` fail if any part of it does, and not only the last."""
    if (place := script_place(argv)) is None or not _PIPE.search(argv[place]):
        return argv
    shell = argv[:1]
    # Debian's sh has no pipefail. With xpg_echo, bash's `echo` reads backslashes as sh's does.
    if PurePath(argv[0]).name in ("sh", "dash") and (bash := shutil.which("bash")):
        shell = [bash, "-O", "xpg_echo"]
    return [*shell, *argv[1:place], _PIPEFAIL + argv[place], *argv[place + 1 :]]


class Program:
    def __init__(self, argv: list[str], env: dict[str, str], cwd: PurePath | None = None) -> None:
        self._name = PurePath(without_env(argv)[0]).name
        self._is_shell = bool(_SHELLS.fullmatch(self._name))
        # Python is unbuffered here. Most others hold their lines back unless they see a terminal.
        self._stdout, their_stdout = os.pipe() if self._name.startswith("python") else _terminal()
        self._stderr, their_stderr = os.pipe()
        self.streams = [self._stdout, self._stderr]
        """Those that have not ended."""
        self._crashed_at: float | None = None
        self._ends = dict.fromkeys(self.streams, b"")
        for stream in self.streams:
            os.set_blocking(stream, False)
        try:
            self._process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdout=their_stdout,
                stderr=their_stderr,
                preexec_fn=die_with_parent,
            )
        finally:
            os.close(their_stdout)
            os.close(their_stderr)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    @property
    def has_succeeded(self) -> bool:
        return self._process.poll() == 0

    def read(self, stream: int) -> bytes:
        """Passes on to the log whatever output there is, and returns it."""
        try:
            data = os.read(stream, _CHUNK)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""  # How a terminal says that its other end has closed.
        if not data:
            self.streams.remove(stream)
        self._ends[stream] = (self._ends[stream] + data[-_REMEMBERED:])[-_REMEMBERED:]
        if self._is_shell and any(not crash["survived"] for crash in _CRASH.finditer(data)):
            self._crashed_at = time.monotonic()
        _log(data)
        return data

    def drain(self) -> Iterator[tuple[int, bytes]]:
        """The output that is left. Its children may go on writing, so there is a bound."""
        for stream in list(self.streams):
            for _ in range(_MOST_CHUNKS):
                if not (data := self.read(stream)):
                    break
                yield stream, data

    def remark(self, text: str) -> None:
        _log(f"[tunery: {text}]\n".encode())

    def terminate(self) -> None:
        """Sends SIGTERM to the whole trial, this process included."""
        os.killpg(0, signal.SIGTERM)

    def outcome(self, unfinished_since: float | None) -> Finished:
        """Tell how the program ended.

        A shell script's status is that of its last command, whatever became of the training. So
        it has failed if something crashed after `unfinished_since`, the time of an evaluation
        that was not the last one due.
        """
        status = self._process.wait()
        lines = self._last_lines(self._stderr) or self._last_lines(self._stdout)
        crashed_at = self._crashed_at if unfinished_since is not None else None
        if status == 0 and crashed_at and crashed_at >= (unfinished_since or 0) - _CRASH_JITTER:
            reason = f"{self._name} exited with status 0, but what it ran crashed"
            finished = Finished("failed", f"{reason}: {_cause_among(lines)}")
        elif status == 0:
            finished = Finished("returned")
        elif status < 0 or status in _SIGNAL_OF_STATUS:
            finished = death_by(_SIGNAL_OF_STATUS.get(status, -status))
        else:
            last_words = f": {_cause_among(lines)}" if lines else ""
            finished = Finished("failed", f"{self._name} exited with status {status}{last_words}")
        finished.error = "\n".join(lines[-30:])
        return finished

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        kill_strays(spared=())
        for stream in self._ends:
            os.close(stream)

    def _last_lines(self, stream: int) -> list[str]:
        end = self._ends[stream]
        if len(end) == _REMEMBERED:
            # Text is cut only between words: half a secret would no longer be recognised.
            end = re.sub(rb"\A\S*", b"", end)
        splitter = LineSplitter()
        return [line for line in (*splitter.feed(end), *splitter.finish()) if line.strip()]


def _cause_among(lines: list[str]) -> str:
    """An exception, since a launcher such as Hydra adds advice after it; or else the last line."""
    cause = next(filter(_EXCEPTION.match, reversed(lines[-5:])), lines[-1])
    return textwrap.shorten(cause, 300, placeholder="...")


def _log(data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(1, unwritten) :]


def _terminal() -> tuple[int, int]:
    with suppress(OSError):
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        termios.tcsetwinsize(theirs, (50, 250))
        return ours, theirs
    return os.pipe()
