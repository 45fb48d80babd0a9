"""The two ways from a command to an `argv`: word by word, or as a script for the shell."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from tunery.command.braces import Form, Placeholder
from tunery.command.shell import UnsafeHoleError, Word, program_of, simple_commands
from tunery.command.spelling import Parser
from tunery.command.words import HOLE, left_out
from tunery.model.errors import InputError
from tunery.model.values import Json

ARGS = Form(HOLE, (Placeholder("args"),))
"""The one word that becomes any number of them."""

# These count their operands, so one that has no value must be empty, not absent.
_TESTS = {"[", "[[", "test", "case"}

_Edit = tuple[int, int, str]


class PlainProgram:
    """A program and its arguments, with no shell in between."""

    def __init__(self, words: Sequence[str], known: Collection[str]) -> None:
        self.words = [Form.parse(word, known) for word in words]
        self.arguments = self.words[1:]
        self.forms = self.words

    def argv(self, values: Mapping[str, Json], args: Sequence[str], parser: Parser) -> list[str]:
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
        self._script = Form.parse(script, known)
        offsets = [at for at, character in enumerate(self._script.text) if character == HOLE]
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
        self.words = [self._form(word) for word in words if word.role in ("program", "argument")]
        self.arguments = [self._form(word) for word in words if word.role == "argument"]
        self.forms = [self._form(word) for word in words]

    def argv(self, values: Mapping[str, Json], args: Sequence[str], parser: Parser) -> list[str]:
        commands = (self._edits(words, values, args, parser) for words in self._commands)
        edits = [edit for command in commands for edit in command]
        # Placeholders in comments belong to no word, and stay as they were written.
        edits += [(at, at + 1, str(each)) for at, each in self._placeholder_at.items()]
        return ["/bin/sh", "-c", _edited(self._script.text, edits)]

    def _form(self, word: Word) -> Form:
        return Form(word.text, tuple(self._placeholder_at[hole.offset] for hole in word.holes))

    def _edits(
        self, words: list[Word], values: Mapping[str, Json], args: Sequence[str], parser: Parser
    ) -> list[_Edit]:
        stand_ins = self._stand_ins(words, values, args)
        edits: list[_Edit] = []
        for previous, word in pairwise([Word(0), *words]):
            form = self._form(word)
            if word.start in stand_ins:
                edits.append((word.start, word.end, stand_ins[word.start]))
            elif form == ARGS:
                edits.append((word.start, word.end, shlex.join(args)))
            elif (respelled := _respelled(form, values, previous.text, parser)) is not None:
                first = previous if form.text == HOLE else word
                edits.append((first.start, word.end, shlex.join(respelled)))
            else:
                texts = _texts(form, values, parser)
                for hole, text in zip(word.holes, texts, strict=True):
                    edits.append((hole.offset, hole.offset + 1, hole.quoted(text)))
        return edits

    def _stand_ins(
        self, words: list[Word], values: Mapping[str, Json], args: Sequence[str]
    ) -> dict[int, str]:
        """What takes the place of each word that is left out, by where the word starts."""
        stand_ins = {word.start: "" for word in words if _lacks_value(self._form(word), values)}
        if len(stand_ins) == len(words):
            stand_ins[words[0].start] = ":"  # An empty command would be a syntax error.
        called = [word for word in words if word.role in ("program", "argument")]
        forms = [self._form(word) for word in called]
        if forms:
            _require_program(forms[0], values)
        if program_of(words) in _TESTS:
            return stand_ins | {word.start: "''" for word in called if word.start in stand_ins}
        return stand_ins | {called[at].start: "" for at in _omitted(forms, values, args)}


def _texts(word: Form, values: Mapping[str, Json], parser: Parser) -> list[str]:
    """Return the text for each of a word's placeholders."""
    if len(word.placeholders) == 1 and word.text.endswith(HOLE):
        (only,) = word.placeholders
        return [parser.spell(only, values[only.name], word.text[:-1])]
    return [each.text(values[each.name]) for each in word.placeholders]


def _respelled(
    word: Form, values: Mapping[str, Json], previous: str, parser: Parser
) -> list[str] | None:
    """Return the words in place of `--flag {x}` or `--flag={x}`, if the parser needs others."""
    flag = previous if word.text == HOLE else word.text.removesuffix(f"={HOLE}")
    if len(word.placeholders) != 1 or (only := word.placeholders[0]).spec:
        return None
    return parser.words_for(flag, only.name, values[only.name])


def _lacks_value(word: Form, values: Mapping[str, Json]) -> bool:
    return word != ARGS and not word.has_values(values)


def _require_program(program: Form, values: Mapping[str, Json]) -> None:
    if not program.has_values(values):
        raise InputError(
            f"the program {program} has no value in this trial, so there is nothing to run. "
            "Name it with a parameter that is always active."
        )


def _omitted(words: Sequence[Form], values: Mapping[str, Json], args: Sequence[str]) -> set[int]:
    valueless = {position for position, word in enumerate(words) if _lacks_value(word, values)}
    # `{args}` can go on a run of `name=value` words, but is nobody's flag.
    args_text = f"{args[0]} {HOLE}" if args else HOLE
    return left_out([args_text if word == ARGS else word.text for word in words], valueless)


def _edited(text: str, edits: list[_Edit]) -> str:
    """Replaces spans of the text. Of those that overlap, the outermost or else the first counts."""
    pieces = []
    position = 0
    for start, end, replacement in sorted(edits, key=lambda edit: (edit[0], -edit[1])):
        if start >= position:
            pieces += [text[position:start], replacement]
            position = end
    return "".join(pieces) + text[position:]
