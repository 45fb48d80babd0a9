"""`run`, `run_cloudtuner` and `remote`. A launched job calls them too, so they import late."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tunery.model.launched_job import REMOTE

if TYPE_CHECKING:
    from tunery.cloud._configs import DockerConfig, MachineConfig
    from tunery.cloud._settings import LaunchSettings

File = str | os.PathLike[str]

_OLDER_KEYWORDS = {
    "docker_base_image": "parent_image",
    "docker_image_bucket_name": "image_build_bucket",
}


def remote() -> bool:
    """Whether this is a launched job, where `run` and `run_cloudtuner` do nothing."""
    return any(os.environ.get(name) for name in REMOTE)


def run(
    entry_point: File | None = None,
    requirements_txt: File | None = None,
    docker_config: "DockerConfig | Literal['auto']" = "auto",
    distribution_strategy: Literal["auto"] | None = "auto",
    chief_config: "MachineConfig | Literal['auto']" = "auto",
    worker_config: "MachineConfig | Literal['auto']" = "auto",
    worker_count: int = 0,
    entry_point_args: Sequence[str] | None = None,
    stream_logs: bool = False,
    job_labels: Mapping[str, str] | None = None,
    service_account: str | None = None,
    *,
    target: str | Mapping[str, Any] = "vertex",
    storage: File | None = None,
    dry_run: bool = False,
    **kwargs: Any,
) -> dict[str, Any] | None:
    """Launches one job.

    Args:
        entry_point: A script, a notebook or a sweep file. By default, the notebook or script that
            is calling; a script then exits once it is submitted.
        requirements_txt: A file of packages to install in the image.
        docker_config: Where the image goes, what it starts from, and what builds it.
        distribution_strategy: "auto" sets up what the script's framework needs. None doesn't.
        chief_config: The job's first machine. "auto" has a T4 in a cloud, and elsewhere one CPU.
        worker_config: Each of its other machines.
        worker_count: How many of those there are.
        entry_point_args: For the entry point. A script that launches itself passes on its own.
        stream_logs: Print the job's output until it ends, and raise unless it succeeds.
        job_labels: For finding the job and its costs.
        service_account: Whom the job runs as.
        target: "vertex", "azureml", "kubernetes", "slurm", "ray" or "local"; or a mapping of
            `name` and that target's arguments.
        storage: A folder or URL that the job and this machine reach, where its sweep is kept.
        dry_run: Build and submit nothing, and return `dockerfile`, `files` and `requests`.

    Returns:
        `job_id`, `docker_image` and `sweep_url`; or None inside a launched job.

    Raises:
        TuneryError: The launch or the job failed. For a bad value, it is a `ValueError` too.
    """
    given = dict(locals())
    if remote():
        return None
    result = _launch(1, given.pop("kwargs") | given)
    return result if dry_run else {"job_id": result.pop("job_ids")[0], **result}


def run_cloudtuner(num_jobs: int = 1, **kwargs: Any) -> dict[str, Any] | None:
    """Launches `num_jobs` clones of one job, which share its sweep. The keywords are `run`'s.

    Returns:
        `job_ids`, `docker_image` and `sweep_url`; or None inside a launched job.
    """
    return None if remote() else _launch(num_jobs, kwargs)


def _launch(num_jobs: int, given: dict[str, Any]) -> dict[str, Any]:
    from tunery.cloud._errors import as_bad_values
    from tunery.cloud._launch import Launch
    from tunery.cloud._tracking import follow
    from tunery.display.text import write

    with as_bad_values():
        settings = _settings(num_jobs, given)
        launch = Launch(settings)
        for warning in launch.warnings:
            warnings.warn(warning, stacklevel=3)
        if settings.is_dry:
            return launch.preview()
        record = launch.submit()
        if launch.entry.is_calling_script:
            write(record.summary(), sys.stdout)
        if settings.is_followed:
            follow(record, settings.target, sys.stdout)
    if launch.entry.is_calling_script:
        sys.exit(0)
    return record.result()


def _settings(num_jobs: int, given: dict[str, Any]) -> "LaunchSettings":
    import inspect
    from dataclasses import replace

    from tunery.cloud._errors import UnknownKeyword
    from tunery.cloud._settings import LaunchSettings
    from tunery.model.errors import unknown

    parameters = inspect.signature(run).parameters
    defaults = {name: each.default for name, each in parameters.items() if name != "kwargs"}
    for name in given:
        if name == "num_jobs":
            raise UnknownKeyword("`run` launches one job. For `num_jobs`, call `run_cloudtuner`.")
        if name not in defaults and name not in _OLDER_KEYWORDS:
            raise UnknownKeyword(unknown("keyword", name, defaults))
    settings = LaunchSettings.parse({**defaults, **given, "num_jobs": num_jobs})
    docker = settings.docker
    older = {new: getattr(docker, new) or given.get(old) for old, new in _OLDER_KEYWORDS.items()}
    return replace(settings, docker=replace(docker, **older))
