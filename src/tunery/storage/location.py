"""`Storage`, one interface to a folder or a bucket.

It offers only the operations that behave alike on all of them. The controller, agents and readers
such as the dashboard all use it. The backends are in `folder.py` and `bucket.py`.
"""

import copy
import errno
import os
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from tunery.model.errors import InputError
from tunery.storage import files
from tunery.storage.bucket import BucketStorage
from tunery.storage.cloud_clients import BLOB, without_password
from tunery.storage.folder import FolderStorage
from tunery.storage.service_calls import retry

PAUSES = (0.1, 0.5, 2.0)
"""Seconds to wait before each retry. The cloud clients also retry by themselves."""

T = TypeVar("T")


class Storage:
    """A folder or a path in a bucket, given as a local path or a URL.

    Creating a `Storage` does no I/O. It is thread-safe. An operation is retried after a transient
    error, and raises an `OSError` if it still fails. Paths are relative to this location.
    """

    def __init__(self, url: str | Path) -> None:
        url = str(url).removeprefix("file://")
        if not url or "\0" in url:
            raise InputError(
                f"{url!r} is not a valid location. Name a folder, or a URL like s3://bucket/runs."
            )
        self.is_folder = "://" not in url
        self._backend: FolderStorage | BucketStorage
        if self.is_folder:
            self._bucket_url = self._query = ""
            self._path = os.path.abspath(os.path.expanduser(url)).rstrip("/")
            self._backend = FolderStorage()
        else:
            scheme, bucket, self._path, key = _split_url(url)
            self._bucket_url, self._query = f"{scheme}://{bucket}", f"?{key}" if key else ""
            self._backend = BucketStorage(scheme, bucket, key or None)

    @property
    def url(self) -> str:
        """The full URL or path. It may hold credentials."""
        return f"{self._bucket_url}{self._path}{self._query}" or "/"

    @property
    def shown(self) -> str:
        """The URL or path without credentials, for messages."""
        return f"{without_password(self._bucket_url)}{self._path}" or "/"

    def __repr__(self) -> str:
        return f"Storage({self.shown!r})"

    def below(self, path: str) -> "Storage":
        """Return the storage at `path` inside this one. The two share a client."""
        below = copy.copy(self)
        below._path = self._full_path(path)
        return below

    def above(self) -> "Storage":
        """Return the storage of the parent folder. The two share a client."""
        above = copy.copy(self)
        above._path = self._path.rpartition("/")[0]
        return above

    def check(self) -> None:
        """Raise an `InputError` unless a file can be written, listed, read and removed."""
        name, backend = f"probe-{secrets.token_hex(8)}", self._backend

        def probe() -> None:
            backend.write(self._full_path(name), name.encode())
            try:
                is_listed = name in backend.names(self._path)
                if not is_listed or backend.read(self._full_path(name)) != name.encode():
                    raise OSError("what was written there could not be found again")
            finally:
                backend.remove_files([self._full_path(name)])

        backend.check(self.shown, probe)

    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically and durably, so that it survives a crash."""
        self._with_retries("written", name, lambda path: self._backend.write(path, data))

    def read(self, name: str) -> bytes:
        """Return a file's bytes. Raise `FileNotFoundError` if there is no such file."""
        if (data := self._with_retries("read", name, self._backend.read)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.below(name).shown)
        return data

    def names(self, folder: str = "") -> list[str]:
        """List the files and folders directly in `folder`, sorted. Listings are never cached."""
        names = self._with_retries("listed", folder, self._backend.names)
        return sorted(name for name in names if files.is_inside(name) and not files.is_draft(name))

    def folders(self, path: str, depth: int) -> list[str]:
        """List the folders that are `depth` levels below `path`, relative to it.

        Folders whose upload is unfinished are included.
        """
        found = self._with_retries("listed", path, lambda full: self._backend.folders(full, depth))
        return sorted(filter(files.is_inside, found))

    def remove(self, *paths: str) -> None:
        """Remove files, or folders with everything in them. Missing paths are ignored."""
        full = [self._full_path(path) for path in paths]
        self._with_retries("cleared", "", lambda _: self._backend.remove(full))

    def remove_files(self, *names: str) -> None:
        """Remove files. In a bucket, this saves the listing that `remove` needs."""
        full = [self._full_path(name) for name in names]
        self._with_retries("cleared", "", lambda _: self._backend.remove_files(full))

    def upload(self, local_folder: str | Path, path: str) -> None:
        """Copy a local folder to `path`, replacing whatever is there."""
        local = Path(local_folder).absolute()
        if not local.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder", str(local))
        self._with_retries("written", path, lambda full: self._backend.upload(local, full))

    def download(self, path: str, local_folder: str | Path) -> bool:
        """Replace a local folder, atomically, with the folder at `path`.

        Return False, and change nothing, if no `upload` to `path` has finished.
        """
        local = Path(local_folder).absolute()
        return self._with_retries("fetched", path, lambda full: self._backend.download(full, local))

    def contents(self, path: str) -> files.Contents:
        """List what `upload` has put at `path`."""
        return self._with_retries("listed", path, self._backend.contents)

    def remove_within(self, path: str, names: Collection[str]) -> None:
        """Remove some of the files and folders that `contents` lists, and leave the rest."""
        self._with_retries("cleared", path, lambda full: self._backend.remove_within(full, names))

    def _full_path(self, path: str) -> str:
        """Return the backend's path for `path`. Refuse one that leads outside this location."""
        path = path.removesuffix("/")
        if path and not files.is_inside(path):
            raise PermissionError(f"{path!r} leads out of {self.shown}")
        return f"{self._path}/{path}" if path else self._path

    def _with_retries(self, action: str, path: str, work: Callable[[str], T]) -> T:
        """Call `work` with the full path, and retry after transient errors.

        `action` completes the error message "... could not be ...", as "listed" does.
        """
        full = self._full_path(path)
        try:
            return retry(lambda: work(full), PAUSES, self._backend.is_transient)
        except Exception as error:
            cause = self._backend.cause(error)
        # Raised outside `except`, so that it isn't chained to an error that may quote a secret.
        raise OSError(f"{self.below(path).shown} could not be {action}: {cause}")


def _split_url(url: str) -> tuple[str, str, str, str]:
    """Split a URL into its scheme, its bucket or host, its path, and any Azure SAS token."""
    scheme, _, rest = url.partition("://")
    rest, _, query = rest.partition("?")
    bucket, _, path = rest.partition("/")
    scheme, path = scheme.lower(), path.strip("/")
    is_cloud = scheme in (*BLOB, "s3", "s3a", "gs", "gcs")
    # After a slash in a password, the rest would be taken for the path, and shown in messages.
    has_password = ":" in bucket and (is_cloud or ("@" in path and "@" not in bucket))
    if has_password or (query and scheme not in BLOB):
        raise InputError(
            f"the {scheme}:// URL holds credentials or options, which can't be given that way. "
            "Take them out, and set AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL or the like."
        )
    if scheme == "azfiles":
        raise InputError(
            "an Azure Files share can't be written to by its URL. Name the folder where it is "
            "mounted, or a blob container, as in az://container/runs."
        )
    if (is_cloud and not bucket) or (path and not files.is_inside(path)):
        raise InputError(f"the URL must name a bucket and a plain path: {scheme}://bucket/runs.")
    return scheme, bucket, f"/{path}" if path else "", query
