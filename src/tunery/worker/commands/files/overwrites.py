"""Notices when a trial overwrites a file that another trial wrote, and says how to prevent it."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence

from tunery.model.facts import OVERWRITING
from tunery.worker.commands.files.written import WrittenFiles, entries_of, shown_path, stamp_of

_MODELS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".h5", ".keras", ".onnx", ".ubj")
"""Libraries write these from C++ or Rust, as `torch.save` does, and the observer doesn't see it."""
_MAX_FOLDERS = 20
_SYSTEM_FOLDERS = ("/tmp/", "/var/tmp/", "/dev/", "/proc/", "/sys/", "/run/")
_NOT_AN_OUTPUT = re.compile(
    r"""
      cache | /\.(?!hydra/) | /(?:data(?:sets?)?|\w+_data|downloads?|raw|te?mp|wandb|mlruns)/
    | (?: [./_-]lock | \.(?:pyc|pid|te?mp|part|incomplete|gz|tgz|zip|bz2|xz) ) \Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
_INTERVAL = 1.0
"""Seconds between two looks."""
_WARNED = "warned"


class OverwriteWatcher:
    """Watches what one run writes outside `ignored`, which are Tunery's own folders."""

    def __init__(self, written: WrittenFiles, ignored: Sequence[str | os.PathLike[str]]) -> None:
        self._written = written
        self._ignored = tuple(os.path.realpath(folder) + os.sep for folder in ignored)
        self._home = os.path.realpath(os.getcwd())
        self._due = 0.0
        self._checked: set[str] = set()
        self._seen: dict[str, int] = {}
        """The time of the last change that was seen of each model file."""

    def warning(self, is_last: bool = False) -> str | None:
        """Return a warning if this run has overwritten a file, unless a trial has warned before."""
        written = self._written
        if (time.monotonic() < self._due and not is_last) or written.recall(_WARNED):
            return None
        self._due = time.monotonic() + _INTERVAL
        written.update()
        path = next(self._replaced(), None) or next(self._changed_models(), None)
        if path is None or not written.tell(_WARNED, "yes"):
            return None
        return f"{OVERWRITING} {shown_path(path)}. {written.fix_for_sharing(path)}."

    def _replaced(self) -> Iterator[str]:
        """Yield the files that this run has started anew, and that another trial has written."""
        written = self._written
        for path in sorted(written.replaced - self._checked):
            if not self._is_output(path):
                self._checked.add(path)
            elif stamp_of(path) not in (None, written.files[path].stamp):
                self._checked.add(path)
                if any(c.trial != written.trial and c.seen is None for c in written.claims(path)):
                    yield path

    def _changed_models(self) -> Iterator[str]:
        """Yield the model files that have changed after all who may have written them had ended."""
        written = self._written
        for path, changed in self._models():
            if path not in self._seen:
                written.log.claim(path, f" {changed}")
            if self._seen.get(path) == changed:
                continue
            self._seen[path] = changed
            claims = written.claims(path)
            first = min((claim.seen for claim in claims if claim.seen), default=changed)
            writers = [claim for claim in claims if claim.began <= first]
            if writers and all(
                claim.trial != written.trial and written.has_ended_before(claim, changed)
                for claim in writers
            ):
                yield path

    def _models(self) -> Iterator[tuple[str, int]]:
        """Yield the model files in this run's folders that have changed since it began."""
        used = {*self._written.folders, *map(os.path.dirname, self._written.files)} - {self._home}
        folders = [folder for folder in used if self._is_output(folder + os.sep)]
        for folder in (self._home, *sorted(folders, key=len)[:_MAX_FOLDERS]):
            for entry in entries_of(folder):
                stamp = entry.name.endswith(_MODELS) and stamp_of(entry.path)
                if stamp and stamp[0] > self._written.began and self._is_output(entry.path):
                    yield entry.path, stamp[0]

    def _is_output(self, path: str) -> bool:
        if path.startswith(self._ignored):
            return False
        if path.startswith(self._home + os.sep):
            return not _NOT_AN_OUTPUT.search(path[len(self._home) :])
        temporary = (*_SYSTEM_FOLDERS, os.path.realpath(tempfile.gettempdir()) + os.sep)
        # A project may itself be in a folder such as /data.
        own_part = path[len(os.path.commonpath([path, self._home]).rstrip(os.sep)) :]
        return not (path.startswith(temporary) or _NOT_AN_OUTPUT.search(own_part))
