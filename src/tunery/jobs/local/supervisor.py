"""The process that runs a local job's replicas and records how they ended.

It outlives the launching process. The two communicate through the job's `JobFolder`.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from tunery import process_tree
from tunery.jobs import supervision
from tunery.jobs.supervision import describe_exit
from tunery.storage.files import state_folder
from tunery.storage.folder import FolderStorage


def jobs_home() -> Path:
    """Return the folder that holds one folder for each local job."""
    return state_folder("local-jobs")


class JobFolder:
    """The files that hold a local job's description, log and outcome."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log"

    def create(self, group: str, gpus: list[str]) -> IO[bytes]:
        """Create the job's files, and return its lock file, open and locked.

        The lock is taken before the job becomes visible, so that a new job never looks dead.
        """
        self.path.mkdir(exist_ok=True)
        lock = (self.path / "lock").open("wb")
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.log.touch()
        self._write("job.json", {"group": group, "submitted": time.time(), "gpus": gpus})
        return lock

    def description(self) -> dict[str, Any] | None:
        """Return the job's group, submission time and GPUs, or None if there is no such job."""
        return self._read("job.json")

    def is_supervised(self) -> bool:
        """Return True if the supervisor is alive, which is so while it holds the lock."""
        try:
            with (self.path / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def cancel(self) -> None:
        """Ask the supervisor to stop the job."""
        (self.path / "cancelled").touch()

    def is_cancelled(self) -> bool:
        return (self.path / "cancelled").exists()

    def end(self, status: int) -> None:
        """Record that the job ended with this exit status."""
        phase, cause = "failed" if status else "succeeded", describe_exit(status)
        if self.is_cancelled():
            phase, cause = "cancelled", "it was cancelled"
        self._write("ending.json", {"phase": phase, "cause": cause})

    def ending(self) -> dict[str, Any]:
        """Return the phase and cause of a job that is no longer supervised."""
        lost = {"phase": "failed", "cause": "its supervisor was killed, or the machine restarted"}
        return self._read("ending.json") or lost

    def _write(self, name: str, content: dict[str, Any]) -> None:
        FolderStorage().write(str(self.path / name), json.dumps(content).encode())

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return content


class SupervisorRequest(NamedTuple):
    """The job that a supervisor is to run. It is sent through a pipe, as it may hold secrets."""

    folder: str
    argv: list[str]
    variables: list[dict[str, str]]
    """The environment variables of each replica, in order of rank."""
    grace: float
    """The seconds between SIGTERM and SIGKILL."""
    is_restartable: bool


def supervise(request: SupervisorRequest) -> None:
    """Run the job to its end, with any restarts, and record the outcome."""
    folder = JobFolder(Path(request.folder))
    signal.signal(signal.SIGTERM, lambda *_: folder.cancel())
    process_tree.adopt_orphans()

    def run() -> int:
        ports = supervision.free_ports(len(request.variables))
        peers = [supervision.address("127.0.0.1", port) for port in ports]
        replicas = [
            subprocess.Popen(
                supervision.wrapper_command(request.argv, request.grace),
                env={**os.environ, **variables, **supervision.replica_variables(rank, peers)},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # A program may signal its whole group.
            )
            for rank, variables in enumerate(request.variables)
        ]
        status = supervision.run_together(replicas, folder.is_cancelled)
        process_tree.kill_other_children(spared=())
        return status

    def should_restart() -> bool:
        return request.is_restartable and not folder.is_cancelled()

    folder.end(supervision.with_restarts(run, should_restart))


if __name__ == "__main__":
    job_request = SupervisorRequest(*json.load(sys.stdin))
    # Detach: the launcher waits only for the parent, which exits at once.
    if os.fork() == 0:
        supervise(job_request)
