"""What kind of file system a folder is on."""

from pathlib import Path

import psutil

_NETWORK = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "9p",
    "afs",
    "panfs",
    "glusterfs",
    "wekafs",
    "virtiofs",
    "fuse.",
)


def is_on_network(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # Of two mounts in one place, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK)
