"""Describes the longer runs that follow a raise of `max_steps`: how each began, and its result."""

from tunery.display.text import format_table, printable, score_text
from tunery.engine.lengthening import why_it_starts_over
from tunery.engine.sweep_state import SweepState
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted, format_number

_MOST_SHOWN = 10


def longer_run_notices(sweep_state: SweepState, after: int) -> list[str]:
    """Return a line for each longer run whose id is above `after`, on how it begins."""
    runs = [trial for trial in sweep_state.trials[after:] if trial.origin == "longer"]
    lines = []
    for run in runs[:_MOST_SHOWN]:
        steps = counted(run.max_steps or 0, "step")
        if cause := _why_it_started_over(run, sweep_state):
            lines.append(f"Trial {run.source} starts over as trial {run.id}, for {steps}: {cause}.")
        else:
            lines.append(
                f"Trial {run.source} continues as trial {run.id}, from its checkpoint at step "
                f"{format_number(run.inherited)} to {steps}."
            )
    return lines + _rest(runs)


def longer_run_lines(best: TrialState | None, sweep_state: SweepState) -> list[str]:
    """Return a table of the latest longer runs, each beside the trial that it trains on."""
    runs = [run for run in sweep_state.reruns_of("longer") if run.stage == sweep_state.spec.stage]
    rows = [["trial", "had", "as trial", "has", "how"]]
    causes: dict[str, list[str]] = {}
    for run in runs[:_MOST_SHOWN]:
        shorter, how = _source_of(run, sweep_state), "started over"
        if cause := _why_it_started_over(run, sweep_state):
            causes.setdefault(cause, []).append(str(shorter.id))
        else:
            how = f"continued from step {format_number(run.inherited)}"
        rows.append([str(shorter.id), _result(shorter), str(run.id), _result(run), how])
    notes = [
        f"Trial {ids[0]} started over, since {cause}."
        if len(ids) == 1
        else f"Each of trials {', '.join(ids)} started over, since {cause}."
        for cause, ids in causes.items()
    ]
    if best and best.stage < sweep_state.spec.stage and all(run.status in ENDED for run in runs):
        notes.append(f"No longer run did well enough to replace trial {best.id} as the best.")
    return ["Trained longer:", *format_table(rows, "  "), *_rest(runs), *notes] if runs else []


def _why_it_started_over(run: TrialState, sweep_state: SweepState) -> str | None:
    if run.parent:
        return "its longer run lost the checkpoint" if None in run.starts else None
    code = run.code or sweep_state.spec.target.code
    return why_it_starts_over(_source_of(run, sweep_state), code) or "it had no checkpoint"


def _source_of(run: TrialState, sweep_state: SweepState) -> TrialState:
    assert run.source is not None
    return sweep_state.trial(run.source)


def _result(trial: TrialState) -> str:
    """Format a trial's score and step, such as "0.31 at step 9", and its status if unfinished."""
    text = f"{score_text(trial.score)} at step {format_number(trial.step)}"
    if trial.status == "failed" or (trial.status == "completed" and trial.score is None):
        text = f"no score at step {format_number(trial.step)}"
    return printable(text if trial.status == "completed" else f"{text} ({trial.status})")


def _rest(runs: list[TrialState]) -> list[str]:
    count = len(runs) - _MOST_SHOWN
    return [f"There are {counted(count, 'more longer run')}."] if count > 0 else []
