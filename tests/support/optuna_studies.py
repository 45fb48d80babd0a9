"""An Optuna objective that uses most features, and comparisons of studies and sweeps."""

import math

import optuna

STATUSES = {"COMPLETE": "completed", "PRUNED": "stopped", "FAIL": "failed"}


def training(trial):
    """Train one of two models, with pruning. Every seventh trial raises."""
    if trial.suggest_categorical("model", ["tree", "net"]) == "tree":
        error = abs(trial.suggest_int("depth", 2, 20, step=2) - 8) / 8
    else:
        error = abs(math.log10(trial.suggest_float("lr", 1e-5, 1, log=True)) + 3)
        for layer in range(trial.suggest_int("layers", 1, 3)):
            error += trial.suggest_float(f"dropout_{layer}", 0, 0.5)
    trial.set_user_attr("size", trial.number * 10)
    if trial.number % 7 == 3:
        raise ZeroDivisionError("it diverged")
    for step in range(4):
        trial.report(error + 1 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return error


def outcomes(study):
    return [
        (trial.number, trial.state, trial.params, trial.values, trial.intermediate_values)
        for trial in study.trials
    ]


def assert_mirrors(sweep, study):
    """Check that the sweep has each of the study's trials, with all that is known of it."""
    assert len(sweep.trials) == len(study.trials)
    for mirrored, trial in zip(sweep.trials, study.trials, strict=True):
        assert mirrored.status == STATUSES[trial.state.name]
        assert mirrored.config == trial.params
        assert mirrored.notes == trial.user_attrs
        if trial.values:
            assert mirrored.score == trial.values[0]
        if trial.intermediate_values:
            assert {row["step"]: row["metrics"]["value"] for row in mirrored.history} == (
                trial.intermediate_values
            )
    assert sweep.best.score == study.best_value
