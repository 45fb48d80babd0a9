"""Runs attempts of a command."""

import json
import math
import os
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tunery.checkpoints.folders import CANNOT_WRITE, Draft
from tunery.model import layout
from tunery.model.commands.command import Command
from tunery.model.commands.placeholders import CommandLine, Invocation
from tunery.model.configs import flatten
from tunery.model.errors import InputError
from tunery.model.values import Json, Step
from tunery.protocol.local import INVITATION_VARIABLE
from tunery.protocol.messages import Finished, Published
from tunery.worker.commands.guests import Guests
from tunery.worker.commands.readings import Readings
from tunery.worker.commands.stretch import Stretch
from tunery.worker.link import Link

Paths = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class CommandRunner:
    command: Command
    line: CommandLine
    paths: Paths
    scratch: Path
    reads_output: bool
    """False for a script that calls `tn.report`, whose printed numbers would count twice."""
    config_suffix: str = ".json"
    patch_config: Callable[[dict[tuple[str, ...], Json]], str] | None = None

    def check(self) -> Finished:
        return Finished("returned")

    def run(self, link: Link) -> Finished:
        try:
            return _Attempt(self, link).run()
        except InputError as error:
            return Finished("failed", str(error))
        except OSError as error:
            return Finished("failed", f"could not run the command: {error}", str(error))


class _Attempt:
    def __init__(self, runner: CommandRunner, link: Link) -> None:
        self._runner = runner
        self._link = link
        self._uses = runner.line.uses
        self._folder = Path(link.rules.folder)
        self._work = self._folder / layout.work_of(link.start.trial)
        self._values = flatten(link.start.config, runner.paths)
        self._step = link.start.step
        self._checkpoint = link.start.checkpoint

    def run(self) -> Finished:
        link = self._link
        if link.start.checkpoint and link.is_last(self._step) and "trial.load" in self._uses:
            return Finished("returned")
        while True:
            until = self._until()
            finished, scored = self._stretch(until)
            if finished.kind != "returned" or until is None or not scored:
                return finished
            if link.is_last(self._step):
                return finished
            link.await_grant(self._step)
            if link.halt:
                return Finished("halted")

    def _until(self) -> Step | None:
        if "trial.until" not in self._uses:
            return None
        ends = (self._link.until, self._link.rules.max_steps)
        return math.ceil(min(end for end in ends if end is not None))

    def _stretch(self, until: Step | None) -> tuple[Finished, bool]:
        runner, link, start = self._runner, self._link, self._link.start
        draft = None
        if "trial.save" in self._uses:
            draft = Draft(self._folder, start.trial, start.attempt)
        invocation = self._invocation(until, draft)
        readings = Readings(runner.command, invocation.metric_files, link.rules.metric, self._step)
        self_saved = None
        if runner.command.checkpoints:
            from tunery.worker.commands.self_saved import SelfSaved

            self_saved = SelfSaved(link, self._work, runner.command.checkpoints)
        with closing(Guests(link, runner.scratch, obeys=until is None)) as guests:
            stretch = Stretch(
                link, readings, guests, self_saved, self._step, until, runner.reads_output
            )
            invitation = {INVITATION_VARIABLE: str(guests.invitation)}
            finished = stretch.run(invocation.argv, {**os.environ, **invocation.env, **invitation})
        self._step = stretch.step
        if self_saved and self_saved.path:
            self._checkpoint = self_saved.path
        if draft:
            finished = self._keep(draft, finished, is_needed=until is not None and stretch.scored)
        return finished, stretch.scored

    def _keep(self, draft: Draft, finished: Finished, is_needed: bool) -> Finished:
        """Publishes what the program wrote to `{trial.save}`, if it ended well."""
        if finished.kind == "returned" and any(draft.folder.iterdir()):
            try:
                self._checkpoint, size = draft.publish(self._step)
            except OSError as error:
                return Finished("failed", f"{CANNOT_WRITE}: {error}", f"{CANNOT_WRITE}: {error}")
            self._link.send(Published(self._step, self._checkpoint, size))
            return finished
        draft.abandon()
        if finished.kind == "returned" and is_needed and not self._link.is_last(self._step):
            reason = "it stopped at {trial.until} with nothing in {trial.save}, and so can't go on"
            return Finished("failed", f"{reason}. Have the script save there before it exits")
        return finished

    def _invocation(self, until: Step | None, draft: Draft | None) -> Invocation:
        start = self._link.start
        if "trial.dir" in self._uses or self._runner.command.checkpoints:
            self._work.mkdir(parents=True, exist_ok=True)
        trial = {
            "id": start.trial,
            "seed": start.seed,
            "dir": str(self._work),
            "max_steps": self._link.rules.max_steps,
            "port": _free_port() if "trial.port" in self._uses else None,
            "config": self._write_config() if "trial.config" in self._uses else None,
            "until": until,
            "save": draft and str(draft.folder),
            "load": self._to_load(),
        }
        return self._runner.line.render(self._values, trial)

    def _to_load(self) -> str | None:
        if self._checkpoint is None:
            return None
        folder = self._folder / self._checkpoint
        return str(next(folder.iterdir()) if self._runner.command.checkpoints else folder)

    def _write_config(self) -> str:
        runner, start = self._runner, self._link.start
        if runner.patch_config:
            by_name = {".".join(path): path for path in runner.paths}
            text = runner.patch_config({by_name[name]: v for name, v in self._values.items()})
        else:
            text = json.dumps(start.config, indent=2, ensure_ascii=False) + "\n"
        file = self._folder / layout.config_of(start.trial, runner.config_suffix)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        return str(file)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
