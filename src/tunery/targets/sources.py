"""Finds the user's Python files that a target imports, by reading them and running none.

The files go into the code hash and are pinned in workers. Their libraries are preloaded.
"""

import ast
import functools
import importlib.util
import sys
from collections import deque
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from tunery.model.code import canonical_syntax, is_main_guard, parse_quietly
from tunery.worker.libraries import is_library

# A large library that is installed from a checkout looks like the user's own code.
_MAX_FILES = 400
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Sources:
    """A growing set of the user's files, with all the files that they import."""

    def __init__(self, import_path: Sequence[str]) -> None:
        self.import_path = list(import_path)
        self.files: dict[str, bytes] = {}
        self.libraries: dict[str, None] = {}
        """The library modules that those files import, in order."""
        self.sets_environment_first = False
        """True if code sets an environment variable before an import, which forbids preloading."""
        self.calls_report = False
        self.imports_tunery = False
        self.attributes: set[str] = set()
        """The names of the attributes that the files read."""
        self._fingerprints: list[bytes] = []
        self._unread: deque[tuple[Path, str]] = deque()

    @property
    def fingerprint(self) -> bytes:
        """The files' hashes. Comments, docstrings, layout and paths don't count."""
        return b"".join(sorted(self._fingerprints))

    def add_file(self, file: Path, is_script: bool = False, package: str = "") -> None:
        """Add a file and what it imports. Code under a main guard counts only if `is_script`."""
        self._read(file, package, is_root=True, is_script=is_script)
        self._follow()

    def add_module(self, name: str) -> None:
        """Add a module by name: the user's with what it imports, or a library to preload."""
        self._note_import(name, preload=True)
        self._follow()

    def locate(self, name: str) -> Path | None:
        """Return the user's file that importing `name` would run last, or None."""
        found = list(self._files_of(name))
        return found[-1][0] if found and name in (found[-1][1], _module_of(*found[-1])) else None

    def _follow(self) -> None:
        while self._unread and len(self.files) < _MAX_FILES:
            self._read(*self._unread.popleft())

    def _read(
        self, file: Path, package: str, is_root: bool = False, is_script: bool = False
    ) -> None:
        if str(file) in self.files:
            return
        try:
            source = self.files[str(file)] = file.read_bytes()
        except OSError:
            return
        scan = _scan(source, package, is_script)
        self._fingerprints.append(scan.fingerprint)
        for name, is_at_top in scan.imports:
            self._note_import(name, preload=is_root or is_at_top)
        self.sets_environment_first |= scan.sets_environment_first
        self.calls_report |= scan.calls_report
        self.attributes |= scan.attributes

    def _note_import(self, name: str, preload: bool) -> None:
        """Queue the user's files for a module. With `preload`, record it if it is a library."""
        self.imports_tunery |= name.partition(".")[0] == "tunery"
        if user_files := list(self._files_of(name)):
            self._unread.extend(user_files)
        elif preload and (top := self._find_top(name)) and not _is_user_module(top):
            self.libraries[name] = None

    def _files_of(self, name: str) -> Iterator[tuple[Path, str]]:
        """Yield the user's files on the way to module `name`, each with its package."""
        spec, (package, *rest) = self._find_top(name), name.split(".")
        if spec is None or not _is_user_module(spec):
            return
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin), package if folders else ""
        for part in rest:
            files = (folder / f"{part}.py" for folder in folders)
            if module := next(filter(Path.is_file, files), None):
                yield module, package
                return
            package, folders = f"{package}.{part}", [folder / part for folder in folders]
            if init := next(filter(Path.is_file, (f / "__init__.py" for f in folders)), None):
                yield init, package

    def _find_top(self, name: str) -> ModuleSpec | None:
        """Return the spec of the top-level package of `name`, without importing it."""
        top = name.partition(".")[0]
        if top not in sys.builtin_module_names and (
            spec := PathFinder.find_spec(top, self.import_path)
        ):
            return spec
        # Built-in modules, and projects that are installed through an import hook.
        for finder in sys.meta_path:
            with suppress(ImportError, ValueError):
                if finder is not PathFinder and (spec := finder.find_spec(top, None)):
                    return spec
        return None


class _Scan(NamedTuple):
    """What reading one file has found."""

    fingerprint: bytes
    imports: Sequence[tuple[str, bool]] = ()
    """Each module's name, and whether it is imported at the top level."""
    sets_environment_first: bool = False
    calls_report: bool = False
    attributes: Set[str] = frozenset()


@functools.lru_cache(maxsize=_MAX_FILES)
def _scan(source: bytes, package: str, is_script: bool) -> _Scan:
    if (tree := parse_quietly(source)) is None:
        return _Scan(sha256(source).digest())
    if not is_script:
        tree.body = [node for node in tree.body if not is_main_guard(node)]
    imports, sets_environment_first = [], False
    for scope in [tree, *(node for node in ast.walk(tree) if isinstance(node, _SCOPES))]:
        has_set_environment = False
        for node in sorted(_nodes_run_by(scope), key=lambda node: getattr(node, "lineno", 0)):
            has_set_environment |= _sets_environment(node)
            for name in _imported_by(node, package):
                sets_environment_first |= has_set_environment
                imports.append((name, scope is tree))
    fingerprint = sha256(canonical_syntax(tree).encode()).digest()
    findings = (sets_environment_first, _calls_report(tree), attributes_in(tree))
    return _Scan(fingerprint, imports, *findings)


def attributes_in(code: ast.AST) -> set[str]:
    """Return the names of all attributes in the code."""
    return {node.attr for node in ast.walk(code) if isinstance(node, ast.Attribute)}


def _module_of(file: Path, package: str) -> str:
    return f"{package}.{file.stem}".removeprefix(".")


def _is_user_module(spec: ModuleSpec) -> bool:
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(location and not is_library(location) for location in locations)


def _nodes_run_by(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run when `scope` does, without function bodies or typing imports."""
    for node in ast.iter_child_nodes(scope):
        is_for_typing = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
        if not isinstance(node, _SCOPES) and not is_for_typing:
            yield node
            yield from _nodes_run_by(node)


def _imported_by(node: ast.AST, package: str) -> list[str]:
    """Return the modules that a node may import. Any name after `from ... import` may be one."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        with suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return [base, *(f"{base}.{alias.name}" for alias in node.names if alias.name != "*")]
    return []


def _sets_environment(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node.value).endswith("environ")
    writers = ("environ.setdefault", "environ.update", "load_dotenv")
    return isinstance(node, ast.Expr) and ast.unparse(node).partition("(")[0].endswith(writers)


def _calls_report(tree: ast.Module) -> bool:
    """Return True if the module calls `tn.report`, under any name."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {f"{a.asname or a.name}.report" for a in node.names if a.name == "tunery"}
        elif isinstance(node, ast.ImportFrom) and node.module == "tunery":
            names |= {alias.asname or alias.name for alias in node.names if alias.name == "report"}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return bool(names) and any(ast.unparse(call.func) in names for call in calls)
