"""The requests that Tunery builds for Azure ML, and how it reads the replies, without the SDK."""

import json
import runpy
import subprocess
import sys
from unittest.mock import MagicMock

import pytest

from tunery.jobs.azureml import request, states
from tunery.jobs.azureml.service import AzureML
from tunery.jobs.service import ChiefSpec, Job, Machine
from tunery.model.errors import InputError
from tunery.model.resources import Request
from tunery.model.secrets import Redactor

GIB = 2**30
GUID = "11111111-2222-3333-4444-555555555555"


@pytest.fixture(autouse=True)
def _no_workspace_of_the_developer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AZURE_SUBSCRIPTION_ID", raising=False)
    for name in ("SUBSCRIPTION", "RESOURCEGROUP", "WORKSPACE_NAME"):
        monkeypatch.delenv(f"AZUREML_ARM_{name}", raising=False)


def job(**fields):
    usual = {"argv": ["python", "a.py"], "resources": Request(), "image": "lab.azurecr.io/a:1"}
    return Job(name="g-1", group="g", **usual | fields)


def test_a_request_with_everything():
    service = AzureML(
        subscription=GUID,
        resource_group="lab",
        workspace="desk",
        spot=True,
        time="90m",
        identity=GUID,
        shared_memory="8GiB",
        labels={"Team": "A & B"},
        env={"API_KEY": "not-for-any-log"},
    )
    asked = job(argv=["train", "--token", "$ecret{-too}"], resources=Request(gpus=1, replicas=2))
    workspace = f"/subscriptions/{GUID}/resourceGroups/lab/providers/"
    workspace += "Microsoft.MachineLearningServices/workspaces/desk"
    version = request.environment_version(asked.image)
    assert version != request.environment_version("lab.azurecr.io/a:2")
    assert service.request(asked) == {
        "name": "g-1",
        "properties": {
            "jobType": "Command",
            "displayName": "g-1",
            "experimentName": "tunery",
            "tags": {"Team": "A & B", "tunery-group-g": "true"},
            "command": "if [ -d /app ]; then cd /app; fi; exec train --token '[hidden]'",
            "environmentId": f"{workspace}/environments/tunery/versions/{version}",
            "environmentVariables": {"API_KEY": "[hidden]", "AZURE_CLIENT_ID": GUID},
            "resources": {
                "instanceCount": 2,
                "instanceType": "Standard_NC4as_T4_v3",
                "shmSize": "8192m",
            },
            "queueSettings": {"jobTier": "Spot"},
            "distribution": {"distributionType": "TensorFlow", "workerCount": 2},
            "limits": {"jobLimitsType": "Command", "timeout": "PT5400S"},
            "identity": {"identityType": "Managed", "clientId": GUID},
        },
    }
    assert ["can read API_KEY." in warning for warning in service.warnings(asked)] == [True]


def test_a_cluster_has_its_own_size_and_tier():
    service = AzureML(compute="gpus", spot=True, accelerator="K80")
    properties = service.request(job())["properties"]
    assert properties["computeId"].endswith("/workspaces/WORKSPACE/computes/gpus")
    assert properties["resources"] == {"instanceCount": 1}
    assert "queueSettings" not in properties
    assert len(service.warnings(job())) == 2
    assert AzureML(compute="serverless").request(job()) == AzureML().request(job())


def test_the_sdk_is_given_the_cluster(monkeypatch):
    sdk = MagicMock()
    modules = "ai.ml ai.ml.constants ai.ml.entities ai.ml.exceptions identity"
    modules += " core core.exceptions core.pipeline.policies core.rest"
    for name in modules.split():
        monkeypatch.setitem(sys.modules, f"azure.{name}", sdk)
    # An import would leave the module, and so the fake SDK, for later tests.
    client = runpy.run_module("tunery.jobs.azureml.client")
    client["_command_job_from"](AzureML(compute="gpus").request(job()))
    assert sdk.command.call_args.kwargs["compute"].endswith("/computes/gpus")


def test_a_shell_gets_back_every_word_and_azure_sees_no_expression():
    words = ["${{inputs.x}}", "{outputs.y}", "$[[a]]", "$(exit 1)`id`", "it's '$'{", "", "a\n\\"]
    command = request.job_command(["printf", r"%s\0", *words])
    assert not any(opening in command for opening in ("${", "{{", "$[", "{outputs"))
    printed = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True)
    assert printed.stdout.split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("resources", "machine", "size", "warning"),
    [
        (Request(), Machine(), "F2s_v2", None),
        (Request(2.5, 0, 17 * GIB), Machine(), "E4s_v3", None),
        (Request(4, 0, 16 * GIB), Machine(is_exact=True), "D4s_v3", None),
        (Request(4, 0, 15 * GIB), Machine(is_exact=True), "D4s_v3", "(4 CPUs, 16 GiB)"),
        (Request(gpus=0.5), Machine(), "NC4as_T4_v3", None),
        (Request(8, 1, 30 * GIB), Machine(None, "T4", None, True), "NC8as_T4_v3", "56 GiB"),
        (Request(gpus=2), Machine(None, "NVIDIA_TESLA_T4"), "NC64as_T4_v3", "4 GPUs"),
        (Request(gpus=1), Machine(None, "NVIDIA_TESLA_A100"), "NC24ads_A100_v4", None),
        (Request(gpus=8), Machine(None, "A100"), "ND96asr_v4", None),
        (Request(gpus=8), Machine(None, "NVIDIA_A100_80GB"), "ND96amsr_A100_v4", None),
        (Request(gpus=2), Machine(None, "h100"), "NC80adis_H100_v5", None),
        (Request(), Machine("standard_d8s_v3"), "D8s_v3", None),
        (Request(gpus=4), Machine("Standard_ND9_v9", "B900"), "ND9_v9", "doesn't know the size"),
    ],
)
def test_sizes(resources, machine, size, warning):
    asked = job(resources=resources, machine=machine)
    assert AzureML().request(asked)["properties"]["resources"]["instanceType"] == f"Standard_{size}"
    assert [warning in each for each in AzureML().warnings(asked)] == [True] * bool(warning)


ONE_GPU = {"resources": Request(gpus=1)}


@pytest.mark.parametrize(
    ("arguments", "fields", "message"),
    [
        ({"accelerator": "NVIDIA_TESLA_K80"}, ONE_GPU, "K80, or never had it. Use NVIDIA_TESLA_T4"),
        ({"accelerator": "P100"}, ONE_GPU, "Use NVIDIA_TESLA_T4"),
        ({"accelerator": "P4"}, ONE_GPU, "Use NVIDIA_TESLA_T4"),
        ({"accelerator": "V100"}, ONE_GPU, "Use NVIDIA_A100_80GB"),
        ({"accelerator": "B900"}, ONE_GPU, "name its size in `machine`"),
        ({"machine": "Standard_NC6"}, {}, "machine: Azure has retired Standard_NC6. Use"),
        ({"machine": "Standard_F2s_v2"}, ONE_GPU, "too small for 1 CPU, 1 GPU"),
        ({}, {"resources": Request(gpus=8)}, "The largest is Standard_NC64as_T4_v3"),
        ({}, {"resources": Request(tpus=8)}, "Azure has no TPUs"),
        ({"accelerator": "TPU_V3", "compute": "gpus"}, {}, "Azure has no TPUs"),
        ({}, {"chief": ChiefSpec(Request(4), Machine())}, "machines of an Azure ML job are alike"),
        ({}, {"service_account": "a@b.iam.gserviceaccount.com"}, "Set `identity` instead"),
        ({}, {"labels": dict.fromkeys(map(str, range(50)), "")}, "labels: a job may have 50"),
        ({"labels": {"k" * 101: ""}}, {}, "won't do as a tag"),
        ({"labels": {"k": "v" * 1001}}, {}, "won't do as a tag"),
        ({"env": {"A": "${{inputs.x}}"}}, {}, "env.A: holds ${{"),
        ({}, {"argv": ["a\0"]}, "NUL"),
        ({}, {"image": None}, "image: jobs here run in an image"),
        ({"subscription": "Pay-As-You-Go"}, {}, "subscription: Azure has none like"),
        ({"workspace": "a/../b"}, {}, "workspace: Azure has none like"),
        ({"compute": "azureml:cpu"}, {}, "compute: is not as Azure writes one"),
        ({"experiment": "my runs"}, {}, "experiment: is not as"),
        ({"endpoint": "http://127.0.0.1"}, {}, "endpoint: is not as"),
        ({"identity": "me"}, {}, "identity: must be `managed`"),
        ({"shared_memory": "lots"}, {}, "shared_memory: 'lots' is not a size"),
    ],
)
def test_bad_jobs_are_refused_without_contacting_azure(arguments, fields, message):
    with pytest.raises(InputError) as refusal:
        AzureML(**arguments).request(job(**fields))
    assert message in str(refusal.value)


def test_the_workspace_comes_from_arguments_then_variables_then_config(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="subscription: is not set"):
        AzureML().check(job())
    config = {"subscription_id": GUID, "resource_group": "filed", "workspace_name": "filed"}
    (tmp_path / ".azureml").mkdir()
    (tmp_path / ".azureml/config.json").write_text(json.dumps(config))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"layers": 12}')
    monkeypatch.chdir(tmp_path / "model")
    monkeypatch.setenv("AZUREML_ARM_RESOURCEGROUP", "set")
    monkeypatch.setenv("AZUREML_ARM_WORKSPACE_NAME", "set")
    service = AzureML(workspace="given")
    found = (service.subscription, service.resource_group, service.workspace)
    assert found == (GUID, "set", "given")

    monkeypatch.setitem(sys.modules, "tunery.jobs.azureml.client", None)
    with pytest.raises(InputError, match=r"pip install 'tunery\[azureml\]'"):
        service.check(job())


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("User process 'python' exited with status code 2.\nError: OOM", "it exited with status 2"),
        ("PreemptionError: Nodes of this job got pre-empted.", "it was preempted"),
        ("The container ran out of memory.", "it ran out of memory"),
        ("User process 'python' was terminated by SIGSEGV.", "it was killed by SIGSEGV"),
        ("Not enough quota.", "the quota is too small (Not enough quota)"),
        ("The disk\nis full.", "it failed (The disk is full)"),
        ("x" * 290 + "not-for-any-log", f"it failed ({'x' * 290}[hidden])"),
        (None, "it failed"),
    ],
)
def test_causes(message, cause):
    details = {"error": {"error": {"message": message}}}
    failed, shown = states.status_of("g-1", "Failed"), Redactor(["not-for-any-log"]).text
    assert states.explained(failed, details, None, shown).cause == cause


def test_a_job_learns_the_client_id_of_its_computes_identity():
    command = request.job_command(["printenv", "AZURE_CLIENT_ID"], uses_default_identity=True)
    given = ["env", "DEFAULT_IDENTITY_CLIENT_ID=abc", "sh", "-c", command]
    assert subprocess.check_output(given, text=True) == "abc\n"
