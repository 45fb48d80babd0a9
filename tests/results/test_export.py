"""An export stands without its sweep, says only what is true of the run, and holds no secret."""

import json
import os
import pickle
import random
import re
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.results import export as exporting
from tunery.storage.location import Storage

from support.project import wait_until

OLD_SWEEPS = Path(__file__).parents[1] / "compatibility/old_sweeps/format-1"
STATE = Path("checkpoint/tunery-state.pkl")
TRAIN = """
    import random
    import tunery as tn

    class Model:
        loss = 0

    def train(config):
        model = tn.restore() or Model()
        for step in tn.steps():
            model.loss = config["x"] + abs(step - 2) + random.random() / 10
            (tn.trial().dir / "plot.txt").write_text(str(config["x"]))
            tn.report({"loss": model.loss}, state=model)
"""
QUICK = {"minimize": "loss", "search": "grid", "workers": 1, "path": "sweep", "quiet": True}


def record_of(folder):
    return json.loads(Path(folder, "record.json").read_text())


def run(*words, cwd=None):
    return subprocess.run(words, cwd=cwd, capture_output=True, text=True, check=True).stdout


def all_bytes(folder):
    return b"\n".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


def test_a_state_loads_as_the_readme_says_once_the_sweep_is_gone(project):
    project.write("src/train.py", TRAIN)
    options = {"max_steps": 3, "score": "best", "repeats": 2, "keep": 1, "scheduler": "fifo"}
    sweep = tn.run("src/train.py:train", {"x": [2, 1]}, **options, **QUICK)
    mean, own = sweep.best.score, sweep.trials[sweep.best.id - 1]
    assert (own.dir / "plot.txt").read_text() == "1"
    folder = sweep.export("out/model")
    with pytest.warns(UserWarning, match=r"trial 1 was not kept.*run train\.sh"):
        assert not (sweep.export("other", trial=1) / "checkpoint").exists()
    assert os.fsencode(sweep.path) not in all_bytes(folder)
    shutil.rmtree("sweep")

    record = record_of(folder)
    assert (record["score"], record["repeats"]["mean"], record["step"]) == (own.score, mean, 3)
    assert (record["checkpoint"]["step"], record["checkpoint"]["score"]) == (2, own.score)
    assert os.listdir("out") == ["model"]
    assert os.listdir(folder / "checkpoint") == ["tunery-state.pkl"]
    assert (folder / "files/plot.txt").read_text() == "1"
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    assert float(run("python", "-c", f"{code}print(state.loss)", cwd=folder)) == own.score
    run(folder / "train.sh", cwd="/")
    assert tn.load("tunery-runs/model-again").best.score == own.score


def test_the_commit_the_packages_and_the_base_config_are_those_of_the_run(project):
    def commit():
        run("git", "add", "t.py", "base.yaml")
        run("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "c")
        return run("git", "rev-parse", "HEAD").strip()

    project.write("t.py", "import sys; print(open(sys.argv[1]).read().replace('x:', 'loss:'))")
    project.write("base.yaml", "x: 0  # Tuned.\n")
    venv.create(project / "env", symlinks=True)
    (packages,) = project.folder.glob("env/lib/*/site-packages")
    (packages / "Only_Here-1.2.dist-info").mkdir()
    run("git", "init")
    run("git", "remote", "add", "origin", "https://me:hunter2hunter2@example.com/r.git")
    first = commit()
    command = tn.Command("env/bin/python t.py {trial.config}", base_config="base.yaml")
    tn.run(command, {"x": [1.5, 2.5]}, trials=1, **QUICK)
    (packages / "Only_Here-1.2.dist-info").rename(packages / "Only_Here-2.0.dist-info")
    project.write("t.py", (project / "t.py").read_text() + "  # Edited.")
    sweep = tn.run(command, {"x": [1.5, 2.5]}, trials=2, **QUICK)
    project.write("base.yaml", "x: 0\nloss: 99\n")
    commit()

    for trial, changed, version in ((1, [], "1.2"), (2, ["t.py"], "2.0")):
        (found,) = record_of(sweep.export(f"m{trial}", trial=trial))["runs"]
        git, python = found["git"], found["python"]
        assert (git["commit"], git["dirty"], git["uncommitted"]) == (first, bool(changed), changed)
        assert (python["packages"], python["is_certain"]) == ({"only-here": version}, True)
    assert b"hunter2" not in all_bytes("m1") + all_bytes("sweep")
    shutil.rmtree("sweep")
    assert run(project / "m1/train.sh", cwd="/").split() == ["loss:", "1.5", "#", "Tuned."]


def test_no_secret_and_no_link_to_the_outside_is_exported(project, monkeypatch):
    project.write(".env", "SERVICE_PASSWORD=s3cret-in-dotenv\n")
    project.write("base.yaml", "x: 0\napi_key: s3cret-in-config\n")
    project.write(
        "t.py",
        """
        import json, os, pickle, shutil, sys, zipfile
        config, work, save = sys.argv[1:4]
        print(open(config).read(), "loss=1")
        shutil.copy(".env", work)
        key = open(config).read().split()[-1]
        os.chdir(work)
        json.dump(dict(os.environ), open("environment.json", "w"))
        words = {"image_token": "an-image-token", "password": 7, "token": "hf_" + "Ab3" * 12}
        json.dump(words, open("tokenizer.json", "w"))
        open("events.bin", "wb").write(b"\\0" + key.encode())
        os.symlink(config, "outside")
        os.symlink(os.path.abspath("tokenizer.json"), "inside")
        open("environ", "wb").write(b"A=1\\0THIRD_TOKEN=s3cret-in-environ\\0")
        open(save + "/trees.txt", "w").write("0.123456789")
        os.mkfifo("pipe")
        model = {"weights": [1, 2], "hub_token": "s3cret0only0in0this0pickle", "used": key}
        pickle.dump(model, open(save + "/model.pkl", "wb"))
        with zipfile.ZipFile(save + "/model.pt", "w") as archive:
            archive.writestr("data.pkl", pickle.dumps(model, 2))
        """,
    )
    text = "python t.py {trial.config} {trial.dir} {trial.save} --token=s3cret-flag {trial.load}"
    command = tn.Command(text, base_config="base.yaml", env={"MY_TOKEN": "s3cret-given"})
    with monkeypatch.context() as patch:
        patch.setenv("OTHER_API_KEY", "s3cret-inherited")
        sweep = tn.run(command, {"x": 1}, **QUICK)
    monkeypatch.setenv("PIN_PASSWORD", "12345678")
    folder = sweep.export("model")

    assert (folder / "checkpoint/trees.txt").read_text() == "0.123456789"
    assert b"s3cret" in all_bytes("sweep")
    assert b"s3cret" not in all_bytes(folder)
    assert sorted(os.listdir(folder / "files")) == ["environment.json", "inside", "tokenizer.json"]
    assert os.readlink(folder / "files/inside") == "tokenizer.json"
    words = json.loads((folder / "files/inside").read_text())
    assert words == {"image_token": "an-image-token", "password": 7, "token": "[hidden]"}
    with zipfile.ZipFile(folder / "checkpoint/model.pt") as archive:
        model = pickle.loads(archive.read("data.pkl"))
    assert model == pickle.loads((folder / "checkpoint/model.pkl").read_bytes())
    assert model["weights"] == [1, 2]
    assert "files/.env" in (folder / "README.md").read_text()


@pytest.fixture
def old(project):
    shutil.unpack_archive(OLD_SWEEPS / "pbt.zip", project / "old")
    return next(project.folder.rglob("sweep.db")).parent


def test_a_child_in_a_sweep_of_format_1_has_its_schedule_and_no_guessed_versions(old):
    sweep = tn.load(old)
    child = next(t for t in reversed(sweep.trials) if t.parent and t.checkpoint)
    record = record_of(folder := sweep.export("model", trial=child.id))
    assert record["schedule"][0]["step"] == 0
    assert record["schedule"][-1]["config"] == child.config
    assert {(run["git"], run["python"]) for run in record["runs"]} == {(None, None)}
    assert "unknown, since this run did not record them" in (folder / "README.md").read_text()
    assert (folder / STATE).read_bytes() == (child.checkpoint / STATE.name).read_bytes()


def test_a_mirror_is_exported(project):
    shutil.unpack_archive(OLD_SWEEPS / "mirror.zip", project / "old")
    sweep = tn.load(next(project.folder.rglob("claims")).parent)
    trial = next(trial for trial in sweep.trials if trial.checkpoint_step)
    folder = sweep.export("model", trial=trial.id)
    assert (folder / STATE).read_bytes() == (trial.checkpoint / STATE.name).read_bytes()
    assert "First define or import `Model`" in (folder / "README.md").read_text()


def test_files_that_are_only_in_storage_are_exported(project):
    project.write("train.py", TRAIN)
    sweep = tn.run("train.py:train", {"x": 1}, max_steps=1, storage="store", **QUICK)
    (stored,) = project.folder.glob("store/sweep/" + "?" * 12)
    for folder in (sweep.best.dir, sweep.best.checkpoint):
        if folder.is_relative_to(sweep.path) and folder.exists():
            Storage(stored).upload(folder, str(folder.relative_to(sweep.path)))
    shutil.rmtree("sweep/trials")
    folder = tn.load("sweep").export("model")
    assert (folder / "files/plot.txt").read_text() == "1"
    assert record_of(folder)["checkpoint"]["score"] == sweep.best.score
    assert (sweep.best.dir / "plot.txt").read_text() == "1"


def test_nothing_is_overwritten_and_a_kill_leaves_no_folder(old, project, capsys):
    project.write("taken/mine.txt", "mine")
    for place in ("taken", "taken/mine.txt", old / "trials/1/model"):
        assert main(["export", str(old), "-o", str(place)]) == 2
    assert main(["export", str(old), "-o", "out/model", "--trial", "0"]) == 2
    assert (os.listdir("taken"), os.path.exists("out")) == (["mine.txt"], False)

    dying = "import os, tunery as tn; os.fsync = lambda _: os.kill(os.getpid(), 9)"
    project.python("-c", f"{dying}; tn.load({str(old)!r}).export('out/model')", status=-9)
    assert not os.path.exists("out/model")
    os.mkdir("out/model")
    assert main(["export", str(old), "-o", "out/model"]) == 0
    assert os.listdir("out") == ["model"]
    assert "Exported trial" in capsys.readouterr().out


def test_a_checkpoint_that_a_live_sweep_removes_gives_way_to_the_new_best(project, monkeypatch):
    def train(config):
        wait_until(lambda: config["x"] == 2 or os.path.exists("go"))
        tn.report({"loss": config["x"]}, state=config["x"])

    def copy_while_it_goes(original, copy, **options):
        Path("go").touch()
        sweep.wait()
        return copy_tree(original, copy, **options)

    copy_tree = exporting._copy_tree
    monkeypatch.setattr(exporting, "_copy_tree", copy_while_it_goes)
    sweep = tn.start(train, {"x": [2, 1]}, keep=1, **QUICK)
    wait_until(lambda: sweep.best and sweep.best.status == "completed")
    folder = sweep.export("model")
    assert pickle.loads((folder / STATE).read_bytes()) == 1
    assert record_of(folder)["trial"] == 2


def test_a_confirmed_winner_has_its_own_score_and_its_estimate(project, capsys):
    def train(config):
        loss = config["x"] + random.random()
        tn.report({"loss": loss}, state=loss)

    sweep = tn.run(train, {"x": [1, 5]}, confirm={"top": 2, "seeds": 3}, seed=0, **QUICK)
    record = record_of(folder := sweep.export("model"))
    fresh = [t for t in sweep.trials if t.origin == "confirm" and t.source == 1]
    confirmed = record["confirmed"]
    assert pickle.loads((folder / STATE).read_bytes()) == record["score"] != sweep.best.score
    assert confirmed["interval"][0] < confirmed["score"] == sweep.best.score
    assert [run["score"] for run in confirmed["runs"]] == [trial.score for trial in fresh]
    assert "95% interval" in (folder / "README.md").read_text()
    assert main(["trials", "sweep", "--where", "source == 1"]) == 0
    assert capsys.readouterr().out.count("confirms 1") == 3
