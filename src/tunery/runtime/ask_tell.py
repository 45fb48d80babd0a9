"""The rules of ask and tell: what each call accepts, and what it does to a trial.

`CheckedAskTell` validates the user's arguments, and `AskTellService` applies the call to the
engine. A trial is *outstanding* from when it is handed out until it ends. A call that is refused
has changed nothing.
"""

import math
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol

from tunery.controller.on_demand import OnDemandEngine
from tunery.engine.endings import AttemptExit
from tunery.model.errors import InputError, nearest
from tunery.model.options import Options
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.spec import Algorithm, Objective
from tunery.model.trials import TrialState
from tunery.model.units import format_duration
from tunery.model.values import Metrics, Step
from tunery.worker.link import encode_within_limit, plain_metrics, plain_text, plain_value

TunerId = str | int
OWNER = "tuner_id"
"""The name of the note that holds the `tuner_id` that a trial was handed to."""

_LONGEST_TEXT = 1000
_LONGEST_TRACEBACK = 20_000
_REFUSED_OPTIONS = {
    "executor": "you run the trials, wherever you like. Remove it",
    "storage": "trials have no files to share. Remove it; the record is in `path`",
    "listen": "it has no workers to take in. Remove it",
    "resources": "you run the trials. Remove it; `workers` limits how many are out at once",
    "reuse": "it starts no processes. Remove it",
    "keep": "it has no checkpoints. Remove it",
    "on_change": "it never sees your code. Remove it; `fresh` starts anew",
}
"""The options that an Oracle refuses, each with the reason and the fix."""
_USE_BRACKETS = "Use {name: asha, brackets: 3}, which stops them instead"
_PAUSING_SCHEDULERS = {
    "hyperband": _USE_BRACKETS,
    "bohb": f"{_USE_BRACKETS}, with `search` set to bohb",
    **dict.fromkeys(("pbt", "pb2", "replay"), "Use it with tn.run, or use asha here"),
}
"""The schedulers that an Oracle refuses, each with what to use instead."""


class AskTell(Protocol):
    """The calls of an `AskTellService`, or of a proxy for one that is in another job."""

    def ask(self, tuner: TunerId | None) -> TrialState | None: ...

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool: ...

    def tell(self, trial_id: int, metrics: Metrics) -> None: ...

    def fail(self, trial_id: int, reason: str, error: str) -> None: ...


class AskTellService:
    """Ask and tell on an engine, with arguments that have already been validated.

    It keeps track of who has each trial. Call it only within a turn of the controller.
    """

    def __init__(self, engine: OnDemandEngine) -> None:
        self._engine = engine
        self._sweep_state = sweep_state = engine.sweep_state
        running = sweep_state.running.values()
        self._owned = {trial.notes[OWNER]: trial for trial in running if _is_owned(trial)}
        """The outstanding trials that have a `tuner_id`, by that id."""
        self._orphans = {trial.id: trial for trial in running if not _is_owned(trial)}
        """Outstanding trials that nobody is known to be running. `ask` hands these out first."""
        self._asked_again: set[int] = set()
        """Trials that their owners asked for again. An owner that crashed may start over."""
        self._cut_short = {
            trial.id for trial in sweep_state.trials if trial.status in ("stopped", "paused")
        }
        """Trials that Tunery ended itself. A late `tell` or `fail` for one is ignored."""
        for trial in list(running):
            if trial.halt:
                self._end_early(trial)

    def ask(self, tuner: TunerId | None) -> TrialState | None:
        """Return the tuner's outstanding trial, an orphan or a new trial. None if there is none."""
        if trial := self._owned.get(tuner):
            self._asked_again.add(trial.id)
            return trial
        if self._orphans and not self._engine.is_closing:
            trial = self._orphans.pop(next(iter(self._orphans)))
            self._engine.start_over(trial)
        elif (trial := self._engine.hand_out()) is None:
            return None
        if trial.notes.get(OWNER) != tuner:
            self._engine.note(trial, {OWNER: tuner})
        if tuner is not None:
            self._owned[tuner] = trial
        return trial

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool:
        """Record a step. Return True if the trial should continue."""
        if (trial := self._outstanding(trial_id)) is None:
            return False
        engine, spec = self._engine, self._sweep_state.spec
        if step is None:
            step = trial.step + (spec.objective is None or spec.objective.metric in metrics)
        if step < trial.step:
            if trial.id not in self._asked_again:
                raise InputError(
                    f"trial {trial.id} has reported step {trial.step}, so it can't report step "
                    f"{step}. Steps can't go back: count on from there, or leave `step` out."
                )
            engine.start_over(trial)
        self._asked_again.discard(trial.id)
        self._orphans.pop(trial.id, None)
        if step > trial.step and self._is_at_end(trial):
            self._end_early(trial, AttemptExit("returned"))
            return False
        engine.report(trial, step, metrics, resumable=False)
        # A trial that only waits for its `tell` may finish, even if the sweep is closing.
        if trial.halt or (engine.is_closing and not self._is_at_end(trial)):
            self._end_early(trial)
        return trial.status == "running"

    def tell(self, trial_id: int, metrics: Metrics) -> None:
        """Complete a trial. `metrics` is empty if the trial's reports are its result."""
        if trial := self._outstanding(trial_id):
            self._check_objectives(trial, trial.metrics | metrics)
            self._end(trial, AttemptExit("returned", result=metrics or None))
        else:
            self._cut_short.discard(trial_id)

    def fail(self, trial_id: int, reason: str, error: str) -> None:
        """Fail a trial. `error` is the traceback, or empty."""
        if trial := self._outstanding(trial_id):
            self._end(trial, AttemptExit("failed", reason, error))
        else:
            self._cut_short.discard(trial_id)

    def release(self, trial_ids: Iterable[int]) -> None:
        """Take outstanding trials from owners that are gone, so that `ask` hands them out again."""
        for trial in filter(None, map(self._sweep_state.running.get, trial_ids)):
            if self._owned.pop(trial.notes.get(OWNER), None):
                self._engine.note(trial, {OWNER: None})
                self._orphans[trial.id] = trial

    def expire(self) -> None:
        """Fail the trials that have been outstanding for longer than `trial_timeout`."""
        if (limit := self._sweep_state.spec.trial_timeout) is None:
            return
        reason = f"was not told within trial_timeout ({format_duration(limit)})"
        for trial in list(self._sweep_state.running.values()):
            if trial.seconds_at(self._engine.now) > limit:
                self._end_early(trial, AttemptExit("failed", reason))

    def _outstanding(self, trial_id: int) -> TrialState | None:
        """Return the outstanding trial with this id, or None if Tunery has cut it short.

        Raise for any other id.
        """
        if not 1 <= trial_id <= len(self._sweep_state.trials):
            raise InputError(f"there is no trial {trial_id}. Give the `id` of one from `ask`.")
        trial = self._sweep_state.trial(trial_id)
        if trial.status == "running":
            return trial
        if trial_id in self._cut_short:
            return None
        if trial.status == "pending":
            raise InputError(f"trial {trial_id} is not out: it waits to be tried again. Ask first.")
        raise InputError(
            f"trial {trial_id} has already ended ({trial.status}: {trial.reason}). "
            "Call `tell` or `fail` once for each trial."
        )

    def _check_objectives(self, trial: TrialState, metrics: Metrics) -> None:
        for objective in self._sweep_state.spec.objectives:
            if objective.metric not in metrics:
                match = nearest(objective.metric, metrics)
                fix = f"Is it {match!r}?" if match else "Add it, or call `fail`."
                raise InputError(
                    f"trial {trial.id} has not given the objective {objective.metric!r}. {fix}"
                )

    def _is_at_end(self, trial: TrialState) -> bool:
        """Return True if the trial has done all its steps and has reported every objective."""
        spec = self._sweep_state.spec
        is_scored = all(objective.metric in trial.metrics for objective in spec.objectives)
        return trial.is_at_end and is_scored

    def _end_early(self, trial: TrialState, exit: AttemptExit | None = None) -> None:
        """End a trial that its owner has not ended, and remember to ignore a late `tell`."""
        self._cut_short.add(trial.id)
        self._end(trial, exit)

    def _end(self, trial: TrialState, exit: AttemptExit | None) -> None:
        """End the trial's attempt with `exit`, or as halted if that is None."""
        self._owned.pop(trial.notes.get(OWNER), None)
        self._orphans.pop(trial.id, None)
        self._asked_again.discard(trial.id)
        if exit:
            self._engine.end(trial, exit)
        else:
            self._engine.end_halted(trial)


class CheckedAskTell:
    """Ask and tell with the user's raw arguments, which it validates and clears of secrets.

    `call` runs a function with the `AskTell`, and returns its result once the change is committed.
    """

    def __init__(
        self, call: Callable[[Callable[[AskTell], Any]], Any], objectives: Sequence[Objective]
    ) -> None:
        self._call = call
        self._objectives = objectives
        self._redactor = Redactor(secrets_in(os.environ))

    def ask(self, tuner_id: object) -> int | None:
        tuner = _parse_tuner_id(tuner_id)
        trial = self._call(lambda service: service.ask(tuner))
        return int(trial.id) if trial else None

    def report(self, id: object, metrics: object, step: object) -> bool:
        checked = _parse_trial_id(id), self._metrics(metrics), _parse_step(step)
        return bool(self._call(lambda service: service.report(*checked)))

    def tell(self, id: object, metrics: object) -> None:
        checked = _parse_trial_id(id), {} if metrics is None else self._metrics(metrics)
        self._call(lambda service: service.tell(*checked))

    def fail(self, id: object, reason: object) -> None:
        trial_id = _parse_trial_id(id)
        failure = _parse_failure(reason, self._redactor.text)
        self._call(lambda service: service.fail(trial_id, *failure))

    def _metrics(self, value: object) -> Metrics:
        hidden: Metrics = self._redactor.value(_parse_metrics(value, self._objectives))
        return hidden


def _is_owned(trial: TrialState) -> bool:
    return trial.notes.get(OWNER) is not None


def options_from(raw_options: Mapping[str, object]) -> Options:
    """Parse an Oracle's options, and refuse those that make no sense for ask and tell."""
    for name, why in _REFUSED_OPTIONS.items():
        if raw_options.get(name) is not None:
            raise InputError(f"an Oracle has no use for this, since {why}.", (name,))
    options = Options.parse(raw_options)
    if options.budget and options.budget.gpu_hours:
        raise InputError(
            "an Oracle doesn't know which GPUs your trials use. Give `cost`, with `per_hour` set "
            "to the GPUs of one trial.",
            ("budget", "gpu_hours"),
        )
    scheduler = options.scheduler
    if isinstance(scheduler, Algorithm) and (fix := _PAUSING_SCHEDULERS.get(scheduler.name)):
        raise InputError(
            f"{scheduler.name} pauses trials, and an Oracle has no checkpoints. {fix}.",
            ("scheduler",),
        )
    return options


def _parse_tuner_id(value: object) -> TunerId | None:
    """Validate a `tuner_id`, and return it as a plain string, integer or None."""
    if isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        return plain_text(str(value))
    if value is None:
        return None
    raise InputError(f"must be a short name or a whole number, not {value!r:.60}.", ("tuner_id",))


def _parse_trial_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"a trial's id is a whole number, not {value!r:.60}. Give `trial.id`.")
    return int(value)


def _parse_step(value: object) -> Step | None:
    step = plain_value(value, "step")
    if step is None or (type(step) in (int, float) and 0 <= step < math.inf):
        return step  # type: ignore[no-any-return]
    raise InputError(f"step must be a number from 0 up, not {value!r:.60}.")


def _parse_metrics(value: object, objectives: Sequence[Objective]) -> Metrics:
    """Validate a trial's result, and return it as a dict of metrics.

    A bare number is the objective. A tuple or a list holds one value for each objective. That is
    allowed only if all objectives have the same goal, since their order is unclear otherwise.
    """
    names = [objective.metric for objective in objectives]
    has_one_goal = len({objective.goal for objective in objectives}) == 1
    if isinstance(value, tuple | list) and has_one_goal and len(value) == len(names):
        value = dict(zip(names, value, strict=True))
    if not isinstance(value, Mapping):
        if len(names) > 1:
            raise InputError(f"there are several objectives. Give a dict of {', '.join(names)}.")
        names = names or ["result"]
        try:
            return plain_metrics({names[0]: value}, names[0])
        except InputError:
            raise InputError(
                f"metrics must be a number, or a dict such as {{{names[0]!r}: 0.3}}, "
                f"not {value!r:.60}."
            ) from None
    metrics = plain_metrics(value, None, names)
    try:
        encode_within_limit(metrics)
    except InputError:
        raise InputError("a report may hold 1 MB. Keep large values in a file.") from None
    return metrics


def _parse_failure(value: object, hide: Callable[[str], str]) -> tuple[str, str]:
    """Return the reason and the traceback for a sentence or an exception.

    Secrets are hidden before the texts are shortened, so that no part of one is left.
    """
    if isinstance(value, BaseException):
        reason = f"{type(value).__name__}: {value}".removesuffix(": ")
        error = "".join(traceback.format_exception(value))
    elif isinstance(value, str) and value.strip():
        reason, error = value, ""
    else:
        raise InputError(f"must be a sentence or an exception, not {value!r:.60}.", ("reason",))
    return plain_text(hide(reason))[:_LONGEST_TEXT], plain_text(hide(error))[-_LONGEST_TRACEBACK:]
