"""What the benchmarks that time other libraries share."""

from pathlib import Path
from tempfile import TemporaryDirectory

WORKLOADS = Path(__file__).resolve().parent / "workloads"

Setup = tuple[str, str]
"""A library, and the variant of it that its workload script is asked for."""


def scratch_folder() -> TemporaryDirectory[str]:
    """Under the working directory: the temporary one may be in memory, where syncs are free."""
    return TemporaryDirectory(dir=Path.cwd(), prefix=".benchmark-")
