"""Picks the findings of an explanation that call for action, for the dashboard and the report."""

from typing import TYPE_CHECKING

from tunery.analysis.bounds import on_bounds
from tunery.analysis.early_stopping import on_early_stopping
from tunery.analysis.evidence import Evidence, History
from tunery.analysis.noise import on_noise

if TYPE_CHECKING:
    from tunery.engine.sweep_state import SweepState

_KINDS = ("move_bound", "misleading", "tied")


def advice_on(sweep_state: "SweepState", history: History) -> list[str]:
    """Return the advice on a sweep, as sentences that `explain` gives too."""
    evidence = Evidence(sweep_state, history)
    parts = (on_bounds, on_early_stopping, on_noise) if evidence.leaders else ()
    return [finding.text for part in parts for finding in part(evidence) if finding.kind in _KINDS]
