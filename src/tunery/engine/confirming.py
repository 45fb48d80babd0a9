"""Chooses the finalists of a confirmation, and the fresh runs that they still lack."""

from typing import NamedTuple

from tunery.engine.standings import by_score, distinct
from tunery.engine.sweep_state import SweepState
from tunery.model.seeds import derive_seed
from tunery.model.trials import TrialState

_CANDIDATES_PER_FINALIST = 10
"""Several trials may have one config, so this many times `top` are ranked."""


class FreshRun(NamedTuple):
    """A run that a confirmation needs."""

    finalist: TrialState
    seed: int


def leading_trials(sweep_state: SweepState, count: int) -> list[TrialState]:
    """Return the best trials with different configs. Those of the latest length come first.

    The baseline is left out. It is always trained in full, so it would displace better trials.
    """
    spec, most = sweep_state.spec, count * _CANDIDATES_PER_FINALIST
    sound = [trial for trial in sweep_state.trials if trial.status != "failed"]
    latest = by_score((trial for trial in sound if trial.stage == spec.stage), spec, most)
    ranked = distinct([*latest, *(by_score(sound, spec, most) if spec.stage else ())])
    return [sweep_state.trial(t.id) for t in ranked if not spec.is_baseline(t.config)][:count]


def missing_runs(sweep_state: SweepState) -> list[FreshRun]:
    """Return the fresh runs that the `confirm` option calls for, and that don't exist yet.

    Earlier finalists stay, and all get the same seeds. The runs are in order of seed, so that a
    confirmation that is cut short can still compare all finalists.
    """
    spec = sweep_state.spec
    if spec.confirm is None or not sweep_state.has_results:
        return []
    leaders = leading_trials(sweep_state, spec.confirm.top)
    seeds: dict[int, list[int]] = {}
    for run in sweep_state.reruns_of("confirm"):
        if run.stage == spec.stage and run.source:
            seeds.setdefault(run.source, []).append(run.seed)
    shared = list(dict.fromkeys(seed for own in seeds.values() for seed in own))
    shared += [
        derive_seed(spec.seed, f"confirm {spec.stage}", number)
        for number in range(len(shared), spec.confirm.seeds)
    ]
    finalists = distinct([*map(sweep_state.trial, seeds), *leaders, *_baseline(sweep_state)])
    return [
        FreshRun(finalist, seed)
        for number, seed in enumerate(shared)
        for finalist in finalists
        if number >= len(seeds.get(finalist.id, ()))
    ]


def _baseline(sweep_state: SweepState) -> list[TrialState]:
    """Return the baseline's first trial in a list, which is empty if there is none."""
    if not sweep_state.spec.has_baseline:
        return []
    initial = (trial for trial in sweep_state.trials if trial.origin == "initial")
    return [trial for trial in initial if sweep_state.spec.is_baseline(trial.config)][:1]
