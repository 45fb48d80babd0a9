"""`max_steps: auto` and the baseline, in the simulator."""

import pytest

import tunery as tn
from tunery.display.summary import summary

SPACE = {"x": tn.Float(0, 1)}


def curve(config):
    return [(1, {"loss": config["x"] + 1 / step}) for step in range(1, config.get("n", 20) + 1)]


def simulate(curve=curve, space=SPACE, **options):
    usual = {"minimize": "loss", "max_steps": "auto", "seed": 0, "search": "random", "trials": 20}
    return tn.simulate(curve, space, **usual | options)


def summary_of(sweep):
    with sweep._source.reading() as sweep_state:
        return "\n".join(summary(sweep_state, "", False, None, lambda trial: []))


@pytest.mark.parametrize("workers", [1, 4])
def test_trials_are_cut_once_one_has_shown_the_length(workers):
    sweep = simulate(workers=workers)
    assert [trial.step for trial in sweep.trials[:workers]] == [20] * workers
    assert sum(trial.step for trial in sweep.trials) < 0.7 * 20 * 20
    assert sweep.best.step == 20
    assert sweep.best.config["x"] == min(trial.config["x"] for trial in sweep.trials)


def test_the_length_grows_after_a_short_first_trial():
    space = SPACE | {"n": tn.Choice([2, 30])}
    sweep = simulate(space=space, initial=[{"x": 0.5, "n": 2}], workers=1)
    assert (sweep.best.status, sweep.best.step) == ("completed", 30)
    assert "A training takes 30 steps" in summary_of(sweep)


def test_a_trial_that_fails_shows_no_length():
    def failing(config):
        yield from curve(config)[: 3 if config["x"] == 0 else None]
        if config["x"] == 0:
            raise ValueError("out of memory")

    sweep = simulate(failing, initial=[{"x": 0}, {"x": 1}], workers=1)
    first, second = sweep.trials[:2]
    assert (first.status, second.status, second.step) == ("failed", "completed", 20)


@pytest.mark.parametrize("limit", [{"budget": {"trainings": 5}}, {"timeout": 100}])
def test_a_limit_is_kept_and_gives_a_completed_trial(limit):
    sweep = simulate(trials=None, workers=1, **limit)
    assert 95 <= sum(trial.step for trial in sweep.trials) <= 101
    assert len(sweep.trials) > 5
    assert sweep.best.status == "completed"


def test_the_length_is_remembered_on_resuming(tmp_path):
    simulate(trials=10, workers=1, path=tmp_path / "s")
    sweep = simulate(trials=20, workers=1, path=tmp_path / "s")
    assert min(trial.step for trial in sweep.trials[10:]) < 20
    with pytest.raises(tn.TuneryError, match=r"`max_steps`.*auto"):
        simulate(max_steps=20, path=tmp_path / "s")


@pytest.mark.parametrize("max_steps", ["auto", 20])
def test_a_poor_baseline_is_trained_in_full_and_the_gain_is_given(max_steps):
    sweep = simulate(initial=[{"x": 0.95}, {"x": 0}], max_steps=max_steps)
    assert (sweep.trials[0].status, sweep.trials[0].step) == ("completed", 20)
    gain = "That is 0.95 (95%) better than the baseline (trial 1), which has loss 1."
    assert gain in summary_of(sweep)


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"initial": [{"x": 0}]}, "No trial beat the baseline (trial 1)."),
        (
            {"initial": [{"x": 1}], "scheduler": {"name": "asha", "promote": True}},
            "because the baseline (trial 1) did not complete",
        ),
        ({"initial": [{"x": 0.95}, {"x": 0}], "repeats": 2}, "0.95 (95%) better than the baseline"),
        (
            {
                "initial": [{"x": 0.45}, {"x": 1}],
                "minimize": None,
                "maximize": "loss",
                "score": "best",
            },
            "0.55 (37.9%) better than the baseline",
        ),
    ],
)
def test_the_summary_is_true_to_the_baseline(options, line):
    assert line in summary_of(simulate(max_steps=20, **options))
