"""Tells the page which trial is the best and why, what failed, and which code the trials ran."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import stdev

from tunery.analysis.outcomes import best_trials, failure_key
from tunery.engine.standings import contenders
from tunery.engine.status import status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.code import WRITTEN
from tunery.model.ranking import scaled_steps
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.units import counted, format_number
from tunery.model.values import Json
from tunery.web.page_cache import PageCache

MAX_REASON_LENGTH = 300
_LEADERS = 12
_MAX_CAUSES = 100
_MAX_EXAMPLES = 5
_IN_THE_TABLE = (" ", "Confirmed", "It really beats", "These runs can't tell")
"""How those lines on a confirmation begin whose content is in the page's table of finalists."""


def json_number(value: Json) -> Json:
    """Turn NaN and infinity, which JSON lacks, into text that JavaScript's `Number` can read."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def shown_scores(trial: TrialState, spec: Spec) -> list[Json]:
    """Return a trial's scores. If NaN or infinity left it without one, give that value as text."""
    scores = list(trial.scores)
    for index, objective in enumerate(spec.objectives[: len(scores)] if None in scores else ()):
        last = trial.metrics.get(objective.metric)
        if scores[index] is None and isinstance(last, float) and not math.isfinite(last):
            scores[index] = json_number(last)
    return scores


def standing_of(sweep_state: SweepState, is_live: bool) -> dict[str, Json]:
    """Return the best trial, the order of the leaders, and the confirmation if there is one."""
    leaders = best_trials(sweep_state.trials, sweep_state.spec, _LEADERS)
    if not leaders:
        return {"best": None, "leaders": [], "confirmation": None}
    best = leaders[0]
    return {
        "best": {
            "id": best.id,
            "score": best.score,
            "runs": len(best.pooled),
            "isConfirmed": _is_confirmed(best),
            "why": _why_best(best, sweep_state, is_live),
        },
        "leaders": [trial.id for trial in leaders],
        "confirmation": _confirmation(best, sweep_state) if sweep_state.reruns else None,
    }


def _is_confirmed(best: TrialState) -> bool:
    return bool(best.pooled) and best.pooled[0].origin == "confirm"


def _why_best(best: TrialState, sweep_state: SweepState, is_live: bool) -> dict[str, Json] | None:
    """Return the trial with the best single score and why it lost, or None if that is `best`."""
    spec, own = sweep_state.spec, sweep_state.trial(best.id)
    if spec.objective is None:
        return None
    loss = spec.objective.loss
    rival = min(sweep_state.trials, key=lambda trial: loss(trial.score))
    if loss(rival.score) >= loss(own.score):
        return None
    status, runs = status_of(rival, sweep_state, is_live)[0], sweep_state.runs_of(rival)
    if status == "failed":
        why = "it failed"
    elif _is_confirmed(best):
        why = f"one run can be lucky, and trial {best.id}'s config did best on fresh seeds"
    elif rival.origin == "confirm":
        why = "it is one fresh run of a confirmation, and those count only by their mean"
    elif status != "completed" and rival.origin == "longer":
        why = "it is a longer run, which counts only once it has completed"
    elif status != "completed" and scaled_steps(rival, spec) < scaled_steps(own, spec):
        why = (
            f"that is from step {format_number(rival.step)}, and an early score may not last. "
            f"Trial {best.id} went on to step {format_number(own.step)}"
        )
    elif spec.repeats > 1 and (pooled := next(iter(contenders(runs, spec)), None)):
        why = f"that is one run, and the mean of its config's runs is {pooled.score:.4g}"
        if len(pooled.pooled) < min(len(best.pooled), spec.repeats):
            count = counted(len(pooled.pooled), "run")
            why = f"its config has only {count} that went as far, against {len(best.pooled)}"
    elif status != "completed":
        why = f"it has not completed, and trial {best.id} has"
    elif rival.config == own.config:
        why = "it is one run of the same config, which is worth less on fresh seeds"
    else:
        why = "it is one run, and its lead over the confirmed config may be luck"
    return {"rival": rival.id, "score": rival.score, "text": why}


def _confirmation(best: TrialState, sweep_state: SweepState) -> dict[str, Json] | None:
    """Return the confirmation's figures, with the sentences that the terminal prints on it."""
    from tunery.analysis.confirmation import confirmation_of
    from tunery.display.confirmation import confirmation_lines

    if (found := confirmation_of(sweep_state.trials, sweep_state.spec)) is None:
        return None
    lines = confirmation_lines(best, sweep_state)
    sentences = [line for line in lines if not line.startswith(_IN_THE_TABLE)]
    return asdict(found) | {"winner": found.winner and found.winner.trial, "sentences": sentences}


def repeats_of(runs: Sequence[TrialState], spec: Spec) -> dict[str, Json]:
    """Return a config's runs, with the mean and the standard deviation of those that count."""
    pooled = next(iter(contenders(runs, spec)), None)
    used = pooled.pooled if pooled else ()
    columns = zip(*(run.scores for run in used), strict=True)
    return {
        "runs": [run.id for run in runs],
        "counted": [run.id for run in used],
        "means": pooled.scores if pooled else [],
        "deviations": [_deviation(scores) for scores in columns],
    }


def _deviation(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return stdev(known) if len(known) == len(scores) > 1 else None


def failures_of(sweep_state: SweepState, cache: PageCache) -> list[dict[str, Json]]:
    """Return each cause of trouble, with its trials.

    A cause's `kind` is `failed`, `diverged` for NaN or infinity, or `retried` for a failed attempt
    of a trial that has not failed.
    """
    spec, trials = sweep_state.spec, sweep_state.trials
    failed = [(trial.id, trial.reason) for trial in trials if trial.status == "failed"]
    diverged = [
        (trial.id, f"{objective.metric} was {'NaN' if score == 'NaN' else 'infinite'}")
        for trial in trials
        if None in trial.scores and trial.status != "failed"
        for objective, score in zip(spec.objectives, shown_scores(trial, spec), strict=False)
        if isinstance(score, str)
    ]
    attempts = cache.failed_attempts
    retried = [(e.trial, e.reason) for e in attempts if trials[e.trial - 1].status != "failed"]
    causes = [*_causes("failed", failed), *_causes("diverged", diverged)]
    return sorted(causes, key=lambda cause: -cause["count"]) + _causes("retried", retried)


def _causes(kind: str, reasons: Iterable[tuple[int, str]]) -> list[dict[str, Json]]:
    """Group trials by the causes in their reasons. Too many causes end in one for all the rest."""
    groups: dict[str, tuple[str, dict[int, None]]] = {}
    for trial, reason in reasons:
        groups.setdefault(failure_key(reason), (reason, {}))[1][trial] = None
    causes = sorted(groups.values(), key=lambda cause: -len(cause[1]))
    if len(rest := causes[_MAX_CAUSES:]) > 1:
        others = {trial: None for _, ids in rest for trial in ids}
        causes[_MAX_CAUSES:] = [(f"{len(rest):,} rarer causes", others)]
    return [
        {
            "kind": kind,
            "reason": reason[:MAX_REASON_LENGTH],
            "count": len(ids),
            "trials": list(ids)[:_MAX_EXAMPLES],
        }
        for reason, ids in causes
    ]


def code_versions(sweep_state: SweepState, cache: PageCache) -> list[dict[str, Json]]:
    """Return the versions of the code that trials ran, each with what changed from the last."""
    versions = []
    earlier: dict[str, str] = {}
    for code, count in Counter(trial.code for trial in sweep_state.trials if trial.code).items():
        parts = cache.code_parts.get(code, {})
        known = {name: digest for name, digest in parts.items() if digest != WRITTEN}
        changed = [name for name, digest in known.items() if earlier.get(name, digest) != digest]
        names = dict.fromkeys(name.partition(":")[2] or name for name in changed)
        versions.append({"code": code, "count": count, "changed": list(names)[:_MAX_EXAMPLES]})
        earlier = known
    return versions
