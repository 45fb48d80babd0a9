"""An MLP on 200 handwritten digits, 35% of them mislabelled. The loss is the error rate."""

import torch
from tables.training import Run, error_rate, evaluate, scheduled, split_digits, update
from torch import nn
from workloads.functions import Axis, Config

AXES = {
    "lr": Axis(3e-4, 0.1, log=True),
    "weight_decay": Axis(1e-3, 3, log=True),
    "dropout": Axis(0, 0.7),
    "input_noise": Axis(0, 0.3),
    "width": Axis(32, 256, log=True, integer=True),
}
RUNS, STEPS, EPOCHS_A_STEP, EXAMPLES, BATCH = 270, 30, 4, 200, 50


def train(config: Config, seed: int) -> Run:
    training, validation, test = split_digits(EXAMPLES, mislabelled=0.35, seed=0)
    torch.manual_seed(seed)
    width = config["width"]
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(width, 10)
    )
    decay = config["weight_decay"]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
    epochs, valid = STEPS * EPOCHS_A_STEP, []
    for epoch in range(epochs):
        rate = config["lr"] * scheduled(epoch / epochs, 0, "cosine")
        noisy = training.inputs + config["input_noise"] * torch.randn_like(training.inputs)
        for batch in torch.randperm(EXAMPLES).split(BATCH):
            loss = nn.functional.cross_entropy(model(noisy[batch]), training.labels[batch])
            update(optimizer, loss, rate)
        if (epoch + 1) % EPOCHS_A_STEP == 0:
            valid.append(evaluate(model, validation, error_rate))
    return Run(valid, [1 + width / 128] * STEPS, evaluate(model, test, error_rate))
