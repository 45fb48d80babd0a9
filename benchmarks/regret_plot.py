"""Regret over the budget, on a clear ground and in tones that suit light and dark pages."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from seeded_runs import Estimate

INK = "#7d8590"
LINES = {
    "auto": {"color": "#2f81f7", "linewidth": 2.4, "zorder": 3},
    "cqr": {"color": "#e0691d", "linestyle": "--"},
    "optuna": {"color": "#1fa37a", "linestyle": "-."},
    "asha": {"color": "#b86fd6"},
    "random": {"color": INK, "linestyle": ":"},
}
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.titlesize": 10,
    "grid.alpha": 0.2,
    "svg.fonttype": "none",
    "svg.hashsalt": "regret",
}


def draw(
    file: Path,
    shares: np.ndarray,
    panels: Mapping[str, Mapping[str, Estimate]],
    labels: Mapping[str, str],
) -> None:
    """Draws the methods that `labels` names, each in a band of one standard error."""
    kept = slice(9, None, 10)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 3.9), layout="constrained")
        for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for name, label in labels.items():
                x, mean, error = shares[kept], curves[name].mean[kept], curves[name].error[kept]
                line = LINES[name.split("-")[0]]
                axes.plot(x, mean, label=label, **line)
                axes.fill_between(x, mean - error, mean + error, fc=line["color"], alpha=0.14)
            top = min(1, 2.5 * max(curves[name].mean[-1] for name in labels))
            axes.set(title=title, xlim=(0, 1), ylim=(0, top), xticks=[0, 0.25, 0.5, 0.75, 1])
            axes.set(xlabel="Budget used", ylabel="Regret (lower is better)")
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.grid()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(file, transparent=True, dpi=130, metadata={"Date": None})
