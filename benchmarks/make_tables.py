"""Make tables of real trainings at random configs, in which the winners look poor early.

Each table is NAME.npz, with an entry in the folder's tasks.json. The trainings are in tables/.
"""

import argparse
import importlib
import json
import random
import time
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from scipy.stats import rankdata, spearmanr
from seeded_runs import CACHE, print_table
from sklearn.ensemble import ExtraTreesRegressor
from threadpoolctl import threadpool_limits
from workloads.functions import Axis

NAMES = ("mlp", "boosting", "language", "convnet")

Table = dict[str, np.ndarray]


def make_table(training: ModuleType, count: int) -> Table:
    axes, rng = training.AXES, random.Random(training.__name__)
    configs = [{name: axis.draw(rng) for name, axis in axes.items()} for _ in range(count)]
    runs = [training.train(config, seed) for seed, config in enumerate(configs)]
    length = np.array([len(run.valid) for run in runs])
    valid, seconds = np.full((count, 1, length.max()), np.nan), np.zeros((count, length.max()))
    for index, run in enumerate(runs):
        valid[index, 0, : length[index]], seconds[index, : length[index]] = run.valid, run.seconds
    points = np.array([[axes[name].share(each[name]) for name in axes] for each in configs])
    truth = np.array([run.test for run in runs])
    forest = ExtraTreesRegressor(100, min_samples_leaf=3, random_state=0)
    influence = np.sqrt(forest.fit(points, rankdata(truth)).feature_importances_)
    # The nearest run must have as many epochs as the config asks for.
    influence[[name == "epochs" for name in axes]] = 10
    return {
        "space": np.array(json.dumps({name: describe(axis) for name, axis in axes.items()})),
        "points": points,
        "influence": influence,
        "valid": valid,
        "truth": truth,
        "seconds": seconds,
        "length": length,
    }


def describe(axis: Axis) -> dict[str, object]:
    fields = ("choices", "ordered") if axis.choices else ("low", "high", "log", "integer")
    return {name: value for name, value in asdict(axis).items() if name in fields}


def save(table: Table, name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / f"{name}.npz", **table)
    index = folder / "tasks.json"
    tasks = json.loads(index.read_text()) if index.exists() else {}
    tasks[name] = {
        "family": name,
        "best": table["truth"].min(),
        "median": np.median(table["truth"]),
        "mean_seconds": table["seconds"].sum(axis=1).mean(),
    }
    index.write_text(json.dumps(tasks, indent=1) + "\n")


def print_early_ranks(table: Table, title: str) -> None:
    truth, rows = table["truth"], []
    order = truth.argsort()
    third = order[: len(order) // 3]
    for label, share in {"A tenth": 1 / 10, "A third": 1 / 3, "The end": 1}.items():
        steps = np.round(share * table["length"]).astype(int)
        values = table["valid"][np.arange(len(truth)), 0, steps - 1]
        overall, within = (spearmanr(values[part], truth[part])[0] for part in (order, third))
        ranks = " ".join(f"{rank:.0f}" for rank in rankdata(values)[order[:10]])
        rows.append([label, f"{overall:.2f}", f"{within:.2f}", ranks])
    header = ["At", "Rank correlation with the truth", "In the best third", "Ranks of the ten best"]
    print_table(title, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--folder", type=Path, default=CACHE / "tables")
    parser.add_argument("--runs", type=int, help="make this many runs, in place of 200 to 300")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # Weight decay makes denormal numbers, which are very slow.
    torch.set_flush_denormal(True)
    for name in arguments.tables:
        training, began = importlib.import_module(f"tables.{name}"), time.process_time()
        with threadpool_limits(1):
            table = make_table(training, arguments.runs or training.RUNS)
        save(table, name, arguments.folder)
        spent = time.process_time() - began
        print_early_ranks(table, f"{name}: {len(table['truth'])} runs in {spent:.0f} s")


if __name__ == "__main__":
    main()
