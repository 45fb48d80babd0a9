"""The backend of `Storage` for buckets and other fsspec URLs.

It runs in any process that uses such a URL, such as the controller, an agent or the dashboard.

A bucket can't rename a folder atomically. So a folder is uploaded as its files, followed by a
manifest that lists them. A folder without a manifest counts as missing.
"""

import logging
import os
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec

from tunery.model.errors import InputError
from tunery.storage import cloud_clients
from tunery.storage import files as local_files
from tunery.storage.service_calls import for_each

_MANIFEST = "@contents.json"
_REQUEST_TIMEOUT = 60.0
_MIN_BYTES_PER_SECOND = 100_000
"""The slowest transfer that is waited for. It lengthens the timeout for a large file."""
_LARGE_FILE_BYTES = 8_000_000
_PARTS_IN_MEMORY = 4
"""How many parts of one large file a client moves at once."""


class BucketStorage:
    """The operations of `Storage` on one bucket. `Storage` documents them.

    Paths start with a slash, which is the top of the bucket. `key` is an Azure account's key or SAS
    token, or None to use the environment's credentials.

    The class also serves other fsspec file systems, such as FTP, which have real folders. For
    those, `self._store.is_bucket` is false.
    """

    def __init__(self, scheme: str, bucket: str, key: str | None) -> None:
        self._store = cloud_clients.CloudStore(scheme, bucket, key)
        self._may_keep_folders = scheme in cloud_clients.BLOB
        self._lock = threading.Lock()
        self._connection: tuple[Any, str] | None = None
        # Other clients, such as FTP's, may have one connection and no lock for it.
        self._at_once = 16 if self._store.is_bucket else 1
        self._options: dict[str, int] = {"use_listings_cache": False}
        if scheme in (*cloud_clients.BLOB, "s3", "s3a"):
            self._options["max_concurrency"] = _PARTS_IN_MEMORY

    def check(self, path: str, probe: Callable[[], None]) -> None:
        """Run `probe`, and raise an `InputError` if it fails or times out."""
        with self._store.explaining("written to"):
            self._store.connector()  # This raises if the client's package is missing.
            cloud_clients.call_with_timeout(probe)

    def cause(self, error: Exception) -> str:
        """Describe an error in one line that holds no secret."""
        return "it did not answer" if isinstance(error, TimeoutError) else self._store.cause(error)

    def is_transient(self, error: Exception) -> bool:
        """Return True if trying again might help."""
        return not isinstance(error, PermissionError | ImportError | InputError)

    def write(self, path: str, data: bytes) -> None:
        """Write a file atomically. A bucket does that itself, and other stores need a rename."""
        if self._store.is_bucket:
            seconds = _REQUEST_TIMEOUT + len(data) / _MIN_BYTES_PER_SECOND
            self._call("pipe_file", self._full_path(path), data, seconds=seconds)
            return
        parent = self._full_path(path).rpartition("/")[0]
        draft = f"{parent}/{local_files.draft_name()}"
        self._call("makedirs", parent, True)
        self._call("pipe_file", draft, data)
        self._call("mv", draft, self._full_path(path))

    def read(self, path: str) -> bytes | None:
        """Return a file's bytes, or None if there is no such file."""
        with suppress(FileNotFoundError):
            return bytes(self._call("cat_file", self._full_path(path), seconds=600))
        return None

    def names(self, path: str) -> list[str]:
        full = self._full_path(path)
        with suppress(FileNotFoundError):
            return list(set(_relative_to(full, self._call("ls", full, detail=False))))
        return []

    def folders(self, path: str, depth: int) -> list[str]:
        parts = (file.split("/") for file in self._files(path))
        return list({"/".join(each[:depth]) for each in parts if len(each) > depth})

    def remove(self, paths: Sequence[str]) -> None:
        for_each(paths, self._remove, self._at_once)

    def remove_files(self, paths: Sequence[str]) -> None:
        for_each(paths, self._remove_file, self._at_once)

    def upload(self, local: Path, path: str) -> None:
        contents = local_files.contents_of(local)
        self._remove(path)
        if not self._store.is_bucket:
            for folder in ("", *contents.folders):
                self._call(
                    "makedirs", self._full_path(f"{path}/{_quoted(folder)}").rstrip("/"), True
                )

        def put(file: local_files.File) -> None:
            stored = self._full_path(f"{path}/{_quoted(file.path)}")
            self._call("put_file", str(local / file.path), stored, seconds=_timeout_for(file))

        self._transfer(contents.files, put)
        self.write(f"{path}/{_MANIFEST}", msgspec.json.encode(_renamed(contents, _quoted)))

    def download(self, path: str, local: Path) -> bool:
        if (manifest := self.read(f"{path}/{_MANIFEST}")) is None:
            return False
        contents = _renamed(msgspec.json.decode(manifest, type=local_files.Contents), _unquoted)

        def get(file: local_files.File) -> None:
            stored = self._full_path(f"{path}/{_quoted(file.path)}")
            if file.size:
                self._call("get_file", stored, str(draft / file.path), seconds=_timeout_for(file))
            else:
                (draft / file.path).touch()

        with local_files.atomic_folder(local, contents) as draft:
            self._transfer(contents.files, get)
        return True

    def contents(self, path: str) -> local_files.Contents:
        if (manifest := self.read(f"{path}/{_MANIFEST}")) is None:
            return local_files.Contents([], [])
        return _renamed(msgspec.json.decode(manifest, type=local_files.Contents), _unquoted)

    def remove_within(self, path: str, names: Collection[str]) -> None:
        whole = self.contents(path)
        folders = [folder for folder in whole.folders if folder not in names]
        rest = local_files.Contents(
            folders, [file for file in whole.files if file.path not in names]
        )
        # Write the manifest first, so that it never names a file that is gone.
        self.write(f"{path}/{_MANIFEST}", msgspec.json.encode(_renamed(rest, _quoted)))
        gone = (file.path for file in whole.files if file.path in names)
        self.remove_files([f"{path}/{_quoted(name)}" for name in gone])

    def _transfer(
        self, files: list[local_files.File], move: Callable[[local_files.File], None]
    ) -> None:
        """Call `move` on the small files in parallel, and then on the large ones in turn.

        A client already moves a large file in several parts at once, and each part takes memory.
        """
        for_each((file for file in files if file.size < _LARGE_FILE_BYTES), move, self._at_once)
        for_each((file for file in files if file.size >= _LARGE_FILE_BYTES), move, 1)

    def _files(self, path: str, **options: bool) -> list[str]:
        """List all files below `path`, relative to it. `options` are those of fsspec's `find`."""
        full = self._full_path(path)
        with suppress(FileNotFoundError):
            return _relative_to(full, self._call("find", full, seconds=600, **options))
        return []

    def _remove(self, path: str) -> None:
        """Remove a file, or a folder with everything in it."""
        if not self._store.is_bucket:
            with suppress(FileNotFoundError):
                self._call("rm", self._full_path(path), recursive=True)
            return
        # Remove the manifests first, so that a half-removed folder never looks complete.
        files = [f"{path}/{file}" for file in self._files(path)]
        self.remove_files([file for file in files if file.endswith(_MANIFEST)])
        self.remove_files([file for file in files if not file.endswith(_MANIFEST)])
        if self._may_keep_folders:
            self._remove_empty_folders(path)
        elif path and not files:
            self._remove_file(path)

    def _remove_empty_folders(self, path: str) -> None:
        """Remove `path` and the folders in it, the deepest first.

        In Azure Data Lake Storage, a folder outlives its files, and can be removed only when empty.
        """
        folders = [f"{path}/{folder}" for folder in self._files(path, withdirs=True)]
        for folder in filter(None, sorted([path, *folders], reverse=True)):
            self._remove_file(folder)

    def _remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", self._full_path(path))

    def _full_path(self, path: str) -> str:
        """Return `path` as the fsspec file system names it. This connects on first use."""
        return self._connect()[1] + path

    def _connect(self) -> tuple[Any, str]:
        """Return the fsspec file system and the bucket's path in it. Connect on first use."""
        with self._lock:
            if self._connection is None:
                for library in ("gcsfs", "adlfs", "azure"):
                    # Without a handler, Python prints these libraries' tracebacks, with URLs.
                    if not (logger := logging.getLogger(library)).handlers:
                        logger.addHandler(logging.NullHandler())
                self._connection = self._store.connector(**self._options)()
            return self._connection

    def _call(
        self, method: str, *arguments: Any, seconds: float = _REQUEST_TIMEOUT, **options: Any
    ) -> Any:
        """Call a method of the file system. Only an async client times out after `seconds`."""
        from fsspec.asyn import sync

        filesystem = self._connect()[0]
        if filesystem.async_impl:
            call = getattr(filesystem, f"_{method}")
            return sync(filesystem.loop, call, *arguments, timeout=seconds, **options)
        with self._lock:
            return getattr(filesystem, method)(*arguments, **options)


def _relative_to(folder: str, paths: list[str]) -> list[str]:
    """Return the paths that are inside `folder`, relative to it."""
    prefix = f"{folder.strip('/')}/".removeprefix("/")
    stripped = (path.strip("/") for path in paths)
    return [path.removeprefix(prefix) for path in stripped if path and path.startswith(prefix)]


def _timeout_for(file: local_files.File) -> float:
    return _REQUEST_TIMEOUT + file.size / _MIN_BYTES_PER_SECOND


def _quoted(path: str) -> str:
    """Percent-encode a path for storing.

    Clients give special meanings to #, ? and [, and a file's name may not be UTF-8.
    """
    return quote(os.fsencode(path), safe="/=,")


def _unquoted(path: str) -> str:
    return os.fsdecode(unquote_to_bytes(path))


def _renamed(contents: local_files.Contents, rename: Callable[[str], str]) -> local_files.Contents:
    """Return a copy of `contents` with `rename` applied to every path."""
    files = [msgspec.structs.replace(file, path=rename(file.path)) for file in contents.files]
    return local_files.Contents([rename(folder) for folder in contents.folders], files)
