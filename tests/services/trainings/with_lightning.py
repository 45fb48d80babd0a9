"""A Lightning training for test_framework_callbacks.py."""

import lightning
import pytorch_lightning
import torch
from shared import digest, trained
from torch import nn
from torch.utils.data import DataLoader

import tunery as tn
from tunery.integrations.lightning import TuneryCallback


def train(config):
    case = config["case"]
    pl = pytorch_lightning if case == "early" else lightning.pytorch

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))

        def loss(self, batch):
            return nn.functional.mse_loss(self.layers(batch), batch.sum(1, keepdim=True))

        def training_step(self, batch):
            trained(self.global_step)
            self.group = dict(self.trainer.optimizers[0].param_groups[0])
            return self.loss(batch)

        def validation_step(self, batch):
            self.log("score", self.loss(batch))

        def on_train_epoch_end(self):
            self.log("lr", self.group["lr"])
            self.log("decay", self.group["weight_decay"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(
                self.parameters(), config["lr"], weight_decay=config["decay"]
            )
            schedules = torch.optim.lr_scheduler
            if case == "early":
                plateau = schedules.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
                return [optimizer], [{"scheduler": plateau, "monitor": "score"}]
            if case == "short":
                cycle = schedules.OneCycleLR(
                    optimizer, config["lr"], self.trainer.estimated_stepping_batches
                )
                return [optimizer], [{"scheduler": cycle, "interval": "step"}]
            return [optimizer], [schedules.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    torch.manual_seed(0)
    rows, net = torch.randn(16, 4), Net()
    stopper = pl.callbacks.EarlyStopping("score", min_delta=100, patience=2)
    trainer = pl.Trainer(
        **({"max_epochs": 3} if case == "short" else {"max_steps": 100}),
        check_val_every_n_epoch=config.get("validate_every", 1),
        callbacks=[TuneryCallback(), *([stopper] if case == "early" else [])],
        default_root_dir=tn.trial().dir,
        enable_progress_bar=False,
    )
    trainer.validate(net, DataLoader(rows, 8))
    trainer.fit(net, DataLoader(rows, 8, shuffle=True), DataLoader(rows, 8))
    trainer.validate(net, DataLoader(rows, 8))
    tn.note(model=digest(net.parameters()), epochs=trainer.current_epoch)
