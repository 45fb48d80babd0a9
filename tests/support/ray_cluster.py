"""A real Ray cluster of three nodes on this machine, whose workers share no disk with the tests."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.network import loopback_only
from support.project import wait_until

ADDRESS = "127.0.0.2:6379"
DASHBOARD = "http://127.0.0.1:8265"
RAY = Path(sys.executable).parent / "ray"
NODE_CPUS, NODE_GPUS, NODE_MEMORY = 4, 2, 4 * 10**9

# A machine has its own processes, mounts and name, and they end when its input closes.
_MACHINE = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_BOOT = """
set -e
hostname "$1"
mkdir "$TMPDIR"
if [ -n "$2" ]; then
    mount -t tmpfs hidden "$2"
    mount --bind "$TMPDIR" "$RAY_TMPDIR/ray"
fi
shift 2
"$@" </dev/null >&2 && echo up && cat
exit
"""
_QUICK_TO_MISS_A_NODE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 20_000,
    "health_check_failure_threshold": 3,
}
_HEAD = [
    *("--head", "--port=6379", "--node-ip-address=127.0.0.2"),
    *("--num-cpus=0", "--num-gpus=0", "--include-dashboard=false"),
]
_FAKE_HEAD = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray")
_AUTOSCALING = {
    "cluster_name": "fake",
    "max_workers": 2,
    "idle_timeout_minutes": 0.05,
    "upscaling_speed": 1.0,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": _FAKE_HEAD,
        "gcs_address": ADDRESS,
    },
    "head_node_type": "ray.head.default",
    "file_mounts_sync_continuously": False,
    **{key: {} for key in ("auth", "docker", "file_mounts")},
    **{key: [] for key in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
    **{f"{key}_commands": [] for key in (*_COMMANDS, "worker_start_ray")},
}
_OBSERVER = """
import json, sys, ray, ray._private.state
ray.init(sys.argv[1], log_to_driver=False, logging_level="ERROR")
for _ in sys.stdin:
    actors = ray._private.state.actors().values()
    groups = ray.util.placement_group_table().values()
    print(json.dumps({
        "actors": [a["ActorClassName"] for a in actors if a["State"] != "DEAD"],
        "groups": [g["name"] for g in groups if g["state"] != "REMOVED"],
        "nodes": [n["NodeID"] for n in ray.nodes() if n["Alive"]],
    }), flush=True)
"""


class RayNetwork:
    """A place for Ray to run, with nothing running in it yet."""

    def __init__(self, network):
        self._network = network
        self._machines = []
        self._observer = None
        self.home = network.home
        # Without this file, Ray asks the clouds' metadata servers where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "made-up-for-tests",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_raylet_start_wait_time_s": "150",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def command(self, *argv):
        return self._network.command(*argv)

    def boot(self, *options, hidden="", env=None):
        """Starts a machine that runs `ray start`, and does not wait for it."""
        assert RAY.exists(), "this needs Ray: pip install 'ray[default]'"
        number = len(self._machines)
        name = f"node-{number}"
        start = [
            *(RAY, "start", *options, f"--object-store-memory={100 * 2**20}"),
            f"--min-worker-port={10_100 + 1000 * number}",
            f"--max-worker-port={11_099 + 1000 * number}",
            "--dashboard-agent-listen-port=0",
        ]
        own = {"TMPDIR": str(self.home / name), "PYTHONPATH": ""} | (env or {})
        environment = self._network.environment(self.env | own)
        for inherited in ("CUDA_VISIBLE_DEVICES", "TUNERY_TEST_PROJECT"):
            environment.pop(inherited, None)
        with (self.home / f"{name}.log").open("w") as log:
            machine = subprocess.Popen(
                self.command(*_MACHINE, "sh", "-c", _BOOT, "boot", name, hidden, *start),
                env=environment,
                cwd=self.home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Linux shares CPUs out by session, and a raylet dies if its agent takes 15 s.
                start_new_session=True,
            )
        self._machines.append(machine)
        return machine

    def await_boot(self, machine):
        log = self.home / f"node-{self._machines.index(machine)}.log"
        assert machine.stdout.readline() == b"up\n", log.read_text()

    def start_autoscaler(self, resources):
        """A head whose autoscaler has one type of node, which it starts beside itself."""
        node = resources | {"object_store_memory": 100 * 2**20}
        types = {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "node": {"resources": node, "node_config": {}, "min_workers": 0, "max_workers": 2},
        }
        config = self.home / "autoscaling.yaml"
        config.write_text(json.dumps(_AUTOSCALING | {"available_node_types": types}))
        env = {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD,
        }
        self.await_boot(self.boot(*_HEAD, f"--autoscaling-config={config}", env=env))

    def process_names(self):
        names = set()
        for machine in self._machines:
            for process in _processes(machine):
                with suppress(psutil.Error):
                    names.add(process.name())
        return names

    def look(self):
        """Return the live "actors", placement "groups" and "nodes"."""
        if not self._observer:
            self._observer = subprocess.Popen(
                self.command(sys.executable, "-c", _OBSERVER, ADDRESS),
                env=self._network.environment(self.env),
                cwd=self.home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        self._observer.stdin.write(b"\n")
        self._observer.stdin.flush()
        # Ray prints notices of its own.
        answers = (line for line in self._observer.stdout if line.startswith(b'{"actors"'))
        return json.loads(next(answers))

    def leftovers(self):
        """Return the live actors and placement groups, and Tunery's processes on the nodes."""
        seen = self.look()
        strays = [
            process.pid for machine in self._machines for process in _tunery_processes(machine)
        ]
        return seen["actors"] + seen["groups"] + strays

    def switch_off(self):
        if self._observer:
            self._observer.kill()
            self._observer.communicate()
        for machine in self._machines:
            _kill(machine)


class RayCluster(RayNetwork):
    def __init__(self, network, hidden, has_dashboard):
        super().__init__(network)
        self._has_dashboard = has_dashboard
        self._hidden = hidden
        self.executor = {"name": "ray", "address": ADDRESS}

    def start(self):
        head = self.boot(
            *_HEAD,
            "--ray-client-server-port=10001",
            f"--include-dashboard={self._has_dashboard}",
            f"--system-config={json.dumps(_QUICK_TO_MISS_A_NODE)}",
            # Ray Client's server forks for each client, and gRPC's handlers can crash the child.
            env={"GRPC_ENABLE_FORK_SUPPORT": "0"},
        )
        self.await_boot(head)
        for node in [self._boot_node(), self._boot_node()]:
            self.await_boot(node)
        wait_until(lambda: len(self.look()["nodes"]) == 3)

    def lose_machine(self, name=None):
        """Kills that node, or one that runs a trial, with all its processes. Adds a fresh one."""
        if name:
            _kill(self._machines[int(name.removeprefix("node-"))])
        else:
            _kill(wait_until(lambda: next(filter(_runs_a_trial, self._machines), None)))
        self.add_node()

    def add_node(self, *options, hidden=None):
        self.await_boot(self._boot_node(*options, hidden=hidden))

    def _boot_node(self, *options, hidden=None):
        return self.boot(
            *options,
            *(f"--address={ADDRESS}", f"--node-ip-address=127.0.0.{10 + len(self._machines)}"),
            *(f"--num-cpus={NODE_CPUS}", f"--num-gpus={NODE_GPUS}", f"--memory={NODE_MEMORY}"),
            hidden=hidden or self._hidden,
            env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"},
        )


def _processes(machine):
    with suppress(psutil.Error):
        if machine.poll() is None:
            return psutil.Process(machine.pid).children(recursive=True)
    return []


def _tunery_processes(machine):
    """Return the fork servers and workers on a machine."""
    found = []
    for process in _processes(machine):
        with suppress(psutil.Error):
            if "tunery.worker" in " ".join(process.cmdline()):
                found.append(process)
    return found


def _runs_a_trial(machine):
    with suppress(psutil.Error):
        return any(process.children() for process in _tunery_processes(machine))
    return False


def _kill(machine):
    """Kill a machine. Its processes all end with its first one, and `unshare` waits for that."""
    for first in _processes(machine)[:1]:
        with suppress(psutil.Error):
            first.kill()
    if machine.returncode is None:
        machine.communicate()


@contextmanager
def ray_network():
    with loopback_only() as network:
        place = RayNetwork(network)
        try:
            yield place
        finally:
            place.switch_off()


@contextmanager
def ray_cluster(hidden: Path, has_dashboard=False):
    """A head with no CPUs, and two nodes with fake GPUs that can't see the folder `hidden`."""
    with loopback_only() as network:
        cluster = RayCluster(network, hidden, has_dashboard)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.switch_off()
