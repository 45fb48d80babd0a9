"""The class of Tunery's Ray actor, which has to work on a node that lacks Tunery.

The Ray driver creates the class, and its methods run in the actor's process.
"""

import io
import os
import sys
import tempfile
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tunery.version import __version__


def own_code() -> bytes:
    """Return Tunery's source as a zip archive, for nodes that don't have this version."""
    package, packed = Path(__file__).parents[2], io.BytesIO()
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for file in package.rglob("*.py"):
            archive.write(file, file.relative_to(package.parent))
    return packed.getvalue()


def actor_class() -> type:
    """Return the actor's class.

    The class is defined inside this function so that it is pickled by value. For the same reason,
    its methods must not use any other definition in this file.
    """
    version_line = f'__version__ = "{__version__}"'

    class TuneryHost:
        """Makes Tunery importable on its node, and passes the driver's calls to an `ActorAgent`."""

        def __init__(self, code: list[Any], *arguments: Any) -> None:
            """Start the agent with `arguments`.

            `code` holds a Ray reference to the archive from `own_code`. It is in a list because Ray
            would fetch a bare reference, even on a node that has Tunery.
            """
            self._import_error = ""
            self._code = None if self._has_tunery() else self._unpack(code[0])
            try:
                from tunery.executors.ray.actor_agent import ActorAgent
            except ImportError as error:
                self._import_error = str(error)
            else:
                self._agent = ActorAgent(self._clean_up, *arguments)

        def import_outcome(self) -> tuple[str, str]:
            """Return the error from importing Tunery ("" if none), and the node's IP address."""
            import ray

            if self._import_error:
                self._clean_up()
            return self._import_error, ray.util.get_node_ip_address()

        def push(self, first: int, items: list[Any]) -> None:
            self._agent.push(first, items)

        def pull(self, arrived: int) -> list[Any]:
            return self._agent.pull(arrived)

        def _has_tunery(self) -> bool:
            """Tell whether the node has the driver's version of Tunery, without importing it."""
            found = PathFinder.find_spec("tunery")
            file = found and found.origin and Path(found.origin).with_name("version.py")
            return (
                isinstance(file, Path)
                and file.is_file()
                and version_line in file.read_text("utf-8")
            )

        def _unpack(self, code: Any) -> "tempfile.TemporaryDirectory[str]":
            """Fetch Tunery's source into a temporary folder, and put that on the import path."""
            import ray

            folder = tempfile.TemporaryDirectory(prefix="tunery-code-")
            zipfile.ZipFile(io.BytesIO(ray.get(code))).extractall(folder.name)
            sys.path.insert(0, folder.name)
            # A command's script may import Tunery too.
            paths = filter(None, (folder.name, os.environ.get("PYTHONPATH")))
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)
            return folder

        def _clean_up(self) -> None:
            if self._code:
                self._code.cleanup()

    return TuneryHost
