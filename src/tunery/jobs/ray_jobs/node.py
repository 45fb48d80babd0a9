"""What a job needs on a Ray node. It uses the standard library alone, to say what is missing."""

import json
import os
import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec

LIBRARIES = (
    *("cloudpickle", "fsspec", "msgspec", "numpy", "pathspec", "psutil", "rich", "ruamel.yaml"),
    *("scipy", "threadpoolctl", "tomlkit"),
)
"""Tunery's dependencies, but for the dashboard's."""

_ESCAPED = "TUNERY_ESCAPED_VARIABLES"


def escaped(variables: Mapping[str, str]) -> dict[str, str]:
    """Ray expands `$NAME` in a variable's value, and has no way to quote it."""
    plain = {name: value for name, value in variables.items() if "$" not in value}
    if others := {name: value for name, value in variables.items() if name not in plain}:
        plain[_ESCAPED] = json.dumps(others).replace("$", "\\u0024")
    return plain


def environment() -> dict[str, str]:
    """This process's, with what was `escaped` as it was given."""
    variables = dict(os.environ)
    others: dict[str, str] = json.loads(variables.pop(_ESCAPED, "{}"))
    return variables | others


def missing_libraries_error() -> str | None:
    """Why this node can't run Tunery, if so."""
    if not (missing := [name for name in LIBRARIES if not _has(name)]):
        return None
    return (
        f"{sys.executable} on this Ray node lacks {', '.join(missing)}. Install that on the "
        f"nodes, or give the target `runtime_env: {{pip: [{', '.join(missing)}]}}`."
    )


def _has(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def summarize_error(error: BaseException | str) -> str:
    """Ray's messages hold tracebacks, colours, and full stops on lines of their own."""
    lines = re.sub(r"\x1b\[[\d;]*m|\n\.(?=\n|$)", "", str(error)).strip().splitlines()
    lines = lines or [repr(error)]
    has_traceback = any(line.lstrip().startswith(("Traceback", "File ")) for line in lines)
    return " ".join(line.strip() for line in (lines[-1:] if has_traceback else lines))[:600]
