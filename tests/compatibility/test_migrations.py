"""Migrations are tested with made-up steps, which rewrite more than the real ones do."""

import json
import math
import sqlite3
from contextlib import closing

import pytest

import tunery as tn
from tunery.model.facts import Reported, Warned
from tunery.record import migrations, mirror
from tunery.record.mirror import MirrorReader
from tunery.record.reader import RecordReader
from tunery.storage.location import Storage


def rename_metric(entry):
    if "cost" in entry.get("metrics", ()):
        entry["metrics"]["price"] = entry["metrics"].pop("cost")
    return dict(reversed(entry.items()))


STEP = migrations.Migration(
    rename_metric, ("""UPDATE reports SET metrics = replace(metrics, '"cost"', '"price"')""",)
)


@pytest.fixture
def upgrade(monkeypatch):
    return lambda *steps: monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, *steps])


def simulate(folder, trials, metric="cost", **options):
    def curve(config):
        return [(1, {"loss": config["x"], metric: math.inf})]

    space = {"x": tn.Float(0, 1)}
    options |= {"minimize": "loss", "search": "random", "trials": trials, "path": folder}
    return tn.simulate(curve, space, **options)


def contents(folder):
    """Its format, and all of its rows."""
    with closing(sqlite3.connect(folder / "sweep.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], list(database.iterdump())


def prices(sweep):
    return [(each.metrics["price"], each.history[0]["metrics"]["price"]) for each in sweep.trials]


def test_a_reader_migrates_a_copy(tmp_path, upgrade):
    simulate(tmp_path, 2)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    upgrade(STEP)
    assert prices(tn.load(tmp_path)) == [(math.inf, math.inf)] * 2
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_controller_migrates_the_record_once(tmp_path, upgrade):
    configs = [trial.config for trial in simulate(tmp_path, 2).trials]
    seen = []
    upgrade(STEP, migrations.Migration(lambda entry: seen.append(entry) or entry))
    simulate(tmp_path, 3, "price")
    assert contents(tmp_path)[0] == migrations.current_format()
    assert any("price" in entry.get("metrics", ()) for entry in seen), "steps go in order"

    seen.clear()
    sweep = simulate(tmp_path, 4, "price")
    assert [trial.config for trial in sweep.trials[:2]] == configs
    assert prices(sweep) == [(math.inf, math.inf)] * 4
    assert not seen


def test_a_run_that_is_refused_migrates_nothing(tmp_path, upgrade):
    simulate(tmp_path, 2)
    before = contents(tmp_path)
    upgrade(STEP)
    with pytest.raises(tn.TuneryError, match="another `score`"):
        simulate(tmp_path, 3, score="best")
    assert contents(tmp_path) == before


def test_a_migration_that_fails_leaves_the_old_format_whole(tmp_path, upgrade):
    simulate(tmp_path, 2)
    before = contents(tmp_path)
    # Only the record itself is in WAL mode, so the readers' copies pass.
    fails = "INSERT INTO facts SELECT 1, 1, '' FROM pragma_journal_mode WHERE journal_mode = 'wal'"
    upgrade(STEP, migrations.Migration(statements=("CREATE TABLE extra (a)", fails)))
    with pytest.raises(tn.TuneryError, match="can't be written to"):
        simulate(tmp_path, 3)
    assert contents(tmp_path) == before


def test_a_mirror_may_hold_several_formats(tmp_path, upgrade):
    home = Storage(tmp_path / "home")

    def send(number):
        report = Reported(1, 1, number, {"cost": math.inf})
        segment, body = mirror.pack(number, number, [[report]])
        home.write(f"record/{segment.name}", body)

    send(1)
    upgrade(STEP)
    send(2)
    MirrorReader(home, tmp_path / "copy").pull()
    metrics = [report.metrics for report in RecordReader(tmp_path / "copy").reports(1)]
    assert metrics == [{"price": math.inf}, {"cost": math.inf}]


def test_a_newer_mirror_is_refused_though_its_facts_are_unknown(tmp_path):
    segment, _ = mirror.pack(1, 1, [[Warned("")]])
    body = {"format": migrations.current_format() + 1, "commits": [[{"fact": "invented"}]]}
    Storage(tmp_path).write(f"record/{segment.name}", json.dumps(body).encode())
    with pytest.raises(tn.TuneryError, match=r"newer Tunery \(format .*Upgrade"):
        tn.load(tmp_path)
