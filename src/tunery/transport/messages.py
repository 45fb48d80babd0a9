"""The messages of one attempt. They are plain data, so any transport can carry them."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, structs


class _Message(Struct, tag=True, array_like=True):
    pass


# From the controller


class Start(_Message):
    trial: int
    attempt: int
    config: dict[str, Any]
    seed: int
    until: int | float | None = None
    """Steps are granted ahead: the worker waits only at its first report at or past this one."""
    checkpoint: str | None = None
    step: int | float = 0
    score: float | None = None
    changed: dict[str, Any] = {}
    cpus: float = 1
    time_limit: float | None = None
    seats: tuple[tuple[str, tuple[str, ...] | None], ...] = (("", None),)
    """Each replica's host and GPUs."""
    rank: int = 0
    """The controller sends one `Start` for an attempt. A gang makes a copy for each replica."""
    checkpoint_size: int = 0
    metrics: dict[str, Any] = {}
    memo: Any = None
    """With `metrics`, as the checkpoint was published."""
    kept_score: float | None = None
    """Under `score: best`, the score of the best checkpoint that the trial holds."""
    max_steps: int | None = None
    """The trial's own, which overrules that of the rules."""
    steps_seed: int | None = None
    """Seeds the steps in place of the checkpoint's generators, where a PBT child is replayed."""

    @property
    def host(self) -> str:
        return self.seats[self.rank][0]

    @property
    def devices(self) -> tuple[str, ...] | None:
        return self.seats[self.rank][1]


class Continue(_Message):
    until: int | float | None
    save: bool = False


class Halt(_Message):
    """End at the next report. The executor kills an attempt that hasn't after `grace` seconds."""

    save: bool
    grace: float
    step: int | float | None = None
    """For a trial that is stopped, the last step that counts."""


class Peers(_Message):
    """From a gang: every replica is ready, and here is where, by rank."""

    replicas: "list[Listening]"


ControlMessage = Continue | Halt | Peers


# From the worker


class Progress(_Message):
    step: int | float
    metrics: dict[str, Any]
    resumable: bool = False
    """Whether the trial could write a checkpoint at this report."""
    never_loads: bool = False
    """It could not go on from a pause: it has not asked for a checkpoint, or has yet to save."""
    is_late: bool = False
    """The program has already gone on from this report, or ended, so it can't be stopped here."""


class Published(_Message):
    """A checkpoint is whole and on disk."""

    step: int | float
    path: str
    size: int
    best: bool = False
    metrics: dict[str, Any] | None = None
    """Those at its step, where later steps may have been reported since."""
    memo: Any = None
    """What a worker that resumes from it must know."""


class Notes(_Message):
    values: dict[str, Any]


class FilesLoaded(_Message):
    """From the worker's executor: the hashes of the user's files that the attempt has loaded."""

    parts: dict[str, str]


class Notice(_Message):
    """Something that the user must hear. A fatal one ends the sweep."""

    text: str
    is_fatal: bool = False


class Capped(_Message):
    """The trial's `tn.steps(n)` will end it before `max_steps`."""

    steps: int


class TimedSpan(_Message):
    """A worker reads its machine's monotonic clock, which means nothing elsewhere.

    So its executor makes `start` and `end` the seconds since the machine was told to `Start`.
    """

    name: str
    start: float
    end: float
    kind: Literal["span", "save", "upload", "download"] = "span"
    thread: str = ""
    attributes: dict[str, Any] = {}
    error: str = ""
    rank: int = 0

    def since(self, origin: float, rank: int) -> "TimedSpan":
        return structs.replace(self, start=self.start - origin, end=self.end - origin, rank=rank)

    def redacted(self, hide: Callable[[Any], Any]) -> "TimedSpan":
        texts = ("name", "thread", "attributes", "error")
        return structs.replace(self, **{field: hide(getattr(self, field)) for field in texts})


class Finished(_Message):
    """The last message. An executor passes it on once the attempt's processes are gone."""

    kind: Literal["returned", "stopped", "halted", "failed", "killed", "lost"]
    """`lost`: its checkpoint is gone or torn, so nothing was run."""
    reason: str = ""
    error: str = ""
    result: dict[str, Any] | None = None
    by_itself: bool = False
    """A program exited cleanly before it could be halted, and all of its steps were reported."""
    is_fatal: bool = False
    """It failed in a way that every trial is likely to."""


# From one of several replicas to its gang. The controller never hears these.


class Listening(_Message):
    """Where the replica's framework may listen. It now waits for `Peers`."""

    host: str
    port: int


class Passed(_Message):
    """Rank 0 has gone on from its report at this step."""

    step: int | float


class ReplicaLeaving(_Message):
    """Rank 0 has saved whatever it will. Any other rank has had SIGTERM, and asks it to."""


WorkerMessage = (
    Progress
    | Published
    | Notes
    | Notice
    | Capped
    | FilesLoaded
    | TimedSpan
    | Finished
    | Listening
    | Passed
    | ReplicaLeaving
)


class Envelope(Struct, array_like=True):
    """News, numbered within its attempt, so that a transport is free to send it more than once."""

    trial: int
    attempt: int
    number: int
    news: WorkerMessage
    rank: int = 0
