"""A job's output, from the files that its run history names."""

import re
from typing import TYPE_CHECKING

from tunery.jobs.service import JobStatus
from tunery.model.errors import InputError

if TYPE_CHECKING:
    from tunery.jobs.azureml.client import AzureClient

Cursor = dict[str, int]
"""How many bytes of each file have been given out."""

_LOG_TAIL_BYTES = 64_000
_OUTPUT = re.compile(r"user_logs/(?:.*/)?std_log_?(.*)\.txt$")


def tail(client: "AzureClient", job: JobStatus) -> str:
    try:
        ends = (
            _labelled(name, client.read(url, max(0, size - _LOG_TAIL_BYTES), size))
            for name, url, size in _files(client, job)
        )
        return client.shown("".join(ends))
    except InputError as error:
        return f"Its output can't be read from here: {error}"


def since(client: "AzureClient", job: JobStatus, cursor: Cursor) -> tuple[str, Cursor]:
    text, cursor = "", dict(cursor)
    for name, url, size in _files(client, job):
        start = cursor.get(name, 0)
        if start > size:
            start = 0  # The job was started again.
        data = client.read(url, start, size)
        if not job.has_ended:
            # The rest may end within a character or a secret.
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        cursor[name] = start + len(data)
        text += _labelled(name, data)
    return client.shown(text), cursor


def _files(client: "AzureClient", job: JobStatus) -> list[tuple[str, str, int]]:
    urls = client.details(job.id).get("logFiles") or {}
    names = sorted(filter(_OUTPUT.search, urls))
    return [(name, urls[name], client.size(urls[name])) for name in names]


def _labelled(name: str, data: bytes) -> str:
    """Each machine of a job with several has a file of its own."""
    text, match = data.decode(errors="replace"), _OUTPUT.search(name)
    if not match or not match[1]:
        return text
    return "".join(f"[{match[1]}] {line}\n" for line in text.splitlines())
