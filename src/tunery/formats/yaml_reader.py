"""Reading YAML 1.2 as plain data.

`no`, `010`, `12:30` and dates are text, and `1e-3` is a number.
"""

import math
import re

from tunery.formats import errors, typos
from tunery.formats.errors import LineError, Lines, excerpt
from tunery.formats.yaml_nodes import (
    MappingNode,
    Node,
    ScalarNode,
    SequenceNode,
    is_merge,
    merge_sources,
)
from tunery.model.errors import InputError, Key
from tunery.model.values import Json

_DIGITS = "[0-9]++(?:_[0-9]++)*+"
_INT = re.compile(rf"[-+]?(?!0[0-9_]){_DIGITS}|0x[0-9a-fA-F]++|0o[0-7]++")
_FLOAT = re.compile(
    rf"[-+]?(?=.*[.eE])(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]++)?"
)
_WORDS: dict[str, Json] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **dict.fromkeys([".nan", ".NaN", ".NAN"], math.nan),
    **{sign + word: math.inf for sign in ("", "+") for word in (".inf", ".Inf", ".INF")},
    **dict.fromkeys(["-.inf", "-.Inf", "-.INF"], -math.inf),
}
_SCALAR_TAGS = {"!!int": int, "!!float": float, "!!bool": bool, "!!null": type(None)}


def parse_yaml(text: str) -> tuple[Json, Lines, Node | None]:
    """Return a text's data, the line of each key, and the syntax tree.

    The data and the tree are None if the text is empty.
    """
    root = _compose(text)
    if root is None:
        return None, {}, None
    typos.refuse_cramped_entry(root)
    reader = _Reader(root, text)
    return reader.value(root), reader.lines, root


def parse_value(text: str) -> Json:
    """Parse one value from the command line, such as `5` or `{name: grid}`, as YAML."""
    try:
        root = _compose(text)
        return None if root is None else _Reader(root, text).value(root)
    except LineError as error:
        raise InputError(error.message) from None


def _compose(text: str) -> Node | None:
    from tunery.formats.yaml_parser import compose  # Load ruamel.yaml only when it is needed.

    return compose(text)


class _Reader:
    """Checks a syntax tree and converts it to plain data, recording the line of each key."""

    def __init__(self, root: Node, text: str) -> None:
        self.lines: Lines = {}
        for node in root.walk():
            _check_tag(node)
            _check_merges(node)
        typos.refuse_typos(root, text)
        # A cache, so that each scalar is converted once however many aliases refer to it.
        self._scalars: dict[Node, Json] = {}

    def value(self, node: Node, key: Key = ()) -> Json:
        node = node.referent
        if isinstance(node, MappingNode):
            return {
                name: self._member(value, (*key, name), label.line)
                for name, (label, value) in node.entries().items()
            }
        if isinstance(node, SequenceNode):
            return [
                self._member(item, (*key, index), item.line)
                for index, item in enumerate(node.children)
            ]
        if isinstance(node, ScalarNode) and node not in self._scalars:
            self._scalars[node] = _scalar(node)
        return self._scalars[node]

    def _member(self, node: Node, key: Key, line: int) -> Json:
        self.lines[key] = line
        return self.value(node, key)


def _check_tag(node: Node) -> None:
    if isinstance(node, ScalarNode):
        known = {"!!str", *_SCALAR_TAGS}
    else:
        known = {"!!map" if isinstance(node, MappingNode) else "!!seq"}
    if node.tag and node.written_tag not in known:
        raise LineError(
            f"the YAML tag {excerpt(node.written_tag)} is not supported here. Write a plain "
            "value, in quotes if it starts with `!`.",
            node.line,
        )


def _check_merges(node: Node) -> None:
    for key, value in node.pairs if isinstance(node, MappingNode) else ():
        if is_merge(key) and not all(
            isinstance(each, MappingNode) for each in merge_sources(value)
        ):
            raise LineError(
                "`<<` merges only mappings. Give it an alias of one, as in `<<: *base`.", key.line
            )


def _scalar(node: ScalarNode) -> Json:
    """Convert a scalar according to its quotes and its tag."""
    if node.is_plain:
        return _plain(node.text, node.line)
    kind = _SCALAR_TAGS.get(node.written_tag)
    if kind is None:
        return node.text
    value = _plain(node.text, node.line)
    if kind is float and type(value) is int:
        return errors.real_number(str(value), node.line)
    if type(value) is not kind:
        raise LineError(
            f"{excerpt(node.text)} doesn't fit its tag `{node.written_tag}`. Remove the tag.",
            node.line,
        )
    return value


def _plain(text: str, line: int) -> Json:
    """Convert an unquoted scalar to a number, a boolean, None or text."""
    if _INT.fullmatch(text):
        return errors.whole_number(text, line)
    if _FLOAT.fullmatch(text):
        return errors.real_number(text, line)
    return _WORDS.get(text, text)
