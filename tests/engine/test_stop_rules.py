"""The `stop` option: targets, plateaus and the user's own function."""

import pytest

import tunery as tn


def from_values(config):
    return [(1, {"loss": value}) for value in config["values"]]


def simulate(*curves, **options):
    space = {"values": tn.Choice(list(curves))}
    return tn.simulate(from_values, space, search="grid", minimize="loss", **options)


def test_a_target_completes_the_trial_that_meets_it_and_ends_the_sweep(tmp_path):
    curves = ([5, 4, 3], [5, 1, 9], [0, 0, 0])
    for _ in range(2):
        sweep = simulate(*curves, stop={"target": 1}, path=tmp_path)
        assert [(t.status, t.step) for t in sweep.trials] == [("completed", 3), ("completed", 2)]
        assert (sweep.best.score, sweep.reason) == (1, "trial 2 met the target of 1")
    assert sweep.best.checkpoint
    assert simulate(*curves, stop={"target": 0}, path=tmp_path).best.score == 0


def test_the_others_are_stopped_when_the_target_is_met():
    trials = simulate([9] * 50, [2, 1], stop={"target": 1}, workers=2).trials
    assert [trial.status for trial in trials] == ["stopped", "completed"]
    assert "met the target" in trials[0].reason


def test_a_mean_meets_the_target_only_when_it_is_whole():
    sweep = simulate([0, 9], [1, 1], [2, 2], stop={"target": 1}, score="mean")
    assert [trial.score for trial in sweep.trials] == [4.5, 1]


def test_a_sweep_ends_after_trials_with_no_gain():
    sweep = simulate([5], [6], [4], [7], [4, 4], [1], stop={"plateau": 2})
    assert (len(sweep.trials), sweep.reason) == (5, "loss has not improved in 2 trials")


def test_a_trial_ends_after_steps_with_no_gain():
    first, second = simulate([5, 6, 4, 4, 7, 1], [3, 2, 1], stop={"trial_plateau": 2}).trials
    assert (first.status, first.step, second.status) == ("completed", 5, "completed")
    assert first.reason == "loss had not improved since step 3"


def test_a_function_stops_a_trial():
    sweep = simulate([1, 9, 1], [2, 9], stop=lambda id, metrics: id == 1 and metrics["loss"] > 5)
    assert [(t.status, t.step) for t in sweep.trials] == [("completed", 2), ("completed", 2)]
    assert sweep.trials[0].reason == "the `stop` function said so at step 2"


@pytest.mark.parametrize("score", ["last", "best", "worst", "mean"])
@pytest.mark.parametrize("stop", [{"trial_plateau": 2}, lambda id, metrics: metrics["loss"] < 2])
def test_a_trial_that_a_rule_finds_done_competes_for_best(stop, score):
    sweep = simulate([9, 8, 7, 6, 5], [1, 1, 1, 1, 1], max_steps=5, stop=stop, score=score)
    assert (sweep.best.id, sweep.best.status, sweep.best.score) == (2, "completed", 1)
    assert sweep.best.step < 5


def test_a_trial_that_a_rule_ends_keeps_the_checkpoint_of_its_score(tmp_path):
    def train(config):
        for step in tn.steps():
            tn.report({"loss": max(config["floor"], 4 - step)}, state=step)

    options = {"max_steps": 9, "stop": {"trial_plateau": 2}, "keep": 1, "path": tmp_path}
    best = tn.run(train, {"floor": [3, 1]}, minimize="loss", search="grid", **options).best
    assert (best.score, best.step, best.restore()) == (1, 5, 5)


def test_a_bad_trial_that_a_function_cuts_loses_to_a_better_unfinished_one():
    options = {"max_steps": 9, "timeout": 6.5, "stop": lambda id, metrics: metrics["loss"] > 5}
    sweep = simulate([5, 5, 5, 6], [4, 3, 2, 1], **options)
    assert (sweep.best.id, sweep.best.status) == (2, "stopped")


def test_a_trial_with_no_score_is_not_done():
    sweep = simulate([1, 2], stop=lambda id, metrics: True)
    nan = tn.simulate(
        lambda config: [(1, {"loss": float("nan")})] * 5,
        {"x": [1]},
        minimize="loss",
        stop={"trial_plateau": 2},
    )
    assert (sweep.trials[0].status, nan.trials[0].status) == ("completed", "stopped")


def test_a_function_that_raises_halts_the_sweep_which_then_resumes(tmp_path):
    with pytest.raises(tn.TuneryError, match=r"(?s)`stop` function raised KeyError.*Traceback"):
        simulate([3, 2, 1], stop=lambda id, metrics: metrics["los"], path=tmp_path)
    assert simulate([3, 2, 1], path=tmp_path).best.score == 1


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        ({"targt": 1}, "Did you mean 'target'"),
        ({"plateau": 0}, "stop.plateau: must be a whole number"),
        ({"target": "low"}, "must be a score"),
        ({"target": True}, "must be a score"),
        (5, "must be a mapping"),
        (lambda metrics: True, "two arguments"),
    ],
)
def test_a_bad_rule_is_refused(stop, message):
    with pytest.raises(tn.TuneryError, match=message):
        simulate([1], stop=stop)


@pytest.mark.parametrize("scheduler", ["hyperband", "bohb", {"name": "asha", "promote": True}])
def test_a_plateau_waits_for_a_trial_to_be_trained_in_full(scheduler):
    def curve(config):
        return [(1, {"loss": config["x"] + 1 / step}) for step in range(1, 28)]

    options = {"minimize": "loss", "max_steps": 27, "workers": 4, "trials": 999, "seed": 1}
    sweep = tn.simulate(
        curve, {"x": tn.Float(0, 1)}, scheduler=scheduler, stop={"plateau": 5}, **options
    )
    assert (sweep.best.status, sweep.reason) == ("completed", "loss has not improved in 5 trials")
