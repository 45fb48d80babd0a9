"""A file's data as a tool that reads YAML 1.1 has it, where that changes what a script is given."""

import re

from tunery.formats.document import Document
from tunery.formats.faults import in_file
from tunery.formats.source import Format, Source
from tunery.formats.yaml_nodes import Mapping, Node, Scalar, Sequence
from tunery.model.values import Json

_BOOLEANS = {
    spelling: word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for spelling in (word, word.capitalize(), word.upper())
}
_NUMBER_ONLY_IN_1_2 = re.compile(r"[-+]?(\d+[eE][-+]?|[\d.]+[eE])\d+")


def as_yaml_1_1(document: Document) -> dict[str, Json]:
    """Unquoted, `yes` and `off` are booleans. In a `command`, `1e-4` stays as it is written."""
    with in_file(document.path):
        source = Source.read(document.path) if document.path.is_file() else None
        if source is None or source.format is not Format.YAML:
            return document.data
        from tunery.formats.yaml_composer import compose  # Loads ruamel.yaml.

        root = compose(source.text)
    assert isinstance(root, Mapping)
    return {
        name: _reread(node, document.data[name], is_command=name.lower() == "command")
        for name, (_, node) in root.entries().items()
    }


def _reread(node: Node, value: Json, is_command: bool) -> Json:
    node = node.referent
    if isinstance(node, Mapping):
        return {
            name: _reread(n, value[name], is_command) for name, (_, n) in node.entries().items()
        }
    if isinstance(node, Sequence):
        return [_reread(n, item, is_command) for n, item in zip(node.children, value, strict=True)]
    if not (isinstance(node, Scalar) and node.is_plain):
        return value
    if is_command and _NUMBER_ONLY_IN_1_2.fullmatch(node.text):
        return node.text
    return _BOOLEANS.get(node.text, value)
