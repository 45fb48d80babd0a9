"""Fits a network to a made-up function, with a number of replicas that changes as it trains."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import tunery as tn
from tunery.integrations.torch import Batches, distribute

inputs = torch.randn(18_000, 16, generator=torch.Generator().manual_seed(0))
targets = inputs[:, :4].sin().sum(dim=1, keepdim=True)
training = TensorDataset(inputs[:16_384], targets[:16_384])


def build() -> tuple[nn.Sequential, torch.optim.Adam]:
    layers = [nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)]
    model = nn.Sequential(*layers)
    return model, torch.optim.Adam(model.parameters(), lr=1e-3)


def train(config: dict[str, Any]) -> None:
    # After a resize, each replica starts here again, from the same checkpoint.
    model, optimizer = tn.restore() or build()
    parallel = distribute(model)
    batches = Batches(parallel, training, batch_size=2048)  # In all, however many share them.

    for epoch in tn.steps():
        for batch, wanted in batches.epoch(epoch):
            optimizer.zero_grad()
            mse_loss(parallel(batch), wanted).backward()
            optimizer.step()

        with torch.no_grad():
            val_loss = mse_loss(model(inputs[16_384:]), targets[16_384:])
        tn.report({"val_loss": val_loss}, state=(model, optimizer))
