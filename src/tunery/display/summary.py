"""The text that says where a sweep stands: its scores, budget and workers, and what to do next.

`summary` is printed when a sweep ends. Its parts are also used by the progress displays, the
commands that read a sweep, and the dashboard.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from tunery.analysis.history import Reports, checkpoint_mismatch, schedule_of
from tunery.analysis.luck import is_partly_luck
from tunery.analysis.outcomes import (
    baseline_trial,
    best_trial,
    group_failures,
    pareto_trials,
    promising_rival,
    savings_of,
    spread_over_front,
)
from tunery.display.confirmation import confirmation_lines, unconfirmed_leaders
from tunery.display.longer import longer_run_lines
from tunery.display.text import (
    cells_of,
    exact_value,
    format_counts,
    format_table,
    printable,
    score_text,
)
from tunery.engine.slots import HostSlots
from tunery.engine.spending import Balance, balances
from tunery.engine.status import counts_of, has_ended, state_of
from tunery.engine.sweep_state import SweepState
from tunery.model.facts import OVERWRITING
from tunery.model.spec import Spec, amount_of
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted, format_duration, format_number, format_size
from tunery.model.values import Json, flatten

_MOST_SHOWN = 20
_TITLES = {"cpus": "CPUs", "gpus": "GPUs", "tpus": "TPUs", "memory": "memory"}

_MOST_CAUSES = 5
_MOST_IDS = 5
_MOST_RUNNING = 20
_MOST_OF_FRONT = 10
_LUCK = (
    "The scores look noisy. If they depend on the seed, the best of them is likely too good, and "
    "another config may be better. Confirming on fresh seeds would show."
)


@dataclass(frozen=True)
class RerunAdvice:
    """Says how to run the sweep again, as Python or as a command, to suit how it was started."""

    again: Callable[[str | None, Json], str]
    """Takes an option to add, or None, and its value. Returns the code or the command."""

    @classmethod
    def for_python(cls, path: str) -> "RerunAdvice":
        def again(option: str | None, value: Json) -> str:
            added = f", {option}={value or True}" if option else ""
            return f"tn.run(..., path={path!r}{added})"

        return cls(again)


def summary(
    sweep_state: SweepState,
    location: str,
    is_live: bool,
    advice: RerunAdvice | None,
    reports: Reports,
) -> list[str]:
    """Return the lines of a sweep's summary.

    `location` is its folder, for the suggested commands.
    """
    best = best_trial(sweep_state.trials, sweep_state.spec)
    is_lucky = bool(best and not is_live and _is_lucky(sweep_state, reports))
    target = sweep_state.spec.target
    has_workers = is_live and not (target.is_outside or target.is_unknown)
    sections = (
        _overview(sweep_state, is_live),
        _running(sweep_state) if is_live else [],
        worker_lines(sweep_state) if has_workers else [],
        _best(best, sweep_state) + checkpoint_lines(best, sweep_state, reports) if best else [],
        confirmation_lines(best, sweep_state) if best else [],
        [_LUCK] if is_lucky else [],
        longer_run_lines(best, sweep_state),
        front_lines(sweep_state),
        _failures(sweep_state),
        _overwriting(sweep_state),
        _next_steps(sweep_state, shlex.quote(location), best, advice, is_lucky),
    )
    return [line for section in sections if section for line in ("", *section)][1:]


def metric_names(spec: Spec) -> list[str]:
    """Return the column titles of the objectives, or "score" if there is none."""
    return [printable(objective.metric) for objective in spec.objectives] or ["score"]


def score_cells(trial: TrialState) -> list[str]:
    """Format the trial's score on each objective. A mean of runs has its standard deviation."""
    cells = [score_text(score) for score in trial.scores]
    if len(trial.pooled) > 1 and not _is_confirmed(trial):
        for index, mean in enumerate(trial.scores):
            if mean is not None:
                gaps = ((run.scores[index] or 0) - mean for run in trial.pooled)
                cells[index] += f" (sd {math.hypot(*gaps) / math.sqrt(len(trial.pooled) - 1):.2g})"
    return cells


def named_scores(trial: TrialState, spec: Spec) -> str:
    """Format the trial's scores with their names, such as "loss 0.3, latency 12"."""
    return ", ".join(map("{} {}".format, metric_names(spec), score_cells(trial)))


def runs_text(trial: TrialState, spec: Spec) -> str:
    """Describe a pooled trial's runs, such as "the mean of 3 runs (trials 4, 5, 6)"."""
    count = len(trial.pooled)
    of = f" of {spec.repeats}" if count < spec.repeats else ""
    if _is_confirmed(trial):
        return f"as estimated from {count} fresh runs"
    if count == 1:
        return f"only 1{of} runs"
    ids = ", ".join(str(run.id) for run in trial.pooled[:10]) + (", ..." if count > 10 else "")
    return f"the mean of {count}{of} runs (trials {ids})"


def _is_confirmed(trial: TrialState) -> bool:
    return bool(trial.pooled) and trial.pooled[0].origin == "confirm"


def _is_lucky(sweep_state: SweepState, reports: Reports) -> bool:
    """Tell whether the best score is partly luck, in a sweep that no confirmation speaks for."""
    if sweep_state.reruns_of("confirm") or sweep_state.spec.target.is_outside:
        return False
    return is_partly_luck(sweep_state.trials, sweep_state.spec, reports)


def balances_of(sweep_state: SweepState, now: float) -> list[Balance]:
    """Return what is spent and what is left of each limit of the budget."""
    return balances(sweep_state.spec.budget, sweep_state.spending, max(now, sweep_state.time))


def is_used_up(sweep_state: SweepState) -> bool:
    """Tell whether any limit of the budget has been reached."""
    return any(not balance.left for balance in balances_of(sweep_state, sweep_state.time))


def budget_lines(sweep_state: SweepState, now: float) -> list[str]:
    """Return a line such as "Budget: 12.5 of 30 trainings spent, 17.5 left", if there is one."""
    parts = [
        f"{_figure(balance.spent)} of {amount_of(balance.unit, balance.limit)} spent, "
        f"{_figure(balance.left) if balance.left else 'none'} left"
        for balance in balances_of(sweep_state, now)
    ]
    return [f"Budget: {'; '.join(parts)}"] if parts else []


def budget_as_json(sweep_state: SweepState, now: float) -> dict[str, Json] | None:
    """Return the limit, the spending and what is left by unit, or None without a budget."""
    return {
        balance.unit: {
            "limit": balance.limit,
            "spent": round(balance.spent, 9),
            "left": round(balance.left, 9),
        }
        for balance in balances_of(sweep_state, now)
    } or None


def _figure(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


class WorkerStatus(NamedTuple):
    """One host's resources by kind, and the trials that run on it."""

    name: str
    total: dict[str, float]
    free: dict[str, float]
    trials: list[int]


def workers_of(sweep_state: SweepState) -> list[WorkerStatus]:
    hosts = {name: HostSlots(host) for name, host in sweep_state.hosts.items()}
    totals = {name: _amounts(slots) for name, slots in hosts.items()}
    trials: defaultdict[str, dict[int, None]] = defaultdict(dict)
    for trial in sweep_state.running.values():
        assert trial.allocation is not None
        for seat in trial.allocation.seats:
            if seat.host in hosts:
                hosts[seat.host].count(trial.allocation, seat, +1)
                trials[seat.host][trial.id] = None
    return [
        WorkerStatus(name, totals[name], _amounts(hosts[name]), [*trials[name]]) for name in hosts
    ]


def waits_of(sweep_state: SweepState) -> Iterator[tuple[int, str]]:
    """Yield the id of each trial that is waiting to run, with the reason."""
    first = next(iter(sweep_state.queued), None)
    for trial in sweep_state.queued.values():
        yield trial.id, trial.reason if trial.id == first else f"in line behind trial {first}"
    for trial in sweep_state.unstarted.values():
        yield trial.id, "waiting for the scheduler to start it, once there is room"


def worker_lines(sweep_state: SweepState) -> list[str]:
    """Return a table of the workers, with their free resources and their trials."""
    workers = workers_of(sweep_state)
    kinds = [kind for kind in _TITLES if any(worker.total[kind] for worker in workers)]
    rows = [["worker", *(f"free {_TITLES[kind]}" for kind in kinds), "trials"]]
    for name, total, free, trials in workers[:_MOST_SHOWN]:
        shares = [_share(kind, free[kind], total[kind]) for kind in kinds]
        rows.append([printable(name), *shares, ", ".join(map(str, trials)) or "idle"])
    if len(workers) > 1:
        sums = [[sum(w.free[k] for w in workers), sum(w.total[k] for w in workers)] for k in kinds]
        shares = [_share(kind, *both) for kind, both in zip(kinds, sums, strict=True)]
        rows.append([f"all {len(workers)}", *shares, counted(len(sweep_state.running), "trial")])
    lines = ["Workers:", *format_table(rows, "  ")] if workers else ["No worker has joined."]
    return lines + [f"Asked for: {printable(sweep_state.awaited)}"] * bool(sweep_state.awaited)


def _amounts(slots: HostSlots) -> dict[str, float]:
    free = slots.free
    return {kind: getattr(free, kind) for kind in _TITLES}


def _share(kind: str, free: float, total: float) -> str:
    if kind == "memory":
        return f"{format_size(int(free))} of {format_size(int(total))}"
    return f"{format_number(round(free, 3))} of {format_number(total)}"


def _overview(sweep_state: SweepState, is_live: bool) -> list[str]:
    spec, headline = sweep_state.spec, state_of(sweep_state, is_live)
    lines = [
        f"{headline.removesuffix('.')}.",
        f"{format_counts(counts_of(sweep_state, is_live))}, "
        f"in {format_duration(sweep_state.time)}.",
    ]
    if fresh := sweep_state.reruns_of("confirm"):
        lines.append(f"That includes {counted(len(fresh), 'fresh run')} to confirm the best.")
    lines += [f"{line}." for line in budget_lines(sweep_state, sweep_state.time)]
    lines += _learned_length(sweep_state) + _savings(sweep_state)
    lines += no_scores_lines(sweep_state)
    if (
        not spec.objective
        and sweep_state.closed
        and any(trial.metrics for trial in sweep_state.trials)
    ):
        lines.append("No trial is the best, since neither `minimize` nor `maximize` is set.")
    if len(codes := {t.code for t in sweep_state.trials if t.code and t.score is not None}) > 1:
        lines.append(f"The scores come from {len(codes)} versions of the code.")
    return lines


def no_scores_lines(sweep_state: SweepState) -> list[str]:
    """Return a line on why there is no best trial, unless failures explain it."""
    if (objective := sweep_state.spec.objective) is None or sweep_state.has_results:
        return []
    metric = printable(objective.metric)
    unfailed = [trial for trial in sweep_state.trials if trial.status != "failed"]
    if any(objective.metric in trial.metrics for trial in unfailed):
        return [f"No trial has a score: {metric} was always NaN."]
    if unfailed and has_ended(sweep_state):
        return [f"No trial has a score: the sweep ended before any gave {metric}."]
    return []


def _learned_length(sweep_state: SweepState) -> list[str]:
    """Return a line on the length of a training, if the sweep had to learn it."""
    if not sweep_state.spec.learns_length:
        return []
    completed = (t for t in sweep_state.trials if t.status == "completed" and t.score is not None)
    if not (steps := max((trial.step for trial in completed), default=0)):
        return []
    return [f"A training takes {counted(steps, 'step')}, as learned from finished trials."]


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
    lines = [*format_table(rows, "  "), *(f"  trial {id}: {printable(why)}" for id, why in waits)]
    return ["In progress:", *lines] if lines else []


def _best(best: TrialState, sweep_state: SweepState) -> list[str]:
    spec = sweep_state.spec
    by = f" {metric_names(spec)[0]}" if best.others else ""
    runs = f", {runs_text(best, spec)}" if best.pooled else ""
    at = f" after {counted(best.step, 'step')}" if best.step != 1 else ""
    values = flatten(best.config, sweep_state.paths)
    lines = [f"Best{by}: trial {best.id}, {named_scores(best, spec)}{at}{runs}"]
    lines += format_table(
        [[printable(name), exact_value(value)] for name, value in values.items()], "  "
    )
    if len(schedule := schedule_of(best, sweep_state.trials)) > 1:
        steps = ", ".join(format_number(entry["step"]) for entry in schedule[1:])
        lines.append(f"It descends from other trials, with changes of config after steps {steps}.")
    if _is_confirmed(best):
        return lines
    lines += _tie_lines(best, sweep_state) + _baseline_lines(best, sweep_state)
    return lines + _unfinished_lines(best, sweep_state)


def _tie_lines(best: TrialState, sweep_state: SweepState) -> list[str]:
    """Return a line if other configs have exactly the best score, as rounded scores often do."""
    completed = (t for t in sweep_state.trials if t.status == "completed" and t.origin != "confirm")
    tied = [t.id for t in completed if t.scores == best.scores and t.config != best.config]
    if best.pooled or not tied:
        return []
    ids = ", ".join(map(str, tied[:_MOST_IDS])) + (", ..." if len(tied) > _MOST_IDS else "")
    return [f"It is tied with {counted(len(tied), 'other trial')} ({ids})."]


def _baseline_lines(best: TrialState, sweep_state: SweepState) -> list[str]:
    """Return a line on how much the best trial gained over the first config of `initial`."""
    spec = sweep_state.spec
    if (baseline := baseline_trial(sweep_state.trials, spec)) is None or not spec.objective:
        return []
    name = f"the baseline (trial {baseline.id})"
    if spec.is_baseline(best.config):
        return [f"No trial beat {name}."] if len(sweep_state.trials) > spec.repeats else []
    if baseline.status != "completed" or baseline.score is None or best.score is None:
        state = "has no score" if baseline.status == "completed" else "did not complete"
        return [f"There is no gain to give, because {name} {state}."]
    gain = spec.objective.loss(baseline.score) - spec.objective.loss(best.score)
    share = f" ({100 * abs(gain / baseline.score):.3g}%)" if baseline.score else ""
    verdict = (
        f"{abs(gain):.4g}{share} {'better' if gain > 0 else 'worse'} than" if gain else "equal to"
    )
    after = f" after only {counted(baseline.step, 'step')}" if baseline.stage < best.stage else ""
    return [f"That is {verdict} {name}, which has {named_scores(baseline, spec)}{after}."]


def checkpoint_lines(trial: TrialState, sweep_state: SweepState, reports: Reports) -> list[str]:
    """Return a line that names the checkpoint's step, if that is not the scored step."""
    mismatch = checkpoint_mismatch(sweep_state.trial(trial.id), reports, sweep_state.spec)
    return [printable(f"The checkpoint of trial {trial.id} is {mismatch}.")] if mismatch else []


def rival_lines(best: TrialState, sweep_state: SweepState) -> list[str]:
    """Return the lines on how the best trial compares with its closest rivals, if any."""
    unfinished = [] if _is_confirmed(best) else _unfinished_lines(best, sweep_state)
    return unfinished + confirmation_lines(best, sweep_state)


def _unfinished_lines(best: TrialState, sweep_state: SweepState) -> list[str]:
    """Return a line if the best trial is unfinished, or if an unfinished trial scores better."""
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
    """Return the Pareto front as a table, if there are several objectives."""
    spec = sweep_state.spec
    if len(spec.objectives) < 2 or not (front := pareto_trials(sweep_state.trials, spec)):
        return []
    shown, names = (
        spread_over_front(front, _MOST_OF_FRONT),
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
    return [f"Pareto front ({size}{part}):", *format_table(rows, "  ")]


def _overwriting(sweep_state: SweepState) -> list[str]:
    """Repeat the warning that trials overwrite a file, since the winner's copy may be lost."""
    found = [text for text in sweep_state.warnings if text.startswith(OVERWRITING)]
    return [f"Warning: {printable(text)}" for text in found[-1:]]


def _failures(sweep_state: SweepState) -> list[str]:
    found = group_failures(sweep_state.trials)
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
        balance.unit: 2 * (balance.limit if balance.spent < 1.5 * balance.limit else balance.spent)
        for balance in balances_of(sweep_state, sweep_state.time)
    }
    if (budget := sweep_state.spec.budget) and budget.per_hour:
        larger["per_hour"] = budget.per_hour
    return {
        key: int(amount) if amount % 1 == 0 else round(amount, 6) for key, amount in larger.items()
    }


def _how_to_confirm(spec: Spec, folder: str, advice: RerunAdvice | None) -> str:
    """Return `tunery confirm`, or else the sweep's own call if its record is not enough."""
    recipe, options = spec.target.recipe, spec.run_options
    if recipe and recipe.directory and not (options and options.has_stop_function):
        return f"tunery confirm {folder}"
    return advice.again("confirm", None) if advice else "run it again with confirm=True"


def _next_steps(
    sweep_state: SweepState,
    folder: str,
    best: TrialState | None,
    advice: RerunAdvice | None,
    is_lucky: bool,
) -> list[str]:
    """Return a table of the commands that the user may want next."""
    spec, steps = sweep_state.spec, []
    failed = next((trial for trial in sweep_state.trials if trial.status == "failed"), None)
    fresh = sweep_state.reruns_of("confirm")
    if any(run.status not in ENDED for run in fresh):
        # A run of `tunery confirm` is not held back by a budget that is used up.
        is_held = spec.only_confirms or has_ended(sweep_state)
        if is_held and not sweep_state.running:
            steps.append(["Finish confirming", _how_to_confirm(spec, folder, advice)])
    elif is_lucky or (fresh and unconfirmed_leaders(sweep_state)):
        steps.append(["Confirm the best", _how_to_confirm(spec, folder, advice)])
    if advice:
        if sweep_state.closed is None or sweep_state.closed.ending != "finished":
            steps.append(["Go on", advice.again(None, None)])
        elif is_used_up(sweep_state) or (spec.budget and spec.confirm and not spec.trials):
            steps.append(["Search further", advice.again("budget", _doubled(sweep_state))])
        elif (
            best
            and spec.trials
            and sweep_state.originals >= spec.trials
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
    return format_table([[f"{label}:", printable(command)] for label, command in steps])
