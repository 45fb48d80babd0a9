"""Ray Tune's spaces: how configs are drawn, and how they pass through the record."""

import json
from collections import OrderedDict

import numpy as np
import pytest

from tunery.model.errors import TuneryError
from tunery.space.space import Space


def configs_of(tune, space, samples=1, **arguments):
    search = tune.search.BasicVariantGenerator(random_state=0, **arguments)
    return list(search._configs(tune.sample.parsed(space), samples))


def test_each_sample_runs_the_whole_grid_with_fresh_draws(tune):
    space = {"b": tune.grid_search("xy"), "a": tune.grid_search([1, 2]), "u": tune.uniform(0, 1)}
    configs = configs_of(tune, space, samples=2)
    assert [f"{c['a']}{c['b']}" for c in configs] == ["1x", "2x", "1y", "2y"] * 2
    assert len({c["u"] for c in configs}) == 8
    shared = configs_of(tune, space, samples=2, constant_grid_search=True)
    assert len({c["u"] for c in shared}) == 2


def test_a_point_to_evaluate_takes_the_place_of_a_sample(tune):
    space = {"a": tune.grid_search([1, 2]), "n": {"u": tune.choice([0]), "c": 3}}
    configs = configs_of(tune, space, samples=2, points_to_evaluate=[{"a": 9, "n": {"u": 5}}])
    assert [(c["a"], c["n"]["u"], c["n"]["c"]) for c in configs] == [
        (9, 5, 3),
        (1, 0, 3),
        (2, 0, 3),
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "values"),
    [
        ("randint", (1, 4), {1, 2, 3}),
        ("qrandint", (1, 6, 2), {2, 4, 6}),
        ("qrandint", (1, 3, 1), {1, 2}),
        ("lograndint", (1, 4), {1, 2, 3}),
        ("quniform", (0, 1, 0.5), {0.0, 0.5, 1.0}),
        ("uniform", (2, 2), {2.0}),
        ("quniform", (1, 0, 1), {0.0, 1.0}),
    ],
)
def test_ranges_have_rays_ends(tune, name, arguments, values):
    drawn = getattr(tune, name)(*arguments).sample(size=200, random_state=0)
    assert set(drawn) == values
    assert {type(value) for value in drawn} == {type(value) for value in values}


def test_sample_from_waits_for_what_it_reads(tune):
    space = {
        "d": tune.sample_from(lambda config: config["c"] + config.get("n")["a"]),
        "c": tune.sample_from(lambda spec: spec.config.b * 2),
        "b": tune.sample_from(lambda spec: spec["config"]["n"]["a"] + 1),
        "n": {"a": tune.grid_search([1, 2])},
        "e": tune.sample_from(lambda: tune.choice([7])),
    }
    assert [(c["d"], c["e"]) for c in configs_of(tune, space)] == [(5, 7), (8, 7)]
    circle = {name: tune.sample_from(lambda c, o=other: c[o]) for name, other in ("ab", "ba")}
    with pytest.raises(TuneryError, match="a and b wait for each other"):
        configs_of(tune, circle)


def test_a_choice_may_hold_parameters(tune):
    space = {
        "model": tune.grid_search([{"depth": tune.grid_search([1, 2])}, {"c": tune.randint(5, 6)}])
    }
    assert [c["model"] for c in configs_of(tune, space)] == [{"depth": 1}, {"depth": 2}, {"c": 5}]


class Thing:
    pass


def test_every_value_comes_back_from_the_record_as_it_was_given(tune):
    from tunery.tune._configs import ConfigCodec, shown_space

    things = [Thing(), Thing(), Thing, len, (1, 2), [1, 2], np.float32(2), float("inf"), {1: 2}]
    space = tune.sample.parsed(
        {
            "thing": tune.grid_search(things),
            "ordered": OrderedDict(x=tune.uniform(0, 1)),
            "pair": (tune.randint(0, 9), "fixed"),
            "drawn": tune.sample_from(lambda: {3}),
            "data": list(range(500)),
            "api_key": "Zx81Kq02Lm93Vb74Nc65",
            "a.b": tune.uniform(0, 1),
            "when": tune.choice([1, 2]),
            "": tune.choice([1, 2]),
        }
    )
    codec, configs = ConfigCodec(space), configs_of(tune, space)
    recorded = json.loads(text := json.dumps(list(map(codec.encode, configs)), allow_nan=False))
    assert "Zx81" not in text
    assert "499" not in text.split('"data"')[1][:100]
    for thing, config, revived in zip(things, configs, map(codec.decode, recorded), strict=True):
        assert revived == config
        assert type(revived["thing"]) is type(config["thing"]) is type(thing)
        assert type(revived["ordered"]) is OrderedDict
    assert {"thing", "ordered.x", "pair"} <= set(Space(shown_space(space, recorded, codec)).names)
