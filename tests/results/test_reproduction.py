"""The command that `tunery show` gives for a trial is run in a real shell."""

import json
import os
import shlex
import subprocess

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.results.opening import open_sweep
from tunery.results.reproduction import reproduction

ODD = 'it\'s $(touch pwned) "a"\n\\ \U0001f600 {x}'
TRAIN = """
    import random
    import tunery as tn

    def train(config):
        total = tn.restore() or 0
        for step in tn.steps():
            total += config["x"] * random.random()
            tn.report({"loss": total}, state=total)

    if __name__ == "__main__":
        tn.run(train, {"x": [1e-7, 2]}, search="grid", minimize="loss", max_steps=2, path="sweep")
"""


def line_for(trial, folder="sweep"):
    source = open_sweep(folder)
    with source.reading() as sweep_state:
        return reproduction(sweep_state, sweep_state.trial(trial), source.folder)


def shell(line, status=0, **env):
    done = subprocess.run(
        ["/bin/sh", "-c", line], env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert bool(done.returncode) == bool(status), f"{line}\n{done.stdout}{done.stderr}"
    return done


def again(project, trial):
    shell(line_for(trial))
    (found,) = tn.load(project / f"tunery-runs/trial-{trial}-again").trials
    return found


def test_a_command_gets_its_own_line_from_any_directory(project, monkeypatch, capsys):
    project.write(
        "echo.py",
        """
        import json, os, sys
        open(sys.argv.pop() + "/model", "w").close()
        print(json.dumps([sys.argv[1:], *map(os.getenv, ("PARAM_UNUSED", "MODE", "DATA"))]))
        """,
    )
    env = {"MODE": "x{x}", "DATA": "/a/long/private/path"}
    text = "python echo.py --x {x} --text {g.text} --m {m} --seed={trial.seed} {trial.dir}"
    space = {"x": [1, 2], "g": {"text": ODD}, "m": tn.Value(3, when={"x": 1}), "unused": 5}
    tn.run(tn.Command(text, env=env), space, search="grid", path="sweep", quiet=True)
    logged = (project / "sweep/trials/2/log.txt").read_text()

    (project / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert main(["show", "../sweep", "2", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)["command"]
    assert "DATA" in shell(line, status=1).stderr
    assert shell(line, DATA=env["DATA"]).stdout in logged
    assert json.loads(shell(line, DATA="d").stdout)[0][:4] == ["--x", "2", "--text", ODD]
    assert not list(project.folder.rglob("pwned"))
    assert main(["show", "../sweep", "2"]) == 0
    assert f"To run it again\n  {line}" in capsys.readouterr().out


@pytest.mark.parametrize("in_shell", [False, True])
def test_no_secret_is_recorded(project, monkeypatch, in_shell):
    monkeypatch.setenv("MY_TOKEN", "inherited-s3cret")
    text = "true --password 's3 c' --api-key=s3cret-of-a-flag --db=x://u:s3cret-in-url@h {x}"
    text += " inherited-s3cret --pad_token={x} --k={trial.env.MY_TOKEN}"
    env = {"DB_PASSWORD": "s3c", "PLAIN": "unrecognized-s3cret"}
    tn.run(tn.Command(text, env=env, shell=in_shell), {"x": 1}, path="sweep", quiet=True)

    line = line_for(1)
    assert b"s3" not in (project / "sweep/sweep.db").read_bytes()
    assert "s3" not in line
    assert (line.count("[hidden]"), line.count("--pad_token={x}")) == (4, 1)


def test_a_function_runs_again_with_its_seed(project):
    project.write("train.py", TRAIN)
    project.python("train.py")

    original, copy = tn.load("sweep").trials[1], again(project, 2)
    assert (copy.config, copy.score, copy.step) == (original.config, original.score, 2)


def test_a_script_that_makes_in_trial_calls_gets_a_sweep_of_one(project):
    project.write(
        "script.py",
        """
        import sys, tunery as tn
        tn.note(argv=sys.argv[1:], seed=tn.trial().seed, config=tn.config())
        """,
    )
    space = {"x": 1e-7, "m": tn.Value(3, when="x > 1"), "text": ODD, "none": tn.Value(None)}
    space |= {"g": {"when": tn.Value("a"), "value": tn.Value({"a": [True]})}, "yes": "no"}
    command = tn.Command("python script.py --m {m} '{text} !' {g}", env={"A": "1"})
    (original,) = tn.run(command, space, path="sweep", quiet=True).trials

    assert again(project, 1).notes == original.notes


def test_a_child_of_a_population_is_trained_on_its_schedule(project):
    project.write("train.py", TRAIN)
    pbt = {"name": "pbt", "perturbation_interval": 1, "hyperparam_mutations": ["x"]}
    options = {"trials": 2, "max_steps": 3, "seed": 0, "workers": 1, "path": "sweep", "quiet": True}
    sweep = tn.run(
        "train.py:train", {"x": tn.Float(0, 1)}, minimize="loss", scheduler=pbt, **options
    )
    child = next(trial for trial in sweep.trials if trial.parent and trial.status == "completed")

    assert again(project, child.id).score == child.score


def test_there_is_no_command_for_a_target_without_a_name(project):
    tn.run(lambda config: 1, {"x": 1}, path="lambda", quiet=True)
    tn.run("builtins:len", {"x": [int]}, path="classes", quiet=True)
    tn.run("builtins:len", {"x": 1}, path="module", quiet=True)

    assert (line_for(1, "lambda"), line_for(1, "classes")) == (None, None)
    assert shlex.split(line_for(1, "module"))[:4] == ["tunery", "run", "--function", "builtins:len"]
