"""A torch model that was exported gives its recorded score once its sweep is gone."""

import json
import re
import shutil

import pytest

import tunery as tn

pytestmark = pytest.mark.services

MODEL = """
    import torch

    X = torch.linspace(-1, 1, 64)[:, None]

    class Net(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

        def loss(self):
            return (self(X) - torch.sin(3 * X)).square().mean()
"""
TRAIN = """
    import os, torch, tunery as tn
    from model import Net

    def train(config):
        net = tn.restore() or Net()
        net.settings = {"api_key": os.environ["SERVICE_API_KEY"]}
        for step in tn.steps():
            net.zero_grad()
            net.loss().backward()
            torch.optim.SGD(net.parameters(), config["lr"]).step()
            torch.save({"weights": net.state_dict(), **net.settings}, tn.trial().dir / "last.pt")
            tn.report({"loss": net.loss().item()}, state=net)
"""
CHECK = """
print(state.loss().item())
import torch
state.load_state_dict(torch.load("files/last.pt")["weights"])
print(state.loss().item())
assert "tunery" not in sys.modules
"""


def test_a_torch_model_gives_its_recorded_score(project):
    project.write("model.py", MODEL)
    project.write("train.py", TRAIN)
    project.write("sweep.yaml", "function: train.py:train\nspace: {lr: [0.05, 0.2]}\nworkers: 1")
    flags = ("sweep.yaml", "--minimize", "loss", "--path", "sweep", "--search", "grid")
    env = {"SERVICE_API_KEY": "s3cret-0f-the-service"}
    project.tunery("run", *flags, "--max-steps", 4, "--confirm", "{top: 2, seeds: 2}", env=env)
    project.tunery("run", *flags, "--max-steps", 8, env=env)
    project.tunery("export", "sweep", "-o", "export")
    shutil.rmtree("sweep")

    project.folder = folder = project / "export"
    record = json.loads((folder / "record.json").read_text())
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    scores = list(map(float, project.python("-c", code + CHECK).stdout.split()))
    assert scores == pytest.approx([record["score"]] * 2, rel=1e-6)
    assert (record["checkpoint"]["step"], record["confirmed"]["max_steps"]) == (8, 4)
    assert "for trainings of 4 steps" in record["remarks"][0]
    assert record["runs"][-1]["python"]["packages"]["torch"].startswith("2.")
    assert not any(b"s3cret" in file.read_bytes() for file in folder.rglob("*.p*"))


def test_a_figure_shows_once_in_a_notebook(project, tmp_path_factory, monkeypatch):
    import nbformat
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    tn.simulate(
        lambda config: [(1, {"loss": config["x"]})], {"x": [1, 2]}, minimize="loss", path="s"
    )
    plot = "import tunery as tn\ntn.load('s').plot_history()"
    cells = [plot, f"%matplotlib inline\nimport matplotlib.pyplot\n{plot}"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    home = tmp_path_factory.mktemp("kernel")
    monkeypatch.setenv("IPYTHONDIR", str(home))
    manager = AsyncKernelManager(transport="ipc", ip=str(home / "socket"))
    NotebookClient(notebook, km=manager).execute(cleanup_kc=True)
    for cell in notebook.cells:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
