"""This machine's limits: its usable CPUs, memory and GPUs, and kills for lack of memory.

This runs in a controller or an agent. In a container, the limits are those of its cgroup.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from tunery.jobs.local.gpus import visible_gpus
from tunery.model.resources import Capacity
from tunery.transport.messages import Finished

_CGROUP = Path("/sys/fs/cgroup")
_OOM_COUNTER_FILES = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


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
    for file in _OOM_COUNTER_FILES:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", Path(file).read_text(), re.MULTILINE):
                return int(count[1])
    return 0
