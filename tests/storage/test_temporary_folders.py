"""Temporary folders, which processes can share, and which are removed after a process is killed."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

from tunery.storage import temporary as scratch
from tunery.storage.temporary import TemporaryFolder

HOLDER = """
import os, sys
from tunery.storage.temporary import TemporaryFolder

folder = TemporaryFolder()
(folder.path / "data").touch()
if os.fork() == 0:
    folder.close()
    os._exit(0)
os.wait()
print(folder.path, flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_a_folder_lasts_as_long_as_its_process_and_the_next_removes_it(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        held = holder.stdout.readline().strip()
        TemporaryFolder().close()
        assert os.listdir(held) == ["data"]
        holder.kill()
    TemporaryFolder().close()
    assert not os.listdir(tmp_path)


def test_the_next_run_removes_the_scratch_folder_of_a_killed_run(tmp_path_factory):
    parent = str(tmp_path_factory.mktemp("t"))
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "_MAX_PARENT_LENGTH", len(parent))
        patch.setattr(tempfile, "tempdir", parent)
        dead = TemporaryFolder()
        (dead.root / "shared-1.pkl").touch()
        live = scratch.make_scratch(cleanup)
        assert (dead.root / "shared-1.pkl").exists()
        os.close(dead._lock_descriptor)  # As when its process is killed.
        new = scratch.make_scratch(cleanup)
        assert sorted(os.listdir(parent)) == sorted([live.name, new.name])
    assert not os.listdir(parent)


def test_a_named_folder_is_removed_when_its_last_user_closes_it(tmp_path):
    first, second = TemporaryFolder("shared"), TemporaryFolder("shared")
    first.close()
    assert first.path == second.path
    assert second.path.is_dir()
    second.close()
    assert not os.listdir(tmp_path)


def test_folders_work_without_locks_and_another_hosts_folder_is_kept(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-2")
    others = TemporaryFolder()
    os.close(others._lock_descriptor)  # Its lock is on another machine.
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu")
    TemporaryFolder().close()
    monkeypatch.setattr(fcntl, "flock", flock)
    TemporaryFolder().close()
    assert list(tmp_path.glob("tunery-*")) == [others.path.parent]
