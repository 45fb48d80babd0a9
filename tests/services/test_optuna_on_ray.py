"""An Optuna study whose trials run on a Ray cluster, and are pruned by the caller."""

import pytest

import tunery as tn

from support.project import wait_until
from support.ray_cluster import ADDRESS, ray_cluster

pytestmark = pytest.mark.services

PROGRAM = f"""
    import os
    import tunery.optuna as optuna

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_user_attr("is_on_ray", "RAY_JOB_ID" in os.environ)
        trial.report(trial.number, 0)
        if trial.should_prune():
            raise optuna.TrialPruned
        return x

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=2.5), path="run")
    study.optimize(
        objective, n_trials=5, workers=2, executor={{"name": "ray", "address": "{ADDRESS}"}}
    )
    print([trial.state.name for trial in study.trials])
"""


def test_trials_run_on_ray(project, tmp_path_factory):
    with ray_cluster(tmp_path_factory.getbasetemp()) as cluster:
        project.enter(cluster)
        result = project.python(project.write("tune.py", PROGRAM))
        wait_until(lambda: not cluster.leftovers())
    assert result.stdout.splitlines()[-1] == str(["COMPLETE"] * 3 + ["PRUNED"] * 2)
    assert [trial.notes for trial in tn.load("run").trials] == [{"is_on_ray": True}] * 5
