"""Puts a trial's values into the words of a command, with or without a shell.

`CommandLine` holds one program for a fresh start, and one with the words of `on_resume` added.
"""

import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise

from tunery.command.arguments import ScriptParser
from tunery.command.braces import Placeholder, TextTemplate
from tunery.command.shell import UnsafeHoleError, Word, program_of, script_place, simple_commands
from tunery.command.words import HOLE, omitted_positions, without_env
from tunery.model.errors import InputError
from tunery.model.values import Json

ARGS = TextTemplate(HOLE, (Placeholder("args"),))
"""The word `{args}`, which becomes any number of words."""

# These commands count their operands. So an operand without a value must be empty, not absent.
_TESTS = {"[", "[[", "test", "case"}
# These commands prepare for a training or pass on its output. They are never the training.
_HELPERS = {None, "cd", "source", ".", "export", "set", "mkdir", "echo", "tee"}
_Edit = tuple[int, int, str]
"""The start and the end of a span of a script, and the text that replaces it."""


class PlainProgram:
    """A program and its arguments, with no shell in between."""

    def __init__(self, words: Sequence[TextTemplate]) -> None:
        self.words = list(words)
        self.arguments = self.words[1:]
        self.templates = self.words

    def extended(self, added: Sequence[TextTemplate]) -> "PlainProgram":
        """Return the program with more arguments at its end."""
        _refuse_inner_script([word.text for word in self.words])
        return PlainProgram([*self.words, *added])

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
            elif word.spread:
                argv += parser.spread(previous, word.spread, values[word.spread.name])
            elif (words := _respelled(word, values, previous, parser)) is not None:
                argv[len(argv) - (word.text == HOLE) :] = words
            else:
                argv.append(word.joined(_texts(word, values, parser)))
        return argv


class ShellProgram:
    """A script for `/bin/sh`, into which values are quoted."""

    def __init__(self, script: TextTemplate) -> None:
        self._script = script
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

    def extended(self, added: Sequence[TextTemplate]) -> "ShellProgram":
        """Return the script with more arguments for its program. Refuse if it has several."""
        commands = [words for words in self._commands if program_of(words) not in _HELPERS]
        if len(commands) != 1:
            raise _unknown_program()
        called = [word for word in commands[0] if word.role in ("program", "argument")]
        _refuse_inner_script([word.text for word in called])
        before, after = self._script.text[: called[-1].end], self._script.text[called[-1].end :]
        text = " ".join([before, *(shlex.quote(word.text) for word in added)]) + after
        placeholders, place = list(self._script.placeholders), before.count(HOLE)
        placeholders[place:place] = [each for word in added for each in word.placeholders]
        return ShellProgram(TextTemplate(text, tuple(placeholders)))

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
            elif spread := template.spread:
                items = parser.spread(previous.text, spread, values[spread.name])
                edits.append((word.start, word.end, shlex.join(items)))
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


def _refuse_inner_script(words: Sequence[str]) -> None:
    """Raise `InputError` for `sh -c SCRIPT`, unless the script passes its arguments on."""
    words = without_env(words)
    place = script_place(words)
    # The first word after the script is `$0`, which `$@` leaves out.
    if place is not None and not ("$@" in words[place] and words[place + 1 :]):
        raise _unknown_program()


def _unknown_program() -> InputError:
    return InputError(
        "it is not certain which program of the shell command should get these arguments. Move the "
        'command into a script that passes "$@" to the training, or set `on_resume: []` and have '
        "the command test whether {trial.load} is empty."
    )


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
    if word.spread and values.get(word.spread.name) in ([], ()):
        return True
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
