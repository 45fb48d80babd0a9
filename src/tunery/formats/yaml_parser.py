"""Building the syntax tree of a YAML text from ruamel.yaml's events.

It enforces the size limits, and explains syntax errors in terms of common typos.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from tunery.formats import errors, typos
from tunery.formats.errors import LineError, duplicate_key, excerpt, line_around, line_at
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

UP_TO_COLON = re.compile(r"(?:\s|#.*+)*+:")
_END_OF_LINE = re.compile(r"[ \t]*+[#\n\0]")  # The scanner ends its text with a zero.

_TAB_INDENT = re.compile(r" *+\t")
_CRAMPED_KEY = re.compile(r"(?:^[ -]*+|[{,] *+)(?P<entry>[A-Za-z_][\w.-]*+:(?!//)[^ \t,}]++)")
_PLACEHOLDER = re.compile(r"(?<![\"'])\$?\{[A-Za-z_][\w.]*+(?::[^\s{}\[\]]++)?\}(?![\"'])")

# The parser notices these errors late, so the mistake is where the construct began.
_NOTICED_LATE = re.compile("quoted scalar|flow (sequence|mapping)|simple key")


def compose(text: str) -> Node | None:
    """Return the tree of the one document in `text`, or None if the text is empty."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    try:
        return _Composer(text, yaml.parse(text)).only_document()
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except ReaderError as error:
        raise LineError(
            f"the line holds the unprintable character U+{error.character:04X}. Remove it.",
            line_at(text, error.position),
        ) from None


class _Scanner(Scanner):
    """A scanner that allows tabs between tokens, limits nesting and always uses YAML 1.2."""

    def scan_to_next_token(self) -> None:
        # YAML allows tabs between tokens. Only indenting with them is wrong.
        super().scan_to_next_token()
        while self.reader.peek() == "\t" and not self._is_indenting():
            while self.reader.peek() in " \t":
                self.reader.forward()
            super().scan_to_next_token()

    def _is_indenting(self) -> bool:
        text, at = self.reader.buffer, self.reader.pointer
        starts_line = not text[at - self.reader.column : at].strip()
        return starts_line and not self.flow_level and not _END_OF_LINE.match(text, at)

    def fetch_more_tokens(self) -> Any:
        # Checked here too, since the scanner slowly reads far ahead of the events.
        if self.flow_level > errors.MAX_DEPTH:
            raise errors.too_deep(self.reader.line + 1)
        try:
            return super().fetch_more_tokens()
        except (ValueError, OverflowError):
            raise LineError(
                "a number or an escape on this line is out of range. Put it in single quotes.",
                self.reader.line + 1,
            ) from None

    def scan_yaml_directive_value(self, start_mark: Any) -> Any:
        # Whatever version a file declares, it is read by the same rules.
        super().scan_yaml_directive_value(start_mark)
        self.yaml_version = (1, 2)
        return self.yaml_version


class _Composer:
    """Builds nodes from the parser's events, and checks the limits as it goes."""

    def __init__(self, text: str, stream: Iterator[Any]) -> None:
        self._text = text
        self._events = stream
        self._anchors: dict[str, Node] = {}
        self._open: list[Node] = []

    def only_document(self) -> Node | None:
        """Return the root of the one document that is not empty, or None. Refuse a second one."""
        root = None
        for event in self._events:
            if not isinstance(event, events.DocumentStartEvent):
                continue
            node = self._node(next(self._events))
            if node.start == node.end:
                continue
            if root is not None:
                raise LineError(
                    "a second YAML document starts here. Keep one to a file, or remove the `---`.",
                    event.start_mark.line + 1,
                )
            root = node
        return root

    def _node(self, event: Any) -> Node:
        """Build the node that starts with `event`, with all that is inside it."""
        start, end = event.start_mark, event.end_mark
        written: dict[str, Any] = {"line": start.line + 1, "start": start.index, "end": end.index}
        if isinstance(event, events.AliasEvent):
            target = self._target(event.anchor, written["line"])
            return AliasNode(target=target, size=target.size, depth=target.depth, **written)
        written |= {"anchor": event.anchor, "tag": event.tag}
        node: Node
        if isinstance(event, events.ScalarEvent):
            text = errors.whole_characters(event.value, written["line"])
            node = ScalarNode(text=text, style=event.style or None, **written)
        else:
            kind = MappingNode if isinstance(event, events.MappingStartEvent) else SequenceNode
            node = kind(bracketed=bool(event.flow_style), depth=1, **written)
        if node.anchor:
            self._anchors[node.anchor] = node
        if isinstance(node, CollectionNode):
            self._fill(node)
        return node

    def _target(self, anchor: str, line: int) -> Node:
        """Return the node that an alias refers to."""
        alias, target = excerpt(f"*{anchor}"), self._anchors.get(anchor)
        if target is None:
            raise LineError(
                f"the alias {alias} has no anchor above it. If it is text, put it in quotes.", line
            )
        if target in self._open:
            raise LineError(
                f"the alias {alias} is recursive: it is inside what it stands for. Remove it.", line
            )
        if len(self._open) + target.depth > errors.MAX_DEPTH:
            raise errors.too_deep(line)
        return target

    def _fill(self, node: CollectionNode) -> None:
        """Read a collection's children, up to its end."""
        self._open.append(node)
        if len(self._open) > errors.MAX_DEPTH:
            raise errors.too_deep(node.line)
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            child = self._node(event)
            is_key = isinstance(node, MappingNode) and len(node.children) % 2 == 0
            if isinstance(node, MappingNode) and not is_key and child.start == child.end:
                self._place_after_colon(child, key=node.children[-1])
            node.children.append(child)
            node.size += child.size - is_key
            node.depth = max(node.depth, child.depth + 1)
            if node.size > errors.MAX_NODES:
                raise errors.too_many_nodes(child.line)
        self._open.pop()
        # A block's own end lies past the comments that follow it.
        node.end = event.end_mark.index if node.bracketed else node.children[-1].end
        if isinstance(node, MappingNode):
            _refuse_duplicates(node)

    def _place_after_colon(self, empty_value: Node, key: Node) -> None:
        """Position an empty value after its key's colon, where a new value would go."""
        colon = UP_TO_COLON.match(self._text, key.end)
        empty_value.start = empty_value.end = colon.end() if colon else key.end
        empty_value.line = key.line


def _refuse_duplicates(mapping: MappingNode) -> None:
    first_lines: dict[str, int] = {}
    for key, _ in mapping.pairs:
        name = name_of(key)
        if name is None or is_merge(key):
            continue
        if name in first_lines:
            raise duplicate_key(name, key.line, first_lines[name])
        first_lines[name] = key.line


def _syntax_error(error: MarkedYAMLError, text: str) -> LineError:
    """Turn the parser's error into one that names the line, and the typo if it is a common one."""
    problem_text = ", ".join(filter(None, [error.context, error.problem]))
    noticed = min(error.problem_mark.index, len(text.rstrip()))
    is_late = _NOTICED_LATE.search(problem_text) and "escape" not in problem_text
    offset = error.context_mark.index if is_late else noticed
    for suspect in (offset, noticed):
        if message := _explain(line_around(text, suspect), problem_text):
            return LineError(message, line_at(text, suspect))
    # A line that lacks its colon runs on into the next, and only that one is refused.
    if "mapping values are not" in problem_text:
        above = len(text[: text.rfind("\n", 0, noticed) + 1].rstrip())
        line = line_around(text, above)
        if not re.search(r":( |$)|#", line) and (message := _explain(line, problem_text)):
            return LineError(message, line_at(text, above))
    return errors.syntax_error("YAML", problem_text, text, offset)


def _explain(line: str, problem_text: str) -> str | None:
    """Return a message for the common typo in `line` that fits the parser's error, or None."""
    if _TAB_INDENT.match(line) and "flow" not in problem_text:
        return "the line is indented with a tab, which YAML doesn't allow. Indent with spaces."
    if "quoted scalar" in problem_text:
        return None
    if message := typos.explain_comma(line):
        return message
    if (braces := _PLACEHOLDER.search(line)) and re.search(
        "flow|found '(<scalar>|{)", problem_text
    ):
        return typos.unquoted_braces(braces[0])
    if cramped := _CRAMPED_KEY.search(line):
        space = typos.ODD_SPACE.match(cramped["entry"].partition(":")[2])
        return typos.odd_space(space[0]) if space else typos.missing_space(cramped["entry"])
    return None
