"""The sweep behind `tn.simulate`: the real controller, with an executor in virtual time."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tunery.controller.ports import Checkpoints
from tunery.engine.slots import HostSlots
from tunery.engine.sweep_state import SweepState
from tunery.executors.simulated import Curve, SimulatedExecutor, Speedup
from tunery.model.errors import InputError
from tunery.model.facts import Joined, Opened, Reported
from tunery.model.resources import LOCAL, Capacity
from tunery.model.spec import Target
from tunery.model.user_values import accepts
from tunery.model.values import revive
from tunery.record.reader import RecordReader, find_sweep
from tunery.record.writer import MemoryRecord
from tunery.runtime.backends import InProcessBackend, rules_of
from tunery.runtime.plan import Plan
from tunery.runtime.startup import build_controller, build_memory_controller, dispatcher_for

# Only `workers` limits a simulation.
_HUGE_HOST = {LOCAL: Capacity(1e6, memory=2**60, devices=tuple(map(str, range(1024))), tpus=1024)}


class SimulationSettings(NamedTuple):
    """The arguments of `tn.simulate` that are not a sweep's options."""

    checkpoints: bool
    restart: float
    """Seconds that a trial takes to resume."""
    speedup: Speedup | None
    gpus_per_node: int | None


class SimulatedSweep:
    """An ended simulation, and the `SweepSource` for its results. Creating one runs it."""

    is_live = False

    def __init__(
        self, curve: Curve, plan: Plan, folder: Path | None, settings: SimulationSettings
    ) -> None:
        self.folder = folder
        speedup = settings.speedup
        hosts = _nodes(plan, settings.gpus_per_node) if settings.gpus_per_node else _HUGE_HOST
        self.objects: Mapping[str, object] = plan.space.objects
        executor = SimulatedExecutor(
            lambda config, *seed: curve(revive(config, self.objects), *seed),
            rules_of(plan, folder),
            settings.checkpoints,
            settings.restart,
            speedup and (lambda config, *shape: speedup(revive(config, self.objects), *shape)),
            takes_seed=not accepts(curve, {}) and accepts(curve, {}, 0),
        )
        memory = self._memory = MemoryRecord()
        dispatcher = dispatcher_for(plan, folder, _show)
        with ExitStack() as cleanup:
            if dispatcher:
                cleanup.callback(dispatcher.wait)
            backend = _SimulatedBackend(executor, hosts)
            if folder:
                controller = build_controller(plan, backend, folder, cleanup, _ignore, dispatcher)
            else:
                controller = build_memory_controller(plan, backend, memory, cleanup, dispatcher)
            controller.run()
        self._sweep_state = controller.engine.sweep_state
        self.now = self._sweep_state.time

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        yield self._sweep_state

    def reports(self, trial: int) -> list[Reported]:
        if self.folder is None:
            return self._memory.reports(trial)
        return RecordReader(find_sweep(self.folder, self._sweep_state.sweep)).reports(trial)


class _SimulatedBackend(InProcessBackend):
    """The backend of a simulation. Its executor also keeps track of the simulated checkpoints."""

    secrets = None

    def __init__(self, executor: SimulatedExecutor, hosts: Mapping[str, Capacity]) -> None:
        super().__init__(Target("a simulation", code=""), executor)
        self.hosts = hosts
        self._checkpoints = executor

    def open(self, sweep_state: SweepState, opened: Opened) -> Checkpoints:
        self._checkpoints.saved.update(sweep_state.holders)
        return self._checkpoints


def _nodes(plan: Plan, gpus: int) -> dict[str, Capacity]:
    """Return enough nodes, with `gpus` GPUs each, to hold all the workers' replicas."""
    least = plan.demand.least
    if plan.demand.varies or not least.gpus or least.gpus > gpus:
        raise InputError(
            f"a replica must ask for a fixed number of GPUs, up to {gpus}. "
            "Give `resources` such as {gpus: 1, replicas: [1, 8]}.",
            ("gpus_per_node",),
        )
    node = replace(_HUGE_HOST[LOCAL], devices=tuple(map(str, range(gpus))))
    replicas_per_node = HostSlots(Joined("", "", node)).places(least)
    count = math.ceil((plan.options.workers or 1) * least.replicas / replicas_per_node)
    return {f"node-{number}": node for number in range(1, count + 1)}


def _show(notice: str) -> None:
    print(notice, file=sys.stderr)


def _ignore(notice: str) -> None:
    pass
