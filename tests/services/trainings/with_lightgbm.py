"""A LightGBM training for test_framework_callbacks.py."""

import lightgbm as lgb
import numpy as np
from shared import digest, trained

import tunery as tn
from tunery.integrations.lightgbm import TuneryCallback

X = np.random.default_rng(0).normal(size=(200, 4))
Y = X.sum(1)


def watch(env):
    if env.iteration < 3 or tn.config().get("case") == "long":  # A round past the end is undone.
        trained(env.iteration)


def train(config):
    case, callbacks = config["case"], [TuneryCallback(), watch]
    resuming = {"init_model": tn.restore(), "callbacks": callbacks}
    if case == "short":
        model = lgb.LGBMRegressor(n_estimators=3)
        model.fit(X[:150], Y[:150], eval_set=[(X[150:], Y[150:])], **resuming)
        model = model.booster_
    else:
        params = {}
        if case == "early":
            params = {"early_stopping_round": 2, "early_stopping_min_delta": 100}
        else:
            callbacks.append(lgb.reset_parameter(learning_rate=[0.5**n for n in range(100)]))
        data, valid = lgb.Dataset(X[:150], Y[:150]), lgb.Dataset(X[150:], Y[150:])
        model = lgb.train(params, data, 100, [valid], **resuming)
    tn.note(model=digest([model.predict(X).round(6)]), trees=model.num_trees())
