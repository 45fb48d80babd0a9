"""The parts of the `ssh` executor that need no server. tests/services has the rest."""

import io
import os
import socket
import tomllib
import zipfile
from pathlib import Path

import pytest
from msgspec import convert
from msgspec.structs import replace

from tunery.cli.arguments import parse_arguments, settings_from
from tunery.executors.ssh.bootstrap import describe_python
from tunery.executors.ssh.hosts import SshSettings
from tunery.executors.ssh.release import LIBRARIES, Python, packages_for
from tunery.model.errors import InputError, SweepError
from tunery.transport.connection import CLOSED, SILENT
from tunery.transport.stream import StreamConnection

from support.connections import RecordingReceiver

BARE = convert(describe_python([]), Python)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": ()}, "name the machines"),
        ({"hosts": "-v"}, "is not a host"),
        ({"hosts": "me@-v"}, "is not a host"),
        ({"hosts": "lab1 lab2"}, "is not a host"),
        ({"hosts": "lab$N"}, "is not a host"),
        ({"hosts": "lab1,"}, "is not a host"),
        ({"hosts": "lab1, lab1"}, "named twice"),
        ({"python": "-V"}, "must be an interpreter"),
        ({"patience": 0.5}, "between 1s and 24h"),
        ({"setup": "export DB_PASSWORD=abc"}, "would keep the value of DB_PASSWORD"),
        ({"setup": "A=1 HF_TOKEN='abc'"}, "would keep the value of HF_TOKEN"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        SshSettings(**{"hosts": "lab1"} | arguments)


def test_the_usual_forms_of_hosts_and_setup_are_taken():
    hosts = ("lab-1.example", "me@10.0.0.5", "ssh://me@lab:2222", "fe80::1%eth0")
    setup = 'export HF_TOKEN="$(cat ~/token)" TOKENIZERS_PARALLELISM=false'
    assert SshSettings(hosts=", ".join(hosts), setup=setup).hosts == hosts


def test_the_hosts_flag_stands_for_the_ssh_executor():
    def executor(*flags):
        return settings_from(parse_arguments(["run", "a.yaml", "--hosts", "a,1", *flags]))

    assert executor() == {"executor": {"name": "ssh", "hosts": ["a", "1"]}}
    assert executor("--executor", "{name: ssh, python: p}")["executor"]["python"] == "p"
    with pytest.raises(InputError, match="for the ssh executor, not slurm"):
        executor("--executor", "slurm")


def names(packages):
    return {key.rpartition("-")[0]: key for key in packages}


def test_a_host_is_sent_only_the_libraries_that_it_lacks_or_has_too_old():
    assert names(packages_for(BARE)).keys() == {"tunery", *LIBRARIES}
    has = dict.fromkeys(LIBRARIES, "99.0") | {"msgspec": "0.18.6", "fsspec": "2021.4"}
    packages = packages_for(replace(BARE, libraries=has))
    assert names(packages).keys() == {"tunery", "msgspec"}
    archive = zipfile.ZipFile(io.BytesIO(packages[names(packages)["msgspec"]]()))
    assert "msgspec/__init__.py" in archive.namelist()


def test_the_oldest_versions_are_those_that_the_package_requires():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = dict(each.partition(">=")[::2] for each in project["dependencies"])
    for name, oldest in LIBRARIES.items():
        assert required[name].split(".")[: len(oldest)] == [*map(str, oldest)]


def test_a_compiled_library_that_cannot_be_had_for_a_host_is_named(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    usual, packages = names(packages_for(BARE)), packages_for(replace(BARE, processor="other"))
    assert {name for name, key in usual.items() if key not in packages} == {"msgspec", "psutil"}
    with pytest.raises(SweepError, match=r"needs its own build of msgspec==.*Install that there"):
        packages[names(packages)["msgspec"]]()


def test_a_stream_carries_frames_until_it_is_closed():
    receiver, (near, far) = RecordingReceiver(), socket.socketpair()
    with near, far:
        ends = [StreamConnection(receiver, (s.fileno(),) * 2, 60, True) for s in (near, far)]
        for frame in (frames := [b"", os.urandom(3_000_000), b"end"]):
            ends[0].send(frame)
        ends[0].close()
        assert receiver.cause(ends[1]) == CLOSED
    assert receiver.frames == {ends[1]: frames}


def test_a_silent_stream_is_pinged_and_then_lost():
    receiver, (near, far) = RecordingReceiver(), socket.socketpair()
    with near, far:
        end = StreamConnection(receiver, (near.fileno(),) * 2, 0.2, True)
        assert far.recv(1)
        assert receiver.cause(end) == SILENT
