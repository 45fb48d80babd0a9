"""Count the requests that a mailbox makes to a bucket, with idle hosts or hosts that print.

The bucket is in memory and has no latency. The clock is real, so the default run takes nine
minutes. It uses little CPU time.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Sequence

from tunery.storage.location import Storage
from tunery.transport.mailbox import MailboxConnector, MailboxListener


class CountingBucket:
    """Stands in for the backend of a `Storage`, and counts a request for each file or listing."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()
        self._files: dict[str, bytes] = {}

    def is_transient(self, error: Exception) -> bool:
        return False

    def write(self, path: str, data: bytes) -> None:
        self.requests["write"] += 1
        self._files[path] = data

    def read(self, path: str) -> bytes | None:
        self.requests["read"] += 1
        return self._files.get(path)

    def names(self, path: str) -> list[str]:
        self.requests["list"] += 1
        return list({file[len(path) + 1 :].partition("/")[0] for file in self._below(path)})

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            self.requests["list"] += 1
            self.remove_files(self._below(path))

    def remove_files(self, paths: Sequence[str]) -> None:
        for path in paths:
            self.requests["remove"] += 1
            self._files.pop(path, None)

    def _below(self, path: str) -> list[str]:
        prefix = f"{path}/"
        return [file for file in list(self._files) if file.startswith(prefix)]


class CountingReceiver:
    """Counts the frames that arrive, and the connections that are lost."""

    def __init__(self) -> None:
        self.frames = self.lost = 0

    def on_frame(self, connection: object, frame: bytes) -> None:
        self.frames += 1

    def on_lost(self, connection: object, cause: str) -> None:
        self.lost += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=50)
    parser.add_argument("--prints", action="store_true", help="each host sends a line a second")
    parser.add_argument("--settle", type=float, default=300, help="seconds before counting")
    parser.add_argument("--seconds", type=float, default=240, help="seconds to count for")
    arguments = parser.parse_args()

    storage, bucket, receiver = Storage("s3://bucket/mailbox"), CountingBucket(), CountingReceiver()
    storage._backend = bucket  # type: ignore[assignment]
    MailboxListener(storage, receiver, "tag")
    hosts = [MailboxConnector(storage).connect(receiver) for _ in range(arguments.hosts)]

    def run_for(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for host in hosts:
                time.sleep(1 / len(hosts))
                if arguments.prints:
                    host.send(b"x" * 80)

    run_for(arguments.settle)
    bucket.requests.clear()
    began, receiver.frames = time.monotonic(), 0
    run_for(arguments.seconds)
    days = (time.monotonic() - began) / 86_400
    counts = {**bucket.requests, "all": bucket.requests.total()}
    per_day = {kind: round(count / days) for kind, count in counts.items()}
    print(json.dumps({"per_day": per_day, "frames": receiver.frames, "lost": receiver.lost}))


if __name__ == "__main__":
    main()
