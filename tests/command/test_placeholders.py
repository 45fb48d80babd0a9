"""Checking and filling the placeholders of a command."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.command.command import Command
from tunery.command.placeholders import CommandLine, Invocation
from tunery.model.errors import InputError

NAMES = ["lr", "m", "n", "model.width", "model.head.drop-out"]
GROUPS = ["model", "model.head"]


def line(command, **options):
    return CommandLine(Command(command, **options), {}, NAMES, GROUPS)


def argv(command, values, **options):
    return line(command, **options).render(values, {}, {}).argv


def test_a_whole_invocation():
    command = line(
        "python 'my train.py' --lr {lr:.2g} --save {trial.save} --resume {trial.load}",
        env={"RUN": "run-{trial.id}", "MOMENTUM": "{m}"},
        metrics={"loss": {"file": "{trial.dir}/log"}, "acc": "acc (.*)", "x": {"file": "{m}"}},
    )
    command = pickle.loads(pickle.dumps(command))
    assert command.words[:4] == ("python", "my train.py", "--lr", "{lr:.2g}")
    assert command.uses == {"lr", "m", "trial.save", "trial.load", "trial.id", "trial.dir"}
    trial = {"id": 7, "dir": "/t", "save": "/s", "load": None}
    assert command.render({"lr": 0.1234, "model.head.drop-out": None}, trial, {}) == Invocation(
        argv=["python", "my train.py", "--lr", "0.12", "--save", "/s"],
        env={"PARAM_LR": "0.1234", "PARAM_MODEL__HEAD__DROP_OUT": "None", "RUN": "run-7"},
        metric_files={"loss": "/t/log"},
    )


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1e-5, "1e-05"),
        (True, "True"),
        (None, "None"),
        ("", ""),
        ([1, "é", None], '[1, "é", null]'),
        ({"a": True}, '{"a": true}'),
    ],
)
def test_values_as_text(value, text):
    assert argv("t --m {m}", {"m": value}) == ["t", "--m", text]


@given(st.lists(st.sampled_from(["{lr}", "{{lr}}", "{args}", " ", "'", "\\1", "-"])).map("".join))
def test_a_value_is_one_argument_and_stays_text(value):
    assert argv("t {m} a{m}", {"m": value, "lr": 1}) == ["t", value, f"a{value}"]


def test_a_group_is_the_json_of_its_active_members():
    values = {"model.width": 8, "model.head.drop-out": 0.5}
    assert argv("t {model} {model.head}", values)[1:] == [
        '{"width": 8, "head": {"drop-out": 0.5}}',
        '{"drop-out": 0.5}',
    ]
    assert argv("t {model} --head {model.head}", {"model.width": 8}) == ["t", '{"width": 8}']


@pytest.mark.parametrize(
    "word",
    [
        *('{"a": {"b": 1}}', "{print $1}", "${HOME}", "${lr}", "{}", r"\d{3}", "{a,b}"),
        *("{lr: 0.1}", "{a:1,b:2}", "{{ jinja }}", "{", "}}", "{a..z}"),
    ],
)
def test_other_braces_stay(word):
    assert argv(["t", word], {"lr": 1}) == ["t", word]


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("{{lr}}", "{lr}"),
        ("{{print}}", "{print}"),
        ("{{x:.3f}}", "{x:.3f}"),
        ('{"a": {"b": {lr}}}', '{"a": {"b": 1}}'),
        ("{lr: {lr}}", "{lr: 1}"),
        ("{lr:>3}{lr:03d}", "  1001"),
    ],
)
def test_escapes_and_placeholders_among_braces(word, filled):
    assert argv(["t", word], {"lr": 1}) == ["t", filled]


@pytest.mark.parametrize(
    ("style", "args"),
    [
        (None, ["--lr=0", "--m=True", "--n=False", "--model.width=None"]),
        ("flags", ["--lr=0", "--m"]),
        ("hydra", ["lr=0", "m=True", "n=False", "model.width=null"]),
    ],
)
def test_args(style, args):
    values = {"lr": 0, "m": True, "n": False, "model.width": None}
    assert argv("t {args} end", values, args=style) == ["t", *args, "end"]
    assert argv("t -v {args}", {}, args=style) == ["t", "-v"]


@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        ("-v --m={m} x", "-v x"),
        ("-v -m{m}", "-v"),
        ("--m {m} x", "x"),
        ("--out runs/{lr}/{m} -v", "-v"),
        ("--a=1 {m}", "--a=1"),
        ("--a -1 {m}", "--a -1"),
        ("-- {m}", "--"),
        ("--set m={m} -v", "-v"),
        ("--set m={m} n={n}", ""),
        ("--set m={m} n={n} lr={lr}", "--set lr=1"),
        ("--set lr={lr} m={m}", "--set lr=1"),
        ("--m {m} lr={lr}", "lr=1"),
    ],
)
def test_an_argument_with_no_value_goes_with_its_flag(arguments, left):
    assert argv(f"t {arguments}", {"lr": 1}) == ["t", *left.split()]


def test_args_goes_on_a_run_of_settings_but_is_no_flag():
    assert argv("t --set m={m} {args}", {"lr": 1}, args="hydra") == ["t", "--set", "lr=1"]
    assert argv("t {args} {m}", {"n": True}, args="flags") == ["t", "--n"]


@pytest.mark.parametrize(
    ("command", "options", "key", "hint"),
    [
        ("t {model.widht}", {}, ("command",), "Did you mean 'model.width'"),
        ("t {trial.sed}", {}, ("command",), "Did you mean 'trial.seed'"),
        ("awk '{print}'", {}, ("command",), "{{print}}"),
        ("t {lrr:.3g}", {}, ("command",), "Did you mean 'lr'"),
        ("t {lr:.3q}", {}, ("command",), "not a format"),
        ("t {lr:99999999999}", {}, ("command",), "not a format"),
        ("t", {"env": {"A": "{lrr}"}}, ("env", "A"), "'lr'"),
        ("t", {"metrics": {"a": {"file": "{lrr}"}}}, ("metrics", "a", "file"), "'lr'"),
        ("t --x={args}", {}, ("command",), "stand alone"),
        ("t {args:5}", {}, ("command",), "stand alone"),
        ("{args}", {}, ("command",), "stand alone"),
        ("t > {args}", {"shell": True}, ("command",), "stand alone"),
        ("t", {"env": {"A": "{args}"}}, ("env", "A"), "stand alone"),
        ("t", {"args": "flags"}, ("args",), "Add {args}"),
        ("t", {"base_config": "a.yaml"}, ("base_config",), "{trial.config}"),
        ("t", {"checkpoints": "c-*"}, ("checkpoints",), "{trial.load}"),
        ("t {trial.save}", {}, ("command",), "{trial.load}"),
        ("t {trial.until}", {}, ("command",), "{trial.load}"),
        ("t {trial.load}", {}, ("command",), "{trial.save}"),
    ],
)
def test_mistakes_are_found_before_anything_runs(command, options, key, hint):
    with pytest.raises(InputError) as caught:
        line(command, **options)
    assert caught.value.key == key
    assert hint in caught.value.message


def test_a_script_that_saves_by_itself_needs_only_load():
    assert line("t", env={"FROM": "{trial.load}"}, checkpoints="c-*").uses == {"trial.load"}


def test_names_that_clash():
    with pytest.raises(InputError, match="PARAM_A_B"):
        CommandLine(Command("t"), {}, ["a-b", "a_b"])
    with pytest.raises(InputError, match="Rename"):
        CommandLine(Command("t {args}"), {}, ["args"])
    command = CommandLine(Command("t {trial.id} {+a/b}"), {}, ["args", "trial", "+a/b"])
    assert command.render({"+a/b": 2}, {"id": 1}, {}).argv == ["t", "1", "2"]


@pytest.mark.parametrize("shell", [False, True])
@pytest.mark.parametrize(
    ("command", "values", "hint"),
    [
        ("t {m:d}", {"m": 0.5}, "does not suit"),
        ("t {m:.3}", {"m": None}, "does not suit"),
        ("t", {"m": "a\0b"}, "NUL"),
        ("t {m:c}", {"m": 0}, "NUL"),
        ("t", {"m": "\ud800"}, "broken character"),
        ("{m} x", {}, "nothing to run"),
    ],
)
def test_values_that_cannot_be_passed(command, values, hint, shell):
    with pytest.raises(InputError, match=hint):
        argv(command, values, shell=shell)
