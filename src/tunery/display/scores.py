"""Scores as text, with several objectives and with the means of `repeats`."""

import math

from tunery.display.text import printable, score_text
from tunery.model.spec import Spec
from tunery.model.trials import TrialState


def metric_names(spec: Spec) -> list[str]:
    return [printable(objective.metric) for objective in spec.objectives] or ["score"]


def score_cells(trial: TrialState) -> list[str]:
    """One for each objective. A mean comes with the standard deviation of its runs."""
    cells = [score_text(score) for score in trial.scores]
    if len(trial.pooled) > 1:
        for place, mean in enumerate(trial.scores):
            if mean is not None:
                gaps = ((run.scores[place] or 0) - mean for run in trial.pooled)
                cells[place] += f" (sd {math.hypot(*gaps) / math.sqrt(len(trial.pooled) - 1):.2g})"
    return cells


def named_scores(trial: TrialState, spec: Spec) -> str:
    """Such as "loss 0.3, latency 12"."""
    return ", ".join(map("{} {}".format, metric_names(spec), score_cells(trial)))


def runs_text(trial: TrialState, spec: Spec) -> str:
    """Such as "the mean of 3 runs (trials 4, 5, 6)"."""
    count = len(trial.pooled)
    of = f" of {spec.repeats}" if count < spec.repeats else ""
    if count == 1:
        return f"only 1{of} runs"
    ids = ", ".join(str(run.id) for run in trial.pooled[:10]) + (", ..." if count > 10 else "")
    return f"the mean of {count}{of} runs (trials {ids})"
