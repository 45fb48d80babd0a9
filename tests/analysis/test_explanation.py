"""`explain` says what is true of functions with known answers, and little about pure noise."""

import json
import math
from random import Random

import pytest

import tunery as tn
from tunery.analysis.advice import advice_on
from tunery.analysis.bounds import moved_bound
from tunery.analysis.history import history_of

LR = tn.Float(1e-5, 1e-1, log=True)
SPACE = {"lr": LR, "dropout": tn.Float(0, 0.5), "idle": tn.Float(2, 3)}
CLAIMS = {"matters", "move_bound", "failure_region", "real_gain"}


def bowl(config, best=-3):
    return (math.log10(config["lr"]) - best) ** 2 / 4


def simulate(loss, space=SPACE, noise=0.03, seed=0, **options):
    random, steps = Random(seed), options.get("max_steps", 1)

    def curve(config):
        final = loss(config) + random.gauss(0, noise)
        return [(1, {"loss": final + 1 / step - 1 / steps}) for step in range(1, steps + 1)]

    goal = {} if "maximize" in options else {"minimize": "loss"}
    options = {"trials": 40, "search": "sobol", "abort_after": 0, **goal, **options}
    return tn.simulate(curve, space, seed=seed, **options)


def of_kind(explanation, kind):
    return [finding.numbers for finding in explanation.findings if finding.kind == kind]


def named(explanation):
    return {numbers["parameter"]: numbers for numbers in of_kind(explanation, "matters")}


def test_pure_noise_seldom_gets_a_claim():
    options = {"noise": 1, "trials": 16, "search": "auto", "initial": [{"lr": 1e-3}]}
    sweeps = (simulate(lambda _: 0, seed=n, max_steps=1 + n % 2 * 8, **options) for n in range(12))
    kinds = [{finding.kind for finding in sweep.explain().findings} for sweep in sweeps]
    assert sum(bool(each & CLAIMS) for each in kinds) <= 1


def test_a_trend_over_time_is_not_credited_to_a_parameter():
    clock = iter(range(100))
    assert not named(simulate(lambda _: -next(clock) / 10, noise=0.3, search="tpe").explain())


def test_each_kind_of_parameter_gets_its_good_values():
    space = {
        "lr": LR,
        "model": {"layers": tn.Int(1, 9)},
        "optimizer": ["adam", "sgd"],
        "momentum": tn.Float(0, 1, when={"optimizer": "sgd"}),
        "idle": tn.Float(2, 3),
    }

    def gain(config):
        rest = 3 * (config["momentum"] - 0.7) ** 2 if "momentum" in config else 1
        return -bowl(config) - (config["model"]["layers"] - 4) ** 2 / 20 - rest

    explanation = simulate(gain, space, maximize="loss", trials=60).explain()
    found = named(explanation)
    assert found.keys() == {"lr", "model.layers", "optimizer", "momentum"}
    assert 5e-5 < found["lr"]["low"] < 1e-3 < found["lr"]["high"] < 2e-2
    assert 1 < found["model.layers"]["low"] <= 4 <= found["model.layers"]["high"] < 8
    assert 0.3 < found["momentum"]["low"] < 0.7 < found["momentum"]["high"]
    assert found["optimizer"]["values"] == ["sgd"]
    assert not of_kind(explanation, "move_bound")


def test_parameters_that_matter_only_together_are_named():
    sweep = simulate(lambda c: (math.log10(c["lr"]) + 3) * (c["dropout"] - 0.25))
    assert named(sweep.explain()).keys() == {"lr", "dropout"}


def test_a_bound_moves_unless_it_is_a_natural_limit():
    sweep = simulate(lambda c: bowl(c, 0) / 3 + 2 * c["dropout"], search="auto", max_steps=9)
    explanation = sweep.explain()
    (moved,) = of_kind(explanation, "move_bound")
    assert (moved["parameter"], moved["end"], moved["to"]) == ("lr", "upper", 10)
    assert [each["parameter"] for each in of_kind(explanation, "at_limit")] == ["dropout"]
    space = explanation.next_space
    assert (space["lr"].high, space["dropout"].low, space["idle"]) == (10, 0, SPACE["idle"])
    with sweep._source.reading() as state:
        advice = advice_on(state, lambda id: history_of(state.trial(id), sweep._source.reports(id)))
    assert advice
    assert set(advice) <= {finding.text for finding in explanation.findings}


@pytest.mark.parametrize(
    ("name", "parameter", "lower", "upper"),
    [
        ("dropout", tn.Float(0, 0.5), None, 0.75),
        ("dropout", tn.Float(0.1, 0.5, step=0.1), None, 0.7),
        ("momentum", tn.Float(0.8, 0.99), 0.4, 0.999),
        ("subsample", tn.Float(0.5, 1), 0.05, None),
        ("lr", tn.Float(1e-2, 1, log=True), 1e-4, 100),
        ("layers", tn.Int(1, 4), None, 7),
        ("layers", tn.Int(2, 6), 1, 10),
        ("depth", tn.Choice([-1, 4, 8]), None, 16),
        ("bias", tn.Int(0, 1), None, None),
        ("width", tn.Int(64, 256, step=32), 32, 448),
        ("batch", tn.Choice([16, 32, 64]), 8, 128),
        ("layers", tn.Choice([1, 2, 3]), None, 4),
        ("beta2", tn.Choice([0.9, 0.99, 0.999]), 0.82, 0.9999),
        ("decay", tn.Choice([0, 1e-4, 1e-3]), None, 0.01),
    ],
)
def test_where_a_bound_moves_to(name, parameter, lower, upper):
    assert [moved_bound(name, parameter, is_upper) for is_upper in (False, True)] == [lower, upper]


def test_no_bound_moves_toward_divergence():
    sweep = simulate(lambda c: math.nan if c["lr"] > 3e-2 else bowl(c, 0), trials=60)
    explanation = sweep.explain()
    (failures,) = of_kind(explanation, "failure_region")
    (condition,) = failures["region"]
    assert (condition["parameter"], condition["relation"]) == ("lr", ">=")
    assert 3e-2 < condition["value"] < 4e-2
    assert not of_kind(explanation, "move_bound")
    assert explanation.next_space["lr"].high < 4e-2


def test_running_out_of_memory_is_traced_to_two_parameters():
    def loss(config):
        if config["batch"] >= 128 and config["width"] > 500:
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {config['width']} MiB")
        return bowl(config)

    space = {"lr": LR, "batch": [32, 64, 128, 256], "width": tn.Int(100, 1000)}
    (found,) = of_kind(simulate(loss, space, trials=60).explain(), "failure_region")
    assert found["cause"] == "ran out of memory"
    assert {each["parameter"] for each in found["region"]} == {"batch", "width"}


def test_a_grid_with_repeats_shows_the_noise_and_a_real_gain():
    space = {"lr": [1e-5, 1e-4, 1e-3], "idle": ["a", "b"]}
    options = {"search": "grid", "trials": None, "repeats": 4, "initial": [{"lr": 1e-5}]}
    explanation = simulate(lambda c: bowl(c, -2), space, noise=0.1, **options).explain()
    assert named(explanation).keys() == {"lr"}
    assert of_kind(explanation, "between_runs")[0]["deviation"] == pytest.approx(0.1, rel=0.4)
    assert of_kind(explanation, "real_gain")[0]["gain"] == pytest.approx(2, abs=0.2)
    assert list(explanation.next_space["lr"].values) == [1e-5, 1e-4, 1e-3, 1e-2]


def test_each_objective_has_its_own_parameters():
    def curve(config):
        return [(1, {"loss": bowl(config), "size": (config["dropout"] - 0.2) ** 2})]

    sweep = tn.simulate(curve, SPACE, minimize=["loss", "size"], trials=30, search="sobol", seed=0)
    explanation = sweep.explain()
    pairs = [(each["parameter"], each["metric"]) for each in of_kind(explanation, "matters")]
    assert pairs == [("lr", "loss"), ("dropout", "size")]
    assert explanation.changes == []


def test_a_population_is_judged_by_its_first_members():
    scheduler = {"name": "pbt", "perturbation_interval": 2, "hyperparam_mutations": ["lr"]}
    explanation = simulate(bowl, scheduler=scheduler, max_steps=6, trials=20).explain()
    assert named(explanation).keys() == {"lr"}
    assert of_kind(explanation, "schedule")


def test_following_the_next_space_finds_an_optimum_far_outside(tmp_path):
    space, earlier = SPACE | {"lr": tn.Float(1e-7, 1e-5, log=True)}, []
    for name in "abc":
        options = {"search": "auto", "trials": 20, "path": tmp_path / name, "warm_start": earlier}
        sweep = simulate(bowl, space, noise=0.003, **options)
        space, earlier = sweep.explain().next_space, [sweep.path]
    assert 5e-4 < sweep.best.config["lr"] < 2e-3


@pytest.mark.parametrize("worst", [1000, 1e308])
def test_whole_and_huge_scores_are_explained(worst):
    def curve(config):
        loss = worst if config["lr"] > 1e-2 else int(100 * bowl(config))
        return [(1, {"loss": loss + 12 - step}) for step in range(12)]

    options = {"search": "sobol", "scheduler": "asha", "max_steps": 12, "seed": 0}
    found = named(tn.simulate(curve, SPACE, minimize="loss", trials=30, **options).explain())
    assert found["lr"]["low"] < 1e-3 < found["lr"]["high"] <= 1e-2


def test_trials_from_before_an_edit_still_count(tmp_path):
    simulate(bowl, path=tmp_path, trials=24)
    edited = SPACE | {"lr": tn.Float(1e-2, 1, log=True), "new": tn.Int(2, 5)}
    explanation = simulate(bowl, edited, path=tmp_path, trials=36).explain()
    assert named(explanation).keys() == {"lr"}
    assert named(explanation)["lr"]["low"] < 1e-3
    assert explanation.next_space["lr"].low <= 1e-3


def test_a_confirmation_gives_the_gain_and_the_noise():
    options = {"initial": [{"lr": 1e-4}], "confirm": {"top": 3, "seeds": 8}, "trials": 20}
    sweep = simulate(bowl, noise=0.05, **options)
    explanation = sweep.explain()
    (gain,) = of_kind(explanation, "real_gain")
    assert gain["score"] == sweep.best.score
    assert gain["gain"] == pytest.approx(0.25, abs=0.08)
    assert of_kind(explanation, "between_runs")[0]["deviation"] == pytest.approx(0.05, rel=0.4)


def test_the_next_range_holds_a_winner_that_only_longer_training_found(tmp_path):
    def curve(config):
        for step in range(1, 3):
            yield 1, {"loss": config["x"] if step == 1 or config["x"] < 0.8 else -1}

    options = {"minimize": "loss", "search": "sobol", "seed": 0, "path": tmp_path, "trials": 24}
    space = {"x": tn.Float(0, 1)}
    assert tn.simulate(curve, space, max_steps=1, **options).explain().next_space["x"].high < 0.8
    sweep = tn.simulate(curve, space, max_steps=2, confirm={"top": 24, "seeds": 2}, **options)
    assert 0.8 < sweep.best.config["x"] <= sweep.explain().next_space["x"].high


def test_longer_training_leaves_the_findings_on_the_search(tmp_path):
    options = {"scheduler": "asha", "trials": 30, "path": tmp_path}
    before = simulate(bowl, max_steps=9, **options).explain()
    after = simulate(bowl, max_steps=27, **options).explain()
    assert of_kind(after, "trusted") == of_kind(before, "trusted") != []
    assert named(after) == named(before)


def test_too_little_evidence_is_said():
    assert "too early to tell" in str(simulate(bowl, trials=4).explain())
    assert "All 12 scores are 1." in str(simulate(lambda _: 1, noise=0, trials=12).explain())


def test_users_text_stays_text():
    name = "<b>\x1b[2J"
    explanation = simulate(lambda c: c["x"] == "a", {"x": ["a", name], "lr": LR}).explain()
    assert "well at <b>\\x1b[2J" in str(explanation)
    assert "well at &lt;b&gt;" in explanation._repr_html_()
    json.dumps(explanation.as_json(), allow_nan=False)
