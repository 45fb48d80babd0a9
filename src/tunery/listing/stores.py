"""A bucket, container or share, and one clear error for each way that listing it can fail."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from tunery.listing import azure
from tunery.model.errors import InputError, unknown
from tunery.model.secrets import MASK, Redactor, secrets_in

# The clients retry a silent host for minutes. A listing that has begun may take as long as it must.
SECONDS_TO_ANSWER = 15.0

_BLOB = ("az", "abfs", "abfss")
_EXTRAS = dict.fromkeys((*_BLOB, "azfiles"), "azure") | {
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


class _Client(Protocol):
    def probe(self) -> None:
        """Raises `FileNotFoundError` if there is no such bucket."""

    def files(self, folder: str, is_deep: bool) -> list[str]: ...


class Store:
    """`bucket` is a URL's host part. `key` is an Azure account's key or SAS token."""

    def __init__(self, scheme: str, bucket: str, key: str | None = None) -> None:
        self._scheme, self._bucket, self._key = scheme, bucket, key
        self._url = f"{scheme}://{bucket}"
        self._extra = _EXTRAS.get(scheme, "")
        self._secrets = secrets_in(os.environ)

    def files(self, folder: str, is_deep: bool) -> list[str]:
        """The paths, within the bucket, of the files in a folder, and if `is_deep` below it."""
        with self._explaining():
            client = _soon(self._opener())
            return client.files(folder, is_deep)

    def _opener(self) -> Callable[[], _Client]:
        """Imports the client, which is slow and is no sign of a silent host."""
        if self._scheme == "azfiles":
            name, connection = self._azure()
            share = azure.Share(name, connection)
            return lambda: _probed(share)
        import fsspec

        if self._scheme in ("http", "https", "wasb", "wasbs"):
            raise InputError(
                f"{self._url} can't be listed. Write the store's own URL: az://container/..., "
                "azfiles://share/..., s3://bucket/... or gs://bucket/..."
            )
        if self._scheme not in fsspec.available_protocols() and self._scheme not in _EXTRAS:
            raise InputError(unknown("kind of URL", self._scheme, _EXTRAS))
        if self._scheme in _BLOB:
            kind = fsspec.get_filesystem_class("az")
            name, connection = self._azure()
            root, options = f"az://{name}", connection.blob_options()
        else:
            kind = fsspec.get_filesystem_class(self._scheme)
            root, options = self._url, kind._get_kwargs_from_urls(self._url)
        # A cached instance would give an earlier sweep's listing, or use its credentials.
        return lambda: _probed(_Fsspec(kind(skip_instance_cache=True, **options), root))

    def _azure(self) -> tuple[str, azure.Connection]:
        name, _, host = self._bucket.partition("@")
        connection = azure.Connection(host, self._key)
        self._secrets |= connection.secrets
        return name, connection

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        check = _CREDENTIALS.get(self._extra, "the credentials")
        try:
            with _quietly("gcsfs"), _quietly("azure"):
                yield
        except InputError:
            raise
        except ImportError as error:
            mend = f"Run `pip install 'tunery[{self._extra}]'`." if self._extra else f"{error}."
            raise InputError(f"{self._scheme}:// needs a package that is missing. {mend}") from None
        except FileNotFoundError:
            raise InputError(f"{self._url} does not exist. Check its name and account.") from None
        except TimeoutError:
            raise InputError(
                f"{self._url} did not answer within {SECONDS_TO_ANSWER:g} s. Check the network, "
                f"the endpoint, and {check}."
            ) from None
        except Exception as error:  # Each client has errors of its own, and some quote a URL.
            said = _SIGNATURE.sub(rf"\1{MASK}", Redactor(self._secrets).text(str(error)))
            cause = said.strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
            raise InputError(
                f"{self._url} could not be listed: {cause}. Check {check}, and the endpoint."
            ) from None


class _Fsspec:
    def __init__(self, system: Any, url: str) -> None:
        self._system = system
        self._root: str = system._strip_protocol(url).rstrip("/")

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


def _soon(work: Callable[[], _Client]) -> _Client:
    outcome: Future[_Client] = Future()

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
