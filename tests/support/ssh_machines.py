"""Real SSH servers, each with its own network, name, home and temporary folder."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support import debian
from support.project import wait_until

SSHD = "/usr/sbin/sshd"


class SshMachines:
    """The machines `lab1` and `lab2`. They see neither the project nor any package index.

    Their `python3` has only the standard library. The controller has a network of its own too.
    """

    hosts = ("lab1", "lab2")

    def __init__(self, folder):
        if not os.path.exists(SSHD):
            debian.install("openssh-server", "openssh-client")
        self.folder, self.config, self.env = folder, folder / "config", {}
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self._servers = {}
        for key in ("host", "id"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
        self.python = str(folder / "bare/bin/python")
        self.config.write_text(
            f"IdentityFile {folder}/id\nUserKnownHostsFile {folder}/known\n"
            + "".join(f"Host lab{n}\n HostName 10.77.{n}.2\n" for n in (1, 2, 3))
        )

    def command(self, *argv):
        return ["nsenter", f"--target={self._holder.pid}", "--net", *argv]

    def start(self, host, hidden):
        """Start a machine, on which the folder `hidden` is empty."""
        home, number = self.folder / host, host[-1]
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        (home / "sshd_config").write_text(
            f"HostKey {self.folder}/host\nAuthorizedKeysFile {self.folder}/id.pub\n"
            "PasswordAuthentication no\nUsePAM no\nStrictModes no\nPidFile none\n"
            "AllowTcpForwarding no\n"
            f"SetEnv HOME={home} TMPDIR={home}/tmp XDG_CACHE_HOME={self.folder}/cache\n"
        )
        (home / ".bashrc").write_text("printf 'Welcome, with no end of line'\n")
        script = (
            f"hostname {host}; mount -t tmpfs t /run; mkdir /run/sshd; mount -t tmpfs t {hidden}; "
            f"ip link set lo up; exec {SSHD} -D -e -f {home}/sshd_config"
        )
        with (log := home / "log").open("w") as output:
            server = subprocess.Popen(
                ["unshare", "-nmu", "sh", "-c", script], stderr=output, cwd="/"
            )
        self._servers[host] = server
        wait_until(lambda: "listening" in log.read_text())
        self._ip(f"link add {host} type veth peer name eth0 netns {server.pid}")
        self._ip(f"addr add 10.77.{number}.1/24 dev {host}")
        inside = f"ip addr add 10.77.{number}.2/24 dev eth0 && ip link set eth0 up"
        subprocess.run(
            ["nsenter", f"--target={server.pid}", "--net", "sh", "-c", inside], check=True
        )
        self.restore(host)

    def cut(self, host):
        self._ip(f"link set {host} down")

    def restore(self, host):
        self._ip(f"link set {host} up")

    def processes(self, host):
        """Return the processes on a machine, other than its SSH servers."""
        network, found = os.readlink(f"/proc/{self._servers[host].pid}/ns/net"), []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(process)
        return found

    def leftovers(self, host):
        """Return the processes and temporary files that a sweep has on a machine."""
        names = []
        for process in self.processes(host):
            with suppress(psutil.Error):
                names += [process.cmdline()] * (not process.name().startswith("sshd"))
        return [*names, *Path(self.folder, host, "tmp").iterdir()]

    def stop(self):
        """Stop the machines, which can then be started again."""
        for host, server in self._servers.items():
            self._ip(f"link delete {host}")
            for process in self.processes(host):
                with suppress(psutil.Error):
                    process.kill()
            server.wait()
        self._servers.clear()

    def close(self):
        self.stop()
        self._holder.communicate()

    def _ip(self, words):
        subprocess.run(self.command("ip", *words.split()), check=True)
