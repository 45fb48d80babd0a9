"""`tunery.optuna` uses private hooks, so its tests also run on the oldest allowed Optuna."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.services

ROOT = Path(__file__).parents[2]


def test_the_oldest_optuna_passes_the_same_tests(project):
    oldest = re.search(r'"optuna>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    install = ["uv", "pip", "install", "-q", "-p", sys.executable, "--no-deps", "--target", "old"]
    subprocess.run([*install, f"optuna=={oldest}"], check=True)
    env = {"PYTHONPATH": os.pathsep.join([str(project / "old"), os.environ.get("PYTHONPATH", "")])}
    found = project.python("-c", "import optuna; print(optuna.__version__)", env=env).stdout
    assert found.startswith(f"{oldest}.")
    project.python("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/optuna", env=env)
