"""Where the configs of a sweep come from: the searcher, `initial` and `warm_start`."""

import itertools

import pytest

import tunery as tn


def instant(config):
    return [(1, {"loss": 1.0})]


def configs(space, **options):
    return [trial.config for trial in tn.simulate(instant, space, **options).trials]


@pytest.mark.parametrize("search", ["random", "sobol", "grid", "auto"])
def test_a_small_space_is_used_up_with_no_repeat(search):
    space = {"a": [1, 2, 3], "b": tn.Choice(list("wxyz"), weights=[1e6, 1, 1, 1])}
    sweep = tn.simulate(instant, space, trials=50, workers=4, search=search, minimize="loss")
    cells = sorted((trial.config["a"], trial.config["b"]) for trial in sweep.trials)
    assert cells == list(itertools.product([1, 2, 3], "wxyz"))
    assert sweep.reason == "the space is used up after 12 trials"


@pytest.mark.parametrize("search", ["random", "sobol"])
def test_a_seed_gives_the_same_configs_with_any_number_of_workers(search):
    def drawn(seed, workers):
        return configs({"x": tn.Float(0, 1)}, search=search, trials=30, seed=seed, workers=workers)

    assert drawn(7, 1) == drawn(7, 8) != drawn(8, 1)


def test_without_a_seed_each_sweep_draws_its_own():
    assert configs({"x": tn.Float(0, 1)}, trials=3) != configs({"x": tn.Float(0, 1)}, trials=3)


def test_the_default_budget_is_100_or_the_whole_grid_or_the_timeout():
    assert len(configs({"x": tn.Float(0, 1)})) == 100
    assert len(configs({"x": tn.Int(1, 150)}, search="grid")) == 150
    assert len(configs({"x": tn.Float(0, 1)}, timeout=299.5)) == 300


def test_a_vast_grid_is_never_built():
    space = {name: tn.Int(1, 10**6) for name in "abcde"}
    assert [config["e"] for config in configs(space, search="grid", trials=3)] == [1, 2, 3]


@pytest.mark.parametrize("search", ["random", "sobol", "grid"])
def test_conditions_and_constraints_hold_in_every_searcher(search):
    space = {
        "optimizer": ["adam", "sgd"],
        "momentum": tn.Float(0, 0.9, step=0.1, when={"optimizer": "sgd"}),
        "width": tn.Int(1, 12),
        "heads": [2, 3],
    }
    drawn = configs(space, search=search, trials=60, constraints=["width % heads == 0"], seed=0)
    assert all(config["width"] % config["heads"] == 0 for config in drawn)
    assert {(c["optimizer"], "momentum" in c) for c in drawn} == {("adam", False), ("sgd", True)}


def test_constraints_that_nothing_meets_are_refused():
    with pytest.raises(tn.TuneryError, match="constraints: no config"):
        configs({"x": tn.Float(0, 1)}, constraints=["x > 2"])


def test_initial_configs_come_first_count_as_trials_and_are_not_repeated():
    drawn = configs({"a": [1, 2], "b": [3, 4]}, search="grid", initial=[{"a": 2, "b": 3}])
    assert [(config["a"], config["b"]) for config in drawn] == [(2, 3), (1, 3), (1, 4), (2, 4)]
    first, _ = configs({"a": [1, 2], "x": tn.Float(0, 1)}, initial=[{"x": 0.5}], trials=2)
    assert first["x"] == 0.5
    assert first["a"] in (1, 2)


@pytest.mark.parametrize("given", [{"x": 2.0}, {"y": 0.5}, {"x": 0.9}])
def test_an_initial_config_outside_the_space_is_refused(given):
    with pytest.raises(tn.TuneryError, match=r"initial\[0\]"):
        configs({"x": tn.Float(0, 1)}, initial=[given], constraints=["x < 0.8"])


def test_a_warm_start_tries_the_best_earlier_configs_first(tmp_path):
    def curve(config):
        return [(1, {"loss": config["x"]})]

    old = tn.simulate(
        curve, {"x": tn.Float(0, 1)}, minimize="loss", trials=20, seed=0, path=tmp_path
    )
    ranked = sorted(trial.score for trial in old.trials)
    drawn = configs({"x": tn.Float(0, 1)}, trials=10, warm_start=tmp_path)
    assert [config["x"] for config in drawn[:2]] == ranked[:2]
    # In a changed space, a config that is almost the same as a better one is skipped.
    drawn = configs({"x": tn.Float(0, 2), "new": [1, 2]}, trials=10, warm_start=tmp_path)
    apart = next(x for x in ranked if x - ranked[0] >= 0.2)
    assert [config["x"] for config in drawn[:2]] == [ranked[0], apart]


def test_files_are_choices_relative_to_the_working_directory(project):
    for name in ("data/b.csv", "data/a.csv", "data/a.txt"):
        project.write(name, "")
    drawn = configs({"file": tn.Files("data/*.csv")}, search="grid")
    assert drawn == [{"file": "data/a.csv"}, {"file": "data/b.csv"}]


def test_the_few_configs_that_tight_constraints_allow_are_all_found():
    space = {"a": tn.Int(1, 300), "b": tn.Int(1, 300)}
    assert len(configs(space, constraints=["a * b == 77"], trials=9, seed=2)) == 4


@pytest.mark.parametrize("value", [2**70, "\udc80"])
def test_a_value_that_could_not_reach_a_worker_is_refused(value):
    with pytest.raises(tn.TuneryError, match=r"space\.x"):
        configs({"x": [1, value]})
