"""Ask and tell, for a sweep that a live `tn.Oracle` holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter

from tunery.api.trial import read_trial, trial_as_json
from tunery.engine.appearance import has_ended, reason_of
from tunery.model.errors import NotLiveError
from tunery.model.values import Json
from tunery.web.dependencies import TheSweep
from tunery.web.responses import StrictJson
from tunery.web.rest import shapes
from tunery.web.rest.inputs import Asker, Mishap, Report, Result, TrialId
from tunery.web.rest.shapes import CHANGING, errors
from tunery.web.rest.trials import get_trial
from tunery.web.shelf import Shown

router = APIRouter(tags=["ask and tell"], responses=errors(*CHANGING))


@router.post("/ask", response_model=shapes.Asked)
def ask(shown: TheSweep, asker: Asker | None = None) -> StrictJson:
    """Hands out a trial to run. There is none while all are out, or once the sweep has ended."""
    trial = None
    with _harmless_after_the_end(shown):
        if trial_id := shown.remote.ask(asker.tuner_id if asker else None):
            trial = trial_as_json(read_trial(shown.source, trial_id))
    with shown.source.reading() as sweep_state:
        return StrictJson({"trial": trial, "reason": reason_of(sweep_state, shown.source.is_live)})


@router.post("/trials/{id}/report", response_model=shapes.Verdict)
def report(shown: TheSweep, id: TrialId, report: Report) -> StrictJson:
    """Records a step, and says whether to go on."""
    go_on = False
    with _harmless_after_the_end(shown, id):
        go_on = shown.remote.report(id, _with_nan(report.metrics, shown), report.step)
    return StrictJson({"go_on": go_on})


@router.post("/trials/{id}/tell", response_model=shapes.Trial)
def tell(shown: TheSweep, id: TrialId, result: Result | None = None) -> StrictJson:
    """Completes a trial. For one that a report has ended, this does nothing."""
    with _harmless_after_the_end(shown, id):
        shown.remote.tell(id, _with_nan(result.metrics, shown) if result else None)
    return get_trial(shown, id)


@router.post("/trials/{id}/fail", response_model=shapes.Trial)
def fail(shown: TheSweep, id: TrialId, mishap: Mishap) -> StrictJson:
    """Ends a trial as failed. While it has `retries` left, it is handed out again."""
    with _harmless_after_the_end(shown, id):
        shown.remote.fail(id, mishap.reason)
    return get_trial(shown, id)


@contextmanager
def _harmless_after_the_end(shown: Shown, trial_id: int | None = None) -> Iterator[None]:
    """An Oracle leaves with its last trial, but a loop asks once more, or tells a stopped trial."""
    try:
        yield
    except NotLiveError:
        with shown.source.reading() as sweep_state:
            is_over = sweep_state.spec.target.is_outside and has_ended(sweep_state)
            if not is_over or (trial_id and sweep_state.trial(trial_id).status != "stopped"):
                raise


def _with_nan(metrics: Json, shown: Shown) -> Json:
    """JSON has no NaN, so an objective that is null stands for it."""
    if isinstance(metrics, list):
        return [math.nan if value is None else value for value in metrics]
    if not isinstance(metrics, dict):
        return metrics
    with shown.source.reading() as sweep_state:
        names = [objective.metric for objective in sweep_state.spec.objectives]
    return metrics | {name: math.nan for name in names if metrics.get(name, 0) is None}
