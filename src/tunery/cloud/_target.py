"""Where a launch goes, and where its jobs keep their sweep."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import fsspec

from tunery.cloud._errors import LaunchError
from tunery.executors.registry import storage_at
from tunery.jobs.registry import TARGETS
from tunery.jobs.service import JobService
from tunery.model import layout
from tunery.model.errors import InputError, under
from tunery.model.spec import Algorithm
from tunery.record.mirror import is_claimed
from tunery.storage.location import Storage

_BY_DEFAULT = f"{layout.RUNS}/launched"
_BUCKETS_ON_VERTEX = "/gcs/"
_EXAMPLES = {"vertex": "gs", "azureml": "az"}


class LaunchTarget:
    """Making one contacts nothing."""

    def __init__(self, given: object) -> None:
        with under("target"):
            chosen = _read(given)
            self.name, self.arguments = chosen.name, chosen.arguments
            self.service: JobService = TARGETS.make(chosen)
        self.is_cloud = self.name in ("vertex", "azureml")
        self.shares_files = self.name in ("local", "slurm")

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Makes one error of a passing fault, for where there is no waiting it out."""
        try:
            yield
        except OSError as error:
            cause = str(error).rstrip(".")
            raise LaunchError(
                f"{self.service.title} can't be reached: {cause}. Try again when it is back."
            ) from None


def _read(given: object) -> Algorithm:
    if isinstance(given, str):
        return Algorithm(given.lower())
    if isinstance(given, Mapping) and isinstance(given.get("name"), str):
        arguments = {str(key): value for key, value in given.items() if key != "name"}
        return Algorithm(given["name"].lower(), arguments)
    # It is not quoted, since it may hold secrets.
    raise InputError("must be a name, such as 'vertex', or a mapping of `name` and arguments.")


class LaunchStorage:
    """`inside` is the storage as jobs name it, and `outside` as this machine does."""

    def __init__(self, given: str | None, target: LaunchTarget, num_jobs: int) -> None:
        self._target, self._num_jobs = target, num_jobs
        url = given or (_BY_DEFAULT if target.shares_files else None)
        with under("storage"):
            self.inside = self.outside = storage_at(url, Path.cwd()) if url else None
            if self.inside and self._is_bucket_mount(self.inside):
                self.outside = Storage(f"gs://{self.inside.url.removeprefix(_BUCKETS_ON_VERTEX)}")

    def problem(self) -> InputError | None:
        """Why the jobs could not meet there. It asks no one."""
        example = f"such as {_EXAMPLES.get(self._target.name, 's3')}://bucket/runs"
        if self.outside is None:
            if self._num_jobs == 1:
                return None
            cause = f"{self._num_jobs} jobs share a sweep through it. Name a bucket, {example}."
        elif self.outside.is_folder and not self._may_be_mounted():
            cause = (
                f"{self.outside.shown} is a folder of this machine, which jobs on "
                f"{self._target.service.title} can't reach. Name a bucket, {example}."
            )
        elif not self.outside.is_folder and not _is_plausible(self.outside.shown):
            cause = f"{self.outside.shown} is no bucket's address. Name one, {example}."
        else:
            return None
        return InputError(cause, ("storage",))

    def check(self, sweep: str) -> None:
        if self.outside is None:
            return
        # A volume of the pods need not be mounted here.
        is_volume = self.outside.is_folder and self._target.name == "kubernetes"
        if not is_volume or Path(self.outside.url).is_dir():
            with under("storage"):
                self.outside.check()
                if is_claimed(home := self.outside.below(sweep)):
                    raise InputError(
                        f"a sweep is running at {home.shown}, or was less than a minute ago. Wait "
                        "for it, cancel it with `tunery jobs`, or give this one another `path`."
                    )

    def _is_bucket_mount(self, storage: Storage) -> bool:
        return self._target.name == "vertex" and storage.url.startswith(_BUCKETS_ON_VERTEX)

    def _may_be_mounted(self) -> bool:
        if self._target.name == "kubernetes":
            return "volumeMounts" in repr(self._target.arguments)
        return not self._target.is_cloud


def _is_plausible(url: str) -> bool:
    scheme, _, rest = url.partition("://")
    return scheme in fsspec.available_protocols() and " " not in rest.partition("/")[0]
