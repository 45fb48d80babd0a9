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
    """The keyword options of `tn.run`, `tn.start`, `tn.simulate` and `tn.Oracle`.

    You can pass the options straight to those calls. Use this type to annotate a dict of options,
    so that a type checker can check it. Every option may be left out, and None means the default.

    Attributes:
        minimize: The name of the metric to minimize, or several names.
        maximize: The name of the metric to maximize, or several names. With several objectives, the
            first one written is the score.
        score: Which of an objective's values is a trial's score: `last` (the default), `best`,
            `worst` or `mean`.
        trials: The number of trials in the whole sweep, including earlier runs. The default is 100,
            or the whole grid, or no limit under a `budget` or a `timeout`.
        repeats: How many times to run each config, with different seeds. The default is 1.
        confirm: True, or a mapping of `top` and `seeds`. After the search, the `top` configs (3)
            and any baseline run again on that many fresh `seeds` (5), which decide `best`.
        max_steps: The steps of a full training, or an expression over the config. With "auto",
            the length is learned from the trials that finish. Early stopping needs one of these.
        min_steps: No trial is stopped or paused for poor values before this step.
        budget: What the sweep may spend: `trainings`, `hours`, `gpu_hours`, or `cost` with
            `per_hour`.
        timeout: How long this run may take, in seconds or as in `"2h"`.
        trial_timeout: How long one trial may run. After that, it is killed and fails.
        search: How configs are chosen: a name, a mapping of `name` and arguments, or an object. The
            default is `auto`.
        scheduler: How far each trial runs: a name, a mapping of `name` and arguments, or an object.
            The default is `auto`.
        stop: Rules that end a trial or the sweep: `target`, `plateau` and `trial_plateau`. It may
            also be a function of a trial's id and metrics, which returns true to stop that trial.
        initial: Configs to try first. Tunery draws the parameters that they leave out.
        constraints: Conditions that every config must meet, such as `"heads <= width"`.
        warm_start: The folders of earlier sweeps to learn from.
        callbacks: One callback or a list: `"tensorboard"`, `"mlflow"`, or a `tn.Callback`.
        seed: The seed that determines the configs and the trials' seeds. The default is random.
        trial_seed: One seed for all trials, in place of a different one for each.
        executor: Where trials run: a name, or a mapping of `name` and arguments. The default is
            `local`.
        storage: A folder or a bucket's URL that every machine can reach.
        listen: The `host:port` at which other machines can join the sweep.
        workers: How many trials run at once. The default is as many as `resources` allow.
        resources: What each trial needs: `cpus`, `gpus`, `tpus`, `memory` and `replicas`. The
            default is 1 CPU.
        reuse: If true, one process runs many trials.
        retries: How many times to retry a trial after an error of its own. The default is 0.
        abort_after: End the sweep if this many trials fail at the start. The default is 5, and 0
            turns it off.
        keep: How many checkpoints to keep: a number, `all`, or a mapping of `best` and `size`. The
            default is 3.
        path: The sweep's folder. A sweep that is already there is resumed. The default is a new,
            dated folder.
        on_change: What to do if the code has changed since the last run: `error` (the default),
            `continue` or `fresh`.
        fresh: If true, set the old sweep at `path` aside and start a new one.
        retry_failed: If true, run the failed trials of earlier runs again.
        quiet: If true, show no progress.

    Example:
        ```python
        options: tn.SweepOptions = {"minimize": "loss", "trials": 50}
        sweep = tn.run(train, space, **options)
        ```
    """

    minimize: str | Sequence[str] | None
    maximize: str | Sequence[str] | None
    score: Literal["last", "best", "worst", "mean"] | None
    trials: int | None
    repeats: int | None
    confirm: bool | Mapping[str, int] | None
    max_steps: int | str | None
    min_steps: int | None
    budget: Mapping[str, float | None] | None
    timeout: float | str | None
    trial_timeout: float | str | None
    search: str | Mapping[str, Any] | Searcher | OptunaSampler | None
    scheduler: str | Mapping[str, Any] | Scheduler | None
    stop: Mapping[str, float] | StopFunction | None
    initial: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
    constraints: str | Sequence[str] | None
    warm_start: StrPath | Sequence[StrPath] | None
    callbacks: object
    seed: int | None
    trial_seed: int | None
    executor: str | Mapping[str, Any] | None
    storage: StrPath | None
    listen: str | None
    workers: int | None
    resources: Mapping[str, Any] | None
    reuse: bool | None
    retries: int | None
    abort_after: int | None
    keep: int | Literal["all"] | Mapping[str, float | str] | None
    path: StrPath | None
    on_change: Literal["error", "continue", "fresh"] | None
    fresh: bool | None
    retry_failed: bool | None
    quiet: bool | None
