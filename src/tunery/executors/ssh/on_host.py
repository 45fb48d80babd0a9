"""Surveys an SSH host, and runs the agent there. `bootstrap.py` calls this once Tunery is there."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from tunery.executors.local.machine import capacity
from tunery.executors.remote.agent import Agent, leave_on_signals, own_offer
from tunery.executors.ssh.bootstrap import Dialogue
from tunery.model.errors import TuneryError
from tunery.model.resources import Capacity
from tunery.transport.stream import StreamConnector

_NOTICE = 30.0
"""Seconds that trials have to save, after the agent is told to stop."""
_DESKTOP_MEBIBYTES = 1024
"""A desktop may take this much of a GPU's memory, or a tenth of it, without making it busy."""


class Survey(Struct):
    """What a host has for the sweep. `free` leaves out the GPUs that are `busy`."""

    free: Capacity
    busy: tuple[str, ...]


def serve(dialogue: Dialogue, cache: Path) -> None:
    """Tell the controller what this machine has. If it then asks, run trials until it is gone."""
    _put_python_on_path(cache)
    whole = capacity()
    busy = busy_gpus(whole.devices)
    free = replace(whole, devices=tuple(each for each in whole.devices if each not in busy))
    if busy:  # A trial that asks for no GPUs sees all that the agent does.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(free.devices)
    # Have CUDA number the GPUs as nvidia-smi does.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    dialogue.say(to_builtins(Survey(free, busy)))
    name, patience = dialogue.hear()
    offer = replace(own_offer(free), node=name)
    agent = Agent(StreamConnector(dialogue.descriptors, patience), offer)
    leave_on_signals(agent, _NOTICE)
    with suppress(TuneryError):  # The controller has been told, or is gone.
        agent.run(patience=0)


def busy_gpus(devices: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of the NVIDIA GPUs that a process computes on, or whose memory is in use.

    In a container, other users' processes are hidden, and only their memory shows.
    """
    if not (devices and shutil.which("nvidia-smi")):
        return ()
    computing = {row[0] for row in _ask_nvidia("--query-compute-apps=gpu_uuid")}
    busy: list[str] = []
    for index, uuid, used, total in _ask_nvidia("--query-gpu=index,uuid,memory.used,memory.total"):
        is_filled = used.isdigit() and int(used) > max(_DESKTOP_MEBIBYTES, int(total) / 10)
        if is_filled or uuid in computing:
            busy += [each for each in devices if each == index or uuid.startswith(each)]
    return tuple(busy)


def _ask_nvidia(query: str) -> list[list[str]]:
    """Return the rows of an `nvidia-smi` query. Exit if it fails, as any GPU may then be busy."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        sys.exit(f"`nvidia-smi {query}` fails there, so Tunery can't tell which GPUs are free.")
    return [[cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines() if line]


def _put_python_on_path(cache: Path) -> None:
    """Make `python` and `python3` mean this interpreter, and its programs be found."""
    path, own = os.environ.get("PATH", os.defpath).split(os.pathsep), Path(sys.executable).parent
    is_virtual = sys.prefix != sys.base_prefix
    if is_virtual or str(own) not in path:
        path.insert(0, str(own))
    # A virtual environment has both names, and a link from outside would not find it.
    if not is_virtual:
        links = cache / f"python-{sha256(os.fsencode(sys.executable)).hexdigest()[:16]}"
        links.mkdir(exist_ok=True)
        for name in ("python", "python3"):
            with suppress(FileExistsError):
                (links / name).symlink_to(sys.executable)
        path.insert(0, str(links))
    os.environ["PATH"] = os.pathsep.join(path)
