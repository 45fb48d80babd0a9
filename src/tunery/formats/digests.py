"""Deciding which files are the user's code, and hashing them without their comments and layout.

Sweeps record these hashes, so they are part of the record's format.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tunery.model.code import (
    MODULE,
    SCRIPT,
    canonical_syntax,
    is_main_guard,
    parse_quietly,
    short_hash,
)
from tunery.model.secrets import Redactor, secrets_in, secrets_in_settings

_SYSTEM = ("/etc/", "/proc/", "/sys/", "/usr/lib", "/usr/share/", "/usr/bin/", "/usr/local/")
_ENVIRONMENT_MARKS = ("../pyvenv.cfg", "../conda-meta")
_HIDDEN_CODE = (".", "..", ".worktrees")
_SECRETS = re.compile(
    r"(^|[_.-])(secrets?|credentials?)(\.|$)|service[-_]account|^\.env$", re.IGNORECASE
)
_MAYBE_SECRETS = re.compile(r"secret|credential|(^|[_.-])tokens?\.", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_CONFIG_NAME = re.compile(r"conf|cfg|param|setting|option|args|loader", re.IGNORECASE)
_LISTS_OF_SETTINGS = re.compile(r"model|arch|net|layer|aug", re.IGNORECASE)
_LOOSE_JSON = re.compile(rb"^\s*(//|#|/\*)|,\s*}", re.MULTILINE)
_DATA_NAME = re.compile(r"data|label|annotation|vocab|split|sample|cache|result", re.IGNORECASE)
_MOST_SETTINGS = 200
_SWEEP_FILE = re.compile(
    rb"\A(?=.*^(command|function|program) *[:=])(?=.*^(space:|parameters:|\[space))", re.M | re.S
)
_COMMENT_MARKS = {
    **dict.fromkeys((".js", ".mjs", ".ts", ".php", ".c", ".cpp", ".cu", ".h", ".jsonnet"), b"//"),
    **dict.fromkeys((".lua", ".sql"), b"--"),
    **dict.fromkeys((".json5", ".libsonnet"), b"//"),
    ".m": b"%",
    ".ini": b"[#;]",
}


def name_of(path: str, directory: str) -> str:
    """Return a file's path relative to the working directory, which may be behind a link."""
    base = directory if path.startswith(directory + os.sep) else os.path.realpath(directory)
    return os.path.relpath(path, base)


def is_own(path: str, name: str) -> bool:
    """Return whether a file is the user's, and not a library's, a cache or a secret.

    `path` is the file's full path, and `name` is what `name_of` returns for it.
    """
    *folders, file = name.split(os.sep)
    folder = os.path.dirname(path)
    if not name.isprintable() or "-packages/" in path:
        return False
    if folder.endswith("/bin") and any(os.path.exists(f"{folder}/{m}") for m in _ENVIRONMENT_MARKS):
        return False
    if name.startswith("../"):
        is_hidden = any(each.startswith(".") and each not in _HIDDEN_CODE for each in folders)
        if is_hidden or path.startswith(_SYSTEM):
            return False
    return ".cache" not in folders and (file.endswith(".py") or not _SECRETS.search(file))


def is_for_secrets(name: str, text: bytes) -> bool:
    """Return whether a file with a name such as tokens.yaml holds a secret, and is not a config."""
    if name.endswith(".py") or not _MAYBE_SECRETS.search(os.path.basename(name)):
        return False
    return bool(secrets_in_settings(text.decode(errors="replace"), is_private=True))


def is_data(name: str, text: bytes) -> bool:
    """Return whether a file that looks like a config holds data, or is the sweep file."""
    if name.endswith((".yaml", ".yml", ".toml")):
        is_list = name[-5:] != ".toml" and text.lstrip().startswith((b"- ", b"["))
        return bool(_SWEEP_FILE.match(text) or (is_list and _DATA_NAME.search(name)))
    if not name.endswith(".json") or _CONFIG_NAME.search(name):
        return False
    if _DATA_NAME.search(name) or text.count(b",") > _MOST_SETTINGS:
        return True
    with suppress(ValueError, AttributeError, RecursionError):
        has_only_lists = all(isinstance(value, list) for value in json.loads(text).values())
        return has_only_lists and not _LISTS_OF_SETTINGS.search(os.path.basename(name))
    return not _LOOSE_JSON.search(text)  # Only people write comments and trailing commas.


def digest(kind: str, name: str, text: bytes) -> str:
    """Return the hash of a file's text. A file that can't be parsed is hashed by its lines."""
    suffix = os.path.splitext(name)[1]
    if (kind in (SCRIPT, MODULE) or suffix == ".py") and (tree := parse_quietly(text)):
        if kind == MODULE:
            tree.body = [node for node in tree.body if not is_main_guard(node)]
        return short_hash(canonical_syntax(tree).encode())
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if suffix in (".yaml", ".yml"):
            return short_hash(ascii(list(_yaml_events(text))).encode())
        if suffix == ".ipynb":
            cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
            return digest(SCRIPT, "", "\n".join("".join(c["source"]) for c in cells).encode())
        if suffix in (".json", ".toml"):
            import tomllib  # Few sweeps need it, and it is slow to import.

            data = json.loads(text) if suffix == ".json" else tomllib.loads(text.decode())
            return short_hash(json.dumps(_without_secrets(data), default=str).encode())
    if suffix == ".jar":
        return short_hash(text)
    lines = os.fsdecode(b"\n".join(code_lines(name, text)))
    return short_hash(os.fsencode(Redactor(secrets_in({}, lines.split())).known(lines)))


def code_lines(name: str, text: bytes) -> list[bytes]:
    """Return a script's lines, without indentation, blank lines and comments."""
    mark = _COMMENT_MARKS.get(os.path.splitext(name)[1], b"#(?!!|SBATCH)")
    # After code, a mark that a quote follows may be inside a string.
    comment = re.compile(rb"^\s*%b.*|\s%b\s[^'\"]*$" % (mark, mark))
    return [code for line in text.splitlines() if (code := comment.sub(b"", line).strip())]


def _yaml_events(text: bytes) -> Iterator[object]:
    """Yield the parts of a YAML text that affect its meaning, without its secrets."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    yield re.findall(rb"(?m)^#\s*@package\s+(\S+)", text)  # Hydra reads this comment.
    key = ""
    try:
        # Use the parser's events, since a loader would refuse the user's custom tags.
        for event in YAML(typ="safe", pure=True).parse(text):
            value = getattr(event, "value", "")
            # Quotes matter only around what might otherwise be a number, a boolean or null.
            is_quoted = bool(getattr(event, "style", None)) and not _is_word(value)
            shown = "" if _is_secret(key, value) else value
            tag, anchor = getattr(event, "tag", None), getattr(event, "anchor", None)
            yield type(event).__name__, shown, is_quoted, tag and str(tag), anchor
            key = value
    except YAMLError as error:
        raise ValueError from error


def _is_word(value: str) -> bool:
    """Return whether `value` is text in YAML with or without quotes."""
    special = ("true", "false", "yes", "no", "on", "off", "null")
    return value[:1].isalpha() and value.lower() not in special


def _is_secret(key: str, value: str) -> bool:
    """Tell a secret from a tokenizer's setting, such as `eos_token: <|endoftext|>`."""
    return bool(secrets_in({key: value})) and not _SPECIAL_TOKEN.fullmatch(value)


def _without_secrets(data: Any, key: str = "") -> Any:
    if isinstance(data, dict):
        return {name: _without_secrets(value, name) for name, value in data.items()}
    return "" if isinstance(data, str) and _is_secret(key, data) else data
