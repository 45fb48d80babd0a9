"""A sweep's leases, actors and bundles on a Ray cluster.

This runs in the Ray driver's event loop. "Bundle" has two meanings here. As `Amounts`, it is Ray's
word for one replica's resources in a placement group. Otherwise it is an archive of files for
hosts.
"""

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
    """The driver's end of the connection to one actor.

    Args:
        number: Identifies the connection in messages on the pipe.
        actor: Ray's handle of the actor.
        pipe: The pipe to the controller.
        bundle: Returns the bundle of files with a given name.
    """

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
        self._has_items = asyncio.Event()

    def send(self, item: Item) -> None:
        self._outbox.put(item)
        self._has_items.set()

    async def run(self) -> End:
        """Pass items both ways until the agent ends, and return its `End`.

        Raise Ray's error if the actor dies, or `TimeoutError` if it stops answering.
        """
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
        while await self._has_items.wait():
            items = outbox.batch()
            await call_with_retries(self._actor.push, outbox.arrived, items)
            before = outbox.backlog
            outbox.acknowledge(outbox.arrived + len(items))
            self._pipe.send("arrived", self.number, before - outbox.backlog)
            if not outbox:
                self._has_items.clear()

    async def _pull(self, tasks: asyncio.TaskGroup) -> End:
        received = 0
        while True:
            items = await call_with_retries(self._actor.pull, received)
            received += len(items)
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
    """Call an actor's method, and retry while the actor can't be reached.

    The call must be safe to repeat. Raise `TimeoutError` after `patience` seconds. None means no
    limit.
    """
    async with asyncio.timeout(patience):
        while True:
            try:
                return await result_of(method.remote(*arguments))
            except ActorUnavailableError:
                await asyncio.sleep(_RETRY_PAUSE)


async def result_of(reference: Any) -> Any:
    """Await a Ray object. If this is cancelled, a later result or error is silently dropped."""
    result = asyncio.ensure_future(reference)
    result.add_done_callback(lambda _: result.cancelled() or result.exception())
    return await asyncio.shield(result)


_STOP_WAIT = 10


class RayLease:
    """One lease: a placement group, with an actor for each replica."""

    def __init__(self, name: str, shape: Request, bundle: Amounts) -> None:
        self.name, self.shape, self.bundle = name, shape, bundle
        self.stage: Literal["pending", "starting", "running", "ended"] = "pending"
        self.cause = self.log_tail = ""
        self.fault: SweepError | None = None
        """An error that any other lease would have too, or None."""
        self._ending = asyncio.Event()
        self._connections: list[ActorConnection] = []

    def end(self, cause: str, log_tail: str = "") -> None:
        """Mark the lease as ended, which makes `hold` stop its actors. The first cause is kept."""
        if self.stage != "ended":
            self.stage, self.cause, self.log_tail = "ended", cause, log_tail
            self._ending.set()

    async def hold(
        self,
        make_actor: Callable[["RayLease", dict[str, Any]], Any],
        attach: Callable[[Any], ActorConnection],
        detach: Callable[[ActorConnection, str], None],
    ) -> None:
        """Create the placement group, run its actors until the lease ends, and remove the group.

        Args:
            make_actor: Creates an actor for this lease, with the given Ray options.
            attach: Returns a new connection to an actor.
            detach: Called with a connection that has ended, and the cause.
        """
        group = ray.util.placement_group([dict(self.bundle)] * self.shape.replicas, strategy="PACK")

        async def run_actor(rank: int) -> None:
            connection, cause = None, "its Ray actor was released"
            try:
                await result_of(group.ready())
                self._enter_stage("starting")
                actor = make_actor(self, actor_options(group, rank, self.bundle))
                outcome = await call_with_retries(actor.import_outcome, patience=None)
                self._raise_if_import_failed(*outcome)
                self._enter_stage("running")
                self._connections.append(connection := attach(actor))
                end = await connection.run()
                self.end(cause := "its Ray actor ended", end.error)
            except Exception as error:
                self.end(cause := self._explain(error), summarize_error(error))
            finally:
                if connection:
                    detach(connection, cause)

        actor_tasks = [asyncio.create_task(run_actor(rank)) for rank in range(self.shape.replicas)]
        try:
            await self._ending.wait()
            # Ask the actors to stop. Ray would kill them, but miss their trials' child processes.
            for connection in self._connections:
                connection.send(End())
            if self._connections:
                await asyncio.wait(actor_tasks, timeout=_STOP_WAIT)
        finally:
            for task in actor_tasks:
                task.cancel()
            with suppress(RayError, OSError):
                ray.util.remove_placement_group(group)

    def _enter_stage(self, stage: Literal["starting", "running"]) -> None:
        """Move on to `stage`, or cancel the calling task if the lease has ended."""
        if self.stage == "ended":
            raise asyncio.CancelledError
        if self.stage != "running":
            self.stage = stage

    def _raise_if_import_failed(self, import_error: str, node: str) -> None:
        if import_error:
            raise SweepError(
                f"the Ray node at {node} can't run Tunery: {import_error}. Run "
                "`pip install tunery` on the nodes, or give the executor "
                "`runtime_env: {pip: [tunery]}`."
            )

    def _explain(self, error: Exception) -> str:
        """Return why an actor was lost. Also set `fault` if other leases would fail too."""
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
    """The driver's half of `RayProvider`, whose calls arrive through `pipe`.

    `is_refused` tells whether Ray's autoscaler has said that no node type has the given resources.
    """

    def __init__(
        self, settings: RaySettings, pipe: Pipe, is_refused: Callable[[Amounts], bool]
    ) -> None:
        self._custom = settings.resources
        self._pipe = pipe
        self._is_refused = is_refused
        # Allow a push and a pull at once, and a retry of each. Their task events are turned off,
        # since they would swamp Ray's records.
        options: dict[str, Any] = {"max_concurrency": 4, "enable_task_events": False}
        if settings.reuses_connection and settings.runtime_env:
            options["runtime_env"] = settings.runtime_env
        self._actors = ray.remote(**options)(actor_class())
        self._code = ray.put(own_code())
        self._leases: dict[str, RayLease] = {}
        self._lease_tasks: set[asyncio.Task[None]] = set()
        self._connections: dict[int, ActorConnection] = {}
        self._numbers = itertools.count()
        self._has_started = False
        self._fitted_shapes: set[Request] = set()
        """The shapes for which the cluster has had large enough nodes at some time."""
        self._packed: dict[str, asyncio.Future[str | Exception]] = {}
        self._bundles: dict[str, asyncio.Task[BundleDelivery]] = {}

    # The provider's calls

    async def check(self, shape: Request) -> None:
        """Raise `InputError` if `shape` doesn't fit the cluster, and the cluster can't grow."""
        if not (reason := self._why_too_large(shape, await _nodes())):
            return
        if await asyncio.to_thread(has_fixed_size):
            raise InputError(f"{reason}. Ask for less, or add nodes.")

    async def request(self, name: str, shape: Request) -> None:
        if name not in self._leases:
            lease = self._leases[name] = RayLease(name, shape, bundle_for(shape, self._custom))
            self._lease_tasks.add(task := asyncio.create_task(self._hold(lease)))
            task.add_done_callback(self._lease_tasks.discard)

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
        await asyncio.gather(*self._lease_tasks)

    def handle_message(self, message: Message) -> None:
        """Handle a message from the controller that needs no answer."""
        match message:
            case ("send", number, frame) if number in self._connections:
                self._connections[number].send(frame)
            case ("close", number) if number in self._connections:
                self._connections[number].send(End())
            case ("packed", name, path):
                self._packed.pop(name).set_result(path)

    # Leases

    def _why_too_large(self, shape: Request, nodes: list[Amounts]) -> str | None:
        """Return why `shape` doesn't fit on `nodes` even when they are idle, or None if it fits."""
        reason = why_unschedulable(bundle_for(shape, self._custom), shape.replicas, nodes)
        if not reason:
            self._fitted_shapes.add(shape)
        return reason

    def _state(self, lease: RayLease, nodes: list[Amounts]) -> LeaseState:
        if lease.stage == "starting":
            return LeaseState("waiting", "Ray is starting its actor")
        if lease.stage != "pending":
            return LeaseState(lease.stage, lease.cause)
        if not (reason := self._why_too_large(lease.shape, nodes)):
            wanted = describe(lease.bundle, lease.shape.replicas)
            return LeaseState("waiting", f"no Ray node has {wanted} free")
        # If the shape has fitted before, keep waiting. The lost nodes may well come back.
        if lease.shape not in self._fitted_shapes and self._is_refused(lease.bundle):
            fix = "Ask for less, or give the cluster larger nodes."
            raise SweepError(f"{reason}. Ray can add no node that would do. {fix}")
        return LeaseState("waiting", f"{reason}, so Ray has to add a node")

    async def _hold(self, lease: RayLease) -> None:
        try:
            await lease.hold(self._make_actor, self._attach, self._detach)
        except Exception as error:
            lease.fault = SweepError(f"Ray refused a placement group: {summarize_error(error)}")
            lease.end(str(lease.fault))

    def _make_actor(self, lease: RayLease, options: dict[str, Any]) -> Any:
        # Pass plain values, since the actor may have no Tunery until it has unpacked the code.
        offer = lease.name, lease.shape.cpus, lease.shape.memory, lease.shape.tpus
        return self._actors.options(**options).remote([self._code], *offer)

    def _attach(self, actor: Any) -> ActorConnection:
        connection = ActorConnection(next(self._numbers), actor, self._pipe, self._bundle)
        self._connections[connection.number], self._has_started = connection, True
        return connection

    def _detach(self, connection: ActorConnection, cause: str) -> None:
        del self._connections[connection.number]
        self._pipe.send("lost", connection.number, cause)

    # Bundles of files

    async def _bundle(self, name: str) -> BundleDelivery:
        """Return the bundle `name`. Only the first request puts it in the object store."""
        if name not in self._bundles:
            self._bundles[name] = asyncio.create_task(self._store(name))
        return await asyncio.shield(self._bundles[name])

    async def _store(self, name: str) -> BundleDelivery:
        """Ask the controller for the bundle's file, and put that in the object store."""
        packed = self._packed[name] = asyncio.get_running_loop().create_future()
        self._pipe.send("wanted", name)
        try:
            if isinstance(path := await packed, Exception):
                raise path
            return BundleDelivery(name, await asyncio.to_thread(_put_in_chunks, path))
        except Exception as error:
            return BundleDelivery(
                name, [], f"the {name} files can't be sent: {summarize_error(error)}"
            )


def _put_in_chunks(path: str) -> list[Any]:
    """Put a file in Ray's object store, and return the references to its chunks.

    Chunks let an object store that is smaller than the file pass it on.
    """
    with open(path, "rb") as file:
        return [ray.put(chunk) for chunk in iter(lambda: file.read(_CHUNK), b"")]


async def _nodes() -> list[Amounts]:
    """Return the resources of each live node."""
    return [node["Resources"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
