"""Tell which lines of the surface the manual shows."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
# These pages describe the insides and the measurements, and promise nothing.
NOT_MANUAL = {"architecture.md", "benchmarks.md"}

CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
NAME = re.compile(r"\w+")


@cache
def pages():
    """Return the code of each page: its blocks and what it has between backticks."""
    paths = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    texts = (path.read_text() for path in paths if path.name not in NOT_MANUAL)
    return [" ".join(CODE.findall(text)).replace("-", "_") for text in texts]


@cache
def names_by_page():
    return [{name.strip("_") for name in NAME.findall(page)} for page in pages()]


def shows(*names):
    """Tell whether one page has all of these names in its code."""
    wanted = {name.strip("_") for name in names}
    return any(wanted <= found for found in names_by_page())


def shows_attribute(owner, name):
    """Tell whether a page names the class and reads that attribute of something."""
    return any(owner in page and re.search(rf"\.{name}\b", page) for page in pages())


def shows_line(line):
    """Tell whether the manual shows a line that is not about Python."""
    kind, _, rest = line.partition(" = ")[0].partition(" ")
    rest = re.sub(r" (VALUE|\(required\)|\[.*|[A-Z]+\b[^/]*$|[-<][->] .*)", "", rest)
    # Each flag of `run` is the option of the same name, and may be negated.
    names = NAME.findall(rest.replace("--no-", "").replace("-", "_"))
    # The manual shows the fields of a REST message, but not the name of its schema.
    return shows(*names[-1 if kind in ("rest", "cli", "launch") else -2 :])
