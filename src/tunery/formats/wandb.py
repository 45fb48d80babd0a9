"""Translating a Weights & Biases (W&B) sweep file to the data of a native one.

`translate` handles the top-level keys, `SpaceWriter` the parameters and `CommandWriter` the
command.
"""

import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from tunery.command.braces import literal
from tunery.command.words import split_words
from tunery.formats.translation import Section, Translation, is_grid, powers, refuse_near_miss
from tunery.formats.yaml_reader import parse_value
from tunery.model.errors import InputError, Key, nearest, under, unknown
from tunery.model.options import GOALS, OPTIONS
from tunery.model.user_values import number, short_repr
from tunery.model.values import Json, merge_repeats
from tunery.space.domains import exact

_TRANSLATED_KEYS = (
    "method",
    "program",
    "command",
    "parameters",
    "metric",
    "metrics",
    "early_terminate",
)
# These keys matter only to W&B's own service.
_IGNORED_KEYS = ("name", "description", "project", "entity", "controller", "apiversion", "kind")
_FOR_LAUNCH = ("job", "image_uri")
_KEYS = (*_TRANSLATED_KEYS, "run_cap", "scheduler", *_IGNORED_KEYS, *_FOR_LAUNCH)
_SEARCHES = {"grid": "grid", "random": "random", "bayes": "auto", "custom": "auto"}
_RUNG_KEYS = ("min_iter", "max_iter", "s", "eta", "strict")

_BOUNDS, _MEAN_AND_SD = ("min", "max"), ("mu", "sigma")
_QUANTIZABLE = {
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "normal": _MEAN_AND_SD,
    "log_normal": _MEAN_AND_SD,
    "beta": ("a", "b"),
}
# The keys that each distribution takes.
_DISTRIBUTIONS: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    **_QUANTIZABLE,
    **{f"q_{name}": (*keys, "q") for name, keys in _QUANTIZABLE.items()},
}
_DEFINING_KEYS = ("distribution", "value", "values", "min", "max")
_EXAMPLE = "{values: [1, 2]}, {min: 0.1, max: 0.9} or {value: 1}"

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_FIXED_MACROS = {"env": "/usr/bin/env", "interpreter": "python", "args_json_file": "{trial.config}"}
_VARIANTS = (
    "no_equals",
    "no_hyphens",
    "append_hydra",
    "override_hydra",
    "no_boolean_flags",
    "json",
)
_STYLES = {"args": "wandb", **{f"args_{variant}": f"wandb_{variant}" for variant in _VARIANTS}}
_MACROS = ("program", *_FIXED_MACROS, *_STYLES)
_MACRO = re.compile(r"\$\{(\w+)\}")
_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")


IS_YAML_1_1 = True


class WandbSection(Section):
    """A mapping in a W&B file. `example` is shown if `data` is not a mapping."""

    def __init__(self, data: Json, key: Key, example: str) -> None:
        if not isinstance(data, Mapping):
            found = "nothing" if data is None else short_repr(data)
            raise InputError(f"must be a mapping, such as {example}, not {found}.", key)
        super().__init__(data, key)

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def keyword(self, name: str, known: Collection[str], default: str | None = None) -> str:
        """Return the word under `name`, one of `known`. If `default` is None, it is required."""
        given = default if self.get(name) is None else self.get(name)
        if given is None:
            raise InputError(f"there is no `{name}`. Add one of: {', '.join(known)}.", self.key)
        if (word := str(given).strip().lower()) not in known:
            raise InputError(unknown(name, str(given), known), self.key_of(name))
        return word

    def number(self, name: str, default: float | None = None) -> float:
        """Return an int or a float. It may be quoted, since W&B's tools write 1e-4 as text."""
        given = default if self.get(name) is None else self.get(name)
        if given is None:
            raise InputError(f"there is no `{name}`. Add it.{self._typo_hint(name)}", self.key)
        with under(*self.key_of(name)):
            return number(_unquoted(given), "it")

    def others(self, known: Iterable[str]) -> list[str]:
        """Return the keys that are not in `known`, as the file spells them."""
        return [written for name, written in self._written.items() if name not in known]

    def warn_of_others(
        self, known: Collection[str], translation: Translation, harmless: Collection[str] = ()
    ) -> None:
        """Warn of each unknown key, and refuse one that looks like a typo for a missing key.

        A typo for one of the `harmless` keys would change nothing, so it only gets the warning.
        """
        absent = [name for name in known if name not in self and name not in harmless]
        for name in self.others(known):
            refuse_near_miss(name, absent, self.key)
            hint = f" Did you mean {match!r}?" if (match := nearest(name, known)) else ""
            translation.warn(
                f"this key means nothing here, and is ignored.{hint}", (*self.key, name)
            )

    def _typo_hint(self, name: str) -> str:
        typos = [written for written in self._written.values() if written.lower().startswith(name)]
        return f" Is {typos[0]!r} meant to be it?" if typos and name not in self else ""


def _unquoted(given: Json) -> Json:
    """Return the number that a text holds. Return anything else unchanged."""
    if isinstance(given, str):
        with suppress(InputError):
            if type(read := parse_value(given)) in (int, float):
                return read
    return given


def recognises(data: Mapping[str, Json]) -> bool:
    """Return whether `data` looks like a W&B sweep."""
    names = {name.lower() for name in data}
    if names & {"search_space", "params"}:
        return False
    is_native = "function" in names or names & OPTIONS.keys()
    return bool(names & {"method", "program"}) or ("parameters" in names and not is_native)


def translate(data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
    """Translate a W&B sweep. See `Dialect.translate`."""
    sweep, translation = WandbSection(data, (), "{method: grid}"), Translation()
    _require(sweep, "method", "`method: grid`, `random` or `bayes`")
    _require(sweep, "parameters", "`parameters: {lr: {values: [0.01, 0.1]}}`")
    method = sweep.keyword("method", _SEARCHES)
    search = flags.get("search", _SEARCHES[method])
    key = sweep.key_of("parameters")
    space = SpaceWriter(translation, is_grid(search)).members(sweep.get("parameters"), key)
    CommandWriter(sweep, translation, space).write(flags)
    translation.put("space", space, key)
    _refuse_dedented(sweep)
    _add_objectives(sweep, translation)
    _drop_stale_target(flags, translation)
    has_objective = any(goal in translation.data or goal in flags for goal in GOALS)
    if method == "bayes" and not has_objective and "search" not in flags:
        raise _needs_metric("bayes", sweep.key_of("method"))
    if method == "bayes":
        translation.put("score", "best", sweep.key_of("method"))
    translation.put("search", _SEARCHES[method], sweep.key_of("method"))
    if sweep.get("early_terminate") is not None and "scheduler" not in flags:
        if not has_objective:
            raise _needs_metric("it", sweep.key_of("early_terminate"))
        _add_scheduler(sweep, translation)
    if sweep.get("run_cap") is not None:
        translation.put("trials", sweep.number("run_cap"), sweep.key_of("run_cap"))
    _warn_of_unused_keys(sweep, method, translation)
    return translation


def _require(sweep: WandbSection, name: str, example: str) -> None:
    """Raise an error if the sweep lacks the key `name`."""
    if name not in sweep:
        typo = nearest(name, sweep.others(_KEYS))
        fix = f"Is {typo!r} meant to be it?" if typo else f"Add {example}."
        key = (typo,) if typo else ()
        raise InputError(f"this W&B sweep has no `{name}`. {fix}", key)


def _needs_metric(subject: str, key: Key) -> InputError:
    fix = "Add `metric: {name: loss, goal: minimize}`."
    return InputError(f"{subject} compares runs by a metric, and there is none. {fix}", key)


def _refuse_dedented(sweep: WandbSection) -> None:
    """Refuse a top-level key, such as `goal`, that belongs inside another key."""
    for holder, names in (("metric", ("goal", "target")), ("early_terminate", _RUNG_KEYS)):
        if isinstance(inner := sweep.get(holder), Mapping):
            for name in names:
                if name in sweep and name not in map(str.lower, inner):
                    fix = f"Indent it under `{holder}`."
                    raise InputError(f"it would be ignored here. {fix}", sweep.key_of(name))


def _drop_stale_target(flags: Mapping[str, Json], translation: Translation) -> None:
    """Drop the metric's `target`, with a warning, if the flags choose another objective."""
    aim = _objectives_in(flags)
    if (
        aim
        and aim != _objectives_in(translation.data)
        and "stop" not in flags
        and "stop" in translation.data
    ):
        del translation.data["stop"]
        translation.warn(
            "the flags set another objective, so this is ignored. Give that one a target with "
            "--stop '{target: ...}'.",
            translation.origins.pop(("stop",)),
        )


def _objectives_in(settings: Mapping[str, Json]) -> dict[str, list[str]]:
    """Return the metrics to minimize and to maximize, each as a list."""
    given = {goal: settings[goal] for goal in GOALS if goal in settings}
    return {goal: names if isinstance(names, list) else [names] for goal, names in given.items()}


def _add_objectives(sweep: WandbSection, translation: Translation) -> None:
    """Translate `metric` or `metrics`."""
    metrics, key = sweep.get("metrics"), sweep.key_of("metrics")
    if metrics is None:
        if sweep.get("metric") is not None:
            _add_objective(sweep.get("metric"), sweep.key_of("metric"), translation)
    elif sweep.get("metric") is not None:
        raise InputError("there is a `metric` as well. Keep one.", key)
    elif not isinstance(metrics, list):
        raise InputError("must be a list of metrics. For one, write `metric`.", key)
    else:
        for place, metric in enumerate(metrics):
            _add_objective(metric, (*key, place), translation)


def _add_objective(written: Json, key: Key, translation: Translation) -> None:
    metric = WandbSection(written, key, "{name: loss, goal: minimize}")
    if not isinstance(name := metric.get("name"), str):
        raise InputError(
            "it needs the `name` that the script logs, as text.", metric.key_of("name")
        )
    known = ("name", "goal", "target", "impute", "impute_while_running")
    if "goal" not in metric and (typo := nearest("goal", metric.others(known))):
        # If the typo were ignored, the metric would silently be minimized.
        raise InputError("unknown key. Did you mean 'goal'?", (*key, typo))
    goal = metric.keyword("goal", GOALS, "minimize")
    earlier = translation.data.get(goal, [])
    names = [*earlier, name] if isinstance(earlier, list) else [earlier, name]
    translation.put(goal, names if earlier else name, key)
    if metric.get("target") is not None:
        translation.put("stop", {"target": metric.number("target")}, metric.key_of("target"))
    for option, usual in (("impute", "worst"), ("impute_while_running", "false")):
        if str(metric.get(option) or usual).lower() != usual:
            message = "Tunery's search handles unfinished trials itself, so this is ignored."
            translation.warn(message, metric.key_of(option))
    metric.warn_of_others(known, translation, harmless=("impute", "impute_while_running"))


def _add_scheduler(sweep: WandbSection, translation: Translation) -> None:
    """Translate `early_terminate`."""
    key = sweep.key_of("early_terminate")
    rule = WandbSection(sweep.get("early_terminate"), key, "{type: hyperband, min_iter: 3}")
    rule.keyword("type", ["hyperband"])
    scheduler: dict[str, Json] = {"name": "wandb_hyperband"}
    unused = "s" if rule.get("max_iter") is None else "min_iter"
    for name in _RUNG_KEYS:
        translation.origins["scheduler", name] = rule.key_of(name)
        if rule.get(name) is None:
            continue
        if name == unused:
            cause = "there is no `max_iter`" if name == "s" else "`max_iter` sets the rungs"
            translation.warn(f"{cause}, so this is ignored.", rule.key_of(name))
        else:
            scheduler[name] = rule.get(name) if name == "strict" else rule.number(name)
    translation.put("scheduler", scheduler, key)
    rule.warn_of_others(["type", *_RUNG_KEYS], translation)


def _warn_of_unused_keys(sweep: WandbSection, method: str, translation: Translation) -> None:
    if method == "custom":
        message = "Tunery's `auto` search takes its place. Choose another with --search."
        translation.warn(message, sweep.key_of("method"))
    for name in (*_FOR_LAUNCH, "scheduler"):
        if sweep.get(name) is not None:
            translation.warn(
                "only W&B's service can use this, so it is ignored.", sweep.key_of(name)
            )
    sweep.warn_of_others(_KEYS, translation, harmless=("scheduler", *_IGNORED_KEYS, *_FOR_LAUNCH))


class SpaceWriter:
    """Translates W&B's `parameters` to a native space."""

    def __init__(self, translation: Translation, is_grid: bool) -> None:
        self._translation = translation
        self._is_grid = is_grid

    def members(self, written: Json, key: Key, path: Key = ("space",)) -> dict[str, Json]:
        """Translate a group of parameters, sorted by name as in W&B's grid and its arguments.

        `key` is the group's key in the source, and `path` is its key in the native data.
        """
        if not isinstance(written, Mapping) or not written:
            found = short_repr(written) if written else "nothing"
            raise InputError(
                f"must name some parameters, as in `lr: {{values: [0.01, 0.1]}}`, not {found}.", key
            )
        entries = {
            name: self._entry(written[name], (*key, name), (*path, name)) for name in written
        }
        return dict(sorted(entries.items()))

    def _entry(self, written: Json, key: Key, path: Key) -> Json:
        """Translate one parameter or nested group."""
        self._translation.origins[path] = key
        section = WandbSection(written, key, _EXAMPLE)
        if "parameters" in section:
            if any(name in section for name in _DEFINING_KEYS):
                raise InputError(
                    "it is both a group of `parameters` and one itself. Keep one.", key
                )
            section.warn_of_others(["parameters"], self._translation)
            inner = section.get("parameters")
            return {"group": self.members(inner, section.key_of("parameters"), path)}
        name = section.keyword("distribution", _DISTRIBUTIONS, _implied_distribution(section))
        entry = self._parameter(section, name)
        section.warn_of_others(["distribution", *_DISTRIBUTIONS[name]], self._translation)
        return entry

    def _parameter(self, section: WandbSection, name: str) -> Json:
        if name == "constant":
            return _constant(section)
        if name.startswith("categorical"):
            return _categorical(section, name, self._is_grid)
        if name == "int_uniform":
            return {"int": _bounds(section)}
        if self._is_grid:
            return _grid_of(section, name)
        entry = self._continuous(section, name.removeprefix("q_"))
        return entry | {"round": section.positive("q", 1.0)} if name.startswith("q_") else entry

    def _continuous(self, section: WandbSection, name: str) -> dict[str, Json]:
        if name == "beta":
            return {"float": [0, 1], "beta": [section.positive(shape, 1) for shape in "ab"]}
        if name.endswith("normal"):
            bell = {"normal": [section.number("mu", 0), section.positive("sigma", 1)]}
            return bell if name == "normal" else {**bell, "log": True}
        low, high = _bounds(section)
        if name == "uniform":
            return {"float": [low, high]}
        if not name.endswith("_values"):
            low, high = powers(
                (low, high),
                self._translation,
                section.key,
                subject=f"the bounds of {name}",
                fix=f"For values from {low} to {high}, use {name}_values.",
                sign=-1 if name.startswith("inv") else 1,
            )
        elif low <= 0:
            raise InputError(
                f"{name} takes the values themselves, which must be above 0, not {low}. For "
                f"exponents, use {name.removesuffix('_values')}.",
                section.key_of("min"),
            )
        return {"float": [low, high], "log": True}


def _implied_distribution(section: WandbSection) -> str | None:
    """Infer a parameter's distribution from its keys. Return None if it names one itself."""
    if section.get("distribution") is not None:
        return None
    if "value" in section and "values" in section:
        raise InputError("it has both `value` and `values`. Keep one.", section.key)
    if "value" in section or "values" in section:
        return "constant" if "value" in section else "categorical"
    if "min" in section or "max" in section:
        return "int_uniform" if all(type(end) is int for end in _bounds(section)) else "uniform"
    names = section.others(())
    if names and all(isinstance(section.get(name.lower()), Mapping) for name in names):
        raise InputError(
            f"it nests {', '.join(names)} without a `parameters` key, which W&B requires. Put "
            f"`parameters:` between this line and them, or write dotted names.",
            section.key,
        )
    typos = [(name, match) for name in names if (match := nearest(name, _DEFINING_KEYS))]
    hint = " Is {!r} meant to be {!r}?".format(*typos[0]) if typos else ""
    raise InputError(
        f"it has no `value`, `values`, `min` and `max`, or `distribution`. Add one.{hint}",
        section.key,
    )


def _constant(section: WandbSection) -> Json:
    if "value" not in section:
        raise InputError("there is no `value`. Add it.", section.key)
    value = section.get("value")
    # Without `value`, the text of a parameter named `when` would be read as a condition.
    is_bare = isinstance(value, int | float | str) and section.key[-1] != "when"
    return value if is_bare else {"value": value}


def _categorical(section: WandbSection, name: str, is_grid: bool) -> Json:
    """Translate a list of `values`. Merge repeats, and drop values with probability 0."""
    values = section.get("values")
    if not isinstance(values, list) or not values:
        found = "nothing" if values in (None, []) else short_repr(values)
        raise InputError(
            f"must be a list such as [a, b], not {found}. For one value, write `value`.",
            section.key_of("values"),
        )
    odds = [1.0] * len(values)
    if "probabilities" in section or name != "categorical":
        if is_grid:
            fix = "Remove them, or use `method: random`."
            raise InputError(f"a grid has no `probabilities`. {fix}", section.key)
        with under(*section.key_of("probabilities")):
            odds = _probabilities(section.get("probabilities"), len(values))
    distinct, shares = merge_repeats(values, odds)
    choices = [value for value, share in zip(distinct, shares, strict=True) if share]
    weights = [share for share in shares if share]
    if len(set(weights)) > 1 and not is_grid:
        return {"choice": choices, "weights": weights}
    return {"choice": choices} if any(isinstance(v, list | dict) for v in choices) else choices


def _probabilities(given: Json, count: int) -> list[float]:
    if not isinstance(given, list) or len(given) != count:
        raise InputError(f"must be a list of {count} numbers, one for each of the `values`.")
    odds = [number(share, "a probability") for share in given]
    if min(odds) < 0 or not math.isclose(sum(odds), 1, abs_tol=1e-6):
        raise InputError(f"must be 0 or more and add up to 1, unlike {short_repr(odds)}.")
    return odds


def _grid_of(section: WandbSection, name: str) -> Json:
    """Translate a `q_uniform` for a grid: from `min` in steps of `q`, excluding `max`."""
    if name != "q_uniform":
        raise InputError(
            f"a grid can't take every value of a {name} distribution. Give `values`, or use "
            "`method: random` or `bayes`.",
            section.key,
        )
    (low, high), step = _bounds(section), section.positive("q", 1.0)
    steps = math.ceil((exact(high) - exact(low)) / exact(step)) - 1
    kind = int if type(step) is int and low == int(low) else float
    ends = [kind(low), kind(exact(low) + steps * exact(step))]
    return {kind.__name__: ends, "step": step} if steps else ends[:1]


def _bounds(section: WandbSection) -> list[float]:
    low, high = map(section.number, _BOUNDS)
    if low >= high:
        fix = "Swap them." if low > high else "For a constant, write `value`."
        raise InputError(f"`min` ({low}) must be below `max` ({high}). {fix}", section.key)
    return [low, high]


class CommandWriter:
    """Translates W&B's `command` and `program`, with their macros, to a native command.

    `names` has the parameters' names. Braces around one of them are escaped, so that they are not
    read as a placeholder.
    """

    def __init__(
        self, sweep: WandbSection, translation: Translation, names: Collection[str]
    ) -> None:
        self._sweep = sweep
        self._translation = translation
        self._names = names

    def write(self, flags: Mapping[str, Json]) -> None:
        """Add the command to the translation, unless the flags give a function."""
        if "function" in flags:
            return
        sweep, translation = self._sweep, self._translation
        if "command" in flags:
            self._from_flag(flags["command"], is_script=bool(flags.get("shell")))
        elif sweep.get("command") is not None:
            translation.put("command", self._words(sweep.get("command")), sweep.key_of("command"))
        elif sweep.get("program") is not None:
            translation.put("command", self._words(_DEFAULT_COMMAND), sweep.key_of("program"))
        translation.data["capture"] = "wandb"

    def _from_flag(self, text: str, is_script: bool) -> None:
        """Translate the `--command` flag, which may have W&B's macros besides placeholders."""
        if _VARIABLE.search(text) or any(name in _MACROS for name in _MACRO.findall(text)):
            with under("--command"):
                text = _VARIABLE.sub(lambda found: self._variable(found[1], ()), text)
                self._translation.data["command"] = (
                    _MACRO.sub(self._in_script, text)
                    if is_script
                    else [self._in_words(word) for word in split_words(text)]
                )
            self._translation.taken.add("command")
        if re.search(r"(?<![${])\{args\}", text):
            self._translation.data.setdefault("args", "wandb")

    def _in_words(self, word: str) -> str:
        """Expand `word` if it is one of W&B's macros."""
        macro = _MACRO.fullmatch(word)
        return self._macro(macro[1], ()) if macro and macro[1] in _MACROS else word

    def _in_script(self, macro: re.Match[str]) -> str:
        """Expand a macro in a shell script. Any other `${...}` is a shell variable, and stays."""
        word = self._in_words(macro[0])
        return shlex.quote(word) if macro[1] == "program" else word

    def _words(self, items: Json) -> list[str]:
        key = self._sweep.key_of("command")
        if not isinstance(items, list):
            raise InputError("must be a list with one word in each item, as in `- python`.", key)
        words = [self._word(item, (*key, place)) for place, item in enumerate(items)]
        return [word for word in words if word is not None]

    def _word(self, item: Json, key: Key) -> str | None:
        """Translate one item of `command`. Return None for an unknown macro, which is left out."""
        if item is None or isinstance(item, list | dict):
            raise InputError(
                "must be one word of the command. Put it in quotes, or remove it.", key
            )
        if macro := _MACRO.fullmatch(str(item)):
            if macro[1] in _MACROS:
                return self._macro(macro[1], key)
            cause = unknown("macro", macro[1], _MACROS)
            self._translation.warn(f"it is left out, as W&B does: {cause}", key)
            return None
        text = literal(str(item), self._names)
        return _VARIABLE.sub(lambda found: self._variable(found[1], key), text)

    def _macro(self, name: str, key: Key) -> str:
        """Return the text or the placeholder that replaces a macro."""
        if name == "program":
            return self._program(key)
        if name in _FIXED_MACROS:
            return _FIXED_MACROS[name]
        if self._translation.data.setdefault("args", _STYLES[name]) != _STYLES[name]:
            raise InputError("the parameters are already passed in another form. Keep one.", key)
        self._translation.origins["args",] = key
        return "{args}"

    def _program(self, key: Key) -> str:
        program, place = self._sweep.get("program"), self._sweep.key_of("program")
        if program is None:
            raise InputError("there is no `program` for ${program}. Add `program: train.py`.", key)
        if not isinstance(program, str) or not program.strip():
            raise InputError("must be the path of a script, such as train.py.", place)
        if "\\" in program:
            self._translation.warn("only Windows separates folders with `\\`. Write `/`.", place)
        return literal(program, self._names)

    def _variable(self, name: str, key: Key) -> str:
        """Translate `${envvar:NAME}` to a placeholder, or to NAME if the variable is unset."""
        if name in os.environ:
            return f"{{trial.env.{name}}}"
        self._translation.warn(f"{name} is not set, so its name is passed, as W&B does.", key)
        return name
