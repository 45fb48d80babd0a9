"""The trials of `TunerySearchCV`.

`Candidates` turns `param_distributions` into a space. `Folds` runs one candidate, with a step for
each fold. `results_of` turns the reports into `cv_results_`.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.model_selection import GridSearchCV

from tunery.model.errors import InputError, under
from tunery.model.user_values import native, short_repr
from tunery.model.values import config_key, merge_repeats
from tunery.space.parameters import Choice, Float, Int, Parameter
from tunery.worker.calls import note, report, steps
from tunery.worker.sharing import Shared

Decode = Callable[[Any], Any]
# The parameter that chooses a dict, when `param_distributions` is a list of them.
_ALTERNATIVE = "alternative"
_TAIL = 1e-9
"""The share left out at each end of a distribution, whose last quantiles may be infinite."""

OBJECTIVE = "objective"
_TIMES = ("fit_time", "score_time")
_MAX_TEXT_LENGTH = 2000
_MAX_WARNINGS = 10


class Candidates:
    """The space for `param_distributions`, and the way back from a config to parameters.

    The record holds only JSON. So a config holds any other value as a label, a quantile or a seed.
    """

    def __init__(self, given: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        alternatives = [given] if isinstance(given, Mapping) else list(given)
        if not alternatives or not all(isinstance(each, Mapping) for each in alternatives):
            raise InputError(f"must be a dict, or a list of dicts, not {short_repr(given)}.")
        groups: list[dict[str, Any]] = [{} for _ in alternatives]
        self._decoders: list[dict[str, Decode]] = [{} for _ in alternatives]
        for index, alternative in enumerate(alternatives):
            for name, values in alternative.items():
                with under(name):
                    groups[index][name], self._decoders[index][name] = _translate(values)
        self._is_flat = len(groups) == 1 and bool(groups[0])
        self.space = groups[0] if self._is_flat else _one_of(groups)

    def parameters(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Decode a config into the estimator's parameters."""
        index = 0 if self._is_flat else config[_ALTERNATIVE]
        values = config if self._is_flat else config.get(f"{_ALTERNATIVE}_{index}", {})
        return {name: self._decoders[index][name](value) for name, value in values.items()}


def _one_of(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Build a space that chooses one of `groups`, and has only that group's parameters."""
    return {_ALTERNATIVE: Choice(range(len(groups)))} | {
        f"{_ALTERNATIVE}_{index}": {"when": {_ALTERNATIVE: index}, **group}
        for index, group in enumerate(groups)
        if group
    }


def _translate(values: Any) -> tuple[Parameter, Decode]:
    """Return the parameter for a list or a distribution, and a decoder for its values."""
    if isinstance(values, Parameter):
        return values, _same
    if hasattr(values, "rvs"):
        return _distribution(values)
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(
            f"{short_repr(values)} is no list, "
            "distribution or Tunery parameter. For a fixed value, "
            "put it in a list."
        )
    return _choice(list(values))


def _distribution(frozen: Any) -> tuple[Parameter, Decode]:
    """Translate a distribution to a range if one matches, or else to a quantile or a seed."""
    family = getattr(getattr(frozen, "dist", None), "name", None)
    if family == "randint":
        low, high = map(int, frozen.support())
        return Choice([low]) if low == high else Int(low, high), _same
    if family == "uniform":
        return Float(*frozen.support()), _same
    if family in ("loguniform", "reciprocal") and len(frozen.args) == 2 and not frozen.kwds:
        return Float(*frozen.support(), log=True), _same
    if hasattr(frozen, "random_state"):
        # It holds numpy's global generator, which would make it differ in each process.
        frozen = copy.deepcopy(frozen)
        frozen.random_state = 0
    if hasattr(frozen, "ppf"):
        return Float(_TAIL, 1 - _TAIL), _Quantile(frozen)
    return Int(0, 2**32 - 1), _Draw(frozen)


def _choice(values: list[Any]) -> tuple[Parameter, Decode]:
    """Translate a list to a `Choice`. A repeated value is more likely, as in scikit-learn."""
    table: dict[Any, Any] = {}
    labels = []
    for index, value in enumerate(values):
        label = _label(value)
        key = config_key(label)
        # 1 and 1.0 differ to `max_features`, and two estimators may look alike.
        if key in table and not _is_repeat(value, table[key]):
            key = label = f"{label} #{index}"
        table.setdefault(key, value)
        labels.append(label)
    are_numbers = all(type(label) in (int, float) for label in labels)
    distinct, counts = merge_repeats(sorted(labels) if are_numbers else labels)
    weights = counts if len(distinct) < len(values) else None
    return Choice(distinct, weights=weights, ordered=are_numbers), _Look(table)


def _label(value: Any) -> Any:
    """Return the JSON value that represents `value` in a config."""
    plain = native(value) if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(plain, int | float) and abs(plain) < 2**63
    if plain is None or is_number or isinstance(plain, str):
        return plain
    # Remove memory addresses, so that the same list gives the same space in the next process.
    return re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(plain).split()))


def _is_repeat(value: Any, earlier: Any) -> bool:
    is_plain = type(value) is type(earlier) and isinstance(native(value), int | float | str)
    return value is earlier or is_plain


# The decoders are pickled and hashed into the name of a search's folder. If one is renamed, a
# search that was saved under `path` starts over.
def _same(value: Any) -> Any:
    """Decode a value that the config holds as it is."""
    return value


@dataclass
class _Look:
    """Decodes a label to the value that it represents."""

    table: dict[Any, Any]

    def __call__(self, label: Any) -> Any:
        return self.table[config_key(label)]


@dataclass
class _Quantile:
    """Decodes a quantile to the distribution's value there."""

    frozen: Any

    def __call__(self, share: float) -> float:
        value = self.frozen.ppf(share)
        return int(value) if hasattr(self.frozen, "pmf") else float(value)


@dataclass
class _Draw:
    """Decodes a seed to a sample, for a distribution that has no quantile function."""

    frozen: Any

    def __call__(self, seed: int) -> Any:
        return self.frozen.rvs(random_state=np.random.RandomState(seed))


@dataclass
class Folds:
    """The trial's function, which fits and reports one fold in each step.

    It passes `warnings`, `failures` and `fatal_fold` back to the search in the trial's notes.
    """

    estimator: Any
    candidates: Candidates
    settings: dict[str, Any]
    """`scoring`, `error_score` and `return_train_score`."""
    metric: str | None
    """The metric to tune, if there are several. None means the first."""
    configuration: dict[str, Any]
    data: Shared[tuple[Any, Any, dict[str, Any], list[Any]]]

    def __call__(self, config: dict[str, Any]) -> None:
        failures: list[str] = []
        warned: dict[str, str] = {}
        for step in steps():
            with warnings.catch_warnings(record=True) as caught:
                try:
                    metrics = self.evaluate(config, step - 1)
                except Exception as error:
                    if not self._is_failed_fit(error):
                        note(fatal_fold=step - 1)
                        raise
                    failures.append(str(error).strip().splitlines()[-1][:_MAX_TEXT_LENGTH])
                    metrics = {OBJECTIVE: float(self.settings["error_score"])}
            for warning in caught[: _MAX_WARNINGS - len(warned)]:
                warned[str(warning.message)[:_MAX_TEXT_LENGTH]] = warning.category.__name__
            if caught or failures:
                note(warnings=warned, failures=failures)
            report(metrics)

    def evaluate(self, config: dict[str, Any], fold: int) -> dict[str, float]:
        """Fit and score a config on one fold.

        This runs a search of one candidate on one split, so that all of scikit-learn's rules apply.
        """
        features, target, params, splits = self.data.get()
        grid = {name: [value] for name, value in self.candidates.parameters(config).items()}
        search = GridSearchCV(self.estimator, grid, cv=[splits[fold]], refit=False, **self.settings)
        with config_context(**self.configuration):
            results = search.fit(features, target, **params).cv_results_
        means = {k[5:]: float(cells[0]) for k, cells in results.items() if k.startswith("mean_")}
        first = next(name for name in means if name.startswith("test_"))
        return means | {OBJECTIVE: means.get(f"test_{self.metric}", means[first])}

    def _is_failed_fit(self, error: Exception) -> bool:
        """Tell a failed fit from a mistake in the search, such as an unknown parameter."""
        return self.settings["error_score"] != "raise" and "fits failed" in str(error)[:40]


def results_of(
    parameters: list[dict[str, Any]],
    folds: Sequence[Sequence[Mapping[str, float]]],
    splits: int,
    error_score: float,
) -> dict[str, Any]:
    """Build `cv_results_`.

    `parameters` and `folds` have an item for each candidate. An item of `folds` lists the metrics
    of each fold, and is shorter than `splits` if the candidate was pruned.
    """

    def table(name: str, if_failed: float) -> Any:
        cells = np.full((len(folds), splits), np.nan)
        for row, candidate in zip(cells, folds, strict=True):
            row[: len(candidate)] = [fold.get(name, if_failed) for fold in candidate]
        return cells

    results: dict[str, Any] = {}
    for name in _TIMES:
        times = np.ma.masked_invalid(table(name, 0))
        results[f"mean_{name}"] = times.mean(axis=1).filled(0)
        results[f"std_{name}"] = times.std(axis=1).filled(0)
    for name in dict.fromkeys(name for each in parameters for name in each):
        results[f"param_{name}"] = _column(name, parameters)
    results["params"] = parameters
    names = dict.fromkeys(name for candidate in folds for fold in candidate for name in fold)
    for name in (name for name in names if name.startswith(("test_", "train_"))):
        scores = table(name, error_score)
        results |= {f"split{fold}_{name}": scores[:, fold] for fold in range(splits)}
        results[f"mean_{name}"], results[f"std_{name}"] = scores.mean(axis=1), scores.std(axis=1)
        if name.startswith("test_"):
            losses = np.nan_to_num(-results[f"mean_{name}"], nan=np.inf)
            results[f"rank_{name}"] = rankdata(losses, method="min").astype(np.int32)
    return results


def _column(name: str, parameters: list[dict[str, Any]]) -> Any:
    """Return one parameter's column of `cv_results_`, masked where a candidate lacks it."""
    values = {row: each[name] for row, each in enumerate(parameters) if name in each}
    are_numbers = all(isinstance(value, int | float | np.number) for value in values.values())
    dtype = np.array(list(values.values())).dtype if are_numbers else object
    column = np.ma.MaskedArray(np.zeros(len(parameters), dtype=dtype), mask=True)
    for row, value in values.items():
        column[row] = value
    return column
