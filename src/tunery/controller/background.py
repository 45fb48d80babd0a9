"""Running the searcher in a thread of its own, so that workers are served while it fits a model.

If the model is too slow to keep the workers busy, the searcher's quick method is used for a while.
"""

import math
import threading
import time
from collections.abc import Callable
from queue import Queue

from tunery.engine.endings import closed_by_error
from tunery.engine.proposals import NoProposal, Proposal, Proposer
from tunery.model.errors import SweepError
from tunery.model.facts import Closed, Ended, Fact

_MOST_UNSENT = 1000
"""The most facts that are held back before they are sent to the searcher's thread."""
_CLOSE_TIMEOUT = 30.0
"""Seconds that the searcher gets to observe the last results, once the sweep has finished."""
_SHORT_CLOSE_TIMEOUT = 5.0
"""The same limit, for a sweep that was cut short."""
# The model is skipped once it has kept leaving this many slots idle for this many seconds.
_MANY_IDLE = 8
_SECONDS_BEHIND = 2.0
# With this many idle slots, waiting costs so much that the model is skipped sooner.
_VERY_MANY_IDLE = 64
_SECONDS_FAR_BEHIND = 0.25
# No trial starts while the model works. If that leaves many slots idle, the model is then skipped
# for this many times as long as it took.
_SKIP_FACTOR = 3


class BackgroundProposer:
    """A proposer that runs another in a thread, and returns `NOT_YET` until it has an answer.

    Args:
        inner: The proposer to run.
        wake: Called from the thread when an answer or an error is ready.
        has_idle: Returns True if there is unused room for that many trials.
    """

    def __init__(
        self, inner: Proposer, wake: Callable[[], None], has_idle: Callable[[int], bool]
    ) -> None:
        self._inner = inner
        self._has_idle = has_idle
        self._behind_since = math.inf
        self._last_behind_at = -math.inf
        self._asked_at = 0.0
        self._skip_until = -math.inf
        self._wake = wake
        self._unsent: list[Fact] = []
        self._tasks: Queue[tuple[Proposer, list[Fact], bool] | None] = Queue()
        self._is_asked = False
        self._is_check = False
        self._answers: dict[Proposer, Proposal | NoProposal] = {}
        """The answer that is ready, under the proposer that gave it."""
        self._error: Exception | None = None
        self._is_closed = False
        self._closed_fact: Closed | None = None
        # A daemon, since an outside service may never answer.
        self._thread = threading.Thread(target=self._run, name="tunery-search", daemon=True)
        self._thread.start()

    def observe(self, fact: Fact) -> None:
        """Queue a fact for the searcher. Raise the searcher's error if it has failed."""
        if type(fact) is Closed:
            self._closed_fact = fact
        self._raise_if_failed()
        self._unsent.append(fact)
        if type(fact) is Ended or len(self._unsent) >= _MOST_UNSENT:
            self._send(asks=False)

    def propose(self, is_check: bool = False) -> Proposal | NoProposal:
        """Return the proposal if it is ready. Otherwise request one, and return `NOT_YET`."""
        self._raise_if_failed()
        if not self._is_asked and self._inner.can_hurry and self._is_behind():
            return self._propose_quickly()
        if not self._is_asked:
            self._is_asked, self._is_check, self._asked_at = True, is_check, time.monotonic()
            self._send(asks=True)
        if (answer := self._answers.pop(self._inner, NoProposal.NOT_YET)) is not NoProposal.NOT_YET:
            self._is_asked = False
            if self._inner.can_hurry and self._is_behind():
                now = time.monotonic()
                self._skip_until = now + min(
                    _SKIP_FACTOR * (now - self._asked_at), _SECONDS_BEHIND / 2
                )
        return answer

    def switched_to(self, proposer: Proposer) -> "BackgroundProposer":
        """Go on with another proposer, which has observed every fact so far.

        It runs in the same thread, so it starts only once the old one has finished its work.
        """
        self._inner, self._unsent, self._is_asked = proposer, [], False
        return self

    def close(self) -> None:
        """Stop the thread. Raise if the searcher failed too late for the record to show it."""
        self._is_closed = True
        self._send(asks=False)
        self._tasks.put(None)
        has_finished = self._closed_fact is not None and self._closed_fact.ending == "finished"
        self._thread.join(_CLOSE_TIMEOUT if has_finished else _SHORT_CLOSE_TIMEOUT)
        if has_finished and self._error:
            late = closed_by_error(self._error, "the searcher")
            raise SweepError(f"{late.reason}\n\n{late.error}".rstrip())

    def _is_behind(self) -> bool:
        """Return True if the model should be skipped now, because it leaves too many slots idle."""
        now = time.monotonic()
        if not self._has_idle(_MANY_IDLE):
            return now < self._skip_until
        if now - self._last_behind_at > _SECONDS_BEHIND:
            self._behind_since = now
        self._last_behind_at = now
        behind = now - self._behind_since
        if _SECONDS_FAR_BEHIND <= behind < _SECONDS_BEHIND and self._has_idle(_VERY_MANY_IDLE):
            self._behind_since = now - 2 * _SECONDS_BEHIND
            return True
        return behind >= _SECONDS_BEHIND

    def _propose_quickly(self) -> Proposal | NoProposal:
        """Make a quick proposal in the caller's thread.

        No request is pending, so the thread has only facts to observe, and the wait for it is
        short.
        """
        self._tasks.join()
        self._raise_if_failed()
        unsent, self._unsent = self._unsent, []
        for fact in unsent:
            self._inner.observe(fact)
        return self._inner.propose(in_a_hurry=True)

    def _send(self, asks: bool) -> None:
        """Send the held facts to the thread, with a request for a proposal if `asks` is true."""
        unsent, self._unsent = self._unsent, []
        self._tasks.put((self._inner, unsent, asks))

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _run(self) -> None:
        while task := self._tasks.get():
            proposer, facts, asks = (task[0], [], False) if self._error else task
            try:
                for fact in facts:
                    proposer.observe(fact)
                if asks and not self._is_closed:
                    self._answers = {proposer: proposer.propose(self._is_check)}
            except Exception as error:
                self._error = error
            except BaseException as error:  # `sys.exit` would silently end only this thread.
                self._error = SweepError(f"the searcher raised {error!r}. Fix it and run again.")
            self._tasks.task_done()
            if asks or self._error:
                self._wake()
