"""PBT against random search with constant learning rates, at equal steps, on real training.

A network learns by SGD with small batches from labels that a random teacher network draws. The
labels are noisy, so a high rate makes quick progress early and only a low one settles late.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import tunery as tn
from tunery.integrations.torch import set_lr

POPULATION, MAX_STEPS = 8, 30
BATCHES_A_STEP, BATCH_SIZE = 100, 16
FEATURES, CLASSES = 16, 10
SPACE = {"lr": tn.Float(1e-3, 1, log=True)}

# Synchronous, so that the results don't depend on which worker is the quicker.
PBT = {"name": "pbt", "hyperparam_mutations": ["lr"], "synch": True}
BASELINE = "Random search"
METHODS = {
    BASELINE: "fifo",
    "PBT": PBT,
    "PBT, factors 2 and 0.5": PBT | {"perturbation_factors": [2, 0.5]},
}

Examples = tuple[Tensor, Tensor]


class Result(NamedTuple):
    steps: int
    val_loss: float
    test_loss: float
    test_accuracy: float


def make_data(*sizes: int) -> tuple[list[Examples], float]:
    """A data set of each size, and the teacher's own loss on the last: the floor for a student."""
    rng = torch.Generator().manual_seed(0)
    hidden = torch.randn(FEATURES, 32, generator=rng) / FEATURES**0.5
    output = torch.randn(32, CLASSES, generator=rng)
    sets = []
    for size in sizes:
        inputs = torch.randn(size, FEATURES, generator=rng)
        logits = (inputs @ hidden).tanh() @ output
        labels = logits.softmax(1).multinomial(1, generator=rng).flatten()
        sets.append((inputs, labels))
    return sets, cross_entropy(logits, labels).item()


@torch.no_grad()
def evaluate(model: nn.Module, examples: Examples) -> tuple[float, float]:
    inputs, labels = examples
    logits = model(inputs)
    return cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def tune(scheduler: object, seed: int, data: Sequence[Examples], folder: Path) -> Result:
    (inputs, labels), validation, test = data
    tally = folder / "steps"

    def train(config: dict[str, Any]) -> None:
        model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES))
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
        model, optimizer = tn.restore() or (model, optimizer)
        set_lr(optimizer, config["lr"])
        for _ in tn.steps():
            for rows in torch.randint(len(inputs), (BATCHES_A_STEP, BATCH_SIZE)):
                optimizer.zero_grad()
                cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()
            # Counted here, so that a step which is done twice or thrown away counts too.
            with tally.open("a") as file:
                file.write(".")
            tn.report({"val_loss": evaluate(model, validation)[0]}, state=(model, optimizer))

    best = tn.run(
        train,
        SPACE,
        minimize="val_loss",
        search="random",
        scheduler=scheduler,
        trials=POPULATION,
        max_steps=MAX_STEPS,
        seed=seed,
        workers=2,
        reuse=True,
        path=folder / "sweep",
        quiet=True,
    ).best
    return Result(tally.stat().st_size, best.score, *evaluate(best.restore()[0], test))


def mean_and_error(values: Sequence[float], style: str = ".3f") -> str:
    error = statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):{style}} ± {error:{style.lstrip('+')}}"


def row(method: str, results: list[Result], baseline: list[Result]) -> list[str]:
    steps, val_losses, test_losses, accuracies = zip(*results, strict=True)
    gaps = [loss - other.test_loss for loss, other in zip(test_losses, baseline, strict=True)]
    wins = f"lower in {sum(gap < 0 for gap in gaps)} of {len(gaps)}"
    return [
        method,
        " to ".join(map(str, sorted({min(steps), max(steps)}))),
        mean_and_error(val_losses),
        mean_and_error(test_losses),
        mean_and_error(accuracies, ".1%"),
        "" if method == BASELINE else f"{mean_and_error(gaps, '+.3f')}, {wins}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    seeds = parser.parse_args().seeds
    if seeds < 2:
        parser.error("a standard error needs 2 seeds or more")

    torch.set_num_threads(1)
    data, floor = make_data(50_000, 5_000, 20_000)
    results: dict[str, list[Result]] = {method: [] for method in METHODS}
    for seed in range(seeds):
        for method, scheduler in METHODS.items():
            with tempfile.TemporaryDirectory() as folder:
                results[method].append(tune(scheduler, seed, data, Path(folder)))

    heads = ["Method", "Steps run", "Validation loss", "Test loss", "Test accuracy"]
    heads.append("Test loss against random search, seed by seed")
    rows = [row(method, results[method], results[BASELINE]) for method in METHODS]
    for cells in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(cells)} |")
    print(f"\nMean ± standard error over {seeds} seeds. The teacher's test loss is {floor:.3f}.")


if __name__ == "__main__":
    main()
