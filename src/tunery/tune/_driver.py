"""Drives a Ray Tune experiment from inside Tunery's controller, as the sweep's scheduler.

The `Driver` leaves the question of how far trials run to the scheduler that it wraps. It gives each
new trial its config, since Ray's configs may repeat and may lie outside any space of Tunery's. It
also tells the program's searcher, stopper and callbacks of what happens, as Ray's own driver does.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any, cast

from tunery.model import facts, layout
from tunery.model.interfaces import Create, Decision, Scheduler, Stop, View
from tunery.model.spec import Algorithm
from tunery.model.values import Metrics
from tunery.storage.checkpoints import make_inside
from tunery.tune import _saved
from tunery.tune._configs import HIDDEN, flattened
from tunery.tune._refusals import UsageError, not_supported
from tunery.tune.checkpoint import SAVE_REQUEST_FILE, Index, link_tree
from tunery.tune.config import TuneConfig
from tunery.tune.logger import Callback
from tunery.tune.sample import generator_of, merged, variants
from tunery.tune.search import Searcher
from tunery.tune.session import TrialSettings, id_of
from tunery.tune.stopper import Stopper
from tunery.tune.trials import History, Trial, details_of, values_at


class ConfigSource:
    """Gives the configs of new trials: those of `listed`, or those that a `searcher` suggests."""

    def __init__(
        self, space: Any, listed: Iterator[Any], searcher: Searcher | None, folder: Path
    ) -> None:
        self.is_used_up = False
        self.searcher = searcher
        self._space, self._listed = space, listed
        self._file = folder / _saved.SEARCHER
        self._is_restored = False
        """True if the searcher has read its own state, and so needs no recorded facts."""
        self._next: Any = None

    def peek(self, trial_id: str) -> Any:
        """Return the next config, or None. It stays the next one until `note_created`."""
        if self._next is None and not self.is_used_up:
            found = (
                self.searcher.suggest(trial_id)
                if self.searcher
                else next(self._listed, Searcher.FINISHED)
            )
            if isinstance(found, Mapping):
                whole = merged(self._space, found) if self.searcher else found
                self._next = next(variants(whole, generator_of(None)))
            self.is_used_up = isinstance(found, str) and found == Searcher.FINISHED
        return self._next

    def note_created(self, trial: Trial, is_live: bool) -> None:
        self._next = None
        if is_live:
            self._save()
        elif self.searcher is None:
            next(self._listed, None)
        elif self.searcher._can_replay:
            self.searcher._replay(trial.trial_id, trial.config)
        elif not self._is_restored:
            if not self._file.exists():
                name = type(self.searcher).__name__
                raise UsageError(f"{name} can't be restored. Give it `save` and `restore` methods.")
            self.searcher.restore(str(self._file))
            self._is_restored = True

    def note_result(self, trial: Trial, is_live: bool) -> None:
        if self.searcher and (is_live or not self._is_restored):
            self.searcher.on_trial_result(trial.trial_id, flattened(trial.results[-1]))

    def note_end(self, trial: Trial, is_live: bool) -> None:
        if self.searcher and (is_live or not self._is_restored):
            has_failed = trial.status == Trial.ERROR
            result = None if has_failed else flattened(trial.last_result)
            self.searcher.on_trial_complete(trial.trial_id, result=result, error=has_failed)
            if is_live:
                self._save()

    def _save(self) -> None:
        if self.searcher and not self.searcher._can_replay:
            with suppress(NotImplementedError):
                self.searcher.save(str(draft := self._file.with_suffix(".new")))
                draft.replace(self._file)


@dataclass
class DriverSettings:
    """What the program has asked of the driver."""

    trials: TrialSettings
    tuning: TuneConfig
    stopper: Stopper | None
    callbacks: Sequence[Callback]
    fails_fast: bool
    resumes_unfinished: bool
    log_names: Sequence[str]
    """The names in a trial's folder under which its log can be read."""
    is_local: bool
    """True if trials run on this machine, and so can write into their folders themselves."""


class Driver:
    """The sweep's scheduler. Unlike others, it calls the program's code, and writes files.

    Attributes:
        error: The first exception that the program's own code raised here.
        search: The `search` of this run's spec, by which the driver tells new facts from old.
    """

    def __init__(
        self,
        folder: Path,
        settings: DriverSettings,
        build: Callable[[], Scheduler],
        source: ConfigSource,
    ) -> None:
        self.error: Exception | None = None
        self.search: Algorithm | None = None
        self.history = History(folder, settings.trials.codec)
        self._settings, self._build, self._source = settings, build, source
        self._inner = build()
        self.time_attr = getattr(self._inner, "time_attr", "step")
        self._is_live = False
        self._paths: tuple[tuple[str, ...], ...] = ()
        self._new: tuple[Any, Trial] | None = None
        """The next config, and the trial that was named for it."""
        self._stops: dict[int, Stop] = {}
        self._leaving: set[int] = set()
        """The trials that have been told to end."""
        self._asked: set[Trial] = set()
        """The trials whose configs came from the source, and whose end it has yet to hear of."""
        self._ending: str | None = None
        """Why the experiment is over, once it is."""
        self._untold: Trial | None = None
        """The trial whose latest result awaits the scheduler's verdict, which sets `done`."""
        self._told: set[str] = set()
        """The checkpoints that the callbacks know of."""
        self._events = 0
        self._view: View | None = None

    def __deepcopy__(self, memo: object) -> "Driver":
        """Return this very driver, since the program reads its own objects afterwards."""
        return self

    def describe(self) -> list[str]:
        return list(getattr(self._inner, "describe", list)())

    # Deciding

    def decide(self, view: View, rng: Random) -> Decision | None:
        self._view = view
        with self._keeping_errors():
            decision = self._decide(view, rng)
            if not (decision or view.waiting):
                self._tell_result()
            return decision

    def is_stopped(self, trial: int, metrics: Metrics) -> bool:
        """Return True if the stopper has ended the trial. This is the sweep's `stop` function.

        The trial waits for the answer, so this is also the time to call the callbacks, unless the
        scheduler is about to judge the result.
        """
        assert self._view is not None
        state = self._view.trial(trial)
        if trial not in self._stops and (state.until is None or state.position < state.until):
            with self._keeping_errors():
                self._tell_result()
        return trial in self._stops

    def _decide(self, view: View, rng: Random) -> Decision | None:
        stopper = self._settings.stopper
        if self._ending is None and stopper and stopper.stop_all():
            self._stop_all("the stopper ended the experiment")
        for stop in self._stops.values():
            return stop
        if self._ending is not None:
            return None
        if (waiting := view.waiting) and waiting.metrics.get(HIDDEN, {}).get("values", {}).get(
            "done"
        ):
            return Stop(waiting.id, "it was done, or met a `stop` condition", completed=True)
        decision = self._inner.decide(cast(View, _ViewWithSource(view, self._source)), rng)
        if not isinstance(decision, Create):
            return decision
        if decision.parent is not None:
            replaced = self.history.by_recorded_id[decision.memo["replaces"]]
            return replace(decision, config=self._with_names(dict(decision.config or {}), replaced))
        if created := self._create(decision):
            return created
        return self._decide(view, rng) if self._source.is_used_up else None

    def _create(self, decision: Create) -> Create | None:
        """Return the decision with the next config, or None if there is none now."""
        settings, index = self._settings.trials, len(self.history.trials)
        if (config := self._source.peek(trial_id := id_of(settings.id_prefix, index))) is None:
            return None
        if self._new is None or self._new[0] is not config:
            self._new = (config, self._named_trial(trial_id, config, index))
        trial = self._new[1]
        recorded = self._with_names(dict(trial.recorded_config), trial)
        return replace(decision, config=recorded, memo={HIDDEN: details_of(trial)})

    def _named_trial(self, trial_id: str, config: Any, index: int) -> Trial:
        """Return a new trial with its name and its folder's, which the program may choose."""
        settings, tuning = self._settings.trials, self._settings.tuning
        recorded = settings.codec.encode(config)
        shown = sorted(values_at(recorded, self._paths).items())
        tag = ",".join(f"{_word(name.rpartition('/')[2])}={_word(value)}" for name, value in shown)
        trial = Trial(settings.trainable_name, trial_id, config, f"{index}_{tag}".rstrip("_"))
        trial.recorded_config, trial.evaluated_params = recorded, values_at(config, self._paths)
        if tuning.trial_name_creator:
            trial.name = str(tuning.trial_name_creator(trial))
        name = f"{trial}_{trial.experiment_tag}"[:130] + f"_{datetime.now():%Y-%m-%d_%H-%M-%S}"
        if tuning.trial_dirname_creator:
            name = str(tuning.trial_dirname_creator(trial))
        path = self.history.folder / re.sub(r'[/\\()<>:"|?*]', "_", name)
        is_taken = any(other.path == str(path) for other in self.history.trials[-1000:])
        is_taken = is_taken or os.path.lexists(path) or name in (layout.TRIALS, layout.EARLIER)
        trial.path = f"{path}_{os.urandom(4).hex()}" if is_taken else str(path)
        return trial

    def _with_names(self, recorded: dict[str, Any], trial: Trial) -> dict[str, Any]:
        """Add the trial's id and name to its config, unless its worker can work them out."""
        settings = self._settings.trials
        usual = id_of(settings.id_prefix, len(self.history.by_recorded_id))
        if (trial.trial_id, trial.name) != (usual, f"{settings.trainable_name}_{usual}"):
            recorded[HIDDEN] = recorded.get(HIDDEN, {}) | {"id": trial.trial_id, "name": trial.name}
        return recorded

    def _stop_all(self, reason: str) -> None:
        self._ending = reason
        self._stop_unfinished(reason)

    def _stop_unfinished(self, reason: str) -> None:
        for trial in self.history.trials:
            if not trial.is_finished() and trial.recorded_id not in self._leaving:
                self._stops.setdefault(trial.recorded_id, Stop(trial.recorded_id, reason))

    # Following the facts

    def observe(self, fact: facts.Fact) -> None:
        with self._keeping_errors():
            if not isinstance(fact, facts.Reached | facts.Halted):
                self._tell_result()
            if isinstance(fact, facts.Opened):
                self._open(fact)
            self.history.observe(fact)
            self._inner.observe(fact)
            if isinstance(fact, facts.Halted) and fact.is_final:
                self._leaving.add(fact.trial)
                self._stops.pop(fact.trial, None)
            if isinstance(fact, facts.Ended) and fact.status not in ("pending", "paused"):
                self._stops.pop(fact.trial, None)
            if trial := self.history.trial_of(fact):
                self._follow(trial, fact)

    def _open(self, fact: facts.Opened) -> None:
        if fact.epoch == 1:  # A sweep with no results may have been replayed, and then set aside.
            self.history = History(self.history.folder, self._settings.trials.codec)
            self._inner, self._leaving = self._build(), set()
        self._is_live, self._paths = fact.spec.search is self.search, fact.spec.paths
        self._ending, self._stops = None, {}
        if self._is_live and not self._settings.resumes_unfinished:
            self._stop_unfinished("the experiment was restored without its unfinished trials")

    def _follow(self, trial: Trial, fact: facts.Fact) -> None:
        match fact:
            case facts.Created(origin="scheduler", parent=None):
                self._source.note_created(trial, self._is_live)
                self._asked.add(trial)
            case facts.Launched() if self._is_live:
                self._prepare_folder(trial)
                self._call("on_trial_start", trial)
                if trial.results and trial.checkpoint:
                    self._call("on_trial_restore", trial)
            case facts.Reported():
                self._untold, stopper = trial, self._settings.stopper
                is_stopped = stopper and stopper(trial.trial_id, trial.results[-1])
                if is_stopped and fact.trial not in self._leaving:
                    self._stops[fact.trial] = Stop(
                        fact.trial, "the stopper said so", completed=True
                    )
            case facts.Reopened():
                self._leaving.discard(fact.trial)
            case facts.Ended():
                self._end(trial, fact)

    def _end(self, trial: Trial, fact: facts.Ended) -> None:
        stopper = self._settings.stopper
        if (
            stopper
            and fact.status == "completed"
            and trial.results
            and not trial.results[-1]["done"]
        ):
            stopper(trial.trial_id, trial.last_result)  # Ray shows it the last result once more.
        if trial.is_finished() and trial in self._asked:
            self._asked.remove(trial)
            self._source.note_end(trial, self._is_live)
        if not self._is_live:
            return
        self._collect_folder(trial)
        self._tell_checkpoints(trial)
        if fact.retry:
            self._call("on_trial_recover", trial)
        elif trial.is_finished():
            trial.write_files()
            self._call(
                "on_trial_error" if trial.status == Trial.ERROR else "on_trial_complete", trial
            )
        if trial.status == Trial.ERROR and self._settings.fails_fast:
            self._stop_all(f"trial {fact.trial} failed, and `fail_fast` is set")

    def _tell_result(self) -> None:
        trial, self._untold = self._untold, None
        if trial is None:
            return
        if not trial.results[-1]["done"] and trial in self._asked:
            self._source.note_result(trial, self._is_live)
        if self._is_live:
            result = trial.results[-1]
            is_saved = result.get("should_checkpoint")
            self._call("on_trial_result", trial, result=result)
            if result.get("should_checkpoint") and not is_saved:
                self._ask_to_save(trial)
            self._tell_checkpoints(trial)

    def _ask_to_save(self, trial: Trial) -> None:
        """Pass on a callback's wish for a checkpoint. As in Ray, only a class can write one."""
        if not self._settings.trials.is_class:
            return
        if not self._settings.is_local:
            what = "a callback that sets `should_checkpoint` on a cluster"
            raise UsageError(not_supported(what, "Return that from `step` instead."))
        Path(trial.path, SAVE_REQUEST_FILE).touch()

    def _tell_checkpoints(self, trial: Trial) -> None:
        checkpoint = trial.checkpoint if self._settings.callbacks else None
        if checkpoint and checkpoint.path not in self._told:
            self._told.add(checkpoint.path)
            self._call("on_checkpoint", trial, checkpoint=checkpoint)
            self._call("on_trial_save", trial)

    def _call(self, method: str, trial: Trial, **more: Any) -> None:
        """Call a method of every callback, between their `on_step_begin` and `on_step_end`."""
        self._events += 1
        common = {"iteration": self._events, "trials": self.history.trials}
        calls = {"on_step_begin": {}, method: {"trial": trial, **more}, "on_step_end": {}}
        for name, arguments in calls.items():
            for callback in () if self.error else self._settings.callbacks:
                getattr(callback, name)(**common, **arguments)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            raise

    # The trials' folders

    def _prepare_folder(self, trial: Trial) -> None:
        """Make a trial's folder where Ray has it. Tunery's own name for it becomes a link.

        So the path still holds after a later experiment of the same name sets this sweep aside.
        """
        sweep, folder = self.history.folder, Path(trial.path)
        work = sweep / layout.work_of(trial.recorded_id)
        make_inside(sweep, folder)
        if self._settings.is_local and not os.path.lexists(work):
            make_inside(sweep, work.parent)
            work.symlink_to(os.path.relpath(folder, work.parent))
        for name in self._settings.log_names:
            (link := folder / name).unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(sweep / layout.log_of(trial.recorded_id), link.parent))

    def _collect_folder(self, trial: Trial) -> None:
        """Put the files that a trial has sent from another machine into its folder."""
        folder, work = Path(trial.path), self.history.folder / layout.work_of(trial.recorded_id)
        make_inside(self.history.folder, folder)
        if work.is_dir() and not work.samefile(folder):
            for entry in Index.read(folder).entries if Index.read(work).entries else ():
                shutil.rmtree(folder / entry.name, ignore_errors=True)
            link_tree(work, folder)


class _ViewWithSource:
    """The engine's view, in which no trial can be created once the configs are used up."""

    def __init__(self, view: View, source: ConfigSource) -> None:
        self._view = view
        self.can_create = view.can_create and not source.is_used_up

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)


def _word(value: object) -> str:
    """Return a value as it appears in the name of a trial's folder."""
    if isinstance(value, float):
        return f"{value:.4f}"
    return re.sub(r"[^\w-]+", "_", str(value), flags=re.ASCII).strip("_")
