"""Logs the source and config files that a process loads, through Python's audit events.

It runs inside the user's programs, under Python 3.8 or later and perhaps without Tunery. So it
imports only what every interpreter has loaded already, and it never raises into the program.

An entry of the log is a line `EVENT STARTED MODIFIED PATH_SIZE TEXT_SIZE`, then the path, then the
file's text. The text is copied since the file may be edited before the log is read.

For a command, a `WriteLog` also logs the files that the process writes.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, MutableMapping
    from typing import Any

RUN, IMPORTED, OPENED, NAMED, WRITTEN = "run", "imported", "opened", "named", "written"
REPLACED, APPENDED, FOLDER = "replaced", "appended", "folder"

CONFIGS = (
    *(".yaml", ".yml", ".json", ".json5", ".jsonnet", ".libsonnet", ".toml", ".ini", ".cfg"),
    *(".conf", ".gin", ".env", ".properties", ".prototxt", ".pbtxt", ".config"),
    *("config.txt", "params.txt", "settings.txt", "config.xml"),
)
SOURCES = (
    *(".py", ".sh", ".bash", ".zsh", ".R", ".r", ".jl", ".js", ".mjs", ".ts", ".rb", ".pl", ".lua"),
    *(".awk", ".php", ".m", ".jar", ".ipynb", ".sql", ".c", ".cpp", ".cu", ".h", ".pyx"),
)
MAX_CONFIG_BYTES = 1_000_000
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
MAX_EARLIER_BYTES = 1_000_000
"""The most that is copied of what a table held before the trial wrote to it."""
OUTPUT_FLAGS = ("out", "save", "log", "result", "metric")
"""A config that follows a flag with one of these in its name is for the program to write."""
LINK_TREE = ".tunery-links"
"""The suffix of the temporary tree in which a command with `own_folders` runs."""

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = (
    *(
        os.path.join(home, part, "")
        for home in (sys.prefix, sys.base_prefix)
        for part in ("bin", "lib", "lib64", "etc", "share")
    ),
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(_FOLDER)) + os.sep,  # Tunery itself.
)
# This spelling stands in `PYTHONPATH` where that was empty.
_IN_PLACE_OF_NOTHING = _FOLDER + os.sep + "."
_LOG_VARIABLE = "TUNERY_LOADED"
_WRITE_LOG_VARIABLE = "TUNERY_WRITTEN"

_SUFFIXES = CONFIGS + SOURCES
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
# These open a file to import, show or copy it. An import is noted when the module runs.
_NOT_READERS = (
    *("importlib._bootstrap_external", "_frozen_importlib_external", "zipimport", "linecache"),
    *("tokenize", "shutil", "zipfile", "tarfile", __name__),
)
_CONFIG_READERS = (("argparse", "_read_args_from_files"), ("configparser", "read"))
# A process that opens more than so many of one kind is reading a data set.
_MAX_OPENED = {".json": 20}
_MAX_OPENED_OF_OTHERS = 300
# A process that writes more than so many of one kind is writing data.
_MAX_WRITTEN = 100
_MAX_WRITTEN_IN_ALL = 2000
# A path modulo this prime is its hash. Importing hashlib would change the program's modules.
_PRIME = 10**38 + 133
_NOT_OUTPUTS = ("/__pycache__", "/site-packages/", "/dist-packages/")
# A shell script that asks whether PYTHONPATH is set would get another answer.
_TESTS_OF_PYTHONPATH = (
    *(b"{PYTHONPATH:-", b"{PYTHONPATH-", b"{PYTHONPATH:=", b"{PYTHONPATH:+", b"{PYTHONPATH+"),
    *(b'-z "$PYTHONPATH', b'-n "$PYTHONPATH', b'-z "${PYTHONPATH', b'-n "${PYTHONPATH'),
    *(b"-z $PYTHONPATH", b"-z ${PYTHONPATH"),
)


class WriteLog:
    """Logs the files that a process writes, and the folders that it makes, before it does so.

    An entry is a line `EVENT MODIFIED SIZE PATH_SIZE TEXT_SIZE`, then the path, then the text. They
    describe the file as it was. Each file is also claimed, so that other trials know who writes it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._seen: set[tuple[str, str]] = set()
        self._counts: dict[tuple[str, str], int] = {}
        self._tables_read: set[str] = set()

    def note_read(self, file: str) -> None:
        """Remember a table that is read, since the process may write its rows back."""
        if file.endswith(TABLES) and len(self._tables_read) < _MAX_OPENED_OF_OTHERS:
            self._tables_read.add(os.path.abspath(file))

    def note(self, event: str, file: str) -> None:
        """Append an entry to the log, unless the file is a library's, data, or logged already."""
        path = os.path.abspath(file)
        if (event, path) in self._seen or any(part in path for part in _NOT_OUTPUTS):
            return
        kind = (os.path.dirname(path), os.path.splitext(path)[1] if event != FOLDER else "/")
        self._counts[kind] = self._counts.get(kind, 0) + 1
        # Metrics may be written after many folders of data.
        limit = 2 if kind[1] in (".csv", ".jsonl") or "tfevents" in path else 1
        if self._counts[kind] > _MAX_WRITTEN or len(self._seen) > limit * _MAX_WRITTEN_IN_ALL:
            return
        self._seen.add((event, path))
        real, modified, size, text = os.path.realpath(path), 0, 0, b""
        if os.path.isfile(real):
            status = os.stat(real)
            modified, size = status.st_mtime_ns, status.st_size
            if path in self._tables_read or (event == APPENDED and path.endswith(TABLES)):
                text = _read(real, MAX_EARLIER_BYTES)
        elif event != FOLDER and os.path.exists(real):
            return  # A device or a pipe.
        name = os.fsencode(real)
        head = f"{event} {modified} {size} {len(name)} {len(text)}\n"
        _append(self.path, head.encode() + name + text)
        if event != FOLDER:
            self.claim(real)

    def claim(self, path: str, mark: str = "") -> None:
        """Add this log's name, and any `mark`, to the list of those that write a file."""
        line = f"{os.path.basename(self.path)}{mark}\n"
        _append(self.claims_of(path), line.encode())

    def claims_of(self, path: str) -> str:
        """Return the list of those that write a file. It is beside the logs."""
        digest = int.from_bytes(os.fsencode(path), "big") % _PRIME
        return os.path.join(os.path.dirname(self.path), f"{digest:x}.claims")


class Observer:
    """Appends the files that this process loads to the file `log`."""

    def __init__(
        self, log: str, known: "Iterable[str]" = (), started: float = 0.0, write_log: str = ""
    ) -> None:
        """Create an observer that skips `known` files. `started` is the program's start time."""
        self._log = log
        self._writes = WriteLog(write_log) if write_log else None
        self._known = set(known)
        self._started = started
        self._seen: set[tuple[str, str]] = set()
        self._opened: dict[str, int] = {}

    def listen(self) -> None:
        """Observe this process, and the Python programs that it starts, until it exits."""
        handlers = {
            "exec": self._on_exec,
            "open": self._on_open,
            "os.rename": self._on_rename,
            "os.mkdir": self._on_mkdir,
            "subprocess.Popen": self._on_popen,
            "os.system": self._on_system,
        }

        def hook(event: str, arguments: "tuple[Any, ...]") -> None:
            if event in handlers:
                try:  # noqa: SIM105
                    handlers[event](arguments)
                except Exception:
                    pass

        self._export(True)
        sys.addaudithook(hook)

    def prepare_child(
        self, argv: "Iterable[str]", named: "Iterable[str]", env: "MutableMapping[str, str]"
    ) -> None:
        """Log the files that a command names, and change `env` so that it starts an observer."""
        if self._note_command([*argv, *(os.path.join(".", name) for name in named)]):
            env.update(self._variables(env.get("PYTHONPATH", "")))

    def _note_command(self, words: "Iterable[str]", folder: str = "") -> bool:
        """Log the files that a command names.

        Return False if the command would behave differently with an observer on its path.
        """
        text, flag = b"", ""
        for word in words:
            text += os.fsencode(word)
            before, flag = word.rpartition("=")[0] or flag, word if word[:1] in ("-", ">") else ""
            if word.endswith(CONFIGS) and _names_output(before):
                continue
            path = os.path.abspath(os.path.join(folder, word.rpartition("=")[2]))
            if path.endswith((*_SUFFIXES, "/Makefile")) or (
                word.startswith("./") and _is_script(path)
            ):
                self._note(NAMED, path)
                if not path.endswith((".py", ".jar", *CONFIGS)) and os.path.isfile(path):
                    text += _read(path)
        text = text.replace(b"{PYTHONPATH:-}", b"$PYTHONPATH")
        return not any(test in text for test in _TESTS_OF_PYTHONPATH)

    def _variables(self, path: str) -> "dict[str, str]":
        """Return the variables that start an observer in a child whose `PYTHONPATH` is `path`."""
        if _FOLDER not in path:
            path = _FOLDER + os.pathsep + path if path else _IN_PLACE_OF_NOTHING
        writes = {_WRITE_LOG_VARIABLE: self._writes.path} if self._writes else {}
        return {"PYTHONPATH": path, _LOG_VARIABLE: self._log, **writes}

    def _export(self, is_observed: bool) -> None:
        """Set what children inherit. `putenv` leaves `os.environ` as the program knows it."""
        path = os.environ.get("PYTHONPATH", "")
        for name, value in (self._variables(path) if is_observed else {"PYTHONPATH": path}).items():
            os.putenv(name, value)

    def _on_exec(self, arguments: "tuple[Any, ...]") -> None:
        file = arguments[0].co_filename
        if not file.startswith("<"):
            self._note(IMPORTED if _caller()[0] in _IMPORTERS else RUN, file)

    def _on_open(self, arguments: "tuple[Any, ...]") -> None:
        if isinstance(arguments[0], int):
            return
        file, (module, function) = os.fsdecode(arguments[0]), _caller()
        if module == __name__:
            return
        is_writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if file.endswith(_SUFFIXES) or (module, function) in _CONFIG_READERS:
            if is_writing:
                self._note(WRITTEN, file)
            elif module not in _NOT_READERS:
                self._note(OPENED, file)
        if self._writes and is_writing:
            self._writes.note(REPLACED if arguments[2] & os.O_TRUNC else APPENDED, file)
        elif self._writes:
            self._writes.note_read(file)

    def _on_rename(self, arguments: "tuple[Any, ...]") -> None:
        if (file := os.fsdecode(arguments[1])).endswith(_SUFFIXES):
            self._note(WRITTEN, file)
        if self._writes:
            self._writes.note(REPLACED, file)

    def _on_mkdir(self, arguments: "tuple[Any, ...]") -> None:
        if self._writes:
            self._writes.note(FOLDER, os.fsdecode(arguments[0]))

    def _on_popen(self, arguments: "tuple[Any, ...]") -> None:
        _, command, folder, env = arguments
        words = " ".join(map(os.fsdecode, command)).split(" ")
        is_observed = self._note_command(words, os.fsdecode(folder or ""))
        if env is None:
            self._export(is_observed)
        elif is_observed:
            env.update(self._variables(env.get("PYTHONPATH", "")))

    def _on_system(self, arguments: "tuple[Any, ...]") -> None:
        self._export(self._note_command(os.fsdecode(arguments[0]).split(" ")))

    def _note(self, event: str, file: str) -> None:
        """Append an entry to the log, unless the file is a library's, data, or logged already."""
        if "/site-packages/" in file or "/dist-packages/" in file:
            return
        path = os.path.abspath(file)
        if path.startswith(_LIBRARIES) or path in self._known or (event, path) in self._seen:
            return
        text, modified = b"", 0.0
        if event != WRITTEN:
            if not os.path.isfile(path) or (event == OPENED and self._is_in_data_set(path)):
                return
            status = os.stat(path)
            if status.st_size > MAX_CONFIG_BYTES and not path.endswith(SOURCES):
                return
            text, modified = _read(path), status.st_mtime
        self._seen.add((event, path))
        name = os.fsencode(_outside_link_tree(path))
        head = f"{event} {self._started} {modified} {len(name)} {len(text)}\n"
        _append(self._log, head.encode() + name + text)

    def _is_in_data_set(self, path: str) -> bool:
        """Count an opened file, and return True once too many with its suffix have been opened."""
        suffix = os.path.splitext(path)[1]
        self._opened[suffix] = self._opened.get(suffix, 0) + 1
        return self._opened[suffix] > _MAX_OPENED.get(suffix, _MAX_OPENED_OF_OTHERS)


def start_in_program() -> None:
    """Hide the observer's variables from this program, and start observing it."""
    inherited = os.environ.get("PYTHONPATH", "")
    path = inherited.replace(_IN_PLACE_OF_NOTHING, "").replace(_FOLDER + os.pathsep, "")
    if not path:
        os.environ.pop("PYTHONPATH", None)
    else:
        os.environ["PYTHONPATH"] = path
        # In a shell, `src:$PYTHONPATH` would have had an empty entry, which is the working folder.
        if _IN_PLACE_OF_NOTHING in inherited and os.getcwd() not in sys.path:
            sys.path.insert(sys.path.index(_FOLDER), os.getcwd())
    write_log = os.environ.pop(_WRITE_LOG_VARIABLE, "")
    if log := os.environ.pop(_LOG_VARIABLE, None):
        Observer(log, started=time.time(), write_log=write_log).listen()


def _caller() -> "tuple[object, str]":
    """Return the module and the function that caused the event. Only a handler may call it."""
    frame = sys._getframe(2).f_back
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) if frame else ("", "")


def _outside_link_tree(path: str) -> str:
    """Return the path that the user knows for a file that was reached through a link tree."""
    _, mark, rest = path.partition(LINK_TREE + os.sep)
    if not mark:
        return path
    plain, real = os.sep + rest, os.path.realpath(path)
    # A link that leads anywhere else is one of the trial's own folders.
    return plain if mark in real or real == os.path.realpath(plain) else real


def _names_output(flag: str) -> bool:
    """Return True if the file that follows this flag is one that the program writes."""
    return flag in ("-o", ">", ">>") or any(name in flag for name in OUTPUT_FLAGS)


def _is_script(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK) and _read(path, 2) == b"#!"


def _append(path: str, data: bytes) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(log, data)  # One write, since processes share the log.
    finally:
        os.close(log)


def _read(path: str, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""
