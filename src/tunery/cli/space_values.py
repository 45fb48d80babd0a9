"""Reads the value of `tunery set DIR space.NAME=VALUE` as an entry of a sweep file."""

import re

from tunery.command.arguments import ScriptParser
from tunery.formats.one_line import translate_line
from tunery.formats.yaml_reader import parse_value
from tunery.model.errors import InputError
from tunery.model.values import Json

_RANGE = re.compile(r"[-+]?\.?\d[^/]*\.\.|\.\.[-+]?\d")


def entry_from(text: str, old: Json) -> Json:
    """Return the entry that `text` stands for. `old` is the parameter's present one, or None.

    The text is a range or a choice as after `tune:`, or anything that a sweep file may have.
    """
    text = text.removeprefix("tune:")
    if _RANGE.match(text):
        return _range(text, old if isinstance(old, dict) else {})
    is_bare_list = "," in text and text[:1] not in "[{'\""
    return parse_value(f"[{text}]" if is_bare_list else text)


def _range(text: str, old: dict[str, Json]) -> Json:
    """Return a range. One that replaces another keeps its kind, its step and its scale."""
    if "float" in old and re.fullmatch(r"0\.\.1(:\w+)?", text):
        text = text.replace("0..1", "0.0..1.0")  # Only for a new parameter is that ambiguous.
    try:
        [new] = translate_line([f"tune:{text}"], ScriptParser()).space.values()
    except InputError as error:
        raise InputError(error.message.replace("tune:", "")) from None
    ends = new.get("float") or new["int"]
    if not (kind := "float" if "float" in old else "int" if "int" in old and "int" in new else ""):
        return new
    is_log = new.get("log", False) if ":" in text else old.get("log", False) and ends[0] > 0
    kept = {key: value for key, value in old.items() if key != "log"}
    return kept | {kind: ends} | ({"log": True} if is_log else {})
