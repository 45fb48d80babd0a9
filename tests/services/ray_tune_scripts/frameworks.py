"""Tunes a tiny model in each framework with Ray Tune's callbacks, and logs it to each tracker."""

import glob
import os

import keras
import lightgbm
import lightning
import mlflow
import numpy as np
import torch
import xgboost
from ray import tune
from ray.air.integrations.keras import ReportCheckpointCallback
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.air.integrations.wandb import WandbLoggerCallback
from ray.tune.integration import lightgbm as for_lightgbm
from ray.tune.integration import pytorch_lightning as for_lightning
from ray.tune.integration import xgboost as for_xgboost

X = np.random.default_rng(0).random((40, 2), dtype="float32")
Y = X.sum(axis=1, keepdims=True)


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return (self.layer(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(config):
    if config["framework"] == "xgboost":
        data = xgboost.DMatrix(X, Y)
        callback = for_xgboost.TuneReportCheckpointCallback({"loss": "all-rmse"}, frequency=1)
        xgboost.train({}, data, 3, evals=[(data, "all")], callbacks=[callback])
    elif config["framework"] == "lightgbm":
        data = lightgbm.Dataset(X, Y[:, 0])
        callback = for_lightgbm.TuneReportCheckpointCallback({"loss": "all-l2"})
        lightgbm.train({"min_data": 2}, data, 3, [data], ["all"], callbacks=[callback])
    elif config["framework"] == "lightning":
        data = torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), batch_size=40)
        callback = for_lightning.TuneReportCheckpointCallback({"loss": "error"})
        lightning.Trainer(max_epochs=3, logger=False, callbacks=[callback]).fit(Line(), data, data)
    else:
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(X, Y, epochs=3, callbacks=[ReportCheckpointCallback(metrics="loss")])


tracking = f"sqlite:///{os.path.abspath('mlflow.db')}"
loggers = [MLflowLoggerCallback(tracking, experiment_name="e"), WandbLoggerCallback("p")]
results = tune.Tuner(
    train,
    param_space={"framework": tune.grid_search(["xgboost", "lightgbm", "lightning", "keras"])},
    run_config=tune.RunConfig(storage_path="results", callbacks=loggers),
).fit()

assert not results.errors, results.errors
for result in results:
    losses = list(result.metrics_dataframe["loss"])
    assert len(losses) == 3
    assert losses[2] < losses[0]
    assert glob.glob(f"{glob.escape(result.path)}/events.out.tfevents.*")
    assert glob.glob(f"{glob.escape(result.path)}/wandb/offline-run-*")
boosted, light, lit, layered = (result.checkpoint for result in results)
assert for_xgboost.TuneReportCheckpointCallback.get_model(boosted).num_boosted_rounds() == 3
assert for_lightgbm.TuneReportCheckpointCallback.get_model(light).num_trees() == 3
assert torch.load(f"{lit.path}/checkpoint", weights_only=False)["epoch"] == 2
assert keras.saving.load_model(f"{layered.path}/model.keras").count_params() == 3
runs = mlflow.search_runs(experiment_names=["e"])
logged = dict(zip(runs["params.framework"], runs["metrics.loss"], strict=True))
assert logged == {result.config["framework"]: result.metrics["loss"] for result in results}
