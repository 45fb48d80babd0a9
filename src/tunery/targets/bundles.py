"""Packs shared data and the user's project files into archives, for hosts that can't see them."""

import io
import tarfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from tunery.model.errors import SweepError
from tunery.model.units import counted, format_size
from tunery.transport.agent_messages import BUNDLE_FILE

_MAX_PROJECT_BYTES = 1_000_000_000
_NOTICE_SIZE = 20_000_000
"""Bytes. The user is told when a larger project is sent."""


class LazyBundle:
    """An archive that is packed when a host first asks for it. Any thread may call it."""

    def __init__(self, folder: Path, pack: Callable[[tarfile.TarFile], None]) -> None:
        self._file = folder / BUNDLE_FILE
        self._pack = pack
        self._is_packed = False
        self._lock = threading.Lock()

    def __call__(self) -> str:
        """Return the archive's path, after packing it if that has not been done."""
        with self._lock:
            if not self._is_packed:
                self._file.parent.mkdir(exist_ok=True)
                with tarfile.open(self._file, "w", dereference=True) as archive:
                    self._pack(archive)
                self._is_packed = True
        return str(self._file)


def pack_shared(files: list[Path], archive: tarfile.TarFile) -> None:
    """Add the files of `tn.share` data to the archive, by name."""
    for file in files:
        archive.add(file, file.name)


def pack_project(
    directory: Path,
    storage: Path | None,
    sources: Mapping[str, bytes],
    notify: Callable[[str], None],
    archive: tarfile.TarFile,
) -> None:
    """Add the project's files to the archive, each under its full path.

    The modules in `sources` go in as they were when the sweep started. The `storage` folder is left
    out.
    """
    from tunery.storage.project import project_files

    archive.add(directory, recursive=False)
    size = count = 0
    left_out = storage if storage and directory in storage.parents else None
    for file in project_files(directory):
        if left_out in file.parents:
            continue
        size, count = size + file.stat().st_size, count + 1
        if size > _MAX_PROJECT_BYTES:
            raise SweepError(
                f"a worker doesn't see {directory}, which holds over "
                f"{format_size(_MAX_PROJECT_BYTES)} and so is too large to send. List what trials "
                "don't need in a .tuneryignore file there, or put it on a disk that workers share."
            )
        if str(file) not in sources:
            archive.add(file)
    for path, source in sources.items():
        entry = archive.gettarinfo(path) if Path(path).exists() else tarfile.TarInfo(path[1:])
        entry.size = len(source)
        archive.addfile(entry, io.BytesIO(source))
    if size > _NOTICE_SIZE:
        notify(
            f"Workers are sent {counted(count, 'file')} ({format_size(size)}) from {directory}. "
            "A .tuneryignore file there can leave some out."
        )
