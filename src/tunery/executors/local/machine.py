"""This machine's limits: its usable CPUs, memory and GPUs, and kills for lack of memory.

This runs in a controller or an agent. In a container or a Slurm job, the limits are those of its
cgroup and of the cgroups above that.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from tunery.jobs.local.gpus import visible_gpus
from tunery.model.resources import Capacity
from tunery.transport.messages import Finished

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def capacity() -> Capacity:
    """Return the resources of this machine, within the limits of this process's cgroups."""
    return Capacity(_cpus(), _memory(), visible_gpus())


def _cpus() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # A container sees all of the host's cores, whatever its quota.
    for group in _cgroups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period]:
                cores = max(1, min(cores, round(quota / period)))
    return cores


def _memory() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    names = ("memory.max", "memory.limit_in_bytes")
    files = (group / name for group in _cgroups("memory") for name in names)
    return min([installed, *(limit for file in files for limit in _numbers(file))])


def _cgroups(controller: str) -> list[Path]:
    """Return the folder of this process's cgroup for `controller`, and then those above it.

    A container may have only the last, which is then its own cgroup.
    """
    paths: dict[str, str] = {}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path)
    # Version 1 has a tree for each controller. Version 2 has one tree, whose name is empty.
    tree = controller if controller in paths else ""
    own = Path(paths.get(tree, "").lstrip("/"))
    return [_CGROUP / tree / group for group in (own, *own.parents)]


def _numbers(file: Path) -> list[int]:
    """Return the numbers in a cgroup's file, or an empty list if it can't be read."""
    with suppress(OSError):
        return [int(word) for word in file.read_text().split() if word.isdigit()]
    return []


class MemoryWatch:
    """Detects trials that the kernel killed because memory ran out."""

    def __init__(self) -> None:
        self._explained = _count_oom_kills()

    def explain(self, finished: Finished) -> None:
        """Say in `finished.reason` that memory ran out, if the kernel counts a new such kill."""
        if finished.reason.startswith("killed by SIGKILL") and _count_oom_kills() > self._explained:
            self._explained += 1
            finished.reason = f"ran out of memory, and was {finished.reason}"


def _count_oom_kills() -> int:
    """Return the number of out-of-memory kills in this cgroup, or 0 if that is unknown."""
    names = ("memory.events", "memory.oom_control")
    for file in (group / name for group in _cgroups("memory") for name in names):
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
                return int(count[1])
    return 0
