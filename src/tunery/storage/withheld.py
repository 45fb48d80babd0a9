"""Tells users which of their files did not go to another machine, and how to send them."""

import os
import re
from collections.abc import Container
from pathlib import Path

from msgspec import Struct

_NAMED = 8


class Withheld(Struct):
    ignore_file: str = ""
    names: list[str] = []
    """Relative to the folder of `ignore_file`. A folder's ends in a slash."""

    def without(self, sent: Container[str]) -> "Withheld":
        return Withheld(self.ignore_file, [name for name in self.names if name not in sent])

    def notice(self) -> str | None:
        """Says what was withheld, and how to have it sent."""
        if not (names := sorted(set(self.names))):
            return None
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        return (
            f"Not sent, as ignored files or credentials: {', '.join(names[:_NAMED])}{more}. "
            f"To send one, add a line such as `!{names[0]}` to {self.ignore_file}."
        )

    def hint(self, error: str) -> str | None:
        """Gives the cause and the fix, if an error from another machine names a withheld file."""
        paths = re.findall(r"[\w./-]+", error)
        files = {os.path.basename(path.rstrip(".")) for path in paths}
        folders = {part for path in paths if "/" in path for part in path.split("/")}
        folders.update(re.findall(r"['\"]([\w.-]+)['\"]", error))
        modules = " ".join(re.findall(r"(?:No module named|import name) '([\w.]+)'", error))
        files.update(f"{module}.py" for module in re.findall(r"\w+", modules))
        for name in self.names:
            if Path(name).name in (folders if name.endswith("/") else files):
                return (
                    f"{name} was not sent, since it is ignored or holds credentials. To send it, "
                    f"add the line `!{name}` to {self.ignore_file}"
                )
        return None
