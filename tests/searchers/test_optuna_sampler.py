"""An Optuna sampler as the searcher."""

import math
from typing import ClassVar

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import tunery as tn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KINDS = {
    "lr": tn.Float(1e-4, 1, log=True),
    "drop": tn.Float(0, 0.3, step=0.1),
    "third": tn.Float(0, 1, step=1 / 3),
    "batch": tn.Int(8, 64, log=True, step=8),
    "shift": tn.Normal(0, 1),
    "net": {"kind": ["a", "b"], "depth": tn.Int(1, 2, when={"kind": "b"})},
    "shapes": tn.Repeat(tn.Choice([[1], {"k": 2}]), times=2),
    "fixed": 3,
}


class Spy(optuna.samplers.RandomSampler):
    studies: ClassVar = []

    def before_trial(self, study, trial):
        self.studies.append(study)


def study_trials():
    return Spy.studies[-1].trials


def simulate(curve, space, search=None, **options):
    usual = {"minimize": "loss", "workers": 1, "seed": 0}
    return tn.simulate(curve, space, search=search or Spy(seed=0), **usual | options)


def flat(config):
    return [(1, {"loss": 1, "gain": 2})]


def test_parameters_keep_their_names_scales_and_conditions():
    sweep = simulate(flat, KINDS, trials=12)
    for trial, study_trial in zip(sweep.trials, study_trials(), strict=True):
        assert study_trial.params["lr"] == trial.config["lr"]
        assert study_trial.params.get("net.depth") == trial.config["net"].get("depth")
        assert study_trial.params["batch"] * 8 == trial.config["batch"]
    shapes = {
        name: shape for trial in study_trials() for name, shape in trial.distributions.items()
    }
    assert shapes["lr"] == FloatDistribution(1e-4, 1, log=True)
    assert shapes["drop"] == FloatDistribution(0, 0.3, step=0.1)
    assert shapes["batch"] == IntDistribution(1, 8, log=True)
    assert shapes["net.kind"] == CategoricalDistribution(["a", "b"])
    assert shapes["shapes[1]"] == CategoricalDistribution([0, 1])


def test_a_resumed_study_holds_the_same_trials(tmp_path):
    simulate(flat, KINDS, trials=8, path=tmp_path / "s")
    before = study_trials()
    sweep = simulate(flat, KINDS, trials=10, path=tmp_path / "s")
    for old, new in zip(before, study_trials()[:8], strict=True):
        assert new.params == pytest.approx(old.params)
        assert (new.distributions, new.values) == (old.distributions, old.values)
    assert len(sweep.trials) == 10


def test_failures_and_early_stops_are_told_as_such():
    def curve(config):
        if config["x"] > 0.9:
            raise MemoryError
        return [(1, {"loss": math.nan if config["x"] < 0.1 else config["x"]})] * 3

    scheduler = {"name": "asha", "promote": False}
    sweep = simulate(curve, {"x": tn.Float(0, 1)}, trials=30, max_steps=3, scheduler=scheduler)
    states = {"completed": "COMPLETE", "stopped": "PRUNED"}
    expected = [("FAIL" if t.score is None else states[t.status], t.score) for t in sweep.trials]
    assert [(trial.state.name, trial.value) for trial in study_trials()] == expected
    assert len({state for state, _ in expected}) == 3


def test_several_objectives_keep_their_directions():
    simulate(flat, {"x": tn.Float(0, 1)}, trials=1, maximize="gain")
    assert [each.name for each in Spy.studies[-1].directions] == ["MINIMIZE", "MAXIMIZE"]
    assert study_trials()[0].values == [1, 2]


def test_a_grid_is_walked_once_across_a_resume_and_ends_the_sweep(tmp_path):
    space = {"x": tn.Float(0, 1), "kind": ["a", "b"]}
    grid = optuna.samplers.GridSampler({"x": [0.1, 0.2, 0.7], "kind": ["a", "b"]})
    simulate(flat, space, grid, trials=3, path=tmp_path / "s", workers=2)
    sweep = simulate(flat, space, grid, trials=50, path=tmp_path / "s", workers=2)
    cells = sorted((trial.config["x"], trial.config["kind"]) for trial in sweep.trials)
    assert cells == [(x, kind) for x in (0.1, 0.2, 0.7) for kind in "ab"]
