"""A sweep's leases, parcels and lines, in a driver that is connected to Ray."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal

import ray
from ray.exceptions import ActorUnavailableError, RayError, RuntimeEnvSetupError

from tunery.executors.ray.actor import actor_class, own_code
from tunery.executors.ray.actor_agent import (
    MAX_SILENCE,
    BundleDelivery,
    BundleRequest,
    End,
    Item,
    Outbox,
)
from tunery.executors.ray.connecting import Message, Pipe, RaySettings, has_fixed_size
from tunery.executors.remote.provider import LeaseState
from tunery.jobs.ray_jobs.bundles import Amounts, bundle_for, describe, why_unschedulable
from tunery.jobs.ray_jobs.node import summarize_error
from tunery.jobs.ray_jobs.replicas import actor_options
from tunery.model.errors import InputError, SweepError
from tunery.model.resources import Request

_RETRY_PAUSE = 0.2


class ActorConnection:
    def __init__(
        self,
        number: int,
        actor: Any,
        pipe: Pipe,
        bundle: Callable[[str], Awaitable[BundleDelivery]],
    ) -> None:
        self.number = number
        self._actor = actor
        self._pipe = pipe
        self._bundle = bundle
        self._outbox = Outbox()
        self._has_mail = asyncio.Event()

    def send(self, item: Item) -> None:
        self._outbox.put(item)
        self._has_mail.set()

    async def carry(self) -> End:
        """Until the host ends. Raises Ray's error if the actor dies, or `TimeoutError`."""
        try:
            async with asyncio.TaskGroup() as tasks:
                pushing = tasks.create_task(self._push())
                end = await self._pull(tasks)
                pushing.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return end

    async def _push(self) -> None:
        outbox = self._outbox
        while await self._has_mail.wait():
            items = outbox.batch()
            await call_with_retries(self._actor.push, outbox.arrived, items)
            before = outbox.backlog
            outbox.acknowledge(outbox.arrived + len(items))
            self._pipe.send("arrived", self.number, before - outbox.backlog)
            if not outbox:
                self._has_mail.clear()

    async def _pull(self, tasks: asyncio.TaskGroup) -> End:
        heard = 0
        while True:
            items = await call_with_retries(self._actor.pull, heard)
            heard += len(items)
            if frames := [item for item in items if isinstance(item, bytes)]:
                self._pipe.send("heard", self.number, frames)
            for item in items:
                if isinstance(item, End):
                    return item
                if isinstance(item, BundleRequest):
                    tasks.create_task(self._deliver(item.bundle))

    async def _deliver(self, name: str) -> None:
        self.send(await self._bundle(name))


async def call_with_retries(
    method: Any, *arguments: object, patience: float | None = MAX_SILENCE
) -> Any:
    """Makes a call that is safe to repeat, through a break in the network."""
    async with asyncio.timeout(patience):
        while True:
            try:
                return await result_of(method.remote(*arguments))
            except ActorUnavailableError:
                await asyncio.sleep(_RETRY_PAUSE)


async def result_of(reference: Any) -> Any:
    """If this is cancelled, the result or error that comes later is dropped without a word."""
    result = asyncio.ensure_future(reference)
    result.add_done_callback(lambda _: result.cancelled() or result.exception())
    return await asyncio.shield(result)


_STOP_WAIT = 10


class RayLease:
    def __init__(self, name: str, shape: Request, bundle: Amounts) -> None:
        self.name, self.shape, self.bundle = name, shape, bundle
        self.stage: Literal["pending", "starting", "running", "ended"] = "pending"
        self.cause = self.log_tail = ""
        self.fault: SweepError | None = None
        """What would go wrong with any other lease too."""
        self._ending = asyncio.Event()
        self._connections: list[ActorConnection] = []

    def end(self, cause: str, log_tail: str = "") -> None:
        if self.stage != "ended":
            self.stage, self.cause, self.log_tail = "ended", cause, log_tail
            self._ending.set()

    async def hold(
        self,
        make_actor: Callable[["RayLease", dict[str, Any]], Any],
        tie: Callable[[Any], ActorConnection],
        untie: Callable[[ActorConnection, str], None],
    ) -> None:
        group = ray.util.placement_group([dict(self.bundle)] * self.shape.replicas, strategy="PACK")

        async def host(rank: int) -> None:
            connection, cause = None, "its Ray actor was released"
            try:
                await result_of(group.ready())
                self._reach("starting")
                actor = make_actor(self, actor_options(group, rank, self.bundle))
                self._refuse_if_lacking(*await call_with_retries(actor.lack, patience=None))
                self._reach("running")
                self._connections.append(connection := tie(actor))
                end = await connection.carry()
                self.end(cause := "its Ray actor ended", end.error)
            except Exception as error:
                self.end(cause := self._explain(error), summarize_error(error))
            finally:
                if connection:
                    untie(connection, cause)

        hosts = [asyncio.create_task(host(rank)) for rank in range(self.shape.replicas)]
        try:
            await self._ending.wait()
            # Ray would kill the actors outright, and miss what their trials had started.
            for connection in self._connections:
                connection.send(End())
            if self._connections:
                await asyncio.wait(hosts, timeout=_STOP_WAIT)
        finally:
            for task in hosts:
                task.cancel()
            with suppress(RayError, OSError):
                ray.util.remove_placement_group(group)

    def _reach(self, stage: Literal["starting", "running"]) -> None:
        if self.stage == "ended":
            raise asyncio.CancelledError
        if self.stage != "running":
            self.stage = stage

    def _refuse_if_lacking(self, lack: str, node: str) -> None:
        if lack:
            raise SweepError(
                f"the Ray node at {node} can't run Tunery: {lack}. Run `pip install tunery` on "
                "the nodes, or give the executor `runtime_env: {pip: [tunery]}`."
            )

    def _explain(self, error: Exception) -> str:
        if isinstance(error, SweepError):
            self.fault = error
        elif isinstance(error, RuntimeEnvSetupError | ValueError | TypeError):
            self.fault = SweepError(f"Ray could not set up a worker: {summarize_error(error)}")
        if isinstance(error, TimeoutError):
            return "its Ray actor fell silent"
        if getattr(error, "preempted", False):
            return "its Ray node was preempted"
        return "its Ray node died" if "node has died" in str(error) else "its Ray actor died"


_CHUNK = 16_000_000


class RayCluster:
    def __init__(
        self, settings: RaySettings, pipe: Pipe, is_refused: Callable[[Amounts], bool]
    ) -> None:
        self._custom = settings.resources
        self._pipe = pipe
        self._is_refused = is_refused
        # A push and a pull at once, and room for repeats. Their events would swamp Ray's records.
        options: dict[str, Any] = {"max_concurrency": 4, "enable_task_events": False}
        if settings.is_users and settings.runtime_env:
            options["runtime_env"] = settings.runtime_env
        self._actors = ray.remote(**options)(actor_class())
        self._code = ray.put(own_code())
        self._leases: dict[str, RayLease] = {}
        self._holding: set[asyncio.Task[None]] = set()
        self._connections: dict[int, ActorConnection] = {}
        self._numbers = itertools.count()
        self._has_started = False
        self._has_fitted: set[Request] = set()
        self._packed: dict[str, asyncio.Future[str | Exception]] = {}
        self._bundles: dict[str, asyncio.Task[BundleDelivery]] = {}

    # The provider's calls

    async def check(self, shape: Request) -> None:
        if not (reason := self._excess(shape, await _nodes())):
            return
        if await asyncio.to_thread(has_fixed_size):
            raise InputError(f"{reason}. Ask for less, or add nodes.")

    async def request(self, name: str, shape: Request) -> None:
        if name not in self._leases:
            lease = self._leases[name] = RayLease(name, shape, bundle_for(shape, self._custom))
            self._holding.add(task := asyncio.create_task(self._hold(lease)))
            task.add_done_callback(self._holding.discard)

    async def list_leases(self) -> dict[str, LeaseState]:
        leases = list(self._leases.values())
        fault = next((lease.fault for lease in leases if lease.fault), None)
        # Once any actor has started, a fault is one node's, and its lease is replaced.
        if fault and not self._has_started:
            raise fault
        nodes = await _nodes() if any(lease.stage == "pending" for lease in leases) else []
        return {lease.name: self._state(lease, nodes) for lease in leases}

    async def log_tail(self, name: str) -> str:
        return self._leases[name].log_tail if name in self._leases else ""

    async def release(self, names: list[str]) -> None:
        for name in names:
            if lease := self._leases.pop(name, None):
                lease.end("it was released")

    async def close(self) -> None:
        await self.release(list(self._leases))
        await asyncio.gather(*self._holding)

    def hear(self, message: Message) -> None:
        match message:
            case ("send", number, frame) if number in self._connections:
                self._connections[number].send(frame)
            case ("close", number) if number in self._connections:
                self._connections[number].send(End())
            case ("packed", name, path):
                self._packed.pop(name).set_result(path)

    # Leases

    def _excess(self, shape: Request, nodes: list[Amounts]) -> str | None:
        reason = why_unschedulable(bundle_for(shape, self._custom), shape.replicas, nodes)
        if not reason:
            self._has_fitted.add(shape)
        return reason

    def _state(self, lease: RayLease, nodes: list[Amounts]) -> LeaseState:
        if lease.stage == "starting":
            return LeaseState("waiting", "Ray is starting its actor")
        if lease.stage != "pending":
            return LeaseState(lease.stage, lease.cause)
        if not (reason := self._excess(lease.shape, nodes)):
            wanted = describe(lease.bundle, lease.shape.replicas)
            return LeaseState("waiting", f"no Ray node has {wanted} free")
        # Nodes that were there and are lost may well come back.
        if lease.shape not in self._has_fitted and self._is_refused(lease.bundle):
            fix = "Ask for less, or give the cluster larger nodes."
            raise SweepError(f"{reason}. Ray can add no node that would do. {fix}")
        return LeaseState("waiting", f"{reason}, so Ray has to add a node")

    async def _hold(self, lease: RayLease) -> None:
        try:
            await lease.hold(self._make_actor, self._tie, self._untie)
        except Exception as error:
            lease.fault = SweepError(f"Ray refused a placement group: {summarize_error(error)}")
            lease.end(str(lease.fault))

    def _make_actor(self, lease: RayLease, options: dict[str, Any]) -> Any:
        # Plain values, since the actor may have no Tunery until it has unpacked the code.
        offer = lease.name, lease.shape.cpus, lease.shape.memory, lease.shape.tpus
        return self._actors.options(**options).remote([self._code], *offer)

    def _tie(self, actor: Any) -> ActorConnection:
        connection = ActorConnection(next(self._numbers), actor, self._pipe, self._bundle)
        self._connections[connection.number], self._has_started = connection, True
        return connection

    def _untie(self, connection: ActorConnection, cause: str) -> None:
        del self._connections[connection.number]
        self._pipe.send("lost", connection.number, cause)

    # Parcels

    async def _bundle(self, name: str) -> BundleDelivery:
        if name not in self._bundles:
            self._bundles[name] = asyncio.create_task(self._store(name))
        return await asyncio.shield(self._bundles[name])

    async def _store(self, name: str) -> BundleDelivery:
        packed = self._packed[name] = asyncio.get_running_loop().create_future()
        self._pipe.send("wanted", name)
        try:
            if isinstance(path := await packed, Exception):
                raise path
            return BundleDelivery(name, await asyncio.to_thread(_put, path))
        except Exception as error:
            return BundleDelivery(
                name, [], f"the {name} files can't be sent: {summarize_error(error)}"
            )


def _put(path: str) -> list[Any]:
    """In chunks, so that an object store smaller than the file can pass it on."""
    with open(path, "rb") as file:
        return [ray.put(chunk) for chunk in iter(lambda: file.read(_CHUNK), b"")]


async def _nodes() -> list[Amounts]:
    return [node["Resources"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
