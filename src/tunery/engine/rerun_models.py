"""Decides which checkpoints a sweep's reruns need, and which they have made unnecessary."""

from dataclasses import dataclass, field

from tunery.engine.standings import standings
from tunery.engine.sweep_state import SweepState
from tunery.model.finalists import deciding_round, final_rounds
from tunery.model.ranking import pool_repeats, rank_key
from tunery.model.spec import Keep
from tunery.model.trials import ENDED


@dataclass
class RerunModels:
    """How reruns change the order in which checkpoints are discarded. Trials are named by id."""

    kept: set[int] = field(default_factory=set)
    """The trials whose checkpoints stay, whatever their rank."""
    winners: set[int] = field(default_factory=set)
    """Those of them that stay for good, and so count toward the number in `keep`."""
    minor: set[int] = field(default_factory=set)
    """The trials whose checkpoints go first: fresh runs, and those that a longer run has beaten."""
    rank_to_beat: tuple[float, ...] | None = None
    """If a confirmed winner is kept, the rank with which a later trial would take its place."""


def rerun_models(sweep_state: SweepState, keep: Keep) -> RerunModels:
    """Return what the reruns call for now. This looks only at them and at their sources."""
    spec, models = sweep_state.spec, RerunModels()
    reruns = list(map(sweep_state.trial, sweep_state.reruns))
    sources = {run.source: sweep_state.trial(run.source) for run in reruns if run.source}
    for run in reruns:
        assert run.source is not None
        if run.origin == "confirm":
            models.minor.add(run.id)
        elif run.status not in ENDED:
            models.kept.add(run.source)
        elif run.checkpoint and rank_key(run, spec) < rank_key(sources[run.source], spec):
            models.minor.add(run.source)

    rounds = final_rounds(reruns, sweep_state.trial, spec.objective)
    for each in rounds:
        if not each.is_complete:  # Any finalist may still win.
            models.kept.update(each.model_of(id).id for id in each.runs)
    if final := deciding_round(rounds):
        involved = sources | {run.id: run for run in reruns}
        [best] = standings((involved[id] for id in sorted(involved)), spec, 1)
        # The winner's model stays even if it has been overtaken, since it may be the best again.
        models.winners = {best.id, final.model_of(final.ranking[0]).id}
        models.kept |= models.winners
        finalists = (pool_repeats(sweep_state.runs_of(t), spec) for t in final.trials.values())
        models.rank_to_beat = min(rank_key(finalist, spec) for finalist in finalists)
    return RerunModels(minor=models.minor) if keep.best == 0 else models
