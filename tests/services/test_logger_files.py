"""Objectives that only the frameworks' own loggers have: TensorBoard's event files and CSV."""

import csv
import json
import struct
import sys

import pytest

import tunery as tn
from tunery.worker.commands.files.events import STEP, EventSource

from support.tensorflow_python import tensorflow_python

pytestmark = pytest.mark.services

EPISODES = """
import json, random, sys
from %s import SummaryWriter
seed = int(sys.argv[1])
random.seed(seed)
writer = SummaryWriter("runs/shared", filename_suffix=str(seed))
writer.add_text("settings", "episodic_return")
step, curve = 0, []
for episode in range(8):
    step += (length := random.randint(10, 200))
    writer.add_scalar("charts/episodic_return", length, step)
    writer.add_scalar("losses/value_loss", 0.5, step)
    curve.append([step, length])
writer.close()
json.dump(curve, open(f"curve-{seed}", "w"))
"""

LIGHTNING = """
import sys, lightning, torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("train_loss", loss, on_epoch=True)
        return loss
    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), float(sys.argv[1]))

data = torch.utils.data.DataLoader(torch.randn(32, 2), 8)
loggers = [CSVLogger("csv", sys.argv[1]), TensorBoardLogger("events", sys.argv[1])]
options = {"enable_progress_bar": False, "log_every_n_steps": 2, "accelerator": "cpu"}
lightning.Trainer(max_epochs=3, logger=loggers, **options).fit(Model(), data, data)
"""

KERAS = """
import sys, keras, numpy
x = numpy.random.rand(32, 2)
model = keras.Sequential([keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(float(sys.argv[1])), "mse")
callbacks = [keras.callbacks.TensorBoard("logs"), keras.callbacks.CSVLogger(sys.argv[1] + ".csv")]
model.fit(x, x.sum(1), epochs=3, validation_split=0.5, verbose=0, callbacks=callbacks)
"""

TWO_FOLDERS = """
import sys
from tensorboard.summary import Writer
for folder, offset in (("train", 10), ("validation", 0)):
    writer = Writer(f"logs/{folder}")
    for index, step in enumerate(sys.argv[1].split()):
        writer.add_scalar("loss", index + offset, int(step))
    writer.close()
"""


def run(project, script, values, python=sys.executable, metrics=None, **goal):
    project.write("train.py", script)
    command = tn.Command([python, "train.py", "{x}"], metrics=metrics)
    options = {"workers": 2, "search": "grid", "scheduler": "fifo", "quiet": True}
    return tn.run(command, {"x": values}, path=project / "run", **options, **goal).trials


def curve(trial, name):
    return [[e["step"], e["metrics"][name]] for e in trial.history if name in e["metrics"]]


def column(file, name):
    with open(file) as rows:
        return [float(row[name]) for row in csv.DictReader(rows) if row[name]]


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_trials_that_share_a_folder_follow_their_own_steps(project, module):
    for trial in run(project, EPISODES % module, [1, 2], maximize="episodic_return"):
        own = json.loads((project / f"curve-{trial.config['x']}").read_text())
        assert curve(trial, "episodic_return") == own


def test_lightning_with_two_loggers_and_no_bar(project):
    for trial in run(project, LIGHTNING, [0.1, 0.01], minimize="val_loss"):
        own = column(project / f"csv/{trial.config['x']}/version_0/metrics.csv", "val_loss")
        assert curve(trial, "val_loss") == [[step, value] for step, value in enumerate(own, 1)]


def test_the_folder_tells_keras_validation_from_its_training(project):
    name = "validation/epoch_loss"
    for trial in run(project, KERAS, [0.1, 0.01], tensorflow_python(), minimize=name):
        steps, values = zip(*curve(trial, name), strict=True)
        assert steps == (1, 2, 3)
        assert values == pytest.approx(column(project / f"{trial.config['x']}.csv", "val_loss"))


def test_a_tag_in_two_folders_is_refused(project):
    with pytest.raises(tn.TuneryError, match=r"logs/train.*logs/validation.*validation/loss"):
        run(project, TWO_FOLDERS, [1], minimize="loss")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [("0 1 2", [0, 1, 2]), ("0 0 0", [0, 1, 2]), ("0 50 100", [1, 2]), ("0", [0])],
)
def test_step_zero_is_before_training_only_if_steps_count_work(project, steps, expected):
    file = {"validation/loss": {"file": "logs/*/*tfevents*"}}
    [trial] = run(project, TWO_FOLDERS, [steps], metrics=file, minimize="validation/loss")
    assert curve(trial, "validation/loss") == [[n, v] for n, v in enumerate(expected, 1)]


def test_an_event_is_read_only_when_it_is_whole():
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(step=3, summary={"value": [{"tag": "loss", "simple_value": 0.5}]})
    data = event.SerializeToString()
    record = struct.pack("<QI", len(data), 0) + data + bytes(4)
    source = EventSource("events.out.tfevents.1")
    assert not any(source.feed(bytes([byte])) for byte in record[:-1])
    [row] = source.feed(record[-1:])
    assert (row.metrics, row.counters[STEP].value) == ({"loss": 0.5}, 3)
