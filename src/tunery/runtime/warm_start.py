"""The `warm_start` option: reading what a new sweep can learn from earlier ones.

A `Plan` takes two things from here: the configs to try first, and *trust*, which is how well early
scores predicted final ones.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from random import Random
from statistics import fmean

from tunery.analysis.history import history_of
from tunery.analysis.outcomes import best_trials, pareto_trials, spread_over_front
from tunery.engine.sweep_state import SweepState
from tunery.forecasts.sample import Sample
from tunery.model import facts
from tunery.model.errors import InputError, under
from tunery.model.hints import HINTS, PROPOSED, Hints, request_of
from tunery.model.options import Options
from tunery.model.trials import TrialState
from tunery.model.values import Json, config_key, flatten
from tunery.results.folder_source import FolderSource
from tunery.results.opening import open_sweep
from tunery.space.domains import Interval, Lattice, Scalar
from tunery.space.space import Space

_MOST_CONFIGS = 10
# A small budget gets only the best config of each sweep, since the others may be as wrong.
_TRAININGS_PER_CONFIG = 10
# Trust is carried over from a sweep that has this share of the parameters of the two in common.
_LEAST_OVERLAP = 0.5
_RANKED = 40
"""How many top trials are considered when similar configs are skipped."""
# Configs are as good as the same if no parameter differs by this share of its range.
_NEAR = 0.1
_LEAST_COMPLETED = 3
"""The completed trials that an earlier sweep needs for its trust to be used."""
_MOST_CURVES = 60
"""The most curves to sample from the completed trials, and again from the others."""
_MOST_REPORTS = 300_000
"""The most reports to read from one earlier sweep, to keep the start quick."""
_SHARES = (0.02, 0.04, 0.075, 0.15, 0.3, 0.6)
"""The fractions of a full training at which trust is carried over."""

Values = dict[str, Json]
"""Parameter values by dotted name."""


class WarmStart:
    """What the sweeps in `options.warm_start` offer a new one.

    An earlier sweep that has no parameter in common with the space is skipped, with a warning.
    """

    def __init__(
        self, options: Options, space: Space, trials: int | None, omits_space: bool = False
    ) -> None:
        self._space = space
        self._omits_space = omits_space
        self.warnings: list[str] = []
        if trials is None:
            trainings = (options.budget and options.budget.trainings) or math.inf
            further = 1 if trainings == math.inf else min(trainings // _TRAININGS_PER_CONFIG, 2)
            count = int(len(options.warm_start) + further)
            count = math.ceil(min(count, _MOST_CONFIGS, trainings / 2 / options.repeats))
        else:
            count = min(_MOST_CONFIGS, max(1, trials // options.repeats // 5))

        rankings, trusts = [], []
        for location in options.warm_start:
            with under("warm_start"):
                earlier = open_sweep(location)
            with earlier.reading() as sweep_state:
                names = set(map(".".join, sweep_state.paths))
                common = names if omits_space else names.intersection(space.names)
                if not common:
                    self.warnings.append(
                        f"The sweep in {earlier.location} has none of this one's parameters, so "
                        "`warm_start` passes it over."
                    )
                    continue
                # Before a range was moved, the best trials may all have piled up on its bound.
                skips_near = trials is None or sweep_state.opened.spec.space != space.describe()
                rankings.append(self._best_of(sweep_state, count, skips_near))
                if len(common) >= _LEAST_OVERLAP * len(names.union(space.names)):
                    trusts.append(_trust_of(earlier, sweep_state))
        in_turn = filter(None, chain.from_iterable(zip_longest(*rankings)))
        self.configs = list({config_key(values): values for values in in_turn}.values())[:count]
        """The values of the best earlier configs, as far as this space has them."""
        self.trust = _combined([pairs for pairs in trusts if pairs])
        """Pairs of a fraction of a full training and the trust in the scores at that point."""

    def _best_of(self, sweep_state: SweepState, count: int, skips_near: bool) -> list[Values]:
        """Return the values of a sweep's best trials. `skips_near` leaves out near duplicates."""
        ranked = best_trials(sweep_state.trials, sweep_state.spec, _RANKED if skips_near else count)
        if len(sweep_state.spec.objectives) > 1:
            ranked = [
                *spread_over_front(pareto_trials(sweep_state.trials, sweep_state.spec), count),
                *ranked,
            ]
        chosen: list[Values] = []
        for trial in ranked:
            flat = trial.draws | flatten(trial.config, self._space.paths)
            values = request_of(dict(self._fitted(flat)), self._hints(trial, sweep_state))
            if not (skips_near and any(self._are_near(values, other) for other in chosen)):
                chosen.append(values)
        return chosen

    def _hints(self, trial: TrialState, sweep_state: SweepState) -> Hints:
        """Return the trial's undeclared values, for a target that may ask `tn.suggest` for them."""
        values = {} if trial.origin == "imported" else trial.draws
        if self._omits_space:
            values = flatten(trial.config, sweep_state.paths)
        proposed = {name: value for name, value in values.items() if name not in self._space.names}
        return {PROPOSED: proposed} if proposed else {}

    def _fitted(self, values: Mapping[str, Json]) -> Iterator[tuple[str, Json]]:
        """Move each number into its new range, and leave out any other value that is gone."""
        for leaf in self._space.block.leaves:
            if leaf.name not in values:
                continue
            value, domain = values[leaf.name], leaf.domain
            if isinstance(domain, Interval | Lattice) and type(value) in (int, float):
                value = min(max(value, domain.low), domain.high)
                if isinstance(domain, Lattice):
                    value = domain.nearest(value)
            with suppress(InputError):
                yield leaf.name, domain.accept(value) if isinstance(domain, Scalar) else value

    def _are_near(self, values: Values, others: Values) -> bool:
        """Return True if two configs differ only by small amounts in numeric parameters."""
        for leaf in self._space.block.leaves:
            pair = values.get(leaf.name), others.get(leaf.name)
            if pair[0] != pair[1]:
                if None in pair or not isinstance(leaf.domain, Interval | Lattice):
                    return False
                first, second = (leaf.domain.share(value) or 0 for value in pair)
                if abs(first - second) >= _NEAR:
                    return False
        return values.get(HINTS) == others.get(HINTS)


def _trust_of(earlier: FolderSource, sweep_state: SweepState) -> list[tuple[float, float]]:
    """Return the shares of a training at the sweep's rungs, each with the trust that it earned."""
    spec = sweep_state.spec
    completed = [t for t in sweep_state.trials if t.status == "completed" and t.score is not None]
    others = [
        t for t in sweep_state.trials if t.status in ("paused", "stopped") and t.score is not None
    ]
    has_length = spec.max_steps or spec.learns_length
    if not (has_length and spec.objectives and len(completed) >= _LEAST_COMPLETED):
        return []
    if sweep_state.children:
        return []  # A population's curves are of several configs each.
    groups = (Random(0).sample(pool, min(len(pool), _MOST_CURVES)) for pool in (completed, others))
    sample, reports = Sample(), 0
    sample.observe(sweep_state.opened)
    for trial in filter(None, chain.from_iterable(zip_longest(*groups))):
        history = history_of(trial, earlier.reports(trial.id))
        sample.observe(
            facts.Created(trial.id, trial.config, 0, "search", max_steps=trial.max_steps)
        )
        for entry in history:
            sample.observe(facts.Reported(trial.id, 1, entry["step"], entry["metrics"]))
        if trial.status == "completed":
            ended = facts.Ended(trial.id, "completed", "", score=trial.score, step=trial.step)
            ended.others = trial.others
            sample.observe(ended)
        else:
            position = spec.scaled(trial.step, trial.max_steps)
            sample.observe(facts.Reached(trial.id, 0, position, trial.score, False, trial.others))
        if (reports := reports + len(history)) > _MOST_REPORTS:
            break
    snapshot = sample.snapshot
    return list(zip(snapshot.rungs.shares[:-1], snapshot.forecast.trust, strict=False))


def _combined(trusts: Sequence[list[tuple[float, float]]]) -> tuple[tuple[float, float], ...]:
    """Return the geometric mean of the sweeps' trust, at the shares that any of them reaches."""
    combined = []
    for share in _SHARES:
        nearest = (min(pairs, key=lambda pair: abs(math.log(pair[0] / share))) for pairs in trusts)
        if logs := [math.log(trust) for found, trust in nearest if found < 1.5 * share]:
            combined.append((share, round(math.exp(fmean(logs)), 6)))
    return tuple(combined)
