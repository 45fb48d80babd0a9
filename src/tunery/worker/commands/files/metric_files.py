"""Gives `MetricReader` the rows of all the metric files of one run of a program."""

import glob
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tunery.command.command import Command
from tunery.transport.messages import AttemptSettings
from tunery.worker.commands.files.named_files import NamedFiles
from tunery.worker.commands.files.objective_search import ObjectiveSearch
from tunery.worker.commands.files.search import WantedMetrics
from tunery.worker.commands.files.written import WrittenFiles
from tunery.worker.commands.metric_parser import MetricParser, MetricRow
from tunery.worker.commands.numbers import Number
from tunery.worker.commands.steps import ScriptPosition

FOUND = ""
"""Stands for the path of a file that was not named, but found to have the objective."""


class MetricFiles:
    """The metric files of one run. `files` has the path or glob that each metric is read from."""

    def __init__(
        self,
        command: Command,
        files: Mapping[str, str],
        rules: AttemptSettings,
        start: ScriptPosition,
        written: WrittenFiles,
        parser_for: Callable[[str], MetricParser],
    ) -> None:
        self._written = written
        self._named: dict[str, NamedFiles] = {}
        for path in dict.fromkeys(files.values()):
            names = [name for name in files if files[name] == path]
            first, *others = sorted(names, key=lambda name: name != rules.metric)
            wanted = WantedMetrics(first, others, command.step_metric, start)
            is_glob = glob.has_magic(command.metrics[first]["file"])
            is_text = any("regex" in command.metrics[name] for name in names)
            parser = partial(parser_for, path)
            self._named[path] = NamedFiles(wanted, written, path, is_glob, parser, is_text)
        self._of_objective = self._named.get(files.get(rules.metric or "", FOUND))
        self._search = None
        if rules.metric and rules.metric not in command.metrics:
            wanted = WantedMetrics(
                rules.metric, rules.others, command.step_metric, start, rules.max_steps
            )
            self._search = ObjectiveSearch(wanted, written)

    @property
    def has_objective(self) -> bool:
        """True once the objective has been found in a file that was not named."""
        return bool(self._search and self._search.chosen)

    @property
    def advice(self) -> str:
        """What the files have instead of the objective, or ""."""
        search = self._search or self._of_objective
        return search.advice if search else ""

    def see_printed(self, row: MetricRow) -> None:
        """Take a printed row that has the objective."""
        if self._search:
            self._search.see_printed(row)

    def unrounded(self, value: Number, rounding: float, epoch: Number) -> Number:
        """Return a printed objective with all its digits, if a file has it for that epoch."""
        if not self._search or self._search.chosen:
            return value
        self._written.update()
        return self._search.unrounded(value, rounding, epoch)

    def end_search(self) -> None:
        """Stop looking for the objective, since it comes from somewhere else."""
        self._search = None

    def rows(
        self, is_last: bool = False, is_complete: bool = False
    ) -> Iterator[tuple[str, list[MetricRow]]]:
        """Yield each path with its new rows. `is_complete` says that the program has succeeded."""
        is_searching = self._search and self._search.is_active(is_complete)
        self._written.is_wanted = bool(is_searching or self._named)
        self._written.update(is_last)
        for path, named in self._named.items():
            yield path, named.rows(is_last, is_complete)
        if self._search and is_searching:
            yield FOUND, self._search.rows(is_last, is_complete)
