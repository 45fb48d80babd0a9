"""Pausing, and even a controller's death, must leave no mark on a trial's weights."""

import json
import signal

import pytest

import tunery as tn

from support.project import wait_until

pytestmark = pytest.mark.services

TRAIN = """
    import hashlib, json, os, time
    import torch
    import tunery as tn
    from torch import nn
    from tunery.integrations.torch import set_lr

    INPUTS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    DATA = torch.utils.data.TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))

    def hash_of(net):
        weights = nn.utils.parameters_to_vector(net.parameters()).tolist()
        return hashlib.sha256(repr(weights).encode()).hexdigest()

    def train(config):
        net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(net.parameters(), config["lr"])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        net, optimizer, scheduler = tn.restore() or (net, optimizer, scheduler)
        set_lr(optimizer, config["lr"], scheduler)

        trial = tn.trial()
        start = {"trial": trial.id, "step": trial.step, "weights": hash_of(net)}
        with open("starts", "a") as file:
            file.write(json.dumps(start | {"changed": trial.changed}) + "\\n")

        for step in tn.steps():
            lr = optimizer.param_groups[0]["lr"]
            for inputs, targets in torch.utils.data.DataLoader(DATA, 8, shuffle=True):
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(net(inputs), targets)
                loss.backward()
                optimizer.step()
            scheduler.step()
            if start["step"] and step == start["step"] + 2 and is_to_hang(trial):
                open("hanging", "w").close()
                time.sleep(600)
            metrics = {"loss": loss, "lr": lr, "weights": hash_of(net)}
            tn.report(metrics, state=(net, optimizer, scheduler))

    def is_to_hang(trial):
        return trial.id >= int(os.environ.get("HANG_FROM", 10**6))
"""
TUNE = """
    import json, sys
    import tunery as tn

    space = {"lr": tn.Float(1e-3, 0.1, log=True), "fixed": tn.Int(1, 100)}
    tn.run("train.py:train", space, minimize="loss", search="random", max_steps=9, workers=1,
           seed=1, quiet=True, **json.loads(sys.argv[1]))
"""
PBT = {"name": "pbt", "hyperparam_mutations": ["lr"], "perturbation_interval": 3}

also_when_killed = pytest.mark.parametrize("is_killed", [False, True], ids=["whole", "killed"])


@pytest.fixture
def tune(project):
    project.write("train.py", TRAIN)
    project.write("tune.py", TUNE)

    def tune(path, kill_from=None, **options):
        """Kills the controller once a trial from `kill_from` up is a step past its checkpoint."""
        arguments = "tune.py", json.dumps(options | {"path": path})
        if kill_from:
            controller = project.spawn(*arguments, env={"HANG_FROM": str(kill_from)})
            hanging = project / "hanging"
            wait_until(lambda: hanging.exists() or controller.poll() is not None, timeout=120)
            controller.kill()
            _, errors = controller.communicate()
            assert controller.returncode == -signal.SIGKILL, errors
        project.python(*arguments)
        sweep = tn.load(path)
        assert "failed" not in {trial.status for trial in sweep.trials}
        return sweep

    return tune


def curve(trial, metric="weights"):
    return {entry["step"]: entry["metrics"][metric] for entry in trial.history}


def starts(project):
    return [json.loads(line) for line in project.lines("starts")]


@also_when_killed
@pytest.mark.parametrize(
    ("scheduler", "trials"),
    [({"name": "asha", "promote": True}, 6), ("hyperband", 8), (PBT | {"quantile_fraction": 0}, 4)],
    ids=["asha", "hyperband", "time sharing"],
)
def test_a_paused_trial_ends_with_the_same_weights(project, tune, scheduler, trials, is_killed):
    paused = tune("paused", kill_from=int(is_killed), scheduler=scheduler, trials=trials)
    resumed = {start["trial"] for start in starts(project) if start["step"]}
    assert any(trial.id in resumed and trial.step == 9 for trial in paused.trials)

    unpaused = tune("unpaused", scheduler="fifo", trials=trials)
    for trial, twin in zip(paused.trials, unpaused.trials, strict=True):
        assert (trial.config, twin.attempts) == (twin.config, 1)
        assert list(curve(trial).items()) == list(curve(twin).items())[: trial.step]


@also_when_killed
@pytest.mark.parametrize("synch", [False, True], ids=["async", "synch"])
def test_a_child_has_its_donors_weights_and_its_own_config(project, tune, synch, is_killed):
    sweep = tune("pbt", kill_from=7 * is_killed, scheduler=PBT | {"synch": synch}, trials=6)

    children = [trial for trial in sweep.trials if trial.parent]
    assert children
    for child in children:
        donor = sweep.trials[child.parent - 1]
        attempts = [start for start in starts(project) if start["trial"] == child.id]
        born_at = attempts[0]["step"]
        assert child.config["fixed"] == donor.config["fixed"]
        # At the edge of its range, a rate may have nowhere to go.
        changed = {} if child.config == donor.config else {"lr": child.config["lr"]}
        for attempt in attempts:
            if attempt["step"] == born_at:
                assert (attempt["weights"], attempt["changed"]) == (curve(donor)[born_at], changed)
        expected = {
            n: child.config["lr"] * 0.9 ** (n - 1) for n in range(born_at + 1, child.step + 1)
        }
        assert curve(child, "lr") == pytest.approx(expected)
    assert any(start["changed"] for start in starts(project))
