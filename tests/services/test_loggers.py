"""The built-in callbacks, read back by TensorBoard's and MLflow's own code."""

import math
import os
import subprocess
import sys

import pytest

import tunery as tn

pytestmark = pytest.mark.services

TRAIN = """
    import os, tunery as tn

    def train(config):
        tn.restore()
        for step in tn.steps():
            if config["x"] == 3:
                raise ValueError("too large")
            if config["x"] == 1 and step == 3 and not os.path.exists("failed-once"):
                open("failed-once", "w").close()
                raise OSError("once")
            odd = {"acc@1": 0.5, "acc#1": 0.25, "/../é": float("nan"), "text": "a", "list": [1]}
            tn.report({"loss": config["x"] + 1 / step, **odd})
        return {"test": 7}
"""
SWEEP = """
    function: train.py:train
    space:
      x: [1, 2, 3]
      only (for 2): {value: [a, null], when: {x: 2}}
      model: {long: %s, flag: true}
    minimize: loss
    max_steps: 4
    retries: 1
    search: grid
"""
PAUSING = {"minimize": "loss", "max_steps": 9, "scheduler": "hyperband", "trials": 9, "seed": 0}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "DATABRICKS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")


def run_file(project, *flags, more=""):
    project.write("work/train.py", TRAIN)
    project.write("work/sweep.yaml", SWEEP % ("y" * 7000) + f"    {more}\n")
    assert "Logging to" not in project.tunery("run", "work/sweep.yaml", *flags).stderr
    return tn.load("work/tunery-runs/sweep")


def run_twice(callback):
    """A sweep that pauses its trials, is cut short, and goes on."""

    def curve(config):
        return [(1, {"loss": config["x"] + 1 / step}) for step in range(1, 10)]

    for timeout in (2, None):
        options = {"path": "run", "timeout": timeout, "callbacks": [callback], **PAUSING}
        sweep = tn.simulate(curve, {"x": range(9)}, search="grid", **options)
    assert sweep.trials[0].attempts > 1
    return sweep


def curve_of(trial):
    return [(entry["step"], pytest.approx(entry["metrics"]["loss"])) for entry in trial.history]


def scalars(logdir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = [EventAccumulator(str(run)).Reload() for run in sorted(logdir.glob("*/trial-*"))]
    return [
        {
            tag: [(each.step, each.value) for each in run.Scalars(tag)]
            for tag in run.Tags()["scalars"]
        }
        for run in runs
    ]


def hparams_table(logdir):
    """The columns and rows of TensorBoard's HParams page."""
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(logdir)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(logdir))
    context = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=range(4), slice_size=100)
    return list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups


def test_tensorboard_by_flag(project):
    sweep = run_file(project, "--callbacks", "tensorboard")
    retried, plain, failed = scalars(sweep.path / "tensorboard")
    assert [retried["loss"], plain["loss"]] == [curve_of(trial) for trial in sweep.trials[:2]]
    assert (plain["test"], plain["tunery/score"], failed) == ([(4, 7)], [(4, 2.25)], {})
    assert (plain["acc@1"][0], "text" in plain) == ((1, 0.5), False)
    rows = hparams_table(sweep.path / "tensorboard")
    assert [row.hparams["x"].number_value for row in rows] == [1, 2, 3]
    assert [row.sessions[0].status for row in rows] == [1, 1, 2]
    assert rows[1].hparams["only (for 2)"].string_value == '["a", null]'
    assert {value.name.tag: value.value for value in rows[1].metric_values}["loss"] == 2.25


def test_tensorboard_goes_on_in_a_trials_run(project):
    sweep = run_twice({"name": "tensorboard", "logdir": "board"})
    curves = [run["loss"] for run in scalars(project / "board")]
    assert curves == [curve_of(trial) for trial in sweep.trials]


def mlflow_runs(store, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{store}")
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, sorted(runs, key=lambda run: run.info.run_name)


def losses(client, run):
    history = client.get_metric_history(run.info.run_id, "loss")
    return sorted({(metric.step, metric.value) for metric in history})


def test_mlflow_in_a_sweep_file(project):
    more = "callbacks: [{name: mlflow, experiment: it's é, tracking_uri: 'sqlite:///ml.db'}]"
    sweep = run_file(project, more=more)
    client, runs = mlflow_runs(project / "work/ml.db", "it's é")
    assert [run.info.status for run in runs] == ["FINISHED", "FINISHED", "FAILED"]
    assert [losses(client, run) for run in runs] == [curve_of(trial) for trial in sweep.trials]
    assert "too large" in runs[2].data.tags["tunery.reason"]
    assert runs[1].data.params == {
        "x": "2",
        "only _for 2_": '["a", null]',
        "model.long": "y" * 5000,
        "model.flag": "True",
    }
    metrics = runs[1].data.metrics
    assert math.isnan(metrics.pop("_/_/é"))
    assert sorted(metrics.values()) == [0.25, 0.5, 2.25, 2.25, 7]
    assert b"ml.db" not in (sweep.path / "sweep.db").read_bytes()


def test_mlflow_goes_on_in_a_trials_run(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project / 'ml.db'}")
    sweep = run_twice("mlflow")
    client, runs = mlflow_runs(project / "ml.db", "run")
    assert [losses(client, run) for run in runs] == [curve_of(trial) for trial in sweep.trials]
    assert [run.data.tags["tunery.status"] for run in runs] == [t.status for t in sweep.trials]

    # As a controller leaves it that is killed before it has logged the end.
    best = runs[sweep.best.id - 1].info.run_id
    client.update_run(best, status="RUNNING")
    run_twice("mlflow")
    assert client.get_run(best).info.status == "FINISHED"


def test_a_server_that_is_down_costs_one_line_and_no_password(project):
    project.write("sweep.yaml", "command: echo loss=1\nspace: {x: [1, 2]}\ncallbacks: mlflow")
    env = {
        "MLFLOW_TRACKING_URI": "http://me:not-a-real-password@127.0.0.1:5000",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    # In a network namespace of its own, where nothing listens.
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tunery"]
    done = subprocess.run(
        [*command, "run", "sweep.yaml"], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Logging to MLflow failed") == 1
    assert "not-a-real-password" not in done.stderr + done.stdout
    assert b"not-a-real-password" not in (project / "tunery-runs/sweep/sweep.db").read_bytes()
