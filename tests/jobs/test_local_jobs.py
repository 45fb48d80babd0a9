"""Jobs as processes of this machine."""

import os
import signal

import psutil
import pytest

from tunery.jobs import service
from tunery.jobs.local.service import Local
from tunery.jobs.service import Job, Machine
from tunery.model.errors import InputError
from tunery.model.resources import Request

from support.job_contract import JobContract, jobs_on
from support.project import wait_until

WAITS = "tell(pid=os.getpid(), gpus=os.environ['CUDA_VISIBLE_DEVICES']); wait_for('go')"


@pytest.fixture
def jobs(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    with jobs_on(project, "tunery.jobs.local.service:Local", project.folder) as jobs:
        yield jobs


class TestLocal(JobContract):
    pass


def supervisor_of(told):
    return psutil.Process(told["pid"]).parent().parent()


def test_a_job_outlives_its_launcher_and_leaves_no_secret_on_disk(jobs, project):
    job = jobs.job("a", WAITS, ["--password=hunter2-hunter2"])
    launch = f"""
        import os, signal
        from pathlib import PosixPath
        from tunery.jobs.local.service import Local
        from tunery.jobs.service import Job, Machine
        from tunery.model.resources import Request
        Local().submit({job!r})
        os.killpg(0, signal.SIGHUP)
    """
    project.python(project.write("launch.py", launch), status=-signal.SIGHUP)
    jobs.told("a")
    jobs.sign("go")
    assert jobs.ended("a").phase == "succeeded"
    kept = [file.read_text() for file in (project / "state").rglob("*") if file.is_file()]
    assert kept
    assert "hunter2" not in "".join(kept)


def test_a_killed_supervisor_takes_its_job_along_and_is_reported(jobs):
    jobs.submit("a", f"subprocess.Popen(['setsid', 'sleep', '1000']); {WAITS}")
    supervisor_of(*jobs.told("a")).kill()
    assert jobs.ended("a")[2:4] == ("failed", "its supervisor was killed, or the machine restarted")
    wait_until(lambda: not jobs.is_alive())


def test_a_killed_job_starts_again_a_few_times_if_it_may(jobs):
    dies = "tell(); sys.exit(143) if is_first(sys.argv[1]) else os.kill(os.getpid(), 9)"
    jobs.submit("often", dies, ["a"], is_restartable=True)
    jobs.submit("once", dies, ["b"])
    assert jobs.ended("often")[2:4] == ("failed", "it was killed by SIGKILL")
    assert len(jobs.told("often")) == 4
    assert "it exited with status 143, and starts again (1 of 3)" in jobs.log("often")
    assert jobs.ended("once").cause == "it exited with status 143"
    assert [job.name[-4:] for job in jobs.call("statuses", jobs.group)] == ["ften", "once"]


def test_a_job_that_ignores_its_warning_is_killed(jobs):
    job = jobs.job("a", f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {WAITS}")
    jobs.call("submit", job, notice=0.1)
    supervisor_of(*jobs.told("a")).terminate()
    assert jobs.ended("a").phase == "cancelled"


def test_gpus_are_distinct_while_there_are_enough(jobs):
    jobs.submit("pair", WAITS, resources=Request(gpus=1, replicas=2))
    jobs.submit("third", WAITS, resources=Request(gpus=0.5))
    jobs.submit("many", WAITS, resources=Request(gpus=8))
    masks = [told["gpus"] for told in jobs.told("pair", 2) + jobs.told("third")]
    assert sorted(masks) == ["4", "5", "6"]
    assert jobs.told("many")[0]["gpus"] == "4,5,6"


def test_a_missing_program_is_named_and_old_jobs_are_forgotten(jobs, project):
    job = Job(name=f"{jobs.group}-a", group=jobs.group, argv=["no-such"], resources=Request())
    Local().submit(job)
    assert jobs.ended("a").cause == "it exited with status 127"
    assert "can't run no-such: No such file" in jobs.log("a")
    os.utime(project / "state/tunery/local-jobs" / job.name, (0, 0))
    jobs.submit("b")
    assert [job.name for job in Local().statuses(jobs.group)] == [f"{jobs.group}-b"]


def test_ignored_and_wrong_settings_are_reported(project, monkeypatch):
    settings = {"image": "a", "machine": Machine("n1"), "resources": Request(cpus=8)}
    job = Job(name="g-a", group="g", argv=["true"], **settings)
    unused, hardware = Local().warnings(job)
    assert "no use for the image or the machine type" in unused
    assert "whatever hardware they ask for" in hardware
    with pytest.raises(InputError, match="python: 'nope' is no program"):
        Local(python="nope").check(job)
    monkeypatch.setenv("XDG_STATE_HOME", str(project.write("file", "")))
    with pytest.raises(InputError, match=r"can't be written.*Set XDG_STATE_HOME"):
        Local().submit(job)


def test_following_never_splits_a_character(tmp_path):
    (log := tmp_path / "log").write_bytes("aé".encode()[:2])
    assert service.read_log_from(log, None) == ("a", 1)
    log.write_bytes("aé".encode())
    assert service.read_log_from(log, 1) == ("é", 3)
