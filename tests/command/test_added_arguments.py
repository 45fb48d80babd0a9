"""The arguments that `on_resume` and `{*name}` add to a command."""

import json
import subprocess

import pytest

from tunery.cli.main import main
from tunery.command.command import Command
from tunery.command.placeholders import CommandLine
from tunery.model.errors import InputError

ODD = "it's $(touch pwned) *"


def argv(command, values=None, load=None, **options):
    line = CommandLine(Command(command, **options), {}, ["w", "g.x"], ["g"])
    return line.render(values or {}, {"dir": "/d", "load": load}, {}).argv


def printed(text, shell, *arguments, **options):
    """Run `printf` for real, and return the arguments that it got after the first."""
    words = argv(rf"printf '%s\n' first {text}", *arguments, shell=shell, **options)
    return subprocess.check_output(words, text=True).splitlines()[1:]


@pytest.mark.parametrize("shell", [False, True])
@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("--w {*w} end", [64, ODD, "", [1]], ["--w", "64", ODD, "", "[1]", "end"]),
        ("--w '{*w:02d}'", [1, 2], ["--w", "01", "02"]),
        ("--w {*w} --n 1", [], ["--n", "1"]),
        ("--w {*w}", [-1e-5], ["--w", "-0.00001"]),
        ("--w {*w.a}", {"a": [1, 2]}, ["--w", "1", "2"]),
        ("--x {*g.x} '{{*w}}' '{*1}'", [], ["{*w}", "{*1}"]),
    ],
)
def test_a_list_is_spread(shell, text, value, expected):
    assert printed(text, shell, {"w": value}) == expected


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("p --w={*w}", {}, "must stand alone"),
        ("{*w}", {}, "must stand alone"),
        ("p", {"env": {"W": "{*w}"}}, "must stand alone"),
        ("W={*w} p {*w}", {"shell": True}, "must stand alone"),
        ("p > {*w}", {"shell": True}, "must stand alone"),
        ("p {*w}", {}, "needs a list, but w is 'ab'"),
        ("p {*g}", {}, "whose value is a list"),
        ("p {*args}", {}, "whose value is a list"),
        ("p {*ww}", {}, "unknown placeholder"),
    ],
)
def test_a_misused_spread_is_refused(command, options, message):
    with pytest.raises(InputError, match=message):
        argv(command, {"w": "ab"}, **options)


@pytest.mark.parametrize("shell", [False, True])
def test_on_resume_is_added_only_with_a_checkpoint(shell):
    options = {"checkpoints": "c", "on_resume": "a=b '--from={trial.load}' '$x;' {*w}"}
    assert printed("{trial.dir}", shell, {"w": [1]}, **options) == ["/d"]
    resumed = printed("{trial.dir} # no", shell, {"w": [1, 2]}, ODD, **options)
    assert resumed == ["/d", "a=b", f"--from={ODD}", "$x;", "1", "2"]


def test_on_resume_goes_to_the_only_program_of_a_shell_command():
    text = "cd {trial.dir} && A=1 p {w} 2>&1 | tee {trial.dir}/log"
    words = argv(text, {"w": 1}, "c", shell=True, checkpoints="c", on_resume="-r {trial.load}")
    assert words[2] == "cd '/d' && A=1 p '1' -r 'c' 2>&1 | tee '/d'/log"


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("p && q", {"shell": True}, "not certain which program"),
        ("for i in 1 2; do p; done", {"shell": True}, "not certain which program"),
        ("sh -c 'p $1' sh", {}, "not certain which program"),
        ("p", {"checkpoints": None}, "never be a checkpoint"),
        ("p {trial.save}", {"checkpoints": None}, "never be loaded"),
        ("p", {"on_resume": None}, r"on_resume: \[\]"),
        ("p", {"on_resume": True}, "a list of arguments"),
        ("p", {"on_resume": "{trial.lod}"}, "on_resume: unknown placeholder"),
    ],
)
def test_a_misused_on_resume_is_refused(command, options, message):
    with pytest.raises(InputError, match=message):
        argv(command, **{"checkpoints": "c", "on_resume": ["--resume"]} | options)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--on-resume=--from=resume"], "on_resume: --from=resume"),
        (["--on-resume", "--from=resume"], "on_resume: --from=resume"),
        (["--on-resume", "[]"], "on_resume: []"),
        (["--on-resume", "--token abcd1234efgh"], "[hidden]"),
    ],
)
def test_the_flag_takes_dashes(project, capsys, flags, expected):
    project.write("s.yaml", "command: p {trial.dir}\ncheckpoints: c\nspace: {x: [1]}")
    assert main(["convert", *flags, "s.yaml"]) == 0
    assert expected in capsys.readouterr().out.replace('"', "").replace("'", "")
    assert main(["plan", "s.yaml", "--json", *flags]) == 0
    assert len(json.loads(capsys.readouterr().out)["jobs"][0]["argv"]) == 2
