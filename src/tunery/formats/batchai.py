"""Azure Batch AI's parameter files, which hold a space and nothing else."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tunery.formats.batchai_parameters import (
    DictParameter,
    DiscreteParameter,
    FileParameter,
    NumericParameter,
    ParameterSpec,
    Tokens,
    keyword,
)
from tunery.formats.translation import Translation, is_grid, refuse_near_miss
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.values import Json
from tunery.space.notation import describe_space
from tunery.space.parameters import Group

IS_YAML_1_1 = False

# A parameter's keys are its class's arguments, in camel case.
_KINDS: dict[str, type[ParameterSpec]] = {
    "NumParam": NumericParameter,
    "DiscreteParam": DiscreteParameter,
    "DictParam": DictParameter,
    "FileParam": FileParameter,
}
_EXAMPLE = '{"paramType": "DiscreteParam", "parameterName": "LR", "values": [0.1, 0.01]}'


def recognises(data: Mapping[str, Json]) -> bool:
    return any(
        str(key).lower() == "params" and (isinstance(value, list) or len(data) == 1)
        for key, value in data.items()
    )


def translate(data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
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
    space: Group = {}
    for place, spec in enumerate(specs):
        with under(place):
            space[spec.parameter_name] = spec._native(grid)
    return space


def read_specs(data: Json, translation: Translation) -> tuple[list[ParameterSpec], Tokens]:
    """Warnings go to `translation`."""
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
    if not isinstance(entry, Mapping):
        raise InputError(f"a parameter must be an object, such as {_EXAMPLE}.")
    written = _spellings(entry)
    if "paramtype" not in written:
        raise InputError(f"paramType is missing. Add one of: {', '.join(_KINDS)}.")
    name = keyword(written["paramtype"], entry[written["paramtype"]], tuple(_KINDS))
    arguments = inspect.signature(_KINDS[name]).parameters
    _warn_of_others(entry, ["paramType", *map(_camel, arguments)], key, translation)
    given = {argument: entry.get(written.get(_folded(argument))) for argument in arguments}
    for argument, declared in arguments.items():
        is_required = declared.default is declared.empty and argument != "storage_account_key"
        if is_required and given[argument] is None:
            raise InputError(f"a {name} needs {_camel(argument)}. Add it, or check its spelling.")
    with _keyed_as(written):
        return _KINDS[name](**given)  # type: ignore[arg-type]


@contextmanager
def _keyed_as(written: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if error.key:
            argument = str(error.key[0])
            error.key = (written.get(_folded(argument), _camel(argument)), *error.key[1:])
        raise


def _spellings(entry: Mapping[str, Json]) -> dict[str, str]:
    """Each key as written, by its folded form."""
    written: dict[str, str] = {}
    for key in entry:
        if (first := written.setdefault(_folded(str(key)), key)) != key:
            raise InputError(f"it is given twice, also as {first!r}. Remove one.", (key,))
    return written


def _warn_of_others(
    entry: Mapping[str, Json], known: Sequence[str], key: Key, translation: Translation
) -> None:
    given = {_folded(str(name)) for name in entry}
    absent = [name for name in known if _folded(name) not in given]
    for name in map(str, entry):
        if _folded(name) not in map(_folded, known):
            refuse_near_miss(name, absent, ())
            translation.warn(f"{unknown('key', name, known)} It is ignored.", (*key, name))


def _folded(key: str) -> str:
    return key.replace("_", "").lower()


def _camel(argument: str) -> str:
    first, *rest = argument.split("_")
    return first + "".join(map(str.capitalize, rest))
