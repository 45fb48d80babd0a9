"""Changes to a live sweep. Each goes through its controller, and is committed like any other.

Other processes leave their requests as files beside the record, so a sweep's owner can steer it
from any machine that sees it. `RequestInbox` answers those files, and remote_steering.py writes
them.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tunery.controller.loop import Controller
from tunery.engine.engine import SAVE_GRACE
from tunery.model import layout
from tunery.model.errors import InputError, NotLiveError, SweepError, TuneryError, UnknownTrialError
from tunery.model.facts import Amended, Closed, Edited
from tunery.model.hints import VARIANT, request_of, split_request
from tunery.model.interfaces import Stop
from tunery.model.options import Options
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.values import Config, Json
from tunery.runtime.space_editing import edited_plan

if TYPE_CHECKING:
    from tunery.runtime.plan import Plan
    from tunery.storage.location import Storage

_LONGEST_NAME = 200

Verb = Literal["add_trial", "stop_trial", "stop", "update", "ask", "report", "tell", "fail"]
ASKED, ANSWERED = ".asked", ".answered"
"""The file name suffixes of a request and of its reply."""
_ERRORS = (UnknownTrialError, NotLiveError, InputError, SweepError)
"""The errors that keep their class in a reply, most specific first."""

_SHORTEST_PAUSE, _LONGEST_PAUSE, _LONGEST_BUCKET_PAUSE = 0.002, 0.2, 2.0
"""Seconds between polls for requests: just after one, when idle, and when idle in a bucket."""
Handlers = Mapping[str, Callable[..., object]]


class Steering:
    """The changes that a user can make to a running sweep. Any thread may call it.

    `commit` calls a function in a turn of the controller, and returns its result once the change is
    on disk.
    """

    def __init__(
        self, plan: "Plan", controller: Controller, commit: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._controller = controller
        self._engine = controller.engine
        self._sweep_state = self._engine.sweep_state
        self._plan = plan.edited(self._sweep_state.spec.edits)
        self._commit = commit
        self._changing = threading.Lock()

    def add_trial(self, config: Mapping[str, object], name: str | None = None) -> int:
        """Queue a config to run next, and return the new trial's id."""
        if name is not None and not (name.isprintable() and len(name) <= _LONGEST_NAME):
            raise InputError(f"must be one line of up to {_LONGEST_NAME} characters.", ("name",))
        self._require_search()

        def add(full_config: Config) -> int:
            trial = self._engine.add_trial(full_config)
            if name:
                self._engine.note(trial, {"name": Redactor(secrets_in(os.environ)).text(name)})
            return trial.id

        # The draw depends on how many were added before, and on the space, so calls take turns.
        with self._changing:
            full_config = self.completed(config, self._sweep_state.added)
            trial_id: int = self._commit(lambda: add(full_config))
        return trial_id

    def completed(self, config: Mapping[str, object], added_before: int) -> Config:
        """Return the config with its missing parameters drawn.

        The draw depends only on the seed and on `added_before`, so it is the same after a restart.
        """
        if not isinstance(config, Mapping):
            raise InputError(f"a config is a dict of parameters, not a {type(config).__name__}.")
        with self._controller.lock:
            seed, drawn = self._sweep_state.spec.seed, set(self._sweep_state.discovery.names)
        request = self._plan.request(config, seed, f"added {added_before}", drawn)
        if not (drawn or self._plan.omits_space):
            return request
        declared, hints = split_request(request)
        return request_of(declared, hints | {VARIANT: f"added {added_before}"})

    def stop_trial(self, id: int) -> None:
        if type(id) is not int or not 1 <= id <= len(self._sweep_state.trials):
            raise UnknownTrialError.among(id, len(self._sweep_state.trials))
        self._commit(lambda: self._engine.stop_trial(Stop(id, "stopped by the user")))

    def stop(self) -> None:
        """Ask the sweep to stop, without waiting for its running trials to save."""
        closing = Closed("the sweep was stopped by the user", "stopped")
        self._commit(lambda: self._engine.begin_shutdown(closing, SAVE_GRACE))

    def update(
        self, trials: int | None = None, workers: int | None = None, space: Json = None
    ) -> None:
        """Change the number of trials or workers, or the space. None leaves one as it is.

        `space` has the entries to change or to add, as in a sweep file. If any change is refused,
        none is made.
        """
        changes = {"trials": trials, "workers": workers}
        checked = Options.parse(
            {name: value for name, value in changes.items() if value is not None}
        )
        if trials is None and workers is None and space is None:
            raise InputError("there is nothing to change. Give `trials`, `workers` or `space`.")
        if trials is not None or space is not None:
            self._require_search()
        if checked.trials:
            self._check_budget(checked.trials)

        def amend(plan: "Plan") -> None:
            spec = self._sweep_state.spec
            budget = checked.trials or spec.trials
            if plan is not self._plan:
                self._controller.rebuild_search(plan.search.build_for_sweep(spec.seed), plan.has)
                self._engine.edit_space(Edited(plan.with_space(self._sweep_state.opened.spec)))
                self._plan = plan
            self._engine.amend(
                Amended(budget, plan.expected(budget), checked.workers or spec.workers)
            )

        with self._changing:
            plan = self._plan
            if space is not None:
                plan = edited_plan(plan, self._sweep_state.spec, space)
            self._commit(lambda: amend(plan))

    def _require_search(self) -> None:
        if self._sweep_state.spec.only_confirms:
            raise InputError("the sweep is only being confirmed. To search further, run it again.")

    def _check_budget(self, trials: int) -> None:
        """Raise if the number of trials can't be changed to `trials`."""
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
    """The content of a request file."""

    epoch: int
    """The run that the request is for. A later run must not carry it out a second time."""
    verb: Verb
    arguments: list[Any]


class RequestInbox:
    """A thread that polls for request files, carries them out and writes the replies.

    Args:
        location: The path of the sweep's folder, or the URL of its mirror.
        epoch: The number of this run. Requests for another run are refused.
        steering: Carries out the steering requests.
        extra_handlers: Functions for other verbs, such as those of ask and tell.
    """

    def __init__(
        self, location: str, epoch: int, steering: Steering, extra_handlers: Handlers | None = None
    ) -> None:
        self._location = location
        self._epoch = epoch
        methods = (steering.add_trial, steering.stop_trial, steering.stop, steering.update)
        self._handlers = {method.__name__: method for method in methods} | dict(
            extra_handlers or {}
        )
        self._storage: Storage | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tunery-inbox", daemon=True)
        self._thread.start()

    def close(self, wait: bool = True) -> None:
        self._closed.set()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        pause = longest = _LONGEST_BUCKET_PAUSE if "://" in self._location else _LONGEST_PAUSE
        while not self._closed.wait(pause):
            # Slow down gradually, since requests often come in bursts, as under ask and tell.
            pause = min(1.1 * pause, longest)
            with suppress(OSError):
                for name in self._names():
                    self._answer(name)
                    pause = _SHORTEST_PAUSE

    def _names(self) -> list[str]:
        """Return the file names of the requests that are waiting."""
        if self._storage is None:
            # Most sweeps never get a request, so they never import the storage code.
            if not (
                "://" in self._location or os.path.isdir(f"{self._location}/{layout.REQUESTS}")
            ):
                return []
            from tunery.storage.location import Storage

            self._storage = Storage(self._location).below(layout.REQUESTS)
        return [name for name in self._storage.names() if name.endswith(ASKED)]

    def _answer(self, name: str) -> None:
        assert self._storage is not None
        data = self._storage.read(name)
        self._storage.remove_files(name)
        reply: object
        try:
            reply = self._apply(SteeringRequest(*json.loads(data)))
        except TuneryError as error:
            reply = error
        except Exception as error:  # Whatever is in the file, the sweep goes on.
            reply = InputError(f"the request could not be understood ({type(error).__name__}).")
        self._storage.write(name.removesuffix(ASKED) + ANSWERED, encode_reply(reply))

    def _apply(self, request: SteeringRequest) -> object:
        if request.epoch != self._epoch:
            raise NotLiveError("the sweep has just been run anew, and nothing was changed. Retry.")
        if (handler := self._handlers.get(request.verb)) is None:
            raise NotLiveError("this sweep runs its own trials. Only an Oracle's hands them out.")
        return handler(*request.arguments)


def encode_reply(value: object) -> bytes:
    """Return the content of a reply file, for a result or a `TuneryError`."""
    if not isinstance(value, TuneryError):
        return json.dumps({"value": value}).encode()
    kind = next((kind for kind in _ERRORS if isinstance(value, kind)), SweepError)
    return json.dumps({"error": kind.__name__, "text": str(value)}).encode()


def decode_reply(data: bytes) -> Any:
    """Return the result in a reply file, or raise the error that it holds."""
    reply = json.loads(data)
    if "error" in reply:
        kind = next((kind for kind in _ERRORS if kind.__name__ == reply["error"]), SweepError)
        raise kind(reply["text"])
    return reply["value"]
