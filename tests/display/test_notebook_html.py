"""What a notebook shows of a sweep and of a trial."""

import math
from xml.etree import ElementTree

import tunery as tn

MARKUP = '<script>alert("$x$")</script>&'


def parsed(shown):
    return ElementTree.fromstring(shown._repr_html_())


def text_of(shown):
    return "\n".join(parsed(shown).itertext())


def test_users_text_stays_text():
    def curve(config):
        if config["x"] == 1:
            raise ValueError(MARKUP)
        return [(1, {MARKUP: config["x"] * step, "other": MARKUP}) for step in (1, math.nan, 2)]

    space = {"x": [1, 2, 1e307, -1e307], MARKUP: MARKUP}
    sweep = tn.simulate(curve, space, minimize=MARKUP, search="grid")

    for shown in (sweep, *sweep.trials):
        assert MARKUP in text_of(shown)
        assert not list(parsed(shown).iter("script"))
        assert "nan" not in shown._repr_html_()
    assert "Best: trial 4" in text_of(sweep)
    assert "1 trial failed, such as trial 1" in text_of(sweep)


def test_the_line_is_the_best_so_far():
    scores = [5, 3, 7, 4, 9]
    sweep = tn.simulate(lambda c: [(1, c)], {"y": scores}, maximize="y", search="grid")

    corners = parsed(sweep).find("svg/polyline").get("points").split()
    dots = [f"{dot.get('cx')},{dot.get('cy')}" for dot in parsed(sweep).iter("circle")]
    assert [dot in corners for dot in dots] == [True, False, True, False, True]


def test_the_size_is_bounded():
    space = {"x": tn.Float(0, 1)} | {f"p{number}": "v" * 1000 for number in range(40)}
    options = {"minimize": "x", "search": "random"}
    many = tn.simulate(lambda config: [(1, {"x": config["x"]})], space, trials=500, **options)
    long = tn.simulate(lambda _: [(1, {"x": 1})] * 3000, space, trials=1, **options)

    assert len(many._repr_html_()) < 30_000
    assert len(long.best._repr_html_()) < 30_000


def test_sweeps_with_no_objective_and_with_several():
    def curve(config):
        return [(1, {"a": config["x"], "b": -config["x"]})]

    assert "2 completed" in text_of(plain := tn.simulate(curve, {"x": [1, 2]}))
    assert "Trial 1, completed" in text_of(plain.trials[0])
    assert "Pareto front" in text_of(tn.simulate(curve, {"x": [1, 2]}, minimize=["a", "b"]))
