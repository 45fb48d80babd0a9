"""The process that outlives the launcher, runs a job's replicas, and notes how they ended."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from tunery.jobs import supervision
from tunery.jobs.supervision import describe_exit
from tunery.storage.files import FolderStorage, state_folder
from tunery.transport import process_tree


def jobs_home() -> Path:
    return state_folder("local-jobs")


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log"

    def create(self, group: str, gpus: list[str]) -> IO[bytes]:
        """Returns the lock, which is held before the job can be seen."""
        self.path.mkdir(exist_ok=True)
        lock = (self.path / "lock").open("wb")
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.log.touch()
        self._write("job.json", {"group": group, "submitted": time.time(), "gpus": gpus})
        return lock

    def description(self) -> dict[str, Any] | None:
        return self._read("job.json")

    def is_supervised(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def cancel(self) -> None:
        (self.path / "cancelled").touch()

    def is_cancelled(self) -> bool:
        return (self.path / "cancelled").exists()

    def end(self, status: int) -> None:
        phase, cause = "failed" if status else "succeeded", describe_exit(status)
        if self.is_cancelled():
            phase, cause = "cancelled", "it was cancelled"
        self._write("ending.json", {"phase": phase, "cause": cause})

    def ending(self) -> dict[str, Any]:
        """Of a job that is no longer supervised."""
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
    """It comes through a pipe, since it may hold secrets."""

    folder: str
    argv: list[str]
    variables: list[dict[str, str]]
    """By rank."""
    grace: float
    is_restartable: bool


def supervise(request: SupervisorRequest) -> None:
    folder = JobFolder(Path(request.folder))
    signal.signal(signal.SIGTERM, lambda *_: folder.cancel())
    process_tree.adopt_orphans()

    def run() -> int:
        ports = supervision.free_ports(len(request.variables))
        peers = [supervision.address("127.0.0.1", port) for port in ports]
        replicas = [
            subprocess.Popen(
                supervision.wrapper_command(request.argv, request.grace),
                env={**os.environ, **own, **supervision.replica_variables(rank, peers)},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # A program may signal its whole group.
            )
            for rank, own in enumerate(request.variables)
        ]
        status = supervision.run_together(replicas, folder.is_cancelled)
        process_tree.kill_other_children(spared=())
        return status

    def should_restart() -> bool:
        return request.is_restartable and not folder.is_cancelled()

    folder.end(supervision.with_restarts(run, should_restart))


if __name__ == "__main__":
    given = SupervisorRequest(*json.load(sys.stdin))
    # The launcher waits for its child, and so is left with none.
    if os.fork() == 0:
        supervise(given)
