"""Typos and flags that would silently change the meaning of another tool's sweep file."""

import json

import pytest

from tunery.batchai import DiscreteParameter, ParameterSweep
from tunery.cli.main import main
from tunery.formats import batchai, wandb
from tunery.model.errors import InputError
from tunery.model.values import merge_repeats

SWEEP = {"method": "random", "program": "my fit.py", "parameters": {"x": {"values": [1]}}}


@pytest.mark.parametrize(
    ("flags", "is_kept"),
    [({"minimize": "loss"}, True), ({"maximize": "loss"}, False), ({"minimize": "time"}, False)],
)
def test_a_target_holds_only_for_its_own_objective(flags, is_kept):
    found = wandb.translate(SWEEP | {"metric": {"name": "loss", "target": 0.1}}, flags)
    assert ("stop" in found.data) == is_kept == (not found.warnings)


def test_macros_work_in_a_shell_command_flag(monkeypatch):
    monkeypatch.setenv("PLACE", "/data")
    flags = {"command": "${program} ${args} ${envvar:PLACE} {x} | cat ${other}", "shell": True}
    expected = "'my fit.py' {args} {trial.env.PLACE} {x} | cat ${other}"
    assert wandb.translate(SWEEP, flags).data["command"] == expected
    found = wandb.translate(SWEEP, {"command": "go --in=${envvar:PLACE}"})
    assert found.data["command"] == ["go", "--in={trial.env.PLACE}"]


@pytest.mark.parametrize(
    ("edit", "fix"),
    [
        ({"metric": {"name": "acc"}, "goal": "maximize"}, "Indent it under `metric`"),
        ({"parameters": {"x": {"distributon": "q_uniform", "min": 1, "max": 9}}}, "'distribution'"),
        ({"runcap": 3}, "'run_cap'"),
    ],
)
def test_a_near_miss_is_refused(edit, fix):
    with pytest.raises(InputError, match=fix):
        wandb.translate(SWEEP | edit, {})


def test_a_key_that_is_only_somewhat_alike_gets_a_warning():
    parameters = {"x": {"description": "width", "min": 1, "max": 9}}
    assert len(wandb.translate(SWEEP | {"parameters": parameters}, {}).warnings) == 1


@pytest.mark.parametrize(("typo", "key"), [("filter", "filterStr"), ("directry", "directory")])
def test_a_misspelt_file_filter_is_refused(typo, key):
    with pytest.raises(InputError, match=f"Did you mean '{key}'"):
        batchai.translate({"params": [{"paramType": "FileParam", typo: "a"}]}, {})


@pytest.mark.parametrize(("low", "high", "count"), [(16, 256, 1), (0.001, 10, 1), (-9, 2, 0)])
def test_exponents_that_look_like_values_get_a_warning(low, high, count):
    parameters = {"x": {"distribution": "log_uniform", "min": low, "max": high}}
    assert len(wandb.translate(SWEEP | {"parameters": parameters}, {}).warnings) == count


@pytest.mark.parametrize(
    ("values", "warns"),
    [
        ("0.1 0.5", True),
        ("1, 2 3, 4", True),
        ("'0.1 0.5'", 0),
        ("64 64, 128 128", False),
        ("8, 8 8, 8 8 8", False),
    ],
)
def test_a_missing_comma_gets_a_warning(tmp_path, capsys, values, warns):
    (file := tmp_path / "s.yaml").write_text(
        f"method: grid\nparameters:\n  x:\n    values: [{values}]"
    )
    assert main(["plan", str(file)]) == 0
    assert ("in quotes" in capsys.readouterr().err) == warns


def test_templates_quote_scripts_and_keep_variables_as_text():
    sweep = ParameterSweep([DiscreteParameter("S", ["x y"]), DiscreteParameter("N", [2])])
    template = {
        "argv": ["sh", "-c", "PARAM_N=3 t PARAM_S PARAM_N=1", "PARAM_S"],
        "command_line": sweep.S,
        "environment_variables": {"A": sweep.N},
        "inner": {"environment_variables": [{"name": "A", "value": sweep.N}]},
    }
    (job,), _ = sweep.generate_jobs(template)
    assert job["argv"] == ["sh", "-c", "PARAM_N=3 t 'x y' 2=1", "x y"]
    assert job["command_line"] == "x y"
    assert job["environment_variables"]["A"] == "2"
    assert job["inner"]["environment_variables"][0]["value"] == "2"
    assert "S" in sweep
    assert "T" not in sweep


def test_the_name_in_a_shell_assignment_is_not_a_token():
    data = {"params": [{"paramType": "DiscreteParam", "parameterName": "LR", "values": [1]}]}
    found = batchai.translate(data, {"command": "PARAM_LR=3 p PARAM_LR", "shell": True})
    assert found.data["command"] == "PARAM_LR=3 p {LR}"


def test_only_equal_values_of_one_type_are_merged():
    assert json.dumps(merge_repeats([1, True, 1.0, 1])) == "[[1, true, 1.0], [2, 1, 1]]"
