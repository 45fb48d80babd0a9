"""`tn.start` in a launched job, where all the jobs share one sweep.

The first job, the chief, runs the controller. Every other job runs trials for it as an agent. This
file also has the `SweepControl` for each case, including a chief that was restarted.
"""

import asyncio
import math
import signal
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tunery.display.text import printable, write
from tunery.engine.engine import SAVE_GRACE
from tunery.executors.local.machine import capacity
from tunery.executors.remote.agent import Agent
from tunery.model import layout
from tunery.model.errors import TuneryError
from tunery.model.launched_job import LaunchedJob
from tunery.model.options import Options
from tunery.model.values import config_key
from tunery.results.mirror_source import MirrorSource
from tunery.results.status import raise_if_failed
from tunery.results.sweep import ReadOnlyControl, Sweep
from tunery.runtime.job_notices import SweepBegun, SweepFinished, before_exit
from tunery.runtime.job_role import PATIENCE, Chief, JobRole
from tunery.runtime.live_sweep import LiveSweep
from tunery.runtime.plan import Plan
from tunery.runtime.start import LiveControl
from tunery.runtime.waiting import handling_signals
from tunery.targets.preparation import prepare_target
from tunery.transport.mailbox import MailboxConnector

_REPORT_DELAY = 2.0
"""Seconds that reports may wait before they are mirrored to `storage`."""


def start_shared(
    launched_job: LaunchedJob,
    target: object,
    space: Mapping[str, object] | None,
    options: Options,
    directory: Path,
) -> Sweep:
    """Start the shared sweep if this job is the chief, or else join it. Return the sweep."""
    role = JobRole(launched_job, options.path)
    is_team = role.replicas > 1 and "replicas" not in (options.resources or {})
    if is_team:
        whole_machines = {"cpus": launched_job.cpus or capacity().cpus, "replicas": role.replicas}
        options = replace(options, resources=whole_machines | dict(options.resources or {}))
    plan = Plan(space, role.adapted(replace(options, storage=launched_job.storage)), directory)
    if not role.is_chief:
        agent_control = _AgentControl(role, plan)
        return Sweep(agent_control.mirror, agent_control, is_chief=False)
    if role.notices.read(SweepFinished):
        role.await_chief()
        mirror = role.read(plan.space.objects)
        return Sweep(mirror, _FinishedControl(mirror))
    chief = Chief(role, SweepBegun(role.name, _cpus_of_each(plan, role, is_team)), _REPORT_DELAY)
    prepared = prepare_target(target, plan.space, plan.options, plan.directory)
    live = LiveSweep(plan, prepared, chief.folder, chief)
    before_exit.append(live.leave)
    if (workers := plan.options.workers) and workers < launched_job.count:
        live.notices.append(
            f"`workers` is {workers} for the whole sweep, "
            f"so not all {launched_job.count} jobs will work."
        )
    control = _RestartedControl(live, role.begun.added) if role.begun else LiveControl(live)
    return Sweep(live, control)


def _cpus_of_each(plan: Plan, role: JobRole, is_team: bool) -> float | None:
    """Return the CPUs that each machine should offer, so that `workers` is spread evenly.

    None lets each offer all that it has. `is_team` means that a job's machines share each trial.
    """
    request = plan.usual_request()
    if is_team:
        return request.cpus
    if (workers := plan.options.workers) is None or plan.executor.name != "local":
        return None
    machines = role.launched_job.count * role.replicas
    return request.cpus * math.ceil(workers * request.replicas / machines)


class _AgentControl(ReadOnlyControl):
    """The control in every job but the chief. This machine runs trials until the sweep ends."""

    def __init__(self, role: JobRole, plan: Plan) -> None:
        self._role = role
        self._is_quiet = plan.options.quiet
        self._offer = role.offer(role.await_chief(), plan.usual_request())
        self.mirror = role.read(plan.space.objects)
        super().__init__(
            self.mirror, "only the first job can steer a shared sweep. Check `sweep.is_chief`."
        )
        self._agent: Agent | None = None
        self._is_leaving = threading.Event()
        self._failure: BaseException | None = None
        self._done: Future[None] = Future()
        self._done.set_running_or_notify_cancel()
        for work in (self._run_agent, self._watch_chief):
            threading.Thread(target=work, name="tunery-job", daemon=True).start()
        before_exit.append(self._leave)

    def wait(self) -> None:
        received: list[int] = []

        def interrupt(number: int, *_: object) -> None:
            received.append(number)
            self._begin_leaving(f"was told to leave by {signal.Signals(number).name}")

        with handling_signals(interrupt):
            self._done.result()
        if signal.SIGINT in received:
            raise KeyboardInterrupt
        if received:
            raise SystemExit(128 + received[0])
        self._raise_if_failed()

    async def wait_async(self) -> None:
        await asyncio.wrap_future(self._done)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure
        self.mirror.refresh()
        raise_if_failed(self.mirror)

    def _run_agent(self) -> None:
        """Run an agent until this job has to leave.

        A chief that is preempted also dismisses its agents, so start a new one for the next chief.
        """
        mailbox = self._role.home.below(layout.MAILBOX)
        try:
            while not self._is_leaving.is_set():
                self._agent = Agent(MailboxConnector(mailbox), self._offer, say=self._say)
                if not self._is_leaving.is_set():
                    self._agent.run(PATIENCE)
                self._is_leaving.wait(2 * self._role.interval)
        except BaseException as error:
            self._failure = self._failure or error
        self._is_leaving.set()
        self._done.set_result(None)

    def _watch_chief(self) -> None:
        """Poll the chief's notices, and leave once the sweep is over or the chief has failed."""
        try:
            while not (self._role.is_over() or self._is_leaving.wait(self._role.interval)):
                pass
        except TuneryError as error:
            self._failure = error
        if not self._is_leaving.is_set():
            self._begin_leaving("is needed no more")

    def _begin_leaving(self, reason: str) -> None:
        """Tell the agent to let its trials save and then exit. `reason` is said about this host."""
        self._is_leaving.set()
        if self._agent:
            self._agent.warn(reason, SAVE_GRACE)

    def _leave(self) -> None:
        """Stop the agent at the end of the script, and wait for its trials to save."""
        self._begin_leaving("has come to the end of its script")
        with suppress(TimeoutError):
            self._done.result(2 * SAVE_GRACE)

    def _say(self, text: str) -> None:
        if not (self._is_quiet or self._is_leaving.is_set()):
            write([printable(text)], sys.stderr)


class _FinishedControl:
    """The control of a sweep that had ended before the chief was restarted.

    The script repeats its steering calls. They have all been applied already, so they do nothing.
    """

    def __init__(self, source: MirrorSource) -> None:
        self._source = source
        with source.reading() as sweep_state:
            trials = sweep_state.trials
            self._added = iter([trial.id for trial in trials if trial.origin == "added"])
            self._last_id = len(trials)

    def wait(self) -> None:
        raise_if_failed(self._source)

    async def wait_async(self) -> None:
        self.wait()

    def stop(self) -> None:
        pass

    def add_trial(self, config: Mapping[str, Any]) -> int:
        return next(self._added, self._last_id)

    def stop_trial(self, id: int) -> None:
        pass

    def update(
        self, trials: int | None, workers: int | None, space: Mapping[str, Any] | None
    ) -> None:
        pass


class _RestartedControl(LiveControl):
    """The control of a sweep that had begun, but not ended, before the chief was restarted.

    The script repeats its steering calls. Those that have been applied already are skipped.
    """

    def __init__(self, live: LiveSweep, added_before: int) -> None:
        super().__init__(live)
        with live.reading() as sweep_state:
            added = (trial for trial in sweep_state.trials if trial.origin == "added")
            self._added = dict(islice(enumerate(added), added_before, None))
            self._budget = sweep_state.spec.trials or 0

    def add_trial(self, config: Mapping[str, Any]) -> int:
        for number, trial in self._added.items():
            if config_key(self.live.steering.completed(config, number)) == config_key(trial.config):
                del self._added[number]
                return trial.id
        return super().add_trial(config)

    def update(
        self, trials: int | None, workers: int | None, space: Mapping[str, Any] | None
    ) -> None:
        if not (isinstance(trials, int) and trials < self._budget):
            super().update(trials, workers, space)
        elif workers is not None or space is not None:
            super().update(None, workers, space)
