"""What this process may use of its machine."""

import os
import shutil
import subprocess
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from tunery.model.resources import Capacity

_CGROUP = Path("/sys/fs/cgroup")


def capacity() -> Capacity:
    return Capacity(_cpus(), _memory(), _devices())


def _cpus() -> int:
    can_ask = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if can_ask else os.cpu_count() or 1
    # A container sees all of the host's cores, whatever its quota.
    match _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us") + _limits("cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return max(1, min(cores, round(quota / period)))
    return cores


def _memory() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def _limits(name: str) -> list[int]:
    with suppress(OSError):
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    return []


def _devices() -> tuple[str, ...]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is not None:
        # CUDA itself stops reading at the first entry that names no device, such as -1.
        entries = (entry.strip() for entry in mask.split(","))
        named = takewhile(lambda entry: entry.isdigit() or entry[:4] in ("GPU-", "MIG-"), entries)
        return tuple(dict.fromkeys(named))
    if shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout
            count = sum(line.startswith(b"GPU ") for line in listing.splitlines())
            return tuple(map(str, range(count)))
    return ()
