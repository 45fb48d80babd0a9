"""Runs a Ray Tune experiment as one of Tunery's sweeps, for `Tuner.fit` and `tune.run`."""

import math
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any

from msgspec import structs

from tunery.executors.local.fork_server_handle import prestart_fork_server
from tunery.model.errors import SweepError
from tunery.model.options import Options
from tunery.model.spec import Algorithm, Spec, Target
from tunery.runtime.live_sweep import LiveSweep
from tunery.runtime.plan import Plan
from tunery.space.space import Space
from tunery.targets.preparation import prepare_target
from tunery.tune import _aliases, _saved
from tunery.tune import _reading as reading
from tunery.tune._configs import ConfigCodec, shown_space
from tunery.tune._driver import ConfigSource, Driver, DriverSettings
from tunery.tune._refusals import UsageError, not_supported
from tunery.tune.analysis import ExperimentAnalysis
from tunery.tune.checkpoint import local_path
from tunery.tune.config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from tunery.tune.core import Cluster, current_cluster
from tunery.tune.sample import (
    Function,
    domains_in,
    generator_of,
    merged,
    parsed,
    replaced,
    variants,
)
from tunery.tune.search import Searcher
from tunery.tune.session import TrialSettings
from tunery.tune.stopper import seconds_of
from tunery.tune.trainable import Bound, TrialFunction
from tunery.tune.trials import TARGET_PREFIX, History, Trial

_MOST_LISTED = 2000
"""How many configs of the default search are drawn before the start, to count the trials."""
_TYPICAL = 50
"""How many configs are drawn to learn the shape of a searcher's space, or of PBT's mutations."""
_ENDLESS = 2**62
_FOR_TN_RUN = ("Confirm ", "No trial is the best, since neither")
"""How those lines of a summary begin that name options which a Ray Tune program lacks."""


@dataclass(frozen=True)
class Resuming:
    """What to do with the trials of an experiment that is restored."""

    unfinished: bool = True
    errored: bool = False
    restarts_errored: bool = False


@dataclass
class Request:
    """An experiment, as a program has described it."""

    trainable: Bound
    space: Any
    tuning: TuneConfig
    running: RunConfig
    folder: Path | None = None
    resuming: Resuming | None = None
    first_checkpoint: str | None = None
    saved_settings: bytes | None = None
    """What `Tuner.restore` needs, pickled."""


def folder_for(running: RunConfig, trainable: Bound) -> Path:
    """Return an experiment's folder. One with no name gets a new folder."""
    root = running.storage_path or running.local_dir or os.environ.get("TUNE_RESULT_DIR")
    root = local_path(root or "~/ray_results")
    if running.name:
        return root / running.name
    dated = root / f"{trainable.__name__.strip('<>')}_{datetime.now():%Y-%m-%d_%H-%M-%S}"
    return dated.with_name(f"{dated.name}_{os.urandom(2).hex()}")


def run_experiment(request: Request) -> tuple[ExperimentAnalysis, bool]:
    """Run an experiment. Return its results, and whether Ctrl-C has interrupted it."""
    cluster = current_cluster()
    # The variables stay set throughout, since a fork server may have to be started again.
    with _environment({} if cluster.address else cluster.runtime_env.get("env_vars", {})):
        with nullcontext() if cluster.address else prestart_fork_server():
            experiment = _Experiment(request, cluster)
            live = experiment.start()
        return experiment.wait(live)


class _Experiment:
    """A checked request, with the plan and the driver for its sweep."""

    def __init__(self, request: Request, cluster: Cluster) -> None:
        self._request, tuning, running = request, request.tuning, request.running
        self._folder = request.folder or folder_for(running, request.trainable)
        self._scheduler = reading.scheduler_of(tuning)
        self._search = reading.search_of(tuning, self._scheduler)
        self._objectives = reading.objectives_of(tuning, self._scheduler, self._search)
        request.trainable.check()
        source, shown, self._total, codec = self._configs()

        limits, stopper = reading.stopping_of(running.stop)
        self._callbacks = reading.callbacks_of(running)
        failures = running.failure_config or FailureConfig()
        resuming = request.resuming or Resuming()
        self._settings = self._trial_settings(codec, limits, resuming)
        settings = DriverSettings(
            self._settings,
            tuning,
            stopper,
            self._callbacks,
            bool(failures.fail_fast),
            resuming.unfinished,
            reading.log_names(running.log_to_file),
            is_local=not cluster.address,
        )
        objective = next(iter(self._objectives), None)
        build = partial(self._scheduler._build, objective, Space(shown), codec)
        self._driver = Driver(self._folder, settings, build, source)
        seconds = min(
            seconds_of(tuning.time_budget_s or math.inf),
            stopper._seconds() if stopper else math.inf,
        )
        # With a `stop` function, a trial waits at each report until the driver has seen it.
        is_watched = stopper or running.callbacks
        options = {
            **reading.goals_of(self._objectives),
            **reading.placement(self._settings.resources, cluster, tuning, self._search),
            "search": "random",
            "scheduler": self._driver,
            "stop": self._driver.is_stopped if is_watched else None,
            "timeout": seconds if seconds < math.inf else None,
            "retries": _ENDLESS if failures.max_failures < 0 else failures.max_failures,
            "abort_after": 0,
            "path": self._folder,
            "fresh": request.resuming is None,
            "on_change": "continue",
            "retry_failed": resuming.errored or resuming.restarts_errored,
            "quiet": running.verbose is not None and not running.verbose,
        }
        self._plan = _Plan(
            shown, Options.parse(options), self._total, self._scheduler, self._search
        )
        self._driver.search = self._plan.shown_search

    def _configs(self) -> tuple[ConfigSource, dict[str, Any], int | None, ConfigCodec]:
        """Return the source of configs, the space to show, the number of trials and the codec."""
        tuning, search, extra = self._request.tuning, self._search, self._scheduler._extra_space()
        if not isinstance(self._request.space, dict):
            what = f"a {type(self._request.space).__name__} as the space"
            raise UsageError(not_supported(what, "Give a dict."))
        space = parsed(self._request.space)
        space = merged(space, {name: each for name, each in extra.items() if name not in space})
        total = None if tuning.num_samples == -1 else tuning.num_samples
        if not isinstance(total, Integral | None) or (total is not None and total < 1):
            raise UsageError(f"`num_samples` must be 1 or more, or -1 for no limit, not {total!r}.")
        own: Any = {}
        if isinstance(search, Searcher):
            has_taken = search.set_search_properties(
                tuning.metric or self._scheduler.metric, tuning.mode or self._scheduler.mode, space
            )
            if not has_taken and any(domains_in(space)):
                name = type(search).__name__
                raise UsageError(
                    f"{name} has a space of its own, so the config can hold only constants."
                )
            own, typical = search._shown_space()
            source = ConfigSource(space, iter(()), search, self._folder)
        else:
            configs = search._configs(space, total)
            typical = list(islice(configs, _MOST_LISTED if total else _TYPICAL))
            total = len(typical) if total and len(typical) < _MOST_LISTED else None
            source = ConfigSource(space, chain(list(typical), configs), None, self._folder)
        whole, codec = merged(merged(space, own), extra), ConfigCodec(space)
        codec.add(own)
        codec.add(extra)
        # The program's `sample_from` functions are not called for this, since they may keep state.
        ranges = extra if typical else _without_functions(whole)
        if ranges:
            rng, base = generator_of(0), typical[0] if typical else {}
            typical += [merged(base, next(variants(ranges, rng))) for _ in range(_TYPICAL)]
        recorded = [codec.label(config, (), {}) for config in typical]
        return source, shown_space(whole, recorded, codec), total, codec

    def _trial_settings(
        self, codec: ConfigCodec, limits: Mapping[str, Any], resuming: Resuming
    ) -> TrialSettings:
        request, trainable = self._request, self._request.trainable
        checkpoints = request.running.checkpoint_config or CheckpointConfig()
        if not trainable.is_class and (
            checkpoints.checkpoint_frequency or checkpoints.checkpoint_at_end
        ):
            raise UsageError(
                "`checkpoint_frequency` and `checkpoint_at_end` are for a Trainable class. "
                "In a function, give the checkpoint to `report`."
            )
        earlier = History.read(self._folder, codec).trials if request.resuming else []
        changes_directory = os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
        return TrialSettings(
            experiment=self._folder.name,
            trainable_name=trainable.__name__,
            is_class=trainable.is_class,
            id_prefix=earlier[0].trial_id[:5] if earlier else os.urandom(3).hex()[:5],
            codec=codec,
            resources=reading.resources_of(trainable, request.space),
            checkpoints=checkpoints,
            stop=limits,
            watched=(
                *(o.metric for o in self._objectives),
                getattr(self._scheduler, "time_attr", ""),
            ),
            may_pause=self._scheduler._may_pause,
            changes_directory=changes_directory and request.tuning.chdir_to_trial_dir,
            restarts=resuming.restarts_errored and not resuming.errored,
            restore=request.first_checkpoint,
        )

    def start(self) -> LiveSweep:
        """Start the sweep, and save what a later program needs to restore or analyse it."""
        request, plan, folder = self._request, self._plan, self._folder
        function = TrialFunction(request.trainable, self._settings)
        target = prepare_target(function, plan.space, plan.options, plan.directory)
        inner, has_aliases = target.runner, _aliases.are_installed()
        target = replace(
            target, runner=lambda scratch: _aliases.AliasedRunner(has_aliases, inner(scratch))
        )
        states = _saved.read(folder / _saved.CALLBACKS) if request.resuming else None
        for callback, state in zip(self._callbacks, states or (), strict=False):
            if state is not None:
                callback.set_state(state)
        for callback in self._callbacks:
            callback.setup(
                stop=request.running.stop,
                num_samples=request.tuning.num_samples,
                total_num_samples=self._total,
            )
        objects = _saved.pickled(self._settings.codec)
        live = LiveSweep(plan, target, folder)
        _saved.write(folder / _saved.CODEC, objects)
        if request.resuming is None:
            _saved.write(folder / _saved.SETTINGS, request.saved_settings)
        return live

    def wait(self, live: LiveSweep) -> tuple[ExperimentAnalysis, bool]:
        """Show progress until the sweep ends. Return its results, and whether Ctrl-C ended it."""
        # The display is loaded only now, so that the first trials need not wait for it.
        from tunery.display.progress import is_in_notebook
        from tunery.display.summary import summary
        from tunery.display.text import write
        from tunery.runtime.waiting import watch

        interruption, trials = watch(live), self._driver.history.trials
        for trial in trials:
            if not (Path(trial.path, "params.json").exists() and trial.is_finished()):
                Path(trial.path).mkdir(exist_ok=True)
                trial.write_files()
        for callback in self._callbacks:
            callback.on_experiment_end(trials=trials)
        states = [callback.get_state() for callback in self._callbacks]
        _saved.write(
            self._folder / _saved.CALLBACKS, _saved.pickled(states) if any(states) else None
        )
        if self._driver.error:
            raise self._driver.error
        with live.reading() as state:
            if state.closed and state.closed.ending == "refused":
                raise SweepError(f"{state.closed.reason}\n\n{state.closed.error}".rstrip())
            has_failures = any(trial.status == Trial.ERROR for trial in trials)
            if (has_failures or not self._plan.options.quiet) and not is_in_notebook():
                lines = summary(state, live.location, False, None, live.reports)
                write([line for line in lines if not line.startswith(_FOR_TN_RUN)], sys.stderr)
        if interruption:
            print(
                f"To go on, use `Tuner.restore`, or `resume=True`, on {self._folder}.",
                file=sys.stderr,
            )
        if interruption and interruption != signal.SIGINT:
            raise SystemExit(128 + interruption)
        tuning = self._request.tuning
        metric, mode = tuning.metric or self._scheduler.metric, tuning.mode or self._scheduler.mode
        return ExperimentAnalysis(self._folder, trials, metric, mode), bool(interruption)


class _Plan(Plan):
    """A plan whose number of trials owes nothing to its space, and that bears Ray's names."""

    def __init__(
        self,
        space: Mapping[str, Any],
        options: Options,
        total: int | None,
        scheduler: object,
        search: object,
    ) -> None:
        super().__init__(space, options, Path.cwd())
        self._trials, self._size = total, None
        self.shown_search = Algorithm(TARGET_PREFIX + type(search).__name__)
        self._shown_scheduler = Algorithm(TARGET_PREFIX + type(scheduler).__name__)

    def spec(
        self, target: Target, earlier: Spec | None = None, name: str = "", owner: int = 0
    ) -> Spec:
        spec = super().spec(target, earlier, name, owner)
        if not hasattr(self, "shown_search"):  # The plan is still checking itself.
            return spec
        # A range that was inferred from random draws must not count as an edit of the space.
        shown = earlier or spec
        return structs.replace(
            spec,
            search=self.shown_search,
            scheduler=self._shown_scheduler,
            space=shown.space,
            paths=shown.paths,
        )


def _without_functions(space: Any) -> Any:
    for path, domain in list(domains_in(space)):
        if isinstance(domain, Function):
            space = replaced(space, path, None)
    return space


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a `with` block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
