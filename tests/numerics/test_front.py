"""Pareto fronts, compared with their definition."""

import random

import pytest

from tunery.numerics.front import Front, is_no_worse, non_dominated


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5])
def test_both_ways_to_a_front_agree_with_the_definition(width):
    rng = random.Random(width)
    for _ in range(20):
        points = [tuple(rng.randrange(6) for _ in range(width)) for _ in range(rng.randrange(40))]
        expected = {p for p in points if not any(q != p and is_no_worse(q, p) for q in points)}
        assert non_dominated(points) == expected
        front = Front()
        for count, point in enumerate(points):
            assert front.add(point) != any(is_no_worse(q, point) for q in points[:count])
        assert {point for point in points if not front.dominates(point)} == expected
