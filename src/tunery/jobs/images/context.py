"""All that a builder is given, and the digest by which an image is known to hold it."""

import hashlib
import json
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tunery.jobs.images.dockerfile import APP, HOME, LABEL, LIBRARIES, TUNERY, dockerfile
from tunery.jobs.images.parents import parent_of
from tunery.jobs.images.recipe import Files, Recipe
from tunery.jobs.images.references import parse_reference
from tunery.jobs.images.requirements import Requirements
from tunery.jobs.images.wheel import WHEEL, hollow_wheel, own_extras, whole_wheel
from tunery.model.errors import InputError, unknown

_DIGEST_LENGTH = 20


class _Stamp(NamedTuple):
    hash: str
    mode: int


class Context:
    """Making one reads files, and asks no one. `files` names the user's own."""

    def __init__(self, recipe: Recipe) -> None:
        for name in recipe.files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise InputError(f"{name!r} lies outside the project's folder. Move it there.")
        file = recipe.requirements
        requirements = Requirements(file, f"{HOME}/requirements") if file else None
        extras = {*recipe.extras, *(requirements.extras if requirements else ())}
        if strange := sorted(extras.difference(own_extras())):
            raise InputError(unknown("extra of Tunery", strange[0], own_extras()))
        self._sources = {
            f"{LIBRARIES}/prepare.sh": Path(__file__).with_name("prepare.sh").read_bytes(),
            f"{LIBRARIES}/needs/{WHEEL}": hollow_wheel(),
            **_below(f"{LIBRARIES}/requirements", requirements.files if requirements else {}),
            f"{TUNERY}/{WHEEL}": whole_wheel(),
            **_below(APP, recipe.files),
        }
        self._stamps = {name: _stamp(source) for name, source in sorted(self._sources.items())}
        steps = dockerfile(recipe, parent_of(recipe), requirements, extras)
        self.platform = os.environ.get("DOCKER_DEFAULT_PLATFORM") or "linux/amd64"
        content = json.dumps([self.platform, steps, self._stamps])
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
            elif not source.exists() or _stamp(shutil.copy(source, copy)) != self._stamps[name]:
                raise InputError(
                    f"{source} changed while the image was being made. Run again, or list it in "
                    ".tuneryignore if it keeps changing."
                )
            copy.chmod(self._stamps[name].mode)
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


def _stamp(source: str | Path | bytes) -> _Stamp:
    if isinstance(source, bytes):
        return _Stamp(hashlib.sha256(source).hexdigest(), 0o644)
    try:
        with open(source, "rb") as file:
            mode = 0o755 if os.fstat(file.fileno()).st_mode & 0o100 else 0o644
            return _Stamp(hashlib.file_digest(file, "sha256").hexdigest(), mode)
    except OSError as error:
        raise InputError(
            f"{source} can't be read: {error.strerror}. Mend that, or list it in .tuneryignore."
        ) from None
