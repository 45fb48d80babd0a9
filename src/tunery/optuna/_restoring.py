"""Fills a study that has no storage with the trials of a sweep, for `load_if_exists`."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from tunery.display.text import short_path
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.choices import from_literals
from tunery.model.errors import FolderError
from tunery.model.hints import GIVEN
from tunery.model.spec import Objective, aim_of
from tunery.model.trials import TrialState as RecordedTrial
from tunery.model.values import Json, flatten, revive
from tunery.optuna._recording import BREAKS_CONSTRAINT, read_study_file
from tunery.optuna._values import objectives_of
from tunery.record.lock import is_locked
from tunery.record.reader import RecordReader


def restore(study: optuna.Study, folder: Path) -> int:
    """Add each of the sweep's trials to an empty study, in order of id. Return their number."""
    if is_locked(folder):
        raise FolderError(
            f"another study or sweep is running in {short_path(folder)}. For processes to share "
            "a study, give it a `storage`."
        )
    history = _History()
    RecordReader(folder).replay(history.observe)
    if not (trials := history.sweep_state.trials):
        return 0
    recorded, wanted = history.sweep_state.spec.objectives, objectives_of(study.directions)
    if [each.goal for each in recorded] != [each.goal for each in wanted]:
        raise FolderError(
            f"{short_path(folder)} holds a sweep whose aim is to "
            f"{aim_of(recorded) if recorded else 'report metrics'}. Give the study the same "
            "directions, or another `path`."
        )
    with warnings.catch_warnings(action="ignore"):  # Optuna warns of tuples as choices.
        study.add_trials(history.frozen(trial, recorded) for trial in trials)
    for name, value in read_study_file(folder).items():
        study.set_user_attr(name, value)
    return len(trials)


class _History:
    """A sweep's state, with the domains and the reports that the state alone doesn't keep."""

    def __init__(self) -> None:
        self.sweep_state = SweepState()
        self._domains: dict[tuple[int, str], Json] = {}
        self._reports: defaultdict[int, list[facts.Reported]] = defaultdict(list)

    def observe(self, fact: facts.Fact) -> None:
        self.sweep_state.apply(fact)
        if isinstance(fact, facts.Drawn):
            self._domains[fact.trial, fact.name] = fact.domain
        elif isinstance(fact, facts.Reported):
            self._reports[fact.trial].append(fact)

    def frozen(self, trial: RecordedTrial, objectives: tuple[Objective, ...]) -> FrozenTrial:
        """Return a recorded trial as Optuna's. One that was left unfinished has failed."""
        objects = from_literals(self.sweep_state.literals)
        config = flatten(trial.config, self.sweep_state.paths)
        params = revive(config, objects)
        if trial.status == "pending" and not trial.attempts:
            fixed = params | revive(trial.hints.get(GIVEN, {}), objects)
            return optuna.create_trial(
                state=TrialState.WAITING, system_attrs={"fixed_params": fixed}
            )
        state, values = _outcome(trial, objectives)
        notes = dict(trial.notes)
        constraints = notes.pop("constraints") if trial.reason == BREAKS_CONSTRAINT else {}
        frozen = optuna.create_trial(
            state=state,
            values=values,
            params=params,
            distributions={
                name: _distribution(self._domain(trial, name), name, value, objects)
                for name, value in params.items()
            },
            user_attrs=notes,
            system_attrs={"constraints": list(constraints.values())} if constraints else {},
            intermediate_values=self._curve(trial, objectives),
        )
        frozen.datetime_start = datetime.now() - timedelta(seconds=trial.seconds)
        return frozen

    def _domain(self, trial: RecordedTrial, name: str) -> Json:
        entry = self._domains.get((trial.id, name)) or self.sweep_state.spec.space.get(name)
        return {"choice": entry} if isinstance(entry, list) else entry

    def _curve(self, trial: RecordedTrial, objectives: tuple[Objective, ...]) -> dict[int, float]:
        reports, metric = self._reports[trial.id], objectives[0].metric
        # A returned value is recorded as the only report of a trial that made none.
        if objectives[1:] or (len(reports) == 1 and trial.status == "completed"):
            return {}
        values = ((report.step, report.metrics.get(metric)) for report in reports)
        return {int(step): float(value) for step, value in values if value is not None}


def _outcome(
    trial: RecordedTrial, objectives: tuple[Objective, ...]
) -> tuple[TrialState, list[float] | None]:
    # An infinite value is no score, but the trial's metrics have it.
    values = [
        trial.metrics.get(objective.metric) if score is None else score
        for objective, score in zip(objectives, trial.scores, strict=True)
    ]
    numbers = [float(value) for value in values if value is not None and value == value]
    known = numbers if len(numbers) == len(values) else None
    if trial.status in ("stopped", "paused"):
        return TrialState.PRUNED, known
    if known and (trial.status == "completed" or trial.reason == BREAKS_CONSTRAINT):
        return TrialState.COMPLETE, known
    return TrialState.FAIL, None


def _distribution(
    domain: Json, name: str, value: Json, objects: Mapping[str, object]
) -> BaseDistribution:
    """Return Optuna's form of a domain. If there is none that has `value`, it is that alone."""
    with suppress(TypeError, ValueError, KeyError):
        found: BaseDistribution
        if "choice" in domain:
            found = CategoricalDistribution(revive({name: domain["choice"]}, objects)[name])
        elif "int" in domain:
            low, high = domain["int"]
            found = IntDistribution(low, high, domain.get("log", False), domain.get("step", 1))
        else:
            low, high = domain["float"]
            found = FloatDistribution(low, high, domain.get("log", False), domain.get("step"))
        if found._contains(found.to_internal_repr(value)):
            return found
    return CategoricalDistribution([value])
