"""Splits a command into words without a shell, and finds the words that a trial leaves out."""

import re
from collections.abc import Collection, Sequence

from tunery.model.errors import InputError

HOLE = "\0"
"""Marks where a placeholder was. No command can contain it, so it is never ambiguous."""
ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")

_BLANKS = re.compile(r"(?:[ \t\r\n]|\\\n|#[^\n]*)*")
_QUOTED = r"""\\(.?)|'([^']*)'|"((?:[^"\\]|\\.)*)\""""
_QUOTING = re.compile(_QUOTED, re.DOTALL)
_WORD = re.compile(rf"""(?:[^ \t\r\n'"\\]|{_QUOTED})+""", re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r'\\(?:\n|([$`"\\]))')
_OPERATOR = re.compile(r"\d?[<>].*|[|&;].*|.*[^\\];")
_FLAG = re.compile(rf"--?[^\W\d][^\s={HOLE}]*")
_SETTING = re.compile(r"[+~]*\w[\w./@-]*=")


def split_words(text: str, has_program: bool = True) -> list[str]:
    """Split and unquote as a POSIX shell would. Raise `InputError` for what needs a real shell."""
    words: list[str] = []
    position = 0
    while (position := _after_blanks(text, position)) < len(text):
        match = _WORD.match(text, position)
        if match is None:
            raise unclosed_error(text[position])
        _refuse_shell_syntax(match[0], is_first=has_program and not words)
        words.append(_QUOTING.sub(_unquoted, match[0]))
        position = match.end()
    return words


def without_env(words: Sequence[str]) -> Sequence[str]:
    """Remove a leading `env` that does nothing but start the program."""
    is_plain = len(words) > 1 and not words[1].startswith("-") and "=" not in words[1]
    return words[1:] if is_plain and words[0] in ("env", "/usr/bin/env") else words


def unclosed_error(opening: str) -> InputError:
    """Return the error for a quote or a bracket that is never closed."""
    return InputError(
        f"a {opening} is never closed. Close it, or put a backslash before it if it is plain text."
    )


def refuse_folded_continuation(word: str) -> None:
    """Raise `InputError` for a line's final backslash that YAML has joined to the next line."""
    if word.startswith("\\ "):
        raise InputError(
            "a backslash is followed by a space, so it continues no line. Remove it, or in YAML "
            "write `command: |`, which keeps the line breaks."
        )


def omitted_positions(words: Sequence[str], valueless: Collection[int]) -> set[int]:
    """Return the positions of the words to leave out: the `valueless` ones, and their flags."""
    flags = {
        position - 1
        for position in valueless
        if position > 0
        and _FLAG.fullmatch(words[position - 1])
        and not words[position].startswith("-")
        and not _more_settings_follow(words, position, valueless)
    }
    return {*valueless, *flags}


def _more_settings_follow(words: Sequence[str], start: int, valueless: Collection[int]) -> bool:
    """Return True if a run of `name=value` words begins at `start`, and one of them stays."""
    for position in range(start, len(words)):
        if not _SETTING.match(words[position]):
            break
        if position not in valueless:
            return True
    return False


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    return blanks.end() if blanks else position


def _unquoted(match: re.Match[str]) -> str:
    escaped, single_quoted, double_quoted = match.groups()
    if single_quoted is not None:
        return single_quoted
    if double_quoted is not None:
        return _ESCAPE_IN_QUOTES.sub(r"\1", double_quoted)
    return "" if escaped == "\n" else escaped or "\\"


def _refuse_shell_syntax(word: str, *, is_first: bool) -> None:
    refuse_folded_continuation(word)
    if is_first and (assignment := ASSIGNMENT.match(word)):
        raise InputError(
            f"the command starts by setting {assignment[0][:-1]}, but no shell runs it. "
            "Move the variable to `env`, or set `shell: true`."
        )
    if _OPERATOR.fullmatch(word):
        raise InputError(
            f"`{word}` needs a shell, but none runs the command. "
            "Set `shell: true`, or quote it if it is an argument."
        )
