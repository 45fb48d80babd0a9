"""Translating an Azure ML sweep job, as its CLI (v2) reads it, to the data of a native file.

`translate` handles the job's keys, and `ShellCommandBuilder` turns its `trial` into a command.
"""

import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from tunery.command.braces import as_text, check_passable, literal
from tunery.command.shell import (
    Hole,
    UnsafeHoleError,
    assignments,
    program_of,
    script_place,
    simple_commands,
    split_at_holes,
)
from tunery.command.words import ASSIGNMENT, HOLE
from tunery.formats.translation import Section, Translation, is_grid, powers
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.user_values import number, short_repr, whole_number
from tunery.model.values import Json, merge_repeats

IS_YAML_1_1 = True

_SEARCH_KEYS = ("search_space", "sampling_algorithm", "objective", "early_termination", "limits")
_LABEL_KEYS = ("$schema", "name", "display_name", "experiment_name", "description", "tags")
# A job that was fetched from the service has these too.
_STATE_KEYS = ("properties", "id", "status", "creation_context", "log_files")
_CLOUD_KEYS = ("compute", "identity", "queue_settings", "resources", "services")
_TRIAL_CLOUD_KEYS = ("environment", "resources")
# Azure ML keeps these folders of each trial.
_KEPT_FOLDERS = ("outputs", "logs")
_SLACKS = ("slack_factor", "slack_amount")
_POLICIES = {
    "bandit": _SLACKS,
    "median_stopping": (),
    "truncation_selection": ("truncation_percentage", "exclude_finished_jobs"),
}
_LIMITS = {
    "max_total_trials": "trials",
    "max_concurrent_trials": "workers",
    "timeout": "timeout",
    "trial_timeout": "trial_timeout",
}
_DEFAULT_TRIALS = 1000
_PROCESS_COUNTS = ("process_count_per_instance", "worker_count")
_SINGLE_PROCESS_TORCH_ENV = {
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "{trial.port}",
    "WORLD_SIZE": "1",
    **dict.fromkeys(("RANK", "LOCAL_RANK", "NODE_RANK"), "0"),
}

_CONTINUOUS = ("uniform", "loguniform", "normal", "lognormal")
_TYPES = ("choice", "randint", *_CONTINUOUS, *(f"q{name}" for name in _CONTINUOUS))
_GRID_TYPES = ("choice", "randint", "quniform", "qloguniform")
_NAME = re.compile(r"[\w.-]+")

_EXPRESSION = re.compile(r"\$\{\{([^{}]*+)\}\}")
_OPTIONAL = re.compile(r"\$\[\[((?:[^\]$]|\](?!\])|\$(?!\[\[))*+)\]\]")
_SCHEME = re.compile(r"[a-z][a-z+]+:", re.IGNORECASE)
_PREVIEW_SYNTAX = re.compile(r"(?<!\{)\{(?:search_space|inputs|outputs)\.\w+\}")
_OUTPUT_NAME = re.compile(r"\w[\w.-]*")
# The shell variable that keeps the file's folder, since the command may run in another.
_HOME = "sweep_file_dir"

_NEW_IMPORT_PATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


class AzureSection(Section):
    """A mapping in an Azure ML file. A key whose value is null counts as absent."""

    def __init__(self, data: Json, key: Key = ()) -> None:
        if not isinstance(data, Mapping):
            raise InputError(
                f"must be a mapping, not {short_repr(data)}. Check the indentation.", key
            )
        super().__init__(data, key)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def allow(self, *known: str) -> None:
        """Refuse any key that is not `known`, as Azure ML does. A typo would change the sweep."""
        for name, written in self._written.items():
            if name not in known:
                raise InputError(unknown("key", written, known), self.key_of(name))

    def require(self, name: str) -> Json:
        if name not in self:
            raise InputError(f"`{name}` is missing. Add it.", self.key)
        return self.get(name)

    def section(self, name: str) -> "AzureSection":
        """Return the mapping under `name`, which is empty if the key is absent."""
        return AzureSection(self.get(name) if name in self else {}, self.key_of(name))

    def named(self, name: str) -> Mapping[str, Json]:
        """Return the mapping under `name` as it is, since its keys are the user's own names."""
        found = self.get(name) if name in self else {}
        if not isinstance(found, Mapping):
            raise InputError("must be a mapping of names to values.", self.key_of(name))
        return found

    def text(self, name: str) -> str:
        if not isinstance(value := self.require(name), str) or not value.strip():
            raise InputError(f"must be text, not {short_repr(value)}.", self.key_of(name))
        return value

    def word(self, name: str, known: Iterable[str]) -> str:
        """Return one of `known`. The SDK's spellings, such as `MedianStopping`, match too.

        Letter case and underscores are ignored, so `log_uniform` also matches `loguniform`.
        """
        written, words = self.text(name), {word.replace("_", ""): word for word in known}
        if word := words.get(written.lower().replace("_", "")):
            return word
        raise InputError(unknown(name, written, words.values()), self.key_of(name))

    def number(self, name: str, default: float | None = None) -> float:
        value = self.require(name) if name in self or default is None else default
        if isinstance(value, str):  # Azure ML reads a number in quotes as a number.
            with suppress(ValueError):
                value = int(value) if value.isdecimal() else float(value)
        with under(*self.key_of(name)):
            return number(value, "it")

    def whole(self, name: str, least: int) -> int:
        value = self.number(name)
        with under(*self.key_of(name)):
            if (whole := whole_number(value, "it")) < least:
                raise InputError(f"must be {least} or more, not {whole}.")
        return whole


def recognises(data: Mapping[str, Json]) -> bool:
    """Return whether `data` looks like an Azure ML job."""
    keys = {key.lower() for key in data}
    has_own_key = bool(keys & {"search_space", "sampling_algorithm"}) or {"type", "trial"} <= keys
    return has_own_key or "azuremlschemas" in str(data.get("$schema"))


def translate(data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
    """Translate an Azure ML sweep job. See `Dialect.translate`."""
    job, into = AzureSection(data), Translation()
    if "type" in job and job.text("type").lower() != "sweep":
        raise InputError(
            f"it is {short_repr(job.get('type'))}, "
            "and only a job of `type: sweep` can be run. If this "
            "job has a sweep step, put that in a file of its own.",
            job.key_of("type"),
        )
    job.allow(
        "type",
        "trial",
        "inputs",
        "outputs",
        *_SEARCH_KEYS,
        *_LABEL_KEYS,
        *_STATE_KEYS,
        *_CLOUD_KEYS,
    )
    base = _read_sampling(job, into)
    read_space(job, base, is_grid(flags.get("search", into.data["search"])), into)
    if "function" not in flags:
        _read_trial(job, flags, into)
    _read_objective(job, into)
    _read_policy(job, into)
    _read_limits(job, into)
    return into


def _read_sampling(job: AzureSection, into: Translation) -> float:
    """Translate `sampling_algorithm`. Return the base of the logarithmic types' exponents."""
    written, key = job.require("sampling_algorithm"), job.key_of("sampling_algorithm")
    sampling = AzureSection({"type": written} if isinstance(written, str) else written, key)
    kind = sampling.word("type", ("random", "grid", "bayesian"))
    sampling.allow("type", *(("rule", "seed", "logbase") if kind == "random" else ()))
    if "rule" in sampling:
        kind = sampling.word("rule", ("random", "sobol"))
    into.put("search", "auto" if kind == "bayesian" else kind, key)
    if "seed" in sampling:
        into.put("seed", sampling.whole("seed", least=0), sampling.key_of("seed"))
    if sampling.get("logbase") in (None, "e"):
        return math.e
    if (base := sampling.number("logbase")) <= 0 or base == 1:
        raise InputError("must be `e`, or a base such as 10.", sampling.key_of("logbase"))
    return base


def _read_trial(job: AzureSection, flags: Mapping[str, Json], into: Translation) -> None:
    """Translate `trial` to a shell command and its environment."""
    if isinstance(job.get("trial"), str):
        raise InputError(
            "it refers to a component. Write that component's `command` and `code` here.",
            job.key_of("trial"),
        )
    trial = job.section("trial")
    trial.allow("command", "code", "environment_variables", "distribution", *_TRIAL_CLOUD_KEYS)
    script = ShellCommandBuilder(job, into.data["space"], into)
    env = {**script.variables(trial), "MLFLOW_TRACKING_URI": "{trial.dir}/mlruns"}
    if "command" in flags:
        into.taken |= {"command", "shell"}
    else:
        env = _launch_variables(job, trial) | env
    into.put("command", script.command(trial, flags.get("command")), trial.key_of("command"))
    into.put("shell", True, trial.key_of("command"))
    if isinstance(flags.get("env"), Mapping):
        env |= flags["env"]
        into.taken.add("env")
    into.put("env", env, trial.key_of("environment_variables"))
    into.put("capture", "mlflow", trial.key)
    own = [os.path.normpath(os.path.join(code_folder(trial), name)) for name in _KEPT_FOLDERS]
    into.put("own_folders", own, trial.key)
    places = [(job, _CLOUD_KEYS), (trial, _TRIAL_CLOUD_KEYS)]
    if cloud := [each.key_of(n) for each, names in places for n in names if n in each]:
        listed = ", ".join(".".join(map(str, key)) for key in cloud)
        into.warn(f"ignored {listed}: trials run here, or where `executor` says.")


def _launch_variables(job: AzureSection, trial: AzureSection) -> dict[str, str]:
    """Return the variables that Azure ML sets for the trial's `distribution`.

    A trial of several processes is refused, since it would train differently as one process.
    """
    distribution = trial.section("distribution")
    counts = [(each.section("resources"), "instance_count") for each in (job, trial)]
    for section, name in (*counts, *((distribution, name) for name in _PROCESS_COUNTS)):
        if name in section and section.whole(name, least=1) > 1:
            raise InputError(
                "a trial is started as one process here. Remove this, and if you need several, "
                "start them in the command, as with `torchrun --nproc-per-node 2`.",
                section.key_of(name),
            )
    return _SINGLE_PROCESS_TORCH_ENV if str(distribution.get("type")).lower() == "pytorch" else {}


def _read_objective(job: AzureSection, into: Translation) -> None:
    job.require("objective")
    objective = job.section("objective")
    objective.allow("goal", "primary_metric")
    goal = objective.word("goal", ("minimize", "maximize"))
    into.put(goal, objective.text("primary_metric"), objective.key_of("primary_metric"))
    into.put("score", "best", objective.key)


def _read_policy(job: AzureSection, into: Translation) -> None:
    """Translate `early_termination` to a scheduler."""
    policy = job.section("early_termination")
    if "early_termination" not in job:
        into.put("scheduler", "fifo", ())
        return
    name = policy.word("type", _POLICIES)
    timing = ("evaluation_interval", "delay_evaluation")
    policy.allow("type", *timing, *_POLICIES[name])
    arguments: dict[str, Json] = {n: policy.whole(n, least=0) for n in timing if n in policy}
    for argument in filter(policy.__contains__, _POLICIES[name]):
        is_switch = argument == "exclude_finished_jobs"
        arguments[argument] = policy.get(argument) if is_switch else policy.number(argument)
    # The SDK writes 0 for whatever was not set.
    given = {argument: value for argument, value in arguments.items() if value != 0}
    if arguments.keys() & _SLACKS and not given.keys() & _SLACKS:
        given["slack_amount"] = 0
    into.put("scheduler", {"name": name, **given}, policy.key)
    into.origins |= {("scheduler", argument): policy.key_of(argument) for argument in given}


def _read_limits(job: AzureSection, into: Translation) -> None:
    limits = job.section("limits")
    limits.allow(*_LIMITS)
    into.put("trials", _DEFAULT_TRIALS, limits.key)
    for name, option in _LIMITS.items():
        if name in limits:
            into.put(option, limits.whole(name, least=1), limits.key_of(name))


def read_space(job: AzureSection, base: float, is_grid: bool, into: Translation) -> None:
    """Translate `search_space`. `base` is the base of the logarithmic types' exponents."""
    key, space = job.key_of("search_space"), {}
    for name, written in job.named("search_space").items():
        if not _NAME.fullmatch(name):
            raise InputError("a name may hold only letters, digits and `_`.", (*key, name))
        expression = AzureSection(written, (*key, name))
        kind = expression.word("type", _TYPES)
        if is_grid and kind not in _GRID_TYPES:
            raise InputError(
                f"a grid can't take every value of a {kind}. Make it a choice, or set "
                "`sampling_algorithm: random`.",
                expression.key_of("type"),
            )
        space[name] = _parameter(expression, kind, base, into)
        into.origins["space", name] = expression.key
    if not space:
        raise InputError("there is nothing to tune. Add a parameter under `search_space`.", key)
    into.put("space", space, key)


def _parameter(expression: AzureSection, kind: str, base: float, into: Translation) -> Json:
    """Translate one parameter of the type `kind`."""
    if kind == "choice":
        return _choice(expression)
    if kind == "randint":
        expression.allow("type", "upper")
        last = expression.whole("upper", least=1) - 1
        return {"int": [0, last]} if last else 0
    is_rounded, is_log, is_normal = kind.startswith("q"), "log" in kind, kind.endswith("normal")
    names = ("mu", "sigma") if is_normal else ("min_value", "max_value")
    expression.allow("type", *names, *["q"] * is_rounded)
    first, second = map(expression.number, names)
    if is_normal:
        expression.positive("sigma")
    elif first >= second:
        raise InputError(f"`min_value` must be below `max_value`, unlike {first}.", expression.key)
    if is_log and is_normal:
        first, second = first * math.log(base), second * abs(math.log(base))
    elif is_log:
        first, second = _powers(expression, base, (first, second), into)
    parameter: dict[str, Json] = {"normal" if is_normal else "float": [first, second]}
    if is_log:
        parameter["log"] = True
    if is_rounded:
        parameter["round"] = expression.positive("q")
    return parameter


def _powers(
    expression: AzureSection, base: float, exponents: tuple[float, float], into: Translation
) -> list[float]:
    """Convert a logarithmic type's bounds from exponents to values."""
    low, high = exponents
    fix = "Give the logarithms of the values that you want."
    if low > 0:
        fix = f"For {low} to {high}, give {math.log(low, base):.4g} and {math.log(high, base):.4g}."
    return powers(exponents, into, expression.key, subject="the bounds", fix=fix, base=base)


def _choice(expression: AzureSection) -> Json:
    expression.allow("type", "values")
    values, key = expression.require("values"), expression.key_of("values")
    if not isinstance(values, list) or not values:
        raise InputError(f"must be a list such as [16, 32], not {short_repr(values)}.", key)
    for index, value in enumerate(values):
        for name, member in value.items() if isinstance(value, dict) else ():
            if isinstance(member, dict) and str(member.get("type")).lower() in _TYPES:
                raise InputError(
                    "a parameter inside a choice is not supported. Move it up to `search_space`; "
                    "in a converted file, `when` can tie it to one choice.",
                    (*key, index, name),
                )
    distinct, weights = merge_repeats(values)
    if len(distinct) == len(values):
        return {"choice": values}
    return {"choice": distinct, "weights": weights}


class _Value(NamedTuple):
    """The value of a `${{...}}` expression.

    It is `text`, after the `placeholder` if there is one. If `is_relative`, the text is a path that
    starts from the sweep file's folder.
    """

    text: str = ""
    placeholder: str = ""
    is_relative: bool = False


class ShellCommandBuilder:
    """Builds one shell command that sets up and runs a trial as Azure ML would.

    Call `variables` before `command`, which includes the exports that `variables` collects.
    """

    def __init__(self, job: AzureSection, names: Collection[str], into: Translation) -> None:
        self._job, self._names, self._into = job, names, into
        self._inputs, self._outputs = job.named("inputs"), job.named("outputs")
        self._values: dict[str, _Value] = {}
        self._folders: list[str] = []
        self._exports: list[str] = []

    def variables(self, trial: AzureSection) -> dict[str, str]:
        """Return the trial's environment, without the variables that have expressions.

        The command exports those itself.
        """
        env = {f"AZUREML_SWEEP_{name}": f"{{{name}}}" for name in self._names}
        for name, value in trial.named("environment_variables").items():
            key = (*trial.key_of("environment_variables"), name)
            if not isinstance(value, str | int | float):
                raise InputError("must be text or a number. Put it in quotes.", key)
            self._into.origins["env", name] = key
            if "${{" not in str(value):
                env[name] = self._escaped(str(value))
            elif ASSIGNMENT.fullmatch(f"{name}="):
                self._exports.append(
                    self._resolved(f"export {name}={shlex.quote(str(value))}", key)
                )
            else:
                raise InputError("a name may hold only letters, digits and `_`.", key)
        return env

    def command(self, trial: AzureSection, flag: str | None) -> str:
        """Return the shell command.

        `flag` is the value of `--command`, which replaces the file's command and may have Tunery's
        placeholders too. It is None if that flag was not given.
        """
        text = trial.text("command") if flag is None else flag
        key = trial.key_of("command") if flag is None else ("--command",)
        written = _OPTIONAL.sub(self._if_given, text.strip())
        command = self._resolved(written, key, is_native=flag is not None)
        steps = [f"{_HOME}=$PWD"] * any(value.is_relative for value in self._values.values())
        if (code := code_folder(trial)) != ".":
            steps.append(f"cd {self._escaped(shlex.quote(code))}")
        if self._folders:
            steps.append(" ".join(["mkdir -p", *(f"{{trial.dir}}/{n}" for n in self._folders)]))
        steps += self._exports
        if steps and re.search(r"[;&|\n]", command):
            command = f"(\n{command}\n)"
        return " && ".join([*steps, command])

    def _if_given(self, optional: re.Match[str]) -> str:
        """Keep the text in `$[[...]]` only if all the inputs in it have values."""
        used = (each.strip().partition(".") for each in _EXPRESSION.findall(optional[1]))
        is_given = all(kind != "inputs" or self._inputs.get(n) is not None for kind, _, n in used)
        return optional[1] if is_given else ""

    def _resolved(self, script: str, key: Key, is_native: bool = False) -> str:
        """Replace each expression in `script`, quoted for its place in the shell.

        If `is_native`, Tunery's placeholders in the script stay active. Otherwise they are escaped.
        """
        with under(*key):
            check_passable("it", script)
            expressions = [each.strip() for each in _EXPRESSION.findall(script)]
            text = _EXPRESSION.sub(HOLE, script)
            text = text if is_native else self._escaped(text)
            if "${{" in text:
                raise InputError("a `${{` is not closed. Write it as ${{search_space.NAME}}.")
            if old := _PREVIEW_SYNTAX.search(script):
                raise InputError(f"{old[0]} would stay as it is. Write it as ${{{old[0]}}}.")
            first, rest = _split(text, expressions)
            for expression in expressions:
                self._check(expression)
        pieces = [first]
        for expression, (hole, following) in zip(expressions, rest, strict=True):
            if hole:
                if expression not in self._values:
                    self._values[expression] = self._value(expression)
                if pieces[-1].endswith(("$", "{")):  # These would hide a placeholder.
                    pieces.append((hole.quote or "'") * 2)
                pieces.append(self._written(self._values[expression], hole))
            pieces.append(following)
        return "".join(pieces)

    def _check(self, expression: str) -> None:
        """Refuse an expression that names no parameter, input or output."""
        known = {"search_space": self._names, "inputs": self._inputs, "outputs": self._outputs}
        kind, _, name = expression.partition(".")
        if name not in known.get(kind, ()):
            full = [f"{kind}.{name}" for kind, names in known.items() for name in names]
            raise InputError(unknown("expression", expression, full))

    def _value(self, expression: str) -> _Value:
        kind, _, name = expression.partition(".")
        if kind == "search_space":
            return _Value(placeholder=f"{{{name}}}")
        key = (*self._job.key_of(kind), name)
        if kind == "inputs":
            return self._input(name, key)
        if not _OUTPUT_NAME.fullmatch(name):
            raise InputError("a name may hold only letters, digits and `_`.", key)
        if str(AzureSection(self._outputs[name] or {}, key).get("type")).lower() != "uri_file":
            self._folders.append(name)
        return _Value(f"/{name}", "{trial.dir}")

    def _input(self, name: str, key: Key) -> _Value:
        """Return an input's value: a constant, a local path or a URL."""
        written, variable = self._inputs[name], f"AZURE_ML_INPUT_{name}"
        if written is None:
            raise InputError("it has no value. Give it one.", key)
        if not isinstance(written, dict):
            with under(*key):
                return _Value(as_text(name, written))
        if local := os.environ.get(variable):
            return _Value(os.path.abspath(local))
        data = AzureSection(written, key)
        path = data.text(next((each for each in ("file", "folder") if each in data), "path"))
        with under(*key):
            path = as_text(name, path.removeprefix("file:"))
        if not _SCHEME.match(path):
            return _Value(os.path.normpath(path), is_relative=not os.path.isabs(path))
        if str(data.get("mode")).lower() == "direct":
            return _Value(path)
        fix = f"Download it, and put its path here or in the environment variable {variable}."
        if not path.lower().startswith(("http:", "https:")):
            raise InputError(f"this data is in Azure. {fix}", key)
        self._into.warn(f"the script gets this URL, not a file. Does it need one? {fix}", key)
        return _Value(path)

    def _written(self, value: _Value, hole: Hole) -> str:
        """Write a value as shell text, for the place that `hole` marks."""
        if value.placeholder:
            return value.placeholder + value.text
        home = f'"${_HOME}"/' if value.is_relative else ""
        return f"{hole.quote}{home}{self._escaped(shlex.quote(value.text))}{hole.quote}"

    def _escaped(self, text: str) -> str:
        """Escape the braces that Tunery would read as a placeholder."""
        return HOLE.join(literal(piece, self._names) for piece in text.split(HOLE))


def _split(script: str, expressions: list[str]) -> tuple[str, list[tuple[Hole | None, str]]]:
    """Adjust a script's flag lines and PYTHONPATH, and split it where its expressions were."""
    try:
        script = join_flag_lines(script)
        script = keep_import_path(script)
        return split_at_holes(script)
    except UnsafeHoleError as error:
        expression = f"${{{{{expressions[script.count(HOLE, 0, error.offset)]}}}}}"
        raise InputError(
            f"{expression} is {error.place}, where its value cannot be quoted safely. Set a "
            f"variable first, as in `value={expression}; ...`, and use $value there."
        ) from None


def code_folder(trial: AzureSection) -> str:
    """Return the local folder that the trial's command runs in."""
    if "code" not in trial:
        return "."
    is_nested = isinstance(trial.get("code"), dict)
    code = trial.section("code").text("local_path") if is_nested else trial.text("code")
    if _SCHEME.match(code := code.removeprefix("file:")):
        raise InputError(
            "this code is not on this machine. Fetch it, and give its folder.", trial.key_of("code")
        )
    code = os.path.normpath(code)
    return f"./{code}" if code.startswith("-") else code


def join_flag_lines(script: str) -> str:
    """Join each line that starts with a flag to the command above it.

    YAML's `>` keeps the line break before a line that is indented further, and that break would end
    the command.
    """
    commands = simple_commands(script)
    if "case" in map(program_of, commands):  # Its patterns may begin with `-`.
        return script
    ends = {words[-1].end for words in commands}
    for first, *_ in reversed(commands):
        before = script[: first.start].rstrip()
        if script[first.start] != "-" or "\n" not in script[len(before) : first.start]:
            continue
        if len(before) not in ends:
            raise InputError(
                "a line that starts with `-` would run as a command of its own. Put it straight "
                "after the command that it belongs to, with no comment between."
            )
        script = f"{before} {script[first.start :]}"
    return script


def keep_import_path(script: str) -> str:
    """Make each assignment to PYTHONPATH keep the old value, which has the shim for MLflow."""
    found = []
    for words in simple_commands(script):
        found += [_NEW_IMPORT_PATH.match(script, word.start) for word in assignments(words)]
        argv = [word for word in words if word.role in ("program", "argument")]
        if place := script_place([word.text for word in argv]):
            found += _NEW_IMPORT_PATH.finditer(script, argv[place].start, argv[place].end)
    for end in sorted({match.end() for match in found if match}, reverse=True):
        script = f'{script[:end]}"$PYTHONPATH":{script[end:]}'
    return script
