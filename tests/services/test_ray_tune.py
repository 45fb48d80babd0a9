"""The same Ray Tune programs on a real Ray and on Tunery, and the import of Ray's results."""

import json
import os
from pathlib import Path

import pytest

import tunery as tn

from support.ray_cluster import ADDRESS, ray_network

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

SCRIPTS = Path(__file__).parent / "ray_tune_scripts"
HEAD = ["--head", "--port=6379", "--node-ip-address=127.0.0.2", "--include-dashboard=false"]


def outcomes(project, *arguments, launcher=()):
    process = project.spawn(*launcher, SCRIPTS / "outcomes.py", *arguments)
    out, err = process.communicate()
    assert process.returncode == 0, f"{out}\n{err}"
    return json.loads((project / f"{arguments[0]}.json").read_text())


def test_outcomes_equal_rays_and_its_folders_are_imported(project):
    on_tunery = ("-m", "tunery.ray")
    same_tunery = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    with ray_network() as place:
        place.await_boot(place.boot(*HEAD, "--num-cpus=1", env=same_tunery))
        project.enter(place)
        real = outcomes(project, "real", ADDRESS)
        assert outcomes(project, "here", "local", launcher=on_tunery) == real
        # With an address, the `ray` executor must still find the real Ray.
        there = outcomes(project, "there", ADDRESS, "checkpoints", launcher=on_tunery)
        assert there == {"checkpoints": real["checkpoints"]}

        for name in ("grid", "checkpoints", "retry", "asha"):
            project.tunery("import", "ray", f"real/{name}", name, "--minimize", "loss")
            sweep, expected = tn.load(project / name), real[name]
            losses = [trial["metrics"]["loss"] for trial in expected["trials"]]
            assert [f"{trial.metrics['loss']:.9g}" for trial in sweep.trials] == losses
            assert sum(trial.status == "failed" for trial in sweep.trials) == expected["counts"][2]
            assert sweep.best.id == expected["best"][0] + 1
            assert sweep.best.checkpoint.name == expected["trials"][sweep.best.id - 1]["latest"][0]


def test_the_callbacks_of_frameworks_and_trackers(project):
    with ray_network() as place:
        project.enter(place)
        env = {"KERAS_BACKEND": "torch", "WANDB_MODE": "offline", "DO_NOT_TRACK": "true"}
        process = project.spawn("-m", "tunery.ray", SCRIPTS / "frameworks.py", env=env)
        out, err = process.communicate()
        assert process.returncode == 0, f"{out}\n{err}"
