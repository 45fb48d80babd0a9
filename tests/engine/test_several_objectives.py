"""Sweeps with several objectives: the Pareto front, scheduling, and kept checkpoints."""

import math

import pytest

import tunery as tn
from tunery.model import facts
from tunery.model.options import Options
from tunery.runtime.plan import Plan
from tunery.testing.world import World

BOTH = {"minimize": ["loss", "cost"], "search": "grid"}


def flat(config):
    loss, cost = (math.nan if value == "nan" else value for value in config["at"])
    return [(1, {"loss": loss, "cost": cost})] * 9


def in_order(points, **options):
    return tn.simulate(flat, {"at": points}, **BOTH | options)


def kept(points, **options):
    sweep_state = World(flat, {"at": points}, BOTH | {"workers": 1} | options).run().sweep_state
    return [trial.config["at"] for trial in sweep_state.trials if trial.held]


def test_the_front_is_in_order_and_without_nan():
    sweep = in_order([[3, 1], [1, 4], [2, 2], [1, 3], [3, 3], [0, "nan"]])
    assert [trial.id for trial in sweep.pareto] == [4, 3, 1]
    assert sweep.best.scores == {"loss": 0, "cost": None}
    assert "cost was NaN" in sweep.best.reason


def test_with_one_objective_the_front_is_the_best_and_its_ties_and_with_none_empty():
    points = [[2, 1], [1, 5], [1, 4]]
    assert [trial.id for trial in in_order(points, minimize="loss").pareto] == [2, 3]
    assert in_order(points, minimize=None).pareto == []


def test_the_first_objective_as_written_is_the_score():
    space = {"at": [[1, 2], [3, 4]]}
    assert tn.simulate(flat, space, maximize="cost", minimize="loss").best.score == 4
    assert tn.simulate(flat, space, minimize="loss", maximize="cost").best.score == 1


@pytest.mark.parametrize(("mode", "scores"), [("last", [3, 6]), ("best", [1, 2]), ("mean", [2, 4])])
def test_the_score_mode_applies_to_each(mode, scores):
    steps = [(1, {"loss": 1, "cost": 2}), (1, {"loss": 2}), (1, {"loss": 3, "cost": 6})]
    best = tn.simulate(lambda _: steps, {"x": [1]}, **BOTH, score=mode).best
    assert list(best.scores.values()) == scores


def test_searchers_observe_the_later_scores_at_rungs_and_at_the_end():
    world = World(flat, {"at": [[1, 2]]}, BOTH | {"scheduler": "asha", "max_steps": 9})
    world.run()
    told = [fact for fact in world.facts if isinstance(fact, facts.Reached | facts.Ended)]
    assert [fact.others for fact in told] == [(2,)] * 3


def test_a_trial_without_a_later_objective_fails_and_suggests_the_nearest_metric():
    with pytest.raises(tn.TuneryError, match=r"never gave 'costs'.*Did you mean 'cost'"):
        in_order([[1, 2]], minimize=["loss", "costs"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimize": ["loss", "loss"]}, "an objective twice"),
        ({"minimize": []}, "a list of them"),
        ({"stop": {"target": 1}}, "Use `plateau`"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(tn.TuneryError, match=message):
        in_order([[1, 2]], **options)


@pytest.mark.parametrize("promote", [False, True])
def test_asha_lets_a_cheap_trial_on_the_front_finish_and_says_who_beat_the_others(promote):
    points = [[1, 9], *([n, 10] for n in range(2, 8)), [9, 1], *([n, 11] for n in range(2, 22))]
    sweep = in_order(points, scheduler={"name": "asha", "promote": promote}, max_steps=9)
    assert [trial.config["at"] for trial in sweep.pareto] == [[1, 9], [9, 1]]
    assert sweep.trials[-1].reason.startswith(
        "loss 21, cost 11 at step 1 was outside the best third: trial 1 beat it with loss 1, cost 9"
    )


def test_asha_thins_a_wide_front_and_keeps_its_ends():
    def curve(config):
        return [(1, {"loss": config["x"], "cost": 1 - config["x"]})] * 9

    options = BOTH | {"search": "random", "trials": 150, "max_steps": 9, "seed": 0}
    options["scheduler"] = {"name": "asha", "promote": True, "taper": True}
    sweep = tn.simulate(curve, {"x": tn.Float(0, 1)}, **options)
    assert sum(trial.step for trial in sweep.trials) < 150 * 9 * 0.6
    scores = [trial.score for trial in sweep.trials]
    assert (sweep.pareto[0].score, sweep.pareto[-1].score) == (min(scores), max(scores))
    assert any("crowded" in trial.reason for trial in sweep.trials)


def test_asha_goes_by_what_is_known_and_says_so_once():
    def curve(config):
        return [*[(1, {"loss": config["x"]})] * 8, (1, {"loss": config["x"], "cost": 1})]

    options = BOTH | {"scheduler": "asha", "max_steps": 9, "workers": 1}
    sweep_state = World(curve, {"x": [2, 3, 1]}, options).run().sweep_state
    assert [trial.status for trial in sweep_state.trials] == ["completed", "stopped", "completed"]
    (warning,) = sweep_state.warnings
    assert warning.startswith("cost is not known at step 1")


def test_other_schedulers_say_that_they_judge_by_the_first(tmp_path):
    def warning(scheduler):
        options = Options.parse(BOTH | {"scheduler": scheduler, "max_steps": 9})
        return Plan({"x": [1]}, options, tmp_path).warning

    assert "by loss alone" in warning("hyperband")
    assert warning("asha") is warning("fifo") is None


def test_keep_prefers_the_front_and_then_its_ends():
    assert kept([[1, 5], [2, 6], [3, 7], [9, 1], [4, 8]], keep=2) == [[1, 5], [9, 1]]
    assert kept([[1, 9], [2, 8], [5, 5], [9, 1]], keep=3) == [[1, 9], [5, 5], [9, 1]]
    assert kept([[5, 5], [1, 9], [9, 1]], keep=1) == [[1, 9]]


def test_by_default_the_whole_front_keeps_its_checkpoints():
    front = [[1, 9], [2, 8], [3, 7], [4, 6], [5, 5]]
    assert kept([[6, 6], *front[:3], [9, 9], *front[3:], [7, 7]], keep=None) == front


def test_keep_knows_of_front_members_that_have_lost_their_checkpoints():
    # Only [8, 2], which has gone by then, beats the last.
    points = [[1, 9], [2, 8], [8, 2], [9, 1], [8, 2.1]]
    assert kept(points[:4], keep=3) == kept(points, keep=3) == [[1, 9], [2, 8], [9, 1]]


def test_a_plateau_is_one_of_the_front():
    points = [[1, 9], [2, 8], [3, 7], [4, 8], [5, 8], [0, 0]]
    sweep = in_order(points, stop={"plateau": 2})
    assert sweep.reason == "the Pareto front has not improved in 2 trials"
    assert len(sweep.trials) == 5


def test_other_objectives_are_refused_on_resuming_and_warm_start_spans_the_front(tmp_path):
    points = [[1, 9], [2, 10], [9, 1], *([n, 12] for n in range(3, 10))]
    in_order(points, path=tmp_path / "a")
    with pytest.raises(tn.TuneryError, match="minimize loss and minimize cost, not minimize loss"):
        in_order(points, path=tmp_path / "a", minimize="loss")
    later = in_order(points, warm_start=tmp_path / "a", trials=10)
    assert [trial.config["at"] for trial in later.trials[:2]] == [[1, 9], [9, 1]]


def test_the_default_scheduler_waits_for_an_objective_that_comes_at_the_end():
    def curve(config):
        steps = [(1, {"error": config["x"] + 1 / step}) for step in range(1, 10)]
        steps[-1][1]["size"] = -config["x"]
        return steps

    options = {"minimize": ["error", "size"], "max_steps": 9, "trials": 8, "search": "sobol"}
    assert len(tn.simulate(curve, {"x": tn.Float(0, 1)}, **options).pareto) == 8
