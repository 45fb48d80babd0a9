"""Runs the real controller on a simulated clock, with crashes, kills and repeated messages.

`simulate_faults` is the public function. The checks in this package and Tunery's tests use `World`
directly.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tunery.controller.loop import Controller
from tunery.engine.engine import Engine
from tunery.engine.sweep_state import SweepState
from tunery.executors.simulated import Curve, SimulatedExecutor
from tunery.model.facts import Fact, HostEvent, Joined, Left, Opened, Reported
from tunery.model.options import Options
from tunery.model.resources import LOCAL, Capacity
from tunery.model.spec import Spec, Target
from tunery.model.values import Config
from tunery.record import schema
from tunery.record.writer import MemoryRecord
from tunery.results.sweep import Sweep
from tunery.runtime.backends import rules_of
from tunery.runtime.plan import Plan
from tunery.transport.messages import Envelope, Finished, Start

MACHINE = Capacity(cpus=8, memory=2**34, devices=("2", "3", "6", "7"))
_HOST = Capacity(cpus=4, memory=2**33, devices=("0", "1"))
_MOST_HOSTS = 4
_CHURN = 0.03
"""The chance at each poll that a remote host joins or leaves."""

_COMMIT = msgspec.json.Decoder(list[Fact])
_MOST_CRASHES = 30
_MOST_COMMITS = 200_000
_RESTART_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Faults:
    """The chance of each kind of fault in `simulate_faults`, from 0 to 1.

    Example:
        ```python
        from tunery.testing import Faults

        faults = Faults(crash=0.02, kill=0.02, echo=0.3)
        ```
    """

    crash: float = 0.0
    """The chance that the controller dies before a commit, and again after.

    It dies at most 30 times.
    """
    kill: float = 0.0
    """The chance that a running trial is killed, each time the controller waits for messages."""
    echo: float = 0.0
    """The chance that two earlier messages arrive again, before and after the new ones."""


def simulate_faults(
    curve: Curve,
    space: Mapping[str, Any],
    faults: Faults,
    *,
    checkpoints: bool = True,
    **options: Any,
) -> Sweep:
    """Simulate a sweep as `tn.simulate` does, but with faults.

    The simulated machine has 8 CPUs and 4 GPUs. After each crash, a new controller resumes the
    sweep from its record, which is kept in memory.

    Args:
        curve: A function that takes a config, and yields the seconds and the metrics of each step.
        space: The search space.
        faults: The chance of each kind of fault.
        checkpoints: If false, the trials can't save checkpoints.
        **options: The options of `tn.run`. The default `seed` is 0.

    Returns:
        The sweep, after it has ended.

    Example:
        ```python
        import tunery as tn
        from tunery.testing import Faults, simulate_faults


        def curve(config):
            for step in range(1, 10):
                yield 1.0, {"loss": config["x"] + 1 / step}


        space, faults = {"x": tn.Float(0, 1)}, Faults(crash=0.05)
        sweep = simulate_faults(curve, space, faults, minimize="loss", max_steps=9, trials=10)
        print(sweep.best.config)
        ```
    """
    world = World(curve, space, options, faults, checkpoints)
    world.run()
    return Sweep(world)


class _Crash(BaseException):
    """The simulated death of a controller. No `except Exception` catches it."""


class World:
    """One simulated sweep. It holds what outlasts a crash: the record and the checkpoints.

    It serves as the controller's record, and as the source that a `Sweep` reads. With
    `has_remote_hosts`, small hosts come and go instead of the one local machine.
    """

    folder = None
    is_live = False

    def __init__(
        self,
        curve: Curve,
        space: Mapping[str, Any],
        options: Mapping[str, Any],
        faults: Faults = Faults(),
        checkpoints: bool = True,
        has_remote_hosts: bool = False,
    ) -> None:
        self.has_remote_hosts = has_remote_hosts
        self.curve, self.faults, self.checkpoints = curve, faults, checkpoints
        self._space, self._options = space, {"seed": 0, **options}
        self.rng = random.Random(self._options["seed"])
        self.saved: set[str] = set()
        """The paths of the checkpoints that exist."""
        self.most_saved = 0
        self.crashes = 0
        self.facts: list[Fact] = []
        self._memory = MemoryRecord()
        self._commits = 0

    def run(self, **changes: object) -> Engine:
        """Run controllers until one ends the sweep, and return its engine.

        `changes` replaces options for this run, as when a user resumes with other options.
        """
        plan = self._plan = Plan(self._space, Options.parse(self._options | changes), Path())
        earlier = self._spec if self.facts else None
        self._spec: Spec = plan.spec(Target("curve", ""), earlier)
        self.objects = plan.space.objects
        retry_failed = plan.options.retry_failed
        while True:
            engine = self.recover()
            executor = _FaultyExecutor(self, engine.sweep_state, plan)
            controller = Controller(engine, executor, self, executor)
            opened = Opened("", engine.sweep_state.epoch + 1, self._spec, "", "", self._commits)
            try:
                controller.open(opened, retry_failed, plan.has)
                retry_failed = False
                controller.run()
            except _Crash:
                self.crashes += 1
            else:
                self._sweep_state, self.now = engine.sweep_state, engine.sweep_state.time
                return engine

    def recover(self) -> Engine:
        """Return a new engine that has replayed the record."""
        hosts = None if self.has_remote_hosts else {LOCAL: MACHINE}
        engine = self._plan.engine(self._spec, hosts, lambda: "")
        for fact in self.facts:
            engine.observe(fact)
        return engine

    # As the controller's record

    def commit(self, facts: Sequence[Fact]) -> None:
        assert self._commits < _MOST_COMMITS, "the sweep does not end"
        self._maybe_crash()
        # Through JSON and back, as they would be read from a file.
        stored = schema.from_json(schema.to_json(list(facts)), _COMMIT)
        self.facts += stored
        self._memory.commit(stored)
        self._commits += 1
        self._maybe_crash()

    def maintain(self) -> None:
        pass

    def _maybe_crash(self) -> None:
        if self.crashes < _MOST_CRASHES and self.rng.random() < self.faults.crash:
            raise _Crash

    # As a `Sweep`'s source

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        yield self._sweep_state

    def reports(self, trial: int) -> list[Reported]:
        return self._memory.reports(trial)


class _FaultyExecutor(SimulatedExecutor):
    """A simulated executor that injects faults, and checks the controller's orders."""

    def __init__(self, world: World, sweep_state: SweepState, plan: Plan) -> None:
        rules = rules_of(plan, None)
        super().__init__(world.curve, rules, world.checkpoints, _RESTART_SECONDS, _speedup)
        self.saved = world.saved
        self._world = world
        self._sweep_state = sweep_state
        self._running: dict[int, Start] = {}
        self._delivered: list[Envelope] = []
        self._demand = plan.demand
        self._hosts = [] if world.has_remote_hosts else [LOCAL]
        self._joined = 0

    def start(self, start: Start) -> None:
        assert start.trial not in self._running, "a trial runs twice at once"
        assert start.checkpoint is None or start.checkpoint in self.saved, "its checkpoint is gone"
        self._running[start.trial] = start
        assert all(host in self._hosts for host, _ in start.seats), "its host has gone"
        self._check_resources()
        super().start(start)

    def remove(self, path: str) -> None:
        in_use = {start.checkpoint for start in self._running.values()}
        in_use |= {trial.latest.path for trial in self._sweep_state.trials if trial.latest}
        assert path not in in_use, "a checkpoint in use was removed"
        super().remove(path)

    def poll(self, timeout: float | None) -> Sequence[Envelope | HostEvent]:  # type: ignore[override]
        world = self._world
        if world.has_remote_hosts and (not self._running or world.rng.random() < _CHURN):
            return [self._change_hosts()]
        if self._running and world.rng.random() < world.faults.kill:
            self.kill(world.rng.choice(sorted(self._running)))
        envelopes = super().poll(timeout)
        world.most_saved = max(world.most_saved, len(self.saved))
        for envelope in envelopes:
            if isinstance(envelope.news, Finished):
                del self._running[envelope.trial]
        self._delivered += envelopes
        if self._delivered and world.rng.random() < world.faults.echo:
            envelopes = [
                world.rng.choice(self._delivered),
                *envelopes,
                world.rng.choice(self._delivered),
            ]
        return envelopes

    def _change_hosts(self) -> HostEvent:
        """Add or remove a host at random, and return the event."""
        rng = self._world.rng
        if len(self._hosts) <= rng.randrange(_MOST_HOSTS):
            self._joined += 1
            self._hosts.append(f"host {self._joined}")
            return Joined(self._hosts[-1], f"node {self._joined % 2}", _HOST)
        host, grace = self._hosts.pop(rng.randrange(len(self._hosts))), rng.choice([0, 3])
        for trial, start in self._running.items():
            if host in dict(start.seats):
                self.kill(trial, after=grace)
        return Left(host, "its machine was taken away", grace)

    def _check_resources(self) -> None:
        """Assert that the running trials use no more workers, CPUs or GPUs than there are."""
        workers, sizes = (
            self._sweep_state.spec.workers,
            [len(s.seats) for s in self._running.values()],
        )
        assert not workers or len(sizes) <= workers, "more trials run than there are workers"
        if most := self._demand.most_replicas:
            least = self._demand.least.replicas
            assert least <= min(sizes) <= max(sizes) <= most, "a trial is outside its range"
            assert not workers or sum(sizes) <= workers * least, "the pool is overdrawn"
        cpus: defaultdict[str, float] = defaultdict(float)
        gpus: defaultdict[tuple[str, str], float] = defaultdict(float)
        for trial, start in self._running.items():
            allocation = self._sweep_state.trial(trial).allocation
            assert allocation is not None
            assert len(start.seats) == allocation.replicas, "only some replicas have a place"
            for host, devices in start.seats:
                cpus[host] += start.cpus
                for device in devices or ():
                    gpus[host, device] += min(1, allocation.gpus or 0)
        if self._world.has_remote_hosts or not workers:
            assert max(cpus.values()) <= (_HOST if self._world.has_remote_hosts else MACHINE).cpus
        assert max(gpus.values(), default=0) <= 1, "a GPU is given out twice"


def _speedup(config: Config, replicas: int, nodes: int) -> float:
    """Return how much faster replicas make a step. Some configs scale well, and some slow down."""
    friction = random.Random(repr(config)).choice([0, 0.1, 0.6])
    return replicas / (1 + friction * nodes * replicas * (replicas - 1))
