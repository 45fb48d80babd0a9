"""`Storage` on folders and on fsspec stores that need no cloud."""

import errno
import json
import os
import shutil
import stat
import sys
import uuid

import pytest

from tunery.model.errors import InputError
from tunery.storage import location
from tunery.storage.location import Storage

from support.storage_contract import CHECKS, FILES, files_in, fill


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(location, "PAUSES", (0, 0))


@pytest.fixture
def remote():
    return Storage(f"memory://{uuid.uuid4().hex}/runs")


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("is_folder", [True, False])
def test_the_storage_contract_holds(check, is_folder, remote, tmp_path):
    check(Storage(tmp_path / "store") if is_folder else remote, tmp_path)


def test_creating_a_storage_does_no_io_and_a_folder_needs_no_fsspec(project):
    script = """
import os, sys
from tunery.storage.location import Storage
Storage("s3://bucket/runs").below("a"), Storage("untouched")
Storage("used").write("a", b"")
print(os.listdir(), "fsspec" in sys.modules)
"""
    assert project.python("-c", script).stdout == "['used'] False\n"


def test_a_folder_is_private(tmp_path):
    storage = Storage(f"file://{tmp_path}/store")
    storage.write("a/token", b"")
    storage.upload(fill(tmp_path / "source", FILES), "b")
    paths = [tmp_path / "store" / name for name in ("", "a", "a/token", "b")]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths] == [0] * 4


def test_symlinks_are_copied_as_their_targets(tmp_path, remote):
    source = fill(tmp_path / "source", {"a": b"1"})
    (source / "shared").symlink_to(fill(tmp_path / "elsewhere", {"b": b"2"}))
    (source / "loop").symlink_to(source)
    (source / "dangling").symlink_to("absent")
    remote.upload(source, "c")
    remote.download("c", tmp_path / "copy")
    assert files_in(tmp_path / "copy") == {"a": b"1", "shared/b": b"2"}


def test_a_folder_that_is_its_own_storage_is_left_alone(tmp_path):
    before = fill(tmp_path / "c", FILES).stat().st_ino
    Storage(tmp_path).upload(tmp_path / "c", "c")
    assert Storage(tmp_path).download("c", tmp_path / "c")
    assert (tmp_path / "c").stat().st_ino == before


@pytest.mark.parametrize("name", ["../outside", "%2E%2E/outside", "{}/outside"])
def test_no_name_can_escape_the_storage(tmp_path, remote, name):
    file = {"path": name.format(tmp_path), "size": 0, "is_executable": False}
    remote.write("c/@contents.json", json.dumps({"folders": [], "files": [file]}).encode())
    with pytest.raises(OSError, match="leads out of its folder"):
        remote.download("c", tmp_path / "copy")
    with pytest.raises(OSError, match="leads out of"):
        Storage(tmp_path / "store").remove("a/../..")
    assert os.listdir(tmp_path) == []


def test_a_download_that_fails_changes_nothing(tmp_path, remote):
    remote.upload(fill(tmp_path / "source", FILES), "c")
    remote.write("c/model.pt", b"cut short")
    copy = fill(tmp_path / "out" / "copy", {"old": b""})
    with pytest.raises(OSError, match=r"model\.pt has 9 bytes and should have 7,000"):
        remote.download("c", copy)
    assert files_in(tmp_path / "out") == {"copy/old": b""}


def test_a_transient_error_is_retried_and_a_permanent_one_leaves_nothing(tmp_path, monkeypatch):
    def stale(source, target):
        if failures:
            raise OSError(failures.pop(), "Stale file handle")
        copyfile(source, target)

    copyfile, source = shutil.copyfile, fill(tmp_path / "source", FILES)
    storage = Storage(tmp_path / "store")
    monkeypatch.setattr(shutil, "copyfile", stale)
    failures = [errno.ESTALE] * 2
    storage.upload(source, "a")
    failures = [errno.ESTALE] * 3
    with pytest.raises(OSError, match="store/b could not be written: Stale file handle"):
        storage.upload(source, "b")
    assert os.listdir(tmp_path / "store") == ["a"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:hunter2@node/runs/", "sftp://me:[hidden]@node/runs/a"),
        ("az://box@account/runs?sv=1&sig=hunter2", "az://box@account/runs/a"),
    ],
)
def test_credentials_are_kept_but_not_shown(url, shown):
    storage = Storage(url).below("a")
    assert "hunter2" in storage.url
    assert storage.shown == Storage(storage.url).shown == shown
    assert "hunter2" not in repr(storage)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "Name a folder"),
        ("s3://", "must name a bucket"),
        ("s3://bucket/a/../b", "a plain path"),
        ("s3://id:hunter2/x@bucket/runs", "Take them out"),
        ("gs://bucket/runs?token=hunter2", "Take them out"),
        ("azfiles://share/runs", "where it is mounted"),
        ("s4://bucket", "unknown kind of URL 's4'"),
        ("s3://bucket", r"pip install 'tunery\[s3\]'"),
        ("file/below", "a file is in its way"),
    ],
)
def test_a_bad_location_gets_one_clear_error(project, monkeypatch, url, message):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    project.write("file", "")
    with pytest.raises(InputError, match=message) as caught:
        Storage(url).check()
    assert "hunter2" not in str(caught.value)
