"""A sweep as a whole."""

from fastapi import APIRouter

from tunery.api.status import status_as_json, workers_as_json
from tunery.model.spec import Spec
from tunery.model.values import Json
from tunery.web.dependencies import TheShelf, TheSweep
from tunery.web.responses import StrictJson
from tunery.web.rest import shapes
from tunery.web.rest.inputs import Changes
from tunery.web.rest.shapes import CHANGING, READING, errors

router = APIRouter(tags=["sweep"])


@router.get("/sweeps", response_model=shapes.Sweeps)
def get_sweeps(shelf: TheShelf) -> StrictJson:
    """The sweeps that this dashboard shows now."""
    return StrictJson({"sweeps": [{"name": name} for name in shelf.names()]})


@router.get("/sweep", response_model=shapes.Sweep, responses=errors(*READING))
def get_sweep(shown: TheSweep) -> StrictJson:
    """What `tunery status --json` gives, with the sweep's name and settings."""
    with shown.source.reading() as sweep_state:
        status, settings = status_as_json(sweep_state, shown.source), _settings(sweep_state.spec)
    return StrictJson({"name": shown.name, **status, "settings": settings})


@router.patch("/sweep", response_model=shapes.Sweep, responses=errors(*CHANGING))
def update_sweep(shown: TheSweep, changes: Changes) -> StrictJson:
    """Raises the budget, or changes how many trials run at once."""
    shown.remote.update(changes.trials, changes.workers)
    return get_sweep(shown)


@router.post("/sweep/stop", response_model=shapes.Sweep, responses=errors(*CHANGING))
def stop_sweep(shown: TheSweep) -> StrictJson:
    """Starts nothing more. The sweep stays `live` until its running trials have saved."""
    shown.remote.stop()
    return get_sweep(shown)


@router.get("/workers", response_model=shapes.Workers, responses=errors(*READING))
def get_workers(shown: TheSweep) -> StrictJson:
    """What each worker has free and is running, and why trials wait."""
    with shown.source.reading() as sweep_state:
        return StrictJson(workers_as_json(sweep_state, shown.source.is_live))


def _settings(spec: Spec) -> dict[str, Json]:
    return {
        "target": spec.target.name,
        "space": spec.space,
        "constraints": spec.constraints,
        "objectives": spec.objectives,
        "score": spec.score,
        "search": spec.search.name,
        "scheduler": spec.scheduler.name,
        "executor": spec.executor,
        "trials": spec.trials,
        "workers": spec.workers,
        "max_steps": spec.length or spec.max_steps,
        "min_steps": spec.min_steps,
        "seed": spec.seed,
    }
