"""Damaged files and output give a result or a clear error, never a traceback or a hang.

TUNERY_MANGLED=2000 makes a long run of it. No sample names anything outside the test's folder.
"""

import json
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest
import tomlkit
from mangling import mangle_bytes, mangle_data

from tunery.cli.main import main
from tunery.formats.yaml_reader import parse_value
from tunery.formats.yaml_writer import write_value
from tunery.worker.commands.evaluations import OutputError
from tunery.worker.commands.lines import LineSplitter
from tunery.worker.commands.metric_parser import MetricParser
from tunery.worker.commands.numbers import CounterContext
from tunery.worker.commands.steps import StepBuilder

ROUNDS = int(os.environ.get("TUNERY_MANGLED", 6))
NATIVE = """\
command: python fit.py --lr {lr:.3g} {args} --out "{trial.dir}"
env: {MODE: "{kind}"}
metrics: {loss: {regex: 'loss is (\\S+)'}}
space:
  lr: {float: [1.0e-5, 0.1], log: true}
  drop: {float: [0, 0.5], step: 0.1, when: {kind: a}}
  share: {float: [0, 1], beta: [2, 5], round: 0.1, when: layers > 1}
  layers: &few {int: [1, 3]}
  kind: {choice: [a, b], weights: [3, 1]}
  widths: {repeat: [8, 16], times: layers}
  model:
    heads: *few
    noise: {normal: [0, 1], step: 0.5}
    shape: {value: [3, 3]}
constraints: [layers * model.heads < 9]
initial: [{lr: 0.01}]
minimize: loss
trials: 8
max_steps: 9
timeout: 10m
search: {name: random}
scheduler: {name: asha, grace_period: 1, reduction_factor: 3}
resources: {cpus: layers, memory: 1GB}
stop: {target: 0.1}
keep: {best: 2, size: 1GB}
"""
GRID = """\
function: fit.py:fit
space:
  a: {float: [0.1, 10], log: true, count: 3}
  b: {int: [1, 9], step: 4}
  c: {files: "*.csv", match: "a.*"}
search: grid
repeats: 2
maximize: [accuracy, speed]
scheduler: {name: bandit, slack_factor: 0.1, evaluation_interval: 2, delay_evaluation: 4}
"""
WANDB = """\
program: fit.py
method: random
run_cap: 5
metric: {name: loss, goal: minimize, target: 0.1}
early_terminate: {type: hyperband, max_iter: 27, s: 2, eta: 3}
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 0.1}
  decay: {distribution: inv_log_uniform, min: 1, max: 5}
  batch: {distribution: q_log_uniform, min: 2, max: 6, q: 8}
  noise: {distribution: q_normal, mu: 0, sigma: 2, q: 0.5}
  share: {distribution: beta, a: 2, b: 5}
  kind: {values: [a, b], probabilities: [0.25, 0.75]}
  model:
    parameters:
      layers: {min: 1, max: 4}
      shape: {value: [3, 3]}
"""
BATCH_AI = """\
params:
  - {paramType: NumParam, parameterName: LR, dataType: REAL, start: 0.001, end: 1, scale: LOG,
     numValues: 3}
  - {paramType: NumParam, parameterName: N, dataType: INTEGER, start: 1, end: 9, scale: LINEAR,
     step: 4}
  - {paramType: DiscreteParam, parameterName: KIND, values: [a, 2, 0.5]}
  - {paramType: DictParam, parameterName: NET, values: [{w: 1, d: a}, {w: 2, d: b}]}
"""
AZURE_ML = """\
type: sweep
trial:
  code: src
  command: >-
    python fit.py ${{search_space.lr}} "${{inputs.data}}" $[[--n ${{inputs.n}}]]
    > ${{outputs.log}}
  environment_variables: {MODE: fast, KIND: "${{search_space.kind}}"}
  distribution: {type: pytorch, process_count_per_instance: 1}
inputs:
  data: {type: uri_file, path: a.csv}
  n: 3
outputs:
  log: {type: uri_file}
sampling_algorithm: {type: random, seed: 1, logbase: 10}
search_space:
  lr: {type: loguniform, min_value: -4, max_value: -1}
  batch: {type: quniform, min_value: 8, max_value: 64, q: 8}
  noise: {type: qlognormal, mu: 0, sigma: 1, q: 1}
  seed: {type: randint, upper: 5}
  kind: {type: choice, values: [a, b]}
objective: {goal: minimize, primary_metric: loss}
early_termination: {type: truncation_selection, truncation_percentage: 20, delay_evaluation: 2}
limits: {max_total_trials: 5, max_concurrent_trials: 2, timeout: 60}
"""
SAMPLES = {
    "native.yaml": NATIVE,
    "native.json": NATIVE,
    "native.toml": NATIVE,
    "grid.yaml": GRID,
    "wandb.yaml": WANDB,
    "batchai.json": BATCH_AI,
    "azureml.yml": AZURE_ML,
}
FLAGS = {"batchai.json": ["--command", "fit PARAM_LR PARAM_NET__w"]}
OUTPUT = (
    b"Epoch 3/10 \x1b[32mloss: 0.25\x1b[0m - val loss=1e-3, acc: 91.5%\r\n"
    b'{"loss": "0.2", "epoch": 4, "eval": {"f1": [1, 2], "auc": NaN}}\n'
    b"{'loss': tensor([0.1]), 'lr': np.float32(3e-4)} loss is 7\n"
    b" 50%|##   | 5/10 [00:01<00:01, loss=0.3]\rloss=0.4\b5\n"
)


def written(name, data):
    if name.endswith(".toml"):
        try:
            return tomlkit.dumps(data).encode(errors="replace")
        except (TypeError, ValueError):  # TOML has no null.
            return b""
    return (json.dumps(data, indent=1) if name.endswith(".json") else write_value(data)).encode()


def plan(name, content, capsys):
    """Gives the exit status."""
    Path(name).write_bytes(content)
    status = main(["plan", name, "--json", "--limit", "3", *FLAGS.get(name, [])])
    out, err = capsys.readouterr()
    if status == 0:
        assert len(json.loads(out)["jobs"]) > 0
    else:
        assert (status, out) == (2, "")
        assert f"error: {name}" in err or "error: --command" in err
    return status


@pytest.mark.timeout(60 + ROUNDS)
@pytest.mark.parametrize("damage", ["bytes", "data"])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_mangled_file_is_planned_or_refused(name, damage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for companion in ("fit.py", "a.csv"):
        Path(companion).touch()
    data = parse_value(SAMPLES[name])
    clean = written(name, data) if name.endswith((".json", ".toml")) else SAMPLES[name].encode()
    assert plan(name, clean, capsys) == 0
    for seed in range(ROUNDS):
        rng = random.Random(f"{name} {seed}")
        is_bytes = damage == "bytes"
        content = mangle_bytes(clean, rng) if is_bytes else written(name, mangle_data(data, rng))
        try:
            plan(name, content, capsys)
        except BaseException as error:
            error.add_note(f"with seed {seed}: {content[:3000]!r}")
            raise


@pytest.mark.parametrize("step_metric", ["epoch", None])
def test_mangled_output_gives_only_named_numbers_or_a_clear_error(step_metric):
    parser, reports = MetricParser({"other": r"loss is (\S+)"}, ["loss", "epoch"]), []
    for seed in range(50 * ROUNDS):
        rng = random.Random(seed)
        output, splitter = mangle_bytes(OUTPUT, rng), LineSplitter()
        steps, context = StepBuilder("loss", step_metric), CounterContext()
        cut = rng.randrange(len(output) + 1)
        lines = [*splitter.feed(output[:cut]), *splitter.feed(output[cut:]), *splitter.finish()]
        with suppress(OutputError):
            for row in map(parser.parse, lines):
                row.context = context.update(row.counters)
                reports += [(output, report) for report in steps.add(row)]
            reports += [(output, report) for report in steps.finish()]
    assert len(reports) > 50 * ROUNDS
    for output, report in reports:
        assert abs(report.step) < float("inf"), output
        for name, value in report.metrics.items():
            assert name.encode(), output
            assert type(value) is float or abs(value) < 2**63, output
