"""`auto`: ASHA that pauses and tapers, and always trains the best in full."""

import pytest

import tunery as tn

SPACE = {"x": tn.Float(0, 1)}


def curve(config):
    return [(1, {"loss": config["x"] + 1 / step}) for step in range(1, 101)]


def simulate(curve=curve, **options):
    usual = {"minimize": "loss", "max_steps": 81, "search": "sobol", "seed": 0}
    return tn.simulate(curve, SPACE, **usual | options)


def test_fewer_go_on_from_late_rungs_and_none_is_in_the_last_third():
    def worsening(max_steps):
        initial = [{"x": index / 999} for index in range(900)]
        trials = simulate(max_steps=max_steps, trials=900, initial=initial).trials
        steps = sorted({trial.step for trial in trials})
        return {step: sum(trial.step >= step for trial in trials) for step in steps}

    assert worsening(50) == {1: 900, 3: 294, 9: 92, 27: 25, 50: 3}
    assert list(worsening(30)) == [1, 3, 9, 30]


def test_taper_needs_an_end():
    with pytest.raises(tn.TuneryError, match="Set `max_t`"):
        simulate(scheduler={"name": "asha", "taper": True, "time_attr": "time"})


def test_a_trial_that_gives_up_at_once_does_not_pass_for_a_finished_model():
    def picky(config):
        return [(1, {"loss": 99})] if config["x"] > 0.8 else curve(config)

    scheduler = {"name": "asha", "promote": True, "grace_period": 2}
    assert simulate(picky, trials=20, scheduler=scheduler).best.step == 81


@pytest.mark.parametrize("seed", range(4))
def test_an_extension_trains_its_new_leader_in_full(tmp_path, seed):
    simulate(trials=8, path=tmp_path, seed=seed)
    sweep = simulate(trials=24, path=tmp_path, seed=seed)
    assert sweep.best.config["x"] == min(trial.config["x"] for trial in sweep.trials)


def test_a_lone_trial_is_never_paused():
    assert simulate(trials=1).best.attempts == 1


@pytest.mark.parametrize(("workers", "timeout"), [(1, 150), (4, 110)])
def test_a_short_timeout_still_finds_a_finished_model(workers, timeout):
    assert simulate(max_steps=100, workers=workers, timeout=timeout).best.step == 100


def test_a_function_that_saves_but_never_restores_is_stopped_and_not_paused(project):
    def train(config):
        for step in tn.steps():
            tn.report({"loss": config["x"] + 1 / step}, state=step)

    sweep = tn.run(train, SPACE, minimize="loss", max_steps=9, trials=6, seed=0, quiet=True)
    assert {trial.status for trial in sweep.trials} == {"completed", "stopped"}
    assert sweep.best.restore() == 9
