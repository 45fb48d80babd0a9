"""Finding the CPUs, memory and GPUs that this process may use, in a controller or an agent."""

import os
from contextlib import suppress
from pathlib import Path

from tunery.jobs.local.gpus import visible_gpus
from tunery.model.resources import Capacity

_CGROUP = Path("/sys/fs/cgroup")


def capacity() -> Capacity:
    """Return the resources of this machine, within any limits that its container sets."""
    return Capacity(_cpus(), _memory(), visible_gpus())


def _cpus() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # A container sees all of the host's cores, whatever its quota.
    match _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us") + _cgroup_numbers(
        "cpu/cpu.cfs_period_us"
    ):
        case [quota, period]:
            return max(1, min(cores, round(quota / period)))
    return cores


def _memory() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(
        [
            installed,
            *_cgroup_numbers("memory.max"),
            *_cgroup_numbers("memory/memory.limit_in_bytes"),
        ]
    )


def _cgroup_numbers(name: str) -> list[int]:
    """Return the numbers in the cgroup file `name`, or an empty list if it can't be read."""
    with suppress(OSError):
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    return []
