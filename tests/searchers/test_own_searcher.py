"""A user's own searcher object."""

import math
import sys
import threading
from collections import Counter

import pytest

import tunery as tn

from support.project import wait_until

LINE = {"x": tn.Int(0, 99)}
TRAIN = """
    import tunery as tn

    def train(config):
        for step in tn.steps():
            tn.report({"loss": config["x"] / step})
"""


class Listed:
    """Gives its configs in order, from the first each time that it is started."""

    def __init__(self, configs):
        self.configs = [{"x": each} if isinstance(each, int) else each for each in configs]
        self.problem, self.outcomes, self.threads = None, [], set()

    def start(self, problem):
        self.threads.add(threading.current_thread())
        self.problem, self.outcomes, self.left = problem, [], iter(self.configs)

    def ask(self):
        self.threads.add(threading.current_thread())
        return next(self.left, None)

    def tell(self, outcome):
        self.threads.add(threading.current_thread())
        self.outcomes.append(outcome)

    def seen(self, *fields):
        return [(o.config["x"], *(getattr(o, field) for field in fields)) for o in self.outcomes]


def curve(config):
    if config["x"] == 13:
        raise MemoryError
    for step in (1, 2, 3):
        yield 1, {"loss": math.nan if config["x"] == 14 else config["x"] / step, "size": 7}


def simulate(search, space=LINE, **options):
    usual = {"minimize": "loss", "workers": 1, "seed": 0}
    return tn.simulate(curve, space, search=search, **usual | options)


def test_a_searcher_is_told_what_became_of_each_config():
    searcher = Listed([3, 13, 14, 3, 50, 9])
    sweep = simulate(searcher, constraints=["x != 50"], initial=[{"x": 6}])
    assert searcher.seen("status", "scores", "step", "trial", "asked") == [
        (6, "completed", (2,), 3, 1, None),
        (3, "completed", (1,), 3, 2, 0),
        (13, "failed", None, 0, 3, 1),
        (14, "completed", None, 3, 4, 2),
        (3, "rejected", None, 0, None, 3),
        (50, "rejected", None, 0, None, 4),
        (9, "completed", (3,), 3, 5, 5),
    ]
    assert len(sweep.trials) == 5


def test_scores_keep_their_sign_and_losses_are_lower_for_better():
    searcher = Listed([3, 13])
    simulate(searcher, maximize="size")
    assert searcher.problem.objectives == {"loss": "minimize", "size": "maximize"}
    assert searcher.seen("scores", "losses") == [
        (3, (1, 7), (1, -7)),
        (13, None, (math.inf,) * 2),
    ]


def test_the_problem_maps_points_to_configs_and_back():
    searcher = Listed([{"x": 1, "kind": "a"}])
    space = LINE | {"kind": ["a", "b"], "y": tn.Float(0, 2, when={"kind": "b"}), "fixed": 5}
    sweep = simulate(searcher, space)
    problem = searcher.problem
    assert sweep.best.config == {"x": 1, "kind": "a", "fixed": 5}
    assert (problem.categories, problem.space["x"]) == ((0, 2, 0), {"int": [0, 99]})
    assert problem.decode([1, 1, -1]) == {"x": 99, "kind": "b", "y": 0, "fixed": 5}
    assert problem.encode(sweep.best.config) == [0.015, 0.25, None]


def test_a_paused_trial_is_told_at_once_and_settled_at_the_end():
    searcher = Listed(range(20, 29))
    sweep = simulate(searcher, max_steps=3, scheduler={"name": "asha", "promote": True})
    assert searcher.seen("status", "scores", "step")[0] == (20, "paused", (20,), 1)
    final_outcomes = [
        (o.trial, o.status, o.scores[0]) for o in searcher.outcomes if o.status != "paused"
    ]
    assert sorted(final_outcomes) == [
        (trial.id, trial.status, trial.score) for trial in sweep.trials
    ]
    assert {"completed", "stopped"} == {status for _, status, _ in final_outcomes}


def test_on_resuming_it_is_told_the_record_and_gets_past_what_has_run(tmp_path):
    searcher = Listed(range(20, 90))
    simulate(searcher, trials=60, path=tmp_path / "s")
    seed = searcher.problem.seed
    sweep = simulate(searcher, {"x": tn.Int(20, 200)}, trials=62, path=tmp_path / "s")
    assert searcher.seen("status", "asked")[:60] == [(x, "completed", None) for x in range(20, 80)]
    assert [trial.config["x"] for trial in sweep.trials] == list(range(20, 82))
    assert searcher.problem.seed != seed


def test_a_searcher_is_not_told_of_configs_that_an_edit_left_outside(tmp_path):
    simulate(Listed([1, 60]), path=tmp_path / "s")
    simulate(searcher := Listed([2]), {"x": tn.Int(0, 9)}, path=tmp_path / "s")
    assert searcher.seen() == [(1,), (2,)]


def test_a_searcher_is_not_called_for_a_sweep_that_is_refused(tmp_path):
    simulate(Listed([1]), path=tmp_path / "s")
    with pytest.raises(tn.TuneryError, match="another"):
        simulate(searcher := Listed([2]), score="best", path=tmp_path / "s")
    assert not searcher.threads


def test_sobol_takes_over_from_a_searcher_that_only_repeats_itself():
    sweep = simulate(searcher := Listed([1] * 1000), {"x": tn.Int(1, 3)})
    assert sorted(trial.config["x"] for trial in sweep.trials) == [1, 2, 3]
    assert Counter(outcome.status for outcome in searcher.outcomes) == {
        "completed": 3,
        "rejected": 150,
    }


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"x": 100}, "x: 100 is out of range"),
        ({"xx": 1}, "Did you mean 'x'"),
        ({}, "it lacks x"),
        ([0.5], "must be a mapping"),
    ],
)
def test_a_config_outside_the_space_is_named(config, cause):
    with pytest.raises(tn.TuneryError, match=f"the searcher gave .*{cause}"):
        simulate(Listed([config]))


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (Listed, r"Give an object of it: Listed\(\)"),
        (print, "is not a searcher"),
        (type("Mute", (Listed,), {"tell": None})([]), r"def tell\(self, outcome\)"),
        (type("Odd", (Listed,), {"ask": lambda self, n: 0})([]), r"def ask\(self\)"),
    ],
)
def test_an_object_that_is_not_a_searcher_is_refused(search, message):
    with pytest.raises(tn.TuneryError, match=f"search: .*{message}"):
        simulate(search)


@pytest.fixture
def start(project):
    project.write("train.py", TRAIN)
    options = {"minimize": "loss", "max_steps": 3, "path": "sweep", "quiet": True, "workers": 2}
    return lambda search, **more: tn.start("train.py:train", LINE, search=search, **options | more)


def test_trials_are_served_while_the_searcher_blocks_and_it_gets_the_last_results(start):
    gate = threading.Event()

    class Blocking(Listed):
        def ask(self):
            if (config := super().ask()) == {"x": 2}:
                gate.wait()
            return config

    # The first trial needs an answer at each rung.
    sweep = start(searcher := Blocking([1, 2, 3]), trials=3, scheduler="asha")
    try:
        wait_until(lambda: sweep.trials and sweep.trials[0].status == "completed")
        assert len(sweep.trials) == 1
    finally:
        gate.set()
    sweep.wait()
    assert sorted(searcher.seen("status")) == [(t.config["x"], t.status) for t in sweep.trials]
    assert len(searcher.outcomes) == 3
    assert len(searcher.threads) == 1


@pytest.mark.parametrize(
    ("trouble", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError: division by zero"), (sys.exit, "SystemExit")],
)
def test_a_searcher_that_raises_ends_the_sweep_which_then_resumes(start, trouble, message):
    class Raising(Listed):
        def ask(self):
            return super().ask() or trouble()

    with pytest.raises(tn.TuneryError, match=f"the searcher raised {message}"):
        start(Raising([1, 2]), trials=3, scheduler="fifo").wait()
    sweep = start(Listed([1, 2, 3]), trials=3, scheduler="fifo").wait()
    assert [(t.config["x"], t.status) for t in sweep.trials] == [
        (x, "completed") for x in (1, 2, 3)
    ]


def test_an_error_over_the_last_result_is_not_lost(start):
    class Deaf(Listed):
        def tell(self, outcome):
            raise ConnectionError("the service is down")

    with pytest.raises(tn.TuneryError, match="ConnectionError: the service is down"):
        start(Deaf([1]), trials=1).wait()
    assert tn.load("sweep").best.config == {"x": 1}
