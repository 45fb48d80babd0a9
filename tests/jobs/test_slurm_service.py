"""The Slurm service's formats and errors, with fake scripts in place of Slurm's commands."""

import os
import subprocess
from dataclasses import replace

import pytest

from tunery.jobs.service import ChiefSpec, Job, JobStatus, Machine
from tunery.jobs.slurm import service
from tunery.jobs.slurm.service import Slurm, read_statuses
from tunery.model.errors import InputError
from tunery.model.resources import Request

JOB = Job(name="tag-a", group="tag", argv=["true"], resources=Request(), env={"KEY": "hunter2"})


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Return a function that defines a fake Slurm command. No real one is on the PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def define(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\nPATH={os.defpath}\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return define


@pytest.mark.parametrize(
    ("state", "code", "reason", "phase", "cause"),
    [
        ("PENDING", "0", "None", "queued", ""),
        ("PENDING", "0:0", "ReqNodeNotAvail, Nodes:a|b", "queued", "ReqNodeNotAvail, Nodes:a|b"),
        ("CONFIGURING", "0", "None", "queued", "configuring"),
        ("COMPLETING", "0", "None", "running", ""),
        ("COMPLETED", "0", "None", "succeeded", "it finished"),
        ("FAILED", "768", "NonZeroExitCode", "failed", "it exited with status 3"),
        ("FAILED", "3:0", "NonZeroExitCode", "failed", "it exited with status 3"),
        ("FAILED", "139", "NonZeroExitCode", "failed", "it was killed by SIGSEGV"),
        ("FAILED", "0:9", "None", "failed", "it was killed by SIGKILL"),
        ("FAILED", "0:53", "JobLaunchFailure", "failed", "it could not be launched"),
        ("TIMEOUT", "15", "TimeLimit", "failed", "it reached its time limit"),
        ("OUT_OF_MEMORY", "0:125", "OutOfMemory", "failed", "it ran out of memory"),
        ("NODE_FAIL", "0", "NodeDown", "failed", "its node failed"),
        ("PREEMPTED", "0", "None", "failed", "it was preempted"),
        ("CANCELLED by 1000", "0:0", "None", "cancelled", "it was cancelled by user 1000"),
    ],
)
def test_a_state_becomes_a_phase_and_a_cause(state, code, reason, phase, cause):
    output = f"CLUSTER: a\n3|RUNNING|0|p|other|None\n12|{state}|{code}|p|tag-a|{reason}\n"
    assert read_statuses(output, "tag") == [JobStatus("tag-a", "12", phase, cause)]


@pytest.mark.parametrize(
    ("partitions", "reason", "is_stuck"),
    [
        ("a", "PartitionTimeLimit", True),
        ("a,b", "PartitionTimeLimit", False),
        ("a", "QOSMaxWallDurationPerJobLimit", True),
        ("a", "AssocMaxGRESPerJob", True),
        ("a", "QOSMinGRES", True),
        ("a", "QOSMaxJobsPerUserLimit", False),
        ("a", "PartitionDown", False),
    ],
)
def test_only_a_reason_that_cannot_clear_makes_a_job_stuck(partitions, reason, is_stuck):
    [job] = read_statuses(f"1|PENDING|0|{partitions}|tag-a|{reason}", "tag")
    assert job.is_stuck == is_stuck


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time": 30}, "time: 30 is 30 seconds.*Add a unit"),
        ({"time": "4:00"}, "time: '4:00' is not a duration"),
        ({"time": "0:10:00", "notice": "10m"}, "notice: must be less than 10m"),
        ({"poll": 0}, "poll: 0 is not a duration"),
        ({"options": {"p": "gpu"}}, "options.p: give the long name"),
        ({"options": {"job_name": "a"}}, "options.job_name: Tunery decides this option"),
        ({"options": {"--time": 5}}, "Give `time` beside `options`"),
        ({"setup": ["a\0"]}, "setup: holds a NUL"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Slurm(**arguments)


def test_setup_may_spell_out_a_nul():
    line = r"sed 's/\x00/ /' names"
    job = Job(name="a", group="a", argv=["true"], resources=Request())
    assert line in Slurm(setup=line).request(job)["script"].splitlines()


def test_amounts_are_for_each_task_unless_options_name_them():
    shape = Request(cpus=1.5, gpus=0.5, memory=2**30, replicas=2)
    tasks = {"ntasks": 2, "cpus-per-task": 2}
    assert service.amounts(shape, {}) == tasks | {"mem-per-cpu": "512M", "gpus-per-task": 1}
    assert service.amounts(shape, {"mem": 0, "gres": "gpu:1", "ntasks-per-node": 1}) == tasks
    with pytest.raises(InputError, match="replicas on one node would share them"):
        service.amounts(shape, {"gres": "gpu:1"})


def test_arguments_stay_text_in_the_script(command):
    command("srun", 'while [ "$1" != -- ]; do shift; done; shift; printf "[%s]" "$@"')
    argv = ["$(touch a)", "it's\n#SBATCH --hold", "; exit 1"]
    script = service.script(Job(name="a", group="a", argv=argv, resources=Request()), [], "py")
    done = subprocess.run(["/bin/bash"], input=script, text=True, capture_output=True, check=True)
    assert done.stdout == "".join(f"[{word}]" for word in argv)


def test_a_request_needs_no_slurm_and_requeues_only_what_is_restarted(command):
    job = replace(JOB, argv=["a", "--token=it's-a-secret"], env={"API_KEY": "hunter2"})
    shown = Slurm(partition="p").request(job)
    assert {"--partition=p", "--no-requeue"} <= set(shown["argv"])
    assert "a-secret" not in shown["script"]
    assert shown["env"] == {"API_KEY": "[hidden]"}
    restarted = Slurm().request(replace(JOB, is_restartable=True))["argv"]
    assert restarted[1:3] == ["--requeue", "--open-mode=append"]
    with pytest.raises(InputError, match="every replica of a job the same resources"):
        Slurm().request(replace(JOB, chief=ChiefSpec(Request(cpus=2), Machine())))


def test_a_type_of_gpu_gets_a_warning_until_options_name_one():
    job = replace(JOB, resources=Request(gpus=1), machine=Machine(accelerator="NVIDIA_L4"))
    [warning] = Slurm(options={"gres": "gpu:1"}).warnings(job)
    assert "not only NVIDIA_L4" in warning
    assert Slurm(options={"gres": "gpu:l4:1"}).warnings(job) == []
    assert Slurm(options={"gpus-per-task": "l4:1"}).warnings(job) == []


def test_an_enclosing_jobs_settings_are_not_passed_on():
    kept = {"SLURM_CONF": "a", "SBATCH_ACCOUNT": "b", "HOME": "c"}
    names = "SLURM_JOB_ID SLURM_MEM_PER_NODE SRUN_CPUS_PER_TASK CUDA_VISIBLE_DEVICES SQUEUE_STATES"
    assert service.inherited(kept | dict.fromkeys(names.split(), "1")) == kept


def test_a_missing_command_is_named(command):
    with pytest.raises(InputError, match="`sbatch` is not on the PATH"):
        Slurm().check(JOB)


def test_a_wrong_account_is_an_error_with_advice(command):
    for name in ("squeue", "scancel", "sinfo"):
        command(name, "")
    refusal = "allocation failure: Invalid account or account/partition combination specified"
    command("sbatch", f"echo {refusal} >&2; exit 1")
    with pytest.raises(InputError, match=r"--account=lab.*Invalid account.*Check `account`"):
        Slurm(account="lab").check(JOB)


def test_a_submission_that_timed_out_is_found_and_not_repeated(command, tmp_path):
    command("squeue", "[ ! -e calls ] || echo '7|PENDING|0|p|tag-a|None'")
    timeout = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    command(
        "sbatch", f'echo "$KEY" >>calls; echo "$@" >given; cat >>given; echo {timeout} >&2; exit 1'
    )
    slurm = Slurm()
    with pytest.raises(OSError, match=r"^Socket timed out"):
        slurm.submit(JOB)
    assert slurm.submit(JOB) == "7"
    assert (tmp_path / "calls").read_text() == "hunter2\n"
    assert "hunter2" not in (tmp_path / "given").read_text()


@pytest.mark.parametrize(
    ("sacct", "cause"),
    [
        ("echo '7|OUT_OF_MEMORY|0:125|p|tag-a|None'", "it ran out of memory"),
        ("echo Slurm accounting storage is disabled >&2; exit 1", "Slurm has no record of how"),
    ],
)
def test_a_job_that_left_the_queue_between_polls_has_ended(command, sacct, cause):
    slurm = Slurm()
    command("sacct", sacct)
    command("squeue", "echo '7|RUNNING|0|p|tag-a|None'")
    assert slurm.statuses("tag") == [JobStatus("tag-a", "7", "running")]
    command("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    with pytest.raises(OSError, match="Unable to contact"):
        slurm.statuses("tag")
    command("squeue", "")
    assert slurm.statuses("tag") == [JobStatus("tag-a", "7", "failed", cause)]
    assert slurm.statuses("tag") == []


def test_accounting_is_asked_about_the_chosen_cluster(command, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "far")
    slurm = Slurm()
    command("sacct", 'case "$*" in *--clusters=far*) echo "7|COMPLETED|0:0|p|tag-a|None";; esac')
    command("squeue", "echo '7|RUNNING|0|p|tag-a|None'")
    slurm.statuses("tag")
    command("squeue", "")
    assert slurm.statuses("tag")[0].phase == "succeeded"


@pytest.mark.parametrize(
    ("mask", "own"),
    [({"CUDA_VISIBLE_DEVICES": "1,3,4,6"}, "4,6"), ({"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, "2,3")],
)
def test_the_second_replica_on_a_node_takes_its_second_share_of_gpus(command, mask, own):
    command("srun", 'while [ "$1" != -- ]; do shift; done; shift; [ "$1" = py ] || exec "$@"')
    argv = ["printenv", "CUDA_VISIBLE_DEVICES"]
    job = replace(JOB, argv=argv, resources=Request(gpus=1, replicas=2))
    script = Slurm(python="py", options={"gpus-per-task": "a100:2"}).request(job)["script"]
    variables = {"PATH": f"{os.getcwd()}:{os.defpath}", "SLURM_LOCALID": "1", **mask}
    assert subprocess.check_output(["/bin/bash"], input=script, text=True, env=variables) == (
        f"{own}\n"
    )
