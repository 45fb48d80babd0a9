"""Hashes each variable that a script's or a notebook's function reads.

A variable counts by its value. But a script may compute one that differs in every run, such as a
time stamp. So what a script assigns counts by the code that assigns it, and by its value only if
that comes from the command line, the environment or a config file.
"""

import ast
import os
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tunery.model.code import VARIABLE, short_hash
from tunery.model.syntax import spelled
from tunery.targets.assignments import assignments_in, derivation, influences_in, names_in
from tunery.targets.fingerprint import Fingerprint
from tunery.targets.members import NOT_CODE
from tunery.targets.references import closure_of, globals_of, is_own, keys_read, words_of
from tunery.targets.sources import Sources
from tunery.targets.values import Description, entries_of, is_data, is_option

# Each of these is matched against the names and strings in the code that computes a variable.
_GIVEN = re.compile(r"argv|environ|getenv|input|parse_(known_)?args|from_cli")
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


def variable_parts(
    target: object, fingerprint: Fingerprint, sources: Sources, homes: Sequence[str]
) -> dict[str, str]:
    """Returns the hash of each variable that the target and the functions in its hash read."""
    functions = list(filter(is_own, fingerprint.functions))
    mentioned = sources.attributes.union(*map(words_of, functions))
    scripts: dict[int, TopLevel] = {}
    found: dict[str, list[object]] = defaultdict(list)
    for function in functions:
        if (script := scripts.get(id(function.__globals__))) is None:
            script = TopLevel(function.__globals__, sources.import_path, homes, mentioned)
            scripts[id(function.__globals__)] = script
        for name in sorted(globals_of(function).keys() - NOT_CODE):
            found[name].append(script.describe(name, keys_read(function, name)))
        for name, value in closure_of(function).items():
            found[name].append(Description(homes, mentioned).of(value, name))
    # The other defaults are in the function's own hash.
    defaults = [
        _definitions_among([*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()])
        for each in functions
    ]
    parts = {"arguments": _hash(Description(homes, mentioned).of([target, defaults]))}
    for module in fingerprint.modules:
        parts[f"loaded module:{module.__name__}"] = _module_hash(module, sources.import_path)
    return parts | {f"{VARIABLE}:{name}": _hash(each) for name, each in found.items()}


class TopLevel:
    """The top level of a script, a notebook, or a module that workers get by value."""

    def __init__(
        self,
        variables: dict[str, Any],
        import_path: list[str],
        homes: Sequence[str],
        mentioned: Set[str],
    ) -> None:
        self._variables = variables
        self._import_path = import_path
        self._homes = homes
        self._mentioned = mentioned
        self._assigned = assignments_in(variables)
        self._influences = influences_in(variables)
        self._steps = {
            name: self._assigned.get(name, []) + self._influences.get(name, [])
            for name in (*self._assigned, *self._influences)
        }

    def describe(self, name: str, keys: Keys) -> object:
        value = self._variables[name]
        if name not in self._steps:
            is_notebook = "__file__" not in self._variables
            return Description(self._homes, self._mentioned, is_notebook).of(value, name)
        steps, names = self._derivation(name)
        values = [self._variables.get(each) for each in names]
        influences = [step for each in names for step in self._influences.get(each, ())]
        called = (self._variables.get(each) for step in influences for each in names_in(step))
        code = (
            [spelled(step) for step in (steps if influences else ())],
            [self._digest(each) for each in called if is_own(each)],
            Description(self._homes, set()).of(_definitions_among(values)),
        )
        words = set().union(*map(words_in, steps))
        imported = sorted(words) if words & {"import_module", "__import__"} else []
        modules = (sys.modules[word] for word in imported if is_own(sys.modules.get(word)))
        hashes = [_module_hash(module, self._import_path) for module in modules]
        described, is_whole = self._value(name, keys)
        return code, hashes, described, None if is_whole else list(self._inputs(steps, names))

    def _digest(self, function: object) -> bytes:
        return Fingerprint(function, Sources(self._import_path), self._homes).movable_digest()

    def _derivation(self, name: str) -> tuple[list[ast.expr], list[str]]:
        """Returns the expressions that lead to a variable, and all the variables in them."""
        steps, _ = derivation(name, self._steps, self._is_arguments)
        return steps, list(dict.fromkeys([name, *(n for step in steps for n in names_in(step))]))

    def _is_arguments(self, name: str) -> bool:
        return isinstance(self._variables.get(name), Namespace)

    def _value(self, name: str, keys: Keys) -> tuple[object, bool]:
        """Describes as much of a value as counts, and says whether that is all of it."""
        value = self._variables.get(name)
        entries = entries_of(value)
        if not self._is_arguments(name):
            names = self._derivation(name)[1]
            words = self.words_behind(names)
            is_config = _has(_CONFIG, words)
            is_given = _has(_GIVEN, words) or any(map(self._is_arguments, names))
            is_read = _has(_FILE, words) and not isinstance(value, list | set)
            has_data = any(is_data(self._variables.get(each)) for each in names)
            if not (is_config or is_given or is_read) or has_data:
                return None, False
            if may_vary(words):
                if entries is None or not is_config:
                    return None, False
                # An entry that the code doesn't name has come from the config file.
                keys = {key for key in (entries if keys is None else keys) if key not in words}
        description = Description(self._homes, {*self._mentioned, *map(str, keys or ())})
        if keys is not None and entries is not None and not is_own(type(value)):
            with suppress(Exception):
                value = {key: entries[key] for key in keys if key in entries and key != "path"}
        return description.of(value, name), description.is_whole

    def _inputs(self, steps: list[ast.expr], names: list[str]) -> Iterator[object]:
        """Describes what a value was computed from, where the value itself doesn't count."""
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
        given = (_keys_in(steps, "environ") or set()) | _getenv_keys(steps)
        chosen = {str(key) for key in given if not _VARYING.fullmatch(str(key))}
        yield Description(self._homes, chosen).of({key: os.environ.get(key) for key in chosen})

    def _items(self, items: list[Any], keys: Set[object]) -> object:
        places = sorted(k for k in keys if isinstance(k, int) and k < len(items))
        return Description(self._homes, set()).of([items[place] for place in places])

    def words_behind(self, names: list[str]) -> set[str]:
        """Returns the names and strings in the code that computes these variables."""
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
                    own = (m for m in modules if isinstance(m, ModuleType) and is_own(m))
                    unread += [(vars(module), word) for module in own for word in found]
            if is_own(value := variables.get(name)):
                for function in vars(value).values() if isinstance(value, type) else [value]:
                    if isinstance(
                        function := getattr(function, "__func__", function), FunctionType
                    ):
                        words |= (found := words_of(function))
                        unread += [(function.__globals__, word) for word in found]
        return words


def may_vary(words: Set[str]) -> bool:
    """Says whether code with these words reads data, or gives another value in each run."""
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
    return [
        value
        for value in values
        if isinstance(value, ModuleType)
        or (callable(value) and hasattr(value, "__name__") and not is_own(value))
    ]


def words_in(code: ast.expr) -> set[str]:
    fields = ("id", "attr", "arg", "value")
    found = (getattr(node, field, None) for node in ast.walk(code) for field in fields)
    return {word for word in found if isinstance(word, str)}


def _keys_in(steps: list[ast.expr], name: str) -> set[object] | None:
    """Returns the constant keys and attributes that are read of `name`, if there are any."""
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
