"""The parts of a target's code. Each has a name, such as `module:src/net.py`, and a hash.

Sweeps record both, so they are part of the format.
"""

from hashlib import sha256

# Kinds of part that are a file. Its path follows the colon, relative to where trials run.
SCRIPT = "script"
"""A file that Python ran as a program."""
MODULE = "module"
"""A file that Python imported, so its `if __name__ == "__main__":` block doesn't count."""
FILE = "file"
"""A file that a trial opened, or that its command names."""
IMPORTS = "imports"
"""What a script's import statements lead to. It counts until the script has been seen to run."""
FILE_KINDS = (SCRIPT, MODULE, FILE)

VARIABLE = "variable"
"""One of a script or a notebook, which the function reads."""
SETTING = "setting"
"""A variable of one of the user's modules, which a script may set."""

WRITTEN = ""
"""In place of a hash: trials write this file, so it is no part of the code."""


def short_hash(*parts: bytes) -> str:
    return sha256(b"\0".join(parts)).hexdigest()[:12]


def edited(code: str, old: str, new: str) -> str:
    """Returns the hash of the whole code after one part's hash has gone from `old` to `new`.

    The order of edits doesn't matter, and undoing one gives the earlier hash again.
    """
    change = int(short_hash(old.encode()), 16) ^ int(short_hash(new.encode()), 16)
    return f"{int(code, 16) ^ change:012x}"
