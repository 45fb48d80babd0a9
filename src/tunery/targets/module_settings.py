"""Hashes the settings that a script or a notebook has made in the modules that trials import."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType

from tunery.model.code import SETTING, short_hash
from tunery.model.syntax import parse_quietly
from tunery.targets.prepared import calling_script
from tunery.targets.references import words_of
from tunery.targets.script_changes import ScriptChanges, Use, own_modules
from tunery.targets.sources import Sources
from tunery.targets.values import Description, is_option
from tunery.targets.variables import TopLevel, may_vary, words_in

_UNTOUCHED = "untouched"
"""A second hash, so that a variable which the script leaves alone in both runs never differs."""


def setting_parts(target: object, sources: Sources, homes: Sequence[str]) -> dict[str, str]:
    """Returns a hash for each variable of those modules, since a later script may set any."""
    loaded = own_modules()
    modules = {name: each for name, each in loaded.items() if each.__file__ in sources.files}
    if not modules:
        return {}
    touched = {path: use for path, _, use in ScriptChanges(target, loaded).variables()}
    script = _Script(sources, homes) if touched else None
    parts = {}
    for module in modules.values():
        for path, value in _variables_of(module):
            use = touched.get(path)
            if script and use and may_vary(script.words_behind(module, path[-1], use)):
                continue
            described = Description(homes, sources.attributes).of(value, path[-1])
            if described is not None or value is None or path in touched:
                found = short_hash(ascii(described).encode())
                name = f"{SETTING}:{'.'.join(path)}"
                parts[name] = found if path in touched else f"{found} {_UNTOUCHED}"
    return parts


def _variables_of(module: ModuleType) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yields the public variables of a module and of its classes."""
    home = module.__name__
    owners: list[tuple[tuple[str, ...], dict[str, object]]] = [((home,), vars(module))]
    for path, variables in owners:
        for name, value in list(variables.items()):
            if name.startswith("_") or is_option(name) or isinstance(value, ModuleType):
                continue
            if not (isinstance(value, type | FunctionType) and value.__name__ == name):
                yield (*path, name), value
            elif isinstance(value, type) and value.__module__ == home and len(path) == 1:
                owners.append(((home, name), dict(vars(value))))


class _Script:
    def __init__(self, sources: Sources, homes: Sequence[str]) -> None:
        self._import_path, self._homes = sources.import_path, homes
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

    def words_behind(self, module: ModuleType, name: str, use: Use) -> set[str]:
        """Returns the names and strings in the code that may have set a module's variable."""
        functions = (each for each in vars(module).values() if isinstance(each, FunctionType))
        setters = [each.__name__ for each in functions if name in words_of(each)]
        names, words = [name, *setters], set()
        for each in names:
            for changed, all_words in self._statements:
                if each in changed:
                    words |= all_words
                    names += all_words - changed - {*names, *sys.modules}
        called = [*(words & {*setters}), *([] if use is Use.ASSIGNED else [name])]
        return words | self._words(sys.modules["__main__"], names) | self._words(module, called)

    def _add(self, targets: list[ast.expr], value: ast.expr) -> None:
        self._statements.append((set().union(*map(words_in, targets)), words_in(value)))

    def _words(self, module: ModuleType, names: list[str]) -> set[str]:
        if module not in self._top_levels:
            self._top_levels[module] = TopLevel(vars(module), self._import_path, self._homes, set())
        return self._top_levels[module].words_behind(names)
