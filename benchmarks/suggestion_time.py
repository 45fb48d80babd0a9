"""The processor time of one suggestion over 10 floats, beside Optuna's default sampler.

Each suggestion is followed by its result, and both are timed. Tunery's searchers refit only now
and then, so they are timed while their history grows by a third, which takes in a refit.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import optuna
from seeded_runs import print_table
from threadpoolctl import threadpool_limits
from workloads.functions import Config, offsets, tunery_space, unit_axes
from workloads.peers import Optuna

from tunery.engine.proposals import Proposer
from tunery.model.facts import Created, Ended, Opened
from tunery.model.options import Options
from tunery.model.spec import Target
from tunery.runtime.plan import Plan
from tunery.searchers import surrogate  # noqa: F401  Or the first timed suggestion would import it.

AXES = unit_axes(10)
SEARCHES = ("auto", "gp", "tpe", "genetic")
OPTUNA_SUGGESTIONS = 30

Round = Callable[[], None]
"""One suggestion, and its result."""


def loss(config: Config) -> float:
    return sum(offset**2 for offset in offsets(config, len(AXES)))


def history(trials: int) -> Iterator[Config]:
    rng = random.Random(0)
    return ({name: rng.random() for name in AXES} for _ in range(trials))


def tunery_after(trials: int, search: str) -> Round:
    options = Options.parse({"minimize": "loss", "search": search, "trials": 2 * trials, "seed": 0})
    plan = Plan(tunery_space(AXES), options, Path.cwd())
    proposer, finished = Proposer(plan.search.build(0)), 0
    spec = plan.spec(Target("loss", ""))
    proposer.observe(Opened(sweep="", epoch=1, spec=spec, release="", date="", follows=0))

    def finish(config: Config, position: int | None = None) -> None:
        nonlocal finished
        finished += 1
        proposer.observe(Created(finished, config, 0, "search", position))
        proposer.observe(Ended(finished, "completed", "", score=loss(config)))

    def one_round() -> None:
        proposal = proposer.propose()
        finish(proposal.config, proposal.position)

    for config in history(trials):
        finish(config)
    return one_round


def optuna_after(trials: int) -> Round:
    tuner = Optuna(AXES, seed=0)
    distributions = dict.fromkeys(AXES, optuna.distributions.FloatDistribution(0, 1))
    tuner.study.add_trials(
        optuna.trial.create_trial(params=config, distributions=distributions, value=loss(config))
        for config in history(trials)
    )

    def one_round() -> None:
        trial, config = tuner.ask()
        tuner.tell(trial, loss(config))

    return one_round


def milliseconds(one_round: Round, rounds: int) -> float:
    one_round()  # It imports libraries, and takes in the whole history at once.
    with threadpool_limits(1):
        began = time.process_time()
        for _ in range(rounds):
            one_round()
        return 1000 * (time.process_time() - began) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=SEARCHES, default=SEARCHES)
    parser.add_argument("--trials", nargs="+", type=int, default=[100, 1000, 10_000])
    arguments = parser.parse_args()
    sizes = arguments.trials
    if min(sizes) < 3:
        parser.error("--trials must be 3 or more")

    peer = {size: milliseconds(optuna_after(size), OPTUNA_SUGGESTIONS) for size in sizes}
    rows = [[f"Optuna {version('optuna')}, default", *(f"{peer[size]:.1f}" for size in sizes)]]
    for search in arguments.methods:
        own = {size: milliseconds(tunery_after(size, search), size // 3) for size in sizes}
        cells = (f"{own[size]:.2f} ({own[size] / peer[size]:.2g})" for size in sizes)
        rows.append([f"Tunery `{search}`", *cells])
    header = ["Searcher", *(f"{size:,} trials" for size in sizes)]
    print_table("Milliseconds a suggestion (and the ratio to Optuna's)", header, rows)


if __name__ == "__main__":
    main()
