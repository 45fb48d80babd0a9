"""How a program's output is split into lines, and how metrics are parsed from a line."""

import json
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.worker.commands.lines import MAX_LINE, LineSplitter
from tunery.worker.commands.metric_parser import MetricParser


def lines(*chunks):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.finish()


def parse(line, *wanted):
    return MetricParser(wanted=wanted).parse(line).metrics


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
    assert repr(parse(line)) == repr(expected)


@pytest.mark.parametrize(
    "line",
    [
        *("time: 12:30:01", "2025-01-02T12:30:01Z", "date: 2025-01-02", "version: 1.2.3"),
        *("see http://localhost:8080/?loss=3&a=1", "on localhost:8080", "time: 5ms", "loss=0,5"),
        *("loss 3 times", "loss == 3", "run --loss=3", "loss='1.2.3'"),
        *("saved epoch=3-loss=0.30.ckpt", "in runs/loss=1/log", "4ms/epoch 3", "epoch 12s"),
        " 3/10 ━━━━ 1s 4ms/step - loss: 0.9",
    ],
)
def test_what_only_looks_like_a_metric(line):
    assert parse(line, "loss", "time", "epoch") == {}


@pytest.mark.parametrize(
    ("wanted", "line", "expected"),
    [
        ("loss", "val_loss=1 val/loss=2", {"val_loss": 1, "val/loss": 2}),
        ("loss", "train loss: 0.5 val loss: 0.3", {"train loss": 0.5, "val loss": 0.3}),
        ("loss", "Test   loss: 0.3", {"Test loss": 0.3}),
        ("loss", "loss: 0.5, best loss: 0.3", {"loss": 0.5, "best loss": 0.3}),
        ("loss", "INFO final loss: 0.3", {"loss": 0.3, "final loss": 0.3}),
        ("loss", "Epoch 3 done loss=0.3", {"loss": 0.3}),
        ("loss", "Top-5 loss: 0.3", {"Top-5 loss": 0.3}),
        ("loss", "data=test loss:3", {"loss": 3}),
        ("loss", "G loss: 0.5 D loss: 0.3", {"G loss": 0.5, "D loss": 0.3}),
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
    assert parse(line, wanted) == expected


def test_a_pattern_replaces_the_standard_forms_for_its_name():
    parser = MetricParser({"loss": r"loss is (\S+)?", "time": r"time: (\d+)ms"})
    assert parser.parse("loss=9 acc=1").metrics == {"acc": 1}
    assert parser.parse("loss=9, loss is 0.3, time: 5ms").metrics == {"loss": 0.3, "time": 5}
    assert parser.parse("loss is unknown").metrics == parser.parse("loss is ").metrics == {}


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
        assert parse(line, "loss") == metrics


@pytest.mark.parametrize(
    "unit",
    ["a", "a.", "1", " ", "val ", "a=", '{"a":', "{'a':[", '\\"', "epoch ", "%| 1/2 [", "a@1"],
)
def test_long_and_deep_lines(unit):
    metrics = parse("loss=1 | " + unit * 50_000, "loss", "epoch")
    assert metrics == {"loss": 1}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[("1,234.5", 1234.5), ("1,234,567", 1234567), ("1_000", 1000), ("1\u202f234.5", 1234.5)],
        *[("\u22120.5", -0.5), ("1.5D-03", 0.0015), ("1.5 x 10^-3", 0.0015), ("$12.50", 12.5)],
        *[("30 / 100", 0.3), ("9800/10000 (98%)", 0.98), ("3 out of 4", 0.75)],
        *[("0.93 (93.0%)", 0.93), ("0.3 ± 0.01", 0.3), ("0.3 +/- 0.01", 0.3), ("0.3 (7)", 0.3)],
        *[("[15.]", 15), ("[[0.3]]", 0.3), ("(0.3)", 0.3), ("Array(0.3, dtype=float32)", 0.3)],
        *[("array([0.3], dtype=float32)", 0.3), ("Decimal('0.3')", 0.3), ("tensor(-1e-3)", -0.001)],
        *[("<tf.Tensor: shape=(), dtype=float32, numpy=0.3>", 0.3), ("np.int64(3)", 3)],
        *[("-nan(ind)", math.nan), ("1.#INF", math.inf), ("tensor(nan)", math.nan)],
        *[("0.5 | 200/300", 0.5), ("12 [3/4]", 12), ("5 Batch: 3", 5)],
    ],
)
def test_numbers_are_read_whole(text, number):
    assert parse(f"loss: {text}", "loss")["loss"] == pytest.approx(number, nan_ok=True)


@pytest.mark.parametrize(
    "text",
    [
        *("1,234", "0,5", "1 234", "1.2k", "1.2 M", "5ms", "12:30", "0x1p-2", "1.5 e-3"),
        *("5.000 ( 0.300)", "0.5/0.3", "120/100", "0.5 -> 0.3", "0.5 | loss: 0.3"),
    ],
)
def test_what_is_not_one_number_is_never_read_in_part(text):
    row = MetricParser(wanted=["loss"]).parse(f"loss: {text}")
    assert "loss" not in row.metrics
    assert "loss" in row.unreadable


@pytest.mark.parametrize("group", [r"([\d.]+)", r"(\d+\.\d+)", r"(\S+)"])
@pytest.mark.parametrize("number", ["0.25", "1.5e-05", "-0.5", "nan", "inf"])
def test_a_narrow_pattern_still_gives_the_whole_number(group, number):
    row = MetricParser({"loss": f"loss is {group}"}).parse(f"3: loss is {number} now")
    assert repr(row.metrics["loss"]) == repr(float(number))
