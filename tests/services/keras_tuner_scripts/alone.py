"""Checks of CloudTuner and CloudOracle in one process, since TensorFlow is slow to import.

It prints a JSON object with each check's traceback, or null.
"""

import contextlib
import io
import json
import math
import os
import shutil
import sys
import traceback

import keras
import keras_tuner as kt
import numpy as np
import tensorflow as tf

import tunery as tn
from tunery.integrations.keras_tuner import CloudOracle, CloudTuner


@contextlib.contextmanager
def refused(words):
    try:
        yield
    except tn.TuneryError as error:
        message = str(error)
    else:
        message = "nothing was raised"
    assert words in message, message


def line():
    hp = kt.HyperParameters()
    hp.Float("x", 0, 1)
    return hp


class Formula(CloudTuner):
    """Its hypermodel gives a number, and no time is spent in Keras."""

    def run_trial(self, trial, verbose):
        return self.hypermodel.build(trial.hyperparameters)


def check_a_real_model_is_stopped_early_and_loaded():
    x = np.linspace(-1, 1, 32, dtype="float32")[:, None]
    strategies = set()

    def build(hp):
        strategies.add(type(tf.distribute.get_strategy()).__name__)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
        model.compile(keras.optimizers.SGD(hp.Float("lr", 1e-4, 0.5, sampling="log")), "mse")
        return model

    options = {"initial": [{"lr": lr} for lr in (0.2, 0.3, 0.4, 1e-4, 0.5)]}
    tuner = CloudTuner(build, "project", "region", "val_loss", None, None, 5, "s", options=options)
    tuner.search(x, 3 * x, validation_data=(x, 3 * x), epochs=3, verbose=0)

    trials = tn.load("tunery-runs/s").trials
    assert [(t.status, t.step) for t in trials[2:]] == [
        ("completed", 3),
        ("stopped", 1),
        ("completed", 3),
    ]
    assert len(tuner.oracle.get_trial("4").metrics.get_history("val_loss")) == 1
    best = tuner.oracle.get_best_trials()[0]
    assert (best.trial_id, best.best_step, best.score) == ("5", 2, trials[4].score)
    assert tuner.get_best_hyperparameters()[0].values == {"lr": 0.5}
    loss = tuner.get_best_models()[0].evaluate(x, 3 * x, verbose=0)
    assert math.isclose(loss, best.score, rel_tol=1e-4)
    assert strategies == {"OneDeviceStrategy"}  # Though each build follows `clear_session`.
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        tuner.results_summary()
    assert "Stopped early: " in summary.getvalue()
    shutil.rmtree(tuner.get_trial_dir("5"))
    with refused("give every job a `directory` that they share"):
        tuner.get_best_models()


def check_every_kind_of_condition_is_searched():
    def build(hp):
        kind = hp.Choice("kind", ["wide", "deep"])
        with hp.conditional_scope("kind", ["wide"]):
            hp.Int("units", 100, 200, step=50)
        with hp.conditional_scope("kind", ["deep"]):
            if kind == "deep":
                hp.Int("units", 2, 16, step=2, sampling="log")
                for layer in range(hp.Int("layers", 1, 3)):
                    with hp.name_scope(f"layer{layer}"):
                        if hp.Boolean("drops"):
                            hp.Float("rate", 0.1, 0.5, step=0.2)
        hp.Choice("decays", [True, False])
        hp.Float("decay", 0.5, 0.9, parent_name="decays", parent_values=[True])
        hp.Float("never", 0, 1, parent_name="kind", parent_values=["absent"])
        hp.Fixed("fixed", "yes")
        hp.Int("single", 3, 3)
        return hp["units"]

    tuner = Formula(build, objective="loss", max_trials=40, options={"search": "sobol", "seed": 1})
    assert "layer2/rate" in {each.name for each in tuner.oracle.get_space().space}
    tuner.search(verbose=0)

    found = [hp.values for hp in tuner.get_best_hyperparameters(40)]
    assert len(found) == 40
    assert {v["units"] for v in found if v["kind"] == "wide"} == {100, 150, 200}
    assert {v["units"] for v in found if v["kind"] == "deep"} == {2, 4, 8, 16}
    assert {v.get("layer2/rate") for v in found} == {None, 0.1, 0.3, 0.5}
    for values in found:
        assert ("layers" in values) == (values["kind"] == "deep")
        assert ("decay" in values) == bool(values["decays"])
        assert (values["fixed"], values["single"], values.get("never")) == ("yes", 3, None)
    assert found[0]["units"] == 2


def check_what_only_a_trial_declares_is_searched():
    class Late(CloudTuner):
        def run_trial(self, trial, verbose):
            return trial.hyperparameters.Choice("batch", [32, 16, 64])

    for trials in (1, 9):
        tuner = Late(objective="loss", max_trials=trials, study_id="late")
        tuner.search(verbose=0)
    found = [hp["batch"] for hp in tuner.get_best_hyperparameters(9)]
    assert (found[0], found[-1]) == (16, 64)
    assert tuner.oracle.sweep.best.config == {"batch": 16}


def check_failures_and_nan_are_not_ranked():
    def build(hp):
        x = hp.Int("x", 1, 4)
        if x == 2:
            raise ValueError("two is bad\nfor many reasons")
        return math.nan if x == 3 else x

    tuner = Formula(build, objective=kt.Objective("gain", "max"))
    tuner.search(verbose=1)
    assert [trial.score for trial in tuner.oracle.get_best_trials(9)] == [4, 1]
    reasons = {t.config["x"]: t.reason for t in tuner.oracle.sweep.trials if t.status == "failed"}
    assert reasons == {2: "ValueError: two is bad", 3: "gain was NaN or missing"}
    with refused("loss was NaN"):
        Formula(lambda hp: math.nan, None, None, "loss", line()).search(verbose=0)


def check_a_study_goes_on():
    seen = []

    class Interrupted(CloudTuner):
        def run_trial(self, trial, verbose):
            seen.append(trial.trial_id)
            if seen == ["1", "2"]:
                raise KeyboardInterrupt
            return trial.hyperparameters["x"]

    def search(trials, **more):
        given = {"objective": "loss", "hyperparameters": line(), "study_id": "again"}
        tuner = Interrupted(max_trials=trials, **given, **more)
        tuner.search(verbose=0)
        assert tuner.remaining_trials == 0

    with contextlib.suppress(KeyboardInterrupt):
        search(3)
    search(3, tuner_id="another")
    search(4)
    search(1, overwrite=True)
    assert seen == ["1", "2", "3", "2", "4", "1"]


def check_the_oracle_serves_other_tuners_and_loops():
    class Plain(kt.Tuner):
        def run_trial(self, trial, verbose):
            return {"loss": trial.hyperparameters["x"], "acc": 1, "multi_objective": 0}

    for trials in (4, 6):
        oracle = CloudOracle(None, None, "loss", line(), None, trials, "plain")
        Plain(oracle, project_name="plain").search(verbose=0)
        assert [t.status for t in oracle.sweep.trials] == ["completed"] * trials

    oracle = CloudOracle("p", "r", ["loss", "acc"], line(), max_trials=5)
    statuses = []
    for loss in (1, 1, 1, 9, 0):
        trial = oracle.create_trial("a")
        assert oracle.create_trial("a") is trial
        for step in range(3):
            oracle.update_trial(trial.trial_id, {"loss": loss, "acc": 1}, step)
        statuses.append(trial.status)
        if not loss:
            assert oracle.create_trial("b").status == "IDLE"
        oracle.end_trial(trial.trial_id, "COMPLETED")
    assert statuses == ["RUNNING", "RUNNING", "RUNNING", "STOPPED", "RUNNING"]
    assert oracle.create_trial("b").status == "STOPPED"
    assert oracle.get_best_trials()[0].score == -1


def check_vizier_configs_are_read():
    platform = {
        "algorithm": "GRID_SEARCH",
        "metrics": [{"metric": "gain", "goal": "MAXIMIZE"}],
        "parameters": [
            {
                "parameter": "kind",
                "type": "CATEGORICAL",
                "categorical_value_spec": {"values": ["a", "b"]},
                "child_parameter_specs": [
                    {
                        "parameter": "units",
                        "discrete_value_spec": {"values": [8.0, 16.0]},
                        "parent_categorical_values": {"values": ["b"]},
                    }
                ],
            }
        ],
    }
    tuner = Formula(lambda hp: hp.values.get("units", 0), study_config=platform)
    tuner.search(verbose=0)
    assert json.dumps([hp.values for hp in tuner.get_best_hyperparameters(9)]) == json.dumps(
        [{"kind": "b", "units": 16}, {"kind": "b", "units": 8}, {"kind": "a"}]
    )

    rate = {"minValue": 1e-4, "maxValue": 1}
    child = {"parameterId": "lr", "doubleValueSpec": rate, "scaleType": "UNIT_LOG_SCALE"}
    layers = {"parameterId": "layers", "integerValueSpec": {"maxValue": "3"}}
    layers["conditionalParameterSpecs"] = [
        {"parameterSpec": child, "parentIntValues": {"values": ["2"]}}
    ]
    vertex = {"metrics": [{"metricId": "cost", "goal": "MINIMIZE"}], "parameters": [layers]}
    oracle = CloudOracle(study_config=vertex, options={"initial": [{"layers": 2}]})
    parent, lr = oracle.get_space().space
    assert oracle.objective == kt.Objective("cost", "min")
    assert (parent.min_value, parent.max_value, lr.sampling) == (0, 3, "log")
    assert oracle.create_trial("a").hyperparameters.values.keys() == {"layers", "lr"}


def check_bad_input_is_refused():
    before = set(os.listdir())
    metrics = [{"metric": "loss"}]
    for words, given in {
        "Give it or them": {"objective": "loss", "study_config": {}},
        "give an `objective`": {"hyperparameters": line()},
        "max_trials must be": {"objective": "loss", "max_trials": 0},
        "study_id: it names a folder": {"objective": "loss", "study_id": "../up"},
        "Did you mean 'seed'": {"objective": "loss", "options": {"sed": 1}},
        "give `max_trials`": {"objective": "loss", "options": {"trials": 1}},
        "field `parameters`": {"study_config": {"metrics": metrics}},
        "'x' has no": {"study_config": {"metrics": metrics, "parameters": [{"parameter": "x"}]}},
    }.items():
        with refused(words):
            CloudTuner(lambda hp: 0, **given)
    assert set(os.listdir()) == before


def outcome_of(check):
    os.mkdir(check.__name__)
    with contextlib.chdir(check.__name__), contextlib.redirect_stdout(sys.stderr):
        try:
            check()
        except Exception:
            return traceback.format_exc()
    return None


checks = {name: check for name, check in globals().items() if name.startswith("check_")}
print(json.dumps({name: outcome_of(check) for name, check in checks.items()}))
