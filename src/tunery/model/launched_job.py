"""What a launched job is told about its launch, through its environment."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from tunery.model.errors import InputError

REMOTE = ("TUNERY_REMOTE", "TF_KERAS_RUNNING_REMOTELY")
TUNER_ID = ("TUNERY_TUNER_ID", "KERASTUNER_TUNER_ID")
RANK, REPLICAS = "TUNERY_RANK", "TUNERY_REPLICAS"
"""Which of its job's machines this is, and how many the job has."""
STORAGE = "TUNERY_STORAGE"
_CLONE = "TUNERY_CLONE"


class LaunchedJob(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One of the jobs of a launch that has `storage`. They all share its sweeps."""

    launch: str
    """The launch's id, which names a sweep that has no `path`."""
    index: int
    """The job with 0 hosts the controller."""
    count: int
    announced: str
    """The name in the `sweep_url` that the user was given. It leads to the first sweep."""
    cpus: float | None = None
    """Its share of a machine that it can see more of."""
    transport: Literal["mailbox", "direct"] = "mailbox"
    storage: str = ""

    def variables(self) -> dict[str, str]:
        """`storage` is apart, since it may hold a key."""
        rest = msgspec.structs.replace(self, storage="")
        return {_CLONE: msgspec.json.encode(rest).decode(), STORAGE: self.storage}


def launched_job_in(variables: Mapping[str, str]) -> LaunchedJob | None:
    if not (text := variables.get(_CLONE)):
        return None
    try:
        launched_job = msgspec.json.decode(text, type=LaunchedJob)
        return msgspec.structs.replace(launched_job, storage=variables[STORAGE])
    except (msgspec.DecodeError, KeyError):
        raise InputError(
            f"{_CLONE} is not as this release of Tunery sets it. Unset it, or launch again."
        ) from None


def without_launched_job(variables: Mapping[str, str]) -> dict[str, str]:
    """For processes whose own sweeps are none of the launch's."""
    return {name: value for name, value in variables.items() if name not in (_CLONE, STORAGE)}
