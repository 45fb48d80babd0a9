"""Fetches Tunery on an SSH host, and starts it. The controller sends this file's text to `python`.

It needs only the standard library. It talks with `session.py` in lines of JSON, by turns, on
standard input and output. Packages are unpacked in a cache, and nothing is installed.
"""

import importlib.machinery
import importlib.metadata
import importlib.util
import io
import json
import os
import platform
import signal
import sys
import tempfile
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

MARK = b"tunery says "
"""Starts each line from the host, since login scripts may print too."""
_SECONDS_TO_WAIT = 600
"""How long the controller may be silent, before the agent and its pings have started."""


class Dialogue:
    """The host's side of the talk. It moves the stream to descriptors that nothing else uses."""

    def __init__(self) -> None:
        self.descriptors = (os.dup(0), os.dup(1))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def say(self, message: object) -> None:
        with open(self.descriptors[1], "wb", closefd=False) as stream:
            stream.write(b"\n" + MARK + json.dumps(message).encode() + b"\n")

    def hear(self) -> Any:
        # Read no further than the line, since the agent's connection follows the last one.
        line = bytearray()
        while not line.endswith(b"\n"):
            line += self.read(1)
        return json.loads(line)

    def read(self, size: int) -> bytes:
        """Read exactly `size` bytes. Exit if the controller has gone."""
        data = bytearray()
        while len(data) < size:
            signal.alarm(_SECONDS_TO_WAIT)
            more = os.read(self.descriptors[0], min(size - len(data), 1 << 18))
            signal.alarm(0)
            if not more:
                sys.exit()
            data += more
        return bytes(data)


def describe_python(libraries: list[str]) -> dict[str, Any]:
    """Describe this interpreter, and give the version of each of the libraries that it has."""
    versions = {}
    for name in libraries:
        with suppress(ImportError):
            if importlib.util.find_spec(name):
                versions[name] = importlib.metadata.version(name)
    return {
        "version": "{}.{}".format(*sys.version_info),
        "system": sys.platform,
        "processor": platform.machine(),
        "has_glibc": platform.libc_ver()[0] == "glibc",
        "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "libraries": versions,
    }


def _private_cache() -> Path:
    """Return the folder of the unpacked packages. Its code is run, so only its owner may write."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunery-ssh")
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = cache.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {cache}")
    return cache.absolute()


def _unpack(archive: bytes, folder: Path) -> None:
    """Unpack an archive as `folder`, all at once. Machines that share a disk may both do so."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft := Path(scratch, "draft"))
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def main() -> None:
    dialogue = Dialogue()
    dialogue.say("started")
    dialogue.say(describe_python(dialogue.hear()))
    keys = dialogue.hear()
    try:
        cache = _private_cache()
        dialogue.say(missing := [key for key in keys if not (cache / key).is_dir()])
        for key in missing:
            _unpack(dialogue.read(dialogue.hear()), cache / key)
    except OSError as error:
        sys.exit(f"Tunery can't keep its files there ({error}). Set XDG_CACHE_HOME in `setup`.")
    folders = [str(cache / key) for key in keys]
    sys.path[:0] = folders
    # Workers and scripts that import Tunery must get this release too.
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *inherited])
    import_module("tunery.executors.ssh.on_host").serve(dialogue, cache)


if __name__ == "__main__":
    main()
