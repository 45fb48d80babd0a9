"""The syntax tree of a YAML text. It records what is written where, but converts no values."""

from collections.abc import Iterator
from dataclasses import dataclass, field

STANDARD_TAG = "tag:yaml.org,2002:"


@dataclass(eq=False, repr=False, kw_only=True)
class Node:
    """A piece of a YAML text, with its position."""

    line: int
    start: int
    """The offset in the text, with any anchor and tag."""
    end: int
    anchor: str | None = None
    tag: str | None = None
    size: int = 1
    """The number of values in this node, including itself, with aliases expanded."""
    depth: int = 0

    @property
    def referent(self) -> "Node":
        """The node that this one refers to if it is an alias, and otherwise itself."""
        return self

    @property
    def written_tag(self) -> str:
        """The tag as a person writes it, such as `!!int`. It is empty if there is none."""
        tag = self.tag or ""
        if tag.startswith(STANDARD_TAG):
            return tag.replace(STANDARD_TAG, "!!")
        return f"!<{tag}>" if tag and not tag.startswith("!") else tag

    def walk(self) -> Iterator["Node"]:
        """Yield this node and those written inside it. Aliases are not followed."""
        yield self


@dataclass(eq=False, repr=False, kw_only=True)
class ScalarNode(Node):
    text: str
    style: str | None
    """A quote, `|` or `>`; None for a plain scalar."""

    @property
    def is_plain(self) -> bool:
        return self.style is None and self.tag is None

    @property
    def is_null(self) -> bool:
        return self.is_plain and self.text in ("", "~", "null", "Null", "NULL")


@dataclass(eq=False, repr=False, kw_only=True)
class AliasNode(Node):
    target: Node

    @property
    def referent(self) -> Node:
        return self.target


@dataclass(eq=False, repr=False, kw_only=True)
class CollectionNode(Node):
    """A list or a mapping. It is `bracketed` if it is in YAML's flow style, as in `[1, 2]`."""

    bracketed: bool
    children: list[Node] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


class SequenceNode(CollectionNode):
    pass


class MappingNode(CollectionNode):
    """A mapping. Its children alternate between keys and values."""

    @property
    def pairs(self) -> list[tuple[Node, Node]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))

    def entries(self) -> dict[str, tuple[Node, Node]]:
        """Return the key and value nodes by name, including those that `<<` merges in."""
        entries: dict[str, tuple[Node, Node]] = {}
        for key, value in self.pairs:
            if is_merge(key):
                for source in merge_sources(value):
                    if isinstance(source, MappingNode):
                        entries |= {n: e for n, e in source.entries().items() if n not in entries}
            elif (name := name_of(key)) is not None:
                entries[name] = key, value
        return entries


def name_of(key: Node) -> str | None:
    """Return a key's text, or None if the key is not a scalar."""
    return key.referent.text if isinstance(key.referent, ScalarNode) else None


def is_merge(key: Node) -> bool:
    return isinstance(key, ScalarNode) and key.is_plain and key.text == "<<"


def merge_sources(value: Node) -> list[Node]:
    """Return the nodes that the value of a `<<` key merges in."""
    sources = value.referent.children if isinstance(value.referent, SequenceNode) else [value]
    return [source.referent for source in sources]
