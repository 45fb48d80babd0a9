"""Runs the commands that only read a sweep's folder.

They are `status`, `best`, `trials`, `show`, `logs` and `timeline`. They work on a live sweep too.
"""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path

import msgspec

from tunery.analysis.outcomes import best_trial, pareto_trials
from tunery.cli.output import print_bytes, print_csv, print_json, write_file
from tunery.display.summary import (
    checkpoint_lines,
    front_lines,
    metric_names,
    named_scores,
    rival_lines,
    runs_text,
    summary,
)
from tunery.display.text import (
    cells_of,
    clipped,
    exact_value,
    format_table,
    printable,
    score_text,
    short_path,
    short_value,
    write,
)
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import SweepError, under
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import format_duration, format_number
from tunery.model.values import Json, flatten
from tunery.results.folder_source import FolderSource
from tunery.results.opening import open_sweep
from tunery.results.reproduction import reproduction
from tunery.results.selection import TrialColumns
from tunery.results.status import status_as_json
from tunery.results.sweep import Sweep
from tunery.results.trial import (
    Columns,
    Trial,
    confirmed_as_json,
    confirmed_text,
    read_trial,
    table_of,
    trial_as_json,
    trial_from_state,
)

_HISTORY_ROWS = 30
_HISTORY_COLUMNS = 6
_FOLLOW_INTERVAL = 0.2


def status(arguments: Namespace) -> int:
    """Run `tunery status`: print a summary of the sweep."""
    source = open_sweep(arguments.folder)
    with source.reading() as sweep_state:
        if arguments.json:
            print_json(status_as_json(sweep_state, source))
        else:
            write(
                summary(sweep_state, source.location, source.is_live, None, source.reports),
                sys.stdout,
            )
    return 0


def best(arguments: Namespace) -> int:
    """Run `tunery best`: print the best trial, its close rivals and any Pareto front."""
    source = open_sweep(arguments.folder)
    if (trial := Sweep(source).best) is None:
        raise SweepError(f"no trial has a score. See `tunery status {source.location}`.")
    with source.reading() as sweep_state:
        if arguments.json:
            confirmed = confirmed_as_json(sweep_state.trial(trial.id), sweep_state)
            print_json(trial_as_json(trial) | {"confirmed": confirmed})
            return 0
        spec, best_outcome = sweep_state.spec, best_trial(sweep_state.trials, sweep_state.spec)
        sections = (
            rival_lines(best_outcome, sweep_state) if best_outcome else [],
            front_lines(sweep_state),
        )
    lines = _trial_lines(read_trial(source, trial.id), source)
    if best_outcome and best_outcome.pooled:
        scores, runs = named_scores(best_outcome, spec), runs_text(best_outcome, spec)
        lines[:0] = [f"Best config: {scores}, {runs}", ""]
    for section in filter(None, sections):
        lines += ["", *section]
    write(lines, sys.stdout)
    return 0


def trials(arguments: Namespace) -> int:
    """Run `tunery trials`: list the trials as a table, JSON or CSV."""
    source = open_sweep(arguments.folder)
    form = "json" if arguments.json else arguments.format
    with source.reading() as sweep_state:
        chosen, columns = _select(sweep_state, source.is_live, arguments)
        found = [] if columns else [trial_from_state(t, sweep_state, source) for t in chosen]
        paths, metrics = list(sweep_state.paths), metric_names(sweep_state.spec)
    if columns:
        _print_columns(columns, form)
    elif form == "json":
        print_json([trial_as_json(trial) for trial in found])
    elif form == "csv":
        print_csv(table_of(found, source))
    else:
        names = [".".join(path) for path in paths]
        has_reruns = any(trial.source for trial in found)
        head = ["trial", "status", "step", *metrics, *["rerun"] * has_reruns, *names]
        rows = [[*map(printable, head), "reason"]]
        for trial in found:
            cells = cells_of(flatten(trial.config, paths), names)
            leading_cells = [
                str(trial.id),
                trial.status,
                format_number(trial.step),
                *map(score_text, trial.scores.values() or [None]),
                *[_rerun_text(trial) or ""] * has_reruns,
            ]
            rows.append([*leading_cells, *cells, printable(trial.reason)])
        write(_clip_to_terminal(format_table(rows)), sys.stdout)
    if arguments.where and not chosen and form == "table":
        write(["No trial meets the condition."], sys.stderr)
    return 0


def _select(
    sweep_state: SweepState, is_live: bool, arguments: Namespace
) -> tuple[list[TrialState], Columns | None]:
    """Return the trials that the flags ask for, in order, with their `--columns` if given."""
    chosen = sweep_state.trials
    if arguments.pareto:
        chosen = pareto_trials(chosen, sweep_state.spec)
    if (arguments.where, arguments.sort, arguments.columns) == (None, None, None):
        return chosen, None
    columns = TrialColumns(sweep_state, is_live)
    with under("--where"):
        chosen = chosen if arguments.where is None else columns.where(chosen, arguments.where)
    with under("--sort"):
        chosen = chosen if arguments.sort is None else columns.sort(chosen, arguments.sort)
    with under("--columns"):
        table = None if arguments.columns is None else columns.table(chosen, arguments.columns)
    return chosen, table


def _print_columns(columns: Columns, form: str) -> None:
    rows = zip(*columns.values(), strict=True)
    if form == "json":
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif form == "csv":
        print_csv(columns)
    else:
        cells = [["" if value is None else _cell(value) for value in row] for row in rows]
        write(_clip_to_terminal(format_table([list(map(printable, columns)), *cells])), sys.stdout)


def _cell(value: Json) -> str:
    """Format a value of a column that the user asked for. Text is not cut."""
    return score_text(value) if isinstance(value, float) and value % 1 else exact_value(value)


def show(arguments: Namespace) -> int:
    """Run `tunery show`: print one trial's details, history and error, and how to rerun it."""
    source = open_sweep(arguments.folder)
    trial = read_trial(source, arguments.id)
    with source.reading() as sweep_state:
        trial_state = sweep_state.trial(trial.id)
        command = reproduction(sweep_state, trial_state, source.folder)
        confirmed = confirmed_as_json(trial_state, sweep_state)
    if arguments.json:
        checkpoint = trial_state.checkpoint and source.address_of(trial_state.checkpoint.path)
        more: dict[str, object] = {"notes": trial.notes, "history": trial.history}
        more |= {"checkpoint": checkpoint, "checkpoint_step": trial.checkpoint_step}
        more |= {"confirmed": confirmed}
        error = trial_state.error if trial.status == "failed" else ""
        more |= {"code": trial_state.code, "error": error or None, "command": command}
        print_json(trial_as_json(trial) | more)
        return 0
    lines = _trial_lines(trial, source) + _history_lines(trial)
    if command:
        lines += ["", "To run it again", f"  {printable(command, multiline=True)}"]
    if trial.status == "failed" and trial_state.error:
        lines += ["", printable(trial_state.error.rstrip(), multiline=True)]
    write(lines, sys.stdout)
    return 0


def logs(arguments: Namespace) -> int:
    """Run `tunery logs`: print a trial's output. With `--follow`, go on until the trial ends."""
    source = open_sweep(arguments.folder)
    log, offset = layout.log_of(arguments.id, arguments.rank), 0
    while True:
        # Check this before printing, so that the last lines are not missed.
        is_over = read_trial(source, arguments.id).status in ENDED or not source.is_live
        source.fetch(log)
        offset = _print_from(source.folder / log, offset)
        if is_over or not arguments.follow:
            break
        time.sleep(_FOLLOW_INTERVAL)
    if not offset:
        whose = f"Rank {arguments.rank} of trial" if arguments.rank else "Trial"
        write([f"{whose} {arguments.id} has printed nothing."], sys.stderr)
    return 0


def timeline(arguments: Namespace) -> int:
    """Run `tunery timeline`: write what ran when, as a Chrome trace."""
    from tunery.analysis.timeline import Timeline, chrome_trace  # No other command here needs it.

    sweep_timeline = Timeline()
    source = open_sweep(arguments.folder, sweep_timeline.observe)
    with source.reading() as sweep_state:
        trace = chrome_trace(
            sweep_timeline, sweep_state.time, "running" if source.is_live else "interrupted"
        )
    text = msgspec.json.encode(trace) + b"\n"
    if arguments.output is None:
        print_bytes(text)
    else:
        write_file(arguments.output, text)
        where = printable(arguments.output)
        write([f"Wrote {where}. Open it in Perfetto, or at chrome://tracing."], sys.stderr)
    return 0


def _print_from(log: Path, offset: int) -> int:
    """Print a log from the byte `offset` on. Return the new offset, or 0 if there is no log."""
    if not log.exists():
        return 0
    with log.open("rb") as file:
        # The log may have shrunk, since the middle of a long log is cut out.
        file.seek(min(offset, file.seek(0, os.SEEK_END)))
        while chunk := file.read(1 << 20):
            sys.stdout.buffer.write(chunk)
        sys.stdout.flush()
        return file.tell()


def _trial_lines(trial: Trial, source: FolderSource) -> list[str]:
    """Format a trial's status, details, config, metrics and notes."""
    with source.reading() as sweep_state:
        trial_state, values = sweep_state.trial(trial.id), flatten(trial.config, sweep_state.paths)
        checkpoint_notes = checkpoint_lines(trial_state, sweep_state, source.reports)
        confirmed = confirmed_as_json(trial_state, sweep_state)
    source.fetch(log := layout.log_of(trial.id))
    details = {
        "score": trial.score,
        "confirmed": confirmed and confirmed_text(confirmed),
        "rerun": _rerun_text(trial),
        "step": trial.step,
        "time": format_duration(trial_state.seconds_at(source.now)),
        "attempts": trial.attempts,
        "parent": None if trial.source else trial.parent,
        "seed": trial_state.seed,
        "code": trial_state.code,
        "checkpoint": trial_state.checkpoint
        and short_path(source.address_of(trial_state.checkpoint.path)),
        "checkpoint step": trial.checkpoint_step if trial.checkpoint_step != trial.step else None,
        "log": short_path(source.address_of(log)) if (source.folder / log).exists() else None,
    }
    reason = f": {printable(trial.reason)}" if trial.reason else ""
    lines = [f"Trial {trial.id}, {trial.status}{reason}"]
    lines += format_table(
        [[name, exact_value(v)] for name, v in details.items() if v is not None], "  "
    )
    lines += checkpoint_notes
    for title, items in (("Config", values), ("Metrics", trial.metrics), ("Notes", trial.notes)):
        if items:
            lines += [
                "",
                title,
                *format_table([[printable(k), exact_value(v)] for k, v in items.items()], "  "),
            ]
    return lines


def _rerun_text(trial: Trial) -> str | None:
    """Say which trial this one trains again, and why. Return None for a trial of the search."""
    if trial.source is None:
        return None
    if trial.origin == "confirm":
        return f"confirms {trial.source}"
    return f"continues {trial.source}" if trial.parent else f"{trial.source} anew, for longer"


def _history_lines(trial: Trial) -> list[str]:
    """Format a trial's reports as a table. A long history is thinned, but keeps its last row."""
    if len(history := trial.history) < 2:
        return []
    objectives = [name for name in trial.scores if name in trial.metrics]
    # A script often prints its settings first, and they would take up all the columns.
    changing = (
        name
        for name, last in trial.metrics.items()
        if any(entry["metrics"].get(name, last) != last for entry in history)
    )
    names = list(dict.fromkeys([*objectives, *changing, *trial.metrics]))[:_HISTORY_COLUMNS]
    stride = -(-len(history) // _HISTORY_ROWS)
    rows = [
        [
            format_number(entry["step"]),
            *(short_value(entry["metrics"].get(name, "")) for name in names),
        ]
        for entry in history[::-stride][::-1]
    ]
    title = "History" if stride == 1 else f"History (one step in {stride}; --json has all)"
    return ["", title, *format_table([["step", *map(printable, names)], *rows], "  ")]


def _clip_to_terminal(lines: list[str]) -> list[str]:
    """Cut the lines at the terminal's width, if there is one. Wrapped rows would be unreadable."""
    width = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    return [clipped(line, width) for line in lines] if width > 3 else lines
