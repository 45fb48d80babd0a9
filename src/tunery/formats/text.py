"""A file's text, however an editor saved it."""

import json
import os
import re
from pathlib import Path

from tunery.formats import limits
from tunery.formats.faults import LineError, line_at
from tunery.model.errors import nearest

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_COMMENT = re.compile(r"""^([^"'#\n]*+)(?<!\S)#.*""", re.MULTILINE)
# These have the same bytes in Western and Central European Windows. Other alphabets use those
# bytes too, but for whole words, which show as longer runs.
_WESTERN = "ÁÂÄÇÉËÍÎÓÔÖÚÜßáâäçéëíîóôöúü€°µ±§©«»…\xa0\xd7\u2013\u2014\u2018\u2019\u201c\u201d"
_NOT_SURELY_WESTERN = re.compile(rf"[^\x00-\x7f{_WESTERN}]|[{_WESTERN}]{{3}}")


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with every line ending as a line feed."""
    content = _read_bytes(path)
    if len(content) > limits.MAX_BYTES:
        raise limits.too_large()
    text = _decode(content)
    if control := _CONTROL.search(text):
        raise LineError(
            f"the line holds the control character U+{ord(control[0]):04X}. Remove it.",
            line_at(text, control.start()),
        )
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        # Opened in the usual way, a pipe that nobody writes to would wait for ever.
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            return file.read(limits.MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise LineError(f"there is no such file. {_suggest_file(path)}") from None
    except IsADirectoryError:
        raise LineError("this is a folder. Name a YAML, JSON or TOML file.") from None
    except OSError as error:
        raise LineError(
            f"the file can't be read ({error.strerror}). Check its path and its permissions."
        ) from None
    except ValueError:
        raise LineError("no file can have this name. Check the path.") from None


def _suggest_file(path: Path) -> str:
    try:
        match = nearest(path.name, sorted(set(os.listdir(path.parent)) - {path.name}))
    except OSError:
        return f"Check the path: there is no folder {path.parent} to look in."
    return f"Did you mean {path.with_name(match)}?" if match else "Check the path."


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)  # UTF-8, 16 or 32, by the mark or by the zero bytes
    try:
        text, is_unicode = content.decode(encoding), True
    except UnicodeDecodeError:
        text, is_unicode = content.decode("cp1252", errors="replace"), False
    if "\0" in text or (not is_unicode and _CONTROL.search(text)):
        raise LineError("this is a binary file. Name a YAML, JSON or TOML file, saved as UTF-8.")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not is_unicode:
        _refuse_unsure_letters(text)
    return text


def _refuse_unsure_letters(text: str) -> None:
    uncommented = _COMMENT.sub(r"\1", text)
    if unsure := _NOT_SURELY_WESTERN.search(uncommented):
        raise LineError(
            "the file's encoding can't be told, so this line might be misread. Save it as UTF-8.",
            line_at(uncommented, unsure.start()),
        )
