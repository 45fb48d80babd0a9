"""Checks a command's placeholders against the space, and fills them with one trial's values.

`CommandLine` is the entry point. It is built before the sweep starts, so that mistakes are found
early, and it renders an `Invocation` for each attempt.
"""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tunery.command.arguments import ScriptParser, written_args
from tunery.command.braces import Placeholder, TextTemplate, as_text
from tunery.command.command import Command
from tunery.command.shell import UnsafeHoleError, Word, program_of, simple_commands
from tunery.command.words import HOLE, omitted_positions, split_words
from tunery.model.errors import InputError, under, unknown
from tunery.model.secrets import secrets_in
from tunery.model.values import Config, Json

ARGS = TextTemplate(HOLE, (Placeholder("args"),))
"""The word `{args}`, which becomes any number of words."""

# These commands count their operands. So an operand without a value must be empty, not absent.
_TESTS = {"[", "[[", "test", "case"}
_Edit = tuple[int, int, str]
"""The start and the end of a span of a script, and the text that replaces it."""

_TRIAL_FIELDS = ("id", "dir", "seed", "max_steps", "port", "config", "until", "save", "load")
_BUILT_IN = ("args", *(f"trial.{field}" for field in _TRIAL_FIELDS))
_INHERITED = re.compile(r"\{trial\.env\.(\w+)[:}]", re.ASCII)


@dataclass(frozen=True)
class Invocation:
    """What one attempt runs."""

    argv: list[str]
    env: dict[str, str]
    """The variables to add to the environment."""
    metric_files: dict[str, str]
    """The file that a metric is read from, by the metric's name."""


class CommandLine:
    """A command whose placeholders have been checked against a space.

    Args:
        command: The user's command.
        environment: The variables that `{trial.env.NAME}` reads, in order to find secrets.
        names: The dotted names of the space's parameters.
        groups: The dotted names of its groups.
        paths: The keys that lead to each parameter. A name can't tell, if a key has a dot in it.
    """

    uses: frozenset[str]
    """The names of the placeholders in the command, in `env` and in the metrics' files."""
    words: tuple[str, ...]
    """The words, unquoted but not filled. For a shell, each program followed by its arguments."""
    length_flag: str | None
    """The option or variable that tells the program how long to train, or None if none does."""
    secrets: set[str]
    """The values of secret-looking variables and flags."""

    def __init__(
        self,
        command: Command,
        environment: Mapping[str, str],
        names: Sequence[str],
        groups: Sequence[str] = (),
        paths: Sequence[tuple[str, ...]] = (),
    ) -> None:
        self._style = command.args
        self._groups = tuple(groups)
        self._paths = {name: (name,) for name in names} | {".".join(path): path for path in paths}
        # A script that is given its config by `capture` has no need of the variables.
        self._variables = _variable_names(names, may_clash=bool(command.capture))
        self._inherited = _INHERITED.findall(str((command.command, command.env, command.metrics)))
        self._in_space = (*names, *groups)
        self._known = dict.fromkeys((*self._in_space, *_BUILT_IN))
        self._known |= dict.fromkeys(f"trial.env.{name}" for name in self._inherited)
        with under("command"):
            self._program = self._parse_program(command)
        self._env = {name: self._parse(text, "env", name) for name, text in command.env.items()}
        self._files = {
            name: self._parse(source["file"], "metrics", name, "file")
            for name, source in command.metrics.items()
            if "file" in source
        }
        templates = (*self._program.templates, *self._env.values(), *self._files.values())
        self.uses = frozenset(
            placeholder.name for template in templates for placeholder in template.placeholders
        )
        self.words = tuple(map(str, self._program.words))
        self.length_flag = _length_flag(self._program.templates, self._env)
        self.secrets = self._find_secrets(command, environment)
        _check_required_pairs(command, self.uses)

    def render(
        self,
        values: Mapping[str, Json],
        trial: Mapping[str, object],
        environment: Mapping[str, str],
        parser: ScriptParser | None = None,
    ) -> Invocation:
        """Return what one attempt runs.

        Args:
            values: The active parameters, by dotted name.
            trial: The values for `{trial.id}` and the like. None means that there is no value.
            environment: The variables that `{trial.env.NAME}` reads.
            parser: What is known of how the script parses its arguments.
        """
        active = {name: values[name] for name in self._paths if name in values}
        with under("space"):
            texts = {name: as_text(name, value) for name, value in active.items()}
        available = {
            **{f"trial.env.{name}": value for name, value in self._named_in(environment).items()},
            **{f"trial.{field}": value for field, value in trial.items() if value is not None},
            **self._members(active),
            **self._group_values(active),
            **active,
        }
        parser = parser or ScriptParser()
        written = written_args(self._style, active, self._nested(active))
        args = [word for argument in written for word in parser.adjust(argument, active)]
        with under("command"):
            argv = self._program.argv(available, args, parser)
        env = {variable: texts[name] for name, variable in self._variables.items() if name in texts}
        with under("env"):
            env |= _filled(self._env, available)
        with under("metrics"):
            return Invocation(argv, env, _filled(self._files, available))

    def _named_in(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that placeholders name, as far as they are set."""
        return {name: environment[name] for name in self._inherited if name in environment}

    def _find_secrets(self, command: Command, environment: Mapping[str, str]) -> set[str]:
        inherited = self._named_in(environment)

        def filled(text: str) -> str:
            for name, value in inherited.items():
                text = text.replace(f"{{trial.env.{name}}}", value)
            return text

        variables = inherited | {name: filled(text) for name, text in command.env.items()}
        return secrets_in(
            variables, [filled(str(template)) for template in self._program.templates]
        )

    def _parse_program(self, command: Command) -> "PlainProgram | ShellProgram":
        program: PlainProgram | ShellProgram
        if not isinstance(command.command, str):
            program = PlainProgram(command.command, self._known)
        elif command.shell:
            program = ShellProgram(command.command, self._known)
        else:
            program = PlainProgram(split_words(command.command), self._known)
        for template in program.templates:
            self._check(template)
        if sum(map(_count_args, program.templates)) > program.arguments.count(ARGS):
            raise _misplaced_args()
        return program

    def _parse(self, text: str, *key: str) -> TextTemplate:
        template = TextTemplate.parse(text, self._known)
        with under(*key):
            self._check(template)
            if _count_args(template):
                raise _misplaced_args()
        return template

    def _check(self, template: TextTemplate) -> None:
        for placeholder in template.placeholders:
            is_member = placeholder.name.rpartition(".")[0] in self._paths
            placeholder.check([placeholder.name] if is_member else self._known)
            if placeholder.name in _BUILT_IN and placeholder.name in self._in_space:
                raise InputError(
                    f"{placeholder} is one of Tunery's own placeholders, and also a name in the "
                    "space. Rename it in the space."
                )

    def _nested(self, active: Mapping[str, Json]) -> Config:
        config: Config = {}
        for name, value in active.items():
            *groups, last = self._paths[name]
            inner = config
            for group in groups:
                inner = inner.setdefault(group, {})
            inner[last] = value
        return config

    def _members(self, active: Mapping[str, Json]) -> dict[str, Json]:
        """Return the values of placeholders such as `{model.width}` inside a chosen mapping."""
        members = {}
        for name in sorted(self.uses - self._known.keys()):
            holder, _, key = name.rpartition(".")
            if holder in active:
                keys = value if isinstance(value := active[holder], dict) else {}
                if key not in keys:
                    known = [*(f"{holder}.{member}" for member in keys), *self._in_space]
                    raise InputError(unknown("placeholder", name, known), ("command",))
                members[name] = keys[key]
        return members

    def _group_values(self, active: Mapping[str, Json]) -> dict[str, Json]:
        """Return the nested mapping of each group that has an active member."""
        groups: dict[str, Json] = {}
        for name, value in active.items():
            owners = [group for group in self._groups if name.startswith(f"{group}.")]
            member, content = name, value
            for group in sorted(owners, key=len, reverse=True):
                groups.setdefault(group, {})[member.removeprefix(f"{group}.")] = content
                member, content = group, groups[group]
        return groups


class PlainProgram:
    """A program and its arguments, with no shell in between."""

    def __init__(self, words: Sequence[str], known: Collection[str]) -> None:
        self.words = [TextTemplate.parse(word, known) for word in words]
        self.arguments = self.words[1:]
        self.templates = self.words

    def argv(
        self, values: Mapping[str, Json], args: Sequence[str], parser: ScriptParser
    ) -> list[str]:
        """Return the words to run. `args` are those that `{args}` becomes."""
        _require_program(self.words[0], values)
        omitted = _omitted(self.words, values, args)
        argv: list[str] = []
        for position, word in enumerate(self.words):
            if position in omitted:
                continue
            previous = argv[-1] if argv else ""
            if word == ARGS:
                argv += args
            elif (words := _respelled(word, values, previous, parser)) is not None:
                argv[len(argv) - (word.text == HOLE) :] = words
            else:
                argv.append(word.joined(_texts(word, values, parser)))
        return argv


class ShellProgram:
    """A script for `/bin/sh`, into which values are quoted."""

    def __init__(self, script: str, known: Collection[str]) -> None:
        self._script = TextTemplate.parse(script, known)
        offsets = [
            offset for offset, character in enumerate(self._script.text) if character == HOLE
        ]
        self._placeholder_at = dict(zip(offsets, self._script.placeholders, strict=True))
        try:
            self._commands = simple_commands(self._script.text)
        except UnsafeHoleError as error:
            placeholder = self._placeholder_at[error.offset]
            raise InputError(
                f"{placeholder} is {error.place}, where its value cannot be quoted safely. Set a "
                f"variable first, as in `value={placeholder}; ...`, and use $value there. To pass "
                f"it on as plain text, write {{{placeholder}}}."
            ) from None
        words = [word for command in self._commands for word in command]
        self.words = [
            self._template(word) for word in words if word.role in ("program", "argument")
        ]
        self.arguments = [self._template(word) for word in words if word.role == "argument"]
        self.templates = [self._template(word) for word in words]

    def argv(
        self, values: Mapping[str, Json], args: Sequence[str], parser: ScriptParser
    ) -> list[str]:
        """Return the words that run the filled script. `args` are those that `{args}` becomes."""
        commands = (self._edits(words, values, args, parser) for words in self._commands)
        edits = [edit for command in commands for edit in command]
        # Placeholders in comments belong to no word, and stay as they were written.
        edits += [
            (offset, offset + 1, str(placeholder))
            for offset, placeholder in self._placeholder_at.items()
        ]
        return ["/bin/sh", "-c", _edited(self._script.text, edits)]

    def _template(self, word: Word) -> TextTemplate:
        return TextTemplate(
            word.text, tuple(self._placeholder_at[hole.offset] for hole in word.holes)
        )

    def _edits(
        self,
        words: list[Word],
        values: Mapping[str, Json],
        args: Sequence[str],
        parser: ScriptParser,
    ) -> list[_Edit]:
        """Return the edits that fill the placeholders of one simple command."""
        replacements = self._replacements(words, values, args)
        edits: list[_Edit] = []
        for previous, word in pairwise([Word(0), *words]):
            template = self._template(word)
            if word.start in replacements:
                edits.append((word.start, word.end, replacements[word.start]))
            elif template == ARGS:
                edits.append((word.start, word.end, shlex.join(args)))
            elif (respelled := _respelled(template, values, previous.text, parser)) is not None:
                first = previous if template.text == HOLE else word
                edits.append((first.start, word.end, shlex.join(respelled)))
            else:
                texts = _texts(template, values, parser)
                for hole, text in zip(word.holes, texts, strict=True):
                    edits.append((hole.offset, hole.offset + 1, hole.quoted(text)))
        return edits

    def _replacements(
        self, words: list[Word], values: Mapping[str, Json], args: Sequence[str]
    ) -> dict[int, str]:
        """Return the text that replaces each omitted word, by the word's offset."""
        replacements = {
            word.start: "" for word in words if _lacks_value(self._template(word), values)
        }
        if len(replacements) == len(words):
            replacements[words[0].start] = ":"  # An empty command would be a syntax error.
        called = [word for word in words if word.role in ("program", "argument")]
        templates = [self._template(word) for word in called]
        if templates:
            _require_program(templates[0], values)
        if program_of(words) in _TESTS:
            return replacements | {
                word.start: "''" for word in called if word.start in replacements
            }
        return replacements | {
            called[position].start: "" for position in _omitted(templates, values, args)
        }


def _texts(word: TextTemplate, values: Mapping[str, Json], parser: ScriptParser) -> list[str]:
    """Return the text for each of a word's placeholders."""
    if len(word.placeholders) == 1 and word.text.endswith(HOLE):
        (only,) = word.placeholders
        return [parser.spell(only, values[only.name], word.text[:-1])]
    return [placeholder.text(values[placeholder.name]) for placeholder in word.placeholders]


def _respelled(
    word: TextTemplate, values: Mapping[str, Json], previous: str, parser: ScriptParser
) -> list[str] | None:
    """Return the words in place of `--flag {x}` or `--flag={x}`, if the parser needs others."""
    flag = previous if word.text == HOLE else word.text.removesuffix(f"={HOLE}")
    if len(word.placeholders) != 1 or (only := word.placeholders[0]).spec:
        return None
    return parser.words_for(flag, only.name, values[only.name])


def _lacks_value(word: TextTemplate, values: Mapping[str, Json]) -> bool:
    return word != ARGS and not word.has_values(values)


def _require_program(program: TextTemplate, values: Mapping[str, Json]) -> None:
    if not program.has_values(values):
        raise InputError(
            f"the program {program} has no value in this trial, so there is nothing to run. "
            "Name it with a parameter that is always active."
        )


def _omitted(
    words: Sequence[TextTemplate], values: Mapping[str, Json], args: Sequence[str]
) -> set[int]:
    """Return the positions of the words that have no value in this trial, and of their flags."""
    valueless = {position for position, word in enumerate(words) if _lacks_value(word, values)}
    # `{args}` can continue a run of `name=value` words, but is never the flag of the next word.
    args_text = f"{args[0]} {HOLE}" if args else HOLE
    return omitted_positions(
        [args_text if word == ARGS else word.text for word in words], valueless
    )


def _edited(text: str, edits: list[_Edit]) -> str:
    """Apply the edits to the text. Where they overlap, the outermost or else the first wins."""
    pieces = []
    position = 0
    for start, end, replacement in sorted(edits, key=lambda edit: (edit[0], -edit[1])):
        if start >= position:
            pieces += [text[position:start], replacement]
            position = end
    return "".join(pieces) + text[position:]


def _variable_names(names: Sequence[str], may_clash: bool) -> dict[str, str]:
    """Return the name of each parameter's environment variable.

    A name that two parameters would share is an error. With `may_clash`, it is left out instead.
    """
    owners: dict[str, str] = {}
    shared = set()
    for name in names:
        variable = "PARAM_" + re.sub(r"[^A-Z0-9_]", "_", name.upper().replace(".", "__"))
        if owners.setdefault(variable, name) != name and may_clash:
            shared.add(variable)
        elif owners[variable] != name:
            raise InputError(
                f"{owners[variable]!r} and {name!r} would both be {variable} in the command's "
                "environment. Rename one of them.",
                ("space", *name.split(".")),
            )
    return {name: variable for variable, name in owners.items() if variable not in shared}


def _length_flag(words: Sequence[TextTemplate], env: Mapping[str, TextTemplate]) -> str | None:
    """Return the flags or variables that pass `{trial.max_steps}` or `{trial.until}`.

    The result is empty for a positional argument, and None if neither placeholder is used.
    """
    flags = [word.text if word.text.startswith("-") else "" for word in words]
    found = [
        word.text.partition(HOLE)[0] or name
        for name, word in (*zip(["", *flags], words, strict=False), *env.items())
        if any(
            placeholder.name in ("trial.max_steps", "trial.until")
            for placeholder in word.placeholders
        )
    ]
    return " ".join(found) if found else None


def _filled(templates: Mapping[str, TextTemplate], values: Mapping[str, Json]) -> dict[str, str]:
    filled = {}
    for name, template in templates.items():
        if template.has_values(values):
            with under(name):
                filled[name] = template.fill(values)
    return filled


def _count_args(template: TextTemplate) -> int:
    return sum(placeholder.name == "args" for placeholder in template.placeholders)


def _misplaced_args() -> InputError:
    return InputError(
        "{args} becomes several arguments, so it must stand alone as a word after the program, "
        "as in `python train.py {args}`."
    )


def _check_required_pairs(command: Command, uses: frozenset[str]) -> None:
    """Raise `InputError` for a placeholder or an option that does nothing without another."""
    loads = "trial.load" in uses
    add_load = "Add an argument such as --resume={trial.load}"
    if command.args and "args" not in uses:
        raise InputError(
            "it sets the style of {args}, which the command lacks. Add {args} to the command.",
            ("args",),
        )
    if command.base_config and "trial.config" not in uses:
        raise InputError(
            "the command is never given its patched copy of this file. "
            "Add an argument such as --config={trial.config}.",
            ("base_config",),
        )
    if command.checkpoints and not loads:
        raise InputError(
            f"the command is never told which checkpoint to go on from. {add_load}.",
            ("checkpoints",),
        )
    if command.checkpoints and "trial.save" in uses:
        raise InputError(
            "the command saves to {trial.save} as well. Remove `checkpoints`, or have the script "
            "save in {trial.dir} instead.",
            ("checkpoints",),
        )
    if "trial.save" in uses and not loads:
        raise InputError(
            f"what is saved to {{trial.save}} would never be loaded. {add_load}, or save to "
            "{trial.dir} if the script cannot resume.",
            ("command",),
        )
    if "trial.until" in uses and not loads:
        raise InputError(
            f"a trial that stops at {{trial.until}} could not go on. {add_load}, or use "
            "{trial.max_steps} if the script cannot resume.",
            ("command",),
        )
    if loads and "trial.save" not in uses and not command.checkpoints:
        raise InputError(
            "{trial.load} would never have a checkpoint to load. Add an argument such as "
            '--save={trial.save}, or name what the script saves: `checkpoints: "checkpoint-*"`.',
            ("command",),
        )
