"""The messages of an attempt, and those between an executor, its fork server and its workers.

They are plain data, so any transport can carry them.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, msgpack, structs

SETUP_FILE = "setup.msgpack"

ATTACH_VARIABLE = "TUNERY_TRIAL"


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


class AttemptSettings(Struct, frozen=True):
    """What every attempt of a sweep has to know."""

    folder: str
    metric: str | None
    maximize: bool
    keeps_best: bool
    max_steps: int | None
    others: tuple[str, ...] = ()
    """The objectives after `metric`. They advance no step."""
    has_one_goal: bool = True
    """The objectives were given as one list, so their order is beyond doubt."""
    has_replicas: bool = False
    """`resources` names them, so even a lone one gets the variables of a rendezvous."""
    pools_steps: bool = False
    """The score is the mean or the worst of all steps."""
    address: str = "127.0.0.1"
    """At which replicas on other hosts reach this one."""


class Setup(Struct, frozen=True):
    """How to prepare workers. It is left in a file, where spawned ones can read it too."""

    rules: AttemptSettings
    runner: bytes
    """The pickled object that runs attempts. Unpickling it runs none of the user's code."""
    directory: str
    import_path: list[str]
    sources: dict[str, bytes]
    """The user's modules by path, as they were when the sweep started."""
    libraries: list[str] | None
    """What to import ahead. None if nothing may be, not even what trials turn out to need."""
    reuse: bool


# From the executor to the template


class Prepare(_Message):
    """The first, since a template may be started before its sweep is known."""

    scratch: str
    forks: bool


class NewWorker(_Message):
    """It comes with the worker's socket and the pipe for its output."""

    worker: int


class HoldLock(_Message):
    """It comes with the folder's lock, which then stays taken until the last worker is gone."""


class Imported(_Message):
    """Libraries that a worker had to import. The executor passes it on to the template."""

    modules: list[str]


# From the template to the executor


class Exited(_Message):
    """The worker and all that it started are gone. A negative status is a signal."""

    worker: int
    status: int


class CannotFork(_Message):
    reason: str


# Between the executor and a worker


class Check(_Message):
    """Load the target, say how that went, and exit."""


class Ready(_Message):
    pid: int


class NoChildren(_Message):
    """A worker's last words, if it has no child: all that is left of it is its memory."""


ToForkServer = Prepare | NewWorker | HoldLock | Imported


FromForkServer = Exited | CannotFork


TO_FORK_SERVER: "msgpack.Decoder[ToForkServer]" = msgpack.Decoder(ToForkServer)


FROM_FORK_SERVER: "msgpack.Decoder[FromForkServer]" = msgpack.Decoder(FromForkServer)


ToWorker = Check | Start | ControlMessage


FromWorker = Ready | NoChildren | Imported | WorkerMessage


TO_WORKER: "msgpack.Decoder[ToWorker]" = msgpack.Decoder(ToWorker)


FROM_WORKER: "msgpack.Decoder[FromWorker]" = msgpack.Decoder(FromWorker)


class AttachInfo(Struct):
    """Lets a script that was started as a command use the in-trial calls."""

    rules: AttemptSettings
    start: Start
    address: str
