"""The figures of a sweep, with the values that make a plot unreadable."""

import math
import sys

import pytest

import tunery as tn

METRIC = r"$\cost^$"


def curve(config):
    lr = config["lr"]
    final = math.nan if lr > 0.5 else 1e12 if lr > 0.1 else 1 + lr
    for step in (1, 2):
        yield 1, {METRIC: final + 2 - step, "speed": lr}


@pytest.fixture(scope="module")
def sweep():
    space = {"lr": tn.Float(1e-5, 1, log=True), "$_kind_$": ["$a^$", None, 3], "fixed": 1}
    options = {"minimize": METRIC, "maximize": "speed", "scheduler": "fifo", "search": "sobol"}
    return tn.simulate(curve, space, trials=32, seed=0, **options)


def drawn(axes):
    return {each.get_label(): len(each.get_offsets()) for each in axes.collections}


def test_diverged_trials_are_shown_without_flattening_the_rest(sweep):
    first, second = (figure := sweep.plot_history()).axes
    lrs = [trial.config["lr"] for trial in sweep.trials]
    assert drawn(first)["failed or NaN"] == sum(lr > 0.5 for lr in lrs) > 0
    assert drawn(first)["off the scale"] == sum(0.1 < lr <= 0.5 for lr in lrs) > 0
    assert sum(drawn(first).values()) == sum(drawn(second).values()) == 32
    assert first.get_ylim()[0] < sweep.best.score < first.get_ylim()[1] < 2
    assert first.lines[0].get_ydata()[-1] == sweep.best.score
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_parameters_have_their_own_scales(sweep):
    figure = sweep.plot_parameters()
    assert [axes.get_xscale() for axes in figure.axes] == ["log", "linear"] * 2
    assert len(figure.axes[1].get_xticklabels()) == 3
    assert figure._repr_png_()
    with pytest.raises(tn.TuneryError, match="Did you mean 'fixed'"):
        sweep.plot_parameters(["fixd"])


def test_curves_and_importance(sweep):
    (line,) = sweep.plot_curves("speed", trials=[3]).axes[0].lines
    assert line.get_xydata().tolist() == [[step, sweep.trials[2].config["lr"]] for step in (1, 2)]
    assert sweep.plot_curves().axes[0].lines[0].get_label() == f"trial {sweep.best.id}"
    bars = sweep.plot_importance().axes[0].patches
    assert [bar.get_width() / 100 for bar in bars] == pytest.approx([*sweep.importance().values()])
    with pytest.raises(tn.TuneryError, match="no trial 99"):
        sweep.plot_curves(trials=[99])


def test_a_missing_library_names_the_extra(sweep, monkeypatch):
    monkeypatch.delitem(sys.modules, "tunery.results.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(tn.TuneryError, match=r"tunery\[plots\]"):
        sweep.plot_history()
