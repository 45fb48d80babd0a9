"""Edits a script's arguments: it sets options among them, and takes secrets out of them."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from tunery.model.secrets import Redactor, is_secret, secrets_in
from tunery.scaffold.script import Option, Script

# These have the name of a secret: a tokenizer's special token, a count of tokens and a switch.
_NO_SECRET = re.compile(
    r"(?i)^[^=]*((pad|eos|bos|unk|sep|cls|mask|start|end|stop)[_-]token=|token=\d{1,6}$"
    r"|=(true|false|none|null)$)"
)
_OVERRIDE = re.compile(r"[+~]*\w[\w./@-]*=.*", re.DOTALL)


def with_values(words: Sequence[str], script: Script, values: Mapping[Option, str]) -> list[str]:
    """Return the arguments with each option set to its text, at the place where it is parsed."""
    edited = list(words)
    for option, text in values.items():
        if script.parser == "hydra":
            _set_override(edited, option.flag, text)
        else:
            _set_flag(edited, option, text, script)
    return edited


def _set_override(words: list[str], key: str, text: str) -> None:
    overrides = [n for n, word in enumerate(words) if _OVERRIDE.fullmatch(word)]
    given = [n for n in overrides if words[n].lstrip("+").startswith(f"{key}=")]
    for position in given:
        words[position] = f"{words[position].partition('=')[0]}={text}"
    if not given:
        # Hydra takes its overrides only as one run, with no flag among them.
        words.insert(overrides[-1] + 1 if overrides else len(words), f"{key}={text}")


def _set_flag(words: list[str], option: Option, text: str, script: Script) -> None:
    # A flag's value may be spelt like a subcommand, as in `--name fit fit`.
    with_value = {flag for each in script.options if each.type != "switch" for flag in each.flags}
    borders = [
        position
        for position, (previous, word) in enumerate(pairwise(["", *words]))
        if word in (*script.subcommands, "--") and previous not in with_value
    ]
    start = next((n + 1 for n in borders if words[n] == option.subcommand), 0)
    end = next((n for n in borders if n >= start), len(words))
    spellings = {flag.replace("_", "-") for flag in option.flags}
    is_given = False
    for position in range(start, end):
        flag, equals, _ = words[position].partition("=")
        if flag.replace("_", "-") in spellings and (equals or position + 1 < end):
            words[position + (not equals)] = f"{flag}={text}" if equals else text
            is_given = True
    if not is_given:
        words[end:end] = [option.flag, text]


def find_secrets(words: Sequence[str]) -> dict[int, tuple[str, str]]:
    """Return each secret value and the name of a variable to hold it, by its argument's position.

    If a variable in the environment has that value already, it is the one that is named.
    """
    hidden = Redactor(secrets_in({}, words))
    found: dict[int, tuple[str, str]] = {}
    for position, word in enumerate(words):
        name, equals, value = word.partition("=")
        if not equals or not re.fullmatch(r"[-+~]*[\w.-]+", name) or not value.strip("="):
            previous = words[position - 1] if position and not word.startswith("--") else ""
            name, value = previous if re.fullmatch(r"-[\w.-]+", previous) else "", word
        pair = f"{name}={value}"
        is_hidden = is_secret(name) or hidden.text(pair) != pair
        if value and is_hidden and not _NO_SECRET.search(pair):
            variable = re.sub(r"\W", "_", name.lstrip("-+~"), flags=re.ASCII).upper()
            if not is_secret(variable) or variable in (taken for _, taken in found.values()):
                variable = f"{variable or 'ARGUMENT'}_{position + 1}_SECRET"
            holders = [key for key, held in os.environ.items() if held == value and is_secret(key)]
            found[position] = (value, min(holders, default=variable))
    return found
