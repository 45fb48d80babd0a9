"""Starts the run of `tunery confirm`, which needs nothing but the sweep's folder.

The target and the options are rebuilt from the record. The run adds fresh runs of the finalists,
and leaves the search as it is.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from tunery.engine.engine import Engine
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import InputError
from tunery.model.options import OnChange, Options
from tunery.model.resources import Capacity
from tunery.model.secrets import MASK
from tunery.model.spec import POPULATIONS, Algorithm, Confirm, RunOptions, Spec, Target
from tunery.model.values import Json
from tunery.results.folder_source import FolderSource
from tunery.runtime.live_sweep import LiveSweep
from tunery.runtime.plan import Plan
from tunery.runtime.recorded_target import RecordedTarget, run_it_again, variable
from tunery.space.literals import with_literals
from tunery.space.notation import parse_space


def start_confirming(
    folder: Path, counts: Mapping[str, int], on_change: OnChange, retry_failed: bool, quiet: bool
) -> LiveSweep:
    """Start to confirm the sweep in `folder`. This changes the process's directory and `PATH`.

    `counts` has `top` and `seeds`, as far as the user gave them. The others are the sweep's own.
    """
    source = FolderSource(folder)
    with source.reading() as sweep_state:
        _check(sweep_state, source.is_live)
        spec, workers = sweep_state.opened.spec, sweep_state.spec.workers
    confirm = Options.parse({"confirm": structs.asdict(spec.confirm or Confirm()) | dict(counts)})
    target = RecordedTarget(spec, folder)
    options = replace(
        _options_of(spec),
        confirm=confirm.confirm,
        workers=workers,
        path=str(folder),
        on_change=on_change,
        retry_failed=retry_failed,
        quiet=quiet,
    )
    plan = _ConfirmingPlan(spec, options, target.directory)
    return LiveSweep(plan, target.prepared(plan.space, options), folder)


class _ConfirmingPlan(Plan):
    """The plan of a run that only confirms. It records the settings that the sweep already has."""

    def __init__(self, recorded: Spec, options: Options, directory: Path) -> None:
        self._recorded = recorded
        space = parse_space(with_literals(recorded.space, recorded.literals))
        super().__init__(space, options, directory)
        self.warning = None

    def spec(
        self, target: Target, earlier: Spec | None = None, name: str = "", owner: int = 0
    ) -> Spec:
        own = super().spec(target, earlier, name, owner)
        if earlier is None:
            return own
        callbacks = (self._recorded.run_options or RunOptions()).callbacks
        # The user has asked for these runs outright, so the search's limits don't apply to them.
        return structs.replace(
            self._recorded,
            target=target,
            storage=own.storage,
            confirm=own.confirm,
            run_options=own.run_options and structs.replace(own.run_options, callbacks=callbacks),
            only_confirms=True,
            budget=None,
            timeout=None,
        )

    def engine(
        self,
        spec: Spec,
        hosts: Mapping[str, Capacity] | None,
        code: Callable[[], str],
        kind: type[Engine] = Engine,
    ) -> Engine:
        """Build an engine with this plan's own scheduler, since the sweep's is never asked."""
        unused = structs.replace(spec, scheduler=self._scheduler.recorded)
        return super().engine(unused, hosts, code, kind)


def _check(sweep_state: SweepState, is_live: bool) -> None:
    """Raise `InputError` if the sweep can't be confirmed from its record."""
    spec = sweep_state.spec
    if is_live:
        raise InputError("the sweep is still running. Wait for its end, or stop it first.")
    if spec.objective is None:
        raise InputError(
            "the sweep has neither `minimize` nor `maximize`, so no trial is the best."
        )
    if not any(t.score is not None and t.status != "failed" for t in sweep_state.trials):
        raise InputError("no trial has a score, so there is nothing to confirm.")
    if spec.target.is_outside:
        raise InputError(
            "your own program ran these trials, so Tunery can't run them again. To judge each "
            "config by several runs, use `repeats`."
        )
    if spec.scheduler.name in POPULATIONS and spec.clock != "step":
        raise InputError(
            "a population's schedule can be repeated only if its `time_attr` is `step`."
        )
    if spec.run_options and spec.run_options.has_stop_function:
        raise run_it_again("the record can't hold the sweep's `stop` function")
    if spec.run_options is None and spec.executor not in ("local", "lent"):
        raise run_it_again(f"the release that ran it did not record how to use {spec.executor}")


def _options_of(spec: Spec) -> Options:
    """Return the options that decide how a trial runs. Those of the search are left out."""
    recorded = spec.run_options or RunOptions()
    resources = {name: amount for name, amount in spec.resources.items() if name != "allocate"}
    return Options(
        minimize=tuple(each.metric for each in spec.objectives if each.goal == "minimize"),
        maximize=tuple(each.metric for each in spec.objectives if each.goal == "maximize"),
        objectives=spec.objectives,
        score=spec.score,
        max_steps=spec.max_steps,
        length=spec.length,
        learns_length=spec.learns_length,
        trial_timeout=spec.trial_timeout,
        constraints=spec.constraints,
        search=Algorithm("random"),
        scheduler=Algorithm("fifo"),
        executor=Algorithm(spec.executor, _revealed(recorded.executor, "executor")),
        storage=spec.storage.url if spec.storage else None,
        listen=recorded.listen,
        resources=resources or None,
        reuse=recorded.reuse,
    )


def _revealed(arguments: Mapping[str, Json], name: str) -> dict[str, Json]:
    """Return an executor's arguments, with each hidden variable taken from the environment."""
    found = {}
    for key, value in arguments.items():
        if isinstance(value, Mapping):
            value = _revealed(value, key)
        elif MASK in str(value) and name.startswith("env"):
            value = variable(key, os.environ)
        elif MASK in str(value):
            raise run_it_again(f"the executor's `{key}` may be a secret, and was not recorded")
        found[key] = value
    return found
