"""Each call of the service, through the real SDK. test_azureml_jobs.py runs these."""

import json
import signal
from dataclasses import replace

import pytest

from tunery.jobs.azureml import client
from tunery.jobs.azureml.service import AzureML
from tunery.jobs.service import Job, JobStatus, Machine
from tunery.model.errors import InputError
from tunery.model.resources import Request
from tunery.storage import service_calls

from support.azureml_runs import PREEMPTED
from support.azureml_server import IMAGE, fake_azureml
from support.project import wait_until

CLIENT_ID = "11111111-2222-3333-4444-555555555555"
JOBS, ONE_JOB = "/jobs$", "/jobs/[^/]+$"


@pytest.fixture
def azure(project, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(service_calls, "PAUSES", (0.01,) * 6)
    with fake_azureml(tmp_path_factory.mktemp("azure"), monkeypatch) as server:
        yield server


def service(azure, **arguments):
    return AzureML(**{**azure.arguments, "image": IMAGE, **arguments})


def job(name="g-1", script="true", **fields):
    given = {"group": name.partition("-")[0], "argv": ["sh", "-c", script], "resources": Request()}
    return Job(name=name, **given | fields)


def ended(azure, jobs, group="g"):
    live = ("Queued", "Running")
    wait_until(lambda: all(run.status not in live for run in azure.service.runs.values()))
    return jobs.statuses(group)


def without_blanks(value):
    if isinstance(value, dict):
        return {key: without_blanks(item) for key, item in value.items() if item}
    return value


def test_what_arrives_is_what_a_dry_run_shows(azure, capfd):
    azure.service.holds_jobs = True
    everything = {"spot": True, "time": "36h", "identity": CLIENT_ID, "shared_memory": "8GiB"}
    everything |= {"labels": {"Team": "Vision & more"}, "env": {"N": 1}, "experiment": "mine"}
    for index, (arguments, resources) in enumerate(
        [
            ({}, Request()),
            (everything, Request(cpus=3, gpus=1, replicas=2)),
            ({"compute": "cpu-cluster", "identity": "managed"}, Request(replicas=2)),
        ]
    ):
        jobs, asked = service(azure, **arguments), job(f"g-{index}", resources=resources)
        jobs.check(asked)
        assert jobs.submit(asked) == asked.name
        shown, arrived = jobs.request(asked)["properties"], azure.service.runs[asked.name].job
        if "limits" in shown:
            assert shown["limits"]["timeout"] == "PT129600S"
            shown["limits"]["timeout"] = "P1DT12H"  # As the SDK spells it.
        assert without_blanks(arrived) == shown
    assert len(azure.seen("PUT", "/environments/")) == 1
    jobs.submit(job("g-3", image="other/image:2"))
    assert [each["image"] for each in azure.service.environments.values()] == [
        IMAGE,
        "other/image:2",
    ]
    assert capfd.readouterr() == ("", "")


def test_arguments_stay_text_and_the_job_starts_in_app(azure, project):
    words = ["${{inputs.x}}", "{inputs.x}", "$[[--a ${{outputs.y}}]]", "$(touch run) `id` $HOME"]
    words += ["it's", '"', "", "a\nb", "\\", "; exit 3", "*", "naïve ✓", '{"a": {"b": 1}}']
    project.write("show.py", "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv]))")
    jobs = service(azure)
    jobs.submit(job(argv=["python", "show.py", *words]))
    (status,) = ended(azure, jobs)
    assert status == JobStatus("g-1", "g-1", "succeeded", "it finished")
    assert json.loads(jobs.logs(status, None)) == ["/app", "show.py", *words]


def test_a_submission_survives_transient_errors_and_is_made_once(azure, monkeypatch):
    azure.service.holds_jobs = True
    jobs = service(azure)
    azure.fail("PUT", "/environments/", 500)
    azure.fail("GET", ONE_JOB, 502)
    azure.fail("PUT", ONE_JOB, 429, 503, "empty")
    jobs.submit(job())
    azure.fail("GET", ONE_JOB, "bare")
    jobs.submit(job())
    throttled, second, _ = azure.seen("PUT", ONE_JOB)
    assert second.time - throttled.time >= 1

    monkeypatch.setattr(client, "SECONDS_TO_ANSWER", 1.0)
    azure.fail("PUT", ONE_JOB, "silent")
    assert service(azure).submit(job("g-2")) == "g-2"
    assert azure.calls[-1].method == "GET"
    azure.fail("GET", ONE_JOB, 404)  # As if the first try arrived just after it was looked for.
    jobs.submit(job("g-2"))
    assert list(azure.service.runs) == ["g-1", "g-2"]

    azure.fail("GET", JOBS, *[503] * 7)
    with pytest.raises(OSError, match="A fault of status 503"):
        jobs.statuses("g")
    azure.fail("PUT", ONE_JOB, 400)
    with pytest.raises(InputError, match=r"Azure refuses: A fault of status 400") as refusal:
        jobs.submit(job("g-3", env={"API_KEY": "not-for-any-log"}))
    assert "not-for-any-log" not in str(refusal.value)
    assert not azure.faults


def test_statuses_are_paged_and_only_the_groups(azure):
    azure.service.holds_jobs = True
    jobs = service(azure)
    assert jobs.statuses("g") == []
    for name in ("g-c", "other-1", "g-a", "g-b", "gg-1"):
        jobs.submit(job(name))
    azure.fail("GET", JOBS, "empty", "bare", "cut", 503)
    assert [each.name for each in service(azure).statuses("g")] == ["g-c", "g-a", "g-b"]
    azure.service.unindexed.add("g-a")
    assert [each.name for each in jobs.statuses("g")] == ["g-c", "g-a", "g-b"]
    assert all("tag" in call.query for call in azure.seen("GET", JOBS))


def test_every_state_of_the_sdk_is_mapped(azure):
    from azure.ai.ml._restclient.arm_ml_service.models import JobStatus as States

    azure.service.holds_jobs = True
    jobs, found = service(azure), {}
    jobs.submit(job())
    for state in [*(state.value for state in States), "Hibernating"]:
        azure.service.runs["g-1"].status = state
        found.setdefault(service(azure).statuses("g")[0].phase, set()).add(state)
    waiting = {"NotStarted", "Starting", "Provisioning", "Preparing", "Queued", "Paused"}
    assert found == {
        "queued": {*waiting, "Unknown", "Hibernating"},
        "running": {"Running", "Finalizing", "CancelRequested", "NotResponding"},
        "succeeded": {"Completed"},
        "failed": {"Failed"},
        "cancelled": {"Canceled"},
    }


def test_endings_have_causes(azure):
    jobs = service(azure)
    service(azure, time=1).submit(job("g-late", "sleep 600"))
    jobs.submit(job("g-exit", "echo last words; exit 3"))
    jobs.submit(job("g-image", image="lab.azurecr.io/typo:1"))
    jobs.submit(job("g-spot", "sleep 600"))
    service(azure, time="1h").submit(job("g-cancel", "sleep 600"))
    azure.service.runs["g-spot"].stop("Failed", PREEMPTED, signal.SIGKILL)
    wait_until(lambda: azure.service.runs["g-exit"].status == "Failed")
    stale = [JobStatus(name, name, "running") for name in ("g-exit", "g-gone", "g-cancel")]
    jobs.cancel(stale)
    late, exited, image, spot, cancelled = ended(azure, jobs)
    assert (late.phase, late.cause) == ("failed", "it reached its time limit")
    assert (exited.cause, jobs.logs(exited, None)) == ("it exited with status 3", "last words\n")
    assert image.cause.startswith("its image could not be pulled (")
    assert jobs.logs(image, None) == ""
    assert (spot.phase, spot.cause) == ("failed", "it was preempted")
    assert (cancelled.phase, cancelled.cause) == ("cancelled", "it was cancelled")
    asked = len(azure.seen("GET", "/details"))
    assert jobs.statuses("g") == [late, exited, image, spot, cancelled]
    assert len(azure.seen("GET", "/details")) == asked


def test_a_refused_cancel_does_not_spare_the_other_jobs(azure):
    azure.service.holds_jobs = True
    jobs = service(azure)
    jobs.submit(job("g-1"))
    jobs.submit(job("g-2"))
    azure.fail("POST", "/cancel", 403)
    with pytest.raises(InputError, match="AzureML Data Scientist"):
        jobs.cancel(jobs.statuses("g"))
    assert [each.phase for each in jobs.statuses("g")] == ["queued", "cancelled"]


def test_output_is_followed_by_whole_lines(azure, project):
    jobs = service(azure)
    wait = "until [ -e go ]; do sleep 0.05; done"
    script = rf"printf 'one\ncaf\303'; touch said; {wait}; printf '\251 %s' $API_KEY"
    jobs.submit(job(script=script, env={"API_KEY": "not-for-any-log"}))
    wait_until((project / "said").exists)
    (status,) = jobs.statuses("g")
    azure.fail("GET", "/blobs/", 503)
    text, cursor = jobs.follow(status, None)
    assert (text, jobs.follow(status, None, cursor)) == ("one\n", ("", cursor))
    (project / "go").touch()
    (status,) = ended(azure, jobs)
    text, cursor = jobs.follow(status, None, cursor)
    assert (text, jobs.follow(status, None, cursor)[0]) == ("café [hidden]", "")
    azure.fail("HEAD", "/blobs/", 403)
    assert jobs.logs(status, None).startswith("Its output can't be read from here")

    jobs.submit(job("long-1", "seq 100000"))
    end = jobs.logs(ended(azure, jobs, "long")[0], None)
    assert end.endswith("\n99999\n100000\n")
    assert len(end) < 100_000


def test_each_replica_learns_of_the_others(azure):
    jobs = service(azure)
    jobs.submit(job(script='echo "$TF_CONFIG"', resources=Request(replicas=2)))
    lines = jobs.logs(ended(azure, jobs)[0], None).splitlines()
    said = {label: json.loads(text) for label, text in (line.split(" ", 1) for line in lines)}
    assert {label: config["task"]["index"] for label, config in said.items()} == {
        "[process_0]": 0,
        "[process_1]": 1,
    }


def test_check_names_what_is_missing(azure, monkeypatch, capfd):
    def complaint(asked=None, machine=None, **arguments):
        with pytest.raises(InputError) as refusal:
            service(azure, **arguments).check(
                job(resources=asked or Request(), machine=machine or Machine())
            )
        return str(refusal.value)

    a100 = {"asked": Request(gpus=1), "accelerator": "A100"}
    assert "Check `subscription`, `resource_group` and `workspace`" in complaint(workspace="dusk")
    assert "Did you mean 'cpu-cluster'?" in complaint(compute="cpu-clutser")
    assert "at most 2 nodes" in complaint(Request(replicas=3), compute="cpu-cluster")
    assert "too small for 1 CPU, 1 GPU" in complaint(Request(gpus=1), compute="cpu-cluster")
    assert "no Standard_D4s_v9 in westeurope" in complaint(machine=Machine("Standard_D4s_v9"))
    assert "24 cores, and the quota standardNCADSA100v4Family in westeurope is 0" in complaint(
        **a100
    )
    spot, one = service(azure, accelerator="A100", spot=True), job(resources=Request(gpus=1))
    spot.check(one)
    with pytest.raises(InputError, match="48 cores, and the quota TotalLowPriorityCores"):
        spot.check(replace(one, resources=Request(gpus=1, replicas=2)))
    azure.service.may_read_subscription = False
    service(azure, accelerator="A100").check(one)

    azure.service.role["notActions"] = ["microsoft.machinelearningservices/*/jobs/write"]
    assert "you lack Microsoft.MachineLearningServices/workspaces/jobs/write on" in complaint()
    azure.fail("GET", "/desk$", 401)
    assert "Run `az login`, with `--tenant`" in complaint()
    monkeypatch.setenv("SIGNED_OUT", "1")
    assert complaint().startswith("no Azure credential works here. Run `az login`")
    assert {call.method for call in azure.calls} == {"GET"}
    assert capfd.readouterr() == ("", "")
