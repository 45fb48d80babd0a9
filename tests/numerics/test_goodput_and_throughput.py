"""Pollux's goodput, and the fit of a step's time."""

import math
from itertools import product

import pytest

from tunery.numerics.goodput import (
    Comparison,
    Layout,
    StepTime,
    best_batch,
    efficiency,
    gain,
    goodput,
)
from tunery.numerics.throughput import OPTIMISTIC_PRIOR, fit_step_time

EXAMPLE = StepTime(0.1, 0.01, 0.05, 0.005, 0.2, 0.02, overlap=1)
M0, PHI = 100, 300  # The gradients' variance is three times their squared norm.


@pytest.mark.parametrize(
    ("replicas", "nodes", "expected"), [(1, 1, 90.9), (4, 1, 197.0), (4, 2, 170.6)]
)
def test_the_worked_example(replicas, nodes, expected):
    batch = replicas * M0
    seconds = EXAMPLE.seconds(replicas, nodes, batch)
    assert goodput(PHI, M0, batch, seconds) == pytest.approx(expected, abs=0.05)


def test_the_worked_example_s_factors():
    assert 400 / EXAMPLE.seconds(4, 1, 400) == pytest.approx(344.8, abs=0.05)
    assert efficiency(PHI, M0, 400) == pytest.approx(0.571, abs=0.0005)
    assert gain(PHI, M0, 400) == pytest.approx((3 + 1) / (3 / 4 + 1))


def test_accumulation_exchanges_once_and_overlap_hides_the_exchange():
    assert EXAMPLE.seconds(4, 2, 800, accumulation=1) == pytest.approx(1.1 + 1.1 + 0.24)
    assert EXAMPLE._replace(overlap=10).seconds(4, 2, 400) == pytest.approx(1.1, abs=1e-6)


def test_a_batch_changes_only_for_a_gain_of_five_percent():
    def seconds(batch):
        return 1 + batch / 100

    best = math.sqrt(100 * 10_000)  # Where the derivative of goodput is zero.
    assert best_batch(10_000, M0, M0, 10_000, seconds) == pytest.approx(best, rel=0.05)
    assert best_batch(10_000, M0, 700, 10_000, seconds) == 700
    assert best_batch(10_000, M0, 700, 300, seconds) == 300
    assert best_batch(1, M0, 700, 10_000, seconds) == M0


def compared(model, layouts):
    alone = Layout(1, 1)
    ratios = {layout: layout.under(model) / alone.under(model) for layout in layouts}
    return [Comparison(alone, layout, math.log(ratio), 20) for layout, ratio in ratios.items()]


def test_the_fit_predicts_layouts_that_it_has_not_seen():
    truth = EXAMPLE._replace(compute_slope=1.0)
    seen = [Layout(*shape) for shape in product([2, 8], [1, 2], [1, 4])]
    fitted = fit_step_time(compared(truth, seen), OPTIMISTIC_PRIOR, spread=2)
    unseen = [Layout(4, 1), Layout(6, 2, 2), Layout(16, 2)]
    for predicted, real in zip(compared(fitted, unseen), compared(truth, unseen), strict=True):
        assert predicted.log_ratio == pytest.approx(real.log_ratio, abs=0.1)


def test_several_nodes_are_taken_to_cost_little_more_than_one_until_they_are_tried():
    truth = StepTime(0.02, 1.0, 0.3, 0.001, 5.0, 1.0)
    fitted = fit_step_time(
        compared(truth, [Layout(2, 1), Layout(4, 1)]), OPTIMISTIC_PRIOR, spread=2
    )
    assert 1 < Layout(4, 2).under(fitted) / Layout(4, 1).under(fitted) < 1.1
