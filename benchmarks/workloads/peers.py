"""Optuna on learning curves, through its own interface, in virtual time.

As in `tn.simulate`, deciding takes no time, a worker hears at once whether to go on, and a free
worker starts its next trial at once.
"""

import heapq
import math
import random
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from workloads.functions import Axis, Config
from workloads.tasks import Curve, Task


@dataclass
class Training:
    trial: Any
    config: Config
    curve: Curve
    step: int = 0
    score: float = math.inf
    """Its last loss, or its least under `score: best`. NaN is given as infinity."""
    is_completed: bool = False


class Optuna:
    """A study. Its sampler is by default Optuna's default, named only so that it can be seeded."""

    def __init__(
        self,
        axes: Mapping[str, Axis],
        seed: int,
        sampler: str = "TPE",
        pruner: str = "Nop",
        **pruning: Any,
    ) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", module="optuna")
        self._axes, self._states = axes, optuna.trial.TrialState
        self.study = optuna.create_study(
            # HyperBand draws a trial's bracket from the study's name.
            study_name=str(seed),
            sampler=getattr(optuna.samplers, f"{sampler}Sampler")(seed=seed),
            pruner=getattr(optuna.pruners, f"{pruner}Pruner")(**pruning),
        )

    def ask(self) -> tuple[Any, Config]:
        trial, config = self.study.ask(), {}
        for name, axis in self._axes.items():
            if not axis.is_active(config):
                continue
            if axis.ordered:
                # Optuna has no ordered choice, and Tunery is told of the order.
                config[name] = axis.choices[trial.suggest_int(name, 0, len(axis.choices) - 1)]
            elif axis.choices:
                config[name] = trial.suggest_categorical(name, axis.choices)
            else:
                suggest = trial.suggest_int if axis.integer else trial.suggest_float
                config[name] = suggest(name, axis.low, axis.high, log=axis.log)
        return trial, config

    def tell(self, trial: Any, loss: float | None) -> None:
        """End a trial with its loss, or with None as a failure."""
        self.study.tell(trial, loss, self._states.FAIL if loss is None else None)

    def play(
        self, task: Task, seed: int, workers: int, timeout: float
    ) -> Iterator[tuple[float, Training]]:
        """Run the study until the timeout, and yield the time and the training of each step."""
        agenda, ties, seeds = [], count(), random.Random(seed)

        def start(now: float) -> None:
            trial, config = self.ask()
            train(now, Training(trial, config, task.curve(config, seeds.getrandbits(31))))

        def train(now: float, training: Training) -> None:
            heapq.heappush(agenda, (now + training.curve[training.step][0], next(ties), training))

        for _ in range(workers):
            start(0)
        while agenda[0][0] <= timeout:
            now, _, training = heapq.heappop(agenda)
            goes_on = self._report(training, task.score)
            yield now, training
            if goes_on:
                train(now, training)
            else:
                start(now)

    def _report(self, training: Training, score: str) -> bool:
        """Report the training's next step, and return whether it goes on."""
        trial, loss = training.trial, training.curve[training.step][1]
        # A run that diverges ends at once, with the worst loss. If it were told NaN, Optuna would
        # count it as failed, and its samplers would learn nothing from it.
        has_diverged = math.isnan(loss)
        loss = math.inf if has_diverged else loss
        training.score = min(loss, training.score) if score == "best" else loss
        training.step += 1
        if not has_diverged:
            trial.report(training.score, training.step)
        if has_diverged or training.step == len(training.curve):
            training.is_completed = True
            self.study.tell(trial, training.score)
        elif trial.should_prune():
            self.study.tell(trial, state=self._states.PRUNED)
        else:
            return True
        return False
