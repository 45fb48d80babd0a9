"""What Tunery and Optuna cost around trials that do nothing, measured in turns in one run."""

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

import psutil
from harness import WORKLOADS, Setup, scratch_folder

EMPTY_TRIALS = 2000
REPORTING_TRIALS, REPORTS = 20, 20 * 500

SETUPS: dict[Setup, str] = {
    ("tunery", "fresh"): "Tunery",
    ("tunery", "reuse"): "Tunery, `reuse`",
    ("optuna", "sqlite"): "Optuna, SQLite",
    ("optuna", "journal"): "Optuna, journal",
}
FRESH, REUSE, SQLITE, JOURNAL = SETUPS


def run(
    setup: Setup, workload: str, trials: int, watch: Callable[[int], None] | None = None
) -> float:
    """Runs a workload in a new process and folder, and returns the figure that it prints."""
    library, variant = setup
    command = [sys.executable, WORKLOADS / f"overhead_{library}.py", workload, variant, str(trials)]
    with (
        scratch_folder() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process,
    ):
        while watch and process.poll() is None:
            watch(process.pid)
        return float(process.communicate()[0])


def trials_a_second(workload: str) -> Callable[[Setup], float]:
    return lambda setup: EMPTY_TRIALS / run(setup, workload, EMPTY_TRIALS)


def reports_a_second(setup: Setup) -> float:
    return REPORTS / run(setup, "reports", REPORTING_TRIALS)


def seconds_to_first_trial(setup: Setup) -> float:
    began = time.time()
    return run(setup, "first_trial", 2) - began


def peak_megabytes(setup: Setup) -> float:
    totals = []

    def sample(pid: int) -> None:
        with suppress(psutil.Error):
            family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            totals.append(sum(process.memory_info().rss for process in family))

    run(setup, "empty", 200, sample)
    return max(totals) / 1e6


EMPTY, REPORTING, FIRST = "Empty trials a second", "Reports a second", "Seconds to the first trial"
ROWS: dict[str, tuple[Callable[[Setup], float], list[Setup]]] = {
    EMPTY: (trials_a_second("empty"), [*SETUPS]),
    "The same, importing numpy": (trials_a_second("empty_with_numpy"), [FRESH, REUSE]),
    "The same, importing scikit-learn": (trials_a_second("empty_with_sklearn"), [FRESH, REUSE]),
    REPORTING: (reports_a_second, [*SETUPS]),
    FIRST: (seconds_to_first_trial, [*SETUPS]),
    "Memory of all processes (RSS), MB": (peak_megabytes, [*SETUPS]),
}
RATIOS = [
    (EMPTY, FRESH, SQLITE),
    (EMPTY, FRESH, JOURNAL),
    (EMPTY, REUSE, JOURNAL),
    (REPORTING, FRESH, JOURNAL),
    (FIRST, FRESH, SQLITE),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
    rounds = parser.parse_args().rounds

    for setup in SETUPS:
        seconds_to_first_trial(setup)  # Unmeasured: it compiles and caches what is imported.
    samples = defaultdict(list)
    for turn in range(1, rounds + 1):
        for row, (measure, setups) in ROWS.items():
            print(f"round {turn} of {rounds}: {row}", file=sys.stderr)
            for setup in setups:
                samples[row, setup].append(measure(setup))
    medians = {key: statistics.median(values) for key, values in samples.items()}

    python, optuna = platform.python_version(), version("optuna")
    print(f"Python {python}, Optuna {optuna}, {os.cpu_count()} cores; medians of {rounds}.\n")
    print(f"| | {' | '.join(SETUPS.values())} |\n|---|{'--:|' * len(SETUPS)}")
    for row in ROWS:
        print(f"| {row} | {' | '.join(_cell(medians.get((row, s))) for s in SETUPS)} |")
    print("\n| Ratio | |\n|---|--:|")
    for row, ours, theirs in RATIOS:
        ratio = medians[row, ours] / medians[row, theirs]
        print(f"| {row}: {SETUPS[ours]} ÷ {SETUPS[theirs]} | {ratio:.2f} |")


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


if __name__ == "__main__":
    main()
