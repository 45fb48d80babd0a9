"""The `repeats` option, under which a config is judged by the mean of its runs."""

from collections import Counter

import pytest

import tunery as tn
from tunery.model.options import Options
from tunery.model.spec import Target
from tunery.runtime.plan import Plan
from tunery.testing.world import Faults, World

OPTIONS = {"minimize": "loss", "search": "grid", "repeats": 3, "workers": 1}
RUNS = {"lucky": [0, 9, 9], "steady": [3, 2, 1], "flaky": [0, None, 0], "poor": [7, 7, 7]}


def curve_and_space(runs):
    """Return a curve that gives each config's results in turn, and its space. None fails a run."""
    left = {name: iter(results) for name, results in runs.items()}

    def curve(config):
        if (result := next(left[config["name"]])) is None:
            raise MemoryError
        loss, cost = result if isinstance(result, tuple) else (result, 0)
        return [(1, {"loss": loss, "cost": cost})]

    return curve, {"name": list(runs)}


def sweep_of(runs, **options):
    return tn.simulate(*curve_and_space(runs), **OPTIONS | options)


def by_x(config):
    return [(1, {"loss": config["x"]})] * 9


def test_the_best_is_the_best_mean_of_all_runs():
    sweep = sweep_of(RUNS)
    assert (sweep.best.id, sweep.best.score, sweep.best.metrics["loss"]) == (4, 2, 3)
    assert [trial.id for trial in sweep.pareto] == [4]
    assert [trial.score for trial in sweep.trials[3:6]] == RUNS["steady"]
    assert sweep.reason == "the space is used up after 12 trials, 3 for each config"


def test_the_front_is_of_means():
    runs = {"a": [(1, 5), (3, 5)], "lucky": [(0, 0), (8, 12)], "b": [(5, 1), (5, 3)]}
    front = sweep_of(runs, repeats=2, minimize=["loss", "cost"]).pareto
    assert [trial.scores for trial in front] == [{"loss": 2, "cost": 5}, {"loss": 5, "cost": 2}]


@pytest.mark.parametrize(("keep", "ids"), [(1, [4]), (3, [4, 5, 6]), (4, [1, 4, 5, 6])])
def test_keep_goes_by_the_mean(keep, ids):
    sweep_state = World(*curve_and_space(RUNS), OPTIONS | {"keep": keep}).run().sweep_state
    assert [trial.id for trial in sweep_state.trials if trial.held] == ids


def test_stop_rules_go_by_the_mean():
    met = sweep_of(
        {name: RUNS[name] for name in ("lucky", "flaky", "steady", "poor")}, stop={"target": 2}
    )
    assert met.reason == "the mean of the config of trial 7 met the target of 2"
    assert len(met.trials) == 9
    flat = sweep_of(
        {name: RUNS[name] for name in ("steady", "lucky", "flaky", "poor")}, stop={"plateau": 2}
    )
    assert (flat.reason, len(flat.trials)) == ("loss has not improved in 2 configs", 9)


def test_warm_start_goes_by_the_mean(tmp_path):
    sweep_of(RUNS, path=tmp_path)
    later = sweep_of(RUNS, warm_start=tmp_path, trials=3)
    assert {trial.config["name"] for trial in later.trials} == {"steady"}


def test_one_config_that_always_fails_does_not_abort_the_sweep():
    assert sweep_of({"bad": [None] * 5, "good": [1] * 5}, repeats=5).best.score == 1


def test_the_budget_is_whole_configs_and_auto_stops_nothing(tmp_path):
    options = Options.parse({"minimize": "loss", "repeats": 3, "trials": 10, "max_steps": 9})
    plan = Plan({"x": tn.Float(0, 1)}, options, tmp_path)
    spec = plan.spec(Target("", ""))
    assert (spec.trials, spec.expected, spec.scheduler.name) == (9, 9, "fifo")
    assert "there will be 9, not 10" in plan.warning
    assert Plan({"x": [1, 2]}, options, tmp_path).spec(Target("", "")).expected == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 2}, "For 2 configs, give 6"),
        ({"repeats": 0}, "1 or more"),
        ({"scheduler": {"name": "pbt", "hyperparam_mutations": ["x"]}}, "change configs"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(tn.TuneryError, match=message):
        tn.simulate(by_x, {"x": [1, 2]}, **OPTIONS | {"max_steps": 9} | options)


def test_crashes_neither_lose_runs_nor_add_any():
    options = OPTIONS | {"search": "random", "trials": 15, "workers": 4}
    world = World(by_x, {"x": tn.Float(0, 1)}, options, Faults(crash=0.1, kill=0.02))
    trials = world.run().sweep_state.trials
    assert world.crashes
    assert list(Counter(trial.config["x"] for trial in trials).values()) == [3] * 5
    assert len({trial.seed for trial in trials}) == 15


def test_raising_repeats_gives_the_best_their_runs_first_and_lowering_is_refused(tmp_path):
    def run(values, **options):
        sweep = tn.simulate(by_x, {"x": values}, **OPTIONS | {"path": tmp_path} | options)
        return [trial.config["x"] for trial in sweep.trials]

    assert run([3, 1, 2], repeats=1) == [3, 1, 2]
    assert run([3, 1, 2], repeats=2, trials=4) == [3, 1, 2, 1]
    assert run([3, 1, 4], repeats=2) == [3, 1, 2, 1, 3, 4, 4]
    with pytest.raises(tn.TuneryError, match="`repeats` of 2, not 1"):
        run([3, 1, 4], repeats=1)
