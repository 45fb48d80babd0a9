"""Parcels are fetched once for a machine. The last host there to leave removes them."""

import fcntl
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec.structs import replace

from tunery.storage.temporary import TemporaryFolder, make_scratch
from tunery.transport.agent_messages import PROJECT, RUNNER, SHARED, Welcome

Fetch = Callable[[str, Path], None]
"""Writes the parcel of that name to a file."""


class BundleCache:
    def __init__(self, controller: str, fetch: Fetch) -> None:
        self._fetch = fetch
        self._temporary = TemporaryFolder(controller)
        self._folder = self._temporary.path

    def unpacked(self, name: str) -> Path:
        place = self._folder / name
        with (self._folder / f"{name}.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not place.exists():
                with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                    file, draft = Path(scratch, "tar"), Path(scratch, "files")
                    self._fetch(name, file)
                    draft.mkdir()
                    with tarfile.open(file) as archive:
                        archive.extraction_filter = getattr(tarfile, "data_filter", None)
                        archive.extractall(draft)
                    draft.rename(place)
        return place

    def close(self) -> None:
        self._temporary.close()


class AgentWorkspace:
    def __init__(self, welcome: Welcome, address: str, fetch: Fetch, cleanup: ExitStack) -> None:
        setup = welcome.setup
        self.scratch = make_scratch(cleanup)
        self.sees_folder = os.path.exists(os.path.join(setup.rules.folder, welcome.controller))
        self.folder = Path(setup.rules.folder)
        if not self.sees_folder:
            # In the scratch folder, which goes even if this process is killed.
            self.folder = Path(tempfile.mkdtemp(prefix="sweep-", dir=self.scratch))
        sees_project = self._sees_project(welcome)
        root = ""
        if welcome.has_shared or not sees_project:
            parcels = cleanup.enter_context(closing(BundleCache(welcome.controller, fetch)))
            for file in parcels.unpacked(SHARED).iterdir() if welcome.has_shared else ():
                (self.scratch / file.name).symlink_to(file)
            # The project's files keep their whole paths below this, and so find each other.
            root = "" if sees_project else str(parcels.unpacked(PROJECT))
        own_path = [root + entry for entry in setup.import_path]
        self.setup = replace(
            setup,
            runner=setup.runner or (self.scratch / RUNNER).read_bytes(),
            rules=replace(setup.rules, folder=str(self.folder), address=address),
            directory=root + setup.directory,
            import_path=list(dict.fromkeys([*own_path, *filter(os.path.isabs, sys.path)])),
            sources={root + path: source for path, source in setup.sources.items()},
        )

    def _sees_project(self, welcome: Welcome) -> bool:
        setup = welcome.setup
        if not all(map(os.path.exists, (setup.directory, *setup.sources))):
            return False
        marks = {name: file_stamp(Path(setup.directory, name)) for name in welcome.landmarks}
        return self.sees_folder or (bool(marks) and marks == welcome.landmarks)


def file_stamp(file: Path) -> tuple[int, int]:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, int(status.st_mtime)
    return -1, -1
