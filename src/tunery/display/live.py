"""The table and progress bar that are redrawn on a terminal while a sweep runs.

This module imports rich, so `progress.py` loads it only for a terminal.
"""

from collections import deque
from textwrap import wrap

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunery.analysis.outcomes import failure_key
from tunery.display.summary import metric_names
from tunery.display.text import cells_of, format_table, printable
from tunery.display.tracker import ProgressFrame, TrialRow
from tunery.model.units import format_duration, format_number

_RECENT = 5
"""How many of the trials that ended last stay in the table."""
_MOST_CAUSES_SAID = 5
_MOST_REMARKS = 8
"""The most lines that remarks may take."""
_WIDEST_BAR = 30
_STYLES = {"running": "cyan", "completed": "", "stopped": "dim", "failed": "red"}


class LiveTable:
    """The `Screen` for a terminal. The table is erased when it closes."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._recent: deque[TrialRow] = deque(maxlen=_RECENT)
        self._causes: set[str] = set()

    def say(self, line: str) -> None:
        self._console.print(Text(line, "yellow"), soft_wrap=True)

    def show(self, frame: ProgressFrame) -> None:
        if not self._live.is_started:
            self._console.print(Text(frame.title, "bold"), soft_wrap=True)
            self._live.start()
        for change in frame.changes:
            self._console.print(Text(change, "dim"), soft_wrap=True)
        self._recent.extendleft(frame.ended)
        for row in frame.ended:
            if row.status == "failed":
                self._say_if_new(row)
        bar = _bar(frame, self._console.width)
        remarks = self._remark_lines(frame.remarks[:_MOST_REMARKS])
        rows = self._rows(frame, len(remarks))
        self._live.update(Group("", bar, _line(frame.tally), *remarks, "", *rows))
        self._live.refresh()

    def close(self) -> None:
        self._live.stop()
        if self._live.renderable:
            self._console.line()

    def _say_if_new(self, failed: TrialRow) -> None:
        """Print why a trial failed above the table, unless that cause has been printed."""
        cause = failure_key(failed.reason)
        if cause not in self._causes and len(self._causes) < _MOST_CAUSES_SAID:
            self._causes.add(cause)
            line = f"trial {failed.id} failed: {failed.reason}"
            self._console.print(Text(line, "red"), soft_wrap=True)

    def _remark_lines(self, remarks: list[str]) -> list[Text]:
        """Wrap the remarks. If that would crowd out the trials, give each only one line."""
        lines = [line for remark in remarks for line in wrap(remark, self._console.width)]
        return [_line(line, "dim") for line in (lines if len(lines) <= _MOST_REMARKS else remarks)]

    def _rows(self, frame: ProgressFrame, remark_lines: int) -> list[Text]:
        """Return the table's lines: the best trial, the active ones, and then recent ones."""
        available = max(1, self._console.height - 9 - remark_lines)
        rows = [frame.best] if frame.best else []
        rows += frame.active[:available]
        recent = [row for row in self._recent if not frame.best or row.id != frame.best.id]
        rows += recent[: available - len(frame.active[:available])]

        names = [".".join(path) for path in frame.spec.paths]
        metrics = metric_names(frame.spec)
        head = ["", "trial", "status", "step", *metrics, "time", *map(printable, names)]
        cells = [_cells(row, frame, names, row is frame.best) for row in rows]
        # The first row only keeps the columns from jumping as values come and go.
        scores = [" " * (8 if frame.spec.repeats == 1 else 20)] * len(metrics)
        widths = ["best", "", "completed", "", *scores, " " * 6, *(" " * 9 for _ in names)]
        _, heading, *lines = format_table([widths, head, *cells])
        texts = [_line(heading, "bold")]
        for row, line in zip(rows, lines, strict=True):
            style = "bold green" if row is frame.best else _STYLES.get(row.status, "yellow")
            texts.append(_line(line, style))
        if len(frame.active) > available:
            texts.append(_line(f"and {len(frame.active) - available} more", "dim"))
        waiting = [row for row in frame.active if row.status == "pending" and row.reason]
        return texts + [_line(f"trial {row.id}: {row.reason}", "yellow") for row in waiting]


def _bar(frame: ProgressFrame, width: int) -> RenderableType:
    """Return the progress bar with its caption, or only the caption on a narrow terminal."""
    caption = _line(frame.caption)
    # The caption has about 50 characters, and matters more.
    if (available := min(_WIDEST_BAR, width - 54)) < 10:
        return caption
    is_endless = frame.share is None
    grid = Table.grid(padding=(0, 2))
    bar = ProgressBar(1.0, frame.share or 0, available, pulse=is_endless, complete_style="green")
    grid.add_row(bar, caption)
    return grid


def _cells(row: TrialRow, frame: ProgressFrame, names: list[str], is_best: bool) -> list[str]:
    of = f"/{row.max_steps}" if row.max_steps else ""
    width = len(str(frame.spec.max_steps or 1))
    return [
        "best" if is_best else "",
        str(row.id),
        row.status,
        f"{format_number(row.step):>{width}}{of}",
        *row.scores,
        format_duration(round(row.seconds, 1)),
        *cells_of(row.values, names, 20),
    ]


def _line(text: str, style: str = "") -> Text:
    """Return text that is cut off at the edge of the terminal."""
    return Text(text, style, no_wrap=True, overflow="ellipsis")
