"""The `tpe` and `genetic` searchers."""

import math
from statistics import median

import pytest

import tunery as tn
from tunery.model.facts import Created, Ended, Opened
from tunery.model.spec import Algorithm, Objective, Spec, Target
from tunery.searchers.genetic import GeneticSearch
from tunery.searchers.tpe import TpeSearch
from tunery.space.space import Space

SQUARE = {"x": tn.Float(0, 1), "y": tn.Float(0, 1)}
MIXED = {
    "lr": tn.Float(1e-5, 1, log=True),
    "layers": tn.Int(1, 8),
    "optimizer": ["adam", "sgd", "lion"],
    "momentum": tn.Float(0, 1, when={"optimizer": "sgd"}),
}

both = pytest.mark.parametrize("search", ["tpe", "genetic"])
both_kinds = pytest.mark.parametrize("kind", [TpeSearch, GeneticSearch])


def mixed(config):
    optimizer = (config["momentum"] - 0.8) ** 2 if config["optimizer"] == "sgd" else 1
    return (math.log10(config["lr"]) + 3) ** 2 + (config["layers"] - 5) ** 2 / 4 + optimizer


def simulate(loss, space, search, **options):
    usual = {"minimize": "loss", "trials": 60, "seed": 0, "workers": 1, "abort_after": 0}
    return tn.simulate(lambda c: [(1, {"loss": loss(c)})], space, search=search, **usual | options)


def opening(space, metrics):
    objectives = tuple(Objective(metric, "minimize") for metric in metrics)
    names = {"search": Algorithm("tpe"), "scheduler": Algorithm("fifo")}
    spec = Spec(
        target=Target("f", ""), space={}, paths=space.paths, objectives=objectives, seed=0, **names
    )
    return Opened(sweep="", epoch=1, spec=spec, release="", date="", follows=0)


def finished(trial, config):
    x, y = config["x"], config["y"]
    return [
        Created(trial, config, 0, "search"),
        Ended(trial, "completed", "", score=x + y, others=(1 - x + y,)),
    ]


@both
def test_the_search_beats_random_search(search):
    def best(name):
        return median(simulate(mixed, MIXED, name, seed=seed).best.score for seed in range(3))

    assert best(search) < best("random") / 2


@both
def test_the_search_leaves_a_region_that_fails(search):
    def loss(config):
        if config["x"] > 0.3:
            raise MemoryError
        return config["y"]

    late = simulate(loss, SQUARE, search).trials[30:]
    assert sum(trial.status == "failed" for trial in late) < 12


@both
def test_the_search_spreads_along_the_front_of_two_objectives(search):
    def curve(config):
        return [(1, {"a": config["x"] + config["y"], "b": 1 - config["x"] + config["y"]})]

    sweep = tn.simulate(curve, SQUARE, minimize=["a", "b"], search=search, trials=120, seed=0)
    late = [trial.config for trial in sweep.trials[60:]]
    assert median(config["y"] for config in late) < 0.15
    assert {int(config["x"] * 3) for config in late} == {0, 1, 2}


@both
def test_no_worker_waits_for_a_straggler(search):
    seconds = iter([1000] + [1] * 39)

    def curve(config):
        yield next(seconds), {"loss": config["x"]}

    sweep = tn.simulate(curve, SQUARE, minimize="loss", search=search, trials=40, workers=2)
    assert max(trial.history[-1]["time"] for trial in sweep.trials[1:]) == 39


@both
def test_results_from_before_an_edit_of_the_space_are_usable(search, tmp_path):
    simulate(lambda c: c["x"], SQUARE, "sobol", trials=30, path=tmp_path / "s")
    edited = {"x": tn.Float(0, 0.9), "new": ["a", "b"]}
    sweep = simulate(lambda c: c["x"], edited, search, trials=40, path=tmp_path / "s")
    assert median(trial.config["x"] for trial in sweep.trials[30:]) < 0.2


@both_kinds
@pytest.mark.parametrize("metrics", ["a", "ab"])
def test_recovery_repeats_the_next_suggestion(kind, metrics):
    space = Space(SQUARE)
    live, recovered = kind(space, 0), kind(space, 0)
    for searcher in live, recovered:
        searcher.observe(opening(space, metrics))
    for trial in range(1, 100):
        config, position = live.suggest(lambda config: True)
        created, ended = finished(trial, config)
        created.position = position
        for searcher in live, recovered:
            searcher.observe(created)
            searcher.observe(ended)
    assert recovered.suggest(lambda config: True) == live.suggest(lambda config: True)


@both_kinds
def test_a_suggestion_reads_only_some_of_a_long_history(kind, monkeypatch):
    space, read = Space(SQUARE), []
    searcher = kind(space, 0)
    searcher.observe(opening(space, "ab"))
    for trial in range(1, 2000):
        for fact in finished(trial, {"x": trial / 2000, "y": trial * 0.618 % 1}):
            searcher.observe(fact)
    encode = space.encode
    monkeypatch.setattr(space, "encode", lambda config: read.append(config) or encode(config))
    assert searcher.suggest(lambda config: True).position is None
    assert 0 < len(read) < 300


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"name": "tpe", "gamma": 1}, "search.gamma: 1 won't do"),
        ({"name": "tpe", "n_startup_trial": 5}, "Did you mean 'n_startup_trials'"),
        ({"name": "genetic", "population_size": 1}, "search.population_size"),
        ({"name": "genetic", "selection_bound": 0.7}, "add up to more than 1"),
    ],
)
def test_bad_arguments_are_refused(search, message):
    with pytest.raises(tn.TuneryError, match=message):
        simulate(mixed, MIXED, search)
