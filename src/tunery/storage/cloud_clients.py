"""A bucket, container or share, and one clear error for each way that reaching it can fail."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from tunery.model.errors import InputError, unknown
from tunery.model.secrets import MASK, Redactor, secrets_in

# The clients retry a silent host for minutes. A listing that has begun may take as long as it must.
SECONDS_TO_ANSWER = 15.0

BLOB = ("az", "abfs", "abfss")
EXTRAS = dict.fromkeys((*BLOB, "azfiles"), "azure") | {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
}
_CREDENTIALS = {
    "azure": "the account's key or SAS token",
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gcs": "GOOGLE_APPLICATION_CREDENTIALS",
}
_SIGNATURE = re.compile(r"(?i)((?:sig|signature|token|key)=)[^&;\s'\"]+")
_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^\s]*@")

T = TypeVar("T")


class _Client(Protocol):
    def probe(self) -> None:
        """Raises `FileNotFoundError` if there is no such bucket."""

    def files(self, folder: str, is_deep: bool) -> list[str]: ...


class CloudStore:
    """`bucket` is a URL's host part. `key` is an Azure account's key or SAS token."""

    def __init__(self, scheme: str, bucket: str, key: str | None = None) -> None:
        self._scheme, self._bucket, self._key = scheme, bucket, key
        self._url = f"{scheme}://{bucket}"
        self._extra = EXTRAS.get(scheme, "")
        self._secrets = secrets_in(os.environ) | secrets_in({"url": self._url})
        self.shown = without_password(self._url)
        self.is_bucket = scheme in EXTRAS

    def files(self, folder: str, is_deep: bool) -> list[str]:
        """The paths, within the bucket, of the files in a folder, and if `is_deep` below it."""
        with self.explaining("listed"):
            return call_with_timeout(self._lister()).files(folder, is_deep)

    def _lister(self) -> Callable[[], _Client]:
        if self._scheme == "azfiles":
            name, connection = self._azure()
            share = AzureShare(name, connection)
            return lambda: _probed(share)
        connect = self.connector()
        return lambda: _probed(_Fsspec(*connect()))

    def connector(self, **options: Any) -> Callable[[], tuple[Any, str]]:
        """What makes an fsspec file system, and gives it with the bucket's path in it.

        This imports the client, which is slow and is no sign of a silent host.
        """
        import fsspec

        if self._scheme in ("http", "https", "wasb", "wasbs"):
            raise InputError(
                f"{self.shown} can't be listed. Write the store's own URL: az://container/..., "
                "azfiles://share/..., s3://bucket/... or gs://bucket/..."
            )
        if self._scheme not in fsspec.available_protocols() and self._scheme not in EXTRAS:
            raise InputError(unknown("kind of URL", self._scheme, EXTRAS))
        if self._scheme in BLOB:
            kind = fsspec.get_filesystem_class("az")
            name, connection = self._azure()
            root, options = f"az://{name}", options | connection.blob_options()
        else:
            kind = fsspec.get_filesystem_class(self._scheme)
            root, options = self._url, options | kind._get_kwargs_from_urls(self._url)

        def connect() -> tuple[Any, str]:
            # A cached instance would give an earlier sweep's listing, or use its credentials.
            system = kind(skip_instance_cache=True, **options)
            return system, system._strip_protocol(root).rstrip("/")

        return connect

    def _azure(self) -> tuple[str, "AzureAccount"]:
        name, _, host = self._bucket.partition("@")
        connection = AzureAccount(host, self._key)
        self._secrets |= connection.secrets
        return name, connection

    def cause(self, error: Exception) -> str:
        """One line, with no secret. Each client has errors of its own, and some quote a URL."""
        said = without_password(Redactor(self._secrets).text(str(error)))
        said = _SIGNATURE.sub(rf"\1{MASK}", said)
        return said.strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__

    @contextmanager
    def explaining(self, done: str) -> Iterator[None]:
        """Makes an `InputError` of any failure. The block has the store "listed", say."""
        check = _CREDENTIALS.get(self._extra, "the credentials")
        try:
            with _quietly("gcsfs"), _quietly("azure"):
                yield
        except InputError:
            raise
        except ImportError as error:
            fix = f"Run `pip install 'tunery[{self._extra}]'`." if self._extra else f"{error}."
            raise InputError(f"{self._scheme}:// needs a package that is missing. {fix}") from None
        except TimeoutError:
            raise InputError(
                f"{self.shown} did not answer within {SECONDS_TO_ANSWER:g} s. Check the network, "
                f"the endpoint, and {check}."
            ) from None
        except Exception as error:
            if isinstance(error, FileNotFoundError) or getattr(error, "status_code", 0) == 404:
                fix = "Check its name and account."
                raise InputError(f"{self.shown} does not exist. {fix}") from None
            raise InputError(
                f"{self.shown} could not be {done}: {self.cause(error)}. Check {check}, and the "
                "endpoint."
            ) from None


def without_password(text: str) -> str:
    return _PASSWORD.sub(rf"\1{MASK}@", text)


class _Fsspec:
    def __init__(self, system: Any, root: str) -> None:
        self._system = system
        self._root = root

    def probe(self) -> None:
        self._system.info(self._root)

    def files(self, folder: str, is_deep: bool) -> list[str]:
        path, entries = f"{self._root}/{folder}".rstrip("/") or "/", []
        # Not `glob`, which takes a refusal for an empty folder.
        with suppress(FileNotFoundError):
            if not is_deep:
                entries = self._system.ls(path, detail=True)
            elif isinstance(found := self._system.find(path, detail=True), dict):
                entries = list(found.values())
        names = (entry["name"] for entry in entries if entry["type"] == "file")
        # A console makes a folder as an empty object whose name ends in a slash.
        below = (name for name in names if name != path and not name.endswith("/"))
        return [name.removeprefix(f"{self._root}/") for name in below]


def _probed(client: _Client) -> _Client:
    try:
        client.probe()
    except FileNotFoundError:
        raise
    except Exception:
        pass  # Credentials may allow listing and nothing else. If not, the listing will say so.
    return client


def call_with_timeout(work: Callable[[], T]) -> T:
    """Raises `TimeoutError` if the host is silent, and leaves the work to its thread."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(SECONDS_TO_ANSWER)


@contextmanager
def _quietly(library: str) -> Iterator[None]:
    """With no handler at all, what a library logs is printed, tracebacks and URLs included."""
    logger, handler = logging.getLogger(library), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
_KEYS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN")
_ACCOUNTS = ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
_SECRET_PARTS = ("accountkey", "sharedaccesssignature")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")


class AzureAccount:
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


class AzureShare:
    def __init__(self, name: str, connection: AzureAccount) -> None:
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
