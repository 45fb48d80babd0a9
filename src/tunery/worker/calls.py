"""The calls that training code makes. Outside a sweep they are harmless, and load nothing."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.model.errors import InputError
from tunery.worker.context import Span, controller_recorders

if TYPE_CHECKING:
    from tunery.worker.session import Session

_session: "Session | None" = None


class TrialContext:
    """The running trial, as `tn.trial()` gives it. Outside a sweep its values are neutral."""

    def __init__(self, session: "Session | None") -> None:
        self._session = session

    @property
    def id(self) -> int:
        return self._session.start.trial if self._session else 0

    @property
    def step(self) -> int | float:
        """The step in progress inside `tn.steps()`, and elsewhere the last one reported."""
        return self._session.current_step if self._session else 0

    @property
    def seed(self) -> int:
        """The same in every attempt of the trial."""
        return self._session.start.seed if self._session else 0

    @property
    def dir(self) -> Path:
        """A folder of the trial's own, made when it is first asked for."""
        return self._session.make_work_folder() if self._session else Path.cwd()

    @property
    def checkpoint(self) -> Path | None:
        """The folder that `save=` wrote, if the trial is resuming. Treat it as read-only."""
        return self._session.use_checkpoint() if self._session else None

    @property
    def changed(self) -> dict[str, Any]:
        """The parameters, by dotted name, that differ from those of the checkpoint's trial."""
        return dict(self._session.start.changed) if self._session else {}

    @property
    def rank(self) -> int:
        """Which of the trial's replicas this is, from 0. Only rank 0's reports count."""
        return self._session.start.rank if self._session else 0

    @property
    def replicas(self) -> int:
        """How many there are in this attempt. An elastic trial's next may have more or fewer."""
        return len(self._session.start.seats) if self._session else 1

    def __repr__(self) -> str:
        return f"TrialContext(id={self.id}, step={self.step})"


def set_session(session: "Session | None") -> None:
    global _session
    _session = session


def current() -> "Session | None":
    if _session is None and "TUNERY_TRIAL" in os.environ:
        from tunery.worker.script_client import connect_to_worker

        set_session(connect_to_worker(os.environ["TUNERY_TRIAL"]))
    return _session


def report(
    metrics: Mapping[str, Any],
    step: float | None = None,
    state: object = None,
    save: Callable[[Path], object] | None = None,
) -> None:
    """Reports a step's metrics. Call it last in each step, when the model is whole.

    `state` is pickled, or `save(folder)` is called, when a checkpoint is due or the report may be
    the last. If the trial is to go no further, this raises `TrialExit`.
    """
    if session := current():
        session.report(metrics, step, state, save)


def restore() -> Any:
    """The `state` that the trial resumes from, or None on a fresh start."""
    session = current()
    return session.restore() if session else None


def steps(n: int | None = None) -> Iterator[int]:
    """The steps still to do: up to `n` or `max_steps`, whichever is less."""
    if session := current():
        return session.steps(n)
    if n is None:
        raise InputError("outside a sweep, tn.steps() needs a count, as in tn.steps(10).")
    return iter(range(1, n + 1))


def config() -> dict[str, Any]:
    """The trial's config. Outside a sweep it is empty."""
    session = current()
    return session.config if session else {}


def trial() -> TrialContext:
    """The running trial's id, step, seed, folder and checkpoint."""
    return TrialContext(current())


def stop(reason: str = "the trial stopped itself") -> None:
    """Ends the trial as `stopped`, by raising `TrialExit`."""
    if session := current():
        session.stop(reason)


def note(**values: Any) -> None:
    """Attaches JSON values to the trial. They show in `Trial.notes`."""
    if session := current():
        session.note(values)


def span(name: str, /, **attributes: Any) -> Span:
    """Puts the block of a `with` on the timeline, in a trial or beside a live sweep.

    The attributes are JSON values. The span's `set_attribute(name, value)` adds more.
    """
    session = current()
    return Span(
        name,
        attributes,
        [session.recorder, *controller_recorders] if session else [*controller_recorders],
    )
