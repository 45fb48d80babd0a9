"""`check_scheduler`, which simulates random sweeps and asserts what must hold of every sweep."""

import math
import operator
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from tunery.analysis.history import history_of
from tunery.analysis.outcomes import best_trial, pareto_trials
from tunery.engine.engine import Engine
from tunery.engine.status import status_of
from tunery.engine.sweep_state import SweepState
from tunery.executors.simulated import Curve
from tunery.model import facts
from tunery.model.spec import POPULATIONS
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Config, Metrics, config_key
from tunery.record.schema import to_json
from tunery.space.parameters import Float, Int
from tunery.space.space import Space
from tunery.testing.world import Faults, World

SPACE = {"x": Float(0, 1), "size": Int(1, 3)}


def check_scheduler(
    scheduler: object, seeds: Iterable[int] = range(100), *, needs_checkpoints: bool = False
) -> None:
    """Test a scheduler on one simulated sweep for each seed.

    The sweeps vary in trials, workers, resources, replicas, steps, objectives and repeats. Their
    trials fail, end early, report NaN and are resized. Their workers and controllers are killed,
    and their machines come and go. Each sweep must end, keep within its budget and resources, lose
    no checkpoint in use, and be rebuilt exactly from its record.

    Args:
        scheduler: Any value of the `scheduler` option. The space has a float `x` and an int `size`.
        seeds: One seed for each sweep.
        needs_checkpoints: If true, leave out the sweeps whose trials can't save.

    Raises:
        AssertionError: A sweep broke a rule. A note on the error names its seed.

    Example:
        ```python
        from tunery.testing import check_scheduler

        check_scheduler({"name": "asha", "promote": True}, seeds=range(5))
        ```
    """
    for seed in seeds:
        try:
            check(random_world(scheduler, seed, needs_checkpoints))
        except AssertionError as error:
            error.add_note(f"in the sweep with seed {seed}")
            raise


def random_world(scheduler: object, seed: int, needs_checkpoints: bool) -> World:
    """Return a simulation whose options, curves and faults are drawn from the seed."""
    rng = random.Random(seed)
    max_steps = rng.choice([1, 2, 5, 9, 10, 27])
    options: dict[str, Any] = {
        rng.choice(["minimize", "maximize"]): "loss",
        "score": rng.choice(["last", "last", "best", "mean"]),
        "max_steps": max_steps,
        "trials": rng.choice([1, 2, 3, 5, 8, 13, 21, 34]),
        "scheduler": scheduler,
        # A model takes longer than all the rest of a simulated sweep.
        "search": "sobol" if seed % 5 else "auto",
        "workers": rng.choice([None, 1, 2, 3, 7]),
        "resources": rng.choice([None, {"cpus": "size"}, {"gpus": 0.5}, {"gpus": "size"}]),
        "retries": rng.choice([0, 0, 2]),
        "keep": rng.choice([0, 1, 3, "all"]),
        "trial_timeout": rng.choice([None, None, None, 30]),
        "stop": rng.choice([None, None, None, {"trial_plateau": 4}]),
        "abort_after": 0,
        "seed": seed,
    }
    crash, kill, echo = (rng.choice([0, chance]) for chance in (0.02, 0.02, 0.3))
    checkpoints = rng.random() < 0.8 or needs_checkpoints
    faults = Faults(crash=crash, kill=kill, echo=echo)
    if rng.random() < 0.3:
        options |= {"maximize": [*["loss"] * ("maximize" in options), "speed"]}
    # Populations, which are the schedulers that need checkpoints, refuse `repeats`.
    if rng.random() < 0.25 and not needs_checkpoints and _name_of(scheduler) not in POPULATIONS:
        repeats = rng.choice([2, 3])
        options |= {"repeats": repeats, "trials": max(repeats, options["trials"])}
    curve, has_remote_hosts = _random_curve(rng, max_steps), False
    if seed % 3 == 1:
        options["resources"], has_remote_hosts = _random_replicas(rng), rng.random() < 0.4
    return World(curve, SPACE, options, faults, checkpoints, has_remote_hosts)


def _random_replicas(rng: random.Random) -> dict[str, Any]:
    """Return a random `resources` option that gives each trial several replicas."""
    shapes: list[dict[str, Any]] = [{}, {"gpus": 1}, {"gpus": 0.5}, {"cpus": "size", "gpus": 1}]
    replicas = rng.choice([2, [1, 2], [1, 4], [1, 4], [1, 100], [2, 5]])
    erratic = {"allocate": _erratic} if replicas != 2 and rng.random() < 0.3 else {}
    return {**rng.choice(shapes), "replicas": replicas, **erratic}


def _erratic(trial: TrialState, room: int) -> int | None:
    """Ask for an arbitrary number of replicas, as a user's `allocate` function might."""
    return random.Random(trial.id * 100 + trial.step).choice([None, 0, 1, 2, 3, room, 99])


def _name_of(scheduler: object) -> str:
    return str(scheduler.get("name") if isinstance(scheduler, Mapping) else scheduler).lower()


def _random_curve(rng: random.Random, max_steps: int) -> Curve:
    """Return a curve function whose trials may raise, turn NaN, end early or skip metrics."""
    fault_chance, every = rng.choice([0, 0, 0.1, 0.5]), rng.choice([1, 1, 1, 2, 5])
    noise = rng.choice([0, 1, 1])

    def curve(config: Config) -> Iterator[tuple[float, Metrics]]:
        trial_rng = random.Random(config["x"])
        fault = (
            trial_rng.choice(["nan", "raise", "short"])
            if trial_rng.random() < fault_chance
            else None
        )
        fault_step = trial_rng.randint(1, max_steps)
        speed_from = fault_step if config["size"] == 1 else 1
        for step in range(1, max_steps + 1):
            if step >= fault_step and fault == "raise":
                raise MemoryError
            if step > fault_step and fault == "short":
                return
            loss = round(config["x"], 1) + noise * trial_rng.random() / step
            metrics = {"samples": 10.0 * step}
            if step % every == 0 or step in (1, max_steps):
                metrics["loss"] = math.nan if step >= fault_step and fault == "nan" else loss
            if step >= speed_from:
                metrics["speed"] = (
                    math.nan if config["x"] < fault_chance / 4 else config["x"] / config["size"]
                )
            yield trial_rng.choice([0, 0.5, 1, 7]), metrics

    return curve


def check(world: World) -> None:
    """Run the simulation, and assert everything that must hold of a sweep."""
    engine = world.run()
    sweep_state = engine.sweep_state
    assert sweep_state.closed is not None
    assert sweep_state.closed.ending == "finished", (
        f"{sweep_state.closed.reason}\n{sweep_state.closed.error}"
    )
    _check_trials(sweep_state, world.reports)
    _check_nothing_ran_again(world.facts)
    _check_resizes(world)
    assert world.saved == set(sweep_state.holders), "checkpoints were left behind"
    kept = [trial for trial in sweep_state.trials if trial.held]
    keep = sweep_state.spec.keep
    assert len(kept) <= (math.inf if keep.best is None or keep.front else keep.best)
    _check_recovery(engine, world.recover())


def _check_trials(sweep_state: SweepState, reports: Callable[[int], list[facts.Reported]]) -> None:
    spec = sweep_state.spec
    originals = [trial for trial in sweep_state.trials if trial.parent is None]
    assert 0 < len(originals) <= (spec.trials or math.inf), "the budget was not kept to"
    # Each exploit follows a step of training, and few steps should be for nothing.
    assert sweep_state.children <= 20 * len(originals) * (spec.max_steps or 1), "exploits run away"
    searched = [config_key(trial.config) for trial in originals if trial.origin == "search"]
    assert len(set(searched)) == len(searched), "a config ran twice"
    runs = Counter(config_key(trial.config) for trial in originals if trial.origin != "scheduler")
    assert max(runs.values(), default=0) <= spec.repeats or sweep_state.children, "too many repeats"
    best = best_trial(sweep_state.trials, spec)
    if best and None not in best.others:
        assert pareto_trials(sweep_state.trials, spec)[0].id == best.id, (
            "the best is not on the front"
        )
    for trial in sweep_state.trials:
        assert status_of(trial, sweep_state, is_live=False)[0] in ENDED
        assert trial.status != "pending", f"trial {trial.id} was made, and never run"
        assert trial.reason, f"trial {trial.id} is {trial.status} with no reason"
        assert trial.step <= (trial.max_steps or math.inf)
        first = 0 if None in trial.starts else trial.inherited
        steps = [entry["step"] for entry in history_of(trial, reports(trial.id))]
        assert steps == list(range(int(first) + 1, int(trial.step) + 1)), "a history has gaps"


def _check_nothing_ran_again(recorded: Iterable[facts.Fact]) -> None:
    over: set[int] = set()
    for fact in recorded:
        if isinstance(fact, facts.Launched | facts.Ended):
            assert fact.trial not in over, f"trial {fact.trial} ran after it had ended"
        if isinstance(fact, facts.Ended) and fact.status in ENDED:
            over.add(fact.trial)


def _check_resizes(world: World) -> None:
    """Assert that a resized trial leaves at the report where it was told to, with no more steps."""
    resizing: set[int] = set()
    for fact in world.facts:
        if isinstance(fact, facts.Halted) and fact.replicas is not None:
            assert world.checkpoints, f"trial {fact.trial} can't save, and was resized"
            resizing.add(fact.trial)
        elif isinstance(fact, facts.Reported):
            assert fact.trial not in resizing, f"trial {fact.trial} trained on after its resize"
        elif isinstance(fact, facts.Ended):
            resizing.discard(fact.trial)


def _check_recovery(live: Engine, rebuilt: Engine) -> None:
    """Assert that an engine which replayed the record is in the same state as the live one."""
    assert to_json(rebuilt.sweep_state.trials) == to_json(live.sweep_state.trials)
    assert rebuilt.sweep_state.spending == live.sweep_state.spending
    assert +rebuilt.sweep_state.counts == +live.sweep_state.counts
    assert _contents(rebuilt.scheduler) == _contents(live.scheduler), (
        "the scheduler differs from one that only observed the record. Change it in `observe` alone"
    )
    if live.allocator and rebuilt.allocator:
        assert not live.allocator.pool.held, "replicas were not given back"
        for part in ("timings", "outlook"):
            learned = (
                getattr(engine.allocator.policy, part, None)
                for engine in (live, rebuilt)
                if engine.allocator
            )
            assert operator.eq(*map(_contents, learned)), f"the allocator's {part} were not rebuilt"


def _contents(value: Any) -> object:
    """Convert an object and all that it holds to plain data, which can be compared by value."""
    if hasattr(value, "tolist"):
        return _contents(value.tolist())
    if isinstance(value, Mapping):
        return {repr(key): _contents(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple | deque):
        return [_contents(item) for item in value]
    if isinstance(value, Space | SweepState) or callable(value):
        return type(value).__name__
    if isinstance(value, random.Random):
        return value.getstate()
    if not hasattr(value, "__dict__"):
        return repr(value)
    # A cached property follows from the rest, whether or not it has been computed yet.
    kind = type(value)
    fields = vars(value).items()
    return _contents({k: v for k, v in fields if type(getattr(kind, k, 0)) is not cached_property})
