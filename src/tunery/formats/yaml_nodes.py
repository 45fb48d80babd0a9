"""A YAML text as a tree of what is written where, before any of it is given a meaning."""

from collections.abc import Iterator
from dataclasses import dataclass, field

STANDARD_TAG = "tag:yaml.org,2002:"


@dataclass(eq=False, repr=False, kw_only=True)
class Node:
    line: int
    start: int
    """The offset in the text, with any anchor and tag."""
    end: int
    anchor: str | None = None
    tag: str | None = None
    size: int = 1
    """The values in it, itself included, once aliases are followed."""
    depth: int = 0

    @property
    def referent(self) -> "Node":
        return self

    @property
    def written_tag(self) -> str:
        tag = self.tag or ""
        if tag.startswith(STANDARD_TAG):
            return tag.replace(STANDARD_TAG, "!!")
        return f"!<{tag}>" if tag and not tag.startswith("!") else tag

    def walk(self) -> Iterator["Node"]:
        """This node and those written inside it. Aliases are not followed."""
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
    bracketed: bool
    children: list[Node] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


class SequenceNode(CollectionNode):
    pass


class MappingNode(CollectionNode):
    """Its children are keys and values in turn."""

    @property
    def pairs(self) -> list[tuple[Node, Node]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))

    def entries(self) -> dict[str, tuple[Node, Node]]:
        """The key and value under each name, with those that `<<` merges in."""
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
    """A key's text, if it is a scalar."""
    return key.referent.text if isinstance(key.referent, ScalarNode) else None


def is_merge(key: Node) -> bool:
    return isinstance(key, ScalarNode) and key.is_plain and key.text == "<<"


def merge_sources(value: Node) -> list[Node]:
    sources = value.referent.children if isinstance(value.referent, SequenceNode) else [value]
    return [source.referent for source in sources]
