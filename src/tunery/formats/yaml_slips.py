"""Refuse YAML that has no sensible reading, and point out what only may be a mistake."""

import re
from collections.abc import Iterator

from tunery.formats import slips
from tunery.formats.faults import LineError, excerpt, line_at
from tunery.formats.slips import CURLY_QUOTES
from tunery.formats.yaml_nodes import Collection, Mapping, Node, Scalar, Sequence, name_of

# A dotted name before a word is left alone, since `train.py:main` names a function.
_CRAMPED_ENTRY = re.compile(r"""[^\W\d][\w-]*+(?::(?!//|\\)\S|[\w.-]*+:[-\d\[{"'])""")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")
_DEVICE_LIST = re.compile("gpu|device|cuda|cpu", re.IGNORECASE)
_TYPESET_NEGATIVE = re.compile(r"[\u2212\u2013][\d.]++(?:[eE]\S++)?|[\d.]++[eE][\u2212\u2013]\d++")
_CURLY_QUOTED = re.compile(f"[{CURLY_QUOTES}](?:[^{CURLY_QUOTES}]*+|.*[{CURLY_QUOTES}])")


def missing_space(entry: str) -> str:
    return (
        f"a space is missing after the colon in {excerpt(entry)}. Write `name: value`, "
        "or put it in quotes if it is text."
    )


def unquoted_braces(braces: str) -> str:
    return (
        f"YAML reads the braces in {excerpt(braces)} as a mapping. Put the whole value in quotes "
        "if they are a placeholder, or else write `{name: value}`."
    )


def refuse_slips(root: Node, text: str) -> None:
    """Refuse what no sweep can mean, in `root` and all inside it."""
    for node in root.walk():
        if isinstance(node, Mapping):
            for key, value in node.pairs:
                if slip := _entry_slip(node, key, value, text):
                    raise LineError(slip, value.line)
        elif isinstance(node, Scalar) and node.style in (None, ">"):
            if " \\ " in node.text and " \\\n" in text[node.start : node.end]:
                mend = "Remove the backslashes at their ends."
                raise LineError(f"YAML joins these lines by itself. {mend}", node.line)
            _refuse_padded_number(node.text if node.is_plain else "", node.line)
        elif isinstance(node, Sequence) and (written := _plain_list(node, text)):
            _refuse_padded_number(written, node.line)


def _refuse_padded_number(written: str, line: int) -> None:
    if number := slips.padded_comma_number(written):
        raise LineError(
            f"{slips.decimal_comma(number)} If it is text, put it in quotes.",
            line - 1 + line_at(written, written.index(number)),
        )


def refuse_cramped_entry(node: Node) -> None:
    """Refuses `lr:0.1` where a mapping is due, which YAML takes for one piece of text."""
    for doubt in _doubt_colon(node):
        raise doubt


def doubts_in(node: Node, text: str, name: str = "") -> Iterator[LineError]:
    """Point out possible mistakes in `node`, which is written in `text` under the key `name`."""
    if isinstance(node, Scalar):
        if node.is_plain and (slip := _scalar_slip(node, text[node.start : node.end], name)):
            yield LineError(slip, node.line)
    elif isinstance(node, Mapping):
        for key, value in node.pairs:
            yield from doubts_in(key, text)
            if not node.bracketed and value.line > key.line:
                yield from _doubt_colon(value)
            yield from doubts_in(value, text, name_of(key) or "")
    elif isinstance(node, Sequence):
        if written := _plain_list(node, text):
            yield from slips.doubt_commas(written, node.line)
            yield from _doubt_spaces(node)
        for item in node.children:
            yield from doubts_in(item, text, name)


def _plain_list(node: Sequence, text: str) -> str:
    """Return the text of a bracketed list of unquoted scalars, without its comments."""
    is_plain = node.bracketed and all(_is_plain(item) for item in node.children)
    return re.sub("#.*", "", text[node.start : node.end]) if is_plain else ""


def _doubt_colon(node: Node) -> Iterator[LineError]:
    if isinstance(node, Scalar) and node.is_plain and _CRAMPED_ENTRY.match(node.text):
        yield LineError(missing_space(node.text), node.line)


def _doubt_spaces(node: Sequence) -> Iterator[LineError]:
    """Point out a lone item such as `64 64`. Several are meant: each is one flag's arguments."""
    items = [item for item in node.children if isinstance(item, Scalar)]
    spaced = [item for item in items if " " in item.text]
    words = (word for item in items for word in item.text.split())
    if len(spaced) == 1 and all(map(_NUMBER.fullmatch, words)):
        yield LineError(
            f"a comma seems to be missing in {excerpt(spaced[0].text)}. Add it, or put the item "
            "in quotes if it is text.",
            spaced[0].line,
        )


def _is_plain(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_plain


def _scalar_slip(node: Scalar, written: str, name: str) -> str | None:
    if space := slips.ODD_SPACE.search(node.text):
        return slips.odd_space(space[0])
    if _CURLY_QUOTED.fullmatch(node.text):
        return slips.curly_quotes(node.text)
    if _TYPESET_NEGATIVE.fullmatch(node.text):
        return slips.explain(node.text)
    if slips.is_comma_number(node.text) and not _DEVICE_LIST.search(name):
        return f"{slips.decimal_comma(node.text)} If it is text, put it in quotes."
    if re.search(r"\n *+- ", written):
        return f"the list item below {excerpt(written)} is indented too far. Line the items up."
    return None


def _entry_slip(mapping: Mapping, key: Node, value: Node, text: str) -> str | None:
    name, braces = name_of(key), text[mapping.start : min(mapping.end, mapping.start + 100)]
    if name is None:
        if mapping.bracketed and isinstance(key, Collection):
            return unquoted_braces(braces)
        return "a list or a mapping can't be a key. If this is text, put it in quotes."
    if not mapping.bracketed or value.end > key.end:
        return None
    # What is left is a name in braces with no colon after it.
    if slip := slips.explain(braces) if name[:1].isdecimal() else None:
        return slip
    return missing_space(name) if ":" in name else unquoted_braces(braces)
