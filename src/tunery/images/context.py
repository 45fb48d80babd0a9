"""All that a builder is given, and the digest by which an image is known to hold it."""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tunery.images.registry import parse_reference
from tunery.images.requirements import Requirements, canonical
from tunery.images.wheel import WHEEL, full_wheel, metadata_wheel, own_extras
from tunery.model.errors import InputError, unknown
from tunery.storage.cloud_clients import EXTRAS

Files = Mapping[str, Path | bytes]
"""By relative POSIX path."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    files: Files = field(default_factory=dict)
    """Below /app, the working directory."""
    parent: str | None = None
    """Without one, it is chosen from the framework, the accelerator and this Python."""
    requirements: Path | None = None
    extras: Sequence[str] = ()
    """Tunery's own, such as `s3`."""
    framework: str | None = None
    """`tensorflow`, `torch` or `jax`."""
    has_gpu: bool = False
    has_tpu: bool = False
    python: str = "python"
    """The one in the parent that jobs will start."""
    entrypoint: Sequence[str] = ()


def extras_for(storage_url: str | None) -> tuple[str, ...]:
    """Those of Tunery's extras that it takes to reach the storage."""
    scheme, is_url, _ = (storage_url or "").partition("://")
    return (EXTRAS[scheme],) if is_url and scheme in EXTRAS else ()


_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-macos")}
_LAST_TORCH_XLA = (2, 9)
_LIBTPU = "--find-links=https://storage.googleapis.com/libtpu-tf-releases/index.html"


class ParentImage(NamedTuple):
    image: str
    packages: tuple[str, ...] = ()
    """Arguments for pip that install the framework, where the image lacks it."""


def parent_of(recipe: Recipe) -> ParentImage:
    """Never a framework's own image: some releases have none, or one that can't use its GPU."""
    if given := recipe.parent or os.environ.get("KAGGLE_DOCKER_IMAGE"):
        return ParentImage(str(parse_reference(given)))
    release = _release(recipe.framework) if recipe.framework else None
    if recipe.framework == "tensorflow" and recipe.has_tpu:
        # With no release, since it lags behind TensorFlow's.
        return ParentImage(_python_image(), ("tensorflow-tpu", _LIBTPU))
    if recipe.framework == "torch" and recipe.has_tpu:
        release = _with_xla(release)
    pin = f"=={release}" if release else ""
    return ParentImage(_python_image(), tuple(package + pin for package in _packages(recipe)))


def _python_image() -> str:
    return f"docker.io/library/python:{sys.version_info.major}.{sys.version_info.minor}-slim"


def _release(framework: str) -> str | None:
    """The installed one, less a build's own mark such as +cpu. A nightly is on no index."""
    for name in _DISTRIBUTIONS.get(framework, (framework,)):
        for installed in metadata.distributions(name=name):
            match = re.fullmatch(r"(\d+\.\d+\.\d+)(\.post\d+)?(\+.*)?", installed.version)
            return match[1] if match else None
    return None


def _with_xla(release: str | None) -> str:
    """The nearest release of torch that torch_xla has one for."""
    series = tuple(map(int, release.split(".")[:2])) if release else _LAST_TORCH_XLA
    return "{}.{}.0".format(*min(series, _LAST_TORCH_XLA))


def _packages(recipe: Recipe) -> list[str]:
    match recipe.framework:
        case "tensorflow":
            return ["tensorflow[and-cuda]" if recipe.has_gpu else "tensorflow"]
        case "torch":  # Its wheels bring CUDA along.
            return ["torch", "torch_xla[tpu]"] if recipe.has_tpu else ["torch"]
        case "jax":
            return ["jax[tpu]" if recipe.has_tpu else "jax[cuda12]" if recipe.has_gpu else "jax"]
    return []


_DIGEST_LENGTH = 20


class _FileDigest(NamedTuple):
    hash: str
    mode: int


class BuildContext:
    """Making one reads files, and asks no one. `files` names the user's own."""

    def __init__(self, recipe: Recipe) -> None:
        for name in recipe.files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise InputError(f"{name!r} lies outside the project's folder. Move it there.")
        file = recipe.requirements
        requirements = Requirements(file, f"{HOME}/requirements") if file else None
        extras = {*recipe.extras, *(requirements.extras if requirements else ())}
        if unknown_extras := sorted(extras.difference(own_extras())):
            raise InputError(unknown("extra of Tunery", unknown_extras[0], own_extras()))
        self._sources = {
            f"{LIBRARIES}/prepare.sh": Path(__file__).with_name("prepare.sh").read_bytes(),
            f"{LIBRARIES}/needs/{WHEEL}": metadata_wheel(),
            **_below(f"{LIBRARIES}/requirements", requirements.files if requirements else {}),
            f"{TUNERY}/{WHEEL}": full_wheel(),
            **_below(APP, recipe.files),
        }
        self._digests = {name: _digest_of(source) for name, source in sorted(self._sources.items())}
        steps = dockerfile(recipe, parent_of(recipe), requirements, extras)
        self.platform = os.environ.get("DOCKER_DEFAULT_PLATFORM") or "linux/amd64"
        content = json.dumps([self.platform, steps, self._digests])
        self.digest = hashlib.sha256(content.encode()).hexdigest()[:_DIGEST_LENGTH]
        self.dockerfile = f"{steps}LABEL {LABEL}={self.digest}\n"
        self.files = sorted(recipe.files)

    def write(self, folder: Path) -> None:
        """The modes of what it writes matter to the build."""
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
        for each in filter(Path.is_dir, folder.rglob("*")):
            each.chmod(0o777)

    def image_in(self, repository_or_image: str) -> str:
        """The image to push: one without a tag gets the digest as its tag."""
        reference = parse_reference(repository_or_image)
        if reference.digest:
            raise InputError(
                f"{repository_or_image!r} names an image by its digest, so none can be pushed "
                "there. Remove the part from the @ on."
            )
        return repository_or_image if reference.tag else f"{repository_or_image}:{self.digest}"


def _below(folder: str, files: Files) -> Files:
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
            f"{source} can't be read: {error.strerror}. Mend that, or list it in .tuneryignore."
        ) from None


LABEL = "tunery.context"
"""Its value is the digest of the context that an image was built from."""

HOME = "/opt/tunery"
# Folders of the context. COPY keeps the modes only of those below the one that it is given.
LIBRARIES = "libraries/tunery"
TUNERY = "tunery"
APP = "project/app"

_ENVIRONMENT = (
    f"PATH=${{PATH}}:{HOME}/bin:{HOME}/user/bin",
    f"PYTHONUSERBASE=${{PYTHONUSERBASE:-{HOME}/user}}",
    "PYTHONUNBUFFERED=1",
)
# Google's clouds mount NVIDIA's driver there, and leave it to the image to look.
_DRIVER = (
    "PATH=${PATH}:/usr/local/nvidia/bin",
    "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-/usr/local/lib}:/usr/local/nvidia/lib64",
    "NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}",
)


def dockerfile(
    recipe: Recipe, parent: ParentImage, requirements: Requirements | None, extras: Iterable[str]
) -> str:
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
    wanted += [package for package in parent.packages if _name(package) not in named]
    lines = [
        f"FROM {parent.image}",
        "ARG PIP_BREAK_SYSTEM_PACKAGES=1",  # An old pip would refuse it as a flag.
        f"ENV {' '.join(_ENVIRONMENT)}",
        *[f"ENV {' '.join(_DRIVER)}"] * recipe.has_gpu,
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


def _name(package: str) -> str:
    return canonical(re.split(r"[\[=]", package)[0])
