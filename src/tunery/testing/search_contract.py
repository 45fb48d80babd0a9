"""`check_searcher`, which simulates random sweeps and asserts what must hold of every search."""

import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

from tunery.engine.sweep_state import SweepState
from tunery.executors.simulated import Curve
from tunery.model.values import Config, Metrics, config_key
from tunery.space.grid import Grid
from tunery.space.parameters import Choice, Float, Int, Normal, Repeat, Value
from tunery.space.space import Space
from tunery.testing.world import Faults, World

_SPACES: list[tuple[dict[str, Any], list[str]]] = [
    (
        {
            "rate": Float(1e-5, 1, log=True),
            "drop": Float(0, 0.5, step=0.1),
            "batch": Int(8, 512, log=True, step=8),
            "shift": Normal(0, 2),
            "shape": Choice([[1, 2], {"kind": "wide"}, None, True, 1], weights=[3, 1, 1, 1, 1]),
            "model": {"size": Choice(["s", "m", "l"], ordered=True), "tags": Value(["a"])},
        },
        [],
    ),
    (
        {
            "optimizer": ["adam", "sgd"],
            "momentum": Float(0, 1, when={"optimizer": "sgd"}),
            "layers": Int(1, 3),
            "skip": Choice([True, False], when="layers >= 2"),
            "widths": Repeat(Int(1, 64, log=True), times="layers"),
        },
        [],
    ),
    (
        {"width": Int(1, 32), "heads": [1, 2, 4], "x": Float(-1, 1)},
        ["width % heads == 0", "x < 0.5"],
    ),
    ({"a": Int(1, 3), "b": ["p", "q"], "c": Int(0, 1, when={"b": "q"})}, ["a + c != 2"]),
    ({"only": 1}, []),
]
"""The spaces to search, each with its constraints."""


def check_searcher(search: object, seeds: Iterable[int] = range(50)) -> None:
    """Test a searcher on one simulated sweep for each seed. Each sweep is run twice.

    The sweeps vary in spaces, objectives, workers and schedulers. Their trials fail and report NaN,
    and their workers and controllers are killed. Each sweep must end, and use up its budget or else
    its space. It must try only new configs that are in the space and meet the constraints. Both
    runs must try the same configs.

    Args:
        search: Any value of the `search` option. An object is started many times.
        seeds: One seed for each sweep. Any five in a row cover all of the spaces.

    Raises:
        AssertionError: A sweep broke a rule. A note on the error names its seed.

    Example:
        ```python
        from tunery.testing import check_searcher

        check_searcher("tpe", seeds=range(5))
        ```
    """
    for seed in seeds:
        try:
            first, again = (_run(search, seed) for _ in range(2))
            assert first == again, "the same seed gave other configs. Draw from `problem.seed`"
        except AssertionError as error:
            error.add_note(f"in the sweep with seed {seed}")
            raise


def _run(search: object, seed: int) -> list[Config]:
    """Simulate and check the sweep of one seed, and return the configs that it tried."""
    rng = random.Random(seed)
    space, constraints = _SPACES[seed % len(_SPACES)]
    scheduler = rng.choice(["fifo", "auto", "asha", {"name": "asha", "promote": True}, "bohb"])
    options: dict[str, Any] = {
        **rng.choice(
            [{"minimize": "loss"}, {"maximize": "loss"}, {"minimize": "loss", "maximize": "speed"}]
        ),
        "search": search,
        "scheduler": scheduler,
        "constraints": constraints,
        "initial": rng.choice([[], [{}]]),
        "max_steps": rng.choice([1, 3, 4]),
        "trials": rng.choice([16, 24]),
        "workers": rng.choice([1, 1, 2, 5]),
        "retries": rng.choice([0, 1]),
        "abort_after": 0,
        "seed": seed,
    }
    faults = Faults(crash=rng.choice([0, 0.02]), kill=rng.choice([0, 0.02]))
    curve = _random_curve(rng.choice([0, 0.2, 0.2, 0.9]), options["max_steps"])
    sweep_state = (
        World(curve, space, options, faults, checkpoints=rng.random() < 0.8).run().sweep_state
    )
    _check(sweep_state, Space(space, constraints))
    return [trial.config for trial in sweep_state.trials]


def _random_curve(fault_chance: float, max_steps: int) -> Curve:
    """Return a curve function whose trials raise or turn NaN with the given chance."""

    def curve(config: Config) -> Iterator[tuple[float, Metrics]]:
        trial_rng = random.Random(repr(config))
        fault = trial_rng.choice(["nan", "raise"]) if trial_rng.random() < fault_chance else None
        fault_step, level = trial_rng.randint(1, max_steps), round(trial_rng.random(), 1)
        for step in range(1, max_steps + 1):
            if step >= fault_step and fault == "raise":
                raise MemoryError
            loss = math.nan if step >= fault_step and fault else level + 1 / step
            yield trial_rng.choice([0.5, 1, 7]), {"loss": loss, "speed": trial_rng.random()}

    return curve


def _check(sweep_state: SweepState, space: Space) -> None:
    assert sweep_state.closed is not None
    assert sweep_state.closed.ending == "finished", (
        f"{sweep_state.closed.reason}\n{sweep_state.closed.error}"
    )
    configs = [trial.config for trial in sweep_state.trials]
    for config in configs:
        whole = space.complete(config, [0.5] * space.dimensions)
        assert config_key(whole) == config_key(config), f"{config} is not in the space"
        assert space.allows(config), f"{config} breaks a constraint"
    assert len(set(map(config_key, configs))) == len(configs), "a config ran twice"
    size = Grid(space, every_value=True).size if space.finite else None
    due = min(sweep_state.spec.trials or math.inf, size or math.inf)
    assert len(configs) == due, f"the search ended after {len(configs)} of {due} trials"
