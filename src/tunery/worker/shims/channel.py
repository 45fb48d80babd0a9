"""A stand-in's way to the worker that started the script."""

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
    with open(os.path.join(os.environ[FOLDER_VARIABLE], CONFIG), encoding="utf-8") as file:
        config: dict[str, Any] = json.load(file)
        return config


def claim() -> None:
    """From now on, what the script prints is not read for metrics. `send` implies it."""
    send({})


def send(
    metrics: Mapping[Any, Any],
    row: str | None = None,
    amends: bool = False,
    step: int | None = None,
    run: str = "",
    is_inner: bool = False,
) -> None:
    """Returns once the scheduler lets the trial go on. Whatever is not a number is left out.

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
    """By dotted name. Scalars of numpy and torch are numbers."""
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
