"""What is uploaded for a job: the project's files, and Tunery itself."""

import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tunery
from tunery.model.errors import InputError
from tunery.model.units import format_size
from tunery.storage.temporary import temporary_folder

_LARGEST = 100 * 2**20  # What the dashboard takes in one request.


class Uploads(NamedTuple):
    working_dir: str
    tunery: str


@contextmanager
def staged(files: Mapping[str, Path | bytes]) -> Iterator[Uploads]:
    """Copies, since Ray reads a folder several times, and loses one that changes meanwhile."""
    with temporary_folder() as folder:
        write(files, archive := Path(folder, "project.zip"))
        own, compiled = Path(tunery.__file__).parent, shutil.ignore_patterns("__pycache__")
        copy = shutil.copytree(own, Path(folder, "tunery"), ignore=compiled)
        yield Uploads(str(archive), str(copy))


def check_size(files: Mapping[str, Path | bytes]) -> None:
    sizes = {
        name: len(file) if isinstance(file, bytes) else file.stat().st_size
        for name, file in files.items()
    }
    if (total := sum(sizes.values())) > _LARGEST:
        raise InputError(
            f"the project's files are {format_size(total)}, and Ray takes {format_size(_LARGEST)}. "
            f"List the large ones, such as {max(sizes, key=sizes.__getitem__)}, in an ignore file."
        )


def write(files: Mapping[str, Path | bytes], archive: Path) -> None:
    """The same files give the same bytes, which Ray uploads once. It filters no archive."""
    with zipfile.ZipFile(archive, "w") as packed:
        for name, file in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            is_program = isinstance(file, Path) and os.access(file, os.X_OK)
            entry.external_attr = (0o100755 if is_program else 0o100644) << 16
            content = file if isinstance(file, bytes) else file.read_bytes()
            packed.writestr(entry, content, zipfile.ZIP_DEFLATED)
