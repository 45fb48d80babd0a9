"""Finds the job's TPU: a node that is still starting, or the chips of a TPU VM."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tunery.model.errors import InputError, TuneryError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# Google's disks and network cards have the same vendor.
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class TpuError(TuneryError, RuntimeError):
    """The TPU did not become ready."""


class _TpuNode(msgspec.Struct):
    tpu_node_name: str
    zone: str | None = None
    project: str | None = None


def wait_for_tpu(tries: int = 40, interval: float = 10) -> Any:
    """TensorFlow's `TPUClusterResolver` for the job's TPU, or None if the job has none.

    A TPU VM's is ready at once. The node that `TPU_CONFIG` names is asked up to `tries` times,
    `interval` seconds apart, until it has a worker.

    Raises:
        TuneryError: The node never had a worker. It is a `RuntimeError` too, and its cause is the
            last error.
    """
    if not isinstance(tries, int) or tries < 1:
        raise InputError(f"must be a whole number, 1 or more, not {tries!r}.", ("tries",))
    if not isinstance(interval, int | float) or not 0 <= interval < math.inf:
        raise InputError(f"must be seconds, 0 or more, not {interval!r}.", ("interval",))
    if not has_tpu():
        return None
    node = _node()
    make_resolver = _tensorflow().distribute.cluster_resolver.TPUClusterResolver
    if node is None:
        return make_resolver(tpu="local")
    last_error = None
    for number in range(tries):
        if number:
            time.sleep(interval)
        try:
            resolver = make_resolver(tpu=node.tpu_node_name, zone=node.zone, project=node.project)
            if resolver.cluster_spec().as_dict().get("worker"):
                return resolver
        except Exception as error:  # Until the node exists, its client raises all sorts.
            last_error = error
    cause = f" The last error was {type(last_error).__name__}: {last_error}" if last_error else ""
    raise TpuError(
        f"the TPU {node.tpu_node_name!r} had no worker after {tries} tries, {interval:g} s apart. "
        f"Check its state and the project's quota.{cause}"
    ) from last_error


def has_tpu() -> bool:
    is_named = os.environ.get("TPU_CONFIG") or os.environ.get("TPU_ACCELERATOR_TYPE")
    return bool(is_named) or any(map(_is_chip, _PCI_DEVICES.glob("*")))


def _is_chip(device: Path) -> bool:
    with suppress(OSError):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        return vendor == _GOOGLE and model in _TPU_CHIPS
    return False


def _node() -> _TpuNode | None:
    if not (text := os.environ.get("TPU_CONFIG")):
        return None
    try:
        return msgspec.json.decode(text, type=_TpuNode)
    except msgspec.DecodeError as error:
        raise InputError(
            f"TPU_CONFIG can't be read: {error}. It must be JSON with tpu_node_name, zone and "
            "project. On a TPU VM, unset it."
        ) from None


def _tensorflow() -> Any:
    try:
        import tensorflow
    except ImportError:
        raise InputError(
            "wait_for_tpu gives TensorFlow's resolver, and TensorFlow is not installed. Add it to "
            "the job's requirements. JAX and torch find a TPU VM's chips by themselves."
        ) from None
    return tensorflow
