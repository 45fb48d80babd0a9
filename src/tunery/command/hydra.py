"""Values in the grammar of Hydra's overrides, so that the script gets them as they are."""

import re

from tunery.model.values import Json

_BARE = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)
_KEYWORDS = ("true", "false", "null", "inf", "nan")


def override_value(value: Json) -> str:
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, list):
        return f"[{','.join(map(override_value, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_key(key)}:{override_value(item)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    return "null" if value is None else str(value)


def _text(text: str) -> str:
    if _BARE.fullmatch(text) and text.lower() not in _KEYWORDS:
        return text
    # A backslash is special only before what it could escape. OmegaConf would resolve `${`.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), text)
    return f"'{text}'"


def _key(key: str) -> str:
    """Hydra takes no quotes around a key."""
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key)
