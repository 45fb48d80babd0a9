"""`tunery import optuna`: whole studies from databases and journals, which it never changes."""

import json
import math
import pickle
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import optuna as real
import pytest

import tunery as tn
import tunery.optuna as optuna
from tunery.cli.main import main

from support.optuna_studies import assert_mirrors, training

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def run(capsys):
    """Run the command in this process, and return what it prints."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["import", "optuna", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


@cache
def empty_database():
    """Return the bytes of a database with Optuna's tables, which are slow to create."""
    real.storages.RDBStorage("sqlite:///empty.db").engine.dispose()
    return Path("empty.db").read_bytes()


def storage_at(file):
    Path("source").mkdir(exist_ok=True)
    if file.endswith(".db"):
        Path(file).write_bytes(empty_database())
        return f"sqlite:///{file}"
    return real.storages.JournalStorage(real.storages.journal.JournalFileBackend(file))


def trained(file, trials=8):
    # A database is slow to optimize in, so it gets the finished trials.
    quick = real.create_study(
        sampler=real.samplers.RandomSampler(0), pruner=real.pruners.MedianPruner(2)
    )
    quick.optimize(training, n_trials=trials, catch=ArithmeticError)
    study = real.create_study(study_name="first", storage=storage_at(file), sampler=quick.sampler)
    study.add_trials(quick.trials)
    return study


def contents():
    return {file.name: file.read_bytes() for file in Path("source").iterdir()}


@pytest.mark.parametrize("file", ["source/study.db", "source/journal.log"])
def test_a_study_is_imported_whole_and_once(run, file):
    study = trained(file)
    study.set_user_attr("dataset", "digits")
    before = contents()
    run(file, "run")
    assert_mirrors(tn.load("run"), study)
    assert {"completed", "stopped", "failed"} == {trial.status for trial in tn.load("run").trials}
    assert json.loads(Path("run/optuna-study.json").read_text())["user_attrs"] == study.user_attrs
    run(file, "run")
    assert_mirrors(tn.load("run"), study)
    assert contents() == before

    running = study.ask()
    study.enqueue_trial({"model": "tree", "depth": 8})
    run(file, "run")
    unfinished = tn.load("run").trials[-2:]
    assert [trial.status for trial in unfinished] == ["failed", "pending"]
    assert "left running" in unfinished[0].reason
    study.tell(running, running.suggest_int("depth", 2, 20, step=2))
    study.optimize(training, n_trials=1)
    run(file, "run")
    assert_mirrors(tn.load("run"), study)


def test_several_studies_objectives_and_infinities(run):
    url = storage_at("source/study.db")
    storage = real.storages.RDBStorage(url)
    real.create_study(study_name="first", storage=storage)
    goals = ["maximize", "minimize"]
    study = real.create_study(study_name="pair", storage=storage, directions=goals)
    values = [(1, 2), (-math.inf, 0), (2, math.inf), (0, 3)]
    study.optimize(lambda trial: values[trial.number], n_trials=4)
    assert "--study: first, pair" in run(url, "run", status=2)
    run(url, "run", "--study", "pair")
    sweep = tn.load("run")
    assert [(t.metrics["value_0"], t.metrics["value_1"]) for t in sweep.trials] == values


def test_another_study_is_not_mixed_in(run):
    trained("source/a.log", trials=2)
    other = real.create_study(storage=storage_at("source/b.log"))
    other.optimize(lambda trial: 99, n_trials=3)
    assert "Did you mean 'first'" in run("source/a.log", "run", "--study", "frist", status=2)
    run("source/a.log", "run")
    assert "another study" in run("source/b.log", "run", status=2)
    assert len(tn.load("run").trials) == 2


def test_an_imported_study_is_extended_natively_and_through_optuna(run):
    trained("source/journal.log", trials=4)
    run("source/journal.log", "run")
    study = optuna.load_study(study_name=None, storage=storage_at("source/journal.log"), path="run")
    study.optimize(training, n_trials=2)
    assert_mirrors(tn.load("run"), study)

    def native(config):
        return tn.suggest("depth", tn.Int(2, 20, step=2))

    space = {"model": ["tree", "net"], "depth": tn.Int(2, 20, step=2)}
    warm = tn.simulate(
        lambda _: [(1, {"value": 1})], space, minimize="value", trials=4, warm_start="run"
    )
    assert tn.load("run").best.config["model"] == warm.trials[0].config["model"]
    options = {"trials": 8, "workers": 1, "search": "sobol", "path": "run", "quiet": True}
    assert len(tn.run(native, minimize="loss", **options).trials) == 8
    study.optimize(training, n_trials=1)
    assert tn.load("run").trials[8].config == study.trials[6].params

    without_storage = optuna.create_study(path="run", load_if_exists=True)
    without_storage.optimize(training, n_trials=1)
    assert [t.params for t in without_storage.trials] == [t.config for t in tn.load("run").trials]
    assert len(without_storage.trials) == 10


def test_a_database_with_a_write_ahead_log_gets_no_file_beside_it(run):
    study = trained("source/study.db", trials=1)
    study._storage._backend.engine.dispose()
    with closing(sqlite3.connect("source/study.db")) as database:
        database.execute("PRAGMA journal_mode = WAL")
    before = contents()
    run("source/study.db", "run")
    assert contents() == before
    assert len(tn.load("run").trials) == 1


def test_a_torn_last_line_is_left_out_and_other_damage_is_named(run):
    study = trained("source/journal.log", trials=2)
    journal = Path("source/journal.log")
    text = journal.read_text()
    journal.write_text(f'\ufeff{text}\n{{"op_code":4,"wor', newline="\r\n")
    run(str(journal), "run")
    journal.write_text(text)
    assert_mirrors(tn.load("run"), study)
    journal.write_text(text.replace("\n", "\n{oops\n", 1))
    assert "line 2 of source/journal.log" in run(str(journal), "other", status=2)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("source/missing.db", "doesn't exist"),
        ("sqlite:///source/missing.db", "doesn't exist"),
        ("source", "is a folder"),
        ("source/empty", "holds no study"),
        ("source/other.db", "holds no study"),
        ("source/cut.db", "can't be read"),
        ("source/study.pkl", "is a pickle"),
        ("source/trials.csv", "neither"),
        ("nodriver://me:hunter@2/x@example.invalid/db?password=hunter", "can't be read"),
        ("nodriver:/me:hunter@example.invalid/db", "can't be read"),
    ],
)
def test_a_bad_source_gets_one_error_and_nothing_is_written(run, source, message):
    Path("source").mkdir()
    Path("source/empty").touch()
    Path("source/study.pkl").write_bytes(pickle.dumps(Trap()))
    Path("source/trials.csv").write_text("number,value\n0,1\n")
    with closing(sqlite3.connect("source/other.db")) as database:
        database.execute("CREATE TABLE people (name)")
    Path("source/cut.db").write_bytes(Path("source/other.db").read_bytes()[:200])
    before = contents()
    output = run(source, "run", status=2)
    assert message in output
    assert "hunter" not in output
    assert contents() == before
    assert [path.name for path in Path().iterdir()] == ["source"]
