"""Values as one line of YAML that readers of versions 1.1 and 1.2 take for the same thing."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping

from tunery.model.values import Json

_NAME = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z][\w.-]*", re.ASCII)
_NEEDS_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")

_WIDTH = 100


def write_value(value: Json) -> str:
    if isinstance(value, dict):
        return write_mapping((write_key(name), write_value(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return write_sequence(write_value(item) for item in value)
    if isinstance(value, float):
        return _write_float(float(value))
    written = json.dumps(value, ensure_ascii=False)
    return _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", written)


def write_key(name: Json) -> str:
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
