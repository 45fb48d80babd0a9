"""Refuses valid YAML that surely doesn't mean what its writer meant."""

import re

from tunery.formats import slips
from tunery.formats.faults import LineError, excerpt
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


def refuse_slips(node: Node, text: str, name: str = "") -> None:
    """Checks `node`, which is written in `text` under the key `name`, and all inside it."""
    if isinstance(node, Scalar):
        if slip := _scalar_slip(node, text[node.start : node.end], name):
            raise LineError(slip, node.line)
    elif isinstance(node, Mapping):
        for key, value in node.pairs:
            refuse_slips(key, text)
            if slip := _entry_slip(node, key, value, text):
                raise LineError(slip, value.line)
            refuse_slips(value, text, name_of(key) or "")
    elif isinstance(node, Sequence):
        if node.bracketed and all(_is_plain(item) for item in node.children):
            slips.refuse_decimal_commas(re.sub("#.*", "", text[node.start : node.end]), node.line)
            _refuse_missing_comma(node)
        for item in node.children:
            refuse_slips(item, text, name)


def refuse_cramped_entry(node: Node) -> None:
    """Refuses `lr:0.1` where a mapping is due, which YAML takes for one piece of text."""
    if isinstance(node, Scalar) and node.is_plain and _CRAMPED_ENTRY.match(node.text):
        raise LineError(missing_space(node.text), node.line)


def _refuse_missing_comma(node: Sequence) -> None:
    """Several items such as `64 64` are meant: each is the arguments of one flag."""
    items = [item for item in node.children if isinstance(item, Scalar)]
    spaced = [item for item in items if " " in item.text]
    words = (word for item in items for word in item.text.split())
    if len(spaced) == 1 and all(map(_NUMBER.fullmatch, words)):
        raise LineError(
            f"a comma seems to be missing in {excerpt(spaced[0].text)}. Add it, or put the item "
            "in quotes if it is text.",
            spaced[0].line,
        )


def _is_plain(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_plain


def _scalar_slip(node: Scalar, written: str, name: str) -> str | None:
    if node.style in (None, ">") and " \\\n" in written and " \\ " in node.text:
        return "YAML joins these lines by itself. Remove the backslashes at their ends."
    if not node.is_plain:
        return None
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
    if not mapping.bracketed and value.line > key.line:
        refuse_cramped_entry(value)
    if not mapping.bracketed or value.end > key.end:
        return None
    # What is left is a name in braces with no colon after it.
    if slip := slips.explain(braces) if name[:1].isdecimal() else None:
        return slip
    return missing_space(name) if ":" in name else unquoted_braces(braces)
