"""Finds the secrets in the files that a trial saved, and hides them in an export's copy.

A model must still load afterwards. So in a pickle or a checkpoint, a secret is overwritten by as
many bytes. Nothing is ever unpickled.
"""

import mmap
import os
import pickletools
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from tunery.model.secrets import MASK, Redactor, has_credential, secrets_in_settings

_CHUNK = 1 << 20
_MOST_SEARCHED = 4 << 20
"""The bytes of a text file in which new secrets are looked for. Known ones are hidden in all."""
_VARIABLE = re.compile(rb"\w+=")
_LONGEST_STRING = 4096
_VOCABULARY = re.compile(r"tokenizer|vocab|merges|(added|special)_tokens", re.IGNORECASE)
"""The files of a tokenizer, in which words such as "token" and "password" are data."""
_LARGEST_SETTINGS = 1 << 18
"""A tokenizer's file that is larger than this is taken to be only its vocabulary."""
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_PUTS = ("MEMOIZE", "BINPUT", "LONG_BINPUT")


class SecretHider:
    """Hides the secrets that it is given, and those that it has found with `learn`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = set(secrets)

    @property
    def redactor(self) -> Redactor:
        return Redactor(self._secrets)

    def learn(self, file: Path) -> None:
        """Note the secrets that a file names, so that they are hidden in all other files too."""
        with file.open("rb") as opened:
            start = opened.read(_MOST_SEARCHED)
        if _VOCABULARY.search(file.name):
            # Names say nothing here, but a tokenizer's settings may hold a token of a known form.
            if len(start) <= _LARGEST_SETTINGS:
                found = secrets_in_settings(start.decode(errors="replace"))
                self._secrets.update(secret for secret in found if has_credential("", secret))
            return
        if _is_text(file):
            self._secrets |= secrets_in_settings(start.decode(errors="replace"))
        elif _VARIABLE.match(start):  # This is what `env -0` writes.
            self._secrets |= secrets_in_settings(start.decode(errors="replace").replace("\0", "\n"))
        for stream in _pickles_in(file):
            self._secrets.update(_secrets_in_pickle(stream))

    def hide(self, file: Path, is_needed: bool) -> str | None:
        """Hide the secrets in a file. Return "hidden", "removed", or None if it had none.

        A binary file may have checksums, so one of an unknown kind is removed unless `is_needed`.
        """
        is_text = _is_text(file)
        is_data = not is_text or _VOCABULARY.search(file.name)
        # A password such as "postgres" is also a word of a vocabulary, or a module's name.
        secrets = [s for s in self._secrets if not (is_data and s.isalpha() and len(s) < 20)]
        if not (found := _found_in(file, secrets)):
            return None
        draft = file.with_name(f".{os.getpid()}.hiding")
        if is_text:
            with draft.open("wb") as out:
                out.writelines(_replaced(chunk, found, MASK.encode()) for chunk in _chunks_of(file))
        elif zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as old, zipfile.ZipFile(draft, "w") as new:
                for member in old.infolist():
                    new.writestr(member, _replaced(old.read(member), found))
        elif is_needed or _is_pickle(file):
            draft.write_bytes(_replaced(file.read_bytes(), found))
        else:
            file.unlink()
            return "removed"
        shutil.copymode(file, draft)
        draft.replace(file)
        return "hidden"


def names_in_pickle(file: Path) -> set[tuple[str, str]]:
    """Return the module and the name of each class or function that loading a pickle imports."""
    names: set[tuple[str, str]] = set()
    with file.open("rb") as stream:
        last = ("", "")
        for operation, value in _operations(stream):
            if operation == "STACK_GLOBAL":
                names.add(last)
            last = (last[1], value or "")
    return names


def _operations(stream: IO[bytes]) -> Iterator[tuple[str, str | None]]:
    """Yield a pickle's operations that matter, each with the string that it pushes, if any."""
    memo: dict[int, str | None] = {}
    top = None
    with suppress(ValueError):  # What follows is not a pickle.
        for operation, argument, _ in pickletools.genops(stream):
            name = operation.name
            if name in _PUTS:
                memo[len(memo) if argument is None else argument] = top
            elif name != "FRAME":
                is_string = "UNICODE" in name and len(argument or "") <= _LONGEST_STRING
                top = memo.get(argument or 0) if "GET" in name else argument if is_string else None
                yield name, top


def _secrets_in_pickle(stream: IO[bytes]) -> Iterator[str]:
    """Yield the secrets among a pickle's strings. A dict's key comes just before its value."""
    key = None
    for _, value in _operations(stream):
        if value and len(value) >= 8:
            if within := secrets_in_settings(value):
                yield from within
            elif key and has_credential(key, value):
                yield value
        key = value


def _pickles_in(file: Path) -> Iterator[IO[bytes]]:
    """Yield the file if it is a pickle, or the pickles in an archive such as torch writes."""
    if _is_pickle(file):
        with file.open("rb") as stream:
            yield stream
        return
    with suppress(zipfile.BadZipFile, RuntimeError), zipfile.ZipFile(file) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".pkl")):
            with archive.open(name) as member:
                yield member


def _is_pickle(file: Path) -> bool:
    with file.open("rb") as stream:
        if not _PICKLE_START.match(stream.read(2)):
            return False
        # The header of a safetensors file may begin in the same way, but has a brace here.
        return stream.read(7)[-3:] != b"\0\0{"


def _is_text(file: Path) -> bool:
    """Return True unless a file begins as a pickle does, or has a zero byte near its start."""
    with file.open("rb") as stream:
        start = stream.read(8192)
    return b"\0" not in start and not _PICKLE_START.match(start)


def _chunks_of(file: Path) -> Iterator[bytes]:
    """Yield a text file in pieces that end where a line does."""
    with file.open("rb") as stream:
        while lines := stream.readlines(_CHUNK):
            yield b"".join(lines)


def _found_in(file: Path, secrets: Iterable[str]) -> list[bytes]:
    """Return the secrets that occur in a file, the longest first."""
    if not file.stat().st_size:
        return []
    encoded = sorted((secret.encode(errors="replace") for secret in secrets), key=len, reverse=True)
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return [
            secret for secret in encoded if data.find(secret) >= 0 and _pattern(secret).search(data)
        ]


def _replaced(data: bytes, secrets: Iterable[bytes], mask: bytes | None = None) -> bytes:
    """Replace each secret by `mask`, or by as many stars as it has bytes."""
    for secret in secrets:
        data = _pattern(secret).sub(mask or b"*" * len(secret), data)
    return data


def _pattern(secret: bytes) -> re.Pattern[bytes]:
    """Match a secret. One of only digits doesn't match within a longer number, such as a weight."""
    return re.compile(rb"(?<![\d.])%b(?!\d)" % secret if secret.isdigit() else re.escape(secret))
