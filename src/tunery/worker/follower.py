"""The attempt of a replica other than rank 0. It records nothing, and only keeps in step."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from tunery.storage.checkpoints.folders import Save
from tunery.transport.messages import Finished, Progress, ReplicaLeaving
from tunery.worker.context import TrialExit
from tunery.worker.session import Session


class Follower(Session):
    _has_sigterm = False
    """It has had SIGTERM, and has yet to say so."""

    def report(
        self,
        metrics: object,
        step: object,
        state: object,
        save: Save | None,
        may_be_last: bool | None = None,
    ) -> None:
        if os.getpid() != self._reporter_pid:
            return
        with self._lock:
            if self.exit:
                raise TrialExit
            if not self.generators.has_begun:
                self.generators.note_report()
            if not self._has_reported:
                # In a command, this has the worker pass its orders on.
                self._has_reported = True
                self._link.send(Progress(self._step, {}))
            # The values may be anything, since often only rank 0 has them.
            is_scored = self._metric is None or (
                isinstance(metrics, Mapping) and self._metric in metrics
            )
            self._advance(step, is_scored)
            self.resumable |= state is not None or save is not None
            self._synchronize(may_wait=is_scored)

    def _loop(self, last: int, site: tuple[object, int]) -> Iterator[int]:
        for step in super()._loop(last, site):
            # Where only rank 0 reports, this is the one place to hear that it has left.
            if os.getpid() == self._reporter_pid:
                with self._lock:
                    self._synchronize(may_wait=False)
            yield step

    def _synchronize(self, may_wait: bool) -> None:
        if self._has_sigterm:
            self._has_sigterm = False
            self._link.send(ReplicaLeaving())
        if may_wait:
            self._link.await_grant(self._step)
        else:
            self._link.receive_messages()
        if self._link.halt:
            self._end_attempt(Finished("halted"))

    def halt_to_save(self) -> bool:
        """If it left by itself, rank 0 might never reach the report at which it would save."""
        self._has_sigterm = self.resumable
        return self.resumable

    def note(self, values: dict[str, Any]) -> None:
        pass
