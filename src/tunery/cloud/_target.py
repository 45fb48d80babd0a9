"""A launch's target, which runs its jobs, and its storage, where the jobs keep their sweep."""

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

_DEFAULT_STORAGE = f"{layout.RUNS}/launched"
_BUCKETS_ON_VERTEX = "/gcs/"
_EXAMPLE_SCHEMES = {"vertex": "gs", "azureml": "az"}
"""The URL scheme that error messages suggest for each target."""


class LaunchTarget:
    """The job service that a launch goes to, made from the `target` argument.

    Creating it makes no network call.
    """

    def __init__(self, target: object) -> None:
        with under("target"):
            chosen = _parse_target(target)
            self.name, self.arguments = chosen.name, chosen.arguments
            self.service: JobService = TARGETS.make(chosen)
        self.is_cloud = self.name in ("vertex", "azureml")
        self.shares_files = self.name in ("local", "slurm")

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn a transient error into a `LaunchError`, for calls that won't be tried again."""
        try:
            yield
        except OSError as error:
            cause = str(error).rstrip(".")
            raise LaunchError(
                f"{self.service.title} can't be reached: {cause}. Try again when it is back."
            ) from None


def _parse_target(target: object) -> Algorithm:
    if isinstance(target, str):
        return Algorithm(target.lower())
    if isinstance(target, Mapping) and isinstance(target.get("name"), str):
        arguments = {str(key): value for key, value in target.items() if key != "name"}
        return Algorithm(target["name"].lower(), arguments)
    # It is not quoted, since it may hold secrets.
    raise InputError("must be a name, such as 'vertex', or a mapping of `name` and arguments.")


class LaunchStorage:
    """The folder or bucket in which a launch's jobs keep their sweep.

    `inside` is the storage as the jobs name it, and `outside` is the same as this machine names it.
    Both are None if the launch has no storage.
    """

    def __init__(self, storage: str | None, target: LaunchTarget, num_jobs: int) -> None:
        self._target, self._num_jobs = target, num_jobs
        url = storage or (_DEFAULT_STORAGE if target.shares_files else None)
        with under("storage"):
            self.inside = self.outside = storage_at(url, Path.cwd()) if url else None
            if self.inside and self._is_bucket_mount(self.inside):
                self.outside = Storage(f"gs://{self.inside.url.removeprefix(_BUCKETS_ON_VERTEX)}")

    def problem(self) -> InputError | None:
        """Return an error if the jobs could not share this storage, or else None.

        This makes no network call.
        """
        example = f"such as {_EXAMPLE_SCHEMES.get(self._target.name, 's3')}://bucket/runs"
        if self.outside is None:
            if self._num_jobs == 1:
                return None
            cause = f"{self._num_jobs} jobs share a sweep through it. Name a bucket, {example}."
        elif self.outside.is_folder and not self._may_be_mounted():
            cause = (
                f"{self.outside.shown} is a folder of this machine, which jobs on "
                f"{self._target.service.title} can't reach. Name a bucket, {example}."
            )
        elif not self.outside.is_folder and not _is_bucket_url(self.outside.shown):
            cause = f"{self.outside.shown} is no bucket's address. Name one, {example}."
        else:
            return None
        return InputError(cause, ("storage",))

    def check(self, sweep: str) -> None:
        """Raise if the storage can't be used, or if a sweep of this name is running there."""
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
        """Return True if the jobs might be able to see a folder of this machine."""
        if self._target.name == "kubernetes":
            return "volumeMounts" in repr(self._target.arguments)
        return not self._target.is_cloud


def _is_bucket_url(url: str) -> bool:
    scheme, _, rest = url.partition("://")
    return scheme in fsspec.available_protocols() and " " not in rest.partition("/")[0]
