"""Tunery as a wheel, made from what is installed. The same code gives the same bytes."""

import base64
import io
import zipfile
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import tunery
from tunery.model.errors import InputError

WHEEL = f"tunery-{tunery.__version__}-py3-none-any.whl"

_INFO = f"tunery-{tunery.__version__}.dist-info"
_FORMAT = "Wheel-Version: 1.0\nGenerator: tunery\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_extras() -> list[str]:
    return _installed().metadata.get_all("Provides-Extra") or []


def metadata_wheel() -> bytes:
    """It has no code. With it, pip installs what Tunery needs, and seeks no `tunery` elsewhere."""
    return _pack({})


@cache
def full_wheel() -> bytes:
    package, installed = Path(tunery.__file__).parent, _installed()
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in package.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }
    for name in ("entry_points.txt", "licenses/LICENSE", "licenses/NOTICE"):
        if text := installed.read_text(name):
            files[f"{_INFO}/{name}"] = text.encode()
    return _pack(files)


@cache
def _installed() -> metadata.Distribution:
    try:
        return metadata.distribution("tunery")
    except metadata.PackageNotFoundError:
        raise InputError(
            "Tunery is on Python's path but is not installed, so what it needs is unknown. "
            "Run `pip install -e .` in its folder."
        ) from None


def _metadata() -> str:
    known = _installed().metadata
    lines = ["Metadata-Version: 2.1", "Name: tunery", f"Version: {tunery.__version__}"]
    for field in ("Requires-Python", "Provides-Extra", "Requires-Dist"):
        lines += [f"{field}: {value}" for value in sorted(known.get_all(field) or [])]
    return "\n".join(lines) + "\n"


def _pack(code: dict[str, bytes]) -> bytes:
    info = {f"{_INFO}/METADATA": _metadata().encode(), f"{_INFO}/WHEEL": _FORMAT.encode()}
    files = dict(sorted((code | info).items()))
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    # Not compressed, since builds of zlib differ in their output.
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data)
    return packed.getvalue()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(sha256(data).digest()).decode().rstrip("=")
