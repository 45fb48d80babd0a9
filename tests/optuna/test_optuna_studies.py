"""`tunery.optuna` in the caller's process: Optuna's behaviour, and the sweep that follows it."""

import copy
import math
import pickle
import signal
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import optuna as real
import pytest
from optuna import pruners, samplers
from optuna.trial import TrialState

import tunery as tn
import tunery.optuna as optuna
from tunery.cli.main import main
from tunery.runtime.sweep_writer import SweepWriter

from support.optuna_studies import assert_mirrors, outcomes, training
from support.project import wait_until

pytestmark = [
    pytest.mark.usefixtures("project"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
    pytest.mark.filterwarnings("ignore:Choices for a categorical", "ignore:`constraints_func`"),
]


def square(trial):
    return (trial.suggest_float("x", -10, 10) - 2) ** 2


def folders():
    return sorted(Path("tunery-runs").iterdir())


def test_every_other_name_and_submodule_is_optunas_own():
    import tunery.optuna.samplers.nsgaii
    import tunery.optuna.study.study
    from tunery.optuna.storages.journal import JournalFileBackend

    from tunery.optuna import TrialPruned, create_study
    from tunery.optuna.study import MaxTrialsCallback

    assert tunery.optuna.samplers is real.samplers
    assert real.samplers.__spec__.name == "optuna.samplers"
    assert JournalFileBackend is real.storages.journal.JournalFileBackend
    assert (TrialPruned, MaxTrialsCallback) == (real.TrialPruned, real.study.MaxTrialsCallback)
    assert optuna.study.create_study is create_study is not real.create_study
    assert optuna.study.load_study is optuna.load_study is not real.load_study
    assert optuna.__version__ == real.__version__
    assert isinstance(create_study(), optuna.Study)
    assert isinstance(create_study().ask(), optuna.trial.Trial)
    with pytest.raises(ModuleNotFoundError):
        import tunery.optuna.nothing


@pytest.mark.parametrize(
    "variables",
    [
        {"__file__": pytest.__file__},
        {"__name__": "optunahub_registry.package.sampler"},
        {"switched": optuna},
        {"tunery": tn},
    ],
)
def test_a_library_and_a_file_that_compares_both_packages_get_optunas_study(variables):
    assert type(eval("optuna.create_study()", {"optuna": real} | variables)) is real.Study
    assert type(eval("optuna.create_study()", {"optuna": real})) is not real.Study


@pytest.mark.parametrize(
    ("sampler", "pruner"),
    [
        (samplers.TPESampler, lambda: None),
        (samplers.TPESampler, lambda: pruners.HyperbandPruner(max_resource=5)),
        (samplers.RandomSampler, pruners.SuccessiveHalvingPruner),
        (samplers.NSGAIISampler, lambda: pruners.PercentilePruner(25, n_startup_trials=2)),
    ],
)
def test_a_seeded_sampler_gives_optunas_trials(sampler, pruner, capsys):
    studies = [
        module.create_study(study_name="same", sampler=sampler(seed=1), pruner=pruner())
        for module in (real, optuna)
    ]
    for study in studies:
        study.enqueue_trial({"model": "tree"})
        study.optimize(training, n_trials=12, catch=ArithmeticError)
        study.optimize(training, n_trials=8, catch=ArithmeticError)
    assert outcomes(studies[0]) == outcomes(studies[1])
    assert {"COMPLETE", "PRUNED", "FAIL"} == {trial.state.name for trial in studies[1].trials}
    assert_mirrors(tn.load(*folders()), studies[1])
    assert capsys.readouterr().err.count("Tunery's search is off") == 1


def test_the_default_search_learns_and_a_seed_repeats_it():
    first, second = optuna.create_study(seed=3), optuna.create_study(seed=3)
    for study in (first, second):
        study.optimize(square, n_trials=20)
    assert outcomes(first) == outcomes(second)
    assert first.best_value < 0.005  # Random search gets this close once in seven times.
    assert len(folders()) == 2


def test_a_continuous_range_never_gives_its_bounds():
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 1e-5, 1, log=True)
        assert 0 < x < 1
        assert 1e-5 < y < 1
        return x - math.log(y)

    study = optuna.create_study(seed=0)
    study.optimize(objective, n_trials=15)
    assert study.best_value < 0.02


def test_the_search_leaves_a_region_whose_trials_are_pruned_without_a_report():
    def objective(trial):
        if (x := trial.suggest_float("x", 0, 1)) > 0.4:
            raise optuna.TrialPruned
        return -x

    study = optuna.create_study(seed=0)
    study.optimize(objective, n_trials=30)
    assert len(study.get_trials(states=[TrialState.COMPLETE])) >= 15


def test_the_objective_runs_in_order_in_the_callers_process():
    events, lock, model = [], threading.Lock(), object()

    def objective(trial):
        with lock:
            events.append(("trial", trial.number))
        trial.set_user_attr("model", model)
        trial.set_user_attr("folds", (1, 2))
        return trial.suggest_categorical("x", [1, 2])

    study = optuna.create_study()
    study.optimize(objective, n_trials=5)
    assert events == [("trial", number) for number in range(5)]
    assert study.get_trials(deepcopy=False)[0].user_attrs["model"] is model
    assert [trial.notes for trial in study.sweep.trials] == [{"folds": [1, 2]}] * 5


def test_a_callback_sees_its_trial_on_disk_and_can_stop_the_study():
    def callback(study, trial):
        assert tn.load(*folders()).trials[trial.number].score == trial.value
        if trial.number == 2:
            study.stop()

    study = optuna.create_study()
    study.optimize(square, callbacks=[callback])
    assert len(study.trials) == 3


def test_an_error_propagates_and_is_recorded_but_nan_fails_only_its_trial():
    def objective(trial):
        return [math.nan, 1.0][trial.number]

    study = optuna.create_study()
    with pytest.raises(IndexError):
        study.optimize(objective, n_trials=5)
    trials = tn.load(*folders()).trials
    assert [trial.status for trial in trials] == ["failed", "completed", "failed"]
    assert trials[2].reason.startswith("IndexError")


def test_any_choices_bounds_and_names_are_accepted():
    choices = [(8, 8), None, math.sqrt, object(), {"a": 1}, math.inf, True, "True", "True"]

    def objective(trial):
        assert any(trial.suggest_categorical("choice", choices) is one for one in choices)
        assert trial.suggest_float("fixed", 2, 2) == trial.suggest_int("one", 2, 2) == 2
        low = trial.suggest_int("a", 0, 10, step=2)
        assert low <= trial.suggest_int("a.b", low, 10) <= 10
        trial.suggest_int("units [0]/log", 1, 1000, log=True)
        for step in (5, 0, 3):
            trial.report(step, step)
        return trial.suggest_float("rate", 0.1, 0.7, step=0.1), low

    study = optuna.create_study()
    with warnings.catch_warnings(action="ignore"):
        study.optimize(lambda trial: sum(objective(trial)), n_trials=15)
    assert [t.score for t in study.sweep.trials] == [t.value for t in study.trials]


def test_a_tuple_is_one_in_the_sweep_and_in_a_study_that_goes_on_from_it():
    def objective(trial):
        return len(trial.suggest_categorical("sizes", [(8,), (8, 8)]))

    first = optuna.create_study(path="run")
    first.optimize(objective, n_trials=2)
    second = optuna.create_study(path="run", load_if_exists=True)
    assert first.best_params == second.best_params == tn.load("run").best.config


def test_a_choice_keeps_its_label_when_trials_change_it():
    models = [SimpleNamespace(kind="a"), SimpleNamespace(kind="b")]

    def objective(trial):
        trial.suggest_categorical("model", models).last_trial = trial.number
        return trial.suggest_int("seed", 0, 2**70) % 2

    study = optuna.create_study()
    study.optimize(objective, n_trials=6)
    labels = {trial.config["model"] for trial in study.sweep.trials}
    assert labels <= {"namespace(kind='a')", "namespace(kind='b')"}


def test_several_objectives_follow_their_directions():
    study = optuna.create_study(directions=["minimize", "maximize"])
    study.set_metric_names(["cost", "gain"])
    study.optimize(lambda trial: (square(trial), trial.params["x"]), n_trials=10)
    front = sorted((t.id - 1, t.metrics["cost"], t.metrics["gain"]) for t in study.sweep.pareto)
    assert front == sorted((trial.number, *trial.values) for trial in study.best_trials)


def test_the_best_trial_meets_the_constraints():
    sampler = samplers.TPESampler(seed=0, constraints_func=lambda trial: [5 - trial.params["x"]])
    study = optuna.create_study(sampler=sampler)
    study.optimize(square, n_trials=10)
    assert study.sweep.best.config == study.best_params


def test_threads_added_trials_and_ask_and_tell_share_one_sweep():
    study = optuna.create_study()
    space = {"x": optuna.distributions.FloatDistribution(-10, 10)}
    study.add_trial(optuna.create_trial(params={"x": 2.0}, distributions=space, value=0.0))
    batch = [study.ask(space) for _ in range(3)]
    for trial in reversed(batch):
        study.tell(trial.number, square(trial))
    study.optimize(square, n_trials=8, n_jobs=3)
    assert_mirrors(tn.load(*folders()), study)


def test_a_pickled_study_goes_on():
    study = optuna.create_study()
    copies = []
    study.optimize(square, n_trials=2, callbacks=[lambda *_: copies.append(pickle.dumps(study))])
    for again in (pickle.loads(copies[-1]), copy.deepcopy(study)):
        again.optimize(square, n_trials=1)
        assert_mirrors(again.sweep, again)
    assert len(study.sweep.trials) == 2


def test_a_stored_study_keeps_its_folder_and_its_history(capsys):
    storage = real.storages.JournalStorage(real.storages.journal.JournalFileBackend("journal.log"))
    real.create_study(study_name="a/b", storage=storage).optimize(square, n_trials=2)
    assert optuna.load_study(study_name=None, storage=storage).best_params
    assert not Path("tunery-runs").exists()
    for _ in range(2):
        study = optuna.create_study(study_name="a/b", storage=storage, load_if_exists=True)
        study.optimize(square, n_trials=2)
    assert_mirrors(tn.load(*folders()), study)

    optuna.delete_study(study_name="a/b", storage=storage)
    study = optuna.create_study(study_name="a/b", storage=storage)
    study.optimize(square, n_trials=1)
    assert_mirrors(tn.load(*folders()), study)
    assert len(tn.load(folders()[0] / "earlier" / "1").trials) == 6
    assert "earlier study of this name" in capsys.readouterr().err


def test_a_path_that_holds_another_study_is_refused():
    optuna.create_study(path="run").optimize(square, n_trials=2)
    with pytest.raises(tn.TuneryError, match="load_if_exists"):
        optuna.create_study(path="run")
    with pytest.raises(tn.TuneryError, match="minimize"):
        optuna.create_study(path="run", direction="maximize", load_if_exists=True)
    assert len(tn.load("run").trials) == 2


def test_a_study_goes_on_where_no_folder_can_be_made(capsys):
    Path("tunery-runs").touch()
    study = optuna.create_study()
    study.optimize(square, n_trials=3)
    assert len(study.trials) == 3
    lines = [line for line in capsys.readouterr().err.splitlines() if "Tunery" in line]
    assert len(lines) == 1
    assert "can't record this study" in lines[0]


@pytest.mark.parametrize("method", ["create", "draw", "report", "note", "end", "commit", "close"])
def test_a_fault_in_the_record_never_costs_the_study(method, monkeypatch, capsys):
    working = getattr(SweepWriter, method)

    def failing(*args, **kwargs):
        working(*args, **kwargs)
        raise OSError("the disk is full")

    monkeypatch.setattr(SweepWriter, method, failing)
    studies = [m.create_study(sampler=samplers.RandomSampler(0)) for m in (real, optuna)]
    for study in studies:
        study.optimize(training, n_trials=4, catch=ArithmeticError)
    assert outcomes(studies[0]) == outcomes(studies[1])
    assert capsys.readouterr().err.count("the disk is full") == 1


def test_a_program_changes_its_globals_is_killed_and_goes_on_from_its_sweep(project):
    project.write(
        "tune.py",
        """
        import os, signal
        import tunery.optuna as optuna

        calls = 0

        def objective(trial):
            global calls
            calls += 1
            x = trial.suggest_int("x", 0, 100)
            print("trial", trial.number, "call", calls, flush=True)
            if calls == 4:
                os.kill(os.getpid(), signal.SIGKILL)
            return x

        study = optuna.create_study(path="run", load_if_exists=True)
        study.optimize(objective, n_trials=4)
        """,
    )
    result = project.python("tune.py", status=-signal.SIGKILL)
    assert result.stdout.splitlines()[-1] == "trial 3 call 4"
    assert result.stderr.count("tunery status run") == 1
    scores = [trial.score for trial in tn.load("run").trials[:3]]
    study = optuna.create_study(path="run", load_if_exists=True)
    assert [trial.value for trial in study.trials[:3]] == scores
    assert [trial.params["x"] for trial in study.trials[:3]] == scores
    study.optimize(lambda trial: trial.suggest_int("x", 0, 100), n_trials=2)
    assert_mirrors(tn.load("run"), study)


def test_ctrl_c_fails_the_trial_and_releases_the_sweep():
    def objective(trial):
        if trial.number == 1:
            signal.raise_signal(signal.SIGINT)
        return square(trial)

    study = optuna.create_study()
    with pytest.raises(KeyboardInterrupt):
        study.optimize(objective, n_trials=3)
    assert "KeyboardInterrupt" in tn.load(*folders()).reason
    study.optimize(objective, n_trials=1)
    assert_mirrors(tn.load(*folders()), study)


def test_a_running_study_takes_added_trials_and_can_be_stopped(capsys):
    def objective(trial):
        value = square(trial)
        if trial.number == 0:
            assert main(["add", "run", "x=wide"]) == main(["set", "run", "--trials", "9"]) == 2
            assert main(["add", "run", "x=2"]) == 0
        else:
            stopping.start()
            wait_until(lambda: study._stop_flag)
        return value

    stopping = threading.Thread(target=main, args=(["stop", "run"],))
    study = optuna.create_study(path="run")
    study.optimize(objective)
    stopping.join()
    assert [trial.value for trial in study.trials][1:] == [0]
    assert_mirrors(tn.load("run"), study)


def test_a_trial_that_a_killed_process_left_running_is_shown_as_failed_until_it_ends():
    storage = real.storages.InMemoryStorage()
    orphan = real.create_study(study_name="kept", storage=storage).ask()
    study = optuna.load_study(study_name="kept", storage=storage)
    for _ in range(2):
        study.optimize(square, n_trials=1)
    assert [trial.status for trial in study.sweep.trials] == ["failed", "completed", "completed"]
    study.tell(orphan, square(orphan))
    assert_mirrors(study.sweep, study)


def test_processes_that_share_a_storage_fill_one_sweep_whatever_they_import(project):
    project.write(
        "helper.py",
        """
        import optuna
        from optuna import create_study

        def by_module():
            return optuna.create_study()
        """,
    )
    project.write(
        "tune.py",
        """
        import multiprocessing
        import helper
        import tunery.optuna as optuna
        import optuna.storages.journal

        # The changed line holds although `optuna` is the real package again.
        for make in (helper.create_study, helper.by_module, lambda: optuna.study.create_study()):
            assert hasattr(type(make()), "sweep")

        def load():
            journal = optuna.storages.journal.JournalFileBackend("journal.log")
            storage = optuna.storages.JournalStorage(journal)
            return optuna.create_study(study_name="shared", storage=storage, load_if_exists=True)

        def objective(trial):
            barrier.wait()
            return trial.suggest_float("x", 0, 1)

        def work():
            load().optimize(objective, n_trials=2)

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(3)
        processes = [context.Process(target=work) for _ in range(3)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        print([trial.value for trial in load().trials])
        """,
    )
    result = project.python("tune.py")
    scores = [trial.score for trial in tn.load(*folders()).trials]
    assert result.stdout == f"{scores}\n"
    assert len(set(scores)) == 6
    assert "can't record" not in result.stderr
