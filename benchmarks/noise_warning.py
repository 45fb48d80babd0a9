"""Measures how often the summary says that the best score is likely too good.

Give it the folder with raw_curves.py. It should warn on the real curves whose best score is too
good, and seldom on a function without noise. None of these cases was used to set its thresholds.
"""

import argparse
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from seeded_runs import positive
from workloads.functions import Config, tunery_space
from workloads.tasks import Task, tasks_in

import tunery as tn
from tunery.analysis.luck import is_partly_luck

Function = Callable[[Sequence[float]], float]

FUNCTIONS: dict[str, tuple[int, Function]] = {
    "Rastrigin": (2, lambda x: sum(25 * v**2 - 10 * math.cos(10 * math.pi * v) for v in x)),
    "Schwefel": (2, lambda x: -sum(500 * v * math.sin(math.sqrt(500 * abs(v))) for v in x)),
    "ripples": (1, lambda x: abs(x[0]) + 0.3 * math.sin(200 * x[0])),
    "stairs": (3, lambda x: sum(abs(round(5 * v)) for v in x)),
    "bowl": (4, lambda x: sum((v - 0.2) ** 2 for v in x)),
}


def warns(sweep: tn.Sweep) -> bool:
    with sweep._source.reading() as state:
        return is_partly_luck(state.trials, state.spec, sweep._source.reports)


def warns_on_function(name: str, noise: float, trials: int, seed: int) -> bool:
    """Run a sweep on final values. `noise` is a share of the spread over the space."""
    count, function = FUNCTIONS[name]
    rng = random.Random(0)
    values = sorted(function([rng.uniform(-1, 1) for _ in range(count)]) for _ in range(100))
    deviation = noise * (values[84] - values[16]) / 2

    def curve(config: Config, trial_seed: int) -> list[tuple[float, dict[str, float]]]:
        luck = random.Random(trial_seed).gauss(0, deviation)
        return [(1, {"loss": function(list(config.values())) + luck})]

    space = {f"x{index}": tn.Float(-1, 1) for index in range(count)}
    return warns(tn.simulate(curve, space, minimize="loss", trials=trials, search="tpe", seed=seed))


def on_task(task: Task, seed: int) -> tuple[bool, float]:
    """Return whether a sweep is warned, and by what share of the task's gap it is too good.

    That share is NaN if the task has only one run of the config.
    """

    def curve(config: Config, trial_seed: int) -> list[tuple[float, dict[str, float]]]:
        return [(seconds, {"loss": loss}) for seconds, loss in task.curve(config, trial_seed)]

    options: dict[str, Any] = {"max_steps": task.steps, "score": task.score, "search": "sobol"}
    space = tunery_space(task.axes)
    sweep = tn.simulate(curve, space, minimize="loss", trials=20, seed=seed, **options)
    # A task's truth may be a test loss, so the score is compared with more runs of its config.
    pick = min if task.score == "best" else lambda losses: losses[-1]
    again = [pick([loss for _, loss in task.curve(sweep.best.config, n)]) for n in range(10)]
    usual = fmean(filter(math.isfinite, again)) if len(set(again)) > 1 else math.nan
    return warns(sweep), (usual - sweep.best.score) / (task.median - task.best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder with raw_curves.py")
    parser.add_argument("--seeds", type=positive, default=5, help="sweeps for each cell")
    arguments = parser.parse_args()
    seeds = range(500, 500 + arguments.seeds)
    print(f"Sweeps of {len(seeds)} that are warned, with 30 and with 100 trials of final values")
    for name in FUNCTIONS:
        for noise in (0, 0.3):
            counts = [sum(warns_on_function(name, noise, n, s) for s in seeds) for n in (30, 100)]
            print(f"  {name:10} noise {noise:3}  {counts}", flush=True)
    print("Real curves, 20 trials: the sweeps that are warned, and the mean excess of the score")
    for task in tasks_in(arguments.folder):
        if task.family != "conditional":  # It needs onnxruntime.
            warned, excess = zip(*(on_task(task, seed) for seed in seeds), strict=True)
            print(f"  {task.name:36} {sum(warned)}  {fmean(excess):+.3f}", flush=True)


if __name__ == "__main__":
    main()
