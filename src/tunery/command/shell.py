"""Reads a POSIX shell script just well enough to put any text into it safely.

It serves commands with `shell: true`. It finds the simple commands, their words, and the quotes
around each `HOLE`. Where shells disagree or quoting does not protect a value, a hole is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from tunery.command.words import ASSIGNMENT, HOLE, refuse_folded_continuation, unclosed_error
from tunery.model.errors import InputError

Role = Literal["assignment", "program", "argument", "redirection"]

_MAX_DEPTH = 32
_KEYWORDS = {"!", "{", "}", "if", "then", "elif", "else", "fi", "while", "until", "do", "done"}
_EVALUATORS = {"eval", "trap", "let"}
_SHELL = re.compile(r"(?:/\S*/)?(?:ba|da|z)?sh")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*")

_BLANKS = re.compile(r"(?:[ \t]|\\\n|#[^\n]*)+")
_SEPARATOR = re.compile(r"[\n;&|()]")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|>>|[<>]&|<>|>\||[<>])")
_PLAIN = re.compile(rf"""[^ \t\n;&|()<>'"\\$`{HOLE}]+""")
_PLAIN_IN_QUOTES = re.compile(rf'[^"\\$`{HOLE}]+')
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_ESCAPE = re.compile(r"\\(.?)", re.DOTALL)
_BACKTICKS = re.compile(r"`(?:[^`\\]|\\.)*`", re.DOTALL)
_DOLLAR_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_DOLLAR = re.compile(r"\$\$?")
_SPLIT_OPERATOR = re.compile(r"\$(?:\\\n)+|<(?:\\\n)+<|\$?\((?:\\\n)+\(")
_BRACKETED = {"$((": "))", "((": "))", "${": "}", "$[": "]"}


class UnsafeHoleError(Exception):
    """No quoting could keep a value at `offset` from being split or run."""

    def __init__(self, offset: int, place: str) -> None:
        super().__init__(offset, place)
        self.offset = offset
        self.place = place


@dataclass(frozen=True)
class Hole:
    """A place for a value, and the kind of quote that is open there, if any."""

    offset: int
    quote: str

    def quoted(self, text: str) -> str:
        """Quote `text` for this hole.

        Even `if`, `A=b` and `2` need quotes, so every text gets them.
        """
        inside = text.replace("'", r"'\''")
        return inside if self.quote == "'" else f"{self.quote}'{inside}'{self.quote}"


@dataclass
class Word:
    """A word of the script, from `start` to `end`. A redirection includes its operator."""

    start: int
    end: int = 0
    role: Role = "argument"
    text: str = ""
    """The word without its quotes, and with one `HOLE` for each of `holes`."""
    holes: list[Hole] = field(default_factory=list)


def simple_commands(script: str) -> list[list[Word]]:
    """Return the words of each command in the script, including those inside `$(...)`."""
    scanner = _Scanner(script)
    scanner.read_commands()
    commands = sorted(filter(None, scanner.commands), key=lambda words: words[0].start)
    for words in commands:
        holes = [hole for word in words if word.role == "argument" for hole in word.holes]
        if holes and (program := program_of(words)) in _EVALUATORS:
            raise UnsafeHoleError(holes[0].offset, f"in the code given to `{program}`")
    return commands


def program_of(words: list[Word]) -> str | None:
    """Return what a simple command runs, or None if it only sets variables or redirects."""
    return next((word.text for word in words if word.role == "program"), None)


def split_at_holes(script: str) -> tuple[str, list[tuple[Hole | None, str]]]:
    """Return the text before the first hole, and a list of each hole with the text after it.

    A hole inside a comment is given as None.
    """
    words = [word for command in simple_commands(script) for word in command]
    holes = {hole.offset: hole for word in words for hole in word.holes}
    first, *rest = script.split(HOLE)
    pieces, offset = [], len(first)
    for following in rest:
        pieces.append((holes.get(offset), following))
        offset += 1 + len(following)
    return first, pieces


def assignments(words: list[Word]) -> list[Word]:
    """Return the words of a simple command that set a variable, also after `export` or `env`."""
    found = [word for word in words if word.role == "assignment"]
    if program_of(words) in ("export", "env", "/usr/bin/env"):
        operands = (w for w in words if w.role == "argument" and not w.text.startswith("-"))
        found += takewhile(lambda word: ASSIGNMENT.match(word.text), operands)
    return found


def script_place(argv: Sequence[object]) -> int | None:
    """Return the index of the script in words such as `sh -c SCRIPT`, or None if there is none."""
    if not argv or not _SHELL.fullmatch(str(argv[0])):
        return None
    flags = (index for index, word in enumerate(argv[:-1]) if _SCRIPT_FLAG.fullmatch(str(word)))
    return next((index + 1 for index in flags), None)


class _Scanner:
    """Reads a script from left to right, and collects its simple commands."""

    def __init__(self, script: str) -> None:
        self.commands: list[list[Word]] = []
        self._script = script
        self._position = 0
        self._depth = 0
        self._awaited_delimiters: list[re.Pattern[str]] = []
        self._gave_up = False

    def read_commands(self) -> None:
        """Read to the end of the script, or of the `$(...)` that is open."""
        words = self._new_command()
        subshells = 0
        while self._position < len(self._script):
            if self._take(_BLANKS) or self._skip_split_operator():
                continue
            if self._at("(("):
                self._skip_bracketed("((")
            elif separator := self._take(_SEPARATOR):
                subshells += {"(": 1, ")": -1}.get(separator[0], 0)
                if self._depth and subshells < 0:
                    return
                if separator[0] == "\n":
                    self._skip_here_documents()
                words = self._new_command()
            elif operator := self._take(_REDIRECTION):
                words.append(self._read_redirection(operator))
            else:
                self._add_word(words)
        if self._depth:
            self._never_closed("$(")

    def _new_command(self) -> list[Word]:
        self.commands.append([])
        return self.commands[-1]

    def _add_word(self, words: list[Word]) -> None:
        word = self._read_word()
        source = self._script[word.start : word.end]
        refuse_folded_continuation(source)
        if all(earlier.role in ("assignment", "redirection") for earlier in words):
            if source in _KEYWORDS:
                return
            word.role = "assignment" if ASSIGNMENT.match(source) else "program"
            if source == "case" and self._depth:  # Its patterns end in what looks like our `)`.
                self._give_up("a `case` inside $(...)")
        words.append(word)

    def _read_redirection(self, operator: re.Match[str]) -> Word:
        self._take(_BLANKS)
        word = self._read_word()
        word.start, word.role = operator.start(), "redirection"
        if operator[1] in ("<<", "<<-"):
            self._refuse_holes(word.start, word.end, "in a here-document")
            indent = r"\t*" if operator[1] == "<<-" else ""
            delimiter = re.compile(rf"^{indent}{re.escape(word.text)}$\n?", re.MULTILINE)
            self._awaited_delimiters.append(delimiter)
        return word

    def _read_word(self) -> Word:
        word = Word(self._position)
        while True:
            if self._at("'"):
                self._read_single_quoted(word)
            elif self._at('"'):
                self._read_double_quoted(word)
            elif not self._read_piece(word, quote=""):
                word.end = self._position
                return word

    def _read_single_quoted(self, word: Word) -> None:
        match = self._take(_SINGLE_QUOTED)
        if match is None:
            raise unclosed_error("'")
        word.text += match[1]
        word.holes += [Hole(at, "'") for at in range(*match.span()) if self._script[at] == HOLE]

    def _read_double_quoted(self, word: Word) -> None:
        self._position += 1
        while self._read_piece(word, quote='"'):
            pass
        if self._at('"'):
            self._position += 1
        else:
            self._never_closed('"')

    def _read_piece(self, word: Word, quote: str) -> bool:
        """Add plain text, a hole, an escape or an expansion to the word.

        Return False if none is next.
        """
        if plain := self._take(_PLAIN_IN_QUOTES if quote else _PLAIN):
            word.text += plain[0]
        elif self._at(HOLE):
            word.text += HOLE
            word.holes.append(Hole(self._position, quote))
            self._position += 1
        elif escape := self._take(_ESCAPE):
            self._refuse_holes(*escape.span(), "after a backslash")
            if escape[1] != "\n":
                word.text += escape[0] if quote and escape[1] not in '$`"\\' else escape[1]
        elif self._at("$") or self._at("`"):
            word.text += self._read_expansion(quote)
        else:
            return False
        return True

    def _read_expansion(self, quote: str) -> str:
        start = self._position
        if self._skip_split_operator():
            return ""
        if opening := next(filter(self._at, _BRACKETED), None):
            self._skip_bracketed(opening)
        elif self._at("$("):
            self._read_substitution()
            return "$(...)"
        elif self._take(_BACKTICKS):
            self._refuse_holes(start, self._position, "inside backticks")
        elif not quote and self._take(_DOLLAR_QUOTED):
            self._check_skipped(start, "$'...'")
        elif not self._take(_DOLLAR):
            raise unclosed_error("`")
        return self._script[start : self._position]

    def _read_substitution(self) -> None:
        if self._depth == _MAX_DEPTH:
            raise InputError(f"$(...) is nested over {_MAX_DEPTH} deep. Move it into a script.")
        self._position += len("$(")
        self._depth += 1
        self.read_commands()
        self._depth -= 1

    def _skip_bracketed(self, opening: str) -> None:
        start, closing = self._position, _BRACKETED[opening]
        nesting = 0
        for offset in range(start, len(self._script)):
            character = self._script[offset]
            nesting += (character == opening[-1]) - (character == closing[-1])
            if character == closing[-1] and nesting == 0:
                self._position = offset + 1
                self._check_skipped(start, f"{opening}...{closing}")
                return
        self._give_up(f"an unclosed {opening}")

    def _check_skipped(self, start: int, construct: str) -> None:
        """Refuse holes in skipped text, and give up if a lone quote makes its end unsure."""
        self._refuse_holes(start, self._position, f"inside {construct}")
        skipped = self._script[start : self._position]
        if any(skipped.count(quote) % 2 for quote in "'\"`"):
            self._give_up(f"a {construct} with a lone quote in it")

    def _skip_here_documents(self) -> None:
        for delimiter in self._awaited_delimiters:
            last_line = delimiter.search(self._script, self._position)
            end = last_line.end() if last_line else len(self._script)
            self._refuse_holes(self._position, end, "in a here-document")
            self._position = end
        self._awaited_delimiters.clear()

    def _skip_split_operator(self) -> bool:
        if split := self._take(_SPLIT_OPERATOR):
            self._give_up("an operator that is split over two lines")
        return split is not None

    def _give_up(self, cause: str) -> None:
        """Leave the rest of the script unread, which is safe as long as no value goes there."""
        self._refuse_holes(self._position, len(self._script), f"after {cause}")
        self._position = len(self._script)
        self._gave_up = True

    def _never_closed(self, opening: str) -> None:
        if not self._gave_up:
            raise unclosed_error(opening)

    def _refuse_holes(self, start: int, end: int, place: str) -> None:
        if (offset := self._script.find(HOLE, start, end)) >= 0:
            raise UnsafeHoleError(offset, place)

    def _at(self, text: str) -> bool:
        return self._script.startswith(text, self._position)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match the pattern at the current position, and move past it if it matches."""
        if match := pattern.match(self._script, self._position):
            self._position = match.end()
        return match
