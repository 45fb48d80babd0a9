"""Measures how honest a confirmed score is, and at what noise confirming pays for its compute.

Give it the folder with raw_curves.py. It runs the real engine in the simulator.

Each config of an RL task has ten recorded runs, and they are treated as all the runs that it could
have. A trial draws one of the ten by its seed, and the truth is their mean. So a fresh run may draw
the run that the search saw, as often as any other. Draws are independent between configs, since the
table gives nearby configs the same ten runs.
"""

import argparse
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from seeded_runs import positive, print_table
from workloads.functions import Config, tunery_space
from workloads.tasks import Task, tasks_in

import tunery as tn
from tunery.analysis.confirmation import Confirmation

TRIALS = 30
BUDGETS = (30, 60, 150)
NOISES = (0.03, 0.1, 0.3, 1.0)
"""The standard deviation of a run, as a share of that of the true values over the space."""
DIMENSIONS = 3
SPREAD = math.sqrt(DIMENSIONS * 0.01889)
"""The standard deviation of `bowl` over its space."""

Table = Sequence[Sequence[float]]


class Result(NamedTuple):
    """What one confirmed sweep claimed, beside the truth. Errors are in the task's unit."""

    unconfirmed_error: float
    errors: dict[str, float]
    """The error of each estimator. A negative one is too good."""
    is_covered: bool
    claims: int
    wrong_claims: int


def plain_mean(table: Table) -> float:
    return fmean(table[0])


def cross_validated(table: Table) -> float:
    """Pick the winner without one seed, score it on that seed, and average over the seeds."""
    seeds = range(len(table[0]))
    return fmean(min(table, key=lambda row: sum(row) - row[seed])[seed] for seed in seeds)


def bootstrapped(table: Table) -> float:
    """Subtract from the mean how much too good the winner of a resample usually looks."""
    rng, biases = random.Random(0), []
    for _ in range(50):
        seeds = rng.choices(range(len(table[0])), k=len(table[0]))
        resampled, mean = min((fmean(row[s] for s in seeds), fmean(row)) for row in table)
        biases.append(resampled - mean)
    return fmean(table[0]) - fmean(biases)


OTHER_ESTIMATORS: dict[str, Callable[[Table], float]] = {
    "plain mean": plain_mean,
    "cross-validated": cross_validated,
    "bootstrap": bootstrapped,
}


def confirm_once(task: Task, seed: int, options: dict[str, Any]) -> Result:
    def curve(config: Config, trial_seed: int) -> Iterator[tuple[float, dict[str, float]]]:
        draw = random.Random(f"{trial_seed} {sorted(config.items())}").randrange(2**31)
        return ((seconds, {"loss": loss}) for seconds, loss in task.curve(config, draw))

    settings = {"minimize": "loss", "max_steps": task.steps, "trials": TRIALS, "seed": seed}
    sweep = tn.simulate(curve, tunery_space(task.axes), confirm=True, **settings, **options)
    found = sweep.confirmation
    unit, truth = task.median - task.best, task.truth(found.winner.config)
    # The trial that would have been the best without confirming gets the first fresh run.
    lucky = min(found.finalists, key=lambda finalist: finalist.runs[0])
    estimates = {name: estimate(_table(found)) for name, estimate in OTHER_ESTIMATORS.items()}
    beaten = [rival for rival in found.rivals if rival.is_beaten]
    return Result(
        unconfirmed_error=((lucky.search_score or 0) - task.truth(lucky.config)) / unit,
        errors={k: (v - truth) / unit for k, v in {"Tunery": found.score, **estimates}.items()},
        is_covered=bool(found.interval and found.interval[0] <= truth <= found.interval[1]),
        claims=len(beaten),
        wrong_claims=sum(task.truth(rival.config) <= truth for rival in beaten),
    )


def _table(found: Confirmation) -> Table:
    worst = max(score for each in found.finalists for score in each.scores if score is not None)
    return [[worst if s is None else s for s in each.scores] for each in found.finalists]


def with_error(values: Sequence[float]) -> str:
    return f"{fmean(values):+.3f} ± {stdev(values) / math.sqrt(len(values)):.3f}"


def print_honesty(title: str, tasks: Sequence[Task], seeds: int, options: dict[str, Any]) -> None:
    by_task = {
        task.name: [confirm_once(task, seed, options) for seed in range(seeds)] for task in tasks
    }
    everything = [result for results in by_task.values() for result in results]
    rows = [
        [
            name,
            with_error([result.unconfirmed_error for result in results]),
            with_error([result.errors["Tunery"] for result in results]),
            f"{fmean(result.is_covered for result in results):.1%}",
            f"{sum(r.wrong_claims for r in results)} of {sum(r.claims for r in results)}",
            f"{fmean(result.wrong_claims > 0 for result in results):.1%}",
        ]
        for name, results in (by_task | {"all": everything}).items()
    ]
    header = ["task", "unconfirmed bias", "confirmed bias", "coverage", "wrong claims", "in sweeps"]
    print_table(f"{title}, {seeds} sweeps for each task", header, rows)
    errors = {name: [r.errors[name] for r in everything] for name in everything[0].errors}
    rows = [
        [name, with_error(values), f"{math.sqrt(fmean(value**2 for value in values)):.3f}"]
        for name, values in errors.items()
    ]
    print_table("Estimators on those sweeps", ["estimator", "bias", "root mean square"], rows)


def bowl(config: Config) -> float:
    return sum((value - 0.3) ** 2 for value in config.values())


def regret_in_bowl(noise: float, budget: int, seed: int, confirm: bool) -> float:
    def curve(config: Config, trial_seed: int) -> list[tuple[float, dict[str, float]]]:
        error = random.Random(f"{trial_seed} {config}").gauss(0, noise * SPREAD)
        return [(1, {"loss": bowl(config) + error})]

    space = {f"x{axis}": tn.Float(0, 1) for axis in range(DIMENSIONS)}
    options = {"minimize": "loss", "budget": {"trainings": budget}, "search": "tpe"}
    best = tn.simulate(curve, space, seed=seed, confirm=confirm, **options).best
    return bowl(best.config) / SPREAD


def regret_in_task(task: Task, budget: int, seed: int, confirm: bool) -> float:
    def curve(config: Config, trial_seed: int) -> list[tuple[float, dict[str, float]]]:
        draw = random.Random(f"{trial_seed} {sorted(config.items())}").randrange(2**31)
        return [(1, {"loss": task.curve(config, draw)[-1][1]})]

    options = {"minimize": "loss", "budget": {"trainings": budget}, "search": "sobol"}
    best = tn.simulate(curve, tunery_space(task.axes), seed=seed, confirm=confirm, **options).best
    return task.regret(best.config)


def print_payoff(title: str, cases: dict[str, Callable[..., float]], seeds: int) -> None:
    """Print the regret of searching with all of a budget, and its change if 15 runs confirm."""
    rows = []
    for name, regret in cases.items():
        row = [name]
        for budget in BUDGETS:
            pairs = [
                [regret(budget, s, confirm) for confirm in (False, True)] for s in range(seeds)
            ]
            changes = [confirmed - searched for searched, confirmed in pairs]
            row.append(f"{fmean(pair[0] for pair in pairs):.3f}, {with_error(changes)}")
        rows.append(row)
    header = ["", *(f"{budget} trainings" for budget in BUDGETS)]
    print_table(f"{title}: regret without confirming, and its change with", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder with raw_curves.py")
    parser.add_argument("--seeds", type=positive, default=400, help="sweeps with Sobol points")
    parser.add_argument(
        "--default-seeds", type=positive, default=30, help="with the default search"
    )
    parser.add_argument("--payoff-seeds", type=positive, default=40, help="for each payoff")
    parts = ("sobol", "default", "bowl", "tasks")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    tasks = [task for task in tasks_in(arguments.folder) if task.family == "RL"]
    if "sobol" in arguments.parts:
        options = {"search": "sobol", "scheduler": "fifo"}
        print_honesty("Sobol points, trained in full", tasks, arguments.seeds, options)
    if "default" in arguments.parts:
        print_honesty("The default search", tasks, arguments.default_seeds, {})
    if "bowl" in arguments.parts:
        bowls = {f"noise {noise}": partial(regret_in_bowl, noise) for noise in NOISES}
        print_payoff("TPE on a noisy bowl", bowls, arguments.payoff_seeds)
    if "tasks" in arguments.parts:
        cases = {task.name: partial(regret_in_task, task) for task in tasks}
        print_payoff("Sobol points on the RL tasks", cases, arguments.payoff_seeds)


if __name__ == "__main__":
    main()
