"""Starts the observer for a worker's function or command. The executor reads its log."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tunery.transport.messages import Finished
from tunery.worker import folders
from tunery.worker.link import Link
from tunery.worker.observer._tunery_observer import Observer
from tunery.worker.process import Runner


def log_of(scratch: Path, worker: int) -> str:
    """Return the path of the observer's log for the worker with this process id."""
    return f"{scratch}/{worker}.loaded"


def observed(
    argv: Iterable[str], named: Iterable[str], env: Mapping[str, str], write_log: str
) -> dict[str, str]:
    """Log the files that a command names, and return the environment to start it with.

    Its Python processes will log the files that they write in `write_log`.
    """
    env = dict(env)
    Observer(log_of(folders.scratch, os.getpid()), write_log=write_log).prepare_child(
        argv, named, env
    )
    return env


@dataclass
class ObservedRunner:
    """Runs a function's attempts with an observer in the worker."""

    inner: Runner
    pinned: tuple[str, ...]
    """The modules that are part of the function's hash, relative to the working directory."""
    _is_listening: bool = False

    def check(self) -> Finished:
        return self.inner.check()

    def run(self, link: Link) -> Finished:
        if not self._is_listening:
            self._is_listening = True
            known = (os.path.normpath(f"{folders.directory}/{path}") for path in self.pinned)
            Observer(log_of(folders.scratch, os.getpid()), known).listen()
        return self.inner.run(link)
