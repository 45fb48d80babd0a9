"""Filters and sorts trials by named columns, for `tunery trials` and the dashboard.

A condition is written in the language of constraints. Here a value may also be missing: it then
equals `null`, and is neither less nor greater than anything.
"""

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, get_args

from tunery.engine.status import status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import InputError, nearest, unknown
from tunery.model.expression import (
    ALLOWED,
    ERRORS,
    LITERALS,
    ROUNDING,
    Compiler,
    Inactive,
    Term,
    as_json,
    chain,
    look_up,
)
from tunery.model.facts import Status
from tunery.model.spec import Objective
from tunery.model.trials import TrialState
from tunery.model.values import Json

_Getter = Callable[[TrialState], Json]
_RECORDED = ("id", "score", "step", "parent", "attempts", "seed", "code", "origin", "source")
_FIRST_FIELDS = ("id", "status", "score", "step")
"""The trial's own fields that keep their bare names if a parameter or a metric has them too."""
_WORDS = {"and", "or", "not", "in", "is", "if", "else", "True", "False", "None", *LITERALS}
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_MOST_LISTED = 30


class TrialColumns:
    """The columns that a sweep's trials have. Use it within the source's `reading()` block.

    A column's full name begins with `trial.`, `config.`, `scores.`, `metrics.` or `notes.`. That
    may be left out, and a bare name means the first of those kinds that has it.
    """

    def __init__(self, sweep_state: SweepState, is_live: bool) -> None:
        self._trials = trials = sweep_state.trials
        objectives = sweep_state.spec.objectives
        fields: dict[str, _Getter] = {name: operator.attrgetter(name) for name in _RECORDED}
        fields["status"] = lambda trial: status_of(trial, sweep_state, is_live)[0]
        fields["reason"] = lambda trial: status_of(trial, sweep_state, is_live)[1]
        fields["time"] = lambda trial: trial.seconds_at(sweep_state.time)
        metrics: dict[str, Json] = {}
        notes: dict[str, Json] = {}
        for trial in trials:
            metrics |= trial.metrics
            notes |= trial.notes
        kinds = {
            "config": {".".join(path): _parameter(path) for path in sweep_state.paths},
            "scores": {each.metric: _score(index) for index, each in enumerate(objectives)},
            "metrics": {name: _metric(name) for name in metrics},
            "notes": {name: _note(name) for name in notes},
            "trial": fields,
        }
        self._getters = {"trial": fields["id"]} | {name: fields[name] for name in _FIRST_FIELDS}
        self._getters |= {
            f"{kind}.{name}": get
            for kind, getters in kinds.items()
            for name, get in getters.items()
        }
        for getters in kinds.values():
            self._getters = getters | self._getters
        self._objectives: dict[_Getter, Objective] = {}
        for objective in objectives:
            self._objectives.setdefault(fields["score"], objective)
            self._objectives[kinds["scores"][objective.metric]] = objective

    @property
    def names(self) -> list[str]:
        """Every name of a column, bare or full."""
        return list(self._getters)

    def where(self, trials: Sequence[TrialState], condition: str) -> list[TrialState]:
        """Return the trials for which the condition holds. Raise `InputError` for a mistake."""
        return list(filter(_Condition(condition, self).holds, trials))

    def sort(self, trials: Sequence[TrialState], columns: str) -> list[TrialState]:
        """Sort by columns such as `score,-lr`. The best score is first, and gaps are last."""
        ordered = list(trials)
        for written in reversed(self._split(columns)):
            is_reversed = written.startswith("-") and written not in self._getters
            get = self.getter((written[1:] if is_reversed else written).strip("`"))
            if (objective := self._objectives.get(get)) and objective.goal == "maximize":
                is_reversed = not is_reversed
            pairs = [(_sort_key(get(trial)), trial) for trial in ordered]
            known = (pair for pair in pairs if pair[0])
            ordered = [t for _, t in sorted(known, key=lambda pair: pair[0], reverse=is_reversed)]
            ordered += [trial for key, trial in pairs if not key]
        return ordered

    def table(self, trials: Sequence[TrialState], columns: str) -> dict[str, list[Json]]:
        """Return the cells of columns such as `trial,score,config.*`, with None in empty ones."""
        names: list[str] = []
        for name in (written.strip("`") for written in self._split(columns)):
            is_pattern = "*" in name and name not in self._getters
            matches = [each for each in self._getters if is_pattern and fnmatchcase(each, name)]
            names += matches or [name]
        return {name: list(map(self.getter(name), trials)) for name in names}

    def getter(self, name: str) -> _Getter:
        """Return the function that reads a column, which may be a member of a mapping."""
        if get := self._getters.get(name):
            return get
        for dot in reversed([found.start() for found in re.finditer(r"\.", name)]):
            if holder := self._getters.get(name[:dot]):
                get = _member(holder, name[dot + 1 :])
                if any(get(trial) is not None for trial in self._trials):
                    return get
        bare = [each for each in self._getters if "." not in each][:_MOST_LISTED]
        raise InputError(unknown("name", name, self.names if nearest(name, self.names) else bare))

    def _split(self, columns: str) -> list[str]:
        names = [name.strip() for name in re.findall(r"(?:`[^`]*`|[^,])+", columns)]
        if not any(names):
            raise InputError("it names no column. Write it like trial,score.")
        return list(filter(None, names))


def _parameter(path: tuple[str, ...]) -> _Getter:
    def get(trial: TrialState) -> Json:
        value: Json = trial.config
        for part in path:
            value = value.get(part) if type(value) is dict else None
        return value

    return get


def _score(index: int) -> _Getter:
    return lambda trial: scores[index] if index < len(scores := trial.scores) else None


def _metric(name: str) -> _Getter:
    return lambda trial: trial.metrics.get(name)


def _note(name: str) -> _Getter:
    return lambda trial: trial.notes.get(name)


def _member(holder: _Getter, name: str) -> _Getter:
    def get(trial: TrialState) -> Json:
        with suppress(Inactive):
            return look_up(value, name) if isinstance(value := holder(trial), dict) else None
        return None

    return get


def _sort_key(value: Json) -> tuple[Any, ...]:
    """Return a key under which values of any types compare. It is empty for a missing value."""
    if value is None or value != value:
        return ()
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, list):
        return 2, [_sort_key(item) for item in value]
    return 1, value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[[Json, Json], bool]:
    """Return `test`, with floats equal within their rounding, and false for unlike values."""
    if_equal = test(0, 0)

    def compare(left: Json, right: Json) -> bool:
        try:
            if type(left) is type(right) is float and math.isclose(left, right, rel_tol=ROUNDING):
                return if_equal
            return test(left, right)
        except TypeError:
            return False

    return compare


_is_among = _comparison(lambda item, among: bool(among) and item in among)
_COMPARISONS: dict[type[ast.AST], Callable[[Json, Json], bool]] = {
    ast.Eq: _comparison(operator.eq),
    ast.NotEq: _comparison(operator.ne),
    ast.Lt: _comparison(operator.lt),
    ast.LtE: _comparison(operator.le),
    ast.Gt: _comparison(operator.gt),
    ast.GtE: _comparison(operator.ge),
    ast.In: _is_among,
    ast.NotIn: lambda item, among: not _is_among(item, among),
}


class _Condition(Compiler):
    """Compiles a condition into a function of a trial. It uses floats, since fractions are slow."""

    def __init__(self, text: str, columns: TrialColumns) -> None:
        super().__init__(" ".join(text.splitlines()).strip())
        self._columns = columns
        self._named: dict[int, _Getter] = {}
        """The column of each name, by the `col_offset` of its node."""
        self._source = self._with_plain_names()
        try:
            tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            at = (getattr(error, "offset", 0) or len(self.text) + 1) - 1
            fix = "Write == to compare." if self.text[at : at + 1] == "=" else ALLOWED
            raise self._mistake(at, f"this is not a valid condition. {fix}") from None
        self.holds: Callable[[Any], object] = self.term(tree, depth=0)

    def _with_plain_names(self) -> str:
        """Look up each name, and return the text with underscores in place of the names.

        Python could not parse a name such as val/loss or lambda. All positions stay as they are.
        """
        odd = [name for name in self._columns.names if re.fullmatch(r"[^\W\d]\S*[^\w.]\S*", name)]
        known = "".join(f"{re.escape(name)}(?![\\w.])|" for name in sorted(odd, key=len)[::-1])
        pattern = rf"{_QUOTED}|(?<![\w.])(?P<name>`[^`]*`|{known}[^\W\d]\w*(?:\.\w+)*)"
        source = self.text
        for found in re.finditer(pattern, self.text):
            start, end = found.span()
            is_call = self.text[end:].lstrip().startswith("(")
            if found["name"] and found["name"] not in _WORDS and not is_call:
                self._named[len(source[:start].encode(errors="replace"))] = self._column(found)
                source = source[:start] + "_" * (end - start) + source[end:]
        return source

    def _column(self, found: re.Match[str]) -> _Getter:
        try:
            return self._columns.getter(found[0].strip("`"))
        except InputError as error:
            message = error.message
        whole = re.split(r"[^\w./-]", self.text[found.start() :])[0]
        if whole not in ("", found[0]) and nearest(whole, self._columns.names):
            message = unknown("name", whole, self._columns.names)
        if re.search(r"([=!]=|[\[,])\s*$", self.text[: found.start()]):
            message += f" If it is text, write it in quotes: '{found[0]}'."
        raise self._mistake(found.start(), message)

    def term(self, node: ast.expr, depth: int) -> Term:
        match node:
            case ast.Name() if get := self._named.get(node.col_offset):
                return _without_nan(get)
            case ast.Constant(value=float() as value):
                return lambda _: value
            case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
                self._check_statuses(node)
                first, *others = self._terms([node.left, *node.comparators], depth)
                tests = [_COMPARISONS[type(op)] for op in node.ops]
                return chain(first, list(zip(tests, others, strict=True)))
            case ast.Attribute():
                raise self._not_allowed(node)
            case ast.BinOp() | ast.UnaryOp() | ast.Call() | ast.Subscript():
                return _or_missing(super().term(node, depth))
        return super().term(node, depth)

    def _check_statuses(self, node: ast.Compare) -> None:
        """Refuse a status that doesn't exist, which would quietly match no trial."""
        column = self._named.get(node.left.col_offset) if type(node.left) is ast.Name else None
        if column is self._columns.getter("status"):
            other = node.comparators[0]
            for each in other.elts if isinstance(other, ast.List | ast.Tuple) else [other]:
                if isinstance(each, ast.Constant) and each.value not in get_args(Status):
                    message = unknown("status", str(each.value), get_args(Status))
                    raise self._mistake(self._position(each), message)

    def _not_allowed(self, node: ast.expr) -> InputError:
        return self._mistake(self._position(node), f"this is not allowed here. {ALLOWED}")

    def _position(self, node: ast.expr) -> int:
        return len(self._source.encode()[: node.col_offset].decode())

    def _mistake(self, at: int, message: str) -> InputError:
        return InputError(f"{message}\n  {self.text}\n  {' ' * at}^")


def _without_nan(get: Callable[[Any], Json]) -> Term:
    return lambda trial: value if (value := get(trial)) == value else None


def _or_missing(term: Term) -> Term:
    """Return `term`, with a missing value wherever it can't be worked out."""

    def evaluate(trial: Any) -> Json:
        try:
            return as_json(term(trial))
        except ERRORS:
            return None

    return evaluate
