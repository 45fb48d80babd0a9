"""The `callbacks` option."""

import signal
import threading
import tracemalloc

import pytest

import tunery as tn
from tunery.callbacks.dispatcher import CommitQueue
from tunery.model.facts import Reported

from support.project import wait_until

SPACE = {"x": tn.Float(0, 1)}
PAUSING = {"minimize": "loss", "max_steps": 9, "scheduler": "hyperband", "seed": 0, "workers": 3}


def curve(config):
    return [(1, {"loss": config["x"] + 1 / step}) for step in range(1, 10)]


class EventRecorder:
    """A callback that records every event."""

    def __init__(self):
        self.events = []

    def on_sweep_start(self, sweep):
        self.events.append(("open", len(sweep.trials), sweep.reason))

    def on_trial_start(self, trial):
        self.events.append(("start", trial.id, trial.status))

    def on_trial_report(self, trial, metrics):
        self.events.append(("report", trial.id, (trial.step, metrics)))

    def on_trial_end(self, trial):
        self.events.append(("end", trial.id, trial.status))

    def on_sweep_end(self, sweep):
        self.events.append(("close", len(sweep.trials), sweep.reason))

    def of(self, trial):
        return [(kind, what) for kind, id, what in self.events[1:-1] if id == trial]


def test_each_trial_starts_reports_and_ends_once_however_it_pauses():
    recorder = EventRecorder()
    sweep = tn.simulate(curve, SPACE, trials=12, callbacks=[recorder], **PAUSING)
    assert (recorder.events[0], recorder.events[-1]) == (
        ("open", 0, None),
        ("close", 12, sweep.reason),
    )
    assert max(trial.attempts for trial in sweep.trials) > 1
    for trial in sweep.trials:
        reports = [("report", (entry["step"], entry["metrics"])) for entry in trial.history]
        assert recorder.of(trial.id) == [("start", "running"), *reports, ("end", trial.status)]


def test_trials_left_paused_end_with_the_sweep_and_start_again_when_it_goes_on(tmp_path):
    first, second = EventRecorder(), EventRecorder()
    options = {**PAUSING, "trials": 12, "path": tmp_path}
    early = tn.simulate(curve, SPACE, timeout=3, callbacks=first, **options).trials
    assert {first.of(trial.id)[-1] for trial in early if trial.attempts} == {("end", "stopped")}
    sweep = tn.simulate(curve, SPACE, callbacks=second, **options)
    assert second.events[0] == ("open", len(early), None)
    best = sweep.best.id
    steps = [what[0] for kind, what in first.of(best) + second.of(best) if kind == "report"]
    assert steps == list(range(1, 10))
    assert [second.of(best)[end][0] for end in (0, -1)] == ["start", "end"]


def test_a_slow_callback_delays_only_the_return_and_sees_the_earlier_state(project):
    seen = []

    class Slow(tn.Callback):
        def on_sweep_start(self, sweep):
            self.sweep = sweep
            wait_until(lambda: tn.load("run").reason)

        def on_trial_report(self, trial, metrics):
            seen.append((len(self.sweep.trials), trial.status, len(trial.history)))

    def train(config):
        for _ in tn.steps():
            tn.report({"loss": 1})

    options = {"trials": 2, "max_steps": 2, "workers": 1, "path": "run", "quiet": True}
    tn.run(train, SPACE, callbacks=[Slow()], **options)
    assert seen == [(1, "running", 1), (1, "running", 2), (2, "running", 1), (2, "running", 2)]


def test_a_callback_that_raises_is_reported_once_without_secrets(capsys, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "swordfish-1")

    class Broken:
        def on_trial_report(self, trial, metrics):
            metrics.clear()
            trial.config.clear()
            raise SystemExit("no swordfish-1 at http://me:long-password@localhost/")

    beside, alone = EventRecorder(), EventRecorder()
    tn.simulate(curve, SPACE, trials=5, callbacks=[Broken(), beside], **PAUSING)
    tn.simulate(curve, SPACE, trials=5, callbacks=[alone], **PAUSING)
    assert beside.events == alone.events
    (line,) = capsys.readouterr().err.splitlines()
    assert "Broken raised in on_trial_report (test_callbacks.py, line" in line
    assert "no [hidden] at http://me:[hidden]@" in line


def test_a_callback_may_stop_its_own_sweep(project):
    live, refusals = [], []

    class Stopper:
        def on_trial_end(self, trial):
            wait_until(lambda: live)[0].stop()

        def on_sweep_end(self, sweep):
            for steer in (sweep.stop, lambda: live[0].add_trial({})):
                with pytest.raises(tn.TuneryError) as error:
                    steer()
                refusals.append(str(error.value))

    live.append(tn.start(tn.Command("true"), SPACE, trials=10**6, quiet=True, callbacks=Stopper()))
    assert "stopped by the user" in live[0].wait().reason
    assert "read-only" in refusals[0]
    assert "has ended" in refusals[1]


def test_ctrl_c_twice_gets_past_a_callback_that_hangs(project):
    script = """
        import pathlib, threading, tunery as tn
        class Hung:
            def on_trial_end(self, trial):
                pathlib.Path("hung").touch()
                threading.Event().wait()
        tn.run(tn.Command("true"), {"x": [1]}, callbacks=[Hung()], path="run")
    """
    process = project.spawn(project.write("main.py", script))
    wait_until((project / "hung").exists)
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT


def test_an_oracle_tells_of_trials_that_an_earlier_one_handed_out(project):
    first, second = EventRecorder(), EventRecorder()
    options = {"minimize": "loss", "trials": 2, "search": "random", "path": "run"}
    with tn.Oracle(SPACE, callbacks=[first], **options) as oracle:
        oracle.ask(), oracle.ask()
    assert first.of(1) == first.of(2) == [("start", "running"), ("end", "pending")]

    class Reader:
        def on_sweep_end(self, sweep):
            self.best = oracle.sweep.best.id

    oracle = tn.Oracle(SPACE, callbacks=[second, reader := Reader()], **options)
    oracle.tell(1, 0.5)
    oracle.fail(2, "it broke")
    assert [kind for kind, _ in second.of(1)] == ["start", "report", "end"]
    assert (second.of(2)[-1], reader.best) == (("end", "failed"), 1)


def test_callbacks_get_no_event_that_was_not_committed(project, monkeypatch):
    recorder = EventRecorder()
    oracle = tn.Oracle(SPACE, minimize="loss", search="random", callbacks=[recorder])
    oracle.ask()

    def refuse(self, facts):
        raise OSError("the disk is full")

    monkeypatch.setattr("tunery.record.writer.RecordWriter.commit", refuse)
    with pytest.raises(tn.TuneryError, match="disk is full"):
        oracle.tell(1, 0.5)
    assert recorder.of(1) == [("start", "running"), ("end", "pending")]
    assert recorder.events[-1][0] == "close"


def test_a_backlog_waits_on_the_disk():
    backlog, padding = CommitQueue(), "x" * 100_000
    tracemalloc.start()
    for step in range(300):
        backlog.put([Reported(1, 1, step, {"padding": padding})])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    backlog.close()
    assert peak < 10_000_000
    assert [commit[0].step for commit in iter(backlog.take, None)] == list(range(300))


def test_without_callbacks_there_is_no_thread(project):
    with tn.Oracle(SPACE, callbacks=[]):
        assert "tunery-callbacks" not in [thread.name for thread in threading.enumerate()]


class Misspelt(tn.Callback):
    def on_trial_ended(self, trial): ...


class Misshapen:
    def on_trial_report(self, trial): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("tensorbord", "Did you mean 'tensorboard'"),
        ({"name": "mlflow", "experimnt": "x"}, "Did you mean 'experiment'"),
        ({"experiment": "x"}, "no `name`"),
        ({"name": "mlflow", "tracking_uri": "http://me:pw@localhost"}, "holds a password"),
        (EventRecorder, r"EventRecorder\(\)"),
        (print, "no callback"),
        (Misspelt(), "Did you mean 'on_trial_end'"),
        (Misshapen(), r"def on_trial_report\(self, trial, metrics\)"),
        ("mlflow", r"pip install 'tunery\[mlflow\]'"),
    ],
)
def test_a_bad_callback_is_refused_before_anything_is_written(
    project, monkeypatch, callback, message
):
    monkeypatch.setattr("tunery.callbacks.dispatcher.find_spec", lambda name: None)
    with pytest.raises(tn.TuneryError, match=rf"callbacks\[0\].*{message}"):
        tn.run(tn.Command("true"), SPACE, callbacks=[callback])
    assert not list(project.folder.iterdir())
