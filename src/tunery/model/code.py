"""Names and hashes the parts of the user's code, so that a resumed sweep can detect edits.

Each part has a name, such as `module:src/net.py`, and a hash. Sweeps record both, so the names and
the way of hashing are part of the stored format. `targets/` computes them.
"""

import ast
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import groupby

# The kinds of part. For a file, the path follows the colon, relative to where trials run.
SCRIPT = "script"
"""A file that Python ran as a program."""

MODULE = "module"
"""A file that Python imported, so its `if __name__ == "__main__":` block doesn't count."""

FILE = "file"
"""A file that a trial opened, or that its command names."""

IMPORTS = "imports"
"""The files that a script's import statements name. They count until the script has run."""

FILE_KINDS = (SCRIPT, MODULE, FILE)

VARIABLE = "variable"
"""A variable of a script or a notebook, which the training function reads."""

SETTING = "setting"
"""A variable of one of the user's modules, which a script may set."""

WRITTEN = ""
"""Used instead of a hash for a file that trials write, which is not part of the code."""

_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_NOT_CODE = ("ctx", "kind", "type_comment")


def short_hash(*parts: bytes) -> str:
    """Return a hash of the parts, as 12 hexadecimal digits."""
    return sha256(b"\0".join(parts)).hexdigest()[:12]


def hash_after_edit(whole: str, old: str, new: str) -> str:
    """Return the hash `whole`, of all the code, updated for a part that went from `old` to `new`.

    The order of edits doesn't matter, and undoing one gives the earlier hash again.
    """
    change = int(short_hash(old.encode()), 16) ^ int(short_hash(new.encode()), 16)
    return f"{int(whole, 16) ^ change:012x}"


def parse_quietly(source: bytes | str) -> ast.Module | None:
    """Parse Python source without warnings. Return None if it is not valid."""
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(SyntaxError, ValueError, RecursionError),
    ):
        return ast.parse(source)
    return None


def canonical_syntax(tree: ast.AST | list[ast.stmt]) -> str:
    """Return a text for the syntax tree that ignores docstrings, comments and layout.

    It is the same in every version of Python, unlike bytecode, `ast.dump` and `ast.unparse`.
    """
    words: list[object] = []
    unread: deque[object] = deque([tree])
    while unread:
        part = unread.popleft()
        if isinstance(part, ast.AST):
            fields = fields_of(part)
            words.append([type(part).__name__, *fields])
            unread += fields.values()
        elif isinstance(part, list):
            words.append([len(part)])
            unread += part
        else:
            words.append(part)
    return ascii(words)


def is_main_guard(node: ast.AST) -> bool:
    """Return True if the node is an `if __name__ == "__main__":` statement."""
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def fields_of(node: ast.AST) -> dict[str, "ast.AST | list[ast.stmt]"]:
    """Return the node's fields that affect what the code does.

    Empty fields are left out, since a later version of Python may add some.
    """
    fields = dict(sorted(ast.iter_fields(node)))
    if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
        fields["body"] = node.body[1:]
    if isinstance(node, ast.JoinedStr):
        fields["values"] = list(_joined(node.values))
    return {k: v for k, v in fields.items() if k not in _NOT_CODE and v is not None and v != []}


def _joined(pieces: list[ast.expr]) -> Iterator[object]:
    """Yield an f-string's pieces with adjacent texts joined. Versions split them differently."""
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, ast.Constant)):
        if not is_text:
            yield from run
        elif text := "".join(map(ast.literal_eval, run)):
            yield text
