"""Declares the routes that only the dashboard's page uses. They are no part of the REST API.

Each route builds its own response, since FastAPI's encoder would take seconds for a large sweep.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.responses import StreamingResponse

from tunery.model.errors import InputError
from tunery.storage.temporary import temporary_folder
from tunery.web import page_cells, page_data, page_trial
from tunery.web.responses import StrictJson
from tunery.web.rest_routes import TheSweep

router = APIRouter(include_in_schema=False)
_MAX_CURVES = 100
_CHUNK_BYTES = 1 << 20


@router.get("/key")
async def browser_key(request: Request) -> Response:
    """Return the key by which other tabs of a signed-in browser get in, until the server ends."""
    return StrictJson({"key": request.app.state.browser_key})


@router.get("/changes")
def changes(sweep: TheSweep, cursor: str = "") -> Response:
    return StrictJson(page_data.changes_of(sweep, cursor))


@router.get("/summary")
def summary(sweep: TheSweep) -> Response:
    return StrictJson(page_data.summary_of(sweep))


@router.get("/analyses/{name}")
def analysis(sweep: TheSweep, name: Literal["advice", "importance", "explanation"]) -> Response:
    return StrictJson(sweep.analyses.get(name))


@router.get("/timeline")
def timeline(sweep: TheSweep, since: Annotated[int, Query(ge=0)] = 0) -> Response:
    return StrictJson(page_data.timeline_of(sweep, since))


@router.post("/filter")
def filter_trials(sweep: TheSweep, where: Annotated[str, Body(embed=True)]) -> Response:
    """Return the matching `ids`, or the `mistake`, which is usual while the user still types."""
    try:
        return StrictJson({"ids": page_cells.matching(sweep, where)})
    except InputError as error:
        return StrictJson({"mistake": error.message})


@router.post("/cells")
def cells(sweep: TheSweep, names: list[str], since: Annotated[int, Query(ge=0)] = 0) -> Response:
    return StrictJson(page_cells.cells_of(sweep, names, since))


@router.get("/curves")
def curves(
    sweep: TheSweep,
    metric: str,
    trial: Annotated[list[int], Query(max_length=_MAX_CURVES)],
    step: Annotated[list[float], Query(max_length=_MAX_CURVES)],
) -> Response:
    """Return each trial's curve of `metric`, starting at the `step` that is given for it."""
    wanted = zip(trial, step, strict=False)
    return StrictJson(
        [page_trial.curve_in(page_trial.history(sweep, id), metric, at) for id, at in wanted]
    )


@router.get("/trials/{id}")
def trial(sweep: TheSweep, id: int) -> Response:
    return StrictJson(page_trial.details_of(sweep, id))


@router.put("/trials/{id}/star")
def star(sweep: TheSweep, id: int, starred: Annotated[bool, Body(embed=True)]) -> Response:
    with sweep.source.reading() as sweep_state:
        page_trial.find_trial(sweep_state, id)
    sweep.annotation_folder().set_star(id, starred)
    return StrictJson({})


@router.put("/trials/{id}/note")
def note(
    sweep: TheSweep, id: int, text: Annotated[str, Body()], previous: Annotated[str, Body()]
) -> Response:
    """Replace the trial's note, unless it is no longer the `previous` one that the page showed."""
    with sweep.source.reading() as sweep_state:
        page_trial.find_trial(sweep_state, id)
    sweep.annotation_folder().set_note(id, text, previous)
    return StrictJson({})


@router.post("/trials/{id}/export")
def export(sweep: TheSweep, id: int) -> Response:
    """Return the trial's export as a tar file. So a browser never names a path on this machine."""
    import tarfile

    from tunery.results.export import write_export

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


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
