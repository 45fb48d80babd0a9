"""`tn.SweepOptions`: the options of a sweep, as type checkers and editors see them.

The options themselves are defined in model/options.py. A test keeps the two in step.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

from tunery.model.interfaces import Scheduler, StopFunction
from tunery.searchers.own import Searcher

StrPath = str | os.PathLike[str]


class OptunaSampler(Protocol):
    """An Optuna sampler. It is described by a method, since Optuna may not be installed."""

    def sample_independent(self, *args: Any, **kwargs: Any) -> Any: ...


class SweepOptions(TypedDict, total=False):
    """The keyword options of `run`, `start`, `simulate` and `Oracle`.

    Every option may be left out. None means the default.

    Example:
        ```python
        options: tn.SweepOptions = {"minimize": "loss", "trials": 50}
        sweep = tn.run(train, space, **options)
        ```
    """

    minimize: str | Sequence[str] | None
    """The metric to make small, or several."""
    maximize: str | Sequence[str] | None
    """The metric to make large, or several. The first objective written is the score."""
    score: Literal["last", "best", "worst", "mean"] | None
    """Which value of an objective is a trial's score. The default is `last`."""
    trials: int | None
    """The number of trials in the whole sweep, including earlier runs.

    The default is 100, or the whole grid, or no limit under a `budget` or a `timeout`.
    """
    repeats: int | None
    """How many times to run each config, with different seeds. The default is 1."""
    max_steps: int | str | None
    """The steps of a full training, or an expression over the config. Early stopping needs it."""
    min_steps: int | None
    """No trial is stopped or paused for poor values before this step."""
    budget: Mapping[str, float | None] | None
    """What the sweep may spend: `trainings`, `hours`, `gpu_hours`, or `cost` with `per_hour`."""
    timeout: float | str | None
    """How long this run may take, in seconds or as in `"2h"`."""
    trial_timeout: float | str | None
    """How long one trial may run. After that, it is killed and fails."""
    search: str | Mapping[str, Any] | Searcher | OptunaSampler | None
    """How configs are chosen: a name, a mapping of `name` and arguments, or an object.

    The default is `auto`.
    """
    scheduler: str | Mapping[str, Any] | Scheduler | None
    """How far each trial runs: a name, a mapping of `name` and arguments, or an object.

    The default is `auto`.
    """
    stop: Mapping[str, float] | StopFunction | None
    """Rules that end a trial or the sweep: `target`, `plateau` and `trial_plateau`.

    It may also be a function of a trial's id and metrics, which returns true to stop that trial.
    """
    initial: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
    """Configs to try first. Parameters that they leave out are drawn."""
    constraints: str | Sequence[str] | None
    """Conditions that every config must meet, such as `"heads <= width"`."""
    warm_start: StrPath | Sequence[StrPath] | None
    """The folders of earlier sweeps to learn from."""
    callbacks: object
    """One callback or a list: `"tensorboard"`, `"mlflow"`, or an object like `tn.Callback`."""
    seed: int | None
    """The sweep's seed, which determines the configs and the trials' seeds. Random by default."""
    trial_seed: int | None
    """One seed for all trials, in place of a different one for each."""
    executor: str | Mapping[str, Any] | None
    """Where trials run: a name, or a mapping of `name` and arguments. The default is `local`."""
    storage: StrPath | None
    """A folder or a bucket's URL that every machine can reach."""
    listen: str | None
    """The `host:port` at which other machines can join the sweep."""
    workers: int | None
    """How many trials run at once. The default is as many as `resources` allow."""
    resources: Mapping[str, Any] | None
    """What each trial needs: `cpus`, `gpus`, `tpus`, `memory` and `replicas`. By default, 1 CPU."""
    reuse: bool | None
    """Whether to run many trials in one process."""
    retries: int | None
    """How many times to retry a trial after an error of its own. The default is 0."""
    abort_after: int | None
    """End the sweep if this many trials fail at the start. The default is 5, and 0 turns it off."""
    keep: int | Literal["all"] | Mapping[str, float | str] | None
    """How many checkpoints to keep: a number, `all`, or `best` and `size`. The default is 3."""
    path: StrPath | None
    """The sweep's folder. If a sweep is there, it goes on. The default is a new, dated folder."""
    on_change: Literal["error", "continue", "fresh"] | None
    """What to do if the code has changed since the last run. The default is `error`."""
    fresh: bool | None
    """Whether to set the old sweep aside and start a new one."""
    retry_failed: bool | None
    """Whether to run the failed trials of earlier runs again."""
    quiet: bool | None
    """Whether to hide the progress."""
