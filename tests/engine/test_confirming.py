"""Confirming a sweep's best configs on fresh seeds, in the simulator."""

import math
import random
from statistics import fmean

import pytest

import tunery as tn
from tunery.display.summary import summary
from tunery.numerics.winners import advantage_interval, winner_estimate, winner_interval
from tunery.results.opening import open_sweep

SPACE = {"x": tn.Float(0, 1)}
USUAL = {"minimize": "loss", "max_steps": 8, "trials": 12, "seed": 0, "search": "sobol"}
PBT = {"name": "pbt", "hyperparam_mutations": ["x"], "perturbation_interval": 2}


def noisy(config, seed, noise=0.1):
    rng = random.Random(f"{seed} {config}")
    for step in range(1, 100):
        yield 60, {"loss": config["x"] + 1 / step + rng.gauss(0, noise), "size": -config["x"]}


def simulate(curve=noisy, space=SPACE, **options):
    return tn.simulate(curve, space, **USUAL | options)


def state_of(sweep):
    with sweep._source.reading() as sweep_state:
        return sweep_state


def fresh_runs(sweep):
    return [trial for trial in state_of(sweep).trials if trial.origin == "confirm"]


def summary_of(sweep):
    return "\n".join(summary(state_of(sweep), "runs", False, None, sweep._source.reports))


@pytest.mark.parametrize("scheduler", ["auto", "fifo", "hyperband"])
def test_finalists_run_in_full_on_the_same_fresh_seeds_and_leave_the_search_alone(scheduler):
    options = {"scheduler": scheduler, "trial_seed": 1, "workers": 3, "initial": {"x": 0.9}}
    plain, sweep = simulate(**options), simulate(confirm=True, **options)
    assert [(t.config, t.step) for t in sweep.trials[:12]] == [
        (t.config, t.step) for t in plain.trials
    ]
    found = sweep.confirmation
    assert [finalist.is_baseline for finalist in found.finalists] == [False, False, False, True]
    assert plain.best.id in [finalist.trial for finalist in found.finalists]
    [seeds] = {finalist.seeds for finalist in found.finalists}
    assert len({1, *seeds}) == 6
    assert {(run.status, run.step, run.starts) for run in fresh_runs(sweep)} == {
        ("completed", 8, (None,))
    }
    assert found.winner.mean == pytest.approx(min(fmean(each.scores) for each in found.finalists))
    assert (sweep.best.config, sweep.best.score) == (found.winner.config, found.score)
    assert found.interval[0] < found.winner.mean <= found.score < found.interval[1]
    assert found.finalists[-1].is_beaten
    assert sweep.reason == plain.reason


def test_running_again_adds_only_the_missing_runs(tmp_path):
    def count(**confirm):
        return len(
            fresh_runs(simulate(path=tmp_path, trials=4, max_steps=1, confirm=confirm or None))
        )

    assert [count(), count(top=2, seeds=2), count(top=2, seeds=2), count()] == [0, 4, 4, 4]
    assert [count(top=2, seeds=3), count(top=3, seeds=2), count(top=1, seeds=2)] == [6, 9, 9]
    assert len({each.seeds for each in tn.load(tmp_path).confirmation.finalists}) == 1


@pytest.mark.parametrize("keep", [1, 3, None])
def test_the_lucky_trial_loses_and_the_winner_has_a_model(keep):
    def lucky(config, seed):
        yield 1, {"loss": config["x"] - 9 * (seed == 7 and config["x"] > 1) + seed % 10 / 100}

    options = {"search": "grid", "max_steps": None, "trial_seed": 7, "keep": keep}
    sweep = simulate(lucky, {"x": [1, 2, 3, 4]}, confirm={"top": 4}, **options)
    assert sweep.best.config == {"x": 1}
    assert all(rival.is_beaten for rival in sweep.confirmation.rivals)
    # Its own trial ranked last, and lost its checkpoint before it was confirmed.
    assert sweep.best.id == sweep.confirmation.model
    assert sweep.best.id in sweep.confirmation.winner.runs
    assert sweep.best.checkpoint_step == 1
    assert sum(trial.checkpoint_step is not None for trial in sweep.trials) == (keep or 3)
    assert sweep.best.score == pytest.approx(sweep.confirmation.winner.mean)
    assert sweep.best.score > sweep.trials[sweep.best.id - 1].score


@pytest.mark.parametrize("how", ["raises", "nan"])
def test_a_failed_run_counts_against_its_finalist(how):
    seeds = []

    def fragile(config, seed):
        seeds.extend([seed] * (config["x"] == 1))
        if config["x"] == 1 and len(seeds) == 3:
            yield 1, {"loss": math.nan if how == "nan" else 1 / 0}
        yield 1, {"loss": config["x"] + seed % 10 / 100}

    sweep = simulate(fragile, {"x": [1, 2]}, search="grid", max_steps=1, confirm=True)
    winner, rival = sweep.confirmation.finalists
    assert (winner.config, rival.failures, rival.scores[1]) == ({"x": 2}, 1, None)
    assert rival.mean == pytest.approx(fmean(s or max(winner.scores) for s in rival.scores))
    assert "4, and 1 failed" in summary_of(sweep)


def test_identical_runs_give_no_interval():
    sweep = simulate(lambda config, seed: noisy(config, 0), confirm=True)
    found = sweep.confirmation
    assert (found.has_identical_runs, found.interval) == (True, None)
    assert not any(rival.is_beaten or rival.interval for rival in found.rivals)
    assert "the seed doesn't reach the training" in summary_of(sweep)


@pytest.mark.parametrize(("scheduler", "workers"), [("asha", 1), ("fifo", 4)])
@pytest.mark.parametrize(
    "limit",
    [
        {"budget": {"trainings": 40}},
        {"budget": {"hours": 5}},
        {"budget": {"cost": 12, "per_hour": 2}},
        {"timeout": "5h"},
    ],
    ids=str,
)
def test_the_search_leaves_the_confirmation_its_share(limit, scheduler, workers):
    sweep = simulate(trials=None, confirm=True, scheduler=scheduler, workers=workers, **limit)
    assert sweep.confirmation.is_complete
    assert len(fresh_runs(sweep)) == 15
    state, [(unit, most), *_] = state_of(sweep), limit.get("budget", {"hours": 5}).items()
    spent = {
        "trainings": state.spending.trainings,
        "hours": state.time / 3600,
        "cost": 2 * state.spending.trial_seconds.at(state.time) / 3600,
    }
    assert 0.9 * most < spent[unit] <= most + 1e-6


def test_a_confirmation_that_is_cut_short_compares_the_seeds_that_all_have():
    sweep = simulate(trials=None, confirm=True, scheduler="fifo", budget={"hours": 2.8})
    assert not sweep.confirmation.is_complete
    assert len(state_of(sweep).trial(sweep.confirmation.winner.runs[2]).metrics) > 0
    assert sweep.confirmation.winner.mean == pytest.approx(
        fmean(sweep.confirmation.winner.scores[:3])
    )
    assert "The confirmation is incomplete" in summary_of(sweep)


def test_a_met_target_ends_the_search_but_no_fresh_run():
    sweep = simulate(confirm=True, stop={"target": 0.6}, scheduler="fifo", trials=50)
    assert "met the target" in sweep.reason
    assert {run.step for run in fresh_runs(sweep)} == {8}


def test_a_fresh_run_ends_where_the_scheduler_completed_its_finalist():
    sweep = simulate(confirm=True, scheduler={"name": "asha", "max_t": 5})
    assert {(run.status, run.step) for run in fresh_runs(sweep)} == {("completed", 5)}


def test_a_population_is_confirmed_by_its_schedules():
    configs = {}

    def recording(config, seed):
        configs.setdefault(seed, []).append(config)
        return noisy(config, seed)

    options = {"scheduler": PBT, "trials": 4, "max_steps": 16, "confirm": {"top": 1, "seeds": 2}}
    sweep = simulate(recording, **options)
    schedule = [entry["config"] for entry in sweep.schedule()]
    assert len(schedule) > 1
    assert [configs[seed] for seed in sweep.confirmation.winner.seeds] == [schedule, schedule]


def test_repeats_and_several_objectives_use_the_fresh_runs_alone():
    sweep = simulate(confirm={"seeds": 2}, repeats=3, minimize=["loss", "size"], score="best")
    assert len({str(each.config) for each in sweep.confirmation.finalists}) == 3
    assert sweep.best.scores == {"loss": sweep.confirmation.score, "size": -sweep.best.config["x"]}
    assert max(trial.id for trial in sweep.pareto) <= 12


def test_a_later_trial_is_not_hidden_by_an_old_confirmation(tmp_path):
    simulate(space={"x": tn.Float(2, 3)}, confirm=True, path=tmp_path, keep=1)
    sweep = simulate(trials=20, path=tmp_path, keep=1)
    assert sweep.best.config["x"] < 1
    assert sweep.best.checkpoint_step == 8
    assert f"Trial {sweep.best.id} came after this confirmation" in summary_of(sweep)
    assert "Confirm the best:" in summary_of(sweep)

    sweep = simulate(trials=20, path=tmp_path, confirm=True)
    assert sweep.confirmation.winner.trial > 12
    assert sweep.best.score == sweep.confirmation.score
    with open_sweep(tmp_path).reading() as read:
        assert read.originals == 20


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"confirm": 3}, "must be true, or a mapping"),
        ({"confirm": {"seeds": 1}}, "confirm.seeds: must be a whole number, 2 or more"),
        ({"confirm": {"tops": 1}}, "Did you mean 'top'"),
        ({"confirm": True, "minimize": None}, "compares configs by a metric"),
        ({"confirm": True, "budget": {"trainings": 15}}, "15 fresh runs are part of the budget"),
        ({"confirm": True, "scheduler": PBT | {"time_attr": "time"}}, "only if its `time_attr`"),
    ],
)
def test_what_cannot_be_confirmed_is_refused(options, text):
    with pytest.raises(tn.TuneryError, match=text):
        simulate(**options)


def test_an_oracle_refuses_to_confirm(tmp_path):
    with pytest.raises(tn.TuneryError, match="use `repeats`"):
        tn.Oracle(SPACE, minimize="loss", confirm=True, path=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_only_a_noisy_sweep_is_called_too_good():
    def smooth(config, seed):
        for step in range(1, 30):
            yield 1, {"loss": (config["x"] - 0.3) ** 2 + 1 / step + step**2 / 900}

    def final(noise):
        return lambda c, seed: [(1, {"loss": c["x"] ** 2 + random.Random(seed).gauss(0, noise)})]

    def is_called_lucky(curve, **options):
        return "likely too good" in summary_of(simulate(curve, **options))

    assert is_called_lucky(noisy, max_steps=20)
    assert is_called_lucky(final(0.5), max_steps=None, trials=100)
    assert is_called_lucky(final(0.5), max_steps=None, repeats=3, trials=30)
    assert not is_called_lucky(smooth, max_steps=20)
    assert not is_called_lucky(final(0), max_steps=None, trials=60)
    assert not is_called_lucky(noisy, max_steps=20, confirm=True)


@pytest.mark.parametrize("gap", [0, 1, 5])
def test_the_estimate_is_nearly_unbiased_and_its_interval_holds(gap):
    rng, errors, held, wrong = random.Random(gap), [], [], []
    for _ in range(400):
        rows = [(gap * at / 2, [rng.gauss(gap * at / 2, 1) for _ in range(5)]) for at in range(3)]
        truths, table = zip(*sorted(rows, key=lambda row: fmean(row[1])), strict=True)
        low, high = winner_interval(table, estimate := winner_estimate(table))
        errors.append(estimate - truths[0])
        held.append(low <= truths[0] <= high)
        beaten = (at for at in (1, 2) if advantage_interval(table, at)[0] > 0)
        wrong.append(any(truths[at] <= truths[0] for at in beaten))
    assert abs(fmean(errors)) < 0.2  # Without a gap, the plain mean is off by 0.38.
    assert fmean(held) >= 0.94
    assert fmean(wrong) <= 0.07


def test_accuracies_that_differ_by_the_same_amount_twice_prove_nothing():
    low, high = advantage_interval([[-0.91, -0.95], [-0.90, -0.94 + 1e-8]], 1)
    assert low < 0 < high


def test_a_rival_that_blows_up_once_does_not_ruin_the_estimate():
    table = [[0.30, 0.31, 0.29, 0.30, 0.30], [0.32, 0.31, 1e300, 0.33, 0.32]]
    low, high = winner_interval(table, winner_estimate(table))
    assert 0.15 < low < 0.30 < high < 0.5


def test_a_rivals_one_poor_run_leaves_the_winner_among_its_own_scores():
    losses = [[-0.980, -0.978, -0.976], [-0.980, -0.976, -0.820]]  # Accuracies, negated.
    low, high = winner_interval(losses, estimate := winner_estimate(losses))
    assert -0.978 <= estimate <= -0.976
    assert -0.985 < low < -0.980
    assert high > -0.9  # A config that is much like it has failed once.
