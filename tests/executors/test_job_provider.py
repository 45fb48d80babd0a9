"""The job provider, tested against a fake job service."""

import pytest

from tunery.executors.remote.job_provider import JobProvider
from tunery.executors.remote.provider import ConnectionInfo, LeaseState
from tunery.jobs.service import JobStatus, ServiceSettings
from tunery.jobs.slurm.service import Slurm
from tunery.model.errors import InputError, SweepError
from tunery.model.resources import Request


class FakeService:
    title = "Toy"
    settings = ServiceSettings(["/opt/python"], "mailbox", poll=1, idle=2, notice=3, patience=4)

    def __init__(self):
        self.submitted, self.listed, self.cancelled = [], [], []
        self.refusal = None

    def check(self, job):
        raise OSError("no route")

    def submit(self, job):
        if self.refusal:
            raise self.refusal
        self.submitted.append(job)
        return str(len(self.submitted))

    def statuses(self, group):
        return self.listed

    def logs(self, job, folder):
        return "".join(f"{folder} {job.id} {line}\n" for line in range(100))

    def cancel(self, jobs):
        self.cancelled += [job.id for job in jobs]


@pytest.fixture
def service():
    return FakeService()


@pytest.fixture
def provider(service):
    provider = JobProvider(service)
    provider.open("tag", ConnectionInfo(None, "s3://bucket/sweep", "/runs/a", {}))
    return provider


def test_a_lease_is_one_job_that_runs_a_worker_for_each_replica(provider, service):
    shape = Request(cpus=2, gpus=0.5, memory=10**9, replicas=3)
    provider.request("tag-a", shape)
    [job] = service.submitted
    assert (job.name, job.group, job.resources, job.logs) == ("tag-a", "tag", shape, "/runs/a/jobs")
    assert " ".join(job.argv) == (
        "/opt/python -P -m tunery worker --lease=tag-a --cpus=2 --gpus=1 "
        "--memory=1000000000 --notice=3.000000 --patience=4.000000"
    )
    assert job.env == {"TUNERY_ADDRESS": "s3://bucket/sweep"}


def test_a_listing_says_why_a_lease_waits_or_has_ended(provider, service):
    service.listed = [
        JobStatus("tag-a", "1", "queued", "Priority"),
        JobStatus("tag-b", "2", "failed", "it ran out of memory"),
    ]
    assert provider.list_leases() == {
        "tag-a": LeaseState("waiting", "Toy job 1 is queued (Priority)"),
        "tag-b": LeaseState("ended", "Toy job 2 ended: it ran out of memory"),
    }
    words = provider.log_tail("tag-b").splitlines()
    assert (len(words), words[-1]) == (20, "/runs/a/jobs 2 99")


def test_a_second_job_for_one_lease_is_cancelled(provider, service):
    service.listed = [JobStatus("tag-a", "1", "running"), JobStatus("tag-a", "2", "queued")]
    assert provider.list_leases()["tag-a"].phase == "running"
    assert service.cancelled == ["2"]


def test_a_release_finds_a_job_whose_id_never_came_back(provider, service):
    service.listed = [JobStatus("tag-a", "1", "queued"), JobStatus("tag-b", "2", "queued")]
    provider.release(["tag-a"])
    assert service.cancelled == ["1"]


def test_a_stuck_job_ends_the_sweep_unless_an_earlier_controller_asked_for_it(provider, service):
    service.listed = [JobStatus("tag-a", "1", "queued", "TooLong", is_stuck=True)]
    assert provider.list_leases() == {}
    assert service.cancelled == ["1"]
    provider.request("tag-a", Request())
    with pytest.raises(SweepError, match=r"Toy job 1 can never start \(TooLong\)"):
        provider.list_leases()


@pytest.mark.parametrize("other", ["queued", "running"])
def test_one_stuck_job_waits_beside_the_others(provider, service, other):
    for lease in ("tag-a", "tag-b"):
        provider.request(lease, Request())
    stuck = JobStatus("tag-a", "1", "queued", "TooLong", is_stuck=True)
    service.listed = [stuck, JobStatus("tag-b", "2", other)]
    assert provider.list_leases()["tag-a"] == LeaseState("waiting", "Toy job 1 is queued (TooLong)")
    if other == "running":
        service.listed = [stuck]
        assert provider.list_leases()["tag-a"].phase == "waiting"
    assert service.cancelled == []


@pytest.mark.parametrize("refusal", [OSError("not now"), InputError("not now.")])
def test_a_refused_job_is_submitted_later_and_listings_go_on(provider, service, refusal):
    service.listed = [JobStatus("tag-a", "1", "running")]
    provider.list_leases()
    service.refusal, service.listed = refusal, [JobStatus("tag-a", "1", "failed")]
    for lease in ("tag-b", "tag-c", "tag-d"):
        provider.request(lease, Request())
    states = provider.list_leases()
    assert states["tag-a"].phase == "ended"
    assert states["tag-d"] == LeaseState("waiting", "Toy takes no job now (not now)")
    provider.release(["tag-c"])
    service.refusal = None
    assert provider.list_leases()["tag-b"] == LeaseState("waiting", "Toy job 1 is queued")
    assert [job.name for job in service.submitted] == ["tag-b", "tag-d"]


def test_a_refusal_of_the_first_job_ends_the_sweep(provider, service):
    service.refusal = InputError("no such account.")
    with pytest.raises(InputError, match="no such account"):
        provider.request("tag-a", Request())


def test_a_login_that_expires_is_an_outage(provider, service, monkeypatch):
    def refuse(group):
        raise InputError("log in again.")

    monkeypatch.setattr(service, "statuses", refuse)
    for call in (provider.list_leases, lambda: provider.release(["tag-a"])):
        with pytest.raises(OSError, match="log in again"):
            call()


def test_a_service_that_is_unreachable_at_the_start_is_an_error(service):
    with pytest.raises(InputError, match="Toy can't be reached: no route"):
        JobProvider(service).check(Request())


def test_providers_with_the_same_settings_have_the_same_repr():
    first, second, other = (repr(JobProvider(Slurm(partition=name))) for name in "aab")
    assert first == second != other
