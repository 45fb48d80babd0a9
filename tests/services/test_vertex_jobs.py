"""Vertex AI through its real SDKs. The cases run in a pytest of their own, with only loopback."""

from pathlib import Path

import pytest

from support.network import loopback_only
from support.storage import gcs_emulator

pytestmark = pytest.mark.services

CASES = Path(__file__).with_name("vertex")


@pytest.fixture
def network():
    with loopback_only() as network:
        yield network


@pytest.fixture
def run(network, tmp_path):
    def run(*files, env=None):
        cases = (CASES / file for file in files)
        network.python("-m", "pytest", "-q", f"--basetemp={tmp_path}", *cases, env=env)

    return run


def test_calls_and_builds(run):
    run("vertex_calls.py", "vertex_builds.py")


def test_a_sweep(run):
    run("vertex_sweeps.py::test_a_sweep_outlasts_a_preempted_job")


def test_a_launch(run, network):
    variables = gcs_emulator(network)
    variables["STORAGE_VARIABLES"] = " ".join(variables)
    run("vertex_sweeps.py::test_two_jobs_share_a_sweep_from_one_build", env=variables)
