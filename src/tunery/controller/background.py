"""A searcher in a thread of its own, so that workers are served while it fits a model."""

import math
import threading
import time
from collections.abc import Callable
from queue import Queue

from tunery.engine.endings import closed_by_error
from tunery.engine.proposals import NoProposal, Proposal, Proposer
from tunery.model.errors import SweepError
from tunery.model.facts import Closed, Ended, Fact

_MOST_UNTOLD = 1000
_PATIENCE = 30.0
"""Seconds for a searcher to take in the last results, once the sweep has finished."""
_HASTE = 5.0
"""The same, for a sweep that was cut short."""
# A model is passed over while it has left this many slots idle, again and again, for so long.
_MANY_IDLE = 8
_SECONDS_BEHIND = 2.0
# With this many, waiting costs so much that it is passed over sooner.
_VERY_MANY_IDLE = 64
_SECONDS_FAR_BEHIND = 0.25
# No trial starts while the model works. If that leaves many idle, it rests this many times as long.
_REST = 3


class BackgroundProposer:
    """It calls `wake` when there is an answer to fetch.

    `has_idle` says whether room for that many trials is unused.
    """

    def __init__(
        self, inner: Proposer, wake: Callable[[], None], has_idle: Callable[[int], bool]
    ) -> None:
        self._inner = inner
        self._has_idle = has_idle
        self._behind_since = math.inf
        self._last_behind_at = -math.inf
        self._asked_at = 0.0
        self._rests_until = -math.inf
        self._wake = wake
        self._untold: list[Fact] = []
        self._errands: Queue[tuple[list[Fact], bool] | None] = Queue()
        self._is_asked = False
        self._is_check = False
        self._answer: Proposal | NoProposal = NoProposal.NOT_YET
        self._error: Exception | None = None
        self._is_closed = False
        self._closed: Closed | None = None
        # A daemon, since an outside service may never answer.
        self._thread = threading.Thread(target=self._work, name="tunery-search", daemon=True)
        self._thread.start()

    def observe(self, fact: Fact) -> None:
        if type(fact) is Closed:
            self._closed = fact
        self._raise_if_failed()
        self._untold.append(fact)
        if type(fact) is Ended or len(self._untold) >= _MOST_UNTOLD:
            self._send(asks=False)

    def propose(self, is_check: bool = False) -> Proposal | NoProposal:
        self._raise_if_failed()
        if not self._is_asked and self._inner.can_hurry and self._is_behind():
            return self._propose_here()
        if not self._is_asked:
            self._is_asked, self._is_check, self._asked_at = True, is_check, time.monotonic()
            self._send(asks=True)
        if (answer := self._answer) is not NoProposal.NOT_YET:
            self._answer, self._is_asked = NoProposal.NOT_YET, False
            if self._inner.can_hurry and self._is_behind():
                now = time.monotonic()
                self._rests_until = now + min(_REST * (now - self._asked_at), _SECONDS_BEHIND / 2)
        return answer

    def close(self) -> None:
        """Raises if the searcher failed too late for the sweep's record to say so."""
        self._is_closed = True
        self._send(asks=False)
        self._errands.put(None)
        has_finished = self._closed is not None and self._closed.ending == "finished"
        self._thread.join(_PATIENCE if has_finished else _HASTE)
        if has_finished and self._error:
            late = closed_by_error(self._error, "the searcher")
            raise SweepError(f"{late.reason}\n\n{late.error}".rstrip())

    def _is_behind(self) -> bool:
        now = time.monotonic()
        if not self._has_idle(_MANY_IDLE):
            return now < self._rests_until
        if now - self._last_behind_at > _SECONDS_BEHIND:
            self._behind_since = now
        self._last_behind_at = now
        behind = now - self._behind_since
        if _SECONDS_FAR_BEHIND <= behind < _SECONDS_BEHIND and self._has_idle(_VERY_MANY_IDLE):
            self._behind_since = now - 2 * _SECONDS_BEHIND
            return True
        return behind >= _SECONDS_BEHIND

    def _propose_here(self) -> Proposal | NoProposal:
        """With no question open, the thread has only facts to take in, and is soon at rest."""
        self._errands.join()
        self._raise_if_failed()
        untold, self._untold = self._untold, []
        for fact in untold:
            self._inner.observe(fact)
        return self._inner.propose(in_a_hurry=True)

    def _send(self, asks: bool) -> None:
        untold, self._untold = self._untold, []
        self._errands.put((untold, asks))

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _work(self) -> None:
        while errand := self._errands.get():
            facts, asks = ([], False) if self._error else errand
            try:
                for fact in facts:
                    self._inner.observe(fact)
                if asks and not self._is_closed:
                    self._answer = self._inner.propose(self._is_check)
            except Exception as error:
                self._error = error
            except BaseException as error:  # `sys.exit` would end only this thread, in silence.
                self._error = SweepError(f"the searcher raised {error!r}. Mend it and run again.")
            self._errands.task_done()
            if asks or self._error:
                self._wake()
