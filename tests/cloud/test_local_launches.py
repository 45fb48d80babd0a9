"""Launches with real processes."""

import json
import shutil
from pathlib import Path

import tunery as tn

from support.project import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/cloud/tune.py"


def test_three_jobs_of_an_ordinary_script_share_one_sweep(project, command):
    """Each trial waits until all three jobs have one, so no job can come too late to help."""
    project.write(
        "tune.py",
        """
        import argparse, os, pathlib, time
        import tunery as tn
        import tunery.cloud

        parser = argparse.ArgumentParser()
        parser.add_argument("--trials", type=int, required=True)
        trials = parser.parse_args().trials
        tunery.cloud.run_cloudtuner(3, target="local")

        def train(config):
            tn.note(tuner=os.environ["TUNERY_TUNER_ID"])
            pathlib.Path("seen-" + os.environ["TUNERY_TUNER_ID"]).touch()
            while len(list(pathlib.Path().glob("seen-*"))) < 3:
                time.sleep(0.01)
            return config["x"]

        space = {"x": list(range(trials))}
        sweep = tn.run(train, space, minimize="x", search="grid", workers=3, path="runs/line")
        print("chief" if sweep.is_chief else "helper", sweep.best.config["x"])
        """,
    )
    printed = project.python("tune.py", "--trials", 6).stdout.splitlines()
    assert [line.partition(":")[0] for line in printed] == ["launch", *["job"] * 3, "sweep_url"]
    url = printed[-1].removeprefix("sweep_url: ")
    assert url == str(project / "tunery-runs/launched/line")

    lines = command("jobs", "--follow").out.splitlines()
    assert {"[0] chief 0", "[1] helper 0", "[2] helper 0"} <= set(lines)
    trials = tn.load(url).trials
    assert sorted(trial.config["x"] for trial in trials) == list(range(6))
    assert {(trial.status, trial.attempts) for trial in trials} == {("completed", 1)}
    assert len({trial.notes["tuner"] for trial in trials}) == 3


def test_the_example(project, command):
    shutil.copy(EXAMPLE, project.folder)
    flags = "--target local --follow --json -- --trials 2 --seconds 0"
    out, err = command("launch", "tune.py", *flags.split())
    assert f"[0] best: {tn.load(json.loads(out)['sweep_url']).best.config}" in err


def test_a_failure_is_shown_and_a_job_is_cancelled(project, command):
    project.write("fails.py", "1 / 0")
    error = command("launch", "fails.py", "--target=local", "-f", status=1).err
    assert "ZeroDivisionError" in error.partition("error: ")[2]

    project.write("waits.py", "import signal; open('begun', 'w'); signal.pause()")
    launch = json.loads(command("launch", "waits.py", "--target=local", "--json").out)["launch"]
    wait_until((project / "begun").exists)
    command("jobs", launch, "--cancel")
    assert "was cancelled" in command("jobs", launch, "-f", status=1).err
