"""One overhead workload on Optuna. Arguments: the workload, the storage and the trial count."""

import multiprocessing
import sys
import time

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

WORKERS = 2


def empty(trial: optuna.Trial) -> float:
    return trial.suggest_float("x", 0, 1)


def reports(trial: optuna.Trial) -> float:
    trial.suggest_float("x", 0, 1)
    for step in range(1, 501):
        trial.report(1.0, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return 1.0


def first_trial(trial: optuna.Trial) -> float:
    return time.time()


def open_study() -> optuna.Study:
    journal = JournalStorage(JournalFileBackend("study.log")) if setup == "journal" else None
    return optuna.create_study(
        study_name="overhead",
        storage=journal or "sqlite:///study.db",
        sampler=optuna.samplers.RandomSampler(),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
        load_if_exists=True,
    )


def work() -> None:
    open_study().optimize(globals()[workload], n_trials=int(trials) // WORKERS)


workload, setup, trials = sys.argv[1:]
optuna.logging.set_verbosity(optuna.logging.ERROR)
began = time.perf_counter()
open_study()
# Forked, so that the workers don't import Optuna again: its quickest start.
workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(WORKERS)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
seconds = time.perf_counter() - began

study = open_study()
assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * int(trials)
print(study.best_value if workload == "first_trial" else seconds)
