"""The `base_config`: the user's own config file, which each trial gets a patched copy of."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from tunery.formats.document import Format, SourceText
from tunery.formats.errors import LineError, in_file
from tunery.formats.templates import Changes, JsonTemplate, NewValue, Template
from tunery.model.errors import Key
from tunery.model.values import Json

ParameterPath = tuple[str, ...]


@dataclass(frozen=True)
class BaseConfig:
    """A config file as it was when read, so that later edits don't affect a running sweep."""

    path: Path
    suffix: str
    _template: Template = field(repr=False)

    @classmethod
    def read(cls, path: Path, paths: Sequence[ParameterPath]) -> "BaseConfig":
        """Read the file, and check that a parameter can be set at each of `paths`."""
        with in_file(path):
            source = SourceText.read(path)
            template = _template(source)
            shape = source.require_settings(template.shape)
            _refuse_overlaps({parameter: _locate(shape, parameter) for parameter in paths})
        return cls(path, path.suffix or f".{source.format}", template)

    def patched(self, values: Mapping[ParameterPath, Json]) -> str:
        """Return the config's text with `values` set in it. Save it as UTF-8."""
        changes: Changes = {}
        with in_file(self.path):
            for parameter, value in values.items():
                _add_change(changes, _locate(self._template.shape, parameter), value)
            return self._template.render(changes)


def _template(source: SourceText) -> Template:
    """Return the template for the text's format."""
    # Each of these imports loads a library that the other formats don't need.
    if source.format is Format.YAML:
        from tunery.formats.yaml_writer import YamlTemplate

        return YamlTemplate(source.text)
    if source.format is Format.TOML:
        from tunery.formats.toml_template import TomlTemplate

        return TomlTemplate(source.text)
    return JsonTemplate(source.text)


def _add_change(changes: Changes, key: Key, value: Json) -> None:
    """Add to `changes` that `key` is set to `value`."""
    for part in key[:-1]:
        inner = changes.setdefault(part, {})
        assert not isinstance(inner, NewValue), "overlapping parameters are refused on reading"
        changes = inner
    changes[key[-1]] = NewValue(value)


def _locate(shape: Json, parameter: ParameterPath) -> Key:
    """Return the key that a parameter sets, whether the file uses nested or dotted names."""
    key: Key = ()
    rest = parameter
    while rest and shape is not None:
        members = _members(shape)
        step = next((step for step in _first_steps(rest) if step[0] in members), None)
        if step is None and isinstance(shape, dict):
            break
        if step is None:
            found = f"a list of {len(shape)}" if isinstance(shape, list) else "a single value"
            raise LineError(
                f"the parameter {_dotted(parameter)} can't be set, since {_dotted(key)} is {found} "
                "here. Make that a mapping, or rename the parameter."
            )
        part, rest = members[step[0]], step[1]
        key, shape = (*key, part), shape[part]
    return (*key, *rest)


def _members(shape: Json) -> dict[str, str | int]:
    """Map the text of each key or index in `shape` to that key or index."""
    if isinstance(shape, list):
        return {str(index): index for index in range(len(shape))}
    return {name: name for name in shape} if isinstance(shape, dict) else {}


def _first_steps(path: ParameterPath) -> Iterator[tuple[str, ParameterPath]]:
    """Yield each way to split `path` into a first key and the rest, longest key first."""
    for count in range(len(path), 0, -1):
        *whole, last = path[:count]
        yield ".".join(path[:count]), path[count:]
        pieces = last.split(".")
        for cut in range(len(pieces) - 1, 0, -1):
            yield ".".join(whole + pieces[:cut]), (".".join(pieces[cut:]), *path[count:])


def _refuse_overlaps(keys: Mapping[ParameterPath, Key]) -> None:
    """Raise an error if two parameters set the same key, or one sets a key inside the other's."""
    for (first, first_key), (second, second_key) in combinations(keys.items(), 2):
        shared = min(first_key, second_key, key=len)
        if first_key[: len(shared)] == second_key[: len(shared)]:
            raise LineError(
                f"the parameters {_dotted(first)} and {_dotted(second)} would both set "
                f"{_dotted(shared)}. Remove or rename one of them."
            )


def _dotted(key: Key) -> str:
    return repr(".".join(map(str, key)))
