"""The importance of each parameter, on functions whose true importances are known."""

import math
import random

import pytest
from msgspec.structs import replace

import tunery as tn
from tunery.analysis.importance import importance_of
from tunery.model.spec import Algorithm, Objective, Spec, Target
from tunery.model.trials import TrialState
from tunery.results.folder_source import FolderSource
from tunery.space.space import Space

UNIT = tn.Float(0, 1)
XYZ = {"x": UNIT, "y": UNIT, "z": UNIT}


def files(pattern):
    return ["a.csv", "b.csv", "c.csv"]


def spec_of(space):
    compiled = Space(space, list_files=files)
    return Spec(
        target=Target("f", ""),
        space=compiled.describe(),
        paths=compiled.paths,
        objectives=(Objective("loss", "minimize"),),
        search=Algorithm("random"),
        scheduler=Algorithm("fifo"),
        seed=0,
    )


def drawn(space, count, seed=0):
    compiled, rng = Space(space, list_files=files), random.Random(seed)
    return [compiled.decode([rng.random() for _ in compiled.coordinates]) for _ in range(count)]


def trials_of(configs, loss):
    """Return a trial for each config. A loss of None makes it a failure."""
    trials = []
    for config in configs:
        trial = TrialState(len(trials) + 1, config, 0, "search", status="failed")
        if (score := loss(config)) is not None:
            trial.status, trial.score, trial.metrics = "completed", score, {"loss": score}
        trials.append(trial)
    return trials


def shares(space, loss, count=150):
    return importance_of(trials_of(drawn(space, count), loss), spec_of(space))


def test_shares_follow_the_variance_and_repeat():
    found = shares(XYZ, lambda c: c["x"] + 2 * c["y"])
    assert list(found) == ["y", "x", "z"]
    assert found == pytest.approx({"y": 0.8, "x": 0.2, "z": 0}, abs=0.07)
    assert sum(found.values()) == pytest.approx(1)
    assert found == shares(XYZ, lambda c: c["x"] + 2 * c["y"])


def test_an_interaction_counts_for_both():
    found = shares(XYZ, lambda c: (c["x"] - 0.5) * (c["y"] - 0.5))
    assert found == pytest.approx({"x": 0.5, "y": 0.5, "z": 0}, abs=0.1)


def test_many_categories_are_not_favoured_and_not_overlooked():
    space = {"x": UNIT, "many": [f"v{i}" for i in range(40)], "two": [True, False]}
    noise = random.Random(1)
    assert shares(space, lambda c: c["x"] + noise.gauss(0, 0.2))["many"] < 0.08
    assert shares(space, lambda c: int(c["many"][1:]) % 2 + 0.2 * c["x"])["many"] > 0.7


def test_log_scales_and_outliers():
    def loss(config):
        return 1e30 if config["x"] > 0.98 else (math.log10(config["lr"]) + 6) ** 2

    assert shares({"lr": tn.Float(1e-8, 1, log=True), "x": UNIT}, loss)["lr"] > 0.9


@pytest.mark.parametrize("child", [tn.Float, tn.Int])
def test_an_inactive_parameter_takes_nothing_from_its_parent(child):
    space = {"opt": ["adam", "sgd"], "momentum": child(0, 3, when={"opt": "sgd"}), "x": UNIT}
    found = shares(space, lambda c: (c["opt"] == "sgd") + 0.5 * c["x"])
    assert found["opt"] > 0.65
    assert found["momentum"] < 0.02
    found = shares(space, lambda c: c.get("momentum", 1.5) + 0.5 * c["x"])
    assert found["momentum"] > 0.35 > found["x"]


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("model.width", lambda c: c["model"]["width"]),
        ("shift", lambda c: abs(c["shift"])),
        ("data", lambda c: c["data"] == "b.csv"),
        ("size", lambda c: c["size"] == "m"),
        ("joint", lambda c: c["joint"] is None),
        ("depth", lambda c: len(c["layers"])),
        ("layers", lambda c: c["layers"][0]["drop"]),
    ],
)
def test_every_kind_of_parameter(name, loss):
    space = {
        "model": {"width": tn.Int(8, 512, log=True), "kind": "mlp"},
        "shift": tn.Normal(0, 2),
        "data": tn.Files("*.csv"),
        "size": tn.Choice(["s", "m", "l"], ordered=True, weights=[1, 2, 1]),
        "joint": [{"a": 1}, [1, 2], None],
        "depth": tn.Int(1, 3),
        "layers": tn.Repeat({"drop": tn.Float(0, 0.5, step=0.1), "act": ["a", "b"]}, times="depth"),
        "epochs": 3,
        "only": ["one"],
    }
    found = shares(space, loss, count=80)
    assert set(found) == {"model.width", "shift", "data", "size", "joint", "depth", "layers"}
    assert found[name] > 0.85


def test_failures_rank_worst():
    found = shares(XYZ, lambda c: None if c["z"] > 0.5 else c["x"])
    assert list(found) == ["z", "x", "y"]


def test_a_crowded_search_is_judged_over_the_whole_space():
    """The search has settled `x`, so among most trials only `y` tells the better from the worse."""
    rng = random.Random(0)
    crowd = [config | {"x": abs(rng.gauss(0, 0.003))} for config in drawn(XYZ, 270, seed=1)]
    trials = trials_of(drawn(XYZ, 30) + crowd, lambda c: c["x"] + 0.2 * c["y"])
    assert importance_of(trials, spec_of(XYZ))["x"] > 0.85


def test_an_edited_space():
    before = {"x": tn.Float(0, 10), "gone": UNIT, "kind": ["a", "b", "c"], "y": 0.5}
    after = {"x": tn.Float(0, 2), "kind": ["a", "b"], "y": UNIT, "new": UNIT}
    trials = trials_of(drawn(before, 80) + drawn(after, 80), lambda c: c["x"] + c["y"])
    found = importance_of(trials, spec_of(after))
    assert list(found)[:2] == ["x", "y"]
    assert set(found) == set(after)
    assert found["kind"] + found["new"] < 0.06


def test_a_small_grid():
    configs = [{"a": a, "b": b} for a in (1, 2, 3) for b in (1, 2)]
    trials = trials_of(configs, lambda c: 10 * c["a"] + c["b"])
    assert importance_of(trials, spec_of({"a": [1, 2, 3], "b": [1, 2]}))["a"] > 0.6


def test_the_result_is_empty_without_enough_evidence():
    assert shares(XYZ, lambda c: c["x"], count=3) == {}
    assert shares(XYZ, lambda c: None) == {}
    assert shares(XYZ, lambda c: 1.0) == {}
    assert shares({"x": 1}, lambda c: random.random()) == {}
    running = [replace(t, status="running") for t in trials_of(drawn(XYZ, 20), lambda c: c["x"])]
    assert importance_of(running, spec_of(XYZ)) == {}


def test_a_large_sweep_is_sampled():
    assert shares(XYZ, lambda c: c["y"], count=5000)["y"] > 0.99


def test_early_stopped_trials_from_a_record(tmp_path):
    def curve(config):
        return [(1, {"acc": config["y"] - 5 / step}) for step in range(1, 10)]

    options = {"maximize": "acc", "max_steps": 9, "search": "random", "scheduler": "asha"}
    sweep = tn.simulate(curve, XYZ, trials=60, seed=0, path=tmp_path, **options)
    assert sum(trial.status == "stopped" for trial in sweep.trials) > 30
    with FolderSource(tmp_path).reading() as sweep_state:
        assert importance_of(sweep_state.trials, sweep_state.spec)["y"] > 0.9
