"""Facts: all that has happened in a sweep, past decisions included.

Everything else is rebuilt from them. They are stored as JSON, so a field's name and meaning are
part of the format: add fields with defaults, and never rename one.
"""

from typing import Literal

from msgspec import Struct

from tunery.model.resources import Allocation, Capacity
from tunery.model.spec import Spec
from tunery.model.trends import Trend
from tunery.model.values import Config, Json, Metrics, Step

Status = Literal["pending", "running", "paused", "completed", "stopped", "failed"]
Outcome = Literal["completed", "stopped", "failed", "paused", "interrupted"]
# A sweep that `finished` has nothing left to do. One that was `stopped` could go on if run again.
# It is `aborted` when its first trials all fail, and `refused` when its scheduler can't go on.
Ending = Literal["finished", "stopped", "interrupted", "aborted", "refused"]
Origin = Literal["search", "initial", "added", "repeat", "scheduler"]


class _Fact(Struct, tag_field="fact", tag=str.lower, omit_defaults=True, kw_only=True):
    time: float = 0.0
    """Seconds on the sweep's clock, which stands still while no controller runs."""


class Opened(_Fact):
    """A controller took the sweep over. Each has the next `epoch`."""

    sweep: str
    """The same in each, and in no other sweep's."""
    epoch: int
    spec: Spec
    release: str
    date: str
    follows: int
    """The last commit of earlier controllers that this one accepts."""


class Amended(_Fact):
    """The user has changed these of the spec. They hold until a run is given other values."""

    trials: int | None
    expected: int | None
    workers: int | None


class Created(_Fact):
    trial: int
    config: Config
    seed: int
    origin: Origin
    position: int | None = None
    """Where the searcher found the config in its sequence."""
    parent: int | None = None
    """The trial whose latest checkpoint this one starts from."""
    reason: str = ""
    memo: Json = None
    """What the scheduler must remember of its decision. Other facts have one too."""
    max_steps: int | None = None
    """The trial's own length, where the spec has an expression for it."""


class Granted(_Fact):
    """The trial may run until its clock reads `until`, or to its end if that is None."""

    trial: int
    until: Step | None = None
    save: bool = False
    """A waiting trial writes a checkpoint before it goes on."""
    config: Config | None = None
    """A paused trial goes on with this config in place of its own."""
    memo: Json = None


class Delayed(_Fact):
    """The trial is next in line, and its resources are not free."""

    trial: int
    reason: str


class Launched(_Fact):
    """The intent to start an attempt, from the trial's latest checkpoint if it has one."""

    trial: int
    attempt: int
    allocation: Allocation
    code: str


class Loaded(_Fact):
    """The attempt has loaded files that are new to the sweep, or differ from its record of them."""

    trial: int
    parts: dict[str, str]
    """Their hashes, as in `Target.parts`."""


class Reported(_Fact):
    trial: int
    attempt: int
    step: Step
    metrics: Metrics


class Reached(_Fact):
    """The trial has used its grant, and waits for the scheduler."""

    trial: int
    until: Step
    position: Step
    """What its clock reads: the step, unless the scheduler has a `time_attr`."""
    score: int | float | None
    resumable: bool
    """Whether it could write a checkpoint here."""
    others: tuple[int | float | None, ...] = ()
    """Its scores on the objectives after the first."""


class Saved(_Fact):
    trial: int
    step: Step
    path: str
    """Relative to the sweep's folder."""
    size: int
    best: bool = False
    """It holds the step that gives the trial its score, under `score: best`."""
    metrics: Metrics | None = None
    """Those at its step, if the trial has reported later ones."""
    memo: Json = None
    """For a command, the script's own counters at that step."""


class Released(_Fact):
    """A paused trial is unlikely to go on, so `keep` decides whether its checkpoint stays."""

    trial: int


class Discarded(_Fact):
    """The trial has let go of a checkpoint, which is removed once no trial holds it."""

    trial: int
    path: str


class Noted(_Fact):
    trial: int
    values: dict[str, Json]


class Timed(_Fact):
    """Something took from `start` to `end` on the sweep's clock. It decides nothing."""

    name: str
    start: float
    end: float
    kind: Literal["span", "save", "upload", "download"] = "span"
    trial: int | None = None
    """The one whose running attempt it was part of. None beside the sweep."""
    rank: int = 0
    thread: str = ""
    """Empty for the main one."""
    attributes: dict[str, Json] = {}
    error: str = ""


class Halted(_Fact):
    """The running attempt was told to end, and is killed if it hasn't after `grace` seconds."""

    trial: int
    outcome: Literal["completed", "stopped", "paused", "interrupted"]
    reason: str
    grace: float
    save: bool = True
    memo: Json = None
    replicas: int | None = None
    """Marks a resize: the trial is to go on with so many. With 0 it gives up its turn."""

    @property
    def is_final(self) -> bool:
        return self.outcome in ("completed", "stopped")


class Ended(_Fact):
    """An attempt is over and its processes are gone, or a trial that wasn't running was ended."""

    trial: int
    outcome: Outcome
    reason: str
    error: str = ""
    """The traceback, or the end of a command's output."""
    retry: bool = False
    killed: bool = False
    """Something other than the controller ended the attempt."""
    result: Metrics | None = None
    """What a function returned after its reports. It adds no step."""
    score: int | float | None = None
    others: tuple[int | float | None, ...] = ()
    """Its scores on the objectives after the first."""
    step: Step = 0
    metrics: Metrics = {}
    """With `step`, what its reports come to, so that a reader can pass over them."""
    trend: Trend | None = None
    """How its objective moved, if it was reported at more than one step."""

    @property
    def status(self) -> Status:
        if self.outcome == "interrupted" or self.retry:
            return "pending"
        return self.outcome


class Reopened(_Fact):
    """A failed trial gets another go."""

    trial: int


class Joined(_Fact):
    """A host can take trials, until it has left or its controller has."""

    host: str
    node: str
    """The machine, which several hosts may share."""
    capacity: Capacity


class Left(_Fact):
    """The host takes no more trials. Those that it runs have `grace` seconds, and end in turn."""

    host: str
    reason: str
    grace: float = 0.0


class Awaited(_Fact):
    """Hosts that were asked for have not come yet. With no `reason`, none is missing."""

    reason: str


class Warned(_Fact):
    text: str


class Closed(_Fact):
    """The controller has left the sweep in good order."""

    reason: str
    ending: Ending
    error: str = ""
    """The traceback, where code that the user gave to the controller raised."""


Fact = (
    Opened
    | Amended
    | Created
    | Granted
    | Delayed
    | Launched
    | Loaded
    | Reported
    | Reached
    | Saved
    | Released
    | Discarded
    | Noted
    | Timed
    | Halted
    | Ended
    | Reopened
    | Joined
    | Left
    | Awaited
    | Warned
    | Closed
)
HostEvent = Joined | Left | Awaited | Warned | Closed
"""What an executor may tell besides the news of attempts. `Closed` is why it can't go on."""
