"""How a sweep closes when its scheduler, or the user's code in the controller, raises."""

import traceback

from tunery.model.errors import TuneryError
from tunery.model.facts import Closed


def refusal(error: Exception, culprit: str) -> Closed:
    if isinstance(error, TuneryError):
        return Closed(str(error).removesuffix("."), "refused")
    reason = f"{culprit} raised {type(error).__name__}: {error}. Mend it and run again to go on"
    return Closed(reason, "refused", "".join(traceback.format_exception(error)))
