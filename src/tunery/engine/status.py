"""The statuses and reasons that users see for trials and sweeps.

They can differ from the recorded ones. For example, a trial that is recorded as running is not
running if its controller has died. `is_live` says whether a controller is running the sweep.
"""

from collections import Counter

from tunery.engine.endings import ending_for_halt
from tunery.engine.sweep_state import SweepState
from tunery.model.facts import Status
from tunery.model.trials import ENDED, TrialState


def has_ended(sweep_state: SweepState) -> bool:
    """Return True if the sweep finished or was stopped on purpose."""
    return sweep_state.closed is not None and sweep_state.closed.ending in ("finished", "stopped")


def status_of(trial: TrialState, sweep_state: SweepState, is_live: bool) -> tuple[Status, str]:
    """Return the status to show for a trial, and the reason for it."""
    if trial.status == "running" and not is_live:
        if sweep_state.spec.target.is_outside:
            status: Status = "stopped" if has_ended(sweep_state) else "pending"
            return status, "it was handed out, and its result has not been told"
        ended = ending_for_halt(trial)
        return ended.status, ended.reason
    if trial.status not in ENDED and sweep_state.closed and has_ended(sweep_state):
        # The record keeps it open, so that an extension can go on with it.
        return "stopped", trial.reason or f"{sweep_state.closed.reason} before it began"
    return trial.status, trial.reason


def counts_of(sweep_state: SweepState, is_live: bool) -> Counter[Status]:
    """Return the number of trials that are shown with each status."""
    if is_live and not sweep_state.closed:
        return +sweep_state.counts
    unended = (trial for trial in sweep_state.trials if trial.status not in ENDED)
    counts = Counter(status_of(trial, sweep_state, is_live)[0] for trial in unended)
    return counts + Counter({status: sweep_state.counts[status] for status in ENDED})


def reason_of(sweep_state: SweepState, is_live: bool) -> str | None:
    """Return why the sweep ended, or None while it runs."""
    if sweep_state.closed:
        return sweep_state.closed.reason
    return None if is_live else "its controller was killed, or could not go on"


def state_of(sweep_state: SweepState, is_live: bool) -> str:
    """Return a line such as "Running", or "Ended: the budget of 100 trials is used"."""
    if not (reason := reason_of(sweep_state, is_live)):
        return "Running"
    return f"{'Ended' if has_ended(sweep_state) else 'Unfinished'}: {reason}"


def has_succeeded(sweep_state: SweepState) -> bool:
    """Return True if a trial that has not failed has either ended or got a score."""
    return any(
        trial.status != "failed" and (trial.status in ENDED or trial.score is not None)
        for trial in sweep_state.trials
    )
