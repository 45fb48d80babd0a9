"""Other libraries on learning curves, through their own interfaces, in virtual time.

As in `tn.simulate`, deciding takes no time, a worker hears at once whether to go on, and a free
worker starts its next trial at once.
"""

import heapq
import logging
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from typing import Any, Protocol

import numpy as np
from workloads.curves_data import STEPS, WORKERS, CurveTask
from workloads.functions import Axis, Config

Reports = list[tuple[float, float]]
"""Times and losses, in order of time."""


class Tuner(Protocol):
    def ask(self) -> tuple[Any, Config]:
        """A new trial, and its config."""

    def report(self, trial: Any, step: int, loss: float) -> bool:
        """Whether the trial goes on. None does after the last step."""


def play(tuner: Tuner, task: CurveTask) -> Reports:
    agenda, ties, reports = [], count(), []

    def start(now: float) -> None:
        trial, config = tuner.ask()
        train(now, trial, task.curve(config), 1)

    def train(now: float, trial: Any, curve: list[tuple[float, float]], step: int) -> None:
        heapq.heappush(agenda, (now + curve[step - 1][0], next(ties), trial, curve, step))

    for _ in range(WORKERS):
        start(0)
    while agenda[0][0] <= task.timeout:
        now, _, trial, curve, step = heapq.heappop(agenda)
        loss = curve[step - 1][1]
        reports.append((now, loss))
        if tuner.report(trial, step, loss):
            train(now, trial, curve, step + 1)
        else:
            start(now)
    return reports


class Optuna:
    """Its default sampler, which is named only so that it can be seeded."""

    def __init__(
        self, axes: Mapping[str, Axis], seed: int, pruner: str = "NopPruner", **arguments: Any
    ) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._axes, self._states = axes, optuna.trial.TrialState
        self.study = optuna.create_study(
            # HyperBand draws a trial's bracket from the study's name.
            study_name=str(seed),
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=getattr(optuna.pruners, pruner)(**arguments),
        )

    def ask(self) -> tuple[Any, Config]:
        trial, config = self.study.ask(), {}
        for name, axis in self._axes.items():
            if not axis.is_active(config):
                continue
            if axis.choices:
                config[name] = trial.suggest_categorical(name, axis.choices)
            else:
                suggest = trial.suggest_int if axis.integer else trial.suggest_float
                config[name] = suggest(name, axis.low, axis.high, log=axis.log)
        return trial, config

    def report(self, trial: Any, step: int, loss: float) -> bool:
        trial.report(loss, step)
        if step == STEPS:
            self.study.tell(trial, loss)
        elif trial.should_prune():
            self.study.tell(trial, state=self._states.PRUNED)
        else:
            return True
        return False

    def tell(self, trial: Any, loss: float | None) -> None:
        """None is a failure."""
        self.study.tell(trial, loss, self._states.FAIL if loss is None else None)


class AshaCqr:
    """Syne Tune's `ASHACQR`. With a `growth` of 0 it runs as shipped, and refits for each trial.

    Otherwise it refits when its trials have grown by that share, or by `LONGEST_WAIT`. Between
    fits it draws from one pool and repeats itself, so we ask again until the config is new.
    """

    LONGEST_WAIT = 20

    def __init__(self, axes: Mapping[str, Axis], seed: int, growth: float = 0) -> None:
        import sklearn
        from syne_tune import config_space as domains
        from syne_tune.optimizer.baselines import ASHACQR

        def domain(axis: Axis) -> object:
            if axis.integer:
                return (domains.lograndint if axis.log else domains.randint)(axis.low, axis.high)
            return (domains.loguniform if axis.log else domains.uniform)(axis.low, axis.high)

        logging.getLogger("syne_tune").setLevel(logging.ERROR)
        # Skipping these checks saves time and changes no result.
        sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
        np.random.seed(seed)  # Its model draws from the global generator too.
        space = {name: domain(axis) for name, axis in axes.items()}
        self._scheduler = ASHACQR(space, "loss", "step", max_t=STEPS, random_seed=seed)
        self._growth, self._ids, self._seen = growth, count(), set()

    def ask(self) -> tuple[Any, Config]:
        from syne_tune.backend.trial_status import Trial

        # An argument of its searcher, which ASHACQR doesn't pass on.
        searcher = self._scheduler.searcher
        wait = int(self._growth * (searcher.index_last_result_fit or 0))
        searcher.update_frequency = min(max(1, wait), self.LONGEST_WAIT)
        for _ in range(1000 if self._growth else 1):
            config = self._scheduler.suggest().config
            if tuple(config.values()) not in self._seen:
                break
        self._seen.add(tuple(config.values()))
        trial = Trial(next(self._ids), config, datetime.now())
        self._scheduler.on_trial_add(trial)
        return trial, trial.config

    def report(self, trial: Any, step: int, loss: float) -> bool:
        goes_on = self._scheduler.on_trial_result(trial, {"loss": loss, "step": step}) == "CONTINUE"
        if not goes_on:
            self._scheduler.on_trial_remove(trial)
        return goes_on
