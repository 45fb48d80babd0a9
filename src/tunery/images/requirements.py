"""A requirements file with all that it names on this machine, rewritten for use in a build."""

import codecs
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from tunery.model.errors import InputError
from tunery.model.secrets import has_credential
from tunery.storage.project import Project

_COMMENT = re.compile(r"(^|\s+)#.*")
_INCLUDE = re.compile(r"(?:(-r|--requirement)|-c|--constraint)[\s=]*(.+)")
_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(.+)")
_EDITABLE = re.compile(r"^(?:-e|--editable)[\s=]*")
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\]]*)\])?\s*(?:$|[<>=!~;@(]|\s--)")
_EGG = re.compile(r"[#&]egg=([\w.-]+)(?:\[([^\]]*)\])?")
_PLACE = re.compile(
    r"(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?\s*@\s*)?(?P<place>.+?)"
    r"(?P<rest>(?:\[[^\]]*\])?(?:\s*;.*|\s+--.*)?)"
)
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class Requirements:
    """`files` are to lie in the folder `home` of the image, and pip is to read `main`."""

    def __init__(self, file: Path, home: str) -> None:
        self.files: dict[str, Path | bytes] = {}
        self.names: set[str] = set()
        self.extras: set[str] = set()
        """Those that it asks of Tunery, whose own line is dropped."""
        self.has_hashes = False
        self._home = home
        self._count = 0
        self.main = self._add_file(Path(os.path.abspath(file)), is_wanted=True, above=())

    def _add_file(self, file: Path, is_wanted: bool, above: tuple[Path, ...]) -> str:
        if file.resolve() in above:
            raise InputError(f"{file} includes itself. Remove that line.")
        name = f"{self._new_folder()}/requirements.txt"
        lines = []
        for line in _lines(file):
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
            if (match := _INCLUDE.fullmatch(line)) and (other := _local(match[2], file)):
                taken = self._add_file(
                    other, is_wanted and bool(match[1]), (*above, file.resolve())
                )
                line = f"{'-r' if match[1] else '-c'} {taken}"
            elif (match := _LINKS.fullmatch(line)) and (links := _local(match[1], file)):
                line = f"--find-links {self._copy(links, file)}"
            elif _EDITABLE.match(line) or not line.startswith("-"):
                line = self._package(_EDITABLE.sub("", line), file, is_wanted)
            self.has_hashes |= "--hash" in line
            lines.append(line)
        self.files[name] = "".join(f"{line}\n" for line in lines if line).encode()
        return f"{self._home}/{name}"

    def _package(self, line: str, file: Path, is_wanted: bool) -> str:
        if named := _NAME.match(line) or _EGG.search(line):
            name = canonical(named[1])
            if name == "tunery":
                self.extras.update(re.findall(r"[\w-]+", named[2] or ""))
                return ""
            if is_wanted:
                self.names.add(name)
        parts = _PLACE.fullmatch(line)
        if parts and _is_path(parts["place"]) and (path := _local(parts["place"], file)):
            if path.match("tunery-*.whl") or (path / "src/tunery/__init__.py").is_file():
                return ""
            rest = re.sub(r"\s*;", " ;", parts["rest"], count=1)  # Or it would belong to the URL.
            if parts["name"]:
                return f"{parts['name']}{self._copy(path, file)}{rest}"
            return unquote(urlsplit(self._copy(path, file)).path) + rest
        return line

    def _copy(self, path: Path, file: Path) -> str:
        """Returns its URL in the image."""
        folder = self._new_folder()
        if path.is_file():
            self.files[f"{folder}/{path.name}"] = path
            return f"file://{self._home}/{folder}/{quote(path.name)}"
        if not path.is_dir():
            raise InputError(f"{file} names {path}, which is not there. Mend that line.")
        # Wheels are wanted even where an ignore file leaves them out of the project.
        project = Project(path)
        wanted = [*project.files(), *path.glob("*.whl")]
        if not wanted and (notice := project.withheld.notice()):
            raise InputError(f"{file} names {path}, of which nothing may be sent. {notice}")
        for each in wanted:
            self.files[f"{folder}/{each.relative_to(path).as_posix()}"] = each
        return f"file://{self._home}/{folder}"

    def _new_folder(self) -> str:
        self._count += 1
        return str(self._count)


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _lines(file: Path) -> list[str]:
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


def _local(place: str, file: Path) -> Path | None:
    """None for what pip fetches. A relative path starts at the file, or else here, as in pip."""
    place = place.strip("'\"")
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    elif re.match(r"[\w+.-]+://", place):
        return None
    paths = [
        Path(os.path.abspath(start / os.path.expanduser(place))) for start in (file.parent, Path())
    ]
    return next(filter(os.path.exists, paths), paths[0])
