"""What Tunery and its peers cost around trials that do nothing, measured in turns in one run."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from subprocess import PIPE
from tempfile import TemporaryDirectory

import psutil
from harness import WORKLOADS, Setup, scratch_folder
from isolation import ISOLATED, ray_environment, require_isolation

EMPTY_TRIALS = 2000
REPORTING_TRIALS, REPORTS = 20, 20 * 500

SETUPS: dict[Setup, str] = {
    ("tunery", "fresh"): "Tunery",
    ("tunery", "reuse"): "Tunery, `reuse`",
    ("optuna", "sqlite"): "Optuna, SQLite",
    ("optuna", "journal"): "Optuna, journal",
    ("rustuna", "journal"): "Rustuna, journal",
    ("ray", "reuse"): "Ray Tune, actors reused",
}
FRESH, REUSE, SQLITE, JOURNAL, RUSTUNA, RAY = SETUPS
LOCAL = [FRESH, REUSE, SQLITE, JOURNAL, RUSTUNA]
IMPORTS = {"tunery": "tunery", "optuna": "optuna", "rustuna": "rustuna", "ray": "ray.tune"}


def run(
    setup: Setup, workload: str, trials: int, watch: Callable[[int], None] | None = None
) -> float:
    """Runs a workload in a new process and folder, and returns the figure that it prints."""
    library, variant = setup
    command = [sys.executable, WORKLOADS / f"overhead_{library}.py", workload, variant, str(trials)]
    # Ray's sockets need a short path.
    with scratch_folder() as folder, TemporaryDirectory() as home:
        environment = dict(os.environ)
        if setup == RAY:
            command, environment = ISOLATED + command, environment | ray_environment(home)
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=PIPE) as process:
            while watch and process.poll() is None:
                watch(process.pid)
            return float(process.communicate()[0].split()[-1])


def trials_a_second(workload: str) -> Callable[[Setup], float]:
    return lambda setup: EMPTY_TRIALS / run(setup, workload, EMPTY_TRIALS)


def reports_a_second(setup: Setup) -> float:
    return REPORTS / run(setup, "reports", REPORTING_TRIALS)


def seconds_to_first_trial(setup: Setup) -> float:
    began = time.time()
    return run(setup, "first_trial", 2) - began


def seconds_to_import(setup: Setup, then: str = "pass") -> float:
    statement = f"import {IMPORTS[setup[0]]}; {then}"
    script = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    command = [*(ISOLATED if setup == RAY else []), sys.executable, "-c", script]
    return float(subprocess.check_output(command))


def seconds_to_import_all(setup: Setup) -> float:
    """`import tunery` puts off most of its work, so this is the fairer figure."""
    rest = "from tunery import *; import tunery.runtime.live_sweep" if setup == FRESH else "pass"
    return seconds_to_import(setup, rest)


def peak_megabytes(setup: Setup) -> float:
    totals = []

    def sample(pid: int) -> None:
        with suppress(psutil.Error):
            family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            totals.append(sum(map(_resident, family)))

    run(setup, "empty", 200, sample)
    return max(totals) / 1e6


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


EMPTY, REPORTING, FIRST = "Empty trials a second", "Reports a second", "Seconds to the first trial"
IMPORT, IMPORT_ALL = "Seconds to import", "The same, with all that a sweep loads"
MEMORY = "Memory of all processes (RSS), MB"
ROWS: dict[str, tuple[Callable[[Setup], float], list[Setup]]] = {
    EMPTY: (trials_a_second("empty"), LOCAL),
    "The same, importing numpy": (trials_a_second("empty_with_numpy"), [FRESH, REUSE]),
    "The same, importing scikit-learn": (trials_a_second("empty_with_sklearn"), [FRESH, REUSE]),
    REPORTING: (reports_a_second, [FRESH, REUSE, SQLITE, JOURNAL]),
    FIRST: (seconds_to_first_trial, LOCAL),
    IMPORT: (seconds_to_import, [FRESH, JOURNAL, RUSTUNA, RAY]),
    IMPORT_ALL: (seconds_to_import_all, [FRESH, JOURNAL]),
    MEMORY: (peak_megabytes, [*SETUPS]),
}
RATIOS = [
    (EMPTY, FRESH, SQLITE),
    (EMPTY, FRESH, JOURNAL),
    (EMPTY, REUSE, JOURNAL),
    (EMPTY, REUSE, RUSTUNA),
    (REPORTING, FRESH, JOURNAL),
    (FIRST, FRESH, SQLITE),
    (FIRST, FRESH, JOURNAL),
    (FIRST, FRESH, RUSTUNA),
    (IMPORT, FRESH, JOURNAL),
    (IMPORT_ALL, FRESH, JOURNAL),
    (MEMORY, FRESH, RAY),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
    rounds = parser.parse_args().rounds

    require_isolation()
    seconds_to_import(RAY)
    for setup in LOCAL:
        seconds_to_first_trial(setup)  # Unmeasured: it compiles and caches what is imported.
    samples = defaultdict(list)
    for turn in range(1, rounds + 1):
        for row, (measure, setups) in ROWS.items():
            print(f"round {turn} of {rounds}: {row}", file=sys.stderr)
            for setup in setups:
                samples[row, setup].append(measure(setup))
    medians = {key: statistics.median(values) for key, values in samples.items()}

    peers = ", ".join(f"{name} {version(name)}" for name in ("optuna", "rustuna", "ray"))
    print(f"Python {platform.python_version()}, {peers}, {os.cpu_count()} cores.\n")
    print(f"| | {' | '.join(SETUPS.values())} |\n|---|{'--:|' * len(SETUPS)}")
    for row in ROWS:
        print(f"| {row} | {' | '.join(_cell(medians.get((row, s))) for s in SETUPS)} |")
    print("\n| Ratio | |\n|---|--:|")
    for row, ours, theirs in RATIOS:
        ratio = medians[row, ours] / medians[row, theirs]
        print(f"| {row}: {SETUPS[ours]} ÷ {SETUPS[theirs]} | {ratio:.2f} |")


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


if __name__ == "__main__":
    main()
