"""The requests that Tunery builds for Vertex AI, without Google's SDKs."""

import json
import re
import sys
from itertools import product

import pytest

from tunery.jobs.service import ChiefSpec, Job, Machine
from tunery.jobs.vertex.service import Vertex, read_status
from tunery.model.errors import InputError
from tunery.model.resources import Request

from support.google_cloud import job_rules

GIB = 2**30
T4, L4, V100 = "NVIDIA_TESLA_T4", "NVIDIA_L4", "NVIDIA_TESLA_V100"
ROBOT = "robot@my-project.iam.gserviceaccount.com"


def job(resources=Request(), **settings):  # noqa: B008
    usual = {"name": "g-1", "group": "g", "argv": ["python", "train.py"], "image": "r.io/train:1"}
    return Job(resources=resources, **usual | settings)


def pools(job, **arguments):
    return Vertex(**arguments).request(job)["jobSpec"]["workerPoolSpecs"]


def machine(resources, asked):
    [pool] = pools(job(resources, machine=asked))
    return " ".join(map(str, pool["machineSpec"].values()))


def exactly(accelerator=None, **rest):
    return Machine(accelerator=accelerator, is_exact=True, **rest)


def test_a_whole_request():
    network = "projects/12/global/networks/lab"
    service = Vertex(
        service_account=ROBOT, network=network, disk="1TB", spot=True, time="2h", labels={"a": "1"}
    )
    chief = ChiefSpec(Request(4, 0), Machine())
    asked = job(Request(8, 1, replicas=3), chief=chief, env={"A": "b"}, is_restartable=True)
    shared = {
        "containerSpec": {
            "imageUri": "r.io/train:1",
            "command": ["python"],
            "args": ["train.py"],
            "env": [{"name": "A", "value": "b"}],
        },
        "diskSpec": {"bootDiskSizeGb": 1000},
    }
    worker = {"machineType": "n1-standard-8", "acceleratorType": T4, "acceleratorCount": 1}
    assert service.request(asked) == {
        "displayName": "g-1",
        "labels": {"a": "1", "tunery_group": "g"},
        "jobSpec": {
            "workerPoolSpecs": [
                {"machineSpec": {"machineType": "n1-standard-4"}, "replicaCount": 1, **shared},
                {"machineSpec": worker, "replicaCount": 2, **shared},
            ],
            "scheduling": {
                "strategy": "SPOT",
                "timeout": "7200s",
                "restartJobOnWorkerRestart": True,
            },
            "serviceAccount": ROBOT,
            "network": network,
        },
    }
    assert service.warnings(asked) == []
    scheduling = Vertex().request(job())["jobSpec"]["scheduling"]
    assert scheduling == {"strategy": "STANDARD", "disableRetries": True}


@pytest.mark.parametrize(
    ("resources", "asked", "expected"),
    [
        (Request(0.001), Machine(), "n1-highmem-2"),
        (Request(3, memory=16 * 10**9), Machine(), "n1-standard-4"),
        (Request(4, memory=20 * GIB), Machine(), "n1-highmem-4"),
        (Request(12), Machine(), "n1-highcpu-16"),
        (Request(4, 0.5), Machine(), f"n1-standard-4 {T4} 1"),
        (Request(4, 3), Machine(), f"n1-standard-4 {T4} 4"),
        (Request(12, 1), Machine(accelerator=V100), f"n1-highcpu-16 {V100} 2"),
        (Request(6), Machine(accelerator=L4), f"g2-standard-8 {L4} 1"),
        (Request(4, 0), Machine(accelerator=L4), "n1-standard-4"),
        (Request(), Machine("g2-standard-24"), f"g2-standard-24 {L4} 2"),
        (Request(1, 8), Machine(None, "NVIDIA_H200_141GB"), "a3-ultragpu-8g NVIDIA_H200_141GB 8"),
        (Request(8, 1, 30 * 10**9), exactly(T4), f"n1-standard-8 {T4} 1"),
        (Request(16, 0, round(14.4 * GIB)), exactly(), "n1-highcpu-16"),
        (Request(8, 1, 30 * GIB), exactly(T4, type="n1-standard-4"), f"n1-standard-4 {T4} 1"),
        (Request(tpus=1), Machine(accelerator="TPU_V2"), "cloud-tpu TPU_V2 8"),
        (Request(500, tpus=8), exactly("TPU_V3"), "cloud-tpu TPU_V3 8"),
        (Request(tpus=2), Machine(), "ct5lp-hightpu-4t 2x2"),
        (Request(tpus=8), exactly("TPU_V6E"), "ct6e-standard-8t 2x4"),
        (Request(), Machine("ct6e-standard-4t"), "ct6e-standard-4t 2x2"),
        (Request(tpus=8), Machine("ct5lp-hightpu-4t", topology="2x4"), "ct5lp-hightpu-4t 2x4"),
        (Request(), Machine(None, "TPU_V5E", "4x4"), "ct5lp-hightpu-4t 4x4"),
    ],
)
def test_the_smallest_sufficient_machine_is_chosen(resources, asked, expected):
    assert machine(resources, asked) == expected


def test_an_exact_n1_machine_is_taken_just_when_google_has_it():
    numbers = {None: None, T4: job_rules.T4, V100: job_rules.V100}
    numbers |= {"NVIDIA_TESLA_P4": job_rules.P4, "NVIDIA_TESLA_P100": job_rules.P100}
    families = {"standard": 3.75, "highmem": 6.5, "highcpu": 0.9}
    taken = 0
    for family, cores, gpu in product(families, (2, 4, 8, 16, 32, 64, 96), numbers):
        for count in (1, 2, 3, 4, 8) if gpu else (0,):
            name = f"n1-{family}-{cores}"
            spec = {"machineType": name, "acceleratorType": numbers[gpu], "acceleratorCount": count}
            resources = Request(cores, count, round(cores * families[family] * GIB))
            if job_rules.exists(spec):
                assert machine(resources, exactly(gpu)).split()[0] == name
                taken += 1
            else:
                with pytest.raises(InputError, match="The nearest is n1-"):
                    machine(resources, exactly(gpu))
    assert taken > 100


@pytest.mark.parametrize(
    ("resources", "asked", "message"),
    [
        (Request(8, 0, 32 * GIB), exactly(), "8 cores, 32 GB. The nearest is n1-standard-8 "),
        (Request(8, 1, 30 * GIB), exactly("NVIDIA_TESLA_A100"), "nearest is a2-highgpu-1g"),
        (Request(200), Machine(), "The nearest is n1-highcpu-96"),
        (Request(8, 8), Machine(), f"8 of {T4}. The nearest"),
        (Request(8), Machine("n1-standard-4"), "has no n1-standard-4 with 8 cores"),
        (Request(1, 2), Machine("n1-standard-8", L4), "such as g2-standard-24"),
        (Request(1, 1), Machine("z9-large"), "which GPUs z9-large has"),
        (Request(8, 1), exactly("NVIDIA_TESLA_K80"), f"retired NVIDIA_TESLA_K80. Use {T4}"),
        (Request(), Machine(topology="2x2"), "only a TPU has a topology"),
        (Request(gpus=1, tpus=1), Machine(), "both GPUs and TPUs"),
        (Request(gpus=1), Machine(accelerator="TPU_V3"), "both GPUs and TPUs"),
        (Request(tpus=4), exactly("TPU_V3"), "has 8 cores, not 4"),
        (Request(tpus=8), exactly("TPU_V2", topology="2x4"), "one form only"),
        (Request(tpus=3), exactly("TPU_V6E"), "4 chips as 2x2, not 3"),
        (Request(tpus=8), Machine(topology="2x2"), "4 chips as 2x2, not 8"),
        (Request(tpus=1), Machine(topology="3x3"), "has no 3x3"),
        (Request(tpus=1), Machine(topology="big"), "is no topology"),
        (Request(tpus=1), Machine("n1-standard-4"), "needs ct5lp-hightpu-1t"),
        (Request(tpus=8, replicas=2), Machine(), "one TPU at most"),
    ],
)
def test_an_impossible_machine_is_refused(resources, asked, message):
    with pytest.raises(InputError, match=re.escape(message)):
        machine(resources, asked)


@pytest.mark.parametrize(
    ("resources", "asked", "expected", "warning"),
    [
        (Request(500), Machine("z9-large"), "z9-large", "machine type 'z9-large'"),
        (Request(1, 2), Machine("z9", "NVIDIA_Z"), "z9 NVIDIA_Z 2", "accelerator 'NVIDIA_Z'"),
        (Request(4, 1), Machine(accelerator="t4"), "n1-standard-4 t4 1", f"it knows is {T4}"),
        (Request(tpus=4), Machine("tpu7x-4t", topology="2x2x1"), "tpu7x-4t 2x2x1", "unchecked"),
        (Request(tpus=16), Machine(), "ct5lp-hightpu-4t 4x4", "is 4 VMs"),
    ],
)
def test_what_is_unknown_passes_with_a_warning(resources, asked, expected, warning):
    assert machine(resources, asked) == expected
    [said] = Vertex().warnings(job(resources, machine=asked))
    assert warning in said


def test_a_tpu_worker_becomes_the_whole_job():
    chief = ChiefSpec(Request(4, 0), Machine())
    asked = job(Request(tpus=8, replicas=2), machine=exactly("TPU_V3"), chief=chief)
    [pool] = pools(asked)
    assert (pool["machineSpec"]["machineType"], pool["replicaCount"]) == ("cloud-tpu", 1)
    assert "no machine is made for the chief" in Vertex().warnings(asked)[0]
    with pytest.raises(InputError, match="can't be a TPU"):
        pools(job(Request(replicas=2), chief=ChiefSpec(Request(tpus=8), Machine())))


def test_text_stays_text_and_secrets_are_hidden():
    words = ["$(HOME)", "$$(HOME)", "a$$b", "$HOME", "$", "$$$("]
    env = {"ODD": " ".join(words), "API_TOKEN": "pa$$word-1", "EMPTY": ""}
    asked = job(argv=["echo", *words, "--password=hunter2$$"], env=env)
    container = pools(asked)[0]["containerSpec"]
    assert [job_rules.expand(word, {"HOME": "/root"}) for word in container["args"][:-1]] == words
    odd, token = container["env"]
    assert job_rules.expand(odd["value"], {"HOME": "/root"}) == env["ODD"]
    assert token["value"] == "[hidden]"
    assert "hunter2" not in json.dumps(container)
    assert Vertex().warnings(asked) == ["Vertex AI takes no empty variable, so EMPTY is not set."]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": {"Team": "a"}}, "labels: 'Team' can't be a label's key"),
        ({"labels": {"1st": "a"}}, "beginning with a letter"),
        ({"labels": {"a": "x" * 64}}, "labels.a: .* can't be a label's value"),
        ({"labels": {"a": "b\n"}}, "can't be a label's value"),
        ({"labels": {"tunery_group": "a"}}, "Choose another key"),
        ({"labels": {f"a{n}": "" for n in range(64)}}, "Remove 1 of these 64"),
        ({"env": {f"A{n}": "1" for n in range(101)}}, "takes 100 variables"),
        ({"service_account": "robot@tiny.iam.gserviceaccount.com"}, "must be an address like"),
        ({"service_account": "me@example.com"}, "must be an address like"),
        ({"image": None}, "jobs here run in an image"),
    ],
)
def test_a_job_beyond_the_limits_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Vertex().request(job(**settings))


def test_a_job_at_the_limits_is_accepted():
    labels = {f"a{n}": "1" for n in range(62)} | {"k" * 63: ""}
    env = {f"A{n}": "1" for n in range(100)}
    account = "12-compute@developer.gserviceaccount.com"
    request = Vertex().request(job(labels=labels, env=env, service_account=account))
    assert (len(request["labels"]), request["jobSpec"]["serviceAccount"]) == (64, account)


@pytest.mark.parametrize(
    "arguments",
    [
        {"project": "My Project"},
        {"region": "us-central1-a"},
        {"network": "default"},
        {"disk": "10GB"},
        {"disk": "lots"},
        {"service_account": "robot"},
        {"labels": {"A": "b"}},
        {"endpoint": "http://api.invalid"},
    ],
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(InputError) as caught:
        Vertex(**arguments)
    assert caught.value.key == tuple(arguments)


def test_images_go_to_the_project(monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "from-here")
    assert Vertex().repository() == "gcr.io/from-here/tunery"
    assert Vertex(project="lab.org:old-one").repository() == "gcr.io/lab.org/old-one/tunery"


def test_a_missing_sdk_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.aiplatform_v1", None)
    with pytest.raises(InputError, match=re.escape("pip install 'tunery[vertex]'")):
        Vertex().check(job())


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("Replicas low on memory: workerpool0. Specify a machine with more.", "ran out of memory"),
        ("The replica workerpool0-0 ran out-of-memory and exited with a non-zero", "out of memory"),
        ("Replicas low on disk: workerpool0.", "needs a larger `disk`"),
        ("The job was preempted.", "it was preempted"),
        ("Resources are insufficient in region: us-central1.", "no such machine"),
        (
            "The following quota metrics exceed quota limits: aiplatform.googleapis.com/"
            "custom_model_training_preemptible_cpus",
            "quota aiplatform.googleapis.com/custom_model_training_preemptible_cpus",
        ),
        ("Failed to pull container image r.io/preempt:1.", "its image can't be pulled"),
        (
            "The replica workerpool1-2 exited with a non-zero status of 3. Termination reason: "
            "Error.\nTraceback: CUDA out of memory",
            "replica workerpool1-2 exited with status 3",
        ),
        ("Job exceeded its timeout.", "it reached its time limit"),
        ("Something new. To find out more, see the logs.", "it failed (Something new)"),
    ],
)
def test_a_failure_is_put_in_words(error, cause):
    assert cause in read_status("g-1", "7", "JOB_STATE_FAILED", error).cause
