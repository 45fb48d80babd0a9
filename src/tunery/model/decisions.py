"""What a scheduler may ask for. The engine checks each decision and records it as facts."""

from dataclasses import dataclass

from tunery.model.values import Config, Json, Step


@dataclass(frozen=True, slots=True)
class Create:
    """Make a trial: the searcher's next, or one with `config` that goes on from `parent`."""

    config: Config | None = None
    parent: int | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Run:
    """Start, resume or continue a trial, up to its first report at or past step `until`."""

    trial: int
    until: Step | None = None
    save: bool = False
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Suspend:
    """Have a running trial write a checkpoint and give up its slot."""

    trial: int
    reason: str


@dataclass(frozen=True, slots=True)
class Stop:
    trial: int
    reason: str


Decision = Create | Run | Suspend | Stop
