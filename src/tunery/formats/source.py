"""A file's text, and which of the three formats it is in."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tunery.formats import limits, slips
from tunery.formats.faults import LineError, excerpt, line_at
from tunery.formats.text import read_text
from tunery.model.values import Json


class Format(StrEnum):
    YAML = "yaml"
    JSON = "json"
    TOML = "toml"


_BY_SUFFIX = {
    ".yaml": Format.YAML,
    ".yml": Format.YAML,
    ".json": Format.JSON,
    ".jsonc": Format.JSON,
    ".toml": Format.TOML,
}
_EXAMPLES = {
    Format.YAML: "`name: value`, one to a line",
    Format.JSON: '`{"name": value}`',
    Format.TOML: "`name = value`, one to a line",
}
_PREAMBLE = re.compile(r"(?:\s++|#.*+)*+")
_PYTHON = re.compile(r'import \w|from [\w.]+ import |def \w+\(|class \w+[:(]|"""')
_JSON = re.compile(r'/[/*]|\{\s*["}/]')
_TOML = re.compile(r"""\[\[?[\w.\-"' ]+\]|[\w.\-"' \t]+=""")


@dataclass(frozen=True)
class Source:
    text: str
    format: Format

    @classmethod
    def read(cls, path: Path) -> "Source":
        text, suffix = read_text(path), path.suffix.lower()
        line, opening = _opening(text)
        if suffix in (".py", ".ipynb") or _PYTHON.match(opening):
            raise LineError(
                "this is a Python script, not a YAML, JSON or TOML file. To tune a script, write "
                f"a sweep file that names it, as in `command: python {path.stem}.py --lr {{lr}}`."
            )
        if opening.startswith("```"):
            raise LineError("this is a Markdown code fence. Remove both ``` lines.", line)
        kind = _BY_SUFFIX.get(suffix) or _format_of(opening)
        limits.refuse_at_a_glance(text, is_json=kind is Format.JSON)
        return cls(text, kind)

    def require_settings(self, data: Json) -> dict[str, Json]:
        """`data`, as read from this text, if it is a mapping."""
        mend = f"Write settings as {_EXAMPLES[self.format]}."
        line, opening = _opening(self.text)
        if data is None or not opening:
            raise LineError(f"the file is empty. {mend}")
        if isinstance(data, dict):
            return data
        found = "a list" if isinstance(data, list) else f"just {excerpt(opening)}"
        slip = slips.explain(opening.partition("\n")[0])
        raise LineError(slip or f"the file holds {found}, not a mapping of settings. {mend}", line)


def _opening(text: str) -> tuple[int, str]:
    """The first line that is neither blank nor a comment: its number, and how it goes on."""
    start = _PREAMBLE.sub("", text, count=1)
    return line_at(text, len(text) - len(start)), start[:200]


def _format_of(opening: str) -> Format:
    if _JSON.match(opening):
        return Format.JSON
    return Format.TOML if _TOML.match(opening) else Format.YAML
