"""The options of a sweep. One name serves as Python keyword, file key and command-line flag.

`Options` is the table of them. The flags and the sweep file's schema are made from it. To add an
option, add a field there, and its type for editors to `SweepOptions` in api/options.py.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

from tunery.model.errors import InputError, under, unknown
from tunery.model.finalists import LEAST_SEEDS
from tunery.model.interfaces import Scheduler, StopFunction
from tunery.model.json_schema import (
    DURATION,
    NUMBER,
    POSITIVE,
    SIZE,
    SWITCH,
    TEXT,
    Schema,
    by_name,
    closed,
    either,
    one_of,
    one_or_more,
    pair_of,
    whole,
)
from tunery.model.resources import Request
from tunery.model.spec import Algorithm, Budget, Confirm, Keep, Objective, ScoreMode, Stopping
from tunery.model.units import parse_duration, parse_size
from tunery.model.user_values import accepts, native

LOGGERS = {"tensorboard": ("logdir",), "mlflow": ("experiment", "tracking_uri")}
"""The arguments of each built-in callback. All of them are text."""

_CALLBACK_METHODS = {
    "on_sweep_start": ("sweep",),
    "on_trial_start": ("trial",),
    "on_trial_report": ("trial", "metrics"),
    "on_trial_end": ("trial",),
    "on_sweep_end": ("sweep",),
}
_PASSWORD_IN_URL = re.compile(r"://[^/:@]*:[^/]*@")

Parse = Callable[[Any], Any]
GOALS = ("minimize", "maximize")
_LARGEST = 2**63 - 1
_LEAST_TO_CONFIRM = {"top": 1, "seeds": LEAST_SEEDS}
_MOST_TO_CONFIRM = 100
_INSTEAD_OF_OPTUNA_NAMES = {
    "direction": "`minimize` or `maximize`, with the metric's name",
    "directions": "`minimize` and `maximize`, with the metrics' names",
    "n_jobs": "`workers`",
    "sampler": "`search`",
    "pruner": "`scheduler`",
    "study_name": "`path`",
    "load_if_exists": "the same `path` again, which always goes on",
}


# Parsers. Each checks a value as the user gave it, and returns it as `Options` keeps it.


def _whole(least: int) -> Parse:
    def parse(value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"must be a whole number, {least} or more, not {value!r}.")
        if int(value) > _LARGEST:
            raise InputError(f"{value} is too large. Give less than 2**63.")
        return int(value)

    return parse


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"must be true or false, not {value!r}.")
    return value


def _one_of(*known: str) -> Parse:
    def parse(value: object) -> object:
        if not isinstance(value, str) or value not in known:
            raise InputError(unknown("value", str(value), known))
        return value

    return parse


def _metrics(value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not names or not all(isinstance(n, str) and n.strip() and n.isprintable() for n in names):
        raise InputError(
            f"must be a metric's name, such as 'loss', or a list of them, not {value!r}."
        )
    return names


def _objectives(values: Mapping[str, Any]) -> tuple[Objective, ...]:
    """Combine `minimize` and `maximize` into objectives, in the order written."""
    found: dict[str, Objective] = {}
    order: list[Any] = [name for name in values if name in GOALS]
    for goal in order:
        for metric in values[goal]:
            if metric in found:
                raise InputError(f"{metric!r} is an objective twice. Name it once.", (goal,))
            found[metric] = Objective(metric, goal)
    return tuple(found.values())


def _algorithm(value: object) -> Algorithm:
    if isinstance(value, str):
        return Algorithm(value.lower())
    if isinstance(value, Mapping) and isinstance(value.get("name"), str):
        arguments = {str(key): argument for key, argument in value.items() if key != "name"}
        return Algorithm(value["name"].lower(), arguments)
    raise InputError(f"must be a name, or a mapping of `name` and arguments, not {value!r}.")


def _search(value: object) -> object:
    """Parse a searcher's name and arguments. An object is checked later, in `searchers/`."""
    return _algorithm(value) if isinstance(value, str | Mapping | list | Real) else value


def _scheduler(value: object) -> object:
    if isinstance(value, type):
        raise InputError(f"{value.__name__} is a class. Give an object of it: {value.__name__}().")
    is_own = all(callable(getattr(value, method, None)) for method in ("observe", "decide"))
    return value if is_own else _algorithm(value)


def _score(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"must be a score, not {value!r}.")
    return float(value)


def _stop(value: object) -> object:
    if callable(value):
        return value
    rules = _mapping("{target: 0.1, plateau: 20}")(value)
    for key, amount in rules.items():
        with under(key):
            if key not in Stopping.__struct_fields__:
                raise InputError(unknown("rule", key, Stopping.__struct_fields__))
            rules[key] = _score(amount) if key == "target" else _whole(1)(amount)
    return Stopping(**rules)


def _confirm(value: object) -> Confirm | None:
    if isinstance(value, bool):
        return Confirm() if value else None
    if not isinstance(value, Mapping):
        raise InputError(f"must be true, or a mapping such as {{top: 3, seeds: 5}}, not {value!r}.")
    counts = {}
    for key, count in value.items():
        with under(str(key)):
            if key not in _LEAST_TO_CONFIRM:
                raise InputError(unknown("key", str(key), _LEAST_TO_CONFIRM))
            counts[key] = _whole(_LEAST_TO_CONFIRM[key])(count)
            if counts[key] > _MOST_TO_CONFIRM:
                raise InputError(f"{count} is too many. Give at most {_MOST_TO_CONFIRM}.")
    return Confirm(**counts)


def _max_steps(value: object) -> int | str:
    """Return a number of steps, `auto`, or an expression, which `Length` checks later."""
    if isinstance(value, str):
        return _whole(1)(int(value)) if value.strip().isdecimal() else _text(value)
    steps: int = _whole(1)(value)
    return steps


def _budget(value: object) -> Budget:
    limits = _mapping("{trainings: 30} or {hours: 8}")(value)
    amounts: dict[str, float] = {}
    for key, amount in limits.items():
        with under(key):
            if key in ("trials", "timeout"):
                raise InputError(f"`{key}` is an option of its own. Move it out of `budget`.")
            if key not in Budget.__struct_fields__:
                raise InputError(unknown("key", key, Budget.__struct_fields__))
            if amount is None:
                continue
            is_number = isinstance(amount, Real) and not isinstance(amount, bool)
            if not (is_number and 1e-6 <= amount < 1e30):
                raise InputError(f"must be a number, 0.000001 or more, not {amount!r}.")
            amounts[key] = float(amount)
    if ("cost" in amounts) != ("per_hour" in amounts):
        raise InputError(
            "`cost` and `per_hour` go together. Give the total and the price of one worker, "
            "as in {cost: 200, per_hour: 2.5}."
        )
    if not amounts:
        raise InputError("it sets no limit. Give `trainings`, `hours`, `gpu_hours` or `cost`.")
    return Budget(**amounts)


def _mapping(example: str) -> Parse:
    def parse(value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise InputError(f"must be a mapping, such as {example}, not {value!r}.")
        return {str(key): item for key, item in value.items()}

    return parse


def _with_python_numbers(value: object, depth: int = 0) -> object:
    """Return an option's value with Python's numbers in place of numpy's."""
    if type(value) is dict and depth < 2:
        return {key: _with_python_numbers(item, depth + 1) for key, item in value.items()}
    return native(value) if getattr(value, "ndim", None) == 0 else value


def _list_of(parse_item: Parse) -> Parse:
    def parse(value: object) -> tuple[Any, ...]:
        items = []
        for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            with under(index):
                items.append(parse_item(item))
        return tuple(items)

    return parse


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"must be text, not {value!r}.")
    return text


def _keep(value: object) -> Keep:
    if not isinstance(value, Mapping):
        return Keep(best=None if str(value) == "all" else _whole(0)(value))
    for key in value:
        if key not in (known := ("best", "size")):
            raise InputError(unknown("key", str(key), known), (str(key),))
    with under("size"):
        size = parse_size(value["size"]) if "size" in value else None
    with under("best"):
        return Keep(_keep(value.get("best", "all" if size else 3)).best, size)


def _callback(callback: object) -> object:
    """Parse one callback, which is a logger's name, a logger's settings, or an object."""
    if isinstance(callback, str):
        return _logger({"name": callback})
    return _logger(callback) if isinstance(callback, Mapping) else _custom_callback(callback)


def _logger(settings: Mapping[str, object]) -> Algorithm:
    if not isinstance(name := settings.get("name"), str):
        raise InputError("it has no `name`. Write it as in {name: mlflow, experiment: x}.")
    if (name := name.lower()) not in LOGGERS:
        raise InputError(unknown("callback", name, LOGGERS))
    arguments = {}
    for key, value in settings.items():
        if key != "name" and key not in LOGGERS[name]:
            raise InputError(unknown(f"{name} argument", str(key), LOGGERS[name]), (str(key),))
        if key != "name" and value is not None:
            arguments[key] = _logger_argument(key, value)
    return Algorithm(name, arguments)


def _logger_argument(key: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError("must be text, and not empty. Put it in quotes.", (key,))
    if key == "logdir" and "://" in text:
        raise InputError("it is a URL. Give a folder on this machine.", (key,))
    if _PASSWORD_IN_URL.search(text):
        fix = "Set MLFLOW_TRACKING_URI in the environment instead."
        raise InputError(f"it holds a password, which could be shown or saved. {fix}", (key,))
    return text


def _custom_callback(callback: object) -> object:
    """Check the names and signatures of the methods of the user's callback, and return it."""
    if isinstance(callback, type):
        raise InputError(
            f"{callback.__name__} is a class. Give an object of it: {callback.__name__}()."
        )
    kind = type(callback).__name__
    has_any = any(hasattr(callback, name) for name in _CALLBACK_METHODS)
    # A subclass of `Callback` inherits every method, so look for typos among its own.
    for name in vars(type(callback)):
        if name.startswith(("on_trial", "on_sweep")) and name not in _CALLBACK_METHODS:
            raise InputError(f"{kind} has an {unknown('method', name, _CALLBACK_METHODS)}")
    if not has_any:
        raise InputError(
            f"this {kind} is no callback. Give {' or '.join(LOGGERS)}, or an object with some of "
            f"the methods {', '.join(_CALLBACK_METHODS)}."
        )
    for name, arguments in _CALLBACK_METHODS.items():
        method = getattr(callback, name, None)
        if method and (not accepts(method, *arguments) or inspect.iscoroutinefunction(method)):
            signature = f"def {name}({', '.join(('self', *arguments))}):"
            raise InputError(f"{kind}.{name} has the wrong signature. Write `{signature}`.")
    return callback


# The table of options


class OptionType(NamedTuple):
    """What an option may hold."""

    parse: Parse
    """Checks a value as the user gave it, and returns it as `Options` keeps it."""
    schema: Schema
    """The JSON Schema of the value in a sweep file."""


class Option(NamedTuple):
    """The definition of one option."""

    type: OptionType
    metavar: str | None
    """The word for its value in the command's help. None for a switch."""
    help: str
    default: object
    is_repeatable: bool
    """True if its flag may be given several times."""


def _option(
    type: OptionType,
    metavar: str | None,
    help: str,
    default: object = None,
    *,
    is_repeatable: bool = False,
) -> Any:
    """Declare a field of `Options` as an option."""
    option = Option(type, metavar, help, default, is_repeatable)
    return field(default=default, metadata={"option": option})


def _choice_among(literal: object) -> OptionType:
    return OptionType(_one_of(*get_args(literal)), one_of(get_args(literal)))


OnChange = Literal["error", "continue", "fresh"]

_SWITCH = OptionType(_switch, SWITCH)
_COUNT = OptionType(_whole(1), whole(1))
_COUNT_OR_ZERO = OptionType(_whole(0), whole(0))
_DURATION = OptionType(parse_duration, DURATION)
_TEXT = OptionType(_text, TEXT)
_TEXTS = OptionType(_list_of(_text), one_or_more(TEXT))
_METRICS = OptionType(_metrics, one_or_more(TEXT))
_MAX_STEPS = OptionType(_max_steps, either(whole(1), TEXT))
_CONFIGS = OptionType(_list_of(_mapping("{lr: 0.1}")), one_or_more({"type": "object"}))
_BUDGET = OptionType(
    _budget,
    closed(dict.fromkeys(Budget.__struct_fields__, POSITIVE))
    | {"minProperties": 1, "dependencies": {"cost": ["per_hour"], "per_hour": ["cost"]}},
)
_STOP = OptionType(
    _stop,
    closed({name: NUMBER if name == "target" else whole(1) for name in Stopping.__struct_fields__}),
)
_CONFIRM = OptionType(
    _confirm,
    either(
        SWITCH,
        closed(
            {
                key: whole(least) | {"maximum": _MOST_TO_CONFIRM}
                for key, least in _LEAST_TO_CONFIRM.items()
            }
        ),
    ),
)
_CALLBACKS = OptionType(
    _list_of(_callback),
    one_or_more(by_name({name: dict.fromkeys(keys, TEXT) for name, keys in LOGGERS.items()})),
)
_AMOUNT: Schema = {"type": ["string", "number"]}
_RESOURCES = OptionType(
    _mapping("{cpus: 2, gpus: 1}"),
    closed(
        dict.fromkeys(Request.__struct_fields__, _AMOUNT)
        | {"replicas": either(_AMOUNT, pair_of(whole(1)))}
    ),
)
_NUMBER_KEPT = either(whole(0), one_of(["all"]))
_KEEP = OptionType(_keep, either(_NUMBER_KEPT, closed({"best": _NUMBER_KEPT, "size": SIZE})))
# cli/schema.py makes the schemas of these three from the registries.
_SEARCH = OptionType(_search, {})
_SCHEDULER = OptionType(_scheduler, {})
_EXECUTOR = OptionType(_algorithm, {})


@dataclass(frozen=True)
class Options:
    """A sweep's options, checked. Each field gives an option's type, help and default."""

    minimize: tuple[str, ...] = _option(
        _METRICS, "METRIC", "a metric to make small", (), is_repeatable=True
    )
    maximize: tuple[str, ...] = _option(
        _METRICS, "METRIC", "a metric to make large", (), is_repeatable=True
    )
    score: ScoreMode = _option(
        _choice_among(ScoreMode), "MODE", "score by the last, best, worst or mean value", "last"
    )
    trials: int | None = _option(_COUNT, "N", "trials in the whole sweep")
    repeats: int = _option(_COUNT, "N", "runs of each config, judged by their mean", 1)
    confirm: Confirm | None = _option(
        _CONFIRM, "MAPPING", "at the end, run the top configs again on fresh seeds"
    )
    max_steps: int | None = _option(
        _MAX_STEPS, "N", "steps of a full training, an expression over the config, or auto"
    )
    min_steps: int | None = _option(_COUNT, "N", "steps before which no trial is stopped early")
    budget: Budget | None = _option(
        _BUDGET, "MAPPING", "trainings, hours, gpu_hours or cost of the whole sweep"
    )
    timeout: float | None = _option(_DURATION, "TIME", "running time of this run, as in 2h")
    trial_timeout: float | None = _option(_DURATION, "TIME", "running time of one trial")
    search: Any = _option(_SEARCH, "NAME", "how to choose configs", Algorithm("auto"))
    scheduler: Algorithm | Scheduler = _option(
        _SCHEDULER, "NAME", "how far trials run", Algorithm("auto")
    )
    stop: Stopping | StopFunction = _option(
        _STOP, "MAPPING", "end at a target, a plateau or a trial_plateau", Stopping()
    )
    initial: tuple[dict[str, Any], ...] = _option(_CONFIGS, "CONFIGS", "configs to try first", ())
    constraints: tuple[str, ...] = _option(_TEXTS, "LIST", "conditions on a config", ())
    warm_start: tuple[str, ...] = _option(
        _TEXTS, "DIR", "an earlier sweep to learn from", (), is_repeatable=True
    )
    callbacks: tuple[Any, ...] = _option(
        _CALLBACKS, "LIST", "where to log as well: tensorboard, mlflow", ()
    )
    seed: int | None = _option(_COUNT_OR_ZERO, "N", "makes the sweep reproducible")
    trial_seed: int | None = _option(
        _COUNT_OR_ZERO, "N", "the seed of every trial, in place of its own"
    )
    executor: Algorithm = _option(_EXECUTOR, "NAME", "where trials run", Algorithm("local"))
    storage: str | None = _option(_TEXT, "URL", "a folder or a bucket that every machine reaches")
    listen: str | None = _option(_TEXT, "ADDRESS", "the host:port at which to take lent machines")
    workers: int | None = _option(_COUNT, "N", "trials at once")
    resources: dict[str, Any] | None = _option(
        _RESOURCES, "MAPPING", "cpus, gpus, tpus, memory and replicas of a trial"
    )
    reuse: bool = _option(_SWITCH, None, "keep one process for many trials", False)
    retries: int = _option(_COUNT_OR_ZERO, "N", "further tries after a trial's own error", 0)
    abort_after: int = _option(
        _COUNT_OR_ZERO, "N", "give up if the first N trials fail (0: never)", 5
    )
    keep: Keep | None = _option(_KEEP, "N", "checkpoints of ended trials to keep, or all")
    path: str | None = _option(_TEXT, "DIR", "the sweep's folder")
    on_change: OnChange = _option(
        _choice_among(OnChange),
        "MODE",
        "after an edit to the code: error, continue or fresh",
        "error",
    )
    fresh: bool = _option(_SWITCH, None, "start anew, and set the old sweep aside", False)
    retry_failed: bool = _option(_SWITCH, None, "run the failed trials again", False)
    quiet: bool = _option(_SWITCH, None, "show no progress", False)
    objectives: tuple[Objective, ...] = ()
    """`minimize` and `maximize` together, in the order written. It is not an option itself."""
    length: str | None = None
    """The text of `max_steps`, if that is an expression. It is not an option itself.

    The plan then sets `max_steps` to the expression's greatest value.
    """
    learns_length: bool = False
    """True if `max_steps` was given as `auto`. It is not an option itself."""

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> "Options":
        """Check the options that the user gave. A value of None leaves the default."""
        parsers = {name: option.type.parse for name, option in OPTIONS.items()}
        values = {}
        for name, value in options.items():
            if instead := _INSTEAD_OF_OPTUNA_NAMES.get(name):
                raise InputError(f"unknown option {name!r}. Use {instead}.", (name,))
            if name not in parsers:
                raise InputError(unknown("option", name, parsers), (name,))
            if value is not None:
                with under(name):
                    values[name] = parsers[name](_with_python_numbers(value))
        if values.get("reuse") and "replicas" in values.get("resources", ()):
            raise InputError(
                "a process can join a group of replicas only once, so it can't be kept for "
                "another trial. Remove `reuse`, or `replicas` from `resources`.",
                ("reuse",),
            )
        if "trial_seed" in values and values.get("repeats", 1) > 1:
            raise InputError(
                "with one seed, the runs of a config would be alike. Remove it, or `repeats`.",
                ("trial_seed",),
            )
        if values.get("max_steps") == "auto":
            values |= {"max_steps": None, "learns_length": True}
        elif isinstance(values.get("max_steps"), str):
            values["length"] = values.pop("max_steps")
        return cls(**values, objectives=_objectives(values))


OPTIONS: dict[str, Option] = {
    entry.name: entry.metadata["option"] for entry in fields(Options) if entry.metadata
}
"""The definition of each option, by name."""
