"""Azure ML sweep jobs, from the file to the planned jobs."""

import json
import math
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from scipy import stats

from tunery.cli.main import main
from tunery.formats.azureml import translate
from tunery.formats.native import parse_sweep_file
from tunery.model.seeds import uniform_point
from tunery.runtime.plan import Plan

JOB = """\
$schema: https://azuremlschemas.azureedge.net/latest/sweepJob.schema.json
type: sweep
experiment_name: trees
compute: azureml:cluster
trial:
  code: src
  command: >-
    python fit.py --depth ${{search_space.depth}} --rate ${{ search_space.rate }}
    --data ${{inputs.table}} --out ${{outputs.model}}
  environment: azureml:trees@latest
  environment_variables:
    MODE: fast
inputs:
  table: {type: uri_file, path: ./table.csv}
outputs:
  model:
sampling_algorithm: {type: random, rule: sobol, seed: 7}
search_space:
  depth: {type: choice, values: [2, 4, 8]}
  rate: {type: loguniform, min_value: -6, max_value: -1}
objective: {goal: maximize, primary_metric: accuracy}
early_termination: {type: bandit, slack_factor: 0.1, delay_evaluation: 2}
limits: {max_total_trials: 6, max_concurrent_trials: 2, timeout: 600, trial_timeout: 60}
"""
LEAST = {
    "type": "sweep",
    "sampling_algorithm": "random",
    "search_space": {"x": {"type": "choice", "values": [1]}},
    "objective": {"goal": "minimize", "primary_metric": "loss"},
    "trial": {"command": "true"},
}


@pytest.fixture
def tunery(tmp_path, monkeypatch, capsys):
    """Runs the command in this process on a file with the given text."""
    monkeypatch.chdir(tmp_path)

    def call(text, *words, status=0):
        Path("job.yml").write_text(text if isinstance(text, str) else json.dumps(text, indent=1))
        name, *flags = words or ("plan", "--json")
        found = main([name, "job.yml", *flags])
        captured = capsys.readouterr()
        assert found == status, captured.err
        return captured

    return call


def native(**changes):
    return translate(LEAST | changes, {}).data


def draws(expression, count=2000, **changes):
    file = parse_sweep_file(native(search_space={"x": expression}, **changes), Path("job.yml"), {})
    space = Plan(file.space, file.options, Path()).space
    return [space.complete({}, uniform_point(1, "test", n, 1))["x"] for n in range(count)]


def output_of(tunery, job):
    """What the first planned job prints when it is really run."""
    planned = json.loads(tunery(LEAST | job).out)["jobs"][0]
    ran = subprocess.run(planned["argv"], env=planned["env"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.splitlines()


def test_a_job_becomes_options_with_one_notice(tunery):
    captured = tunery(JOB)
    assert captured.err == (
        "warning: job.yml: ignored compute, trial.environment: trials run here, or where "
        "`executor` says.\n"
    )
    plan = json.loads(captured.out)
    assert plan["total"] == len(plan["jobs"]) == 6
    first = plan["jobs"][0]
    assert first["env"]["MODE"] == "fast"
    assert first["env"]["AZUREML_SWEEP_rate"] == str(first["config"]["rate"])
    converted = tunery(JOB, "convert").out
    for line in ("search: sobol", "seed: 7", "workers: 2", "timeout: 600", "trial_timeout: 60"):
        assert line in converted.splitlines()
    assert json.loads(tunery(converted).out) == plan


def test_keywords_may_be_in_any_case(tunery):
    shouted = JOB
    for word in ("maximize", "bandit", "sobol", "min_value", "limits", "objective", "code"):
        shouted = shouted.replace(word, word.upper())
    assert tunery(shouted.replace("loguniform", "LogUniform")).out == tunery(JOB).out


def test_yes_and_off_are_booleans_as_in_azures_yaml(tunery):
    jobs = json.loads(tunery(JOB.replace("[2, 4, 8]", "[yes, off, 'no']")).out)["jobs"]
    assert {job["config"]["depth"] for job in jobs} == {True, False, "no"}


def test_the_defaults_are_those_of_azure():
    assert native().items() >= {"trials": 1000, "scheduler": "fifo", "search": "random"}.items()
    assert native(sampling_algorithm="bayesian")["search"] == "auto"


def test_a_grid_takes_every_choice(tunery):
    space = {"a": {"type": "choice", "values": [1, 2]}, "b": {"type": "randint", "upper": 2}}
    plan = json.loads(tunery(LEAST | {"sampling_algorithm": "grid", "search_space": space}).out)
    cells = [tuple(job["config"].values()) for job in plan["jobs"]]
    assert cells == [(1, 0), (1, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"type": "MedianStopping", "evaluation_interval": 0}, {"name": "median_stopping"}),
        (
            {"type": "bandit", "slack_factor": 0.0, "slack_amount": 0.2, "delay_evaluation": 5},
            {"name": "bandit", "slack_amount": 0.2, "delay_evaluation": 5},
        ),
        ({"type": "bandit", "slack_factor": 0}, {"name": "bandit", "slack_amount": 0}),
        (
            {"type": "truncation_selection", "truncation_percentage": 20},
            {"name": "truncation_selection", "truncation_percentage": 20},
        ),
    ],
)
def test_a_policy_becomes_a_scheduler_and_zero_means_unset(written, meant):
    assert native(early_termination=written)["scheduler"] == meant


DISTRIBUTIONS = [
    ({"type": "uniform", "min_value": -3, "max_value": 21}, stats.uniform(-3, 24)),
    (
        {"type": "loguniform", "min_value": -1, "max_value": 3},
        stats.loguniform(1 / math.e, math.e**3),
    ),
    ({"type": "normal", "mu": 10, "sigma": 3}, stats.norm(10, 3)),
    ({"type": "lognormal", "mu": 1, "sigma": 0.8}, stats.lognorm(0.8, scale=math.e)),
]


@pytest.mark.parametrize(
    ("expression", "distribution"), DISTRIBUTIONS, ids=[case[0]["type"] for case in DISTRIBUTIONS]
)
def test_continuous_types_follow_their_distribution(expression, distribution):
    assert stats.kstest(draws(expression), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("expression", "distribution"), DISTRIBUTIONS, ids=[case[0]["type"] for case in DISTRIBUTIONS]
)
def test_q_types_round_to_multiples_with_no_clamping(expression, distribution):
    values = draws(expression | {"type": f"q{expression['type']}", "q": 4})
    assert all(type(value) is int and value % 4 == 0 for value in values)
    counts = Counter(values)
    for multiple in range(-8, 40, 4):
        chance = distribution.cdf(multiple + 2) - distribution.cdf(multiple - 2)
        assert stats.binomtest(counts[multiple], len(values), chance).pvalue > 1e-4, multiple


@pytest.mark.parametrize(
    ("expression", "odds"),
    [
        ({"type": "randint", "upper": 4}, dict.fromkeys(range(4), 1 / 4)),
        ({"type": "choice", "values": ["a", 0.5, 3]}, dict.fromkeys(["a", 0.5, 3], 1 / 3)),
        ({"type": "choice", "values": ["a", "b", "a"]}, {"a": 2 / 3, "b": 1 / 3}),
    ],
)
def test_discrete_types_have_the_right_probabilities(expression, odds):
    counts = Counter(draws(expression))
    assert counts.keys() == odds.keys()
    expected = [2000 * odds[value] for value in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 0.001


def test_logbase_is_the_base_of_the_exponents():
    expression = {"type": "loguniform", "min_value": -4, "max_value": -1}
    values = draws(expression, 1000, sampling_algorithm={"type": "random", "logbase": 10})
    assert stats.kstest(values, stats.loguniform(1e-4, 1e-1).cdf).pvalue > 0.001


def test_log_bounds_that_look_like_values_get_a_warning(tunery):
    err = tunery(JOB.replace("-6, max_value: -1", "1e-4, max_value: 0.1")).err
    assert "job.yml:20: search_space.rate: the bounds are exponents" in err
    assert "give -9.21 and -2.303" in err


@pytest.mark.parametrize("text", ["a b", 'it\'s "x"', "$(echo no) `id` $HOME; *", "{x} {{x}}", ""])
@pytest.mark.parametrize("source", ["search_space", "inputs"])
def test_a_value_stays_text_anywhere_in_the_command(tunery, source, text):
    used = f"${{{{{source}.x}}}}"
    command = (
        f"""printf '%s\\n' {used} "<{used}>" '{{{used}}}' '${used}' "$V" '{{x}}' '{{print}}'"""
    )
    job = {
        "search_space": {"x": {"type": "choice", "values": [text]}},
        "inputs": {"x": text},
        "trial": {"command": command, "environment_variables": {"V": f"'{used}"}},
    }
    expected = [text, f"<{text}>", f"{{{text}}}", f"${text}", f"'{text}", "{x}", "{print}"]
    assert output_of(tunery, job) == expected


def test_inputs_are_found_from_the_file_and_the_command_runs_in_the_code_folder(tunery, tmp_path):
    (tmp_path / "my code").mkdir()
    command = (
        "pwd; cd /\nprintf '%s\\n' ${{inputs.data}} $[[--n=${{inputs.n}}]] $[[${{inputs.m}}]] # ok"
    )
    inputs = {"data": {"path": "./my data"}, "n": 3, "m": None}
    job = {"inputs": inputs, "trial": {"code": "my code", "command": command}}
    assert output_of(tunery, job) == [f"{tmp_path}/my code", f"{tmp_path}/my data", "--n=3"]


def test_an_output_is_a_folder_or_a_file_in_the_trials_folder(tunery):
    command = "test -d ${{outputs.model}} && test ! -e ${{outputs.log}} && echo ${{outputs.log}}"
    job = {"outputs": {"model": None, "log": {"type": "uri_file"}}, "trial": {"command": command}}
    (log,) = output_of(tunery, job)
    assert sorted(path.name for path in Path(log).parent.iterdir()) == ["model"]
    assert "tunery-runs/job/" in log


def test_data_in_the_cloud_is_replaced_through_the_environment(tunery, monkeypatch):
    job = {"inputs": {"d": {"path": "azureml:d:1"}}, "trial": {"command": "echo ${{inputs.d}}"}}
    assert "AZURE_ML_INPUT_d" in tunery(LEAST | job, status=2).err
    monkeypatch.setenv("AZURE_ML_INPUT_d", "/data/d")
    assert output_of(tunery, job) == ["/data/d"]


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ("echo --env 'PYTHONPATH=/x' PYTHONPATH=/y", ["--env PYTHONPATH=/x PYTHONPATH=/y"]),
        ("export PYTHONPATH=/a; env PYTHONPATH=/b printenv PYTHONPATH | grep -c /a:/b", ["1"]),
        ("echo a\n  --x ${{search_space.x}}\n  -y 2\necho b", ["a --x 1 -y 2", "b"]),
        ("cat <<END\n-a\nEND", ["-a"]),
    ],
)
def test_only_assignments_and_stray_flag_lines_are_edited(tunery, command, lines):
    assert output_of(tunery, {"trial": {"command": command}}) == lines


def test_the_command_flag_has_expressions_and_placeholders(tunery):
    flag = "fit ${{search_space.x}} {trial.id}"
    (job,) = json.loads(tunery(LEAST, "plan", "--json", "--command", flag).out)["jobs"]
    assert job["argv"][-1] == "fit '1' '1'"


def test_flags_override_the_command_and_add_to_the_environment(tunery):
    flags = ("--command", "fit {depth}", "--env", "{A: b}", "--trials", "1")
    (job,) = json.loads(tunery(JOB, "plan", "--json", *flags).out)["jobs"]
    assert job["argv"][-1] == f"cd src && fit '{job['config']['depth']}'"
    assert (job["env"]["A"], job["env"]["MODE"]) == ("b", "fast")


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("type: sweep", "type: pipeline", 2, "only a job of `type: sweep`"),
        ("early_termination", "early_terminate", 22, "Did you mean 'early_termination'?"),
        ("space.depth", "space.dept", 7, "Did you mean 'search_space.depth'?"),
        ("${{search_space.depth}}", "${{search_space.depth}", 7, "is not closed"),
        ("${{search_space.depth}}", "{search_space.depth}", 7, "${{search_space.depth}}"),
        ("${{search_space.depth}}", "$((${{search_space.depth}}))", 7, "quoted safely"),
        ("code: src", "code: azureml:fit:3", 6, "not on this machine"),
        ("code: src", "resources: {instance_count: 2}", 6, "one process"),
        ("code: src", "distribution: {type: mpi, process_count_per_instance: 4}", 6, "one process"),
        ("./table.csv", "wasbs://a@b.example/t.csv", 14, "this data is in Azure"),
        ("{type: random, rule: sobol, seed: 7}", "grid", 20, "a grid can't take"),
        ("rule: sobol", "rule: halton", 17, "unknown rule"),
        ("loguniform", "logarithmic", 20, "unknown type"),
        ("loguniform", "qloguniform", 20, "`q` is missing"),
        ("-6, max_value: -1", "-1, max_value: -6", 20, "must be below"),
        ("-6, max_value: -1", "16, max_value: 1024", 20, "exponents"),
        ("[2, 4, 8]", "[{n: {type: randint, upper: 3}}]", 19, "inside a choice"),
        ("[2, 4, 8]", "[]", 19, "must be a list"),
        ("goal: maximize", "goal: biggest", 21, "unknown goal"),
        ("slack_factor: 0.1, ", "", 22, "`slack_factor`"),
        ("slack_factor: 0.1", "slack_factor: -1", 22, "early_termination.slack_factor"),
        ("max_total_trials: 6", "max_total_trials: 0", 23, "must be 1 or more"),
    ],
)
def test_an_error_names_its_line(tunery, old, new, line, message):
    assert old in JOB
    error = tunery(JOB.replace(old, new), status=2).err.splitlines()[-1]
    assert f"job.yml:{line}: " in error
    assert message in error
