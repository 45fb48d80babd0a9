"""Azure ML sweeps whose scripts have the real MLflow, with no network."""

import importlib.metadata
import subprocess
import sys

import pytest

import tunery as tn

pytestmark = pytest.mark.services

JOB = """
type: sweep
trial:
  command: python fit.py ${{search_space.level}} ${{outputs.model}}
outputs: {model: }
sampling_algorithm: grid
search_space:
  level: {type: choice, values: %s}
objective: {goal: maximize, primary_metric: %s}
early_termination: {type: median_stopping, delay_evaluation: 2}
limits: {max_concurrent_trials: 1}
"""


def run_offline(project):
    assert importlib.metadata.version("mlflow")
    offline = ["unshare", "--map-root-user", "--net"]
    command = [*offline, sys.executable, "-m", "tunery", "run", "job.yml"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert ran.returncode == 0, ran.stderr
    return tn.load(project / "tunery-runs/job")


def test_a_script_is_stopped_early_and_its_server_is_left_alone(project):
    project.write("job.yml", JOB % ([0.8, 0.2], "accuracy"))
    project.write(
        "fit.py",
        """
        import sys
        import mlflow

        mlflow.set_tracking_uri("sqlite:///elsewhere.db")
        mlflow.set_experiment("trees")
        with mlflow.start_run() as run:
            for epoch in range(3):
                mlflow.log_metric("accuracy", float(sys.argv[1]))
            mlflow.log_metrics({"accuracy": 0.1, "loss": 7})
            client = mlflow.MlflowClient("sqlite:///elsewhere.db")
            assert client.get_run(run.info.run_id).data.metrics["loss"] == 7
        """,
    )
    first, second = run_offline(project).trials
    assert [entry["metrics"]["accuracy"] for entry in first.history] == [0.8, 0.8, 0.8, 0.1]
    assert (first.status, first.score, second.status, second.step) == (
        "completed",
        0.8,
        "stopped",
        2,
    )
    assert {path.name for path in project.folder.iterdir()} == {"fit.py", "job.yml", "tunery-runs"}


def test_autolog_gives_the_metric_and_a_model_is_saved(project):
    project.write("job.yml", JOB % ([1.0], "training_accuracy_score"))
    project.write(
        "fit.py",
        """
        import sys
        import mlflow.sklearn
        from sklearn.datasets import load_iris
        from sklearn.svm import SVC

        mlflow.sklearn.autolog(log_models=False)
        model = SVC(C=float(sys.argv[1])).fit(*load_iris(return_X_y=True))
        mlflow.sklearn.save_model(model, sys.argv[2], pip_requirements=[])
        """,
    )
    assert run_offline(project).best.score > 0.9
    (saved,) = (project / "tunery-runs").rglob("model/MLmodel")
    assert f"mlflow_version: {importlib.metadata.version('mlflow')}" in saved.read_text()
