"""The environment variables that tell a job about the launch that it belongs to.

`tunery.cloud` sets them when it submits the job, and `tn.run` reads them inside the job.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from tunery.model.errors import InputError

REMOTE = ("TUNERY_REMOTE", "TF_KERAS_RUNNING_REMOTELY")
TUNER_ID = ("TUNERY_TUNER_ID", "KERASTUNER_TUNER_ID")
RANK, REPLICAS = "TUNERY_RANK", "TUNERY_REPLICAS"
"""The variables for this machine's index in its job, and for the job's number of machines."""
STORAGE = "TUNERY_STORAGE"
_JOB_VARIABLE = "TUNERY_CLONE"


class LaunchedJob(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One of the jobs of a launch that has `storage`. They all share its sweeps."""

    launch: str
    """The launch's id, which names a sweep that has no `path`."""
    index: int
    """The job's index in the launch. Job 0 runs the controller."""
    count: int
    """The number of jobs in the launch."""
    announced: str
    """The name in the `sweep_url` that the user was given. It leads to the first sweep."""
    cpus: float | None = None
    """The CPUs that the job may use, if it can see more than its share of the machine."""
    transport: Literal["mailbox", "direct"] = "mailbox"
    storage: str = ""

    def variables(self) -> dict[str, str]:
        """Return the job's variables. `storage` gets its own, since it may hold a secret."""
        rest = msgspec.structs.replace(self, storage="")
        return {_JOB_VARIABLE: msgspec.json.encode(rest).decode(), STORAGE: self.storage}


def launched_job_in(variables: Mapping[str, str]) -> LaunchedJob | None:
    """Return the job that the variables describe, or None outside a launched job."""
    if not (text := variables.get(_JOB_VARIABLE)):
        return None
    try:
        launched_job = msgspec.json.decode(text, type=LaunchedJob)
        return msgspec.structs.replace(launched_job, storage=variables[STORAGE])
    except (msgspec.DecodeError, KeyError):
        raise InputError(
            f"{_JOB_VARIABLE} is not as this release of Tunery sets it. Unset it, or launch again."
        ) from None


def without_launched_job(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without the job's, for a process that must not join its sweeps."""
    return {
        name: value for name, value in variables.items() if name not in (_JOB_VARIABLE, STORAGE)
    }
