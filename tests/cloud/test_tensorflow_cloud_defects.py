"""Where TensorFlow Cloud went wrong while launching, and what happens instead."""

import json
import sys
from types import SimpleNamespace

import pytest

import tunery.cloud as tfc
from tunery.cloud import COMMON_MACHINE_CONFIGS as MACHINES
from tunery.cloud import DockerConfig


@pytest.fixture
def is_calling(project, script, monkeypatch):
    main = SimpleNamespace(__file__=str(project / script), __package__=None)
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(sys, "argv", [script, "--epochs", "5"])


def test_every_job_gets_the_machine_that_auto_stands_for(script):
    shown = tfc.run_cloudtuner(3, entry_point=script, storage="gs://bucket/runs", dry_run=True)
    pools = [request["jobSpec"]["workerPoolSpecs"] for request in shown["requests"]]
    assert [pool["machineSpec"]["acceleratorType"] for [pool] in pools] == ["NVIDIA_TESLA_T4"] * 3


def test_streaming_logs_does_not_run_the_jobs_one_after_another(cloud, launch, capsys):
    cloud.lives = {
        f"id{n}": [("running", f"{n} begins\n"), ("succeeded", f"{n} ends\n")] for n in (1, 2)
    }
    launch(2, stream_logs=True)
    assert cloud.calls[3:6] == ["submit", "submit", "statuses"]
    assert capsys.readouterr().out == "[0] 1 begins\n[1] 2 begins\n[0] 1 ends\n[1] 2 ends\n"


@pytest.mark.usefixtures("is_calling")
def test_a_script_that_launches_itself_exits_only_after_the_last_job(cloud, launch, capsys):
    assert launch(3, entry_point=None, dry_run=True)["files"] == ["train.py"]
    with pytest.raises(SystemExit) as exit:
        launch(3, entry_point=None)
    assert exit.value.code == 0
    printed = capsys.readouterr().out
    assert "job: id1\njob: id2\njob: id3\n" in printed
    assert "sweep_url: memory://bucket/runs/launch-" in printed
    assert cloud.jobs[2].argv[-3:] == ["train.py", "--epochs", "5"]


def test_the_tuner_id_is_no_argument(cloud, launch):
    launch(2, entry_point_args=["--fast"])
    assert [job.argv[-3:] for job in cloud.jobs] == [["--", "train.py", "--fast"]] * 2
    assert "TUNER_ID" not in str([job.argv for job in cloud.jobs])


def test_the_id_and_the_remote_flag_are_set_without_a_strategy(cloud, launch):
    launch(distribution_strategy=None)
    variables = cloud.jobs[0].env
    assert variables["TF_KERAS_RUNNING_REMOTELY"] == "1"
    assert variables["KERASTUNER_TUNER_ID"] == variables["TUNERY_TUNER_ID"] != ""


def test_a_label_may_be_whatever_google_allows(script):
    [request] = tfc.run(script, job_labels={"run": "1"}, dry_run=True)["requests"]
    assert request["labels"]["run"] == "1"
    with pytest.raises(ValueError, match="Run"):
        tfc.run(script, job_labels={"Run": "1"}, dry_run=True)


def test_the_region_can_be_chosen(script):
    target = {"name": "vertex", "project": "my-project", "region": "europe-west4"}
    assert tfc.run(script, target=target, dry_run=True)["requests"]
    with pytest.raises(ValueError, match=r"target\.region"):
        tfc.run(script, target=target | {"region": "Europe"}, dry_run=True)


def test_a_retired_gpu_names_its_successor(script):
    with pytest.raises(ValueError, match=r"retired NVIDIA_TESLA_K80\. Use NVIDIA_"):
        tfc.run(script, chief_config=MACHINES["K80_1X"], dry_run=True)


def test_the_image_gets_no_keys_and_no_ignored_files(launch, project):
    for name in (".env", "service-account.json", ".git/config", "data.bin"):
        project.write(name, "")
    project.write(".dockerignore", "*.bin\n.dockerignore")
    assert launch(dry_run=True)["files"] == ["train.py"]


def test_an_unchanged_context_has_the_same_image(launch, project):
    first = launch()["docker_image"]
    assert launch(entry_point_args=["--other"])["docker_image"] == first
    project.write("train.py", "print('edited')")
    assert launch()["docker_image"] != first


def test_a_notebook_needs_no_bucket_and_keeps_its_quotes_and_magics(project, capsys):
    cell = {"cell_type": "code", "source": "%matplotlib inline\n!printf '%s|' 'a b' c"}
    project.write("a.ipynb", json.dumps({"cells": [cell]}))
    tfc.run("a.ipynb", target="local", stream_logs=True)
    assert capsys.readouterr().out == "[0] a b|c|\n"


def test_the_users_docker_config_is_left_as_it_was(launch):
    config = DockerConfig()
    launch(docker_config=config, docker_base_image="example.com/base:1")
    assert config == DockerConfig()
