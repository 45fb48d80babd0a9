"""Hashes the variables that a function reads, so that a changed setting counts as changed code.

`variable_parts` covers the script's variables, and `setting_parts` those of the user's modules.
Data is left out, and so are values that differ in each run, such as the time.
"""

import ast
import functools
import math
import os
import re
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import takewhile
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tunery.model.code import SETTING, VARIABLE, canonical_syntax, parse_quietly, short_hash
from tunery.model.secrets import Redactor, is_secret, secrets_in
from tunery.targets.code_hash import (
    Fingerprint,
    assignments_in,
    derivation,
    influences_in,
    names_in,
)
from tunery.targets.introspection import (
    NOT_CODE,
    closure_of,
    globals_of,
    is_sweep_setting,
    is_user_defined,
    keys_read,
    settings_of,
    words_of,
)
from tunery.targets.prepared import calling_script, without_project_dirs
from tunery.targets.serialization import ScriptChanges, VariableUse, user_modules
from tunery.targets.sources import Sources

_NUMBERS = (bool, int, float, complex, Decimal, Fraction)
_SHOWN_BY_REPR = (range, slice, timedelta, itemgetter, attrgetter, methodcaller)
_CONFIG_LIBRARIES = ("omegaconf", "configparser", "ml_collections")
_OPTIONS = frozenset(
    {"workers", "timeout", "budget", "space", "sweep", "executor", "resources", "keep", "quiet"}
    | {"on_change", "fresh", "retry_failed"}
)
# Anything larger is data.
_MAX_ITEMS, _MAX_OBJECTS, _MAX_ARRAY_ITEMS, _MAX_DEPTH = 1000, 10_000, 16, 12

# Each of these is matched against the names and strings in the code that computes a variable.
_USER_INPUT = re.compile(r"argv|environ|getenv|input|parse_(known_)?args|from_cli")
_CONFIG = re.compile(r"yaml|YAML|toml\w*|OmegaConf|ConfigParser|dotenv\w*|.*\.(ya?ml|toml|ini|cfg)")
_FILE = re.compile(r"open|read_text")
_DATA = re.compile(
    r"read_(csv|parquet|table|excel|json)|loadtxt|genfromtxt|load_dataset|csv|pickle|readlines"
    r"|listdir|r?glob|iterdir|.*\.(csv|tsv|jsonl|np[yz]|pkl|pt)|.*(data|label|vocab).*\.\w{3,4}"
)
_VARYING = re.compile(
    r"time|time_ns|strftime|perf_counter|monotonic|now|utcnow|today|uuid\d?|tempfile|mkdtemp|secrets"
    r"|u?random|rand(int|n|range)|default_rng|getpid|gethostname|getuser|cpu_count|sched_getaffinity"
    r"|is_available|device_count|check_output|(SLURM|PBS|LSB|TUNERY|CUDA|MASTER|OMP)_\w+"
    r"|\w*(JOB_?ID|JOB_NAME|HOSTNAME|RANK|_PORT|LOG_?LEVEL)|USER"
)
Keys = Set[object] | None
"""The entries of a variable that are read. None is all of them."""
_UNTOUCHED = "untouched"
"""A second hash, so that a variable which the script leaves alone in both runs never differs."""


def variable_parts(
    target: object, fingerprint: Fingerprint, sources: Sources, project_dirs: Sequence[str]
) -> dict[str, str]:
    """Return the hash of each variable that the target and the functions in its hash read."""
    functions = list(filter(is_user_defined, fingerprint.functions))
    mentioned = sources.attributes.union(*map(words_of, functions))
    scripts: dict[int, TopLevel] = {}
    found: dict[str, list[object]] = defaultdict(list)
    for function in functions:
        if (script := scripts.get(id(function.__globals__))) is None:
            script = TopLevel(function.__globals__, sources.import_path, project_dirs, mentioned)
            scripts[id(function.__globals__)] = script
        for name in sorted(globals_of(function).keys() - NOT_CODE):
            found[name].append(script.describe(name, keys_read(function, name)))
        for name, value in closure_of(function).items():
            found[name].append(ValueDescriber(project_dirs, mentioned).of(value, name))
    # The other defaults are in the function's own hash.
    defaults = [
        _definitions_among([*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()])
        for fn in functions
    ]
    parts = {"arguments": _hash(ValueDescriber(project_dirs, mentioned).of([target, defaults]))}
    for module in fingerprint.modules:
        parts[f"loaded module:{module.__name__}"] = _module_hash(module, sources.import_path)
    return parts | {f"{VARIABLE}:{name}": _hash(described) for name, described in found.items()}


def setting_parts(target: object, sources: Sources, project_dirs: Sequence[str]) -> dict[str, str]:
    """Return a hash for each variable of the user's modules that the target imports.

    Variables that the script leaves alone are included, because a later run may set them.
    """
    loaded = user_modules()
    modules = {name: module for name, module in loaded.items() if module.__file__ in sources.files}
    if not modules:
        return {}
    touched = {path: use for path, _, use in ScriptChanges(target, loaded).variables()}
    script = _Script(sources, project_dirs) if touched else None
    parts = {}
    for module in modules.values():
        for path, value in _variables_of(module):
            use = touched.get(path)
            if script and use and may_vary(script.words_behind(module, path[-1], use)):
                continue
            described = ValueDescriber(project_dirs, sources.attributes).of(value, path[-1])
            if described is not None or value is None or path in touched:
                found = short_hash(ascii(described).encode())
                name = f"{SETTING}:{'.'.join(path)}"
                parts[name] = found if path in touched else f"{found} {_UNTOUCHED}"
    return parts


class ValueDescriber:
    """Describes a value as plain data that is the same in every process."""

    def __init__(
        self, project_dirs: Sequence[str], mentioned: Set[str], arrays: bool = False
    ) -> None:
        """Create a describer for one value.

        `mentioned` holds the names and strings in the code that reads the value.
        With `arrays`, a short array of round numbers counts, as one that was typed in.
        """
        self._arrays = arrays
        self.is_whole = True
        """False once a part of the value has been left out, or is a library's object."""
        self._project_dirs = project_dirs
        self._mentioned = mentioned
        self._hide = Redactor(secrets_in(os.environ)).known
        self._ancestors: list[int] = []
        self._count = 0

    def of(self, value: Any, name: object = "") -> object:
        """Describe the value of the variable, attribute or key `name`. None means left out."""
        if value is None or isinstance(value, _NUMBERS):
            return str(value)
        if isinstance(value, str | PurePath):
            text = self._hide(without_project_dirs(str(value), self._project_dirs))
            return None if os.path.isabs(text) or is_secret(str(name)) else [text]
        self._count += 1
        is_too_much = self._count > _MAX_OBJECTS or len(self._ancestors) > _MAX_DEPTH
        if is_too_much or id(value) in self._ancestors:
            self.is_whole = False
            return None
        self._ancestors.append(id(value))
        try:
            return self._of_object(value)
        except Exception:  # A proxy may raise when it is merely looked at.
            self.is_whole = False
            return None
        finally:
            self._ancestors.pop()

    def _of_object(self, value: Any) -> object:
        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, _SHOWN_BY_REPR) or kind.__name__.lower().endswith("dtype"):
            return str(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, functools.partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return value.__name__, self.of(value.__self__)
        if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
            return self._of_definition(value)
        if (entries := entries_of(value)) is not None and len(entries) <= _MAX_ITEMS:
            return self._of_entries(entries, is_arguments=isinstance(value, Namespace))
        return self._of_other(value, library)

    def _of_other(self, value: Any, library: str) -> object:
        if isinstance(value, list | tuple | deque | set | frozenset) or library == "omegaconf":
            if len(value) <= _MAX_ITEMS:
                items = [self.of(item) for item in value]
                return sorted(items, key=ascii) if isinstance(value, Set) else items
        elif library in ("numpy", "torch") and hasattr(value, "tolist"):
            if value.shape == () or (self._arrays and _looks_typed(value)):
                return self.of(value.tolist())
        elif hasattr(value, "__dict__") and not is_data(value):
            self.is_whole = False
            # A PyTorch module keeps its layers apart from its settings.
            return type(value).__name__, self.of([settings_of(value), vars(value).get("_modules")])
        self.is_whole = False
        return None

    def _of_definition(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return _public(value.__name__)
        module = getattr(value, "__module__", None)
        if is_user_defined(value):
            return module, value.__name__
        # Some versions of NumPy give their functions no module.
        module = type(value).__module__ if type(value).__name__ == "ufunc" else module
        return _public(str(module)), value.__name__

    def _of_entries(self, entries: Mapping[Any, Any], is_arguments: bool) -> object:
        """Describe a mapping. Of parsed arguments, only those that the code reads count."""
        keys = [key for key in entries if key in self._mentioned or not is_option(key)]
        if is_arguments:
            reads_all = not self._mentioned.isdisjoint(("vars", "__dict__"))
            keys = [k for k in keys if (reads_all or k in self._mentioned) and not is_option(k)]
        return sorted(((self.of(key), self.of(entries[key], key)) for key in keys), key=ascii)


class TopLevel:
    """The top level of a script, a notebook, or a module that workers get by value."""

    def __init__(
        self,
        variables: dict[str, Any],
        import_path: list[str],
        project_dirs: Sequence[str],
        mentioned: Set[str],
    ) -> None:
        self._variables = variables
        self._import_path = import_path
        self._project_dirs = project_dirs
        self._mentioned = mentioned
        self._assigned = assignments_in(variables)
        self._influences = influences_in(variables)
        self._steps = {
            name: self._assigned.get(name, []) + self._influences.get(name, [])
            for name in (*self._assigned, *self._influences)
        }

    def describe(self, name: str, keys: Keys) -> object:
        """Describe a variable by the code that computed it, and by as much value as counts."""
        value = self._variables[name]
        if name not in self._steps:
            is_notebook = "__file__" not in self._variables
            return ValueDescriber(self._project_dirs, self._mentioned, is_notebook).of(value, name)
        steps, names = self._derivation(name)
        values = [self._variables.get(other) for other in names]
        influences = [step for other in names for step in self._influences.get(other, ())]
        called = (self._variables.get(other) for step in influences for other in names_in(step))
        code = (
            [canonical_syntax(step) for step in (steps if influences else ())],
            [self._digest(other) for other in called if is_user_defined(other)],
            ValueDescriber(self._project_dirs, set()).of(_definitions_among(values)),
        )
        words = set().union(*map(words_in, steps))
        imported = sorted(words) if words & {"import_module", "__import__"} else []
        modules = (sys.modules[word] for word in imported if is_user_defined(sys.modules.get(word)))
        hashes = [_module_hash(module, self._import_path) for module in modules]
        described, is_whole = self._value(name, keys)
        return code, hashes, described, None if is_whole else list(self._inputs(steps, names))

    def _digest(self, function: object) -> bytes:
        return Fingerprint(
            function, Sources(self._import_path), self._project_dirs
        ).movable_digest()

    def _derivation(self, name: str) -> tuple[list[ast.expr], list[str]]:
        """Return the expressions that lead to a variable, and all the variables in them."""
        steps, _ = derivation(name, self._steps, self._is_arguments)
        return steps, list(dict.fromkeys([name, *(n for step in steps for n in names_in(step))]))

    def _is_arguments(self, name: str) -> bool:
        return isinstance(self._variables.get(name), Namespace)

    def _value(self, name: str, keys: Keys) -> tuple[object, bool]:
        """Describe as much of a value as counts. The bool is True if that is all of it."""
        value = self._variables.get(name)
        entries = entries_of(value)
        if not self._is_arguments(name):
            names = self._derivation(name)[1]
            words = self.words_behind(names)
            is_config = _has(_CONFIG, words)
            is_input = _has(_USER_INPUT, words) or any(map(self._is_arguments, names))
            is_read = _has(_FILE, words) and not isinstance(value, list | set)
            has_data = any(is_data(self._variables.get(other)) for other in names)
            if not (is_config or is_input or is_read) or has_data:
                return None, False
            if may_vary(words):
                if entries is None or not is_config:
                    return None, False
                # An entry that the code doesn't name has come from the config file.
                keys = {key for key in (entries if keys is None else keys) if key not in words}
        description = ValueDescriber(self._project_dirs, {*self._mentioned, *map(str, keys or ())})
        if keys is not None and entries is not None and not is_user_defined(type(value)):
            with suppress(Exception):
                value = {key: entries[key] for key in keys if key in entries and key != "path"}
        return description.of(value, name), description.is_whole

    def _inputs(self, steps: list[ast.expr], names: list[str]) -> Iterator[object]:
        """Describe what a value was computed from, where the value itself doesn't count."""
        for name in names[1:]:
            value = self._variables.get(name)
            if name in self._steps and not (is_option(name) or _definitions_among([value])):
                if (keys := _keys_in(steps, name)) is not None:
                    keys = {key for key in keys if not is_option(key)}
                if not isinstance(value, list) or keys is None:
                    yield self._value(name, keys)[0]
                elif self._value(name, None)[0] is not None:
                    yield self._items(value, keys)
        yield self._items(sys.argv, (_keys_in(steps, "argv") or set()) - {0})
        env_keys = (_keys_in(steps, "environ") or set()) | _getenv_keys(steps)
        chosen = {str(key) for key in env_keys if not _VARYING.fullmatch(str(key))}
        yield ValueDescriber(self._project_dirs, chosen).of(
            {key: os.environ.get(key) for key in chosen}
        )

    def _items(self, items: list[Any], keys: Set[object]) -> object:
        """Describe the items of a list at the indexes among `keys`."""
        indexes = sorted(k for k in keys if isinstance(k, int) and k < len(items))
        return ValueDescriber(self._project_dirs, set()).of([items[index] for index in indexes])

    def words_behind(self, names: list[str]) -> set[str]:
        """Return the names and strings in the code that computes these variables."""
        words: set[str] = set()
        unread: list[tuple[dict[str, Any], str]] = [(self._variables, name) for name in names]
        seen = set()
        for variables, name in unread:
            if (id(variables), name) in seen:
                continue
            seen.add((id(variables), name))
            if variables is self._variables and not self._is_arguments(name):
                for step in self._steps.get(name, ()):
                    words |= (found := words_in(step))
                    unread += [(variables, word) for word in found]
                    modules = (variables.get(word) for word in found)
                    user_defined = (
                        m for m in modules if isinstance(m, ModuleType) and is_user_defined(m)
                    )
                    unread += [(vars(module), word) for module in user_defined for word in found]
            if is_user_defined(value := variables.get(name)):
                for function in vars(value).values() if isinstance(value, type) else [value]:
                    if isinstance(
                        function := getattr(function, "__func__", function), FunctionType
                    ):
                        words |= (found := words_of(function))
                        unread += [(function.__globals__, word) for word in found]
        return words


class _Script:
    """The statements of the calling script, for finding how it set a module's variable."""

    def __init__(self, sources: Sources, project_dirs: Sequence[str]) -> None:
        self._import_path, self._project_dirs = sources.import_path, project_dirs
        self._top_levels: dict[ModuleType, TopLevel] = {}
        self._statements: list[tuple[set[str], set[str]]] = []
        """The words of what each statement changes, and all of its words."""
        tree = None
        with suppress(OSError):
            tree = parse_quietly(Path(calling_script() or "").read_bytes())
        for node in ast.walk(tree) if tree else ():
            match node:
                case ast.Assign(targets, value):
                    self._add(targets, value)
                case ast.AugAssign(target, _, value) | ast.For(target, value):
                    self._add([target], value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._add([target], value)
                case ast.Expr(ast.Call(ast.Name("setattr"), [owner, *rest]) as call):
                    self._add([owner, *rest[:1]], call)
                case ast.Expr(ast.Call(function) as call):
                    self._add([function], call)

    def words_behind(self, module: ModuleType, name: str, use: VariableUse) -> set[str]:
        """Return the names and strings in the code that may have set a module's variable."""
        functions = (value for value in vars(module).values() if isinstance(value, FunctionType))
        setters = [function.__name__ for function in functions if name in words_of(function)]
        names, words = [name, *setters], set()
        for current in names:
            for changed, all_words in self._statements:
                if current in changed:
                    words |= all_words
                    names += all_words - changed - {*names, *sys.modules}
        called = [*(words & {*setters}), *([] if use is VariableUse.ASSIGNED else [name])]
        return words | self._words(sys.modules["__main__"], names) | self._words(module, called)

    def _add(self, targets: list[ast.expr], value: ast.expr) -> None:
        self._statements.append((set().union(*map(words_in, targets)), words_in(value)))

    def _words(self, module: ModuleType, names: list[str]) -> set[str]:
        if module not in self._top_levels:
            self._top_levels[module] = TopLevel(
                vars(module), self._import_path, self._project_dirs, set()
            )
        return self._top_levels[module].words_behind(names)


def entries_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the entries of a dict or a config, or the attributes of the user's own object.

    Return None for any other value.
    """
    kind = type(value)
    is_config = kind.__module__.partition(".")[0] in _CONFIG_LIBRARIES and hasattr(kind, "keys")
    if is_config and hasattr(kind, "items_ex"):
        # OmegaConf's interpolations stay as they were written, since some give the time.
        return dict(value.items_ex(resolve=False))
    if isinstance(value, dict) or is_config:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if is_user_defined(kind) and not isinstance(value, list | tuple | set):
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        # What begins with an underscore is mostly a base class's own state.
        attributes = slots | getattr(value, "__dict__", {})
        return {k: v for k, v in attributes.items() if k[0] != "_" or k == "_modules"}
    return None


def is_data(value: object) -> bool:
    """Return True for an array or a long collection, which is data and not a setting."""
    is_long = isinstance(value, list | tuple | dict | set) and len(value) > _MAX_ITEMS
    return is_long or hasattr(type(value), "__array__")


def is_option(name: object) -> bool:
    """Return True if a name looks like that of an option of `tn.run`."""
    return isinstance(name, str) and (is_sweep_setting(name.lower()) or name.lower() in _OPTIONS)


def _looks_typed(array: Any) -> bool:
    """Return True for a short array of round numbers, which was probably typed in."""
    if not 0 < math.prod(array.shape) <= _MAX_ARRAY_ITEMS:
        return False
    return all(math.isclose(x, round(x, 3), rel_tol=1e-7) for x in array.reshape(-1).tolist())


def _public(module: str) -> str:
    """Return a module's name without its private parts, which libraries rename freely."""
    first, *rest = module.split(".")
    return ".".join([first.lstrip("_"), *takewhile(lambda part: part[:1] != "_", rest)])


def may_vary(words: Set[str]) -> bool:
    """Return True if code with these words reads data, or gives another value in each run."""
    return _has(_VARYING, words) or _has(_DATA, words)


def _hash(description: object) -> str:
    return short_hash(ascii(description).encode())


def _module_hash(module: ModuleType, import_path: list[str]) -> str:
    sources = Sources(import_path)
    if module.__name__ != "__main__" and (file := getattr(module, "__file__", None)):
        sources.add_file(Path(file))
    return short_hash(sources.fingerprint)


def _has(pattern: re.Pattern[str], words: Set[str]) -> bool:
    return any(map(pattern.fullmatch, words))


def _definitions_among(values: Iterable[object]) -> list[object]:
    """Return the modules, and the functions and classes of libraries, among the values."""
    return [
        value
        for value in values
        if isinstance(value, ModuleType)
        or (callable(value) and hasattr(value, "__name__") and not is_user_defined(value))
    ]


def words_in(code: ast.expr) -> set[str]:
    """Return the names and strings in an expression."""
    fields = ("id", "attr", "arg", "value")
    found = (getattr(node, field, None) for node in ast.walk(code) for field in fields)
    return {word for word in found if isinstance(word, str)}


def _keys_in(steps: list[ast.expr], name: str) -> set[object] | None:
    """Return the constant keys and attributes that are read of `name`, or None if none are."""
    keys: set[object] = set()
    for node in (node for step in steps for node in ast.walk(step)):
        match node:
            case ast.Subscript(owner, ast.Constant(key)):
                pass
            case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(key), *_]):
                pass
            case ast.Attribute(owner, key) if key not in dir(dict):
                pass
            case _:
                continue
        if name in (getattr(owner, "id", None), getattr(owner, "attr", None)):
            keys.add(key)
    return keys or None


def _getenv_keys(steps: list[ast.expr]) -> set[object]:
    calls = (node for step in steps for node in ast.walk(step) if isinstance(node, ast.Call))
    firsts = (c.args[0] for c in calls if c.args and ast.unparse(c.func).endswith("getenv"))
    return {first.value for first in firsts if isinstance(first, ast.Constant)}


def _variables_of(module: ModuleType) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yield the public variables of a module and of its classes, each with its path."""
    module_name = module.__name__
    owners: list[tuple[tuple[str, ...], dict[str, object]]] = [((module_name,), vars(module))]
    for path, variables in owners:
        for name, value in list(variables.items()):
            if name.startswith("_") or is_option(name) or isinstance(value, ModuleType):
                continue
            if not (isinstance(value, type | FunctionType) and value.__name__ == name):
                yield (*path, name), value
            elif isinstance(value, type) and value.__module__ == module_name and len(path) == 1:
                owners.append(((module_name, name), dict(vars(value))))
