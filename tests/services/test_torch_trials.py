"""Each script imports torch plainly, so these fail where it is missing."""

import textwrap

import pytest

pytestmark = pytest.mark.services

PRELUDE = """
import functools, os, signal, sys
import torch
import tunery as tn
from torch import nn

run = functools.partial(
    tn.run, minimize="loss", search="grid", workers=1, seed=1, trial_timeout=90, quiet=True
)
"""


@pytest.fixture
def script(project):
    def run(source):
        project.write("tune.py", PRELUDE + textwrap.dedent(source))
        return project.python("tune.py").stdout.split()

    return run


def test_torch_save_takes_a_class_of_the_script(script):
    assert script("""
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(2, 1)

        def train(config):
            net = Net()
            tn.report({"loss": 1}, save=lambda folder: torch.save(net, folder / "net.pt"))

        checkpoint = run(train, {"x": [1]}).best.checkpoint
        print(type(torch.load(checkpoint / "net.pt", weights_only=False)) is Net)
    """) == ["True"]


def test_threads_used_by_the_script_and_at_module_level_do_not_hang_trials(project, script):
    project.write(
        "train.py",
        """
        import torch
        DATA = torch.ones(500, 500) @ torch.ones(500, 500)

        def train(config):
            return {"loss": (DATA @ DATA)[0, 0], "threads": torch.get_num_threads()}
        """,
    )

    assert script("""
        from tunery.executors.local import machine
        machine._cpus = lambda: 2
        torch.set_num_threads(2)
        from train import train

        train({})
        for trial in run(train, {"x": [2, 1]}, resources={"cpus": "x"}).trials:
            print(trial.score == 500**3, trial.metrics["threads"])
    """) == ["True", "2", "True", "1"]


def test_tensors_as_metrics_and_as_shared_data(script):
    assert script("""
        data = tn.share({"x": torch.ones(1000), "half": torch.ones(2, dtype=torch.bfloat16)})

        def train(config):
            x = data.get()["x"]
            loss = (x * torch.ones(1, requires_grad=True)).sum()
            x.zero_()
            is_mapped = not x.untyped_storage().resizable()
            tn.report({"loss": loss, "half": data.get()["half"].sum(), "is_mapped": is_mapped})

        for trial in run(train, {"x": [1, 2]}).trials:
            print(*trial.metrics.values())
    """) == 2 * ["1000.0", "2.0", "True"]


def test_an_interrupted_run_with_dropout_ends_with_the_same_weights(script):
    assert script("""
        def train(config):
            net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
            optimizer = torch.optim.Adam(net.parameters())
            net, optimizer = tn.restore() or (net, optimizer)
            for step in tn.steps():
                rows = torch.utils.data.DataLoader(torch.randn(8, 4), 4, True, num_workers=1)
                for batch in rows:
                    optimizer.zero_grad()
                    loss = net(batch).square().mean()
                    loss.backward()
                    optimizer.step()
                if step == config["interrupt_at"]:
                    signal.raise_signal(signal.SIGTERM)
                tn.report({"loss": loss}, state=(net, optimizer))

        trials = [run(train, {"interrupt_at": [step]}, max_steps=5).best for step in (0, 3)]
        weights = [nn.utils.parameters_to_vector(t.restore()[0].parameters()) for t in trials]
        print(*(trial.attempts for trial in trials), torch.equal(*weights))
    """) == ["1", "2", "True"]


def test_a_later_forks_first_optimizer_step_imports_next_to_nothing(script):
    cold, warm, is_forked = script("""
        def train(config):
            before = len(sys.modules)
            net = nn.Linear(2, 1)
            net(torch.ones(2)).backward()
            torch.optim.Adam(net.parameters()).step()
            with open("/proc/self/cmdline") as command:
                is_forked = "fork_server" in command.read()
            return {"loss": len(sys.modules) - before, "forked": is_forked}

        first, second = run(train, {"x": [1, 2]}).trials
        print(first.score, second.score, second.metrics["forked"])
    """)

    assert is_forked == "True"
    assert int(warm) <= int(cold) / 20
