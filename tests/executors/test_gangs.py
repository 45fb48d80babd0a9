"""Gangs of replicas, under orders of events that real processes produce only now and then."""

import pytest

from tunery.executors.gangs import GangExecutor
from tunery.model.trials import next_report
from tunery.transport.messages import (
    Continue,
    Envelope,
    Finished,
    Halt,
    Listening,
    Passed,
    Peers,
    Progress,
    ReplicaLeaving,
    Start,
)

LOST_PEER = Finished("failed", "RuntimeError: Connection closed by peer [127.0.0.1]:5")
FAULT = Finished("failed", "ValueError: bad")
KILLED = Finished("killed", "killed by SIGKILL")
HALTED = Finished("halted")
RETURNED = Finished("returned", result={"loss": 1})


class FakeExecutor:
    """A fake executor that runs the three replicas of one trial."""

    def __init__(self):
        self.time, self.orders, self.counts, self.news = 0, [[], [], []], [0, 0, 0], []
        self.gangs = GangExecutor(self)
        self.gangs.start(Start(1, 1, {}, 0, seats=(("host", None),) * 3))

    def now(self):
        return self.time

    def start(self, start):
        pass

    def order(self, trial, order, rank=0):
        self.orders[rank].append(order)

    def poll(self, timeout):
        self.timeout = timeout
        news, self.news = self.news, []
        return news

    def send(self, rank, news):
        """Send `news` from `rank` twice, as a transport may. Return what the controller gets."""
        self.counts[rank] += 1
        self.news += [Envelope(1, 1, self.counts[rank], news, rank)] * 2
        return [envelope.news for envelope in self.gangs.poll(0)]


def test_no_replica_starts_until_all_are_ready():
    executor, places = FakeExecutor(), [Listening("host", port) for port in (5, 6, 7)]
    executor.send(2, places[2])
    executor.send(0, places[0])
    assert executor.orders == [[], [], []]
    assert executor.send(1, places[1]) == []
    assert executor.orders == [[Peers(places)]] * 3


def test_during_a_halt_followers_stay_behind_rank_0_until_it_has_saved():
    executor = FakeExecutor()
    executor.gangs.order(1, Continue(9, save=True))
    assert executor.send(0, Progress(3, {})) == [Progress(3, {})]
    assert executor.send(1, Progress(3, {})) == executor.send(0, Passed(3)) == []
    executor.gangs.order(1, Halt(save=True, grace=30))
    executor.send(0, Passed(4))
    assert executor.orders[0] == [Continue(9, save=True), Halt(save=True, grace=30)]
    assert executor.orders[2] == [Continue(9), Continue(next_report(3)), Continue(next_report(4))]
    executor.send(0, ReplicaLeaving())
    assert executor.orders[2][3:] == [Halt(save=False, grace=5)]


@pytest.mark.parametrize(
    ("endings", "kind", "reason"),
    [
        ({0: LOST_PEER, 1: FAULT, 2: KILLED}, "killed", "rank 2: killed by SIGKILL"),
        ({0: LOST_PEER, 2: FAULT, 1: FAULT}, "failed", "rank 2: ValueError: bad"),
        ({1: LOST_PEER, 0: HALTED, 2: HALTED}, "failed", f"rank 1: {LOST_PEER.reason}"),
        ({0: RETURNED, 1: KILLED, 2: LOST_PEER}, "returned", ""),
        ({0: RETURNED, 1: RETURNED, 2: FAULT}, "failed", "rank 2: ValueError: bad"),
    ],
)
def test_the_outcome_waits_for_all_replicas_and_names_the_cause(endings, kind, reason):
    executor = FakeExecutor()
    first, second, last = (executor.send(rank, finished) for rank, finished in endings.items())
    assert first == second == []
    assert (last[0].kind, last[0].reason) == (kind, reason)


def test_lost_peer_errors_during_a_pause_do_not_fail_the_trial():
    executor = FakeExecutor()
    executor.gangs.order(1, Halt(save=True, grace=30))
    executor.send(1, LOST_PEER)
    executor.send(2, LOST_PEER)
    assert executor.orders[0] == [Halt(save=True, grace=30)]
    assert executor.send(0, HALTED)[0] == HALTED


def test_followers_that_outlast_rank_0_are_halted():
    executor = FakeExecutor()
    executor.send(0, RETURNED)
    executor.gangs.poll(None)
    assert (executor.orders[1], executor.timeout) == ([Continue(None)], 10)
    executor.time = 10
    executor.gangs.poll(None)
    assert executor.orders[1][1:] == [Halt(save=False, grace=5)]
