"""Dividing replicas among jobs so that the last of them ends early."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunery.engine.elastic.speeds import Speed

_LEAST_RETURN = 0.08
"""Replicas stay idle unless 1% more of them would make a job this many percent faster."""
_THRIFT = 0.5
"""At 0 the longest job gets the next replica however little it gains. Lengths are only guesses."""


@dataclass(slots=True)
class Job:
    speed: Speed
    steps: float
    node_size: int
    held: int
    share: int

    def seconds(self, replicas: int) -> float:
        return self.steps * self.speed.seconds(replicas, 1 + (replicas > self.node_size))


def fill(jobs: Sequence[Job], spare: int, most: int) -> None:
    """Adds `spare` replicas to the shares, each time where they are most needed."""
    bids = [bid for place, job in enumerate(jobs) for bid in _bid(job, place, most, spare)]
    heapq.heapify(bids)
    while bids and spare > 0:
        _, place, share = heapq.heappop(bids)
        job = jobs[place]
        if share - job.share <= spare:
            spare, job.share = spare - (share - job.share), share
        for bid in _bid(job, place, most, spare):
            heapq.heappush(bids, bid)


def meet(job: Job, deadline: float, most: int) -> None:
    """Raises the share until the job ends in time, or gains too little."""
    while job.seconds(job.share) > deadline:
        share, gain = _next_share(job, most)
        if gain < _LEAST_RETURN or job.seconds(job.share) * gain**_THRIFT <= deadline:
            return
        job.share = share


def _bid(job: Job, place: int, most: int, spare: int) -> Iterator[tuple[float, int, int]]:
    share, gain = _next_share(job, min(most, job.share + spare))
    if gain >= _LEAST_RETURN:
        yield -job.seconds(job.share) * gain**_THRIFT, place, share


def _next_share(job: Job, most: int) -> tuple[int, float]:
    """With its gain: 1 if speed grows as replicas do. Doubling may repay the step to two nodes."""
    share, now = job.share, job.seconds(job.share)
    if share >= most or now <= 0:
        return share, 0.0
    small = share + max(share // 8, 1)
    options = (min(small, job.node_size) if share < job.node_size else small, 2 * share)
    gains = {
        more: math.log(now / job.seconds(more)) / math.log(more / share)
        for more in (min(option, most) for option in options)
    }
    best = max(gains, key=gains.__getitem__)
    return best, gains[best]
