"""Reading JSON as people write it, with comments and trailing commas allowed."""

import json
import re

from tunery.formats import errors, typos
from tunery.formats.errors import (
    LineError,
    Lines,
    Outline,
    blank_out,
    line_around,
    line_at,
)
from tunery.model.values import Json

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"(?P<keep>(?:{_STRING}|[^\"/#]++)++)|(?://|#).*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"(?P<keep>(?:{_STRING}|[\[{{,]\s*+,|[^\",])++)|,(?=\s*+[\]}}])")
_TOKEN = re.compile(rf"(?P<string>{_STRING})(?P<colon>\s*+:)?|[\[\]{{}}\n]|[-+.\w]++")
_NUMBER = re.compile(r"-?[0-9]++(?P<real>[.eE][-+0-9eE]++)?")


def warnings_in_json(text: str) -> list[LineError]:
    """Return warnings about numbers that seem to have a decimal comma."""
    return list(typos.comma_warnings(re.sub(_STRING, '""', _COMMENT.sub(_blank_unless_kept, text))))


def load_json(text: str) -> tuple[Json, Lines]:
    """Return a text's data and the line of each key. The data is None if the text is empty."""
    strict = _TRAILING_COMMA.sub(_blank_unless_kept, _COMMENT.sub(_blank_unless_kept, text))
    if not strict.strip():
        return None, {}
    try:
        data = json.loads(strict)
    except json.JSONDecodeError as error:
        raise _syntax_error(error) from None
    except (RecursionError, ValueError):
        _outline(strict)  # This raises at the line with too deep a nesting or too long a number.
        raise errors.too_deep(None) from None
    return data, _outline(strict)


def _blank_unless_kept(match: re.Match[str]) -> str:
    """Replace a comment or a trailing comma with spaces, so that positions don't move."""
    return match["keep"] or blank_out(match[0])


def _outline(text: str) -> Lines:
    """Find the line of each key, and check for duplicate keys and exceeded limits."""
    outline, line = Outline(), 1
    for token in _TOKEN.finditer(text):
        if token["colon"]:
            outline.name((_string(token["string"], line),), line)
        elif token[0] != "\n":
            _check_scalar(token[0], line)
            outline.value(token[0], line)
        line += token[0].count("\n")
    return outline.lines


def _check_scalar(written: str, line: int) -> None:
    if written.startswith('"'):
        _string(written, line)
    elif number := _NUMBER.fullmatch(written):
        (errors.real_number if number["real"] else errors.whole_number)(written, line)


def _string(written: str, line: int) -> str:
    return errors.whole_characters(json.loads(written), line)


def _syntax_error(error: json.JSONDecodeError) -> LineError:
    """Turn the parser's error into one that names the line, and a decimal comma if there is one."""
    text = error.doc
    offset = min(error.pos, len(text.rstrip()))
    if message := typos.explain_comma(line_around(text, offset)):
        return LineError(message, line_at(text, offset))
    problem = error.msg.removesuffix(" at").removesuffix(" starting")  # A position would follow.
    return errors.syntax_error("JSON", problem, text, offset)
