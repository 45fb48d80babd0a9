"""A folder or a bucket, through the few operations that all of them do alike."""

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
from tunery.storage.files import FolderStorage
from tunery.storage.retrying import retry

PAUSES = (0.1, 0.5, 2.0)
"""Seconds before each further try. The clouds' clients also try again by themselves."""

T = TypeVar("T")


class Storage:
    """Making one touches nothing. Any thread may use it. A failure is an `OSError`.

    `url` may hold credentials, and `shown` does not.
    """

    def __init__(self, url: str | Path) -> None:
        url = str(url).removeprefix("file://")
        if not url or "\0" in url:
            raise InputError(f"{url!r} is no place. Name a folder, or a URL like s3://bucket/runs.")
        self.is_folder = "://" not in url
        self._backend: FolderStorage | BucketStorage
        if self.is_folder:
            self._top = self._query = ""
            self._path = os.path.abspath(os.path.expanduser(url)).rstrip("/")
            self._backend = FolderStorage()
        else:
            scheme, bucket, self._path, key = _split(url)
            self._top, self._query = f"{scheme}://{bucket}", f"?{key}" if key else ""
            self._backend = BucketStorage(scheme, bucket, key or None)

    @property
    def url(self) -> str:
        return f"{self._top}{self._path}{self._query}" or "/"

    @property
    def shown(self) -> str:
        return f"{without_password(self._top)}{self._path}" or "/"

    def __repr__(self) -> str:
        return f"Storage({self.shown!r})"

    def below(self, path: str) -> "Storage":
        """It shares this one's client."""
        below = copy.copy(self)
        below._path = self._full(path)
        return below

    def above(self) -> "Storage":
        above = copy.copy(self)
        above._path = self._path.rpartition("/")[0]
        return above

    def check(self) -> None:
        """Raises an `InputError` unless a file can be written, found, read and removed."""
        name, backend = f"probe-{secrets.token_hex(8)}", self._backend

        def probe() -> None:
            backend.write(self._full(name), name.encode())
            try:
                is_listed = name in backend.names(self._path)
                if not is_listed or backend.read(self._full(name)) != name.encode():
                    raise OSError("what was written there could not be found again")
            finally:
                backend.remove_files([self._full(name)])

        backend.check(self.shown, probe)

    def write(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and outlasts a crash."""
        self._try("written", name, lambda path: self._backend.write(path, data))

    def read(self, name: str) -> bytes:
        if (data := self._try("read", name, self._backend.read)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.below(name).shown)
        return data

    def names(self, folder: str = "") -> list[str]:
        """The files and folders that are directly in it now, sorted."""
        names = self._try("listed", folder, self._backend.names)
        return sorted(name for name in names if files.is_inside(name) and not files.is_draft(name))

    def folders(self, path: str, depth: int) -> list[str]:
        """The folders that are `depth` levels below `path`, relative to it, unfinished ones too."""
        found = self._try("listed", path, lambda full: self._backend.folders(full, depth))
        return sorted(filter(files.is_inside, found))

    def remove(self, *paths: str) -> None:
        """Files, or folders with all that is in them. They need not exist."""
        full = [self._full(path) for path in paths]
        self._try("cleared", "", lambda _: self._backend.remove(full))

    def remove_files(self, *names: str) -> None:
        """Spares a bucket the listing that `remove` needs."""
        full = [self._full(name) for name in names]
        self._try("cleared", "", lambda _: self._backend.remove_files(full))

    def upload(self, local_folder: str | Path, path: str) -> None:
        """Replaces what is at `path`."""
        local = Path(local_folder).absolute()
        if not local.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder", str(local))
        self._try("written", path, lambda full: self._backend.upload(local, full))

    def download(self, path: str, local_folder: str | Path) -> bool:
        """False unless `upload` has finished there. The local folder is replaced, whole."""
        local = Path(local_folder).absolute()
        return self._try("fetched", path, lambda full: self._backend.download(full, local))

    def contents(self, path: str) -> files.Contents:
        """Lists what `upload` has put at `path`."""
        return self._try("listed", path, self._backend.contents)

    def remove_within(self, path: str, names: Collection[str]) -> None:
        """Removes some of the files and folders that `contents` lists, and leaves the rest."""
        self._try("cleared", path, lambda full: self._backend.remove_within(full, names))

    def _full(self, path: str) -> str:
        path = path.removesuffix("/")
        if path and not files.is_inside(path):
            raise PermissionError(f"{path!r} leads out of {self.shown}")
        return f"{self._path}/{path}" if path else self._path

    def _try(self, done: str, path: str, work: Callable[[str], T]) -> T:
        full = self._full(path)
        try:
            return retry(lambda: work(full), PAUSES, self._backend.is_transient)
        except Exception as error:
            cause = self._backend.cause(error)
        # Out here, it has no context that could quote a secret.
        raise OSError(f"{self.below(path).shown} could not be {done}: {cause}")


def _split(url: str) -> tuple[str, str, str, str]:
    """The scheme, the bucket or host, the path, and an Azure SAS token."""
    scheme, _, rest = url.partition("://")
    rest, _, query = rest.partition("?")
    bucket, _, path = rest.partition("/")
    scheme, path = scheme.lower(), path.strip("/")
    is_cloud = scheme in (*BLOB, "s3", "s3a", "gs", "gcs")
    # A slash in a password would make a path of the rest, which messages show.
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
