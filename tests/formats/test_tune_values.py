"""Translating `tune:` values into a command and a space."""

import shlex

import pytest

from tunery.command.arguments import ScriptOption, ScriptParser
from tunery.command.command import Command
from tunery.command.placeholders import CommandLine
from tunery.formats.one_line import translate_line
from tunery.model.errors import InputError


def translate(text, parser=None):
    return translate_line(shlex.split(text), parser or ScriptParser())


def passed(text, parser=None):
    """Return the arguments that each choice gives the script."""
    line = translate(f"train {text}", parser)
    ((name, entry),) = line.space.items()
    command = CommandLine(Command(line.command), {}, [name])
    return [command.render({name: value}, {}, {}, parser).argv[1:] for value in entry["choice"]]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("1..4", {"int": [1, 4]}),
        ("-3..+3", {"int": [-3, 3]}),
        ("0..2", {"int": [0, 2]}),
        ("1..99", {"int": [1, 99]}),
        ("1..100", {"int": [1, 100], "log": True}),
        ("1..1000:lin", {"int": [1, 1000]}),
        ("16..256:log", {"int": [16, 256], "log": True}),
        ("0.0..1.0", {"float": [0.0, 1.0]}),
        ("0..0.5", {"float": [0.0, 0.5]}),
        (".1..0.5", {"float": [0.1, 0.5]}),
        ("1e1..1e2", {"float": [10.0, 100.0]}),
        ("1e-5..1e-1", {"float": [1e-5, 0.1], "log": True}),
        ("0.07..7", {"float": [0.07, 7.0], "log": True}),  # In floats, 100 * 0.07 > 7.
        ("-100.0..-0.1", {"float": [-100.0, -0.1]}),
        ("adam,sgd", {"choice": ["adam", "sgd"]}),
        ("0,1", {"choice": [0, 1]}),
        ("1e-3,0.01,auto", {"choice": [0.001, 0.01, "auto"]}),
        ("0.90,0.95", {"choice": [0.9, 0.95]}),
        ("true,false", {"choice": [True, False]}),
        ("null,0.1", {"choice": [None, 0.1]}),
        ("../a,../b", {"choice": ["../a", "../b"]}),
    ],
)
def test_values_become_the_right_parameter(text, entry):
    assert repr(translate(f"train --x tune:{text}").space) == repr({"x": entry})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0..1", r"ambiguous.*0\.0\.\.1\.0.*0,1"),
        ("0..1:lin", "ambiguous"),
        ("4..1", r"Write tune:1\.\.4"),
        ("2..2.0", "To keep it fixed, write 2"),
        ("0..5:log", "begin above 0"),
        ("1..5:2", "not a scale"),
        ("1...5", "two numbers"),
        ("1..2..3", "two numbers"),
        ("1..", "two numbers"),
        ("..5", "two numbers"),
        ("1..inf", "two numbers"),
        ("0,001..0,1", "can't have a comma"),
        ("1-5", "neither a range nor a choice"),
        ("", "neither a range nor a choice"),
        ("adam,", "no spaces"),
    ],
)
def test_a_bad_value_is_refused_with_its_flag(text, message):
    with pytest.raises(InputError, match=message) as error:
        translate(f"train --x tune:{text}")
    assert str(error.value).startswith(f"--x tune:{text}: ")


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("t --batch-size tune:1,2", "t --batch-size {batch_size}"),
        ("t --lr=tune:1,2 -n tune:1,2", "t --lr={lr} -n {n}"),
        ("t optim=tune:a,b ++optim.lr=tune:1,2", "t optim={optim} ++optim.lr={optim.lr}"),
        ("t model/head=tune:a,b", "t model/head={model_head}"),
        ("t --opts eps=tune:1,2 --set=wd=tune:1,2", "t --opts eps={eps} --set=wd={wd}"),
        ("t --betas tune:1,2 tune:3,4", "t --betas {betas} {betas_2}"),
        ("t --a=tune:1,2 tune:3,4 x tune:5,6", "t --a={a} {arg2} x {arg3}"),
        ("LR=tune:1,2 t", "env LR={LR} t"),
        ("t --args tune:1,2", "t --args {_args}"),
        ("t --mode finetune:1,2 --out={trial.dir}", "t --mode finetune:1,2 --out={trial.dir}"),
    ],
)
def test_a_parameter_takes_the_name_of_its_flag(text, command):
    assert translate(text).command == command.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t --lr tune:1,2 --lr tune:3,4", "--lr is tuned twice"),
        ("'python t.py --lr tune:1..4'", "Remove the quotes"),
        ("sh -c 'python t.py --lr=tune:1,2 | tee log'", "shell: true"),
    ],
)
def test_a_line_that_cannot_work_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        translate(text)


@pytest.mark.parametrize(
    "choices",
    [
        "true false",
        "True False",
        "None 3",
        "null none",
        "007 8",
        "3.9 3.10",
        "0.90 0.95",
        "[64,64] [128]",
        "(1,2) (3,4)",
        "nan inf",
        "a=b c$d",
        "1_000 +5",
    ],
)
@pytest.mark.parametrize("is_hydra", [False, True])
def test_a_choice_reaches_the_script_as_it_was_typed(choices, is_hydra):
    items, parser = choices.split(), ScriptParser(is_hydra=is_hydra)
    expected = [[f"x={item}"] for item in items]
    assert passed(f"x=tune:{','.join(items)}", parser) == expected


def test_a_switch_is_passed_or_left_out():
    switch = ScriptOption(action="store_true", is_unset_by_default=True)
    parser = ScriptParser({"--amp": switch, "--bias": ScriptOption(type="bool")})
    assert passed("--amp tune:true,false", parser) == [["--amp"], []]
    assert passed("--bias tune:true,false", parser) == [["--bias", "True"], ["--bias", ""]]
