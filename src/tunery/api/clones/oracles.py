"""`tn.Oracle` in a launched job."""

import threading
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import TypeVar

from tunery.api.clones.chief import Chief
from tunery.api.clones.notices import Begun, Finished, before_exit
from tunery.api.clones.oracle_calls import Call, Verb
from tunery.api.clones.oracle_guest import OracleGuest
from tunery.api.clones.oracle_host import OracleHost
from tunery.api.clones.part import Part
from tunery.api.mirrored import Mirrored
from tunery.api.oracle_desk import AskAndTell, TunerId
from tunery.api.oracle_sweep import AskedSweep
from tunery.api.plan import Plan
from tunery.model.clones import Clone
from tunery.model.errors import InputError
from tunery.model.options import Options
from tunery.model.trials import TrialState
from tunery.model.values import Metrics, Step

T = TypeVar("T")


class SharedOracle:
    """It passes each call on to the chief's desk."""

    def __init__(
        self,
        clone: Clone,
        space: Mapping[str, object],
        options: Options,
        notify: Callable[[str], None],
    ) -> None:
        part = self._part = Part(clone, options.path)
        plan = self.plan = Plan(space, part.adapted(options), Path.cwd())
        self.is_chief = part.is_chief
        self.source: AskedSweep | Mirrored
        self._way: OracleHost | OracleGuest
        if part.is_chief and not part.notices.read(Finished):
            chief = Chief(part, Begun(part.name), report_delay=0)
            self.source = AskedSweep(plan, chief.folder, notify, chief)
            self._way = OracleHost(part, self.source)
        else:
            part.await_chief()
            self.source, self._way = part.read(plan.space.objects), OracleGuest(part)
        self._lock = threading.RLock()
        self._numbers = count(1)
        self._hands: dict[int, int] = {}
        """By trial, for those that were asked for with no `tuner_id`."""
        self._is_closed = False
        before_exit.append(self.close)

    def call(self, request: Callable[[AskAndTell], T]) -> T:
        with self._lock:
            if self._is_closed and self.source.is_live:
                raise InputError("this Oracle is closed.")
            return request(self)

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._way.close()

    def ask(self, tuner: TunerId | None) -> TrialState | None:
        # Each trial has an owner, or a chief that is started again would hand it out twice.
        hand = next(hand for hand in count() if hand not in self._hands.values())
        trial = self._send("ask", f"{self._part.tuner}/{hand}" if tuner is None else tuner)
        self._refresh()
        if trial is None:
            return None
        if tuner is None:
            self._hands[trial] = hand
        with self.source.reading() as sweep_state:
            return sweep_state.trial(trial)

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool:
        if not (goes_on := bool(self._send("report", trial_id, metrics, step))):
            self._let_go(trial_id)
        return goes_on

    def tell(self, trial_id: int, metrics: Metrics) -> None:
        self._send("tell", trial_id, metrics)
        self._let_go(trial_id)

    def fail(self, trial_id: int, reason: str, error: str) -> None:
        self._send("fail", trial_id, reason, error)
        self._let_go(trial_id)

    def _let_go(self, trial_id: int) -> None:
        self._hands.pop(trial_id, None)
        self._refresh()

    def _refresh(self) -> None:
        if isinstance(self.source, Mirrored):
            self.source.refresh()

    def _send(self, verb: Verb, *arguments: object) -> int | None:
        part = self._part
        call = Call(part.tuner, part.rank, part.replicas, next(self._numbers), verb, [*arguments])
        if (answer := self._way.send(call)).refusal:
            raise InputError(answer.refusal)
        return answer.value
