"""The request and response bodies of the REST API, in the process of `tunery dashboard`.

Only their shapes are checked here. The sweep's controller checks the values. The classes' names,
docstrings and descriptions are published in the OpenAPI schema.
"""

from typing import Annotated, Any, Literal

from fastapi import Path
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from tunery.model.facts import Status
from tunery.model.spec import ScoreMode

TrialId = Annotated[int, Path(description="The trial's id, from 1.", examples=[1])]

_MAX_COUNT = 1_000_000_000
_METRICS_DESCRIPTION = (
    "Metrics by name, the objective's value, or a list of them. A null objective is NaN."
)

_ERRORS = {
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is foreign, or a log is not a file of the sweep.",
    404: "There is no such sweep or trial.",
    409: "The sweep is not live, or this call is for an Oracle and the sweep has none.",
    413: "The body is larger than 10 MB.",
    415: "The body is not `application/json`.",
    422: "A parameter or the body is wrong, as when a config is outside the space.",
    503: "The sweep can't be read, or its controller did not answer. A change may have been made.",
}
# The error statuses of routes that read a sweep, and of those that change one.
READING = (404, 422, 503)
CHANGING = (404, 409, 413, 415, 422, 503)


def _one_of(*types: str) -> WithJsonSchema:
    """Document a field as having one of these JSON types, without validating it.

    A union would give an error for each of its members, whereas the controller gives just one.
    """
    return WithJsonSchema({"anyOf": [{"type": each} for each in types]})


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class NewTrial(_Body):
    config: dict[str, Any] = Field(
        description="Nested, or with dotted names. Parameters that are left out are drawn.",
        examples=[{}],
    )
    name: str | None = Field(None, max_length=200, description="Kept as the trial's note `name`.")


class Changes(_Body):
    """Changes to a live sweep. Give at least one of them."""

    trials: int | None = Field(
        None, ge=1, le=_MAX_COUNT, description="The budget. It can only rise."
    )
    workers: int | None = Field(None, ge=1, le=_MAX_COUNT, description="The most trials at once.")
    space: dict[str, Any] | None = Field(
        None,
        description="The parameters to change or to add, as in a sweep file. Names may be dotted.",
        examples=[{"lr": {"float": [0.0001, 0.01], "log": True}}],
    )


class Asker(_Body):
    """Who is asking for a trial."""

    tuner_id: Annotated[Any, _one_of("string", "integer", "null")] = Field(
        None, description="One id gets the same trial until that has ended, so a retry is safe."
    )


class Report(_Body):
    metrics: Annotated[Any, _one_of("object", "number", "array")] = Field(
        description=_METRICS_DESCRIPTION, examples=[0.3]
    )
    step: Annotated[Any, _one_of("number", "null")] = Field(
        None, description="Without it, each report that holds the objective is the next step."
    )


class Result(_Body):
    metrics: Annotated[Any, _one_of("object", "number", "array", "null")] = Field(
        None,
        description=f"{_METRICS_DESCRIPTION} Without it, the trial's reports count.",
        examples=[0.3],
    )


class Mishap(_Body):
    """Why a trial failed."""

    reason: str = Field(min_length=1, examples=["the sample was contaminated"])


class Error(BaseModel):
    detail: str = Field(description="The cause and the fix, for a person to read.")


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI descriptions of these error statuses, for a route's `responses`."""
    return {status: {"model": Error, "description": _ERRORS[status]} for status in statuses}


class Trial(BaseModel):
    id: int = Field(description="The trial's id, from 1.")
    status: Status
    config: dict[str, Any]
    metrics: dict[str, Any] = Field(description="The latest value of each metric.")
    score: float | None = Field(description="The score on the first objective.")
    step: float
    reason: str = Field(description="Why it has its status. It may be empty.")
    parent: int | None = Field(description="The trial whose checkpoint it began from.")
    attempts: int
    origin: str = Field(description="Where its config came from, such as `search` or `confirm`.")
    source: int | None = Field(description="For a fresh or a longer run, the trial that it reruns.")


class Trials(BaseModel):
    trials: list[Trial]
    next: str | None = Field(description="The `cursor` of the next page, or null after the last.")


class Step(BaseModel):
    step: float
    time: float = Field(description="Seconds on the sweep's clock.")
    metrics: dict[str, Any]


class History(BaseModel):
    history: list[Step]


class Log(BaseModel):
    text: str = Field(description="Bytes that are not UTF-8 are replaced.")
    offset: int = Field(description="Where the text begins, in bytes.")
    next: int = Field(description="The `offset` from which to go on.")
    size: int = Field(description="The size of the whole log, in bytes.")


class Resources(BaseModel):
    cpus: float | None
    gpus: float | None
    tpus: float | None
    memory: float | None = Field(description="In bytes.")


class Worker(BaseModel):
    """A machine, or a share of one. An amount that is null has no limit."""

    name: str
    total: Resources
    free: Resources
    trials: list[int] = Field(description="The trials that it is running.")


class Wait(BaseModel):
    id: int
    reason: str


class Workers(BaseModel):
    workers: list[Worker] = Field(description="Empty unless the sweep is live.")
    waiting: list[Wait] = Field(description="The trials that are ready to run, and why they don't.")


class Counts(BaseModel):
    pending: int
    running: int
    paused: int
    completed: int
    stopped: int
    failed: int


class Failure(BaseModel):
    reason: str = Field(description="The reason of the first trial with this cause.")
    trials: list[int]


class Objective(BaseModel):
    metric: str
    goal: Literal["minimize", "maximize"]


class Settings(BaseModel):
    target: str = Field(description="What the trials run.")
    space: dict[str, Any] = Field(description="As a sweep file would have it.")
    constraints: list[str]
    objectives: list[Objective]
    score: ScoreMode
    search: str
    scheduler: str
    executor: str
    trials: int | None = Field(description="The most trials, if that is limited.")
    workers: int | None = Field(description="The most trials at once, if that is limited.")
    max_steps: int | str | None = Field(
        description="A number, an expression over the config, or auto."
    )
    min_steps: int | None
    seed: int


class Balance(BaseModel):
    limit: float
    spent: float
    left: float


class Finalist(BaseModel):
    trial: int = Field(description="The trial that made this config a finalist.")
    config: dict[str, Any]
    is_baseline: bool
    search_score: float | None = Field(description="That trial's own score.")
    runs: list[int] = Field(description="The ids of its fresh runs.")
    seeds: list[int]
    scores: list[float | None] = Field(description="Null for a run that failed or has not ended.")
    failures: int
    mean: float | None
    interval: list[float] | None
    difference: float | None = Field(description="By how much the winner is better.")
    difference_interval: list[float] | None
    is_beaten: bool = Field(description="Whether the winner is better beyond chance.")


class Confirmation(BaseModel):
    """The result of running the best configs again on fresh seeds."""

    finalists: list[Finalist] = Field(description="The best first.")
    winner: int | None = Field(description="The winner's `trial`, or null if there is none yet.")
    score: float | None = Field(description="The winner's mean, corrected for having been chosen.")
    interval: list[float] | None
    confidence: float
    model: int | None = Field(description="The trial that has the winner's checkpoint and files.")
    max_steps: int | None = Field(description="The length of the fresh runs.")
    is_complete: bool
    has_identical_runs: bool = Field(description="Whether the seed made no difference.")


class Sweep(Workers):
    name: str
    live: bool = Field(description="Whether a controller is running it.")
    reason: str | None = Field(description="Why it ended, or null while it runs.")
    counts: Counts
    budget: dict[str, Balance] | None = Field(description="Each limit of `budget`, by its key.")
    best: Trial | None
    confirmation: Confirmation | None
    pareto: list[int] = Field([], description="Only with several objectives: the front's trials.")
    failures: list[Failure] = Field(description="By cause, the most common first.")
    settings: Settings


class Listed(BaseModel):
    name: str = Field(description="For the `sweep` parameter of the other routes.")


class Sweeps(BaseModel):
    sweeps: list[Listed]


class Asked(BaseModel):
    trial: Trial | None = Field(description="Null if there is none to give now.")
    reason: str | None = Field(description="Why the sweep ended. While null, ask again later.")


class Verdict(BaseModel):
    """The answer to a report."""

    go_on: bool = Field(description="If false, the trial has ended.")
