"""Where a sweep stands, and what to do next."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tunery.analysis.failures import causes
from tunery.analysis.kept import Reports, checkpoint_mismatch
from tunery.analysis.lineage import schedule_of
from tunery.analysis.ranking import best_of, front_of, promising_rival, spread_over
from tunery.analysis.savings import savings_of
from tunery.core.appearance import counts_of, has_ended, state_of
from tunery.core.ledger import Ledger
from tunery.display.budget import balances_of, budget_lines, is_used_up
from tunery.display.hosts import waits_of, worker_lines
from tunery.display.scores import metric_names, named_scores, runs_text, score_cells
from tunery.display.text import cells_of, exact, printable, score_text, table, tally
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
    ledger: Ledger, place: str, is_live: bool, advice: Advice | None, reports: Reports
) -> list[str]:
    best = best_of(ledger.trials, ledger.spec)
    sections = (
        _overview(ledger, is_live),
        _running(ledger) if is_live else [],
        worker_lines(ledger) if is_live and not ledger.spec.target.is_outside else [],
        _best(best, ledger) + checkpoint_lines(best, ledger, reports) if best else [],
        front_lines(ledger),
        _failures(ledger),
        _next_steps(ledger, shlex.quote(place), best, advice),
    )
    return [line for section in sections if section for line in ("", *section)][1:]


def _overview(ledger: Ledger, is_live: bool) -> list[str]:
    spec, state = ledger.spec, state_of(ledger, is_live)
    lines = [
        f"{state.removesuffix('.')}.",
        f"{tally(counts_of(ledger, is_live))}, in {format_duration(ledger.time)}.",
    ]
    lines += [f"{line}." for line in budget_lines(ledger, ledger.time)]
    lines += _savings(ledger)
    lines += lack_of_scores(ledger)
    if not spec.objective and ledger.closed and any(trial.metrics for trial in ledger.trials):
        lines.append("No trial is the best, since neither `minimize` nor `maximize` is set.")
    if len(codes := {t.code for t in ledger.trials if t.code and t.score is not None}) > 1:
        lines.append(f"The scores come from {len(codes)} versions of the code.")
    return lines


def lack_of_scores(ledger: Ledger) -> list[str]:
    """Why there is no best trial, where failures don't explain it."""
    if (objective := ledger.spec.objective) is None or ledger.has_results:
        return []
    metric = printable(objective.metric)
    unfailed = [trial for trial in ledger.trials if trial.status != "failed"]
    if any(objective.metric in trial.metrics for trial in unfailed):
        return [f"No trial has a score: {metric} was always NaN."]
    if unfailed and has_ended(ledger):
        return [f"No trial has a score: the sweep ended before any gave {metric}."]
    return []


def _savings(ledger: Ledger) -> list[str]:
    if (savings := savings_of(ledger.trials, ledger.spec)) is None:
        return []
    full, ran, would = savings
    if full == 1 != ledger.spec.max_steps:
        return [
            "Each trial gave its objective only once, so stopping early saved nothing. "
            "Give it after each epoch, or remove `max_steps`."
        ]
    return [f"With early stopping, training took {ran:,.0f} steps instead of {would:,.0f}."]


def _running(ledger: Ledger) -> list[str]:
    rows = [
        [f"trial {trial.id}", f"step {format_number(trial.step)}", *score_cells(trial)]
        for trial in list(ledger.running.values())[:_MOST_RUNNING]
    ]
    waits = islice(waits_of(ledger), _MOST_RUNNING)
    lines = [*table(rows, "  "), *(f"  trial {id}: {printable(why)}" for id, why in waits)]
    return ["In progress:", *lines] if lines else []


def _best(best: TrialState, ledger: Ledger) -> list[str]:
    spec = ledger.spec
    by = f" {metric_names(spec)[0]}" if best.others else ""
    runs = f", {runs_text(best, spec)}" if best.pooled else ""
    at = f" after {counted(best.step, 'step')}" if best.step != 1 else ""
    values = flatten(best.config, ledger.paths)
    lines = [f"Best{by}: trial {best.id}, {named_scores(best, spec)}{at}{runs}"]
    lines += table([[printable(name), exact(value)] for name, value in values.items()], "  ")
    if best.parent:
        schedule = schedule_of(best, ledger.trials)
        steps = ", ".join(format_number(entry["step"]) for entry in schedule[1:])
        lines.append(f"It descends from other trials, with changes of config after steps {steps}.")
    return lines + rival_lines(best, ledger)


def checkpoint_lines(trial: TrialState, ledger: Ledger, reports: Reports) -> list[str]:
    """Says which step the trial's checkpoint is from, if it is not the one that was scored."""
    mismatch = checkpoint_mismatch(ledger.trial(trial.id), reports, ledger.spec)
    return [printable(f"The checkpoint of trial {trial.id} is {mismatch}.")] if mismatch else []


def rival_lines(best: TrialState, ledger: Ledger) -> list[str]:
    """Names an unfinished trial that scores better, or says that the best is unfinished."""
    if best.status != "completed" and ledger.counts["completed"] and ledger.spec.score == "last":
        return [f"Trial {best.id} is unfinished, but no completed trial ended as well."]
    if best.parent or not (rival := promising_rival(ledger.trials, best, ledger.spec)):
        return []
    return [
        f"Trial {rival.id} scores better ({score_text(rival.score)}), but is unfinished, "
        f"at step {format_number(rival.step)}."
    ]


def front_lines(ledger: Ledger) -> list[str]:
    """The Pareto front as a table, where there are several objectives."""
    spec = ledger.spec
    if len(spec.objectives) < 2 or not (front := front_of(ledger.trials, spec)):
        return []
    shown, names = spread_over(front, _MOST_OF_FRONT), [".".join(path) for path in ledger.paths]
    has_runs = spec.repeats > 1
    rows = [["trial", *metric_names(spec), *["runs"] * has_runs, *map(printable, names)]]
    for trial in shown:
        cells = cells_of(flatten(trial.config, ledger.paths), names, 20)
        runs = [str(len(trial.pooled))] if has_runs else []
        rows.append([str(trial.id), *score_cells(trial), *runs, *cells])
    size = counted(len(front), "config" if has_runs else "trial")
    part = f", of which {len(shown)} from end to end" if len(shown) < len(front) else ""
    return [f"Pareto front ({size}{part}):", *table(rows, "  ")]


def _failures(ledger: Ledger) -> list[str]:
    found = causes(ledger.trials)
    lines = ["Failures:"] if found else []
    for reason, trials in found[:_MOST_CAUSES]:
        ids = ", ".join(map(str, trials[:_MOST_IDS])) + (", ..." if len(trials) > _MOST_IDS else "")
        lines.append(f"  {counted(len(trials), 'trial')} ({ids}): {printable(reason)}")
    if len(found) > _MOST_CAUSES:
        lines.append(f"  and {counted(len(found) - _MOST_CAUSES, 'other cause')}")
    return lines


def _doubled(ledger: Ledger) -> dict[str, float]:
    """Return a budget that is twice as large, or twice what is spent if that is far more."""
    larger = {
        each.unit: 2 * (each.limit if each.spent < 1.5 * each.limit else each.spent)
        for each in balances_of(ledger, ledger.time)
    }
    if (budget := ledger.spec.budget) and budget.per_hour:
        larger["per_hour"] = budget.per_hour
    return {
        key: int(amount) if amount % 1 == 0 else round(amount, 6) for key, amount in larger.items()
    }


def _next_steps(
    ledger: Ledger, folder: str, best: TrialState | None, advice: Advice | None
) -> list[str]:
    spec, steps = ledger.spec, []
    failed = next((trial for trial in ledger.trials if trial.status == "failed"), None)
    if advice:
        if ledger.closed is None or ledger.closed.ending != "finished":
            steps.append(["Go on", advice.again(None, None)])
        elif is_used_up(ledger):
            steps.append(["Search further", advice.again("budget", _doubled(ledger))])
        elif (
            best
            and spec.trials
            and len(ledger.trials) >= spec.trials
            and spec.scheduler.name != "replay"
            and not ledger.children
        ):
            steps.append(["Search further", advice.again("trials", 2 * spec.trials)])
        if failed and ledger.has_results:
            steps.append(["Retry the failures", advice.again("retry_failed", None)])
    if failed:
        steps.append(["See a failure", f"tunery show {folder} {failed.id}"])
    if best:
        steps.append(["See the best trial", f"tunery show {folder} {best.id}"])
    if best and best.others:
        steps.append(["List the front", f"tunery trials {folder} --pareto"])
    steps.append(["List all trials", f"tunery trials {folder}"])
    return table([[f"{label}:", printable(command)] for label, command in steps])
