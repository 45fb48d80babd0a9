"""Finds the files that a command names, also through the scripts that it names.

Only Python is observed as it runs, and not even Python when it is started with `-I` or another
`PYTHONPATH`. Everything else has to be found by reading.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunery.formats.digests import code_lines, digest, is_data, is_for_secrets, is_own, name_of
from tunery.model.code import FILE, IMPORTS, short_hash
from tunery.targets.sources import Sources
from tunery.worker.observer._tunery_observer import CONFIGS, LARGEST_CONFIG, OUTPUT_FLAGS, SOURCES

_WORD = re.compile(r"\$\{\w+\}[\w./+@-]*|[\w./+@~$-]+")
_VARIABLE = re.compile(r"^(.*\$\{?\w+\}?)?/")
_REDIRECTED = re.compile(r"""(?:(?<![-=%])>|\btee(?: -a)? )\s*["']?([^\s;&|"']+)""")
_OUTPUT = re.compile(
    rf"""(?:\s-o |--[\w-]*(?:{"|".join(OUTPUT_FLAGS)})[\w-]*[= ])["']?([\w./-]+)"""
)
_CONFIG = re.compile(
    r"""\s--?((?:[\w-]*[_-])?(?:conf(?:ig)?|cfg|h?params|settings|flagfile)(?:[_-](?:file|path))?)"""
    r"""[= ]["']?([\w./~+@-]+)"""
)
_FOLDERS = re.compile(r"(?:\b(?:cd|pushd) +|\bPYTHONPATH\+?=)((?:\$\([^)]*\)|[^\s;&|()])+)")
_MODULE = re.compile(r"\s(?:-m|--module) +([\w.]+)")
_MOST_FILES = 200


class NamedFiles:
    def __init__(self, words: Sequence[str], directory: Path, import_path: str) -> None:
        """`words` are a command's, or one shell script. `import_path` is its `PYTHONPATH`."""
        self._directory = directory
        self._folders = [directory, *(directory / entry for entry in import_path.split(os.pathsep))]
        self._texts: dict[Path, bytes] = {}
        self._modules: list[str] = []
        self._outputs: set[str] = set()
        for word in words:
            if " " in word:  # It may be one path.
                self._add(directory / word)
        self._scan(" ".join(words), directory)

    @property
    def names(self) -> tuple[str, ...]:
        """Their paths, relative to the working directory."""
        return tuple(map(self._name, self._texts))

    def parts(self) -> dict[str, str]:
        """Returns the hash of each file, and of what each Python script would import."""
        parts = {}
        for name, text in zip(self.names, self._texts.values(), strict=True):
            parts[f"{FILE}:{name}"] = digest(FILE, name, text)
        folders = list(map(str, self._folders))
        scripts = [file for file in self._texts if file.suffix == ".py"]
        for module in self._modules:
            scripts += filter(None, map(Sources(folders).locate, (module, f"{module}.__main__")))
        for script in scripts:
            sources = Sources([str(script.parent), *folders])
            packages = (p for p in script.parents if (p / "__init__.py").is_file())
            package = ".".join(reversed([p.name for p in packages]))
            sources.add_file(script, is_script=True, package=package)
            parts[f"{IMPORTS}:{self._name(script)}"] = short_hash(sources.fingerprint)
        return parts

    def _name(self, file: Path) -> str:
        return name_of(os.path.normpath(file), str(self._directory))

    def _scan(self, text: str, home: Path) -> None:
        for places in _FOLDERS.findall(text):
            for place in re.sub("[\"']", "", places).rpartition(")")[2].split(os.pathsep):
                # A default, as in ${PYTHONPATH:-src}, is a folder too.
                folder = place.lstrip("-=").removesuffix("}") or "."
                self._folders += filter(os.path.isdir, self._readings(folder, home))
        self._folders = list(dict.fromkeys(self._folders))
        self._modules += _MODULE.findall(text)
        self._outputs.update(_REDIRECTED.findall(text))
        self._outputs.update(word for word in _OUTPUT.findall(text) if word.endswith(CONFIGS))
        for flag, word in _CONFIG.findall(text):
            found = next(filter(os.path.isfile, self._readings(word, home)), None)
            if found and word not in self._outputs and not any(n in flag for n in OUTPUT_FLAGS):
                self._add(found, is_config=True)
        for word in (word for word in _WORD.findall(text) if word not in self._outputs):
            word = "Makefile" if word == "make" else word
            if "/" in word or word.endswith((*SOURCES, *CONFIGS, "Makefile")):
                found = next(filter(os.path.isfile, self._readings(word, home)), None)
                if found:
                    self._add(found)

    def _readings(self, word: str, home: Path) -> list[Path]:
        """Returns what a path may mean. A variable at its start stands for a known folder."""
        paths = dict.fromkeys([os.path.expanduser(word), _VARIABLE.sub("", word)])
        folders = (*reversed(self._folders), home)
        return [Path(os.path.normpath(folder / path)) for path in paths for folder in folders]

    def _add(self, file: Path, is_config: bool = False) -> None:
        """Count a file if it is code. `is_config` says that its flag calls it a config."""
        name = self._name(file)
        if file in self._texts or len(self._texts) == _MOST_FILES or not is_own(str(file), name):
            return
        with suppress(OSError), open(file, "rb") as stream:
            text, is_source = stream.read(2), name.endswith((*SOURCES, "Makefile"))
            if not (is_config or is_source or text == b"#!" or name.endswith(CONFIGS)):
                return
            text += stream.read(-1 if is_source else LARGEST_CONFIG)
            if (len(text) > LARGEST_CONFIG and not is_source) or is_for_secrets(name, text):
                return
            if is_config and not is_source and not name.endswith(CONFIGS):
                self._texts |= {} if b"\0" in text else {file: text}
                return
            if is_data(name, text):
                return
            self._texts[file] = text
            is_python = name.endswith((".py", ".ipynb")) or re.match(rb"#!.*python", text)
            if not is_python and not name.endswith((".jar", *CONFIGS)):
                self._scan(os.fsdecode(b"\n".join(code_lines(name, text))), file.parent)
