"""`tn.suggest` in real workers: functions, commands and replicas, and the commands that read it."""

import json
import socket
import subprocess

import pytest

import tunery as tn
from tunery.cli.main import main

from support.project import wait_until

TRAIN = """
import json, os, time
import tunery as tn

def train(config):
    values = {"x": tn.suggest("x", tn.Float(0, 1)), "shape": tn.suggest("shape", [(1,), (2, 3)])}
    assert type(values["shape"]) is tuple and config == {}
    if len(values["shape"]) == 2:
        values["depth"] = tn.suggest("depth", tn.Int(1, 1000))
    with open("draws.txt", "a") as file:
        print(json.dumps([tn.trial().id, values]), file=file)
    assert tn.restore() in (None, values)
    for step in tn.steps(3):
        while os.path.exists("hold") and tn.trial().id == 3 and step == 2:
            time.sleep(0.01)
        tn.report({"loss": values["x"] + 1 / step}, state=values)

if __name__ == "__main__":
    train({})
"""


def write_sweep(project, **settings):
    project.write("train.py", TRAIN)
    usual = {"minimize": "loss", "trials": 4, "workers": 1, "search": "sobol", "path": "sweep"}
    project.write("sweep.json", json.dumps(usual | settings))


def run(*arguments):
    """Run the command in this process, which saves the start of another."""
    assert main(list(map(str, arguments))) == 0


def assert_draws_are_the_configs(project):
    configs = json.loads(json.dumps([trial.config for trial in tn.load("sweep").trials]))
    draws = [json.loads(line) for line in project.lines("draws.txt")]
    assert {id for id, _ in draws} == set(range(1, len(configs) + 1))
    assert all(values == configs[id - 1] for id, values in draws)
    return draws


def test_draws_survive_a_killed_controller(project):
    write_sweep(project, function="train.py:train", reuse=True)
    project.write("hold", "")
    controller = project.spawn_tunery("run", "sweep.json")
    wait_until(lambda: len(project.lines("draws.txt")) == 3)
    wait_until(lambda: tn.load(project / "sweep").trials[2].step == 1)
    controller.kill()
    controller.communicate()
    wait_until(lambda: not project.processes())
    (project / "hold").unlink()
    run("run", "sweep.json")
    assert [id for id, _ in assert_draws_are_the_configs(project)] == [1, 2, 3, 3, 4]
    assert type(tn.load(project / "sweep").best.config["shape"]) is tuple


def test_replicas_draw_the_same_values(project):
    resources = {"replicas": 2, "cpus": 0.5}
    write_sweep(project, function="train.py:train", trials=1, resources=resources)
    run("run", "sweep.json")
    assert len(assert_draws_are_the_configs(project)) == 2


def test_a_script_draws_and_its_trial_can_be_run_again(project, capsys):
    write_sweep(project, command="python train.py", trials=2)
    run("run", "sweep.json")
    assert_draws_are_the_configs(project)
    capsys.readouterr()
    run("show", "sweep", 2, "--json")
    shown = json.loads(capsys.readouterr().out)
    subprocess.run(shown["command"], shell=True, check=True, capture_output=True)
    assert json.loads(project.lines("draws.txt")[-1])[1] == shown["config"]
    assert main(["plan", str(project / "sweep.json")]) == 0
    assert "tn.suggest" in capsys.readouterr().out


def test_a_check_draws_the_same_values_in_each_of_its_runs(project, capsys):
    write_sweep(project, function="train.py:train", max_steps=3)
    run("check", "sweep.json")
    assert "Resuming gives the same values" in capsys.readouterr().out


def test_a_live_sweep_takes_values_and_ranges_for_drawn_names(project):
    def train(config):
        while tn.trial().id == 2 and not (tn.trial().dir.parents[2] / "go").exists():
            tn.report({"x": tn.suggest("x", tn.Float(0, 1))})
        return tn.suggest("x", tn.Float(0, 1))

    sweep = tn.start(train, minimize="loss", trials=5, workers=1, path="sweep", quiet=True)
    wait_until(lambda: len(sweep.trials) == 2)
    assert sweep.add_trial({"x": 0.25}).config == {"x": 0.25}
    (project / "sweep/go").touch()
    assert sweep.wait().trials[2].score == 0.25

    (project / "sweep/go").unlink()
    sweep = tn.start(train, minimize="loss", trials=4, workers=1, path="sweep", fresh=True)
    wait_until(lambda: len(sweep.trials) == 2)
    sweep.update(space={"x": tn.Float(5, 6)})
    (project / "sweep/go").touch()
    assert [5 <= trial.score <= 6 for trial in sweep.wait().trials] == [False, False, True, True]


def test_edited_code_may_change_its_choices(project):
    def scores(choices, *flags):
        source = f"import tunery as tn\ndef f(config):\n    return tn.suggest('k', {choices})\n"
        project.write("f.py", source)
        usual = ["--minimize", "loss", "--path", "s", "--workers", 1, "--search", "sobol"]
        run("run", "--function", "f.py:f", *usual, *flags)
        return [trial.score for trial in tn.load(project / "s").trials]

    assert sorted(scores([1, 2])) == [1, 2]
    assert set(scores([1, 2, 30], "--on-change", "continue")) == {1, 2, 30}


@pytest.mark.parametrize("command", ["status", "best", "trials", "explain"])
def test_the_commands_that_read_a_sweep_show_drawn_names(command, tmp_path, capsys):
    def curve(config):
        yield 1, {"loss": tn.suggest("learning_rate", tn.Float(0, 1))}

    tn.simulate(curve, minimize="loss", trials=16, search="sobol", path=tmp_path)
    assert main([command, str(tmp_path)]) == 0
    assert "learning_rate" in capsys.readouterr().out


def test_a_lent_machine_draws(project, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    monkeypatch.setenv("TUNERY_TOKEN", "made-up-for-tests")
    write_sweep(project, function="train.py:train", trials=2, executor="lent", listen=address)
    worker = project.spawn_tunery("worker", address, "--cpus", 1)
    run("run", "sweep.json")
    worker.terminate()
    worker.communicate()
    trials = tn.load(project / "sweep").trials
    assert [trial.score for trial in trials] == [trial.config["x"] + 1 / 3 for trial in trials]
    assert len(trials) == 2
