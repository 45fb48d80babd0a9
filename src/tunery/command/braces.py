"""Finds the placeholders in a text, among its other braces, and formats values for them.

`placeholders.py` uses it for each word of a command.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from tunery.command.words import HOLE
from tunery.model.errors import InputError, unknown
from tunery.model.values import Json

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<body>[^{}]+)\}")
_SINGLE_BRACES = re.compile(r"(?<!\$)\{([^{}]+)\}")
_NAME = re.compile(r"[^\W\d][\w-]*(?:\.[\w-]+)*")
_MEANT_AS_SPEC = re.compile(r"""[^\s:'"]*""")
YAML_FORMAT = "yaml"
"""The format that writes `true`, `false` and `null` where Python writes `True` and so on."""
_HUGE_WIDTH = re.compile(r"\d{5}")
_UNPASSABLE = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class Placeholder:
    """A `{name}` or a `{name:spec}`, where `spec` is one of Python's formats or `yaml`."""

    name: str
    spec: str = ""
    spreads: bool = False
    """True for `{*name}`, which becomes one word for each item of a list."""

    def __str__(self) -> str:
        name = f"*{self.name}" if self.spreads else self.name
        return f"{{{name}:{self.spec}}}" if self.spec else f"{{{name}}}"

    def check(self, known: Collection[str]) -> None:
        """Raise `InputError` for an unknown name or a malformed format."""
        if self.name not in known:
            raise InputError(
                f"{unknown('placeholder', self.name, known)} "
                f"To pass {self} on as plain text, write {{{self}}}."
            )
        if self.spec != YAML_FORMAT and not _is_format_spec(self.spec):
            raise InputError(
                f"{self.spec!r} in {self} is not a format. Use one of Python's, such as .3g or "
                f"04d, or write {{{self}}} to pass it on as plain text."
            )

    def text(self, value: Json) -> str:
        """Return the text that replaces the placeholder for this value."""
        if not self.spec:
            return as_text(self.name, value)
        if self.spec == YAML_FORMAT:
            is_constant = value is None or isinstance(value, bool)
            return json.dumps(value) if is_constant else as_text(self.name, value)
        try:
            formatted = format(value, self.spec)
        except (TypeError, ValueError, OverflowError):
            raise InputError(
                f"the format in {self} does not suit the value {value!r}. "
                f"Use one that suits every value of {self.name}, or plain {{{self.name}}}."
            ) from None
        return as_text(self.name, formatted)


@dataclass(frozen=True)
class TextTemplate:
    """A text with a `HOLE` in the place of each of its placeholders."""

    text: str
    placeholders: tuple[Placeholder, ...]

    @classmethod
    def parse(cls, source: str, known: Collection[str]) -> "TextTemplate":
        """Find all that looks like a placeholder, valid or not. `{{name}}` becomes `{name}`."""
        placeholders = []

        def replace(match: re.Match[str]) -> str:
            placeholder = _placeholder(match["escaped"] or match["body"], known)
            if placeholder is None:
                return match[0]
            if match["escaped"]:
                return match[0][1:-1]
            placeholders.append(placeholder)
            return HOLE

        text = _BRACES.sub(replace, source)
        return cls(text, tuple(placeholders))

    def __str__(self) -> str:
        return self.joined(map(str, self.placeholders))

    @property
    def spread(self) -> Placeholder | None:
        """The `{*name}` that is the whole text, or None if the text is anything else."""
        return self.placeholders[0] if self.text == HOLE and self.placeholders[0].spreads else None

    def has_values(self, values: Mapping[str, Json]) -> bool:
        return all(placeholder.name in values for placeholder in self.placeholders)

    def fill(self, values: Mapping[str, Json]) -> str:
        """Return the text with the values in place of its placeholders."""
        return self.joined(
            placeholder.text(values[placeholder.name]) for placeholder in self.placeholders
        )

    def joined(self, fillings: Iterable[str]) -> str:
        """Return the text with the given strings in its holes, in order."""
        first, *rest = self.text.split(HOLE)
        return first + "".join(filling + text for filling, text in zip(fillings, rest, strict=True))


def literal(text: str, known: Collection[str]) -> str:
    """Escape the braces in `text`, so that a command passes it to the program unchanged."""
    return _SINGLE_BRACES.sub(
        lambda match: f"{{{match[0]}}}" if _placeholder(match[1], known) else match[0], text
    )


def as_text(name: str, value: Json) -> str:
    """Format a scalar with `str`, and a list or a mapping as JSON. `name` is for errors."""
    is_compound = isinstance(value, list | tuple | dict)
    text = json.dumps(value, ensure_ascii=False) if is_compound else str(value)
    check_passable(f"the value of {name}", text)
    return text


def check_passable(subject: str, text: str) -> None:
    """Raise `InputError` if the system can't put the text in an argument or a variable."""
    if match := _UNPASSABLE.search(text):
        character = "a NUL character" if match[0] == "\0" else f"the broken character {match[0]!r}"
        raise InputError(f"{subject} holds {character}, which no program can be given. Remove it.")


def _placeholder(body: str, known: Collection[str]) -> Placeholder | None:
    """Parse the text between two braces. Return None if it was not meant as a placeholder."""
    if body in known:
        return Placeholder(body)
    name, _, spec = body.removeprefix("*").partition(":")
    if not _MEANT_AS_SPEC.fullmatch(spec):  # Such as YAML's {lr: 0.1}.
        return None
    if name in known or (_NAME.fullmatch(name) and _is_format_spec(spec)):
        return Placeholder(name, spec, spreads=body.startswith("*"))
    return None


def _is_format_spec(spec: str) -> bool:
    return not _HUGE_WIDTH.search(spec) and any(_suits(spec, sample) for sample in (0, 0.0, ""))


def _suits(spec: str, value: Json) -> bool:
    try:
        format(value, spec)
    except ValueError:
        return False
    return True
