"""Sends a trial's export to the page as a tar file, so that a browser never names a path."""

import json
import os
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from starlette.responses import StreamingResponse

from tunery.model import layout
from tunery.results.export import write_export
from tunery.storage.temporary import temporary_folder
from tunery.web.logs import ForeignFileError
from tunery.web.page_trial import find_trial
from tunery.web.registry import OpenSweep

_CHUNK_BYTES = 1 << 20


def export_of(sweep: OpenSweep, id: int) -> StreamingResponse:
    """Return a download of the trial's export. A header has the export's remarks."""
    _refuse_links(sweep, id)
    stem = re.sub(r"[^\w.-]+", "-", sweep.name, flags=re.ASCII).strip(".-")[:80] or "sweep"
    name = f"{stem}-trial-{id}"
    # The file has no name, so it goes when it is closed or the process ends.
    archive = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with temporary_folder() as scratch, tarfile.open(fileobj=archive, mode="w") as tar:
            folder, record = write_export(sweep.source, scratch / name, id)
            tar.add(folder, name)
    except BaseException:
        archive.close()
        raise
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.tar"',
        "Content-Length": str(archive.tell()),
        "Tunery-Remarks": json.dumps(record["remarks"]),
    }
    return StreamingResponse(_chunks(archive), headers=headers, media_type="application/x-tar")


def _refuse_links(sweep: OpenSweep, id: int) -> None:
    """Raise `ForeignFileError` if the export would follow a link to a file that is not the trial's.

    Links below the trial's work folder do no harm, since an export leaves out those that lead out.
    """
    with sweep.source.reading() as sweep_state:
        checkpoint = find_trial(sweep_state, id).checkpoint
    top = sweep.source.folder.resolve()
    configs = top.glob(layout.config_of(id, ".*"))
    copied = [top / layout.log_of(id), top / layout.work_of(id), *configs]
    homes = {path: path for path in copied}
    if checkpoint:
        saved = top / checkpoint.path
        homes |= dict.fromkeys([saved, *saved.rglob("*")], saved)
    for path, home in homes.items():
        if not Path(os.path.realpath(path)).is_relative_to(home):
            raise ForeignFileError(
                f"the path {os.path.relpath(path, top)} leads through a link, and only the sweep's "
                "own files are served. Use `tunery export` instead."
            )


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
