"""A user's own scheduler object."""

import pytest

import tunery as tn
from tunery.scheduling import Create, Reached, Run, Stop, Suspend, Warn
from tunery.testing import check_scheduler


class KeepsRecords:
    """Lets a trial past step 1 only if it has the lowest score so far."""

    def __init__(self):
        self.scores = []

    def observe(self, fact):
        if isinstance(fact, Reached) and fact.score is not None:
            self.scores.append(fact.score)

    def decide(self, view, rng):
        if trial := view.waiting:
            return self.judge(trial)
        if view.has_room and view.unstarted:
            return Run(view.unstarted.id, until=1)
        return Create() if view.has_room and view.can_create else None

    def judge(self, trial):
        is_record = trial.score == min(self.scores, default=0)
        return Run(trial.id) if is_record else Stop(trial.id, "no record")


def simulate(scheduler, **options):
    def flat(config):
        return [(1, {"loss": config["x"]})] * 3

    space = {"x": [2, 3, 1]}
    return tn.simulate(flat, space, search="grid", minimize="loss", scheduler=scheduler, **options)


def test_a_scheduler_runs_is_rebuilt_from_the_record_and_the_object_stays_as_it_was(tmp_path):
    scheduler = KeepsRecords()
    simulate(scheduler, trials=1, path=tmp_path)
    assert [trial.step for trial in simulate(scheduler, path=tmp_path).trials] == [3, 1, 3]
    assert scheduler.scores == []
    check_scheduler(scheduler, range(20))


def test_the_contract_finds_state_that_deciding_changes():
    class Counts(KeepsRecords):
        def decide(self, view, rng):
            self.asked = True
            return super().decide(view, rng)

    with pytest.raises(AssertionError, match="Change it in `observe` alone"):
        check_scheduler(Counts(), range(5))


@pytest.mark.parametrize(
    ("verdict", "message"),
    [
        (lambda trial: Suspend(99, "why"), "there is no such trial"),
        (lambda trial: Run(trial.id, config={"x": 1}), "the trial is running"),
        (lambda trial: Warn("again"), "it has said that before"),
        (lambda trial: "stop", "that is not a decision"),
        (lambda trial: Run(trial.id, memo=object()), "object"),
        (lambda trial: 1 / 0, "(?s)the scheduler raised ZeroDivisionError.*Traceback"),
    ],
)
def test_a_faulty_scheduler_halts_the_sweep_with_nothing_lost(verdict, message, tmp_path):
    faulty = KeepsRecords()
    faulty.judge = verdict
    with pytest.raises(tn.TuneryError, match=message):
        simulate(faulty, path=tmp_path)
    assert [trial.step for trial in simulate(KeepsRecords(), path=tmp_path).trials] == [3, 1, 3]


def test_a_class_in_place_of_an_object_is_refused():
    with pytest.raises(tn.TuneryError, match=r"Give an object of it: KeepsRecords\(\)"):
        simulate(KeepsRecords)
