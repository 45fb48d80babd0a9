"""The schema that `tunery schema` prints, against the files that Tunery itself reads."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from tunery.cli.main import main
from tunery.cli.schema import sweep_file_schema
from tunery.formats.document import read_document
from tunery.formats.yaml_reader import parse_value
from tunery.model.options import OPTIONS, OptionType
from tunery.space.notation import KINDS

ROOT = Path(__file__).parents[2]
FILE_IN_PAGE = re.compile(r'^```(?:yaml|toml|json) title="(.+)"\n((?s:.*?))^```$', re.MULTILINE)


@pytest.fixture(scope="module")
def schema():
    return sweep_file_schema()


def validation_errors(schema, data):
    return [error.message for error in Draft7Validator(schema).iter_errors(data)]


def test_the_command_prints_a_valid_schema(capsys, schema):
    assert main(["schema"]) == 0
    assert json.loads(capsys.readouterr().out) == schema
    Draft7Validator.check_schema(schema)


def test_every_sweep_file_of_the_examples_and_the_docs_fits(schema, tmp_path):
    files = [file for kind in ("yaml", "toml") for file in ROOT.glob(f"examples/**/*.{kind}")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for number, (title, text) in enumerate(FILE_IN_PAGE.findall(page.read_text())):
            files.append(tmp_path / f"{page.stem}-{number}-{Path(title).name}")
            files[-1].write_text(text)
    native = {file: data for file in files if "space" in (data := read_document(file).data)}
    assert len(native) >= 9
    for file, data in native.items():
        assert not validation_errors(schema, data), file


@pytest.mark.parametrize(
    "written",
    [
        "{timeout: 1h 30m, trial_timeout: 90, keep: {best: all, size: 8GiB}, maximize: [a, b]}",
        "{scheduler: {name: asha, time_attr: time, grace_period: 10m}, search: {name: tpe}}",
        "{callbacks: [tensorboard, {name: mlflow, experiment: x}], resources: {cpus: size * 2}}",
        "{command: [fit, 3], capture: wandb, metrics: {loss: {file: log}}, env: {A: 1}}",
        "{space: {float: {float: [0, 1]}, when: [a, b], a: {value: null}, b: {min: 0, n: 1}}}",
        "{space: {g: {group: {int: [1, 2, 3]}, when: a > 1}, h: {when: {a: 1}, n: {int: [1, 2]}}}}",
        "{space: {w: {repeat: {a: {normal: [0, 1], round: 1}}, times: n}, f: {files: '*.csv'}}}",
    ],
)
def test_rarer_forms_fit(schema, written):
    assert not validation_errors(schema, parse_value(written))


@pytest.mark.parametrize(
    "written",
    [
        "{trails: 10}",
        "{trials: 0}",
        "{trials: ten}",
        "{timeout: 2 hours}",
        "{score: lowest}",
        "{search: bayes}",
        "{scheduler: {name: asha, grace: 2}}",
        "{scheduler: {name: asha, reduction_factor: 1}}",
        "{scheduler: {name: median, promote: true}}",
        "{scheduler: {grace_period: 2}}",
        "{resources: {gpu: 1}}",
        "{stop: {patience: 3}}",
        "{command: fit, function: fit.py:fit}",
        "{command: [fit, {lr: null}]}",
        "{space: [lr]}",
        "{space: {lr: null}}",
        "{space: {lr: [64, 64]}}",
        "{space: {lr: {float: [1]}}}",
        "{space: {lr: {float: [0, 1], logs: true}}}",
        "{space: {lr: {float: [0, 1], int: [0, 1]}}}",
        "{space: {model: {depth: {int: [0.5, 4]}}}}",
        "{space: {lr: {min: 0, max: 1}}}",
        "{space: {lr: {loguniform: [0.1, 1]}}}",
        "{space: {widths: {repeat: [1, 2]}}}",
    ],
)
def test_a_typo_is_rejected(schema, written):
    assert validation_errors(schema, parse_value(written))


def missing_from_schema(schema):
    """The names whose shape or description is missing from the tables in cli/json_schema."""
    parameter = schema["definitions"]["parameter"]
    named = [*schema["properties"].items(), *parameter["properties"].items()]
    for case in parameter["then"]["then"]["allOf"]:
        named += list(case["then"]["properties"].items())[1:]
    unshaped = {name for name, shape in named if shape.keys() <= {"description", "default"}}
    for option in ("search", "scheduler"):
        for case in schema["properties"][option]["anyOf"][1]["allOf"]:
            named += list(case["then"]["properties"].items())[1:]
    return (unshaped - {"value"}) | {name for name, shape in named if "description" not in shape}


def test_every_key_kind_and_argument_is_covered(schema):
    assert not missing_from_schema(schema), "give these a schema and help where they are defined"


def test_a_new_option_or_kind_would_be_noticed(monkeypatch):
    shapeless = OPTIONS["trials"]._replace(type=OptionType(int, {}))
    monkeypatch.setitem(OPTIONS, "objectives", shapeless)
    monkeypatch.setitem(KINDS, "poisson", (None, ("offset", "when")))
    assert missing_from_schema(sweep_file_schema()) >= {"objectives", "poisson", "offset"}
