"""Simulated sweeps whose truth is known, and the advice that each gets."""

import math
from random import Random

import tunery as tn
from tunery.analysis.advice import advice_on
from tunery.analysis.history import history_of

SPACE = {
    "lr": tn.Float(1e-5, 1e-1, log=True),
    "dropout": tn.Float(0, 0.5),
    "layers": tn.Int(2, 6),
    "idle": tn.Float(2, 3),
    "kind": ["a", "b"],
}
MARKS = {"bound": "improve toward it", "ranks": "Ranks at step", "noise": "as tied"}


def advice(seed, best_lr=-3, early=0.0, haste=0.0, jitter=0.0, luck=0.0, steps=1, **options):
    """Simulate a sweep, and return the advice that it gets.

    `early` weighs a random term that fades, and `haste` a fading gain from a high learning rate.
    `jitter` is the noise in each step, and `luck` the noise in each run. The best dropout is at its
    natural bound, and `idle` changes nothing.
    """
    random = Random(seed)

    def curve(config):
        power = math.log10(config["lr"])
        final = (power - best_lr) ** 2 / 4 + config["dropout"] + (config["layers"] - 4) ** 2 / 10
        final += 0.1 * (config["kind"] == "a") + random.gauss(0, luck)
        start = 1 + random.gauss(0, early) - haste * power
        for step in range(1, steps + 1):
            yield 1, {"loss": final + start * 0.3 ** (step - 1) + random.gauss(0, jitter)}

    options = {"search": "random", "scheduler": "fifo", "max_steps": steps, **options}
    source = tn.simulate(curve, SPACE, minimize="loss", seed=seed, **options)._source
    with source.reading() as sweep_state:
        return advice_on(
            sweep_state, lambda id: history_of(sweep_state.trial(id), source.reports(id))
        )


def rate(kind, seeds, **landscape):
    """Return the share of the seeds whose sweep gets this kind of advice."""
    given = (advice(seed, **landscape) for seed in range(seeds))
    return sum(any(MARKS[kind] in sentence for sentence in each) for each in given) / seeds
