"""Whole sweeps whose jobs a fake Azure ML runs. test_azureml_jobs.py runs these."""

import json
import os
import signal

import pytest
from azure.storage.blob import BlobServiceClient

import tunery as tn
import tunery.cloud
from tunery.cli.main import main
from tunery.cloud import _launch

from support.azureml_runs import PREEMPTED
from support.azureml_server import IMAGE, fake_azureml
from support.project import wait_until

CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
TRAIN = """
    import os, time
    import tunery as tn
    from sibling import ROWS

    def train(config):
        assert open("./data.csv").read() == ROWS
        done = tn.restore() or 0
        with open("seen.txt", "a") as file:
            print(os.environ["AZUREML_RUN_ID"], config["x"], done, file=file)
        while not os.path.exists("finish"):
            time.sleep(0.05)
            done += 1
            tn.report({"loss": 1 / done}, state=done)
            open(f"reported-{os.environ['AZUREML_RUN_ID']}", "w").close()
        tn.report({"loss": config["x"]})
"""
# Each trial waits until both jobs have one, so neither can come too late to help.
TUNE = """
    import os, pathlib, time
    import tunery as tn

    def train(config):
        tn.note(job=os.environ["AZUREML_RUN_ID"])
        pathlib.Path("/app/seen-" + os.environ["AZUREML_RUN_ID"]).touch()
        while len(list(pathlib.Path("/app").glob("seen-*"))) < 2:
            time.sleep(0.05)
        return config["x"]

    sweep = tn.run(train, {"x": [0, 1, 2, 3]}, minimize="x", search="grid", workers=2)
    print("chief" if sweep.is_chief else "helper", sweep.best.config["x"])
"""


@pytest.fixture
def azure(project, tmp_path_factory, monkeypatch):
    with fake_azureml(tmp_path_factory.mktemp("azure"), monkeypatch) as server:
        yield server


def test_a_sweep_outlasts_preemption(azure, project, tmp_path_factory):
    def attempt(number):
        wait_until(lambda: len(project.lines("seen.txt")) >= number or sweep.poll() is not None)
        assert sweep.poll() is None, sweep.communicate()
        name, _, restored = project.lines("seen.txt")[number - 1].split()
        wait_until((project / f"reported-{name}").exists)
        return azure.service.runs[name], int(restored)

    executor = {"name": "azureml", **azure.arguments, "image": IMAGE, "spot": True, "poll": 0.2}
    settings = {"function": "train.py:train", "space": {"x": [1, 2]}, "minimize": "loss"}
    settings |= {"workers": 1, "storage": str(tmp_path_factory.mktemp("bucket"))}
    project.write("train.py", TRAIN)
    project.write("sibling.py", "ROWS = '1,2'")
    project.write("data.csv", "1,2")
    project.write("sweep.yaml", json.dumps(settings | {"executor": executor}))
    azure.fail("PUT", "/jobs/", 503)
    sweep = project.spawn_tunery("run", "sweep.yaml")

    first, _ = attempt(1)
    first.stop("Queued")  # Azure may queue a job again that it has preempted, or may fail it.
    second, restored = attempt(2)
    assert restored > 0
    second.stop("Failed", PREEMPTED, signal.SIGKILL)
    third, restored = attempt(3)
    assert third is not second
    assert restored > 0
    (project / "finish").touch()
    said = sweep.communicate(timeout=100)
    assert sweep.returncode == 0, said
    assert "experimental" not in "".join(said)

    trials = tn.load("tunery-runs/sweep").trials
    assert {(trial.config["x"], trial.status) for trial in trials} == {
        (1, "completed"),
        (2, "completed"),
    }
    runs = azure.service.runs.values()
    wait_until(lambda: all(run.status not in ("Queued", "Running") for run in runs))
    assert {run.job["queueSettings"]["jobTier"] for run in runs} == {"Spot"}
    assert len(azure.service.environments) == 1


class Unpacker:
    """A fake builder, which gives the context's files to the fake Azure ML as the image's /app."""

    title = "a copy"

    def __init__(self, service, folder):
        self._service, self._folder = service, folder

    def check(self, image):
        pass

    def has(self, image, digest):
        return image in self._service.images

    def build(self, context, image, cache_from, say):
        context.write(self._folder)
        self._service.images[image] = self._folder / "project/app"


def test_two_jobs_share_a_sweep(azure, project, tmp_path_factory, monkeypatch, capsys):
    project.write("tune.py", TUNE)
    builder = Unpacker(azure.service, tmp_path_factory.mktemp("image"))
    monkeypatch.setattr(_launch, "choose_builder", lambda service, bucket: builder)
    BlobServiceClient.from_connection_string(os.environ[CONNECTION]).create_container("runs")
    with pytest.warns(UserWarning, match="Standard_NC8as_T4_v3|can read AZURE_STORAGE") as warnings:
        launch = tunery.cloud.run_cloudtuner(
            num_jobs=2,
            entry_point="tune.py",
            target={"name": "azureml", **azure.arguments, "env": [CONNECTION], "poll": 0.2},
            docker_config=tunery.cloud.DockerConfig(image="lab.azurecr.io/tune"),
            storage="az://runs/all",
        )
    assert sum(each.category is UserWarning for each in warnings) == 2
    assert launch["job_ids"] == list(azure.service.runs)

    status, said = main(["jobs", "--follow"]), capsys.readouterr()
    assert status == 0, said
    assert {"[0] chief 0", "[1] helper 0"} <= set(said.out.splitlines())
    trials = tn.load(launch["sweep_url"]).trials
    assert sorted(trial.config["x"] for trial in trials) == [0, 1, 2, 3]
    assert {trial.notes["job"] for trial in trials} == set(launch["job_ids"])
    assert [each["image"] for each in azure.service.environments.values()] == [
        launch["docker_image"]
    ]
