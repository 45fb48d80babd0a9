"""CloudTuner and CloudOracle with the real KerasTuner, which lives in another Python."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import tunery as tn

from support.tensorflow_python import launch_locally, tensorflow_python

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

SCRIPTS = Path(__file__).parent / "keras_tuner_scripts"


def test_a_tuner_by_itself(project):
    command = [tensorflow_python(), "-m", "tunery.cloud._inside", "--", SCRIPTS / "alone.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert len(outcomes) == (SCRIPTS / "alone.py").read_text().count("\ndef check_")
    assert not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))


def test_two_jobs_tune_one_hypermodel(project):
    shutil.copy(SCRIPTS / "shared_search.py", project.folder)
    arguments = {
        "num_jobs": 2,
        "entry_point": "shared_search.py",
        "storage": str(project / "shared"),
    }
    log = launch_locally(project, "run_cloudtuner", tensorflow_python(), **arguments)
    assert "starts again" not in log, log

    trials = tn.load(project / "shared/regressor").trials
    assert len({json.dumps(trial.config) for trial in trials}) == len(trials) == 6
    assert len({trial.notes["tuner_id"] for trial in trials}) == 2
    for trial in trials:
        assert trial.status in ("completed", "stopped")
        assert ("momentum" in trial.config) == (trial.config["optimizer"] == "sgd")
        assert "units_1" in trial.config

    # Each sees the other's trials, with the values that they were trained with, and their models.
    trained = list(map(json.loads, project.lines("trained")))
    first, second = (json.loads(file.read_text()) for file in project.folder.glob("seen-*"))
    assert first["values"] == second["values"]
    assert len(trained) == 6
    assert all(values in first["values"] for values in trained)
    scores = pytest.approx(sorted(trial.score for trial in trials), rel=1e-3)
    assert first["losses"] == scores
    assert second["losses"] == scores
    assert len({values["batch"] for values in trained}) > 1
    assert "began without batch, so values are drawn at random" in log
