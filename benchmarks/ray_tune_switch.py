"""Times one Ray Tune program from its start to its exit, on Ray and on Tunery, in turns."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from harness import WORKLOADS
from isolation import ISOLATED, ray_environment, require_isolation

SETUPS = {
    "Tunery": (["-m", "tunery.ray"], "fresh"),
    "Ray Tune": ([], "fresh"),
    "Ray Tune, actors reused": ([], "reuse"),
}


def measure(launcher: list[str], variant: str, trials: int) -> tuple[float, float]:
    """Return the program's seconds, and its best accuracy."""
    program = [sys.executable, *launcher, WORKLOADS / "ray_tune_program.py", str(trials), variant]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        environment = os.environ | ray_environment(home)
        environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        began = time.monotonic()
        done = subprocess.run(
            [*ISOLATED, *program], cwd=home, env=environment, capture_output=True, text=True
        )
        seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    require_isolation()
    samples = defaultdict(list)
    for _ in range(arguments.rounds):
        for label, (launcher, variant) in SETUPS.items():
            samples[label].append(measure(launcher, variant, arguments.trials))
    for label, runs in samples.items():
        seconds, accuracies = zip(*runs, strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        accuracy = statistics.median(accuracies)
        print(f"{label}: {statistics.median(seconds):.1f} s ({spread}), accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
