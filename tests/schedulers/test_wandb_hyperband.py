"""The `wandb_hyperband` scheduler."""

import math

import pytest

import tunery as tn
from tunery.testing import check_scheduler


def steps_of(curves, **arguments):
    sweep = tn.simulate(
        lambda config: [(1, {"loss": loss}) for loss in curves[config["n"]]],
        {"n": list(range(len(curves)))},
        minimize="loss",
        search="grid",
        workers=1,
        scheduler={"name": "wandb_hyperband", **arguments},
        quiet=True,
    )
    return [trial.step for trial in sweep.trials]


@pytest.mark.parametrize(
    ("arguments", "rungs"),
    [
        ({"min_iter": 3}, [3, 9, 27]),
        ({"min_iter": 3, "eta": 2.5}, [3, 7, 18]),
        ({"max_iter": 27, "s": 2, "min_iter": 1}, [3, 9]),
        ({"max_iter": 10, "s": 5}, [1, 3]),
    ],
)
def test_the_rungs(arguments, rungs):
    """A trial that falls behind at some step is stopped at the next rung."""
    leader = [-step for step in range(1, 31)]
    followers = ([*leader[:kept], *[0] * (30 - kept)] for kept in [0, *rungs])
    assert [steps_of([leader, curve], **arguments)[1] for curve in followers] == [*rungs, 30]


def test_the_cut_off_is_at_index_n_over_eta_and_a_tie_goes_on():
    curves = [[loss] * 3 for loss in (1, 3, 2, 2.5, 2, 2.1)]
    assert steps_of(curves, max_iter=3, s=1) == [3, 1, 3, 1, 3, 1]


@pytest.mark.parametrize(("strict", "steps"), [(False, 4), (True, 2)])
def test_only_strict_forgets_an_earlier_best(strict, steps):
    assert steps_of([[2] * 4, [1, 3, 3, 3]], min_iter=2, strict=strict)[1] == steps


def test_a_rung_counts_only_valid_logs():
    assert steps_of([[1] * 5, [math.nan, 2, math.nan, 2, 2]], min_iter=2) == [5, 4]


def test_the_scheduler_keeps_the_contract():
    check_scheduler({"name": "wandb_hyperband", "min_iter": 1}, range(10))
