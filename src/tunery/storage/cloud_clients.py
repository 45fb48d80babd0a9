"""A client for each kind of cloud store: connected, with its credentials, and able to list files.

`CloudStore` hides how the clouds differ. The libraries for S3 and Google Cloud Storage find their
own credentials. Azure needs more: `AzureAccount` chooses the credential, and `AzureShare` lists a
file share. Each kind of failure becomes one `InputError` that shows no secret.

The controller uses this to list files for a space. `bucket.py` uses it to connect, in any process
that has storage in a bucket.
"""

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

# The clients retry an unresponsive host for minutes, so the first request has this timeout. Once
# the host has answered, a listing has no time limit.
SECONDS_TO_ANSWER = 15.0

BLOB = ("az", "abfs", "abfss")
"""The URL schemes of Azure Blob Storage."""
EXTRAS = dict.fromkeys((*BLOB, "azfiles"), "azure") | {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
}
"""For each cloud's URL scheme, the pip extra that installs its client."""
_CREDENTIALS = {
    "azure": "the account's key or SAS token",
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gcs": "GOOGLE_APPLICATION_CREDENTIALS",
}
_SIGNATURE = re.compile(r"(?i)((?:sig|signature|token|key)=)[^&;\s'\"]+")
_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^\s]*@")

T = TypeVar("T")


class _Client(Protocol):
    """What `CloudStore` needs to list a store's files."""

    def probe(self) -> None:
        """Make one small request. Raise `FileNotFoundError` if there is no such bucket."""

    def files(self, folder: str, is_deep: bool) -> list[str]:
        """List the files in `folder`, and in its subfolders too if `is_deep`."""


class CloudStore:
    """One bucket, container, share or other fsspec store.

    Args:
        scheme: The URL's scheme, such as "s3".
        bucket: The URL's host part.
        key: An Azure account's key or SAS token, or None to use the environment's credentials.
    """

    def __init__(self, scheme: str, bucket: str, key: str | None = None) -> None:
        self._scheme, self._bucket, self._key = scheme, bucket, key
        self._url = f"{scheme}://{bucket}"
        self._extra = EXTRAS.get(scheme, "")
        self._secrets = secrets_in(os.environ) | secrets_in({"url": self._url})
        self.shown = without_password(self._url)
        """The URL without its password, for messages."""
        self.is_bucket = scheme in EXTRAS

    def files(self, folder: str, is_deep: bool) -> list[str]:
        """List the files in `folder`, and in its subfolders too if `is_deep`.

        The paths are relative to the bucket.
        """
        with self.explaining("listed"):
            return call_with_timeout(self._client_factory()).files(folder, is_deep)

    def _client_factory(self) -> Callable[[], _Client]:
        """Return a function that connects a client for listing, and probes the store."""
        if self._scheme == "azfiles":
            name, azure_account = self._azure()
            share = AzureShare(name, azure_account)
            return lambda: _probed(share)
        connect = self.connector()
        return lambda: _probed(_FsspecClient(*connect()))

    def connector(self, **options: Any) -> Callable[[], tuple[Any, str]]:
        """Return a function that creates the fsspec file system, with these options.

        That function returns the file system and the bucket's path in it. The client library is
        imported here and not there, so that a slow import isn't mistaken for an unresponsive host.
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
            name, azure_account = self._azure()
            root, options = f"az://{name}", options | azure_account.blob_options()
        else:
            kind = fsspec.get_filesystem_class(self._scheme)
            root, options = self._url, options | kind._get_kwargs_from_urls(self._url)

        def connect() -> tuple[Any, str]:
            # A cached instance would give an earlier sweep's listing, or use its credentials.
            filesystem = kind(skip_instance_cache=True, **options)
            return filesystem, filesystem._strip_protocol(root).rstrip("/")

        return connect

    def _azure(self) -> tuple[str, "AzureAccount"]:
        """Return the container's or share's name and its account, and note the secrets to hide."""
        name, _, host = self._bucket.partition("@")
        azure_account = AzureAccount(host, self._key)
        self._secrets |= azure_account.secrets
        return name, azure_account

    def cause(self, error: Exception) -> str:
        """Describe an error in one line, with secrets hidden.

        Each client has its own errors, and some of them quote a URL.
        """
        message = without_password(Redactor(self._secrets).text(str(error)))
        message = _SIGNATURE.sub(rf"\1{MASK}", message)
        return message.strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__

    @contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn any failure in the block into an `InputError` that gives the cause and the fix.

        `action` completes the sentence "the store could not be ...", as "listed" does.
        """
        credentials = _CREDENTIALS.get(self._extra, "the credentials")
        try:
            with _silenced("gcsfs"), _silenced("azure"):
                yield
        except InputError:
            raise
        except ImportError as error:
            fix = f"Run `pip install 'tunery[{self._extra}]'`." if self._extra else f"{error}."
            raise InputError(f"{self._scheme}:// needs a package that is missing. {fix}") from None
        except TimeoutError:
            raise InputError(
                f"{self.shown} did not answer within {SECONDS_TO_ANSWER:g} s. Check the network, "
                f"the endpoint, and {credentials}."
            ) from None
        except Exception as error:
            if isinstance(error, FileNotFoundError) or getattr(error, "status_code", 0) == 404:
                fix = "Check its name and account."
                raise InputError(f"{self.shown} does not exist. {fix}") from None
            raise InputError(
                f"{self.shown} could not be {action}: {self.cause(error)}. Check {credentials}, "
                "and the endpoint."
            ) from None


def without_password(text: str) -> str:
    """Mask the password of each URL in `text`."""
    return _PASSWORD.sub(rf"\1{MASK}@", text)


class _FsspecClient:
    """Lists files through an fsspec file system."""

    def __init__(self, filesystem: Any, root: str) -> None:
        self._filesystem = filesystem
        self._root = root

    def probe(self) -> None:
        self._filesystem.info(self._root)

    def files(self, folder: str, is_deep: bool) -> list[str]:
        path, entries = f"{self._root}/{folder}".rstrip("/") or "/", []
        # `glob` is not used, since it reports a denied request as an empty folder.
        with suppress(FileNotFoundError):
            if not is_deep:
                entries = self._filesystem.ls(path, detail=True)
            elif isinstance(found := self._filesystem.find(path, detail=True), dict):
                entries = list(found.values())
        names = (entry["name"] for entry in entries if entry["type"] == "file")
        # A cloud's web console creates a folder as an empty object whose name ends in a slash.
        below = (name for name in names if name != path and not name.endswith("/"))
        return [name.removeprefix(f"{self._root}/") for name in below]


def _probed(client: _Client) -> _Client:
    """Probe the store and return the client. Only a missing bucket raises an error."""
    try:
        client.probe()
    except FileNotFoundError:
        raise
    except Exception:
        pass  # Credentials may allow listing and nothing else. If not, the listing will say so.
    return client


def call_with_timeout(work: Callable[[], T]) -> T:
    """Return the result of `work`, or raise `TimeoutError` after `SECONDS_TO_ANSWER`.

    After a timeout, the work goes on in its daemon thread.
    """
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(SECONDS_TO_ANSWER)


@contextmanager
def _silenced(library: str) -> Iterator[None]:
    """Keep a library's log from being printed during the block.

    If a logger has no handler at all, Python prints its messages, with their tracebacks and URLs.
    """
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
    """An Azure storage account and its credential.

    Args:
        host: The account's name or host name. If it is empty, the environment names the account.
        key: An account key or a SAS token. If it is None, the environment's credential is used, but
            only if that belongs to this account.
    """

    def __init__(self, host: str, key: str | None = None) -> None:
        account, _, domain = host.partition(".")
        pairs = (part.strip().partition("=") for part in os.getenv(_CONNECTION, "").split(";"))
        parts = {name.lower(): value for name, _, value in pairs if value}
        default_account = _first_variable(_ACCOUNTS)
        self.account = account or _account_of(parts) or default_account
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
        if not key and not parts.keys() & _SECRET_PARTS and default_account in ("", self.account):
            key = _first_variable(_KEYS)
        if key:
            parts = {name: value for name, value in parts.items() if name not in _SECRET_PARTS}
            parts |= _credential(key.strip())
        self._parts = parts
        self.secrets = {parts[name] for name in _SECRET_PARTS if name in parts}

    def string(self) -> str:
        """Return the connection string. Raise `InputError` if there is no credential."""
        if not self.secrets:
            raise InputError(
                f"there is no key for the storage account {self.account!r}. Set {_KEYS[0]} or "
                f"{_KEYS[2]}, or {_CONNECTION} to one for that account."
            )
        return ";".join(f"{name}={value}" for name, value in self._parts.items())

    def blob_options(self) -> dict[str, str | bool]:
        """Return the arguments for adlfs's file system."""
        # Left to itself, adlfs would use these variables even if they are for another account.
        if self.secrets or _first_variable((_CONNECTION, *_KEYS)):
            return {"connection_string": self.string()}
        host = f"{self.account}.blob.{self._parts['endpointsuffix']}"
        # Older releases of adlfs would be anonymous, and not use Azure's default credential.
        is_anonymous = os.getenv("AZURE_STORAGE_ANON", "").lower() not in ("false", "0", "f", "")
        return {"account_name": self.account, "account_host": host, "anon": is_anonymous}


class AzureShare:
    """Lists files in an Azure Files share, through Azure's own client."""

    def __init__(self, name: str, azure_account: AzureAccount) -> None:
        from azure.core.exceptions import ResourceNotFoundError
        from azure.storage.fileshare import ShareClient

        self._not_found_error = ResourceNotFoundError
        self._client = ShareClient.from_connection_string(azure_account.string(), name)

    def probe(self) -> None:
        try:
            next(iter(self._client.list_directories_and_files(results_per_page=1)), None)
        except self._not_found_error:
            raise FileNotFoundError from None

    def files(self, folder: str, is_deep: bool) -> list[str]:
        files, folders = [], [folder]
        for each in folders:
            with suppress(self._not_found_error):
                for entry in self._client.list_directories_and_files(each):
                    path = f"{each}/{entry['name']}".removeprefix("/")
                    if not entry["is_directory"]:
                        files.append(path)
                    elif is_deep:
                        folders.append(path)
        return files


def _first_variable(variables: tuple[str, ...]) -> str:
    """Return the first non-empty value of these environment variables, or ""."""
    return next(filter(None, map(os.getenv, variables)), "")


def _account_of(parts: dict[str, str]) -> str:
    """Return the account that a parsed connection string names, or "".

    A connection string with a SAS token names its account only in its endpoints.
    """
    endpoint = parts.get("blobendpoint") or parts.get("fileendpoint") or ""
    named = re.search(r"//(\w+)\.(?:blob|file)\.|//[^/]+/(\w+)", endpoint)
    return parts.get("accountname") or (named[1] or named[2] if named else "")


def _credential(key: str) -> dict[str, str]:
    """Return the connection string's entry for an account key or a SAS token."""
    if re.search(r"(?:^|[?&])sig=", key):
        return {"sharedaccesssignature": key.removeprefix("?")}
    if not _BASE64.fullmatch(key):
        raise InputError(
            "the storage key is neither an account key nor a SAS token. Copy it again, whole, "
            f"or leave it out and set {_KEYS[0]}."
        )
    return {"accountkey": key}
