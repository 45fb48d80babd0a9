"""Random sweeps that are confirmed and trained longer, while trials, hosts and controllers fail."""

import os

import pytest
from test_confirming import PBT

from tunery.analysis.confirmation import confirmation_of
from tunery.analysis.outcomes import best_trial
from tunery.display.summary import summary
from tunery.model.trials import ENDED
from tunery.record.schema import to_json
from tunery.testing.contract import random_world

SCHEDULERS = ["auto", "hyperband", {"name": "asha", "promote": True}, PBT, "median", "fifo", "bohb"]


@pytest.mark.parametrize("seed", range(1, 1 + int(os.environ.get("TUNERY_SWEEPS", 7))))
def test_reruns_end_and_keep_what_the_best_needs(seed):
    scheduler = SCHEDULERS[seed % len(SCHEDULERS)]
    world = random_world(scheduler, seed, needs_checkpoints=scheduler is PBT)
    steps, confirm = world._options["max_steps"], {"top": 2, "seeds": 2}
    longer = {"max_steps": steps + 3}
    more = {"trials": world._options["trials"] + 6}
    for changes in ({"confirm": confirm}, longer, longer | more | {"confirm": confirm}):
        sweep_state = world.run(**changes, search="sobol").sweep_state
        spec, trials = sweep_state.spec, sweep_state.trials
        assert sweep_state.closed.ending == "finished", sweep_state.closed.error
        assert all(sweep_state.trial(id).status in ENDED for id in sweep_state.reruns)
        assert sweep_state.originals <= spec.trials
        assert world.saved == set(sweep_state.holders)
        assert to_json(world.recover().sweep_state.trials) == to_json(trials)
        assert summary(sweep_state, "runs", False, None, world.reports)
        best, found = best_trial(trials, spec), confirmation_of(trials, spec)
        if world.checkpoints and spec.keep.best != 0 and found and found.winner:
            assert best.checkpoint or best.status != "completed"
        if spec.keep.best is not None:
            assert sum(bool(trial.held) for trial in trials) <= (spec.keep.best and 3)
