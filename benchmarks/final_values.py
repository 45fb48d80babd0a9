"""Search with one worker and final values only, on test functions and on real trainings.

Give it the folder with curves.py, the one with raw_curves.py, or both. Regret is the true loss of
the config that looked best, scaled to 0 at the task's best and 1 at the median of random configs,
and capped at 1.
"""

import random
from dataclasses import dataclass

from seeded_runs import (
    Method,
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
from workloads.functions import PROBLEMS, Axis, Config, Failure, tunery_space
from workloads.peers import Optuna
from workloads.tasks import FINAL_FAMILIES, Task

import tunery as tn

BUDGETS = (30, 100)


@dataclass(frozen=True)
class Function:
    name: str
    family = "functions"

    @property
    def identity(self) -> tuple[object, ...]:
        problem = PROBLEMS[self.name]
        return self.name, problem.axes, problem.noise, f"{problem.median:.9g}", BUDGETS

    @property
    def axes(self) -> dict[str, Axis]:
        return dict(PROBLEMS[self.name].axes)

    def observe(self, config: Config, rng: random.Random) -> float:
        return PROBLEMS[self.name].observe(config, rng)

    def regret(self, config: Config) -> float:
        problem = PROBLEMS[self.name]
        return problem.regret(problem.loss(config))


@dataclass(frozen=True)
class Training:
    task: Task
    name: str
    family: str

    @property
    def identity(self) -> tuple[object, ...]:
        return self.task.identity, BUDGETS

    @property
    def axes(self) -> dict[str, Axis]:
        return self.task.axes

    def observe(self, config: Config, rng: random.Random) -> float:
        return self.task.curve(config, rng.getrandbits(31))[-1][1]

    def regret(self, config: Config) -> float:
        return self.task.regret(config)


def regret_of_pick(task: Function | Training, seen: list[tuple[float, Config]]) -> float:
    """Return the regret of the config that looked best. `seen` has the trials that didn't fail."""
    return task.regret(min(seen, key=lambda pair: pair[0])[1]) if seen else 1


def run_tunery(task: Function | Training, seed: int, search: str) -> list[float]:
    """Run a sweep for each budget, since a searcher may plan by it."""

    def regret(trials: int) -> float:
        noise = random.Random(f"noise {seed}")
        sweep = tn.simulate(
            lambda config: [(1, {"loss": task.observe(config, noise)})],
            tunery_space(task.axes),
            minimize="loss",
            search=search,
            trials=trials,
            abort_after=0,
            seed=seed,
        )
        completed = (trial for trial in sweep.trials if trial.status == "completed")
        return regret_of_pick(task, [(trial.score, trial.config) for trial in completed])

    return [regret(trials) for trials in BUDGETS]


def run_optuna(task: Function | Training, seed: int) -> list[float]:
    noise = random.Random(f"noise {seed}")
    optuna, seen, regrets = Optuna(task.axes, seed), [], []
    for number in range(1, max(BUDGETS) + 1):
        trial, config = optuna.ask()
        try:
            loss = task.observe(config, noise)
            seen.append((loss, config))
        except Failure:
            loss = None
        optuna.tell(trial, loss)
        if number in BUDGETS:
            regrets.append(regret_of_pick(task, seen))
    return regrets


METHODS = {
    **{
        search: Method(search, f"Tunery `{search}`", run_tunery, {"search": search})
        for search in ("auto", "gp", "tpe", "genetic")
    },
    "optuna": Method("optuna", "Optuna's default", run_optuna, peer="optuna"),
    "random": Method("random", "Random search", run_tunery, {"search": "random"}),
}


def main() -> None:
    arguments = make_parser(__doc__, list(METHODS), seeds=10).parse_args()
    trainings = [
        Training(task, task.name, "smooth" if task.kind == "smooth" else task.family)
        for task in listed_tasks(arguments)
        if task.kind == "smooth" or task.family in FINAL_FAMILIES
    ]
    tasks = select([*map(Function, PROBLEMS), *trainings], arguments)
    chosen = [METHODS[name] for name in dict.fromkeys(arguments.methods)]
    collected = zip(chosen, collect("final-values", chosen, tasks, arguments), strict=True)
    results = {f"{m.label} (n={len(seeds_of(runs))})": runs for m, runs in collected if runs}

    groups = {task.name: [task.name] for task in tasks}
    for task in tasks:
        groups.setdefault(f"**Mean: {task.family}**", []).append(task.name)
    groups["**Mean of all**"] = [task.name for task in tasks]
    means = {
        title: [mean_of(estimate(runs[n].values()) for n in names) for runs in results.values()]
        for title, names in groups.items()
    }
    for index, trials in enumerate(BUDGETS):
        rows = [[title, *(mean.cell(index) for mean in row)] for title, row in means.items()]
        title = f"Regret ± standard error after {trials} trials, over n seeds"
        print_table(title, ["Task", *results], rows)
    print_versions(chosen, arguments)


if __name__ == "__main__":
    main()
