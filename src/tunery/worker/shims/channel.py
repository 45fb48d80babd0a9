"""Sends a shim's metrics from the script's process to the worker's `CaptureListener`."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

FOLDER_VARIABLE = "TUNERY_CAPTURE"
CONFIG, SOCKET = "config.json", "socket"


def trial_config() -> dict[str, Any]:
    """Read the trial's config from the file that the worker wrote."""
    with open(os.path.join(os.environ[FOLDER_VARIABLE], CONFIG), encoding="utf-8") as file:
        config: dict[str, Any] = json.load(file)
        return config


def claim() -> None:
    """Tell the worker to stop reading metrics from the script's output. `send` implies it."""
    send({})


def send(
    metrics: Mapping[Any, Any],
    row: str | None = None,
    amends: bool = False,
    step: int | None = None,
    run: str = "",
    is_inner: bool = False,
) -> None:
    """Send the numbers among `metrics`, and wait until the scheduler lets the trial go on.

    A call that holds the objective is a step. One that `amends`, or that has the same `row` as the
    last step, belongs to that step instead. `step` is the script's own, if it gave one. `run`
    names the library's run, and an inner one was started within or after another.
    """
    # Under torchrun, every rank may run the same calls. -1 stands for a lone process.
    if os.environ.get("RANK", "0") not in ("0", "-1"):
        return
    message: dict[str, Any] = {"metrics": numbers_in(metrics), "row": row, "amends": amends}
    message.update(step=step, run=run, is_inner=is_inner)
    # A process that outlives its trial has nobody to tell.
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)
        connection.connect(os.path.join(os.environ[FOLDER_VARIABLE], SOCKET))
        connection.sendall(json.dumps(message).encode() + b"\n")
        connection.recv(1)


def numbers_in(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Return the numbers in nested metrics by dotted name. Numpy and torch scalars count."""
    found: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            found.update(numbers_in(value, f"{prefix}{name}."))
        elif type(value) is int and abs(value) < 2**53:
            found[f"{prefix}{name}"] = value
        elif not isinstance(value, str) and hasattr(type(value), "__float__"):
            # An array of several numbers refuses, each library with an error of its own.
            with suppress(Exception):
                found[f"{prefix}{name}"] = float(value.item() if hasattr(value, "item") else value)
    return found
