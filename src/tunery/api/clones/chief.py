"""The chief's hold on a shared sweep: its folder, and the mirror that outlasts that."""

import atexit
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from tunery.api.clones.notices import Begun, Finished
from tunery.api.clones.part import Part
from tunery.controller.ports import Record
from tunery.model import layout
from tunery.model.errors import InputError, SweepError, under
from tunery.model.facts import Closed, Fact
from tunery.model.secrets import Redactor, secrets_in
from tunery.record.mirror import MirrorReader, MirrorWriter
from tunery.record.mirror_claims import Claim
from tunery.record.mirror_logs import LogSender
from tunery.record.writer import RecordWriter
from tunery.storage.temporary import TemporaryFolder


class Chief:
    """It stands between the controller and its record."""

    def __init__(self, part: Part, begun: Begun, report_delay: float) -> None:
        self.part = part
        self.begun = begun
        self._report_delay = report_delay
        self._claim: Claim | None = None
        self._closed: Closed | None = None
        self._cleanup = ExitStack()
        # Never `path`, which may hold a sweep that ran without a launch.
        scratch = TemporaryFolder()
        atexit.register(scratch.close)
        self.folder = scratch.path / part.name

    def take_over(self, cleanup: ExitStack) -> None:
        """Brings the record here. `cleanup` will tell the other jobs how the sweep has ended."""
        cleanup.push(self._leave)
        home = self.part.home
        with under("storage"):
            self.part.storage.check()
        try:
            self._claim = Claim(home, self.part.clone.launch)
            self._cleanup.callback(self._claim.release)
            MirrorReader(home, self.folder).pull()
        except OSError as error:
            raise SweepError(f"the sweep at {home.shown} can't be taken over: {error}.") from None

    def mirrored(self, record: RecordWriter) -> Record:
        assert self._claim is not None
        self._writer = MirrorWriter(record, self.part.home, self._claim, self._report_delay)
        self._logs = self._cleanup.enter_context(closing(LogSender(self.part.home, self.folder)))
        return self

    def commit(self, facts: Sequence[Fact]) -> None:
        self._writer.commit(facts)
        self._logs.observe(facts)
        self._closed = next((fact for fact in facts if isinstance(fact, Closed)), self._closed)

    def tend(self) -> float | None:
        return self._writer.tend()

    def announce(self, added: int) -> None:
        """Once the mirror has this controller's first commit."""
        part = self.part
        if part.number == 1 and part.clone.announced != part.name:
            part.storage.below(part.clone.announced).write(layout.POINTER, part.name.encode())
        self.begun.added = part.begun.added if part.begun else added
        part.notices.post(self.begun)

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        self._cleanup.close()
        if isinstance(error, InputError):
            error.message = error.message.replace(str(self.folder), self.part.home.shown)
        # After a signal the job is started again, and the others wait for that.
        is_interrupted = self._closed is None or self._closed.ending == "interrupted"
        if isinstance(error, Exception) or not (error or is_interrupted):
            with suppress(OSError):
                if self._claim is None or self._claim.is_held():
                    text = Redactor(secrets_in(os.environ)).text(str(error or ""))
                    self.part.notices.post(Finished(text))
