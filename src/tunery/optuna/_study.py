"""Creates and loads Optuna studies that search with Tunery, and are recorded as sweeps."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from tunery.model.errors import InputError, SweepError
from tunery.optuna._mirror import Mirror, close_idle_mirrors, notify
from tunery.optuna._recording import holds_other_study, other_study_error
from tunery.optuna._sampler import TunerySampler
from tunery.record.folder import has_record
from tunery.results.opening import absolute_folder, open_sweep
from tunery.results.sweep import Sweep
from tunery.storage.temporary import TemporaryFolder
from tunery.worker.function import finished_from_error

if TYPE_CHECKING:
    from tunery.optuna._workers import Workers

ObjectiveFunction = Callable[[optuna.Trial], Any]
Callback = Callable[[optuna.Study, FrozenTrial], None]
Folder = str | os.PathLike[str]

_making_mirror = threading.Lock()


def create_study(
    *args: Any, path: Folder | None = None, seed: int | None = None, **kwargs: Any
) -> "Study":
    """Create a study, as `optuna.create_study` does, whose trials are recorded as a sweep.

    Args:
        *args: The arguments of `optuna.create_study`.
        path: The sweep's folder. The default is a folder in `tunery-runs`. With `load_if_exists`
            and no `storage`, the study begins with the trials of the sweep that is there.
        seed: The seed of Tunery's search, which is used unless you give a `sampler`.
        **kwargs: The arguments of `optuna.create_study`, such as `direction` and `storage`.

    Raises:
        TuneryError: `path` holds another study.
    """
    return _build(optuna.create_study, args, kwargs, path, seed)


def load_study(
    *args: Any, path: Folder | None = None, seed: int | None = None, **kwargs: Any
) -> "Study":
    """Load a study, as `optuna.load_study` does. `path` and `seed` are as for `create_study`."""
    return _build(optuna.load_study, args, kwargs, path, seed)


def _build(
    make: Callable[..., optuna.Study],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    path: Folder | None,
    seed: int | None,
) -> "Study":
    has_sampler = kwargs.get("sampler") is not None or any(
        isinstance(argument, optuna.samplers.BaseSampler) for argument in args
    )
    if seed is not None and (has_sampler or not hasattr(seed, "__index__")):
        fix = "Give the sampler its own." if has_sampler else f"Give a whole number, not {seed!r}."
        raise InputError(f"it seeds Tunery's search. {fix}", ("seed",))
    folder = None if path is None else absolute_folder(path)
    plain = make(*args, **kwargs)
    sampler = plain.sampler if has_sampler else TunerySampler(None if seed is None else int(seed))
    study = Study(plain.study_name, plain._storage, sampler, plain.pruner)
    study._path = folder
    if folder and has_record(folder):
        close_idle_mirrors(folder)  # As when a notebook's cell runs again.
        if kwargs.get("storage") is None and kwargs.get("load_if_exists"):
            from tunery.optuna._restoring import restore

            study._restored = restore(study, folder)
        elif holds_other_study(folder, study):
            raise other_study_error(folder, can_load=kwargs.get("storage") is None)
    return study


class Study(optuna.Study):
    """An Optuna study whose trials are recorded as a sweep, and can run in workers."""

    _path: Path | None = None
    _restored = 0
    """How many of its trials came from the sweep at `_path`."""
    _known_mirror: Mirror | None = None

    def __getstate__(self) -> dict[Any, Any]:
        state = super().__getstate__()
        state.pop("_known_mirror", None)
        return state

    def __reduce_ex__(self, protocol: Any) -> Any:
        from tunery.optuna._workers import stand_in_for

        return stand_in_for(self) or super().__reduce_ex__(protocol)

    @property
    def sweep(self) -> Sweep:
        """The study's sweep, as `tn.load` returns it."""
        mirror = self._mirror
        mirror.catch_up()
        if mirror.is_off:
            raise SweepError("this study is not recorded. An earlier warning has said why.")
        return Sweep(open_sweep(mirror.folder), is_chief=False)

    @property
    def _mirror(self) -> Mirror:
        if not (self._known_mirror and self._known_mirror.pid == os.getpid()):
            with _making_mirror:
                if not (self._known_mirror and self._known_mirror.pid == os.getpid()):
                    plain = optuna.Study(self.study_name, self._storage, self.sampler)
                    self._known_mirror = Mirror(plain, self._path, self._restored)
        return self._known_mirror

    def _open_mirror(self, has_workers: bool = False) -> Mirror:
        mirror, remark = self._mirror, ""
        if not isinstance(self.sampler, TunerySampler):
            remark = f" The study has its own {self.sampler}, so Tunery's search is off."
        if has_workers:
            remark += " `tunery logs` shows what the trials print."
        mirror.open()
        mirror.announce(remark)
        return mirror

    def ask(self, fixed_distributions: dict[str, BaseDistribution] | None = None) -> optuna.Trial:
        mirror = self._open_mirror()
        trial = super().ask(fixed_distributions)
        trial.__class__ = Trial
        mirror.begin(trial.number)
        return trial

    def tell(self, *args: Any, **kwargs: Any) -> FrozenTrial:
        try:
            return super().tell(*args, **kwargs)
        finally:
            self._open_mirror().sync()

    def optimize(
        self,
        func: ObjectiveFunction,
        n_trials: int | None = None,
        timeout: float | None = None,
        n_jobs: int = 1,
        catch: Iterable[type[Exception]] | type[Exception] = (),
        callbacks: Iterable[Callback] | None = None,
        gc_after_trial: bool = False,
        show_progress_bar: bool = False,
        **options: Any,
    ) -> None:
        """Run trials, as `optuna.Study.optimize` does.

        The objective runs in this process, unless `options` are given. They are `workers`,
        `executor`, `resources`, `storage`, `listen`, `reuse` and `trial_timeout`, as for `tn.run`.
        With any of them, each trial runs in a worker process.
        """
        if self._thread_local.in_optimize_loop:
            raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")
        options = {name: value for name, value in options.items() if value is not None}
        if timeout is not None and isinstance(self.sampler, TunerySampler):
            # Loading the search's model takes a moment, which must not use up a short timeout.
            import tunery.searchers.surrogate  # noqa: F401
        mirror, caught = self._mirror, tuple(catch) if isinstance(catch, Iterable) else (catch,)
        with ExitStack() as cleanup:
            cleanup.enter_context(mirror.optimizing(partial(setattr, self, "_stop_flag", True)))
            workers = None
            if options:
                options = {"workers": n_jobs} | options if n_jobs > 1 else options
                func = workers = self._start_workers(func, caught, options, cleanup)
                n_jobs = workers.size
            run = _Run(mirror, func, callbacks, takes_turns=workers is not None)
            last = (gc_after_trial, show_progress_bar)
            super().optimize(run.objective, n_trials, timeout, n_jobs, caught, run, *last)
            # Some releases of Optuna drop the errors of their last threads.
            if workers and workers.error:
                raise workers.error

    def _start_workers(
        self,
        func: ObjectiveFunction,
        caught: tuple[type[Exception], ...],
        options: Mapping[str, Any],
        cleanup: ExitStack,
    ) -> "Workers":
        from tunery.optuna._workers import Workers, plan_for

        plan = plan_for(options)
        mirror = self._open_mirror(has_workers=True)
        folder = mirror.folder
        if mirror.is_off:
            folder = cleanup.enter_context(closing(TemporaryFolder())).path
        elif not (mirror.is_open or plan.executor.is_one_machine):
            folder /= f"process-{os.urandom(4).hex()}"  # A folder serves one set of hosts.
        workers = Workers(self, func, caught, plan, folder, mirror.id_of, notify)
        cleanup.callback(workers.close)
        cleanup.enter_context(workers.ending_at_ctrl_c())
        return workers


class Trial(optuna.Trial):
    """An Optuna trial whose parameters, reports and attributes show in the sweep at once."""

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        value = super()._suggest(name, distribution)
        if mirror := self._mirror:
            mirror.follow(self._cached_frozen_trial)
        return value

    def report(self, value: float, step: int) -> None:
        super().report(value, step)
        if mirror := self._mirror:
            mirror.follow(self._cached_frozen_trial)

    def set_user_attr(self, key: str, value: Any) -> None:
        super().set_user_attr(key, value)
        if mirror := self._mirror:
            mirror.note(self.number, key, value)

    @property
    def _mirror(self) -> Mirror | None:
        """The study's mirror, or None if this is a copy of the trial in another process."""
        mirror: Mirror | None = getattr(self.study, "_known_mirror", None)
        return mirror if mirror and mirror.pid == os.getpid() else None


class _Run:
    """The objective and the callbacks of one call of `optimize`.

    Optuna iterates over the callbacks after each trial, and that is when the trial is committed. A
    further callback would make Optuna copy each trial, with any model in its attributes.
    """

    def __init__(
        self,
        mirror: Mirror,
        func: ObjectiveFunction,
        callbacks: Iterable[Callback] | None,
        takes_turns: bool,
    ) -> None:
        self._mirror, self._func, self._callbacks = mirror, func, callbacks
        self._turn = threading.Lock() if takes_turns else nullcontext()

    def objective(self, trial: optuna.Trial) -> Any:
        try:
            return self._func(trial)
        except optuna.TrialPruned as pruning:
            self._mirror.causes[trial.number] = (str(pruning).rstrip(".") or "it was pruned", "")
            raise
        except BaseException as error:
            finished = finished_from_error(error)
            self._mirror.causes[trial.number] = (finished.reason, finished.error)
            raise

    def __iter__(self) -> Iterator[Callback]:
        self._mirror.sync()
        return (partial(self._call, callback) for callback in self._callbacks or ())

    def _call(self, callback: Callback, study: optuna.Study, trial: FrozenTrial) -> None:
        with self._turn:
            callback(study, trial)
