"""A fake job service and a fake image builder for the tests of launches."""

from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

import pytest

from tunery.cli.main import main
from tunery.cloud import _launch
from tunery.images import context
from tunery.jobs.containers import ContainerService
from tunery.jobs.registry import TARGETS
from tunery.jobs.service import JobStatus

_wheel = cache(context.full_wheel)


@pytest.fixture(autouse=True)
def _pack_tunery_once(monkeypatch):
    monkeypatch.setattr(context, "full_wheel", _wheel)


@dataclass
class Cloud:
    """What a fake service and a fake builder were asked, and what they are to answer."""

    calls: list = field(default_factory=list)
    jobs: list = field(default_factory=list)
    builds: list = field(default_factory=list)
    cancelled: list = field(default_factory=list)
    faults: dict = field(default_factory=dict)
    """By a call's name and count, such as ("submit", 3)."""
    lives: dict = field(default_factory=dict)
    """By job id: for each poll, its status's fields and its new output. The last one stays."""
    title = "a builder"

    def called(self, name):
        self.calls.append(name)
        if fault := self.faults.get((name, self.calls.count(name))):
            raise fault

    def check(self, image):
        self.called("check builder")

    def has(self, image, digest):
        return False

    def build(self, context, image, cache_from, say):
        self.called("build")
        self.builds.append((context, image, cache_from))


@pytest.fixture
def cloud(project, monkeypatch):
    """Replace the target `kubernetes` and the image builder with fakes."""
    cloud, unread = Cloud(), {}

    @dataclass(kw_only=True)
    class Fake(ContainerService):
        title: ClassVar[str] = "Fake"
        poll: str | float = 0.001
        namespace: str | None = None
        token: str | None = None
        pod: dict = field(default_factory=dict)

        def repository(self):
            return "registry.example.com/jobs"

        def request(self, job):
            return {"argv": list(job.argv), "image": job.image}

        def warnings(self, job):
            return []

        def check(self, job):
            cloud.called("check")

        def submit(self, job):
            cloud.called("submit")
            cloud.jobs.append(job)
            return f"id{len(cloud.jobs)}"

        def statuses(self, group):
            cloud.called("statuses")
            found = []
            for number, job in enumerate(cloud.jobs, 1):
                life = cloud.lives.get(id := f"id{number}", [("running", "")])
                if job.group == group and life:
                    *status, output = life.pop(0) if life[1:] else life[0]
                    unread[id] = unread.get(id, "") + output
                    found.append(JobStatus(job.name, id, *status))
            return found

        def follow(self, job, folder, cursor=None):
            cloud.called("follow")
            text = unread.get(job.id, "")
            return text[cursor:], len(text)

        def cancel(self, jobs):
            cloud.cancelled += [job.id for job in jobs]

    def choose_builder(service, bucket):
        cloud.bucket = bucket
        return cloud

    load = TARGETS.load
    monkeypatch.setattr(TARGETS, "load", lambda name: Fake if name == "kubernetes" else load(name))
    monkeypatch.setattr(_launch, "choose_builder", choose_builder)
    return cloud


@pytest.fixture
def script(project):
    return project.write("train.py", "print('training')").name


@pytest.fixture
def launch(cloud, script):
    """Return a function that calls `run_cloudtuner` on the fake service."""
    from tunery.cloud import run_cloudtuner

    def launch(num_jobs=1, **given):
        usual = {"entry_point": script, "target": "kubernetes"}
        if num_jobs != 1:
            usual["storage"] = "memory://bucket/runs"
        return run_cloudtuner(num_jobs, **usual | given)

    return launch


@pytest.fixture
def command(project, capsys):
    def command(*arguments, status=0):
        capsys.readouterr()
        returned = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert returned == status, output
        return output

    return command
