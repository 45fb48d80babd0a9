"""What a machine's executor, its template and its workers say besides the messages of attempts."""

from msgspec import Struct, msgpack

from tunery.transport.messages import ControlMessage, Start, WorkerMessage


class Rules(Struct, frozen=True):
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

    rules: Rules
    runner: bytes
    """The pickled object that runs attempts. Unpickling it runs none of the user's code."""
    directory: str
    import_path: list[str]
    sources: dict[str, bytes]
    """The user's modules by path, as they were when the sweep started."""
    libraries: list[str] | None
    """What to import ahead. None if nothing may be, not even what trials turn out to need."""
    reuse: bool


SETUP_FILE = "setup.msgpack"


class _Message(Struct, tag=True, array_like=True):
    pass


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

    rules: Rules
    start: Start
    address: str


ATTACH_VARIABLE = "TUNERY_TRIAL"
