"""Finds the metrics on a line of output.

A number that might be something else is left unread: the user then hears that the objective is
missing, where a wrong guess would quietly spoil the sweep. Each pattern here starts only at the
edge of a token and never goes back over a long run, so the time is linear in the line's length.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

Number = float | int
_Reading = tuple[str, Number]

_MAX_NAME = 200
_MAX_EXACT_DIGITS = 18  # What always fits in 64 bits.

_NUMBER = r"(?>[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|infinity|inf)))"
_VALUE = rf"""
    (?: (?P<wrapper> (?: (?:tf\.)?[Tt]ensor | [Aa]rray | np\.[a-z]+\d* ) \( ) (?P<list>\[)?
      | (?P<quote>["']) )?
    (?P<number>{_NUMBER})
    (?(wrapper) (?(list) \] | (?=[,)]) )
    | (?(quote) %?(?P=quote)
      | (?! [\w/] | [.-]\w | [,:]\d | %\| ) ))   # 5ms, 3/10, 1.2.3, 0,5, 12:30, a progress bar
"""
_NAME_START = r"(?<![\w/@-])(?<!\w\.)"
_NAME = r"(?>[^\W\d]\w*(?:@[\d.]+:[\d.]+(?=[:=])|[./@-]\w+)*(?:\([\w%]{1,9}\))?)"
# These words say which of several metrics is meant, so `val loss` is no more `loss` than
# `val_loss` is. The last is how LightGBM names a data set.
_QUALIFIER = r"""
    (?<!=)
    (?i: train(?:ing)? | val(?:id(?:ation)?)? | test(?:ing)? | eval(?:uation)? | dev
       | best | min | max | per | \w++'s )
    (?i: [ ] (?: set | avg | average | mean | total ) )? [ ]++
"""
_COUNTER_NAME = re.compile(
    r"(?i)(?:.*[\W_])?(?:epoch|ep|step|iteration|iter|it|round|fold|episode|batch|generation)s?"
)

_MAY_HOLD_A_VALUE = re.compile(rf"[=:][ \t]*+{_VALUE}", re.VERBOSE)
_CAPTURED = re.compile(rf"\s*{_VALUE}", re.VERBOSE)
_URL = re.compile(r"://\S*")
_MAPPING_START = re.compile(r"""\{\s*+["']""")
_MAPPING_TOKEN = re.compile(
    rf"""
      (?P<string> (?>"(?:[^"\\]|\\.)*"?) | (?>'(?:[^'\\]|\\.)*'?) )
      (?: \s*+ : \s*+ (?: (?P<nested>\{{) | (?={_VALUE}) ) )?
    | (?P<open>[{{\[(])
    | (?P<close>[}}\])])
    """,
    re.VERBOSE,
)
_KERAS_BAR = re.compile(r" *(\d+)/(\d+) (?:━|\[[=>.])")
_INTERRUPTED_TQDM_BAR = re.compile(r"\| \d+/\d+ \[[^\[\]]*\](?=[^\s\]])")


class MetricParser:
    """Reads `name=value`, `name: value`, JSON objects and Python dicts.

    `patterns` are regular expressions with one group, by name, that replace those forms for their
    names. `wanted` names are found whatever characters they hold.
    """

    def __init__(self, patterns: Mapping[str, str] = {}, wanted: Sequence[str] = ()) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._wanted = frozenset(wanted)
        self._pair = _pair_pattern(wanted)
        self._counters = {
            name: _counter_pattern(name) for name in wanted if _COUNTER_NAME.fullmatch(name)
        }

    def parse(self, line: str) -> dict[str, Number]:
        """The metrics on the line. A name with several values becomes `name#1`, `name#2`..."""
        metrics = self._standard_forms(line)
        for name, pattern in self._patterns.items():
            metrics.pop(name, None)
            if (match := pattern.search(line)) and (value := _CAPTURED.match(match[1] or "")):
                metrics[name] = _number(value["number"])
        return metrics

    def _standard_forms(self, line: str) -> dict[str, Number]:
        if not _MAY_HOLD_A_VALUE.search(line):
            return self._take_counters(line)[0]
        prose, readings = _take_mappings(_without_passing_bars(line))
        counters, prose = self._take_counters(_URL.sub(" ", prose))
        return counters | _by_name([*self._pairs(prose), *readings])

    def _take_counters(self, text: str) -> tuple[dict[str, Number], str]:
        """Counters written as in `Epoch 3/10`, and the text without them."""
        counters = {}
        for name, pattern in self._counters.items():
            if match := pattern.search(text):
                counters[name] = _number(match[1])
                text = f"{text[: match.start()]}|{text[match.end() :]}"
        return counters, text

    def _pairs(self, text: str) -> Iterator[_Reading]:
        for match in self._pair.finditer(text):
            name, value = match["name"], _number(match["number"])
            if name in self._wanted:
                yield name, value
            elif len(name) <= _MAX_NAME and not _is_address(name, match["separator"], value):
                yield " ".join(name.split()), value


def _pair_pattern(wanted: Sequence[str]) -> re.Pattern[str]:
    names = [re.escape(name) for name in sorted(wanted, key=len, reverse=True)]
    return re.compile(
        rf"""
        {_NAME_START} (?P<name> (?:{_QUALIFIER}){{0,3}} (?:{"|".join([*names, _NAME])}) )
        (?P<separator> ["']? [ \t]*+ [=:] [ \t]*+ ) {_VALUE}
        """,
        re.VERBOSE,
    )


def _counter_pattern(name: str) -> re.Pattern[str]:
    # The name comes first, and what may not precede it after, since that is faster to look for.
    name = re.escape(name)
    not_after = (r"[\w/@-]", r"\w\.", r"best[ ]", r"min[ ]", r"max[ ]", r"per[ ]")
    return re.compile(
        rf"""
        {name} {"".join(f"(?<!{text}{name})" for text in not_after)}
        (?=[ :=\[]) [ ]*+ [:=]? [ ]*+ \[? [ ]*+
        ( (?=\d) {_NUMBER} ) (?> (?:/\d+)? ) (?! [\w%/] | [.-]\w | [,:]\d )
        """,
        re.VERBOSE | re.IGNORECASE,
    )


def _without_passing_bars(line: str) -> str:
    """Drops a progress bar that other output broke into, since it will be drawn again."""
    if (bar := _KERAS_BAR.match(line)) and bar[1] != bar[2]:
        return ""
    return _INTERRUPTED_TQDM_BAR.split(line)[-1] if "%|" in line else line


def _take_mappings(line: str) -> tuple[str, list[_Reading]]:
    """The text outside JSON objects and Python dicts, and the numbers inside them."""
    prose: list[str] = []
    readings: list[_Reading] = []
    position = 0
    while start := _MAPPING_START.search(line, position):
        prose.append(line[position : start.start()])
        position = _read_mapping(line, start.start(), readings)
    return "|".join([*prose, line[position:]]), readings


def _read_mapping(line: str, start: int, readings: list[_Reading]) -> int:
    """Adds the numbers of the mapping at `start` to `readings`, and gives where it ends.

    No real parser would do: a printed dict can hold anything, such as `tensor(0.3)` or `nan`.
    """
    prefixes: list[str | None] = [""]  # One for each open bracket; None where nothing is a metric.
    for token in _MAPPING_TOKEN.finditer(line, start + 1):
        if token["open"]:
            prefixes.append(None)
        elif token["close"]:
            prefixes.pop()
            if not prefixes:
                return token.end()
        elif token["nested"]:
            name = _dotted(prefixes[-1], token["string"])
            prefixes.append(name and f"{name}.")
        elif token["number"] and (name := _dotted(prefixes[-1], token["string"])):
            readings.append((name, _number(token["number"])))
    return len(line)


def _dotted(prefix: str | None, quoted_key: str) -> str | None:
    if prefix is None or len(prefix) + len(quoted_key) > _MAX_NAME:
        return None
    key = quoted_key[1:-1]
    if "\\" in key:
        key = re.sub(r"\\u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|\\([/\\'\"])", _unescaped, key)
    return prefix + key or None


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else escape[2]


def _is_address(name: str, separator: str, value: Number) -> bool:
    """Whether a pair looks like `cuda:0`, `localhost:8080` or `train.py:12`."""
    return separator == ":" and isinstance(value, int) and not _COUNTER_NAME.fullmatch(name)


def _by_name(readings: list[_Reading]) -> dict[str, Number]:
    values_of: dict[str, list[Number]] = {}
    for name, value in readings:
        values_of.setdefault(name, []).append(value)
    metrics = {}
    for name, values in values_of.items():
        if len(set(values)) == 1:
            metrics[name] = values[0]
        else:
            metrics.update({f"{name}#{place}": value for place, value in enumerate(values, 1)})
    return metrics


def _number(text: str) -> Number:
    is_whole = text.lstrip("+-").isdecimal() and len(text) <= _MAX_EXACT_DIGITS
    return int(text) if is_whole else float(text)
