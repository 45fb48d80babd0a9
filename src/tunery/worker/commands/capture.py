"""The worker's side of `capture`: it puts stand-ins on the script's path, and hears from them."""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import msgspec

from tunery.model.values import Config
from tunery.worker import standins
from tunery.worker.standins import channel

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


class Logged(msgspec.Struct):
    """The arguments of one `channel.send`."""

    metrics: dict[str, int | float]
    row: str | None
    amends: bool
    step: int | None
    run: str
    is_inner: bool


class Capture:
    def __init__(self, libraries: Sequence[str], scratch: Path, trial: int, config: Config) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch, prefix=""))
        self._variables = {channel.FOLDER_VARIABLE: str(self._folder)}
        (self._folder / channel.CONFIG).write_text(json.dumps(config))
        for library in libraries:
            standin = import_module(f"{standins.__name__}.{library}")
            self._lay_out(library, standin.__version__)
            self._variables |= standin.environment(trial, config, self._folder)
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(str(self._folder / channel.SOCKET))
        self.door.listen(socket.SOMAXCONN)

    def added_to(self, env: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(self._folder), env.get("PYTHONPATH")]))
        return {**env, **self._variables, "PYTHONPATH": path}

    @contextmanager
    def hearing(self) -> Iterator[Logged | None]:
        """The script waits until the block ends. None if it died in mid-sentence."""
        with self.door.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.settimeout(_PATIENCE)
            logged = None
            with suppress(OSError, ValueError, msgspec.ValidationError):
                # Unlike msgspec, json reads NaN.
                logged = msgspec.convert(json.loads(stream.readline(_LONGEST_MESSAGE)), Logged)
            yield logged

    def close(self) -> None:
        self.door.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _lay_out(self, library: str, version: str) -> None:
        installer = _INSTALLERS.get(library, "facade")
        loader = _LOADER.format(package=standins.__file__, installer=installer, library=library)
        (self._folder / f"{library}.py").write_text(loader, encoding="utf-8")
        # Frameworks ask whether the library is installed before they import it.
        (about := self._folder / f"{library}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n"
        (about / "METADATA").write_text(metadata)
        (about / "top_level.txt").write_text(f"{library}\n")
