"""The hash decides whether running again on a path may mix new results with old ones."""

import shutil
import sys
import textwrap

import pytest

from tunery.targets.functions import prepare_function

FILES = {
    "tune.py": """
        import dataclasses, functools, os, types
        import tunery as tn
        import lab.nets
        from sibling import shift

        SCALE = 2
        KINDS = {"a", "b", "c"}
        HERE = os.path.dirname(__file__)
        UNUSED = 1

        @dataclasses.dataclass
        class Model:
            width: int = 8

            @functools.cached_property
            def size(self):
                return self.width * 11

        @functools.cache
        def helper(x):
            return x * 3

        def hidden(x):
            return x * 5

        pipeline = types.SimpleNamespace(stages=[hidden])

        def train(config, rate=0.5):
            # a comment
            from lab import losses
            paths = HERE, __file__, pipeline, dataset, [kind in {"x", "y", "z"} for kind in KINDS]
            return SCALE * helper(config["x"]) + shift(Model().size) + lab.nets.N + losses.L + 7

        space = {"x": [1, 2]}
        sweeps = {}
        for dataset in ["digits"]:
            if __name__ == "never":
                sweeps[dataset] = tn.run(train, space, trials=20)
        """,
    "sibling.py": """
        from deeper import DEPTH

        def shift(x):
            # sibling's remark
            return x + DEPTH

        if __name__ == "__main__":
            print("demo")
        """,
    "deeper.py": "DEPTH = 100",
    "lab/__init__.py": "",
    "lab/nets.py": "N = 200",
    "lab/losses.py": "L = 300",
}


@pytest.fixture
def hash_of(project, monkeypatch):
    """The hash of `train` after an edit. Each version of the files is in a folder of its own."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute(name, old="", new="", by_path=False):
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for file, text in FILES.items():
            project.write(f"{name}/{file}", textwrap.dedent(text).replace(old, new))
        if by_path:
            return prepare_function("sibling.py:shift", {}, project / name).code()
        script = {"__name__": "__main__", "__file__": str(project / name / "tune.py")}
        with monkeypatch.context() as patch:
            patch.syspath_prepend(project / name)
            try:
                exec((project / name / "tune.py").read_text(), script)
                return prepare_function(script["train"], {}, project.folder).code()
            finally:
                for module in ("sibling", "deeper", "lab", "lab.nets"):
                    sys.modules.pop(module, None)

    return compute


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 7", "+ 8"),
        ("+ 7", "- 7"),
        ("rate=0.5", "rate=0.6"),
        ("SCALE = 2", "SCALE = 3"),
        ('"b", "c"', '"b", "d"'),
        ('"y", "z"', '"y", "w"'),
        ('"digits"', '"wine"'),
        ("x * 3", "x * 4"),
        ("x * 5", "x * 6"),
        ("int = 8", "int = 9"),
        ("* 11", "* 12"),
        ("x + DEPTH", "x - DEPTH"),
        ("DEPTH = 100", "DEPTH = 101"),
        ("N = 200", "N = 201"),
        ("L = 300", "L = 301"),
    ],
)
def test_it_changes_with_what_the_function_runs(hash_of, old, new):
    assert hash_of("before") != hash_of("after", old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# a comment", "# another\n\n    # and longer"),
        ("# a comment", '"""A docstring."""'),
        ("# sibling's remark", '"""A docstring."""'),
        ("UNUSED = 1", "\n\nUNUSED = 2"),
        ("trials=20", "trials=50"),
        ("[1, 2]", "[1, 2, 3]"),
        ('"demo"', '"other"'),
    ],
)
def test_it_stays_through_other_edits_and_a_move(hash_of, old, new):
    assert hash_of("before") == hash_of("after", old, new)


def test_a_named_function_has_the_hash_of_its_files(hash_of):
    before = hash_of("before", by_path=True)

    assert hash_of("remark", "# sibling's remark", "", by_path=True) == before
    assert hash_of("edit", "DEPTH = 100", "DEPTH = 101", by_path=True) != before


def test_a_script_goes_on_in_a_moved_folder_whatever_the_hash_seed(project):
    ending = """
        import sys
        options = dict(minimize="loss", workers=1, quiet=True, path=os.path.join(HERE, "run"))
        print(len(tn.run(train, {"x": tn.Float(0, 1)}, trials=int(sys.argv[1]), **options).trials))
        """
    for file, text in FILES.items():
        project.write(f"here/{file}", text + ending if file == "tune.py" else text)

    assert project.python("here/tune.py", 1, env={"PYTHONHASHSEED": "1"}).stdout == "1\n"
    shutil.move(project / "here", project / "there")
    assert project.python("there/tune.py", 2, env={"PYTHONHASHSEED": "2"}).stdout == "2\n"
