"""Trials as CSV and as a data frame."""

import csv
import io

import pandas
import pytest

import tunery as tn

CELLS = {
    "=1+1": "'=1+1",
    "-2+3": "'-2+3",
    "@SUM(A1)": "'@SUM(A1)",
    " +1": "' +1",
    "\n=1": "'\n=1",
    "\uff1d1": "'\uff1d1",
    "a;=1": "a;'=1",
    "a\t=1": "a\t'=1",
    "a\r=1": "a\r=1",
    'two\n"lines", é 学': 'two\n"lines", é 学',
    "a-b=c": "a-b=c",
    -0.5: "-0.5",
    -1e-7: "-1e-07",
}


def test_csv_holds_nothing_that_a_spreadsheet_would_run(cli):
    space = {"v": list(CELLS), "=name": tn.Value(["é", ";=1"])}
    tn.simulate(lambda config: [(1, {"a;=b": -3})], space, search="grid", path="run")
    text = cli("trials", "run", "--format", "csv").out
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["config.v"] for row in rows] == list(CELLS.values())
    assert list(rows[0].items())[-2:] == [
        ("config.=name", '["é", ";\'=1"]'),
        ("metrics.a;'=b", "-3"),
    ]


@pytest.fixture
def sweep(project):
    space = {
        "deep": [False, True],
        "layers": tn.Value(2**60 + 1, when={"deep": True}),
        "widths": tn.Repeat([8], times=2),
        "never": tn.Value(1, when="layers < 0"),
    }
    steps = [(1, {"loss": 1, "speed": 9}), (1, {"loss": 2, "speed": 5})]
    options = {"minimize": "loss", "maximize": "speed", "score": "best", "search": "grid"}
    return tn.simulate(lambda config: steps, space, path="run", **options)


def test_a_frame_keeps_lists_whole_numbers_and_every_score(sweep):
    frame = sweep.to_pandas()
    assert list(frame.columns[7:]) == [
        *("scores.loss", "scores.speed"),
        *("config.deep", "config.layers", "config.widths", "config.never"),
        *("metrics.loss", "metrics.speed"),
    ]
    assert frame["config.layers"].tolist() == [pandas.NA, 2**60 + 1]
    assert frame["config.widths"].tolist() == [[8, 8], [8, 8]]
    assert frame.loc[0, ["score", "scores.speed", "metrics.speed"]].tolist() == [1, 9, 5]


def test_csv_has_the_same_columns(cli, sweep):
    text = cli("trials", "run", "--format", "csv").out
    assert list(pandas.read_csv(io.StringIO(text)).columns) == list(sweep.to_pandas().columns)


def test_a_frame_of_no_trials_has_its_columns(project):
    with tn.Oracle({"x": [1, 2]}) as oracle:
        assert oracle.sweep.to_pandas().sort_values("score")["config.x"].empty
