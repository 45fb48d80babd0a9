"""`tunery.batchai`. Defects are numbered as in docs/batch-ai.md; 14 and 15 need Azurite."""

import math
import random
import subprocess
from collections import Counter, namedtuple
from dataclasses import dataclass
from enum import StrEnum
from types import SimpleNamespace

import pytest
from scipy import stats

import tunery as tn
from tunery.batchai import (
    DictParameter,
    DiscreteParameter,
    FileParameter,
    NumericParameter,
    ParameterSweep,
)

GROUP = DictParameter("G", [{"a": 1, "ab": 2}])


def fixed(*others, **values):
    return ParameterSweep([*others, *(DiscreteParameter(n, [v]) for n, v in values.items())])


def job_of(sweep, template):
    [job], _ = sweep.generate_jobs(template)
    return job


def draws(spec, count=2000):
    _, params = ParameterSweep([spec]).generate_jobs_random_search(None, count, seed=1)
    return [next(iter(each.values())) for each in params]


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        (("INTEGER", 10, 50, "LINEAR"), {"step": 10, "num_values": 2}, [10, 20, 30, 40, 50]),
        (("REAL", 1e-4, 0.1, "LOG"), {"num_values": 4, "step": 1}, [1e-4, 1e-3, 1e-2, 0.1]),
        (("REAL", 0, 1, "LINEAR"), {"num_values": 3}, [0.0, 0.5, 1.0]),
        (("INTEGER", 1, 4, "LINEAR"), {"num_values": 3}, [1, 2, 4]),
        (("INTEGER", 2, 5, "LINEAR"), {"num_values": 3}, [2, 4, 5]),
        (("INTEGER", 1, 7, "LINEAR"), {"step": 1.5}, [1, 2, 4, 6, 7]),
        (("INTEGER", 0.5, 3.5, "LINEAR"), {"num_values": 4}, [0, 2, 4]),
        (("REAL", 1, 2, "LINEAR"), {"step": 5}, [1.0]),
        (("REAL", 1, 2, "LOG"), {"num_values": 1}, [1.0]),
        pytest.param(
            ("REAL", 1e-4, 5e-4, "LINEAR"),
            {"step": 1e-4},
            [1e-4, 2e-4, 3e-4, 4e-4, 5e-4],
            id="defect_3",
        ),
        pytest.param(("REAL", 0.1, 0.3, "LINEAR"), {"step": 0.1}, [0.1, 0.2, 0.3], id="defect_4"),
        pytest.param(("INTEGER", 1, 4, "LOG"), {"num_values": 6}, [1, 2, 3, 4], id="defect_7"),
    ],
)
def test_grid_values(arguments, options, expected):
    assert repr(NumericParameter("X", *arguments, **options).values) == repr(expected)


def test_a_grid_varies_its_last_parameter_fastest():
    sweep = ParameterSweep([DiscreteParameter("B", [1, 2]), DiscreteParameter("A", ["x", "y"])])
    jobs, params = sweep.generate_jobs("PARAM_B PARAM_A")
    assert jobs == ["1 x", "1 y", "2 x", "2 y"]
    assert params[1] == {"PARAM_B": 1, "PARAM_A": "y"}


def test_defect_1_tokens_match_whole():
    sweep = fixed(GROUP, LR=0.1, LR_DECAY=0.9)
    assert job_of(sweep, "PARAM_LR_DECAY PARAM_LR PARAM_G__ab PARAM_G__a") == "0.9 0.1 2 1"


def test_defect_2_a_random_integer_is_an_int_and_uniform():
    spec = NumericParameter("N", "INTEGER", 1, 10, "LINEAR", step=5)
    values = draws(spec)
    assert {type(value) for value in [*values, spec.get_random()]} == {int}
    assert set(values) == set(range(1, 11))
    assert stats.chisquare(list(Counter(values).values())).pvalue > 0.01


@dataclass
class Variable:
    name: str
    value: str


class OldModel:
    _attribute_map = {"environment_variables": {"type": "[EnvironmentVariable]"}}  # noqa: RUF012

    def __init__(self):
        self.environment_variables = None


@pytest.mark.parametrize(
    ("given", "merged"),
    [
        ({"K": "v", "L": "PARAM_A"}, {"K": "v", "L": "5", "PARAM_A": "5"}),
        (None, {"PARAM_A": "5"}),
        (
            [Variable("K", "v"), Variable("PARAM_A", "old")],
            [Variable("K", "v"), Variable("PARAM_A", "5")],
        ),
        (
            [{"name": "K", "value": "v"}],
            [{"name": "K", "value": "v"}, {"name": "PARAM_A", "value": "5"}],
        ),
    ],
)
def test_defect_5_the_environment_is_merged(given, merged):
    template = SimpleNamespace(environment_variables=given)
    assert job_of(fixed(A=5), template).environment_variables == merged
    assert job_of(fixed(A=5), [vars(template)]) == [{"environment_variables": merged}]


def test_an_empty_environment_takes_the_type_that_its_model_declares():
    job = job_of(fixed(A=5), OldModel())
    assert job.environment_variables == [{"name": "PARAM_A", "value": "5"}]


def test_defect_6_tokens_are_found_at_any_depth():
    @dataclass(frozen=True, slots=True)
    class Mount:
        path: object

    pair, tier = namedtuple("Pair", "x y"), StrEnum("Tier", "low")
    sweep = fixed(A=5)
    template = SimpleNamespace(
        args=["--a", "PARAM_A", ("PARAM_A",)],
        spec={"mounts": [Mount(f"/{sweep.A}/"), Mount(sweep["A"])], "p": pair(sweep.A, tier.low)},
    )
    template.itself = template
    job = job_of(sweep, template)
    assert job.args == ["--a", "5", ("5",)]
    assert job.spec == {"mounts": [Mount("/5/"), Mount(5)], "p": pair(5, tier.low)}
    assert job.spec["p"].y is tier.low
    assert job.itself is job
    assert template.args[1] == "PARAM_A"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: NumericParameter("A", "INTEGER", 1, 9, "LINEAR"), "needs step or numValues"),
        (lambda: NumericParameter("A", "REAL", 1, 9, "LOG", step=1), "needs numValues"),
        (lambda: NumericParameter("A", "REAL", 1, 9, "LINEAR", step=-1), "step: it must be above"),
        (lambda: DiscreteParameter("A", []), "nothing to choose"),
        (lambda: DictParameter("A", []), "nothing to choose"),
    ],
)
def test_defect_8_an_empty_grid_is_an_error(make, cause):
    with pytest.raises(tn.TuneryError, match=cause):
        ParameterSweep([make()]).generate_jobs({})


@pytest.mark.parametrize("start", [0, -3])
def test_defect_9_a_log_scale_from_zero_is_refused_at_once(start):
    with pytest.raises(tn.TuneryError, match="LOG scale must start above 0"):
        NumericParameter("A", "REAL", start, 1, "LOG")


def test_defect_10_a_value_is_never_a_token():
    sweep = fixed(A="PARAM_B", B=2)
    shared = ["PARAM_A", sweep.A]
    job = job_of(sweep, {"x": shared, "y": shared, "environment_variables": {}})
    assert job["x"] == job["y"] == ["PARAM_B", "PARAM_B"]
    assert job["environment_variables"] == {"PARAM_A": "PARAM_B", "PARAM_B": "2"}


def test_defect_11_variables_stay_and_unknown_tokens_are_reported():
    sweep = fixed(A=5)
    assert job_of(sweep, "$PARAM_A ${PARAM_A} MY_PARAM_A") == "$PARAM_A ${PARAM_A} MY_PARAM_A"
    with pytest.raises(tn.TuneryError, match="unknown token 'PARAM_TYPO'"):
        sweep.generate_jobs("PARAM_TYPO")
    with pytest.raises(AttributeError, match="unknown parameter 'TYPO'"):
        _ = sweep.TYPO


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: fixed(DiscreteParameter("A", [2]), A=1), "two parameters would be PARAM_A"),
        (lambda: fixed(DictParameter("G", [{"B": 1}]), G__B=1), "two parameters would be"),
        (lambda: DiscreteParameter("A\n", [1]), "can't be part of a token"),
        (lambda: DictParameter("A", [{"a-b": 1}]), "can't be part of a token"),
        (lambda: DictParameter("A", [{"a": 1}, {"b": 1}]), "the same keys"),
        (lambda: DictParameter("A", [{"a": [1]}]), "text or a number"),
        (lambda: DiscreteParameter("A", "abc"), "must be a list"),
    ],
)
def test_defect_12_bad_names_and_values_are_errors(make, cause):
    with pytest.raises(tn.TuneryError, match=cause):
        make()


def test_defect_13_a_whole_dict_can_be_a_field():
    sweep = fixed(GROUP)
    jobs, params = sweep.generate_jobs({"all": sweep.G, "nodes": sweep.G["ab"]})
    assert jobs == [{"all": {"a": 1, "ab": 2}, "nodes": 2}]
    assert params == [{"PARAM_G__a": 1, "PARAM_G__ab": 2}]
    assert str(sweep.G["ab"]) == "PARAM_G__ab"


def test_defect_16_a_seed_repeats_the_draws():
    sweep = ParameterSweep([NumericParameter("A", "REAL", 0, 1, "RANDOM_UNIFORM")])
    first, again, other = (sweep.generate_jobs_random_search("PARAM_A", 5, s) for s in (0, 0, 1))
    assert first == again != other
    with pytest.raises(tn.TuneryError, match="1 or more"):
        sweep.generate_jobs_random_search("", 0)


@pytest.mark.parametrize("value", ["a b", 'it\'s $HOME; echo `x` "y"', "", "*"])
def test_defect_16_values_are_quoted_in_a_shell_line(value):
    line = "printf '[%s]' PARAM_A \"PARAM_A\" 'PARAM_A' PARAM_F PARAM_N # PARAM_A"
    sweep = fixed(A=value, F="$AZ_BATCHAI_MOUNT_ROOT/my data", N=3)
    job = job_of(sweep, {"command_line": line, "label": "PARAM_A"})
    env = {"AZ_BATCHAI_MOUNT_ROOT": "/mnt"}
    printed = subprocess.check_output(job["command_line"], shell=True, env=env, text=True)
    assert printed == f"[{value}]" * 3 + "[/mnt/my data][3]"
    assert job["label"] == value


def test_defect_16_a_mangled_key_is_not_shown():
    with pytest.raises(tn.TuneryError, match="neither an account key nor") as caught:
        FileParameter("F", "test", "c2Vjcm V0;x", "FILE", "afs", "JOB", fileshare="things")
    assert "c2Vjcm" not in str(caught.value)


@pytest.mark.parametrize("scale", ["LINEAR", "RANDOM_UNIFORM", "LOG"])
def test_real_draws_follow_their_distribution_and_ignore_the_grid(scale):
    spec = NumericParameter("X", "REAL", 0.001, 10, scale, num_values=3, step=1)
    law = stats.loguniform(0.001, 10) if scale == "LOG" else stats.uniform(0.001, 9.999)
    random.seed(0)
    assert stats.kstest(draws(spec), law.cdf).pvalue > 0.01
    assert stats.kstest([spec.get_random() for _ in range(500)], law.cdf).pvalue > 0.01


def test_log_integers_are_log_uniform():
    counts = Counter(draws(NumericParameter("N", "INTEGER", 1, 8, "LOG")))
    expected = [2000 * math.log((n + 1) / n) / math.log(9) for n in range(1, 9)]
    assert stats.chisquare([counts[n] for n in range(1, 9)], expected).pvalue > 0.01


@pytest.mark.parametrize(
    ("spec", "odds"),
    [
        (DiscreteParameter("X", [1, 2, 3, 4]), [1, 1, 1, 1]),
        (DiscreteParameter("X", [1, 2, 1, 3]), [2, 1, 1]),
        (DictParameter("X", [{"a": a} for a in (1, 2, 3, 4)]), [1, 1, 1, 1]),
    ],
)
def test_draws_are_uniform_over_a_list(spec, odds):
    counts = Counter(draws(spec))
    assert len(spec.values) == len(odds)
    observed = [counts[value] for value in range(1, len(odds) + 1)]
    assert stats.chisquare(observed, [500 * each for each in odds]).pvalue > 0.01


def test_parameters_are_drawn_independently():
    sweep = ParameterSweep([DiscreteParameter(name, [0, 1, 2]) for name in "AB"])
    jobs, _ = sweep.generate_jobs_random_search("PARAM_A PARAM_B", 1800, seed=1)
    assert len(counts := Counter(jobs)) == 9
    assert stats.chisquare(list(counts.values())).pvalue > 0.01
