"""Rebuilds a sweep's function or command from its record, for `tunery confirm`.

The target is prepared in the form that the sweep was given, so that its code gets the same hashes
and an edit is noticed as on any resume.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from tunery.command.command import Command
from tunery.model.code import SETTING, VARIABLE
from tunery.model.errors import InputError
from tunery.model.options import Options
from tunery.model.secrets import MASK
from tunery.model.spec import Recipe, Spec
from tunery.results.reproduction import directory_of, placed_in
from tunery.runtime.main_scripts import MainScript
from tunery.space.space import Space
from tunery.targets.preparation import prepare_target
from tunery.targets.prepared import PreparedTarget


def run_it_again(cause: str) -> InputError:
    """Return the error for a sweep that only its own call or file can confirm."""
    return InputError(
        f"this sweep can't be confirmed from its folder alone, since {cause}. Make the same call "
        "again with `confirm=True` and this `path`, or add `--confirm` to its `tunery run`."
    )


def variable(name: str, environment: Mapping[str, str]) -> str:
    """Return the value of a variable that the record leaves out, or raise `InputError`."""
    if name not in environment:
        raise InputError(
            f"the value of {name} in the sweep's `env` was not recorded, since it may be a secret. "
            f"Set {name} in the environment, or add `--confirm` to the sweep's `tunery run`."
        )
    return environment[name]


class RecordedTarget:
    """The target of the sweep in `folder`. `directory` is where its trials run."""

    def __init__(self, spec: Spec, folder: Path) -> None:
        self._target = target = spec.target
        if target.recipe is None:
            raise run_it_again(
                "the record has no way to call its target, as with a lambda, a notebook's function "
                "or a space that holds classes or other objects"
            )
        if target.recipe.directory is None:
            raise run_it_again("the record doesn't say where its trials ran")
        self.directory = directory_of(target, folder)
        if not self.directory.is_dir():
            raise run_it_again(f"its trials ran in {self.directory}, which is gone")
        self._recipe = placed_in(self.directory, target.recipe, target.directory)

    def prepared(self, space: Space, options: Options) -> PreparedTarget:
        """Take on the directory and the search paths that the sweep had, and prepare its target."""
        os.chdir(self.directory)
        for name, paths in self._recipe.search_paths.items():
            present = os.environ.get(name, "").split(os.pathsep)
            os.environ[name] = os.pathsep.join(filter(None, dict.fromkeys([*paths, *present])))
        sys.path[:0] = self._recipe.search_paths.get("PYTHONPATH", ())
        target = _command_of(self._recipe) if self._recipe.command else self._function()
        prepared = prepare_target(target, space, options, self.directory)
        for part in self._target.parts.keys() - prepared.parts.keys():
            kind, _, name = part.partition(":")
            if kind in (VARIABLE, SETTING) and not self._target.home:
                raise run_it_again(f"its script sets `{name}` only when it runs as a program")
        return replace(prepared, recipe=self._recipe)

    def _function(self) -> object:
        """Return the function's reference, or the function itself if the sweep was given that."""
        reference = self._recipe.function or ""
        if self._target.home:
            return reference
        file, _, name = reference.rpartition(":")
        module = self._target.name.partition(":")[0]
        if file.endswith(".py"):
            sys.path.insert(0, str((self.directory / file).parent))
        elif module == "__main__":
            raise run_it_again("it was started with `python -m`")
        try:
            script = MainScript(self.directory / file) if module == "__main__" else None
            values = vars(script.load() if script else import_module(module))
            function, changed = values[name], script and script.changed_by_main_block(name, values)
        except (Exception, SystemExit) as error:
            raise run_it_again(f"loading {reference} raised {error!r}") from None
        if changed:
            raise run_it_again(
                f"its script's main block may change `{changed}`, which {name} reads"
            )
        return function


def _command_of(recipe: Recipe) -> Command:
    settings = dict(recipe.command or {})
    if MASK in str(settings):
        raise run_it_again("its command holds a secret, which was not recorded")
    env = settings.get("env", {}) | {name: variable(name, os.environ) for name in recipe.withheld}
    settings["env"] = {name: env[name] for name in recipe.variables or env}
    return Command(**settings)
