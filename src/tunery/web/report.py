"""Building a sweep's report: the dashboard's page as one HTML file that needs no server.

So the file must hold all that the page would fetch. `report_of` chooses the data, little enough to
email, and `bundle` puts it in the page with the scripts and styles. It runs in `tunery report`.
"""

import os
import posixpath
import re
import shlex
from base64 import b64encode
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

import msgspec

from tunery.analysis.outcomes import best_trials, group_failures, pareto_trials, spread_over_front
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import counted
from tunery.model.values import Json
from tunery.results.annotations import Annotations
from tunery.web import page_trial
from tunery.web.logs import read_log
from tunery.web.page_analyses import ANALYSES
from tunery.web.page_cells import table_of
from tunery.web.page_data import changes_of, summary_of, timeline_of
from tunery.web.registry import OpenSweep

_MAX_DETAILED_TRIALS = 300
_LEAST_DETAILED_TRIALS = 30
"""In a report on many sweeps, each still has details for this many trials."""
_GROUPS = 6
_MAX_METRICS = 8
_MAX_METRIC_CELLS = 200_000
_MAX_POINTS = 100
_LOG_TAIL_LENGTH = 6000

_STATIC = Path(__file__).parent / "page/static"
_STYLE_SHEETS = ("base.css", "views.css")
_IMPORT = re.compile(r'(?:(?<= from ")|(?<=import\("))\.\.?/[^"]+\.js(?=")')
_PAGE = """<!doctype html>
<!-- This file includes Apache ECharts, under the Apache License 2.0: https://echarts.apache.org -->
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tunery</title>
<link rel="icon" href="{icon}">
<style>{style}</style>
<script type="importmap">{imports}</script>
<script type="application/json" id="data">{data}</script>
<script type="module" src="{entry}"></script>
</head>
<body><noscript>This report needs JavaScript.</noscript></body>
</html>
"""


def report_of(sweeps: Sequence[OpenSweep]) -> str:
    """Return the report on one or several sweeps, as HTML."""
    most = max(_MAX_DETAILED_TRIALS // len(sweeps), _LEAST_DETAILED_TRIALS)
    # Reports get shared, and the record may hold secrets that were not hidden when it was written.
    redactor = Redactor(secrets_in(os.environ))
    return bundle([_data_of(sweep, most, redactor) for sweep in sweeps])


def _data_of(sweep: OpenSweep, most: int, redactor: Redactor) -> dict[str, Json]:
    """Return all that the page would ask about a sweep, with details for `most` trials."""
    changes, summary = changes_of(sweep), summary_of(sweep)
    total, annotations = len(changes["trials"]), sweep.annotations()
    # A reader elsewhere has no use for this machine's path.
    changes["about"]["location"] = summary["about"]["location"] = shlex.quote(sweep.name)
    with sweep.source.reading() as sweep_state:
        chosen = _choose_detailed_trials(sweep_state, annotations, most)
        objectives = [objective.metric for objective in sweep_state.spec.objectives]
    ids = [id for id in chosen if id <= total]  # A live sweep may have added trials meanwhile.
    every_metric = list(dict.fromkeys(objectives + changes["state"]["metrics"]))
    in_table = every_metric[: max(_MAX_METRIC_CELLS // max(total, 1), _MAX_METRICS)]
    curved = every_metric[: max(_MAX_METRICS, len(objectives))]
    changes["state"]["metrics"] = in_table
    left_out = [f"metrics.{name}" for name in every_metric[len(in_table) :]]
    # Only the form for the space needs its entries, and a constant among them may be a secret.
    changes["parameters"] = [each | {"entry": ""} for each in changes["parameters"]]
    analyses = {name: sweep.analyses.get(name) for name in ANALYSES}
    analyses["explanation"]["result"] = analyses["explanation"]["result"] | {"entries": []}
    data = {
        "changes": changes,
        "summary": summary,
        "table": _hidden_by_name(table_of(sweep, total, left_out), redactor),
        "analyses": analyses,
        "timeline": timeline_of(sweep),
        "curveMetrics": curved,
        "trials": {id: _trial_details(sweep, id, curved, redactor) for id in ids},
        "note": _note(len(ids), total, len(every_metric) - len(curved), len(left_out)),
    }
    summary["sections"] = [(name, _hidden(pairs, redactor)) for name, pairs in summary["sections"]]
    hidden: dict[str, Json] = redactor.value(data)
    return hidden


def _hidden_by_name(table: dict[str, Json], redactor: Redactor) -> dict[str, Json]:
    """Hide the cells that their column's name marks as secret, such as those of `api_key`."""
    for name, place in table["names"]:
        cells = table["cells"][place]
        texts = {cell for cell in cells if isinstance(cell, str)}
        hidden = {text: redactor.value({name: text})[name] for text in texts}
        if any(text != shown for text, shown in hidden.items()):
            cells[:] = [hidden[cell] if isinstance(cell, str) else cell for cell in cells]
    return table


def _hidden(pairs: Sequence[tuple[str, Json]], redactor: Redactor) -> list[tuple[str, Json]]:
    """Hide the values that their names mark as secret."""
    return list(redactor.value(dict(pairs)).items())


def _choose_detailed_trials(
    sweep_state: SweepState, annotations: Annotations, most: int
) -> list[int]:
    """Choose the trials whose curves, attempts and logs the report includes.

    They are the best trials, the best one's ancestors, the Pareto front, those with a star or a
    note, the reruns, a few failures of each cause, and an even spread of the rest.
    """
    trials, spec, share = sweep_state.trials, sweep_state.spec, most // _GROUPS
    best = [trial.id for trial in best_trials(trials, spec, share)]
    front = pareto_trials(trials, spec) if len(spec.objectives) > 1 else []
    ancestors, parent = [], best and sweep_state.trial(best[0]).parent
    while parent:
        ancestors.append(parent)
        parent = sweep_state.trial(parent).parent
    groups = [
        best,
        ancestors,
        [trial.id for trial in spread_over_front(front, share)],
        [*annotations.stars, *annotations.notes],
        sweep_state.reruns,
        [id for cause in group_failures(trials) for id in cause.trials[:5]],
    ]
    chosen = {id for group in groups for id in group[:share]}
    others = [trial.id for trial in trials if trial.id not in chosen]
    return sorted([*chosen, *page_trial.thinned(others, most - len(chosen))])


def _trial_details(
    sweep: OpenSweep, id: int, metrics: list[str], redactor: Redactor
) -> dict[str, Json]:
    """Return one trial's details, its curves and the tail of its log."""
    history, details = page_trial.history(sweep, id), page_trial.details_of(sweep, id)
    hidden = {part: _hidden(details[part], redactor) for part in ("config", "notes", "metrics")}
    curves = [(name, page_trial.curve_in(history, name, most=_MAX_POINTS)) for name in metrics]
    return {"details": details | hidden, "curves": curves, "log": _log_tail(sweep, id)}


def _log_tail(sweep: OpenSweep, id: int) -> dict[str, Json]:
    try:
        chunk = read_log(sweep.source, layout.log_of(id), None, may_grow=False)
    except FolderError:
        return {"text": "This log could not be read.", "offset": 0, "next": 0, "size": 0}
    text = chunk.text[-_LOG_TAIL_LENGTH:]
    offset = chunk.offset + len(chunk.text[:-_LOG_TAIL_LENGTH].encode())
    return chunk._replace(text=text, offset=offset)._asdict()


def _note(detailed: int, trials: int, without_curves: int, without_cells: int) -> str:
    """Return the report's note, which says when it was made and what it leaves out."""
    note = f"Made by tunery report on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC."
    if detailed < trials:
        note += (
            f" It has the curves, attempts and logs of {detailed} of the {trials:,} trials: the "
            "best, the starred, some failures, and a spread of the rest."
        )
    if without_curves:
        note += f" It leaves out the curves of {counted(without_curves, 'metric')}."
    if without_cells:
        note += f" Its table and its filter leave out {counted(without_cells, 'metric')}."
    return (
        f"{note} A curve has {_MAX_POINTS} points at most, and a log its last {_LOG_TAIL_LENGTH:,} "
        "characters."
    )


def bundle(data: object) -> str:
    """Return one HTML file that holds the page's scripts, its styles and `data`."""
    modules: dict[str, str] = {}
    _add_module("report.js", modules)
    entry = modules.pop("report.js")
    imports = _in_script({"imports": modules})
    style = "".join(_text_of(name) for name in _STYLE_SHEETS)
    policy = (
        f"default-src 'none'; img-src data:; style-src {_hash_of(style)}; "
        f"script-src data: {_hash_of(imports)}; base-uri 'none'; form-action 'none'"
    )
    icon = _data_url("image/svg+xml", _text_of("icon.svg"))
    parts = {"policy": policy, "icon": icon, "style": style, "imports": imports, "entry": entry}
    return _PAGE.format(**parts, data=_in_script(data))


def _add_module(name: str, modules: dict[str, str]) -> None:
    """Add a JavaScript module and all that it imports to `modules`, as data URLs.

    A data URL has no folder, so relative imports are rewritten to names in the import map.
    """

    def renamed(found: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), found[0]))
        if other not in modules:
            _add_module(other, modules)
        return other

    modules[name] = ""  # Mark it as seen, in case the imports form a cycle.
    modules[name] = _data_url("text/javascript", _IMPORT.sub(renamed, _text_of(name)))


def _in_script(value: object) -> str:
    """Encode a value as JSON for a script element. `<` is escaped, so it can't end the element."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def _text_of(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _data_url(kind: str, text: str) -> str:
    return f"data:{kind};base64,{b64encode(text.encode()).decode()}"


def _hash_of(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows an inline element."""
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
