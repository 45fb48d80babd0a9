"""JSON as people write it, with comments and trailing commas."""

import json
import re

from tunery.formats import errors, typos
from tunery.formats.errors import (
    LineError,
    Lines,
    Outline,
    blank_out,
    excerpt,
    line_around,
    line_at,
)
from tunery.model.values import Json

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"(?P<keep>(?:{_STRING}|[^\"/#]++)++)|(?://|#).*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"(?P<keep>(?:{_STRING}|[\[{{,]\s*+,|[^\",])++)|,(?=\s*+[\]}}])")
_TOKEN = re.compile(rf"(?P<string>{_STRING})(?P<colon>\s*+:)?|[\[\]{{}}\n]|[-+.\w]++")
_NUMBER = re.compile(r"-?[0-9]++(?P<real>[.eE][-+0-9eE]++)?")

_PLAIN_WORDS = {
    "Expecting property name": "a key is expected at {}. Put it in double quotes.",
    "Expecting ','": "a comma or a closing bracket is missing before {}. Add it.",
    "Expecting ':'": "a colon is missing before {}. Add it after the key.",
    "Expecting value": (
        "a value is expected at {}. Write text in double quotes, a number as 0.5, "
        "or true, false or null."
    ),
    "Extra data": "{} comes after the last closing bracket. Check that the brackets pair up.",
    "Invalid \\": "the backslash at {} starts no escape. Write it twice: \\\\.",
    "Invalid control": "a quote is not closed, or holds a tab. Close it, and write a tab as \\t.",
    "Unterminated string": "the quote at {} is not closed. Close it.",
}


def warnings_in_json(text: str) -> list[LineError]:
    return list(typos.comma_warnings(re.sub(_STRING, '""', _COMMENT.sub(_blank_unless_kept, text))))


def load_json(text: str) -> tuple[Json, Lines]:
    strict = _TRAILING_COMMA.sub(_blank_unless_kept, _COMMENT.sub(_blank_unless_kept, text))
    if not strict.strip():
        return None, {}
    try:
        data = json.loads(strict)
    except json.JSONDecodeError as error:
        raise _in_plain_words(error) from None
    except (RecursionError, ValueError):
        _outline(strict)  # Finds the line that nests too deep, or that has an endless number.
        raise errors.too_deep(None) from None
    return data, _outline(strict)


def _blank_unless_kept(match: re.Match[str]) -> str:
    return match["keep"] or blank_out(match[0])


def _outline(text: str) -> Lines:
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


def _in_plain_words(error: json.JSONDecodeError) -> LineError:
    text, rest = error.doc, error.doc[error.pos :]
    if not rest.strip():
        return LineError(
            "the file ends before its brackets are closed. Add the missing `}` or `]`.",
            line_at(text, len(text.rstrip())),
        )
    words = next(
        (words for start, words in _PLAIN_WORDS.items() if error.msg.startswith(start)),
        "{} is not valid JSON. Check its quotes, commas and brackets.",
    )
    slip = typos.explain_typo(line_around(text, error.pos))
    return LineError(slip or words.format(excerpt(rest)), error.lineno)
