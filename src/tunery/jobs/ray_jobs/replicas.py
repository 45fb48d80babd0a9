"""Running a Ray job's replicas as actors in a placement group.

The job's driver calls `run`, and copies the replicas' output to its own.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunery.jobs import supervision
from tunery.jobs.ray_jobs import node
from tunery.jobs.ray_jobs.node import summarize_error

_LOST_STATUS = -signal.SIGKILL
"""A replica whose actor died counts as killed, so that the job can restart."""
_SILENT_WAIT_SECONDS = 5
"""How long a job waits for room before it says so in its log."""


class TuneryReplica:
    """The Ray actor that runs one replica's command as a child process."""

    def describe_node(self) -> tuple[str, str | None]:
        """Return an address for this replica, and a message if its node lacks libraries."""
        [port] = supervision.free_ports(1)
        address = supervision.address(ray.util.get_node_ip_address(), port)
        return address, node.missing_libraries_error()

    def start(self, argv: Sequence[str], grace: float, variables: Mapping[str, str]) -> None:
        self._log, name = tempfile.mkstemp(prefix="tunery-replica-")
        self._offset = 0
        with open(name, "ab") as output:
            os.unlink(name)
            self._process = subprocess.Popen(
                supervision.wrapper_command(argv, grace),
                env={"PYTHONUNBUFFERED": "1", **node.environment(), **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ray kills a dead actor's group, and would miss the rest.
            )

    def poll(self) -> tuple[int | None, bytes]:
        """Return the exit status, or None while the command runs, and its new output.

        An unfinished line is held back, so that the lines of different replicas don't mix.
        """
        status = self._process.poll()
        output = os.pread(self._log, os.fstat(self._log).st_size - self._offset, self._offset)
        if status is None:
            output = output[: max(output.rfind(b"\n"), output.rfind(b"\r")) + 1]
        self._offset += len(output)
        return status, output

    def terminate(self) -> None:
        self._process.terminate()


class _ReplicaHandle:
    """The driver's `ReplicaProcess` for one actor. Polling it also prints the actor's output."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            try:
                self._status, output = ray.get(self._actor.poll.remote())
            except RayActorError as error:
                self._status = _report_lost(error)
            else:
                # Ray serves no log that has a byte which is not UTF-8.
                sys.stdout.buffer.write(output.decode(errors="replace").encode())
                sys.stdout.flush()
        return self._status

    def terminate(self) -> None:
        with suppress(RayActorError):
            ray.get(self._actor.terminate.remote())


def connect() -> None:
    ray.init(logging_level="ERROR")


def run(
    bundles: list[dict[str, float]],
    argv: Sequence[str],
    grace: float,
    is_stopped: Callable[[], bool],
) -> int:
    """Run the command once in each bundle, and return the job's exit status."""
    group = ray.util.placement_group(bundles, strategy="PACK")
    try:
        if not group.wait(_SILENT_WAIT_SECONDS):
            supervision.log_message("the job waits for room in the Ray cluster.")
        while not (is_stopped() or group.wait(1)):
            pass
        if is_stopped():
            return -signal.SIGTERM
        actors = [_start_actor(group, rank, bundle) for rank, bundle in enumerate(bundles)]
        return _run_on(actors, argv, grace, is_stopped)
    except RayActorError as error:
        return _report_lost(error)
    except RayError as error:
        supervision.log_message(f"Ray could not set up a replica: {summarize_error(error)}")
        return 1
    finally:
        ray.util.remove_placement_group(group)


def _run_on(
    actors: list[Any], argv: Sequence[str], grace: float, is_stopped: Callable[[], bool]
) -> int:
    peers, problems = zip(*ray.get([actor.describe_node.remote() for actor in actors]), strict=True)
    if problem := next(filter(None, problems), None):
        supervision.log_message(problem)
        return 1
    for rank, actor in enumerate(actors):
        ray.get(actor.start.remote(argv, grace, supervision.replica_variables(rank, peers)))
    return supervision.run_together([_ReplicaHandle(actor) for actor in actors], is_stopped)


def _start_actor(group: Any, rank: int, bundle: Mapping[str, float]) -> Any:
    remote: Any = ray.remote(TuneryReplica)
    return remote.options(**actor_options(group, rank, bundle)).remote()


def _report_lost(error: RayActorError) -> int:
    """Log that a replica's actor died, and return the status that stands for that."""
    supervision.log_message(f"a replica was lost: {summarize_error(error)}")
    return _LOST_STATUS


def actor_options(group: Any, rank: int, bundle: Mapping[str, float]) -> dict[str, Any]:
    """Return the options that place an actor in the placement group's bundle number `rank`."""
    rest = dict(bundle)
    return {
        "num_cpus": rest.pop("CPU"),
        "num_gpus": rest.pop("GPU", None),
        "memory": rest.pop("memory", None),
        "resources": rest,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank),
    }
