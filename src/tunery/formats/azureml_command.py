"""An Azure ML trial as a shell script, with its `${{...}}` expressions resolved."""

import os
import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

from tunery.command.braces import as_text, literal, refuse_unpassable
from tunery.command.shell import Hole, UnsafeHoleError, split_at_holes
from tunery.command.words import ASSIGNMENT, HOLE
from tunery.formats.azureml_repairs import join_flag_lines, keep_import_path
from tunery.formats.azureml_section import Section
from tunery.formats.translation import Translation
from tunery.model.errors import InputError, Key, under, unknown

_EXPRESSION = re.compile(r"\$\{\{([^{}]*+)\}\}")
_OPTIONAL = re.compile(r"\$\[\[((?:[^\]$]|\](?!\])|\$(?!\[\[))*+)\]\]")
_SCHEME = re.compile(r"[a-z][a-z+]+:", re.IGNORECASE)
_PREVIEW_SYNTAX = re.compile(r"(?<!\{)\{(?:search_space|inputs|outputs)\.\w+\}")
_OUTPUT_NAME = re.compile(r"\w[\w.-]*")
# The shell variable that keeps the file's folder, since the command may run in another.
_HOME = "sweep_file_dir"


class _Value(NamedTuple):
    """What an expression stands for: a placeholder or the file's folder, and then plain text."""

    text: str = ""
    placeholder: str = ""
    is_relative: bool = False


class Script:
    """Builds the one shell command that does for a trial what Azure ML would."""

    def __init__(self, job: Section, names: Collection[str], into: Translation) -> None:
        self._job, self._names, self._into = job, names, into
        self._inputs, self._outputs = job.named("inputs"), job.named("outputs")
        self._values: dict[str, _Value] = {}
        self._folders: list[str] = []
        self._exports: list[str] = []

    def variables(self, trial: Section) -> dict[str, str]:
        """The environment, less the variables with expressions, which the script exports."""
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

    def command(self, trial: Section, flag: str | None) -> str:
        """`flag` takes the place of the file's command, and may have Tunery's placeholders too."""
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
        """What is in `$[[...]]` stays only if its inputs have values."""
        used = (each.strip().partition(".") for each in _EXPRESSION.findall(optional[1]))
        is_given = all(kind != "inputs" or self._inputs.get(n) is not None for kind, _, n in used)
        return optional[1] if is_given else ""

    def _resolved(self, script: str, key: Key, is_native: bool = False) -> str:
        with under(*key):
            refuse_unpassable("it", script)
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
        if str(Section(self._outputs[name] or {}, key).get("type")).lower() != "uri_file":
            self._folders.append(name)
        return _Value(f"/{name}", "{trial.dir}")

    def _input(self, name: str, key: Key) -> _Value:
        written, variable = self._inputs[name], f"AZURE_ML_INPUT_{name}"
        if written is None:
            raise InputError("it has no value. Give it one.", key)
        if not isinstance(written, dict):
            with under(*key):
                return _Value(as_text(name, written))
        if local := os.environ.get(variable):
            return _Value(os.path.abspath(local))
        data = Section(written, key)
        path = data.text(next((each for each in ("file", "folder") if each in data), "path"))
        with under(*key):
            path = as_text(name, path.removeprefix("file:"))
        if not _SCHEME.match(path):
            return _Value(os.path.normpath(path), is_relative=not os.path.isabs(path))
        if str(data.get("mode")).lower() == "direct":
            return _Value(path)
        mend = f"Download it, and put its path here or in the environment variable {variable}."
        if not path.lower().startswith(("http:", "https:")):
            raise InputError(f"this data is in Azure. {mend}", key)
        self._into.warn(f"the script gets this URL, not a file. Does it need one? {mend}", key)
        return _Value(path)

    def _written(self, value: _Value, hole: Hole) -> str:
        if value.placeholder:
            return value.placeholder + value.text
        home = f'"${_HOME}"/' if value.is_relative else ""
        return f"{hole.quote}{home}{self._escaped(shlex.quote(value.text))}{hole.quote}"

    def _escaped(self, text: str) -> str:
        return HOLE.join(literal(piece, self._names) for piece in text.split(HOLE))


def _split(script: str, expressions: list[str]) -> tuple[str, list[tuple[Hole | None, str]]]:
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


def code_folder(trial: Section) -> str:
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
