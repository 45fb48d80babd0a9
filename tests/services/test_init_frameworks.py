"""`tunery init`, against tyro, Typer, Hydra, LightningCLI and Transformers themselves."""

import pytest
import yaml

import tunery as tn

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]


def init(project, *arguments):
    """Writes sweep.yaml, and checks that the script made nothing else."""
    before = set(project.folder.iterdir())
    done = project.tunery("init", "train.py", "--", *arguments)
    assert {path.name for path in set(project.folder.iterdir()) - before} <= {"__pycache__"}
    assert "Check the ranges" not in done.stderr
    project.write("sweep.yaml", done.stdout)
    return yaml.safe_load(done.stdout)


def refusal(project, *arguments):
    return project.tunery("init", "train.py", "--", *arguments, status=2).stderr


def run(project, trials=2):
    flags = ("--trials", trials, "--workers", 1, "--path", "my runs, é", "--scheduler", "fifo")
    project.tunery("run", "sweep.yaml", *flags)
    found = tn.load("my runs, é").trials
    assert [trial.status for trial in found] == ["completed"] * trials
    return found


def test_tyro(project):
    project.write(
        "train.py",
        """
        import dataclasses, tyro
        @dataclasses.dataclass
        class Optim:
            learning_rate: float = 2.5e-4
        @dataclasses.dataclass
        class Ppo:
            gamma: float = 0.99
        @dataclasses.dataclass
        class Dqn:
            tau: float = 0.01
        def main(env_id: str, optim: Optim, agent: Ppo | Dqn, batch_size: int = 0):
            print(f"step=1 val_loss={optim.learning_rate + agent.gamma}")
        tyro.cli(main)
        """,
    )
    assert "--env-id" in refusal(project, "agent:ppo")
    file = init(project, "--env_id", "x", "--optim.learning_rate", "1e-3", "agent:ppo")
    assert file["initial"] == [{"learning_rate": 1e-3, "gamma": 0.99}]
    for trial in run(project):
        assert trial.score == sum(trial.config.values())


def test_typer(project):
    project.write(
        "train.py",
        """
        import typer
        def main(data: str, lr: float = 0.1, dropout: float = 0.2, fast: bool = False):
            print(f"val_loss={lr + dropout}")
        typer.run(main)
        """,
    )
    assert "Give what is missing after `--`" in refusal(project)
    init(project, "data")
    for trial in run(project):
        assert trial.score == trial.config["lr"] + trial.config["dropout"]


def test_hydra(project):
    project.write("conf/optim/sgd.yaml", "lr: 0.1\nweight_decay: 0\n")
    project.write("conf/main.yaml", "defaults: [_self_, optim: sgd]\ndata: ???\nlr: ${optim.lr}\n")
    project.write(
        "train.py",
        """
        import hydra
        @hydra.main(version_base=None, config_path="conf")
        def main(cfg):
            print(f"val_loss={cfg.lr + cfg.optim.weight_decay + cfg.dropout}")
        main()
        """,
    )
    assert "required: data" in refusal(project, "--config-name", "main")
    assert "Leave out --multirun" in refusal(project, "-m", "-cn", "main", "data=a,b")
    file = init(project, "data=x", "+dropout=0.1", "--config-name", "main")
    assert file["initial"] == [{"lr": 0.1, "weight_decay": 0.0, "dropout": 0.1}]
    for trial in run(project):
        assert trial.score == pytest.approx(sum(trial.config.values()))
    assert not (project / "outputs").exists()


def test_lightning_cli(project):
    project.write("train.py", "from lightning.pytorch.cli import LightningCLI\n" + LIGHTNING_MAIN)
    project.write("nets.py", LIGHTNING_MODEL)
    project.write("fit.yaml", "model: {class_path: nets.Net, init_args: {lr: 0.05}}")
    file = init(project, "fit", "--config", "fit.yaml", "--trainer.max_epochs=2")
    assert file["initial"] == [{"lr": 0.05, "batch_size": 8}]
    assert "--data.batch_size {batch_size}" in file["command"]
    assert file["minimize"] == "val_loss"
    (trial,) = run(project, trials=1)
    assert trial.score == pytest.approx(0.05)
    assert not (project / "lightning_logs").exists()


LIGHTNING_MAIN = """
import nets
class Cli(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.batch_size", "model.init_args.batch_size")
Cli(datamodule_class=nets.Data)
"""
LIGHTNING_MODEL = """
import lightning, torch
class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.loader = torch.utils.data.DataLoader(torch.ones(16, 1), batch_size)
    def train_dataloader(self):
        return self.loader
    def val_dataloader(self):
        return self.loader
class Net(lightning.LightningModule):
    def __init__(self, batch_size: int, lr: float = 0.1):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def validation_step(self, batch):
        self.log("val_loss", self.lr)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
"""


def test_transformers(project):
    project.write(
        "train.py",
        """
        import torch
        from transformers import HfArgumentParser, Trainer, TrainingArguments
        class Net(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}
        (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
        rows = [{"x": [n / 16], "labels": n / 8} for n in range(16)]
        trainer = Trainer(Net(1, 1), args, train_dataset=rows, eval_dataset=rows)
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
        """,
    )
    each_epoch = ("--eval_strategy", "epoch", "--save_strategy", "epoch")
    file = init(project, *each_epoch, "--output_dir", "out", "--use_cpu", "--report_to", "none")
    assert file["initial"][0]["learning_rate"] == 5e-5
    assert "per_device_eval_batch_size" not in file["space"]
    assert file["on_resume"] == ["--resume_from_checkpoint", "{trial.load}"]
    (trial,) = run(project, trials=1)
    assert trial.checkpoint
    assert not (project / "out").exists()


def test_a_script_that_trains_before_parsing_is_stopped(project):
    source = "import argparse, torch\ntorch.ones(1, requires_grad=True).backward()\n"
    project.write("train.py", source + "argparse.ArgumentParser().parse_args()")
    assert "began to train" in refusal(project)
