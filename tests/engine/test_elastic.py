"""Elastic trials: when they are resized, when they are not, and what they never lose."""

from collections import Counter

import pytest

import tunery as tn
from tunery.engine import step_times
from tunery.engine.endings import AttemptExit
from tunery.model import facts
from tunery.model.options import Options
from tunery.model.resources import Capacity
from tunery.model.spec import Target
from tunery.runtime.plan import Plan
from tunery.testing.world import World

ELASTIC = {"gpus": 1, "replicas": [1, 4]}


def one_minute_steps(config):
    """Return a curve with as many steps as the config says, each of which takes a minute."""
    return [(60, {"loss": 1 / step}) for step in range(1, config["steps"] + 1)]


def simulate(lengths, curve=one_minute_steps, **options):
    defaults = {"workers": 4, "resources": ELASTIC, "scheduler": "fifo", "max_steps": max(lengths)}
    space = {"steps": lengths}
    return tn.simulate(curve, space, search="grid", minimize="loss", **defaults | options)


def length(sweep):
    return max(trial.history[-1]["time"] for trial in sweep.trials)


class Sizes(list):
    """A `speedup` that notes each attempt's replicas."""

    def __init__(self, law=lambda config, replicas, nodes: replicas):
        self.law = law

    def __call__(self, config, replicas, nodes):
        self.append((config["steps"], replicas))
        return self.law(config, replicas, nodes)

    def of(self, steps):
        return [replicas for own, replicas in self if own == steps]


def test_what_the_others_free_goes_to_the_survivor():
    sizes = Sizes()
    sweep = simulate([1, 2, 3, 40], speedup=sizes, restart_seconds=10)
    assert (sizes.of(40)[0], sizes.of(40)[-1]) == (1, 4)
    assert length(sweep) < 40 * 60 / 3
    assert [entry["step"] for entry in sweep.trials[3].history] == list(range(1, 41))
    assert {trial.status for trial in sweep.trials} == {"completed"}


def test_a_lone_trial_starts_large_and_is_left_alone():
    sizes = Sizes()
    assert length(simulate([8], speedup=sizes)) == 8 * 60 / 4
    assert sizes.of(8) == [4]


def test_a_trial_that_more_replicas_slow_down_goes_back():
    sizes = Sizes(lambda config, replicas, nodes: 1 / replicas)
    simulate([1, 2, 3, 60], speedup=sizes, restart_seconds=10)
    assert max(sizes.of(60)) > 1
    assert sizes.of(60)[-1] == 1
    assert len(sizes.of(60)) <= 5


def test_the_trial_that_the_end_waits_for_gets_the_replicas():
    sizes = Sizes(lambda config, replicas, nodes: replicas if config["steps"] == 99 else 1)
    simulate([99, 15], speedup=sizes, workers=8, resources={"replicas": [1, 8]})
    assert (sizes.of(99)[0], sizes.of(99)[-1]) == (4, 8)


def test_a_trial_stays_on_one_node_once_two_have_proved_slow():
    sizes = Sizes(lambda config, replicas, nodes: replicas / (1 if nodes == 1 else 4))
    simulate([100], speedup=sizes, gpus_per_node=2, workers=4, restart_seconds=10)
    assert sizes.of(100) == [2, 4, 2]


def test_a_resize_waits_out_the_cool_down_and_must_repay_the_measured_restart():
    def resized_again_at(cost):
        manual = ManualEngine({"replicas": [1, 4]})
        for host in (1, 2):
            manual.join(host)
        trial = manual.trial(1)
        while not trial.halt:
            manual.step(trial)
        manual.leave(trial)
        for host in (3, 4):
            manual.join(host)
        manual.step(trial, cost + 30)
        while not trial.halt and trial.step < 999:
            manual.step(trial, 30)
        return trial.step if trial.halt else None

    assert resized_again_at(cost=1) == 4
    assert resized_again_at(cost=300) == 32  # 1,200 s after its launch.
    assert resized_again_at(cost=6000) is None  # By then it would save only 6,000 s.


def test_a_trial_that_cannot_save_is_never_resized():
    sweep = simulate([1, 2, 3, 40], checkpoints=False)
    assert [trial.attempts for trial in sweep.trials] == [1, 1, 1, 1]


@pytest.mark.parametrize("scheduler", ["fifo", "hyperband"])
def test_200_resizable_trials_on_4_gpus_all_have_their_turn(scheduler):
    options = {"trials": 200, "max_steps": 9, "scheduler": scheduler, "search": "random"}
    options |= {"minimize": "loss", "resources": ELASTIC}
    world = World(lambda c: [(60, {"loss": c["x"]})] * 9, {"x": tn.Float(0, 1)}, options)
    sweep_state = world.run().sweep_state
    assert sweep_state.counts["completed"] + sweep_state.counts["stopped"] == 200
    steps = sum(trial.step for trial in sweep_state.trials)
    assert sweep_state.time < 1.05 * steps * 60 / 4


def test_noisier_gradients_make_more_replicas_worth_having():
    def seconds(noise_scale):
        batch = step_times.BatchStats(first=100, noise_scale=noise_scale, most_per_replica=100)
        return step_times.SpeedModel(step_times.StepTime(1.0, 0.1, 0.1), 1.0, batch).seconds(4, 1)

    assert seconds(1e6) == pytest.approx(1.2 / 4, rel=0.01)
    assert seconds(300) == pytest.approx(1.2 / 4 / (400 / 700), rel=0.02)


@pytest.mark.parametrize(("noise_scale", "replicas"), [(1, 1), (1e6, 4)])
def test_reported_noise_decides_whether_a_larger_batch_pays(noise_scale, replicas):
    """Doubling the batch halves an epoch, so only a larger batch makes use of more replicas."""
    manual = ManualEngine({"replicas": [1, 4]})
    manual.join(1)
    trial = manual.trial(1)
    for batch, seconds in [(100, 60)] * 3 + [(200, 30)] * 3:
        manual.step(trial, seconds, batch_size=batch, noise_scale=noise_scale)
    for host in (2, 3, 4):
        manual.join(host)
    manual.step(trial, 30, batch_size=200, noise_scale=noise_scale)
    assert (trial.halt.replicas if trial.halt else 1) == replicas


class ManualEngine:
    """An engine whose hosts and workers are driven by the test."""

    def __init__(self, resources, trials=1):
        options = {"minimize": "loss", "max_steps": 1000, "scheduler": "fifo", "search": "random"}
        options |= {"resources": resources, "trials": trials}
        plan = Plan({"x": tn.Float(0, 1)}, Options.parse(options), None)
        spec = plan.spec(Target("", ""))
        self.engine = plan.engine(spec, None, lambda: "")
        self.engine.open(facts.Opened("", 1, spec, "", "", 0), False, plan.has, lost=())
        self.trial = self.engine.sweep_state.trial

    def join(self, host):
        self.engine.handle_event(facts.Joined(str(host), "node", Capacity(cpus=1, memory=0)))
        self.engine.advance()

    def step(self, trial, seconds=60, loads=True, **metrics):
        self.engine.now += seconds
        self.engine.advance()
        self.engine.report(trial, trial.step + 1, {"loss": 1, **metrics}, True, loads)

    def leave(self, trial):
        self.engine.save(facts.Saved(trial.id, trial.step, f"{trial.id}/{trial.step}", 1))
        self.engine.end(trial, AttemptExit("halted"))
        self.engine.advance()


def test_a_trial_grows_into_a_host_that_joins_unless_it_never_loads():
    manual = ManualEngine({"replicas": [1, 4]})
    manual.join(1)
    manual.join(2)
    trial = manual.trial(1)
    for _ in range(3):
        manual.step(trial, loads=False)
    assert trial.halt is None
    manual.step(trial)
    assert (trial.halt.outcome, trial.halt.replicas) == ("interrupted", 2)
    assert trial.halt.reason == "resized from 1 to 2 replicas"
    manual.leave(trial)
    assert (trial.replicas, trial.step, trial.failures) == (2, 4, 0)
    assert manual.engine.capacity_request().count == 4


def test_trials_take_turns_on_the_host_that_is_left():
    manual = ManualEngine({"replicas": [1, 4]}, trials=2)
    manual.join(1)
    manual.join(2)
    manual.engine.handle_event(facts.Left("2", "it was taken away"))
    manual.engine.end(manual.trial(2), AttemptExit("killed", "its host has gone"))
    steps = Counter()
    for _ in range(100):
        (trial,) = manual.engine.sweep_state.running.values()
        manual.step(trial)
        steps[trial.id] += 1
        if trial.halt:
            manual.leave(trial)
    assert steps == {1: 50, 2: 50}
    assert manual.trial(2).attempts <= 7


def test_a_trial_that_breaks_as_it_saves_fails_and_is_not_resized_for_ever():
    manual = ManualEngine({"replicas": [1, 2], "allocate": lambda trial, room: room})
    manual.join(1)
    manual.join(2)
    manual.step(trial := manual.trial(1))
    assert trial.is_resizing
    manual.engine.end(trial, AttemptExit("failed", "its state can't be pickled"))
    assert (trial.status, trial.reason) == ("failed", "its state can't be pickled")


def test_a_resize_that_a_crash_cut_short_keeps_to_an_edited_range():
    options = {"minimize": "loss", "scheduler": "fifo", "max_steps": 4}
    options["resources"] = ELASTIC | {"allocate": lambda trial, room: 1 if trial.step else 2}
    world = World(one_minute_steps, {"steps": [4]}, options)
    world.run()
    resize = next(at for at, fact in enumerate(world.facts) if isinstance(fact, facts.Halted))
    del world.facts[resize + 1 :]
    assert world.run(resources={"replicas": [3, 4]}).sweep_state.counts["completed"] == 1
    launches = [fact for fact in world.facts if isinstance(fact, facts.Launched)]
    assert [launch.allocation.replicas for launch in launches[:2]] == [2, 3]


def test_an_own_function_resizes_at_the_step_that_it_names(tmp_path):
    def allocate(trial, room):
        return 99 if 3 <= trial.step < 6 else 0

    sweep = simulate([9], resources=ELASTIC | {"allocate": allocate}, path=tmp_path / "sweep")
    times = [entry["time"] for entry in tn.load(sweep.path).best.history]
    assert times == [60, 120, 180, 195, 210, 225, 285, 345, 405]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resources": {"allocate": lambda trial, room: 1}}, r"Set `replicas` to \[least, most\]"),
        ({"resources": ELASTIC | {"allocate": "file.py:name"}}, "def allocate"),
        ({"resources": ELASTIC | {"allocate": lambda trial: 1}}, "two arguments"),
        ({"resources": ELASTIC | {"allocate": lambda trial, room: 1.5}}, "gave 1.5"),
        (
            {"resources": ELASTIC | {"allocate": lambda trial, room: 1 // (trial.step - 1)}},
            "the `allocate` function raised ZeroDivisionError",
        ),
        ({"resources": {"replicas": [4, 1]}}, "not a range"),
        ({"speedup": lambda replicas: replicas}, "config, replicas and nodes"),
        ({"speedup": lambda config, replicas, nodes: 0}, "above 0"),
        ({"gpus_per_node": 0}, "whole number"),
        ({"gpus_per_node": 8, "resources": {"replicas": 2}}, "fixed number of GPUs"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(tn.TuneryError, match=message):
        simulate([3], **options)


def test_a_sweep_that_is_not_elastic_loads_no_model(project):
    script = """
        import sys
        import tunery as tn

        tn.simulate(lambda c: [(1, {"y": 1})], {"x": [1]}, search="grid", resources={"replicas": 2})
        assert not {"numpy", "scipy"} & set(sys.modules)
    """
    project.python(project.write("plain.py", script))


def test_real_processes_are_resized_and_do_each_step_once(project):
    script = """
        import tunery as tn

        def train(config):
            sizes = tn.restore() or []
            for step in tn.steps():
                sizes.append(tn.trial().replicas)
                tn.report({"loss": 1 / step}, state=sizes)

        def allocate(trial, room):
            return 2 if 2 <= trial.step < 4 else 1

        resources = {"replicas": [1, 2], "allocate": allocate}
        options = {"minimize": "loss", "max_steps": 6, "workers": 2, "quiet": True}
        print(tn.run(train, {"x": [1]}, resources=resources, **options).best.restore())
    """
    assert project.python(project.write("resized.py", script)).stdout == "[1, 1, 2, 2, 1, 1]\n"
