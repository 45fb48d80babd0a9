"""`momentum` is only for SGD, and nothing that shows trials makes up a value for the others."""

import csv
import io
import json

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.web.page_data import changes_of
from tunery.web.registry import SweepRegistry


@pytest.fixture
def sweep(tmp_path):
    space = {"optimizer": ["adam", "sgd"], "momentum": tn.Value(0.875, when={"optimizer": "sgd"})}
    options = {"minimize": "loss", "search": "grid", "path": tmp_path}
    return tn.simulate(lambda config: [(1, {"loss": len(config)})], space, **options)


def test_an_inactive_parameter_is_absent_from_every_table(sweep, capsys):
    def shown(form):
        assert main(["trials", str(sweep.path), "--format", form]) == 0
        return capsys.readouterr().out

    assert ["momentum" in trial["config"] for trial in json.loads(shown("json"))] == [False, True]
    rows = csv.DictReader(io.StringIO(shown("csv")))
    assert [row["config.momentum"] for row in rows] == ["", "0.875"]
    (adam,) = (line for line in shown("table").splitlines() if "adam" in line)
    assert not any(word in adam.lower() for word in ("0.875", "none", "null", "nan"))
    assert sweep.to_pandas()["config.momentum"].isna().tolist() == [True, False]
    assert ["momentum" in trial._repr_html_() for trial in sweep.trials] == [False, True]


def test_an_inactive_parameter_is_absent_from_the_plot_data(sweep):
    rows = changes_of(SweepRegistry(sweep.path).get())["trials"]
    assert ["momentum" in row["values"] for row in rows] == [False, True]
