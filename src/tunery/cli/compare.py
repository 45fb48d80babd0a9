"""Runs `tunery compare`, which sets trials or sweeps side by side."""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby

from tunery.analysis.outcomes import best_trial
from tunery.cli.output import print_json
from tunery.display.text import clipped, exact_value, format_table, printable, write
from tunery.model.errors import InputError, SweepError, UnknownTrialError
from tunery.model.units import format_duration
from tunery.model.values import Json
from tunery.results.comparison import (
    Comparison,
    Difference,
    Sections,
    describe_sweep,
    describe_trial,
)
from tunery.results.comparison import compare as compare_items
from tunery.results.folder_source import FolderSource
from tunery.results.opening import is_sweep, open_sweep

_ID = re.compile(r"[0-9]{1,18}|best")
_WIDTH = 44


def compare(arguments: Namespace) -> int:
    """Run `tunery compare`: print only what differs between the items."""
    items = _parse(arguments.items)
    sources = {location: open_sweep(location) for location in dict(items)}
    has_trials = any(trial for _, trial in items)
    described: dict[str, Sections] = {}
    for location, trial in items:
        source = sources[location]
        if has_trials:
            trial_id, sections = _trial(source, trial or "best")
            label = f"{source.location}:{trial_id}" if len(sources) > 1 else f"trial {trial_id}"
            described[label] = sections
        else:
            with source.reading() as sweep_state:
                described[source.location] = describe_sweep(sweep_state, source.is_live)
    if len(described) < 2:
        raise InputError(
            f"there is only {next(iter(described))} to compare. Give two trials, as in `tunery "
            "compare DIR 3 7` or `DIR 3 best`, or two sweeps, as in `tunery compare DIR1 DIR2`."
        )
    comparison = compare_items(described)
    if arguments.json:
        print_json({"kind": "trials" if has_trials else "sweeps", **asdict(comparison)})
    else:
        write(_lines(comparison), sys.stdout)
    return 0


def _parse(words: Sequence[str]) -> list[tuple[str, str | None]]:
    """Return each item's sweep, with its trial or None. A DIR before bare ids is no item itself."""
    items: list[tuple[str, str | None]] = []
    for word in words:
        location, _, trial = word.rpartition(":")
        if _ID.fullmatch(word) and items:
            location = items[-1][0] if items[-1][1] else items.pop()[0]
            items.append((location, word))
        elif location and _ID.fullmatch(trial) and ("://" in word or not is_sweep(word)):
            items.append((location, trial))
        else:
            items.append((word, None))
    return items


def _trial(source: FolderSource, word: str) -> tuple[int, Sections]:
    with source.reading() as sweep_state:
        trials = sweep_state.trials
        if word != "best":
            trial_id = int(word)
        elif best := best_trial(trials, sweep_state.spec):
            trial_id = best.id
        else:
            raise SweepError(f"no trial of {source.location} has a score, so none is the best.")
        if not 1 <= trial_id <= len(trials):
            error = UnknownTrialError.among(trial_id, len(trials))
            raise InputError(f"in {source.location}, {error}")
        return trial_id, describe_trial(sweep_state.trial(trial_id), sweep_state, source.is_live)


def _lines(comparison: Comparison) -> list[str]:
    if not comparison.differences:
        return ["Nothing differs."]
    rows = [["", *map(printable, comparison.items)]]
    for section, differences in groupby(comparison.differences, lambda each: each.section):
        rows.append([section.capitalize(), *[""] * len(comparison.items)])
        for difference in differences:
            name = "time" if _is_time(difference) else printable(difference.name)
            cells = _cells(difference)
            rows.append([f"  {name}", *(cells.get(label, "-") for label in comparison.items)])
    differing = {difference.section for difference in comparison.differences}
    same = [name for name, count in comparison.same.items() if count and name not in differing]
    return format_table(rows) + (["", f"The same in all: {', '.join(same)}."] if same else [])


def _is_time(difference: Difference) -> bool:
    return difference.name == "seconds" and difference.section in ("result", "compute")


def _cells(difference: Difference) -> dict[str, str]:
    """Format the values briefly, but never so briefly that different ones look the same."""
    exact = {label: exact_value(value) for label, value in difference.values.items()}
    if _is_time(difference):
        return {label: format_duration(value) for label, value in difference.values.items()}
    for digits in (5, 8):
        cells = {label: _brief(value, digits) for label, value in difference.values.items()}
        if len(set(cells.values())) == len(set(exact.values())):
            return _without_shared_start(cells)
    return _without_shared_start(exact)


def _brief(value: Json, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else exact_value(value)


def _without_shared_start(cells: dict[str, str]) -> dict[str, str]:
    """Shorten long texts, such as commands, to the part where they begin to differ."""
    texts = set(cells.values())
    shared = next(
        (at for at, chars in enumerate(zip(*texts, strict=False)) if len(set(chars)) > 1), None
    )
    shared = min(map(len, texts)) if shared is None else shared
    if len(texts) > 1 and max(map(len, texts)) > _WIDTH and shared > _WIDTH // 2:
        cells = {label: f"...{text[shared - _WIDTH // 3 :]}" for label, text in cells.items()}
    short = {label: clipped(text, _WIDTH) for label, text in cells.items()}
    return short if len(set(short.values())) == len(texts) else cells
