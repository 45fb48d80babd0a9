"""Hashes the code that a function runs, by following what the function refers to.

Hashing the whole script won't do, because it also holds the call to `tn.run`, whose `trials` may be
raised. The second half of this file finds the statements that computed a script's variables.

Sweeps record the hash, so it must stay the same in later releases and under another Python.
"""

import ast
import dis
import functools
import inspect
import math
import sys
import textwrap
import traceback
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tunery.model.code import canonical_syntax, is_main_guard, parse_quietly
from tunery.targets.introspection import (
    NOT_CODE,
    Definition,
    attributes_of,
    canonical_body,
    closure_of,
    definitions_in,
    globals_of,
    instructions,
    is_standard,
    is_sweep_setting,
    is_user_defined,
    members_of,
    settings_among,
    settings_of,
)
from tunery.targets.prepared import without_project_dirs
from tunery.targets.sources import Sources, attributes_in
from tunery.worker.libraries import is_library

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
# Anything longer is data.
_MAX_ITEMS = 1000

Assignments = dict[str, list[ast.expr]]
"""The expressions that have set or changed each variable, by its name."""
# Methods that only print or log something, such as the number of trials, and change nothing.
_LOGGING_METHODS = frozenset({"debug", "info", "warning", "error", "log", "print", "write"})
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Fingerprint:
    """The hash of a callable and of all that it refers to.

    Importable modules that it meets are added to `sources`, and count by their files.
    """

    def __init__(self, target: object, sources: Sources, project_dirs: Sequence[str] = ()) -> None:
        self._sources = sources
        self._project_dirs = project_dirs
        self._hash, self._movable_hash = sha256(), sha256()
        self._seen: dict[int, object] = {}
        self._unimportable: set[ModuleType] = set()
        self._origins: list[object] = []
        """The functions and modules that the script computed its variables from."""
        self._arguments: list[Namespace] = []
        self._attributes: set[str] = set()
        """The names of the attributes that the code reads, of any object."""

        self.functions: list[FunctionType] = []
        """The functions whose code is in the hash."""
        self.modules: list[ModuleType] = []
        """The modules that were loaded from a path, and whose code is not in the hash."""

        self._visit(target)
        self.unimportable = set(self._unimportable)
        """Modules of the user's that a worker could not import, and so must get by value."""
        self._visit_origins()
        self._visit_arguments(sources.attributes | self._sources.attributes)
        self._feed(self._sources.fingerprint)

    def digest(self) -> bytes:
        return self._hash.digest()

    def movable_digest(self) -> bytes:
        """Return the digest with paths inside the project made relative."""
        return self._movable_hash.digest()

    def _feed(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())
        movable = (
            without_project_dirs(p, self._project_dirs) if type(p) is str else p for p in parts
        )
        self._movable_hash.update(ascii(tuple(movable)).encode())

    def _visit(self, obj: Any, with_values: bool = True) -> None:
        """Add an object to the hash. Without `with_values`, only the code in it counts."""
        if type(obj) in _SCALARS:
            if with_values:
                self._feed(obj)
        elif id(obj) not in self._seen or type(obj) in (tuple, frozenset, CodeType):
            self._seen[id(obj)] = obj
            for part in self._parts(obj):
                self._visit(part, with_values or isinstance(obj, FunctionType | type | CodeType))

    def _visit_origins(self) -> None:
        # This code has run already, so workers need not import what it does.
        self._sources = Sources(self._sources.import_path)
        while self._origins:
            self._visit(self._origins.pop(), with_values=False)

    def _visit_arguments(self, read_by_modules: set[str]) -> None:
        """Hash the parsed arguments that the code reads. The others are for `tn.run`."""
        for arguments in self._arguments:
            self._visit(settings_among(arguments, self._attributes | read_by_modules))

    def _parts(self, obj: Any) -> Iterator[object]:
        """Yield the objects that stand for `obj` in the hash."""
        if isinstance(obj, ModuleType):
            if not self._is_importable(obj) and obj in self._unimportable:
                self.modules.append(obj)
        elif isinstance(obj, Namespace):
            self._arguments.append(obj)
            yield from _user_code_in(obj)
        elif isinstance(obj, FunctionType | type):
            yield from self._definition(obj)
        elif isinstance(obj, CodeType):
            yield from _operations(obj)
        elif (wrapped := _wrapped_by(obj)) is not None:
            yield from wrapped
        elif type(obj) in (list, tuple, dict) and len(obj) <= _MAX_ITEMS:
            yield from obj.items() if isinstance(obj, dict) else obj
        elif type(obj) in (set, frozenset) and len(obj) <= _MAX_ITEMS:
            yield from sorted((item for item in obj if type(item) in _SCALARS), key=repr)
            yield from _user_code_in(obj)
        else:
            yield type(obj)
            yield from _contents(obj)

    def _definition(self, obj: FunctionType | type) -> Iterator[object]:
        """Yield the parts of a function or class. An importable one counts by its name."""
        yield obj.__qualname__
        module = sys.modules.get(obj.__module__)
        is_named = "<" not in obj.__qualname__ or _is_from_library(obj)
        if module and is_named and self._is_importable(module):
            return
        if isinstance(obj, type):
            yield obj.__bases__
            yield from members_of(obj)
            return
        yield from closure_of(obj).values()
        if is_standard(obj):
            return
        yield tuple(inspect.getargs(obj.__code__))
        yield from (
            canonical_body(obj.__code__) or obj.__code__,
            obj.__defaults__,
            obj.__kwdefaults__,
        )
        self.functions.append(obj)
        self._visit_globals(obj)
        self._visit_imports(obj)
        self._attributes |= attributes_of(obj)

    def _visit_globals(self, function: FunctionType) -> None:
        assignments = assignments_in(function.__globals__)
        for name, value in sorted(globals_of(function).items()):
            if name in assignments:
                # Where a script computes a value, from the environment say, the code counts.
                self._visit_derivation(name, assignments, function.__globals__)
            if name not in NOT_CODE:
                self._visit(value, with_values=name not in assignments)

    def _visit_derivation(
        self, name: str, assignments: Assignments, variables: dict[str, object]
    ) -> None:
        """Hash the top-level expressions that computed the variable `name`."""
        steps, origins = derivation(
            name, assignments, is_given=lambda name: isinstance(variables.get(name), Namespace)
        )
        self._feed(*map(canonical_syntax, steps))
        self._attributes.update(*map(attributes_in, steps))
        # Skip plain variables: a loop may have left any value in one.
        values = map(variables.get, origins)
        self._origins += (v for v in values if callable(v) or isinstance(v, ModuleType | Namespace))

    def _visit_imports(self, function: FunctionType) -> None:
        """Add the modules that a function imports, or reaches as attributes of packages."""
        variables = globals_of(function) | closure_of(function)
        imported, reached, has_used_environment = "", None, False
        for instruction in instructions(function.__code__):
            kind, name = instruction.opname, instruction.argval
            has_used_environment |= instruction.opcode in dis.hasname and name == "environ"
            if kind == "IMPORT_NAME" and (imported := name):
                self._sources.add_module(imported)
                self._sources.sets_environment_first |= has_used_environment
            elif kind == "IMPORT_FROM" and imported:
                self._sources.add_module(f"{imported}.{name}")
            elif kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                reached = variables.get(name)
            elif kind in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(reached, ModuleType):
                reached = vars(reached).get(name)
                if isinstance(reached, ModuleType):
                    self._visit(reached)

    def _is_importable(self, module: ModuleType) -> bool:
        """Return True if a worker can import the module, and add it to the sources if so."""
        name, file = module.__name__, getattr(module, "__file__", None)
        if name == "__main__":
            return False
        if file and file.endswith(".py") and not is_library(file):
            found = self._sources.locate(name)
            if found is None or found.resolve() != Path(file).resolve():
                self._unimportable.add(module)
                return False
        self._sources.add_module(name)
        return True


def _operations(code: CodeType) -> Iterator[object]:
    """Yield the bytecode of code that has no source. It differs between versions of Python.

    Constants count by value and not by index, because a docstring is a constant that nothing loads.
    """
    for instruction in dis.get_instructions(code):
        yield instruction.opname
        if instruction.opcode in dis.hasconst:
            yield code.co_consts[instruction.arg or 0]
        else:
            yield instruction.argval if instruction.opcode in dis.hasname else instruction.arg


def _contents(obj: object) -> list[object]:
    """Return the parts of an instance: a library object's settings, or else its attributes."""
    if not hasattr(obj, "__dict__"):
        return [*_user_code_in(obj)]
    if _is_from_library(type(obj)):
        return [settings_of(obj), *_user_code_in(obj)]
    return [vars(obj)]


def _user_code_in(data: object) -> list[Definition]:
    """Return the user's definitions inside data, such as a layer. The data doesn't count."""
    found = definitions_in(data)
    definitions = [obj for obj in found if isinstance(obj, ModuleType) or not _is_from_library(obj)]
    return sorted(definitions, key=lambda obj: obj.__name__)


def _wrapped_by(obj: object) -> tuple[object, ...] | None:
    """Return what a wrapper such as a partial or a method holds, or None for other objects."""
    if isinstance(obj, functools.partial):
        return obj.func, obj.args, obj.keywords
    if isinstance(obj, Enum):
        return type(obj), obj.name, obj.value
    if isinstance(obj, MethodType):
        return obj.__func__, obj.__self__
    if isinstance(obj, property):
        return obj.fget, obj.fset
    if isinstance(obj, functools.cached_property):
        return (obj.func,)
    if isinstance(obj, staticmethod | classmethod):
        return (obj.__func__,)
    if callable(obj) and (wrapped := getattr(obj, "__dict__", {}).get("__wrapped__")):
        return type(obj), wrapped
    return None


def _is_from_library(obj: FunctionType | type) -> bool:
    module = sys.modules.get(obj.__module__)
    file = getattr(module, "__file__", None)
    if isinstance(obj, FunctionType) and obj.__closure__:
        return False  # A decorator's wrapper, which holds the user's function.
    return is_library(file) if file else obj.__module__ in sys.builtin_module_names


class _Change(NamedTuple):
    """A statement that assigns to a variable, or calls a method on it."""

    name: str
    code: ast.expr
    line: int
    """The change may have happened once the script is past this line."""
    is_call: bool = False


def assignments_in(variables: Mapping[str, Any]) -> Assignments:
    """Return what a script's top level has so far assigned to each name, or called on it."""
    found: Assignments = defaultdict(list)
    if file := variables.get("__file__"):  # A notebook has none.
        reached = _line_reached(variables)
        with suppress(OSError):
            for change in _changes_in_source(Path(file).read_bytes()):
                # A call on a name that was never assigned is a module's, such as `tn.run`.
                if change.line < reached and (change.name in found or not change.is_call):
                    found[change.name].append(change.code)
    return dict(found)


def influences_in(variables: Mapping[str, Any]) -> Assignments:
    """Return what else at a script's top level has affected each variable.

    That is the conditions and loops around its assignments, and the calls of the user's functions
    that change it. A statement that is still running holds the call to `tn.run`, and is left out.
    """
    found: Assignments = defaultdict(list)
    reached = _line_reached(variables)

    def visit(node: ast.AST) -> None:
        if isinstance(node, _DEFINITIONS) or getattr(node, "lineno", 0) >= reached:
            return
        if isinstance(node, ast.stmt) and (node.end_lineno or 0) < reached:
            for name in _changed_by_call(node, variables):
                found[name].append(node.value)  # type: ignore[attr-defined]
            if heads := _heads_of(node):
                for name in dict.fromkeys(_changed_within(node, variables)):
                    found[name] += heads
        for child in ast.iter_child_nodes(node):
            visit(child)

    with suppress(OSError):
        if file := variables.get("__file__"):
            visit(parse_quietly(Path(file).read_bytes()) or ast.Pass())
    return dict(found)


def _heads_of(node: ast.stmt) -> list[ast.expr]:
    """Return the expressions that decide whether, how often or on what a block runs."""
    match node:
        case ast.If() | ast.While() if not is_main_guard(node):
            return [node.test]
        case ast.For():
            return [node.iter]
        case ast.With():
            return [item.context_expr for item in node.items]
        case ast.Match():
            return [node.subject]
    return []


def _changed_within(block: ast.stmt, variables: Mapping[str, Any]) -> Iterator[str]:
    """Yield the variables that the statements in a block change."""
    for change in _changes_in(block, loop=None):
        if not (change.is_call and isinstance(variables.get(change.name), ModuleType)):
            yield change.name
    for node in ast.walk(block):
        yield from _changed_by_call(node, variables)


def _changed_by_call(node: ast.AST, variables: Mapping[str, Any]) -> list[str]:
    """Return the variables that a statement changes by calling a function of the user's."""
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return []
    first, *rest = ast.unparse(call.func).split(".")
    function = variables.get(first)
    for name in rest:
        function = vars(function).get(name) if isinstance(function, ModuleType) else None
    if not (isinstance(function, FunctionType) and is_user_defined(function)):
        return []
    changed = _changed_by_function(function, set())
    arguments = dict(zip(function.__code__.co_varnames, call.args, strict=False))
    arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    names = [name for key in arguments if key in changed for name in _changed_by(arguments[key])]
    if function.__globals__ is variables:
        names += sorted(changed.intersection(variables).difference(function.__code__.co_varnames))
    return [name for name in names if not isinstance(variables.get(name), ModuleType)]


def _changed_by_function(function: FunctionType, seen: set[FunctionType]) -> set[str]:
    """Return the names that a function changes, and the globals that its callees change."""
    seen.add(function)
    changed: set[str] = set()
    with suppress(OSError):
        tree = parse_quietly(textwrap.dedent(inspect.getsource(function)))
        for statement in getattr(tree.body[0], "body", ()) if tree else ():
            changed |= {change.name for change in _changes_in(statement, loop=None)}
    for other in globals_of(function).values():
        is_sibling = isinstance(other, FunctionType) and other.__globals__ is function.__globals__
        if isinstance(other, FunctionType) and is_sibling and other not in seen:
            changed |= _changed_by_function(other, seen).difference(other.__code__.co_varnames)
    return changed


def derivation(
    name: str, assignments: Assignments, is_given: Callable[[str], bool]
) -> tuple[list[ast.expr], list[str]]:
    """Return the expressions that lead to a name's value, and the names that they start from.

    The search does not go past a name for which `is_given` returns True.
    """
    names, steps, origins = [name], [], []
    for current in names:
        if current not in assignments or is_given(current):
            origins.append(current)
            continue
        for step in assignments[current]:
            steps.append(step)
            names += [other for other in names_in(step) if other not in names]
    return steps, origins


def names_in(code: ast.expr) -> list[str]:
    """Return the variables that an expression reads, without a comprehension's own."""
    nodes = [node for node in ast.walk(code) if isinstance(node, ast.Name)]
    bound = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    return list(dict.fromkeys(node.id for node in nodes if node.id not in bound))


def _line_reached(variables: Mapping[str, Any]) -> float:
    """Return the line that the script's top level is running, or infinity if it has ended.

    What follows the call to `tn.run`, such as a last fit with the best config, has not run.
    """
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is variables and frame.f_code.co_name == "<module>":
            return line
    return math.inf


@functools.lru_cache(maxsize=8)
def _changes_in_source(source: bytes) -> list[_Change]:
    return list(_changes_in(parse_quietly(source) or ast.Pass(), loop=None))


def _changes_in(node: ast.AST, loop: int | None) -> Iterator[_Change]:
    """Yield the changes in a node. `loop` is the first line of the outermost loop around it."""
    match node:
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign() if node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _changed_by(target):
                    yield _Change(name, node.value, loop or node.end_lineno or node.lineno)
        case ast.Expr(ast.Call(ast.Attribute(owner, method)) as call):
            if method not in _LOGGING_METHODS and not _declares_sweep_option(call):
                for name in _changed_by(owner):
                    yield _Change(name, call, loop or node.end_lineno or node.lineno, is_call=True)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            pass
        case _:
            if isinstance(node, ast.For | ast.While):
                loop = loop or node.lineno
            for child in ast.iter_child_nodes(node):
                yield from _changes_in(child, loop)


def _declares_sweep_option(call: ast.Call) -> bool:
    """Return True if a call names a flag such as `--trials`, as `add_argument` would."""
    flags = (arg.value for arg in call.args if isinstance(arg, ast.Constant))
    return any(str(flag).startswith("--") and is_sweep_setting(str(flag)[2:]) for flag in flags)


def _changed_by(target: ast.expr) -> Iterator[str]:
    """Yield the variables that an assignment to `target` changes."""
    match target:
        case ast.Name(id=name):
            yield name
        case ast.Subscript(value=whole) | ast.Attribute(value=whole) | ast.Starred(value=whole):
            yield from _changed_by(whole)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _changed_by(part)
