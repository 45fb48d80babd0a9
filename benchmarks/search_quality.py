"""How soon each tuner finds a good model, on real learning curves in virtual time.

Four workers share the time of 30 mean trainings of 50 steps. Regret is the best loss reported so
far, scaled to 0 at the task's best and 1 at its median, and capped at 1.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from seeded_runs import (
    Estimate,
    Method,
    collect,
    count_seeds,
    estimate,
    make_parser,
    print_table,
    print_versions,
)
from workloads.curves_data import STEPS, TRAININGS, WORKERS, CurveTask, figures, load_task
from workloads.functions import tunery_space
from workloads.peers import AshaCqr, Optuna, play

import tunery as tn

POINTS = 1000
SHARES = np.arange(1, POINTS + 1) / POINTS
MARKS = [POINTS // 4 - 1, POINTS // 2 - 1, POINTS - 1]
GROWTH = 0.2

Gains = list[tuple[float, float]]
"""Each time that the regret fell, as a share of the budget, and what it fell to."""


def gains(reports: Iterable[tuple[float, float]], task: CurveTask) -> Gains:
    found = [(0.0, 1.0)]
    for time, loss in sorted(reports):
        regret = (loss - task.best) / (task.median - task.best)
        if time <= task.timeout and regret < found[-1][1]:
            found.append((time / task.timeout, regret))
    return found


def run_tunery(data: Path, name: str, seed: int, restart_steps: int = 0, **options: Any) -> Gains:
    task = load_task(data, name)
    sweep = tn.simulate(
        lambda config: [(seconds, {"loss": loss}) for seconds, loss in task.curve(config)],
        tunery_space(task.axes),
        minimize="loss",
        max_steps=STEPS,
        workers=WORKERS,
        timeout=task.timeout,
        restart_seconds=restart_steps * task.mean_seconds / STEPS,
        seed=seed,
        **options,
    )
    rows = (row for trial in sweep.trials for row in trial.history)
    return gains(((row["time"], row["metrics"]["loss"]) for row in rows), task)


def run_optuna(data: Path, name: str, seed: int, **settings: Any) -> Gains:
    task = load_task(data, name)
    return gains(play(Optuna(task.axes, seed, **settings), task), task)


def run_cqr(data: Path, name: str, seed: int, growth: float) -> Gains:
    task = load_task(data, name)
    return gains(play(AshaCqr(task.axes, seed, growth), task), task)


def make_methods(growth: float) -> dict[str, Method]:
    def tunery(label: str, **options: Any) -> Method:
        return Method(label, run_tunery, options)

    def optuna(label: str, pruner: str, **arguments: Any) -> Method:
        settings = {"pruner": f"{pruner}Pruner", **arguments}
        return Method(f"Optuna TPE, {label}", run_optuna, settings, ("optuna",))

    pausing = {"name": "asha", "promote": True}
    cqr = "Syne Tune ASHA-CQR" + (", refits throttled" if growth else "")
    return {
        "auto": tunery("Tunery"),
        "auto-no-checkpoints": tunery("Tunery, no checkpoints", checkpoints=False),
        "auto-restart": tunery("Tunery, a restart costs a step", restart_steps=1),
        "random": tunery("Random search", search="random", scheduler="fifo"),
        "asha": tunery("Random search, ASHA", search="random", scheduler="asha"),
        "asha-pausing": tunery("Random search, pausing ASHA", search="random", scheduler=pausing),
        "optuna-none": optuna("no pruner", "Nop"),
        "optuna-median": optuna("median pruner", "Median"),
        # Left to find these limits by themselves, they prune nothing until a trial has completed.
        "optuna-halving": optuna("successive halving", "SuccessiveHalving", min_resource=1),
        "optuna-hyperband": optuna("HyperBand", "Hyperband", max_resource=STEPS),
        "optuna-percentile": optuna("25th percentile", "Percentile", percentile=25),
        "cqr": Method(cqr, run_cqr, {"growth": growth}, ("syne-tune", "scikit-learn")),
    }


def mean_curve(by_task: Mapping[str, Sequence[Gains]], tasks: Sequence[str]) -> Estimate:
    def sampled(run: Gains) -> np.ndarray:
        shares, regrets = np.transpose(run)
        return regrets[np.searchsorted(shares, SHARES, side="right") - 1]

    return estimate([sampled(run) for run in by_task[task]] for task in tasks)


def rivals(curves: Mapping[str, Estimate]) -> list[str]:
    """The Optuna set-up that ends best, and ASHA-CQR."""
    optuna = [name for name in curves if name.startswith("optuna")]
    best = sorted(optuna, key=lambda name: curves[name].mean[-1])[:1]
    return best + (["cqr"] if "cqr" in curves else [])


def speed_up(curve: Estimate, rival: Estimate) -> str:
    """The budget, divided by the time at which the mean reaches the rival's final regret."""
    reached = SHARES[curve.mean <= rival.mean[-1]]
    return f"{1 / reached[0]:.1f}" if len(reached) else "not reached"


def print_excess(auto: Estimate, cqr: Estimate) -> None:
    error = np.hypot(auto.error, cqr.error)
    excess = np.divide(auto.mean - cqr.mean, error, out=np.full(POINTS, -math.inf), where=error > 0)
    if math.isfinite(excess[worst := excess.argmax()]):
        print(
            f"\nTunery's largest excess over ASHA-CQR is {excess[worst]:+.1f} standard errors, at "
            f"{SHARES[worst]:.1%} of the budget ({auto.mean[worst]:.3f} against "
            f"{cqr.mean[worst]:.3f})."
        )


def print_group(
    title: str, curves: Mapping[str, Estimate], labels: Mapping[str, str], seeds: Mapping[str, int]
) -> None:
    others = rivals(curves)
    header = ["Method", "Seeds", "25% of the budget", "50%", "100%"]
    header += [f"Speed-up over {labels[rival]}" for rival in others]
    rows = [
        [labels[name], str(seeds[name]), *curve.cells(MARKS)]
        + ["" if name == rival else speed_up(curve, curves[rival]) for rival in others]
        for name, curve in curves.items()
    ]
    print_table(f"Regret ± standard error: {title}", header, rows)
    if "auto" in curves and "cqr" in curves:
        print_excess(curves["auto"], curves["cqr"])


def main() -> None:
    names = list(make_methods(GROWTH))
    parser = make_parser(__doc__, names, names)
    parser.add_argument("--per-task", action="store_true", help="add a table for each task")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves: .svg or .png")
    parser.add_argument(
        "--cqr-growth",
        type=float,
        default=GROWTH,
        help="ASHA-CQR refits when its trials have grown by this share; 0, as shipped, takes hours",
    )
    arguments = parser.parse_args()
    methods, tasks = make_methods(arguments.cqr_growth), figures(arguments.data)
    identities = {name: (task, STEPS, WORKERS, TRAININGS) for name, task in tasks.items()}
    results = collect("search-quality", methods, identities, arguments)

    labels = {name: methods[name].label for name in results}
    seeds = {name: count_seeds(by_task) for name, by_task in results.items()}
    *usual, last = tasks
    groups = {f"mean of {len(usual)} tasks": usual, f"{last}, where early ranks mislead": [last]}
    if arguments.per_task:
        groups |= {task: [task] for task in usual}
    curves = {
        title: {name: mean_curve(by_task, group) for name, by_task in results.items()}
        for title, group in groups.items()
    }
    for title, group_curves in curves.items():
        print_group(title, group_curves, labels, seeds)
    print_versions(methods[name] for name in results)
    if "cqr" in results and arguments.cqr_growth:
        print(
            f"ASHA-CQR refitted when its trials had grown by {arguments.cqr_growth:.0%} or by "
            f"{AshaCqr.LONGEST_WAIT}, not for each trial as shipped, which may weaken it. Between "
            "fits it was asked again when it repeated a config. `--cqr-growth 0` undoes both."
        )
    if arguments.plot and results:
        from regret_plot import draw

        panels = dict(list(curves.items())[:2])
        shown = ["auto", *rivals(next(iter(panels.values())))[::-1], "asha", "random"]
        draw(arguments.plot, SHARES, panels, {n: labels[n] for n in shown if n in labels})


if __name__ == "__main__":
    main()
