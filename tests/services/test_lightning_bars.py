"""Each epoch's value, as read from the progress bars of Lightning itself."""

import json

import pytest

import tunery as tn

pytestmark = pytest.mark.services

SCRIPT = """
import json, sys
import lightning, torch
from lightning.pytorch import callbacks, loggers

torch.manual_seed(0)
inputs, own = torch.randn(64, 4), []
data = torch.utils.data.DataLoader(list(zip(inputs, inputs.sum(1, keepdim=True))), 16)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
    def validation_step(self, batch):
        # So many metrics make Rich wrap them.
        self.log_dict({f"another_metric_{n}": 1.0 for n in range(int(sys.argv[2]))}, prog_bar=True)
        self.log("val/loss", self.training_step(batch), prog_bar=True)
    def on_train_epoch_end(self):
        own.append(float(self.trainer.callback_metrics["val/loss"]))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)

bar = getattr(callbacks, sys.argv[1])()
logger = sys.argv[3] != "none" and getattr(loggers, sys.argv[3])("logs")
trainer = lightning.Trainer(
    max_epochs=5, logger=logger, enable_checkpointing=False, callbacks=[bar]
)
trainer.fit(Model(), data, data)
open("own.txt", "w").write(json.dumps(own))
"""


@pytest.mark.parametrize(
    ("bar", "others", "logger"),
    [
        ("RichProgressBar", 30, "none"),
        ("RichProgressBar", 1, "TensorBoardLogger"),
        ("TQDMProgressBar", 1, "CSVLogger"),
    ],
)
def test_each_epoch_has_the_value_that_lightning_computed(project, bar, others, logger):
    project.write("train.py", SCRIPT)
    command = tn.Command(f"python train.py {{bar}} {others} {logger}")
    sweep = tn.run(command, {"bar": [bar]}, minimize="val_loss", quiet=True)
    own = json.loads((project / "own.txt").read_text())
    curve = {entry["step"]: entry["metrics"].get("val_loss") for entry in sweep.best.history}
    assert curve == pytest.approx(dict(enumerate(own, 1)), rel=0.01)
    assert logger == "none" or sweep.best.score == pytest.approx(own[-1], rel=1e-6)
