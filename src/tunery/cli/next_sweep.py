"""Writes the sweep that follows another, for `tunery explain --next`.

The record gives the settings that the sweep really ran with, flags included. It leaves out a few,
such as `callbacks`. Those are taken from the sweep's own file, if that can be found.
"""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec import structs

from tunery.analysis.explanation import Explanation
from tunery.display.text import printable
from tunery.formats.dialects import translate
from tunery.formats.document import read_document
from tunery.formats.export import without_secrets
from tunery.formats.native import COMMAND_KEYS, parse_sweep_file
from tunery.formats.yaml_writer import write_sweep
from tunery.model import layout
from tunery.model.errors import InputError
from tunery.model.secrets import MASK, Redactor, secrets_in
from tunery.model.spec import Algorithm, Keep, Recipe, RunOptions, Spec
from tunery.model.values import Json
from tunery.results.folder_source import FolderSource
from tunery.results.reproduction import directory_of
from tunery.runtime.plan import Plan
from tunery.schedulers.registry import SCHEDULERS
from tunery.searchers.registry import SEARCHERS
from tunery.space.literals import with_literals
from tunery.space.notation import describe_space
from tunery.space.parameters import Parameter
from tunery.space.space import Space
from tunery.storage.globs import list_files

_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
_LARGEST_FILE = 100_000
_MOST_FILES = 50
_PYTHON_OBJECT = re.compile(r"'[A-Za-z_][\w.]*:[A-Za-z_][\w.]*'")


class NextSweep:
    """The settings of the next sweep.

    Attributes:
        changes: A sentence on each difference from the earlier sweep.
        notes: What could not be carried over, and what the user must do about it.
        needs_python: True if no sweep file can name the target or the space's values.
    """

    def __init__(
        self, source: FolderSource, spec: Spec, explanation: Explanation, drawn: dict[str, bool]
    ) -> None:
        """Take the sweep's findings. `drawn` says of each drawn name whether its bounds vary."""
        self._spec, self._space = spec, explanation.next_space
        self._recipe = spec.target.recipe or Recipe()
        is_remote = "://" in source.location
        self._earlier = source.location if is_remote else str(source.folder)
        self._folder = Path.cwd() / layout.RUNS / "sweep" if is_remote else source.folder
        self._directory = directory_of(spec.target, self._folder)
        self._written: dict[str, Json] = {}
        if found := _find_file(self._folder, self._directory):
            self._written, self._directory = found
        self.changes = explanation.changes or [
            "The ranges are the same, since nothing clearly speaks for others."
        ]
        self.notes: list[str] = []
        self._leave_to_the_code(drawn)
        self._target = self._target_settings()
        self._has_objects = bool(
            spec.target.script and not self._written and _PYTHON_OBJECT.search(str(spec.space))
        )
        self.needs_python = not self._target or (self._has_objects and "function" in self._target)

    def _leave_to_the_code(self, drawn: dict[str, bool]) -> None:
        """Take the drawn parameters out of the space where declaring them would change the runs.

        A declared range overrides bounds that vary, and a command may pass on all that is declared.
        """
        passes_all = bool(re.search(r"\{args|\{trial\.config", str(self._recipe.command)))
        left: list[str] = []
        for name, varies in drawn.items():
            if (
                varies
                or passes_all
                or any(other in left for other in self._spec.space[name].get("when", ()))
            ):
                left.append(name)
        self._space = {name: entry for name, entry in self._space.items() if name not in left}
        if left:
            self.notes.append(
                f"The file leaves {', '.join(left)} to tn.suggest. Change those in the code."
            )

    def _target_settings(self) -> dict[str, Json]:
        recipe, written = self._recipe, self._written
        if recipe.function:
            return {"function": recipe.function}
        if not recipe.command:  # Format 1 may have no recipe.
            return {key: written[key] for key in ("function", *COMMAND_KEYS) if written.get(key)}
        known = written.get("env") or {}
        env = recipe.command.get("env", {}) | {n: known[n] for n in recipe.withheld if n in known}
        self.notes += [
            f"The value of {name} was not recorded. Set it in the environment."
            for name in recipe.withheld
            if name not in known
        ]
        others = {key: value for key, value in recipe.command.items() if key != "env"}
        return others | ({"env": env} if env else {})

    def text(self, name: str) -> str:
        """Return the sweep file. The new sweep's folder gets this name, if it is free."""
        names = (name if number == 1 else f"{name}-{number}" for number in count(1))
        folders = (self._folder.parent / each for each in names)
        literals = self._spec.literals if "function" in self._target else {}
        space = with_literals(describe_space(self._space), literals)
        settings = {
            **self._target,
            **({"space": space} if space else {}),
            **self._options(),
            "warm_start": self._earlier,
            # Absolute paths hold wherever the file is put.
            "directory": str(self._directory),
            "path": str(next(folder for folder in folders if not os.path.lexists(folder))),
        }
        shown, notes = without_secrets(settings, _secrets_of(self._target))
        self.notes += notes
        try:
            parsed = parse_sweep_file(settings, self._directory / layout.SWEEP_FILE, {})
            Plan(parsed.space, parsed.options, parsed.directory)
        except InputError as error:
            cause = Redactor(_secrets_of(self._target)).text(str(error))
            self.notes.append(f"Edit the file before you run it, because of this: {cause}")
        sentences = [
            f"This sweep follows the one in {self._earlier}, and starts from its best configs.",
            *self.changes,
            *self.notes,
        ]
        wrapper = textwrap.TextWrapper(98, break_long_words=False, break_on_hyphens=False)
        lines = (line for sentence in sentences for line in wrapper.wrap(printable(sentence)))
        return "".join(f"# {line}\n" for line in lines) + write_sweep(shown)

    def _options(self) -> dict[str, Json]:
        """Return the options that differ from their defaults."""
        spec, written = self._spec, self._written
        run = spec.run_options or RunOptions()
        goals: dict[str, list[str]] = {}
        for objective in spec.objectives:
            goals.setdefault(objective.goal, []).append(objective.metric)
        options = {
            **{goal: names if names[1:] else names[0] for goal, names in goals.items()},
            "constraints": list(spec.constraints) or None,
            "initial": self._baseline(),
            "score": None if spec.score == "last" else spec.score,
            "trials": spec.trials,
            "repeats": spec.repeats if spec.repeats > 1 else None,
            "max_steps": spec.max_steps_as_given,
            "min_steps": spec.min_steps,
            "budget": _given(spec.budget),
            "timeout": spec.timeout,
            "trial_timeout": spec.trial_timeout,
            "search": self._algorithm("search", spec.search),
            "scheduler": self._algorithm("scheduler", spec.scheduler),
            "stop": _given(spec.stop),
            # The same seed would repeat the earlier sweep's luck.
            "seed": spec.seed + 1 if written.get("seed") is not None else None,
            "trial_seed": spec.trial_seed,
            "workers": spec.workers,
            "resources": spec.resources or None,
            "retries": spec.retries or None,
            "abort_after": spec.abort_after if spec.abort_after != 5 else None,
            "keep": _keep(spec.keep),
            "confirm": _given(spec.confirm),
            "executor": self._executor(),
            "listen": run.listen or written.get("listen"),
            "reuse": run.reuse or written.get("reuse"),
            **{key: written.get(key) for key in ("storage", "callbacks", "quiet")},
        }
        copied = written.get("callbacks") or []
        if run.callbacks > len(copied if isinstance(copied, list) else [copied]):
            self.notes.append("The sweep had `callbacks` that were not recorded. Add them again.")
        elif spec.run_options is None and not written:  # Format 1 doesn't say.
            self.notes.append("The sweep's own file was not found. Add any `callbacks` again.")
        if run.has_stop_function:
            self.notes.append("A file can't name your `stop` function, so it is left out.")
        if spec.storage and not options["storage"]:
            options["storage"] = spec.storage.url
        return {key: value for key, value in options.items() if value is not None}

    def _executor(self) -> Json:
        """Return the executor. The sweep's file has any arguments that the record masks."""
        name, run, written = (
            self._spec.executor,
            self._spec.run_options,
            self._written.get("executor"),
        )
        given = written if isinstance(written, dict) else {"name": written}
        known = given if str(given.get("name")).lower() == name else {}
        if run is None:  # Format 1 has only the name.
            if not known and name != "local":
                self.notes.append(f"Add any arguments that the {name} executor had.")
            return written if known else None if name == "local" else name
        arguments = {
            key: known.get(key, value) if MASK in str(value) else value
            for key, value in run.executor.items()
        }
        if MASK in str(arguments):
            self.notes.append(
                f"{MASK} stands for a value in executor that was not recorded. Put it back."
            )
        return {"name": name, **arguments} if arguments else None if name == "local" else name

    def _baseline(self) -> list[Json] | None:
        if not self._spec.has_baseline:
            return None
        with suppress(InputError):
            space = Space(self._space, list_files=lambda glob: list_files(self._directory, glob))
            space.complete(self._spec.initial[0], [0.5] * space.dimensions)
            return [self._spec.initial[0]]
        self.notes.append("The baseline is left out, because it is no longer in the space.")
        return None

    def _algorithm(self, option: str, algorithm: Algorithm) -> Json:
        """Return a searcher or a scheduler as a file gives it, or None for the default."""
        if algorithm.is_own:
            self.notes.append(f"A file can't name your own `{option}`, so it has the default.")
        if algorithm.is_own or algorithm.automatic:
            return None
        # The file's form is shorter than the record's, and holds unless a flag overrode it.
        written = self._written.get(option)
        given = written if isinstance(written, dict) else {"name": written}
        recorded = {"name": algorithm.name, **algorithm.arguments}
        if given.get("name") == algorithm.name and all(
            recorded.get(key) == value
            for key, value in given.items()
            if isinstance(value, int | float)
        ):
            return written
        built = (SEARCHERS if option == "search" else SCHEDULERS).load(algorithm.name)
        arguments = {
            name: value
            for name, value in algorithm.arguments.items()
            if value is not None and value != getattr(built, name, None)
        }
        return {"name": algorithm.name, **arguments} if arguments else algorithm.name

    def python_lines(self) -> list[str]:
        """Return the arguments to give to `tn.run`, for a sweep that no file can describe."""
        lines = [
            "  No file was written, since none can name this sweep's code. Give these to tn.run,",
            "  with your other options and a new `path`:",
            "",
            "space={",
            *(f"    {name!r}: {_python(entry)}," for name, entry in self._space.items()),
            "},",
            *(f"initial={baseline!r}," for baseline in filter(None, [self._baseline()])),
            f"warm_start={self._earlier!r},",
        ]
        if self._has_objects:
            self.notes.append("Put each class or function back in place of its 'module:name'.")
        return lines


def _python(entry: object) -> str:
    if isinstance(entry, dict):
        return "{" + ", ".join(f"{name!r}: {_python(each)}" for name, each in entry.items()) + "}"
    if not isinstance(entry, Parameter):
        return repr(entry)
    inner = getattr(entry, "parameter", None)
    return "tn." + (repr(entry).replace(repr(inner), _python(inner), 1) if inner else repr(entry))


def _given(struct: Json) -> dict[str, Json] | None:
    """Return a struct's fields that are set, or None if none is."""
    fields = structs.asdict(struct) if struct else {}
    return {name: value for name, value in fields.items() if value is not None} or None


def _keep(keep: Keep) -> Json:
    if (keep.best, keep.size) == (Keep().best, None):
        return None
    best = "all" if keep.best is None else keep.best
    return {"best": best, "size": keep.size} if keep.size else best


def _secrets_of(target: Mapping[str, Json]) -> set[str]:
    words: list[str] = []
    for given in filter(None, (target.get("command"), target.get("on_resume"))):
        words += given.split() if isinstance(given, str) else map(str, given)
    return secrets_in({}, words)


def _find_file(folder: Path, directory: Path) -> tuple[dict[str, Json], Path] | None:
    """Return the data of a sweep file whose `path` is `folder`, and where its trials run."""
    for file in _candidates(folder, directory):
        with suppress(InputError, OSError):
            if file.stat().st_size <= _LARGEST_FILE:
                document = read_document(file)
                data = translated.data if (translated := translate(document, {})) else document.data
                parsed = parse_sweep_file(data, file, {}, needs_target=False)
                if os.path.realpath(parsed.options.path or "") == os.path.realpath(folder):
                    return data, parsed.directory
    return None


def _candidates(folder: Path, directory: Path) -> Iterator[Path]:
    yield folder / layout.SWEEP_FILE
    places = dict.fromkeys([folder.parent.parent, directory, Path.cwd()])
    files = [
        file for place in places for end in _SUFFIXES for file in sorted(place.glob(f"*{end}"))
    ]
    yield from sorted(files, key=lambda file: file.stem != folder.name)[:_MOST_FILES]
