"""`tunery launch` and `tunery jobs`."""

import json
import re

import pytest

from tunery.cloud import _tracking
from tunery.jobs.service import Machine
from tunery.model.errors import InputError
from tunery.model.resources import Request

FAKE = ("launch", "train.py", "--target", "kubernetes")
TWO = (*FAKE, "--num-jobs", 2, "--storage", "memory://bucket/runs")

pytestmark = pytest.mark.usefixtures("script")


def test_flags_reach_the_jobs(cloud, command):
    flags = "--cpus 2 --gpus 1 --memory 8GB --worker-count 1 --label run=1 --distribution none"
    flags += " --image example.com/mine:1 --service-account me --json -- --json -- -f"
    result = json.loads(command(*TWO, *flags.split()).out)
    job = cloud.jobs[1]
    assert result == {
        "launch": job.group,
        "job_ids": ["id1", "id2"],
        "docker_image": "example.com/mine:1",
        "sweep_url": f"memory://bucket/runs/{job.group}",
    }
    assert job.argv[3:] == ["--distribution=none", "--", "train.py", "--json", "--", "-f"]
    assert (job.resources, job.machine) == (Request(2, 1, 8 * 10**9, replicas=2), Machine())
    assert (job.chief, job.labels, job.service_account) == (None, {"run": "1"}, "me")
    command(*FAKE, "--machine", "tpu")
    assert cloud.jobs[-1].resources == Request(tpus=8)


def test_a_dry_run(command):
    settings = "--set project=123456 --set spot=true --set env.LEVEL=010 --set labels.run=1"
    dry = ("launch", "train.py", "--dry-run", "--machine", "CPU", *settings.split())
    [request] = json.loads(command(*dry, "--json").out)["requests"]
    container = request["jobSpec"]["workerPoolSpecs"][0]["containerSpec"]
    assert container["imageUri"].startswith("gcr.io/123456/")
    assert {"name": "LEVEL", "value": "010"} in container["env"]
    assert request["jobSpec"]["scheduling"]["strategy"] == "SPOT"
    assert re.match(r"(?s)Files:\n  train.py\n\nDockerfile:.*Job 0:", command(*dry).out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 3", "The script's own flags go after `--`."),
        ("--num-jobs 0", "--num-jobs: must be a whole number, 1 or more"),
        ("--num-jobs=", "--num-jobs: must be a whole number"),
        ("--num-jobs 2", "--storage: 2 jobs share a sweep through it"),
        ("--target k8s", "--target: unknown target 'k8s'"),
        ("--set namespace", "--set: 'namespace' must be KEY=VALUE"),
        ("--set namspace=a", "--set namspace: unknown kubernetes argument"),
        ("--set spot=maybe", "--set spot: 'maybe' won't do"),
        ("--machine T4", "--machine: unknown preset 'T4'"),
        ("--machine CPU --cpus 2", "--machine: it sets --cpus too"),
        ("--cpus many", "--cpus: 'many' is not an amount"),
        ("--memory 8", "--memory: 8 is 8 bytes"),
        ("--worker-machine CPU", "Say how many with --worker-count"),
        ("--image UPPER", "--image: "),
        ("--requirements none.txt", "--requirements: there is no file"),
        ("--distribution ddp", "--distribution: unknown mode 'ddp'"),
    ],
)
def test_a_bad_flag_is_named(cloud, command, flags, message):
    assert message in command(*FAKE, *flags.split(), status=2).err
    assert not cloud.calls


def test_following_survives_a_transient_error_and_shows_how_a_job_failed(cloud, command):
    lines = "".join(f"line {n}\n" for n in range(30))
    cloud.faults["statuses", 2] = OSError("throttled")
    cloud.lives = {
        "id1": [("queued", "no GPU is free", ""), ("running", "1%\r9"), ("succeeded", "9%\x1b[2J")],
        "id2": [("running", lines), ("failed", "it ran out of memory", "Killed\n")],
    }
    out, err = command(*TWO, "--follow", status=1)
    assert out.endswith("[1] Killed\n[0] 99%\\x1b[2J\n")
    assert "[0] Fake job id1 is queued: no GPU is free." in err
    error = err.partition("error: ")[2]
    assert error.startswith("Fake job id2 failed: it ran out of memory.\nThe log of id2 ends:\n")
    assert error.endswith("  line 29\n  Killed\n")
    assert "line 5" not in error


def test_following_ends_for_a_job_that_can_never_start(cloud, command):
    cloud.lives["id1"] = [("queued", "its image can't be pulled", True, "")]
    err = command(*FAKE, "-f", status=1).err
    assert "error: Fake job id1 can never start: its image can't be pulled." in err
    assert "--cancel" in err


def test_interrupting_the_output_cancels_nothing(cloud, command):
    cloud.faults["statuses", 2] = KeyboardInterrupt()
    assert "The jobs go on." in command(*FAKE, "-f", status=130).err
    cloud.faults["statuses", 3] = OSError("no route")
    err = command(*FAKE, "-f", "--set", "patience=1e-9", status=1).err
    assert "can't be reached: no route. The jobs go on." in err
    cloud.faults["follow", cloud.calls.count("follow") + 1] = InputError("no permission")
    assert "go on, but can't be followed: no permission" in command(*FAKE, "-f", status=1).err
    assert not cloud.cancelled


def test_jobs_lists_follows_and_cancels(cloud, command, monkeypatch):
    assert "Nothing has been launched" in command("jobs").err
    assert json.loads(command("jobs", "--json").out) == []
    command(*TWO)
    command(*FAKE)
    older, latest = cloud.jobs[0].group, cloud.jobs[2].group
    cloud.lives = {"id1": [("failed", "status 3", "")], "id3": [("succeeded", "done\n")]}

    first, second = json.loads(command("jobs", "--json").out)
    assert (first["launch"], second["launch"]) == (latest, older)
    assert second["jobs"] == [
        {"id": "id1", "status": "failed", "reason": "status 3"},
        {"id": "id2", "status": "running", "reason": ""},
    ]
    assert "train.py on kubernetes\n  id1  failed   status 3\n" in command("jobs", older[-8:]).out
    assert "and 1 more" in command("jobs", "--limit", 1).out
    cloud.lives["id3"] = [("succeeded", "")]
    assert command("jobs", "-f").out == "[0] done\n"

    assert "name the launch" in command("jobs", "--cancel", status=2).err
    assert "unknown launch" in command("jobs", "other", "--cancel", status=2).err
    assert "Cancelled 1 job" in command("jobs", "id1", "--cancel").err
    assert cloud.cancelled == ["id2"]

    cloud.faults["statuses", cloud.calls.count("statuses") + 1] = OSError("no route")
    assert f"{older} may be out of date: no route" in command("jobs").err
    cloud.lives = {"id1": [], "id2": []}
    monkeypatch.setattr(_tracking, "_SECONDS_TO_APPEAR", 0)
    assert re.search(r"id1 +failed.*\n +id2 +unknown", command("jobs", older).out)


def test_a_record_has_no_secret_and_a_damaged_one_is_passed_over(cloud, command, state_home):
    secrets = "--set token=sesame-1 --set env.KEY=sesame-2 -- --password=sesame-3"
    command(*FAKE, "--set", "namespace=team", *secrets.split())
    [file] = state_home.rglob("*.json")
    assert "sesame" not in file.read_text()
    assert json.loads(file.read_text())["target"] == {"name": "kubernetes", "namespace": "team"}
    file.with_name("damaged.json").write_text("{")
    assert len(json.loads(command("jobs", "--json").out)) == 1
