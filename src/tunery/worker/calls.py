"""The calls that training code makes in a trial: `tn.report`, `tn.steps` and the others.

Each call passes its work to the `Session` of the running attempt. Outside a sweep there is no
session, so the calls are harmless and import nothing more.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.model.errors import InputError
from tunery.worker.context import Span, controller_recorders, simulated_suggest

if TYPE_CHECKING:
    from tunery.worker.session import Session

_session: "Session | None" = None


class TrialContext:
    """Details of the running trial, as `tn.trial()` returns them.

    Outside a sweep, the numbers are those of a lone, fresh trial, and `dir` is the working
    directory.

    Example:
        ```python
        def train(config):
            trial = tn.trial()
            (trial.dir / "seed.txt").write_text(str(trial.seed))
        ```
    """

    def __init__(self, session: "Session | None") -> None:
        self._session = session

    @property
    def id(self) -> int:
        """The trial's number in its sweep."""
        return self._session.start.trial if self._session else 0

    @property
    def step(self) -> int | float:
        """The step in progress inside `tn.steps()`, and elsewhere the last one reported."""
        return self._session.current_step if self._session else 0

    @property
    def seed(self) -> int:
        """The trial's random seed, which is the same in every attempt."""
        return self._session.start.seed if self._session else 0

    @property
    def max_steps(self) -> int | None:
        """The steps of this trial's full training, or None if no sweep sets them.

        A trial that reads this starts over if the sweep is run again with a larger `max_steps`.
        """
        return self._session.max_steps if self._session else None

    @property
    def dir(self) -> Path:
        """A folder for this trial's own files. It is created on first use."""
        return self._session.make_work_folder() if self._session else Path.cwd()

    @property
    def checkpoint(self) -> Path | None:
        """The folder that `save=` wrote, or None on a fresh start. Treat it as read-only."""
        return self._session.use_checkpoint() if self._session else None

    @property
    def changed(self) -> dict[str, Any]:
        """The parameters that PBT has just changed, by dotted name.

        These are the values that differ from those of the trial that wrote the checkpoint.
        """
        return dict(self._session.start.changed) if self._session else {}

    @property
    def rank(self) -> int:
        """This replica's number, from 0. Only the reports of rank 0 count."""
        return self._session.start.rank if self._session else 0

    @property
    def replicas(self) -> int:
        """The number of replicas in this attempt. It may change when an elastic trial resumes."""
        return len(self._session.start.seats) if self._session else 1

    def __repr__(self) -> str:
        return f"TrialContext(id={self.id}, step={self.step})"


def report(
    metrics: Mapping[str, Any],
    step: float | None = None,
    state: object = None,
    save: Callable[[Path], object] | None = None,
) -> None:
    """Report the metrics of a step, and offer a checkpoint.

    Call it last in each step, after the model has been updated. Tunery saves only when a
    checkpoint is due, or when the report may be the trial's last. Outside a sweep, the call does
    nothing.

    Args:
        metrics: JSON values by name, up to 1 MB in all. Numpy and tensor scalars count as numbers.
        step: The step's number, which must never go back. The default is the current value of the
            `tn.steps()` loop. Without such a loop, each report of the objective is the next step.
        state: An object to pickle as the checkpoint. `tn.restore()` returns it on resuming.
        save: A function that writes your own checkpoint files into the folder that it is given.
            On resuming, that folder is `tn.trial().checkpoint`.

    Raises:
        TrialExit: The trial has been paused or stopped.
        TuneryError: An argument is invalid, the checkpoint can't be written, or a resumed trial
            reports before it has loaded its checkpoint.

    Example:
        ```python
        def train(config):
            weight = tn.restore() or 0.0
            for epoch in tn.steps():
                weight -= config["lr"] * 2 * (weight - 3)
                tn.report({"loss": (weight - 3) ** 2}, state=weight)
        ```
    """
    if session := current():
        session.report(metrics, step, state, save)


def restore() -> Any:
    """Load the state that the trial resumes from.

    Call it before the training loop. To read files that `save=` wrote, use
    `tn.trial().checkpoint` instead.

    Returns:
        The `state` that was given to `tn.report`, or None on a fresh start and outside a sweep.

    Example:
        ```python
        state = tn.restore()
        if state is None:
            state = {"weight": 0.0}
        ```
    """
    session = current()
    return session.restore() if session else None


def steps(n: int | None = None) -> Iterator[int]:
    """Iterate over the steps that the trial still has to do.

    Args:
        n: The last step. The loop ends at `n` or at `max_steps`, whichever is less. It is required
            outside a sweep, and in a sweep without `max_steps`.

    Returns:
        The step numbers. They start at 1, or after the checkpoint's step if the trial is resuming.

    Raises:
        TuneryError: The loop would have no end, or the trial counts its steps a second time, as
            with one loop for each fold of a cross-validation.

    Example:
        ```python
        for epoch in tn.steps(10):
            tn.report({"loss": 1 / epoch})
        ```
    """
    if session := current():
        return session.steps(n)
    if n is None:
        raise InputError("outside a sweep, tn.steps() needs a count, as in tn.steps(10).")
    return iter(range(1, n + 1))


def config() -> dict[str, Any]:
    """Return the config of the running trial.

    Returns:
        The parameter values by name. Outside a sweep, the dict is empty.

    Example:
        ```python
        lr = tn.config().get("lr", 0.01)
        ```
    """
    session = current()
    return session.config if session else {}


def suggest(name: str, parameter: Any) -> Any:
    """Return this trial's value for a parameter, which the sweep's space need not declare.

    Call it wherever the value is needed, even under an `if` or in a loop. The sweep learns its
    space from these calls. A trial gets the same value from every call with the same name, also
    after a pause or a crash. If `space` declares the name, the value is from there.

    Args:
        name: The parameter's name in the results.
        parameter: A `Float`, an `Int`, a `Normal`, a `Choice`, or a list of choices. Its bounds may
            differ between trials, but not its kind, its scale or its choices.

    Returns:
        The value. Outside a sweep, it is the first choice or the middle of the range.

    Raises:
        TuneryError: An argument is invalid, or the name was used for another kind of parameter.

    Example:
        ```python
        def train(config):
            lr = tn.suggest("lr", tn.Float(1e-5, 1e-1, log=True))
            if tn.suggest("optimizer", ["adam", "sgd"]) == "sgd":
                momentum = tn.suggest("momentum", tn.Float(0, 0.99))
        ```
    """
    if simulated := simulated_suggest.get():
        return simulated(name, parameter)
    if session := current():
        return session.suggest(name, parameter)
    from tunery.worker.drawing import default_value

    return default_value(name, parameter)


def trial() -> TrialContext:
    """Return details of the running trial.

    Returns:
        An object with the trial's `id`, `step`, `seed`, `max_steps`, `dir`, `checkpoint`,
            `changed`, `rank` and `replicas`.

    Example:
        ```python
        import random

        generator = random.Random(tn.trial().seed)
        ```
    """
    return TrialContext(current())


def stop(reason: str = "the trial stopped itself") -> None:
    """End the running trial with the status `stopped`.

    The last state that the trial offered to `tn.report` is saved. Outside a sweep, the call does
    nothing.

    Args:
        reason: The text to record as the trial's reason.

    Raises:
        TrialExit: Always, in a trial. Let it pass through your code.

    Example:
        ```python
        def train(config):
            if config["width"] * config["depth"] > 4096:
                tn.stop("the model is too large")
        ```
    """
    if session := current():
        session.stop(reason)


def note(**values: Any) -> None:
    """Attach values to the running trial. They show in `Trial.notes`.

    Outside a sweep, the call does nothing.

    Args:
        **values: JSON values by name, up to 1 MB in all.

    Example:
        ```python
        tn.note(parameters=1_200_000, device="cpu")
        ```
    """
    if session := current():
        session.note(values)


def span(name: str, /, **attributes: Any) -> Span:
    """Time a `with` block, and show it on the sweep's timeline.

    It works in a trial, and in the process that runs a live sweep. Elsewhere it does nothing.

    Args:
        name: The span's label, of 1 to 200 characters.
        **attributes: JSON values to record with the span.

    Returns:
        A context manager. Its `set_attribute(name, value)` adds an attribute inside the block.

    Example:
        ```python
        with tn.span("load", source="memory") as span:
            rows = list(range(1000))
            span.set_attribute("rows", len(rows))
        ```
    """
    session = current()
    return Span(
        name,
        attributes,
        [session.recorder, *controller_recorders] if session else [*controller_recorders],
    )


def set_session(session: "Session | None") -> None:
    """Make `session` the one that the in-trial calls of this process use."""
    global _session
    _session = session


def current() -> "Session | None":
    """Return the session of the running attempt, or None outside a sweep.

    In a script that a command started, the first call connects to the worker.
    """
    if _session is None and "TUNERY_TRIAL" in os.environ:
        from tunery.worker.script_client import connect_to_worker

        set_session(connect_to_worker(os.environ["TUNERY_TRIAL"]))
    return _session
