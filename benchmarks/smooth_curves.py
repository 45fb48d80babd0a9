"""How soon each tuner finds a good model, on smooth learning curves in virtual time.

Give it the folder with curves.py. Four workers share the time of 30 mean trainings of 50 steps.
Regret is the best loss reported so far, scaled to 0 at the task's best and 1 at its median, and
capped at 1.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from seeded_runs import (
    Estimate,
    Method,
    Runs,
    collect,
    estimate,
    listed_tasks,
    make_parser,
    mean_of,
    print_table,
    print_versions,
    seeds_of,
    select,
)
from workloads.functions import tunery_space
from workloads.peers import Optuna
from workloads.tasks import SmoothTask, Task

import tunery as tn

WORKERS, TRAININGS, POINTS = 4, 30, 1000
SHARES = np.arange(1, POINTS + 1) / POINTS
MARKS = [POINTS // 4 - 1, POINTS // 2 - 1, POINTS - 1]
MISLEADING = "lcbench/168330"

Gains = list[tuple[float, float]]
"""Each time that the regret fell, as a share of the budget, and what it fell to."""


def timeout_of(task: Task) -> float:
    return TRAININGS * task.mean_seconds / WORKERS


def gains(reports: Iterable[tuple[float, float]], task: Task) -> Gains:
    found, timeout = [(0.0, 1.0)], timeout_of(task)
    for time, loss in sorted(reports):
        regret = (loss - task.best) / (task.median - task.best)
        if time <= timeout and regret < found[-1][1]:
            found.append((time / timeout, regret))
    return found


def run_tunery(task: Task, seed: int, restart_steps: int = 0, **options: Any) -> Gains:
    sweep = tn.simulate(
        lambda config: [(seconds, {"loss": loss}) for seconds, loss in task.curve(config)],
        tunery_space(task.axes),
        minimize="loss",
        max_steps=task.steps,
        workers=WORKERS,
        timeout=timeout_of(task),
        restart_seconds=restart_steps * task.mean_seconds / task.steps,
        seed=seed,
        **options,
    )
    rows = (row for trial in sweep.trials for row in trial.history)
    return gains(((row["time"], row["metrics"]["loss"]) for row in rows), task)


def run_optuna(task: Task, seed: int, **settings: Any) -> Gains:
    steps = Optuna(task.axes, seed, **settings).play(task, seed, WORKERS, timeout_of(task))
    return gains(((now, training.score) for now, training in steps), task)


def make_methods() -> dict[str, Method]:
    def tunery(name: str, label: str, **options: Any) -> Method:
        return Method(name, label, run_tunery, options)

    def optuna(name: str, label: str, pruner: str, **pruning: Any) -> Method:
        settings = {"pruner": pruner, **pruning}
        return Method(f"optuna-{name}", f"Optuna TPE, {label}", run_optuna, settings, "optuna")

    pausing = {"name": "asha", "promote": True}
    methods = [
        tunery("auto", "Tunery"),
        tunery("auto-no-checkpoints", "Tunery, no checkpoints", checkpoints=False),
        tunery("auto-restart", "Tunery, a restart costs a step", restart_steps=1),
        tunery("random", "Random search", search="random", scheduler="fifo"),
        tunery("asha", "Random search, ASHA", search="random", scheduler="asha"),
        tunery("asha-pausing", "Random search, pausing ASHA", search="random", scheduler=pausing),
        optuna("none", "no pruner", "Nop"),
        optuna("median", "median pruner", "Median"),
        # Left to find these limits by themselves, they prune nothing until a trial has completed.
        optuna("halving", "successive halving", "SuccessiveHalving", min_resource=1),
        optuna("hyperband", "HyperBand", "Hyperband", max_resource=SmoothTask.steps),
        optuna("percentile", "25th percentile", "Percentile", percentile=25),
    ]
    return {method.name: method for method in methods}


def mean_curve(runs: Runs, tasks: Sequence[str]) -> Estimate:
    def sampled(run: Gains) -> np.ndarray:
        shares, regrets = np.transpose(run)
        return regrets[np.searchsorted(shares, SHARES, side="right") - 1]

    return mean_of(estimate(map(sampled, runs[task].values())) for task in tasks)


def speed_up(curve: Estimate, rival: Estimate) -> str:
    """Return the budget over the time at which the mean reaches the rival's final regret."""
    reached = SHARES[curve.mean <= rival.mean[-1]]
    return f"{1 / reached[0]:.1f}" if len(reached) else "not reached"


def print_group(
    title: str, tasks: Sequence[str], results: Mapping[str, Runs], methods: Mapping[str, Method]
) -> None:
    curves = {name: mean_curve(runs, tasks) for name, runs in results.items()}
    optuna = [name for name in curves if methods[name].peer]
    rivals = sorted(optuna, key=lambda name: curves[name].mean[-1])[:1]
    header = ["Method", "Seeds", "25% of the budget", "50%", "100%"]
    header += [f"Speed-up over {methods[rival].label}" for rival in rivals]
    rows = [
        [methods[name].label, str(len(seeds_of(results[name]))), *map(curve.cell, MARKS)]
        + ["" if name == rival else speed_up(curve, curves[rival]) for rival in rivals]
        for name, curve in curves.items()
    ]
    print_table(f"Regret ± standard error: {title}", header, rows)


def main() -> None:
    methods = make_methods()
    parser = make_parser(__doc__, list(methods), seeds=10)
    parser.add_argument("--per-task", action="store_true", help="add a table for each task")
    arguments = parser.parse_args()
    tasks = select([task for task in listed_tasks(arguments) if task.kind == "smooth"], arguments)
    chosen = [methods[name] for name in dict.fromkeys(arguments.methods)]
    collected = zip(chosen, collect("smooth-curves", chosen, tasks, arguments), strict=True)
    results = {method.name: runs for method, runs in collected if runs}

    usual = [task.name for task in tasks if task.name != MISLEADING]
    groups = {f"mean of {len(usual)} tasks": usual} if usual else {}
    if len(usual) < len(tasks):
        groups[f"{MISLEADING}, where early ranks mislead"] = [MISLEADING]
    if arguments.per_task:
        groups |= {name: [name] for name in usual}
    for title, group in groups.items():
        print_group(title, group, results, methods)
    print_versions(chosen, arguments)


if __name__ == "__main__":
    main()
