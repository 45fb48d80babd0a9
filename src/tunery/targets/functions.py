"""Prepares a function as a target: a callable, `file.py:name` or `package.module:name`."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tunery.model.choices import is_literal
from tunery.model.code import short_hash
from tunery.model.errors import InputError, nearest
from tunery.model.spec import Recipe
from tunery.targets.code_hash import Fingerprint
from tunery.targets.prepared import (
    PreparedTarget,
    function_recipe,
    own_import_path,
    project_dirs_of,
)
from tunery.targets.serialization import serialize_function
from tunery.targets.sources import Sources
from tunery.targets.variable_hashes import setting_parts, variable_parts
from tunery.worker.function import FunctionRunner
from tunery.worker.loading import FunctionReference
from tunery.worker.observer.starting import ObservedRunner

_KEY = ("function",)


def prepare_function(
    target: object, objects: Mapping[str, object], directory: Path
) -> PreparedTarget:
    """Hash a function's code, and make it ready to run in `directory`.

    `objects` are the space's values that JSON can't hold, such as tuples and classes.
    """
    recipe = Recipe(target) if isinstance(target, str) else function_recipe(target, directory)
    if isinstance(target, str):
        target = reference = parse_reference(target, directory)
        home = Path(reference.file).parent if reference.file else directory
        import_path = list(dict.fromkeys([str(home), *own_import_path()]))
        sources = Sources(import_path)
        _add_reference(reference, sources)
        name = f"{reference.module}:{reference.name}"
        if reference.file:
            target = replace(reference, file=os.path.relpath(reference.file, directory))
    elif callable(target):
        home, import_path = None, own_import_path()
        sources = Sources(import_path)
        name = _name_of(target)
    else:
        raise InputError(
            f"the target is a {type(target).__name__}. Give a function, 'file.py:name', "
            "'package.module:name' or a tn.Command."
        )
    project_dirs = project_dirs_of(directory)
    fingerprint = Fingerprint(
        None if isinstance(target, FunctionReference) else target, sources, project_dirs
    )
    code = short_hash(fingerprint.digest(), sources.fingerprint)
    # The second hash stays the same when the project is moved, and with it the paths in variables.
    parts = {"function": f"{code} {short_hash(fingerprint.movable_digest(), sources.fingerprint)}"}
    if not isinstance(target, FunctionReference):
        parts |= variable_parts(target, fingerprint, sources, project_dirs)
    parts |= setting_parts(target, sources, project_dirs)
    pinned = tuple(os.path.relpath(file, directory) for file in sources.files)
    # The choices are not hashed: adding one is an edit to the space, not to the code.
    by_value = fingerprint.unimportable | Fingerprint(dict(objects), sources).unimportable
    return PreparedTarget(
        name=name,
        key=_KEY if home else (),
        code=lambda: code,
        parts=parts,
        runner=lambda scratch: ObservedRunner(
            FunctionRunner(serialize_function(target, objects, by_value, scratch)), pinned
        ),
        import_path=import_path,
        directory=directory,
        home=home,
        sources=sources.files,
        libraries=None if sources.sets_environment_first else list(sources.libraries),
        can_reuse=True,
        # A command line can give a tuple as a value, but not a class or a function.
        recipe=recipe if all(map(is_literal, objects.values())) else None,
    )


def parse_reference(text: str, directory: Path) -> FunctionReference:
    """Parse `file.py:name` or `package.module:name`. A file is relative to `directory`."""
    module, _, name = text.rpartition(":")
    is_file = module.endswith(".py")
    if not _is_dotted(name) or not (is_file or _is_dotted(module)):
        raise InputError(
            f"{text!r} doesn't name a function. Write 'file.py:name' or 'package.module:name'. "
            "To run a program, use `command` in a file or tn.Command in Python.",
            _KEY,
        )
    if not is_file:
        return FunctionReference(module, name)
    file = os.path.abspath(directory / os.path.expanduser(module))
    return FunctionReference(Path(file).stem.replace(".", "_"), name, file)


def missing_file(file: Path) -> str:
    """Return the message for a file that doesn't exist, with a similar name if there is one."""
    neighbours = os.listdir(file.parent) if file.parent.is_dir() else []
    match = nearest(file.name, neighbours)
    fix = f"Did you mean {match}?" if match else "Check the path."
    return f"there is no file {file.name} in {file.parent}. {fix}"


def _add_reference(reference: FunctionReference, sources: Sources) -> None:
    if reference.file is None:
        sources.add_module(reference.module)
    elif os.path.isfile(reference.file):
        sources.add_file(Path(reference.file))
    else:
        raise InputError(missing_file(Path(reference.file)), _KEY)


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _name_of(target: object) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"
