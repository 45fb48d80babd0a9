"""Sweeps record their code's hash, so no release and no version of Python may compute another."""

import ast
import linecache
import sys
from types import ModuleType

import pytest

from tunery.command.command import Command
from tunery.formats.digests import digest
from tunery.model.code import short_hash
from tunery.model.options import Options
from tunery.space.space import Space
from tunery.targets.commands import prepare_command
from tunery.targets.functions import prepare_function
from tunery.targets.introspection import canonical_body

SCRIPT = """
from __future__ import annotations
import abc, argparse, contextlib, dataclasses, enum, functools, logging, math, pathlib, typing
import tunery as tn

parser = argparse.ArgumentParser()
parser.add_argument("--rows", default=3)
args = parser.parse_args([])
LABEL = f"{args.rows!r:>{2 + 3}} rows" ' of "data"'
NAMES = [f"{name}'s {1:.2f}" for name in ("a", "é")]
log, folder = logging.getLogger("tune"), pathlib.Path("data")
weights = tn.share([1, 2])

class Kind(enum.Enum):
    SMALL = 1
    LARGE = enum.auto()

    def twice(self):
        return 2 * self.value

class Shape(typing.NamedTuple):
    width: int = 4

@dataclasses.dataclass(frozen=True, order=True)
class Settings:
    kind: Kind = Kind.SMALL
    sizes: list[int] = dataclasses.field(default_factory=list)

class Base(abc.ABC):
    @abc.abstractmethod
    def fit(self): ...

class Model(Base):
    def __init__(self):
        super().__init__()
        self.settings = Settings()

    @property
    def size(self):
        return 5

    def fit(self):
        return Shape().width + self.size

@contextlib.contextmanager
def timed():
    yield 6

@functools.cache
def scale(x):
    return math.sqrt(x)

def train(config, *, rate=0.5):
    sizes = [scale(size) for size in range(args.rows)]
    with timed():
        try:
            log.info(f"{LABEL}: {config['x']=:.3g} {NAMES} {folder}")
        except KeyError:
            pass
    return Model().fit() + sum(sizes, *weights.get()) * rate

both = lambda config: train(config) + 7
"""


@pytest.fixture
def hash_of(tmp_path, monkeypatch):
    def compute(name, script=SCRIPT, saved_since=None):
        file, main = tmp_path / "tune.py", ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        file.write_text(saved_since or script, encoding="utf-8")
        linecache.clearcache()
        main.__file__ = str(file)
        exec(compile(script, file, "exec"), vars(main))
        return prepare_function(vars(main).get(name, name), {}, tmp_path).code()

    return compute


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("train", "f731dd55395b"), ("both", "b6f538008c7d"), ("tune.py:train", "9f933440f46c")],
)
def test_the_hash_is_the_one_that_sweeps_have_recorded(hash_of, name, recorded):
    assert hash_of(name) == recorded


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SMALL = 1", "SMALL = 9"),
        ("= Kind.SMALL", "= Kind.LARGE"),
        ("2 * self", "3 * self"),
        ("int = 4", "int = 5"),
        ("factory=list", "factory=set"),
        ("return 5", "return 5.0"),
        ("yield 6", "yield 7"),
        (".3g", ".4g"),
        ("+ 7", "+ 8"),
    ],
)
def test_what_was_written_counts(hash_of, old, new):
    assert hash_of("both", SCRIPT.replace(old, new)) != hash_of("both")


def test_an_edit_that_has_not_run_is_not_taken_for_the_code(hash_of):
    edited = SCRIPT.replace("* rate", "/ rate")
    assert hash_of("train", saved_since=edited) != hash_of("train", edited)
    assert hash_of("train", saved_since=f"# A remark\n{SCRIPT}") == hash_of("train")


def test_a_notebooks_function_has_a_source(monkeypatch):
    lines, variables = ["import math\n", "def train(config): return math.sqrt(2)\n"], {}
    monkeypatch.setitem(linecache.cache, "cell-1", (0, None, lines, "cell-1"))
    for statement in ast.parse("".join(lines)).body:
        exec(compile(ast.Module([statement], []), "cell-1", "exec"), variables)
    assert "sqrt" in canonical_body(variables["train"].__code__)


def test_a_command_has_the_hash_of_format_1(tmp_path):
    (tmp_path / "t.py").write_text("import net\nprint(net.K)\n")
    (tmp_path / "net.py").write_text("K = 1\n")
    (tmp_path / "go.sh").write_text("# Remark\npython t.py\n")
    command = Command("python t.py go.sh {x}", env={"A": "1"})
    assert prepare_command(command, Space({"x": 1}), Options(), tmp_path).code() == "8236a37d2172"


def test_the_parts_are_the_ones_that_sweeps_have_recorded(tmp_path, monkeypatch):
    file, main = tmp_path / "tune.py", ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    file.write_text(SCRIPT, encoding="utf-8")
    main.__file__ = str(file)
    exec(compile(SCRIPT, file, "exec"), vars(main))
    parts = prepare_function(main.both, {}, tmp_path).parts
    assert short_hash(ascii(sorted(parts.items())).encode()) == "a0bc2644ba7f"


@pytest.mark.parametrize(
    ("name", "text", "recorded"),
    [
        ("a.py", SCRIPT, "b8d952e1d66a"),
        ("a.yaml", "a: !own [1, '2', &b c]\nd: *b", "d83d7dcf371c"),
        ("a.json", '{"a": [1.5, null]}', "e1f12a013c9d"),
        ("a.toml", "[a]\nb = 1", "833b85f20e54"),
        ("a.sh", "#!/bin/sh\n  echo $# # Remark", "66832c2c846d"),
    ],
    ids=lambda value: value[:6],
)
def test_a_file_has_the_hash_that_sweeps_have_recorded(name, text, recorded):
    assert digest("file", name, text.encode()) == recorded
