"""Azure ML's policies, on the figures of its documentation and against a naive reading of it."""

import math
import random
import statistics
from itertools import accumulate

import pytest

import tunery as tn
from tunery.model import facts
from tunery.model.errors import InputError
from tunery.testing.world import World


def world_of(curves, name, goal="maximize", workers=1, **arguments):
    """A number stands for a flat curve of 12 steps."""
    curves = [each if isinstance(each, list) else [each] * 12 for each in curves]
    options = {goal: "auc", "search": "grid", "workers": workers}
    options["scheduler"] = {"name": name, **arguments}
    world = World(
        lambda config: [(1, {"auc": value}) for value in curves[config["x"]]],
        {"x": list(range(len(curves)))},
        options,
    )
    world.trials = world.run().sweep_state.trials
    world.stops = [trial.step if trial.status == "stopped" else None for trial in world.trials]
    return world


def test_a_slack_factor_of_a_fifth_cuts_at_two_thirds_when_the_best_has_four_fifths():
    world = world_of([0.8, 0.67, 0.66], "bandit", slack_factor=0.2, delay_evaluation=10)
    assert world.stops == [None, None, 10]
    assert world.trials[2].reason == (
        "its best auc by step 10, 0.66, was not within slack_factor 0.2 of trial 1's 0.8 "
        "(cut-off 0.6667)"
    )


@pytest.mark.parametrize(
    ("goal", "slack", "values"),
    [
        ("maximize", {"slack_amount": 0.2}, [0.8, 0.6, 0.59]),
        ("minimize", {"slack_amount": 0.2}, [0.1, 0.3, 0.31]),
        ("minimize", {"slack_factor": 0.2}, [10, 12, 12.1]),
        ("maximize", {"slack_factor": 0.2}, [-10, -12, -12.1]),
        ("minimize", {"slack_factor": 0.25}, [-10, -8, -7.9]),
    ],
)
def test_a_trial_at_the_cut_off_goes_on_and_one_past_it_stops(goal, slack, values):
    assert world_of(values, "bandit", goal, **slack).stops == [None, None, 1]


def test_bandit_compares_bests_up_to_the_same_step():
    late_leader, dips = [1, 1, 1, 9, 9], [1, 0, 0, 0, 0]
    assert world_of([late_leader, dips], "bandit", slack_amount=0).stops == [None, 4]


@pytest.mark.parametrize(("interval", "delay", "first"), [(1, 0, 1), (3, 6, 6), (3, 7, 9)])
def test_trials_are_judged_at_multiples_of_the_interval_from_the_delay_on(interval, delay, first):
    timing = {"evaluation_interval": interval, "delay_evaluation": delay}
    world = world_of([1, 0], "median_stopping", **timing)
    waits = [f.position for f in world.facts if isinstance(f, facts.Reached) and f.trial == 1]
    assert waits == list(range(first, 13, interval))
    assert world.stops == [None, first]


def test_the_running_means_take_in_the_steps_of_the_delay():
    world = world_of([[0, 0, 9, 9], [4] * 4, [2] * 4], "median_stopping", delay_evaluation=3)
    assert world.stops == [None, 4, 3]
    assert world.trials[2].reason == (
        "its best auc by step 3, 2, was worse than the median of the running means of 3 trials (3)"
    )


@pytest.mark.parametrize("value", [0.1, 0.7, 1 / 3, -1e308])
def test_equal_flat_curves_never_fall_below_their_median(value):
    assert world_of([value] * 3, "median_stopping").stops == [None] * 3


def test_truncation_rounds_down_and_spares_a_tie():
    world = world_of([5, 4, 3, 2, 1, 1], "truncation_selection", truncation_percentage=20)
    assert world.stops == [None, None, None, None, 1, 2]
    assert world.trials[4].reason == "auc 1 at step 1 was in the worst 20% of 5 trials (cut-off 2)"


def test_finished_trials_can_be_left_out_of_a_truncation():
    def stops(**options):
        return world_of([2, 1], "truncation_selection", truncation_percentage=50, **options).stops

    assert stops() == [None, 1]
    assert stops(exclude_finished_jobs=True) == [None, None]
    assert stops(exclude_finished_jobs=True, workers=2) == [None, 1]


def _outside_slack(own, all):
    return max(own) < max(map(max, all)) / 1.1


def _below_median(own, all):
    return max(own) < statistics.median(map(statistics.fmean, all))


def _in_worst_share(own, all):
    return sum(curve[-1] <= own[-1] for curve in all) <= math.floor(0.3 * len(all) + 1e-9)


@pytest.mark.parametrize(
    ("scheduler", "is_poor"),
    [
        ({"name": "bandit", "slack_factor": 0.1}, _outside_slack),
        ({"name": "median_stopping"}, _below_median),
        ({"name": "truncation_selection", "truncation_percentage": 30}, _in_worst_share),
    ],
)
def test_noisy_curves_stop_where_the_definition_says(scheduler, is_poor):
    rng = random.Random(0)
    curves = [list(accumulate(rng.random() for _ in range(12))) for _ in range(40)]
    expected = []
    for curve in curves:
        for step in (4, 6, 8, 10, 12):
            earlier = zip(curves, expected, strict=False)
            peers = [other[:step] for other, stop in earlier if (stop or 12) >= step]
            if is_poor(curve[:step], [*peers, curve[:step]]):
                expected.append(step)
                break
        else:
            expected.append(None)
    assert len(set(expected)) > 1
    world = world_of(curves, **scheduler, evaluation_interval=2, delay_evaluation=3)
    assert world.stops == expected


def test_nan_is_stopped_and_harms_no_other():
    world = world_of([[1, math.nan, 1], 1], "median_stopping")
    assert world.stops == [2, None]
    assert world.trials[0].reason == "auc was NaN at step 2"


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ("bandit", "Give just one"),
        ({"name": "bandit", "slack_factor": 1, "slack_amount": 1}, "Give just one"),
        ("truncation_selection", "needs `truncation_percentage`"),
        ({"name": "truncation_selection", "truncation_percentage": 100}, "<= 99"),
        ({"name": "median_stopping", "evaluation_interval": 0}, "evaluation_interval"),
    ],
)
def test_bad_arguments_are_named(scheduler, message):
    with pytest.raises(InputError, match=message):
        tn.simulate(lambda config: [], {"x": [1]}, minimize="loss", scheduler=scheduler)
