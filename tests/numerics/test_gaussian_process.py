"""The Gaussian process, its acquisition functions, and the scaling of its outputs."""

import math

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from tunery.numerics import gaussian_process
from tunery.numerics.gaussian_process import FrontGain, log_expected_improvement
from tunery.numerics.scaling import robust_scaled

IS_CATEGORY = np.array([False, False, True])


def sample(size, seed=0):
    rng = np.random.default_rng(seed)
    inputs = np.column_stack([rng.random((size, 2)), rng.integers(4, size=size)])
    return inputs, np.sin(5 * inputs[:, 0]) + (inputs[:, 2] == 1)


def fitted(inputs, outputs, pending=()):
    kernel = gaussian_process.fit_kernel(inputs, IS_CATEGORY, outputs, None)
    return gaussian_process.Posterior(kernel, np.vstack([inputs, *pending]), IS_CATEGORY, outputs)


def test_the_gradient_is_that_of_the_misfit():
    inputs, outputs = sample(25)
    kernel = np.log([0.3, 1.2, 0.8, 1.5, 0.1])
    numeric = approx_fprime(
        kernel, lambda k: gaussian_process._misfit(k, inputs, IS_CATEGORY, outputs)[0]
    )
    assert gaussian_process._misfit(kernel, inputs, IS_CATEGORY, outputs)[1] == pytest.approx(
        numeric, abs=1e-3
    )


def test_the_model_forecasts_new_points_and_knows_how_well():
    places, truth = sample(200, seed=1)
    mean, deviation = fitted(*sample(60)).forecast(places)
    assert np.abs(mean - truth).mean() < 0.05
    assert (np.abs(mean - truth) < 3 * deviation).mean() > 0.95


def test_an_input_that_does_not_matter_gets_a_long_scale():
    inputs, outputs = sample(60)
    lengths = np.exp(gaussian_process.fit_kernel(inputs, IS_CATEGORY, outputs, None))
    assert lengths[1] > 5 * lengths[0]


def test_a_pending_point_lowers_the_variance_and_leaves_the_mean():
    place = np.array([[0.5, 0.5, 7]])
    (mean, doubt), (same, less) = (fitted(*sample(20), p).forecast(place) for p in ([], [place]))
    assert same == pytest.approx(mean, abs=1e-4)
    assert less < doubt / 2


@pytest.mark.parametrize("outlier", [10, 1e308, math.inf])
def test_robust_scaling_keeps_the_gaps_of_the_good_whatever_the_worst(outlier):
    losses = robust_scaled(np.array([1, 1.001, 2, 3, 3, 3, 3, outlier]))
    assert losses == pytest.approx(robust_scaled(np.array([1, 1.001, 2, 3, 3, 3, 3, 4])))
    assert (losses[1] - losses[0]) / (losses[2] - losses[0]) == pytest.approx(0.001)
    assert losses.argmax() == 7


@pytest.mark.parametrize("losses", [[2], [2, 2], [math.inf], [1, math.inf], [-1e308, 1e308, 1e308]])
def test_robust_scaling_gives_numbers_for_any_losses(losses):
    assert np.isfinite(robust_scaled(np.array(losses, dtype=float))).all()


def test_improvement_is_ordered_even_where_it_underflows():
    values = log_expected_improvement(np.array([0.0, 1, 50, 90]), np.ones(4), best=0)
    assert values[0] == pytest.approx(math.log(1 / math.sqrt(math.tau)))
    assert (np.diff(values) < 0).all()


def test_a_point_that_fills_a_gap_in_the_front_gains_most():
    gain = FrontGain(np.array([[0.0, 2], [2, 0], [3, 3]]), np.random.default_rng(0))
    gap, beside, behind, far_behind = gain(np.array([[1, 1], [0, 1.9], [2.1, 2.1], [2.9, 2.9]]))
    assert gap > beside > behind > far_behind
