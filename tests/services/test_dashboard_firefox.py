"""Takes the dashboard's and the report's main paths in real Firefox."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import debian
from support.dashboard_sweeps import simulate_all
from support.network import TESTS, loopback_only
from support.serving import serving

pytestmark = pytest.mark.services
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunery-tests")
_WALK = Path(__file__).parent / "firefox/walk.py"
_DRIVER = _CACHE / "geckodriver/bin/geckodriver"


def test_the_main_paths_pass_in_firefox(project):
    if not shutil.which("firefox-esr"):
        debian.install("firefox-esr")
    if not _DRIVER.exists():
        place = ["--prefix", _DRIVER.parents[1], "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "--yes", "-q", *place, "geckodriver"], check=True)
    simulate_all(project / "runs")
    project.tunery("report", "runs/halving", "-o", "report.html")
    with loopback_only() as network:
        project.prefix, home = network.command(), str(network.home)
        with serving(project, "runs", "--port", "0") as served:
            # The walk is a program, since it must be in the network to reach the driver's port.
            paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
            project.python(_WALK, _DRIVER, served.url, env={"HOME": home, "PYTHONPATH": paths})
