"""Gets each epoch's result out of Rich's progress bars, and keeps their redraws out of the log.

Rich draws only the final state of a bar unless it sees a terminal. With one, it erases and redraws
the bar up to 100 times a second.
"""

import re

RICH_VARIABLES = {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "500"}
"""These make Rich redraw its bars on a pipe, and leave it the room to print each value whole."""

_MAX_HELD = 1 << 16
_HIDE_CURSOR, _SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"
_UP_AND_ERASE = b"\x1b[1A\x1b[2K"
# The first erases the current line and any above it. The second only erases lines above.
_CONTROL = re.compile(
    rb"(\x1b\[\?25[lh]|\r\x1b\[2K(?:\x1b\[1A\x1b\[2K)*+|\r(?:\x1b\[1A\x1b\[2K)++)"
)
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[?\d;]{0,40})?\Z")
_UNFINISHED_CONTROL = re.compile(rb"(?:\r(?:\x1b\[[12][AK])*+)?(?:\x1b(?:\[[?\d;]{0,40})?)?\Z")
_STYLE = re.compile(rb"\x1b\[[\d;]*m|\x1b\]8;[^\x1b\n]*\x1b\\")  # Colours and links.
_EPOCH_BAR = re.compile(r"Epoch (\d+)(?:/-?\d+)? [ ━╸╺-]*+(\d+)/[\d-]+ \d+:\d\d:\d\d ")
_WRAPPED = re.compile(r"(?<! ) *+\n {40,}+")


class RedrawFilter:
    """Removes from a stream the text that a live display erases, except for each epoch's result.

    Such a display hides the cursor. At other times, output passes through at once. Where
    `RICH_VARIABLES` have turned colours on, `drops_colours` removes them, since a secret with a
    colour change inside it would no longer be recognised.
    """

    def __init__(self, drops_colours: bool = False) -> None:
        self._drops_colours = drops_colours
        self._is_live = False
        self._held = b""
        """The text since the last redraw, whose last lines the next redraw will erase."""
        self._unfinished = b""
        self._epoch: str | None = None

    def feed(self, chunk: bytes) -> bytes:
        """Take a chunk of output, and return the part that will stay on the screen."""
        data, self._unfinished = self._unfinished + chunk, b""
        is_live = self._is_live or _HIDE_CURSOR in data
        unfinished = _UNFINISHED_CONTROL if is_live else _UNFINISHED_ESCAPE
        if cut := unfinished.search(data, max(0, len(data) - 1000)):
            data, self._unfinished = data[: cut.start()], cut[0]
        data = _STYLE.sub(b"", data) if self._drops_colours else data
        if not is_live:
            return data
        kept = []
        for index, part in enumerate(_CONTROL.split(data)):
            if index % 2 and part in (_HIDE_CURSOR, _SHOW_CURSOR):
                kept.append(self._take())
                self._is_live, self._epoch = part == _HIDE_CURSOR, None
            elif not self._is_live:
                kept.append(part)
            elif index % 2:
                kept.append(self._erase(part.count(_UP_AND_ERASE) + 1))
            else:
                self._held += part
        # A display leaves the cursor on its last line, so after a line break there is none.
        # Nor is there one if the program redraws in another way.
        has_ended = self._held.endswith(b"\n") and self._bar_start() is None
        if has_ended or b"\r" in self._held or len(self._held) > _MAX_HELD:
            kept.append(self._take())
        return b"".join(kept)

    def finish(self) -> bytes:
        """Return what was held, once the stream has ended."""
        rest, self._unfinished = self._take() + self._unfinished, b""
        return rest

    def _take(self) -> bytes:
        """Return the held text, with a bar at its end on one line."""
        start, held, self._held = self._bar_start(), self._held, b""
        return held if start is None else held[:start] + _plain(held[start:]).encode()

    def _bar_start(self) -> int | None:
        """Return where an epoch's bar begins in the held text, or None if it has none."""
        start = self._held.rfind(b"Epoch ")
        return start if start >= 0 and _EPOCH_BAR.match(_plain(self._held[start:])) else None

    def _erase(self, count: int) -> bytes:
        """Erase the last lines of the held text, and return the lines before them."""
        lines, self._held = self._held.split(b"\n"), b""
        kept = b"".join(line + b"\n" for line in lines[:-count])
        display = _plain(b"\n".join(lines[-count:]))
        if bar := _EPOCH_BAR.match(display):
            epoch, self._epoch = self._epoch, bar[1]
            # Lightning always redraws as an epoch begins, with the results of the epoch before.
            if epoch not in (None, bar[1]) and bar[2] == "0":
                return kept + display.partition("\n")[0].rstrip().encode() + b"\n"
        return kept


def _plain(display: bytes) -> str:
    """Return the text of a bar without colours, and with its wrapped metrics on its own line."""
    return _WRAPPED.sub(" ", _STYLE.sub(b"", display).decode(errors="replace"))
