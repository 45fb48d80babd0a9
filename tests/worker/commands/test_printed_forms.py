"""Metrics that are printed as phrases, in other spellings, in tables and in Rich's bars."""

import math

import pytest

import tunery as tn
from tunery.command.command import Command
from tunery.transport.messages import AttemptSettings
from tunery.worker.commands.displays import RedrawFilter
from tunery.worker.commands.evaluations import AmbiguousObjectiveError, OutputError
from tunery.worker.commands.metric_parser import MetricParser
from tunery.worker.commands.metric_reader import MetricReader
from tunery.worker.commands.steps import ScriptPosition, TrainingLength

THREE = [(1, 0.9), (2, 0.5), (3, 0.7)]


def reader(objective, others=()):
    rules = AttemptSettings("", objective, False, False, None, others=others)
    return MetricReader(Command("train"), {}, rules, ScriptPosition(), TrainingLength())


def reports(output, objective, others=()):
    reading = reader(objective, others)
    rows = [*reading.from_output(1, output.encode()), *reading.rest(has_succeeded=True)]
    return [report for row in rows for report in row]


def curve(output, objective):
    found = reports(output, objective)
    return list({r.step: r.metrics[objective] for r in found if objective in r.metrics}.items())


def epochs(form, values=(0.9, 0.5, 0.7)):
    """`e` counts from 1 and `z` from 0, and `s` is 100 steps an epoch."""
    rows = (form.format(e=z + 1, z=z, s=100 * (z + 1), v=v) for z, v in enumerate(values))
    return "".join(f"{row}\n" for row in rows)


def parse(line, *wanted):
    return MetricParser(wanted=wanted).parse(line).metrics


def test_an_iteration_that_is_0_in_every_epoch_is_untrained_only_in_the_first():
    output = epochs("Epoch {z}, iter 0, loss: {v}", (9, 0.5, 0.7))
    assert curve(output, "loss") == [(1, 0.5), (2, 0.7)]


@pytest.mark.parametrize(
    "form",
    [
        "[rank 0] epoch {e}: val_loss={v}\n[rank 1] epoch {e}: val_loss=1{v}",
        "Model A, epoch {e}: val_loss={v}\nModel B, epoch {e}: val_loss=1{v}",
        "epoch {e}: {v} val loss 0.93 val acc",
        "epoch {e}: Val Loss: 1,23{e}",
        "epoch {e} | 0.1 train loss {v} val loss 93.5% val acc | 3s",
    ],
)
def test_output_that_can_be_read_in_two_ways_is_refused(form):
    with pytest.raises(OutputError):
        curve(epochs(form), "val_loss")


@pytest.mark.parametrize(
    "form",
    [
        "[rank 0] epoch {e}: val_loss={v}\n[rank 1] epoch {e}: val_loss={v}",
        "epoch {e}: train loss 0.1 val loss {v} saved",
        "epoch {e}: 1.5 sec val loss {v} acc 0.3",
    ],
)
def test_output_that_only_looks_ambiguous_is_read(form):
    assert curve(epochs(form), "val_loss") == THREE


# A name, a space and a number


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("iter 10: loss 2.5, time 3.1ms, mfu -1.00%", {"loss": 2.5, "mfu": -1}),
        ("step 5: train loss 1.9, val loss 2.0", {"train loss": 1.9, "val loss": 2}),
        ("train   loss 1.9 val. loss 2.0", {"train loss": 1.9, "val. loss": 2}),
        ("| epoch 3 | 20/90 batches | lr 0.5 | loss  5.1 |", {"loss": 5.1, "lr": 0.5}),
        ("INFO model=small loss 0.5 grad norm 1.5", {"loss": 0.5, "grad norm": 1.5}),
        ("Epoch 3 loss 0.5 (new best)", {"loss": 0.5}),
        ("epoch 3 loss 2 acc 0.5", {"loss": 2, "acc": 0.5}),
        ("loss\t1e-05", {"loss": 1e-5}),
        ("loss inf", {"loss": math.inf}),
        ("loss tensor(0.5, device='cuda:0')", {"loss": 0.5}),
        ("loss tf.Tensor(0.5, shape=(), dtype=float32)", {"loss": 0.5}),
        ("loss [[0.5]]", {"loss": 0.5}),
        ("epoch 3: KL loss 0.5, train avg loss 0.4", {"KL loss": 0.5, "train avg loss": 0.4}),
    ],
)
def test_a_name_and_a_number(line, expected):
    assert parse(line, "loss") == expected


@pytest.mark.parametrize(
    "line",
    [
        *("loss 3 times", "loss 2.5 times higher", "Epoch 3 loss", "Using loss 2", "loss 1/10"),
        *("saving best loss 2 epochs ago", "the loss 2 epochs ago", "loss 0.5 epochs ago"),
        *("train.py --loss 0.5", "warm = True # gets to loss 1.47", "dropout 0.2", "loss 0.9 100"),
        *("Epoch 3: loss improved from 0.5 to 0.3", "loss nan detected", "Python 3.11", "loss 1st"),
        *("loss 3 of the model", "Computing the loss 1.", "loss missing"),
    ],
)
def test_prose_gives_no_metric(line):
    row = MetricParser(wanted=["loss"]).parse(line)
    assert (row.metrics, row.unreadable, row.blank) == ({}, {}, set())


@pytest.mark.parametrize(
    "value",
    [
        *("[0.5]", "[[0.5]]", "array([0.5], dtype=float32)", "tensor([0.5], device='cuda:0')"),
        *("tf.Tensor(0.5, shape=(), dtype=float32)", "tf.Tensor([0.5], shape=(1,), dtype=float32)"),
        *("Array(0.5, dtype=float32, weak_type=True)", "tensor([[0.5]], grad_fn=<Mean>)"),
        *("<tf.Tensor: shape=(1,), dtype=float32, numpy=array([0.5], dtype=float32)>", "[ 0.5 ]"),
    ],
)
@pytest.mark.parametrize("form", ["loss={}", "loss {}", "{{'loss': {}}}"])
def test_one_element_is_its_number(form, value):
    assert parse(form.format(value), "loss")["loss"] == 0.5


@pytest.mark.parametrize("values", ["0.1, {v}", "0.1 {v}"])
def test_a_list_of_names_and_then_of_values_is_not_guessed_at(values):
    with pytest.raises(OutputError, match="not one plain number"):
        curve(epochs("epoch {e} train_loss, val_loss: " + values), "val_loss")
    assert curve(epochs("epoch {e} done, val_loss: {v}, 3.5s"), "val_loss") == THREE


@pytest.mark.parametrize("name", ["loss", "val_loss"])
def test_batches_under_the_plain_name_do_not_hide_their_average(name):
    batches = "".join(f"Epoch {{e}} [{n}/2] {name}: {n}.{{e}}\n" for n in (1, 2))
    output = epochs(f"{batches}Epoch {{e}} avg {name}: {{v}}")
    with pytest.raises(AmbiguousObjectiveError, match=f"make 'avg {name}' the objective"):
        curve(output, name)
    assert curve(output, f"avg {name}") == THREE


def test_settings_and_an_untrained_model_give_no_step():
    head = "Overriding: eval_iters = 20\n# reaches val loss 1.4\nstep 0: val loss 4.2\n"
    output = head + epochs(
        "iter {z}90: loss 3.{e}, time 3ms\nstep {s}: train loss 1.{e}, val loss {v}"
    )
    assert curve(output, "val_loss") == THREE
    second = reports(output, "val_loss")[1].metrics
    assert second.items() >= {"loss": 3.2, "train loss": 1.2, "val_loss": 0.5}.items()
    assert "val loss" not in second


@pytest.mark.parametrize(
    ("value", "last"), [("nan", "nan"), ("None", "nan"), ("2", "2"), ("2 (new)", "2")]
)
def test_a_phrase_keeps_its_odd_values(value, last):
    assert str(curve(epochs("epoch {e} val loss {v}", [0.9, 0.5, value]), "val_loss")[2][1]) == last


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("The Val Loss is now 0.5", r"regex: 'Val Loss\D+([\d.]+)'"),
        ("Val Loss: None", "has no number for it"),
    ],
)
def test_the_advice_names_the_line_that_was_not_read(line, advice):
    reading = reader("val_loss")
    assert not list(reading.from_output(1, f"{line}\n".encode()))
    assert line in reading.advice
    assert advice in reading.advice


# Spellings


@pytest.mark.parametrize(
    "form",
    [
        *("val loss {v}", "Val Loss: {v}", "val/loss={v}", "val-loss {v}", "valLoss = {v}"),
        *('{{"val": {{"loss": {v}}}}}', "train loss 3.{e} | VAL LOSS {v} | val ppl 170"),
        *("Val Loss: {v}\nval/loss={v}", "Val Loss: {v}\nSaved, with val_loss=0.9"),
        *("val/loss=3.{e}\nval_loss={v}", "val_loss={v}\nVal Loss: 3.{e}"),
        *("val_loss={v} val/loss=3.{e}", "Val Loss: 3.1 (2.0)\nval_loss={v}"),
    ],
)
@pytest.mark.parametrize("counter", ["", "Epoch {e}/3\n", "epoch {e}: "])
def test_a_name_is_found_in_any_spelling_and_the_exact_one_wins(counter, form):
    assert curve(epochs(counter + form), "val_loss") == THREE


@pytest.mark.parametrize(
    ("output", "names"),
    [
        (epochs("Val Loss: {v}\nval/loss=3.{e}"), "'Val Loss'.*'val/loss'"),
        (epochs("Val Loss: {v}, val/loss=3.{e}"), "'Val Loss' and 'val/loss'"),
        (epochs("val loss {v}") + "val_loss=0.1\n", "'val loss'.*'val_loss'"),
        ("val_loss: 100\n" + epochs("val loss {v}"), "'val_loss'.*'val loss'"),
        (epochs("Val_Loss: {v}\nAverage val_loss: 3.{e}"), "'Average val_loss'.*'Val_Loss'"),
    ],
)
def test_two_names_that_could_be_the_objective_are_listed(output, names):
    with pytest.raises(AmbiguousObjectiveError, match=names):
        curve(output, "val_loss")


def test_another_spelling_is_held_only_until_the_script_moves_on():
    reading = reader("val_loss")
    assert not list(reading.from_output(1, b"Epoch 1/3\nVal Loss: 0.9\n"))
    [[report]] = reading.from_output(1, b"Epoch 2/3\n")
    assert (report.step, report.metrics) == (1, {"val_loss": 0.9})


def test_later_objectives_may_be_spelled_otherwise():
    found = reports(epochs("epoch {e}: val loss {v}, Val Acc: 0.{e}"), "val_loss", ("val_acc",))
    assert found[-1].metrics == {"val_loss": 0.7, "val_acc": 0.3}


# Tables

TABLES = {
    "left": (
        "epoch     train_loss  val_loss  time    \n",
        "{z}         3.{e}         {v}       00:01   ",
    ),
    "right, with blanks": (
        "  epoch    cp    val_loss     dur\n-------  ----  ----------  ------\n",
        "      {e}            \x1b[32m{v:.4f}\x1b[0m  0.0100",
    ),
    "spaces in names": ("Epoch  Train Loss  Val Loss\n", "{e} 3.{e} {v}"),
    "single spaces": ("epoch train_loss val_loss\n", "{e} 3.{e} {v}"),
    "single spaces, also in names": ("epoch train loss val loss\n", "{e} 3.{e} {v}"),
    "markdown": ("| epoch | note | val loss |\n|--:|---|--:|\n", "| {e} |  | {v} |"),
    "no outer borders": ("Step | Val Loss | Time\n-----+-----+---\n", "{s} | {v} | 3s"),
    "box": ("┏━━━┳━━━┓\n┃ Epoch ┃ Val Loss ┃\n┡━━━╇━━━┩\n", "│ {e}/3 │ {v} │\n├───┼───┤"),
    "tabs": ("iter\ttrain loss\tval loss\n", "{s}\t\t{v}"),
    "commas": ('"epoch","lr","val_loss"\n', "{z},1e-3,{v}"),
    "quoted": ('"epoch","val_loss"\n', '"{e}","{v}"'),
    "semicolons": ("Epochs;val_loss\n", "{e};{v}"),
    "a number in a name": ("epoch  Top 5  val_loss\n", "{e}  0.99  {v}"),
    "marks": ("epoch  lr  val_loss\n", "{e}  0.1  {v} (best)"),
    "a logger": ("12:00:00 - INFO - epoch  val_loss\n", "12:00:0{e} - INFO - {e}  {v}"),
    "no counter": ("train_loss  val_loss\n", "3.{e}  {v}"),
    "repeated header": ("", "epoch  val_loss\n{e}  {v}"),
    "late first row": ("epoch  lr  val_loss\nA warning, of no importance\n", "{e}  0.1  {v}"),
    "abbreviated counters": (
        "E    #       LOSS NER  VAL_LOSS\n---  ------  --------  --------\n"
        "  0       0      9.00      9.00\n",
        "  {z}     {s}      3.00      {v:.2f}",
    ),
}


@pytest.mark.parametrize(
    "between", ["", "\nSaved the model", "\nWrote 3 files", "\ncat  dog  eel\n7  8  9\n"]
)
@pytest.mark.parametrize("kind", TABLES)
def test_each_row_of_a_table_is_a_step(kind, between):
    header, row = TABLES[kind]
    assert curve(header + epochs(row + between), "val_loss") == THREE


def test_a_row_gives_its_other_columns():
    header, row = TABLES["left"]
    metrics = reports(header + epochs(row), "val_loss")[0].metrics
    assert metrics == {"epoch": 0, "train_loss": 3.1, "val_loss": 0.9}


def test_a_column_is_never_a_part_of_another_name():
    header, row = TABLES["spaces in names"]
    assert curve(header + epochs(row), "loss") == []


def test_a_table_of_classes_gives_no_step():
    assert (
        curve(epochs("epoch {e} f1={v}") + "class  recall  f1\n0  0.9  0.8\n1  0.5  0.6\n", "f1")
        == THREE
    )


def test_a_test_table_does_not_replace_the_last_evaluation():
    with pytest.raises(AmbiguousObjectiveError):
        curve(
            epochs("epoch {e} acc={v}") + "┃ Test metric ┃ DataLoader 0 ┃\n│ acc │ 0.1 │\n", "acc"
        )


def test_a_blank_cell_is_no_evaluation():
    output = "epoch  val_loss    lr\n    1             0.1\n    2       0.5   0.1\n"
    assert curve(output, "val_loss") == [(1, 0.5)]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("epoch  train_loss  val_loss\n1 0.9 0.8\n2 0.5\n", "doesn't fit the header"),
        ("epoch,val_loss\n1,0.8\n2,0,5\n", "doesn't fit the header"),
        ("│ epoch │ val_loss │\n│ 1 │ 0.12… │\n", "not one plain number"),
        ("model | val_loss\nours | 0.5\ntheirs | 0.7\n", "no counter"),
        ("threshold  val_loss\n0.1  0.5\n0.2  0.7\n", "no counter"),
    ],
)
def test_a_row_in_doubt_is_refused(output, message):
    with pytest.raises(OutputError, match=message):
        curve(output, "val_loss")


def test_tables_may_alternate_and_have_bars_and_classes():
    bar = ": 100%|██| 8/8 [00:01<00:00, 7it/s]"
    output = epochs(
        f"\n   Epoch   GPU_mem  box_loss   Size\n     {{e}}/3      2.1G     1.{{e}}00    640{bar}\n"
        f"   Class   Images    Box(P    mAP50-95){bar}\n     all      128      0.6          {{v}}"
    )
    assert curve(output + "     cat       12      0.1          0.2\n", "mAP50-95") == THREE
    assert curve(output, "box_loss") == [(1, 1.1), (2, 1.2), (3, 1.3)]


@pytest.mark.parametrize(
    "table",
    [
        "┏━━┳━━┓\n┃ Test metric ┃ DataLoader 0 ┃\n┡━━╇━━┩\n│ test_acc │ 0.9 │\n└──┴──┘\n",
        "──────\n  Test metric     DataLoader 0\n──────\n   test_acc          0.9\n──────\n",
        "| metric | value |\n|---|---|\n| Test Acc | 0.9 |",
    ],
)
def test_a_table_of_names_and_values(table):
    assert curve(table, "test_acc") == [(1, 0.9)]


@pytest.mark.parametrize("objective", ["rollout/ep_rew_mean", "ep_rew_mean"])
def test_a_table_with_sections_is_one_row(objective):
    output = epochs(
        "-----\n| rollout/ |  |\n|    ep_rew_mean | {v} |\n| time/ |  |\n|    iterations | {e} |\n"
        "|    total_timesteps | {s} |\n| train/ |  |\n|    loss | 3.{e} |\n-----"
    )
    assert curve(output, objective) == [(100, 0.9), (200, 0.5), (300, 0.7)]
    assert reports(output, objective)[0].metrics["train/loss"] == 3.1
    assert curve(output, "loss") == []


def test_even_episodes_follow_the_counter_too():
    output = epochs("global_step={s}, episodic_return=[{v}]")
    assert [step for step, _ in curve(output, "episodic_return")] == [100, 200, 300]


@pytest.mark.parametrize("unit", ["a ", "a 1 ", "val  ", "a  1  ", "| a ", "loss 1.", "a,", "v_a_"])
def test_long_lines(unit):
    assert parse("val_loss=1 | " + unit * 20_000, "val_loss")["val_loss"] == 1


# Rich


def live_display(values):
    """Return the redraws of a bar that shows an epoch's result as the next begins."""

    def bar(epoch, batch, value):
        shown = f"v_num: 0.000 val_loss: \n{' ' * 60}{value:.3f}" if value else ""
        return f"Epoch {epoch}/2  \x1b[35m━━━╸━\x1b[0m {batch}/4 0:00:01 • 0:00:00 9.00it/s {shown}"

    frames = []
    for epoch, old in enumerate((None, *values[:-1])):
        frames += [bar(epoch, 0, old), bar(epoch, 2, old)]
        frames.append(f"{bar(epoch, 4, old)}\nValidation ━╸━ 1/2 0:00:00 • 0:00:00 9.00it/s")
    output, height = "before\n\x1b[?25l", 1
    for index, frame in enumerate([*frames, bar(2, 4, values[-1])]):
        printed = "a print\n" if index == 4 else ""
        output += "\r\x1b[2K" + "\x1b[1A\x1b[2K" * (height - 1) + printed + frame
        height = frame.count("\n") + 1
    return f"{output}\n\x1b[?25hafter\n".encode()


@pytest.mark.parametrize("size", [1, 7, 100, 10_000])
@pytest.mark.parametrize("values", [(0.9, 0.5, 0.7), (0.5, 0.5, 0.5)])
def test_a_rich_bar_gives_one_line_an_epoch(values, size):
    output, redraws = live_display(values), RedrawFilter()
    kept = b"".join(redraws.feed(output[n : n + size]) for n in range(0, len(output), size))
    text = (kept + redraws.finish()).decode()
    assert [line.split()[0] for line in text.splitlines()] == (
        ["before", "Epoch", "a", "Epoch", "Epoch", "after"]
    )
    assert curve(text, "val_loss") == list(enumerate(values, 1))
    assert curve(text.replace("/2  ", "/-2  "), "val_loss") == list(enumerate(values, 1))


def test_other_output_is_not_held_or_changed():
    redraws = RedrawFilter()
    for chunk in (b"a\r\x1b[2Kb", b"\nc", b"\r"):
        assert redraws.feed(chunk) == chunk
    assert redraws.feed(b"\x1b[?25lloss=1\n\r10%") == b"loss=1\n\r10%"


def test_rich_prints_whole_values_and_a_plain_log(project):
    project.write(
        "train.py",
        """
        from rich import print
        from rich.progress import track
        from rich.table import Table

        table = Table("epoch", *(f"another metric {n}" for n in range(9)), "Val Loss")
        for epoch in track(range(3)):
            table.add_row(str(epoch), *["0.5"] * 9, f"0.123456789{epoch + 1}")
        print(table)
        """,
    )
    sweep = tn.run(tn.Command("python train.py {x}"), {"x": [1]}, minimize="val_loss", quiet=True)
    assert (sweep.best.step, sweep.best.score) == (3, 0.1234567893)
    log = (sweep.path / "trials/1/log.txt").read_text()
    assert log.count("Working") == 1
    assert "\x1b" not in log
