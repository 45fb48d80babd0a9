"""The `median` scheduler."""

import math

import tunery as tn
from tunery.model import facts
from tunery.testing.world import World


def flat(config):
    return [(1, {"score": math.nan if config["x"] is None else config["x"]})] * 100


def world_of(values, checkpoints=True, workers=1, **arguments):
    options = {"maximize": "score", "max_steps": 6, "search": "grid", "workers": workers}
    options["scheduler"] = {"name": "median", **arguments}
    world = World(flat, {"x": values}, options, checkpoints=checkpoints)
    world.trials = world.run().sweep_state.trials
    return world


def test_the_worked_example(project):
    """This uses real trials, which can report at step 0."""

    def train(config):
        for t in range(10):
            tn.report({"score": {"A": 100 * t, "B": 450, "C": 260}[config["name"]]}, step=t)

    scheduler = {"name": "median", "grace_period": 0, "min_samples_required": 1}
    options = {"maximize": "score", "search": "grid", "workers": 1, "quiet": True}
    _, b, c = tn.run(train, {"name": list("ABC")}, scheduler=scheduler, **options).trials
    assert (b.status, c.status, c.step) == ("completed", "stopped", 2)
    assert (
        c.reason == "its best score by step 2, 260, was worse than the median of the others (275)"
    )


def test_nothing_is_judged_in_the_grace_period_and_a_tie_goes_on():
    trials = world_of([1, 3, 2, 0], False, grace_period=4, min_samples_required=2).trials
    assert [trial.step for trial in trials] == [6, 6, 6, 4]


def test_nan_is_stopped():
    assert [trial.step for trial in world_of([None, 1], False).trials] == [1, 6]


def test_with_too_few_to_compare_a_trial_yields_to_one_that_waits():
    world = world_of([1, 2, 3, 4])
    pauses = [f.trial for f in world.facts if isinstance(f, facts.Halted) and f.outcome == "paused"]
    assert pauses[:3] == [1, 2, 3]
    assert (world.trials[0].status, world.trials[0].step) == ("stopped", 1)
    assert world.trials[3].status == "completed"


def test_a_lone_trial_never_yields():
    assert world_of([1]).trials[0].attempts == 1


def test_min_time_slice_spaces_the_pauses():
    def paused_at(**arguments):
        return world_of([1, 2], **arguments).trials[0].starts[1:]

    assert paused_at(min_time_slice=3) == (1, 5)
    assert len(paused_at()) > 2


def test_a_soft_stop_pauses_and_the_trial_finishes_last_unjudged():
    world = world_of([2, 1, 3], hard_stop=False, min_samples_required=1, min_time_slice=99)
    assert {trial.status for trial in world.trials} == {"completed"}
    endings = [f.trial for f in world.facts if isinstance(f, facts.Ended) and f.status != "paused"]
    assert endings[-1] == 2
    assert world.trials[1].starts == (None, 1)


def test_with_no_end_to_new_trials_the_leaders_still_finish():
    options = {"maximize": "score", "max_steps": 50, "workers": 4, "timeout": 300, "seed": 1}
    sweep = tn.simulate(flat, {"x": tn.Float(0, 1)}, scheduler="median", **options)
    assert sweep.best.status == "completed"
