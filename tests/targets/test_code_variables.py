"""The variables that a function reads are part of its code. Data and circumstances are not."""

import linecache
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

from tunery.runtime.backends import target_of
from tunery.targets.comparing import compare
from tunery.targets.functions import prepare_function

IMPORTS = """
import argparse, collections, dataclasses, functools, json, math, os, random, re, sys, time, tomllib
from pathlib import Path
import numpy as np
"""
SETTINGS = """
import random
K, TABLE, NAME = 1, {"k": 1}, ""
STATE = {"at": random.random()}
class Config:
    k = 1
def set_k(k):
    global K
    K = k
def train(config): return K
"""
FILES = {
    "settings.py": SETTINGS,
    "m.py": "def f(): return 16",
    "c.toml": "k = 11\nn = 12\ntrials = 13",
    "k.txt": "14",
    "data.json": "[15, 1]",
}
START = "\ntarget = start(train)"
SETS = "import settings\nfrom settings import train\n"
READS_K = "\ndef train(config): return K"


@pytest.fixture
def changes(tmp_path, monkeypatch):
    """Runs a script before and after an edit to it, its files, arguments or environment."""

    def target(folder, script, edit, is_notebook):
        folder.mkdir()
        monkeypatch.chdir(folder)
        for name, text in {**FILES, "tune.py": IMPORTS + textwrap.dedent(script) + START}.items():
            (folder / name).write_text(edit(text))
        monkeypatch.setattr(sys, "argv", ["tune.py", edit("21"), edit("22")])
        for name, value in {"K": "31", "SLURM_JOB_ID": "32", "API_KEY": "secret-33"}.items():
            monkeypatch.setenv(name, edit(value))
        file, main = str(folder / "tune.py"), ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        if not is_notebook:
            main.__file__ = file
        linecache.clearcache()
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("settings", None)
        main.start = lambda train: target_of(prepare_function(train, {}, folder), folder, folder)
        exec(compile(Path(file).read_text(), file, "exec"), vars(main))
        return main.target

    def run(script, old, new="99", is_notebook=False):
        before = target(tmp_path / "here", script, str, is_notebook)
        after = target(tmp_path / "there", script, lambda text: text.replace(old, new), is_notebook)
        return compare(before, before.parts, after)[1]

    yield run
    sys.modules.pop("settings", None)


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        ("train = functools.partial(lambda c, f: f(1), f=np.tanh)", "np.tanh", "np.exp"),
        ("train = (lambda f: lambda c: f(1))(math.sin)", "math.sin", "math.cos"),
        ("def train(c, f=math.sin): return f(1)", "math.sin", "math.cos"),
        ("import math as K" + READS_K, "math as", "cmath as"),
        ("from math import sqrt as K" + READS_K, "from math", "from cmath"),
        ("from posixpath import join as K" + READS_K, "posixpath", "shlex"),
        ("import math as m\nK = m.sqrt" + READS_K, "math as", "cmath as"),
        ("K = int(sys.argv[1])" + READS_K, "21", "99"),
        ("N, K = map(int, sys.argv[1:])" + READS_K, "22", "99"),
        ("K = int(os.environ.get('K', 1))" + READS_K, "31", "99"),
        ("K = int(Path('k.txt').read_text())" + READS_K, "14", "99"),
        ("K = tomllib.loads(Path('c.toml').read_text())" + READS_K, "11", "99"),
        ("with open('c.toml', 'rb') as f: K = tomllib.load(f)" + READS_K, "11", "99"),
        (
            "K = tomllib.loads(Path('c.toml').read_text())\nK['at'] = time.time()" + READS_K,
            "11",
            "9",
        ),
        ("n = int(sys.argv[1])\nK = np.zeros(n)" + READS_K, "21", "99"),
        ("K = np.zeros(int(os.getenv('K')))" + READS_K, "31", "99"),
        ("K = {'k': sys.argv[2], 'at': time.time()}" + READS_K, "22", "99"),
        (
            """
            from importlib import util
            spec = util.spec_from_file_location("m", "m.py")
            spec.loader.exec_module(m := util.module_from_spec(spec))
            def train(config): return m.f()
            """,
            "16",
            "99",
        ),
        (SETS + "settings.K = int(sys.argv[1])", "21", "99"),
        (SETS + "settings.set_k(41)", "41", "99"),
        (SETS + "settings.Config.k = 41", "41", "99"),
        (SETS + "# settings.TABLE['k'] = 2", "# ", ""),
        ("BIG = True\nK = 1\nif BIG: K = 2" + READS_K, "True", "False"),
        ("K = np.ones(50)\nif sys.argv[1] == '2' + '1': K = K / 2" + READS_K, "21", "99"),
        ("K = []\nfor i in range(41): K.append(i)" + READS_K, "41", "99"),
        ("K = {}\ndef fill(): K['a'] = 41\nfill()" + READS_K, "41", "99"),
        ("K = 1\ndef a():\n global K\n K = 41\ndef b(): a()\nb()" + READS_K, "41", "99"),
        ("K = np.ones(50)\ndef scale(x, by): x *= by\nscale(K, 41)" + READS_K, "41", "99"),
        (
            """
            parser = argparse.ArgumentParser()
            parser.add_argument("a"), parser.add_argument("b")
            args = parser.parse_args()
            def train(config): return dict(**vars(args))
            """,
            "22",
            "99",
        ),
        (
            """
            @dataclasses.dataclass
            class Settings:
                k: int
            K = Settings(int(sys.argv[1]))
            def train(config): return K.k
            """,
            "21",
            "99",
        ),
    ],
)
def test_a_change_in_a_script_is_seen(changes, script, old, new):
    assert changes(script, old, new)


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        ("np.tanh", "tanh", "exp"),
        ("[np.linalg.norm]", "norm", "det"),
        ("np.float32(41)", "41", "99"),
        ("np.array([0.1, 41])", "41", "99"),
        ("np.dtype('int8')", "int8", "int16"),
        ("Path('a41')", "41", "99"),
        ("range(41)", "41", "99"),
        ("re.compile('a41')", "41", "99"),
        ("collections.OrderedDict(a=41)", "41", "99"),
        ("collections.namedtuple('P', 'a')(41)", "41", "99"),
        ("{(1, 41)}", "41", "99"),
    ],
)
def test_a_value_changed_in_a_notebook_is_seen_and_named(changes, value, old, new):
    assert "the variable `K`" in changes(f"K = {value}{READS_K}", old, new, is_notebook=True)


@pytest.mark.parametrize(
    ("script", "old"),
    [
        ("K = f'{sys.argv[2]}-{time.time()}'" + READS_K, "21"),
        ("def name(): return sys.argv[2] + str(random.random())\nK = name()" + READS_K, "21"),
        ("TRIALS, K = int(sys.argv[1]), int(sys.argv[2])" + READS_K, "21"),
        ("K = os.environ['SLURM_JOB_ID']" + READS_K, "32"),
        ("K = os.environ['API_KEY']" + READS_K, "33"),
        ("K = os.environ.get('DATA', os.path.dirname(__file__))" + READS_K, "21"),
        ("K = json.load(open('data.json'))" + READS_K, "15"),
        ("X = np.loadtxt('k.txt') * np.ones(int(sys.argv[1]))\nK = float(X.sum())" + READS_K, "14"),
        ("K = tomllib.loads(Path('c.toml').read_text())" + READS_K, "13"),
        ("K = tomllib.loads(Path('c.toml').read_text())\ndef train(c): return K['k']", "12"),
        (SETS + "def main(): now = time.time(); settings.NAME = f'{now}'\nmain()", "21"),
        (SETS + "settings.set_k(random.random())\nprint(settings.STATE)", "21"),
        (SETS + "print(settings.TABLE.get('k'), 41)", "settings.TABLE.get('k')"),
        ("K = [1]\ndef show(x): print(x, 41)\nshow(K)" + READS_K, "41"),
        ("train = functools.partial(lambda c, at: 0, at=os.path.abspath('data'))", "21"),
        ("train = functools.partial(lambda c, x: 0, x=np.random.randint(0, 9, 9))", "21"),
    ],
)
def test_data_circumstances_and_a_move_are_no_change(changes, script, old):
    assert changes(script, old) == []


def test_a_notebooks_data_is_no_change(changes):
    script = "K = np.random.rand(5), np.arange(100) * 41, Path.cwd(), os.getcwd()" + READS_K
    assert changes(script, "41", is_notebook=True) == []
