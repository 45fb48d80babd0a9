"""Draws a sweep's results as matplotlib figures, for the `plot_` methods of `Sweep`.

The figures are made without pyplot. So they need no display, and a notebook shows each only once.
"""

import io
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import replace

from tunery.analysis.history import history_of
from tunery.analysis.outcomes import best_trial, best_trials
from tunery.display.text import clipped, printable, short_value
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import InputError, UnknownTrialError, not_installed, unknown
from tunery.model.spec import Objective
from tunery.model.trials import TrialState, as_score
from tunery.model.units import counted
from tunery.model.values import Json, config_key, flatten
from tunery.results.trial import SweepSource

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, LogLocator, MaxNLocator
except ImportError:
    raise not_installed("matplotlib", "plots") from None

_MOST_CURVES = 60
_COLOURED_CURVES = 5
_MOST_NAMED = 10
_MOST_TICKS = 20
_PANELS_IN_A_ROW = 3
_RERUNS = {"confirm": "confirming", "longer": "longer"}
_BLUE, _GREY, _RED = "#1f77b4", "#a6a6a6", "#d62728"


class _Figure(Figure):
    """A figure that a notebook can show, even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _PlainLogFormatter(LogFormatter):
    """Labels the same ticks of a log scale as matplotlib does, but as 0.3 and not as 3e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def plot_history(source: SweepSource) -> Figure:
    """Plot each trial's score and the best so far, with one panel for each objective."""
    with source.reading() as sweep_state:
        objectives, (trials, best) = _objectives_of(sweep_state), _copies(sweep_state)
        mode = sweep_state.spec.score
    figure = _Figure(figsize=(8, 1 + 3 * len(objectives)), layout="constrained")
    panels = figure.subplots(len(objectives), sharex=True, squeeze=False)[:, 0]
    for index, (axes, objective) in enumerate(zip(panels, objectives, strict=True)):
        _scatter(axes, [(trial.id, trial) for trial in trials], index, objective, best)
        searched = (t for t in trials if t.status != "failed" and t.origin != "confirm")
        scored = [trial for trial in searched if trial.scores[index] is not None]
        # An early value may be luck, so it doesn't count once a trial has completed.
        full = [t for t in scored if t.status == "completed" or mode == "best"] or scored
        if least := list(accumulate((objective.loss(t.scores[index]) for t in full), min)):
            ids, scores = [t.id for t in full], list(map(objective.score, least))
            ids, scores = [*ids, trials[-1].id], [*scores, scores[-1]]
            axes.step(
                ids, scores, where="post", color="black", lw=1.2, zorder=3.5, label="best so far"
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels[-1].set_xlabel("trial")
    return _with_legend(figure)


def plot_curves(source: SweepSource, metric: str | None, ids: Sequence[int] | None) -> Figure:
    """Plot a metric against the step. The best trials have colours, and the rest are grey."""
    with source.reading() as sweep_state:
        spec, everyone = sweep_state.spec, sweep_state.trials
        known = dict.fromkeys(name for trial in everyone for name in trial.metrics)
        metric = _objectives_of(sweep_state)[0].metric if metric is None else metric
        objective = next((each for each in spec.objectives if each.metric == metric), None)
        if metric not in known and objective is None:
            raise InputError(unknown("metric", str(metric), known))
        if ids is None:
            named = [trial.id for trial in best_trials(everyone, spec, _COLOURED_CURVES)]
            others = [t.id for t in everyone if metric in t.metrics and t.id not in named]
            ids = named + others[:: math.ceil(len(others) / _MOST_CURVES) or 1]
        else:
            named = list(ids := list(ids))[:_MOST_NAMED]
        for each in ids:
            if each not in range(1, len(everyone) + 1):
                raise UnknownTrialError.among(each, len(everyone))
        trials, count = [replace(sweep_state.trial(each)) for each in ids], len(everyone)
    figure = _Figure(figsize=(8, 4.5), layout="constrained")
    axes, values, wanted = figure.subplots(), [], []
    for trial in trials:
        history = history_of(trial, source.reports(trial.id))
        entries = [entry for entry in history if metric in entry["metrics"]]
        curve = [_finite(entry["metrics"][metric]) for entry in entries]
        style: dict[str, Any] = {"color": _GREY, "lw": 0.7, "alpha": 0.7, "zorder": 1}
        if trial.id in named:
            style = {"lw": 1.8, "label": f"trial {trial.id}", "zorder": 3 - trial.id / (count + 1)}
            style["zorder"] += trial.id == named[0]
            wanted += curve[-1:]
        steps = [entry["step"] for entry in entries]
        axes.plot(steps, curve, marker="o", markersize=3, markevery=[-1] if curve else [], **style)
        values += curve[:: math.ceil(len(curve) / 200) or 1] + curve[-1:]
    _fit_scale(axes, values, objective, wanted)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="step", ylabel=_label(metric))
    axes.set_title(f"{len(trials):,} of {counted(count, 'trial')}", loc="right", fontsize="small")
    return _with_legend(figure)


def plot_importance(source: SweepSource) -> Figure:
    """Plot each parameter's share of the effect on the first objective."""
    from tunery.analysis.importance import importance_of

    with source.reading() as sweep_state:
        metric = _objectives_of(sweep_state)[0].metric
        shares = importance_of(sweep_state.trials, sweep_state.spec)
    figure = _Figure(figsize=(7, 1.2 + 0.35 * max(len(shares), 2)), layout="constrained")
    axes = figure.subplots()
    if not shares:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "Too few trials have different scores.", ha="center")
        return figure
    bars = axes.barh(range(len(shares)), [100 * share for share in shares.values()], color=_BLUE)
    axes.bar_label(bars, fmt="%.0f%%", padding=3)
    axes.set_yticks(range(len(shares)), list(map(_label, shares)))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(f"share of the effect on {_label(metric)} (%)")
    return figure


def plot_parameters(source: SweepSource, names: Sequence[str] | None) -> Figure:
    """Plot the score against each parameter that varies, for each objective."""
    with source.reading() as sweep_state:
        objectives, (trials, best) = _objectives_of(sweep_state), _copies(sweep_state)
        paths, space = {".".join(path): path for path in sweep_state.paths}, sweep_state.spec.space
    configs = [flatten(trial.config, paths.values()) for trial in trials]
    if names is None:
        varying = [n for n in paths if len({config_key(c[n]) for c in configs if n in c}) > 1]
        names = varying or list(paths)
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError("there is no parameter to plot. Name at least one.")
    for name in names:
        if name not in paths:
            raise InputError(unknown("parameter", str(name), paths))
    columns = min(len(names), _PANELS_IN_A_ROW)
    rows = math.ceil(len(names) / columns)
    size = (max(6.5, 3.6 * columns), 0.5 + 3 * rows * len(objectives))
    figure = _Figure(figsize=size, layout="constrained")
    for index, objective in enumerate(objectives):
        for place, name in enumerate(names):
            at = index * rows * columns + place + 1
            axes = figure.add_subplot(rows * len(objectives), columns, at)
            active = [(c[name], t) for c, t in zip(configs, trials, strict=True) if name in c]
            places = _place_values(axes, [value for value, _ in active], space, paths[name])
            points = [(x, trial) for x, (_, trial) in zip(places, active, strict=True)]
            _scatter(axes, points, index, objective, best)
            axes.set_xlabel(_label(name))
    return _with_legend(figure)


def _objectives_of(sweep_state: SweepState) -> tuple[Objective, ...]:
    if not sweep_state.spec.objectives:
        raise InputError(
            "this sweep has no score to plot, since it sets neither `minimize` nor `maximize`. "
            "To see a metric, give its name to plot_curves."
        )
    return sweep_state.spec.objectives


def _copies(sweep_state: SweepState) -> tuple[list[TrialState], int | None]:
    """Return the trials that have run and the best one's id, so that drawing holds no lock."""
    best = best_trial(sweep_state.trials, sweep_state.spec)
    return [replace(t) for t in sweep_state.trials if t.attempts], best.id if best else None


def _place_values(
    axes: Axes, values: list[Json], space: dict[str, Json], path: tuple[str, ...]
) -> list[float]:
    """Set up the x axis for a parameter, and return the place of each of its values."""
    entry: Json = {"group": space}
    for part in path:
        entry = entry.get("group", {}).get(part) if isinstance(entry, dict) else None
    is_range = isinstance(entry, dict) and bool(entry.keys() & {"float", "int", "normal"})
    distinct = {config_key(value): value for value in values}
    are_numbers = bool(values) and all(type(value) in (int, float) for value in values)
    if are_numbers and (is_range or len(distinct) > _MOST_TICKS):
        if is_range and entry.get("log") and min(values) > 0:
            _use_log_scale(axes, "x")
        elif all(type(value) is int for value in values):
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        return list(map(float, values))
    choices = sorted(distinct.values(), key=None if are_numbers else short_value)
    places = {config_key(value): place for place, value in enumerate(choices)}
    stride = math.ceil(len(choices) / _MOST_TICKS) or 1
    labels = [_label(short_value(value, 20)) for value in choices[::stride]]
    is_crowded = len(labels) * (2 + max(map(len, labels), default=0)) > 36
    tilt: dict[str, Any] = {"rotation": 30, "ha": "right", "size": "small"} if is_crowded else {}
    axes.set_xticks(range(0, len(choices), stride), labels, **tilt)
    axes.set_xlim(-0.5, max(len(choices), 1) - 0.5)
    # Without this spread, the trials of one choice would hide each other.
    spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(values))
    return [places[config_key(value)] + by for value, by in zip(values, spread, strict=True)]


def _scatter(
    axes: Axes,
    points: Sequence[tuple[float, TrialState]],
    index: int,
    objective: Objective,
    best: int | None,
) -> None:
    """Draw each trial's score at its x. Those that are off the scale go on the worse edge."""
    scores = [_finite(trial.scores[index]) for _, trial in points]
    wanted = [y for y, (_, trial) in zip(scores, points, strict=True) if trial.id == best]
    low, high = _fit_scale(axes, scores, objective, wanted)
    size = max(3.0, min(24.0, 600 / math.sqrt(len(points) + 1)))
    edge = float(objective.goal == "minimize")
    on_edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    styles: dict[str, dict[str, Any]] = {
        "unfinished": {"color": _GREY, "s": size, "lw": 0},
        "completed": {"color": _BLUE, "s": size, "lw": 0},
        "confirming": {"color": "#2ca02c", "s": size, "lw": 0, "marker": "s"},
        "longer": {"color": "#9467bd", "s": size, "lw": 0, "marker": "D"},
        "off the scale": {"color": "#ff7f0e", "s": size, "marker": "^" if edge else "v", **on_edge},
        "failed or NaN": {"color": _RED, "s": size, "marker": "x", "lw": 1, **on_edge},
        f"best (trial {best})": {
            "color": "gold",
            "s": 170,
            "marker": "*",
            "ec": "black",
            "zorder": 4,
        },
    }
    on_top: dict[str, Any] = {"zorder": 3}
    groups: dict[str, list[tuple[float, float]]] = {label: [] for label in styles}
    for (x, trial), y in zip(points, scores, strict=True):
        if trial.id == best and y == y:
            groups[f"best (trial {best})"].append((x, y))
        elif trial.status == "failed" or (y != y and objective.metric in trial.metrics):
            groups["failed or NaN"].append((x, edge))
        elif low <= y <= high:
            kind = _RERUNS.get(trial.origin, "completed")
            groups[kind if trial.status == "completed" else "unfinished"].append((x, y))
        elif y == y:
            groups["off the scale"].append((x, edge))
    for label, group in groups.items():
        if group:
            xs, ys = zip(*group, strict=True)
            axes.scatter(xs, ys, label=label, **(on_top | styles[label]))
    # The points on the edge are not in data coordinates, so matplotlib would not make room.
    axes.update_datalim([(x, 1) for x, _ in points], updatey=False)
    axes.autoscale_view(scaley=False)
    axes.set_ylabel(_label(objective.metric))


def _fit_scale(
    axes: Axes, values: Sequence[float], objective: Objective | None, wanted: Sequence[float]
) -> tuple[float, float]:
    """Fit the y axis to the values, without the far outliers on the worse side. Return its ends.

    The values in `wanted` always fit. The scale is logarithmic if the values span a wide ratio.
    """
    finite = np.array([value for value in values if abs(value) < 1e300])
    if not finite.size:
        return -math.inf, math.inf
    sign = -1 if objective and objective.goal == "maximize" else 1
    is_log = sign == 1 and finite.min() > 0 and np.median(finite) > 5 * finite.min()
    losses = np.log(finite) if is_log else sign * finite
    least, middle = losses.min(), np.quantile(losses, 0.6, method="lower")
    reach = (middle - least) * (2 if is_log else 10) or abs(middle) or math.inf
    # A value that is close in ratio has not diverged, however tightly the rest are packed.
    kept = finite[losses <= middle + max(reach, 0 if is_log else abs(middle))].tolist()
    kept += [value for value in wanted if abs(value) < 1e300]
    low, high = min(kept), max(kept)
    if low > 0 and sign == 1 and high > 10 * low:
        _use_log_scale(axes, "y")
        margin = math.exp(0.05 * (math.log(high) - math.log(low)))
        axes.set_ylim(low / margin, high * margin)
        if high < 1000 * low:
            axes.set_yticks([], minor=True)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
    else:
        margin = 0.06 * (high - low or abs(high) or 1)
        axes.set_ylim(low - margin, high + margin)
    axes.grid(alpha=0.25)
    return low, high


def _use_log_scale(axes: Axes, name: str) -> None:
    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    axis.set_major_formatter(_PlainLogFormatter())
    axis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(1.5, 0.4)))


def _with_legend(figure: Figure) -> Figure:
    """Add one legend above the panels, where it hides no data."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        handles |= {label: h for h, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if handles:
        style: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1}
        figure.legend(handles.values(), list(handles), loc="outside upper center", ncols=6, **style)
    return figure


def _finite(value: Json) -> float:
    """Return a metric's value as a float, or NaN if it is no finite number."""
    score = as_score(value) if isinstance(value, int | float) else None
    return math.nan if score is None else float(score)


def _label(text: str) -> str:
    """Return the user's text as a label. Between two $, matplotlib would read a formula."""
    return clipped(printable(text), 40).replace("$", r"\$")
