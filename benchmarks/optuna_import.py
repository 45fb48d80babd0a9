"""The same Optuna program with `import optuna` and with `import tunery.optuna as optuna`.

It measures the regret of each default sampler on test functions, and the time that a trial takes
beyond its objective. Regret is as in final_values.py. Both runs are real studies, and Tunery's
writes its sweep.
"""

import argparse
import random
import tempfile
import time
from contextlib import chdir, redirect_stderr
from io import StringIO
from types import ModuleType

import optuna
from seeded_runs import estimate, mean_of, positive, print_table
from threadpoolctl import threadpool_limits
from workloads.functions import PROBLEMS, Axis, Config, Failure, Problem, offsets, unit_axes

import tunery.optuna

MODULES = {"Optuna": optuna, "Tunery": tunery.optuna}
BUDGETS = (30, 100)


def draw(trial: optuna.Trial, axes: dict[str, Axis]) -> Config:
    config: dict[str, object] = {}
    for name, axis in axes.items():
        if axis.is_active(config) and axis.choices:
            config[name] = trial.suggest_categorical(name, axis.choices)
        elif axis.is_active(config):
            suggest = trial.suggest_int if axis.integer else trial.suggest_float
            config[name] = suggest(name, axis.low, axis.high, log=axis.log)
    return config


def regrets(module: ModuleType, problem: Problem, seed: int, prunes: bool) -> list[float]:
    """Return the regret of the trial that looks best, after each budget."""
    rng = random.Random(seed)

    def objective(trial: optuna.Trial) -> float:
        loss = problem.observe(draw(trial, dict(problem.axes)), rng)
        for step in range(5 if prunes else 0):
            trial.report(loss + problem.median * (1 + rng.gauss(0, 0.1)) / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    seeding = {"sampler": optuna.samplers.TPESampler(seed=seed)}
    study, found = module.create_study(**seeding if module is optuna else {"seed": seed}), []
    for budget in BUDGETS:
        study.optimize(objective, n_trials=budget - len(study.trials), catch=Failure)
        found.append(problem.regret(problem.loss(study.best_params)))
    return found


def print_quality(seeds: int, prunes: bool) -> None:
    results = {
        name: [
            estimate(regrets(module, problem, seed, prunes) for seed in range(seeds))
            for module in MODULES.values()
        ]
        for name, problem in PROBLEMS.items()
    }
    results["mean"] = [mean_of(column) for column in zip(*results.values(), strict=True)]
    header = ["", *(f"{name}, {budget}" for budget in BUDGETS for name in MODULES)]
    rows = [
        [name, *(each.cell(at) for at in range(len(BUDGETS)) for each in row)]
        for name, row in results.items()
    ]
    print_table(f"Regret over {seeds} seeds{', with pruning' * prunes}", header, rows)


def milliseconds(module: ModuleType, count: int, trials: int, is_random: bool) -> str:
    """Return the wall time and the processor time of a trial of `count` floats."""
    axes = unit_axes(count)
    study = module.create_study(sampler=optuna.samplers.RandomSampler(0) if is_random else None)
    began, used = time.perf_counter(), time.process_time()
    study.optimize(lambda t: sum(x**2 for x in offsets(draw(t, axes), count)), n_trials=trials)
    wall, processor = time.perf_counter() - began, time.process_time() - used
    return f"{1000 * wall / trials:.1f} ({1000 * processor / trials:.1f})"


def print_overhead(trials: int) -> None:
    cases = {"2 floats": (2, False), "10 floats": (10, False), "10, RandomSampler": (10, True)}
    rows = [
        [name, *(milliseconds(module, count, trials, is_random) for module in MODULES.values())]
        for name, (count, is_random) in cases.items()
    ]
    title = f"Milliseconds a trial over {trials} trials: wall time (processor time)"
    print_table(title, ["", *MODULES], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["quality", "pruning", "overhead"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=positive, default=10)
    parser.add_argument("--trials", type=positive, default=1000, help="for the overhead")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stderr(StringIO()),
        threadpool_limits(1),
    ):
        for part in arguments.parts:
            if part == "overhead":
                print_overhead(arguments.trials)
            else:
                print_quality(arguments.seeds, prunes=part == "pruning")
    print(f"\nRun with Optuna {optuna.__version__}.")


if __name__ == "__main__":
    main()
