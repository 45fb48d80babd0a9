"""The calls that training code makes. Outside a sweep they are harmless, and load nothing."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.model.errors import InputError
from tunery.worker.context import Span, TrialContext, controller_recorders

if TYPE_CHECKING:
    from tunery.worker.session import Session

_session: "Session | None" = None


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
