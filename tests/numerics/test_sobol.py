"""The scrambled Sobol sequence."""

import numpy as np
import pytest
from scipy.stats import qmc

from tunery.numerics import sobol
from tunery.numerics.sobol import Sobol


def points(sequence, count):
    return np.array([sequence.point(index) for index in range(count)])


def test_unscrambled_it_is_scipys_sequence(monkeypatch):
    monkeypatch.setattr(sobol, "_scramble", lambda directions, rng: (0, directions))
    ours, theirs = Sobol(128, seed=0), qmc.Sobol(128, scramble=False)
    assert np.array_equal(points(ours, 2048), theirs.random(2048))
    theirs.fast_forward(100_000)
    assert ours.point(102_048) == theirs.random(1)[0].tolist()


@pytest.mark.parametrize("seed", [0, 1, -1])
def test_scrambled_each_axis_has_one_point_in_each_stratum(seed):
    strata = np.sort(np.floor(points(Sobol(128, seed), 256) * 256), axis=0)
    assert (strata == np.arange(256)[:, None]).all()


@pytest.mark.parametrize("rows", [1, 2, 4, 8, 16, 32, 64])
def test_scrambled_the_first_two_axes_have_one_point_in_each_box(rows):
    boxes = np.floor(points(Sobol(2, seed=5), 64) * [rows, 64 // rows])
    assert len(np.unique(boxes, axis=0)) == 64


def test_the_first_point_is_uniform_over_seeds():
    firsts = [Sobol(1, seed).point(0)[0] for seed in range(1000)]
    assert np.histogram(firsts, bins=4, range=(0, 1))[0] == pytest.approx([250] * 4, abs=50)


def test_a_point_depends_only_on_seed_and_index():
    used = Sobol(140, seed=3)
    points(used, 5)
    assert used.point(9) == Sobol(140, seed=3).point(9)
    assert used.point(9)[:130] == Sobol(130, seed=3).point(9)
    assert used.point(9)[:3] == Sobol(3, seed=3).point(9)
    assert not set(used.point(9)) & set(Sobol(140, seed=4).point(9))


def test_beyond_the_table_coordinates_are_uniform():
    beyond = points(Sobol(200, seed=0), 100)[:, 128:]
    assert len(np.unique(beyond)) == 72 * 100
    assert np.histogram(beyond, bins=4, range=(0, 1))[0] == pytest.approx([1800] * 4, abs=150)


def test_no_dimensions():
    assert Sobol(0, seed=0).point(7) == []


@pytest.mark.parametrize("index", [-1, 2**32])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(IndexError):
        Sobol(1, seed=0).point(index)
