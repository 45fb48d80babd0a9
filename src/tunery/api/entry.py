"""The main entry points: `tn.run`, `tn.start`, `tn.load` and `tn.simulate`.

Each function imports what it needs only when it is called, so that importing this module is quick.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Unpack

from tunery.model.errors import InputError
from tunery.model.launched_job import launched_job_in

if TYPE_CHECKING:
    from tunery.api.options import SweepOptions
    from tunery.command.command import Command
    from tunery.results.sweep import Sweep

Target: TypeAlias = "Callable[[dict[str, Any]], Any] | str | Command"
NativeArguments: TypeAlias = tuple[object, Mapping[str, Any] | None, Mapping[str, Any]]
"""The target, the space and the options, in Tunery's own form."""


class ForeignSpace(Protocol):
    """Another tool's search space, such as `tunery.batchai.ParameterSweep`."""

    def as_native(self, target: object, options: Mapping[str, Any]) -> NativeArguments:
        """Return the arguments of `tn.run` that a call with this space stands for."""


Space: TypeAlias = Mapping[str, Any] | ForeignSpace


def run(target: Target, space: Space | None = None, **options: "Unpack[SweepOptions]") -> "Sweep":
    """Run a sweep to its end, and return its results.

    Tunery draws configs from `space` and runs `target` on each, in worker processes. If trials
    report their progress and `max_steps` is set, it stops poor ones early. Every result is saved in
    the sweep's folder as it arrives. To resume or extend a sweep, call `run` again with the same
    `path`.

    Args:
        target: What to tune. This is usually a function that takes the config as a dict. It returns
            its score or a dict of metrics, or calls `tn.report` after each step. To name a
            function, give `"file.py:name"` or `"package.module:name"`. To tune a script, give a
            `tn.Command`.
        space: The parameters by name, such as `{"lr": tn.Float(1e-5, 0.1, log=True)}`. A list
            stands for a choice among its items. A `tunery.batchai.ParameterSweep` is accepted too.
            Leave it out if the target gets all its values from `tn.suggest`.
        **options: The sweep's options. `tn.SweepOptions` has them all. The main ones are:

            - `minimize` or `maximize`: The name of the metric to optimize, or several names.
            - `trials`: The number of trials in the whole sweep, including earlier runs. The default
              is 100, or the whole grid, or no limit under a `budget` or a `timeout`.
            - `max_steps`: The number of steps in a full training. Early stopping needs it.
            - `budget`: What the sweep may spend, such as `{"gpu_hours": 40}`.
            - `timeout`: How long this call may run, in seconds or as in `"2h"`.
            - `workers`: How many trials run at once. The default is as many as fit.
            - `resources`: What each trial needs, such as `{"gpus": 1}`. The default is 1 CPU.
            - `path`: The sweep's folder. The default is a new, dated folder in `tunery-runs`.
            - `search`: How configs are chosen, such as `"tpe"`, `"random"` or `"grid"`. The default
              is `"auto"`.
            - `scheduler`: How far each trial runs, such as `"asha"`, or `"fifo"` for no early
              stopping. The default is `"auto"`.
            - `seed`: The seed that determines the configs and the trials' seeds.

    Returns:
        The ended `Sweep`. Its `best` is the best trial, with a `config` and a `score`, and its
        `trials` lists them all. `best` is None if no trial has a score, as after a short `timeout`.

    Raises:
        TuneryError: The input is wrong, every trial failed, or the sweep could not continue.
        KeyboardInterrupt: You pressed Ctrl-C. The running trials have saved, and the sweep can be
            resumed.

    Example:
        ```python
        import tunery as tn

        def train(config):
            weight = 0.0
            for step in tn.steps():
                weight -= config["lr"] * 2 * (weight - 3)
                tn.report({"loss": (weight - 3) ** 2})

        space = {"lr": tn.Float(1e-4, 0.5, log=True)}
        sweep = tn.run(train, space, minimize="loss", trials=8, max_steps=9, path="runs/line")
        print(sweep.best.config, sweep.best.score)
        ```
    """
    return start(target, space, **options).wait()


def start(target: Target, space: Space | None = None, **options: "Unpack[SweepOptions]") -> "Sweep":
    """Start a sweep in the background, and return it as soon as it has begun.

    This is `tn.run` without the wait. While the sweep runs, you can read its results, add or stop
    trials, and change its budget. Call its `wait()` or `await` it to get to its end. If your
    program exits first, the running trials save and the sweep can be resumed.

    Args:
        target: What to tune, as for `tn.run`.
        space: The parameters by name, as for `tn.run`.
        **options: The sweep's options, as for `tn.run`. See `tn.SweepOptions`.

    Returns:
        The running `Sweep`. Its results stay up to date.

    Raises:
        TuneryError: The input is wrong, or the sweep could not start.

    Example:
        ```python
        import tunery as tn

        def objective(config):
            return (config["x"] - 2) ** 2

        sweep = tn.start(objective, {"x": tn.Float(-10, 10)}, minimize="loss", trials=50)
        sweep.add_trial({"x": 2.5})  # Try this config next.
        print(sweep.wait().best.config)
        ```
    """
    if os.name != "posix":
        raise InputError("Tunery runs sweeps on Linux and macOS. On Windows, use it in WSL.")
    from tunery.executors.local.fork_server_handle import prestart_fork_server

    with nullcontext() if "executor" in options else prestart_fork_server():
        return _start(target, space, options)


def load(path: str | os.PathLike[str]) -> "Sweep":
    """Open a sweep to read its results.

    The sweep may have ended, or another process may still be running it. Loading runs none of the
    sweep's code.

    Args:
        path: The sweep's folder, or the `sweep_url` of a launch.

    Returns:
        A read-only `Sweep`. While the sweep runs, its results stay up to date.

    Raises:
        TuneryError: There is no sweep at `path`, or it can't be read.

    Example:
        ```python
        import tunery as tn

        sweep = tn.load("runs/line")
        for trial in sweep.trials:
            print(trial.id, trial.status, trial.score, trial.config)
        ```
    """
    from tunery.results.opening import open_sweep
    from tunery.results.sweep import Sweep

    return Sweep(open_sweep(path), is_chief=False)


def simulate(
    curve: Callable[..., Iterable[tuple[float, Mapping[str, Any]]]],
    space: Space | None = None,
    *,
    checkpoints: bool = True,
    restart_seconds: float = 0,
    speedup: Callable[[dict[str, Any], int, int], float] | None = None,
    gpus_per_node: int | None = None,
    **options: "Unpack[SweepOptions]",
) -> "Sweep":
    """Run a sweep in virtual time, to try settings out before paying for them.

    The searcher and the scheduler are the real ones. In place of training, each trial follows a
    learning curve that you supply, so hours of training take moments.

    Args:
        curve: A function of the config. It yields or returns one `(seconds, metrics)` pair for each
            step: how long the step takes, and what it reports. If it needs a second argument, it
            gets the trial's seed there.
        space: The parameters by name, as for `tn.run`.
        checkpoints: If true, trials can save, so a scheduler can pause and resume them.
        restart_seconds: How long a trial takes to resume, in virtual seconds.
        speedup: A function of a config, its number of replicas, and the number of nodes that they
            are on. It returns how many times faster the steps are than `curve` says. By default,
            that is the number of replicas.
        gpus_per_node: The GPUs in each node, to spread the workers over several nodes. By default
            there is one node.
        **options: The sweep's options, as for `tn.run`. There is one worker unless you give
            `workers`, and nothing is written unless you give `path`.

    Returns:
        The ended `Sweep`. The times in its trials' `history` are virtual seconds.

    Raises:
        TuneryError: The input is wrong, or every trial failed.

    Example:
        ```python
        import tunery as tn

        def curve(config):
            for step in range(1, 28):
                yield 60, {"loss": config["x"] + 1 / step}

        space = {"x": tn.Float(0, 1)}
        for scheduler in ("fifo", "asha"):
            sweep = tn.simulate(
                curve, space, minimize="loss", trials=30, max_steps=27, scheduler=scheduler
            )
            print(scheduler, sweep.best.score, sum(trial.step for trial in sweep.trials))
        ```
    """
    from tunery.model.options import Options
    from tunery.model.user_values import accepts
    from tunery.results.opening import absolute_folder
    from tunery.results.status import raise_if_failed
    from tunery.results.sweep import Sweep
    from tunery.runtime.plan import Plan
    from tunery.runtime.simulation import SimulatedSweep, SimulationSettings

    if not callable(curve):
        raise InputError(f"must be a function of the config, not {curve!r:.60}.", ("curve",))
    if not isinstance(restart_seconds, Real) or not 0 <= restart_seconds < math.inf:
        raise InputError(f"must be 0 or more, not {restart_seconds!r}.", ("restart_seconds",))
    if speedup is not None and not accepts(speedup, {}, 1, 1):
        raise InputError("must be a function of a config, replicas and nodes.", ("speedup",))
    if gpus_per_node is not None and (type(gpus_per_node) is not int or gpus_per_node < 1):
        cause = f"must be a whole number, 1 or more, not {gpus_per_node!r}."
        raise InputError(cause, ("gpus_per_node",))
    _, parameters, native_options = _to_native(curve, space, options)
    parsed = Options.parse(native_options)
    plan = Plan(parameters, replace(parsed, workers=parsed.workers or 1), Path.cwd())
    folder = absolute_folder(parsed.path) if parsed.path else None
    settings = SimulationSettings(checkpoints, float(restart_seconds), speedup, gpus_per_node)
    simulated = SimulatedSweep(curve, plan, folder, settings)
    raise_if_failed(simulated)
    return Sweep(simulated)


def _start(target: Target, space: Space | None, options: Mapping[str, Any]) -> "Sweep":
    # These are imported only now, so that the fork server starts up in the meantime.
    from tunery.model.options import Options
    from tunery.results.sweep import Sweep
    from tunery.runtime.plan import Plan
    from tunery.runtime.start import LiveControl, start_sweep

    native_target, parameters, options = _to_native(target, space, options)
    if launched_job := launched_job_in(os.environ):
        from tunery.runtime.shared_sweep import start_shared

        return start_shared(
            launched_job, native_target, parameters, Options.parse(options), Path.cwd()
        )
    live = start_sweep(native_target, Plan(parameters, Options.parse(options), Path.cwd()))
    return Sweep(live, LiveControl(live))


def _to_native(target: object, space: Any, options: Mapping[str, Any]) -> NativeArguments:
    """Translate the arguments if the space is a `ForeignSpace`."""
    # Look at the type, since some mappings return a value for any attribute.
    if hasattr(type(space), "as_native"):
        translated: NativeArguments = space.as_native(target, options)
        return translated
    return target, space, options
