"""A sweep's report: the page's answers, within a size that can be mailed."""

import os
from datetime import UTC, datetime
from itertools import chain, islice

from tunery.analysis.failures import causes
from tunery.analysis.ranking import front_of, leaders, spread_over
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import counted
from tunery.model.values import Json
from tunery.web.logs import read_log
from tunery.web.page import details
from tunery.web.page.bundle import bundle
from tunery.web.page.changes import changes_of
from tunery.web.shelf import Shown

_MOST_IN_FULL = 300
_MOST_OF_A_KIND = 50
_MOST_METRICS = 8
_MOST_POINTS = 100
_LOG_END = 6000


def report_of(shown: Shown) -> str:
    changes = changes_of(shown)
    total = len(changes["trials"])
    with shown.source.reading() as sweep_state:
        ids = [id for id in _most_telling(sweep_state) if id <= total]  # A live sweep has moved on.
        objectives = [objective.metric for objective in sweep_state.spec.objectives]
    every_metric = list(dict.fromkeys(objectives + changes["state"]["metrics"]))
    metrics = changes["state"]["metrics"] = every_metric[: max(_MOST_METRICS, len(objectives))]
    # A report is passed on, and its sweep may have been recorded with less hidden.
    hidden = Redactor(secrets_in(os.environ)).value
    return bundle(
        {
            "changes": hidden(changes),
            "findings": hidden(shown.digest.findings.of(shown.source)),
            "timeline": hidden(details.timeline_of(shown)),
            "trials": {id: hidden(_in_full(shown, id, metrics)) for id in ids},
            "note": _note(len(ids), total, len(metrics), len(every_metric)),
        }
    )


def _most_telling(sweep_state: SweepState) -> list[int]:
    """The best, the front, a failure of each cause, and an even spread of the rest."""
    trials, spec = sweep_state.trials, sweep_state.spec
    best = [trial.id for trial in leaders(trials, spec, _MOST_OF_A_KIND)]
    front = front_of(trials, spec) if len(spec.objectives) > 1 else []
    ancestors, parent = [], best and sweep_state.trial(best[0]).parent
    while parent:
        ancestors.append(parent)
        parent = sweep_state.trial(parent).parent
    chosen = {
        *best,
        *ancestors[:_MOST_OF_A_KIND],
        *(trial.id for trial in spread_over(front, _MOST_OF_A_KIND)),
        *islice(chain.from_iterable(cause.trials[:5] for cause in causes(trials)), _MOST_OF_A_KIND),
    }
    others = [trial.id for trial in trials if trial.id not in chosen]
    return sorted([*chosen, *details.thinned(others, _MOST_IN_FULL - len(chosen))])


def _in_full(shown: Shown, id: int, metrics: list[str]) -> dict[str, Json]:
    history = details.history(shown, id)
    return {
        # A reader elsewhere has no use for this machine's paths.
        "details": details.trial_in_full(shown, id, folder=None),
        "curves": [(name, details.curve_in(history, name, most=_MOST_POINTS)) for name in metrics],
        "log": _end_of_log(shown, id),
    }


def _end_of_log(shown: Shown, id: int) -> dict[str, Json]:
    try:
        piece = read_log(shown.source, layout.log_of(id), None, may_grow=False)
    except FolderError:
        return {"text": "This log could not be read.", "offset": 0, "next": 0, "size": 0}
    text = piece.text[-_LOG_END:]
    offset = piece.offset + len(piece.text[:-_LOG_END].encode())
    return piece._replace(text=text, offset=offset)._asdict()


def _note(in_full: int, trials: int, metrics: int, all_metrics: int) -> str:
    note = f"Made by tunery report on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC."
    if in_full < trials:
        note += (
            f" It has the curves, attempts and logs of {in_full} of the {trials:,} trials: the "
            "best, some failures, and a spread of the rest."
        )
    if metrics < all_metrics:
        note += f" It leaves out the curves of {counted(all_metrics - metrics, 'metric')}."
    return (
        f"{note} A curve has {_MOST_POINTS} points at most, and a log its last {_LOG_END:,} "
        "characters."
    )
