"""Which lines of a script's output are steps, and which steps they are."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.command.command import Command
from tunery.transport.messages import AttemptSettings
from tunery.worker.commands.evaluations import OutputError
from tunery.worker.commands.metric_reader import MetricReader
from tunery.worker.commands.steps import MAX_NAMES, ScriptPosition, TrainingLength


def reports(output, objective, step_metric=None, start=None, length=None, score="last", **command):
    length = length or TrainingLength()
    rules = AttemptSettings(
        "", objective, False, False, length.max_steps, pools_steps=score == "mean"
    )
    command = Command("train", step_metric=step_metric, **command)
    readings = MetricReader(command, {}, rules, start or ScriptPosition(), length)
    rows = [*readings.from_output(1, output.encode()), *readings.rest(has_succeeded=True)]
    return [report for row in rows for report in row]


def steps(output, objective, step_metric=None, start=0):
    return [
        (r.step, r.metrics) for r in reports(output, objective, step_metric, ScriptPosition(start))
    ]


def curve(output, objective, step_metric=None, **options):
    found = reports(output, objective, step_metric, **options)
    return list({r.step: r.metrics[objective] for r in found if objective in r.metrics}.items())


def epochs(form, values=(0.9, 0.5, 0.7)):
    """`e` counts from 1 and `z` from 0, and `s` is 100 steps an epoch."""
    rows = (form.format(e=z + 1, z=z, s=100 * (z + 1), v=v) for z, v in enumerate(values))
    return "".join(f"{row}\n" for row in rows)


THREE = [(1, 0.9), (2, 0.5), (3, 0.7)]
SERIES = [
    "loss={v}",
    "epoch {e}: loss={v}",
    "epoch {z}: loss={v}",
    "Epoch [{e}/3] loss: {v}",
    "Epoch {e}/3\n---\nloss: {v}",
    "Epoch: {z}\nloss: {v}",
    "step {s}: loss={v}",
    "iter={s} loss={v}",
    "[{z}]\tloss:{v}",
    "{z}:\tloss: {v}",
    "epoch {e} step {s} loss={v}",
    '{{"epoch": {e}, "loss": {v}}}',
    "2025-01-02 12:30:0{e} INFO epoch {e} finished loss={v}",
    "Iteration {e}, cost = 3.1\nloss: {v}",
    "Test: [9/9] loss: {v}",
    "batch=32 loss={v}",
]
EXTRAS = [
    "\nNew best model (loss={v})",
    "\nSaving a checkpoint with loss: {v:.3f}",
    "\nKL loss: 14.{e}\nLowest loss: 0.1",
    "\nWrote runs/loss={v}.ckpt",
    "\n[1/3] Uploading",
]


@pytest.mark.parametrize("extra", ["", *EXTRAS])
@pytest.mark.parametrize("series", SERIES)
def test_each_evaluation_is_one_step(series, extra):
    assert curve(epochs(series + extra), "loss") == THREE


@pytest.mark.parametrize("series", SERIES[1:8])
def test_a_flat_curve_keeps_all_its_steps(series):
    assert curve(epochs(series + EXTRAS[0], [0.5] * 3), "loss") == [(1, 0.5), (2, 0.5), (3, 0.5)]


@given(
    st.sampled_from(SERIES[1:5]),
    st.lists(st.sampled_from(EXTRAS), unique=True),
    st.sampled_from(["", "Initial loss: 9\n", "Before training: loss=9\n", "epochs: 3\nstep=5\n"]),
    st.sampled_from(["", "Restoring the best model, loss={best}\n", "best loss: {best}\n"]),
    st.lists(st.integers(10, 99).map(lambda n: n / 100), min_size=1, max_size=9),
    st.booleans(),
)
def test_what_surrounds_the_evaluations_changes_nothing(
    series, extras, head, tail, values, is_told
):
    output = head + epochs(series + "".join(extras), values) + tail.format(best=min(values))
    length = TrainingLength(len(values), "--epochs") if is_told else None
    assert curve(output, "loss", length=length) == list(enumerate(values, 1))


@pytest.mark.parametrize(
    "output",
    [
        epochs("New best! loss={v}\nepoch {e}: loss={v}"),
        epochs("epoch {e}: loss={v}\nINFO:root:epoch {e}: loss={v}"),
        epochs("epoch {e}: loss={v}") * 2,
        epochs("KL loss: 14\nloss: {v}"),
        epochs("Epoch {e} average loss: {v}"),
        "New best: loss=0.9\nNew best: loss=0.5\nNo gain: loss=0.7\n",
        "Dec 31 loss=0.9\nJan 1 loss=0.5\nJan 1 loss=0.7\n",
        "step 0: loss=9\n" + epochs("step {s}: loss={v}"),
        "epoch 0, iter 0: loss=9\n" + epochs("epoch {e}, iter {s}: loss={v}"),
        "loss=9\n" + epochs("epoch {e}: loss={v}"),
        epochs("Epoch {e} [1/2] loss: 3.{e}\nEpoch {e} [2/2] loss: 2.{e}\nEpoch {e} loss: {v}"),
        epochs("\r100%|██| 9/9 [00:01<00:00, 9it/s, loss=3.{e}]\nEpoch {e}: loss={v}"),
        epochs("Epoch: {z}\n[==] loss: 3.{e}\n[==] loss: {v}"),
        epochs("[{s}]\tloss: {v}") + "Early stopping, best iteration is:\n[170]\tloss: 0.4\n",
        epochs("Epoch {e}/2\nloss: {v}", [0.9, 0.5]) + epochs("Epoch {e}/1\nloss: {v}", [0.7]),
        epochs("epoch {e}: loss={v}", [0.9, 0.5, 0.8]) + "Result: loss=0.7\n",
    ],
)
def test_other_lines_with_the_objective_are_told_apart(output):
    assert curve(output, "loss") == THREE


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (epochs("[train] loss=3.{e}\n[val] loss={v}"), "two kinds of line"),
        (epochs("Train epoch {e}: loss=3.{e}\nTest epoch {e}: loss={v}"), "two kinds of line"),
        (epochs("generator | loss=3.{e}\ncritic | loss={v}"), "two kinds of line"),
        (epochs("step {s} loss=3.{e}\nepoch {e} loss={v}"), "two kinds of line"),
        (epochs("epoch {e}: loss={v}") + "Test set: loss=0.8\n", "two kinds of line"),
        (epochs("Running loss: 3.{e}") + "loss: 0.8\n", "two kinds of line"),
        (epochs("fold {e}: loss={v}"), "for each fold"),
        ("loss=0.5\nloss=1,234\n", "'1,234', which is not one plain number"),
        ("step 0: loss=9\n", "only before training"),
    ],
)
def test_what_is_in_doubt_is_refused(output, message):
    with pytest.raises(OutputError, match=message):
        curve(output, "loss")


def test_folds_may_give_a_mean():
    assert curve(epochs("fold {e}: loss={v}"), "loss", score="mean") == THREE
    assert curve(epochs("fold {e}: loss={v}") + "All folds: loss=0.6", "loss")[-1] == (3, 0.6)


def test_with_max_steps_a_closing_test_is_no_step():
    output = epochs("epoch {e}: loss={v}") + "Test set: loss=0.8\n"
    assert curve(output, "loss", length=TrainingLength(5)) == THREE


@pytest.mark.parametrize(
    ("series", "length", "expected"),
    [
        ("step {s}: loss={v}", TrainingLength(300, "--max_iters="), [100, 200, 300]),
        ("step {s}: loss={v}", TrainingLength(300, ""), [100, 200, 300]),
        ("step {s}/300: loss={v}", TrainingLength(300), [100, 200, 300]),
        ("step {s}: loss={v}", TrainingLength(3, "--epochs"), [1, 2, 3]),
        ("step {s}: loss={v}", TrainingLength(300, "--epochs"), [1, 2, 3]),
        ("step {s}: loss={v}", TrainingLength(3000), [1, 2, 3]),
        ("epoch {e} step {s}: loss={v}", TrainingLength(3, "--epochs"), [1, 2, 3]),
        (
            "epoch {e} step {s}: loss={v}",
            TrainingLength(300, "trainer.max_steps="),
            [100, 200, 300],
        ),
        ("epoch {z}0: loss={v}", TrainingLength(30, "EPOCHS"), [1, 11, 21]),
        ("[{s}]\tloss: {v}", TrainingLength(300, "--n_estimators"), [100, 200, 300]),
    ],
)
def test_steps_follow_the_counter_that_max_steps_is_in(series, length, expected):
    assert [step for step, _ in curve(epochs(series), "loss", length=length)] == expected


def test_evaluations_within_an_epoch_are_parts_of_its_step():
    output = "".join(f"epoch {(n + 1) // 2} step {n}00 val_loss={n}.5\n" for n in range(1, 5))
    found = curve(output, "val_loss", length=TrainingLength(2, "--epochs"))
    assert found == [(0.5, 1.5), (1, 2.5), (1.5, 3.5), (2, 4.5)]


@pytest.mark.parametrize(
    "length", [TrainingLength(), TrainingLength(5000), TrainingLength(5000, "--total-timesteps")]
)
def test_episodes_are_compared_by_the_steps_that_they_took(length):
    output = "".join(f"global_step={n}, gain=[{n % 7}.]\n" for n in (23, 51, 64, 120))
    assert [step for step, _ in curve(output, "gain", length=length)] == [23, 51, 64, 120]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("epoch 2: loss=0.51\nepoch 3: loss=0.7", [(2, 0.51), (3, 0.7)]),
        ("epoch 3: loss=0.7", [(3, 0.7)]),
        ("Loaded a checkpoint with loss=0.5\nepoch 3: loss=0.7", [(3, 0.7)]),
        ("epoch 1: loss=0.7\nepoch 2: loss=0.6", [(3, 0.7), (4, 0.6)]),
    ],
)
def test_a_resumed_script_counts_on_from_its_checkpoint(output, expected):
    assert curve(output, "loss", start=ScriptPosition(2, {"epoch": 2}, 0.5)) == expected


def test_without_counters_a_resumed_script_repeats_its_value():
    start = ScriptPosition(2, {}, 0.5)
    assert curve("loss=0.5\nloss=0.7", "loss", start=start) == [(2, 0.5), (3, 0.7)]
    assert curve("loss=0.5\nloss=0.5", "loss", start=start) == [(3, 0.5), (4, 0.5)]


@pytest.mark.parametrize(
    ("output", "is_past_end"),
    [
        (epochs("loss={v}"), [False, False, True]),
        (epochs("epoch {z}: loss={v}"), [False, False, True]),
        (epochs("epoch 1 batch {e}: loss={v}"), [False, False, False]),
    ],
)
def test_a_script_is_past_max_steps_only_by_every_count(output, is_past_end):
    found = reports(output, "loss", length=TrainingLength(2))
    assert [report.is_past_end for report in found if report.position] == is_past_end


def test_a_regex_takes_the_counter_from_its_line():
    output = epochs("step {z}00: train loss 4.{e}, val loss {v}", [9, 0.9, 0.5])
    length, metrics = TrainingLength(200, "--max_iters="), {"val": r"val loss (\S+)"}
    assert curve(output, "val", length=length, metrics=metrics) == [(100, 0.9), (200, 0.5)]


@pytest.mark.parametrize("values", [(0.9, 0.5, 0.7), (0.5, 0.5, 0.7)])
@pytest.mark.parametrize("length", [TrainingLength(), TrainingLength(3, "--trainer.max_epochs")])
def test_lightning_gives_each_epoch_its_own_value(values, length):
    def bar(epoch, batch, value):
        shown = f", val_loss={value}" if value else ""
        return f"\rEpoch {epoch}: {batch}0%|██| {batch}/10 [00:01<00:00, 9it/s, v_num=0{shown}]"

    output = ""
    validation = "\n\rValidation DataLoader 0:  50%|█ | 1/2 [00:00<00:00]\x1b[A\n\r   \x1b[A"
    for epoch, (old, new) in enumerate(zip((None, *values), values, strict=False)):
        output += bar(max(0, epoch - 1), 0, old) + bar(epoch, 0, old) + bar(epoch, 10, old)
        output += validation + bar(epoch, 10, new)
    assert curve(f"{output}\n", "val_loss", length=length) == list(enumerate(values, 1))


def test_transformers_may_evaluate_before_training_and_again_after_it():
    form = "{{'eval_loss': '{v}', 'eval_runtime': '0.04', 'epoch': '{z}'}}"
    output = epochs(form, [9, 0.9, 0.5, 0.7]) + "  epoch     = 3.0\n  eval_loss = 0.7004\n"
    assert curve(output, "eval_loss", length=TrainingLength(3, "--num_train_epochs")) == THREE
    assert curve(output, "eval_loss") == THREE


def keras(bar, redraw):
    return "".join(
        f"Epoch {epoch}/2\n"
        + "".join(f"{redraw}{bar.format(n)} - loss: 0.{n}000" for n in (1, 5, 9))
        + f"{redraw}{bar.format(9)} - loss: {loss} - val_loss: 1.0000e-04\n"
        for epoch, loss in ((1, 0.7), (2, 0.6))
    )


@pytest.mark.parametrize("step_metric", [None, "epoch"])
@pytest.mark.parametrize("redraw", ["\b" * 70 + "\r", "\b" * 200])
@pytest.mark.parametrize(
    "bar",
    [
        "\x1b[1m{}/9\x1b[0m \x1b[32m━━━\x1b[0m\x1b[37m━\x1b[0m \x1b[1m0s\x1b[0m 4ms/step",
        "{}/9 [==>...] - ETA: 0s",
    ],
)
def test_keras_gives_one_step_an_epoch(bar, redraw, step_metric):
    assert curve(keras(bar, redraw), "loss", step_metric) == [(1, 0.7), (2, 0.6)]


def test_hugging_face_counts_in_fractions_of_an_epoch():
    output = (
        "{'loss': '0.9', 'epoch': '0.25'}\n{'eval_loss': '0.4', 'epoch': '0.5'}\n"
        "{'eval_loss': 0.3, 'epoch': 1.0}\n{'train_runtime': '12.5', 'epoch': '1'}\n"
    )
    assert repr(steps(output, "eval_loss", "epoch")) == repr(
        [
            (0.5, {"loss": 0.9, "eval_loss": 0.4, "epoch": 0.5}),
            (1, {"eval_loss": 0.3, "epoch": 1.0}),
            (1, {"train_runtime": 12.5, "epoch": 1}),
        ]
    )


def test_steps_go_on_from_the_start_and_take_earlier_metrics_along():
    assert steps("a=1\na=2\nloss=3\nhello\nloss=4\nb=5", "loss", start=9) == [
        (10, {"a": 2, "loss": 3}),
        (11, {"loss": 4}),
        (11, {"b": 5}),
    ]
    assert steps("los=1", "loss") == [(0, {"los": 1})]


def test_the_counter_may_be_missing_or_broken():
    found = steps("loss=1\nn=5\nloss=2\nn=nan loss=3\nn=6", "loss", "n", start=4)
    assert [step for step, _ in found] == [4, 5, 5, 5]


def test_with_no_objective_every_line_with_metrics_is_a_step():
    assert steps("a=1\nhello\nb=2", None) == [(1, {"a": 1}), (2, {"b": 2})]


def test_names_are_capped_but_what_matters_is_kept():
    flood = "".join(f"setting{number}=1\n" for number in range(1000))
    wide = " ".join(f"class{number}=1" for number in range(1000))
    [(step, metrics)] = steps(f"{flood}acc=1 {wide} loss=2 n=3", "loss", "n")
    assert (step, len(metrics)) == (3, MAX_NAMES + 2)
    assert {"acc", "loss", "n"} <= set(metrics)


@pytest.mark.parametrize("name", ["steps=", "iters ", "train_step=", "n_iter: ", "tokens seen: "])
def test_an_evaluation_after_no_work_is_no_step_whatever_counts_the_work(name):
    assert curve(f"{name}0 | loss=9\n" + epochs(name + "{s} | loss={v}"), "loss") == THREE
    assert curve(epochs(name + "50 | loss={v}"), "loss") == THREE


@pytest.mark.parametrize("number", ["<0.001", "~0.5", "1.2\u00d710\u207b\u00b3"])
def test_a_bound_or_a_raised_exponent_is_neither_skipped_nor_read_in_part(number):
    with pytest.raises(OutputError, match="not one plain number"):
        curve(f"epoch 1: loss=0.9\nepoch 2: loss={number}\n", "loss")


def shown(found):
    return " ".join(f"{step}:{value}" for step, value in found)


@pytest.mark.parametrize("blank", ["null", "None", "NA", "N/A", "<NA>", '"n/a"', "nil"])
@pytest.mark.parametrize("series", [*SERIES[:8], SERIES[11], "epoch {e} fit={v} loss={v}"])
def test_a_blank_after_a_number_is_nan(series, blank):
    assert shown(curve(epochs(series, [0.9, 0.5, blank]), "loss")) == "1:0.9 2:0.5 3:nan"
    assert shown(curve(epochs(series, [0.9, blank]), "loss")) == "1:0.9 2:nan"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 0.9, 0.5, None, 0.7], "1:0.9 2:0.5 3:nan 4:0.7"),
        ([0.9, None, None, 0.5, None, None], "1:0.9 2:0.5"),
        ([None, None, 0.9, None], "1:0.9"),
        ([None, 0.9, None, 0.5, None, None], "1:0.9 2:0.5 3:nan"),
        ([None, None], ""),
        ([0.9, 0.5, "nonempty"], "1:0.9 2:0.5"),
    ],
)
@pytest.mark.parametrize("metrics", [None, {"loss": r"loss=(\S+)"}, {"loss": r"loss=([\d.]+)"}])
def test_a_blank_is_no_evaluation_where_none_is_due(values, expected, metrics):
    assert shown(curve(epochs("epoch {e}: loss={v}", values), "loss", metrics=metrics)) == expected


def test_a_blank_on_another_kind_of_line_is_passed_over():
    assert curve(epochs("epoch {e}: loss={v}") + "Options: loss=None\n", "loss") == THREE


def counted(form, counts, total):
    return "".join(f"{form.format(n, total)} loss={n}.5\n" for n in counts)


OUT_OF = ["[{}/{}]", "{}/{}", "epoch {}/{}"]


@pytest.mark.parametrize("form", OUT_OF)
def test_a_zero_before_sparse_evaluations_is_no_step(form):
    output = counted(form, range(0, 301, 100), 300)
    assert shown(curve(output, "loss")) == "1:100.5 2:200.5 3:300.5"
    assert (
        shown(curve(output, "loss", length=TrainingLength(300))) == "100:100.5 200:200.5 300:300.5"
    )


@pytest.mark.parametrize("flag", [None, "--epochs"])
@pytest.mark.parametrize("form", OUT_OF)
def test_a_count_from_zero_ends_at_max_steps_with_its_last_value(form, flag):
    for counts, total, last in ((range(4), 3, 3.5), (range(3), 3, 2.5), (range(3), 2, 2.5)):
        found = reports(counted(form, counts, total), "loss", length=TrainingLength(3, flag))
        assert not any(report.is_past_end for report in found)
        assert (found[-1].step, found[-1].metrics["loss"]) == (3, last)
        assert [report.step for report in found[:3]] == [1, 2, 3]


@pytest.mark.parametrize(("total", "sizes"), [(3, [2, 1]), (2, [1, 1, 1])])
def test_a_zero_that_may_be_untrained_comes_only_with_the_next_evaluation(total, sizes):
    rules = AttemptSettings("", "loss", False, False, 3)
    readings = MetricReader(Command("train"), {}, rules, ScriptPosition(), TrainingLength(3))
    output = counted(OUT_OF[2], range(3), total).encode()
    assert [len(together) for together in readings.from_output(1, output)] == sizes
