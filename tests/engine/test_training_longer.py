"""Running a sweep again with a larger `max_steps`, in the simulator."""

import math
import random

import pytest
from test_confirming import PBT, noisy, simulate, state_of, summary_of

import tunery as tn
from tunery.analysis.outcomes import best_trial
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.record.reader import RecordReader
from tunery.results.comparison import describe_trial


def smooth(config, seed):
    return noisy(config, seed, noise=0)


def longer_runs(sweep):
    return [trial for trial in state_of(sweep).trials if trial.origin == "longer"]


def best_scores_since_the_last_start(folder):
    sweep_state, scores = SweepState(), []

    def observe(fact):
        sweep_state.apply(fact)
        scores[:] = [] if isinstance(fact, facts.Opened) else scores
        if sweep_state.epoch > 1:
            scores.append(best_trial(sweep_state.trials, sweep_state.spec).score)

    RecordReader(folder).replay(observe)
    return scores


@pytest.mark.parametrize(
    "scheduler",
    [
        *("auto", "fifo", "asha", "hyperband", "bohb", "median", "median_stopping", PBT),
        {"name": "asha", "promote": True},
        {"name": "wandb_hyperband", "min_iter": 2},
    ],
    ids=str,
)
def test_the_best_continue_and_new_trials_get_the_new_length(scheduler, tmp_path):
    options = {"scheduler": scheduler, "path": tmp_path, "workers": 2}
    options |= {"search": None} if scheduler in ("auto", "bohb") else {}
    before = simulate(smooth, **options)
    sweep = simulate(smooth, max_steps=24, **options)
    runs = longer_runs(sweep)
    assert len(sweep.trials) - len(before.trials) == len(runs) > 0
    assert {(run.starts, run.step, run.status) for run in runs} == {((8,), 24, "completed")}
    assert (runs[0].source, sweep.best.id) == (before.best.id, runs[0].id)
    assert sweep.trials[before.best.id - 1].score == before.best.score
    assert sweep.best.checkpoint_step == 24
    assert len(simulate(smooth, max_steps=24, **options).trials) == len(sweep.trials)

    sweep = simulate(smooth, max_steps=30, trials=18, **options)
    later = [t for t in state_of(sweep).trials if t.stage == 2 and t.source is None]
    assert (state_of(sweep).originals, max(trial.step for trial in later)) == (18, 30)
    assert longer_runs(sweep)[len(runs)].starts == (24,)


@pytest.mark.parametrize(
    ("how", "score"), [("raises", "last"), ("nan", "last"), ("worse", "mean"), ("worse", "best")]
)
def test_a_longer_run_that_goes_wrong_loses_nothing(how, score, tmp_path):
    def curve(config, seed):
        for step, report in enumerate(smooth(config, seed), 1):
            loss = {"nan": math.nan, "worse": 50.0, "raises": "text"}[how]
            yield report if step <= 10 else (1, {"loss": loss})

    options = {"path": tmp_path, "keep": 1, "score": score, "trials": 5}
    before = simulate(curve, **options).best
    best = simulate(curve, max_steps=16, **options).best
    assert best.score <= before.score
    assert best.checkpoint_step is not None
    assert best.id == before.id or score == "best"  # Its first new steps were better.
    assert max(best_scores_since_the_last_start(tmp_path)) == before.score


def test_a_trial_without_a_checkpoint_starts_over(tmp_path):
    simulate(smooth, path=tmp_path, keep=1, scheduler="fifo")
    sweep = simulate(smooth, path=tmp_path, keep=1, scheduler="fifo", max_steps=16)
    runs = longer_runs(sweep)
    assert [run.starts for run in runs] == [(8,), (None,), (None,)]
    assert [run.seed for run in runs] == [state_of(sweep).trial(run.source).seed for run in runs]
    assert "started over, since it has no checkpoint" in summary_of(sweep)


def test_a_trial_that_ended_by_itself_does_not_go_on(tmp_path):
    def short(config):
        return [(1, {"loss": config["x"]})] * 5

    simulate(short, path=tmp_path)
    sweep = simulate(short, path=tmp_path, max_steps=16)
    assert not longer_runs(sweep)
    assert "it ended at step 5, before its `max_steps` of 8" in state_of(sweep).warnings[0]


def test_interrupted_trials_go_on_at_the_new_length(tmp_path):
    options = {"path": tmp_path, "scheduler": "fifo", "workers": 2, "trials": 6}
    simulate(smooth, timeout=1470 - 200, **options)
    sweep = simulate(smooth, max_steps=16, **options)
    ended = {run.source: run.step for run in longer_runs(sweep)}
    assert (ended[5], ended[6], len(ended)) == (16, 16, 5)


@pytest.mark.parametrize("seed", range(2))
def test_the_confirmed_winner_goes_on_and_the_best_never_gets_worse(seed, tmp_path):
    options = {"path": tmp_path, "seed": seed, "workers": 3, "max_steps": 2, "keep": 1}
    before = simulate(confirm=True, **options)
    sweep = simulate(**options | {"max_steps": 40})
    first = longer_runs(sweep)[0]
    assert (first.parent, first.config) == (before.best.id, before.confirmation.winner.config)
    scores = best_scores_since_the_last_start(tmp_path)
    assert scores == sorted(scores, reverse=True)
    assert (sweep.best.checkpoint_step, sweep.confirmation.max_steps) == (40, 2)
    assert "Confirmed at 2 steps" in summary_of(sweep)
    assert "Its score is from one run" in summary_of(sweep)
    result = describe_trial(first, state_of(sweep), False)["result"]
    assert result["confirmed score at 2 steps"] == sweep.confirmation.score

    sweep = simulate(**options | {"max_steps": 40, "confirm": True})
    assert (sweep.confirmation.max_steps, sweep.best.checkpoint_step) == (40, 40)
    assert sweep.best.score == sweep.confirmation.score


def test_a_beaten_baseline_does_not_take_the_place_of_a_better_config(tmp_path):
    options = {"path": tmp_path, "initial": {"x": 1.0}, "scheduler": "fifo", "trials": 5}
    first = simulate(smooth, confirm={"top": 1, "seeds": 2}, **options)
    longer = longer_runs(simulate(smooth, max_steps=9, **options))
    assert [run.config["x"] for run in longer] == sorted({t.config["x"] for t in first.trials})[:3]


def test_all_the_repeats_of_a_config_go_on(tmp_path):
    simulate(smooth, path=tmp_path, repeats=2)
    sweep = simulate(smooth, path=tmp_path, repeats=2, max_steps=16)
    assert len({run.seed for run in longer_runs(sweep)}) == 6
    assert [
        run.step for run in best_trial(state_of(sweep).trials, state_of(sweep).spec).pooled
    ] == [
        16,
        16,
    ]


def test_an_expression_may_grow_and_longer_runs_keep_to_the_budget(tmp_path):
    options = {"path": tmp_path, "space": {"x": tn.Float(0, 1), "n": [4, 8]}, "trials": None}
    simulate(smooth, max_steps="n", budget={"trainings": 10}, **options)
    sweep = simulate(smooth, max_steps="2 * n", budget={"trainings": 10}, **options)
    assert {run.attempts for run in longer_runs(sweep)} == {0}
    sweep = simulate(smooth, max_steps="2 * n", budget={"trainings": 12}, **options)
    assert {run.step / run.config["n"] for run in longer_runs(sweep)} == {2}
    assert state_of(sweep).spending.trainings == pytest.approx(12, abs=0.2)


@pytest.mark.parametrize(
    ("old", "new"), [(8, 4), (8, None), ("auto", 8), (8, "auto"), (8, "4 + 9 * x")]
)
def test_other_changes_of_length_are_refused(old, new, tmp_path):
    def curve(config):
        return [(1, {"loss": random.Random(config["x"]).random()})] * 8

    simulate(curve, max_steps=old, path=tmp_path, scheduler="fifo")
    with pytest.raises(tn.TuneryError, match="can only be raised"):
        simulate(curve, max_steps=new, path=tmp_path, scheduler="fifo")
