"""Each framework's callback, in real trainings. Those are in trainings/ and in the manual."""

import json
import re
import shutil
from pathlib import Path

import pytest

import tunery as tn
from tunery.scheduling import Create, Created, Run, Suspend

pytestmark = pytest.mark.services

HERE = Path(__file__).parent
MANUAL = HERE.parents[1] / "docs/frameworks.md"
OBJECTIVES = {
    "lightning": "score",
    "keras": "score",
    "transformers": "score",
    "xgboost": "validation_0-rmse",
    "lightgbm": "valid_0-l2",
}
STEPS = {"short": 3, "long": 4, "early": 3}
RATES = {"lr": 0.05, "decay": 0.1}

every_framework = pytest.mark.parametrize("framework", OBJECTIVES)


@pytest.fixture(autouse=True)
def trainings(project, monkeypatch):
    shutil.copytree(HERE / "trainings", project.folder, dirs_exist_ok=True)
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(project / "keras-home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


class PauseAtEachStep:
    def __init__(self):
        self.ids = []

    def observe(self, fact):
        if isinstance(fact, Created):
            self.ids.append(fact.trial)

    def decide(self, view, rng):
        if trial := view.waiting:
            return Suspend(trial.id, "it is to be tested")
        if not view.has_room:
            return None
        if trial := view.unstarted:
            return Run(trial.id, trial.config["pauses_at"])
        for trial in map(view.trial, self.ids):
            if trial.status == "paused":
                return Run(trial.id, trial.step + 1)
        return Create() if view.can_create else None


def tune(framework, space, target=None, **options):
    options = {"scheduler": PauseAtEachStep(), "search": "grid", "max_steps": 4} | options
    target = target or f"with_{framework}.py:train"
    sweep = tn.run(target, space, minimize=OBJECTIVES[framework], workers=1, quiet=True, **options)
    assert not [trial.reason for trial in sweep.trials if trial.status == "failed"]
    return sweep


def curve(trial, metric):
    return {entry["step"]: entry["metrics"].get(metric) for entry in trial.history}


@every_framework
def test_the_manuals_example_runs_under_asha_and_alone(framework, project):
    block = rf'```python title="tune_{framework}.py"\n(.*?)```'
    code = re.search(block, MANUAL.read_text(), re.DOTALL)[1]
    code = code.replace("tn.run(train, space,", "tn.run(train, space, path='run', seed=1,")
    alone = "assert model is not None\ntrain(sweep.best.config)\n"
    project.python(project.write("example.py", code + alone))

    sweep = tn.load("run")
    assert {trial.status for trial in sweep.trials} == {"completed", "stopped"}
    assert sweep.best.step == int(re.search(r"max_steps=(\d+)", code)[1])
    for trial in sweep.trials:
        assert [entry["step"] for entry in trial.history] == list(range(1, trial.step + 1))


@every_framework
def test_pausing_leaves_no_mark(framework, project):
    trials = tune(framework, {"case": list(STEPS), "pauses_at": [None, 1], **RATES}).trials

    for whole, paused in zip(trials[::2], trials[1::2], strict=True):
        case, objective = whole.config["case"], OBJECTIVES[framework]
        assert (whole.status, whole.step, whole.attempts) == ("completed", STEPS[case], 1), case
        assert (paused.status, paused.step, paused.attempts) == ("completed", STEPS[case], 4), case
        assert curve(paused, objective) == pytest.approx(curve(whole, objective)), case
        assert paused.notes["model"]
        assert paused.notes == whole.notes, case
        assert project.lines(f"trained-{paused.id}") == project.lines(f"trained-{whole.id}"), case


@pytest.mark.parametrize("framework", ["lightning", "keras", "transformers"])
def test_the_new_config_wins_after_an_exploit(framework):
    space = {"case": "long", "lr": tn.Float(0.001, 0.1), "decay": tn.Float(0.01, 0.5)}
    space["validate_every"] = 2
    pbt = {"name": "pbt", "hyperparam_mutations": ["lr", "decay"], "perturbation_interval": 2}
    scheduler = pbt | {"synch": True, "quantile_fraction": 0.5}
    sweep = tune(framework, space, scheduler=scheduler, search="random", trials=2, seed=1)

    [child] = [trial for trial in sweep.trials if trial.parent]
    donor = sweep.trials[child.parent - 1]
    assert all(child.config[name] != donor.config[name] for name in RATES)
    for step in (3, 4):
        assert curve(child, "lr")[step] == pytest.approx(child.config["lr"] * 0.5 ** (step - 1))
        assert curve(child, "decay")[step] == pytest.approx(child.config["decay"])
    if framework == "lightning":  # Only it heeds `validate_every`.
        assert [step for step, score in curve(child, "score").items() if score] == [4]


def test_a_changed_schedule_keeps_its_place(project):
    script = """
        import pickle, pytest, torch
        from torch.optim import lr_scheduler as lrs
        from tunery.integrations._training import apply_changes, settings_of

        SCHEDULES = [
            lambda o, lr: lrs.CosineAnnealingLR(o, 10),
            lambda o, lr: lrs.OneCycleLR(o, [lr, 0.5], 10, cycle_momentum=False),
            lambda o, lr: lrs.MultiStepLR(o, [2, 6]),
            lambda o, lr: lrs.LambdaLR(o, lambda step: step / 10),
            lambda o, lr: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.ExponentialLR(o, 0.5)], [6]),
        ]

        def build(schedule, lr, momentum):
            groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (lr, 0.5)]
            optimizer = torch.optim.SGD(groups, momentum=momentum)
            return optimizer, schedule(optimizer, lr)

        def go(optimizer, scheduler):
            seen = []
            for _ in range(4):
                seen += [g[key] for g in optimizer.param_groups for key in ("lr", "momentum")]
                optimizer.step(), scheduler.step()
            return seen

        for schedule in SCHEDULES:
            donor, child, plain = (build(schedule, *c) for c in [(0.1, 0.9), *[(0.3, 0.5)] * 2])
            then, now = (settings_of([o], [s]) for o, s in (donor, child))
            go(*donor), go(*plain)
            for ours, theirs in zip(child, donor):
                ours.load_state_dict(theirs.state_dict())
            apply_changes([child[0]], [child[1]], pickle.loads(pickle.dumps(then)), now)
            assert go(*child) == pytest.approx(go(*plain)), child[1]
    """
    project.python(project.write("schedules.py", script))


# Each attempt of a command imports its framework anew, which takes too long to do for all.
@pytest.mark.parametrize("framework", ["lightning", "xgboost"])
def test_a_command_pauses_and_resumes(framework, project):
    config = {"case": "short", **RATES}
    project.write("script.py", f"from with_{framework} import train\ntrain({json.dumps(config)})")
    # XGBoost prints its first round before that is reported, and the line must not be judged.
    space = {"pauses_at": 1 if framework == "xgboost" else 2}
    [trial] = tune(framework, space, tn.Command("python script.py"), max_steps=3).trials

    assert (trial.status, trial.attempts) == ("completed", 4 - space["pauses_at"])
    assert [step for step, score in curve(trial, OBJECTIVES[framework]).items() if score] == [
        1,
        2,
        3,
    ]
    assert len(set(project.lines("trained-1"))) == len(project.lines("trained-1")) >= 3
    assert trial.checkpoint


BOOSTERS = """
    import lightgbm as lgb, numpy as np, xgboost as xgb
    import tunery as tn
    from tunery.integrations import lightgbm, xgboost

    X = np.random.default_rng(0).normal(size=(400, 4))
    Y = X.sum(1)

    def with_xgboost(config):
        params = {"rows": {"subsample": 0.1}, "columns": {"colsample_bytree": 0.25},
                  "moves": {}, "rests": {"eta": 0}}
        data, callbacks = xgb.DMatrix(X, Y), [xgboost.TuneryCallback()]
        if config["case"] == "cv":
            xgb.cv({}, data, 3, callbacks=callbacks)
        else:
            xgb.train(params[config["case"]], data, 20, evals=[(data, "validation_0")],
                      callbacks=callbacks)

    def with_lightgbm(config):
        params = {"rows": {"subsample": 0.1, "subsample_freq": 1},
                  "dart": {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
                  "columns": {"feature_fraction": 0.25}}.get(config["case"], {})
        params |= {"learning_rate": 0.3, "min_data_in_leaf": 2, "objective": "l2"}
        data, callbacks = lgb.Dataset(X, Y), [lightgbm.TuneryCallback()]
        if config["case"] == "cv":
            lgb.cv(params, data, 3, stratified=False, callbacks=callbacks)
            return
        resuming = {} if config["case"] == "forgets" else {"init_model": tn.restore()}
        for _ in range(2 if config["case"] == "twice" else 1):
            lgb.train(params, data, 20, [data], ["valid_0"], callbacks=callbacks, **resuming)
"""


@pytest.mark.parametrize("framework", ["xgboost", "lightgbm"])
def test_a_resumed_booster_draws_new_samples(framework, project):
    project.write("boosters.py", BOOSTERS)
    space = {"case": ["rows", "columns"], "pauses_at": [None, 1]}
    trials = tune(framework, space, f"boosters.py:with_{framework}", max_steps=20, seed=1).trials

    for whole, paused in zip(trials[::2], trials[1::2], strict=True):
        assert paused.attempts == 20
        assert paused.score < 1.5 * whole.score, whole.config


@pytest.mark.parametrize(
    ("framework", "metric"), [("xgboost", "test-rmse"), ("lightgbm", "valid-l2")]
)
def test_cross_validation_reports_but_saves_nothing(framework, metric, project):
    project.write("boosters.py", BOOSTERS)
    best = tn.run(f"boosters.py:with_{framework}", {"case": "cv"}, minimize=metric, quiet=True).best

    assert (best.status, best.step, best.checkpoint) == ("completed", 3, None)


def test_dart_trains_the_same_model_whether_or_not_it_is_paused(project):
    project.write("boosters.py", BOOSTERS)
    space = {"case": "dart", "pauses_at": [None, 2]}
    whole, paused = tune("lightgbm", space, "boosters.py:with_lightgbm").trials

    assert paused.attempts > 1
    assert paused.score == whole.score
    assert paused.restore().model_to_string() == whole.restore().model_to_string()


def test_xgboost_goes_on_under_a_changed_config(project):
    project.write("boosters.py", BOOSTERS)
    schedule = [{"step": 0, "config": {"case": "moves"}}, {"step": 2, "config": {"case": "rests"}}]
    replay, space = {"name": "replay", "schedule": schedule}, {"case": ["moves", "rests"]}
    best = tune("xgboost", space, "boosters.py:with_xgboost", scheduler=replay, search="auto").best

    first, *rest = curve(best, OBJECTIVES["xgboost"]).values()
    assert first > rest[0]
    assert rest == pytest.approx([rest[0]] * 3)
    assert best.restore().num_boosted_rounds() == 4


def test_misuse_fails_before_any_pause_with_advice(project):
    project.write("boosters.py", BOOSTERS)
    space = {"case": ["forgets", "twice", "plain"]}
    options = {"minimize": "valid_0-l2", "search": "grid", "quiet": True}
    forgets, twice, _ = tn.run("boosters.py:with_lightgbm", space, **options).trials

    assert (forgets.status, forgets.step) == ("failed", 0)
    assert "Add init_model=tn.restore()" in forgets.reason
    assert twice.status == "failed"
    assert "one training only" in twice.reason
