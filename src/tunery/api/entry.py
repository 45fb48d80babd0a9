"""`tn.run`, `tn.start`, `tn.load` and `tn.simulate`."""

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
NativeArguments: TypeAlias = tuple[object, Mapping[str, Any], Mapping[str, Any]]
"""A target, a space and options."""


class ForeignSpace(Protocol):
    """Another tool's search space, such as `tunery.batchai.ParameterSweep`."""

    def as_native(self, target: object, options: Mapping[str, Any]) -> NativeArguments:
        """Return the arguments of `tn.run` that a call with this space stands for."""


Space: TypeAlias = Mapping[str, Any] | ForeignSpace


def run(target: Target, space: Space, **options: "Unpack[SweepOptions]") -> "Sweep":
    """Runs a sweep to its end, or goes on with the one at `path`, and returns it.

    Args:
        target: A function of the config, `"file.py:name"`, `"package.module:name"` or a `Command`.
        space: Parameters by name, such as `{"lr": tn.Float(1e-5, 0.1, log=True), "depth": [2, 4]}`.
            Or a `tunery.batchai.ParameterSweep`.
        options: Most often `minimize` or `maximize` (one metric or more), `trials`, `max_steps`,
            `budget`, `workers`, `resources` and `path`. `SweepOptions` has them all.

    Raises:
        TuneryError: The input is wrong, every trial failed, or the sweep could not go on.
        KeyboardInterrupt: After Ctrl-C, once the running trials have saved.
    """
    return start(target, space, **options).wait()


def start(target: Target, space: Space, **options: "Unpack[SweepOptions]") -> "Sweep":
    """As `run`, but returns once the sweep has begun. It can be steered, waited for or awaited."""
    if os.name != "posix":
        raise InputError("Tunery runs sweeps on Linux and macOS. On Windows, use it in WSL.")
    from tunery.executors.local.fork_server_handle import prestart_fork_server

    with nullcontext() if "executor" in options else prestart_fork_server():
        return _start(target, space, options)


def _start(target: Target, space: Space, options: Mapping[str, Any]) -> "Sweep":
    # These load only now, while the fork server is starting beside them.
    from tunery.model.options import Options
    from tunery.results.sweep import Sweep
    from tunery.runtime.plan import Plan
    from tunery.runtime.start import LiveControl, start_sweep

    native_target, parameters, options = _native(target, space, options)
    if launched_job := launched_job_in(os.environ):
        from tunery.runtime.shared_sweep import start_shared

        return start_shared(
            launched_job, native_target, parameters, Options.parse(options), Path.cwd()
        )
    live = start_sweep(native_target, Plan(parameters, Options.parse(options), Path.cwd()))
    return Sweep(live, LiveControl(live))


def load(path: str | os.PathLike[str]) -> "Sweep":
    """Opens the sweep in a folder or at a launch's URL, live or ended. It runs none of its code."""
    from tunery.results.opening import open_sweep
    from tunery.results.sweep import Sweep

    return Sweep(open_sweep(path), is_chief=False)


def simulate(
    curve: Callable[[dict[str, Any]], Iterable[tuple[float, Mapping[str, Any]]]],
    space: Space,
    *,
    checkpoints: bool = True,
    restart_seconds: float = 0,
    speedup: Callable[[dict[str, Any], int, int], float] | None = None,
    gpus_per_node: int | None = None,
    **options: "Unpack[SweepOptions]",
) -> "Sweep":
    """Runs a sweep in virtual time, to try settings out before paying for them.

    Args:
        curve: For a config, gives each step's length in seconds and its metrics.
        space: As for `run`.
        checkpoints: Whether trials can save, and so be paused.
        restart_seconds: What it costs a trial to resume.
        speedup: For a config, its replicas and the nodes that they are on, how many times faster
            its steps are than `curve` says. By default, as many times as there are replicas.
        gpus_per_node: Spreads the workers' GPUs over nodes of this size. By default there is one.
        options: As for `run`. There is one worker unless `workers` is given, and nothing is
            written unless `path` is.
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
    _, parameters, native_options = _native(curve, space, options)
    parsed = Options.parse(native_options)
    plan = Plan(parameters, replace(parsed, workers=parsed.workers or 1), Path.cwd())
    folder = absolute_folder(parsed.path) if parsed.path else None
    conditions = SimulationSettings(checkpoints, float(restart_seconds), speedup, gpus_per_node)
    simulated = SimulatedSweep(curve, plan, folder, conditions)
    raise_if_failed(simulated)
    return Sweep(simulated)


def _native(target: object, space: Any, options: Mapping[str, Any]) -> NativeArguments:
    """Translate the arguments if the space is a `ForeignSpace`."""
    # The type is asked, since some mappings make up any attribute.
    if hasattr(type(space), "as_native"):
        translated: NativeArguments = space.as_native(target, options)
        return translated
    return target, space, options
