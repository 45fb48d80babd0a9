"""Trials' logs in a mirror: sent in parts, and read whole."""

from contextlib import closing
from uuid import uuid4

import pytest

from tunery.model import layout
from tunery.model.facts import Ended
from tunery.record import mirror_logs
from tunery.record.mirror_logs import LogSender, fetch_log
from tunery.storage.location import Storage

from support.project import wait_until

LOG = layout.log_of(1)


@pytest.fixture(params=["bucket", "folder"])
def home(request, tmp_path):
    return Storage(f"memory://{uuid4().hex}" if request.param == "bucket" else tmp_path / "home")


@pytest.fixture
def sender(home, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror_logs, "_INTERVAL", 0.01)
    monkeypatch.setattr(mirror_logs, "_LONGEST_INTERVAL", 0.01)
    (tmp_path / "own" / LOG).parent.mkdir(parents=True)
    with closing(LogSender(home, tmp_path / "own")) as sender:
        sender._running[1] = [LOG]
        yield sender


@pytest.fixture
def show(sender, home, tmp_path):
    """Return a function that gives the log a new text, and waits until a reader has that."""

    def fetched(folder):
        fetch_log(home, tmp_path / folder, LOG)
        return (tmp_path / folder / LOG).exists() and (tmp_path / folder / LOG).read_bytes()

    def show(text):
        (draft := tmp_path / "draft").write_bytes(text)
        draft.replace(tmp_path / "own" / LOG)
        wait_until(lambda: fetched("follower") == text)
        assert fetched(uuid4().hex) == text

    return show


def test_each_byte_is_sent_once_and_the_parts_are_joined_at_the_end(
    sender, home, show, monkeypatch
):
    written, write = [], Storage.write
    monkeypatch.setattr(Storage, "write", lambda *call: written.append(call[2]) or write(*call))
    for text in (b"one\n", b"one\ntwo\n", b"one\ntwo\nthree\n"):
        show(text)
    assert written == ([b"one\n"] if home.is_folder else [b"one\n", b"two\n", b"three\n"])
    sender.observe([Ended(1, "completed", "it returned")])
    sender.close()
    assert home.read(LOG) == b"one\ntwo\nthree\n"
    assert home.names(f"log-parts/{LOG}") == []


def test_a_log_whose_middle_was_cut_is_sent_anew(show):
    for text in (b"one\n", b"one\ntwo\n", b"one\n[cut]\nnine\n", b"one\n[cut]\nnine\nten\n"):
        show(text)


def test_a_part_that_was_sent_twice_is_read_once(home, tmp_path):
    home.write(LOG, b"ab")
    for name, text in {"2-3": b"c", "2-4": b"cd", "4-5": b"e", "9-10": b"stale"}.items():
        home.write(f"log-parts/{LOG}/{name}", text)
    fetch_log(home, tmp_path / "copy", LOG)
    assert (tmp_path / "copy" / LOG).read_bytes() == b"abcde"
