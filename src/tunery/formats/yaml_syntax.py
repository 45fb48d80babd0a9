"""YAML's syntax errors in plain words."""

import re

from ruamel.yaml.error import MarkedYAMLError

from tunery.formats import slips, yaml_slips
from tunery.formats.faults import LineError, excerpt, line_around, line_at

_TAB_INDENT = re.compile(r" *+\t")
_CRAMPED_KEY = re.compile(r"(?:^[ -]*+|[{,] *+)(?P<entry>[A-Za-z_][\w.-]*+:(?!//)[^\s,}]++)")
_PLACEHOLDER = re.compile(r"(?<![\"'])\$?\{[A-Za-z_][\w.]*+(?::[^\s{}\[\]]++)?\}(?![\"'])")
_EQUALS = re.compile(r" *+[\w.-]++ *+=")

_UNCLOSED = (
    "the bracket opened in {} is not closed, or a comma is missing after it. Mend that, and put "
    "in quotes any item that holds brackets or braces."
)
_MISALIGNED = "{} doesn't line up with the lines above. Indent it like the others at its level."
_PLAIN_WORDS = {
    "unknown escape|escape sequence": (
        "a backslash in {} starts no escape. Use single quotes, which keep backslashes."
    ),
    "quoted scalar": "the quote opened in {} is not closed. Close it.",
    "flow (sequence|mapping|node)": _UNCLOSED,
    "simple key": "{} has no colon. Write it as `name: value`, or indent it to go on from above.",
    "mapping values are not": (
        "{} has a colon where no key can start. Line the key up with the others at its level, "
        "or put a value that holds `: ` in quotes."
    ),
    "cannot start any token|alias|anchor|tag|directive": (
        "a value in {} starts with a character that YAML reserves. Put the value in quotes."
    ),
    "sequence entries are not": "{} starts a list in mid-line. Give each `- item` its own line.",
    "block scalar": "the text after `|` or `>` near {} must start on a new line, evenly indented.",
}
# These are noticed only later, so the fault lies where the construct began.
_NOTICED_LATE = re.compile("quoted scalar|flow (sequence|mapping)|simple key")


def in_plain_words(error: MarkedYAMLError, text: str) -> LineError:
    complaint = f"{error.context} {error.problem}"
    noticed = min(error.problem_mark.index, len(text.rstrip()))
    is_late = _NOTICED_LATE.search(complaint) and "escape" not in complaint
    offset = error.context_mark.index if is_late else noticed
    for suspect in (offset, noticed):
        if slip := _explain(line_around(text, suspect), complaint):
            return LineError(slip, line_at(text, suspect))
    # A line that lacks its colon runs on into the next, and only that one is refused.
    if "mapping values are not" in complaint:
        above = len(text[: text.rfind("\n", 0, noticed) + 1].rstrip())
        line = line_around(text, above)
        if not re.search(r":( |$)|#", line) and (slip := _explain(line, complaint)):
            return LineError(slip, line_at(text, above))
    line = line_around(text, offset)
    return LineError(_describe(complaint, line, text, offset), line_at(text, offset))


def _explain(line: str, complaint: str) -> str | None:
    if _TAB_INDENT.match(line) and "flow" not in complaint:
        return "the line is indented with a tab, which YAML doesn't allow. Indent with spaces."
    if "quoted scalar" in complaint:
        return None
    if slip := slips.explain(line):
        return slip
    if (braces := _PLACEHOLDER.search(line)) and re.search("flow|found '(<scalar>|{)", complaint):
        return yaml_slips.unquoted_braces(braces[0])
    if cramped := _CRAMPED_KEY.search(line):
        return yaml_slips.missing_space(cramped["entry"])
    if _EQUALS.match(line):
        return f"{excerpt(line)} has `=` where YAML needs a colon. Write it as `name: value`."
    return None


def _describe(complaint: str, line: str, text: str, offset: int) -> str:
    for pattern, words in _PLAIN_WORDS.items():
        if re.search(pattern, complaint):
            return words.format(excerpt(line))
    if text.startswith(line.lstrip(), offset):
        return _MISALIGNED.format(excerpt(line))
    return (
        f"{excerpt(line)} goes on after its value has ended. Check its quotes and brackets, "
        "or put the whole value in single quotes."
    )
