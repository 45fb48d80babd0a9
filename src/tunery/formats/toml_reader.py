"""Reading TOML as plain data. `tomllib` parses it, and a second pass finds each key's line."""

import datetime
import re
import tomllib
from collections import Counter

from tunery.formats import errors, typos
from tunery.formats.errors import LineError, Lines, Outline, line_around, line_at
from tunery.model.errors import Key
from tunery.model.values import Json

_SHORT_STRING = r""""(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?"""
_LONG_STRING = r""""{3}(?s:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|'{3}(?s:.)*?(?:'{3,5}|\Z)"""
_STRING_OR_COMMENT = re.compile(rf"{_LONG_STRING}|{_SHORT_STRING}|#.*")
_NAME = re.compile(rf"{_SHORT_STRING}|[\w-]++")
_KEY = rf"(?>{_NAME.pattern})(?:[ \t]*+\.[ \t]*+(?>{_NAME.pattern}))*+"
_HEADER = re.compile(rf"(?P<brackets>\[\[?)[ \t]*(?P<key>{_KEY})[ \t]*\]\]?")
_BARE_VALUE = r"[-+.:\w]++(?: \d[-+.:\w]*+)?"  # A date and its time may have a space between.
_TOKEN = re.compile(
    rf"(?P<key>{_KEY})[ \t]*+=|{_STRING_OR_COMMENT.pattern}|[\[\]{{}}\n]|{_BARE_VALUE}"
)
_TOO_DEEP_KEY = re.compile(rf'(?:\.[-\w" \t]++){{{errors.MAX_DEPTH}}}')
_NUMBER = re.compile(r"[-+]?[0-9][0-9_]*+(?P<real>[.eE][-+0-9_eE]++)?|0[xob][0-9a-fA-F_]++")
_POSITION = re.compile(r" \(at (?:line (?P<line>\d+), column (?P<column>\d+)|end of document)\)")


def warnings_in_toml(text: str) -> list[LineError]:
    """Return warnings about numbers that seem to have a decimal comma."""
    return list(typos.comma_warnings(_STRING_OR_COMMENT.sub(_empty_string_or_comment, text)))


def load_toml(text: str) -> tuple[Json, Lines]:
    """Return a text's data and the line of each key. Dates and times become text."""
    bare = _STRING_OR_COMMENT.sub(_empty_string_or_comment, text)
    # Check this first, since tomllib's time grows with the square of a key's length.
    if deep_key := _TOO_DEEP_KEY.search(bare):
        raise errors.too_deep(line_at(bare, deep_key.start()))
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(error, text) from None
    except (RecursionError, ValueError):
        _outline(text)  # This raises at the line with too deep a nesting or too long a number.
        raise errors.too_deep(None) from None
    lines = _outline(text)
    return _with_dates_as_text(data), lines


def _empty_string_or_comment(match: re.Match[str]) -> str:
    """Remove a comment or a string's content, but keep its line breaks."""
    return "" if match[0].startswith("#") else '"' + "\n" * match[0].count("\n") + '"'


def _with_dates_as_text(value: object) -> Json:
    if isinstance(value, dict):
        return {name: _with_dates_as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_dates_as_text(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def _outline(text: str) -> Lines:
    """Find the line of each key, and check the limits."""
    outline, lengths = Outline(), Counter[Key]()
    position, line, starts_line = 0, 1, True
    while token := _TOKEN.search(text, position):
        if starts_line and (header := _HEADER.match(text, token.start())):
            outline.table(_table_key(header, lengths), line)
            token = header
        elif token["key"]:
            outline.name(_names(token["key"]), line)
        elif token[0][0] not in "#\n":
            if number := _NUMBER.fullmatch(token[0]):
                (errors.real_number if number["real"] else errors.whole_number)(token[0], line)
            outline.value(token[0], line)
        position, line = token.end(), line + token[0].count("\n")
        starts_line = token[0] == "\n" and not outline.in_brackets
    return outline.lines


def _table_key(header: re.Match[str], lengths: Counter[Key]) -> Key:
    """Return the key that a header opens. `lengths` counts the tables so far in each array."""
    key: Key = ()
    for name in _names(header["key"]):
        key += (lengths[key] - 1, name) if key in lengths else (name,)
    if header["brackets"] == "[[":
        lengths[key] += 1
        key += (lengths[key] - 1,)
    return key


def _names(key: str) -> tuple[str, ...]:
    """Split a dotted key into its names, and unquote them."""
    return tuple(
        tomllib.loads(f"name = {name}")["name"] if name[0] in "\"'" else name
        for name in _NAME.findall(key)
    )


def _syntax_error(error: tomllib.TOMLDecodeError, text: str) -> LineError:
    """Turn the parser's error into one that names the line, and a decimal comma if there is one."""
    offset = len(text.rstrip())
    if (position := _POSITION.search(str(error))) and position["line"]:
        earlier = text.split("\n")[: int(position["line"]) - 1]
        offset = sum(len(line) + 1 for line in earlier) + int(position["column"]) - 1
    if message := typos.explain_comma(line_around(text, offset)):
        return LineError(message, line_at(text, offset))
    return errors.syntax_error("TOML", _POSITION.sub("", str(error)), text, offset)
