"""Metrics that a script writes to files, which are found with no settings or named by hand."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunery as tn
from tunery.command.command import Command
from tunery.transport.messages import AttemptSettings
from tunery.worker.commands.evaluations import OutputError
from tunery.worker.commands.files import objective_search
from tunery.worker.commands.files.formats import CsvSource, JsonLinesSource
from tunery.worker.commands.files.output_flags import fix_for_sharing
from tunery.worker.commands.files.written import WrittenFiles
from tunery.worker.commands.metric_reader import MetricReader
from tunery.worker.commands.steps import ScriptPosition, TrainingLength
from tunery.worker.observer._tunery_observer import APPENDED, REPLACED, Observer

THREE = [(1, 0.9), (2, 0.5), (3, 0.7)]
TABLE = "epoch,loss\n1,0.9\n2,0.5\n3,0.7\n"


class Run:
    """One run of a program, whose writes the test makes and logs as the observer would."""

    def __init__(self, folder, objective="loss", trial=1, start=None, file=None, **command):
        self.folder, self.objective, self.reports = folder, objective, []
        self.written = WrittenFiles(folder / "claims", trial, folder / f"work{trial}")
        rules = AttemptSettings("", objective, False, False, None)
        command = Command("train", metrics=file and {objective: {"file": file}}, **command)
        files = {objective: file} if file else {}
        start = start or ScriptPosition()
        self.reader = MetricReader(command, files, rules, start, TrainingLength(), self.written)

    def write(self, name, text, mode="a"):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.written.log.note(APPENDED if mode == "a" else REPLACED, str(file))
        with open(file, mode, newline="") as stream:
            stream.write(text)
        return self._take(self.reader.from_files())

    def print(self, line):
        return self._take(self.reader.from_output(1, f"{line}\n".encode()))

    def end(self, has_succeeded=True):
        self._take(self.reader.rest(has_succeeded))
        self.written.close()
        return self.curve

    @property
    def curve(self):
        return [(r.step, r.metrics[self.objective]) for r in self.reports if r.position]

    def _take(self, rows):
        self.reports += [report for row in rows for report in row]
        return self


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(objective_search, "_WAIT_AFTER_ONE", 0)
    monkeypatch.setattr(objective_search, "_WAIT_AFTER_TWO", 0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


FILES = [
    ("keras.csv", "val_loss", "epoch,loss,val_loss\r\n0,2,0.9\r\n1,2,0.5\r\n2,2,0.7\r\n"),
    ("keras.csv", "val_loss", "epoch;val_loss\n0;NA\n1;0.9\n2;NA\n3;0.5\n4;NA\n5;0.7\n"),
    (
        "results.csv",
        "val/box_loss",
        "   epoch,  val/box_loss\n   1,  0.9\n   2,  0.5\n   3,  0.7\n",
    ),
    ("results.csv", "mAP50(B)", "epoch,metrics/mAP50(B)\n1,0.9\n2,0.5\n3,0.7"),
    ("summary.csv", "eval_loss", "epoch,eval_loss\n0,0.9\nepoch,eval_loss\n1,0.5\n2,0.7\n"),
    ("a.csv", "val_loss", '\ufeffEpoch,Note,Val Loss\n1,"a,\nb",0.9\n2,,0.5\n\n3,,0.7\n'),
    ("history.tsv", "loss", "\tloss\n0\t0.9\n1\t0.5\n2\ttensor(0.7)\n"),
    (
        "a.jsonl",
        "val_loss",
        "".join(f'{{"step": {s}, "val": {{"loss": {v}}}}}\n' for s, v in THREE),
    ),
    ("log.txt", "loss", '{"loss": 0.9}\n{"lr": 1}\n{"loss": "0.5"}\n{"loss": [0.7]}\n'),
]


@pytest.mark.parametrize(("name", "objective", "text"), FILES)
@pytest.mark.parametrize("is_named", [False, True])
def test_a_file_is_read_as_it_grows(folder, at_once, name, objective, text, is_named):
    if is_named and name == "log.txt":
        name = "log.jsonl"
    run = Run(folder, objective, file=name if is_named else None)
    for character in text:
        run.write(name, character)
    assert run.curve[:2] == THREE[:2]
    assert run.end() == THREE


@settings(max_examples=50)
@given(st.text('{}":,;\t\r\n[]-.eE019lossNA\0'), st.sampled_from([CsvSource, JsonLinesSource]))
def test_no_text_breaks_a_source(text, kind):
    source = kind()
    source.feed(b"loss,epoch\n" + text.encode())
    source.finish()


def test_a_half_written_row_of_a_killed_program_is_not_read(folder, at_once):
    assert Run(folder).write("a.csv", TABLE + "4,0.").end(has_succeeded=False) == THREE


def test_a_line_that_is_not_quite_json_is_not_passed_over(folder):
    text = '{"epoch": 1, "loss": 0.9}\n{"epoch": 2, "loss": inf}\n{"epoch": 3, "loss": 0.'
    assert Run(folder).write("a.jsonl", text).end() == [(1, 0.9), (2, float("inf"))]


def test_lightning_rewrites_its_header_and_leaves_cells_empty(folder, at_once):
    run = Run(folder, "val_loss").write("metrics.csv", "epoch,step,val_loss\n0,9,0.9\n", "w")
    run.write("metrics.csv", "", "w").write("metrics.csv", "epoch,step,train_loss,val_loss\n")
    run.write("metrics.csv", "0,9,,0.9\n0,9,3,\n1,19,,0.5\n1,19,2,\n2,29,,0.7\n2,29,1,\n")
    assert run.end() == THREE
    assert run.reports[1].metrics["train_loss"] == 2


def test_unevenly_spaced_rows_follow_their_counter(folder):
    text = "global_step,charts/episodic_return\n12,12\n40,28\n55,15\n"
    curve = Run(folder, "episodic_return").write("a.csv", text).end()
    assert curve == [(12, 12), (40, 28), (55, 15)]


@pytest.mark.parametrize("file", [None, "a.csv", "*.csv"])
def test_what_a_file_held_before_is_skipped(folder, file):
    Run(folder, file=file).write("a.csv", "epoch,loss\n1,0.1\n").end()
    assert Run(folder, trial=2, file=file).write("a.csv", "1,0.9\n2,0.5\n3,0.7\n").end() == THREE
    assert Run(folder, trial=3, file=file).write("a.csv", TABLE, "w").end() == THREE

    run = Run(folder, trial=4, file=file)
    run.written.log.note_read("a.csv")
    text = "epoch,lr,loss\n1.0,,0.9\n2.0,,0.5\n3.0,,0.7\n1.0,1,0.2\n"
    assert run.write("a.csv", text, "w").end() == [(1, 0.2)]


def test_a_resumed_trial_may_write_its_history_again(folder):
    run = Run(folder, start=ScriptPosition(2, {"epoch": 2}, 0.5))
    assert run.write("a.csv", TABLE, "w").end() == THREE[1:]


def test_the_output_wins_though_the_file_is_first(folder):
    run = Run(folder).write("a.csv", "epoch,loss\n1,5\n").print("epoch 1 loss=0.9")
    assert run.write("a.csv", "2,6\n").write("b.csv", TABLE).end() == [(1, 0.9)]


def test_a_line_that_is_printed_late_must_agree_with_the_file(folder, at_once):
    assert Run(folder).write("a.csv", TABLE).print("loss=0.70").end() == THREE
    with pytest.raises(OutputError, match=r"loss in b\.csv, or the other value .* 'loss=0\.3'"):
        Run(folder, trial=2).write("b.csv", TABLE).print("loss=0.3").end()


def test_files_that_agree_are_one_source(folder, at_once):
    lines = "".join(f'{{"step": {s}, "loss": {v + 1e-8}}}\n' for s, v in THREE)
    run = Run(folder).write("a.csv", TABLE).write("a.jsonl", lines)
    assert run.write("best.json", '{"loss": 0.5}').end() == THREE


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": TABLE, "b.csv": TABLE.replace("0.5", "0.4")}, r"in a\.csv.*in b\.csv.*file: 'b"),
        ({"a.csv": "epoch,train/loss,eval/loss\n1,2,3\n"}, "train/loss in.*eval/loss in.*Make one"),
        ({"a.csv": "epoch,split,loss\n1,train,1\n1,val,2\n2,train,3\n2,val,4\n"}, "two kinds"),
        ({"a.csv": "epoch,loss\n1,0,5\n"}, "3 cells under a header of 2"),
        ({"a.csv": "epoch;loss\n1;0,5\n"}, "not one plain number"),
        ({"a.csv": "epoch,loss,loss\n1,2,3\n"}, "two columns"),
    ],
)
def test_what_would_be_a_guess_is_an_error(folder, files, message):
    run = Run(folder)
    for name, text in files.items():
        run.write(name, text)
    with pytest.raises(OutputError, match=message):
        run.end()


def test_an_event_file_that_is_needed_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(OutputError, match=r"pip install 'tunery\[tensorboard\]'"):
        Run(folder).write("events.out.tfevents.1", "loss").end()
    run = Run(folder, trial=2).write("events.out.tfevents.2", "loss")
    assert run.write("a.csv", TABLE).end() == THREE


def test_data_and_other_measures_are_not_the_objective(folder, at_once):
    run = Run(folder).write("rows.csv", "id,loss\n1,3\n").write("rows.csv", "2,4\n3,5\n")
    run.write("each.csv", "epoch,id,loss\n1,1,3\n1,2,4\n1,3,5\n")
    run.write("predictions.csv", TABLE).write("a.csv", "epoch,train/loss\n1,2\n")
    assert run.write("b.csv", "epoch,acc\n1,2\n").end() == []
    assert "a.csv has epoch, train/loss" in run.reader.advice
    assert "b.csv has epoch, acc" in run.reader.advice
    assert "rows.csv was not read" in run.reader.advice


@pytest.mark.parametrize("file", [None, "runs/**/*.csv"])
def test_trials_at_once_read_only_their_own_files(folder, at_once, file):
    one, other = Run(folder, file=file), Run(folder, trial=2, file=file)
    other.write("runs/2/a.csv", "epoch,loss\n1,5\n")
    assert one.write("runs/1/a.csv", TABLE).end() == THREE
    assert other.end() == [(1, 5)]


def test_trials_at_once_cannot_share_a_file(folder, at_once):
    one, other = Run(folder), Run(folder, trial=2)
    one.write("out/a.csv", TABLE).end()
    with pytest.raises(OutputError, match=r"while another trial does.*own_folders: \[out\]"):
        other.write("out/a.csv", "1,5\n")


def sweep_of(project, command, space, **options):
    options = {"workers": 1, "search": "grid", "path": project / "run", "quiet": True} | options
    return tn.run(command, space, minimize="loss", **options)


WAITS = """
import os, sys, time
os.makedirs(f"logs/{os.getpid()}")
with open(f"logs/{os.getpid()}/metrics.csv", "w") as file:
    print(f"epoch,loss\\n1,{sys.argv[1]}", file=file, flush=True)
    time.sleep(0 if sys.argv[1] == "1" else 600)
    print("2,0.5", file=file)
"""


def test_a_file_that_was_found_lets_the_scheduler_stop_a_trial(project):
    project.write("train.py", WAITS)
    command = tn.Command([sys.executable, "train.py", "{x}"])
    sweep = sweep_of(project, command, {"x": [1, 2]}, scheduler="asha", max_steps=2)
    assert [(t.status, t.score) for t in sweep.trials] == [("completed", 0.5), ("stopped", 2)]


@pytest.mark.parametrize(
    "script",
    [
        "printf 'epoch,loss\\n1,{x}\\n' > {trial.dir}/a.csv",
        "exec 3> a-{x}.csv; printf 'epoch,loss\\n1,{x}\\n2,{x}\\n3,{x}\\n4,{x}\\n' >&3; sleep 600",
    ],
)
def test_the_files_of_other_languages_are_found(project, script):
    sweep = sweep_of(project, tn.Command(script, shell=True), {"x": [3]}, max_steps=2)
    assert [trial.score for trial in sweep.trials] == [3]


RESUMES = """
import os, sys
work, start = sys.argv[1], int(open(sys.argv[2]).read()) if sys.argv[2:] else 0
with open("history.csv", "a") as file:
    file.write("" if start else "epoch,loss\\n")
    file.write(f"{start + 1},{1 / (start + 1)}\\n")
open(f"{work}/state-{start + 1}", "w").write(str(start + 1))
"""


def test_a_script_that_is_run_again_may_append(project):
    project.write("train.py", RESUMES)
    words = [sys.executable, "train.py", "{trial.dir}", "{trial.load}"]
    command = tn.Command(words, env={"UNTIL": "{trial.until}"}, checkpoints="state-*")
    scheduler = {"name": "asha", "promote": True}
    sweep = sweep_of(project, command, {"x": [1]}, max_steps=2, scheduler=scheduler)
    history = sweep.trials[0].history
    assert [(entry["step"], entry["metrics"]["loss"]) for entry in history] == [(1, 1), (2, 0.5)]


def test_a_log_that_cannot_be_written_leaves_the_program_unchanged(project):
    env = Observer("/missing/loaded", write_log="/missing/written")._variables("")
    script = "import os; os.mkdir('out'); open('out/a.csv', 'w').write('1'); print('done')"
    assert project.python("-c", script, env=env).stdout == "done\n"


SAVES = """
import argparse, os, subprocess
%s
os.makedirs("out/.cache", exist_ok=True)
for name in ("out/.cache/a", "out/a.lock", f"out/{os.getpid()}.pt"):
    open(name, "w").close()
open("all.log", "a").write("a line")
%s
print("loss=1")
"""
IN_PYTHON = 'open("out/model.pt", "w").write("weights")'
UNSEEN = 'subprocess.run("echo weights > out/model.pt", shell=True)'


@pytest.mark.parametrize(
    ("top", "save", "flags", "fix"),
    [
        ("", IN_PYTHON, ["--to", "./out"], "Set --to to {trial.dir}."),
        ("out_dir = 'out'", UNSEEN, [], "--out_dir={trial.dir}."),
        ("argparse.ArgumentParser().add_argument('--to', default='out')", IN_PYTHON, [], "--to={"),
        ("", IN_PYTHON, [], "`own_folders: [out]`"),
        ("", "", [], None),
    ],
)
def test_overwriting_is_told_once_with_its_fix(project, capfd, top, save, flags, fix):
    project.write("train.py", SAVES % (top, save))
    command = tn.Command([sys.executable, "train.py", *flags, "{x}"])
    sweep_of(project, command, {"x": [1, 2, 3]}, quiet=False)
    told = [line for line in capfd.readouterr().err.splitlines() if "overwrite" in line]
    assert len(told) == (2 if fix else 0)  # At once, and in the summary.
    assert all("out/model.pt" in line and fix in line for line in told)


@pytest.mark.parametrize(
    ("argv", "fix"),
    [
        (["python", "my train.py"], "Add --to={trial.dir} to the command"),
        (["python", "a.py", "--out", "my out"], "Set --out to {trial.dir}"),
        (["python", "a.py", "--out=my out"], "Set --out to {trial.dir}"),
    ],
)
def test_the_flag_of_a_shared_folder_is_named_though_paths_have_spaces(folder, argv, fix):
    (folder / "my train.py").write_text("parser.add_argument('--to', default='my out')")
    (folder / "my out").mkdir()
    assert fix_for_sharing(argv, str(folder / "my out/log.csv")) == fix


def lightning_bar(epoch, batch, shown):
    return f"Epoch {epoch}/2 ━━━━━━ {batch}/4 0:00:01 • 0:00:00 9it/s v_num: 0.000 loss: {shown}"


@pytest.mark.parametrize("is_late", [False, True])
def test_a_value_that_lightning_rounds_has_the_digits_of_its_logger(folder, is_late):
    run = Run(folder).write("metrics.csv", "epoch,step,loss\n0,3,0.00041\n1,7,0.00032\n")
    run.print(lightning_bar(1, 0, "0.000")).print(lightning_bar(2, 0, "0.000"))
    assert run.curve == [(1, 0.00041), (2, 0.00032)]
    if is_late:
        run.print(lightning_bar(2, 4, "0.000")).write("metrics.csv", "2,11,0.00013\n")
    else:
        run.write("metrics.csv", "2,11,0.00013\n").print(lightning_bar(2, 4, "0.000"))
    assert dict(run.end()) == {1: 0.00041, 2: 0.00032, 3: 0.00013}


def test_the_zeros_that_lightning_pads_a_value_with_are_not_digits(folder):
    run = Run(folder).write("metrics.csv", "epoch,step,loss\n0,3,1.2842\n")
    assert run.print(lightning_bar(1, 0, "1.280")).end() == [(1, 1.2842)]


def test_a_logged_value_that_differs_from_the_bar_is_not_taken(folder):
    run = Run(folder).write("metrics.csv", "epoch,step,loss\n0,3,0.7\n")
    run.print(lightning_bar(1, 0, "0.500")).print(lightning_bar(2, 0, "0.700"))
    assert run.end() == [(1, 0.5), (2, 0.7)]
