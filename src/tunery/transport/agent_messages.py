"""What a controller and a host say to each other. A frame is a list of these messages."""

import sys

from msgspec import Struct, msgpack

from tunery.transport.messages import ControlMessage, Envelope, Setup, Start

PYTHON = "{}.{}".format(*sys.version_info)
ADDRESS_VARIABLE = "TUNERY_ADDRESS"
"""It stands in for the argument of `tunery worker`."""


class _Message(Struct, tag=True, array_like=True):
    pass


class Offer(Struct):
    """What a host has to give."""

    node: str
    address: str
    """At which other hosts reach it."""
    cpus: float
    memory: int
    devices: tuple[str, ...] = ()
    tpus: int = 0
    lease: str | None = None
    """None for a machine that was lent."""
    team: int = 1
    """So many hosts with this `node` run each trial together, and so join together."""


class Chunk(Struct, array_like=True):
    """Part of a file in a folder. An empty folder is a name that ends in a slash."""

    name: str
    offset: int = 0
    data: bytes = b""
    is_executable: bool = False


# From the host


class Hello(_Message):
    """Every release must be able to read this and `Dismissed`, to say that the two differ."""

    release: str
    python: str
    node: str
    lease: str | None
    offer: bytes


class TargetLoaded(_Message):
    """It has loaded the target, and takes attempts."""


class CannotRun(_Message):
    reason: str


class FromAttempt(_Message):
    envelope: Envelope


class Output(_Message):
    trial: int
    rank: int
    data: bytes


class AgentLeaving(_Message):
    reason: str
    grace: float


class Push(_Message):
    """More of a folder, for the controller to keep at `path` in the sweep's."""

    transfer: int
    path: str
    pieces: list[Chunk]
    is_last: bool


class Pull(_Message):
    """Asks for more of a folder in the sweep's, or of a parcel."""

    transfer: int
    path: str


# From the controller


class Welcome(_Message):
    setup: Setup
    """With the paths of the controller's machine."""
    controller: str
    """The name of a file in the sweep's folder, by which a host knows that it sees that folder."""
    file_stamps: dict[str, tuple[int, int]]
    """The size and time of some files in the working directory, to know that by."""
    storage: str | None
    has_shared: bool


class ToAttempt(_Message):
    trial: int
    rank: int
    order: ControlMessage


class TransferReply(_Message):
    """To a `Push` or a `Pull`. A folder that isn't there has no `pieces` at all."""

    transfer: int
    pieces: list[Chunk] | None = None
    is_last: bool = True
    error: str = ""


class Dismissed(_Message):
    reason: str
    is_error: bool = False


SHARED, PROJECT = "shared", "project"
"""The parcels: the data of `tn.share`, and the user's files. Each is a tar file."""
BUNDLE_FILE = "parcel.tar"
RUNNER = "runner"
"""A large target travels with the shared data, as this file."""

FromAgent = Hello | TargetLoaded | CannotRun | FromAttempt | Output | AgentLeaving | Push | Pull
ToAgent = Welcome | Start | ToAttempt | TransferReply | Dismissed
FROM_AGENT: "msgpack.Decoder[list[FromAgent]]" = msgpack.Decoder(list[FromAgent])
TO_AGENT: "msgpack.Decoder[list[ToAgent]]" = msgpack.Decoder(list[ToAgent])


def frame(*messages: FromAgent | ToAgent) -> bytes:
    return msgpack.encode(messages)
