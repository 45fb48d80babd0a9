"""Writing YAML: single values, whole sweep files, and edits that keep the rest of a text."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping

from tunery.formats.templates import Changes, NewValue, value_from_change
from tunery.formats.yaml_nodes import (
    AliasNode,
    CollectionNode,
    MappingNode,
    Node,
    ScalarNode,
    SequenceNode,
    is_merge,
    name_of,
)
from tunery.formats.yaml_parser import UP_TO_COLON, compose
from tunery.model.values import Json

_NAME = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z][\w.-]*", re.ASCII)
_NEEDS_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
_WIDTH = 100

# Any other plain scalar is text to every reader, so quotes don't change its meaning.
_SAFE_IN_BRACKETS = re.compile(r"<<|[-+.~\w][-+.:\w ]*")


def write_value(value: Json) -> str:
    """Write a value on one line, so that YAML 1.1 and 1.2 both read it back the same."""
    if isinstance(value, dict):
        return write_mapping((write_key(name), write_value(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return write_sequence(write_value(item) for item in value)
    if isinstance(value, float):
        return _write_float(float(value))
    written = json.dumps(value, ensure_ascii=False)
    return _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", written)


def write_key(name: Json) -> str:
    """Write a key, without quotes if that is safe."""
    return name if isinstance(name, str) and _NAME.fullmatch(name) else write_value(name)


def write_mapping(entries: Iterable[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{key}: {value}" for key, value in entries) + "}"


def write_sequence(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def _write_float(number: float) -> str:
    if not math.isfinite(number):
        return repr(number).replace("inf", ".inf").replace("nan", ".nan")
    # Without a point, version 1.1 takes 1e-05 for text.
    return repr(number) if "." in repr(number) else repr(number).replace("e", ".0e")


def write_sweep(data: Mapping[str, Json]) -> str:
    """Write a sweep file's data as YAML that is easy to read."""
    lines = (
        line
        for name, value in data.items()
        for line in _entry_lines(f"{write_key(name)}:", value, "", is_expanded=name == "space")
    )
    return "".join(f"{line}\n" for line in lines)


def _entry_lines(lead: str, value: Json, indent: str, is_expanded: bool = False) -> Iterator[str]:
    """Yield the lines of one entry. `lead` is its key and colon, or a list item's dash.

    An entry takes one line if it fits, but each parameter gets a line of its own.
    """
    line, inner = f"{indent}{lead} {_inline(value)}", f"{indent}  "
    if (
        isinstance(value, dict)
        and value
        and (is_expanded or "group" in value or len(line) > _WIDTH)
    ):
        yield indent + lead
        for name, member in value.items():
            yield from _entry_lines(
                f"{write_key(name)}:", member, inner, is_expanded=name == "group"
            )
    elif isinstance(value, list) and len(line) > _WIDTH and value:
        yield indent + lead
        for item in value:
            first, *rest = _entry_lines("-", item, inner)
            yield from [f"{first} {rest[0].lstrip()}", *rest[1:]] if rest else [first]
    else:
        yield line


def _inline(value: Json) -> str:
    if isinstance(value, dict):
        return write_mapping((write_key(name), _inline(item)) for name, item in value.items())
    return write_sequence(map(_inline, value)) if isinstance(value, list) else write_key(value)


class YamlTemplate:
    """A `Template` for YAML. It edits only the changed values, so comments and layout stay."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._root = compose(text)
        self.shape: Json = _shape(self._root) if self._root else None

    def render(self, changes: Changes) -> str:
        editor = _Editor(self._text)
        if self._root:
            editor.visit(self._root, changes)
        return editor.result()


def _shape(node: Node) -> Json:
    """Return a node's mappings, lists and nulls, with every other scalar as text."""
    node = node.referent
    if isinstance(node, MappingNode):
        return {name: _shape(value) for name, (_, value) in node.entries().items()}
    if isinstance(node, SequenceNode):
        return [_shape(item) for item in node.children]
    return node.text if isinstance(node, ScalarNode) and not node.is_null else None


class _Editor:
    """Collects the text edits that apply changes to a YAML text.

    It visits nodes in the order written, so it meets every anchor before its aliases.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._edits: list[tuple[int, int, str]] = []
        self._altered: set[Node] = set()
        """The changed nodes. An alias of one is replaced by a copy of the original."""
        self._new_scalars: dict[Node, str] = {}
        """The changed scalars with anchors. Their aliases get the new value, as users intend."""

    def result(self) -> str:
        """Return the text with all edits applied."""
        pieces, position = [], 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[0]):
            pieces += [self._text[position:start], text]
            position = end
        return "".join([*pieces, self._text[position:]])

    def visit(self, node: Node, change: Changes | NewValue, key: Node | None = None) -> None:
        """Add the edits that apply `change` to `node`. `key` is None outside a mapping's values."""
        if isinstance(node, AliasNode):
            if change or node.target in self._altered:
                self._replace(node, self._copy(node, change), key)
        elif isinstance(node, CollectionNode) and not isinstance(change, NewValue):
            self._visit_members(node, change)
        elif isinstance(node, ScalarNode) and isinstance(change, NewValue) and node.anchor:
            self._new_scalars[node] = write_value(change.value)
            self._replace(node, f"&{node.anchor} {self._new_scalars[node]}", key)
        elif change:
            self._altered.update(node.walk())
            self._replace(node, write_value(value_from_change(change)), key)

    def _visit_members(self, node: CollectionNode, changes: Changes) -> None:
        if changes:
            self._altered.add(node)
        if isinstance(node, MappingNode):
            for key, value in node.pairs:
                self.visit(key, {})
                self.visit(value, _change_under(key, changes), key)
            self._append(node, self._added_entries(node, changes))
        else:
            for index, item in enumerate(node.children):
                self.visit(item, changes.get(index, {}))

    def _added_entries(self, node: MappingNode, changes: Changes) -> list[tuple[str, str]]:
        """Return the changed entries that the mapping lacks, or has only through `<<`."""
        if not changes:
            return []
        own, entries = {name_of(key) for key, _ in node.pairs}, node.entries()
        return [
            (self._copy(entries[name][0], {}), self._copy(entries[name][1], change))
            if name in entries and isinstance(name, str)
            else (write_key(name), write_value(value_from_change(change)))
            for name, change in changes.items()
            if name not in own
        ]

    def _copy(self, node: Node, change: Changes | NewValue) -> str:
        """Write `node` with `change` applied, on one line and with no anchors or aliases."""
        node = node.referent
        if isinstance(change, NewValue) or (change and isinstance(node, ScalarNode)):
            return write_value(value_from_change(change))
        if node in self._new_scalars:
            return self._new_scalars[node]
        if isinstance(node, MappingNode):
            entries = [
                (self._copy(key, {}), self._copy(value, _change_under(key, change)))
                for key, value in node.pairs
            ]
            copy = write_mapping(entries + self._added_entries(node, change))
        elif isinstance(node, SequenceNode):
            items = enumerate(node.children)
            copy = write_sequence(self._copy(item, change.get(index, {})) for index, item in items)
        else:
            copy = _copy_scalar(node)
        return f"{node.written_tag} {copy}".lstrip()

    def _replace(self, node: Node, text: str, key: Node | None) -> None:
        """Add an edit that replaces `node` with `text`."""
        # A block of text ends with its last line break, which the next line still needs.
        line_break = "\n" if self._text.endswith("\n", node.start, node.end) else ""
        colon = UP_TO_COLON.match(self._text, key.end) if key else None
        if colon and isinstance(node, CollectionNode) and not node.bracketed:
            # The value moves up beside its key, since a list may be indented no further than that.
            gap = self._text[colon.end() : node.start].rstrip()
            self._edits.append((colon.end(), node.end, f" {text}{gap}{line_break}"))
        elif node.start == node.end:
            lead = ": " if key and not colon else " "
            self._edits.append((node.start, node.end, lead + text))
        else:
            self._edits.append((node.start, node.end, text + line_break))

    def _append(self, node: MappingNode, entries: list[tuple[str, str]]) -> None:
        """Add an edit that appends `entries` to a mapping, in the mapping's own style."""
        if not entries:
            return
        if node.bracketed:
            self._append_in_brackets(node, ", ".join(f"{key}: {value}" for key, value in entries))
            return
        first_key = node.children[0].start
        indent = " " * (first_key - self._text.rfind("\n", 0, first_key) - 1)
        at = self._text.find("\n", node.end - 1)
        at = len(self._text) if at < 0 else max(at, node.end)
        lines = [f"{indent}{key}: {value}" for key, value in entries]
        if self._text.endswith("\n", 0, at):
            self._edits.append((at, at, "".join(f"{line}\n" for line in lines)))
        else:
            self._edits.append((at, at, "".join(f"\n{line}" for line in lines)))

    def _append_in_brackets(self, node: MappingNode, entries: str) -> None:
        if not node.children:
            self._edits.append((node.end - 1, node.end - 1, entries))
            return
        last = node.children[-1].end
        if node.start == node.children[0].start:  # As in [a: 1], a lone entry needs no braces.
            self._edits.insert(0, (node.start, node.start, "{"))
            entries += "}"
        self._edits.append((last, last, f", {entries}"))


def _change_under(key: Node, changes: Changes) -> Changes | NewValue:
    name = name_of(key)
    return {} if name is None or is_merge(key) else changes.get(name, {})


def _copy_scalar(node: Node) -> str:
    assert isinstance(node, ScalarNode)
    if node.is_null:
        return "null"
    is_safe = node.style is None and _SAFE_IN_BRACKETS.fullmatch(node.text)
    return node.text if is_safe else write_value(node.text)
