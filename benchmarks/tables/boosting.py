"""LightGBM on 1,000 noisy rows of Friedman's first problem. The loss is the mean squared error."""

import lightgbm
import numpy as np
from sklearn.datasets import make_friedman1
from tables.training import Run
from workloads.functions import Axis, Config

AXES = {
    "learning_rate": Axis(0.01, 0.5, log=True),
    "num_leaves": Axis(4, 128, log=True, integer=True),
    "bagging_fraction": Axis(0.3, 1),
    "feature_fraction": Axis(0.3, 1),
    "lambda_l2": Axis(0.01, 100, log=True),
    "min_data_in_leaf": Axis(2, 100, log=True, integer=True),
}
RUNS, STEPS, TREES_A_STEP = 300, 40, 10
FIXED = {"bagging_freq": 1, "max_bin": 63, "num_threads": 1, "force_col_wise": True, "verbose": -1}


def train(config: Config, seed: int) -> Run:
    training, validation, test = (
        make_friedman1(rows, noise=2, random_state=part)
        for part, rows in enumerate([1000, 1000, 3000])
    )
    booster = lightgbm.Booster({**config, **FIXED, "seed": seed}, lightgbm.Dataset(*training))
    predicted, valid, seconds = np.zeros(len(validation[1])), [], []
    for step in range(STEPS):
        for _ in range(TREES_A_STEP):
            booster.update()
        trees = {"start_iteration": step * TREES_A_STEP, "num_iteration": TREES_A_STEP}
        predicted += booster.predict(validation[0], num_threads=1, **trees)
        valid.append(float(np.mean((predicted - validation[1]) ** 2)))
        leaves = sum(tree["num_leaves"] for tree in booster.dump_model(**trees)["tree_info"])
        seconds.append(1 + leaves / TREES_A_STEP / 16)
    errors = booster.predict(test[0], num_threads=1) - test[1]
    return Run(valid, seconds, float(np.mean(errors**2)))
