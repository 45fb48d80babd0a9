"""Describes a confirmation: what the winner is worth, whom it beats, and what is still in doubt."""

from collections.abc import Iterator, Sequence

from tunery.analysis.confirmation import Confirmation, Finalist, confirmation_of
from tunery.display.text import format_table, printable, score_text
from tunery.engine.confirming import leading_trials
from tunery.engine.standings import by_score
from tunery.engine.sweep_state import SweepState
from tunery.model.spec import Confirm, Spec
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted
from tunery.model.values import config_key
from tunery.numerics.winners import Interval


def confirmation_lines(best: TrialState, sweep_state: SweepState) -> list[str]:
    """Return the lines on the sweep's confirmation, or none if it has had none."""
    spec = sweep_state.spec
    if not (sweep_state.reruns and (found := confirmation_of(sweep_state.trials, spec))):
        return []
    assert spec.objective is not None
    metric = printable(spec.objective.metric)
    if (winner := found.winner) is None:
        if found.is_complete:
            return [f"Nothing is confirmed: no fresh run gave {metric} a score."]
        return [f"Nothing is confirmed yet. {_progress(sweep_state)}"]
    at = f" at {counted(found.max_steps, 'step')}" if found.max_steps else ""
    within = (
        f" ({found.confidence:.0%} interval {_range(found.interval)})" if found.interval else ""
    )
    return [
        f"Confirmed{at}: the config of trial {winner.trial} is worth {metric} "
        f"{score_text(found.score)}{within}.",
        *format_table(_rows(found), "  "),
        *_verdicts(found, spec),
        *_remarks_on_best(best, found, sweep_state),
        *([] if found.is_complete else [_progress(sweep_state)]),
    ]


def unconfirmed_leaders(sweep_state: SweepState) -> list[int]:
    """Return the trials that would be finalists now, and have no fresh run at this `max_steps`."""
    spec = sweep_state.spec
    fresh = (run for run in sweep_state.reruns_of("confirm") if run.stage == spec.stage)
    known = {config_key(sweep_state.trial(run.source).config) for run in fresh if run.source}
    top = min(max(len(known) - spec.has_baseline, 1), (spec.confirm or Confirm()).top)
    return [t.id for t in leading_trials(sweep_state, top) if config_key(t.config) not in known]


def _rows(found: Confirmation) -> list[list[str]]:
    rows = [["trial", "in the search", "fresh mean", "runs", "behind the winner by"]]
    for finalist in found.finalists:
        scored = sum(score is not None for score in finalist.scores)
        runs = f"{scored}, and {finalist.failures} failed" if finalist.failures else str(scored)
        behind = f"{finalist.difference:.3g}" if scored and finalist.difference is not None else ""
        if behind and finalist.difference_interval:
            behind += f" ({_range(finalist.difference_interval, digits=3)})"
        name = f"{finalist.trial} (baseline)" if finalist.is_baseline else str(finalist.trial)
        rows.append(
            [
                name,
                score_text(finalist.search_score),
                score_text(finalist.mean if scored else None),
                runs,
                behind,
            ]
        )
    return rows


def _verdicts(found: Confirmation, spec: Spec) -> Iterator[str]:
    """Yield the sentences on whom the winner beats, and on how far the runs can be trusted."""
    compared = [rival for rival in found.rivals if rival.difference is not None]
    if found.has_identical_runs:
        yield (
            "Each config gave the same score on every seed, so there is no interval. Either the "
            f"seed doesn't reach the training, or it has no randomness. {_how_to_seed(spec)}"
        )
    elif found.interval:
        if beaten := [rival for rival in compared if rival.is_beaten]:
            yield f"It really beats {_names(beaten)}."
        if close := [rival for rival in compared if not rival.is_beaten]:
            yield f"These runs can't tell it apart from {_names(close)}."
        if _lacks_seed(spec):
            yield (
                "The command has no {trial.seed}. If the script fixes its own seed, the interval "
                "is too narrow."
            )
    if any(finalist.failures for finalist in found.finalists):
        yield (
            "A failed run counts as the worst fresh score, and its config ranks behind those with "
            "fewer failures."
        )


def _remarks_on_best(
    best: TrialState, found: Confirmation, sweep_state: SweepState
) -> Iterator[str]:
    """Yield the sentences on how the best trial relates to the confirmation."""
    own = sweep_state.trial(best.id)
    if best.pooled and best.pooled[0].origin == "confirm":
        what = "The kept model is" if own.checkpoint else "Its files and metrics are"
        yield f"{what} from trial {own.id}, whose own score is {score_text(own.score)}."
    elif best.origin == "longer":
        yield (
            f"Trial {best.id} was trained longer than that, for {counted(best.step, 'step')}. "
            "Its score is from one run, and is not confirmed."
        )
    else:
        yield (
            f"Trial {best.id} came after this confirmation, and has a better score than any "
            "finalist had. That score is not confirmed."
        )
    if best.origin == "longer" and (rival := _better_longer_run(best, sweep_state)):
        yield f"Trial {rival.id} scores better ({score_text(rival.score)}), but within the noise."
    leaders = map(sweep_state.trial, unconfirmed_leaders(sweep_state))
    later = [
        str(t.id) for t in leaders if t.id != best.id and t.stage == best.stage and not t.source
    ]
    if later and best.origin != "longer":
        yield f"The confirmation lacks {counted(len(later), 'later leader')} ({', '.join(later)})."


def _better_longer_run(best: TrialState, sweep_state: SweepState) -> TrialState | None:
    top = by_score(sweep_state.reruns_of("longer"), sweep_state.spec, 1)
    return next((run for run in top if run.score != best.score and not best.pooled), None)


def _progress(sweep_state: SweepState) -> str:
    fresh = sweep_state.reruns_of("confirm")
    left = sum(run.status not in ENDED for run in fresh)
    return f"The confirmation is incomplete, with {left} of {len(fresh)} fresh runs still to do."


def _lacks_seed(spec: Spec) -> bool:
    recipe = spec.target.recipe
    if not (recipe and recipe.command) or recipe.uses_tunery:
        return False
    return "{trial.seed" not in str(recipe.command)


def _how_to_seed(spec: Spec) -> str:
    if _lacks_seed(spec):
        return "To pass the seed, add {trial.seed} to the command."
    return "A training that sets its own seed should take it from tn.trial().seed or {trial.seed}."


def _names(finalists: Sequence[Finalist]) -> str:
    *most, last = ("the baseline" if f.is_baseline else f"trial {f.trial}" for f in finalists)
    return f"{', '.join(most)} and {last}" if most else last


def _range(interval: Interval, digits: int = 5) -> str:
    return f"{interval[0]:.{digits}g} to {interval[1]:.{digits}g}"
