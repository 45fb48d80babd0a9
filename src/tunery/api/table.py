"""Trials as one flat table, for CSV and pandas."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tunery.api.trial import Source, Trial
from tunery.model.configs import flatten
from tunery.model.errors import not_installed

if TYPE_CHECKING:
    import pandas

Columns = dict[str, list[Any]]

_FIELDS = ("id", "status", "score", "step", "reason", "parent", "attempts")


def table_of(trials: Sequence[Trial], source: Source) -> Columns:
    """Every parameter has a column, even one that was never active. None fills the gaps."""
    with source.reading() as sweep_state:
        paths, objectives = (
            list(sweep_state.paths),
            [each.metric for each in sweep_state.spec.objectives],
        )
    configs = [flatten(trial.config, paths) for trial in trials]
    metrics = dict.fromkeys(name for trial in trials for name in trial.metrics)
    columns = {name: [getattr(trial, name) for trial in trials] for name in _FIELDS}
    # Under `score: best` or `mean`, these are not the latest metrics.
    for name in objectives if len(objectives) > 1 else ():
        columns[f"scores.{name}"] = [trial.scores.get(name) for trial in trials]
    for name in map(".".join, paths):
        columns[f"config.{name}"] = [config.get(name) for config in configs]
    for name in metrics:
        columns[f"metrics.{name}"] = [trial.metrics.get(name) for trial in trials]
    return columns


def data_frame(columns: Columns) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise not_installed("pandas", "pandas") from None
    return pandas.DataFrame(
        {name: pandas.Series(cells, dtype=_dtype(name, cells)) for name, cells in columns.items()}
    )


def _dtype(name: str, cells: list[Any]) -> str | None:
    """Left to itself, pandas would turn a parameter's 3 into 3.0 wherever there is a gap."""
    if name == "score" or name.startswith("scores."):
        return "float64"
    if name == "parent":
        return "Int64"
    if name.startswith("config.") and set(map(type, cells)) == {int, type(None)}:
        return "Int64" if all(cell is None or cell < 2**63 for cell in cells) else "object"
    if name.startswith("config.") and {int, float} <= set(map(type, cells)):
        return "object"
    return None
