"""Offers Tunery's default search as an Optuna sampler.

It learns from the study's storage alone. So it sees the trials of other processes and samplers,
and works where no sweep can be written.
"""

import math
import os
import random
import statistics
import threading
from collections import defaultdict
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from tunery.model.seeds import derive_seed
from tunery.model.values import Json
from tunery.optuna._values import (
    Unfinished,
    draws_of,
    is_infeasible,
    objectives_of,
    trials_of,
    value_within,
)
from tunery.searchers.drawing import DrawSearch

_MOST_INWARDS = 1e-3
"""How far a value on a bound is moved at most, as a share of its range."""
_ROUNDING = 1e-12


class TunerySampler(optuna.samplers.BaseSampler):
    """The sampler of a study that names none. With a `seed`, its draws can be repeated."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed
        self._search: _StudySearch | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._seed,)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Return the parameter's value in the trial's proposal, or else a random one."""
        with self._lock:
            if not (self._search and self._search.serves(study)):
                self._search = _StudySearch(study, self._seed)
            search = self._search
            proposal = search.proposal_for(study, trial.number)
        name = str(param_name)
        seed = derive_seed(search.seed, name, trial.number) % 2**32
        if name in proposal and (values := value_within(param_distribution, proposal[name])):
            return _off_the_bounds(values[0], param_distribution, seed)
        sampler = optuna.samplers.RandomSampler(seed)
        return sampler.sample_independent(study, trial, param_name, param_distribution)


def _off_the_bounds(value: Any, distribution: BaseDistribution, seed: int) -> Any:
    """Move a float that is on a bound of a continuous range slightly inwards.

    Optuna's default sampler all but never gives such a value, and programs rely on that: a range
    from 0 to 1 is common for a parameter that may be neither.
    """
    if not isinstance(distribution, FloatDistribution) or distribution.step is not None:
        return value
    low, high = distribution.low, distribution.high
    if min(value - low, high - value) > _ROUNDING * min(abs(value) or 1, high - low):
        return value
    share = _MOST_INWARDS * random.Random(seed).uniform(0.1, 1)
    share = share if value - low < high - value else 1 - share
    return low * (high / low) ** share if distribution.log else low + (high - low) * share


class _StudySearch:
    """The search of one study in one process, with the trials that it has been told of."""

    def __init__(self, study: optuna.Study, seed: int | None) -> None:
        self.seed = random.SystemRandom().randrange(2**31) if seed is None else seed
        self._owner = (study._storage, study._study_id, os.getpid())
        self._objectives = objectives_of(study.directions)
        self._search = DrawSearch(self._objectives, self.seed)
        self._unfinished = Unfinished()
        self._proposals: dict[int, dict[str, Json]] = {}
        self._drawn: dict[int, int] = {}
        """How many parameters of each unfinished trial the search knows."""
        self._least = math.inf
        """The least loss of a completed trial, on the first objective."""
        self._gaps: defaultdict[int, list[float]] = defaultdict(list)
        """By step, how far each completed trial's loss was from its report there."""

    def serves(self, study: optuna.Study) -> bool:
        return self._owner == (study._storage, study._study_id, os.getpid())

    def proposal_for(self, study: optuna.Study, number: int) -> dict[str, Json]:
        if number not in self._proposals:
            for trial in self._unfinished.among(trials_of(study)):
                if trial.number != number:
                    self._learn(trial)
            self._proposals[number] = self._search.propose(number)
        return self._proposals[number]

    def _learn(self, trial: FrozenTrial) -> None:
        if len(trial.params) != self._drawn.get(trial.number, 0):
            self._drawn[trial.number] = len(trial.params)
            for name, value, domain in draws_of(trial):
                self._search.draw(trial.number, name, value, domain)
        if not trial.state.is_finished():
            return
        was_proposed = self._proposals.pop(trial.number, None) is not None
        if self._drawn.pop(trial.number, 0) or was_proposed:
            scores = self._scores(trial)
            self._search.end(trial.number, "completed" if scores else "failed", scores)

    def _scores(self, trial: FrozenTrial) -> list[float]:
        """Return the scores for the search to learn, or none if it should avoid the config."""
        if trial.state == TrialState.FAIL or not trial.values or is_infeasible(trial):
            return []
        objective = self._objectives[0]
        loss = objective.loss(trial.values[0])
        if trial.state == TrialState.COMPLETE:
            self._least = min(self._least, loss)
            for step, value in trial.intermediate_values.items():
                if math.isfinite(gap := loss - objective.loss(value)):
                    self._gaps[step].append(gap)
            return list(trial.values)
        # A pruned trial's value is its last report. That is from early in the training, and often
        # of another metric. So it is moved as far as those of completed trials typically were.
        if trial.last_step is None or not (gaps := self._gaps.get(trial.last_step)):
            return []
        expected = max(loss + statistics.median(gaps), self._least)
        return [objective.score(expected), *trial.values[1:]]
