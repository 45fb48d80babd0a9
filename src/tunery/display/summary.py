"""Where a sweep stands, and what to do next."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tunery.analysis.history import Reports, checkpoint_mismatch, schedule_of
from tunery.analysis.outcomes import causes, savings_of
from tunery.analysis.ranking import best_of, front_of, promising_rival, spread_over
from tunery.display.status import (
    balances_of,
    budget_lines,
    is_used_up,
    metric_names,
    named_scores,
    runs_text,
    score_cells,
    waits_of,
    worker_lines,
)
from tunery.display.text import cells_of, exact, printable, score_text, table, tally
from tunery.engine.appearance import counts_of, has_ended, state_of
from tunery.engine.sweep_state import SweepState
from tunery.model.configs import flatten
from tunery.model.trials import TrialState
from tunery.model.units import counted, format_duration, format_number
from tunery.model.values import Json

_MOST_CAUSES = 5
_MOST_IDS = 5
_MOST_RUNNING = 20
_MOST_OF_FRONT = 10


@dataclass(frozen=True)
class Advice:
    """How to run the sweep again, given an option to add and its value, in the caller's terms."""

    again: Callable[[str | None, Json], str]

    @classmethod
    def for_python(cls, path: str) -> "Advice":
        def again(option: str | None, value: Json) -> str:
            added = f", {option}={value or True}" if option else ""
            return f"tn.run(..., path={path!r}{added})"

        return cls(again)


def summary(
    sweep_state: SweepState, place: str, is_live: bool, advice: Advice | None, reports: Reports
) -> list[str]:
    best = best_of(sweep_state.trials, sweep_state.spec)
    sections = (
        _overview(sweep_state, is_live),
        _running(sweep_state) if is_live else [],
        worker_lines(sweep_state) if is_live and not sweep_state.spec.target.is_outside else [],
        _best(best, sweep_state) + checkpoint_lines(best, sweep_state, reports) if best else [],
        front_lines(sweep_state),
        _failures(sweep_state),
        _next_steps(sweep_state, shlex.quote(place), best, advice),
    )
    return [line for section in sections if section for line in ("", *section)][1:]


def _overview(sweep_state: SweepState, is_live: bool) -> list[str]:
    spec, headline = sweep_state.spec, state_of(sweep_state, is_live)
    lines = [
        f"{headline.removesuffix('.')}.",
        f"{tally(counts_of(sweep_state, is_live))}, in {format_duration(sweep_state.time)}.",
    ]
    lines += [f"{line}." for line in budget_lines(sweep_state, sweep_state.time)]
    lines += _savings(sweep_state)
    lines += lack_of_scores(sweep_state)
    if (
        not spec.objective
        and sweep_state.closed
        and any(trial.metrics for trial in sweep_state.trials)
    ):
        lines.append("No trial is the best, since neither `minimize` nor `maximize` is set.")
    if len(codes := {t.code for t in sweep_state.trials if t.code and t.score is not None}) > 1:
        lines.append(f"The scores come from {len(codes)} versions of the code.")
    return lines


def lack_of_scores(sweep_state: SweepState) -> list[str]:
    """Why there is no best trial, where failures don't explain it."""
    if (objective := sweep_state.spec.objective) is None or sweep_state.has_results:
        return []
    metric = printable(objective.metric)
    unfailed = [trial for trial in sweep_state.trials if trial.status != "failed"]
    if any(objective.metric in trial.metrics for trial in unfailed):
        return [f"No trial has a score: {metric} was always NaN."]
    if unfailed and has_ended(sweep_state):
        return [f"No trial has a score: the sweep ended before any gave {metric}."]
    return []


def _savings(sweep_state: SweepState) -> list[str]:
    if (savings := savings_of(sweep_state.trials, sweep_state.spec)) is None:
        return []
    full, ran, would = savings
    if full == 1 != sweep_state.spec.max_steps:
        return [
            "Each trial gave its objective only once, so stopping early saved nothing. "
            "Give it after each epoch, or remove `max_steps`."
        ]
    return [f"With early stopping, training took {ran:,.0f} steps instead of {would:,.0f}."]


def _running(sweep_state: SweepState) -> list[str]:
    rows = [
        [f"trial {trial.id}", f"step {format_number(trial.step)}", *score_cells(trial)]
        for trial in list(sweep_state.running.values())[:_MOST_RUNNING]
    ]
    waits = islice(waits_of(sweep_state), _MOST_RUNNING)
    lines = [*table(rows, "  "), *(f"  trial {id}: {printable(why)}" for id, why in waits)]
    return ["In progress:", *lines] if lines else []


def _best(best: TrialState, sweep_state: SweepState) -> list[str]:
    spec = sweep_state.spec
    by = f" {metric_names(spec)[0]}" if best.others else ""
    runs = f", {runs_text(best, spec)}" if best.pooled else ""
    at = f" after {counted(best.step, 'step')}" if best.step != 1 else ""
    values = flatten(best.config, sweep_state.paths)
    lines = [f"Best{by}: trial {best.id}, {named_scores(best, spec)}{at}{runs}"]
    lines += table([[printable(name), exact(value)] for name, value in values.items()], "  ")
    if best.parent:
        schedule = schedule_of(best, sweep_state.trials)
        steps = ", ".join(format_number(entry["step"]) for entry in schedule[1:])
        lines.append(f"It descends from other trials, with changes of config after steps {steps}.")
    return lines + rival_lines(best, sweep_state)


def checkpoint_lines(trial: TrialState, sweep_state: SweepState, reports: Reports) -> list[str]:
    """Says which step the trial's checkpoint is from, if it is not the one that was scored."""
    mismatch = checkpoint_mismatch(sweep_state.trial(trial.id), reports, sweep_state.spec)
    return [printable(f"The checkpoint of trial {trial.id} is {mismatch}.")] if mismatch else []


def rival_lines(best: TrialState, sweep_state: SweepState) -> list[str]:
    """Names an unfinished trial that scores better, or says that the best is unfinished."""
    if (
        best.status != "completed"
        and sweep_state.counts["completed"]
        and sweep_state.spec.score == "last"
    ):
        return [f"Trial {best.id} is unfinished, but no completed trial ended as well."]
    if best.parent or not (rival := promising_rival(sweep_state.trials, best, sweep_state.spec)):
        return []
    return [
        f"Trial {rival.id} scores better ({score_text(rival.score)}), but is unfinished, "
        f"at step {format_number(rival.step)}."
    ]


def front_lines(sweep_state: SweepState) -> list[str]:
    """The Pareto front as a table, where there are several objectives."""
    spec = sweep_state.spec
    if len(spec.objectives) < 2 or not (front := front_of(sweep_state.trials, spec)):
        return []
    shown, names = (
        spread_over(front, _MOST_OF_FRONT),
        [".".join(path) for path in sweep_state.paths],
    )
    has_runs = spec.repeats > 1
    rows = [["trial", *metric_names(spec), *["runs"] * has_runs, *map(printable, names)]]
    for trial in shown:
        cells = cells_of(flatten(trial.config, sweep_state.paths), names, 20)
        runs = [str(len(trial.pooled))] if has_runs else []
        rows.append([str(trial.id), *score_cells(trial), *runs, *cells])
    size = counted(len(front), "config" if has_runs else "trial")
    part = f", of which {len(shown)} from end to end" if len(shown) < len(front) else ""
    return [f"Pareto front ({size}{part}):", *table(rows, "  ")]


def _failures(sweep_state: SweepState) -> list[str]:
    found = causes(sweep_state.trials)
    lines = ["Failures:"] if found else []
    for reason, trials in found[:_MOST_CAUSES]:
        ids = ", ".join(map(str, trials[:_MOST_IDS])) + (", ..." if len(trials) > _MOST_IDS else "")
        lines.append(f"  {counted(len(trials), 'trial')} ({ids}): {printable(reason)}")
    if len(found) > _MOST_CAUSES:
        lines.append(f"  and {counted(len(found) - _MOST_CAUSES, 'other cause')}")
    return lines


def _doubled(sweep_state: SweepState) -> dict[str, float]:
    """Return a budget that is twice as large, or twice what is spent if that is far more."""
    larger = {
        each.unit: 2 * (each.limit if each.spent < 1.5 * each.limit else each.spent)
        for each in balances_of(sweep_state, sweep_state.time)
    }
    if (budget := sweep_state.spec.budget) and budget.per_hour:
        larger["per_hour"] = budget.per_hour
    return {
        key: int(amount) if amount % 1 == 0 else round(amount, 6) for key, amount in larger.items()
    }


def _next_steps(
    sweep_state: SweepState, folder: str, best: TrialState | None, advice: Advice | None
) -> list[str]:
    spec, steps = sweep_state.spec, []
    failed = next((trial for trial in sweep_state.trials if trial.status == "failed"), None)
    if advice:
        if sweep_state.closed is None or sweep_state.closed.ending != "finished":
            steps.append(["Go on", advice.again(None, None)])
        elif is_used_up(sweep_state):
            steps.append(["Search further", advice.again("budget", _doubled(sweep_state))])
        elif (
            best
            and spec.trials
            and len(sweep_state.trials) >= spec.trials
            and spec.scheduler.name != "replay"
            and not sweep_state.children
        ):
            steps.append(["Search further", advice.again("trials", 2 * spec.trials)])
        if failed and sweep_state.has_results:
            steps.append(["Retry the failures", advice.again("retry_failed", None)])
    if failed:
        steps.append(["See a failure", f"tunery show {folder} {failed.id}"])
    if best:
        steps.append(["See the best trial", f"tunery show {folder} {best.id}"])
    if best and best.others:
        steps.append(["List the front", f"tunery trials {folder} --pareto"])
    steps.append(["List all trials", f"tunery trials {folder}"])
    return table([[f"{label}:", printable(command)] for label, command in steps])
