"""Search with one worker and final values only, on test functions and on real trainings.

Regret is the true loss of the config that looked best, scaled to 0 at the task's best and 1 at
the median of random configs, and capped at 1.
"""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from seeded_runs import (
    Method,
    collect,
    count_seeds,
    estimate,
    make_parser,
    print_table,
    print_versions,
)
from workloads.curves_data import figures, load_task
from workloads.functions import PROBLEMS, Config, Failure, Problem
from workloads.peers import Optuna

import tunery as tn

BUDGETS = (30, 100)


@dataclass(frozen=True)
class Training(Problem):
    known_median: float = 0

    @property
    def median(self) -> float:
        return self.known_median


@cache
def load_problem(data: Path, name: str) -> Problem:
    if name in PROBLEMS:
        return PROBLEMS[name]
    task = load_task(data, name)
    return Training(
        task.axes, lambda config: task.curve(config)[-1][1], 0, task.best, known_median=task.median
    )


def regret_of_pick(problem: Problem, seen: list[tuple[float, Config]]) -> float:
    """`seen` has the trials that didn't fail."""
    return problem.regret(problem.loss(min(seen, key=lambda pair: pair[0])[1])) if seen else 1


def run_tunery(data: Path, name: str, seed: int, search: str) -> list[float]:
    """A sweep for each budget, since a searcher may plan by it."""
    problem = load_problem(data, name)

    def regret(trials: int) -> float:
        noise = random.Random(f"noise {seed}")
        sweep = tn.simulate(
            lambda config: [(1, {"loss": problem.observe(config, noise)})],
            problem.space,
            minimize="loss",
            search=search,
            trials=trials,
            abort_after=0,
            seed=seed,
        )
        completed = (trial for trial in sweep.trials if trial.status == "completed")
        return regret_of_pick(problem, [(trial.score, trial.config) for trial in completed])

    return [regret(trials) for trials in BUDGETS]


def run_optuna(data: Path, name: str, seed: int) -> list[float]:
    problem, noise = load_problem(data, name), random.Random(f"noise {seed}")
    optuna, seen, regrets = Optuna(problem.axes, seed), [], []
    for number in range(1, max(BUDGETS) + 1):
        trial, config = optuna.ask()
        try:
            loss = problem.observe(config, noise)
            seen.append((loss, config))
        except Failure:
            loss = None
        optuna.tell(trial, loss)
        if number in BUDGETS:
            regrets.append(regret_of_pick(problem, seen))
    return regrets


METHODS = {
    **{
        search: Method(f"Tunery `{search}`", run_tunery, {"search": search})
        for search in ("auto", "gp", "tpe", "genetic")
    },
    "optuna": Method("Optuna's default", run_optuna, packages=("optuna",)),
    "random": Method("Random search", run_tunery, {"search": "random"}),
}


def main() -> None:
    arguments = make_parser(__doc__, list(METHODS), list(METHODS)).parse_args()
    trainings = figures(arguments.data)
    functions = {name: (p.axes, p.noise, f"{p.median:.9g}") for name, p in PROBLEMS.items()}
    identities = {name: (task, BUDGETS) for name, task in (functions | trainings).items()}
    results = collect("final-values", METHODS, identities, arguments)

    groups = {name: [name] for name in identities} | {
        "**Mean of the functions**": list(functions),
        "**Mean of the trainings**": list(trainings),
        "**Mean of all**": list(identities),
    }
    header = [f"{METHODS[name].label} (n={count_seeds(runs)})" for name, runs in results.items()]
    for index, trials in enumerate(BUDGETS):
        rows = [
            [
                title,
                *(estimate(map(runs.get, group)).cells([index])[0] for runs in results.values()),
            ]
            for title, group in groups.items()
        ]
        title = f"Regret ± standard error after {trials} trials, over n seeds"
        print_table(title, ["Task", *header], rows)
    print_versions(METHODS[name] for name in results)


if __name__ == "__main__":
    main()
