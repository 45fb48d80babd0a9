"""Which leases are asked for and given back, as wishes and surveys come."""

import pytest

from tunery.executors.remote.provider import LeaseState
from tunery.executors.remote.provisioner import LeaseListing, Leases
from tunery.model.resources import CapacityRequest, Request

ONE = Request()
IDLE = 60


class Cluster:
    def __init__(self, is_capped=True, shape=ONE, settings="", states=None):
        self.states, self.shapes = states or {}, {}
        self.leases = Leases(self, "tag", settings, shape, IDLE, is_capped)
        self.list_leases()

    def request(self, lease, shape):
        self.states[lease], self.shapes[lease] = LeaseState("waiting", "it is queued"), shape

    def release(self, lease):
        self.states.pop(lease, None)

    def list_leases(self, now=0):
        return list(
            self.leases.update(LeaseListing(dict(self.states), frozenset(self.shapes), {}), now)
        )

    def capacity_request(self, count, seated=(), now=0, shape=ONE):
        list(self.leases.meet(CapacityRequest(count, shape), dict(seated), now))
        return list(self.states)

    def grant(self, lease):
        """Its host has its name."""
        self.states[lease] = LeaseState("running")
        self.leases.join(lease, lease)
        return lease


def test_it_asks_for_what_is_wished_and_no_more():
    cluster = Cluster()
    asked = cluster.capacity_request(3)
    assert len(asked) == 3
    assert cluster.capacity_request(3, {cluster.grant(asked[0]): 1}) == asked
    cluster.list_leases()
    assert cluster.leases.awaited == "it is queued, and 1 more"


def test_trials_on_lent_machines_need_no_lease():
    assert len(Cluster().capacity_request(5, {"lent": 3})) == 2


def test_without_a_cap_it_asks_for_more_as_it_is_given_more():
    cluster = Cluster(is_capped=False)
    first = cluster.capacity_request(1000)
    assert len(first) == 8
    assert len(cluster.capacity_request(1000, {cluster.grant(lease): 1 for lease in first})) == 24


def test_a_surplus_goes_only_if_it_lasts_and_the_queued_go_first():
    cluster = Cluster()
    queued, idle, busy = asked = cluster.capacity_request(3)
    seated = {cluster.grant(busy): 1}
    cluster.grant(idle)
    assert cluster.capacity_request(2, seated, now=1) == asked
    assert cluster.capacity_request(3, seated, now=IDLE) == asked
    assert cluster.capacity_request(2, seated, now=IDLE + 1) == asked
    assert queued not in cluster.capacity_request(2, seated, now=2 * IDLE + 1)
    assert cluster.capacity_request(0, seated, now=3 * IDLE) == [busy]


def test_a_lease_that_is_about_to_end_is_replaced_while_its_trial_saves():
    cluster = Cluster()
    old = cluster.grant(*cluster.capacity_request(1))
    cluster.leases.retire(old)
    [_, new] = cluster.capacity_request(1, {old: 0})
    assert cluster.capacity_request(1) == [new]


def test_a_larger_trial_gets_larger_leases():
    cluster, large = Cluster(), Request(cpus=4)
    cluster.grant(*cluster.capacity_request(1))
    [lease] = cluster.capacity_request(1, shape=large)
    assert cluster.shapes[lease] == large


@pytest.mark.parametrize(("settings", "adopts"), [("", True), ("another partition", False)])
def test_the_next_controller_adopts_leases_of_the_same_kind(settings, adopts):
    earlier = Cluster()
    left = earlier.capacity_request(2)
    now = Cluster(settings=settings, states=earlier.states).capacity_request(2)
    assert len(now) == 2
    assert set(now) & set(left) == (set(left) if adopts else set())


def test_leases_that_end_before_they_serve_are_asked_for_ever_more_slowly():
    cluster, now = Cluster(), 0
    for barren, pause in enumerate([0.5, 1, 2], 1):
        cluster.states[cluster.capacity_request(1, now=now)[0]] = LeaseState("ended", "it failed")
        [ending] = cluster.list_leases(now)
        assert (ending.lease.state.detail, cluster.leases.barren) == ("it failed", barren)
        assert not cluster.capacity_request(1, now=now + pause / 2)
        now += pause
