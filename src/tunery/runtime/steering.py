"""Changes to a live sweep. Each goes through its controller, and is committed like any other.

Other processes leave their requests as files beside the record, so a sweep's owner may steer it
from any machine that sees it.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tunery.engine.engine import SAVE_GRACE, Engine
from tunery.model import layout
from tunery.model.errors import InputError, NotLiveError, SweepError, TuneryError, UnknownTrialError
from tunery.model.facts import Amended, Closed
from tunery.model.interfaces import Stop
from tunery.model.options import Options
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.values import Config

if TYPE_CHECKING:
    from tunery.runtime.plan import Plan
    from tunery.storage.location import Storage

_LONGEST_NAME = 200

Verb = Literal["add_trial", "stop_trial", "stop", "update", "ask", "report", "tell", "fail"]
ASKED, ANSWERED = ".asked", ".answered"
_ERRORS = (UnknownTrialError, NotLiveError, InputError, SweepError)

_QUICKEST, _SLOWEST, _SLOWEST_IN_A_BUCKET = 0.002, 0.2, 2.0
Handlers = Mapping[str, Callable[..., object]]


class Steering:
    """`commit` calls a change in the controller's turn, and returns once that is durable."""

    def __init__(
        self, plan: "Plan", engine: Engine, commit: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._plan = plan
        self._engine = engine
        self._sweep_state = engine.sweep_state
        self._commit = commit
        self._adding = threading.Lock()

    def add_trial(self, config: Mapping[str, object], name: str | None = None) -> int:
        if name is not None and not (name.isprintable() and len(name) <= _LONGEST_NAME):
            raise InputError(f"must be one line of up to {_LONGEST_NAME} characters.", ("name",))

        def add(whole: Config) -> int:
            trial = self._engine.add_trial(whole)
            if name:
                self._engine.note(trial, {"name": Redactor(secrets_in(os.environ)).text(name)})
            return trial.id

        # The draw depends on how many were added before, so calls take turns.
        with self._adding:
            whole = self.completed(config, self._sweep_state.added)
            trial_id: int = self._commit(lambda: add(whole))
        return trial_id

    def completed(self, config: Mapping[str, object], added_before: int) -> Config:
        """With the parameters that it leaves out drawn, the same whenever this is asked."""
        if not isinstance(config, Mapping):
            raise InputError(f"a config is a dict of parameters, not a {type(config).__name__}.")
        return self._plan.complete(config, self._sweep_state.spec.seed, f"added {added_before}")

    def stop_trial(self, id: int) -> None:
        if type(id) is not int or not 1 <= id <= len(self._sweep_state.trials):
            raise UnknownTrialError.among(id, len(self._sweep_state.trials))
        self._commit(lambda: self._engine.stop_trial(Stop(id, "stopped by the user")))

    def stop(self) -> None:
        """It doesn't wait for the running trials to save."""
        closing = Closed("the sweep was stopped by the user", "stopped")
        self._commit(lambda: self._engine.begin_shutdown(closing, SAVE_GRACE))

    def update(self, trials: int | None = None, workers: int | None = None) -> None:
        given = {"trials": trials, "workers": workers}
        checked = Options.parse({name: value for name, value in given.items() if value is not None})
        if trials is None and workers is None:
            raise InputError("there is nothing to change. Give `trials`, `workers` or both.")
        if checked.trials:
            self._check_budget(checked.trials)

        def amend() -> None:
            spec = self._sweep_state.spec
            budget = checked.trials or spec.trials
            self._engine.amend(
                Amended(budget, self._plan.expected(budget), checked.workers or spec.workers)
            )

        self._commit(amend)

    def _check_budget(self, trials: int) -> None:
        spec = self._sweep_state.spec
        if self._plan.is_population:
            cause = "it is the size of the population, which can't change while it trains."
        elif spec.trials is None:
            cause = "this sweep has no such budget: it runs to its timeout or its grid's end."
        elif trials < spec.trials:
            cause = f"it is {spec.trials}, and can only be raised. To end early, stop the sweep."
        elif trials % spec.repeats:
            cause = f"it counts runs, so give a multiple of `repeats`, which is {spec.repeats}."
        else:
            return
        raise InputError(cause, ("trials",))


class SteeringRequest(NamedTuple):
    epoch: int
    """Of the controller that it is for. A later one must not do it a second time."""
    verb: Verb
    arguments: list[Any]


def encode_reply(value: object) -> bytes:
    if not isinstance(value, TuneryError):
        return json.dumps({"value": value}).encode()
    kind = next((kind for kind in _ERRORS if isinstance(value, kind)), SweepError)
    return json.dumps({"error": kind.__name__, "text": str(value)}).encode()


def decode_reply(data: bytes) -> Any:
    """Raises the controller's refusal."""
    reply = json.loads(data)
    if "error" in reply:
        kind = next((kind for kind in _ERRORS if kind.__name__ == reply["error"]), SweepError)
        raise kind(reply["text"])
    return reply["value"]


class RequestInbox:
    """`place` is the sweep's folder, or its mirror. `more` are verbs besides the helm's."""

    def __init__(
        self, place: str, epoch: int, steering: Steering, more: Handlers | None = None
    ) -> None:
        self._place = place
        self._epoch = epoch
        own = (steering.add_trial, steering.stop_trial, steering.stop, steering.update)
        self._handlers = {method.__name__: method for method in own} | dict(more or {})
        self._storage: Storage | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tunery-inbox", daemon=True)
        self._thread.start()

    def close(self, wait: bool = True) -> None:
        self._closed.set()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        pause = slowest = _SLOWEST_IN_A_BUCKET if "://" in self._place else _SLOWEST
        while not self._closed.wait(pause):
            # Requests come in runs, as under ask and tell.
            pause = min(1.1 * pause, slowest)
            with suppress(OSError):
                for name in self._names():
                    self._answer(name)
                    pause = _QUICKEST

    def _names(self) -> list[str]:
        if self._storage is None:
            # Most sweeps never get a request, and so never load this.
            if not ("://" in self._place or os.path.isdir(f"{self._place}/{layout.REQUESTS}")):
                return []
            from tunery.storage.location import Storage

            self._storage = Storage(self._place).below(layout.REQUESTS)
        return [name for name in self._storage.names() if name.endswith(ASKED)]

    def _answer(self, name: str) -> None:
        assert self._storage is not None
        data = self._storage.read(name)
        self._storage.remove_files(name)
        reply: object
        try:
            reply = self._obey(SteeringRequest(*json.loads(data)))
        except TuneryError as error:
            reply = error
        except Exception as error:  # Whatever is in the file, the sweep goes on.
            reply = InputError(f"the request could not be understood ({type(error).__name__}).")
        self._storage.write(name.removesuffix(ASKED) + ANSWERED, encode_reply(reply))

    def _obey(self, request: SteeringRequest) -> object:
        if request.epoch != self._epoch:
            raise NotLiveError("the sweep has just been run anew, and nothing was changed. Retry.")
        if (handler := self._handlers.get(request.verb)) is None:
            raise NotLiveError("this sweep runs its own trials. Only an Oracle's hands them out.")
        return handler(*request.arguments)
