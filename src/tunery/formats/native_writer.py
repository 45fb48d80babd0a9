"""Native data as YAML that is pleasant to read and to edit."""

from collections.abc import Iterator, Mapping

from tunery.formats.yaml_writer import write_key, write_mapping, write_sequence
from tunery.model.values import Json

_WIDTH = 100


def write_sweep(data: Mapping[str, Json]) -> str:
    lines = (
        line
        for name, value in data.items()
        for line in _entry(f"{write_key(name)}:", value, "", unfolds=name == "space")
    )
    return "".join(f"{line}\n" for line in lines)


def _entry(lead: str, value: Json, indent: str, unfolds: bool = False) -> Iterator[str]:
    """On one line where that fits, but with each parameter on a line of its own."""
    line, inner = f"{indent}{lead} {_inline(value)}", f"{indent}  "
    if isinstance(value, dict) and value and (unfolds or "group" in value or len(line) > _WIDTH):
        yield indent + lead
        for name, member in value.items():
            yield from _entry(f"{write_key(name)}:", member, inner, unfolds=name == "group")
    elif isinstance(value, list) and len(line) > _WIDTH and value:
        yield indent + lead
        for item in value:
            first, *rest = _entry("-", item, inner)
            yield from [f"{first} {rest[0].lstrip()}", *rest[1:]] if rest else [first]
    else:
        yield line


def _inline(value: Json) -> str:
    if isinstance(value, dict):
        return write_mapping((write_key(name), _inline(item)) for name, item in value.items())
    return write_sequence(map(_inline, value)) if isinstance(value, list) else write_key(value)
