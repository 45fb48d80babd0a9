"""The sockets on which a worker receives calls from the script that it has started.

`ScriptListener` serves the in-trial calls, such as `tn.report`. `CaptureListener` serves the shims
of tracking libraries, such as `wandb.log`.
"""

import json
import os
import select
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import msgspec
from msgspec import msgpack, structs

from tunery.model.values import Config, Step
from tunery.transport.channel import Channel
from tunery.transport.messages import (
    FROM_WORKER,
    AttachInfo,
    Continue,
    ControlMessage,
    FromWorker,
    Progress,
    WorkerMessage,
)
from tunery.worker import shims
from tunery.worker.link import Link
from tunery.worker.shims import channel

_READ_TIMEOUT = 5.0
"""Seconds to wait for the rest of a logging call."""
_MAX_MESSAGE_LENGTH = 1 << 24
_LOADER = """\
import importlib.util, sys
if "_tunery_shims" not in sys.modules:
    spec = importlib.util.spec_from_file_location("_tunery_shims", {package!r})
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("_tunery_shims.{installer}").install({library!r})
"""
# A facade would hide an installed MLflow, without which its autolog gives no metric.
_INSTALLERS = {"mlflow": "mlflow_installed"}


class ScriptListener:
    """Accepts connections from a script that makes in-trial calls.

    With `script_has_control`, the script gets the control messages, and saves and exits as a
    function would. A command that has `{trial.load}` or `on_resume` has no control: its reports
    count as printed lines do.
    """

    def __init__(self, link: Link, scratch: Path, step: Step, script_has_control: bool) -> None:
        self.script_has_control = script_has_control
        self.channels: list[Channel[FromWorker]] = []
        self._link = link
        self._reporting_channel: Channel[FromWorker] | None = None

        self._address = scratch / f"{os.getpid()}.socket"
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(str(self._address))
        self.server.listen(socket.SOMAXCONN)

        start = structs.replace(link.start, step=step, until=link.until)
        if not script_has_control:
            start = structs.replace(start, until=None, checkpoint=None)
        info = AttachInfo(link.rules, start, str(self._address))
        self.attach_file = scratch / f"{os.getpid()}.invitation"
        self.attach_file.write_bytes(msgpack.encode(info))
        link.relay = self._forward

    @property
    def has_pending_connection(self) -> bool:
        return bool(select.select([self.server], [], [], 0)[0])

    @property
    def has_reported(self) -> bool:
        return self._reporting_channel is not None

    def accept(self) -> Channel[FromWorker]:
        self.channels.append(Channel(self.server.accept()[0], FROM_WORKER))
        return self.channels[-1]

    def messages(self, channel: Channel[FromWorker]) -> Iterator[WorkerMessage]:
        """Yield the messages that have arrived on a channel."""
        link = self._link
        while channel.inbox:
            message = channel.inbox.popleft()
            assert isinstance(message, WorkerMessage)
            if isinstance(message, Progress) and self._reporting_channel is not channel:
                self._reporting_channel = channel
                # Control messages may have arrived before the script connected.
                self._forward(link.halt or Continue(link.until, link.save_asked))
            yield message

    def close(self) -> None:
        self._link.relay = None
        self.server.close()
        for connected in self.channels:
            connected.close()
        self._address.unlink(missing_ok=True)
        self.attach_file.unlink(missing_ok=True)

    def _forward(self, message: ControlMessage) -> None:
        if self._reporting_channel and self.script_has_control:
            self._reporting_channel.send(message)


class LoggedCall(msgspec.Struct):
    """The arguments of one call of `shims.channel.send`."""

    metrics: dict[str, int | float]
    row: str | None
    amends: bool
    step: int | None
    run: str
    is_inner: bool


class CaptureListener:
    """Puts shims on a script's import path, and receives the metrics that they log."""

    def __init__(self, libraries: Sequence[str], scratch: Path, trial: int, config: Config) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch, prefix=""))
        self._variables = {channel.FOLDER_VARIABLE: str(self._folder)}
        (self._folder / channel.CONFIG).write_text(json.dumps(config))
        for library in libraries:
            shim = import_module(f"{shims.__name__}.{library}")
            self._write_loader(library, shim.__version__)
            self._variables |= shim.environment(trial, config, self._folder)
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(str(self._folder / channel.SOCKET))
        self.server.listen(socket.SOMAXCONN)

    def extend_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return `env` with the variables that make the script import the shims."""
        path = os.pathsep.join(filter(None, [str(self._folder), env.get("PYTHONPATH")]))
        return {**env, **self._variables, "PYTHONPATH": path}

    @contextmanager
    def receiving(self) -> Iterator[LoggedCall | None]:
        """Accept one logging call. The script waits until the block ends.

        The value is None if the call was cut off or is malformed.
        """
        with self.server.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.settimeout(_READ_TIMEOUT)
            logged = None
            with suppress(OSError, ValueError, msgspec.ValidationError):
                # Unlike msgspec, json reads NaN.
                logged = msgspec.convert(
                    json.loads(stream.readline(_MAX_MESSAGE_LENGTH)), LoggedCall
                )
            yield logged

    def close(self) -> None:
        self.server.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write_loader(self, library: str, version: str) -> None:
        """Write a module with the library's name that installs its shim when imported."""
        installer = _INSTALLERS.get(library, "facade")
        loader = _LOADER.format(package=shims.__file__, installer=installer, library=library)
        (self._folder / f"{library}.py").write_text(loader, encoding="utf-8")
        # Frameworks ask whether the library is installed before they import it.
        (dist_info := self._folder / f"{library}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n"
        (dist_info / "METADATA").write_text(metadata)
        (dist_info / "top_level.txt").write_text(f"{library}\n")
