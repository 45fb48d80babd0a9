"""What the benchmarks of quality share: running methods over tasks and seeds, and averaging.

Quality doesn't depend on the machine's load, so a peer's result is kept and used again.
"""

import argparse
import hashlib
import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg  # noqa: F401  Its threads can be limited only once it is loaded.
from threadpoolctl import threadpool_limits

CACHE = Path(__file__).resolve().parent.parent / ".benchmark-cache"

Results = dict[str, dict[str, list[Any]]]
"""By method and task, one for each seed."""


@dataclass(frozen=True)
class Method:
    label: str
    run: Callable[..., Any]
    """Called with the data folder, a task's name, a seed and `settings`. It returns JSON."""
    settings: dict[str, Any] = field(default_factory=dict)
    packages: tuple[str, ...] = ()
    """A peer's. Tunery's own methods have none, and are never cached."""

    def versions(self) -> str:
        try:
            return ", ".join(f"{package} {version(package)}" for package in self.packages)
        except PackageNotFoundError as error:
            sys.exit(f"{self.label} needs {error.name}. Run `make bench-search`, or set --methods.")


class Job(NamedTuple):
    name: str
    method: Method
    data: Path
    task: str
    seed: int
    file: Path | None


class Estimate(NamedTuple):
    mean: np.ndarray
    error: np.ndarray

    def cells(self, indices: Iterable[int]) -> list[str]:
        return [f"{self.mean[i]:.3f} ± {self.error[i]:.3f}".removesuffix(" ± nan") for i in indices]


def make_parser(about: str, names: Sequence[str], usual: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    add = parser.add_argument
    add("data", type=_data_folder, help="the folder that holds curves.py and tasks.json")
    add("--methods", nargs="+", choices=names, default=usual, metavar="M", help=", ".join(names))
    add("--seeds", type=_positive, default=10)
    add("--processes", type=_positive, default=1)
    add("--cached-peers", action="store_true", help="run no peer; show the seeds that are cached")
    add("--cache", type=Path, default=CACHE, help="where the peers' results are kept")
    return parser


def collect(
    benchmark: str,
    methods: Mapping[str, Method],
    tasks: Mapping[str, object],
    arguments: argparse.Namespace,
) -> Results:
    """`tasks` gives each name a value that changes when the task does."""
    jobs = []
    for seed in range(arguments.seeds):
        for name in dict.fromkeys(arguments.methods):
            method = methods[name]
            for task, identity in tasks.items():
                key = repr((method.versions(), method.settings, task, identity)).encode()
                file = f"{hashlib.sha256(key).hexdigest()[:16]}-{seed}.json"
                path = arguments.cache / benchmark / name / file if method.packages else None
                jobs.append(Job(name, method, arguments.data, task, seed, path))
    if arguments.cached_peers:
        lacking = {(job.name, job.seed) for job in jobs if job.file and not job.file.exists()}
        jobs = [job for job in jobs if (job.name, job.seed) not in lacking]
    results: Results = {}
    for job, result in zip(jobs, _perform_all(jobs, arguments.processes), strict=True):
        results.setdefault(job.name, {}).setdefault(job.task, []).append(result)
    return results


def estimate(by_task: Iterable[Sequence[Sequence[float]]]) -> Estimate:
    """The mean over tasks and seeds. The tasks are fixed, so the error is that of the seeds."""
    values = np.array(list(by_task), dtype=float)
    tasks, seeds, points = values.shape
    variance = values.var(axis=1, ddof=1).sum(axis=0) if seeds > 1 else np.full(points, np.nan)
    return Estimate(values.mean(axis=(0, 1)), np.sqrt(variance / seeds) / tasks)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def print_versions(methods: Iterable[Method]) -> None:
    peers = dict.fromkeys(method.versions() for method in methods if method.packages)
    print("\nRun with " + ", ".join([f"tunery {version('tunery')}", *peers]) + ".")


def count_seeds(by_task: Mapping[str, Sequence[object]]) -> int:
    return len(next(iter(by_task.values())))


def _perform_all(jobs: Sequence[Job], processes: int) -> Iterator[Any]:
    if processes == 1:
        yield from map(_perform, jobs)
    else:
        with ProcessPoolExecutor(processes) as pool:
            yield from pool.map(_perform, jobs)


def _perform(job: Job) -> Any:
    if job.file and job.file.exists():
        return json.loads(job.file.read_text())
    # Tasks that share a space would otherwise share their luck, and the errors assume they don't.
    seed = zlib.crc32(f"{job.task} {job.seed}".encode()) % 2**31
    began = time.process_time()
    with threadpool_limits(1):
        result = job.method.run(job.data, job.task, seed, **job.method.settings)
    spent = time.process_time() - began
    print(f"{job.name}, {job.task}, seed {job.seed}: {spent:.1f} s", file=sys.stderr, flush=True)
    if job.file:
        job.file.parent.mkdir(parents=True, exist_ok=True)
        draft = job.file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(result))
        draft.replace(job.file)
    return result


def _data_folder(text: str) -> Path:
    for name in ("curves.py", "tasks.json"):
        if not Path(text, name).is_file():
            raise argparse.ArgumentTypeError(f"{text} has no {name}")
    return Path(text).resolve()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text}")
    return int(text)
