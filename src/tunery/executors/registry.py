"""Choosing where a sweep's hosts come from, by the `executor`, `storage` and `listen` options.

This runs in the controller's process, while the sweep is planned.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.jobs.registry import JOB_SERVICES
from tunery.model.errors import InputError, under
from tunery.model.options import Options
from tunery.model.registry import Registry
from tunery.model.resources import Request
from tunery.model.spec import Algorithm

if TYPE_CHECKING:
    from tunery.executors.remote.job_provider import JobProvider
    from tunery.executors.remote.provider import Provider
    from tunery.executors.ssh.hosts import SshSettings
    from tunery.jobs.containers import JobImage
    from tunery.storage.location import Storage

WITHOUT_PROVIDER = ("local", "lent")
"""The executors that don't ask any service for machines."""
PROVIDERS = Registry(
    "executor", "executors", {"ray": "ray.provider.RayProvider", "ssh": "ssh.hosts.SshSettings"}
)
"""The executors that take arguments and are not job services."""

# Optuna's `storage` is a database URL, so users may give one here by mistake.
_DATABASE = re.compile(r"(sqlite|mysql|postgres(ql)?|redis)(\+\w+)?://")
_WITHOUT_SHARED_DISK = ("kubernetes", "vertex", "azureml")


class ExecutorChoice:
    """The provider, the storage and the listening address that the options ask for.

    Creating it checks the options, and contacts no service. Relative paths start at `directory`.
    Each of `provider`, `ssh`, `storage` and `listen` is None if the sweep doesn't use it.
    """

    def __init__(self, options: Options, directory: Path) -> None:
        self.name = options.executor.name
        self.is_one_machine = self.name == "local" and not (options.storage or options.listen)
        self.provider: Provider | None = None
        self.ssh: SshSettings | None = None
        self._image: JobImage | None = None
        self._jobs: JobProvider | None = None
        self._is_quiet = options.quiet
        self.storage: Storage | None = None
        self.listen: tuple[str, int] | None = None
        with under("executor"):
            made = _make(options.executor)
            if self.name in JOB_SERVICES.classes:
                from tunery.executors.remote import job_provider

                self._image = _image(made, options.storage, directory)
                made = self._jobs = job_provider.JobProvider(made, self._image)
            if self.name == "ssh":
                self.ssh = made
            else:
                self.provider = made
        if self.name in JOB_SERVICES.classes and options.workers is None:
            raise InputError(
                f"on {self.name}, each worker is a job that takes queue time or money. "
                "Set `workers` to the number of trials that may run at once.",
                ("executor",),
            )
        if self.name in _WITHOUT_SHARED_DISK and not options.storage:
            raise InputError(
                f"workers on {self.name} find the sweep through `storage`. Set that to a bucket "
                "that they and this machine can reach.",
                ("executor",),
            )
        if options.storage:
            with under("storage"):
                self.storage = storage_at(options.storage, directory)
        if options.listen:
            from tunery.transport.addresses import parse_address

            with under("listen"):
                self.listen = parse_address(options.listen)

    def check(self, usual: Request, notify: Callable[[str], None]) -> None:
        """Check that the storage can be used, and that the provider can run a trial.

        Args:
            usual: The resources of a typical trial.
            notify: Called with each of the job service's warnings.
        """
        if self.storage:
            with under("storage"):
                self.storage.check()
        if self.provider:
            self.provider.check(usual)
        for warning in self._jobs.warnings(usual) if self._jobs else ():
            notify(warning)

    def publish_image(self) -> None:
        """Build and push the workers' image, if `build` asks for one.

        This may cost money, so call it after all the checks.
        """
        if self._image:
            with under("executor"):
                self._image.publish(self._print_progress)

    def _print_progress(self, line: str) -> None:
        if not self._is_quiet:
            print(line, file=sys.stderr)


def storage_at(url: str, directory: Path) -> "Storage":
    """Return the storage that `url` names. A relative path starts at `directory`."""
    from tunery.storage.location import Storage

    if _DATABASE.match(url):
        raise InputError(
            "it is a folder or a bucket that a cluster's machines share, not a database. To keep "
            "a sweep and resume it, give `path`, a folder."
        )
    is_path = "://" not in url
    return Storage(os.path.abspath(directory / os.path.expanduser(url)) if is_path else url)


def _make(executor: Algorithm) -> Any:
    """Create the provider or job service that `executor` names. Return None if it needs none."""
    for registry in (PROVIDERS, JOB_SERVICES):
        if executor.name in registry.classes:
            return registry.make(executor)
    JOB_SERVICES.check(executor, [*WITHOUT_PROVIDER, *PROVIDERS.classes])
    return None


def _image(service: Any, storage: str | None, directory: Path) -> "JobImage | None":
    """Return the image to build for `service`, or None if `build` is not set."""
    if getattr(service, "build", False) is False:
        return None
    from tunery.jobs.containers import JobImage

    return JobImage(service, storage, directory)
