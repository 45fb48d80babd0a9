"""How trials rank where they are first judged says little of how they rank later."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from statistics import mode

from tunery.analysis.advice.evidence import History
from tunery.analysis.history import curve_of
from tunery.model.spec import Spec
from tunery.model.trials import Curve, TrialState
from tunery.model.units import format_number
from tunery.model.values import Step

_LEAST_PAIRS = 20
_MOST_HISTORIES = 100
_MOST_ENTRIES = 50_000
"""Like the histories, for each step that is looked at."""
_MOST_RUNGS = 2
"""Between the early step and the late one."""
_WEAK = 0.3
_USEFUL = 0.6
"""A correlation that has to be ruled out."""
_SURE = 2.0
"""Standard errors."""


def misleading_early_ranks(trials: list[TrialState], spec: Spec, history: History) -> Iterator[str]:
    if spec.clock != "step" or not spec.max_steps or spec.length or len(trials) < _LEAST_PAIRS:
        return
    cuts = [trial.step for trial in trials if trial.status != "completed"]
    stops_early = spec.scheduler.name != "fifo" and bool(cuts)
    early = mode(cuts) if stops_early else math.ceil(spec.max_steps / 9)
    late = sorted(trial.step for trial in trials)[-_LEAST_PAIRS]
    if late < 2 * early:
        return
    between = Counter(cut for cut in cuts if early < cut < late).most_common(_MOST_RUNGS)
    steps = [early, *sorted(step for step, _ in between), late]
    samples = [list(_losses_at(steps[: n + 1], trials, spec, history)) for n in range(len(steps))]
    if min(map(len, samples)) < _LEAST_PAIRS:
        return
    from tunery.analysis.advice.survivors import correlation_among_all

    estimate = correlation_among_all(samples, _SURE)
    if estimate is None or estimate.likely >= _WEAK or estimate.at_most >= _USEFUL:
        return
    first, last = format_number(early), format_number(late)
    mend = (
        f"Good trials may have been stopped. Next time, set `min_steps` above {first}, or "
        "`scheduler` to fifo."
        if stops_early
        else "Stopping trials that early would lose good ones."
    )
    yield (
        f"Ranks at step {first} say little of ranks at step {last}: their correlation is about "
        f"{estimate.likely:.2f}, judging by {len(samples[-1])} trials. {mend}"
    )


def _losses_at(
    steps: Sequence[Step], trials: list[TrialState], spec: Spec, history: History
) -> Iterator[list[float]]:
    """As the scheduler saw them, for a sample of the trials that reached the last of the steps."""
    reached = [trial for trial in trials if trial.step >= steps[-1]]
    objective, entries_read = spec.objectives[0], 0
    for trial in Random(0).sample(reached, min(len(reached), _MOST_HISTORIES)):
        entries = history(trial.id)
        values = curve_of(entries, objective.metric)
        scores = [_score_at(step, values, spec) for step in steps]
        if None not in scores:
            yield [objective.loss(score) for score in scores]
        if (entries_read := entries_read + len(entries)) > _MOST_ENTRIES:
            return


def _score_at(step: Step, values: dict[Step, float], spec: Spec) -> float | None:
    curve = Curve(spec.objectives[0], spec.score)
    for reached, value in values.items():
        if spec.score != "last":
            curve.add(reached, value)
        if reached >= step:
            return value if spec.score == "last" else curve.score
    return None
