"""A convnet on 240 handwritten digits, some mislabelled, under a one-cycle schedule.

The loss is the error rate. This table is held out: don't develop a search on it.
"""

import numpy as np
import torch
from tables.training import Run, error_rate, evaluate, scheduled, split_digits, update
from torch import nn
from workloads.functions import Axis, Config

AXES = {
    "lr": Axis(0.01, 1, log=True),
    "weight_decay": Axis(1e-5, 0.03, log=True),
    "mixup": Axis(0.02, 2, log=True),
    "shift": Axis(0, 1),
    "erase": Axis(0, 0.3),
    "epochs": Axis(choices=(20, 30, 40), ordered=True),
}
RUNS, EXAMPLES, BATCH = 200, 240, 40


def augment(inputs: torch.Tensor, config: Config) -> torch.Tensor:
    """Move a share of the images by up to a pixel, and erase a share of the pixels."""
    count = len(inputs)
    crops = nn.functional.pad(inputs.view(-1, 8, 8), [1] * 4).unfold(1, 8, 1).unfold(2, 8, 1)
    down, across = torch.randint(3, (2, count)).where(torch.rand(count) < config["shift"], 1)
    moved = crops[torch.arange(count), down, across].flatten(1)
    return moved * (torch.rand_like(moved) >= config["erase"])


def train(config: Config, seed: int) -> Run:
    training, validation, test = split_digits(EXAMPLES, mislabelled=0.15, seed=1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    decay, epochs = config["weight_decay"], config["epochs"]
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=decay, fused=True)
    targets, valid = nn.functional.one_hot(training.labels).float(), []
    for epoch in range(epochs):
        inputs = augment(training.inputs, config)
        for number, batch in enumerate(torch.randperm(EXAMPLES).split(BATCH)):
            weight, others = rng.beta(config["mixup"], config["mixup"]), batch.roll(1)
            mixed, wanted = (each[batch].lerp(each[others], weight) for each in (inputs, targets))
            progress = (epoch + (number + 0.5) * BATCH / EXAMPLES) / epochs
            loss = nn.functional.cross_entropy(model(mixed), wanted)
            update(optimizer, loss, config["lr"] * scheduled(progress, 0.3, "cosine"))
        valid.append(evaluate(model, validation, error_rate))
    return Run(valid, [1] * epochs, evaluate(model, test, error_rate))
