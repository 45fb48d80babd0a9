"""The worker's side of a script that makes in-trial calls: its messages are passed through."""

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


class ScriptListener:
    """Guests that are in charge get the orders, and save and leave as a function would.

    Where the command takes `{trial.load}` they are not: their reports count as printed lines do.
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
        invitation = AttachInfo(link.rules, start, str(self._address))
        self.invitation = scratch / f"{os.getpid()}.invitation"
        self.invitation.write_bytes(msgpack.encode(invitation))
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

    def message(self, channel: Channel[FromWorker]) -> Iterator[WorkerMessage]:
        link = self._link
        while channel.inbox:
            message = channel.inbox.popleft()
            assert isinstance(message, WorkerMessage)
            if isinstance(message, Progress) and self._reporting_channel is not channel:
                self._reporting_channel = channel
                # Orders may have come before the script was there to hear them.
                self._forward(link.halt or Continue(link.until, link.save_asked))
            yield message

    def close(self) -> None:
        self._link.relay = None
        self.server.close()
        for connected in self.channels:
            connected.close()
        self._address.unlink(missing_ok=True)
        self.invitation.unlink(missing_ok=True)

    def _forward(self, message: ControlMessage) -> None:
        if self._reporting_channel and self.script_has_control:
            self._reporting_channel.send(message)


_READ_TIMEOUT = 5.0
_MAX_MESSAGE_LENGTH = 1 << 24
_LOADER = """\
import importlib.util, sys
if "_tunery_standins" not in sys.modules:
    spec = importlib.util.spec_from_file_location("_tunery_standins", {package!r})
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("_tunery_standins.{installer}").install({library!r})
"""
# A facade would hide an installed MLflow, without which its autolog gives no metric.
_INSTALLERS = {"mlflow": "mlflow_installed"}


class LoggedCall(msgspec.Struct):
    """The arguments of one `channel.send`."""

    metrics: dict[str, int | float]
    row: str | None
    amends: bool
    step: int | None
    run: str
    is_inner: bool


class CaptureListener:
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
        path = os.pathsep.join(filter(None, [str(self._folder), env.get("PYTHONPATH")]))
        return {**env, **self._variables, "PYTHONPATH": path}

    @contextmanager
    def receiving(self) -> Iterator[LoggedCall | None]:
        """The script waits until the block ends. None if it died in mid-sentence."""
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
        installer = _INSTALLERS.get(library, "facade")
        loader = _LOADER.format(package=shims.__file__, installer=installer, library=library)
        (self._folder / f"{library}.py").write_text(loader, encoding="utf-8")
        # Frameworks ask whether the library is installed before they import it.
        (about := self._folder / f"{library}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n"
        (about / "METADATA").write_text(metadata)
        (about / "top_level.txt").write_text(f"{library}\n")
