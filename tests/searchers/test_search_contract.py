"""Every searcher passes `check_searcher`, and faulty ones fail it."""

import random

import optuna
import pytest

from tunery.testing import check_searcher

NAMES = ["auto", "random", "sobol", "gp", "tpe", "genetic", "bohb"]


class Uniform:
    def start(self, problem):
        self.problem, self.rng = problem, random.Random(problem.seed)

    def ask(self):
        return self.problem.decode([self.rng.random() for _ in range(self.problem.dimensions)])

    def tell(self, outcome):
        pass


class Unseeded(Uniform):
    def start(self, problem):
        self.problem, self.rng = problem, random.Random()


class Quitter(Uniform):
    def ask(self):
        return None if self.rng.random() < 0.5 else super().ask()


class Fragile(Uniform):
    def tell(self, outcome):
        self.last = outcome.scores[0]


@pytest.mark.parametrize("search", [*NAMES, Uniform()], ids=[*NAMES, "own"])
def test_the_contract_holds(search):
    check_searcher(search, seeds=range(5))


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("sampler", "seeds"),
    [
        (lambda: optuna.samplers.RandomSampler(seed=0), [0, 3]),
        (lambda: optuna.samplers.TPESampler(seed=0), [1]),
        (lambda: optuna.samplers.NSGAIISampler(population_size=4, seed=0), [1, 2]),
        (lambda: optuna.samplers.QMCSampler(seed=0, warn_independent_sampling=False), [2]),
        (lambda: optuna.samplers.BruteForceSampler(seed=0), [3, 4, 8]),
    ],
    ids=["random", "tpe", "nsga-ii", "qmc", "brute force"],
)
def test_the_contract_holds_for_optunas_samplers(sampler, seeds):
    check_searcher(sampler(), seeds)


@pytest.mark.parametrize(
    ("search", "fault"),
    [(Unseeded(), "same seed gave other"), (Quitter(), "ended after"), (Fragile(), "TypeError")],
)
def test_the_contract_catches_a_faulty_searcher(search, fault):
    with pytest.raises(AssertionError, match=fault) as caught:
        check_searcher(search)
    assert "with seed" in caught.value.__notes__[0]
