"""The secret with which others may reach a sweep's controller. It is never in the record.

`tn.Client` loads this module, so it needs only the standard library.
"""

import os
import secrets
from pathlib import Path

from tunery.model import layout

TOKEN_VARIABLE = "TUNERY_TOKEN"


def token_of(folder: Path) -> tuple[str, Path | None]:
    """With the file that holds it, unless the user has set one. It outlasts a controller."""
    if given := os.environ.get(TOKEN_VARIABLE, "").strip():
        return given, None
    file = folder / layout.TOKEN
    with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+") as opened:
        if not (token := opened.read().strip()):
            opened.write(token := secrets.token_urlsafe())
    return token, file
