"""Budgets, retries, resources and scores, which the engine enforces under any scheduler."""

import math
from collections import Counter

import pytest

import tunery as tn
from tunery.model import facts
from tunery.model.interfaces import Create, Run
from tunery.testing.world import Faults, World


def from_values(config):
    return [(1, {"loss": math.nan if v is None else v}) for v in config["values"]]


def simulate_values(*curves, **options):
    space = {"values": tn.Choice(list(curves))}
    return tn.simulate(from_values, space, search="grid", minimize="loss", **options)


def steady(config):
    return [(1, {"loss": 1.0})] * 3


@pytest.mark.parametrize(("score", "expected"), [("last", 3), ("best", 1), ("mean", 2)])
def test_score_modes(score, expected):
    assert simulate_values([2, 1, 3], score=score).best.score == expected


@pytest.mark.parametrize(("score", "expected"), [("last", None), ("best", 1), ("mean", None)])
def test_nan_is_no_score(score, expected):
    (trial,) = simulate_values([2, 1, None], score=score).trials
    assert (trial.status, trial.score) == ("completed", expected)
    assert math.isnan(trial.metrics["loss"])


def test_the_best_trial_is_never_a_lucky_early_stop():
    options = {"max_steps": 3, "scheduler": "asha"}
    sweep = simulate_values([2, 1.9, 2.1], [2.05, 0, 0], **options)
    assert [(t.status, t.score) for t in sweep.trials] == [("completed", 2.1), ("stopped", 2.05)]
    assert sweep.best.id == 1


def test_slots_refill_around_a_slow_trial():
    def curve(config):
        return [(60 if config["n"] == 1 else 1, {"loss": 0.0})]

    sweep = tn.simulate(curve, {"n": tn.Int(1, 61)}, search="grid", workers=2)
    assert max(trial.history[-1]["time"] for trial in sweep.trials) == 60


def test_retries_are_spent_on_a_trials_own_errors():
    calls = Counter()

    def curve(config):
        calls[config["errors"]] += 1
        if calls[config["errors"]] <= config["errors"]:
            raise MemoryError("too large")
        return [(1, {"loss": 0.0})]

    sweep = tn.simulate(curve, {"errors": [0, 2, 3]}, search="grid", retries=2, minimize="loss")
    outcomes = [(trial.status, trial.attempts) for trial in sweep.trials]
    assert outcomes == [("completed", 1), ("completed", 3), ("failed", 3)]
    assert sweep.trials[2].reason == "MemoryError: too large"


@pytest.mark.parametrize(("abort_after", "expected"), [(None, 5), (2, 2), (0, 9)])
def test_a_sweep_gives_up_when_its_first_trials_all_fail(abort_after, expected):
    with pytest.raises(tn.TuneryError, match=f"(?s){expected} trials failed.*Traceback.*by zero"):
        tn.simulate(lambda _: 1 / 0, {"x": tn.Float(0, 1)}, trials=9, abort_after=abort_after)


def test_quick_failures_do_not_abort_a_sweep_whose_first_trial_is_still_running():
    def curve(config):
        return [(100, {"loss": 0.0})] if config["n"] == 1 else 1 / 0

    sweep = tn.simulate(curve, {"n": tn.Int(1, 20)}, search="grid", workers=2, minimize="loss")
    assert (len(sweep.trials), sweep.best.id) == (20, 1)


def test_a_missing_objective_suggests_the_nearest_metric():
    with pytest.raises(tn.TuneryError, match=r"only: val_los\. Did you mean 'val_los'"):
        tn.simulate(lambda _: [(1, {"val_los": 1})], {}, minimize="val_loss")


def test_a_timeout_leaves_trials_stopped_and_a_later_run_goes_on(tmp_path):
    def run():
        space = {"n": [1]}
        return tn.simulate(from_steps, space, minimize="loss", timeout=4.5, path=tmp_path)

    def from_steps(config):
        return [(1, {"loss": 1 / step}) for step in range(1, 13)]

    assert [(trial.status, trial.step) for _ in range(3) for trial in run().trials] == [
        ("stopped", 5),
        ("stopped", 10),
        ("completed", 12),
    ]
    assert [entry["time"] for entry in tn.load(tmp_path).best.history] == list(range(1, 13))


def test_trial_timeout_fails_only_the_slow_trial():
    def curve(config):
        return [(config["seconds"], {"loss": 0.0})]

    sweep = tn.simulate(curve, {"seconds": [61, 59]}, search="grid", trial_timeout="1m")
    assert [trial.status for trial in sweep.trials] == ["failed", "completed"]


def test_interruptions_spend_no_retry():
    world = World(steady, {"n": tn.Int(1, 9)}, {"search": "grid"}, Faults(crash=0.5))
    trials = world.run().sweep_state.trials
    assert max(trial.attempts for trial in trials) > 3
    assert {trial.status for trial in trials} == {"completed"}


def test_a_trial_that_is_always_killed_fails_in_the_end():
    (trial,) = World(steady, {}, {}, Faults(kill=1)).run().sweep_state.trials
    assert (trial.status, trial.attempts) == ("failed", 3)
    assert "out of memory" in trial.reason


def test_a_large_trial_waits_with_its_reason_and_an_impossible_one_fails_with_both_figures():
    options = {"search": "grid", "resources": {"gpus": "gpus"}}
    world = World(steady, {"gpus": [3, 2, 1, 5]}, options)
    trials = world.run().sweep_state.trials
    delays = [(fact.trial, fact.reason) for fact in world.facts if isinstance(fact, facts.Delayed)]
    assert delays == [(2, "waiting for 2 GPUs, 1 free")]
    assert [trial.status for trial in trials] == ["completed"] * 3 + ["failed"]
    assert "asks for 5 GPUs, and this machine has 4" in trials[3].reason


def test_three_thirds_share_a_gpu():
    options = {"search": "grid", "resources": {"gpus": 1 / 3}, "workers": 99}
    world = World(steady, {"n": tn.Int(1, 13)}, options)
    world.run()
    first = [f for f in world.facts if isinstance(f, facts.Launched) and f.time == 0]
    assert Counter(fact.allocation.seats[0].devices for fact in first) == {(d,): 3 for d in "2367"}


@pytest.mark.parametrize(
    ("keep", "kept"),
    [(None, [2, 3, 4]), (1, [3]), (0, []), ("all", [1, 2, 3, 4, 5]), ({"size": 2}, [2, 3])],
)
def test_the_best_checkpoints_are_kept(keep, kept):
    space = {"values": tn.Choice([[4], [2], [1], [3], [None]])}
    world = World(from_values, space, {"search": "grid", "minimize": "loss", "keep": keep})
    assert [trial.id for trial in world.run().sweep_state.trials if trial.checkpoint] == kept
    assert len(world.saved) == len(kept)


def test_a_scheduler_that_ignores_a_waiting_trial_cannot_stall_the_sweep():
    class Forgetful:
        def observe(self, fact):
            pass

        def decide(self, view, rng):
            if view.has_room and view.unstarted:
                return Run(view.unstarted.id, until=1)
            return Create() if view.has_room and view.can_create else None

    trials = World(steady, {"n": [1, 2]}, {"scheduler": Forgetful()}).run().sweep_state.trials
    assert [(trial.status, trial.step) for trial in trials] == [("completed", 3)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trails": 5}, "Did you mean 'trials'"),
        ({"n_jobs": 2}, "Use `workers`"),
        ({"trials": 0}, "trials: must be a whole number, 1 or more"),
        ({"trials": True}, "whole number"),
        ({"timeout": "soon"}, "timeout: 'soon' is not a duration"),
        ({"minimize": "a", "maximize": "a"}, "an objective twice"),
        ({"score": "lats"}, "Did you mean 'last'"),
        ({"resources": {"gpu": 1}}, "Did you mean 'gpus'"),
        ({"resources": {"gpus": 1.5}}, "whole ones"),
        ({"resources": {"memory": 8}}, "Add a unit"),
        ({"resources": {"cpus": "thread"}}, "unknown parameter 'thread'"),
        ({"keep": {"bets": 1}}, "Did you mean 'best'"),
        ({"search": "grid"}, "space.x"),
        ({"executor": "lokal"}, "Did you mean 'local'"),
        ({"reuse": "yes"}, "true or false"),
    ],
)
def test_a_bad_option_is_refused_with_nothing_written(options, message, tmp_path):
    with pytest.raises(tn.TuneryError, match=message):
        tn.simulate(steady, {"x": tn.Float(0, 1)}, path=tmp_path / "sweep", **options)
    assert not list(tmp_path.iterdir())
