"""Simulates the sweeps that the browser tests share. Their names and values hold markup."""

import math
from contextlib import suppress
from random import Random

import tunery as tn

MARKUP = '<img src="x" onerror="alert(1)"></script><!--{a|b}'
SPACE = {
    "lr": tn.Float(1e-4, 1, log=True),
    "optimizer": ["adam", "sgd", MARKUP],
    "momentum": tn.Float(0, 1, when={"optimizer": "sgd"}),
    "model": {"depth": tn.Int(1, 4), "widths": tn.Repeat([8, 16], times="depth")},
    "constructor": [None, True],
}
_SMALL_SPACE = {"x": tn.Float(0, 1), "y": tn.Float(0, 1)}
CAUSES = (KeyError, OSError, TypeError, IndexError, MemoryError, EOFError, NameError, ValueError)


def _curve(config):
    if config["optimizer"] == MARKUP and config["constructor"]:
        raise ValueError(MARKUP)
    for step in range(1, 10):
        loss = math.nan if config["lr"] > 0.3 else abs(math.log10(config["lr"]) + 2) + 1 / step
        yield 2, {"loss": loss, MARKUP: config["model"]["depth"] + config["lr"] / 100}


def simulate(path, curve=_curve, space=SPACE, **options):
    usual = {"max_steps": 9, "workers": 4, "search": "random", "seed": 1, "abort_after": 0}
    return tn.simulate(curve, space, path=path, **usual | options)


def _simulate_longer(path):
    """Confirm a sweep whose first trial was lucky, and then train its finalists longer."""
    lucks = iter([0.5])

    def curve(config):
        luck = next(lucks, 0)
        yield from ((1, {"loss": config["x"] + 1 / step - luck}) for step in range(1, 10))

    space, usual = {"x": [1, 2, 3]}, {"minimize": "loss", "search": "grid", "scheduler": "fifo"}
    simulate(path, curve, space, **usual, max_steps=3, confirm={"top": 2, "seeds": 2})
    simulate(path, curve, space, **usual, max_steps=6)


def simulate_all(folder):
    """Make one sweep of each kind below `folder`."""
    rng = Random(0)

    def noisy(config):
        loss = config["x"] + rng.gauss(0, 0.05)
        yield from ((1, {"loss": loss + 1 / step}) for step in range(1, 10))

    def failing(config):
        if config["cause"] < len(CAUSES):
            raise CAUSES[config["cause"]]("it broke")
        yield 1, {"loss": math.nan}

    pbt = {"name": "pbt", "hyperparam_mutations": ["lr"], "perturbation_interval": 2}
    small = {"space": _SMALL_SPACE, "minimize": "loss"}
    simulate(folder / "halving", minimize="loss", trials=60, budget={"trainings": 50})
    simulate(folder / "vision/cnn/full", minimize="loss", trials=20, scheduler="fifo", seed=2)
    simulate(folder / "two", minimize=["loss", MARKUP], trials=40, scheduler="fifo")
    simulate(folder / "pbt", minimize="loss", trials=6, scheduler=pbt)
    simulate(folder / "aimless", trials=5)
    with tn.Oracle(**small, max_steps=9, scheduler="fifo", path=folder / "lucky") as oracle:
        for losses in ([0.1], [1 + 1 / step for step in range(1, 10)]):
            trial = oracle.ask()
            for loss in losses:
                oracle.report(trial.id, loss)
        oracle.tell(trial.id)
    simulate(folder / "repeats", noisy, **small, trials=18, repeats=3, scheduler="fifo")
    confirm = {"confirm": {"top": 3, "seeds": 4}, "initial": [{"x": 0.9, "y": 0.5}]}
    simulate(folder / "confirmed", noisy, **small, trials=20, scheduler="fifo", **confirm)
    _simulate_longer(folder / "longer")
    with suppress(tn.TuneryError):
        space = {"cause": list(range(len(CAUSES) + 1))}
        simulate(folder / "failing", failing, space, minimize="loss", search="grid")
