"""PB2's bandit picks the parameters that gain the most."""

import itertools
import math
from random import Random

import pytest

from tunery.numerics.bandit import BanditRow, choose


def history(optimum, rounds, members=5, seed=0):
    """Return rows from members that pick at random, and gain most at `optimum(time)`."""
    rng, rows = Random(seed), []
    for time in range(rounds):
        for _ in range(members):
            parameters = [rng.random() for _ in optimum(time)]
            gain = rng.gauss(0, 0.01) - math.dist(parameters, optimum(time)) ** 2
            rows.append(BanditRow(time, rng.random(), parameters, gain))
    return rows


def drifting(time):
    return [0.1 + 0.02 * time, 0.9 - 0.02 * time]


@pytest.mark.parametrize("now", [10, 20, 40])
def test_the_bandit_follows_an_optimum_that_drifts(now):
    picks = [choose(history(drifting, now, 8, seed), now, 0.5, [], seed) for seed in range(3)]
    assert sum(math.dist(pick, drifting(now)) for pick in picks) / 3 < 0.15


def test_the_pick_suits_the_members_score():
    rows = [
        row._replace(gain=-((row.parameters[0] - row.prior) ** 2))
        for row in history(lambda time: [0], 15)
    ]
    assert choose(rows, 15, 0.2, [], 0) == pytest.approx([0.2], abs=0.1)
    assert choose(rows, 15, 0.8, [], 0) == pytest.approx([0.8], abs=0.1)


def test_the_picks_of_a_round_spread_out():
    rows, picks = history(drifting, 1, members=4), []
    for _ in range(3):
        picks.append(choose(rows, 1, 0.5, picks, seed=0))
    assert min(itertools.starmap(math.dist, itertools.combinations(picks, 2))) > 0.15
    assert choose(rows, 1, 0.5, [], seed=0) == picks[0]


@pytest.mark.parametrize("diverged", [-1e30, -math.inf, math.nan])
def test_a_diverged_member_does_not_hide_the_rest(diverged):
    rows = [*history(lambda time: [0.3], 12), BanditRow(5, diverged, [0.99], diverged)]
    assert choose(rows, 12, 0.5, [], 0) == pytest.approx([0.3], abs=0.15)


def test_units_do_not_matter():
    rows = history(drifting, 10)
    vast = [BanditRow(r.time * 1e9, r.prior * 1e300, r.parameters, r.gain * 1e-300) for r in rows]
    assert choose(vast, 1e10, 5e299, [], 0) == pytest.approx(choose(rows, 10, 0.5, [], 0), abs=0.01)


def test_only_the_latest_thousand_rows_count():
    rows = history(lambda time: [0.3], 200)
    assert choose([*rows, BanditRow(-1, 9, [0.9], 9)], 200, 0.5, [], 0) == choose(
        rows, 200, 0.5, [], 0
    )


@pytest.mark.parametrize(
    "rows",
    [
        [BanditRow(0, 0, [0.5, 0.5], 0)],
        [BanditRow(1, 2, [0.0, 1.0], 3)] * 200,
        [row._replace(gain=7) for row in history(drifting, 10)],
        [
            BanditRow(0, -1.7e308, [0.1, 0.2], 1.7e308),
            BanditRow(1e300, 1.7e308, [0.3, 0.4], -1.7e308),
        ],
    ],
    ids=["one", "identical", "constant", "huge"],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_rows_still_give_a_point_of_the_cube(rows):
    pick = choose(rows, 1, 0, [[0.5, 0.5]] * 2, seed=0)
    assert len(pick) == 2
    assert all(type(share) is float and 0 <= share < 1 for share in pick)
