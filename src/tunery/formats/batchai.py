"""Azure Batch AI's sweeps: its parameter files, and the `ParameterSweep` of `tunery.batchai`.

A token is a name such as PARAM_LR, which marks where a parameter's value goes in a job.
`batchai_parameters.py` has the kinds of parameter.
"""

import copy
import inspect
import random
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any, Self

from tunery.command.braces import as_text
from tunery.command.command import Command
from tunery.command.shell import Hole, UnsafeHoleError, script_place, split_at_holes
from tunery.command.words import HOLE
from tunery.formats.batchai_parameters import (
    DictParameter,
    DiscreteParameter,
    FileParameter,
    NumericParameter,
    ParameterSpec,
    Substitution,
    Tokens,
    keyword,
)
from tunery.formats.translation import Translation, is_grid, refuse_near_miss
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.mounts import ROOT
from tunery.model.seeds import uniform_point
from tunery.model.user_values import whole_number
from tunery.model.values import Config, Json, copied
from tunery.space.grid import Grid
from tunery.space.notation import describe_space
from tunery.space.parameters import Group
from tunery.space.space import Space

IS_YAML_1_1 = False

# A parameter's keys are its class's arguments, in camel case.
_KINDS: dict[str, type[ParameterSpec]] = {
    "NumParam": NumericParameter,
    "DiscreteParam": DiscreteParameter,
    "DictParam": DictParameter,
    "FileParam": FileParameter,
}
_EXAMPLE = '{"paramType": "DiscreteParam", "parameterName": "LR", "values": [0.1, 0.01]}'

Jobs = tuple[list[Any], list[dict[str, Any]]]

# Fields by their names in lower case and without underscores, since each SDK has its own style.
_ENVIRONMENT = "environmentvariables"
_SHELL_LINES = ("command", "commandline", "commandlineargs")
# A deep copy shares these with the template.
_SHARED = (type, ModuleType, FunctionType, Enum, Logger)


def recognises(data: Mapping[str, Json]) -> bool:
    """Return whether `data` looks like a Batch AI parameter file."""
    return any(
        str(key).lower() == "params" and (isinstance(value, list) or len(data) == 1)
        for key, value in data.items()
    )


def translate(data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
    """Translate a Batch AI parameter file. See `Dialect.translate`."""
    translation = Translation()
    specs, tokens = read_specs(data, translation)
    root = _spellings(data)["params"]
    with under(root):
        space = native_space(specs, is_grid(flags.get("search", "grid")))
    if "function" not in flags:
        try:
            settings = tokens.native_settings(flags)
        except InputError as error:
            error.key = (f"--{error.key[0]}",)
            raise
        translation.data |= settings
        translation.taken |= settings.keys()
    translation.put("space", describe_space(space), (root,))
    translation.put("search", "grid", ())
    for place, spec in enumerate(specs):
        translation.origins["space", spec.parameter_name] = (root, place)
    return translation


def native_space(specs: Sequence[ParameterSpec], grid: bool) -> Group:
    """Convert the parameters to a native space, for a grid or for random sampling."""
    space: Group = {}
    for place, spec in enumerate(specs):
        with under(place):
            space[spec.parameter_name] = spec._native(grid)
    return space


def read_specs(data: Json, translation: Translation) -> tuple[list[ParameterSpec], Tokens]:
    """Parse a file's parameters, and return them with their tokens. `translation` gets warnings."""
    if not isinstance(data, Mapping) or (root := _spellings(data).get("params")) is None:
        raise InputError(f'there is no "params". Write {{"params": [{_EXAMPLE}]}}.')
    _warn_of_others(data, ["params"], (), translation)
    if not isinstance(entries := data[root], list) or not entries:
        raise InputError(f"must be a list of one or more parameters, such as {_EXAMPLE}.", (root,))
    specs = []
    for place, entry in enumerate(entries):
        with under(root, place):
            specs.append(_spec(entry, (root, place), translation))
    try:
        return specs, Tokens(specs)
    except InputError as error:
        place = int(error.key[0])
        error.key = (root, place, _spellings(entries[place])["parametername"])
        raise


def _spec(entry: Json, key: Key, translation: Translation) -> ParameterSpec:
    """Parse one item of `params`."""
    if not isinstance(entry, Mapping):
        raise InputError(f"a parameter must be an object, such as {_EXAMPLE}.")
    written = _spellings(entry)
    if "paramtype" not in written:
        raise InputError(f"paramType is missing. Add one of: {', '.join(_KINDS)}.")
    name = keyword(written["paramtype"], entry[written["paramtype"]], tuple(_KINDS))
    arguments = inspect.signature(_KINDS[name]).parameters
    _warn_of_others(entry, ["paramType", *map(_camel, arguments)], key, translation)
    given = {argument: entry.get(written.get(_normalized(argument))) for argument in arguments}
    for argument, declared in arguments.items():
        is_required = declared.default is declared.empty and argument != "storage_account_key"
        if is_required and given[argument] is None:
            raise InputError(f"a {name} needs {_camel(argument)}. Add it, or check its spelling.")
    with _keyed_as(written):
        return _KINDS[name](**given)  # type: ignore[arg-type]


@contextmanager
def _keyed_as(written: Mapping[str, str]) -> Iterator[None]:
    """Make an `InputError` from the block name the file's key, and not the Python argument."""
    try:
        yield
    except InputError as error:
        if error.key:
            argument = str(error.key[0])
            error.key = (written.get(_normalized(argument), _camel(argument)), *error.key[1:])
        raise


def _spellings(entry: Mapping[str, Json]) -> dict[str, str]:
    """Map each key, in lower case and without underscores, to its spelling in the file."""
    written: dict[str, str] = {}
    for key in entry:
        if (first := written.setdefault(_normalized(str(key)), key)) != key:
            raise InputError(f"it is given twice, also as {first!r}. Remove one.", (key,))
    return written


def _warn_of_others(
    entry: Mapping[str, Json], known: Sequence[str], key: Key, translation: Translation
) -> None:
    """Warn of each unknown key, and refuse one that looks like a typo for a missing key."""
    given = {_normalized(str(name)) for name in entry}
    absent = [name for name in known if _normalized(name) not in given]
    for name in map(str, entry):
        if _normalized(name) not in map(_normalized, known):
            refuse_near_miss(name, absent, ())
            translation.warn(f"{unknown('key', name, known)} It is ignored.", (*key, name))


def _normalized(key: str) -> str:
    return key.replace("_", "").lower()


def _camel(argument: str) -> str:
    first, *rest = argument.split("_")
    return first + "".join(map(str.capitalize, rest))


class ParameterSweep:
    """A set of Batch AI parameters. It fills in job templates, or serves as the space of `tn.run`.

    In a template, `sweep.LR` or `sweep["LR"]` stands for the value of the parameter `LR`.
    `sweep.NET["width"]` stands for one member of a `DictParameter`.

    Args:
        param_specs: One or more parameters, such as a `NumericParameter`.

    Example:
        ```python
        from tunery.batchai import DiscreteParameter, ParameterSweep

        sweep = ParameterSweep([DiscreteParameter("LR", [0.1, 0.01])])
        jobs, params = sweep.generate_jobs({"command": f"python train.py --lr {sweep.LR}"})
        assert jobs[0] == {"command": "python train.py --lr 0.1"}
        assert params[0] == {"PARAM_LR": 0.1}
        ```
    """

    def __init__(self, param_specs: Iterable[ParameterSpec]) -> None:
        specs = list(param_specs) if isinstance(param_specs, Iterable) else []
        with under("param_specs"):
            if not specs or not all(isinstance(spec, ParameterSpec) for spec in specs):
                raise InputError(
                    "must be a list of one or more parameters, such as "
                    "[DiscreteParameter('LR', [0.1, 0.01])]. For a parsed file, use from_json."
                )
            self._tokens = Tokens(specs)
        self.param_specs = specs

    @classmethod
    def from_json(cls, parsed: Mapping[str, Any]) -> Self:
        """Return the sweep that a Batch AI parameter file describes.

        Args:
            parsed: The file's content, as `json.load` returns it.
        """
        notes = Translation()
        specs, _ = read_specs(parsed, notes)
        for warning in notes.warnings:
            warnings.warn(str(warning), stacklevel=2)
        return cls(specs)

    def __contains__(self, name: object) -> bool:
        return any(spec.parameter_name == name for spec in self.param_specs)

    def __getitem__(self, name: str) -> Substitution:
        names = [spec.parameter_name for spec in vars(self).get("param_specs", ())]
        if name not in names:
            raise KeyError(unknown("parameter", str(name), names))
        return Substitution(name)

    def __getattr__(self, name: str) -> Substitution:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def generate_jobs(self, template: Any) -> Jobs:
        """Make one job for each point of the grid.

        Args:
            template: A job with placeholders, made of dicts, lists, dataclasses or plain objects.

        Returns:
            Two lists, `(jobs, params)`. Each job is a filled-in copy of the template. Each entry of
            `params` maps the tokens, such as `PARAM_LR`, to that job's values.
        """
        return self._jobs(template, Grid(Space(self._space(grid=True))))

    def generate_jobs_random_search(
        self, template: Any, num_jobs: int, seed: int | None = None
    ) -> Jobs:
        """Make jobs with values that are drawn independently at random.

        Args:
            template: A job with placeholders, made of dicts, lists, dataclasses or plain objects.
            num_jobs: How many jobs to make.
            seed: The seed for the draws. With None, each call gives different jobs.

        Returns:
            Two lists, `(jobs, params)`. Each job is a filled-in copy of the template. Each entry of
            `params` maps the tokens, such as `PARAM_LR`, to that job's values.
        """
        if (count := whole_number(num_jobs, "num_jobs")) < 1:
            raise InputError(f"num_jobs must be 1 or more, not {count}.")
        seed = random.getrandbits(63) if seed is None else whole_number(seed, "the seed")
        space = Space(self._space(grid=False))
        points = (uniform_point(seed, "job", index, space.dimensions) for index in range(count))
        return self._jobs(template, map(space.decode, points))

    def as_native(
        self, target: object, options: Mapping[str, Any]
    ) -> tuple[object, Group, dict[str, Any]]:
        """Return the arguments of `tn.run` that a call with this sweep as its space stands for."""
        if isinstance(target, Command):
            target = replace(target, **self._tokens.native_settings(vars(target)))
        search = options.get("search") or "grid"
        return target, self._space(is_grid(search)), {**options, "search": search}

    def _space(self, grid: bool) -> Group:
        with under("param_specs"):
            return native_space(self.param_specs, grid)

    def _jobs(self, template: object, configs: Iterable[Config]) -> Jobs:
        makers = [JobMaker(self._tokens, config) for config in configs]
        return [maker.job(template) for maker in makers], [maker.params for maker in makers]


class JobMaker:
    """Fills a template with one config's values.

    `params` has the values by token. A dict value appears there as one token for each member.
    """

    def __init__(self, tokens: Tokens, config: Config) -> None:
        self._tokens = tokens
        self._values = tokens.values(config)
        self.params = {token: v for token, v in self._values.items() if not isinstance(v, dict)}
        self._seen: dict[int, object] = {}

    def job(self, template: object) -> Any:
        """Return a filled copy of `template`."""
        try:
            own = copy.deepcopy(template)
        except TypeError as error:
            fix = "Leave clients and open files out of it."
            raise InputError(f"the template can't be copied: {error}. {fix}") from None
        return self._filled(own)

    def _filled(self, value: Any) -> Any:
        """Replace the tokens in `value` at any depth. Mutable objects are changed in place."""
        if isinstance(value, Substitution):
            self._tokens.check(str(value))
            return copied(self._values[str(value)])
        if isinstance(value, _SHARED) or id(value) in self._seen:
            return value
        if isinstance(value, str):
            return self._tokens.replaced(value, self._text)
        if isinstance(value, tuple | set | frozenset):
            return getattr(value, "_make", type(value))(self._items(list(value)))
        # Kept alive, so that no later object gets its id.
        self._seen[id(value)] = value
        if isinstance(value, list):
            value[:] = self._items(value)
        if isinstance(value, dict):
            for name, old in list(value.items()):
                value[name] = self._field(value, str(name), old)
        for name, old in list(_attributes(value)):
            if (new := self._field(value, name, old)) is not old:
                object.__setattr__(value, name, new)  # Frozen dataclasses too.
        return value

    def _items(self, items: list[Any]) -> list[Any]:
        """Fill a list's items. In a list such as `sh -c SCRIPT`, quote values in the script."""
        script = script_place(items) if items and type(items[0]) is str else None
        return [
            self._shell_line(item) if place == script and type(item) is str else self._filled(item)
            for place, item in enumerate(items)
        ]

    def _field(self, owner: object, name: str, value: Any) -> Any:
        """Fill a field of `owner`. Its name tells if it is an environment or a shell command."""
        kind = name.replace("_", "").lower()
        if kind == _ENVIRONMENT:
            return self._environment(owner, name, value)
        if kind in _SHELL_LINES and type(value) is str:
            return self._shell_line(value)
        return self._filled(value)

    def _text(self, token: str) -> str:
        return as_text(token, self._values[token])

    def _shell_line(self, line: str) -> str:
        """Replace the tokens in a shell command, quoting each value for its place."""
        texts: list[str] = []

        def hole(token: str) -> str:
            text = self._text(token)
            # Leave a mount root unquoted, so that the shell expands it.
            root = found[0] if (found := ROOT.match(text)) else ""
            if shlex.quote(rest := text.removeprefix(root)) == rest:
                return text
            texts.append(rest)
            return root + HOLE

        holed = self._tokens.replaced(line, hole, is_script=True)
        if not texts:
            return holed
        first, rest = _split(holed)
        for text, (place, following) in zip(texts, rest, strict=True):
            first += (place.quoted(text) if place else ascii(text)) + following
        return first

    def _environment(self, owner: object, name: str, given: Any) -> Any:
        """Add a variable for each token to the template's variables, in the template's own form."""
        texts = {token: self._text(token) for token in self.params}
        if given is None:
            # The models of Azure's older SDKs declare their fields' types.
            declared = getattr(owner, "_attribute_map", {}).get(name, {}).get("type", "")
            given = [] if declared.startswith("[") else {}
        if isinstance(given, MutableMapping):
            _put_tokens(given)
            self._filled(given).update(texts)
            return given
        if not isinstance(given, MutableSequence | tuple):
            return self._filled(given)
        for entry in given:
            _put_tokens(entry)
        own = [self._filled(entry) for entry in given if _name_of(entry) not in texts]
        is_object = bool(given) and hasattr(given[0], "name")
        kind: Any = type(given[0]) if is_object else dict
        added = [kind(name=token, value=text) for token, text in texts.items()]
        self._seen |= {id(entry): entry for entry in added}
        return (*own, *added) if isinstance(given, tuple) else [*own, *added]


def _split(line: str) -> tuple[str, list[tuple[Hole | None, str]]]:
    try:
        return split_at_holes(line)
    except UnsafeHoleError as error:
        raise InputError(
            f"a token in the command line is {error.place}, where its value can't be quoted. "
            "Use its variable there, as in $PARAM_NAME."
        ) from None


def _put_tokens(holder: object) -> None:
    """Replace the placeholders in `holder` with their tokens, since a variable must be text."""
    if isinstance(holder, MutableMapping):
        holder.update({name: str(v) for name, v in holder.items() if isinstance(v, Substitution)})
    elif isinstance(value := dict(_attributes(holder)).get("value"), Substitution):
        object.__setattr__(holder, "value", str(value))


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    """Yield an object's attributes by name, including those in slots."""
    yield from getattr(value, "__dict__", {}).items()
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(value, name):
                yield name, getattr(value, name)


def _name_of(entry: Json) -> object:
    return entry.get("name") if isinstance(entry, Mapping) else getattr(entry, "name", None)
