"""Runs attempts of a Python function."""

import inspect
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

from tunery.checkpoints.randomness import seed_generators
from tunery.model.configs import revive
from tunery.model.errors import InputError, TuneryError
from tunery.model.values import Metrics
from tunery.protocol.messages import Finished, Halt
from tunery.worker import calls
from tunery.worker.context import TrialExit
from tunery.worker.libraries import is_library
from tunery.worker.link import Link, encode_within_limit
from tunery.worker.loading import Function, load
from tunery.worker.plain import plain_metrics, plain_text
from tunery.worker.session import Session
from tunery.worker.signals import SignalPipe, death_by

_OUR_CODE = str(Path(__file__).parents[1]) + os.sep
_LONGEST_REASON = 500
_LONGEST_TRACEBACK = 20_000


class FunctionRunner:
    def __init__(self, shipped: bytes) -> None:
        self._shipped = shipped
        self._loaded: tuple[Function, dict[str, object]] | None = None
        self._signals: SignalPipe | None = None
        self._running: tuple[Link, Session] | None = None
        self._terminated = False

    def check(self) -> Finished:
        try:
            _check_signature(load(self._shipped)[0])
        except BaseException as error:
            return _failure(error)
        return Finished("returned")

    def run(self, link: Link) -> Finished:
        signals = self._signals or self._watch_signals()
        session = Session(link, link.start.config)
        self._running, self._terminated = (link, session), False
        calls.enter(session)
        pid = os.getpid()
        try:
            finished = self._call(link, session)
        except KeyboardInterrupt:
            finished = death_by(signal.SIGINT)
        except BaseException as error:
            finished = session.exit or _failure(error)
            if finished.error:
                print(finished.error, end="", file=sys.stderr)
        if os.getpid() != pid:
            os._exit(0)  # The function forked, and its child has come back here too.
        self._running = None
        # After a handler of the user's own, a clean return says nothing of how far training got.
        was_cut_short = finished.kind == "halted" if self._terminated else True
        if (signal.SIGTERM in signals.take() or self._terminated) and was_cut_short:
            return death_by(signal.SIGTERM)
        return finished

    def _call(self, link: Link, session: Session) -> Finished:
        # Before loading, so that a seed set at the top of the user's module has the last word.
        seed_generators(link.start.seed)
        function, objects = self._loaded = self._loaded or load(self._shipped)
        if objects:
            session.config = revive(session.config, objects)
        try:
            returned = function(session.config)
        except SystemExit as exit:
            if exit.code and not isinstance(exit, TrialExit):
                raise
            returned = None
        if session.exit:
            return session.exit
        result = _result(returned, link.rules.metric)
        encode_within_limit(result)
        session.keep_last_state()
        return Finished("returned", result=result)

    def _watch_signals(self) -> SignalPipe:
        self._signals = SignalPipe()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(after_in_child=self._stop_watching)
        return self._signals

    def _on_sigterm(self, *_: object) -> None:
        """A warning of preemption: save at the next report, if there is anything to save."""
        if self._running and self._running[1].resumable:
            self._running[0].halt = Halt(save=True, grace=0)
            self._terminated = True
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _stop_watching(self) -> None:
        """In a child of the trial, such as a data loader, SIGTERM has its usual meaning."""
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _check_signature(function: object) -> None:
    if not callable(function):
        raise InputError(f"it is a {type(function).__name__}, not a function.")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise InputError("it must be a plain function. Call tn.report in place of `yield`.")
    try:
        inspect.signature(function).bind({})
    except TypeError:
        raise InputError(
            f"it takes {inspect.signature(function)}, but is called with the config alone. "
            "Write `def train(config):`, and bind anything else with functools.partial."
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature to check.


def _result(returned: object, metric: str | None) -> Metrics | None:
    if returned is None:
        return None
    if isinstance(returned, Mapping):
        return plain_metrics(returned, metric)
    try:
        return plain_metrics({metric or "result": returned}, metric)
    except InputError:
        raise InputError(
            f"the function returned a {type(returned).__name__}. Return a number, a dict of "
            "metrics or nothing; a model goes in tn.report(..., state=model)."
        ) from None


def _failure(error: BaseException) -> Finished:
    details = traceback.TracebackException.from_exception(error)
    frames = [
        frame for frame in details.stack if not frame.filename.startswith((_OUR_CODE, "<fro"))
    ]
    details.stack = traceback.StackSummary.from_list(frames)
    if isinstance(error, SystemExit):
        reason = f"called sys.exit({error.code!r})"
    else:
        name = "" if isinstance(error, TuneryError) else f"{type(error).__name__}: "
        reason = f"{name}{str(details).strip()}".removesuffix(": ").partition("\n")[0]
    reason = reason[:_LONGEST_REASON]
    if own := [frame for frame in frames if not is_library(frame.filename)]:
        reason += f" ({Path(own[-1].filename).name}:{own[-1].lineno})"
    text = "".join(details.format())[-_LONGEST_TRACEBACK:]
    return Finished("failed", plain_text(reason), plain_text(text))
