"""Finding and explaining common typos in sweep files.

A typo that no sweep can mean is refused. One that may be intended gets a warning.
"""

import re
from collections.abc import Iterator

from tunery.formats.errors import LineError, excerpt, line_at
from tunery.formats.yaml_nodes import (
    CollectionNode,
    MappingNode,
    Node,
    ScalarNode,
    SequenceNode,
    name_of,
)

CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e"
ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff]")

_NUMBER_LIST = re.compile(r"\[[-+\d\s.,;eE_]++\]")
_COMMA_NUMBER = re.compile(r"[-+]?(?P<whole>0|[1-9]\d*+),(?P<fraction>\d++)(?:[eE][-+]?\d++)?")
_COMMA_NUMBER_VALUE = re.compile(rf"[:=]\s*+(?P<number>{_COMMA_NUMBER.pattern})")
_PADDED_NUMBER = re.compile(r"(?<![\d.])(?:0|[1-9]\d*+),0\d++")
_LARGE_NUMBER = re.compile(r"[1-9]\d{4,}")
_SPACED_SEPARATOR = re.compile(r",\s|;")

# An entry with no space after its colon, such as `lr:0.1`. A dotted name before a word doesn't
# match, since `train.py:main` names a function.
_CRAMPED_ENTRY = re.compile(r"""[^\W\d][\w-]*+(?::(?!//|\\)\S|[\w.-]*+:[-\d\[{"'])""")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")
_DEVICE_LIST = re.compile("gpu|device|cuda|cpu", re.IGNORECASE)
_TYPESET_NEGATIVE = re.compile(r"[\u2212\u2013][\d.]++(?:[eE]\S++)?|[\d.]++[eE][\u2212\u2013]\d++")
_CURLY_QUOTED = re.compile(f"[{CURLY_QUOTES}](?:[^{CURLY_QUOTES}]*+|.*[{CURLY_QUOTES}])")


def decimal_comma(number: str) -> str:
    """Return the message for a number that is written with a comma."""
    return (
        f"{excerpt(number)} looks like a number with a decimal comma or a thousands separator. "
        "Write numbers as 0.5 or 1000."
    )


def explain_comma(line: str) -> str | None:
    """Return a message if a line that can't be parsed has a number such as 0,001, or else None."""
    if value := _COMMA_NUMBER_VALUE.search(line):
        return decimal_comma(value["number"])
    padded = _PADDED_NUMBER.search(line)
    return decimal_comma(padded[0]) if padded else None


def is_comma_number(text: str) -> bool:
    """Tell whether `text` may be one number, as 0,5 may, and is not surely two, as 64,64 is."""
    number = _COMMA_NUMBER.fullmatch(text)
    return number is not None and number["whole"] == "0"


def comma_warnings(text: str, first_line: int = 1) -> Iterator[LineError]:
    """Point out the first list such as [0,1, 0,5] in a text without strings or comments."""
    for found in _NUMBER_LIST.finditer(text):
        if number := _comma_number_among(found[0][1:-1]):
            yield LineError(
                f"{decimal_comma(number)} If these are two items, put a space after the comma.",
                first_line - 1 + line_at(text, text.index(number, found.start())),
            )
            return


def _comma_number_among(items: str) -> str | None:
    """Return the first of a list's `items` that seems to have a decimal comma, or None."""
    groups = [group.strip() for group in _SPACED_SEPARATOR.split(items) if group.strip()]
    pairs = [pair for group in groups if (pair := _COMMA_NUMBER.fullmatch(group))]
    # Only the spacing tells [0,1, 0,5] from four numbers, and nothing tells [0,1] from two.
    spacing_tells = len(groups) > 1 and all(group.count(",") <= 1 for group in groups)
    # In [0,250000, 500000] a space is missing: nobody means a quarter there.
    are_large = all(_LARGE_NUMBER.fullmatch(group.removeprefix("0,")) for group in groups)
    for pair in pairs:
        if spacing_tells and pair["whole"] == "0" and not are_large:
            return pair[0]
    return None


def padded_comma_number(text: str) -> str | None:
    """Find a number such as 0,001 or 1,000 in a number or a list of numbers.

    It can't be two numbers, since none is written with a leading zero.
    """
    is_numbers = _COMMA_NUMBER.fullmatch(text) or _NUMBER_LIST.fullmatch(text)
    found = is_numbers and _PADDED_NUMBER.search(text)
    return found[0] if found else None


def missing_space(entry: str) -> str:
    """Return the message for an entry such as `lr:0.1`."""
    return (
        f"a space is missing after the colon in {excerpt(entry)}. Write `name: value`, "
        "or put it in quotes if it is text."
    )


def odd_space(character: str) -> str:
    """Return the message for a character that only looks like a space."""
    return (
        f"the line holds a non-breaking or invisible space (U+{ord(character):04X}). "
        "Type a plain space in its place."
    )


def unquoted_braces(braces: str) -> str:
    """Return the message for a placeholder such as `{lr}` that YAML read as a mapping."""
    return (
        f"YAML reads the braces in {excerpt(braces)} as a mapping. Put the whole value in quotes "
        "if they are a placeholder, or else write `{name: value}`."
    )


def refuse_typos(root: Node, text: str) -> None:
    """Raise an error for any typo under `root` that can't be intended."""
    for node in root.walk():
        if isinstance(node, MappingNode):
            for key, value in node.pairs:
                if message := _entry_typo(node, key, value, text):
                    raise LineError(message, value.line)
        elif isinstance(node, ScalarNode) and node.style in (None, ">"):
            if " \\ " in node.text and " \\\n" in text[node.start : node.end]:
                fix = "Remove the backslashes at their ends."
                raise LineError(f"YAML joins these lines by itself. {fix}", node.line)
            _refuse_padded_number(node.text if node.is_plain else "", node.line)
        elif isinstance(node, SequenceNode) and (written := _plain_list(node, text)):
            _refuse_padded_number(written, node.line)


def _refuse_padded_number(written: str, line: int) -> None:
    if number := padded_comma_number(written):
        raise LineError(
            f"{decimal_comma(number)} If it is text, put it in quotes.",
            line - 1 + line_at(written, written.index(number)),
        )


def refuse_cramped_entry(node: Node) -> None:
    """Refuse `lr:0.1` where a mapping is expected. YAML reads it as one piece of text."""
    for error in _missing_space_warnings(node):
        raise error


def warnings_in(node: Node, text: str, name: str = "") -> Iterator[LineError]:
    """Point out possible mistakes in `node`, which is written in `text` under the key `name`."""
    if isinstance(node, ScalarNode):
        if node.is_plain and (message := _scalar_typo(node, text[node.start : node.end], name)):
            yield LineError(message, node.line)
    elif isinstance(node, MappingNode):
        for key, value in node.pairs:
            yield from warnings_in(key, text)
            if not node.bracketed and value.line > key.line:
                yield from _missing_space_warnings(value)
            yield from warnings_in(value, text, name_of(key) or "")
    elif isinstance(node, SequenceNode):
        if written := _plain_list(node, text):
            yield from comma_warnings(written, node.line)
            yield from _missing_comma_warnings(node)
        for item in node.children:
            yield from warnings_in(item, text, name)


def _plain_list(node: SequenceNode, text: str) -> str:
    """Return the text of a bracketed list of unquoted scalars, without its comments."""
    is_plain = node.bracketed and all(_is_plain(item) for item in node.children)
    return re.sub("#.*", "", text[node.start : node.end]) if is_plain else ""


def _missing_space_warnings(node: Node) -> Iterator[LineError]:
    if isinstance(node, ScalarNode) and node.is_plain and _CRAMPED_ENTRY.match(node.text):
        yield LineError(missing_space(node.text), node.line)


def _missing_comma_warnings(node: SequenceNode) -> Iterator[LineError]:
    """Warn of a single item such as `64 64`. If there are several, each is a flag's arguments."""
    items = [item for item in node.children if isinstance(item, ScalarNode)]
    spaced = [item for item in items if " " in item.text]
    words = (word for item in items for word in item.text.split())
    if len(spaced) == 1 and all(map(_NUMBER.fullmatch, words)):
        yield LineError(
            f"a comma seems to be missing in {excerpt(spaced[0].text)}. Add it, or put the item "
            "in quotes if it is text.",
            spaced[0].line,
        )


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.is_plain


def _scalar_typo(node: ScalarNode, written: str, name: str) -> str | None:
    """Return a message if an unquoted scalar under the key `name` looks mistyped, or else None."""
    if space := ODD_SPACE.search(node.text):
        return odd_space(space[0])
    if _CURLY_QUOTED.fullmatch(node.text):
        return f'{excerpt(node.text)} has curly (smart) quotes. Type straight ones (") instead.'
    if _TYPESET_NEGATIVE.fullmatch(node.text):
        dash = "U+2212" if "\u2212" in node.text else "U+2013"
        return f"{excerpt(node.text)} is read as text, because {dash} is not `-`. Type it again."
    if is_comma_number(node.text) and not _DEVICE_LIST.search(name):
        return f"{decimal_comma(node.text)} If it is text, put it in quotes."
    if re.search(r"\n *+- ", written):
        return f"the list item below {excerpt(written)} is indented too far. Line the items up."
    return None


def _entry_typo(mapping: MappingNode, key: Node, value: Node, text: str) -> str | None:
    """Return a message if a mapping's entry can't be intended, or else None."""
    name, braces = name_of(key), text[mapping.start : min(mapping.end, mapping.start + 100)]
    if name is None:
        if mapping.bracketed and isinstance(key, CollectionNode):
            return unquoted_braces(braces)
        return "a list or a mapping can't be a key. If this is text, put it in quotes."
    if not mapping.bracketed or value.end > key.end:
        return None
    # What is left is a name in braces with no colon after it.
    if message := explain_comma(braces) if name[:1].isdecimal() else None:
        return message
    return missing_space(name) if ":" in name else unquoted_braces(braces)
