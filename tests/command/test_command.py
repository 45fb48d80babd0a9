"""The arguments of `Command`, and how a string is split into words."""

import dataclasses
import pickle
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.command.command import Command
from tunery.command.words import split_words
from tunery.model.errors import InputError


def test_arguments_are_normalised():
    command = Command(
        [Path("bin/train"), "--epochs", 3, 0.5],
        env={"THREADS": 2, "DATA": Path("/data"), "EMPTY": ""},
        base_config=Path("base.yaml"),
        metrics={"loss": r"L (\S+)", "acc": {"file": Path("log.txt")}},
    )
    assert vars(command) == {
        "command": ("bin/train", "--epochs", "3", "0.5"),
        "shell": False,
        "env": {"THREADS": "2", "DATA": "/data", "EMPTY": ""},
        "args": None,
        "base_config": "base.yaml",
        "metrics": {"loss": {"regex": r"L (\S+)"}, "acc": {"file": "log.txt"}},
        "step_metric": None,
        "checkpoints": None,
        "on_resume": None,
        "capture": (),
        "own_folders": (),
    }
    assert Command(**vars(command)) == command
    assert [name for name in dir(command) if not name.startswith("_")] == sorted(vars(command))


def test_it_is_an_immutable_value():
    env = {"A": "1"}
    command = Command("train {args}", env=env, args="flags")
    env["A"] = "2"
    assert command.env == {"A": "1"}
    assert {pickle.loads(pickle.dumps(command))} == {command}
    with pytest.raises(dataclasses.FrozenInstanceError):
        command.shell = True


def test_env_values_are_never_shown():
    command = Command("train", env={"KEY": "hunter2"}, step_metric="epoch")
    assert repr(command) == "Command('train', env={'KEY': '...'}, step_metric='epoch')"
    for env in ({"KEY": ["hunter2"]}, {"KEY": "hunter2\0"}, "KEY=hunter2"):
        with pytest.raises(InputError) as caught:
            Command("train", env=env)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "key", "hint"),
    [
        ({"command": " # nothing"}, ("command",), "no program"),
        ({"command": []}, ("command",), "no program"),
        ({"command": "", "shell": True}, ("command",), "no program"),
        ({"command": None}, ("command",), "list of words"),
        ({"command": "a\0"}, ("command",), "NUL"),
        ({"command": "a 'b"}, ("command",), "never closed"),
        ({"command": 'a "$(b', "shell": True}, ("command",), "never closed"),
        ({"command": "$(" * 1000, "shell": True}, ("command",), "nested"),
        ({"command": r"a \ --b"}, ("command",), "command: |"),
        ({"command": ["a", {"lr": None}]}, ("command", 1), '"{lr}"'),
        ({"command": ["a", True]}, ("command", 1), "quotes"),
        ({"command": ["a"], "shell": True}, ("command",), "one string"),
        ({"command": "A=1 train"}, ("command",), "`env`"),
        ({"shell": "yes"}, ("shell",), "true"),
        ({"env": {"A": None}}, ("env", "A"), "empty"),
        ({"env": {"A=B": "c"}}, ("env", "A=B"), "NAME: value"),
        ({"env": {1: "c"}}, ("env",), "not a name"),
        ({"args": "flag"}, ("args",), "Did you mean 'flags'"),
        ({"args": ["--lr"]}, ("args",), "in `command`"),
        ({"base_config": ""}, ("base_config",), "path"),
        ({"metrics": ["loss"]}, ("metrics",), "mapping"),
        ({"metrics": {"loss": {}}}, ("metrics", "loss"), "regex"),
        ({"metrics": {"loss": "("}}, ("metrics", "loss", "regex"), "not a regular expression"),
        ({"metrics": {"loss": "loss"}}, ("metrics", "loss", "regex"), "0 groups"),
        ({"metrics": {"loss": "(a)(b)"}}, ("metrics", "loss", "regex"), "2 groups"),
        ({"metrics": {"loss": {"regexp": "(a)"}}}, ("metrics", "loss", "regexp"), "'regex'"),
        ({"metrics": {"loss": {"file": 3}}}, ("metrics", "loss", "file"), "path"),
        ({"step_metric": 1}, ("step_metric",), "name"),
        ({"checkpoints": "/shared/ckpt-*"}, ("checkpoints",), "own folder"),
        ({"checkpoints": "{trial.dir}/ckpt-*"}, ("checkpoints",), "rest of the path"),
    ],
)
def test_bad_input_names_its_key(options, key, hint):
    with pytest.raises(InputError) as caught:
        Command(**{"command": "train", **options})
    assert caught.value.key == key
    assert hint in caught.value.message


@pytest.mark.parametrize("rest", ["| tee log", "&& b", "> log", ">log", "2>&1", "; b", "x; b", "&"])
def test_shell_syntax_needs_a_shell(rest):
    with pytest.raises(InputError, match="shell: true"):
        Command(f"train {rest}")
    Command(f"train {rest}", shell=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a \\\n  --b \\\n  c\n", ["a", "--b", "c"]),
        ("a b\\\nc \"d\\\ne\" 'f\\\ng'", ["a", "bc", "de", "f\\\ng"]),
        (r"""a '|' ">" \; x=1 --if=a>b""", ["a", "|", ">", ";", "x=1", "--if=a>b"]),
        (r'a "\$x \n \" \\" "" $HOME', ["a", r'$x \n " ' + "\\", "", "$HOME"]),
        ("a b#c # it's a comment\n d", ["a", "b#c", "d"]),
    ],
)
def test_a_string_splits_as_in_a_shell(text, words):
    assert split_words(text) == words


@given(st.lists(st.text(" \n'\"\\$#|;>=aé")))
def test_splitting_undoes_quoting(words):
    assert split_words(shlex.join(["train", *words])) == ["train", *words]


@pytest.mark.parametrize("pasted", ["\u2013lr 1", "--name \u201ca b\u201d", "--lr\xa01"])
def test_characters_pasted_from_a_page_are_refused(pasted):
    with pytest.raises(InputError, match="pasted from a page"):
        Command(f"python train.py {pasted}")
