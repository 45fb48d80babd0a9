"""Whole sweeps whose jobs a fake Vertex AI runs. test_vertex_jobs.py runs these."""

import json
import os

import fsspec

import tunery as tn

from support.google_cloud.wire import PROJECT, ApiError
from support.project import wait_until
from support.sweeping import Sweeping

TRAIN = """
    import os, time
    import tunery as tn
    from sibling import ROWS

    def train(config):
        assert open("./data.csv").read() == ROWS
        restored = done = tn.restore() or 0
        while not restored:
            time.sleep(0.05)
            done += 1
            print("trained step", done)
            tn.report({"loss": 1 / done}, state=done)
        return restored
"""
SCRIPT = """
    import os, sys, time
    import tunery as tn

    def train(config):
        os.makedirs(f"{config['seen']}/{os.environ['CLOUD_ML_JOB_ID']}", exist_ok=True)
        while len(os.listdir(config["seen"])) < 2:
            time.sleep(0.05)
        return {"loss": config["x"] ** 2}

    space = {"x": tn.Float(-1, 1), "seen": sys.argv[1]}
    tn.run(train, space, minimize="loss", trials=4, workers=2, search="random")
"""
LAUNCH = """
    import json, sys
    from tunery import cloud

    target, image, storage, seen = json.loads(sys.argv[1])
    launched = cloud.run_cloudtuner(
        num_jobs=2,
        entry_point="code/search.py",
        entry_point_args=[seen],
        docker_config=cloud.DockerConfig(image=image, image_build_bucket="builds"),
        job_labels={"run": "1"},
        target=target,
        storage=storage,
    )
    print(json.dumps(launched))
"""


def arguments(google):
    return {"name": "vertex", "project": PROJECT, "endpoint": google.endpoint, "poll": 0.2}


def have_ended(google):
    return all(run.state in ("SUCCEEDED", "FAILED", "CANCELLED") for run in google.jobs.runs)


def test_a_sweep_outlasts_a_preempted_job(project, google, tmp_path_factory):
    project.write("train.py", TRAIN)
    project.write("sibling.py", "ROWS = '1,2'")
    project.write("data.csv", "1,2")
    google.faults["create_job"] = [ApiError(503, "The service is currently unavailable.")]
    executor = arguments(google) | {"image": "train", "spot": True}
    storage = str(tmp_path_factory.mktemp("storage"))
    sweeping = Sweeping(project, {"executor": executor, "storage": storage})
    settings = {"function": "train.py:train", "space": {"x": [1]}, "minimize": "loss"}
    controller = sweeping.spawn(**settings, workers=1)
    sweeping.until(controller, lambda: sweeping.steps_trained(1))
    google.jobs.runs[0].preempt()
    sweeping.finish(controller)

    [trial] = sweeping.trials
    assert trial.status == "completed"
    assert trial.score == sweeping.steps_trained(1)[-1]  # It went on from its very last step.
    assert len(google.jobs.runs) == 2
    wait_until(lambda: have_ended(google))


def test_two_jobs_share_a_sweep_from_one_build(project, google, tmp_path_factory):
    project.write("code/search.py", SCRIPT)
    project.write("launch.py", LAUNCH)
    image = f"{google.endpoint.removeprefix('http://')}/team/search"
    fsspec.filesystem("gs").mkdir("runs")
    target = arguments(google) | {"env": os.environ["STORAGE_VARIABLES"].split()}
    seen = tmp_path_factory.mktemp("seen")
    settings = json.dumps([target, image, "gs://runs/vertex", str(seen)])
    launched = json.loads(project.python("launch.py", settings).stdout.splitlines()[-1])
    wait_until(lambda: have_ended(google), timeout=100)

    output = "".join(entry["jsonPayload"]["message"] for entry in google.entries)
    assert [run.state for run in google.jobs.runs] == ["SUCCEEDED"] * 2, output
    assert launched["job_ids"] == [run.number for run in google.jobs.runs]
    assert {folder.name for folder in seen.iterdir()} == set(launched["job_ids"])
    [build] = google.builds.builds.values()
    assert build["images"] == [launched["docker_image"]]
    trials = tn.load(launched["sweep_url"]).trials
    assert [trial.status for trial in trials] == ["completed"] * 4
    assert len({trial.config["x"] for trial in trials}) == 4
