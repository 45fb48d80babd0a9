"""Which workspace is meant: the arguments say, or else the environment, or else `config.json`."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunery.model.errors import InputError

GUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"


class _WorkspaceField(NamedTuple):
    variables: tuple[str, ...]
    key_in_config: str
    pattern: str
    fix: str


_PARTS = {
    "subscription": _WorkspaceField(
        ("AZUREML_ARM_SUBSCRIPTION", "AZURE_SUBSCRIPTION_ID"),
        "subscription_id",
        GUID,
        "Give the id that `az account show` prints, not the name.",
    ),
    "resource_group": _WorkspaceField(
        ("AZUREML_ARM_RESOURCEGROUP",),
        "resource_group",
        r"[\w().-]{0,89}[\w()-]",
        "`az group list` shows yours.",
    ),
    "workspace": _WorkspaceField(
        ("AZUREML_ARM_WORKSPACE_NAME",),
        "workspace_name",
        r"[A-Za-z0-9][A-Za-z0-9_-]{1,32}",
        "`az ml workspace list` shows yours.",
    ),
}


class AzureWorkspace(NamedTuple):
    subscription: str | None
    resource_group: str | None
    workspace: str | None

    @property
    def id(self) -> str:
        """With a placeholder for each part that is not known."""
        subscription, group, name = (part or key.upper() for key, part in self._asdict().items())
        return (
            f"/subscriptions/{subscription}/resourceGroups/{group}"
            f"/providers/Microsoft.MachineLearningServices/workspaces/{name}"
        )

    def completed(self) -> "AzureWorkspace":
        config = {} if all(self) else _config()
        found = []
        for (name, part), given in zip(_PARTS.items(), self, strict=True):
            offers = (given, *map(os.getenv, part.variables), config.get(part.key_in_config))
            value = next((str(offer) for offer in offers if offer), None)
            if value and not re.fullmatch(part.pattern, value):
                raise InputError(f"Azure has none like {value!r}. {part.fix}", (name,))
            found.append(value)
        return AzureWorkspace(*found)

    def require_complete(self) -> None:
        for (name, part), value in zip(_PARTS.items(), self, strict=True):
            if not value:
                raise InputError(
                    f"is not set. Give it, or set {part.variables[0]}, or put the workspace's "
                    "config.json in this folder.",
                    (name,),
                )


def _config() -> dict[str, object]:
    """The nearest one that is a workspace's. Much else has that name."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in (folder / ".azureml" / "config.json", folder / "config.json"):
            with suppress(OSError, ValueError):
                config = json.loads(file.read_bytes())
                if isinstance(config, dict) and "workspace_name" in config:
                    return config
    return {}
