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
from tunery.transport.local_messages import FROM_WORKER, AttachInfo, FromWorker
from tunery.transport.messages import Continue, ControlMessage, Progress, WorkerMessage
from tunery.worker import shims
from tunery.worker.link import Link
from tunery.worker.shims import channel


class ScriptListener:
    """Guests that are in charge get the orders, and save and leave as a function would.

    Where the command takes `{trial.load}` they are not: their reports count as printed lines do.
    """

    def __init__(self, link: Link, scratch: Path, step: Step, are_in_charge: bool) -> None:
        self.are_in_charge = are_in_charge
        self.channels: list[Channel[FromWorker]] = []
        self._link = link
        self._speaker: Channel[FromWorker] | None = None

        self._address = scratch / f"{os.getpid()}.socket"
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(str(self._address))
        self.door.listen(socket.SOMAXCONN)

        start = structs.replace(link.start, step=step, until=link.until)
        if not are_in_charge:
            start = structs.replace(start, until=None, checkpoint=None)
        invitation = AttachInfo(link.rules, start, str(self._address))
        self.invitation = scratch / f"{os.getpid()}.invitation"
        self.invitation.write_bytes(msgpack.encode(invitation))
        link.relay = self._pass_on

    @property
    def has_caller(self) -> bool:
        return bool(select.select([self.door], [], [], 0)[0])

    @property
    def have_reported(self) -> bool:
        return self._speaker is not None

    def admit(self) -> Channel[FromWorker]:
        self.channels.append(Channel(self.door.accept()[0], FROM_WORKER))
        return self.channels[-1]

    def news(self, channel: Channel[FromWorker]) -> Iterator[WorkerMessage]:
        link = self._link
        while channel.inbox:
            news = channel.inbox.popleft()
            assert isinstance(news, WorkerMessage)
            if isinstance(news, Progress) and self._speaker is not channel:
                self._speaker = channel
                # Orders may have come before the script was there to hear them.
                self._pass_on(link.halt or Continue(link.until, link.save_asked))
            yield news

    def close(self) -> None:
        self._link.relay = None
        self.door.close()
        for channel in self.channels:
            channel.close()
        self._address.unlink(missing_ok=True)
        self.invitation.unlink(missing_ok=True)

    def _pass_on(self, order: ControlMessage) -> None:
        if self._speaker and self.are_in_charge:
            self._speaker.send(order)


_PATIENCE = 5.0
_LONGEST_MESSAGE = 1 << 24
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
            standin = import_module(f"{shims.__name__}.{library}")
            self._lay_out(library, standin.__version__)
            self._variables |= standin.environment(trial, config, self._folder)
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(str(self._folder / channel.SOCKET))
        self.door.listen(socket.SOMAXCONN)

    def added_to(self, env: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(self._folder), env.get("PYTHONPATH")]))
        return {**env, **self._variables, "PYTHONPATH": path}

    @contextmanager
    def hearing(self) -> Iterator[LoggedCall | None]:
        """The script waits until the block ends. None if it died in mid-sentence."""
        with self.door.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.settimeout(_PATIENCE)
            logged = None
            with suppress(OSError, ValueError, msgspec.ValidationError):
                # Unlike msgspec, json reads NaN.
                logged = msgspec.convert(json.loads(stream.readline(_LONGEST_MESSAGE)), LoggedCall)
            yield logged

    def close(self) -> None:
        self.door.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _lay_out(self, library: str, version: str) -> None:
        installer = _INSTALLERS.get(library, "facade")
        loader = _LOADER.format(package=shims.__file__, installer=installer, library=library)
        (self._folder / f"{library}.py").write_text(loader, encoding="utf-8")
        # Frameworks ask whether the library is installed before they import it.
        (about := self._folder / f"{library}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n"
        (about / "METADATA").write_text(metadata)
        (about / "top_level.txt").write_text(f"{library}\n")
