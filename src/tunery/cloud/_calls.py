"""The public functions `run`, `run_cloudtuner` and `remote`.

A launched job calls them too, and there they do nothing. So they import the rest only when it is
needed.
"""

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
"""TensorFlow Cloud's older keywords for `run`, each with its field of `DockerConfig`."""


def remote() -> bool:
    """Return True inside a launched job, where `run` and `run_cloudtuner` do nothing.

    Example:
        ```python
        import tunery.cloud

        epochs = 100 if tunery.cloud.remote() else 1
        ```
    """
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
    """Launch a script, a notebook or a sweep file as one job on a cluster or in a cloud.

    Inside a launched job this does nothing, so a script can launch itself.

    Args:
        entry_point: The script, notebook or sweep file to run. The default is the calling
            notebook or script. A script that launches itself exits after the launch.
        requirements_txt: A file that lists the packages to install in the image.
        docker_config: Where the image is pushed, which image it starts from, and what builds it.
        distribution_strategy: "auto" sets up distributed training for the script's framework.
            None leaves that to the script.
        chief_config: The job's first machine. "auto" has a T4 in a cloud, and one CPU elsewhere.
        worker_config: Each of the job's other machines.
        worker_count: How many machines the job has besides the chief.
        entry_point_args: The entry point's arguments. By default, a script that launches itself
            passes on its own.
        stream_logs: True prints the job's output until it ends, and raises if it fails.
        job_labels: Labels for finding the job and its costs.
        service_account: The account that the job runs as.
        target: The service that runs the job: "vertex", "azureml", "kubernetes", "slurm", "ray"
            or "local". To give it arguments, use a mapping of `name` and those arguments.
        storage: The folder or URL where the job's sweep is kept. The job and this machine must
            both be able to reach it.
        dry_run: True only shows what would be done, and builds and submits nothing.
        **kwargs: TensorFlow Cloud's older keywords `docker_base_image` and
            `docker_image_bucket_name`. Use `docker_config` instead.

    Returns:
        A dictionary with the keys `job_id`, `docker_image` and `sweep_url`. For a dry run, the
            keys are `dockerfile`, `files` and `requests`. Inside a launched job, it is None.

    Raises:
        TuneryError: The launch or the job failed. For a bad value, it is also a `ValueError`.

    Example:
        ```python
        import tunery.cloud

        job = tunery.cloud.run("train.py", target="local", stream_logs=True)
        print(job["job_id"])
        ```
    """
    arguments = dict(locals())
    if remote():
        return None
    result = _launch(1, arguments.pop("kwargs") | arguments)
    return result if dry_run else {"job_id": result.pop("job_ids")[0], **result}


def run_cloudtuner(num_jobs: int = 1, **kwargs: Any) -> dict[str, Any] | None:
    """Launch several jobs that run the same script and share its sweep.

    Args:
        num_jobs: How many jobs to launch. Several jobs need `storage`, except on the targets
            "local" and "slurm".
        **kwargs: Any of the arguments of `run`.

    Returns:
        A dictionary with the keys `job_ids`, `docker_image` and `sweep_url`. For a dry run, the
            keys are `dockerfile`, `files` and `requests`. Inside a launched job, it is None.

    Raises:
        TuneryError: The launch or a job failed. For a bad value, it is also a `ValueError`.

    Example:
        ```python
        import tunery.cloud

        jobs = tunery.cloud.run_cloudtuner(3, entry_point="tune.py", target="local")
        print(jobs["sweep_url"])
        ```
    """
    return None if remote() else _launch(num_jobs, kwargs)


def _launch(num_jobs: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """Carry out a launch with `run`'s arguments. A script that launched itself exits here."""
    from tunery.cloud._errors import as_bad_values
    from tunery.cloud._launch import Launch
    from tunery.cloud._tracking import follow
    from tunery.display.text import write

    with as_bad_values():
        settings = _settings(num_jobs, arguments)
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


def _settings(num_jobs: int, arguments: dict[str, Any]) -> "LaunchSettings":
    """Check the keywords, fill in `run`'s defaults, and parse them all."""
    import inspect
    from dataclasses import replace

    from tunery.cloud._errors import UnknownKeyword
    from tunery.cloud._settings import LaunchSettings
    from tunery.model.errors import unknown

    parameters = inspect.signature(run).parameters
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if name != "kwargs"
    }
    for name in arguments:
        if name == "num_jobs":
            raise UnknownKeyword("`run` launches one job. For `num_jobs`, call `run_cloudtuner`.")
        if name not in defaults and name not in _OLDER_KEYWORDS:
            raise UnknownKeyword(unknown("keyword", name, defaults))
    settings = LaunchSettings.parse({**defaults, **arguments, "num_jobs": num_jobs})
    docker = settings.docker
    older = {
        new: getattr(docker, new) or arguments.get(old) for old, new in _OLDER_KEYWORDS.items()
    }
    return replace(settings, docker=replace(docker, **older))
