"""Syncing files and folders to disk."""

import errno
import os

import pytest

from tunery.storage.syncing import sync


def make_fsync_fail(number, monkeypatch):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


def test_unsupported_fsync_is_ignored_only_for_a_folder(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("four")
    assert sync(tmp_path / "file") == 4
    make_fsync_fail(errno.EINVAL, monkeypatch)
    sync(tmp_path)
    with pytest.raises(OSError, match="Invalid argument"):
        sync(tmp_path / "file")
    make_fsync_fail(errno.EIO, monkeypatch)
    with pytest.raises(OSError, match="Input/output error"):
        sync(tmp_path)
