"""Trials that draw their parameters with `tn.suggest`, in the simulator."""

import math
import sys
from collections import Counter

import pytest

import tunery as tn
from tunery.engine.snapshot import SnapshotWriter, state_from_snapshot
from tunery.model.facts import Closed
from tunery.model.spec import Objective
from tunery.model.values import config_key
from tunery.results.opening import open_sweep
from tunery.searchers.drawing import DrawSearch


def simulate(loss, space=None, steps=1, **options):
    def curve(config):
        value = loss(config)
        for step in range(1, steps + 1):
            yield 1, {"loss": value + 1 / step}

    length = {"max_steps": steps} if steps > 1 else {}
    return tn.simulate(curve, space, **{"minimize": "loss", "seed": 0} | length | options)


def branches(config):
    loss = tn.suggest("x", tn.Float(0, 1))
    if tn.suggest("optimizer", ["adam", "sgd"]) == "sgd":
        loss += tn.suggest("momentum", tn.Float(0, 1)) - 0.5
    return loss


def space_of(path):
    with open_sweep(path).reading() as sweep_state:
        return sweep_state.spec.space


def counts(sweep):
    return Counter(config_key(trial.config) for trial in sweep.trials)


@pytest.mark.parametrize("search", ["auto", "random", "sobol", "tpe", "gp", "genetic", "bohb"])
def test_a_config_is_what_its_trial_drew(search):
    sweep = simulate(branches, trials=14, workers=2, search=search)
    assert len(counts(sweep)) == 14
    for trial in sweep.trials:
        config = trial.config
        assert list(config) == ["x", "optimizer", *["momentum"] * (config["optimizer"] == "sgd")]
        assert trial.score == pytest.approx(config["x"] + config.get("momentum", 0.5) + 0.5)


def test_the_search_learns_and_readers_see_one_space(tmp_path):
    sweep = simulate(branches, trials=20, path=tmp_path)
    assert sweep.best.score < 0.55
    assert space_of(tmp_path)["momentum"] == {"float": [0, 1], "when": {"optimizer": ["sgd"]}}
    assert set(sweep.importance()) == {"x", "optimizer", "momentum"}
    assert "config.momentum" in sweep.to_pandas()


def test_a_count_explains_the_names_in_a_loop(tmp_path):
    def layers(config):
        count = tn.suggest("layers", tn.Int(1, 3))
        return sum(tn.suggest(f"width{index}", tn.Float(0, 1)) for index in range(count))

    simulate(layers, trials=12, search="sobol", path=tmp_path)
    conditions = [entry.get("when") for entry in space_of(tmp_path).values()]
    assert conditions == [None, None, {"layers": [2, 3]}, {"layers": [3]}]


def awkward(config):
    """Has 16 configs. One bound is from a draw, and one condition has two causes."""
    size, kind = tn.suggest("size", tn.Int(1, 3)), tn.suggest("kind", ["a", "b"])
    if kind == "b":
        return tn.suggest("part", tn.Int(0, size))
    return tn.suggest("extra", tn.Int(1, 5)) if size == 2 else 0


@pytest.mark.parametrize("workers", [1, 5])
@pytest.mark.parametrize("search", ["auto", "random"])
@pytest.mark.parametrize("seed", range(2))
def test_a_finite_space_is_run_once_and_ends(search, workers, seed):
    sweep = simulate(awkward, search=search, workers=workers, seed=seed)
    assert list(counts(sweep).values()) == [1] * 16
    assert "used up" in sweep.reason


@pytest.mark.parametrize("workers", [1, 3])
def test_declared_and_drawn_parameters_mix(workers):
    def loss(config):
        assert set(config) == {"model"}
        assert tn.suggest("model.kind", ["other"]) == config["model"]["kind"]
        return tn.suggest("depth", [1, 2, 3]) if config["model"]["kind"] == "tree" else 0

    sweep = simulate(loss, {"model": {"kind": ["linear", "tree"]}}, workers=workers)
    assert sorted(trial.config.get("depth", 0) for trial in sweep.trials) == [0, 1, 2, 3]


@pytest.mark.parametrize("scheduler", ["auto", "hyperband", {"name": "asha", "promote": True}])
def test_a_resumed_trial_keeps_its_draws(scheduler):
    sweep = simulate(branches, steps=9, trials=16, workers=3, scheduler=scheduler)
    assert len(sweep.trials) == 16
    assert any(trial.attempts > 1 for trial in sweep.trials)
    for trial in sweep.trials:
        values = [entry["metrics"]["loss"] - 1 / entry["step"] for entry in trial.history]
        assert values == pytest.approx([values[0]] * len(values))


def test_repeats_fresh_runs_and_longer_runs_have_the_same_draws(tmp_path):
    repeated = simulate(branches, trials=12, repeats=3, workers=4)
    assert list(counts(repeated).values()) == [3] * 4
    assert repeated.best.score == pytest.approx(min(trial.score for trial in repeated.trials))

    simulate(branches, steps=3, trials=6, confirm={"top": 2, "seeds": 2}, path=tmp_path)
    trials = simulate(branches, steps=6, trials=6, path=tmp_path).trials
    assert {trial.origin for trial in trials} == {"search", "confirm", "longer"}
    assert all(t.config == trials[t.source - 1].config for t in trials if t.source)


def test_a_population_changes_declared_parameters_and_inherits_draws():
    def loss(config):
        return config["lr"] + tn.suggest("x", tn.Float(0, 1))

    scheduler = {"name": "pbt", "hyperparam_mutations": ["lr"], "perturbation_interval": 2}
    trials = simulate(loss, {"lr": tn.Float(0, 1)}, 6, scheduler=scheduler, trials=4).trials
    assert (children := [trial for trial in trials if trial.parent])
    assert all(child.config["x"] == trials[child.parent - 1].config["x"] for child in children)


def test_initial_values_are_used_and_a_misspelt_one_is_pointed_out(tmp_path):
    initial = [{"x": 2, "optimizer": "sgd"}, {"optimiser": "adam"}]
    first, second, _ = simulate(branches, initial=initial, trials=3, path=tmp_path).trials
    assert (first.config["x"], first.config["optimizer"]) == (2.0, "sgd")
    assert "optimiser" not in second.config
    with open_sweep(tmp_path).reading() as sweep_state:
        assert sweep_state.spec.is_baseline(first.config)
        assert "'optimiser', but never asked" in sweep_state.warnings[0]


def test_a_warm_start_carries_draws_unless_they_are_out_of_range(tmp_path):
    best = simulate(branches, trials=8, path=tmp_path).best
    assert simulate(branches, trials=1, seed=1, warm_start=tmp_path).best.config == best.config
    moved = simulate(lambda _: tn.suggest("x", tn.Float(2, 3)), trials=1, warm_start=tmp_path)
    assert 2 <= moved.best.config["x"] <= 3


@pytest.mark.parametrize(
    ("other", "what"),
    [(tn.Int(1, 2), "kind"), (tn.Float(1, 2, log=True), "scale")],
)
def test_a_changed_parameter_ends_the_sweep_and_is_named(other, what):
    def loss(config):
        return tn.suggest("x", other if tn.suggest("flag", [True, False]) else tn.Float(1, 2))

    with pytest.raises(tn.TuneryError, match=f"another {what} for 'x'"):
        simulate(loss, trials=10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((tn.Float(0, 1), "x"), "needs a name first"),
        (("x", 3), "draws from a Float"),
        (("x", (0, 1)), "could mean several things"),
        (("x", tn.Repeat([1, 2], 2)), "once for each"),
        (("x", tn.Float(0, 1, when={"a": 1})), "under an `if`"),
        (("api_key", ["sk-" + "a1B2c3D4" * 5]), "password or a token"),
    ],
)
def test_bad_arguments_fail_the_trial(arguments, message):
    with pytest.raises(tn.TuneryError, match=message):
        simulate(lambda _: tn.suggest(*arguments))


@pytest.mark.parametrize("space", [None, {"a": [1, 2]}])
def test_a_grid_takes_declared_names_only(space):
    with pytest.raises(tn.TuneryError, match="the search grid knows only"):
        simulate(branches, space, search="grid")


def test_a_failed_trial_keeps_its_draws_and_is_no_evidence_of_absence(tmp_path):
    def loss(config):
        if tn.suggest("kind", ["good", "bad"]) == "bad":
            raise ValueError
        return tn.suggest("x", tn.Float(0, 1))

    trials = simulate(loss, trials=8, path=tmp_path).trials
    assert {str(t.config) for t in trials if t.status == "failed"} == {"{'kind': 'bad'}"}
    assert space_of(tmp_path)["x"] == {"float": [0, 1]}


def test_a_sweep_with_nothing_to_tune_says_so():
    sweep = simulate(lambda _: 1, workers=4)
    assert len(sweep.trials) == 1
    assert "no trial called tn.suggest" in sweep.reason


def test_idle_workers_do_not_wait_long_for_the_first_draw():
    def curve(config):
        yield 600, {"loss": tn.suggest("x", tn.Float(0, 1))}

    def late(config):
        yield 600, {}
        yield from curve(config)

    for function, last in ((curve, 600), (late, 1210)):
        sweep = tn.simulate(function, minimize="loss", trials=4, workers=4)
        assert max(trial.history[-1]["time"] for trial in sweep.trials) == last
        assert len(counts(sweep)) == 4


def test_names_that_never_come_again_leave_the_space(tmp_path):
    def loss(config):
        x = tn.suggest("x", tn.Float(0, 1))
        return tn.suggest(f"for {x}", tn.Float(0, 1))

    sweep = simulate(loss, trials=60, search="random", path=tmp_path)
    assert all(len(trial.config) == 2 for trial in sweep.trials)
    assert len(space_of(tmp_path)) < 25


def test_a_snapshot_has_the_drawn_space(tmp_path, monkeypatch):
    simulate(lambda c: tn.suggest("s", [(1,), (2,)])[0] + branches(c), trials=5, path=tmp_path)
    monkeypatch.setattr(sys.modules[SnapshotWriter.__module__], "_LEAST_ENTRIES", 1)
    with open_sweep(tmp_path).reading() as replayed:
        parts = SnapshotWriter(replayed).after([Closed("", "finished")])
    read = state_from_snapshot([parts[number] for number in sorted(parts)])
    for name in ("spec", "discovery", "literals", "trials"):
        assert getattr(read, name) == getattr(replayed, name)


def test_outside_a_sweep_it_gives_the_middle_or_the_first_choice():
    assert tn.suggest("lr", tn.Float(1e-4, 1e-2, log=True)) == pytest.approx(1e-3)
    assert tn.suggest("shape", [(1, 2), (3, 4)]) == (1, 2)
    assert tn.suggest("n", tn.Int(3, 3)) == 3


def test_the_search_in_memory_learns_from_trials_that_it_did_not_choose():
    search, domain = DrawSearch([Objective("value", "maximize")], seed=0), {"float": [0, 1]}
    assert search.propose(0) == {}
    for trial in range(11):
        search.draw(trial, "x", trial / 10, domain)
        search.end(trial, "completed", [-((trial / 10 - 0.35) ** 2)])
    assert min(math.dist([search.propose(trial)["x"]], [0.35]) for trial in (11, 12, 13)) < 0.05


@pytest.mark.parametrize("name", ["when", "float", "group", "a[].b", "x.y", "a b/c", "é=1"])
def test_any_text_serves_as_a_name(name):
    def loss(config):
        return tn.suggest(name, [0, 1]) and tn.suggest("x", tn.Int(1, 4))

    sweep = simulate(loss)
    assert sorted(trial.config.get("x", 0) for trial in sweep.trials) == [0, 1, 2, 3, 4]
    assert name in str(sweep.to_pandas().columns)
    assert sweep.explain()
