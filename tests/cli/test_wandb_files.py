"""W&B sweep files, as `plan` and `convert` read them."""

import json
import math
import os
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tunery.formats.native import parse_sweep_file
from tunery.formats.wandb import translate
from tunery.model.errors import InputError
from tunery.model.seeds import uniform_point
from tunery.space.space import Space

HEAD = "program: fit.py\nmethod: random\n"
ONE = "parameters: {x: {value: 1}}\n"


@pytest.fixture
def plan(cli, project):
    """The jobs of a file, which its conversion must plan too."""

    def plan(text, *flags):
        project.write("sweep.yaml", text)
        output = cli("plan", "sweep.yaml", "--json", "--seed", 1, *flags)
        plan.warnings = output.err
        (project / "native.yaml").write_text(cli("convert", "sweep.yaml", *flags).out)
        assert cli("plan", "native.yaml", "--json", "--seed", 1).out == output.out
        return output.json["jobs"]

    return plan


def test_a_file_from_a_pipe_is_read_as_yaml_1_1_too(cli):
    source, sink = os.pipe()
    with open(source):
        with open(sink, "w") as file:
            file.write(HEAD + "parameters: {x: {value: yes}}\n")
        (job,) = cli("plan", f"/dev/fd/{source}", "--json").json["jobs"]
    assert job["config"] == {"x": True}


def draws(project, **parameter):
    data = translate({"method": "random", "parameters": {"x": parameter}}, {}).data
    space = Space(parse_sweep_file(data, project / "sweep.yaml", {}, needs_target=False).space)
    return space, [space.decode(uniform_point(1, "test", n, 1))["x"] for n in range(1500)]


LAWS = {
    "uniform": ({"min": -1, "max": 2.5}, stats.uniform(-1, 3.5)),
    "log_uniform": ({"min": -1, "max": 2}, stats.loguniform(math.exp(-1), math.exp(2))),
    "log_uniform_values": ({"min": 0.1, "max": 9}, stats.loguniform(0.1, 9)),
    "normal": ({"mu": 3, "sigma": 2}, stats.norm(3, 2)),
    "log_normal": ({"sigma": 0.8}, stats.lognorm(0.8)),
    "beta": ({"a": 2, "b": 5}, stats.beta(2, 5)),
    "inv_log_uniform": ({"min": 1, "max": 4}, stats.loguniform(math.exp(-4), math.exp(-1))),
    "inv_log_uniform_values": ({"min": 0.1, "max": 9}, stats.loguniform(0.1, 9)),
}


@pytest.mark.parametrize("name", LAWS)
def test_samples_follow_a_continuous_distribution(project, name):
    keys, law = LAWS[name]
    space, values = draws(project, distribution=name, **keys)
    assert stats.kstest(values, law.cdf).pvalue > 0.01
    assert space.encode({"x": values[0]}) == [pytest.approx(law.cdf(values[0]))]


@pytest.mark.parametrize("q", [0.4, 1])
@pytest.mark.parametrize("name", [name for name in LAWS if not name.startswith("inv")])
def test_a_quantized_distribution_rounds_without_clamping(project, name, q):
    keys, law = LAWS[name]
    space, values = draws(project, distribution=f"q_{name}", q=q, **keys)
    assert {type(value) for value in values} == {type(q)}
    counts, below = Counter(values), 0
    for value in sorted(counts):
        assert value == round(round(value / q) * q, 9)
        below += counts[value]
        assert below / len(values) == pytest.approx(law.cdf(value + q / 2), abs=0.04)
        assert space.decode(space.encode({"x": value})) == {"x": value}


@pytest.mark.parametrize(
    ("keys", "odds"),
    [
        ({"min": 1, "max": 4}, {1: 0.25, 2: 0.25, 3: 0.25, 4: 0.25}),
        ({"values": ["a", None]}, {"a": 0.5, None: 0.5}),
        ({"values": [1, 2, 1, 1]}, {1: 0.75, 2: 0.25}),
        ({"values": [1, 2, 3], "probabilities": [0.2, 0, 0.8]}, {1: 0.2, 3: 0.8}),
        ({"distribution": "q_uniform", "min": 3, "max": 13, "q": 8}, {0: 0.1, 8: 0.8, 16: 0.1}),
    ],
)
def test_a_discrete_distribution_has_the_right_probabilities(project, keys, odds):
    counts = Counter(draws(project, **keys)[1])
    assert counts.keys() == odds.keys()
    expected = [share * counts.total() for share in odds.values()]
    assert stats.chisquare([counts[value] for value in odds], expected).pvalue > 0.01


def test_a_grid_is_sorted_by_name_and_leaves_out_the_max_of_q_uniform(plan):
    jobs = plan("""
        method: grid
        parameters:
          z: {distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}
          b: {values: [3, 3, 4]}
          a: {min: 1, max: 2}
          c: {distribution: q_uniform, min: 3, max: 5, q: 2}
    """)
    assert [tuple(job["config"].values()) for job in jobs] == [
        (a, b, 3, z) for a in (1, 2) for b in (3, 4) for z in (0.1, 0.2, 0.3)
    ]
    assert jobs[0]["argv"] is None


def test_groups_nest_and_dots_are_plain(plan):
    (job,) = plan(f"""{HEAD}parameters:
      opt.name: {{value: sgd}}
      opt:
        parameters:
          value: {{value: 1e-5}}
          when: {{value: late}}
          inner: {{parameters: {{int: {{value: [1, null]}}}}}}
      n: {{value: yes}}
      N: {{value: "yes"}}
    """)
    group = {"inner": {"int": [1, None]}, "value": 1e-5, "when": "late"}
    assert job["config"] == {"N": "yes", "n": True, "opt": group, "opt.name": "sgd"}
    assert job["argv"] == [
        *("/usr/bin/env", "python", "fit.py"),
        *("--N=yes", "--n=True", f"--opt={group}", "--opt.name=sgd"),
    ]


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ("${args}", ["--a=True", "--b=False", "--c=None"]),
        ("${args_no_equals}", ["--a", "True", "--b", "False", "--c", "None"]),
        ("${args_no_hyphens}", ["a=True", "b=False", "c=None"]),
        ("${args_append_hydra}", ["+a=True", "+b=False", "+c=None"]),
        ("${args_override_hydra}", ["++a=True", "++b=False", "++c=None"]),
        ("${args_no_boolean_flags}", ["--a", "--c=None"]),
        ("${args_json}", ['{"a": true, "b": false, "c": null}']),
        ("${args_json_file}", ["{trial.config}"]),
        ("${envvar:PLACE}/x", ["/data/x"]),
        ("${envvar:NOT_SET_HERE}", ["NOT_SET_HERE"]),
        ("${other}", []),
        ("--to=${program}", ["--to=${program}"]),
        ("--name={a}-{epoch:02d}-{{b}}", ["--name={a}-{epoch:02d}-{{b}}"]),
        ("1e-4", ["1e-4"]),
        ("true", ["True"]),
    ],
)
def test_an_item_of_the_command(plan, monkeypatch, item, words):
    monkeypatch.setenv("PLACE", "/data")
    parameters = "parameters: {a: {value: true}, b: {value: false}, c: {value: null}}"
    (job,) = plan(f"{HEAD}{parameters}\ncommand:\n  - ${{program}}\n  - {item}")
    assert job["argv"] == ["fit.py", *words]


@pytest.mark.parametrize("command", ["go {args}", "go ${args}", "go --x={x}"])
def test_a_file_with_no_program_takes_a_command(plan, cli, command):
    assert plan(f"method: grid\n{ONE}", "--command", command)[0]["argv"] == ["go", "--x=1"]
    assert "--command" in cli("run", "sweep.yaml", status=2).err


def test_the_settings_convert_to_native_options(cli, project):
    project.write(
        "sweep.yaml",
        """
        Method: Bayes
        program: fit.py
        metric: {name: val/acc, goal: Maximize, target: 0.9}
        run_cap: 7
        early_terminate: {type: hyperband, max_iter: 27, s: 2, strict: yes}
        parameters:
          lr: {distribution: Log_Uniform_Values, min: "1e-4", max: 1}
        """,
    )
    assert cli("convert", "sweep.yaml", "--workers", 2).out.splitlines() == [
        'command: ["/usr/bin/env", python, fit.py, "{args}"]',
        "args: wandb",
        "capture: wandb",
        "space:",
        "  lr: {float: [0.0001, 1], log: true}",
        'maximize: "val/acc"',
        "stop: {target: 0.9}",
        "score: best",
        "search: auto",
        "scheduler: {name: wandb_hyperband, max_iter: 27, s: 2, strict: true}",
        "trials: 7",
        "workers: 2",
    ]


def test_warnings_name_their_lines(plan):
    plan(f"{HEAD}projet: 3\nparameters:\n  x: {{distribution: log_uniform, min: 0.01, max: 0.1}}")
    assert "sweep.yaml:3: projet: " in plan.warnings
    assert "Did you mean 'project'?" in plan.warnings
    assert "sweep.yaml:5: parameters.x: the bounds of log_uniform are exponents" in plan.warnings


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("metric: {name: a, goal: up}", "metric.goal: unknown goal 'up'"),
        ("metric: {name: a, gaol: maximize}", "metric.gaol: unknown key"),
        ("run_cap: 0", "run_cap: must be a whole number"),
        ("command: python fit.py", "command: must be a list"),
        ("command: [go, '${args}', '${args_json}']", "command[2]: the parameters are already"),
        ("early_terminate: {type: hyperband, min_iter: 1}", "early_terminate: it compares runs"),
        (
            "early_terminate: {type: hyperband, max_iter: 9}\nmetric: {name: a}",
            "early_terminate.max_iter: it needs `s`",
        ),
    ],
)
def test_a_bad_setting_gets_a_clear_error(cli, project, line, fault):
    project.write("sweep.yaml", f"{HEAD}{ONE}{line}")
    assert f"sweep.yaml:4: {fault}" in cli("plan", "sweep.yaml", status=2).err


@pytest.mark.parametrize(
    ("method", "parameter", "fault"),
    [
        ("random", "0.1", "must be a mapping"),
        ("random", "{inner: {value: 1}}", "without a `parameters` key"),
        ("random", "{vales: [1]}", "Is 'vales' meant to be 'values'?"),
        ("random", "{min: 2, max: 1}", "must be below `max`"),
        ("random", "{distribution: int_uniform, min: 0.5, max: 3}", "whole number"),
        ("random", "{distribution: log_uniform_values, min: -5, max: -1}", "use log_uniform."),
        ("random", "{distribution: log_uniform, min: 1, max: 1024}", "are exponents"),
        ("random", "{values: [1, 2], probabilities: [0.5, 0.6]}", "add up to 1"),
        ("grid", "{min: 0.1, max: 0.9}", "a grid can't take"),
        ("grid", "{values: [1, 2], probabilities: [0.5, 0.5]}", "a grid has no"),
    ],
)
def test_a_bad_parameter_gets_a_clear_error(cli, project, method, parameter, fault):
    project.write("sweep.yaml", f"method: {method}\nparameters:\n  x: {parameter}")
    message = cli("plan", "sweep.yaml", status=2).err
    assert "sweep.yaml:3: parameters.x" in message
    assert fault in message


def test_no_secret_is_shown(cli, project, monkeypatch):
    secret = "0123456789abcdef0123"
    monkeypatch.setenv("HF_TOKEN", secret)
    project.write("sweep.yaml", f"{HEAD}{ONE}command: [go, '${{envvar:HF_TOKEN}}']")
    assert secret not in cli("plan", "sweep.yaml", "--json").out + cli("convert", "sweep.yaml").out

    native = {
        "command": f"go --api-key a{secret} postgres://me:b{secret}@db --x-token={{pad_token}}",
        "env": {"DB_PASSWORD": "hunter2", "MODE": "quick"},
        "space": {"access_key": {"value": secret}, "pad_token": "<|endoftext|>"},
    }
    project.write("native.json", json.dumps(native))
    out, err = cli("convert", "native.json")
    assert secret not in out + err
    assert "hunter2" not in out + err
    assert "env: {MODE: quick}" in out
    assert "<|endoftext|>" in out
    assert "--x-token={pad_token}" in out
    assert "DB_PASSWORD is a secret" in err


KEYWORDS = (
    "parameters value values probabilities distribution min max q mu sigma a b name goal target "
    "type hyperband min_iter max_iter s eta q_uniform log_uniform q_log_normal q_beta ${args} "
    "when 1e-3"
)
WORDS = st.sampled_from(KEYWORDS.split())
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=6,
)


@settings(max_examples=100)
@given(
    st.sampled_from(["grid", "random"]),
    st.dictionaries(WORDS, JUNK, max_size=3),
    st.dictionaries(st.sampled_from(["metric", "command", "program", "early_terminate"]), JUNK),
)
def test_a_mangled_file_gives_a_translation_or_a_clear_error(method, keys, settings):
    parameters = {"x": {"min": 1, "max": 5, "distribution": "q_uniform", **keys}}
    try:
        outcome = translate({"method": method, "parameters": parameters, **settings}, {}).data
    except InputError as error:
        outcome = error.key
    assert outcome
