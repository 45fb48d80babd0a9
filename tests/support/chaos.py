"""The real controller in virtual time, among faults: crashes, kills, and messages sent twice."""

import random
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tunery.api import algorithms
from tunery.api.plan import Plan
from tunery.api.sites import rules_of
from tunery.controller.loop import Controller
from tunery.core.engine import Engine
from tunery.core.slots import Slots
from tunery.executors.simulated import SimulatedExecutor
from tunery.model import facts
from tunery.model.options import Options
from tunery.model.resources import Capacity
from tunery.model.spec import Target
from tunery.protocol.messages import Finished
from tunery.store import schema

FACTS = msgspec.json.Decoder(list[facts.Fact])
MACHINE = Capacity(cpus=8, memory=2**34, devices=("2", "3", "6", "7"))


class Crash(BaseException):
    pass


@dataclass
class Faults:
    """Chances: for each commit, and for each poll."""

    crash: float = 0.0
    kill: float = 0.0
    echo: float = 0.0
    most_crashes: int = 30


@dataclass
class World:
    """What outlasts a crash: the record, as text, and the checkpoints."""

    curve: object
    space: dict
    options: dict
    faults: Faults = field(default_factory=Faults)
    seed: int = 0
    checkpoints: bool = True
    scheduler: object = None
    """Makes a scheduler to use in place of the one that the options name."""

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.commits = []
        self.saved = set()
        self.crashes = 0

    @property
    def facts(self):
        return [fact for commit in self.commits for fact in schema.from_json(commit, FACTS)]

    def run(self, **changes):
        """Runs controllers until one ends the sweep, and returns its engine."""
        plan = Plan(self.space, Options.parse({"seed": self.seed} | self.options | changes), Path())
        while True:
            engine = self.recover(plan)
            executor = _WatchedExecutor(self, engine, plan)
            controller = Controller(engine, executor, self, executor)
            spec = plan.spec(Target("curve", ""))
            opened = facts.Opened(engine.ledger.epoch + 1, spec, "", "", len(self.commits))
            try:
                controller.open(opened, plan.options.retry_failed and not self.crashes)
                controller.run()
            except Crash:
                self.crashes += 1
            else:
                self.plan = plan
                return engine

    def recover(self, plan):
        spec = plan.spec(Target("curve", ""))
        engine = Engine(
            self.scheduler() if self.scheduler else algorithms.build_scheduler(spec.scheduler),
            algorithms.build_searcher(spec.search, plan.space, spec.seed),
            Slots(MACHINE, spec.workers),
            plan.demand,
            lambda: "",
        )
        for fact in self.facts:
            engine.observe(fact)
        return engine

    def commit(self, new):
        self._maybe_crash()
        self.commits.append(schema.to_json(list(new)))
        self._maybe_crash()

    def tend(self):
        pass

    def _maybe_crash(self):
        if self.crashes < self.faults.most_crashes and self.rng.random() < self.faults.crash:
            raise Crash


class _WatchedExecutor(SimulatedExecutor):
    """Checks the controller's promises from the workers' side, and makes trouble."""

    def __init__(self, world, engine, plan):
        super().__init__(world.curve, rules_of(plan, None), world.checkpoints, restart=0.5)
        self.saved = world.saved
        self._world = world
        self._ledger = engine.ledger
        self._running = {}
        self._heard = []

    def start(self, start):
        assert start.trial not in self._running
        assert start.checkpoint is None or start.checkpoint in self.saved
        self._running[start.trial] = start
        self._check_resources()
        super().start(start)

    def remove(self, path):
        assert path not in {start.checkpoint for start in self._running.values()}
        assert not any(trial.latest and trial.latest.path == path for trial in self._ledger.trials)
        super().remove(path)

    def poll(self, timeout):
        rng, faults = self._world.rng, self._world.faults
        if self._running and rng.random() < faults.kill:
            self.kill(rng.choice(sorted(self._running)))
        envelopes = super().poll(timeout)
        for envelope in envelopes:
            if isinstance(envelope.news, Finished):
                del self._running[envelope.trial]
        self._heard += envelopes
        if self._heard and rng.random() < faults.echo:
            envelopes = [rng.choice(self._heard), *envelopes, rng.choice(self._heard)]
        return envelopes

    def _check_resources(self):
        workers = self._ledger.spec.workers
        if workers:
            assert len(self._running) <= workers
        else:
            assert sum(start.cpus for start in self._running.values()) <= MACHINE.cpus
        allocations = [self._ledger.trial(trial).allocation for trial in self._running]
        for device in MACHINE.devices:
            assert sum(min(a.gpus, 1) for a in allocations if device in (a.devices or ())) <= 1
