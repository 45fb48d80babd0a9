"""`args: hydra`, against Hydra itself."""

import json
import random
import shutil
from pathlib import Path

import pytest

import tunery as tn
from tunery.command.arguments import override_value

pytestmark = pytest.mark.services

AWKWARD = [
    *("two words", " padded ", "a,b", "it's", 'say "hi"', "", "é 学", "a=b", "+1", "~x", "#no"),
    *("1", "1e-05", "true", "Null", "nan", "[1]", "{a:1}", "range(3)", "two\nlines", "a/b.c-d"),
    *("${lr}", "${oc.env:HOME}", "\\${x}", "${", "C:\\dir\\", "\\'"),
    *(None, True, False, 1e-05, -3, 1e22, [], [1, "a b", None, [True, "1"]]),
    {"a": 1, "b c": {"d:e": ["${x}", None]}},
]


def test_the_example_runs_unedited(project):
    shutil.copytree(Path(__file__).parents[2] / "examples/hydra", project / "a, b")
    project.tunery("run", "a, b/sweep.yaml", "--trials", 4, "--seed", 0, "--path", "my runs, é")
    sweep = tn.load("my runs, é")
    assert "failed" not in {trial.status for trial in sweep.trials}
    assert len({trial.score for trial in sweep.trials}) == 4
    assert sweep.best.step == 27
    assert len(list(sweep.path.rglob("train.log"))) == 4


def test_awkward_values_reach_the_script_as_they_are(project):
    project.write("config.yaml", "lr: 1\nold: 1\n")
    project.write(
        "show.py",
        """
        import hydra, json, omegaconf
        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(cfg):
            json.dump(omegaconf.OmegaConf.to_container(cfg, resolve=True), open("got.json", "w"))
        main()
        """,
    )
    added = {f"v{place}": value for place, value in enumerate(AWKWARD)}
    space = {f"+{name}": tn.Value(value) for name, value in added.items()}
    space |= {"lr": 1e-05, "++old": "a b", "+group": {"member": 2}}
    tn.run(tn.Command("python show.py {args}", args="hydra"), space, quiet=True)
    expected = added | {"lr": 1e-05, "old": "a b", "group": {"member": 2}}
    got = json.loads((project / "got.json").read_text())
    assert {k: repr(v) for k, v in got.items()} == {k: repr(v) for k, v in expected.items()}


def test_any_text_survives_the_grammar():
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    parser, rng = OverridesParser.create(), random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices([*"\\\\'\"${}[], :=ae1._-\n", "${"], k=rng.randrange(8)))
        value = parser.parse_override(f"x={override_value([text, text])}").value()
        assert list(OmegaConf.create(value)) == [text, text]
