"""Filters the page's trials, and gives it the cells of any column, by the names of `--where`."""

import math
from collections.abc import Callable, Sequence
from typing import get_args

from tunery.engine.sweep_state import SweepState
from tunery.model.expression import ALLOWED
from tunery.model.facts import Status
from tunery.model.trials import TrialState
from tunery.model.values import Json
from tunery.results.annotations import Annotations
from tunery.results.selection import TrialColumns
from tunery.web.page_outcomes import json_number
from tunery.web.registry import OpenSweep

_LARGEST_EXACT = 2**53


class _AnnotatedColumns(TrialColumns):
    """The usual columns, and also `starred` and `note`."""

    def __init__(self, sweep_state: SweepState, is_live: bool, annotations: Annotations) -> None:
        super().__init__(sweep_state, is_live)
        stars = set(annotations.stars)
        self._getters.setdefault("starred", lambda trial: trial.id in stars)
        self._getters.setdefault("note", lambda trial: annotations.notes.get(trial.id))


def matching(sweep: OpenSweep, condition: str) -> list[int]:
    """Return the ids of the trials for which the condition holds, or raise `InputError`."""
    annotations = sweep.annotations()
    with sweep.source.reading() as sweep_state:
        columns = _AnnotatedColumns(sweep_state, sweep.source.is_live, annotations)
        return [trial.id for trial in columns.where(sweep_state.trials, condition)]


def cells_of(sweep: OpenSweep, names: Sequence[str], since: int) -> dict[str, Json]:
    """Return the cells of these columns, for the trials that have changed after version `since`."""
    with sweep.source.reading() as sweep_state:
        columns = TrialColumns(sweep_state, sweep.source.is_live)
        ids, known = sorted(sweep.cache.changed_since(since)), set(columns.names)
        trials = [sweep_state.trial(id) for id in ids]
        # A metric has no column while the only trial that reported it starts over.
        getters = [columns.getter(name) if name in known else lambda _: None for name in names]
        cells = [[_exact(get(trial)) for trial in trials] for get in getters]
        return {"version": sweep_state.size, "ids": ids, "cells": cells}


def table_of(sweep: OpenSweep, count: int, left_out: Sequence[str]) -> dict[str, Json]:
    """Return the first `count` trials' cells by column, and what a report needs to filter them.

    Each column comes once, with all of its names. `left_out` has the full names of those to omit.
    """
    annotations = sweep.annotations()
    with sweep.source.reading() as sweep_state:
        columns = _AnnotatedColumns(sweep_state, sweep.source.is_live, annotations)
        omitted = {columns.getter(name) for name in set(left_out) & set(columns.names)}
        places: dict[Callable[[TrialState], Json], int] = {}
        names = [
            (name, places.setdefault(get, len(places)))
            for name in columns.names
            if (get := columns.getter(name)) not in omitted
        ]
        return {
            "names": names,
            "cells": [[_exact(get(t)) for t in sweep_state.trials[:count]] for get in places],
            "allowed": ALLOWED,
            "statuses": get_args(Status),
        }


def _exact(value: Json) -> Json:
    """Return a cell. A number that JSON or JavaScript can't hold becomes `{"$number": text}`."""
    if type(value) is float and not math.isfinite(value):
        return {"$number": json_number(value)}
    if type(value) is int and abs(value) > _LARGEST_EXACT:
        return {"$number": str(value)}
    return value
