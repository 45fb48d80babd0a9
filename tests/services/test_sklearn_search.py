"""`TunerySearchCV`, held against scikit-learn's own searches."""

import os
import pickle
import tempfile

import numpy as np
import pytest
from scipy import stats
from sklearn import clone, config_context
from sklearn.base import BaseEstimator
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, RandomizedSearchCV, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import tunery as tn
from tunery.integrations._sklearn_space import Candidates
from tunery.integrations.sklearn import TunerySearchCV, _digest, _with_hashed_modules
from tunery.results.opening import open_sweep

pytestmark = pytest.mark.services

X, Y = make_classification(90, 6, random_state=0)
GROUPS, WEIGHTS = np.arange(90) % 6, 1.0 + np.arange(90) % 4


def assert_same_as_grid(search, **params):
    """scikit-learn, given the same candidates, has the same results."""
    grid = [{k: [v] for k, v in each.items()} for each in search.cv_results_["params"]]
    shared = ("estimator", "scoring", "cv", "refit", "error_score", "return_train_score")
    theirs = GridSearchCV(param_grid=grid, **{k: getattr(search, k) for k in shared})
    theirs.fit(X, Y, **params)
    assert search.cv_results_.keys() == theirs.cv_results_.keys()
    for key, cells in theirs.cv_results_.items():
        if key.startswith("param_"):
            assert search.cv_results_[key].tolist() == cells.tolist()
        elif "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(search.cv_results_[key], cells, err_msg=key)
    for name in ("best_index_", "best_score_", "best_params_", "n_splits_", "multimetric_"):
        assert getattr(search, name) == getattr(theirs, name)
    assert search.score(X, Y) == theirs.score(X, Y)


@pytest.mark.filterwarnings("ignore:(?s).*(fits failed|non-finite)")
def test_it_agrees_with_scikit_learn_and_leaves_nothing(project, monkeypatch):
    (project / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(project / "tmp"))
    tree = DecisionTreeClassifier(random_state=0)
    search = TunerySearchCV(
        Pipeline([("scale", StandardScaler()), ("model", LogisticRegression())]),
        [
            {"model__C": stats.loguniform(1e-3, 10), "scale": [StandardScaler(), "passthrough"]},
            {"model": [tree], "model__max_depth": [-1, None]},
        ],
        n_iter=8,
        scoring=["accuracy", "neg_log_loss"],
        refit="neg_log_loss",
        cv=GroupKFold(2),
        return_train_score=True,
        random_state=0,
        n_jobs=2,
        search="sobol",
    )
    with pytest.warns(FitFailedWarning, match="2 fits failed out of 16(?s:.*)max_depth"):
        search.fit(X, Y, groups=GROUPS, model__sample_weight=WEIGHTS)
    assert_same_as_grid(search, groups=GROUPS, model__sample_weight=WEIGHTS)
    copy = pickle.loads(pickle.dumps(search))
    assert (copy.predict_proba(X) == search.best_estimator_.predict_proba(X)).all()
    assert not hasattr(tree, "tree_")
    assert [path.name for path in project.folder.rglob("*")] == ["tmp"]


def test_metadata_is_routed_and_warnings_come_back(project):
    with config_context(enable_metadata_routing=True):
        model = LogisticRegression(max_iter=1).set_fit_request(sample_weight=True)
        scorer = get_scorer("accuracy").set_score_request(sample_weight=True)
        space = {"C": tn.Float(0.01, 1, log=True)}
        search = TunerySearchCV(model, space, n_iter=2, scoring=scorer, cv=GroupKFold(2))
        with pytest.warns(ConvergenceWarning):
            search.set_params(refit=False).fit(X, Y, groups=GROUPS, sample_weight=WEIGHTS)
        best = clone(model).set_params(**search.best_params_)
        params = {"groups": GROUPS, "sample_weight": WEIGHTS}
        with pytest.warns(ConvergenceWarning):
            theirs = cross_validate(best, X, Y, scoring=scorer, cv=GroupKFold(2), params=params)
    assert search.best_score_ == pytest.approx(theirs["test_score"].mean())
    assert not hasattr(search, "predict")


def test_nested_fits_on_one_path_keep_apart_and_resume(project):
    space = {"alpha": stats.expon(scale=10)}
    search = TunerySearchCV(RidgeClassifier(), space, n_iter=2, cv=2, random_state=0, path="runs")
    halves = [(np.arange(45), np.arange(45, 90)), (np.arange(45, 90), np.arange(45))]
    outer = cross_validate(make_pipeline(search), X, Y, cv=halves, return_estimator=True)
    first, second = (pipeline[0] for pipeline in outer["estimator"])
    assert first.sweep_path_ != second.sweep_path_
    again = clone(search).set_params(n_iter=3).fit(X[:45], Y[:45])
    assert again.sweep_path_ == first.sweep_path_
    assert list(again.cv_results_["mean_fit_time"][:2]) == list(first.cv_results_["mean_fit_time"])
    assert [trial.attempts for trial in tn.load(again.sweep_path_).trials] == [1, 1, 1]


def test_a_search_saved_by_the_first_release_is_found_and_resumed(project):
    """Release 0.1.0 gave these hashes and this name."""
    space = {
        "a": [1, 2.0, "x", None],
        "b": tn.Float(1e-4, 1, log=True, when={"a": "x"}),
        "c": tn.Int(1, 4),
    }
    assert _digest(Candidates(space)) == "e793e3f8433064c0a9b76007b1cc2f74"
    search = TunerySearchCV(RidgeClassifier(), {"alpha": [1.0]}, n_iter=1, cv=2, path="runs")
    with open_sweep(search.fit(X, Y).sweep_path_).reading() as sweep_state:
        target = sweep_state.spec.target
    assert (target.name, target.code) == (
        "tunery.integrations._sklearn_folds:Folds",
        "2d3fb6c09708",
    )


def test_a_space_with_a_lambda_is_hashed_as_in_the_first_release():
    released = (
        b"\x80\x05\x95,\x00\x00\x00\x00\x00\x00\x00"
        b"\x8c\x1etunery.model.spaces.parameters\x94\x8c\x05Float\x94\x93\x94."
    )
    assert _with_hashed_modules(pickle.dumps(tn.Float, protocol=5)) == released


def test_pruned_and_crashed_candidates_never_win(project):
    class Peak(BaseEstimator):
        def __init__(self, x=0):
            self.x = x

        def fit(self, X):
            if self.x == 7:
                os._exit(1)
            return self

        def score(self, X):
            return -abs(self.x - 3)

    search = TunerySearchCV(Peak(), {"x": range(12)}, n_iter=99, cv=3, prune=True, search="grid")
    with pytest.warns(FitFailedWarning, match="3 fits failed"):
        results = search.fit(X).cv_results_
    assert (search.best_params_, search.best_score_) == ({"x": 3}, 0)
    assert results["split1_test_score"][11] == -8
    assert np.isnan(results["split2_test_score"][11])
    assert results["rank_test_score"][11] == results["rank_test_score"].max()


def test_an_error_reaches_the_caller_as_it_is(project):
    search = TunerySearchCV(RidgeClassifier(), {"alfa": stats.uniform()}, n_iter=10_000)
    with pytest.raises(ValueError, match="Invalid parameter 'alfa'"):
        search.fit(X, Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"param_distributions": {"alpha": 1.0}}, r"param_distributions.alpha: 1.0 is no list"),
        ({"scoring": ["accuracy", "f1"]}, "refit must be one of"),
        ({"n_iter": 0}, "n_iter"),
    ],
)
def test_bad_arguments(arguments, message):
    search = TunerySearchCV(RidgeClassifier(), {"alpha": [1]}).set_params(**arguments)
    with pytest.raises((tn.TuneryError, ValueError), match=message):
        search.fit(X, Y)


def test_it_takes_every_argument_of_the_search_that_it_replaces():
    ours, theirs = (kind(None, {}).get_params() for kind in (TunerySearchCV, RandomizedSearchCV))
    assert {name: repr(ours[name]) for name in theirs} == {k: repr(v) for k, v in theirs.items()}


def drawn(values, trials=256):
    candidates = Candidates({"p": values})
    sweep = tn.simulate(
        lambda config: [(1, {})], candidates.space, search="sobol", trials=trials, seed=0
    )
    return [candidates.parameters(trial.config)["p"] for trial in sweep.trials]


@pytest.mark.parametrize(
    "frozen",
    [
        stats.uniform(2, 3),
        stats.loguniform(1e-4, 1),
        stats.loguniform(1e-4, 1, loc=5),
        stats.randint(3, 10**6),
        stats.norm(1, 2),
        stats.poisson(10_000),
    ],
)
def test_distributions_keep_their_shape(frozen):
    values = drawn(frozen)
    assert stats.kstest(values, frozen.cdf).statistic < 0.03
    assert {type(value) for value in values} == {int if hasattr(frozen, "pmf") else float}


def test_listed_values_arrive_as_they_were_given():
    values = [1, 1.0, True, "1", None, (8, 8), "(8, 8)", {0: 2}, np.inf, np.float32(0.5), len]
    assert sorted(map(repr, drawn([*values, 1]))) == sorted(map(repr, values))


def test_a_range_of_one_integer_is_that_integer(project):
    space = {"max_depth": stats.randint(1, 2)}
    search = TunerySearchCV(DecisionTreeClassifier(), space, n_iter=1, cv=2).fit(X, Y)
    assert search.best_params_ == {"max_depth": 1}
