"""Reads the files that `metrics: {NAME: {file: ...}}` names."""

import glob
import os
import re
from collections.abc import Callable

from tunery.worker.commands.evaluations import AmbiguousObjectiveError, OutputError
from tunery.worker.commands.files.events import is_event_file
from tunery.worker.commands.files.search import MAX_FILES, Search, WantedMetrics
from tunery.worker.commands.files.series import (
    place_of,
)
from tunery.worker.commands.files.tail import FileTail
from tunery.worker.commands.files.written import (
    EarlierContent,
    WrittenFiles,
    shown_path,
)
from tunery.worker.commands.metric_parser import MetricParser, MetricRow


class NamedFiles(Search):
    """Reads the file that the user has named, or the trial's own files that a glob matches.

    With `is_text`, the parser has a regex, and so every file is read as plain text.
    """

    def __init__(
        self,
        wanted: WantedMetrics,
        written: WrittenFiles,
        path: str,
        is_glob: bool,
        parser: Callable[[], MetricParser],
        is_text: bool,
    ) -> None:
        super().__init__(wanted, written)
        self._parser = parser
        self._is_text = is_text
        self._path = os.path.realpath(path)
        self._is_glob = is_glob
        self._matches: Callable[[str], bool] | None = None
        self._checked = 0
        if not (is_glob or os.path.isdir(path)):
            written.log.claim(self._path)
            self._add(self._path, EarlierContent.of(self._path))

    @property
    def advice(self) -> str:
        """What the files have instead of the metric."""
        if self.chosen:
            return ""
        if names := self._names_seen():
            return f"Of the files in `metrics`, {names}"
        path = shown_path(self._path)
        if any(tail.source for tail in self._tails.values()):
            return f"No metric was read in {path}. Give a `regex` for its lines"
        return f"It was not seen to write {path}"

    def rows(self, is_last: bool = False, is_complete: bool = False) -> list[MetricRow]:
        """Return the new rows. `is_complete` says that the program has ended by itself."""
        self._find_files()
        for tail in self._tails.values():
            while self._read(tail, is_complete):
                pass
        found = self._all_series()
        if not self.chosen and (best := self._best(found)):
            self._choose(best, is_complete)
        if self.chosen:
            self._check(self.chosen, found, is_complete)
            return self._take(self.chosen, is_last)
        # Without the metric, the other metrics of its file are still of use.
        origins = [origin for origin in self._origins.values() if not origin.has_events]
        if len(origins) != 1 or not (is_last or self._wanted.others):
            return []
        rows, origins[0].rows = origins[0].rows, []
        return rows

    def _find_files(self) -> None:
        """Follow the trial's new files that match. A folder stands for the event files in it."""
        files = self._written.files
        for path in list(files)[self._checked :]:
            is_inside = is_event_file(path) and path.startswith(self._path + os.sep)
            is_match = path == self._path or is_inside or (self._is_glob and self._fits(path))
            if tail := self._tails.get(path):
                if tail.is_unread and files[path].may_return:  # The observer knows more of it.
                    self._add(path, files[path])
            elif is_match and len(self._tails) < MAX_FILES:
                if files[path].size is None and not is_event_file(path):
                    raise _appending_error(path)
                self._add(path, files[path])
        self._checked = len(files)

    def _fits(self, path: str) -> bool:
        if self._matches is None:
            from fsspec.utils import glob_translate

            # The sweep's own folder may have a bracket in its name.
            homes = (self._written.work, os.getcwd())
            home = next((home for home in homes if self._path.startswith(home + os.sep)), "")
            pattern = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", self._path[len(home) :])
            regex = re.compile(glob_translate(glob.escape(home) + pattern))
            self._matches = lambda path: bool(regex.match(path))
        return self._matches(path) or self._matches(place_of(path))

    def _add(self, path: str, earlier: EarlierContent) -> None:
        self._follow(
            FileTail(path, earlier, self._written.began / 1e9, self._parser, self._is_text)
        )


def _appending_error(path: str) -> OutputError:
    return AmbiguousObjectiveError(
        f"it appends to {shown_path(path)}, whose rows can't be told from those of earlier runs. "
        "Have it write under {trial.dir}, or name the file without a glob"
    )
