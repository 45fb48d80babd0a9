"""What the services that run no image have in common."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path

from tunery.jobs.service import Job
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor, secrets_in


def check_text(job: Job) -> None:
    if any("\0" in text for text in (*job.argv, *job.env, *job.env.values())):
        raise InputError("an argument or a variable holds a NUL character. Remove it.")


def refuse_chief(job: Job, title: str) -> None:
    if job.chief is not None:
        raise InputError(
            f"{title} gives every replica of a job the same resources. Give the chief and the "
            "workers the same config."
        )


def warnings_for_ignored_settings(job: Job, title: str, *, keeps_labels: bool = False) -> list[str]:
    settings = {
        "the image": job.image,
        "the machine type": job.machine.type,
        "the service account": job.service_account,
        "labels": job.labels and not keeps_labels,
    }
    names = [name for name, value in settings.items() if value]
    return [f"{title} has no use for {_listed(names)}, and ignores that."] if names else []


def shown_argv(job: Job) -> list[str]:
    return list(map(Redactor(secrets_in(job.env, job.argv)).text, job.argv))


def _listed(names: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


_LOG_TAIL_BYTES = 64_000


def read_log_tail(file: Path) -> str:
    with file.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")


def read_log_from(file: Path, offset: int | None) -> tuple[str, int]:
    """The text from `offset`, and the next offset. Half a character is left for the next call."""
    start = offset or 0
    try:
        with file.open("rb") as log:
            log.seek(start)
            data = log.read()
    except FileNotFoundError:
        return "", start
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text = decoder.decode(data)
    return text, start + len(data) - len(decoder.getstate()[0])
