"""What every job service does. A subclass gives `jobs`, a `Jobs` for its service."""

import json
import os
import pickle
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

import tunery as tn
from tunery.jobs.service import Job
from tunery.model.resources import Request

from support.project import wait_until

AWKWARD = ["$(touch owned)", "`touch owned`; it's", '"${HOME}" $HOME\\', "a\nb", "", "-x", "é%j"]
SECRET = "hunter2-$HOME-hunter2"

_CALLER = """
import os, pickle, pkgutil, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while sys.stdin.buffer.peek(1):
    kind, arguments, method, given = pickle.load(sys.stdin.buffer)
    try:
        found = getattr(pkgutil.resolve_name(kind)(**arguments), method)
        answer = found(*given) if callable(found) else found
    except Exception as error:
        answer = error
    pickle.dump(answer, answers)
    answers.flush()
"""
_PRELUDE = f"""
import json, os, signal, socket, subprocess, sys, time

def tell(**values):
    os.write(1, f"told {{json.dumps(values)}}\\n".encode())

def wait_for(name):
    while not os.path.exists(os.path.join(os.environ["SIGNS"], name)):
        time.sleep(0.05)

def is_first(name):
    try:
        os.mkdir(os.path.join(os.environ["SIGNS"], name))
    except FileExistsError:
        return False
    return True

SECRET_IS_RIGHT = os.environ["API_TOKEN"] == {SECRET[:4]!r} + {SECRET[4:]!r}
"""


class Jobs:
    """Calls a service from where the project's processes run, each time on a new object."""

    def __init__(self, project, caller, kind, signs, arguments):
        self._project, self._caller, self._kind = project, caller, kind
        self.signs = signs
        self.arguments = arguments
        self.group = f"g{uuid.uuid4().hex[:8]}"
        self.folder = str(project / "logs")

    def call(self, method, *given, **arguments):
        order = (self._kind, self.arguments | arguments, method, given)
        pickle.dump(order, self._caller.stdin.buffer)
        self._caller.stdin.flush()
        if isinstance(answer := pickle.load(self._caller.stdout.buffer), Exception):
            raise answer
        return answer

    def job(self, name, source="", arguments=(), env=None, **settings):
        script = self._project.write(f"{name}.py", source)
        script.write_text(_PRELUDE + script.read_text())
        usual = {"resources": Request(), "files": {script.name: script}, "logs": self.folder}
        return Job(
            name=f"{self.group}-{name}",
            group=self.group,
            argv=[*self.call("settings").python, script.name, *arguments],
            env={"API_TOKEN": SECRET, "SIGNS": str(self.signs), **(env or {})},
            directory=str(self._project.folder),
            **usual | settings,
        )

    def submit(self, *job, **settings):
        return self.call("submit", self.job(*job, **settings))

    def status(self, name):
        statuses = self.call("statuses", self.group)
        [status] = [each for each in statuses if each.name == f"{self.group}-{name}"]
        return status

    def ended(self, name):
        self._poll(lambda: self.status(name).has_ended)
        return self.status(name)

    def log(self, name):
        return self.call("logs", self.status(name), self.folder)

    def told(self, name, count=1):
        """Wait until the job has called `tell` `count` times, and return what it passed."""

        def read():
            has_ended, log = self.status(name).has_ended, self.log(name)
            lines = [line for line in log.split("\n")[:-1] if line.startswith("told ")]
            assert len(lines) >= count or not has_ended, log
            return len(lines) >= count and [json.loads(line[5:]) for line in lines]

        return self._poll(read)

    def _poll(self, condition):
        """Wait for a condition, with pauses. Polling without them would starve the service."""
        pause = min(self.call("settings").poll / 10, 0.2)
        return wait_until(lambda: condition() or time.sleep(pause), timeout=170)

    def sign(self, name):
        """Create the file that a job's `wait_for(name)` waits for."""
        (self.signs / name).touch()

    def is_alive(self):
        """Return True if any process of these jobs is alive."""
        mark = str(self.signs)
        everyone = psutil.process_iter(["environ"])
        return any((process.info["environ"] or {}).get("SIGNS") == mark for process in everyone)


@contextmanager
def jobs_on(project, kind, home, **arguments):
    """Yield a `Jobs` for the service `kind`. `home` is a folder that the jobs can see."""
    signs = Path(home, f"signs-{uuid.uuid4().hex}")
    signs.mkdir()
    with project.spawn("-c", _CALLER, stdin=subprocess.PIPE, stderr=sys.__stderr__) as caller:
        jobs = Jobs(project, caller, kind, signs, arguments)
        try:
            yield jobs
        finally:
            jobs.call("cancel", statuses := jobs.call("statuses", jobs.group))
            for status in statuses:
                jobs.ended(status.name.removeprefix(f"{jobs.group}-"))


class JobContract:
    stray = "trap '' TERM; exec setsid sleep 1000"
    """The hardest process to end that the service is able to."""

    def test_a_job_runs_once_with_its_words_and_is_followed(self, jobs, project):
        source = """
            tell(argv=sys.argv[1:], odd=os.environ["ODD"], secret=SECRET_IS_RIGHT)
            wait_for("go")
            print("and on stderr: é", file=sys.stderr)
        """
        job = jobs.job("words", source, AWKWARD, env={"ODD": " ".join(AWKWARD)})
        shown = json.dumps(jobs.call("request", job))
        assert job.name in shown
        assert "hunter2" not in shown
        assert jobs.call("warnings", job) == []
        jobs.call("check", job)
        assert jobs.call("statuses", jobs.group) == []

        number = jobs.call("submit", job)
        assert jobs.call("submit", job) == number
        assert jobs.told("words") == [{"argv": AWKWARD, "odd": " ".join(AWKWARD), "secret": True}]
        [status] = jobs.call("statuses", jobs.group)
        assert status[:3] == (job.name, number, "running")
        assert jobs.call("statuses", "other") == []
        follow = partial(jobs.call, "follow", status, jobs.folder)
        first, cursor = follow()
        assert "told " in first

        jobs.sign("go")
        assert jobs.ended("words").phase == "succeeded"
        rest, cursor = follow(cursor)
        assert rest.strip() == "and on stderr: é"
        assert follow(cursor)[0] == ""
        assert first + rest == jobs.log("words")
        jobs.call("cancel", [status])
        assert jobs.call("submit", job) == number
        assert jobs.status("words").phase == "succeeded"
        assert not os.path.exists(project / "owned")

    def test_a_failure_has_its_cause_and_is_not_repeated(self, jobs):
        jobs.submit("fails", "tell(); print('last words'); sys.exit(3)", is_restartable=True)
        assert jobs.ended("fails")[2:4] == ("failed", "it exited with status 3")
        assert "last words" in jobs.log("fails")
        assert jobs.told("fails") == [{}]

    def test_replicas_reach_each_other_and_fail_together(self, jobs):
        source = """
            rank, peers = int(os.environ["TUNERY_RANK"]), os.environ["TUNERY_PEERS"].split(",")
            places = [(host, int(port)) for host, port in (peer.split(":") for peer in peers)]
            server = socket.create_server(places[rank])
            while socket.socket().connect_ex(places[1 - rank]):
                time.sleep(0.05)
            tell(rank=rank, peers=peers, secret=SECRET_IS_RIGHT)
            wait_for("fail" if rank else "never")
            sys.exit(3)
        """
        jobs.submit("pair", source, resources=Request(replicas=2))
        first, second = sorted(jobs.told("pair", 2), key=lambda told: told["rank"])
        assert (first["rank"], second["rank"]) == (0, 1)
        assert first["peers"] == second["peers"]
        assert first["secret"]
        assert len(set(first["peers"])) == 2
        jobs.sign("fail")
        assert jobs.ended("pair").phase == "failed"
        wait_until(lambda: not jobs.is_alive())

    def test_cancelling_warns_a_job_and_ends_all_that_it_started(self, jobs):
        source = """
            signal.signal(signal.SIGTERM, lambda *_: (is_first("warned"), sys.exit(143)))
            subprocess.Popen(["sh", "-c", sys.argv[1]])
            tell()
            wait_for("never")
        """
        jobs.submit("long", source, [self.stray], is_restartable=True)
        jobs.told("long")
        assert jobs.is_alive()
        jobs.call("cancel", [jobs.status("long")])
        assert jobs.ended("long")[2:4] == ("cancelled", "it was cancelled")
        assert (jobs.signs / "warned").exists()
        assert jobs.told("long") == [{}]
        wait_until(lambda: not jobs.is_alive())


_ORDINARY_SCRIPT = """
    import os, sys, time
    import tunery as tn

    SIGNS = sys.argv[1]

    def note(kind, x):
        os.mkdir(os.path.join(SIGNS, f"{kind} {x} {os.environ.get('TUNERY_TUNER_ID')}"))

    def train(config):
        note("trial", config["x"])
        while len({name.split()[2] for name in os.listdir(SIGNS)}) < 3:
            time.sleep(0.05)
        return (config["x"] - 4) ** 2

    sweep = tn.run(train, {"x": list(range(9))}, minimize="loss", search="grid", workers=3)
    note("chief" if sweep.is_chief else "other", sweep.best.config["x"])
"""
_LAUNCH = """
import json, sys
from tunery import cloud

small = cloud.MachineConfig(cpu_cores=1, memory=1, accelerator_count=0)
settings = {"entry_point": "tune.py", "chief_config": small, **json.loads(sys.argv[1])}
print(json.dumps(cloud.run_cloudtuner(num_jobs=3, **settings)))
"""


class LaunchContract:
    target: str

    def test_an_ordinary_script_is_one_sweep_of_three_jobs(self, jobs, project):
        project.write("tune.py", _ORDINARY_SCRIPT)
        settings = {
            "target": {"name": self.target, **jobs.arguments},
            "storage": f"{jobs.signs}-storage",
            "entry_point_args": [str(jobs.signs)],
        }
        env = {"XDG_STATE_HOME": str(project / "state")}
        launch = json.loads(project.python("-c", _LAUNCH, json.dumps(settings), env=env).stdout)
        jobs.group = Path(launch["sweep_url"]).name  # With no `path`, it is the launch's id.
        for index in "012":
            assert jobs.ended(index).phase == "succeeded", jobs.log(index)
        assert [job.id for job in jobs.call("statuses", jobs.group)] == launch["job_ids"]

        notes = sorted(note.name.split() for note in jobs.signs.iterdir())
        ends, trials = notes[:3], notes[3:]
        assert [end[:2] for end in ends] == [["chief", "4"], ["other", "4"], ["other", "4"]]
        assert [int(x) for _, x, _ in trials] == list(range(9))
        assert len(tuners := {tuner for *_, tuner in ends}) == 3
        assert {tuner for *_, tuner in trials} == tuners
        sweep = tn.load(launch["sweep_url"])
        assert [trial.status for trial in sweep.trials] == ["completed"] * 9
        assert sweep.best.config == {"x": 4}
