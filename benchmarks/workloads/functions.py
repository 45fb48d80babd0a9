"""Test functions for searches that see only final values. All are minimized, and 0 at best.

problem = PROBLEMS["mixed"]
tn.simulate(lambda config: [(1, {"loss": problem.observe(config, rng)})], problem.space, ...)
"""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Axis:
    """One parameter, in terms that each library's own can be made from."""

    low: float = 0
    high: float = 1
    log: bool = False
    integer: bool = False
    choices: tuple[Any, ...] = ()
    ordered: bool = False
    when: tuple[str, tuple[Any, ...]] | None = None
    """An earlier parameter, and the values of it that make this one active."""

    def is_active(self, config: Config) -> bool:
        return self.when is None or config.get(self.when[0]) in self.when[1]

    def share(self, value: Any) -> float:
        """Return where a value lies on the axis, from 0 to 1."""
        if self.choices:
            return self.choices.index(value) / (len(self.choices) - 1)
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def draw(self, rng: random.Random) -> Any:
        if self.choices:
            return rng.choice(self.choices)
        margin = 0.5 if self.integer else 0
        low, high = self.low - margin, self.high + margin
        value = low * (high / low) ** rng.random() if self.log else rng.uniform(low, high)
        return round(value) if self.integer else value


def tunery_space(axes: Mapping[str, Axis]) -> dict[str, Any]:
    import tunery as tn

    def parameter(axis: Axis) -> object:
        when = {"when": {axis.when[0]: list(axis.when[1])}} if axis.when else {}
        if axis.choices:
            return tn.Choice(list(axis.choices), ordered=axis.ordered, **when)
        return (tn.Int if axis.integer else tn.Float)(axis.low, axis.high, log=axis.log, **when)

    return {name: parameter(axis) for name, axis in axes.items()}


class Failure(Exception):
    """The trial crashed, as one does that runs out of memory."""


@dataclass(frozen=True)
class Problem:
    axes: Mapping[str, Axis]
    loss: Callable[[Config], float]
    """The true value, without noise. It may raise `Failure`."""
    noise: float = 0
    best: float = 0

    @property
    def space(self) -> dict[str, Any]:
        return tunery_space(self.axes)

    @cached_property
    def median(self) -> float:
        """Of random configs that don't fail."""
        rng, losses = random.Random(0), []
        while len(losses) < 2001:
            config: dict[str, Any] = {}
            for name, axis in self.axes.items():
                if axis.is_active(config):
                    config[name] = axis.draw(rng)
            try:
                losses.append(self.loss(config))
            except Failure:
                continue
        return median(losses)

    def observe(self, config: Config, rng: random.Random) -> float:
        return self.loss(config) + rng.gauss(0, self.noise)

    def regret(self, loss: float) -> float:
        return min(1, (loss - self.best) / (self.median - self.best))


def unit_axes(count: int) -> dict[str, Axis]:
    return {f"x{index}": Axis() for index in range(count)}


def offsets(config: Config, count: int) -> list[float]:
    """From an optimum whose coordinates are scattered over 0.1 to 0.9."""
    return [config[f"x{i}"] - (0.1 + 0.8 * ((0.13 + 0.618034 * i) % 1)) for i in range(count)]


def mixed(config: Config) -> float:
    """The best rate moves with the optimizer and the batch, as it does in training."""
    exponent, handicap = {
        "sgd": (-1.2, 0.25), "rmsprop": (-3.0, 0.4), "adam": (-3.4, 0.12), "lion": (-4.2, 0),
    }[config["optimizer"]]  # fmt: skip
    batch = math.log2(config["batch"] / 48)
    rate = math.log10(config["lr"]) - exponent - 0.15 * batch
    activation = {"tanh": 0.3, "relu": 0.08, "gelu": 0, "sigmoid": 0.7}[config["activation"]]
    shape = 0.04 * (config["layers"] - 6) ** 2 + 0.04 * batch**2
    return math.log1p(rate**2) + handicap + activation + shape + 2 * (config["dropout"] - 0.12) ** 2


def conditional(config: Config) -> float:
    """The branch that is best on average is not the one with the optimum."""
    shared = 0.5 * (config["features"] - 0.8) ** 2
    if config["model"] == "linear":
        return shared + 0.35 + 0.02 * (math.log10(config["penalty"]) + 3) ** 2
    if config["model"] == "forest":
        depth, leaf = (config["depth"] - 14) / 18, math.log(config["leaf"] / 3)
        return shared + 0.15 + 0.8 * depth**2 + 0.04 * leaf**2
    cost = math.log10(config["cost"]) - 1.5
    if config["kernel"] == "poly":
        return shared + 0.25 + 0.04 * cost**2 + 0.08 * (config["degree"] - 3) ** 2
    width = math.log10(config["gamma"]) + 3
    return shared + math.log1p(0.05 * cost**2 + 0.2 * (width + 0.4 * cost) ** 2)


def bowl(config: Config) -> float:
    return sum(offset**2 / (1 + index / 2) for index, offset in enumerate(offsets(config, 6)))


def sparse(config: Config) -> float:
    """Four of twenty parameters matter, in coupled pairs."""
    a, b, c, d = (offsets(config, 20)[index] for index in (3, 8, 11, 19))
    return math.sqrt(4 * (a + 0.5 * b) ** 2 + b**2 + 2 * (c - d) ** 2 + d**2)


def dense(config: Config) -> float:
    x = offsets(config, 20)
    return sum((x[index] + 0.4 * x[index - 1]) ** 2 * (1 + index % 3) for index in range(20))


def valley(config: Config) -> float:
    """Narrow and curved, with values over several orders of magnitude."""
    x = [3 * offset for offset in offsets(config, 5)]
    return math.sqrt(sum(20 * (x[i + 1] - x[i] ** 2) ** 2 + x[i] ** 2 for i in range(4)))


def multimodal(config: Config) -> float:
    """Ripples, and a wide basin that is shallower than the narrow one."""
    x = offsets(config, 4)
    ripples = sum(0.04 * (1 - math.cos(8 * math.pi * offset)) for offset in x)
    narrow = math.exp(-sum(offset**2 for offset in x) / 0.12)
    wide = 0.6 * math.exp(-sum((a - b) ** 2 for a, b in zip(x, DECOY, strict=True)) / 0.3)
    return 1 - max(narrow, wide) + ripples


DECOY = (0.5, -0.5, 0.25, -0.5)


def failing(config: Config) -> float:
    """Two fifths of the space fail, and the optimum is near their edge."""
    if config["width"] * config["batch"] > 2**16 or config["lr"] > 0.2:
        raise Failure("out of memory, or diverged")
    width, batch = math.log2(config["width"] / 600), math.log2(config["batch"] / 96)
    rate = math.log10(config["lr"] / 0.04)
    return 0.06 * width**2 + 0.05 * batch**2 + math.log1p(rate**2) + config["decay"] ** 2


PROBLEMS = {
    "mixed": Problem(
        {
            "lr": Axis(1e-5, 1, log=True),
            "optimizer": Axis(choices=("sgd", "lion", "rmsprop", "adam")),
            "activation": Axis(choices=("tanh", "relu", "gelu", "sigmoid")),
            "layers": Axis(1, 8, integer=True),
            "batch": Axis(16, 1024, log=True, integer=True),
            "dropout": Axis(0, 0.7),
        },
        mixed,
    ),
    "conditional": Problem(
        {
            "features": Axis(0.1, 1),
            "model": Axis(choices=("linear", "svm", "forest")),
            "penalty": Axis(1e-5, 10, log=True, when=("model", ("linear",))),
            "depth": Axis(2, 20, integer=True, when=("model", ("forest",))),
            "leaf": Axis(1, 64, log=True, integer=True, when=("model", ("forest",))),
            "cost": Axis(1e-3, 1e3, log=True, when=("model", ("svm",))),
            "kernel": Axis(choices=("poly", "rbf"), when=("model", ("svm",))),
            "degree": Axis(2, 6, integer=True, when=("kernel", ("poly",))),
            "gamma": Axis(1e-5, 10, log=True, when=("kernel", ("rbf",))),
        },
        conditional,
    ),
    "noisy": Problem(unit_axes(6), bowl, noise=0.06),
    "sparse-20": Problem(unit_axes(20), sparse),
    "dense-20": Problem(unit_axes(20), dense),
    "valley": Problem(unit_axes(5), valley),
    "multimodal": Problem(unit_axes(4), multimodal),
    "failing": Problem(
        {
            "width": Axis(32, 4096, log=True, integer=True),
            "batch": Axis(8, 1024, log=True, integer=True),
            "lr": Axis(1e-5, 1, log=True),
            "decay": Axis(0, 1),
        },
        failing,
    ),
}
