"""Population based training of a small torch network, on scikit-learn's handwritten digits."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import tunery as tn
from tunery.integrations.torch import set_lr

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
training = TensorDataset(images[:1400], labels[:1400])
val_images, val_labels = images[1400:], labels[1400:]


def build(lr: float) -> tuple[nn.Sequential, torch.optim.SGD, torch.optim.lr_scheduler.LRScheduler]:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.95)


def train(config: dict[str, Any]) -> None:
    model, optimizer, scheduler = tn.restore() or build(config["lr"])

    # A child is restored from its donor's checkpoint, so it has to apply its own values.
    set_lr(optimizer, config["lr"], scheduler)
    model[2].p = config["dropout"]

    for _ in tn.steps():
        model.train()
        for batch, targets in DataLoader(training, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            cross_entropy(model(batch), targets).backward()
            optimizer.step()
        scheduler.step()

        model.eval()
        with torch.no_grad():
            logits = model(val_images)
        metrics = {
            "val_loss": cross_entropy(logits, val_labels),
            "accuracy": (logits.argmax(1) == val_labels).float().mean(),
        }
        tn.report(metrics, state=(model, optimizer, scheduler))
