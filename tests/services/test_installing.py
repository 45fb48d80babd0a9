"""The package as users get it, outside the checkout, runs the demo's sweep."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.services

ROOT = Path(__file__).parents[2]


def call(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_package(project, source):
    if source == "wheel":
        call("uv", "build", "--quiet", "--out-dir", "dist", ROOT)
        address = next(project.folder.glob("dist/*.whl")).as_uri()
    else:
        address = f"git+{ROOT.as_uri()}"
    call("uv", "venv", "--quiet", "--python", sys.executable, "env")
    pins = ROOT / "requirements" / "pins.txt"
    call("uv", "pip", "install", "-q", "-p", "env", "-c", pins, f"tunery[examples] @ {address}")
    assert list(project.folder.glob("env/lib/*/site-packages/tunery/py.typed"))

    shutil.copytree(ROOT / "examples/digits", "digits", ignore=shutil.ignore_patterns("*-runs"))
    call("env/bin/tunery", "run", "digits/sweep.yaml", "--quiet", "--seed", 1)
    best = json.loads(call("env/bin/tunery", "best", "digits/tunery-runs/sweep", "--json"))
    assert best["metrics"]["accuracy"] >= 0.97
