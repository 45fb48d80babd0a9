"""Where a launch's jobs keep their sweep."""

from pathlib import Path

import fsspec

from tunery.cloud._target import LaunchTarget
from tunery.executors.registry import storage_at
from tunery.model import layout
from tunery.model.errors import InputError, under
from tunery.record.mirror_claims import is_claimed
from tunery.storage.location import Storage

_BY_DEFAULT = f"{layout.RUNS}/launched"
_BUCKETS_ON_VERTEX = "/gcs/"
_EXAMPLES = {"vertex": "gs", "azureml": "az"}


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
