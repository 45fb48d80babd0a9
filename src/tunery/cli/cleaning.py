"""`tunery clean`."""

import sys
from argparse import Namespace

from tunery.api import cleaning
from tunery.api.opening import absolute
from tunery.display.text import printable, write
from tunery.model.errors import InputError
from tunery.model.spec import Keep
from tunery.model.units import counted, format_size


def clean(arguments: Namespace) -> int:
    if arguments.keep < 0:
        raise InputError(f"must be 0 or more, not {arguments.keep}.", ("--keep",))
    folder, keep = absolute(arguments.folder), Keep(best=arguments.keep)
    removed, size, left = cleaning.clean(folder, keep, arguments.unfinished, _say)
    freed = f"Removed {counted(removed, 'checkpoint')} ({format_size(size)})"
    write([f"{freed if removed else 'Nothing to remove'}; {left} kept."], sys.stdout)
    return 0


def _say(notice: str) -> None:
    write([printable(notice)], sys.stderr)
