"""What a scheduler may ask for. The engine checks each decision and records it as facts.

A `memo` is any JSON value. It comes back in the fact, which is how a scheduler remembers what the
outcome alone wouldn't tell it, such as a trial's bracket.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from tunery.model.values import Config, Json, Step


@dataclass(frozen=True, slots=True)
class Create:
    """Make a trial: the searcher's next, or one with `config`.

    One with a `parent` starts from that trial's latest checkpoint, and is outside the budget.
    """

    config: Config | None = None
    _: KW_ONLY
    parent: int | None = None
    is_check: bool = False
    """It will be trained in full, so the searcher should not go by early values."""
    reason: str = ""
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Run:
    """Start, resume or continue a trial, until it reports the objective at or past `until`."""

    trial: int
    until: Step | None = None
    _: KW_ONLY
    save: bool = False
    """A waiting trial writes a checkpoint first."""
    config: Config | None = None
    """A paused trial goes on with this config."""
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Suspend:
    """Have a waiting trial write a checkpoint and give up its slot."""

    trial: int
    reason: str
    _: KW_ONLY
    memo: Json = None


@dataclass(frozen=True, slots=True)
class Stop:
    trial: int
    reason: str
    _: KW_ONLY
    completed: bool = False
    """It has done all that was wanted of it, and keeps a checkpoint."""

    @property
    def outcome(self) -> Literal["completed", "stopped"]:
        return "completed" if self.completed else "stopped"


@dataclass(frozen=True, slots=True)
class Release:
    """A paused trial is unlikely to go on. It may lose its checkpoint, and then starts over."""

    trial: int


@dataclass(frozen=True, slots=True)
class Warn:
    """Tell the user something. It comes back as `Warned`, and may not be said again."""

    text: str


Decision = Create | Run | Suspend | Stop | Release | Warn
