"""The allocator for a sweep's `resources`."""

from collections.abc import Callable

from tunery.engine.elastic.allocator import Allocator, OwnPolicy
from tunery.engine.elastic.pool import Pool
from tunery.engine.slots import Slots
from tunery.engine.sweep_state import SweepState
from tunery.model.resources import Demand


def allocator_for(
    demand: Demand, sweep_state: SweepState, slots: Slots, startable: Callable[[], int]
) -> Allocator | None:
    """`startable` tells about how many more trials the scheduler would start, given room."""
    if demand.most_replicas is None:
        return None
    pool = Pool(sweep_state, slots, demand.least.replicas, demand.most_replicas)
    if demand.allocate is not None:
        return Allocator(pool, OwnPolicy(demand.allocate, pool.least))
    # Only now, since its model needs scipy.
    from tunery.engine.elastic.goodput_policy import GoodputPolicy

    return Allocator(pool, GoodputPolicy(sweep_state, pool, startable))
