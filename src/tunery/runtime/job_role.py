"""The role of this job in a sweep that the jobs of a launch share.

All jobs run the same script. The first is the chief. It runs the controller in a temporary folder,
which is mirrored to `storage`. shared_sweep.py and shared_oracle.py build on this.
"""

import atexit
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace as replace_options
from itertools import chain, count
from pathlib import PurePath

from msgspec.structs import replace

from tunery.controller.ports import Record
from tunery.executors.local.machine import capacity
from tunery.executors.remote.agent import own_offer
from tunery.model import layout
from tunery.model.errors import InputError, SweepError, under
from tunery.model.facts import Closed, Fact
from tunery.model.launched_job import RANK, REPLICAS, TUNER_ID, LaunchedJob
from tunery.model.options import Options
from tunery.model.resources import Request
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import format_duration
from tunery.record.mirror import Claim, MirrorReader, MirrorWriter, is_claimed
from tunery.record.mirror_logs import LogSender
from tunery.record.writer import RecordWriter
from tunery.results.mirror_source import MirrorSource
from tunery.runtime.job_notices import JobNotices, SweepBegun, SweepFinished
from tunery.storage.location import Storage
from tunery.storage.temporary import TemporaryFolder
from tunery.transport.agent_messages import Offer

PATIENCE = 1800.0
"""Seconds that the other jobs wait for the chief, which may be queued or restarting."""

_SECONDS_BEFORE_NOTICE = 10.0

# Every job runs the same script, so its sweeps come in the same order in all.
_sweep_numbers = count(1)
_sweep_names: dict[str, str] = {}
"""The name in `storage` of each sweep that this script has begun, by its absolute `path`."""


class JobRole:
    """This process's part in one shared sweep: whether it is the chief, and where the sweep is.

    Each new `JobRole` stands for the script's next sweep.
    """

    def __init__(self, launched_job: LaunchedJob, path: str | os.PathLike[str] | None) -> None:
        self.launched_job = launched_job
        self.number = next(_sweep_numbers)
        self.rank = int(os.environ.get(RANK, 0))
        self.replicas = int(os.environ.get(REPLICAS, 1))
        self.tuner = os.environ.get(TUNER_ID[0], f"job-{launched_job.index}")
        self.is_chief = not (launched_job.index or self.rank)
        self.notices = JobNotices(launched_job, self.number)
        self.storage = Storage(launched_job.storage)
        self.interval = 0.1 if self.storage.is_folder else 1.0
        """Seconds between polls of `storage`."""
        self._path = os.path.abspath(path) if path else None
        self.name = launched_job.launch + (f"-{self.number}" if self.number > 1 else "")
        self.begun = self.notices.read(SweepBegun)
        """The notice, if the sweep had already begun. For the chief, that means a restart."""
        if self.begun:
            self._adopt(self.begun)
        elif self._path:
            self.name = _name_for(self._path)
        if self.name in ("", layout.LAUNCHES):
            raise InputError("its last part names the shared sweep. Give another.", ("path",))

    @property
    def home(self) -> Storage:
        """The sweep's location in `storage`."""
        return self.storage.below(self.name)

    def adapted(self, options: Options) -> Options:
        """Adapt options that were written for one run on one machine to this job.

        A `warm_start` path of one of the script's earlier sweeps becomes that sweep's URL.
        """
        locations = (
            self.storage.below(name).url
            if (name := _sweep_names.get(os.path.abspath(path)))
            else path
            for path in options.warm_start
        )
        options = replace_options(options, warm_start=tuple(locations))
        if self.begun:  # A chief that was started again goes on with what it began.
            options = replace_options(options, fresh=False, retry_failed=False)
        return options

    def offer(self, begun: SweepBegun, usual: Request) -> Offer:
        """Return the resources that this machine offers. `usual` is what most trials need."""
        machine = capacity()
        cpus = begun.cpus or max(self.launched_job.cpus or machine.cpus, usual.cpus)
        return replace(own_offer(machine), node=self.tuner, cpus=cpus, team=self.replicas)

    def await_chief(self) -> SweepBegun:
        """Wait until the chief has begun the sweep, and return its notice.

        Raise if it never does.
        """
        deadline = time.monotonic() + PATIENCE
        for turn in count():
            if turn == round(_SECONDS_BEFORE_NOTICE / self.interval):
                print("Waiting for the first job to begin the sweep.", file=sys.stderr)
            is_over = self.is_over()
            with suppress(OSError):
                if begun := self.notices.read(SweepBegun):
                    self._adopt(begun)
                    return begun
            if is_over or time.monotonic() > deadline:
                break
            time.sleep(self.interval)
        raise SweepError(
            f"the first job has not begun the sweep in {format_duration(PATIENCE)}. "
            "`tunery jobs` says how it stands."
        )

    def is_over(self) -> bool:
        """Return True if the sweep has finished. Raise if the chief has failed."""
        with suppress(OSError):  # If `storage` is down, the chief is waiting for it too.
            status = self.notices.exit_status()
            if finished := self.notices.read(SweepFinished):
                if finished.error:
                    raise SweepError(f"the first job could not run the sweep: {finished.error}")
                return True
            if status is not None and not is_claimed(self.home):
                raise SweepError(
                    f"the first job's script exited with status {status} before the sweep had "
                    "ended. See its log with `tunery jobs`, and launch again to go on."
                )
        return False

    def read(self, objects: Mapping[str, object]) -> MirrorSource:
        """Return a source that reads the sweep from its mirror."""
        return MirrorSource(self.home, objects)

    def _adopt(self, begun: SweepBegun) -> None:
        """Use the name that the sweep began with, since a `path` may include the current time."""
        self.name = begun.name
        if self._path:
            _sweep_names[self._path] = begun.name


class Chief:
    """The chief's duties: to claim the sweep, mirror its record and logs, and post the notices.

    It also serves as the controller's `Record`, so that it sees every commit.

    Args:
        role: This job's role.
        begun: The notice to post once the sweep has begun.
        report_delay: Seconds that reports may wait before they are mirrored.
    """

    def __init__(self, role: JobRole, begun: SweepBegun, report_delay: float) -> None:
        self.role = role
        self.begun = begun
        self._report_delay = report_delay
        self._claim: Claim | None = None
        self._closed: Closed | None = None
        self._cleanup = ExitStack()
        # Don't use `path`, which may hold a sweep that ran without a launch.
        scratch = TemporaryFolder()
        atexit.register(scratch.close)
        self.folder = scratch.path / role.name

    def take_over(self, cleanup: ExitStack) -> None:
        """Claim the sweep in `storage`, and download its record to the local folder.

        When `cleanup` closes, it tells the other jobs how the sweep ended.
        """
        cleanup.push(self._leave)
        home = self.role.home
        with under("storage"):
            self.role.storage.check()
        try:
            self._claim = Claim(home, self.role.launched_job.launch)
            self._cleanup.callback(self._claim.release)
            MirrorReader(home, self.folder).pull()
        except OSError as error:
            raise SweepError(f"the sweep at {home.shown} can't be taken over: {error}.") from None

    def mirrored(self, record: RecordWriter) -> Record:
        """Return a `Record` that commits to `record` and copies each commit to the mirror."""
        assert self._claim is not None
        self._writer = MirrorWriter(record, self.role.home, self._claim, self._report_delay)
        self._logs = self._cleanup.enter_context(closing(LogSender(self.role.home, self.folder)))
        return self

    def commit(self, facts: Sequence[Fact]) -> None:
        self._writer.commit(facts)
        self._logs.observe(facts)
        self._closed = next((fact for fact in facts if isinstance(fact, Closed)), self._closed)

    def maintain(self) -> float | None:
        return self._writer.maintain()

    def announce(self, added: int) -> None:
        """Tell the other jobs that the sweep has begun. Call this after the first commit.

        `added` is the number of trials that have been added to the sweep so far.
        """
        role = self.role
        if role.number == 1 and role.launched_job.announced != role.name:
            role.storage.below(role.launched_job.announced).write(
                layout.POINTER, role.name.encode()
            )
        self.begun.added = role.begun.added if role.begun else added
        role.notices.post(self.begun)

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        """Release the claim, and post `SweepFinished` unless this job expects to be restarted."""
        self._cleanup.close()
        if isinstance(error, InputError):
            error.message = error.message.replace(str(self.folder), self.role.home.shown)
        # After a signal the job is started again, and the others wait for that.
        is_interrupted = self._closed is None or self._closed.ending == "interrupted"
        if isinstance(error, Exception) or not (error or is_interrupted):
            with suppress(OSError):
                if self._claim is None or self._claim.is_held():
                    text = Redactor(secrets_in(os.environ)).text(str(error or ""))
                    self.role.notices.post(SweepFinished(text))


def _name_for(path: str) -> str:
    """Return a sweep's name in `storage`: the last part of its path, numbered if it is taken."""
    last = PurePath(path).name
    names = chain([last], (f"{last}-{number}" for number in count(2)))
    return _sweep_names.setdefault(
        path, next(name for name in names if name not in _sweep_names.values())
    )
