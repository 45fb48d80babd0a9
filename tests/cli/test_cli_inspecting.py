"""`tunery status`, `best`, `trials`, `show` and `logs`."""

import csv

import pytest

import tunery as tn

from support.project import wait_until

FIELDS = ["id", "status", "config", "metrics", "score", "step", "reason", "parent", "attempts"]
FIELDS += ["origin", "source"]
LABEL = '=[red]a,"b"[/]\x1b[2J'
SCRIPT = """
    case $1 in
        1[0-9]) printf 'out of memory: %s MB \\033]0;title\\007[bold]\\n' $1 >&2; exit 1;;
        *) echo loss=5; echo loss=$1;;
    esac
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    space = {"x": [2, 1, "nan", 10, 11], "group": {"label": LABEL}}
    options = {"minimize": "loss", "search": "grid", "workers": 1, "quiet": True}
    command = tn.Command(["sh", "-c", SCRIPT, "sh", "{x}"])
    return tn.run(command, space, path=tmp_path_factory.mktemp("sweep"), **options).path


def test_trials_as_strict_json(cli, folder):
    trials = cli("trials", folder, "--format", "json").json
    assert [list(trial) for trial in trials] == [FIELDS] * 5
    assert [trial["score"] for trial in trials] == [2, 1, None, None, None]
    assert trials[2]["metrics"] == {"loss": None}
    assert trials[0]["config"] == {"x": 2, "group": {"label": LABEL}}
    assert cli("best", folder, "--json").json == trials[1] | {"confirmed": None}


def test_trials_as_csv(cli, folder):
    rows = list(csv.DictReader(cli("trials", folder, "--format", "csv").out.splitlines()))
    assert [row["score"] for row in rows] == ["2", "1", "", "", ""]
    assert (rows[1]["config.x"], rows[1]["metrics.loss"]) == ("1", "1")
    assert rows[1]["config.group.label"] == f"'{LABEL}", "a spreadsheet must not run it"


def test_status_groups_failures_by_cause(cli, folder):
    assert "2 trials (4, 5): sh exited with status 1: out of memory" in cli("status", folder).out
    status = cli("status", folder, "--json").json
    assert [cause["trials"] for cause in status["failures"]] == [[4, 5]]
    assert (status["live"], status["counts"]["completed"], status["best"]["id"]) == (False, 3, 2)


@pytest.mark.parametrize("command", ["best", "status"])
@pytest.mark.parametrize(
    ("rise", "words"),
    [
        (1, "Trial 2 scores better (22), but is unfinished, at step 1."),
        (10, "Trial 2 is unfinished, but no completed trial ended as well."),
    ],
)
def test_an_unfinished_trial_that_scores_better_is_named(cli, command, rise, words):
    def overfitting(config):
        return [(1, {"loss": config["x"] + rise * step}) for step in range(3)]

    options = {"minimize": "loss", "search": "grid", "scheduler": "asha", "max_steps": 3}
    tn.simulate(overfitting, {"x": [21, 22]}, path="sweep", **options)
    assert words in cli(command, "sweep").out


def test_show(cli, folder):
    shown = cli("show", folder, 2, "--json").json
    assert [entry["metrics"] for entry in shown["history"]] == [{"loss": 5}, {"loss": 1}]
    assert "History" in cli("show", folder, 2).out
    assert "out of memory" in cli("show", folder, 4, "--json").json["error"]


@pytest.mark.parametrize("words", [["status"], ["best"], ["trials"], ["show", 4]])
def test_markup_and_escape_codes_stay_text(cli, folder, words):
    out, err = cli(words[0], folder, *words[1:])
    assert r'=[red]a,"b"[/]\x1b[2J' in out
    assert ("\x1b" in out, err) == (False, "")


def test_logs(cli, folder):
    assert cli("logs", folder, 2) == ("loss=5\nloss=1\n", "")


@pytest.mark.parametrize("command", ["show", "logs"])
@pytest.mark.parametrize("trial", [0, 6])
def test_an_unknown_trial_is_bad_input(cli, folder, command, trial):
    assert f"there is no trial {trial}" in cli(command, folder, trial, status=2).err


def test_with_no_score_there_is_no_best(cli):
    tn.run(tn.Command("true"), {"x": 1}, path="out", quiet=True)
    assert "no trial has a score" in cli("best", "out", "--json", status=1).err
    assert cli("status", "out", "--json").json["best"] is None
    assert cli("logs", "out", 1) == ("", "Trial 1 has printed nothing.\n")


def test_a_live_sweep_can_be_followed(project, cli):
    command = tn.Command("echo one; until [ -e go ]; do sleep 0.01; done; echo two", shell=True)
    sweep = tn.start(command, {"x": 1}, path="out", quiet=True)
    try:
        wait_until(lambda: project.lines("out/trials/1/log.txt"))
        follower = project.spawn_tunery("logs", "out", 1, "-f")
        assert follower.stdout.readline() == "one\n"
        status = cli("status", "out", "--json").json
        assert (status["live"], status["counts"]["running"]) == (True, 1)
    finally:
        project.write("go", "")
        sweep.wait()
    assert follower.communicate() == ("two\n", "")


def test_a_closed_pipe_is_not_an_error(project, folder):
    process = project.spawn_tunery("trials", folder)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)
