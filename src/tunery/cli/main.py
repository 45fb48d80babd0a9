"""The entry point of the `tunery` command. Results go to stdout, progress and errors to stderr."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from tunery.cli.arguments import parse_arguments
from tunery.display.text import printable, write
from tunery.model.errors import InputError, TuneryError

# Exit statuses.
FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. If `argv` is None, use `sys.argv`."""
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        # Each command loads only what it needs.
        command = getattr(import_module(f"tunery.cli.{arguments.module}"), arguments.name)
        status: int = command(arguments)
        return status
    except TuneryError as error:
        write([f"error: {printable(str(error), multiline=True)}"], sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Redirect stdout, or Python would hit the
        # same error when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
