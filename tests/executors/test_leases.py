"""Which leases are requested and released, as capacity requests and listings arrive."""

from unittest.mock import Mock

import pytest

from tunery.executors.remote import provisioner
from tunery.executors.remote.provider import LeaseState
from tunery.executors.remote.provisioner import LeaseListing, Leases
from tunery.model.resources import CapacityRequest, Request

ONE = Request()
IDLE = 60


class FakeCluster:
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

    def capacity_request(self, count, busy_hosts=(), now=0, shape=ONE):
        list(self.leases.adjust(CapacityRequest(count, shape), dict(busy_hosts), now))
        return list(self.states)

    def grant(self, lease):
        """Start the lease, and join a host that has the same name."""
        self.states[lease] = LeaseState("running")
        self.leases.join(lease, lease)
        return lease


def test_only_the_needed_leases_are_requested():
    cluster = FakeCluster()
    asked = cluster.capacity_request(3)
    assert len(asked) == 3
    assert cluster.capacity_request(3, {cluster.grant(asked[0]): 1}) == asked
    cluster.list_leases()
    assert cluster.leases.awaited == "it is queued, and 1 more"


def test_trials_on_lent_machines_need_no_lease():
    assert len(FakeCluster().capacity_request(5, {"lent": 3})) == 2


def test_without_a_cap_requests_grow_as_leases_are_granted():
    cluster = FakeCluster(is_capped=False)
    first = cluster.capacity_request(1000)
    assert len(first) == 8
    assert len(cluster.capacity_request(1000, {cluster.grant(lease): 1 for lease in first})) == 24


def test_spare_leases_are_released_after_the_idle_time_and_queued_ones_first():
    cluster = FakeCluster()
    queued, idle, busy = asked = cluster.capacity_request(3)
    busy_hosts = {cluster.grant(busy): 1}
    cluster.grant(idle)
    assert cluster.capacity_request(2, busy_hosts, now=1) == asked
    assert cluster.capacity_request(3, busy_hosts, now=IDLE) == asked
    assert cluster.capacity_request(2, busy_hosts, now=IDLE + 1) == asked
    assert queued not in cluster.capacity_request(2, busy_hosts, now=2 * IDLE + 1)
    assert cluster.capacity_request(0, busy_hosts, now=3 * IDLE) == [busy]


def test_a_lease_that_is_about_to_end_is_replaced_while_its_trial_saves():
    cluster = FakeCluster()
    old = cluster.grant(*cluster.capacity_request(1))
    cluster.leases.retire(old)
    [_, new] = cluster.capacity_request(1, {old: 0})
    assert cluster.capacity_request(1) == [new]


def test_a_larger_trial_gets_larger_leases():
    cluster, large = FakeCluster(), Request(cpus=4)
    cluster.grant(*cluster.capacity_request(1))
    [lease] = cluster.capacity_request(1, shape=large)
    assert cluster.shapes[lease] == large


@pytest.mark.parametrize(("settings", "adopts"), [("", True), ("another partition", False)])
def test_the_next_controller_adopts_leases_of_the_same_kind(settings, adopts):
    earlier = FakeCluster()
    left = earlier.capacity_request(2)
    now = FakeCluster(settings=settings, states=earlier.states).capacity_request(2)
    assert len(now) == 2
    assert set(now) & set(left) == (set(left) if adopts else set())


def test_requests_back_off_when_leases_end_before_a_host_joins():
    cluster, now = FakeCluster(), 0
    for failed_starts, pause in enumerate([0.5, 1, 2], 1):
        cluster.states[cluster.capacity_request(1, now=now)[0]] = LeaseState("ended", "it failed")
        [ending] = cluster.list_leases(now)
        assert (ending.lease.state.detail, cluster.leases.failed_starts) == (
            "it failed",
            failed_starts,
        )
        assert not cluster.capacity_request(1, now=now + pause / 2)
        now += pause


@pytest.mark.parametrize("has_served", [False, True])
def test_failed_starts_end_a_sweep_only_if_no_worker_has_ever_joined(has_served, monkeypatch):
    cluster, pool = FakeCluster(), Mock(has_hosts=False)
    monkeypatch.setattr(provisioner, "ProviderThread", Mock())
    leasing = provisioner.Provisioner(pool, Mock(), "tag", None, ONE, True)
    leasing.leases = cluster.leases
    for start in range(3 + has_served):
        pool.now.return_value = now = 100 * start
        [lease] = cluster.capacity_request(1, now=now)
        if has_served and not start:
            cluster.grant(lease)
        cluster.states[lease] = LeaseState("ended", "it failed")
        leasing._on_listing(LeaseListing(dict(cluster.states), frozenset(cluster.shapes), {}))
        cluster.states.clear()
    are_fatal = [call.kwargs["is_fatal"] for call in pool.report_problem.call_args_list]
    assert are_fatal == ([False] if has_served else [False, True])
