"""Checks what an `Oracle` is given, and makes plain values of it."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

from tunery.api.oracle_desk import TunerId
from tunery.model.errors import InputError
from tunery.model.options import Options
from tunery.model.spec import Algorithm, Objective
from tunery.model.values import Metrics, Step
from tunery.worker.json_values import plain_metrics, plain_text, plain_value
from tunery.worker.link import encode_within_limit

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
    if isinstance(scheduler, Algorithm) and (mend := _PAUSING_SCHEDULERS.get(scheduler.name)):
        raise InputError(
            f"{scheduler.name} pauses trials, and an Oracle has no checkpoints. {mend}.",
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
