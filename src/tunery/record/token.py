"""The secret token that other processes need in order to connect to a sweep's controller.

The token is never stored in the record. The controller and its clients both use this module.
`tn.Client` loads it, so it must need only the standard library.
"""

import os
import secrets
from pathlib import Path

from tunery.model import layout

TOKEN_VARIABLE = "TUNERY_TOKEN"


def token_of(folder: Path) -> tuple[str, Path | None]:
    """Return the sweep's token and the file that holds it, creating both if needed.

    The file lets later controllers use the same token. It is None if the user set `TUNERY_TOKEN`.
    """
    if given := os.environ.get(TOKEN_VARIABLE, "").strip():
        return given, None
    file = folder / layout.TOKEN
    with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+") as opened:
        if not (token := opened.read().strip()):
            opened.write(token := secrets.token_urlsafe())
    return token, file
