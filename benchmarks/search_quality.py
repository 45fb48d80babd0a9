"""How good a config each tuner returns, on raw learning curves in virtual time.

Give it the folder with raw_curves.py, the one that make_tables.py wrote, or both. Regret is what
the returned config is worth when trained in full, scaled to 0 at the task's best and 1 at its
median, and capped at 1. It is averaged over seeds, then tasks, then families.
"""

import json
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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
    positive,
    print_table,
    print_versions,
    seeds_of,
    select,
)
from workloads.functions import Config, tunery_space
from workloads.peers import Optuna, Training
from workloads.tasks import FINAL_FAMILIES, Task

import tunery as tn

BUDGETS, TRIALS = (5, 10, 30), 25
REGRET, SPENT, UNFINISHED = range(3)
"""The places of an `Outcome`'s fields."""
CONDITIONS = {
    "": ("`budget`", {"limit": "budget"}),
    "-timeout": ("`timeout`", {"limit": "timeout"}),
    "-workers": ("`budget`, 4 workers", {"limit": "budget", "workers": 4}),
    "-no-checkpoints": ("`budget`, no checkpoints", {"limit": "budget", "checkpoints": False}),
    "-trials": (f"`trials: {TRIALS}`", {"trials": TRIALS}),
}
PRUNERS = {
    "none": ("no pruner", "Nop"),
    "median": ("median pruner", "Median"),
    "hyperband": ("HyperBand", "Hyperband"),
}


class Outcome(NamedTuple):
    regret: float
    spent: float
    """The compute that it took, in mean trainings by seconds."""
    is_unfinished: bool
    """Whether the trial that it returned had not completed."""


def run_tunery(
    task: Task, seed: int, limit: str | None = None, trainings: int = 0, **options: Any
) -> Outcome:
    curves: dict[str, list[tuple[float, dict[str, float]]]] = {}

    def curve(config: Config) -> list[tuple[float, dict[str, float]]]:
        # A trial is known here only by its config, so its seed comes from that. The seed then
        # holds for every attempt, and two methods that try the same config share their luck.
        key = json.dumps(config, sort_keys=True)
        if key not in curves:
            steps = task.curve(config, random.Random(f"{seed} {key}").getrandbits(31))
            curves[key] = [(seconds, {"loss": loss}) for seconds, loss in steps]
        return curves[key]

    if limit == "budget":
        options["budget"] = {"trainings": trainings}
    elif limit == "timeout":
        options["timeout"] = trainings * task.mean_seconds
    sweep = tn.simulate(
        curve,
        tunery_space(task.axes),
        minimize="loss",
        max_steps=task.steps,
        score=task.score,
        seed=seed,
        **options,
    )
    best = sweep.best
    seconds = sum(step[0] for trial in sweep.trials for step in curve(trial.config)[: trial.step])
    is_unfinished = best is None or best.status != "completed"
    return Outcome(task.regret(best and best.config), seconds / task.mean_seconds, is_unfinished)


def run_optuna(task: Task, seed: int, trainings: int, sampler: str, pruner: str) -> list[Outcome]:
    """Return the outcome after 1, 2, ... trainings. Optuna doesn't plan, so one run gives all."""
    # Left to find this limit by itself, HyperBand prunes nothing until a trial has completed.
    pruning = {"max_resource": task.steps} if pruner == "Hyperband" else {}
    optuna = Optuna(task.axes, seed, sampler, pruner, **pruning)
    limits = np.arange(1, trainings + 1) * task.mean_seconds
    seen: dict[int, Training] = {}
    outcomes: list[Outcome] = []
    spent = 0.0

    def judge() -> Outcome:
        best = best_of(seen.values())
        is_unfinished = best is None or not best.is_completed
        return Outcome(task.regret(best and best.config), spent / task.mean_seconds, is_unfinished)

    for now, training in optuna.play(task, seed, workers=1, timeout=limits[-1]):
        while now > limits[len(outcomes)]:
            outcomes.append(judge())
        seen[training.trial.number], spent = replace(training), now
    return outcomes + [judge()] * (trainings - len(outcomes))


def best_of(trainings: Iterable[Training]) -> Training | None:
    """Return Optuna's `best_trial`, or if none completed the best of those that went furthest."""
    return min(
        (training for training in trainings if math.isfinite(training.score)),
        key=lambda each: (-math.inf if each.is_completed else -each.step, each.score),
        default=None,
    )


def make_methods() -> dict[str, Method]:
    methods = []
    for suffix, (label, settings) in CONDITIONS.items():
        fifo = settings | {"scheduler": "fifo"}
        methods.append(Method(f"auto{suffix}", f"Tunery, {label}", run_tunery, settings))
        methods.append(Method(f"fifo{suffix}", f"`fifo`, {label}", run_tunery, fifo))
    asha = {"limit": "timeout", "search": "random", "scheduler": "asha"}
    # A named scheduler keeps its published rule, so this is cached as a peer is.
    methods.append(Method("asha", "Random search, ASHA", run_tunery, asha, peer="tunery"))
    for sampler in ("TPE", "GP"):
        for name, (label, pruner) in PRUNERS.items():
            names = f"{sampler.lower()}-{name}", f"Optuna {sampler}, {label}"
            settings = {"sampler": sampler, "pruner": pruner}
            methods.append(Method(*names, run_optuna, settings, peer="optuna"))
    return {method.name: method for method in methods}


def run_length(method: Method, budget: int) -> int:
    """Return the trainings of the run that gives the method's outcome at this budget."""
    if method.run is not run_optuna:
        return budget
    # Optuna's GP is slow once it begins, after ten trials. Small budgets have a run of their own,
    # so that they can have more seeds.
    return 10 if method.settings["sampler"] == "GP" and budget <= 10 else max(*BUDGETS, budget)


def expand(method: Method, budgets: Sequence[int]) -> list[Method]:
    """Return the method with each number of trainings that it must be run for."""
    if "trials" in method.settings:
        return [method]
    sizes = sorted({run_length(method, budget) for budget in budgets})
    return [replace(method, settings=method.settings | {"trainings": size}) for size in sizes]


def by_limit(
    results: Iterable[tuple[Method, Runs]], budgets: Sequence[int]
) -> dict[str, dict[str, Runs]]:
    """Return the outcomes by the sweeps' limit, in words, and by method."""
    tables: dict[str, dict[str, Runs]] = {f"{size} trainings": {} for size in budgets}
    for method, runs in results:
        if method.run is run_optuna:
            length = method.settings["trainings"]
            for size in (each for each in budgets if run_length(method, each) == length):
                tables[f"{size} trainings"][method.name] = {
                    task: {seed: outcomes[size - 1] for seed, outcomes in by_seed.items()}
                    for task, by_seed in runs.items()
                }
        elif size := method.settings.get("trainings"):
            tables[f"{size} trainings"][method.name] = runs
        else:
            tables.setdefault(f"{TRIALS} trials", {})[method.name] = runs
    return {limit: table for limit, table in tables.items() if table}


def differences_from_fifo(table: Mapping[str, Runs]) -> dict[str, Runs]:
    """Return each method's outcomes less those of `fifo` under the same limit and seeds."""
    differences = {}
    for name, runs in table.items():
        baseline = name.replace("auto", "fifo") if name.startswith("auto") else "fifo-timeout"
        fifo = table.get(baseline, {})
        seeds = sorted(set(seeds_of(runs)) & set(seeds_of(fifo)))
        if seeds and not name.startswith("fifo"):
            differences[name] = {
                task: {seed: np.subtract(runs[task][seed], fifo[task][seed]) for seed in seeds}
                for task in runs
            }
    return differences


def by_family(runs: Runs, families: Mapping[str, Sequence[str]]) -> list[Estimate]:
    """Return each family's estimate, and then their mean."""
    each = [mean_of(estimate(runs[task].values()) for task in tasks) for tasks in families.values()]
    return [*each, mean_of(each)]


def print_tables(
    where: str,
    table: Mapping[str, Runs],
    families: Mapping[str, Sequence[str]],
    methods: Mapping[str, Method],
) -> None:
    def rows(chosen: Mapping[str, Runs], field: int, form: str) -> list[list[str]]:
        return [
            [methods[name].label, str(len(seeds_of(runs)))]
            + [each.cell(field, form) for each in by_family(runs, families)]
            for name, runs in chosen.items()
        ]

    header = ["Method", "Seeds", *families, "Mean"]
    regrets = rows(table, REGRET, ".3f")
    for row, runs in zip(regrets, table.values(), strict=True):
        mean = by_family(runs, families)[-1].mean
        row += [f"{mean[SPENT]:.1f}", f"{mean[UNFINISHED]:.0%}"]
    extras = ["Trainings spent", "Returned an unfinished trial"]
    print_table(f"Regret ± standard error: {where}", header + extras, regrets)
    if differences := differences_from_fifo(table):
        title = f"Regret less that of `fifo` under the same limit, paired by seed: {where}"
        print_table(title, header, rows(differences, REGRET, "+.3f"))
    if spenders := {n: table[n] for n in table if n.removesuffix("-trials") in ("auto", "fifo")}:
        title = f"Compute spent, in mean trainings by seconds: {where}"
        print_table(title, header, rows(spenders, SPENT, ".1f"))


def main() -> None:
    methods = make_methods()
    parser = make_parser(__doc__, list(methods), seeds=30)
    add = parser.add_argument
    add("--budgets", nargs="+", type=positive, default=BUDGETS, help="in mean trainings")
    add("--per-task", action="store_true", help="give each task a column, and the same weight")
    arguments = parser.parse_args()
    budgets = sorted(set(arguments.budgets))
    listed = [task for task in listed_tasks(arguments) if task.kind != "smooth"]
    tasks = select([task for task in listed if task.family not in FINAL_FAMILIES], arguments)
    names = dict.fromkeys(arguments.methods)
    chosen = [sized for name in names for sized in expand(methods[name], budgets)]
    results = zip(chosen, collect("search-quality", chosen, tasks, arguments), strict=True)
    tables = by_limit(((method, runs) for method, runs in results if runs), budgets)

    for kind, title in {"raw": "public curves", "own": "our own tables"}.items():
        families: dict[str, list[str]] = {}
        for task in tasks:
            if task.kind == kind:
                column = task.name if arguments.per_task else task.family
                families.setdefault(column, []).append(task.name)
        for limit, table in tables.items() if families else ():
            print_tables(f"{title}, {limit}", table, families, methods)
    print_versions(chosen, arguments)


if __name__ == "__main__":
    main()
