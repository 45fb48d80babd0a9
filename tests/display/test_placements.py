"""The lines that say when a trial moves or is resized."""

from types import SimpleNamespace

from tunery.display.placements import PlacementWatcher
from tunery.model.resources import Allocation, Seat
from tunery.model.trials import TrialState


def test_only_a_forced_move_and_a_resize_are_news():
    watcher, trial = PlacementWatcher(), TrialState(1, {}, 0, "search")

    def launch(step, hosts, alive):
        trial.starts += (step,)
        trial.allocation = Allocation(replicas=len(hosts), seats=tuple(map(Seat, hosts)))
        state = SimpleNamespace(running={1: trial}, hosts=dict.fromkeys(alive))
        lines = watcher.changes(state, [])
        assert not watcher.changes(state, [])
        return lines

    assert not launch(None, ["a#1"], ["a#1", "b#1"])
    assert not launch(2, ["b#1"], ["a#1", "b#1"])
    assert launch(3, ["a#1"], ["a#1"]) == ["trial 1 moved from b to a, and goes on from step 3"]
    assert launch(None, ["a#2"], ["a#2"]) == ["trial 1 is back on a, and starts over"]
    # A sweep on one machine records no hosts.
    assert launch(5, ["local"] * 2, []) == [
        "trial 1 was resized from 1 to 2 replicas, and goes on from step 5"
    ]
