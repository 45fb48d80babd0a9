"""Chooses the trials that go on when a sweep is run again with a larger `max_steps`.

Each gets a longer run, which is a new trial. So the shorter trial keeps its score and its
checkpoint, whatever becomes of the longer one.
"""

from tunery.engine.standings import by_score, standings
from tunery.engine.sweep_state import SweepState
from tunery.model.trials import ENDED, TrialState

_LEAST_CONFIGS = 3
"""How many of the best configs go on, unless `confirm` has a larger `top`."""
_CAUSES = {
    "length": "its training was given `max_steps`, which may have set its schedule",
    "restore": "its training never asks for its checkpoint",
    "unknown": "the release that ran it did not record whether `max_steps` set its schedule",
}


def best_to_go_on(sweep_state: SweepState) -> list[TrialState]:
    """Return the runs of the best completed configs, or of the best config if none completed."""
    spec = sweep_state.spec
    count = max(_LEAST_CONFIGS, spec.confirm.top if spec.confirm else 0)
    ranked = standings(sweep_state.trials, spec, count + 1)
    # A baseline is a finalist however poor it is. Unless it wins, it needs a place of its own.
    if not any(spec.is_baseline(t.config) for t in by_score(sweep_state.trials, spec, count)):
        ranked[1:] = [trial for trial in ranked[1:] if not spec.is_baseline(trial.config)]
    ranked = [trial for trial in ranked[:count] if trial.status != "failed"]
    chosen = [trial for at, trial in enumerate(ranked) if not at or trial.status == "completed"]
    runs = (run for trial in chosen for run in sweep_state.runs_of(sweep_state.trial(trial.id)))
    return [run for run in runs if run.score is not None and run.status != "failed"]


def left_unfinished(sweep_state: SweepState) -> list[TrialState]:
    """Return the unfinished trials of an earlier length. Fresh runs finish at their own length."""
    return [
        trial
        for trial in sweep_state.trials
        if trial.stage < sweep_state.spec.stage
        and trial.status not in ENDED
        and trial.origin != "confirm"
    ]


def ended_by_itself(trial: TrialState) -> bool:
    """Return True if the trial completed for a reason that a larger `max_steps` won't change."""
    if trial.status != "completed" or trial.unextendable == "length" or trial.max_steps is None:
        return False
    # A training that reports only now and then may have run past its last report.
    reports = trial.trend.count + 1 if trial.trend else 1
    return trial.step + trial.step / reports <= trial.max_steps


def why_it_starts_over(shorter: TrialState, code: str | None) -> str | None:
    """Return why a longer run of `code` can't use a trial's checkpoint, or None if it can."""
    if shorter.unextendable == "length" or (shorter.unextendable and shorter.checkpoint):
        return _CAUSES[shorter.unextendable]
    if shorter.code not in (None, code):
        return "the code has changed since it ran"
    return None if shorter.checkpoint else "it has no checkpoint"
