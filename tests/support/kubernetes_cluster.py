"""Real Kubernetes with one node that runs pods, a registry, DNS and S3. It needs root.

It has a network, mounts and process ids of its own: nothing reaches the outside, the kubelet's
changes to the system stay inside, and all ends with its first process.
"""

import ctypes
import fcntl
import json
import os
import secrets
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support import debian, images, storage
from support.project import wait_until

VERSION = "1.34"
NODE = "localhost"
BRIDGE = "10.88.0.1"
"""The node's address, where pods and the tests' own processes both find DNS and S3."""
SERVER = "https://10.96.0.1:443"
"""As pods know it. There is no kube-proxy, so it listens there itself."""
BUCKET = "sweeps"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunery-tests")
_PROGRAMS = _CACHE / "kubernetes" / "bin"
_CONDA = [*(f"kubernetes-{part}={VERSION}" for part in ("server", "node")), "etcd", "coredns"]
_DEBIAN = {
    "/usr/bin/containerd": "containerd",
    "/usr/lib/cni/bridge": "containernetworking-plugins",
    "/usr/bin/openssl": "openssl",
}
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_S3_PORT = 9000

# The kubelet sets these four for the whole machine, unless they already read as it wants.
_HOLD = f"""
set -e
ip link set lo up
ip addr add 10.96.0.1/32 dev lo
ip link add cni0 type bridge
ip addr add {BRIDGE}/24 dev cni0
ip link set cni0 address 02:00:00:00:00:01 up
mount --make-rshared /
mkdir lib log
mount --bind lib /var/lib
mount --bind log /var/log
mount -t tmpfs tmpfs /run
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
    file=$(basename "${{setting%=*}}")
    echo "${{setting#*=}}" > "$file"
    mount --bind "$file" "/proc/sys/${{setting%=*}}"
done
echo up
cat || true
"""
_CONTAINERD = """\
version = 2
root = "/run/containerd-images"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{home}/cni"}}
"""
_CNI = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "cni0",
            "ipam": {
                "type": "host-local",
                "subnet": "10.88.0.0/24",
                "routes": [{"dst": "10.96.0.1/32", "gw": BRIDGE}],
            },
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "clusterDNS": [BRIDGE],
    "clusterDomain": "cluster.local",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "100Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
}
_BUILD = f"""
from tunery.images.builders import local_builder, publish
from tunery.images.context import BuildContext, ImageRecipe
context = BuildContext(ImageRecipe(parent="{images.PARENT}", extras=["s3"]))
image = context.image_in("{images.REGISTRY}/worker")
print(publish(context, image, local_builder("buildah"), None, lambda line: None))
"""
_COREFILE = f"""\
. {{
    bind {BRIDGE}
    kubernetes cluster.local {{
        kubeconfig kubeconfig test
    }}
}}
"""


class KubernetesCluster:
    """The node has 4 fake GPUs. `env` leads a process of `command` to the cluster and to S3.

    `image` has Tunery, and is in the registry.
    """

    def __init__(self, holder, home):
        self._holder = holder
        self._pid = psutil.Process(holder.pid).children()[0].pid
        self.home = home
        self._token = secrets.token_hex(16)
        self._daemons = {}
        self.image = None
        self.s3 = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": storage.AWS_SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{BRIDGE}:{_S3_PORT}",
        }
        self.env = self.s3 | {"KUBECONFIG": str(home / "kubeconfig")}

    def command(self, *argv):
        """Return the command line that runs `argv` with its own mounts, so it can build images."""
        return ["nsenter", f"--target={self._pid}", "--net", "unshare", "--mount", *map(str, argv)]

    def inside(self, *argv):
        return [
            "nsenter",
            f"--target={self._pid}",
            "--net",
            "--mount",
            "--pid",
            "--wd",
            *map(str, argv),
        ]

    @contextmanager
    def entered(self):
        """Put the sockets that this thread opens during the block in the cluster's network."""
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._pid}/ns/net") as its:
            _join(its)
            try:
                yield
            finally:
                _join(own)

    def call(self, method, path, body=None):
        """Send a request to the API server, as the administrator."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        with self.entered():
            request = urllib.request.Request(SERVER + path, data, headers, method=method)
            with self._opener.open(request, timeout=60) as answer:
                return json.load(answer)

    def objects(self, resource, namespace="default"):
        time.sleep(0.1)  # Waiting for a condition must not keep the server busy.
        api = "/apis/batch/v1" if resource == "jobs" else "/api/v1"
        return self.call("GET", f"{api}/namespaces/{namespace}/{resource}")["items"]

    def create(self, resource, name, namespace="default", **body):
        api = "/apis/rbac.authorization.k8s.io/v1" if "role" in resource else "/api/v1"
        place = api if resource == "namespaces" else f"{api}/namespaces/{namespace}"
        return self.call("POST", f"{place}/{resource}", {"metadata": {"name": name}, **body})

    def leftovers(self):
        """The names of the pods that have not ended."""
        pods = self.objects("pods")
        return [name_of(pod) for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]

    def delete_pod(self, name, grace=None):
        self.call(
            "DELETE", f"/api/v1/namespaces/default/pods/{name}", {"gracePeriodSeconds": grace}
        )

    def lose_machine(self):
        self.delete_pod(wait_until(self.leftovers)[0], grace=1)

    @contextmanager
    def node_not_ready(self):
        """Take away the node's network plugin, so that its kubelet reports it as not ready."""
        plugin = self.home / "cni/pods.conflist"
        self._until(lambda: not self.objects("pods"))
        plugin.unlink()
        try:
            self._until(self._taints)
            yield
        finally:
            plugin.write_text(json.dumps(_CNI))
            self._until(lambda: not self._taints())

    def _taints(self):
        return self.call("GET", f"/api/v1/nodes/{NODE}")["spec"].get("taints")

    def clear(self):
        options = {"propagationPolicy": "Background"}
        self.call("DELETE", "/apis/batch/v1/namespaces/default/jobs", options)

    def write_kubeconfig(self, file, token, server=SERVER, namespace=None):
        authority = str(self.home / "certs/apiserver.crt")
        cluster = {"server": server, "certificate-authority": authority}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "contexts": [{"name": "test", "context": context}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        Path(file).write_text(json.dumps(config))
        return str(file)

    def start(self):
        self._start_control_plane()
        self._start_node()
        self._daemon("moto", storage.BIN / "moto_server", "-H", BRIDGE, "-p", _S3_PORT)
        self._until(lambda: self.call("GET", "/api/v1/namespaces/default/serviceaccounts/default"))
        node, gpus = f"/api/v1/nodes/{NODE}", {"nvidia.com/gpu": "4"}
        self._until(lambda: not self._taints())
        self.call("PATCH", f"{node}/status", {"status": {"capacity": gpus, "allocatable": gpus}})
        bucket = urllib.request.Request(f"{self.s3['AWS_ENDPOINT_URL']}/{BUCKET}", method="PUT")
        with self.entered():
            self._until(lambda: self._opener.open(bucket).close() or True)

    def _start_control_plane(self):
        home, kubeconfig = self.home, "--kubeconfig=kubeconfig"
        subprocess.run(["openssl", "genrsa", "-out", home / "key"], check=True, capture_output=True)
        (home / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        self.write_kubeconfig(home / "kubeconfig", self._token)
        self._daemon("etcd", _PROGRAMS / "etcd", "--data-dir=/run/etcd")
        self._daemon(
            "apiserver",
            _PROGRAMS / "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=10.96.0.1",
            "--advertise-address=10.96.0.1",
            "--secure-port=443",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
            f"--service-account-issuer={SERVER}",
            "--kubelet-preferred-address-types=Hostname",
        )
        sockets = Path(f"/proc/{self._pid}/net/tcp")
        self._until(lambda: f":{443:04X} 00000000:0000 0A" in sockets.read_text())
        trust = ssl.create_default_context(cafile=home / "certs/apiserver.crt")
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        self._opener = urllib.request.build_opener(*handlers)
        self._until(lambda: self.call("GET", "/api/v1/namespaces/default/services/kubernetes"))
        alone = kubeconfig, "--leader-elect=false", "--secure-port=0"
        self._daemon("scheduler", _PROGRAMS / "kube-scheduler", *alone)
        self._daemon(
            "controllers",
            _PROGRAMS / "kube-controller-manager",
            *alone,
            "--flex-volume-plugin-dir=/var/lib/volume-plugins",
            "--service-account-private-key-file=key",
            "--root-ca-file=certs/apiserver.crt",
            "--node-monitor-grace-period=1h",  # A busy machine is no failed node.
        )
        (home / "Corefile").write_text(_COREFILE)
        self._daemon("dns", _PROGRAMS / "coredns")

    def _start_node(self):
        home = self.home
        (home / "cni").mkdir()
        (home / "cni/pods.conflist").write_text(json.dumps(_CNI))
        (home / "containerd.toml").write_text(_CONTAINERD.format(home=home, pause=images.PAUSE))
        (home / "kubelet.json").write_text(json.dumps(_KUBELET))
        self._daemon("containerd", "containerd", "--config=containerd.toml")
        self._until(Path(f"/proc/{self._pid}/root/run/containerd/containerd.sock").exists)
        flags = ["--config=kubelet.json", f"--hostname-override={NODE}", f"--node-ip={BRIDGE}"]
        self._daemon("kubelet", _PROGRAMS / "kubelet", "--kubeconfig=kubeconfig", *flags)

    def _daemon(self, name, *argv):
        with (self.home / f"{name}.log").open("w") as log:
            self._daemons[name] = subprocess.Popen(
                self.inside(*argv),
                env={"PATH": _PATH, "HOME": str(self.home), **self.s3},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _until(self, condition):
        def holds():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, (self.home / f"{name}.log").read_text()[-4000:]
            time.sleep(0.1)
            with suppress(OSError):
                return condition()

        wait_until(holds, timeout=150)

    def stop(self):
        tasks = Path(f"/proc/{self._pid}/root/run/containerd/io.containerd.runtime.v2.task/k8s.io")
        containers = [task.name for task in tasks.glob("*")]
        self._holder.stdin.close()
        self._holder.wait()
        for daemon in self._daemons.values():
            daemon.wait()
        for container in containers:
            for group in Path("/sys/fs/cgroup").glob(f"*/k8s.io/{container}"):
                with suppress(OSError):
                    group.rmdir()


def name_of(subject):
    return subject["metadata"]["name"]


@contextmanager
def kubernetes_cluster():
    images.install()
    _install()
    apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PATH": _PATH}}
    with (
        tempfile.TemporaryDirectory(prefix="kubernetes-") as home,
        subprocess.Popen([*apart, "sh", "-c", _HOLD], cwd=home, **options) as holder,
    ):
        assert holder.stdout.readline() == b"up\n", "this needs root and `unshare`"
        cluster = KubernetesCluster(holder, Path(home))
        try:
            with ThreadPoolExecutor() as meanwhile:
                started = meanwhile.submit(cluster.start)
                with images.images(cluster.inside, Path(home, "images")) as registry:
                    cluster.env |= registry.env
                    cluster.image = registry.run(sys.executable, "-c", _BUILD)
                    started.result()
                    yield cluster
        finally:
            cluster.stop()


def _join(network):
    if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), 0):
        raise OSError(ctypes.get_errno(), "the network can't be joined")


def _install():
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "kubernetes.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := [package for file, package in _DEBIAN.items() if not os.path.exists(file)]:
            debian.install(*missing)
        if not (stamp := _PROGRAMS.parent / f".installed-{VERSION}").exists():
            assert shutil.which("micromamba"), (
                "Kubernetes is installed from conda-forge. Put `micromamba` on the PATH."
            )
            place = ["--prefix", _PROGRAMS.parent, "--channel", "conda-forge"]
            subprocess.run(
                ["micromamba", "create", "--yes", "--quiet", *place, *_CONDA], check=True
            )
            stamp.touch()
