"""Finding a launched job's TPU, which is either a separate node or the chips of a TPU VM."""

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
"""Google's PCI vendor id."""
# Google's disks and network cards have the same vendor.
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class TpuError(TuneryError, RuntimeError):
    """The TPU did not become ready."""


class _TpuNode(msgspec.Struct):
    """The JSON in `TPU_CONFIG`."""

    tpu_node_name: str
    zone: str | None = None
    project: str | None = None


def wait_for_tpu(tries: int = 40, interval: float = 10) -> Any:
    """Wait until the job's TPU is ready, so that the script can create its own TPU strategy.

    The chips of a TPU VM are ready at once. A node that `TPU_CONFIG` names is ready when it has
    a worker.

    Args:
        tries: How many times to check the node.
        interval: The seconds to wait between two checks.

    Returns:
        TensorFlow's `TPUClusterResolver` for the TPU, or None if the job has no TPU.

    Raises:
        TuneryError: The node never had a worker. The error is also a `RuntimeError`, and its
            cause is the last error from the node.

    Example:
        ```python
        import tensorflow as tf
        import tunery.cloud

        if resolver := tunery.cloud.wait_for_tpu():
            tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
            strategy = tf.distribute.TPUStrategy(resolver)
        ```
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
        except Exception as error:  # Until the node exists, its client raises many kinds.
            last_error = error
    cause = f" The last error was {type(last_error).__name__}: {last_error}" if last_error else ""
    raise TpuError(
        f"the TPU {node.tpu_node_name!r} had no worker after {tries} tries, {interval:g} s apart. "
        f"Check its state and the project's quota.{cause}"
    ) from last_error


def has_tpu() -> bool:
    """Return True if the environment names a TPU, or this machine has TPU chips."""
    is_named = os.environ.get("TPU_CONFIG") or os.environ.get("TPU_ACCELERATOR_TYPE")
    return bool(is_named) or any(map(_is_chip, _PCI_DEVICES.glob("*")))


def _is_chip(device: Path) -> bool:
    with suppress(OSError):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        return vendor == _GOOGLE and model in _TPU_CHIPS
    return False


def _node() -> _TpuNode | None:
    """Return the node that `TPU_CONFIG` names, or None if it is not set."""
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
