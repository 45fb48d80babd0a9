"""An ordinary script that fits a polynomial to a noisy sine wave, and prints how it is doing."""

import argparse
import math
import random

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--degree", type=int, default=3)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--decay", action="store_true", help="lower the learning rate over time")
args = parser.parse_args()

random.seed(0)
points = [random.uniform(-1, 1) for _ in range(1000)]
rows = [
    ([x**power for power in range(args.degree + 1)], math.sin(4 * x) + random.gauss(0, 0.1))
    for x in points
]
training, validation = rows[:800], rows[800:]
weights = [0.0] * (args.degree + 1)


def error(features: list[float], target: float) -> float:
    return sum(w * f for w, f in zip(weights, features, strict=True)) - target


for epoch in range(1, args.epochs + 1):
    lr = args.lr / math.sqrt(epoch) if args.decay else args.lr
    for features, target in training:
        change = lr * error(features, target)
        weights = [w - change * f for w, f in zip(weights, features, strict=True)]
    loss = sum(abs(error(*row)) for row in validation) / len(validation)
    print(f"epoch {epoch}: val_loss={loss:.5f}")
