"""The score of a `Curve` as steps are added, replaced and rewound."""

from random import Random

import pytest

from tunery.model.spec import Objective
from tunery.model.trials import Curve

SCORES = {"best": min, "worst": max, "mean": lambda values: sum(values) / len(values)}


@pytest.mark.parametrize("mode", SCORES)
def test_a_curve_has_the_score_of_its_values_after_any_changes(mode):
    rng = Random(0)
    for _ in range(100):
        curve, values, floor = Curve(Objective("loss", "minimize"), mode), {}, 1
        for _ in range(30):
            top, way = max(values, default=0), rng.random()
            step = rng.randint(floor, max(floor, top))
            if way < 0.2:
                values = {at: value for at, value in values.items() if at <= step}
                if way < 0.1:
                    curve.rewind(step)
                else:
                    curve, floor = curve.for_child(step), step
            else:
                step = top + 1 if way < 0.7 else step
                values[step] = rng.random()
                curve.add(step, values[step])
            if values:
                assert curve.score == pytest.approx(SCORES[mode](values.values()))


def test_replacing_the_latest_step_does_not_go_through_the_others():
    calls = []

    class Counting(Objective):
        def loss(self, score):
            calls.append(score)
            return score

    curve = Curve(Counting("loss", "minimize"), "best")
    for step in range(1, 101):
        curve.add(step, 2 / step)
        curve.add(step, 1 / step)
        curve.rewind(step)
    assert (curve.score, len(calls)) == (0.01, 200)
