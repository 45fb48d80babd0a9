"""A schedule given a new rate must go on just as one that was built with that rate."""

import copy
import math
import pickle
import shutil
from pathlib import Path

import pytest

import tunery as tn
from tunery.integrations.torch import set_lr

pytestmark = [
    pytest.mark.services,
    # torch says so of a scheduler that was unpickled before its first step.
    pytest.mark.filterwarnings("ignore:Seems like `optimizer.step"),
]

STEPS = 12


def warm_up(step):
    return min(step / 4, 1)


# Each is a function of torch's scheduler module, an optimizer and the base rate.
SCHEDULES = {
    "none": lambda s, o, lr: None,
    "step": lambda s, o, lr: s.StepLR(o, 3, 0.5),
    "linear": lambda s, o, lr: s.LinearLR(o, 0.1, total_iters=8),
    "polynomial": lambda s, o, lr: s.PolynomialLR(o, 8, 2),
    "warm-up from 0": lambda s, o, lr: s.LambdaLR(o, warm_up),
    "cosine": lambda s, o, lr: s.CosineAnnealingLR(o, 5, eta_min=lr / 50),
    "restarts": lambda s, o, lr: s.CosineAnnealingWarmRestarts(o, 4, eta_min=lr / 50),
    "one cycle": lambda s, o, lr: s.OneCycleLR(o, [lr, lr / 10], total_steps=STEPS + 1),
    "cyclic up to lr": lambda s, o, lr: s.CyclicLR(o, 0, [lr, lr / 10], 3),
    "cyclic up from lr": lambda s, o, lr: s.CyclicLR(o, [lr, lr / 10], 4 * lr, 3),
    "plateau": lambda s, o, lr: s.ReduceLROnPlateau(o, factor=0.5, patience=1, min_lr=lr / 20),
    "chained": lambda s, o, lr: s.ChainedScheduler([s.ConstantLR(o), s.ExponentialLR(o, 0.9)]),
    "sequential": lambda s, o, lr: s.SequentialLR(
        o, [s.LambdaLR(o, warm_up), s.CosineAnnealingLR(o, 4), s.StepLR(o, 2)], [4, 8]
    ),
    "one used twice": lambda s, o, lr: s.SequentialLR(
        o, [twice := s.StepLR(o, 2), s.LinearLR(o), twice], [4, 8]
    ),
}


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture
def sgd(torch):
    def sgd(*rates, **options):
        groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in rates]
        return torch.optim.SGD(groups, rates[0], **options)

    return sgd


@pytest.fixture(params=SCHEDULES)
def build(request, torch, sgd):
    def build(lr, kind=float):
        optimizer = sgd(kind(lr), kind(lr / 10), momentum=0.9)
        scheduler = SCHEDULES[request.param](torch.optim.lr_scheduler, optimizer, lr)
        set_lr(optimizer, lr, scheduler)
        return optimizer, scheduler

    return build


def rates_of(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def follow(optimizer, scheduler, steps):
    """The rates that are used, and that the scheduler tells of, at each step."""
    rates = []
    for _ in range(steps):
        rates += rates_of(optimizer)
        optimizer.step()
        if scheduler:
            rates += map(float, scheduler.get_last_lr())
            scheduler.step(*[1.0] * hasattr(scheduler, "patience"))
    return rates


def by_pickle(saved, built):
    return pickle.loads(pickle.dumps(saved))


def by_state_dict(saved, built):
    for source, target in zip(saved, built, strict=True):
        if source:
            target.load_state_dict(copy.deepcopy(source.state_dict()))
    return built


@pytest.mark.parametrize("restore", [by_pickle, by_state_dict])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_the_schedule_goes_on_as_if_built_with_the_new_rate(build, restore, is_tensor, torch):
    kind = torch.tensor if is_tensor else float
    for step in range(STEPS):
        donor, expected = build(0.1, kind), build(0.037, kind)
        follow(*donor, step)
        follow(*expected, step)

        optimizer, scheduler = restore(donor, build(0.037, kind))
        set_lr(optimizer, 0.037, scheduler)
        assert follow(optimizer, scheduler, STEPS - step) == pytest.approx(
            follow(*expected, STEPS - step), rel=1e-5 if is_tensor else 1e-12
        )


@pytest.mark.parametrize("restore", [by_pickle, by_state_dict])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_an_unchanged_rate_changes_nothing_at_all(build, restore, is_tensor, torch):
    kind = torch.tensor if is_tensor else float
    paused, unpaused = build(0.1, kind), build(0.1, kind)
    for optimizer, scheduler in (paused, unpaused):
        set_lr(optimizer, 0.037, scheduler)
    for _ in range(STEPS):
        paused = optimizer, scheduler = restore(paused, build(0.037, kind))
        set_lr(optimizer, 0.037, scheduler)
        assert follow(*paused, 1) == follow(*unpaused, 1)


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "cyclic up from lr"])
def test_a_first_call_with_another_rate_sets_the_base_or_the_peak(torch, sgd, name):
    def built_with(lr):
        optimizer = sgd(lr, lr / 10, momentum=0.9)
        return optimizer, SCHEDULES[name](torch.optim.lr_scheduler, optimizer, lr)

    optimizer, scheduler = built_with(0.1)
    set_lr(optimizer, 0.037, scheduler)
    assert follow(optimizer, scheduler, STEPS) == pytest.approx(follow(*built_with(0.037), STEPS))


def test_the_tuned_rate_may_be_any_groups(sgd):
    optimizer = sgd(0.01, 0.1)
    set_lr(optimizer, 0.1)
    assert rates_of(optimizer) == [0.01, 0.1]
    set_lr(optimizer, 0.01)
    assert rates_of(optimizer) == [pytest.approx(0.001), 0.01]


def test_a_frozen_group_stays_frozen(sgd):
    optimizer = sgd(0, 0.1)
    set_lr(optimizer, 0.3)
    assert rates_of(optimizer) == [0, 0.3]


def test_a_group_added_later_gets_the_new_rate(torch, sgd):
    optimizer = sgd(0.1)
    set_lr(optimizer, 0.3)
    optimizer.add_param_group({"params": [torch.zeros(1)]})
    assert rates_of(optimizer) == [0.3, 0.3]


def test_a_tensor_that_groups_share_is_changed_in_place_and_once(torch, sgd):
    rate = torch.tensor(0.5)
    optimizer = sgd(rate, rate)
    set_lr(optimizer, 0.25)
    assert all(group["lr"] is rate for group in optimizer.param_groups)
    assert rate == 0.25


def test_schedulers_that_are_stepped_side_by_side(torch, sgd):
    optimizer = sgd(0.5)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    averaging = torch.optim.swa_utils.SWALR(optimizer, 0.125, anneal_epochs=2)
    set_lr(optimizer, 1, [decay, averaging])
    follow(optimizer, averaging, 3)
    assert (decay.base_lrs, rates_of(optimizer)) == ([1], [0.25])


@pytest.mark.parametrize("lr", [0, -1, math.nan, math.inf])
def test_a_rate_that_would_lose_the_schedule_is_refused(sgd, lr):
    with pytest.raises(tn.TuneryError, match="above 0"):
        set_lr(sgd(0.1), lr)


def test_an_optimizer_with_no_rate_to_scale_is_refused(sgd):
    with pytest.raises(tn.TuneryError, match="a rate of 0"):
        set_lr(sgd(0), 0.1)


def test_the_scheduler_of_another_optimizer_is_refused(torch, sgd):
    with pytest.raises(tn.TuneryError, match="restore the two together"):
        set_lr(sgd(0.1), 0.2, torch.optim.lr_scheduler.StepLR(sgd(0.1), 1))


def test_a_plateau_scheduler_whose_first_rate_is_lost_is_refused(torch, sgd):
    optimizer = sgd(0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    follow(optimizer, scheduler, 3)
    with pytest.raises(tn.TuneryError, match="on a fresh start too"):
        set_lr(optimizer, 0.1, scheduler)


def test_the_pbt_example(project):
    shutil.copytree(Path(__file__).parents[2] / "examples/pbt", project / "pbt")
    project.tunery("run", "pbt/sweep.yaml", "--path=out", "--workers=1", "--seed=1")

    sweep = tn.load("out")
    assert "failed" not in {trial.status for trial in sweep.trials}
    assert any(trial.parent for trial in sweep.trials)
    assert sweep.best.metrics["accuracy"] > 0.85
    for trial in sweep.trials:
        if trial.status == "completed" and trial.checkpoint:
            model, optimizer, _ = trial.restore()
            assert rates_of(optimizer) == [pytest.approx(trial.config["lr"] * 0.95**18)]
            assert model[2].p == trial.config["dropout"]
