"""A real registry with a parent image in it, and what Podman and Buildah need. It needs root."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from support import debian
from support.project import wait_until

REGISTRY = "127.0.0.1:5000"
PARENT = f"{REGISTRY}/parent:1"
"""This Python with pip, busybox, and what Tunery and its `s3` extra need. It lacks Tunery."""
PAUSE = f"{REGISTRY}/pause:1"

_PROGRAMS = ("buildah", "podman", "docker-registry", "runc", "busybox", "ip")
_PACKAGES = ("buildah", "podman", "docker-registry", "runc", "busybox-static", "iproute2")
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_SETTINGS = {
    "storage.conf": '[storage]\ndriver="overlay"\ngraphroot="{home}/graph"\nrunroot="{home}/run"\n',
    "registries.conf": '[[registry]]\nlocation="127.0.0.1:5000"\ninsecure=true\n'
    '[[registry]]\nlocation="127.0.0.1:5001"\ninsecure=true\n',
    "containers.conf": '[containers]\ndefault_ulimits=["nofile=1024:1024","nproc=4096:4096"]\n'
    '[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\nruntime="runc"\n'
    'lock_type="file"\ntmp_dir="{home}/podman"\n[network]\nnetwork_config_dir="{home}/networks"\n',
    "auth.json": "{{}}",
}
_REGISTRY = """\
version: 0.1
log: {{level: warn}}
storage: {{filesystem: {{rootdirectory: {home}/registry-{port}}}}}
http: {{addr: "127.0.0.1:{port}"}}
"""
_STORE = "registry-5000/docker/registry/v2"
# Python writes bytecode only for what it imports, and compiling all of SciPy takes too long.
_WARM = "import pip._internal.commands.install, rich.live, ruamel.yaml, s3fs, scipy.stats, tomlkit"
_UNNEEDED = (
    *("test", "tests", "idlelib", "tkinter", "lib2to3", "ensurepip", "config-3*", "*.opt-?.pyc"),
    *("*.a", "*.pyi", "*.exe"),
)
_AWS_SERVICES = ("s3", "sts", "sso", "sso-oidc")


class Images:
    """`command(*argv)` gives the command line that runs argv in a network and mounts of its own.

    A process that is started so, with `env`, can build, and can push to `REGISTRY`.
    """

    def __init__(self, command, home):
        self.command = command
        self.home = home
        self._servers = []
        self.env = {
            "CONTAINERS_STORAGE_CONF": str(home / "storage.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(home / "registries.conf"),
            "CONTAINERS_CONF": str(home / "containers.conf"),
            "REGISTRY_AUTH_FILE": str(home / "auth.json"),
            "BUILDAH_ISOLATION": "chroot",
            # A developer's own Docker must play no part.
            "DOCKER_HOST": f"unix://{home}/no-engine.sock",
            "DOCKER_CONFIG": str(home / "docker"),
        }

    def run(self, *argv, status=0, env=None, **options):
        """Run a command, and return its output."""
        own = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
        done = subprocess.run(
            self.command(*map(str, argv)),
            env=own | {"PATH": _PATH} | self.env | (env or {}),
            text=True,
            capture_output=True,
            **options,
        )
        assert status in (done.returncode, None), f"{argv}:\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    def run_in(self, image, *argv):
        """Run a command in a new container, and return its output."""
        container = self.run("buildah", "from", "--quiet", image)
        try:
            return self.run("buildah", "run", container, "--", *argv)
        finally:
            self.run("buildah", "rm", container)

    def serve_registry(self, port, more_settings=""):
        settings, log = self.home / f"{port}.yml", self.home / f"{port}.log"
        settings.write_text(_REGISTRY.format(home=self.home, port=port) + more_settings)
        with log.open("w") as output:
            command = self.command("docker-registry", "serve", str(settings))
            server = subprocess.Popen(command, env={"PATH": _PATH}, stdout=output, stderr=output)
        self._servers.append(server)
        listening = f":{port:04X} 00000000:0000 0A"
        wait_until(
            lambda: server.poll() is not None or listening in self.run("cat", "/proc/net/tcp")
        )
        assert server.poll() is None, log.read_text()

    def start(self, libraries):
        self.home.mkdir(parents=True, exist_ok=True)
        for name, text in _SETTINGS.items():
            (self.home / name).write_text(text.format(home=self.home))
        self.serve_registry(5000)
        shell = self._blob(_shell(self.home / "shell"), "layer.v1.tar")
        python = self._blob(_python(self.home / "python.tar", libraries), "layer.v1.tar")
        self._store_image("pause", [shell], Entrypoint=["/bin/sleep", "2147483647"])
        variables = ["PATH=/usr/local/bin:/bin", "LD_LIBRARY_PATH=/usr/local/lib"]
        self._store_image("parent", [shell, python], Env=variables)

    def stop(self):
        for server in self._servers:
            with suppress(psutil.Error):
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
            server.kill()
            server.wait()

    def _store_image(self, name, layers, **settings):
        """Write an image into the registry's folder. A commit and a push take ten times as long."""
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        history = [{"created": "2000-01-01T00:00:00Z"} for _ in layers]
        config = {"architecture": "amd64", "os": "linux", "config": settings, **history[0]}
        config = self._document("config", rootfs=rootfs, history=history, **config)
        manifest = self._document("manifest", schemaVersion=2, config=config, layers=layers)
        links = {f"_layers/{_folder(blob)}": blob for blob in (config, *layers)}
        links[f"_manifests/revisions/{_folder(manifest)}"] = manifest
        links["_manifests/tags/1/current"] = manifest
        for path, blob in links.items():
            folder = self.home / _STORE / "repositories" / name / path
            folder.mkdir(parents=True)
            (folder / "link").write_text(blob["digest"])

    def _document(self, kind, **content):
        (self.home / kind).write_text(json.dumps(content))
        return self._blob(self.home / kind, f"{kind}.v1+json")

    def _blob(self, file, kind):
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        folder = self.home / _STORE / "blobs/sha256" / digest[:2] / digest
        folder.mkdir(parents=True)
        size = file.rename(folder / "data").stat().st_size
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": size}


@contextmanager
def images(command, home, libraries=()):
    """Yield `Images` in the caller's namespaces. The parent image also gets `libraries`.

    They must be installed here.
    """
    install()
    made = Images(command, Path(home))
    try:
        made.start(libraries)
        yield made
    finally:
        made.stop()


@contextmanager
def images_apart(libraries=()):
    """Yield `Images` in namespaces of their own, with no network but loopback."""
    install()
    hold = ["unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory(prefix="images-") as home,
        subprocess.Popen(hold, env={"PATH": _PATH}, **pipes) as holder,
    ):
        assert holder.stdout.readline() == b"up\n", "this needs root and `unshare`"
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd=."]
        with images(lambda *argv: [*enter, *argv], home, libraries) as made:
            yield made


def install():
    if not all(shutil.which(program, path=_PATH) for program in _PROGRAMS):
        debian.install(*_PACKAGES)


def _folder(blob):
    return blob["digest"].replace(":", "/")


def _shell(root):
    for folder in ("bin", "etc", "tmp", "root", "usr/local/bin"):
        (root / folder).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    busybox = shutil.copy(shutil.which("busybox"), root / "bin")
    for name in set(_output(busybox, "--list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    for name in ("python", "python3"):
        (root / "usr/local/bin" / name).symlink_to(Path(sys.executable).resolve().name)
    archive = root.with_suffix(".tar")
    _output("tar", "--create", f"--file={archive}", "-C", root, *os.listdir(root))
    return archive


def _python(archive, libraries):
    """An archive of this Python and the libraries, as if they were installed in /usr/local."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run([sys.executable, "-c", _WARM], env=env, check=True)
    base, packages = Path(sys.base_prefix), Path(sysconfig.get_path("purelib"))
    program, standard = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    own = [program, *base.glob("lib/libpython*.so*")]
    own += [path for path in standard.iterdir() if path.name != "site-packages"]
    needed = _with_dependencies([Requirement(name) for name in ("tunery[s3]", "pip", *libraries)])
    tops = {file.parts[0] for name in needed - {"tunery"} for file in metadata.files(name)}
    tops -= {"..", "__pycache__"}
    unused = [each for each in packages.glob("botocore/data/*/") if each.name not in _AWS_SERVICES]
    skipped = [*_UNNEEDED, *(each.relative_to(packages) for each in unused if each.is_dir())]
    tar = ["tar", f"--file={archive}", *(f"--exclude={pattern}" for pattern in skipped)]

    def add(source, target, names, *flags):
        moved = f"--transform=s,^,{target}/,S"
        status = subprocess.call([*tar, "--append", moved, *flags, "-C", source, *names])
        assert status in (0, 1)  # 1: another test wrote bytecode into a folder meanwhile.

    add(base, "usr/local", [path.relative_to(base) for path in own])
    add(packages, f"usr/local/{standard.relative_to(base)}/site-packages", sorted(tops))
    linked = _output(
        "ldd", program, *standard.glob("lib-dynload/*.so"), *packages.glob("numpy/_core/*.so")
    )
    shared = {word for word in linked.split() if word.startswith(("/lib", "/usr/lib"))}
    # Wheels count on these, which are all but empty where the C library has taken them in.
    folder = next(Path(path).parent for path in shared if "/libc.so" in path)
    shared |= {str(folder / name) for name in ("libdl.so.2", "libpthread.so.0", "librt.so.1")}
    add(
        "/",
        ".",
        [path[1:] for path in shared if path[-1] != ":"],
        "--dereference",
        "--hard-dereference",
    )
    return archive


def _with_dependencies(wanted):
    seen = set()
    while wanted:
        requirement = wanted.pop()
        for extra in {"", *requirement.extras}:
            if (requirement.name, extra) not in seen:
                seen.add((requirement.name, extra))
                needs = map(Requirement, metadata.requires(requirement.name) or ())
                wanted += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def _output(*argv):
    return subprocess.run(argv, check=True, text=True, stdout=subprocess.PIPE).stdout
