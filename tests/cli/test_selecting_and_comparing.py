"""`tunery trials` with --where, --sort and --columns, and `tunery compare`."""

import math

import pytest

import tunery as tn

SPACE = {
    "n": [1, 2, 3, 4, 5],
    "lambda": 0.1,
    "model": {"depth": tn.Value(2, when="n >= 4")},
    "opt": tn.Value({"name": "adam", "betas": [0.9, 0.99]}),
    "seed": 7,
}
LOSSES = {1: 0.3, 2: math.nan, 3: 0.1, 4: math.inf, 5: 0.2}


def curve(config):
    n = config["n"]
    metrics = {"val/loss": LOSSES[n], "eval-acc": n / 10, "top 5": n, "größe": -n}
    yield n, metrics | ({"extra": "text" if n == 1 else 3} if n in (1, 5) else {})


@pytest.fixture
def sweep(project):
    return tn.simulate(curve, SPACE, minimize="val/loss", search="grid", path="run", seed=0)


def test_conditions(cli, sweep):
    expected = {
        "val/loss < 0.25": [3, 5],
        "val/loss/2 < 0.1": [3],
        "0.1 < score <= 0.3": [1, 5],
        "not val/loss < 0.25": [1, 2, 4],
        "score == null": [2, 4],
        "metrics.val/loss > 5": [4],
        "eval-acc == lambda + 0.2": [3],
        "größe < -3 and `top 5` != 5": [4],
        "model.depth == 2": [4, 5],
        "model.depth * 2 > 3 or trial in [1, 9]": [1, 4, 5],
        "model.depth != 2": [1, 2, 3],
        "extra > 1": [5],
        "'ex' in extra": [1],
        "opt.name == 'adam' and opt.betas[0] == 0.9 and id % 2 == 0": [2, 4],
        "1 / (n - 1) > 0.6": [2],
        "status not in ('completed', 'failed')": [],
        "seed == 7 != trial.seed and time >= 5": [5],
    }
    for condition, ids in expected.items():
        found = cli("trials", "run", "--where", condition, "--json").json
        assert [trial["id"] for trial in found] == ids, condition


def test_a_mistake_is_shown_in_its_place(cli, sweep):
    for condition, words, place in [
        ("n > 1 and val/los < 1", "Did you mean 'val/loss'?", 10),
        ("größe > 1 and stauts", "Did you mean 'status'?", 14),
        ("status == completed", "in quotes: 'completed'", 10),
        ("status in ['failed', 'complete']", "Did you mean 'completed'?", 21),
        ("eval-acc = 1", "Write ==", 9),
        ("opt.nam == 1", "unknown name 'opt.nam'", 0),
        ("n > 1 and n & 1", "not allowed", 10),
    ]:
        message, shown, mark = cli("trials", "run", "--where", condition, status=2).err.splitlines()
        assert (words in message, shown.strip(), mark) == (True, condition, f"  {' ' * place}^")
    assert "--sort: unknown name 'scor'" in cli("trials", "run", "--sort", "-scor", status=2).err
    assert "no column" in cli("trials", "run", "--columns", "", status=2).err


def test_sorting_puts_the_best_first_and_the_missing_last(cli, sweep):
    def ids(columns, folder="run"):
        return [trial["id"] for trial in cli("trials", folder, "--sort", columns, "--json").json]

    assert (ids("score"), ids("-val/loss")) == ([3, 5, 1, 2, 4], [1, 5, 3, 2, 4])
    assert (ids("model.depth,-n"), ids("extra")) == ([5, 4, 3, 2, 1], [5, 1, 2, 3, 4])
    tn.simulate(curve, SPACE, maximize="eval-acc", search="grid", path="up")
    assert ids("score", "up") == ids("eval-acc", "up") == [5, 4, 3, 2, 1]


def test_columns_in_each_format(cli, sweep):
    flags = ("trials", "run", "--where", "n in [3, 4]", "--columns", "trial, score,config.model.*")
    assert cli(*flags).out.split() == "trial score config.model.depth 3 0.1 4 2".split()  # noqa: SIM905
    assert cli(*flags, "--format", "csv").out == "trial,score,config.model.depth\n3,0.1,\n4,,2\n"
    assert cli(*flags, "--json").json[0] == {"trial": 3, "score": 0.1, "config.model.depth": None}


def differences(output):
    return {(d["section"], d["name"]): d["values"] for d in output.json["differences"]}


def test_trials_are_compared_by_what_differs(cli, sweep):
    found = differences(cli("compare", "run", 3, 5, "--json"))
    assert {name: values for (section, name), values in found.items() if section == "config"} == {
        "n": {"trial 3": 3, "trial 5": 5},
        "model.depth": {"trial 5": 2},
    }
    assert found["result", "score (val/loss)"] == {"trial 3": 0.1, "trial 5": 0.2}
    text = cli("compare", "run", 3, 5).out
    assert text == cli("compare", "run:best", "run:5").out == cli("compare", "run:3", 5).out
    assert "lambda" not in text
    assert "only trial 3" in cli("compare", "run", 3, status=2).err
    assert "no trial 9" in cli("compare", "run", 3, 9, status=2).err


def test_sweeps_are_compared_by_what_differs(cli, sweep):
    space = SPACE | {"n": [1, 5], "lambda": 0.1000000001}
    tn.simulate(curve, space, minimize="val/loss", search="grid", path="at 9:30", seed=1)
    found = differences(cli("compare", "run", "at 9:30", "--json"))
    assert [name for section, name in found if section == "space"] == ["n", "lambda"]
    assert found["options", "seed"] == {"run": 0, "at 9:30": 1}
    assert found["compute", "seconds"] == {"run": 15, "at 9:30": 6}
    assert "0.1000000001" in cli("compare", "run", "at 9:30").out
    assert cli("compare", "run:1", "at 9:30", "--json").json["items"] == ["run:1", "at 9:30:2"]


def test_a_sweep_without_an_objective_can_be_compared(cli, sweep):
    tn.simulate(curve, SPACE, search="grid", path="aimless")
    found = differences(cli("compare", "run", "aimless", "--json"))
    assert found["options", "objective"] == {"run": "minimize val/loss", "aimless": None}
