"""Seeded sweeps of every shape, among faults. TUNERY_SWEEPS=10000 makes a long run of it."""

import math
import os
import random
from collections import Counter

import pytest

import tunery as tn
from tunery.analysis.history import history_of
from tunery.core.appearance import status_of
from tunery.model import facts
from tunery.model.configs import config_key
from tunery.model.trials import ENDED
from tunery.store.schema import to_json

from support.chaos import Faults, World

SWEEPS = int(os.environ.get("TUNERY_SWEEPS", 200))
BATCH = 25
SPACE = {"x": tn.Float(0, 1), "size": [1, 2, 3]}


def random_scheduler(rng):
    return rng.choice(
        [
            {"name": "fifo"},
            {"name": "asha", "grace_period": rng.randint(1, 3)},
            {"name": "asha", "reduction_factor": rng.choice([2, 4, 1.5])},
        ]
    )


def random_curve(rng, max_steps):
    trouble, every = rng.choice([0, 0, 0.1, 0.5]), rng.choice([1, 1, 1, 2, 5])

    def curve(config):
        own = random.Random(config["x"])
        fate = own.choice(["nan", "raise", "short"]) if own.random() < trouble else None
        turn = own.randint(1, max_steps)
        for step in range(1, max_steps + 1):
            if step >= turn and fate == "raise":
                raise MemoryError
            if step > turn and fate == "short":
                return
            loss = math.nan if step >= turn and fate == "nan" else config["x"] + own.random() / step
            is_scored = step % every == 0 or step in (1, max_steps)
            yield own.choice([0, 0.5, 1, 7]), {"loss": loss} if is_scored else {"other": 1}

    return curve


def random_world(seed):
    rng = random.Random(seed)
    max_steps = rng.choice([1, 2, 5, 9, 10, 27])
    options = {
        rng.choice(["minimize", "maximize"]): "loss",
        "score": rng.choice(["last", "last", "best", "mean"]),
        "max_steps": max_steps,
        "trials": rng.randint(1, 30),
        "search": rng.choice(["random", "sobol"]),
        "scheduler": random_scheduler(rng),
        "workers": rng.choice([None, 1, 2, 3, 7]),
        "resources": rng.choice([None, {"cpus": "size"}, {"gpus": 0.5}, {"gpus": "size"}]),
        "retries": rng.choice([0, 0, 2]),
        "keep": rng.choice([0, 1, 3, "all"]),
        "trial_timeout": rng.choice([None, None, None, 30]),
        "abort_after": 0,
    }
    faults = Faults(*(rng.choice([0, chance]) for chance in (0.03, 0.03, 0.3)))
    return World(random_curve(rng, max_steps), SPACE, options, faults, seed, rng.random() < 0.8)


def check(world):
    live = world.run().ledger
    recorded, spec = world.facts, live.spec

    assert live.closed.ending == "finished"
    assert len(live.trials) == spec.trials
    assert all(status_of(trial, live, False)[0] in ENDED for trial in live.trials)
    assert all(trial.reason and trial.step <= spec.max_steps for trial in live.trials)
    assert len({config_key(trial.config) for trial in live.trials}) == len(live.trials)

    assert set(Counter(live.endings).values()) <= {1}
    over = set()
    for fact in recorded:
        assert not (isinstance(fact, facts.Launched) and fact.trial in over)
        if isinstance(fact, facts.Ended) and fact.status in ENDED:
            over.add(fact.trial)

    assert world.saved == set(live.holders)
    if spec.keep.best is not None:
        assert len(world.saved) <= spec.keep.best

    for trial in live.trials:
        reports = [f for f in recorded if isinstance(f, facts.Reported) and f.trial == trial.id]
        steps = [entry["step"] for entry in history_of(trial, reports)]
        assert steps == list(range(1, trial.step + 1))

    rebuilt = world.recover(world.plan).ledger
    assert to_json(rebuilt.trials) == to_json(live.trials)
    assert +rebuilt.counts == +live.counts


@pytest.mark.parametrize("first", range(0, SWEEPS, BATCH))
def test_a_sweep_always_ends_within_its_limits_and_matches_its_record(first):
    for seed in range(first, first + BATCH):
        try:
            check(random_world(seed))
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
