"""Azure Storage: where an account's credentials come from, and Azure Files, which fsspec lacks."""

import os
import re
from contextlib import suppress

from tunery.model.errors import InputError

_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
_KEYS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN")
_ACCOUNTS = ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
_SECRET_PARTS = ("accountkey", "sharedaccesssignature")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")


class Connection:
    """An account and its credential: `key` if given, else the environment's for that account.

    `host` is the account's name, its host name, or empty for the environment's account.
    """

    def __init__(self, host: str, key: str | None = None) -> None:
        account, _, domain = host.partition(".")
        pairs = (part.strip().partition("=") for part in os.getenv(_CONNECTION, "").split(";"))
        parts = {name.lower(): value for name, _, value in pairs if value}
        usual = _first(_ACCOUNTS)
        self.account = account or _account_of(parts) or usual
        if not self.account and not parts:
            raise InputError(
                f"no storage account is named. Set {_CONNECTION} or {_ACCOUNTS[0]}, or write the "
                "URL like az://container@account/..."
            )
        if not parts or _account_of(parts) != self.account:
            parts = {
                "defaultendpointsprotocol": "https",
                "accountname": self.account,
                "endpointsuffix": domain.partition(".")[2] or "core.windows.net",
            }
        if not key and not parts.keys() & _SECRET_PARTS and usual in ("", self.account):
            key = _first(_KEYS)
        if key:
            parts = {name: value for name, value in parts.items() if name not in _SECRET_PARTS}
            parts |= _credential(key.strip())
        self._parts = parts
        self.secrets = {parts[name] for name in _SECRET_PARTS if name in parts}

    def string(self) -> str:
        """The connection string. Raises `InputError` if it would have no credential."""
        if not self.secrets:
            raise InputError(
                f"there is no key for the storage account {self.account!r}. Set {_KEYS[0]} or "
                f"{_KEYS[2]}, or {_CONNECTION} to one for that account."
            )
        return ";".join(f"{name}={value}" for name, value in self._parts.items())

    def blob_options(self) -> dict[str, str]:
        # adlfs would take these variables even where they are another account's.
        if self.secrets or _first((_CONNECTION, *_KEYS)):
            return {"connection_string": self.string()}
        host = f"{self.account}.blob.{self._parts['endpointsuffix']}"
        return {"account_name": self.account, "account_host": host}


class Share:
    def __init__(self, name: str, connection: Connection) -> None:
        from azure.core.exceptions import ResourceNotFoundError
        from azure.storage.fileshare import ShareClient

        self._missing = ResourceNotFoundError
        self._client = ShareClient.from_connection_string(connection.string(), name)

    def probe(self) -> None:
        try:
            next(iter(self._client.list_directories_and_files(results_per_page=1)), None)
        except self._missing:
            raise FileNotFoundError from None

    def files(self, folder: str, is_deep: bool) -> list[str]:
        files, folders = [], [folder]
        for each in folders:
            with suppress(self._missing):
                for entry in self._client.list_directories_and_files(each):
                    path = f"{each}/{entry['name']}".removeprefix("/")
                    if not entry["is_directory"]:
                        files.append(path)
                    elif is_deep:
                        folders.append(path)
        return files


def _first(variables: tuple[str, ...]) -> str:
    return next(filter(None, map(os.getenv, variables)), "")


def _account_of(parts: dict[str, str]) -> str:
    """A connection string with a SAS token names its account only in its endpoints."""
    endpoint = parts.get("blobendpoint") or parts.get("fileendpoint") or ""
    named = re.search(r"//(\w+)\.(?:blob|file)\.|//[^/]+/(\w+)", endpoint)
    return parts.get("accountname") or (named[1] or named[2] if named else "")


def _credential(key: str) -> dict[str, str]:
    if re.search(r"(?:^|[?&])sig=", key):
        return {"sharedaccesssignature": key.removeprefix("?")}
    if not _BASE64.fullmatch(key):
        raise InputError(
            "the storage key is neither an account key nor a SAS token. Copy it again, whole, "
            f"or leave it out and set {_KEYS[0]}."
        )
    return {"accountkey": key}
