"""The kernel densities of the `bohb` and `tpe` searchers."""

import numpy as np
import pytest

from tunery.numerics.density import Density, Parzen, impute


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_mixed_density_sums_to_one(rng):
    points = np.column_stack([rng.random(20), rng.integers(2, size=20)])
    places = np.array([(x, category) for x in np.arange(-1, 2, 0.01) for category in range(3)])
    assert np.exp(Density(points, [0, 3]).log_at(places)).sum() * 0.01 == pytest.approx(1)


def test_the_bandwidth_follows_scotts_rule():
    bandwidth = 1.06 * 0.1 * 32 ** (-1 / 5)
    expected = np.exp(-((0.1 / bandwidth) ** 2) / 2) / (bandwidth * np.sqrt(2 * np.pi))
    density = Density(np.array([[0.4], [0.6]] * 16), [0])
    assert np.exp(density.log_at(np.array([[0.5]]))) == pytest.approx([expected])


def test_the_order_of_categories_means_nothing():
    points, places = np.array([[0.0], [0], [1]]), np.array([[0.0], [1], [2]])
    swapped = np.array([0.0, 2, 1])
    logs = Density(points, [3]).log_at(places)
    assert logs[0] > logs[1] > logs[2]
    assert Density(points * 2, [3]).log_at(swapped[:, None]) == pytest.approx(logs)


def test_identical_points_leave_the_density_finite_far_away():
    density = Density(np.zeros((5, 3)), [0, 4, 1])
    assert np.isfinite(density.log_at(np.array([[0.99, 3, 0]]))).all()


def test_draws_stay_in_range_and_near_the_points(rng):
    points = np.column_stack([rng.uniform(0.9, 1, 30), [2] * 28 + [0, 1]])
    numbers, categories = Density(points, [0, 4]).draw(1000, 3, rng).T
    assert 0.6 < numbers.min() < 0.9 < numbers.max() < 1
    assert set(categories) == {0, 1, 2, 3}
    assert np.mean(categories == 2) > 0.6


def test_gaps_are_filled_from_their_column_or_else_uniformly(rng):
    points = np.full((100, 3), np.nan)
    points[:2, 0] = 0.25, 0.5
    known, number, category = impute(points, [0, 0, 3], rng).T
    assert set(known) == {0.25, 0.5}
    assert 0 <= number.min() < 0.1 < 0.9 < number.max() < 1
    assert set(category) == {0, 1, 2}
    assert np.isnan(points).sum() == 298


def test_a_parzen_density_sums_to_one_within_its_bounds_and_draws_as_it_weighs(rng):
    points = np.array([[0.02, 0], [0.9, np.nan], [np.nan, 2]])
    parzen = Parzen(points, [0, 3], np.array([3.0, 1, 1]))
    places = np.array([(x, category) for x in np.arange(0.005, 1, 0.01) for category in range(3)])
    masses = np.exp(parzen.log_at(places)) * 0.01
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    drawn = parzen.draw(4000, 1, rng)
    assert np.mean(drawn[:, 0] < 0.2) == pytest.approx(masses[places[:, 0] < 0.2].sum(), abs=0.03)


def test_a_parzen_density_ignores_the_inactive_coordinates_of_a_query():
    points, weights = np.array([[0.2, 0.3], [0.5, 0.9]]), np.ones(2)
    parzen = Parzen(points, [0, 0], weights)
    line = np.column_stack([np.full(100, 0.4), np.arange(0.005, 1, 0.01)])
    marginal = np.exp(parzen.log_at(line)).mean()
    assert np.exp(parzen.log_at(np.array([[0.4, np.nan]]))) == pytest.approx([marginal], abs=1e-3)
