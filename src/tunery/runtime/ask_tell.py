"""The rules of ask and tell: what each call accepts, and what it does to a trial.

A call that is refused has changed nothing.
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
"""The note that says who has a trial."""

_LONGEST_TEXT = 1000
_LONGEST_TRACEBACK = 20_000
_POINTLESS_OPTIONS = {
    "executor": "you run the trials, wherever you like. Remove it",
    "storage": "trials have no files to share. Remove it; the record is in `path`",
    "listen": "it has no workers to take in. Remove it",
    "resources": "you run the trials. Remove it; `workers` limits how many are out at once",
    "reuse": "it starts no processes. Remove it",
    "keep": "it has no checkpoints. Remove it",
    "on_change": "it never sees your code. Remove it; `fresh` starts anew",
}
_BRACKETS = "Use {name: asha, brackets: 3}, which stops them instead"
_PAUSING_SCHEDULERS = {
    "hyperband": _BRACKETS,
    "bohb": f"{_BRACKETS}, with `search` set to bohb",
    **dict.fromkeys(("pbt", "pb2", "replay"), "Use it with tn.run, or use asha here"),
}


class AskTell(Protocol):
    """A `AskTellService`, or what stands in for one that is in another job."""

    def ask(self, tuner: TunerId | None) -> TrialState | None: ...

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool: ...

    def tell(self, trial_id: int, metrics: Metrics) -> None: ...

    def fail(self, trial_id: int, reason: str, error: str) -> None: ...


class AskTellService:
    def __init__(self, engine: OnDemandEngine) -> None:
        self._engine = engine
        self._sweep_state = sweep_state = engine.sweep_state
        running = sweep_state.running.values()
        self._owned = {trial.notes[OWNER]: trial for trial in running if _is_owned(trial)}
        self._orphans = {trial.id: trial for trial in running if not _is_owned(trial)}
        """Out since before this controller, and not heard of since."""
        self._asked_again: set[int] = set()
        """Their owners may have crashed, and be about to start over."""
        self._cut_short = {
            trial.id for trial in sweep_state.trials if trial.status in ("stopped", "paused")
        }
        """Ended from this side. Whoever had one may still come to tell it."""
        for trial in list(running):
            if trial.halt:
                self._cut(trial)

    def ask(self, tuner: TunerId | None) -> TrialState | None:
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
        if (trial := self._out(trial_id)) is None:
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
            self._cut(trial, AttemptExit("returned"))
            return False
        engine.report(trial, step, metrics, resumable=False)
        # With nothing left but to be told, a trial may as well finish.
        if trial.halt or (engine.is_closing and not self._is_at_end(trial)):
            self._cut(trial)
        return trial.status == "running"

    def tell(self, trial_id: int, metrics: Metrics) -> None:
        if trial := self._out(trial_id):
            self._check_objectives(trial, trial.metrics | metrics)
            self._end(trial, AttemptExit("returned", result=metrics or None))
        else:
            self._cut_short.discard(trial_id)

    def fail(self, trial_id: int, reason: str, error: str) -> None:
        if trial := self._out(trial_id):
            self._end(trial, AttemptExit("failed", reason, error))
        else:
            self._cut_short.discard(trial_id)

    def release(self, trial_ids: Iterable[int]) -> None:
        """Their owners are gone, so whoever asks next gets those that are still out."""
        for trial in filter(None, map(self._sweep_state.running.get, trial_ids)):
            if self._owned.pop(trial.notes.get(OWNER), None):
                self._engine.note(trial, {OWNER: None})
                self._orphans[trial.id] = trial

    def expire(self) -> None:
        """Fails the trials that have been out for longer than `trial_timeout`."""
        if (limit := self._sweep_state.spec.trial_timeout) is None:
            return
        reason = f"was not told within trial_timeout ({format_duration(limit)})"
        for trial in list(self._sweep_state.running.values()):
            if trial.seconds_at(self._engine.now) > limit:
                self._cut(trial, AttemptExit("failed", reason))

    def _out(self, trial_id: int) -> TrialState | None:
        """None for one that was cut short, whose news comes too late to matter."""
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
        spec = self._sweep_state.spec
        is_scored = all(objective.metric in trial.metrics for objective in spec.objectives)
        return trial.is_at_end and is_scored

    def _cut(self, trial: TrialState, exit: AttemptExit | None = None) -> None:
        self._cut_short.add(trial.id)
        self._end(trial, exit)

    def _end(self, trial: TrialState, exit: AttemptExit | None) -> None:
        self._owned.pop(trial.notes.get(OWNER), None)
        self._orphans.pop(trial.id, None)
        self._asked_again.discard(trial.id)
        if exit:
            self._engine.end(trial, exit)
        else:
            self._engine.end_halted(trial)


def _is_owned(trial: TrialState) -> bool:
    return trial.notes.get(OWNER) is not None


def options_from(given: Mapping[str, object]) -> Options:
    for name, why in _POINTLESS_OPTIONS.items():
        if given.get(name) is not None:
            raise InputError(f"an Oracle has no use for this, since {why}.", (name,))
    options = Options.parse(given)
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


def tuner_from(given: object) -> TunerId | None:
    if isinstance(given, Integral) and not isinstance(given, bool) and abs(int(given)) < 2**63:
        return int(given)
    if isinstance(given, str) and len(given) <= _LONGEST_TEXT:
        return plain_text(str(given))
    if given is None:
        return None
    raise InputError(f"must be a short name or a whole number, not {given!r:.60}.", ("tuner_id",))


def id_from(given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise InputError(f"a trial's id is a whole number, not {given!r:.60}. Give `trial.id`.")
    return int(given)


def step_from(given: object) -> Step | None:
    step = plain_value(given, "step")
    if step is None or (type(step) in (int, float) and 0 <= step < math.inf):
        return step  # type: ignore[no-any-return]
    raise InputError(f"step must be a number from 0 up, not {given!r:.60}.")


def metrics_from(given: object, objectives: Sequence[Objective]) -> Metrics:
    """A bare number is the objective. A tuple is several, where their order is beyond doubt."""
    names = [objective.metric for objective in objectives]
    has_one_goal = len({objective.goal for objective in objectives}) == 1
    if isinstance(given, tuple | list) and has_one_goal and len(given) == len(names):
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping):
        if len(names) > 1:
            raise InputError(f"there are several objectives. Give a dict of {', '.join(names)}.")
        names = names or ["result"]
        try:
            return plain_metrics({names[0]: given}, names[0])
        except InputError:
            raise InputError(
                f"metrics must be a number, or a dict such as {{{names[0]!r}: 0.3}}, "
                f"not {given!r:.60}."
            ) from None
    metrics = plain_metrics(given, None, names)
    try:
        encode_within_limit(metrics)
    except InputError:
        raise InputError("a report may hold 1 MB. Keep large values in a file.") from None
    return metrics


def failure_from(given: object, hide: Callable[[str], str]) -> tuple[str, str]:
    """The reason and the traceback, with secrets hidden before either is cut to length."""
    if isinstance(given, BaseException):
        reason = f"{type(given).__name__}: {given}".removesuffix(": ")
        error = "".join(traceback.format_exception(given))
    elif isinstance(given, str) and given.strip():
        reason, error = given, ""
    else:
        raise InputError(f"must be a sentence or an exception, not {given!r:.60}.", ("reason",))
    return plain_text(hide(reason))[:_LONGEST_TEXT], plain_text(hide(error))[-_LONGEST_TRACEBACK:]


class CheckedAskTell:
    def __init__(
        self, call: Callable[[Callable[[AskTell], Any]], Any], objectives: Sequence[Objective]
    ) -> None:
        self._call = call
        self._objectives = objectives
        self._redactor = Redactor(secrets_in(os.environ))

    def ask(self, tuner_id: object) -> int | None:
        tuner = tuner_from(tuner_id)
        trial = self._call(lambda service: service.ask(tuner))
        return int(trial.id) if trial else None

    def report(self, id: object, metrics: object, step: object) -> bool:
        checked = id_from(id), self._metrics(metrics), step_from(step)
        return bool(self._call(lambda service: service.report(*checked)))

    def tell(self, id: object, metrics: object) -> None:
        checked = id_from(id), {} if metrics is None else self._metrics(metrics)
        self._call(lambda service: service.tell(*checked))

    def fail(self, id: object, reason: object) -> None:
        trial_id = id_from(id)
        failure = failure_from(reason, self._redactor.text)
        self._call(lambda service: service.fail(trial_id, *failure))

    def _metrics(self, given: object) -> Metrics:
        hidden: Metrics = self._redactor.value(metrics_from(given, self._objectives))
        return hidden
