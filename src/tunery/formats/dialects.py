"""Recognising another tool's sweep file by its content, and choosing its translator."""

import re
from collections.abc import Mapping
from importlib import import_module

from tunery.formats.document import Document
from tunery.formats.translation import Dialect, Translation
from tunery.formats.yaml_nodes import MappingNode, Node, ScalarNode, SequenceNode
from tunery.model.values import Json

# Modules of this package, each a `Dialect`. The first to recognise a file reads it.
_DIALECTS = ("batchai", "azureml", "wandb")

_BOOLEANS = {
    spelling: word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for spelling in (word, word.capitalize(), word.upper())
}
# Numbers such as 1e-4, which YAML 1.1 reads as text.
_NUMBER_ONLY_IN_1_2 = re.compile(r"[-+]?(\d+[eE][-+]?|[\d.]+[eE])\d+")


def translate(document: Document, flags: Mapping[str, Json]) -> Translation | None:
    """Translate another tool's file. Return None if it has a `space`, or no dialect knows it."""
    if "space" in (data := document.data):
        return None
    for name in _DIALECTS:
        dialect: Dialect = import_module(f"tunery.formats.{name}")
        if dialect.recognises(data):
            return dialect.translate(as_yaml_1_1(document) if dialect.IS_YAML_1_1 else data, flags)
    return None


def as_yaml_1_1(document: Document) -> dict[str, Json]:
    """Return the document's data as a tool that uses YAML 1.1 reads it.

    Unquoted words such as `yes` and `off` become booleans. In a `command`, `1e-4` stays text.
    """
    if not isinstance(root := document.yaml_tree, MappingNode):
        return document.data
    return {
        name: _reread(node, document.data[name], is_command=name.lower() == "command")
        for name, (_, node) in root.entries().items()
    }


def _reread(node: Node, value: Json, is_command: bool) -> Json:
    """Apply the rules of YAML 1.1 to `value`, which was read from `node`."""
    node = node.referent
    if isinstance(node, MappingNode):
        return {
            name: _reread(n, value[name], is_command) for name, (_, n) in node.entries().items()
        }
    if isinstance(node, SequenceNode):
        return [_reread(n, item, is_command) for n, item in zip(node.children, value, strict=True)]
    if not (isinstance(node, ScalarNode) and node.is_plain):
        return value
    if is_command and _NUMBER_ONLY_IN_1_2.fullmatch(node.text):
        return node.text
    return _BOOLEANS.get(node.text, value)
