"""W&B's `program` and `command`, with its macros, as a native command."""

import os
import re
import shlex
from collections.abc import Collection, Mapping

from tunery.command.braces import literal
from tunery.command.words import split_words
from tunery.formats.translation import Translation
from tunery.formats.wandb.section import Section
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.values import Json

_DEFAULT = ["${env}", "${interpreter}", "${program}", "${args}"]
_FIXED = {"env": "/usr/bin/env", "interpreter": "python", "args_json_file": "{trial.config}"}
_VARIANTS = (
    "no_equals",
    "no_hyphens",
    "append_hydra",
    "override_hydra",
    "no_boolean_flags",
    "json",
)
_STYLES = {"args": "wandb", **{f"args_{variant}": f"wandb_{variant}" for variant in _VARIANTS}}
_MACROS = ("program", *_FIXED, *_STYLES)
_MACRO = re.compile(r"\$\{(\w+)\}")
_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")


class CommandWriter:
    """`names` are the space's, so that braces around one of them can be kept as text."""

    def __init__(self, sweep: Section, translation: Translation, names: Collection[str]) -> None:
        self._sweep = sweep
        self._translation = translation
        self._names = names

    def write(self, flags: Mapping[str, Json]) -> None:
        if "function" in flags:
            return
        sweep, translation = self._sweep, self._translation
        if "command" in flags:
            self._from_flag(flags["command"], is_script=bool(flags.get("shell")))
        elif sweep.get("command") is not None:
            translation.put("command", self._words(sweep.get("command")), sweep.key_of("command"))
        elif sweep.get("program") is not None:
            translation.put("command", self._words(_DEFAULT), sweep.key_of("program"))
        translation.data["capture"] = "wandb"

    def _from_flag(self, text: str, is_script: bool) -> None:
        """It has Tunery's placeholders, and may have W&B's macros as well."""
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
        macro = _MACRO.fullmatch(word)
        return self._macro(macro[1], ()) if macro and macro[1] in _MACROS else word

    def _in_script(self, macro: re.Match[str]) -> str:
        """Any other name in `${...}` is one of the shell's variables."""
        word = self._in_words(macro[0])
        return shlex.quote(word) if macro[1] == "program" else word

    def _words(self, items: Json) -> list[str]:
        key = self._sweep.key_of("command")
        if not isinstance(items, list):
            raise InputError("must be a list with one word in each item, as in `- python`.", key)
        words = [self._word(item, (*key, place)) for place, item in enumerate(items)]
        return [word for word in words if word is not None]

    def _word(self, item: Json, key: Key) -> str | None:
        if item is None or isinstance(item, list | dict):
            raise InputError(
                "must be one word of the command. Put it in quotes, or remove it.", key
            )
        if macro := _MACRO.fullmatch(str(item)):
            if macro[1] in _MACROS:
                return self._macro(macro[1], key)
            slip = unknown("macro", macro[1], _MACROS)
            self._translation.warn(f"it is left out, as by W&B: {slip}", key)
            return None
        text = literal(str(item), self._names)
        return _VARIABLE.sub(lambda found: self._variable(found[1], key), text)

    def _macro(self, name: str, key: Key) -> str:
        if name == "program":
            return self._program(key)
        if name in _FIXED:
            return _FIXED[name]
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
            self._translation.warn("only Windows reads `\\` as a folder's end. Write `/`.", place)
        return literal(program, self._names)

    def _variable(self, name: str, key: Key) -> str:
        if name in os.environ:
            return f"{{trial.env.{name}}}"
        self._translation.warn(f"{name} is not set, so its name is passed instead, as by W&B.", key)
        return name
