"""The parts of a command job's REST JSON that take some care."""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence

from tunery.jobs.azureml.workspace import GUID
from tunery.model.errors import InputError
from tunery.model.values import Json

ENVIRONMENT = "tunery"

_MAX_TAGS, _MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 50, 100, 1000
# Azure ML starts a job in a folder of its own, whatever the image's WORKDIR is.
_INTO_IMAGE = "if [ -d /app ]; then cd /app; fi"


def command(argv: Sequence[str]) -> str:
    """One line for a shell, in which every word stays as it is.

    Azure ML expands `${{x}}` and `$[[x]]`, and its SDK `{inputs.x}`, within quotes too, and has
    no escape for them. An empty pair of quotes breaks each up, and the shell joins it again.
    """
    if any("\0" in word for word in argv):
        raise InputError("an argument holds a NUL character. Remove it.")
    words = re.sub(r"[${]", r"\g<0>''", shlex.join(argv))
    return f"{_INTO_IMAGE}; exec {words}"


def variables(given: Mapping[str, str]) -> dict[str, str]:
    for name, value in given.items():
        if "${{" in value:
            raise InputError(
                "holds ${{, which Azure ML takes for an expression. Encode the value.",
                ("env", name),
            )
    return dict(given)


def environment_version(image: str) -> str:
    return hashlib.sha256(image.encode()).hexdigest()[:24]


def group_tag(group: str) -> str:
    """Jobs can be listed by a tag's key, but not by its value."""
    return f"tunery-group-{group}"


def tags(labels: Mapping[str, str], group: str) -> dict[str, str]:
    if len(labels) >= _MAX_TAGS:
        raise InputError(
            f"a job may have {_MAX_TAGS} tags, and Tunery needs one. Give fewer.", ("labels",)
        )
    for key, value in labels.items():
        if not 0 < len(key) <= _MAX_KEY_LENGTH or len(value) > _MAX_VALUE_LENGTH:
            raise InputError(
                f"{key[:40]!r} won't do as a tag. Keep its key within 1 to {_MAX_KEY_LENGTH} "
                f"characters, and its value within {_MAX_VALUE_LENGTH}.",
                ("labels",),
            )
    return {**labels, group_tag(group): "true"}


def identity(given: str) -> dict[str, Json]:
    if given == "managed":
        return {"identityType": "Managed"}
    if re.fullmatch(GUID, given):
        return {"identityType": "Managed", "clientId": given}
    raise InputError(
        "must be `managed`, for the compute's own identity, or the client id of a user-assigned "
        "one, which `az identity list` shows."
    )
