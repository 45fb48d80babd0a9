"""Storage at an fsspec URL.

A folder is uploaded as its files and then a list of them. Without the list, it is not there.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote_to_bytes

import msgspec

from tunery.model.errors import InputError
from tunery.storage import cloud_clients
from tunery.storage import files as trees

T = TypeVar("T")

_LIST = "@contents.json"
_SECONDS_FOR_A_REQUEST = 60.0
_SLOWEST_BYTES_A_SECOND = 100_000
_LARGE = 8_000_000
_PARTS_IN_MEMORY = 4


def for_each(items: Iterable[T], work: Callable[[T], object], at_once: int) -> None:
    """Raises the first error. Unlike a pool's, these threads never hold up a program's exit."""
    left = deque(items)
    errors: list[BaseException] = []

    def serve() -> None:
        while not errors:
            try:
                item = left.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    count = min(at_once, len(left)) - 1
    helpers = [threading.Thread(target=serve, daemon=True) for _ in range(count)]
    for helper in helpers:
        helper.start()
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


class BucketStorage:
    """Its paths start with a slash, at the top of the bucket."""

    def __init__(self, scheme: str, bucket: str, key: str | None) -> None:
        self._store = cloud_clients.CloudStore(scheme, bucket, key)
        self._lock = threading.Lock()
        self._connection: tuple[Any, str] | None = None
        # Other clients, such as FTP's, may have one connection and no lock for it.
        self._at_once = 16 if self._store.is_bucket else 1
        self._options: dict[str, int] = {"use_listings_cache": False}
        if scheme in (*cloud_clients.BLOB, "s3", "s3a"):
            self._options["max_concurrency"] = _PARTS_IN_MEMORY

    def check(self, path: str, probe: Callable[[], None]) -> None:
        with self._store.explaining("written to"):
            self._store.connector()
            cloud_clients.call_with_timeout(probe)

    def cause(self, error: Exception) -> str:
        return "it did not answer" if isinstance(error, TimeoutError) else self._store.cause(error)

    def is_transient(self, error: Exception) -> bool:
        return not isinstance(error, PermissionError | ImportError | InputError)

    def write(self, path: str, data: bytes) -> None:
        if self._store.is_bucket:
            seconds = _SECONDS_FOR_A_REQUEST + len(data) / _SLOWEST_BYTES_A_SECOND
            self._call("pipe_file", self._full(path), data, seconds=seconds)
            return
        parent = self._full(path).rpartition("/")[0]
        draft = f"{parent}/{trees.draft_name()}"
        self._call("makedirs", parent, True)
        self._call("pipe_file", draft, data)
        self._call("mv", draft, self._full(path))

    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._call("cat_file", self._full(path), seconds=600))
        return None

    def names(self, path: str) -> list[str]:
        full = self._full(path)
        with suppress(FileNotFoundError):
            return list(set(_below(full, self._call("ls", full, detail=False))))
        return []

    def folders(self, path: str, depth: int) -> list[str]:
        parts = (file.split("/") for file in self._files(path))
        return list({"/".join(each[:depth]) for each in parts if len(each) > depth})

    def remove(self, paths: Sequence[str]) -> None:
        for_each(paths, self._remove, self._at_once)

    def remove_files(self, paths: Sequence[str]) -> None:
        for_each(paths, self._remove_file, self._at_once)

    def upload(self, local: Path, path: str) -> None:
        contents = trees.contents_of(local)
        self._remove(path)
        if not self._store.is_bucket:
            for folder in ("", *contents.folders):
                self._call("makedirs", self._full(f"{path}/{_quoted(folder)}").rstrip("/"), True)

        def put(file: trees.File) -> None:
            stored = self._full(f"{path}/{_quoted(file.path)}")
            self._call("put_file", str(local / file.path), stored, seconds=_time_for(file))

        self._transfer(contents.files, put)
        self.write(f"{path}/{_LIST}", msgspec.json.encode(_renamed(contents, _quoted)))

    def download(self, path: str, local: Path) -> bool:
        if (listed := self.read(f"{path}/{_LIST}")) is None:
            return False
        contents = _renamed(msgspec.json.decode(listed, type=trees.Contents), _unquoted)

        def get(file: trees.File) -> None:
            stored = self._full(f"{path}/{_quoted(file.path)}")
            if file.size:
                self._call("get_file", stored, str(draft / file.path), seconds=_time_for(file))
            else:
                (draft / file.path).touch()

        with trees.atomic_folder(local, contents) as draft:
            self._transfer(contents.files, get)
        return True

    def contents(self, path: str) -> trees.Contents:
        if (listed := self.read(f"{path}/{_LIST}")) is None:
            return trees.Contents([], [])
        return _renamed(msgspec.json.decode(listed, type=trees.Contents), _unquoted)

    def remove_within(self, path: str, names: Collection[str]) -> None:
        whole = self.contents(path)
        folders = [folder for folder in whole.folders if folder not in names]
        rest = trees.Contents(folders, [file for file in whole.files if file.path not in names])
        # The list goes first, so that it never names a file that is gone.
        self.write(f"{path}/{_LIST}", msgspec.json.encode(_renamed(rest, _quoted)))
        gone = (file.path for file in whole.files if file.path in names)
        self.remove_files([f"{path}/{_quoted(name)}" for name in gone])

    def _transfer(self, files: list[trees.File], move: Callable[[trees.File], None]) -> None:
        """A client moves a large file in several parts at once, each of which takes memory."""
        for_each((file for file in files if file.size < _LARGE), move, self._at_once)
        for_each((file for file in files if file.size >= _LARGE), move, 1)

    def _files(self, path: str) -> list[str]:
        full = self._full(path)
        with suppress(FileNotFoundError):
            return _below(full, self._call("find", full, seconds=600))
        return []

    def _remove(self, path: str) -> None:
        if not self._store.is_bucket:
            with suppress(FileNotFoundError):
                self._call("rm", self._full(path), recursive=True)
            return
        # The lists go first, so that what a crash leaves is not taken for a whole folder.
        files = [f"{path}/{file}" for file in self._files(path)]
        self.remove_files([file for file in files if file.endswith(_LIST)])
        self.remove_files([file for file in files if not file.endswith(_LIST)])
        if path and not files:
            self._remove_file(path)

    def _remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", self._full(path))

    def _full(self, path: str) -> str:
        return self._connect()[1] + path

    def _connect(self) -> tuple[Any, str]:
        with self._lock:
            if self._connection is None:
                for library in ("gcsfs", "adlfs", "azure"):
                    # With no handler, their tracebacks are printed, URLs included.
                    if not (logger := logging.getLogger(library)).handlers:
                        logger.addHandler(logging.NullHandler())
                self._connection = self._store.connector(**self._options)()
            return self._connection

    def _call(
        self, method: str, *arguments: Any, seconds: float = _SECONDS_FOR_A_REQUEST, **options: Any
    ) -> Any:
        from fsspec.asyn import sync

        system = self._connect()[0]
        if system.async_impl:
            call = getattr(system, f"_{method}")
            return sync(system.loop, call, *arguments, timeout=seconds, **options)
        with self._lock:
            return getattr(system, method)(*arguments, **options)


def _below(folder: str, paths: list[str]) -> list[str]:
    prefix = f"{folder.strip('/')}/".removeprefix("/")
    stripped = (path.strip("/") for path in paths)
    return [path.removeprefix(prefix) for path in stripped if path and path.startswith(prefix)]


def _time_for(file: trees.File) -> float:
    return _SECONDS_FOR_A_REQUEST + file.size / _SLOWEST_BYTES_A_SECOND


def _quoted(path: str) -> str:
    """Clients read meanings into #, ? and [, and a file's name need not be UTF-8."""
    return quote(os.fsencode(path), safe="/=,")


def _unquoted(path: str) -> str:
    return os.fsdecode(unquote_to_bytes(path))


def _renamed(contents: trees.Contents, rename: Callable[[str], str]) -> trees.Contents:
    files = [msgspec.structs.replace(file, path=rename(file.path)) for file in contents.files]
    return trees.Contents([rename(folder) for folder in contents.folders], files)
