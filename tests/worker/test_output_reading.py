import json
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.worker.commands.lines import MAX_LINE, LineSplitter
from tunery.worker.commands.metrics import MetricParser
from tunery.worker.commands.steps import MAX_NAMES, StepCounter


def lines(*chunks):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.finish()


def steps(output, objective, step_metric=None, start=0):
    parser = MetricParser(wanted=[name for name in (objective, step_metric) if name])
    counter = StepCounter(objective, step_metric, start)
    found = [counter.add(parser.parse(line)) for line in lines(output.encode())]
    return [step for step in [*found, counter.finish()] if step]


def curve(output, objective, step_metric=None):
    found = steps(output, objective, step_metric)
    return [(step, metrics[objective]) for step, metrics in found if objective in metrics]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (b"", []),
        (b"\xef\xbb\xbfa\r\n\nb", ["a", "", "b"]),
        (b"caf\xc3\xa9 \xff \xc3", ["café \ufffd \ufffd"]),
        (b"\x1b[1;32ma\x1b(B\x1b[0m\x1b]0;title\x07\tb\x00\n", ["a\tb"]),
        (b"first redraw\rlast\r\r\n", ["last"]),
        (b"a\x1b[2K\x1b[1Gb\r", ["b"]),
        (b"loss=0.9\b\b\b0.1\b\b\n", ["loss=0.1"]),
        (b"a\b\b\bb\n", ["b"]),
        (b"outer\n\rinner 1\x1b[A\n\rinner 2\x1b[A\rinner 3\n", ["outer", "inner 3"]),
    ],
)
def test_lines_are_what_a_terminal_would_show(output, expected):
    assert lines(output) == expected


@given(st.lists(st.sampled_from(["\ufeff", "é", "━", "a", "\r", "\n", "\b", "\x1b[0m", "\x1b[A"])))
def test_lines_do_not_depend_on_chunks(pieces):
    output = "".join(pieces).encode()
    assert lines(*(bytes([byte]) for byte in output)) == lines(output)


def test_an_endless_line_keeps_its_end_in_bounded_memory():
    splitter = LineSplitter()
    tracemalloc.start()
    try:
        for _ in range(300):
            assert splitter.feed(b"." * 65536) == []
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * MAX_LINE
    assert splitter.feed(b" loss=0.3\nnext\n") == [" loss=0.3", "next"]


def test_cutting_a_line_makes_no_new_name():
    assert "loss" not in lines(b"val_" + b"loss=1".ljust(MAX_LINE))[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "a=1, b: 2.5; c = -.5 | d:1e-5\te=+3E2",
            {"a": 1, "b": 2.5, "c": -0.5, "d": 1e-5, "e": 300.0},
        ),
        ("val/loss=1,train.acc=2 val-loss=3", {"val/loss": 1, "train.acc": 2, "val-loss": 3}),
        ("mAP@50: 0.6 mAP@0.5:0.95: 0.4", {"mAP@50": 0.6, "mAP@0.5:0.95": 0.4}),
        ("a=nan b=-inf c=Infinity d=info", {"a": math.nan, "b": -math.inf, "c": math.inf}),
        ("(acc: 93.2%) and loss: 0.3.", {"acc": 93.2, "loss": 0.3}),
        ("a=tensor(0.3, device='cuda:0') b=np.float64(2.)", {"a": 0.3, "b": 2.0}),
        ("a=tensor([0.3]) b=tensor([0.3, 0.4]) c=[1, 2]", {"a": 0.3}),
        ("2025-01-02 12:30:01,123 INFO:root:loss=0.3", {"loss": 0.3}),
        ("[train.py:12] Training...loss=0.3 epoch:2", {"loss": 0.3, "epoch": 2}),
        ("[3]\tvalidation_0-rmse:0.12", {"validation_0-rmse": 0.12}),
        ("[3]\ttrain's l2: 0.1\tvalid_1's l2: 0.2", {"train's l2": 0.1, "valid_1's l2": 0.2}),
        ("Training: 100%|██| 9/9 [00:01<00:00, 9.0it/s, loss=0.3]", {"loss": 0.3}),
        ("loss: 0.3: 100%|██| 9/9 [00:01<00:00, 9.0it/s]", {"loss": 0.3}),
        (" 50%|█ | 4/8 [00:01<00:01, 4it/s, loss=0.9]loss=0.3", {"loss": 0.3}),
        ('{"loss": NaN, "n": 2, "ok": true, "x": null}', {"loss": math.nan, "n": 2}),
        ("n=1 INFO {'a': '0.3', 'b': np.float32(2.0)} c=3", {"n": 1, "c": 3, "a": 0.3, "b": 2.0}),
        ("{'a': tensor(0.3, grad_fn=<F>), 'b': <X at 0x1>, 'c': 1}", {"a": 0.3, "c": 1}),
        ('{"val": {"loss": 1, "top": {"5": 2}}, "n": 3}', {"val.loss": 1, "val.top.5": 2, "n": 3}),
        (r'{"note": "loss=1 \" }", "past": [{"loss": 2}], "\u00e9\/x": 3}', {"é/x": 3}),
        ('    "eval_loss": 0.3,', {"eval_loss": 0.3}),
        ("n=" + "9" * 5000, {"n": math.inf}),
    ],
    ids=lambda case: str(case)[:40],
)
def test_standard_forms(line, expected):
    assert repr(MetricParser().parse(line)) == repr(expected)


@pytest.mark.parametrize(
    "line",
    [
        *("time: 12:30:01", "2025-01-02T12:30:01Z", "date: 2025-01-02", "version: 1.2.3"),
        *("see http://localhost:8080/?loss=3&a=1", "on localhost:8080", "time: 5ms", "loss=0,5"),
        *("loss: 93/100", "loss 3 times", "loss == 3", "run --loss=3", "loss='1.2.3'"),
        *("saved epoch=3-loss=0.30.ckpt", "in runs/loss=1/log", "4ms/epoch 3", "epoch 12s"),
        " 3/10 ━━━━ 1s 4ms/step - loss: 0.9",
    ],
)
def test_what_only_looks_like_a_metric(line):
    assert MetricParser(wanted=["loss", "time", "epoch"]).parse(line) == {}


@pytest.mark.parametrize(
    ("wanted", "line", "expected"),
    [
        ("loss", "val_loss=1 val/loss=2", {"val_loss": 1, "val/loss": 2}),
        ("loss", "train loss: 0.5 val loss: 0.3", {"train loss": 0.5, "val loss": 0.3}),
        ("loss", "Test   loss: 0.3", {"Test loss": 0.3}),
        ("loss", "loss: 0.5, best loss: 0.3", {"loss": 0.5, "best loss": 0.3}),
        ("loss", "INFO final loss: 0.3", {"loss": 0.3}),
        ("loss", "data=test loss:3", {"loss": 3}),
        ("loss", "G loss: 0.5 D loss: 0.3", {"loss#1": 0.5, "loss#2": 0.3}),
        ("D loss", "G loss: 0.5 D loss: 0.3", {"loss": 0.5, "D loss": 0.3}),
        ("val loss", "val loss: 3 best val loss: 2", {"val loss": 3, "best val loss": 2}),
        ("top 1 [%]", "top 1 [%] = 93", {"top 1 [%]": 93}),
        ("epoch", "epoch: 3/10", {"epoch": 3}),
        ("epoch", "Epoch 3/10", {"epoch": 3}),
        ("epoch", "Epoch [3/10], loss: 0.3", {"epoch": 3, "loss": 0.3}),
        ("epoch", "Train Epoch: 3 loss=0.3", {"epoch": 3, "loss": 0.3}),
        ("epoch", "Epoch 3 {'epoch': 2.5}", {"epoch": 2.5}),
        ("epoch", "best epoch: 3", {"best epoch": 3}),
        ("loss", "epoch: 3/10", {}),
    ],
)
def test_wanted_names(wanted, line, expected):
    assert MetricParser(wanted=[wanted]).parse(line) == expected


def test_a_pattern_replaces_the_standard_forms_for_its_name():
    parser = MetricParser({"loss": r"loss is (\S+)?", "time": r"time: (\d+)ms"})
    assert parser.parse("loss=9 acc=1") == {"acc": 1}
    assert parser.parse("loss=9, loss is 0.3, time: 5ms") == {"loss": 0.3, "time": 5}
    assert parser.parse("loss is unknown") == parser.parse("loss is ") == {}


@given(
    st.dictionaries(
        st.sampled_from(["loss", "val_loss", "val/loss", "top-1", "f1", "e", "précision"]),
        st.floats(allow_nan=False) | st.integers(-(10**15), 10**15),
    )
)
def test_printed_metrics_are_read_back(metrics):
    pairs = [
        between.join(f"{name}{separator}{value}" for name, value in metrics.items())
        for between in (" ", ",", " - ")
        for separator in ("=", ": ")
    ]
    for line in (json.dumps(metrics), str(metrics), *pairs):
        assert MetricParser(wanted=["loss"]).parse(line) == metrics


@pytest.mark.parametrize(
    "unit",
    ["a", "a.", "1", " ", "val ", "a=", '{"a":', "{'a':[", '\\"', "epoch ", "%| 1/2 [", "a@1"],
)
def test_long_and_deep_lines(unit):
    metrics = MetricParser(wanted=["loss", "epoch"]).parse("loss=1 | " + unit * 50_000)
    assert metrics == {"loss": 1}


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


def test_lightning_gives_one_step_an_epoch():
    bar = "\rEpoch {}: 100%|██| 9/9 [00:01<00:00, 9it/s, v_num=0{}]"
    validation = "\n\rValidation DataLoader 0:  50%|█ | 1/2 [00:00<00:00]\x1b[A\n\r   \x1b[A"
    first, second = ", val_loss=0.7", ", val_loss=0.6"
    output = (
        f"{bar.format(0, '')}{validation}{bar.format(0, first)}"
        f"{bar.format(1, first)}{validation}{bar.format(1, second)}"
        f"`Trainer.fit` stopped: `max_epochs=2` reached.\n{bar.format(1, second)}\n"
    )
    assert curve(output, "val_loss") == [(1, 0.7), (2, 0.6)]


def test_hugging_face_counts_in_fractions_of_an_epoch():
    output = (
        "{'loss': '0.9', 'epoch': '0.25'}\n{'eval_loss': '0.4', 'epoch': '0.5'}\n"
        "{'eval_loss': 0.3, 'epoch': 1.0}\n{'train_runtime': '12.5', 'epoch': '1'}\n"
    )
    assert repr(steps(output, "eval_loss", "epoch")) == repr(
        [
            (0.5, {"loss": 0.9, "epoch": 0.5, "eval_loss": 0.4}),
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
