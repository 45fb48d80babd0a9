"""The orders of events that real processes show only now and then."""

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


class Three:
    """Stands in for the executor of one trial's three replicas."""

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

    def say(self, rank, news):
        """Returns what the controller hears. Each envelope comes twice, as a transport may."""
        self.counts[rank] += 1
        self.news += [Envelope(1, 1, self.counts[rank], news, rank)] * 2
        return [envelope.news for envelope in self.gangs.poll(0)]


def test_none_starts_until_all_are_ready():
    three, places = Three(), [Listening("host", port) for port in (5, 6, 7)]
    three.say(2, places[2])
    three.say(0, places[0])
    assert three.orders == [[], [], []]
    assert three.say(1, places[1]) == []
    assert three.orders == [[Peers(places)]] * 3


def test_during_a_halt_the_others_keep_behind_rank_0_until_it_has_saved():
    three = Three()
    three.gangs.order(1, Continue(9, save=True))
    assert three.say(0, Progress(3, {})) == [Progress(3, {})]
    assert three.say(1, Progress(3, {})) == three.say(0, Passed(3)) == []
    three.gangs.order(1, Halt(save=True, grace=30))
    three.say(0, Passed(4))
    assert three.orders[0] == [Continue(9, save=True), Halt(save=True, grace=30)]
    assert three.orders[2] == [Continue(9), Continue(next_report(3)), Continue(next_report(4))]
    three.say(0, ReplicaLeaving())
    assert three.orders[2][3:] == [Halt(save=False, grace=5)]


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
def test_the_verdict_waits_for_all_and_names_the_cause(endings, kind, reason):
    three = Three()
    first, second, last = (three.say(rank, finished) for rank, finished in endings.items())
    assert first == second == []
    assert (last[0].kind, last[0].reason) == (kind, reason)


def test_errors_that_outrun_the_news_of_a_pause_are_no_failure():
    three = Three()
    three.gangs.order(1, Halt(save=True, grace=30))
    three.say(1, LOST_PEER)
    three.say(2, LOST_PEER)
    assert three.orders[0] == [Halt(save=True, grace=30)]
    assert three.say(0, HALTED)[0] == HALTED


def test_those_that_outlast_rank_0_are_ended():
    three = Three()
    three.say(0, RETURNED)
    three.gangs.poll(None)
    assert (three.orders[1], three.timeout) == ([Continue(None)], 10)
    three.time = 10
    three.gangs.poll(None)
    assert three.orders[1][1:] == [Halt(save=False, grace=5)]
