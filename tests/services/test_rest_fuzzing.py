"""Schemathesis against a real dashboard, which shows a sweep that is live throughout."""

import subprocess
import sys
import time

import pytest

import tunery as tn

from support.project import wait_until
from support.serving import serving

pytestmark = pytest.mark.services

SPACE = {
    "x": tn.Float(0, 1),
    "shift": tn.Normal(0, 1),
    "kind": ["a", None],
    "model": {"width": tn.Int(1, 8, when={"kind": "a"})},
}
OPTIONS = {"minimize": "loss", "search": "sobol", "trials": 1000, "path": "sweep", "seed": 0}
# Left to itself, it would seldom name the sweep, or a trial that is out.
AIMED = f"""
    dictionaries.out.values = {list(range(1, 51))}

    [parameters]
    "query.sweep" = "sweep"
    "path.id" = {{dictionary = "out", probability = 0.8}}
"""
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
]


def fuzz(served, *choice):
    flags = {
        "--header": f"Authorization: Bearer {served.token}",
        "--checks": ",".join(CHECKS),
        "--phases": "examples,coverage,fuzzing",
        "--seed": "0",
        "--max-examples": "15",
        "--generation-database": "none",
        "--suppress-health-check": "all",
    }
    url = f"http://127.0.0.1:{served.port}/api/v1/openapi.json"
    words = [*(word for pair in flags.items() for word in pair), *choice]
    command = [sys.executable, "-m", "schemathesis.cli", "run", url, *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@pytest.fixture(autouse=True)
def aimed(project, monkeypatch):
    project.write("schemathesis.toml", AIMED)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_an_oracle_outlasts_any_request(project):
    with tn.Oracle(SPACE, abort_after=0, **OPTIONS) as oracle:
        out = [oracle.ask().id for _ in range(50)]
        with serving(project, "sweep", "--port", 0) as served:
            fuzz(served, "--exclude-operation-id", "stop_sweep")
            trials = tn.Client(served.url).get_all_trials()
            assert len(trials) > len(out)
            assert {"completed", "failed"} & {trial["status"] for trial in trials}
            # A request may have set `workers` below the number of trials that are out.
            tn.Client(served.url).update_sweep(workers=len(trials) + 1)
            oracle.tell(oracle.ask().id, 0.5)
            fuzz(served, "--include-operation-id", "stop_sweep")
        assert tn.load("sweep").trials[0].config == trials[0]["config"]


def test_a_running_sweep_outlasts_any_request(project):
    def train(config):
        print("begun", flush=True)
        for step in tn.steps(100_000):
            time.sleep(0.1)
            tn.report({"loss": config["x"] if step % 2 else float("nan")})

    sweep = tn.start(train, SPACE, workers=1, quiet=True, **OPTIONS)
    try:
        wait_until(lambda: sweep.trials and sweep.trials[0].step)
        with serving(project, "sweep", "--port", 0) as served:
            # A random number of `workers` would start that many processes.
            fuzz(served, "--exclude-operation-id-regex", "^(stop_sweep|update_sweep|report|fail)$")
            assert sweep.reason is None
            assert len(sweep.trials) > 1
            tn.Client(served.url).stop_sweep()
            assert sweep.wait().reason == "the sweep was stopped by the user"
    finally:
        sweep.stop()
