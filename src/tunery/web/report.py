"""A sweep's report: the page's answers, within a size that can be mailed."""

import os
import posixpath
import re
from base64 import b64encode
from datetime import UTC, datetime
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path

import msgspec

from tunery.analysis.outcomes import best_trials, group_failures, pareto_trials, spread_over_front
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import counted
from tunery.model.values import Json
from tunery.web import page_data
from tunery.web.logs import read_log
from tunery.web.page_data import changes_of
from tunery.web.registry import OpenSweep

_MOST_IN_FULL = 300
_MOST_OF_A_KIND = 50
_MOST_METRICS = 8
_MOST_POINTS = 100
_LOG_END = 6000

_STATIC = Path(__file__).parent / "page/static"
_STYLE_SHEETS = ("base.css", "views.css")
_IMPORT = re.compile(r'(?<= from ")\.\.?/[^"]+(?=";$)', re.MULTILINE)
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


def report_of(shown: OpenSweep) -> str:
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
            "timeline": hidden(page_data.timeline_of(shown)),
            "trials": {id: hidden(_in_full(shown, id, metrics)) for id in ids},
            "note": _note(len(ids), total, len(metrics), len(every_metric)),
        }
    )


def _most_telling(sweep_state: SweepState) -> list[int]:
    """The best, the front, a failure of each cause, and an even spread of the rest."""
    trials, spec = sweep_state.trials, sweep_state.spec
    best = [trial.id for trial in best_trials(trials, spec, _MOST_OF_A_KIND)]
    front = pareto_trials(trials, spec) if len(spec.objectives) > 1 else []
    ancestors, parent = [], best and sweep_state.trial(best[0]).parent
    while parent:
        ancestors.append(parent)
        parent = sweep_state.trial(parent).parent
    chosen = {
        *best,
        *ancestors[:_MOST_OF_A_KIND],
        *(trial.id for trial in spread_over_front(front, _MOST_OF_A_KIND)),
        *islice(
            chain.from_iterable(cause.trials[:5] for cause in group_failures(trials)),
            _MOST_OF_A_KIND,
        ),
    }
    others = [trial.id for trial in trials if trial.id not in chosen]
    return sorted([*chosen, *page_data.thinned(others, _MOST_IN_FULL - len(chosen))])


def _in_full(shown: OpenSweep, id: int, metrics: list[str]) -> dict[str, Json]:
    history = page_data.history(shown, id)
    return {
        # A reader elsewhere has no use for this machine's paths.
        "details": page_data.trial_in_full(shown, id, folder=None),
        "curves": [
            (name, page_data.curve_in(history, name, most=_MOST_POINTS)) for name in metrics
        ],
        "log": _end_of_log(shown, id),
    }


def _end_of_log(shown: OpenSweep, id: int) -> dict[str, Json]:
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


def bundle(data: object) -> str:
    modules: dict[str, str] = {}
    _gather("report.js", modules)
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


def _gather(name: str, modules: dict[str, str]) -> None:
    """A module in a data URL has no folder, so it imports others by their names in the map."""

    def renamed(found: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), found[0]))
        if other not in modules:
            _gather(other, modules)
        return other

    modules[name] = ""
    modules[name] = _data_url("text/javascript", _IMPORT.sub(renamed, _text_of(name)))


def _in_script(value: object) -> str:
    """With no `<`, nothing in it can end the element."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def _text_of(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _data_url(kind: str, text: str) -> str:
    return f"data:{kind};base64,{b64encode(text.encode()).decode()}"


def _hash_of(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
