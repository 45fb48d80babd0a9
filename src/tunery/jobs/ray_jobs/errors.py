"""What Ray says of a fault, cut down to a line."""

import re


def summarize_error(error: BaseException | str) -> str:
    """Ray's messages hold tracebacks, colours, and full stops on lines of their own."""
    lines = re.sub(r"\x1b\[[\d;]*m|\n\.(?=\n|$)", "", str(error)).strip().splitlines()
    lines = lines or [repr(error)]
    has_traceback = any(line.lstrip().startswith(("Traceback", "File ")) for line in lines)
    return " ".join(line.strip() for line in (lines[-1:] if has_traceback else lines))[:600]
