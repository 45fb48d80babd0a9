"""Turns a stream of bytes into the lines that a terminal would be left showing."""

import codecs
import re

MAX_LINE = 1_000_000
"""The characters kept of one line. Its end is kept, since that is where a result would be."""

_LONGEST_BAR_LINE = 20_000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
_INVISIBLE = re.compile(
    r"""
      \x1b \[ [0-?]* [ -/]* [@-~]                # colours and cursor movements
    | \x1b \] [^\x07\x1b]* (?: \x07 | \x1b\\ )   # titles and links
    | \x1b [ -/]* [0-~]
    | [\x00-\x07\x0b\x0c\x0e-\x1f\x7f]
    """,
    re.VERBOSE,
)
_BACKSPACES_THEN_TEXT = re.compile(r"(\x08*)([^\x08]+)")
# A bar that has finished, and is at once drawn over for the next epoch.
_FINISHED_BAR = re.compile(r"\r([^\r\n%]{1,80}?): 100%\|[^\r\n]*+(?=\r(?!\1:)[^\r\n%]{1,80}%\|)")
_FIRST_WORD = re.compile(r"\A\S*")
_CURSOR_UP = "\x1b[A"


class LineSplitter:
    """Splits output as it comes. The lines do not depend on where the chunks were cut."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._pieces: list[str] = []
        self._size = 0

    def feed(self, chunk: bytes) -> list[str]:
        """The lines that this chunk completes."""
        text = self._decoder.decode(chunk)
        if "|" in text and self._size < _LONGEST_BAR_LINE:
            text = _FINISHED_BAR.sub("\\g<0>\n", self._take_held() + text)
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = self._take_held() + lines[0]
        # Only the last two redraws of a bar can still matter.
        self._hold("\r".join(["", *rest.rsplit("\r", 3)[1:]]) if rest.count("%|") > 9 else rest)
        return _shown_lines(lines)

    def finish(self) -> list[str]:
        """The last line, if the output ended in the middle of it."""
        rest = self._take_held() + self._decoder.decode(b"", final=True)
        return _shown_lines([rest]) if rest else []

    def _hold(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._size += len(text)
        if self._size > MAX_LINE * 1.25:  # With some slack, so that trimming is rare.
            self._hold(self._take_held()[-MAX_LINE - 1 :])

    def _take_held(self) -> str:
        text = "".join(self._pieces)
        self._pieces, self._size = [], 0
        return text


def _shown_lines(lines: list[str]) -> list[str]:
    # A nested progress bar moves the cursor up after each redraw, and down before the next.
    return [_shown(line) for line in lines if not line.endswith(_CURSOR_UP)]


def _shown(line: str) -> str:
    if len(line) > MAX_LINE:  # The cut must not turn `val_loss` into `loss`.
        line = _FIRST_WORD.sub("", line[-MAX_LINE:])
    if not _CONTROL.search(line):
        return line
    visible = _INVISIBLE.sub("", _TO_FIRST_COLUMN.sub("\r", line))
    last_redraw = visible.rstrip("\r\b").rpartition("\r")[2]
    return _after_backspaces(last_redraw) if "\b" in last_redraw else last_redraw


def _after_backspaces(text: str) -> str:
    shown: list[str] = []
    column = 0
    for backspaces, typed in _BACKSPACES_THEN_TEXT.findall(text):
        column = max(column - len(backspaces), 0)
        shown[column : column + len(typed)] = typed
        column += len(typed)
    return "".join(shown)
