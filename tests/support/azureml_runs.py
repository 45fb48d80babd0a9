"""A job of the fake Azure ML. Bash really runs its command, once for each instance."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from support.azureml_rules import seconds
from support.project import MARKER

PREEMPTED = "AzureMLCompute job failed. PreemptionError: Nodes of this job got pre-empted."

# This machine's files, with the image's folder at /app. As on Azure, the job starts elsewhere.
_CONTAINER = """
    set -e; root=$1 app=$2 command=$3
    mount -t tmpfs none "$root"
    for path in /*; do
        if [ -L "$path" ]; then cp -P "$path" "$root"
        elif [ -d "$path" ] && [ "$path" != /app ]; then
            mkdir "$root$path"; mount --rbind "$path" "$root$path"
        fi
    done
    mkdir "$root/app"; mount --bind "$app" "$root/app"
    exec chroot "$root" bash -c "$command"
"""


class Run:
    def __init__(self, name, job, app, folder):
        """`app` is the folder that the job's image has at /app, or None if there is no image."""
        self.name, self.job, self.folder, self._app = name, job, folder, app
        self.status, self.error, self.starts = "Queued", None, 0
        self.times = {"createdUtc": _now()}
        self._outcome, self._processes, self._thread = None, [], None
        self._lock = threading.Lock()

    def start(self):
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def stop(self, status, error=None, how=signal.SIGTERM):
        """Stop the job. If the status is Queued, it is started again."""
        with self._lock:
            self._outcome = (status, error)
            if self._thread is None:
                self.status, self.error = self._outcome
            for process in self._processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, how)

    def close(self):
        self.stop("Canceled", how=signal.SIGKILL)
        if self._thread:
            self._thread.join()

    def log_files(self):
        return [str(file.relative_to(self.folder)) for file in self.folder.glob("*_logs/*.txt")]

    def _run(self):
        if self._app is None:
            self.error = "AzureMLCompute job failed. Failed to pull Docker image: manifest unknown."
            self.status = "Failed"
            return
        while (outcome := self._attempt())[0] == "Queued":
            self.status = "Queued"
        self.times["endTimeUtc"] = _now()
        self.error, self.status = outcome[1], outcome[0]

    def _attempt(self):
        count = self.job.get("resources", {}).get("instanceCount", 1)
        with self._lock:
            if self._outcome and self._outcome[0] != "Queued":
                return self._outcome
            self._outcome, self.times["startTimeUtc"] = None, _now()
            self._processes = [self._spawn(rank, count) for rank in range(count)]
            self.status, self.starts = "Running", self.starts + 1
        limit = seconds(self.job["limits"]["timeout"]) if "limits" in self.job else None
        try:
            codes = [process.wait(limit) for process in self._processes]
        except subprocess.TimeoutExpired:
            self.stop("Canceled")
            codes = [process.wait() for process in self._processes]
        with self._lock:
            self._processes = []
        if self._outcome or not any(codes):
            return self._outcome or ("Completed", None)
        return "Failed", (
            f"Execution failed. User process 'python' exited with status code {max(codes)}. "
            "Please check log file 'user_logs/std_log.txt' for error details. Error: quota"
        )

    def _spawn(self, rank, count):
        env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(self.folder),
            MARKER: os.environ.get(MARKER, ""),
            "AZUREML_RUN_ID": self.name,
            **self.job.get("environmentVariables", {}),
        }
        log = "std_log.txt"
        if "distribution" in self.job:
            log = f"std_log_process_{rank}.txt"
            cluster = {"worker": [f"127.0.0.1:{2222 + each}" for each in range(count)]}
            task = {"type": "worker", "index": rank}
            env["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        for folder in ("user_logs", "system_logs", "root"):
            (self.folder / folder).mkdir(parents=True, exist_ok=True)
        (self.folder / "system_logs" / "lifecycler.txt").write_text("Azure's own words\n")
        arguments = (self.folder / "root", self._app, self.job["command"])
        with (self.folder / "user_logs" / log).open("wb") as output:
            return subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", _CONTAINER, "sh", *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


def _now():
    return datetime.now(UTC).isoformat()
