"""`tunery import ray`, on folders in the form that Ray 2.6 and 2.61 write."""

import json

import pytest

import tunery as tn
from tunery.cli.main import main

TRACEBACK = (
    "Failure # 1 (occurred at 2025-01-01_10-00-02)\n\x1b[36mray::train\x1b[39m\nKeyError: 'x'\n"
)


def write_trial(project, number, losses, done=False, steps=None, configs=None):
    """Write one trial's folder, and return it."""
    config = {"lr": 10.0**-number, "net": {"act": f"<Relu object at 0x7f{number}>"}, "seed": 1}
    name = f"ray/e/train_ab12c_{number:05d}"
    rows = [
        {
            "eval": {"loss": loss},
            "done": done and index == len(losses) - 1,
            "training_iteration": steps[index] if steps else index + 1,
            "trial_id": f"ab12c_{number:05d}",
            "date": f"2025-01-01_10-00-0{index}",
            "timestamp": 1735725600 + 10 * number + index,
            "pid": 5,
            "config": config | (configs[index] if configs else {}),
        }
        for index, loss in enumerate(losses)
    ]
    project.write(f"{name}/params.json", json.dumps(config))
    project.write(f"{name}/params.pkl", "not a pickle")
    return project.write(f"{name}/result.json", "".join(f"{json.dumps(r)}\n" for r in rows)).parent


def write_state(project, **statuses):
    states = [
        {"relative_logdir": f"train_ab12c_0000{key[1]}", "status": status, "experiment_tag": key[1]}
        for key, status in statuses.items()
    ]
    saved = {"trial_data": [[json.dumps(state), "{}"] for state in states]}
    project.write("ray/e/experiment_state-2025-01-01_10-00-00.json", json.dumps(saved))


@pytest.fixture
def import_ray(tune, capsys):
    def run(*arguments, status=0):
        arguments = arguments or ("ray/e", "past", "--minimize", "eval/loss")
        assert main(["import", "ray", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_folder_is_imported_once_and_the_sweep_can_be_extended(project, import_ray):
    first = write_trial(project, 0, [3, "tensor(2., grad_fn=<X>)", 1.0])
    for number in (2, 10):
        (first / f"checkpoint_{number:06d}").mkdir()
    write_trial(project, 1, [4.0], done=True)
    (write_trial(project, 2, [5.0]) / "error.txt").write_text(TRACEBACK)
    retried = write_trial(
        project, 3, [9, 8, 7, 6], steps=[1, 2, 2, 3], configs=[{}, {}] + [{"lr": 0.5}] * 2
    )
    (retried / "error.txt").write_text(TRACEBACK)
    with (write_trial(project, 4, [2.0, float("nan")]) / "result.json").open("a") as file:
        file.write('{"eval": {"lo')
    write_state(
        project, t0="TERMINATED", t1="TERMINATED", t2="ERROR", t3="TERMINATED", t4="RUNNING"
    )
    before = contents(project / "ray")

    assert "Imported 5 trials" in import_ray()
    assert contents(project / "ray") == before
    sweep = tn.load(project / "past")
    statuses = [trial.status for trial in sweep.trials]
    assert statuses == ["completed", "stopped", "failed", "completed", "failed"]
    curves = [[row["metrics"]["eval/loss"] for row in t.history] for t in sweep.trials]
    assert (curves[0], curves[3], len(curves[4])) == ([3, 2, 1], [9, 7, 6], 2)
    assert sweep.best.config == {"lr": 1.0, "net": {"act": "<Relu object>"}, "seed": 1}
    assert sweep.best.checkpoint == first / "checkpoint_000010"
    assert sweep.trials[2].reason == "KeyError: 'x'"
    assert sweep.trials[3].config["lr"] == 0.5
    assert sweep.trials[3].notes["earlier_configs"][0]["config"]["lr"] == 0.001

    write_trial(project, 4, [2.0, 1.0, 0.5])
    write_trial(project, 5, [2.0, 2.0, 2.0])
    write_state(
        project, t0="TERMINATED", t1="TERMINATED", t2="ERROR", t3="TERMINATED", t4="TERMINATED"
    )
    assert "Imported 1 trial into past. Updated 1" in import_ray()
    space = {"lr": tn.Float(1e-5, 1, log=True)}
    extended = tn.run(
        lambda config: config["lr"] + 1,
        space,
        minimize="eval/loss",
        trials=7,
        path="past",
        quiet=True,
    )
    assert (len(extended.trials), extended.best.id) == (7, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ray/e past", "--minimize or --maximize"),
        ("ray/e past --minimize evalloss", "Did you mean 'eval/loss'?"),
        ("ray past --minimize eval/loss", "Give one of them"),
        ("ray/e ray/e/past --minimize eval/loss", "never changes"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(project, import_ray, arguments, message):
    write_trial(project, 0, [1.0])
    assert message in import_ray(*arguments.split(), status=2)
    assert not list(project.folder.rglob("past"))


def test_a_damaged_line_is_named(project, import_ray):
    file = write_trial(project, 0, [1.0]) / "result.json"
    file.write_text('{"eval\n' + file.read_text())
    assert f"line 1 of {file}" in import_ray(status=2)
