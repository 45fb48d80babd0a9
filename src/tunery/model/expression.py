"""Parses and evaluates expressions over a config, such as `layers * width <= 512`.

Conditions, constraints, `resources` and `max_steps` use them. The syntax is a small part of
Python's, and `eval` is never called.

Decimals are exact, so 0.1 + 0.2 is 0.3. A number with few digits is taken as written by a person,
and becomes an exact fraction. A number with many digits, such as a third or a draw from a range, is
already rounded. It stays a float, and equals whatever differs from it only by rounding.
"""

import ast
import math
import operator
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from tunery.model.errors import InputError, unknown
from tunery.model.user_values import short_repr
from tunery.model.values import Json

Number = Any
"""An int, a float or a Fraction, whose mixed arithmetic type checkers can't follow."""

NUMBERS = (int, float, Fraction)
ROUNDING = 1e-13
"""The relative difference below which two floats count as equal."""
_MOST_BITS = 2048
_MOST_EXACT_EXPONENT = 64

Values = Mapping[str, Json]
Term = Callable[[Values], Any]
"""A compiled expression, which computes its value."""
_Gap = Callable[[Values], float]
"""A compiled condition, which computes how far it is from holding."""
_MAX_LENGTH = 10_000
_MAX_DEPTH = 150
ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)
_LEAST_GAP = 1e-30
LITERALS = {"true": True, "false": False, "null": None}
ALLOWED = (
    "Use names, numbers, quoted text, lists, + - * / // % **, == != < <= > >=, in, and, or, not, "
    "`a if c else b` and indexing."
)


class Undecided(Exception):
    """The result depends on a value of which only the bounds are known."""


@dataclass(frozen=True, slots=True, eq=False)
class Bounds:
    """The range of a number that has yet to be chosen. Evaluation uses it in the number's place."""

    low: float
    high: float

    def __bool__(self) -> bool:
        raise Undecided

    def __eq__(self, other: object) -> bool:
        raise Undecided


class Inactive(Exception):
    """An expression needs a parameter that the config doesn't have."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Expression:
    """A compiled expression. Its size and its numbers are limited, so evaluation is quick.

    Attributes:
        text: The expression as written.
        names: The dotted names of the parameters in it, in the order written.
        has_equality: True if it may need two values to be equal in order to hold.

    >>> Expression("model.width % heads == 0").evaluate({"model.width": 64, "heads": 8})
    True
    """

    def __init__(self, text: str) -> None:
        compiler = Compiler(text)
        self._term = compiler.term(tree := _parse(text), depth=0)
        self._gap = compiler.gap(tree, wanted=True)
        self.has_equality = compiler.has_equality
        self.text = text
        self.names = tuple(compiler.names)

    def evaluate(self, values: Values) -> Json:
        """Return the result for `values`, which may be nested or have dotted names.

        Raise `Inactive` if a name that it reads is missing. `and`, `or` and `if` read only as much
        as they need.
        """
        try:
            return as_json(self._term(values))
        except ERRORS as error:
            raise self._failure(error, values) from None

    def gap(self, values: Values) -> float:
        """Return 0 if the expression is true, and otherwise how far it is from being true.

        The gap is negative where the left side of an equality is the smaller.
        """
        try:
            return self._gap(values)
        except ERRORS as error:
            raise self._failure(error, values) from None

    def may_hold(self, values: Values) -> bool:
        """Return False if the expression is surely false. Some values may be `Bounds`."""
        try:
            return bool(self._term(values))
        except (Undecided, *ERRORS):
            return True

    def _failure(self, error: Exception, values: Values) -> InputError:
        return InputError(
            f"{self.text!r} can't be worked out{self._where(values)}: {_cause(error)}. "
            "Change the expression so that it covers this case."
        )

    def _where(self, values: Values) -> str:
        known = []
        for name in self.names:
            with suppress(Inactive):
                known.append(f"{name} = {short_repr(look_up(values, name))}")
        return f" for {', '.join(known)}" if known else ""

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def __reduce__(self) -> tuple[type["Expression"], tuple[str]]:
        return Expression, (self.text,)


def look_up(values: Values, name: str) -> Json:
    """Return the value of a dotted name, or raise `Inactive` if there is none.

    Each dot may be part of a key, or lead into a nested mapping.
    """
    if name in values:
        return values[name]
    dot = -1
    while (dot := name.find(".", dot + 1)) >= 0:
        if isinstance(inner := values.get(name[:dot]), dict):
            with suppress(Inactive):
                return look_up(inner, name[dot + 1 :])
    raise Inactive(name)


# Exact arithmetic


def as_written(value: Json) -> Any:
    """Return `value` with exact fractions in place of its short decimals."""
    if type(value) is float:
        return _fraction(value) if float(f"{value:.12g}") == value else value
    if type(value) is list:
        return [as_written(item) for item in value]
    if type(value) is dict:
        return {name: as_written(item) for name, item in value.items()}
    return value


@lru_cache(maxsize=4096)
def _fraction(value: float) -> Number:
    return Fraction(repr(value)) if math.isfinite(value) else value


def as_json(value: Any) -> Json:
    """Undo `as_written`."""
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    return float(value) if type(value) is Fraction else value


def calculate(operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply `operation` to numbers. The result must fit a float, which bounds time and memory."""
    for operand in operands:
        if type(operand) is Bounds:
            return _bounds_of(operation, operands)
        if not isinstance(operand, NUMBERS):
            raise TypeError(f"{short_repr(as_json(operand))} is not a number")
    result = operation(*operands)
    if type(result) is complex:
        raise ValueError("the result is not a real number")
    if not abs(rounded := float(result)) <= sys.float_info.max:
        raise OverflowError
    is_long = type(result) is Fraction and result.denominator.bit_length() > _MOST_BITS
    return rounded if is_long else result


def add(left: Number, right: Number) -> Number:
    total = left + right
    # What is left when two rounded numbers cancel out is only their error.
    return 0.0 if type(total) is float and abs(total) <= ROUNDING * abs(left) else total


def subtract(left: Number, right: Number) -> Number:
    return add(left, -right)


def divide(left: Number, right: Number) -> Number:
    if not right:
        raise ZeroDivisionError("division by zero")
    return Fraction(left, right) if type(left) is type(right) is int else left / right


def floor_divide(left: Number, right: Number) -> int:
    return int(_snapped(divide(left, right)) // 1)


def remainder(left: Number, right: Number) -> Number:
    return subtract(left, right * floor_divide(left, right))


def power(base: Number, exponent: Number) -> Any:
    rounded = float(base) ** float(exponent)  # Overflows at once where exact numbers would not.
    if type(base) is int and type(exponent) is int and exponent >= 0:
        return base**exponent
    if type(base) is float or exponent % 1 or abs(exponent) > _MOST_EXACT_EXPONENT:
        return rounded
    return Fraction(base) ** int(exponent)


def total(items: Any) -> Any:
    result = 0
    for item in items:
        result = calculate(add, result, item)
    return result


def whole(value: Any) -> int:
    return int(_snapped(value))


def rounded(value: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > sys.float_info.max_10_exp:
        raise ValueError(f"a number can't be rounded to {digits} digits")
    return as_written(round(value, digits))


def _snapped(value: Any) -> Any:
    """Return the nearest integer if a float differs from it only by rounding, or else `value`."""
    return round(value) if type(value) is float and not subtract(value, round(value)) else value


def compare(test: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """Apply a comparison, under which a float is equal to a number within its rounding."""
    if type(left) is Bounds or type(right) is Bounds:
        return _compare_bounds(test, left, right)
    has_float = type(left) is float or type(right) is float
    if has_float and isinstance(left, NUMBERS) and isinstance(right, NUMBERS):
        return test(subtract(left, right), 0)
    return test(left, right)


def is_among(item: Any, among: Any) -> bool:
    if isinstance(among, list):
        return any(compare(operator.eq, item, option) for option in among)
    return item in among


def _bounds_of(operation: Callable[..., Any], operands: tuple[Any, ...]) -> Bounds:
    """Bound a result by its corners, for the operations whose extremes are there."""
    if len(operands) == 2:
        left, right = map(_ends, operands)
        is_safe_division = operation is divide and right[0] * right[1] > 0
        if is_safe_division or operation in (add, subtract, operator.mul):
            corners = [float(operation(a, b)) for a in left for b in right]
            return Bounds(min(corners), max(corners))
    raise Undecided


def _compare_bounds(test: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """Compare two ranges. Raise `Undecided` if they overlap."""
    (least, most), (low, high) = _ends(left), _ends(right)
    slack = 1e-9 * max(map(abs, (least, most, low, high)))
    if most + slack < low:
        return test(0, 1)
    if high + slack < least:
        return test(1, 0)
    raise Undecided


def _ends(value: Any) -> tuple[float, float]:
    if type(value) is Bounds:
        return value.low, value.high
    if not isinstance(value, NUMBERS):
        raise Undecided
    return float(value), float(value)


# Parsing and compiling

_ARITHMETIC: dict[type[ast.AST], Callable[..., Json]] = {
    ast.Add: add,
    ast.Sub: subtract,
    ast.Mult: operator.mul,
    ast.Div: divide,
    ast.FloorDiv: floor_divide,
    ast.Mod: remainder,
    ast.Pow: power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}

_COMPARISONS: dict[type[ast.AST], Callable[[Json, Json], bool]] = {
    ast.Eq: partial(compare, operator.eq),
    ast.NotEq: partial(compare, operator.ne),
    ast.Lt: partial(compare, operator.lt),
    ast.LtE: partial(compare, operator.le),
    ast.Gt: partial(compare, operator.gt),
    ast.GtE: partial(compare, operator.ge),
    ast.In: is_among,
    ast.NotIn: lambda item, among: not is_among(item, among),
}

# Each function, with the most arguments that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Json], int]] = {
    "min": (min, _MAX_LENGTH),
    "max": (max, _MAX_LENGTH),
    "abs": (abs, 1),
    "len": (len, 1),
    "sum": (total, 1),
    "round": (rounded, 2),
    "int": (whole, 1),
}


def _parse(text: object) -> ast.expr:
    if not isinstance(text, str):
        raise InputError(
            f"an expression must be text, such as 'layers >= 3', not {short_repr(text)}."
        )
    if len(text) > _MAX_LENGTH:
        raise InputError(f"the expression is over {_MAX_LENGTH:,} characters long. Shorten it.")
    try:
        return ast.parse(" ".join(text.splitlines()).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"{short_repr(text)} is not a valid expression. {ALLOWED}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, OverflowError):
        return "the result is too large"
    if isinstance(error, KeyError):
        return f"there is no key {error}"
    return str(error).replace("Fraction", "float")


class Compiler:
    """Compiles the allowed syntax into closures, and raises `InputError` for any other."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: dict[str, None] = {}
        self.has_equality = False

    def gap(self, node: ast.expr, wanted: bool) -> _Gap:
        """Compile how far a valid `node` is from having the truth value `wanted`."""
        match node:
            case ast.UnaryOp(op=ast.Not()):
                return self.gap(node.operand, not wanted)
            case ast.BoolOp():
                parts = [self.gap(part, wanted) for part in node.values]
                return (_all if isinstance(node.op, ast.And) == wanted else _any)(parts)
            case ast.Compare():
                terms = self._terms([node.left, *node.comparators], depth=0)
                links = zip(node.ops, terms, terms[1:], strict=False)
                return (_all if wanted else _any)(
                    [self._comparison_gap(*link, wanted) for link in links]
                )
            case ast.IfExp():
                test = self.term(node.test, depth=0)
                then, otherwise = self.gap(node.body, wanted), self.gap(node.orelse, wanted)
                return lambda values: (then if test(values) else otherwise)(values)
        claim = self.term(node, depth=0)
        return lambda values: float(bool(claim(values)) != wanted)

    def _comparison_gap(self, op: ast.cmpop, first: Term, second: Term, wanted: bool) -> _Gap:
        test = _COMPARISONS[type(op)]
        is_equality = isinstance(op, ast.Eq if wanted else ast.NotEq)
        self.has_equality |= is_equality

        def gap(values: Values) -> float:
            left, right = first(values), second(values)
            if test(left, right) == wanted:
                return 0.0
            if not (isinstance(left, NUMBERS) and isinstance(right, NUMBERS)):
                return 1.0
            difference = float(left - right) or _LEAST_GAP
            return difference if is_equality else abs(difference)

        return gap

    def term(self, node: ast.expr, depth: int) -> Term:
        """Compile `node` into a function that computes its value."""
        if depth > _MAX_DEPTH:
            raise InputError(f"{short_repr(self.text)} is nested too deeply. Make it simpler.")
        match node:
            case ast.Constant(value=None | int() | float() | str() as value):
                written = as_written(value)
                return lambda _: written
            case ast.Name(id=word) if word in LITERALS:
                return lambda _: LITERALS[word]
            case ast.Name() | ast.Attribute():
                name = self._dotted(node)
                self.names[name] = None
                return lambda values: as_written(look_up(values, name))
            case ast.List(elts=nodes) | ast.Tuple(elts=nodes):
                items = self._terms(nodes, depth)
                return lambda values: [item(values) for item in items]
            case ast.Subscript():
                sequence, index = self._terms([node.value, node.slice], depth)
                return lambda values: sequence(values)[index(values)]
            case ast.Call(func=ast.Name(id=function), keywords=[]):
                return self._call(function, self._terms(node.args, depth))
        return self._operation(node, depth)

    def _operation(self, node: ast.expr, depth: int) -> Term:
        match node:
            case ast.BinOp() if calculation := _ARITHMETIC.get(type(node.op)):
                left, right = self._terms([node.left, node.right], depth)
                return lambda values: calculate(calculation, left(values), right(values))
            case ast.UnaryOp() if sign := _ARITHMETIC.get(type(node.op)):
                operand = self.term(node.operand, depth + 1)
                return lambda values: calculate(sign, operand(values))
            case ast.UnaryOp(op=ast.Not()):
                claim = self.term(node.operand, depth + 1)
                return lambda values: not claim(values)
            case ast.BoolOp():
                return _logic(self._terms(node.values, depth), stop_at=isinstance(node.op, ast.Or))
            case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
                first, *others = self._terms([node.left, *node.comparators], depth)
                tests = [_COMPARISONS[type(op)] for op in node.ops]
                return chain(first, list(zip(tests, others, strict=True)))
            case ast.IfExp():
                then, test, otherwise = self._terms([node.body, node.test, node.orelse], depth)
                return lambda values: then(values) if test(values) else otherwise(values)
        raise self._not_allowed(node)

    def _terms(self, nodes: list[ast.expr], depth: int) -> list[Term]:
        return [self.term(node, depth + 1) for node in nodes]

    def _dotted(self, node: ast.expr) -> str:
        parts = []
        inner = node
        while isinstance(inner, ast.Attribute):
            parts.append(inner.attr)
            inner = inner.value
        if not isinstance(inner, ast.Name):
            raise self._not_allowed(node)
        return ".".join([inner.id, *reversed(parts)])

    def _call(self, name: str, arguments: list[Term]) -> Term:
        if name not in _FUNCTIONS:
            raise InputError(f"in {short_repr(self.text)}: {unknown('function', name, _FUNCTIONS)}")
        function, most = _FUNCTIONS[name]
        if not 1 <= len(arguments) <= most:
            raise InputError(
                f"in {short_repr(self.text)}: {name} can't take {len(arguments)} arguments. "
                f"Write {name}(x)."
            )
        return lambda values: function(*[argument(values) for argument in arguments])

    def _not_allowed(self, node: ast.expr) -> InputError:
        source = " ".join(self.text.splitlines()).strip()
        part = ast.get_source_segment(source, node)
        return InputError(f"{short_repr(part)} is not allowed in an expression. {ALLOWED}")


def _all(parts: list[_Gap]) -> _Gap:
    """Add up the gaps of parts that must all hold. The sum has the sign of the first gap."""

    def gap(values: Values) -> float:
        found = 0.0
        for part in parts:
            if not found:
                found = part(values)
                continue
            # A part may make sense only once those before it hold.
            with suppress(*ERRORS):
                found += math.copysign(part(values), found)
        return found

    return parts[0] if len(parts) == 1 else gap


def _any(parts: list[_Gap]) -> _Gap:
    """Take the smallest gap of parts of which one must hold."""

    def gap(values: Values) -> float:
        least = math.inf
        for part in parts:
            if not (least := min(least, part(values), key=abs)):
                break
        return least

    return gap


def _logic(operands: list[Term], stop_at: bool) -> Term:
    """Compile `or` if `stop_at` is true, and otherwise `and`."""

    def evaluate(values: Values) -> Json:
        for operand in operands:
            result = operand(values)
            if bool(result) is stop_at:
                break
        return result

    return evaluate


def chain(first: Term, links: list[tuple[Callable[[Json, Json], bool], Term]]) -> Term:
    """Compile a chain of comparisons, such as `a < b <= c`."""

    def evaluate(values: Values) -> bool:
        left = first(values)
        for test, operand in links:
            right = operand(values)
            if not test(left, right):
                return False
            left = right
        return True

    return evaluate
