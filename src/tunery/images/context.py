"""The build context of an image: its files, its Dockerfile, and a digest of both.

Start with `ImageRecipe` and `BuildContext`. The rest chooses the parent image, rewrites the user's
requirements file, and packs this copy of Tunery as a wheel.
"""

import base64
import codecs
import hashlib
import io
import json
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from tunery.images.registry import parse_reference
from tunery.model.errors import InputError, unknown
from tunery.model.secrets import has_credential
from tunery.storage.cloud_clients import EXTRAS
from tunery.storage.project import Project
from tunery.version import __version__

_COMMENT = re.compile(r"(^|\s+)#.*")
_INCLUDE = re.compile(r"(?:(-r|--requirement)|-c|--constraint)[\s=]*(.+)")
_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(.+)")
_EDITABLE = re.compile(r"^(?:-e|--editable)[\s=]*")
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\]]*)\])?\s*(?:$|[<>=!~;@(]|\s--)")
_EGG = re.compile(r"[#&]egg=([\w.-]+)(?:\[([^\]]*)\])?")
_LOCATION = re.compile(
    r"(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?\s*@\s*)?(?P<location>.+?)"
    r"(?P<rest>(?:\[[^\]]*\])?(?:\s*;.*|\s+--.*)?)"
)
"""The parts of a requirement that may name a path or a URL."""
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

WHEEL = f"tunery-{__version__}-py3-none-any.whl"
_DIST_INFO = f"tunery-{__version__}.dist-info"
_WHEEL_METADATA = (
    "Wheel-Version: 1.0\nGenerator: tunery\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)
Files = Mapping[str, Path | bytes]
"""Each file's source or content, by its relative POSIX path."""

_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-macos")}
_LAST_TORCH_XLA = (2, 9)
_LIBTPU = "--find-links=https://storage.googleapis.com/libtpu-tf-releases/index.html"
_DIGEST_LENGTH = 20
LABEL = "tunery.context"
"""The image label that holds the digest of the context that the image was built from."""

HOME = "/opt/tunery"
"""The folder in the image that holds Tunery's wheels and the requirements."""
# Folders of the context. COPY keeps the modes only of those below the one that it is given.
LIBRARIES = "libraries/tunery"
TUNERY = "tunery"
APP = "project/app"
_ENVIRONMENT = (
    f"PATH=${{PATH}}:{HOME}/bin:{HOME}/user/bin",
    f"PYTHONUSERBASE=${{PYTHONUSERBASE:-{HOME}/user}}",
    "PYTHONUNBUFFERED=1",
)
# Google's clouds mount NVIDIA's driver in /usr/local/nvidia, and the image must add its paths.
_DRIVER_ENVIRONMENT = (
    "PATH=${PATH}:/usr/local/nvidia/bin",
    "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-/usr/local/lib}:/usr/local/nvidia/lib64",
    "NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}",
)


@dataclass(frozen=True, kw_only=True)
class ImageRecipe:
    """A description of what an image must hold."""

    files: Files = field(default_factory=dict)
    """The user's files. They go in /app, the working directory."""
    parent: str | None = None
    """The image to start from. By default it is the slim image for this version of Python."""
    requirements: Path | None = None
    extras: Sequence[str] = ()
    """The extras of Tunery to install, such as `s3`."""
    framework: str | None = None
    """The framework to install in the default parent: `tensorflow`, `torch` or `jax`."""
    has_gpu: bool = False
    has_tpu: bool = False
    python: str = "python"
    """The parent image's Python that jobs will start."""
    entrypoint: Sequence[str] = ()


class ParentImage(NamedTuple):
    """The image that a build starts from, and the packages to add to it."""

    image: str
    packages: tuple[str, ...] = ()
    """Arguments for pip that install the framework, where the image lacks it."""


class _FileDigest(NamedTuple):
    hash: str
    mode: int


class BuildContext:
    """Everything that a builder needs to build an image.

    Creating one reads files, and makes no network call. `digest` changes whenever the image's
    content would. `files` lists the names of the user's files.
    """

    def __init__(self, recipe: ImageRecipe) -> None:
        for name in recipe.files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise InputError(f"{name!r} lies outside the project's folder. Move it there.")
        file = recipe.requirements
        requirements = Requirements(file, f"{HOME}/requirements") if file else None
        extras = {*recipe.extras, *(requirements.extras if requirements else ())}
        if unknown_extras := sorted(extras.difference(_tunery_extras())):
            raise InputError(unknown("extra of Tunery", unknown_extras[0], _tunery_extras()))
        self._sources = {
            f"{LIBRARIES}/prepare.sh": Path(__file__).with_name("prepare.sh").read_bytes(),
            f"{LIBRARIES}/needs/{WHEEL}": metadata_wheel(),
            **_under_folder(
                f"{LIBRARIES}/requirements", requirements.files if requirements else {}
            ),
            f"{TUNERY}/{WHEEL}": full_wheel(),
            **_under_folder(APP, recipe.files),
        }
        self._digests = {name: _digest_of(source) for name, source in sorted(self._sources.items())}
        steps = dockerfile(recipe, parent_of(recipe), requirements, extras)
        self.platform = os.environ.get("DOCKER_DEFAULT_PLATFORM") or "linux/amd64"
        content = json.dumps([self.platform, steps, self._digests])
        self.digest = hashlib.sha256(content.encode()).hexdigest()[:_DIGEST_LENGTH]
        self.dockerfile = f"{steps}LABEL {LABEL}={self.digest}\n"
        self.files = sorted(recipe.files)

    def write(self, folder: Path) -> None:
        """Write the Dockerfile and the files to `folder`, with the modes that the build needs."""
        (folder / APP).mkdir(parents=True, exist_ok=True)
        (folder / "Dockerfile").write_text(self.dockerfile)
        for name, source in self._sources.items():
            copy = folder / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, bytes):
                copy.write_bytes(source)
            elif (
                not source.exists() or _digest_of(shutil.copy(source, copy)) != self._digests[name]
            ):
                raise InputError(
                    f"{source} changed while the image was being made. Run again, or list it in "
                    ".tuneryignore if it keeps changing."
                )
            copy.chmod(self._digests[name].mode)
        for subfolder in filter(Path.is_dir, folder.rglob("*")):
            subfolder.chmod(0o777)

    def image_in(self, repository_or_image: str) -> str:
        """Return the name to push the image under.

        A name without a tag gets the digest as its tag.
        """
        reference = parse_reference(repository_or_image)
        if reference.digest:
            raise InputError(
                f"{repository_or_image!r} names an image by its digest, so none can be pushed "
                "there. Remove the part from the @ on."
            )
        return repository_or_image if reference.tag else f"{repository_or_image}:{self.digest}"


def extras_for(storage_url: str | None) -> tuple[str, ...]:
    """Return the extras of Tunery that are needed to reach the storage."""
    scheme, is_url, _ = (storage_url or "").partition("://")
    return (EXTRAS[scheme],) if is_url and scheme in EXTRAS else ()


def _under_folder(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": source for name, source in files.items()}


def _digest_of(source: str | Path | bytes) -> _FileDigest:
    if isinstance(source, bytes):
        return _FileDigest(hashlib.sha256(source).hexdigest(), 0o644)
    try:
        with open(source, "rb") as file:
            mode = 0o755 if os.fstat(file.fileno()).st_mode & 0o100 else 0o644
            return _FileDigest(hashlib.file_digest(file, "sha256").hexdigest(), mode)
    except OSError as error:
        raise InputError(
            f"{source} can't be read: {error.strerror}. Fix that, or list it in .tuneryignore."
        ) from None


def parent_of(recipe: ImageRecipe) -> ParentImage:
    """Return the parent that the user or Kaggle names, or else a Python image and the framework.

    A framework's own image is never chosen. Some releases have none, or have one that can't use its
    GPU.
    """
    if parent := recipe.parent or os.environ.get("KAGGLE_DOCKER_IMAGE"):
        return ParentImage(str(parse_reference(parent)))
    release = _installed_release(recipe.framework) if recipe.framework else None
    if recipe.framework == "tensorflow" and recipe.has_tpu:
        # It is not pinned, because its releases lag behind TensorFlow's.
        return ParentImage(_python_image(), ("tensorflow-tpu", _LIBTPU))
    if recipe.framework == "torch" and recipe.has_tpu:
        release = _with_xla(release)
    pin = f"=={release}" if release else ""
    return ParentImage(_python_image(), tuple(package + pin for package in _packages(recipe)))


def _python_image() -> str:
    return f"docker.io/library/python:{sys.version_info.major}.{sys.version_info.minor}-slim"


def _installed_release(framework: str) -> str | None:
    """Return the framework's installed release, without a suffix such as +cpu.

    Return None if it is not installed, or is a nightly build, which no index has.
    """
    for name in _DISTRIBUTIONS.get(framework, (framework,)):
        for installed in metadata.distributions(name=name):
            match = re.fullmatch(r"(\d+\.\d+\.\d+)(\.post\d+)?(\+.*)?", installed.version)
            return match[1] if match else None
    return None


def _with_xla(release: str | None) -> str:
    """Return the nearest release of torch that has a matching torch_xla."""
    series = tuple(map(int, release.split(".")[:2])) if release else _LAST_TORCH_XLA
    return "{}.{}.0".format(*min(series, _LAST_TORCH_XLA))


def _packages(recipe: ImageRecipe) -> list[str]:
    match recipe.framework:
        case "tensorflow":
            return ["tensorflow[and-cuda]" if recipe.has_gpu else "tensorflow"]
        case "torch":  # Its wheels bring CUDA along.
            return ["torch", "torch_xla[tpu]"] if recipe.has_tpu else ["torch"]
        case "jax":
            return ["jax[tpu]" if recipe.has_tpu else "jax[cuda12]" if recipe.has_gpu else "jax"]
    return []


class Requirements:
    """The user's requirements file, rewritten so that pip can install it inside the image.

    `files` holds it, the files that it includes and the local packages that it names. They belong
    in the image's folder `home`. `main` is the path there that pip must read.
    """

    def __init__(self, file: Path, home: str) -> None:
        self.files: dict[str, Path | bytes] = {}
        self.names: set[str] = set()
        self.extras: set[str] = set()
        """The extras that the file asks of Tunery. Tunery's own line is dropped."""
        self.has_hashes = False
        self._home = home
        self._count = 0
        self.main = self._add_file(Path(os.path.abspath(file)), is_installed=True, parents=())

    def _add_file(self, file: Path, is_installed: bool, parents: tuple[Path, ...]) -> str:
        """Rewrite one requirements file, and return its path in the image.

        `is_installed` is False for a constraints file. `parents` are the files that include it.
        """
        if file.resolve() in parents:
            raise InputError(f"{file} includes itself. Remove that line.")
        name = f"{self._new_folder()}/requirements.txt"
        lines = []
        for line in _read_lines(file):
            if "${" in line:
                raise InputError(
                    f"{file} uses an environment variable, and a build gets none of yours. "
                    "Install that package in a parent image, or name a wheel on this machine."
                )
            if "://" in line and has_credential("", line):
                raise InputError(
                    f"{file} has a password or a token in a URL, which anyone who may pull the "
                    "image could read. Install that package in a parent image, or name a wheel "
                    "on this machine."
                )
            if (match := _INCLUDE.fullmatch(line)) and (other := _local_path(match[2], file)):
                included = self._add_file(
                    other, is_installed and bool(match[1]), (*parents, file.resolve())
                )
                line = f"{'-r' if match[1] else '-c'} {included}"
            elif (match := _LINKS.fullmatch(line)) and (links := _local_path(match[1], file)):
                line = f"--find-links {self._copy(links, file)}"
            elif _EDITABLE.match(line) or not line.startswith("-"):
                line = self._rewrite_package(_EDITABLE.sub("", line), file, is_installed)
            self.has_hashes |= "--hash" in line
            lines.append(line)
        self.files[name] = "".join(f"{line}\n" for line in lines if line).encode()
        return f"{self._home}/{name}"

    def _rewrite_package(self, line: str, file: Path, is_installed: bool) -> str:
        """Return a package's line with any local path rewritten, or "" for Tunery itself."""
        if named := _NAME.match(line) or _EGG.search(line):
            name = _canonical_name(named[1])
            if name == "tunery":
                self.extras.update(re.findall(r"[\w-]+", named[2] or ""))
                return ""
            if is_installed:
                self.names.add(name)
        parts = _LOCATION.fullmatch(line)
        if parts and _is_path(parts["location"]) and (path := _local_path(parts["location"], file)):
            if path.match("tunery-*.whl") or (path / "src/tunery/__init__.py").is_file():
                return ""
            rest = re.sub(r"\s*;", " ;", parts["rest"], count=1)  # Keep `;` out of the URL.
            if parts["name"]:
                return f"{parts['name']}{self._copy(path, file)}{rest}"
            return unquote(urlsplit(self._copy(path, file)).path) + rest
        return line

    def _copy(self, path: Path, file: Path) -> str:
        """Add a local file or folder that `file` names, and return its URL in the image."""
        folder = self._new_folder()
        if path.is_file():
            self.files[f"{folder}/{path.name}"] = path
            return f"file://{self._home}/{folder}/{quote(path.name)}"
        if not path.is_dir():
            raise InputError(f"{file} names {path}, which is not there. Fix that line.")
        # Wheels are wanted even where an ignore file leaves them out of the project.
        project = Project(path)
        wanted = [*project.files(), *path.glob("*.whl")]
        if not wanted and (notice := project.withheld.notice()):
            raise InputError(f"{file} names {path}, of which nothing may be sent. {notice}")
        for source in wanted:
            self.files[f"{folder}/{source.relative_to(path).as_posix()}"] = source
        return f"file://{self._home}/{folder}"

    def _new_folder(self) -> str:
        self._count += 1
        return str(self._count)


def _canonical_name(name: str) -> str:
    """Normalize a package's name as pip does."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _read_lines(file: Path) -> list[str]:
    """Return a requirements file's lines, without comments and with continued lines joined."""
    try:
        data = file.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not text in UTF-8. Save it as that.") from None
    bare = "\n".join(_COMMENT.sub("", line) for line in text.splitlines())
    return [line.strip() for line in bare.replace("\\\n", "").splitlines() if line.strip()]


def _is_path(text: str) -> bool:
    return "/" in text or text.startswith((".", "file:")) or text.endswith(_ARCHIVES)


def _local_path(location: str, file: Path) -> Path | None:
    """Return the local path that a requirement names, or None for a URL that pip fetches.

    A relative path is tried from the file's folder, and then from the working directory.
    """
    location = location.strip("'\"")
    if location.startswith("file:"):
        location = unquote(urlsplit(location).path)
    elif re.match(r"[\w+.-]+://", location):
        return None
    paths = [
        Path(os.path.abspath(start / os.path.expanduser(location)))
        for start in (file.parent, Path())
    ]
    return next(filter(os.path.exists, paths), paths[0])


def dockerfile(
    recipe: ImageRecipe,
    parent: ParentImage,
    requirements: Requirements | None,
    extras: Iterable[str],
) -> str:
    """Return the Dockerfile. Libraries come first, so that a change of code reuses their layers."""
    install = [
        recipe.python,
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        "--disable-pip-version-check",
    ]
    listed = ",".join(sorted(extras))
    wanted = [f"{HOME}/needs/{WHEEL}" + (listed and f"[{listed}]")]
    named = requirements.names if requirements else set()
    wanted += [package for package in parent.packages if _package_name(package) not in named]
    lines = [
        f"FROM {parent.image}",
        "ARG PIP_BREAK_SYSTEM_PACKAGES=1",  # An old pip would refuse it as a flag.
        f"ENV {' '.join(_ENVIRONMENT)}",
        *[f"ENV {' '.join(_DRIVER_ENVIRONMENT)}"] * recipe.has_gpu,
        "COPY libraries/ /opt/",
        _step("RUN", "sh", f"{HOME}/prepare.sh", recipe.python),
    ]
    if requirements and requirements.has_hashes:
        # One hash makes pip insist on hashes for all, and such a file is complete in any case.
        lines.append(_step("RUN", *install, "--no-deps", "-r", requirements.main))
    elif requirements:
        wanted += ["-r", requirements.main]
    lines += [
        _step("RUN", *install, *wanted),
        f"COPY {TUNERY}/ {HOME}/",
        _step("RUN", *install, "--no-index", "--no-deps", "--force-reinstall", f"{HOME}/{WHEEL}"),
        "COPY project/ /",
        "WORKDIR /app",
    ]
    if recipe.entrypoint:
        lines.append(_step("ENTRYPOINT", *recipe.entrypoint))
    return "\n".join(lines) + "\n"


def _step(instruction: str, *argv: str) -> str:
    return f"{instruction} {json.dumps(argv)}"


def _package_name(package: str) -> str:
    return _canonical_name(re.split(r"[\[=]", package)[0])


def _tunery_extras() -> list[str]:
    """Return the names of Tunery's extras."""
    return _installed().metadata.get_all("Provides-Extra") or []


def metadata_wheel() -> bytes:
    """Return a wheel of Tunery that has its metadata and no code.

    It makes pip install Tunery's dependencies without looking for `tunery` in an index.
    """
    return _pack({})


@cache
def full_wheel() -> bytes:
    """Return a wheel of the copy of Tunery that is running."""
    package, installed = Path(__file__).parents[1], _installed()
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in package.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }
    for name in ("entry_points.txt", "licenses/LICENSE", "licenses/NOTICE"):
        if text := installed.read_text(name):
            files[f"{_DIST_INFO}/{name}"] = text.encode()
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
    lines = ["Metadata-Version: 2.1", "Name: tunery", f"Version: {__version__}"]
    for key in ("Requires-Python", "Provides-Extra", "Requires-Dist"):
        lines += [f"{key}: {value}" for value in sorted(known.get_all(key) or [])]
    return "\n".join(lines) + "\n"


def _pack(code: dict[str, bytes]) -> bytes:
    """Return a reproducible wheel that holds these files and Tunery's metadata."""
    info = {
        f"{_DIST_INFO}/METADATA": _metadata().encode(),
        f"{_DIST_INFO}/WHEEL": _WHEEL_METADATA.encode(),
    }
    files = dict(sorted((code | info).items()))
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_DIST_INFO}/RECORD"] = "".join([*record, f"{_DIST_INFO}/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    # Not compressed, since builds of zlib differ in their output.
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data)
    return packed.getvalue()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
