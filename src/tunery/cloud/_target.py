"""Where a launch goes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tunery.cloud._errors import LaunchError
from tunery.jobs.registry import TARGETS
from tunery.jobs.service import JobService
from tunery.model.errors import InputError, under
from tunery.model.spec import Algorithm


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
