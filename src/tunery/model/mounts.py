"""Expands the mount root variables of Azure Batch AI in configs.

The recorded config holds their names, and a trial gets their values.
"""

import re
from collections.abc import Mapping

from tunery.model.values import Json

ROOTS = {"JOB": "AZ_BATCHAI_JOB_MOUNT_ROOT", "CLUSTER": "AZ_BATCHAI_MOUNT_ROOT"}
ROOT = re.compile(r"\$(\{)?(?P<name>AZ_BATCHAI_(?:JOB_)?MOUNT_ROOT)(?(1)\}|\b)")


def with_roots(value: Json, environment: Mapping[str, str]) -> Json:
    """Return a copy of `value` with the mount roots filled in. Unset ones stay as they are."""
    if isinstance(value, dict):
        return {name: with_roots(item, environment) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_roots(item, environment) for item in value]
    if isinstance(value, str):
        return ROOT.sub(lambda root: environment.get(root["name"], root[0]), value)
    return value
