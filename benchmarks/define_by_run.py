"""Compares a space that is discovered by `tn.suggest` with a declared one, and with Optuna's TPE.

Each problem has conditional parameters. Two are generated, with a new optimum for each seed. The
third is NAS-Bench-301, which needs onnxruntime and the folder with raw_curves.py. Every method gets
the same number of trials, one at a time, with no early stopping. Regret is how far the best loss is
above the least possible. The search was developed on seeds below 1000.
"""

import argparse
import math
import random
import runpy
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import optuna
from seeded_runs import positive, print_table

import tunery as tn

Config = dict[str, Any]
Parameter = tn.Float | tn.Int | tn.Choice
NB301_BEST = 0.0641952


class Problem(NamedTuple):
    """A space whose conditions name only earlier parameters, and the regret of each config."""

    space: dict[str, Parameter]
    regret: Callable[[Config], float]


def branches(seed: int) -> Problem:
    """Return four kinds of model, with two parameters of their own and two that they share."""
    rng, kinds = random.Random(seed), ["a", "b", "c", "d"]
    space: dict[str, Parameter] = {"kind": tn.Choice(kinds)}
    for kind in kinds:
        space |= {f"{kind}{n}": tn.Float(0, 1, when={"kind": [kind]}) for n in range(2)}
    space |= {f"shared{n}": tn.Float(0, 1) for n in range(2)}
    offsets = dict(zip(kinds, rng.sample([0, 0.1, 0.2, 0.3], 4), strict=True))
    bowl = _bowl([name for name in space if name != "kind"], rng)
    return Problem(space, lambda config: offsets[config["kind"]] + bowl(config))


def layers(seed: int) -> Problem:
    """Return a network of one to four layers, each with a width and a rate of dropout."""
    rng = random.Random(seed)
    space: dict[str, Parameter] = {"lr": tn.Float(0, 1), "layers": tn.Int(1, 4)}
    for n in range(4):
        when = {"layers": list(range(n + 1, 5))} if n else None
        space |= {f"{part}{n}": tn.Float(0, 1, when=when) for part in ("width", "dropout")}
    best, bowl = rng.randint(1, 4), _bowl([name for name in space if name != "layers"], rng)
    return Problem(
        space,
        lambda config: 0.1 * abs(config["layers"] - best) + bowl(config) / config["layers"],
    )


def _bowl(names: list[str], rng: random.Random) -> Callable[[Config], float]:
    """Return a weighted squared distance from a random point, over the names that are present."""
    shape = {name: (rng.uniform(0.1, 0.9), rng.uniform(0.3, 2)) for name in names}
    return lambda config: sum(
        weight * (config[name] - centre) ** 2
        for name, (centre, weight) in shape.items()
        if name in config
    )


def nb301(folder: Path) -> Problem:
    """Return the DARTS space, which has 34 choices of which 24 are conditional."""
    task = runpy.run_path(str(folder / "raw_curves.py"))["load"]("nb301/cifar10")
    space: dict[str, Parameter] = {
        name: tn.Choice(axis.choices, when=axis.when and {axis.when[0]: list(axis.when[1])})
        for name, axis in task.space.items()
    }
    return Problem(space, lambda config: task.truth(config) - NB301_BEST)


def drawn(problem: Problem, draw: Callable[[str, Parameter], Any]) -> Config:
    """Draw a config one value at a time, as a define-by-run objective does."""
    config: Config = {}
    for name, parameter in problem.space.items():
        when = parameter.when if isinstance(parameter.when, Mapping) else {}
        if all(config.get(other) in values for other, values in when.items()):
            config[name] = draw(name, parameter)
    return config


def declared(problem: Problem, trials: int, seed: int) -> float:
    return _simulated(problem.regret, problem.space, trials, seed)


def discovered(problem: Problem, trials: int, seed: int) -> float:
    def draw(name: str, parameter: Parameter) -> Any:
        if isinstance(parameter, tn.Choice):
            return tn.suggest(name, tn.Choice(parameter.values))
        return tn.suggest(name, type(parameter)(parameter.low, parameter.high))

    return _simulated(lambda _: problem.regret(drawn(problem, draw)), None, trials, seed)


def _simulated(
    regret: Callable[[Config], float], space: dict[str, Parameter] | None, trials: int, seed: int
) -> float:
    def curve(config: Config) -> Iterator[tuple[float, dict[str, float]]]:
        yield 1, {"loss": regret(config)}

    return tn.simulate(curve, space, minimize="loss", trials=trials, seed=seed).best.score


def optuna_tpe(problem: Problem, trials: int, seed: int) -> float:
    def objective(trial: optuna.Trial) -> float:
        def draw(name: str, parameter: Parameter) -> Any:
            if isinstance(parameter, tn.Choice):
                return trial.suggest_categorical(name, list(parameter.values))
            suggest = trial.suggest_int if isinstance(parameter, tn.Int) else trial.suggest_float
            return suggest(name, parameter.low, parameter.high)

        return problem.regret(drawn(problem, draw))

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=trials)
    return study.best_value


def with_error(values: list[float]) -> str:
    return f"{fmean(values):.4f} ± {stdev(values) / math.sqrt(len(values)):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="the folder with raw_curves.py")
    parser.add_argument("--seeds", type=positive, default=60)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--trials", type=positive, default=40)
    parser.add_argument("--only", choices=("branches", "layers", "nb301"), help="one problem")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    problems = {"branches": branches, "layers": layers}
    if arguments.data:
        darts = nb301(arguments.data)
        problems["nb301"] = lambda _: darts
    if arguments.only:
        if arguments.only not in problems:
            parser.error("nb301 needs the folder with raw_curves.py")
        problems = {arguments.only: problems[arguments.only]}

    rows, seeds = [], range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name, make in problems.items():
        regrets = [
            [method(make(seed), arguments.trials, seed) for seed in seeds]
            for method in (discovered, declared, optuna_tpe)
        ]
        gaps = [[a - b for a, b in zip(regrets[0], other, strict=True)] for other in regrets[1:]]
        cells = [f"{with_error(each)} ({median(each):.4f})" for each in regrets]
        rows.append([name, *cells, *map(with_error, gaps)])
    print_table(
        f"Mean regret ± its standard error (median) after {arguments.trials} trials, "
        f"over {len(seeds)} seeds",
        ["Problem", "Discovered", "Declared", "TPE", "Less declared", "Less TPE"],
        rows,
    )
    print(f"\nRun with Optuna {optuna.__version__}, in {time.process_time():.0f} CPU-seconds.")


if __name__ == "__main__":
    main()
