"""Orders a sweep's trials from the best down, taking account of confirmations and longer runs.

`model/ranking.py` compares two trials. This file decides which trials are compared, and when a
confirmation's winner takes the place of the trial with the best score.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from heapq import nsmallest

from msgspec.structs import replace

from tunery.model.finalists import FinalRound, deciding_round, final_rounds, has_result
from tunery.model.ranking import pool_repeats, rank_key, winner
from tunery.model.spec import Spec
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import config_key
from tunery.numerics.winners import mean_of, typical_deviation, winner_estimate

_CLEAR_GAP = 2 * math.sqrt(2)
"""Chance seldom puts two single runs further apart than this many standard deviations."""


def standings(trials: Iterable[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """Return at most `count` trials, the best first.

    A confirmed finalist is a copy of the run that has its model. The copy has the finalist's
    estimated score, and the fresh runs as `pooled`.
    """
    trials = list(trials)
    rounds = _rounds_among(trials, spec)
    if (final := deciding_round(rounds)) is None:
        return by_score(trials, spec, count)
    finalists = [_as_confirmed(id, final, spec) for id in final.ranking]
    best = _after_longer_runs(finalists[0], final, rounds, trials, spec)
    best = _newcomer_ahead_of(best, rounds, trials, spec) or best
    leaders = list(distinct([best, *finalists]))
    known = {config_key(trial.config) for trial in leaders}
    others = by_score(trials, spec, count + len(leaders))
    return [*leaders, *(t for t in others if config_key(t.config) not in known)][:count]


def by_score(trials: Iterable[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """Return at most `count` trials by their own scores, as if nothing had been confirmed."""
    found = list(contenders(trials, spec))
    ranked = nsmallest(count, _shortlist(found, spec, count), key=partial(rank_key, spec=spec))
    if not ranked:
        return []
    best = winner(ranked[0], found, spec)
    return [best, *(trial for trial in ranked if trial is not best)][:count]


def contenders(trials: Iterable[TrialState], spec: Spec) -> Iterable[TrialState]:
    """Return the trials that compete by their own scores.

    Under `repeats`, each config's runs are pooled as one. A fresh run never competes. A longer run
    does once it has completed, and then only the better of it and the shorter one is left.
    """
    scored = (
        trial
        for trial in trials
        if trial.score is not None
        and (trial.source is None or (trial.origin == "longer" and trial.status == "completed"))
    )
    if spec.repeats == 1:
        return _best_lengths(list(scored), spec) if spec.stage else scored
    by_config: dict[Hashable, list[TrialState]] = {}
    for trial in scored:
        by_config.setdefault((config_key(trial.config), trial.stage), []).append(trial)
    return _best_lengths([pool_repeats(runs, spec) for runs in by_config.values()], spec)


def distinct(trials: Iterable[TrialState]) -> Iterable[TrialState]:
    """Return the first trial of each config."""
    firsts: dict[Hashable, TrialState] = {}
    for trial in trials:
        firsts.setdefault(config_key(trial.config), trial)
    return firsts.values()


def _best_lengths(trials: list[TrialState], spec: Spec) -> list[TrialState]:
    """Keep only the best run of each config that was trained longer."""
    if not (longer := {config_key(t.config) for t in trials if t.origin == "longer"}):
        return trials
    repeated = [trial for trial in trials if config_key(trial.config) in longer]
    kept = distinct(sorted(repeated, key=partial(rank_key, spec=spec)))
    dropped = {trial.id for trial in repeated} - {trial.id for trial in kept}
    return [trial for trial in trials if trial.id not in dropped]


def _shortlist(trials: list[TrialState], spec: Spec, count: int) -> list[TrialState]:
    """Drop the trials that `count` completed ones beat outright, because a full ranking is slow."""
    if spec.objective is None or spec.repeats > 1:
        return trials
    loss = spec.objective.loss
    least = nsmallest(count, [loss(t.score) for t in trials if t.status == "completed"])
    if len(least) < count or not least:
        return trials
    return [trial for trial in trials if loss(trial.score) <= least[-1]]


def _rounds_among(trials: Sequence[TrialState], spec: Spec) -> list[FinalRound]:
    """Return the rounds that have a winner. Fresh runs count only together with their finalist."""
    if not (fresh := [trial for trial in trials if trial.origin == "confirm"]):
        return []
    by_id = {trial.id: trial for trial in trials}
    runs = (run for run in fresh if run.source in by_id)
    return [each for each in final_rounds(runs, by_id.__getitem__, spec.objective) if each.ranking]


def _as_confirmed(finalist: int, final: FinalRound, spec: Spec) -> TrialState:
    """Return a copy of the run that has a finalist's model, with the scores of its fresh runs."""
    assert spec.objective is not None
    runs, is_winner = final.counted[finalist], finalist == final.ranking[0]
    loss = winner_estimate(final.table) if is_winner else mean_of(final.losses[finalist])
    others = []
    for index in range(len(spec.objectives) - 1):
        scores = (run.others[index] for run in runs if has_result(run))
        known = [score for score in scores if score is not None]
        others.append(mean_of(known) if known else None)
    score = spec.objective.score(loss)
    return replace(final.model_of(finalist), score=score, others=tuple(others), pooled=tuple(runs))


def _after_longer_runs(
    best: TrialState,
    final: FinalRound,
    rounds: Sequence[FinalRound],
    trials: Sequence[TrialState],
    spec: Spec,
) -> TrialState:
    """Return the longer run that takes the place of the confirmed winner, or else that winner.

    The winner's own longer run needs only a better score. Another config has lost once already, so
    it must be ahead by more than the noise, after the winner's run has ended.
    """
    assert spec.objective is not None
    loss, config = spec.objective.loss, config_key(best.config)
    margin = _CLEAR_GAP * typical_deviation(final.table)
    for stage in range(rounds[-1].stage + 1, spec.stage + 1):
        runs = [trial for trial in trials if trial.origin == "longer" and trial.stage == stage]
        own = [run for run in runs if config_key(run.config) == config]
        for run in by_score(own, spec, 1):
            best = run if loss(run.score) < loss(best.score) else best
        for run in by_score(runs, spec, 1) if all(run.status in ENDED for run in own) else ():
            best = run if loss(run.score) < loss(best.score) - margin else best
    return best


def _newcomer_ahead_of(
    best: TrialState, rounds: Sequence[FinalRound], trials: Sequence[TrialState], spec: Spec
) -> TrialState | None:
    """Return a trial that came after the confirmation and beats every finalist's own score."""
    assert spec.objective is not None
    last = rounds[-1].stage
    peers = (t for t in trials if t.stage == last or (t.stage > last and t.source is None))
    confirmed = {config_key(each.trials[id].config) for each in rounds for id in each.ranking}
    for trial in by_score(peers, spec, 1):
        is_better = spec.objective.loss(trial.score) < spec.objective.loss(best.score)
        if is_better and config_key(trial.config) not in confirmed:
            return trial
    return None
