"""Adds to old_sweeps/ the sweeps that it lacks in the current format. It replaces none.

Each is a real sweep that was killed in mid-run, in a zip file with its code and what it showed.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import tunery as tn
from tunery.model.launched_job import LaunchedJob
from tunery.record.migrations import current_format
from tunery.results.opening import open_sweep

ARCHIVES = Path(__file__).parent / "old_sweeps"
# A mirror's record holds its own path, so that must be the same on every machine.
SCRATCH = Path("/tmp/tunery-old-sweeps")
# A record holds the path of its Python too, so the sweeps reach that through a link.
ENVIRONMENT = SCRATCH / "environment"
PYTHON = ENVIRONMENT / Path(sys.executable).relative_to(sys.prefix)

TRAIN = """\
import os, random, time
import tunery as tn

class Model:
    steps = 0

def train(config):
    model = tn.restore() or Model()
    for step in tn.steps():
        with open("steps.txt", "a") as file:
            print(tn.trial().id, step, file=file)
        time.sleep(float(os.environ.get("PACE", 0)))
        model.steps += 1
        assert model.steps == step
        loss = (config["x"] - 0.3) ** 2 + 1 / step + random.random() / 1000
        tn.report({"loss": loss}, state=model)
"""
SCRIPT = f"""{TRAIN}
options = dict(minimize="loss", trials=12, max_steps=6, workers=2, seed=1, quiet=True, path="sweep")
if "TUNERY_CLONE" in os.environ:
    options["on_change"] = "continue"  # Its storage has moved.
tn.run(train, dict(x=tn.Float(0, 1)), keep="all", **options)
"""
DRAWING = TRAIN.replace(
    "    model = tn.restore()",
    """\
    config = {"x": tn.suggest("x", tn.Float(0, 1))}
    if tn.suggest("shape", [(1, 2), None]):
        tn.suggest("depth", tn.Int(1, 3))
    model = tn.restore()""",
)
SHELL = """\
step=0
[ -z "$4" ] || step=$(cat "$4/step")
while [ "$step" -lt "$2" ]; do
    step=$((step + 1))
    echo "$1 $step" >> steps.txt
    sleep "${PACE:-0}"
    echo "loss=$PARAM_X"
done
echo "$step" > "$3/step"
"""

# By name: the scheduler's arguments, and whether it pauses trials.
SCHEDULERS = {
    "adaptive": ({}, True),
    "fifo": ({}, False),
    "asha": ({"promote": True}, True),
    "hyperband": ({"max_t": 6, "reduction_factor": 2}, True),
    "bohb": ({"max_t": 6, "reduction_factor": 2}, True),
    "median": ({"hard_stop": False, "min_samples_required": 1}, True),
    "bandit": ({"slack_amount": 0.05}, False),
    "median_stopping": ({}, False),
    "truncation_selection": ({"truncation_percentage": 50}, False),
    "wandb_hyperband": ({"min_iter": 2, "eta": 2}, False),
    "pbt": ({"hyperparam_mutations": ["x"], "perturbation_interval": 2}, True),
    "pb2": ({"hyperparam_bounds": ["x"], "perturbation_interval": 2}, True),
    "replay": ({"schedule": [{"step": s, "config": {"x": 1 / (s + 1)}} for s in (0, 2)]}, False),
}


def sweep_file(**settings):
    usual = {"space": {"x": {"float": [0, 1]}}, "minimize": "loss", "trials": 6, "max_steps": 6}
    return json.dumps(usual | {"workers": 2, "seed": 1, "path": "sweep"} | settings)


def cases():
    """Each one's name, its files, and whether it pauses trials."""
    for name, (arguments, pauses) in SCHEDULERS.items():
        settings = {"function": "train.py:train", "scheduler": {"name": name, **arguments}}
        settings["trials"] = {"replay": 1, "hyperband": 8, "asha": 12, "adaptive": 12}.get(name, 6)
        yield name, {"train.py": TRAIN, "sweep.json": sweep_file(**settings)}, pauses
    command = "sh train.sh {trial.id} {trial.until} {trial.save} {trial.load}"
    yield "command", {"train.sh": SHELL, "sweep.json": sweep_file(command=command, trials=12)}, True
    drawing = sweep_file(function="train.py:train", space=None, trials=12)
    yield "drawing", {"train.py": DRAWING, "sweep.json": drawing}, True
    yield "script", {"tune.py": SCRIPT}, True
    yield "mirror", {"tune.py": SCRIPT}, True


def launched(folder, launch):
    """The environment of a launch's only job."""
    storage = str(folder / "storage")
    job = LaunchedJob(launch=launch, index=0, count=1, announced="sweep", cpus=2, storage=storage)
    return job.variables() | {"TUNERY_TUNER_ID": "first"}


def place_in(folder):
    return folder / ("storage/sweep" if folder.name == "mirror" else "sweep")


def is_in_mid_run(source, pauses):
    with source.reading() as sweep_state:
        trials = sweep_state.trials
        return (
            any(trial.status == "running" and trial.latest for trial in trials)
            and (not pauses or any(trial.status == "paused" and trial.latest for trial in trials))
            and (
                len(trials) == 1
                or sweep_state.counts["completed"] + sweep_state.counts["stopped"] > 0
            )
        )


def run_and_kill(folder, pauses):
    env = os.environ | {"PACE": "0.4", "TMPDIR": str(SCRATCH)}
    env |= launched(folder, "old") if folder.name == "mirror" else {}
    is_script = (folder / "tune.py").exists()
    words = ["tune.py"] if is_script else ["-m", "tunery", "run", "sweep.json", "--quiet"]
    with subprocess.Popen([PYTHON, "-B", *words], cwd=folder, env=env) as controller:
        while controller.poll() is None:
            time.sleep(0.05)
            with suppress(tn.TuneryError):
                if is_in_mid_run(open_sweep(place_in(folder)), pauses):
                    controller.kill()
    for claim in folder.glob("storage/sweep/claims/*"):  # Long ago, whatever a test's clock says.
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"time": 1}))
    while (source := open_sweep(place_in(folder))).is_live:
        time.sleep(0.05)
    assert is_in_mid_run(source, pauses), f"{folder.name} was not caught in mid-run. Run this again"


def make(name, files, pauses):
    archive, folder = ARCHIVES / f"format-{current_format()}" / f"{name}.zip", SCRATCH / name
    if archive.exists():
        return
    folder.mkdir(parents=True)
    for file, text in files.items():
        (folder / file).write_text(text)
    run_and_kill(folder, pauses)

    words = [sys.executable, "-m", "tunery", "trials", place_in(folder), "--json"]
    (folder / "trials.json").write_bytes(subprocess.check_output(words))
    histories = [trial.history for trial in tn.load(place_in(folder)).trials]
    (folder / "histories.json").write_text(json.dumps(histories))
    (folder / "steps.txt").unlink()
    for lock in folder.glob("sweep/sweep.lock"):
        lock.write_text(lock.read_text().replace(socket.gethostname(), "elsewhere"))
    pack(folder, archive)


def pack(folder, archive):
    names = [socket.gethostname(), str(Path.home()), sys.prefix, str(Path(tn.__file__).parent)]
    names = [name for name in names if len(name) > 3]  # A shorter one turns up in random bytes.
    own = re.compile("|".join(rf"{re.escape(name)}\b" for name in names).encode())
    paths = sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    for file in filter(Path.is_file, paths):
        assert not own.search(file.read_bytes()), (
            f"{file} holds this machine's name or one of its paths"
        )
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_LZMA) as packed:
        for path in paths:
            packed.write(path, path.relative_to(folder))


if __name__ == "__main__":
    SCRATCH.mkdir()
    try:
        ENVIRONMENT.symlink_to(sys.prefix)
        with ThreadPoolExecutor(3) as pool:
            made = [pool.submit(make, *case) for case in cases()]
        for each in made:
            each.result()
    finally:
        shutil.rmtree(SCRATCH)
