"""Defines Azure Batch AI's four kinds of parameter, and the tokens that refer to them in a job.

A token is a word such as `PARAM_LR`, which a job has in place of a parameter's value. "Native"
means Tunery's own form, such as a `Float` for a parameter and `{LR}` for a token.
"""

import math
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tunery.command.shell import assignments, simple_commands
from tunery.model.errors import InputError, under, unknown
from tunery.model.mounts import ROOTS
from tunery.model.user_values import native, number, short_repr, whole_number
from tunery.model.values import Config, Json, merge_repeats
from tunery.space.domains import exact, spread
from tunery.space.grid import Grid
from tunery.space.parameters import (
    Choice,
    Float,
    Int,
    Parameter,
    check_bounds,
    check_choices,
    check_regex,
    real_number,
)
from tunery.space.space import Space

_MAX_ROUNDED_POINTS = 100_000

PREFIX = "PARAM_"

# A token is a whole word, and is not part of a shell variable such as $PARAM_LR.
_TOKEN = re.compile(rf"(?<![\w$])(?<!\$\{{){PREFIX}\w+", re.ASCII)
_TOKEN_ASSIGNMENT = re.compile(rf"\b{PREFIX}\w+=", re.ASCII)
_BRACED = re.compile(rf"(?<!\$)\{{({PREFIX}\w+)\}}", re.ASCII)


class ParameterSpec(ABC):
    """The base class of the four kinds of parameter."""

    def __init__(self, parameter_name: str) -> None:
        with under("parameter_name"):
            self.parameter_name = _name(parameter_name, "[A-Z_][A-Z0-9_]*", "capitals", "LR")

    @property
    def values(self) -> list[Any]:
        """The values that a grid search tries."""
        return [config["value"] for config in Grid(Space({"value": self._native(grid=True)}))]

    def get_random(self) -> Any:
        """Return one random value, drawn with the generator of the `random` module."""
        return Space({"value": self._native(grid=False)}).decode([random.random()])["value"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parameter_name!r}, ...)"

    @abstractmethod
    def _native(self, grid: bool) -> Parameter:
        """Convert to a native parameter, for a grid or for random sampling."""

    def _keys(self) -> Sequence[str]:
        """Return the keys of each value, if the values are dicts."""
        return ()


class NumericParameter(ParameterSpec):
    """A number from `start` to `end`, both included.

    Args:
        parameter_name: A name of capitals, digits and underscores, such as "LR".
        data_type: "INTEGER" or "REAL".
        start: The lowest value. On a log scale it must be above 0.
        end: The highest value.
        scale: "LINEAR" or "LOG".
        num_values: The number of points in a grid.
        step: The gap between the points of a linear grid. It overrides `num_values`.

    Example:
        ```python
        from tunery.batchai import NumericParameter

        layers = NumericParameter("LAYERS", "INTEGER", 2, 6, "LINEAR", step=2)
        assert layers.values == [2, 4, 6]
        ```
    """

    def __init__(
        self,
        parameter_name: str,
        data_type: str,
        start: float,
        end: float,
        scale: str,
        num_values: int | None = None,
        step: float | None = None,
    ) -> None:
        super().__init__(parameter_name)
        self.data_type = keyword("data_type", data_type, ("INTEGER", "REAL"))
        self.scale = keyword("scale", scale, ("LINEAR", "LOG", "RANDOM_UNIFORM"))
        with under("end"):
            self.end = number(end, "it")
        with under("start"):
            self.start = number(start, "it")
            if self.scale == "LOG" and self.start <= 0:
                fix = "Give the value itself, not its exponent."
                raise InputError(f"a LOG scale must start above 0, not at {self.start}. {fix}")
            check_bounds(self.start, self.end, False, real_number)
        with under("step"):
            self.step = None if step is None else _positive(number(step, "it"))
        with under("num_values"):
            count = None if num_values is None else int(_positive(whole_number(num_values, "it")))
            self.num_values = count

    def _native(self, grid: bool) -> Parameter:
        return self._for_grid() if grid else self._for_draws()

    def _for_draws(self) -> Parameter:
        """Convert to a native parameter for random sampling, which ignores the grid's spacing."""
        log = self.scale == "LOG"
        if self.data_type == "REAL":
            return Float(self.start, self.end, log=log)
        low, high = math.ceil(self.start), math.floor(self.end)
        if low > high:
            raise InputError(f"no integer is between {self.start} and {self.end}. Make it REAL.")
        return Int(low, high, log=log) if low < high else Choice([low])

    def _for_grid(self) -> Parameter:
        """Convert to a native parameter whose values are the points of Batch AI's grid."""
        log, is_real = self.scale == "LOG", self.data_type == "REAL"
        step = None if log else self.step
        count = None if step else self.num_values
        if not step and not count:
            needs = "numValues" if log else "step or numValues"
            raise InputError(
                f"a grid over {self.parameter_name} needs {needs}. Add that, or draw from the "
                "range at random (--search random)."
            )
        if count == 1 or (step and exact(step) > exact(self.end) - exact(self.start)):
            return Choice([float(self.start) if is_real else round(self.start)])
        if is_real:
            return Float(self.start, self.end, log=log, step=step, count=count)
        if any(amount % 1 for amount in (self.start, self.end, step or 0)):
            return Choice(list(dict.fromkeys(map(round, self._points(step, count)))), ordered=True)
        stride = int(step) if step else None
        return Int(int(self.start), int(self.end), log=log, step=stride, count=count)

    def _points(self, step: float | None, count: int | None) -> Iterable[Fraction]:
        """Return a grid's exact points, before they are rounded to integers."""
        low, high, gap = exact(self.start), exact(self.end), exact(step or 1)
        size = count or (high - low) // gap + 1
        if size > _MAX_ROUNDED_POINTS:
            fix = "Write start, end and step as whole numbers."
            raise InputError(f"there are over {_MAX_ROUNDED_POINTS:,} points to round. {fix}")
        if count:
            return spread(low, high, count, self.scale == "LOG")
        return (low + index * gap for index in range(size))


class _Listed(ParameterSpec):
    """A parameter whose values are given as a list."""

    _values: list[Any]

    def _native(self, grid: bool) -> Parameter:
        """Convert to a `Choice`. A repeat runs once in a grid, but is sampled more often."""
        distinct, weights = merge_repeats(self._values)
        has_repeats = len(distinct) < len(self._values) and not grid
        return Choice(distinct, weights=weights if has_repeats else None)


class DiscreteParameter(_Listed):
    """A choice among strings or numbers.

    Args:
        parameter_name: A name of capitals, digits and underscores, such as "LR".
        values: The choices. One that is listed twice is drawn twice as often, but runs only once in
            a grid.

    Example:
        ```python
        from tunery.batchai import DiscreteParameter

        optimizer = DiscreteParameter("OPTIMIZER", ["adam", "sgd"])
        ```
    """

    def __init__(self, parameter_name: str, values: Iterable[str | float]) -> None:
        super().__init__(parameter_name)
        self._values = []
        for place, value in enumerate(_listed(values)):
            with under("values", place):
                self._values.append(_scalar(value))


class DictParameter(_Listed):
    """A choice among groups of settings that belong together.

    Args:
        parameter_name: A name of capitals, digits and underscores, such as "LR".
        values: The choices. They are dicts with the same keys, and hold strings or numbers.

    Example:
        ```python
        from tunery.batchai import DictParameter

        net = DictParameter("NET", [{"width": 64, "depth": 2}, {"width": 256, "depth": 4}])
        ```
    """

    def __init__(self, parameter_name: str, values: Iterable[Mapping[str, str | float]]) -> None:
        super().__init__(parameter_name)
        self._values = []
        for place, value in enumerate(_listed(values)):
            with under("values", place):
                self._values.append(self._checked(value))

    def _checked(self, value: object) -> dict[str, object]:
        if not isinstance(value, Mapping) or not value:
            raise InputError(f'must be an object such as {{"LR": 0.1}}, not {short_repr(value)}.')
        if self._values and value.keys() != self._values[0].keys():
            raise InputError(
                f"its keys are {short_repr(list(value))}, and the first one's are "
                f"{short_repr(self._keys())}. Give them all the same keys."
            )
        checked = {}
        for key, member in value.items():
            with under(str(key)):
                checked[_name(key, "[A-Za-z0-9_]+", "letters", "hidden_size")] = _scalar(member)
        return checked

    def _keys(self) -> Sequence[str]:
        return list(self._values[0])


class FileParameter(_Listed):
    """A choice among the files in an Azure container or file share.

    Each value is a file's path under a mount root. The files are listed when you create the
    parameter, and the key is not kept.

    Args:
        parameter_name: A name of capitals, digits and underscores, such as "LR".
        storage_account_name: The name of the Azure storage account.
        storage_account_key: A key or a SAS token. With None, the environment's credentials apply.
        storage_type: "BLOB", which needs `container`, or "FILE", which needs `fileshare`.
        mount_path: Where the container or share is mounted, under the root.
        mount_method: Which root that is: "JOB" or "CLUSTER".
        container: The name of the blob container.
        fileshare: The name of the file share.
        directory: The folder to list, including its subfolders.
        filter_str: A regular expression that a file's whole path in the storage must match.

    Example:
        ```python
        from tunery.batchai import FileParameter

        data = FileParameter(
            "DATA", "myaccount", None, "BLOB", "data", "JOB", container="sets", filter_str=".*csv"
        )
        ```
    """

    def __init__(
        self,
        parameter_name: str,
        storage_account_name: str,
        storage_account_key: str | None,
        storage_type: str,
        mount_path: str,
        mount_method: str,
        container: str | None = None,
        fileshare: str | None = None,
        directory: str | None = None,
        filter_str: str | None = None,
    ) -> None:
        from tunery.storage.cloud_clients import CloudStore

        super().__init__(parameter_name)
        account = _storage_name("storage_account_name", storage_account_name)
        if keyword("storage_type", storage_type, ("BLOB", "FILE")) == "BLOB":
            scheme, name = "az", _storage_name("container", container)
        else:
            scheme, name = "azfiles", _storage_name("fileshare", fileshare)
        root = ROOTS[keyword("mount_method", mount_method, tuple(ROOTS))]
        mount = f"${root}/{_text('mount_path', mount_path).strip('/')}".rstrip("/")
        folder = _text("directory", directory).strip("/")
        if pattern := _text("filter_str", filter_str):
            with under("filter_str"):
                check_regex(pattern)

        key = _text("storage_account_key", storage_account_key)
        found = sorted(CloudStore(scheme, f"{name}@{account}", key).files(folder, is_deep=True))
        if not found:
            place = f"{name}/{folder}".rstrip("/")
            raise InputError(f"there is no file in {place!r}. Check the name and the directory.")
        self._values = [f"{mount}/{path}" for path in found if re.fullmatch(pattern or ".*", path)]
        if not self._values:
            raise InputError(
                f"it fits none of the files, such as {found[0]!r}. It must fit the whole path, so "
                "try '.*' at its start or end.",
                ("filter_str",),
            )


def keyword(argument: str, given: object, known: Sequence[str]) -> str:
    """Return the word of `known` that matches `given` in any letter case."""
    for word in known:
        if isinstance(given, str) and given.strip().lower() == word.lower():
            return word
    raise InputError(unknown("value", str(given)[:60], known), (argument,))


def _name(given: object, pattern: str, letters: str, example: str) -> str:
    """Check that `given` can be part of a token. `letters` and `example` are for the error."""
    if not isinstance(given, str) or not re.fullmatch(pattern, given):
        raise InputError(
            f"{short_repr(given)} can't be part of a token. Use only {letters}, digits and _, "
            f"as in {example}."
        )
    return given


def _positive(amount: float) -> float:
    if amount <= 0:
        raise InputError(f"it must be above 0, not {amount}.")
    return amount


def _listed(values: object) -> list[object]:
    with under("values"):
        if isinstance(values, list | tuple) and not values:
            raise InputError("there is nothing to choose among. Give at least one value.")
        return check_choices(values)


def _scalar(given: object) -> object:
    if isinstance(value := native(given), str | bool):
        return value
    if not isinstance(value, int | float):
        raise InputError(f"must be text or a number, not {short_repr(value)}. Put it in quotes.")
    return number(value, "it")


def _text(argument: str, given: object) -> str:
    """Return `given` as text, or "" for None. The error doesn't show it, as it may be a secret."""
    if not isinstance(given, str | None):
        raise InputError("must be text. Put it in quotes.", (argument,))
    return given or ""


def _storage_name(argument: str, given: object) -> str:
    if not re.fullmatch(r"[$a-z0-9-]{1,63}", name := _text(argument, given)):
        cause = "it is not a valid name in Azure Storage" if name else "it is missing"
        raise InputError(f"{cause}. Give the name alone, in lower case.", (argument,))
    return name


class Tokens:
    """Each token of a sweep, and the path of its value in a config."""

    def __init__(self, specs: Sequence[ParameterSpec]) -> None:
        self._paths: dict[str, tuple[str, ...]] = {}
        for place, spec in enumerate(specs):
            name = spec.parameter_name
            for path in [(name,), *((name, key) for key in spec._keys())]:
                if (token := PREFIX + "__".join(path)) in self._paths:
                    raise InputError(
                        f"two parameters would be {token}. Rename one.", (place, "parameter_name")
                    )
                self._paths[token] = path

    def check(self, token: str) -> None:
        """Raise `InputError` if no parameter has this token."""
        if token not in self._paths:
            raise InputError(unknown("token", token, self._paths))

    def values(self, config: Config) -> dict[str, Json]:
        """Return a config's values by token."""
        return {
            token: config[name][key[0]] if key else config[name]
            for token, (name, *key) in self._paths.items()
        }

    def replaced(self, text: str, text_of: Callable[[str], str], is_script: bool = False) -> str:
        """Replace each token in `text` with `text_of(token)`.

        It takes one pass, so a value is never mistaken for a token. If `is_script`, the name in a
        shell assignment is left alone.
        """
        names_set = set()
        if is_script and _TOKEN_ASSIGNMENT.search(text):
            names_set = {w.start for words in simple_commands(text) for w in assignments(words)}

        def replacement(token: re.Match[str]) -> str:
            if token.start() in names_set:
                return token[0]
            self.check(token[0])
            return text_of(token[0])

        return _TOKEN.sub(replacement, text)

    def native_settings(self, settings: Mapping[str, Json]) -> dict[str, Json]:
        """Return a command's `command`, `env` and `metrics`, with placeholders for tokens."""
        # A command's environment already has the whole parameters, so only dict members are added.
        members = {token: self._placeholder(token) for token, p in self._paths.items() if p[1:]}
        converted: dict[str, Json] = {}
        for name in ("command", "env"):
            if name in settings:
                with under(name):
                    is_script = name == "command" and bool(settings.get("shell"))
                    converted[name] = self._rewritten(settings[name], is_script)
        if members and isinstance(env := converted.get("env", {}), dict):
            converted["env"] = members | env
        if isinstance(metrics := settings.get("metrics"), Mapping):
            with under("metrics"):
                converted["metrics"] = {name: self._source(each) for name, each in metrics.items()}
        return converted

    def _source(self, source: Json) -> Json:
        """Replace the tokens in the `file` of one entry of `metrics`, if it has a file."""
        has_file = isinstance(source, dict) and "file" in source
        return source | {"file": self._rewritten(source["file"])} if has_file else source

    def _rewritten(self, value: Json, is_script: bool = False) -> Json:
        """Replace the tokens in `value` with Tunery's placeholders, at any depth."""
        if isinstance(value, Mapping):
            return {name: self._rewritten(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._rewritten(item) for item in value]
        if not isinstance(value, str):
            return value
        if braced := _BRACED.search(value):
            raise InputError(f"{braced[0]} is a token in braces. Write {braced[1]} alone.")
        return self.replaced(value, self._placeholder, is_script)

    def _placeholder(self, token: str) -> str:
        return f"{{{'.'.join(self._paths[token])}}}"


class Substitution:
    """A placeholder for a parameter's value in a job template.

    You usually get one from a `ParameterSweep`, as `sweep.LR`. As a whole field of a template, it
    is replaced by the value with its own type. As text it is the token, such as `PARAM_LR`.

    Args:
        parameter_name: The name of the parameter that it stands for.

    Example:
        ```python
        from tunery.batchai import Substitution

        assert f"--lr {Substitution('LR')}" == "--lr PARAM_LR"
        ```
    """

    def __init__(self, parameter_name: str) -> None:
        self.parameter_name = parameter_name

    def __getitem__(self, key: str) -> "Substitution":
        """Return the placeholder for one member of a `DictParameter`."""
        if not isinstance(key, str):
            raise TypeError(f"{self} is a placeholder, whose keys are text. Did you mean str()?")
        return Substitution(f"{self.parameter_name}__{key}")

    def __str__(self) -> str:
        return PREFIX + self.parameter_name

    __repr__ = __str__
