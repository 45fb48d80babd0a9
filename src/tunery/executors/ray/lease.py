"""One placement group and its actors, from the asking to the removal."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError

from tunery.executors.ray.items import End
from tunery.executors.ray.tether import Tether, persist, result_of
from tunery.jobs.ray_jobs.bundles import Amounts
from tunery.jobs.ray_jobs.errors import gist
from tunery.jobs.ray_jobs.replicas import actor_options
from tunery.model.errors import SweepError
from tunery.model.resources import Request

_STOP_WAIT = 10


class Lease:
    def __init__(self, name: str, shape: Request, bundle: Amounts) -> None:
        self.name, self.shape, self.bundle = name, shape, bundle
        self.stage: Literal["pending", "starting", "running", "ended"] = "pending"
        self.cause = self.last_words = ""
        self.fault: SweepError | None = None
        """What would go wrong with any other lease too."""
        self._ending = asyncio.Event()
        self._tethers: list[Tether] = []

    def end(self, cause: str, last_words: str = "") -> None:
        if self.stage != "ended":
            self.stage, self.cause, self.last_words = "ended", cause, last_words
            self._ending.set()

    async def hold(
        self,
        make_actor: Callable[["Lease", dict[str, Any]], Any],
        tie: Callable[[Any], Tether],
        untie: Callable[[Tether, str], None],
    ) -> None:
        group = ray.util.placement_group([dict(self.bundle)] * self.shape.replicas, strategy="PACK")

        async def host(rank: int) -> None:
            tether, cause = None, "its Ray actor was released"
            try:
                await result_of(group.ready())
                self._reach("starting")
                actor = make_actor(self, actor_options(group, rank, self.bundle))
                self._refuse_if_lacking(*await persist(actor.lack, patience=None))
                self._reach("running")
                self._tethers.append(tether := tie(actor))
                end = await tether.carry()
                self.end(cause := "its Ray actor ended", end.error)
            except Exception as error:
                self.end(cause := self._explain(error), gist(error))
            finally:
                if tether:
                    untie(tether, cause)

        hosts = [asyncio.create_task(host(rank)) for rank in range(self.shape.replicas)]
        try:
            await self._ending.wait()
            # Ray would kill the actors outright, and miss what their trials had started.
            for tether in self._tethers:
                tether.send(End())
            if self._tethers:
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
            self.fault = SweepError(f"Ray could not set up a worker: {gist(error)}")
        if isinstance(error, TimeoutError):
            return "its Ray actor fell silent"
        if getattr(error, "preempted", False):
            return "its Ray node was preempted"
        return "its Ray node died" if "node has died" in str(error) else "its Ray actor died"
