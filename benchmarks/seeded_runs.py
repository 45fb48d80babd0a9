"""What the benchmarks of quality share: running methods over tasks and seeds, and averaging.

Quality doesn't depend on the machine's load, so every result is cached. A peer's is used again
while its version is the same, and Tunery's while its source is.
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
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  Its threads can be limited only once it is loaded.
from threadpoolctl import threadpool_limits
from workloads.tasks import Task, tasks_in

CACHE = Path(__file__).resolve().parent.parent / ".benchmark-cache"

Runs = dict[str, dict[int, Any]]
"""A method's results, by task and seed. Every task has the same seeds."""


class Subject(Protocol):
    """A task or a test function."""

    name: str
    family: str
    identity: object


S = TypeVar("S", bound=Subject)


@dataclass(frozen=True)
class Method:
    name: str
    label: str
    run: Callable[..., Any]
    """Called with a task, a seed and `settings`. It returns JSON."""
    settings: dict[str, Any] = field(default_factory=dict)
    peer: str | None = None
    """The package whose version decides the results. For Tunery's methods its source does."""

    def release(self) -> str:
        if self.peer is None:
            return f"source {_source_hash()}"
        try:
            return f"{self.peer} {version(self.peer)}"
        except PackageNotFoundError:
            sys.exit(f"{self.label} needs {self.peer}. Run `make bench-search`, or set --methods.")


class Job(NamedTuple):
    index: int
    """Which of the methods it is of."""
    method: Method
    task: Subject
    seed: int
    file: Path
    is_cached: bool


class Estimate(NamedTuple):
    mean: np.ndarray
    error: np.ndarray

    def cell(self, index: int, form: str = ".3f") -> str:
        mean, error = format(self.mean[index], form), format(self.error[index], form.lstrip("+"))
        return mean if error == "nan" else f"{mean} ± {error}"


def make_parser(about: str, names: Sequence[str], seeds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    add, methods = parser.add_argument, {"nargs": "+", "choices": names, "metavar": "M"}
    add("data", nargs="+", type=_data_folder, help="folders of tasks: see workloads/tasks.py")
    add("--methods", **methods, default=names, help=", ".join(names))
    add("--tasks", nargs="+", metavar="T", help="only these tasks or families")
    add("--seeds", type=positive, default=seeds, help="how many seeds (%(default)s)")
    add("--first-seed", type=int, default=0)
    add("--processes", type=positive, default=1)
    add("--cache", type=Path, default=CACHE, help="where the results are kept")
    add("--cached", action="store_true", help="run nothing, and show the seeds that are cached")
    add("--cached-peers", action="store_true", help="the same, but do run Tunery's methods")
    add("--reuse", **methods, default=[], help="accept these methods' results from older source")
    add("--fresh", action="store_true", help="run Tunery's methods even if they are cached")
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text}")
    return int(text)


def listed_tasks(arguments: argparse.Namespace) -> list[Task]:
    return [task for folder in dict.fromkeys(arguments.data) for task in tasks_in(folder)]


def select(tasks: Sequence[S], arguments: argparse.Namespace) -> list[S]:
    """Return the tasks that --tasks names, or all of them."""
    if not tasks:
        sys.exit("These folders have no task for this benchmark. See --help for what it takes.")
    known = dict.fromkeys(name for task in tasks for name in (task.name, task.family) if name)
    wanted = arguments.tasks or known
    for name in wanted:
        if name not in known:
            sys.exit(f"There is no task or family {name!r}. Choose from: {', '.join(known)}.")
    return [task for task in tasks if task.name in wanted or task.family in wanted]


def collect(
    benchmark: str,
    methods: Sequence[Method],
    tasks: Sequence[Subject],
    arguments: argparse.Namespace,
) -> list[Runs]:
    """Return each method's results. They are empty if it may not run and nothing is cached."""
    seeds, jobs = range(arguments.first_seed, arguments.first_seed + arguments.seeds), []
    folders = [_folders(arguments.cache / benchmark, method, arguments) for method in methods]
    for seed, (index, method) in product(seeds, enumerate(methods)):
        own, usable = folders[index]
        planned = []
        for task in tasks:
            key = hashlib.sha256(repr((method.settings, task.identity)).encode()).hexdigest()
            name = f"{key[:16]}-{seed}.json"
            found = next((each / name for each in usable if (each / name).exists()), None)
            planned.append(Job(index, method, task, seed, found or own / name, found is not None))
        may_run = not (arguments.cached or (arguments.cached_peers and method.peer))
        if may_run or all(job.is_cached for job in planned):
            jobs += planned
    _perform_all([job for job in jobs if not job.is_cached], arguments.processes)
    results: list[Runs] = [{} for _ in methods]
    for job in jobs:
        by_seed = results[job.index].setdefault(job.task.name, {})
        by_seed[job.seed] = json.loads(job.file.read_text())
    return results


def estimate(by_seed: Iterable[Sequence[float]]) -> Estimate:
    """Return the mean of one task's results, and its standard error."""
    values = np.array(list(by_seed), dtype=float)
    if len(values) == 1:
        return Estimate(values[0], np.full_like(values[0], np.nan))
    return Estimate(values.mean(axis=0), values.std(axis=0, ddof=1) / np.sqrt(len(values)))


def mean_of(estimates: Iterable[Estimate]) -> Estimate:
    """Return the mean over tasks or families. They are fixed, so the error is that of the seeds."""
    means, errors = zip(*estimates, strict=True)
    return Estimate(np.mean(means, axis=0), np.linalg.norm(errors, axis=0) / len(errors))


def seeds_of(runs: Mapping[str, Mapping[int, object]]) -> list[int]:
    return list(next(iter(runs.values()), ()))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def print_versions(methods: Sequence[Method], arguments: argparse.Namespace) -> None:
    print(f"\nRun with {', '.join(dict.fromkeys(method.release() for method in methods))}.")
    if arguments.reuse:
        print(f"The results of {', '.join(arguments.reuse)} may be from older source.")


def _folders(root: Path, method: Method, arguments: argparse.Namespace) -> tuple[Path, list[Path]]:
    """Return where the method's new results go, and where to look for old ones."""
    own = root / method.name / method.release().replace(" ", "-")
    if method.name in arguments.reuse:
        return own, [own, *sorted(own.parent.glob("*"), key=os.path.getmtime, reverse=True)]
    return own, [] if arguments.fresh and not method.peer else [own]


@cache
def _source_hash() -> str:
    package = Path(find_spec("tunery").origin).parent
    source = b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))
    return hashlib.sha256(source).hexdigest()[:12]


def _perform_all(jobs: Sequence[Job], processes: int) -> None:
    def times() -> Iterator[float]:
        if processes == 1:
            yield from map(_perform, jobs)
        else:
            with ProcessPoolExecutor(processes) as pool:
                yield from pool.map(_perform, jobs)

    spent = times()
    for seed, of_seed in groupby(jobs, key=lambda job: job.seed):
        by_method: dict[str, float] = {}
        for job in of_seed:
            by_method[job.method.name] = by_method.get(job.method.name, 0) + next(spent)
        listed = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in by_method.items())
        print(f"Seed {seed}: {listed}", file=sys.stderr, flush=True)


def _perform(job: Job) -> float:
    """Run a job, cache its result, and return the processor time that it took."""
    # Tasks that share a space would otherwise share their luck, and the errors assume they don't.
    seed = zlib.crc32(f"{job.task.name} {job.seed}".encode()) % 2**31
    began = time.process_time()
    try:
        with threadpool_limits(1):
            result = job.method.run(job.task, seed, **job.method.settings)
    except Exception as error:
        error.add_note(f"In {job.method.name} {job.method.settings}, on {job.task.name}.")
        error.add_note(f"To repeat it, give --first-seed {job.seed} --seeds 1.")
        raise
    job.file.parent.mkdir(parents=True, exist_ok=True)
    draft = job.file.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(result))
    draft.replace(job.file)
    return time.process_time() - began


def _data_folder(text: str) -> Path:
    if not Path(text, "tasks.json").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no tasks.json")
    return Path(text).resolve()
