"""A job's output, which is that of its replicas, and of the pods that they replaced."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from tunery.jobs.kubernetes import manifests
from tunery.jobs.kubernetes.cluster import ClusterClient
from tunery.model.values import Json

_LOG_TAIL_LINES = 1000


class LogPosition(NamedTuple):
    """A log can be asked for only from a whole second on, so its lines are counted from there."""

    second: str = ""
    lines: int = 0


Cursor = dict[str, LogPosition]
"""By pod."""


def tail(cluster: ClusterClient, job: str) -> str:
    query = {"tailLines": str(_LOG_TAIL_LINES)}
    return "".join(_labelled(pod, _lines(cluster, pod, query)) for pod in _pods(cluster, job))


def since(cluster: ClusterClient, job: str, cursor: Cursor) -> tuple[str, Cursor]:
    text, cursor = "", dict(cursor)
    for pod in _pods(cluster, job):
        name = pod["metadata"]["name"]
        position = cursor.get(name, LogPosition())
        query = {"timestamps": "true"} | ({"sinceTime": position.second} if position.second else {})
        stamped = [pair for line in _lines(cluster, pod, query) if (pair := _unstamped(line))]
        if new := stamped[position.lines :]:
            text += _labelled(pod, [line for _, line in new])
            last = new[-1][0]
            cursor[name] = LogPosition(last, sum(second >= last for second, _ in stamped))
    return text, cursor


def _pods(cluster: ClusterClient, job: str) -> list[Json]:
    """Those that have started, oldest first."""
    pods = cluster.list("pods", labelSelector=f"{manifests.JOB_LABEL}={job}")
    pods.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]))
    return [pod for pod in pods if pod["status"].get("phase") != "Pending"]


def _lines(cluster: ClusterClient, pod: Json, query: dict[str, str]) -> list[str]:
    """A pod or a node that is gone has none, and must not hide those of the others."""
    with suppress(OSError):
        text = cluster.log(pod["metadata"]["name"], query | {"container": manifests.CONTAINER})
        *whole, rest = text.split("\n")
        return [*whole, rest] if rest and pod["status"].get("phase") != "Running" else whole
    return []


def _unstamped(line: str) -> tuple[str, str] | None:
    """None for the kubelet's own words, as when the container has been removed."""
    stamp, _, text = line.partition(" ")
    with suppress(ValueError):
        return f"{datetime.fromisoformat(stamp).astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}", text
    return None


def _labelled(pod: Json, lines: list[str]) -> str:
    rank = pod["metadata"].get("annotations", {}).get(manifests.RANK_ANNOTATION)
    return "".join(f"{line}\n" if rank is None else f"[{rank}] {line}\n" for line in lines)
