"""Setting up distributed training in a launched job, as `distribution_strategy="auto"` asks.

It finds the job's machines, and prepares TensorFlow, Keras, JAX or PyTorch for the script.
"""

import importlib.util
import inspect
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from tunery.cloud._inside.tpu import has_tpu, wait_for_tpu
from tunery.cloud._script import LibraryUsage
from tunery.executors.local.machine import capacity
from tunery.jobs.supervision import PEERS
from tunery.model.errors import InputError
from tunery.model.launched_job import RANK
from tunery.transport.messages import Listening
from tunery.worker.rendezvous import free_port, variables_for

# The pools that train, in the order of their ranks. The first three are names for the primary.
_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")

KERAS_3 = ("keras", "keras_tuner", "tunery.integrations.keras", "tunery.integrations.keras_tuner")
"""The modules that use the `keras` package, whatever `tf.keras` stands for."""
_KERAS = (*KERAS_3, "tensorflow.keras", "tf_keras")

_OWN_STRATEGY = ("tensorflow*.distribute.*[a-zU]Strategy", "tunery.cloud.wait_for_tpu")
"""The names which show that a script creates its own TensorFlow strategy."""
# TensorFlow refuses these once a strategy exists.
_DEVICE_SETTINGS = (
    "tensorflow.config*.set_memory_growth",
    "tensorflow.config*.set_visible_devices",
    "tensorflow.config*.set_*_device_configuration",
    "tensorflow.config.threading.set_*",
)


class JobMachines(NamedTuple):
    """The machines of this job, and the rank of this one."""

    rank: int
    peers: list[Listening]
    """Every machine's address in order of rank, including this machine's."""

    @property
    def are_several(self) -> bool:
        return len(self.peers) > 1


class _TfTask(msgspec.Struct):
    type: str = ""
    index: int = 0


class _TfCluster(msgspec.Struct):
    """The JSON in `TF_CONFIG` or in Vertex AI's `CLUSTER_SPEC`."""

    cluster: dict[str, list[str]] = {}
    task: _TfTask = msgspec.field(default_factory=_TfTask)


def machines_in(variables: Mapping[str, str]) -> JobMachines:
    """Read the job's machines from the environment variables that its service set."""
    name = next((name for name in (PEERS, "CLUSTER_SPEC", "TF_CONFIG") if variables.get(name)), "")
    try:
        if name == PEERS:
            rank, addresses = int(variables.get(RANK, "")), variables[PEERS].split(",")
        else:
            rank, addresses = _read_cluster(variables[name] if name else "{}")
        peers = [_peer(address) for address in addresses] or [Listening("127.0.0.1", free_port())]
        if not 0 <= rank < len(peers):
            raise ValueError(f"there is no rank {rank} among {len(peers)}")
    except (ValueError, msgspec.DecodeError) as error:
        named = f"{PEERS} and {RANK}" if name == PEERS else name
        raise InputError(
            f"the job's machines can't be read from {named}: {error}. That is for the service "
            "to set, so leave it out of the job's and the image's variables."
        ) from None
    return JobMachines(rank, peers)


def _read_cluster(text: str) -> tuple[int, list[str]]:
    """Return this machine's rank and every machine's address, from `_TfCluster` JSON."""
    spec = msgspec.json.decode(text, type=_TfCluster)
    tasks = {
        (pool, index): address
        for pool in _POOLS
        for index, address in enumerate(spec.cluster.get(pool, ()))
    }
    this_task = spec.task.type, spec.task.index
    if spec.cluster and this_task not in tasks:
        raise ValueError(f"{spec.task.type!r} {spec.task.index} is not its chief or a worker")
    return list(tasks).index(this_task) if tasks else 0, list(tasks.values())


def _peer(address: str) -> Listening:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"{address!r} is not host:port")
    return Listening(host.strip("[]"), int(port))


def wait_for_names(machines: JobMachines, patience: float = 600, interval: float = 1) -> None:
    """Wait up to `patience` seconds until every machine's host name resolves.

    A cluster publishes a machine's name only once it has started, and gloo looks it up just once.
    """
    missing = [peer.host for peer in machines.peers if not _resolves(peer.host)]
    if missing:
        print(f"Waiting for the job's other machines: {', '.join(missing)}.", file=sys.stderr)
    deadline = time.monotonic() + patience
    while missing and time.monotonic() < deadline:
        time.sleep(interval)
        missing = [host for host in missing if not _resolves(host)]
    if missing:  # This is no error, as a machine that has done its work loses its name too.
        print(f"Going on without an address for {', '.join(missing)}.", file=sys.stderr)


def _resolves(host: str) -> bool:
    try:
        socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return True


def set_up(usage: LibraryUsage, machines: JobMachines) -> None:
    """Set the variables for distributed training, and configure the framework on its import."""
    os.environ.update(_variables(usage, machines))

    def start_backend() -> None:
        keras = sys.modules.get("keras")
        backend = keras.backend.backend() if keras else "tensorflow"
        if backend == "tensorflow":
            set_tensorflow_strategy(usage, machines)
        elif backend == "jax":
            start_jax(usage, machines)

    # TensorFlow comes last, since scripts for the others often read their data with it.
    if usage.has("jax"):
        after_import(["jax"], lambda: start_jax(usage, machines))
    elif usage.has(*_KERAS) or (usage.has("tensorflow") and not usage.has("torch")):
        choose_keras(usage, machines)
        after_import(["tensorflow", "keras", "tf_keras"], start_backend)


def _variables(usage: LibraryUsage, machines: JobMachines) -> dict[str, str]:
    """Return the environment variables that tell frameworks about the job's machines."""
    # Some libraries take these for a sign of a launcher, and would then use only one GPU.
    if not (machines.are_several or _uses_torch_distributed(usage)):
        return {}
    variables = variables_for(machines.peers, machines.rank) | {"NODE_RANK": str(machines.rank)}
    # Keep the service's TF_CONFIG if it agrees. It may name a `chief`, which scripts look for.
    from_service = {"TF_CONFIG": os.environ.get("TF_CONFIG", "")}
    if not machines.are_several or machines_in(from_service) == machines:
        del variables["TF_CONFIG"]
    if _starts_own_processes(usage):
        del variables["LOCAL_RANK"], variables["LOCAL_WORLD_SIZE"]
    return variables


def choose_keras(usage: LibraryUsage, machines: JobMachines) -> None:
    """Make `tf.keras` mean tf-keras if the script needs it to `fit` on several machines.

    Keras 3 can't do that. The choice must be made before TensorFlow is imported.
    """
    fits_tf_keras = usage.has("tensorflow.keras") and "fit" in usage.attributes
    is_free = "TF_USE_LEGACY_KERAS" not in os.environ and not usage.has(*KERAS_3)
    if machines.are_several and fits_tf_keras and is_free and find_spec("tf_keras"):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        _say("tf.keras is tf-keras in this job, since Keras 3 can't `fit` on several machines.")


def keras_advice_for(error: BaseException) -> str | None:
    """Return advice if the error comes from Keras 3's `fit` on several machines, or else None."""
    is_symptom = "value (PerReplica" in str(error) or "Invalid reduction dimension" in str(error)
    if not (is_symptom and "keras" in sys.modules and "TF_CONFIG" in os.environ):
        return None
    return (
        "\nKeras 3 can't `fit` on several machines with TensorFlow. Add tf-keras to the job's "
        "requirements and reach Keras only as `tf.keras`, or train in a loop of your own, or "
        "launch with worker_count=0 on one machine with several GPUs."
    )


def set_tensorflow_strategy(usage: LibraryUsage, machines: JobMachines) -> None:
    """Set a global strategy that suits the hardware, unless the script sets up its own devices."""
    import tensorflow as tf

    if usage.has(*_OWN_STRATEGY):
        return
    if usage.has(*_DEVICE_SETTINGS):
        kind = "MultiWorkerMirroredStrategy" if machines.are_several else "MirroredStrategy"
        _say(
            "No TensorFlow strategy is set, since the script's `tf.config` calls must come first. "
            "To train on more than one device, follow them with "
            f"tf.distribute.experimental_set_strategy(tf.distribute.{kind}())."
        )
        return
    kind, *arguments = _choose_strategy(machines)
    strategy = getattr(tf.distribute, kind)(*arguments)
    tf.distribute.experimental_set_strategy(strategy)
    _keep_strategy_across_resets(strategy)
    _say(f"TensorFlow's strategy is {kind}.")


def _choose_strategy(machines: JobMachines) -> tuple[str] | tuple[str, Any]:
    """Return the name of the strategy's class, followed by its argument if it has one.

    For a TPU, also connect to it and initialize it.
    """
    import tensorflow as tf

    if resolver := wait_for_tpu():
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return "TPUStrategy", resolver
    if machines.are_several:
        return ("MultiWorkerMirroredStrategy",)
    gpus = len(tf.config.list_physical_devices("GPU"))
    if gpus > 1:
        return ("MirroredStrategy",)
    return "OneDeviceStrategy", "/gpu:0" if gpus else "/cpu:0"


def _keep_strategy_across_resets(strategy: Any) -> None:
    """Set the strategy again whenever TensorFlow's default graph is reset.

    That graph holds the strategy, and Keras's `clear_session` throws it away.
    """
    import tensorflow as tf

    reset = tf.compat.v1.reset_default_graph

    def reset_and_keep_strategy() -> None:
        tf.distribute.experimental_set_strategy(None)
        reset()
        tf.distribute.experimental_set_strategy(strategy)

    for module in (tf.compat.v1, tf.compat.v2.compat.v1):  # For Keras 3, and for tf-keras.
        module.reset_default_graph = reset_and_keep_strategy


def _say(notice: str) -> None:
    print(notice, file=sys.stderr)


def _uses_torch_distributed(usage: LibraryUsage) -> bool:
    return usage.has(
        "torch.distributed",
        "torch.nn.parallel.DistributedDataParallel",
        "tunery.integrations.torch.distribute",
    )


def _starts_own_processes(usage: LibraryUsage) -> bool:
    return usage.has(
        "torch.multiprocessing.spawn",
        "torch.multiprocessing.start_processes",
        "torch.multiprocessing.Process",
        "lightning",
        "pytorch_lightning",
    )


def torchrun_process_count(usage: LibraryUsage, machines: JobMachines) -> int | None:
    """Return how many processes torchrun should start, or None to run the script in this one."""
    # A shared Oracle keeps one process of each machine in step.
    if (
        not _uses_torch_distributed(usage)
        or _starts_own_processes(usage)
        or usage.has("tunery.Oracle")
    ):
        return None
    gpus = len(capacity().devices)
    # With several machines, even one GPU needs torchrun. The other machines may have more, and
    # their torchruns count the processes together.
    return gpus if gpus > 1 or (gpus and machines.are_several) else None


def run_with_torchrun(count: int, command: list[str], machines: JobMachines) -> int:
    """Run the script in `count` processes under torchrun, and return the exit status."""
    options = {
        "nnodes": len(machines.peers),
        "node-rank": machines.rank,
        "nproc-per-node": count,
        "master-addr": machines.peers[0].host,
        "master-port": machines.peers[0].port,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    torchrun = subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *flags, "--", *command]
    )
    received: list[int] = []

    def forward_signal(number: int, _: object) -> None:
        received.append(number)
        torchrun.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward_signal)
    status = torchrun.wait()
    if received:
        return 128 + received[0]
    return status if status >= 0 else 128 - status


def start_jax(usage: LibraryUsage, machines: JobMachines) -> None:
    """Connect JAX to the job's other machines.

    If the script does that itself, only supply the arguments that it leaves out.
    """
    import jax

    if has_tpu() and not machines.are_several:
        return  # JAX knows a TPU's hosts better.
    initialize = jax.distributed.initialize
    defaults = {
        "coordinator_address": variables_for(machines.peers, 0)["JAX_COORDINATOR_ADDRESS"],
        "num_processes": len(machines.peers),
        "process_id": machines.rank,
        # Under Slurm it would take a process for each GPU, and leave the other GPUs idle.
        "cluster_detection_method": "deactivate",
    }

    @wraps(initialize)
    def initialize_in_job(*args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(initialize).bind(*args, **kwargs).arguments
        initialize(
            **defaults | {name: value for name, value in arguments.items() if value is not None}
        )

    if usage.has("jax.distributed.initialize", "keras.distribution.initialize"):
        jax.distributed.initialize = initialize_in_job
    elif machines.are_several:
        initialize(**defaults)


def exit_now_if_jax_would_hang(status: int) -> None:
    """Exit at once after a failure if JAX is connected to other machines.

    In a normal exit, JAX would wait five minutes for them, while they wait for this one.
    """
    distributed = sys.modules.get("jax.distributed")
    if status and distributed and distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def after_import(names: Collection[str], callback: Callable[[], None]) -> None:
    """Call `callback` once, as soon as one of these packages has been fully imported."""
    if any(name in sys.modules for name in names):
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(names, callback))


class _ImportHook:
    """A finder for `sys.meta_path` that wraps the loaders of the named packages."""

    def __init__(self, names: Collection[str], callback: Callable[[], None]) -> None:
        self.callback = callback
        self.is_idle = False
        self._names = names

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if self.is_idle or name not in self._names:
            return None
        self.is_idle = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_idle = False
        # Wait for the loader to run, as libraries often only check that a framework exists.
        if spec and spec.loader:
            spec.loader = _HookedLoader(spec, spec.loader, self)
        return spec


class _HookedLoader(Loader):
    """A loader that runs the real loader, and then the hook's callback."""

    def __init__(self, spec: ModuleSpec, loader: Loader, hook: _ImportHook) -> None:
        self._spec = spec
        self._loader = loader
        self._hook = hook

    def exec_module(self, module: ModuleType) -> None:
        self._hook.is_idle = True  # These packages import each other.
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._hook.callback()
