"""W&B sweeps whose scripts have the real wandb beside them, with no network."""

import importlib.metadata
import subprocess
import sys

import pytest

import tunery as tn

pytestmark = pytest.mark.services

SWEEP = """
program: fit.py
method: grid
metric: {name: %s}
early_terminate: {type: hyperband, min_iter: 2}
parameters:
  lr: {values: [0.1, 0.0001]}
"""
DATA = """
import torch, wandb
torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
"""
ARRAYS = """
import numpy, wandb
wandb.init()
x = numpy.random.default_rng(0).normal(size=(200, 4))
y = x.sum(1)
"""
SCRIPTS = {
    "val_loss": DATA
    + """
import lightning
from lightning.pytorch.loggers import WandbLogger

class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

logger = WandbLogger(project="p", log_model=True)
model = Model(logger.experiment.config["lr"])
logger.watch(model)
logger.log_image("sample", [x])
loader = torch.utils.data.DataLoader(list(zip(x, y)), batch_size=8)
lightning.Trainer(max_epochs=4, logger=logger, accelerator="cpu").fit(model, loader, loader)
""",
    "eval/loss": DATA
    + """
import sys
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}

rows = [{"x": a, "labels": b} for a, b in zip(x, y)]
arguments = TrainingArguments(
    "out", report_to="wandb", learning_rate=float(sys.argv[1].removeprefix("--lr=")),
    num_train_epochs=4, eval_strategy="epoch", save_strategy="no", use_cpu=True,
)
Trainer(Model(4, 1), arguments, train_dataset=rows, eval_dataset=rows).train()
""",
    "epoch/val_loss": ARRAYS
    + """
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras
from wandb.integration.keras import WandbMetricsLogger, WandbModelCheckpoint

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(wandb.config.lr), "mse")
callbacks = [WandbMetricsLogger(), WandbModelCheckpoint("model.keras")]
model.fit(x, y, validation_data=(x, y), epochs=4, callbacks=callbacks)
""",
    "held-rmse": ARRAYS
    + """
import xgboost
from wandb.integration.xgboost import WandbCallback

data = xgboost.DMatrix(x, y)
callbacks = [xgboost.callback.EarlyStopping(9), WandbCallback(log_model=True)]
xgboost.train({"eta": wandb.config.lr}, data, 4, evals=[(data, "held")], callbacks=callbacks)
assert abs(wandb.summary["held-rmse"]["min"] - wandb.summary["best_score"]) < 1e-6
""",
    "valid_0_l2": ARRAYS
    + """
import lightgbm
from wandb.integration.lightgbm import log_summary, wandb_callback

settings = {"objective": "regression", "learning_rate": wandb.config.lr}
train, held = lightgbm.Dataset(x, y), lightgbm.Dataset(x, y)
log_summary(lightgbm.train(settings, train, 4, [held], callbacks=[wandb_callback()]))
assert wandb.summary["valid_0_l2"]["min"] <= wandb.summary["best_score"]["valid_0"]["l2"]
""",
}


@pytest.mark.parametrize("metric", SCRIPTS)
def test_a_framework_that_logs_to_wandb_is_stopped_early(project, metric):
    assert importlib.metadata.version("wandb")
    project.write("sweep.yaml", SWEEP % metric)
    project.write("fit.py", SCRIPTS[metric] + "assert 'tunery' in wandb.__file__")
    offline = ["unshare", "--map-root-user", "--net"]
    command = [*offline, sys.executable, "-m", "tunery", "run", "sweep.yaml", "--workers", "1"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    trials = tn.load(project / "tunery-runs/sweep").trials
    assert [(trial.status, trial.step) for trial in trials] == [("completed", 4), ("stopped", 2)]
