"""Explains a sweep in sentences, for `tunery explain` and `Sweep.explain`. Start at `explain`.

Each topic has its own module. All of them draw on one `Evidence`.
"""

import html
import textwrap
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from tunery.analysis.bounds import on_bounds
from tunery.analysis.early_stopping import on_early_stopping
from tunery.analysis.evidence import Evidence
from tunery.analysis.failure_regions import on_failures
from tunery.analysis.findings import Finding
from tunery.analysis.gain import on_gain
from tunery.analysis.good_ranges import on_parameters
from tunery.analysis.history import Reports, history_of
from tunery.analysis.next_space import next_space
from tunery.analysis.noise import on_noise
from tunery.analysis.outlook import on_budget
from tunery.model.values import Json
from tunery.space.notation import describe_space

if TYPE_CHECKING:
    from tunery.engine.sweep_state import SweepState

_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a sweep found, how sure that is, and what to try next. Print it to read it.

    Attributes:
        findings: The statements, by topic. Each has a `topic`, a `kind`, its `text` and `numbers`.
        next_space: The space to search next, which `tn.run` takes.
        changes: A sentence on each difference between that space and this sweep's.
    """

    findings: list[Finding]
    next_space: dict[str, Json]
    changes: list[str]

    def as_json(self) -> dict[str, Json]:
        """Return the explanation as plain data, with the space as a sweep file has it."""
        return {
            "findings": [asdict(finding) for finding in self.findings],
            "next_space": describe_space(self.next_space),
            "changes": self.changes,
        }

    def _sections(self) -> list[tuple[str, list[str]]]:
        """Return each topic's heading and texts, with control characters escaped."""
        return [
            (topic.replace("_", " ").capitalize(), [_escaped(finding.text) for finding in findings])
            for topic, findings in groupby(self.findings, key=lambda finding: finding.topic)
        ]

    def __repr__(self) -> str:
        wrapper = textwrap.TextWrapper(
            _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )
        sections = self._sections()
        return "\n\n".join(
            "\n".join([title, *map(wrapper.fill, texts)]) for title, texts in sections
        )

    def _repr_html_(self) -> str:
        parts = (
            f"<dt><b>{title}</b></dt>" + "".join(f"<dd>{html.escape(text)}</dd>" for text in texts)
            for title, texts in self._sections()
        )
        # The classes keep notebooks from reading dollar signs as mathematics.
        return f'<dl class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</dl>'


def _escaped(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def explain(sweep_state: "SweepState", reports: Reports) -> Explanation:
    """Explain a sweep, live or ended. It reads at most a few hundred trials' reports."""
    evidence = Evidence(sweep_state, lambda id: history_of(sweep_state.trial(id), reports(id)))
    if evidence.leaders:
        parts = (on_gain, on_parameters, on_bounds, on_noise, on_failures, on_early_stopping)
        findings = [finding for part in parts for finding in part(evidence)]
        findings += list(on_budget(evidence, findings))
    else:
        text = "No trial has ended with a score, so there is nothing to compare."
        if not sweep_state.spec.objective:
            text = "The sweep has no `minimize` or `maximize`, so its trials have no scores."
        findings = [Finding("gain", "unknown", text), *on_failures(evidence)]
    return Explanation(findings, *next_space(evidence, findings))
