"""A model that is slower than the workers must not leave many of them idle."""

from contextlib import closing
from itertools import count

import pytest

from tunery.controller import background
from tunery.engine.proposals import NoProposal, Proposer
from tunery.model.facts import Created
from tunery.model.interfaces import Suggestion

from support.project import wait_until


class Model:
    def __init__(self):
        self.numbers, self.seen = count(), []

    def observe(self, fact):
        self.seen.append(fact.trial)

    def suggest(self, is_new):
        return Suggestion({"from": "model", "n": next(self.numbers)})

    def suggest_quickly(self, is_new):
        return Suggestion({"from": "sobol", "n": next(self.numbers)})


@pytest.mark.parametrize(
    ("idle", "seconds", "source"), [(100, 0, "sobol"), (3, 0, "model"), (100, 3600, "model")]
)
def test_the_model_is_skipped_only_when_many_slots_stay_idle(monkeypatch, idle, seconds, source):
    monkeypatch.setattr(background, "_SECONDS_BEHIND", seconds)
    model = Model()
    proposer = background.BackgroundProposer(Proposer(model), lambda: None, lambda n: n <= idle)
    with closing(proposer):
        for trial in range(1, 6):
            proposal = wait_until(
                lambda: (got := proposer.propose()) is not NoProposal.NOT_YET and got
            )
            assert proposal.config["from"] == source
            assert model.seen == list(range(1, trial))
            proposer.observe(Created(trial, proposal.config, 0, "search"))
