"""A program that prints a Slurm task's rank, an address for its peers, and its node's name.

The batch script of a job with several replicas runs it once per task, before the job's command.
"""

import os
import socket
import subprocess
from contextlib import suppress

from tunery.jobs.supervision import address, free_ports


def _host() -> str:
    """Return this node's address. Its name in Slurm might not resolve."""
    command = ("sinfo", "--noheader", f"--nodes={os.environ['SLURMD_NODENAME']}", "--format=%o")
    with suppress(OSError, IndexError):
        return subprocess.run(command, capture_output=True, text=True).stdout.split()[0]
    return socket.gethostname()


def _port(rank: int, tasks: int) -> int:
    """Return a free port that no other task of the job can pick."""
    while True:
        for port in free_ports(16):
            if port // 2 % tasks == rank:  # Linux gives out only odd ports here.
                return port


if __name__ == "__main__":
    rank, tasks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    node = os.environ["SLURMD_NODENAME"]
    print("peer", rank, address(_host(), _port(rank, tasks)), node, flush=True)
