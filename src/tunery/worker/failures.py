"""Turns an exception in the user's code into a reason and a traceback for the record."""

import os
import traceback
from pathlib import Path

from tunery.model.errors import TuneryError
from tunery.model.secrets import Redactor, secrets_in
from tunery.protocol.messages import Finished
from tunery.worker.libraries import is_library
from tunery.worker.plain import plain_text

_MACHINERY = (str(Path(__file__).parents[1]) + os.sep, "<frozen ")
_LONGEST_REASON = 500
_LONGEST_TRACEBACK = 20_000


def failure(error: BaseException) -> Finished:
    details = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in details.stack if not frame.filename.startswith(_MACHINERY)]
    details.stack = traceback.StackSummary.from_list(frames)
    if isinstance(error, SystemExit):
        reason = f"called sys.exit({error.code!r})"
    else:
        name = "" if isinstance(error, TuneryError) else f"{type(error).__name__}: "
        reason = f"{name}{str(details).strip()}".removesuffix(": ")
    # Before cutting: the executor would not know half of a secret.
    hide = Redactor(secrets_in(os.environ)).text
    reason = hide(reason).partition("\n")[0][:_LONGEST_REASON]
    if own := [frame for frame in frames if not is_library(frame.filename)]:
        reason += f" ({Path(own[-1].filename).name}:{own[-1].lineno})"
    text = hide("".join(details.format()))[-_LONGEST_TRACEBACK:]
    return Finished("failed", plain_text(reason), plain_text(text))
