"""What the trainings behind our own tables share."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits


class Run(NamedTuple):
    valid: list[float]
    """The validation loss after each step."""
    seconds: list[float]
    """Each step's cost. It is counted from the work done, so the machine's load can't change it."""
    test: float
    """The final model's loss on data that the search never sees."""


class Examples(NamedTuple):
    inputs: torch.Tensor
    labels: torch.Tensor


@cache
def split_digits(examples: int, mislabelled: float, seed: int) -> list[Examples]:
    """Return the training, validation and test sets. Only the first has wrong labels."""
    generator = torch.Generator().manual_seed(seed)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=generator)
    inputs, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(digits)[order]
    wrong = round(examples * mislabelled)
    labels[:wrong] = (labels[:wrong] + torch.randint(1, 10, (wrong,), generator=generator)) % 10
    sizes = [examples, 500, len(digits) - examples - 500]
    return list(map(Examples, inputs.split(sizes), labels.split(sizes)))


def scheduled(progress: float, warmup: float, decay: str) -> float:
    """Return the share of the peak learning rate at this share of the training."""
    if progress < warmup:
        return progress / warmup
    left = (1 - progress) / (1 - warmup)
    return {"constant": 1, "linear": left, "cosine": math.sin(left * math.pi / 2) ** 2}[decay]


def update(optimizer: torch.optim.Optimizer, loss: torch.Tensor, rate: float) -> None:
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def error_rate(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (outputs.argmax(dim=1) != labels).float().mean()


def evaluate(
    model: torch.nn.Module,
    examples: Examples,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = torch.nn.functional.cross_entropy,
) -> float:
    model.eval()
    with torch.no_grad():
        value = float(loss(model(examples.inputs), examples.labels))
    model.train()
    return value
