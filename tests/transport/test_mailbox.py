import socket
import threading
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from tunery.model.errors import SweepError
from tunery.storage.location import Storage
from tunery.transport.connection import Unreachable
from tunery.transport.mailbox import MailboxConnector, MailboxListener
from tunery.transport.tcp import TcpListener

from support.connections import TOKEN, Ear, Watched
from support.project import wait_until

DOOR = """
import sys
from tunery.transport.mailbox import MailboxListener
from tunery.storage.location import Storage

MailboxListener(Storage("mailbox"), None, "tag")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


def files_in(folder):
    return [path.name for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("door_first", [True, False])
def test_what_was_read_is_removed_and_closing_leaves_nothing(tmp_path, door_first):
    door, ear = MailboxListener(Storage(tmp_path), Ear(echoes=True), "tag"), Ear()
    dialers = [MailboxConnector(Storage(tmp_path)) for _ in range(3)]
    for dialer in dialers:
        line = dialer.connect(ear)
        line.send(b"1")
        ear.wait_for(line, 1)
    wait_until(lambda: not any(name.endswith("frames") for name in files_in(tmp_path)))
    for each in [door, *dialers] if door_first else [*dialers, door]:
        each.close()
    assert list(tmp_path.iterdir()) == []


def test_only_a_door_with_the_dialers_tag_is_taken(tmp_path, keep):
    with pytest.raises(Unreachable, match="no controller has opened"):
        MailboxConnector(Storage(tmp_path / "absent")).connect(Ear())
    keep(MailboxListener(Storage(tmp_path), Ear(), "mine"))
    with pytest.raises(Unreachable, match="belongs to another sweep"):
        MailboxConnector(Storage(tmp_path), "yours").connect(Ear())
    assert not (tmp_path / "absent").exists()


def test_a_dead_door_is_unreachable_and_the_next_clears_up_after_it(project, keep, monkeypatch):
    storage, ear = Storage(project / "mailbox"), Ear()
    dialer = keep(MailboxConnector(storage, "tag"))
    with project.spawn("-c", DOOR, stdin=-1) as first:
        first.stdout.readline()
        line = dialer.connect(ear)
        first.kill()
    with monkeypatch.context() as patch:
        patch.setattr("tunery.transport.mailbox._SECONDS_TO_ANSWER", 0.05)
        for _ in range(2):
            with pytest.raises(Unreachable, match="no controller answers"):
                dialer.connect(ear)
    storage.write("notes.txt", b"the user's own")

    door = MailboxListener(storage, Ear(echoes=True), "tag")
    assert ear.cause(line) == "another controller has taken over"
    (line := dialer.connect(ear)).send(b"again")
    assert ear.wait_for(line, 1) == [b"again"]
    dialer.close()
    door.close()
    assert storage.names() == ["notes.txt"]


def test_a_door_that_is_replaced_gives_way(tmp_path, keep):
    old, host = Ear(), Ear()
    replaced = threading.Event()
    first = MailboxListener(Storage(tmp_path), old, "tag", patience=3, on_replaced=replaced.set)
    dialer = keep(MailboxConnector(Storage(tmp_path)))
    dialer.connect(host).send(b"hello")
    far = old.line_that_said(b"hello")
    keep(MailboxListener(Storage(tmp_path), Ear(echoes=True), "tag"))
    assert replaced.wait(30)
    # The host may be the first to notice.
    assert old.cause(far) in ("another controller has taken over", "it closed the connection")
    first.close()
    (line := dialer.connect(host)).send(b"again")
    assert host.wait_for(line, 1) == [b"again"]


@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_direct_connection_is_tried_first(tmp_path, keep, is_reachable):
    by_tcp, by_mail = Ear(), Ear()
    deaf = keep(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    port = keep(TcpListener("127.0.0.1", 0, TOKEN, by_tcp)).port
    direct = (["127.0.0.1"], port if is_reachable else deaf.getsockname()[1], TOKEN)
    keep(MailboxListener(Storage(tmp_path), by_mail, "tag", direct))
    keep(MailboxConnector(Storage(tmp_path))).connect(Ear()).send(b"hello")
    assert (by_tcp if is_reachable else by_mail).line_that_said(b"hello")


def test_a_poll_is_one_listing_however_many_hosts_are_idle(tmp_path, keep):
    calls = Counter()
    keep(MailboxListener(Watched(tmp_path, calls), Ear(), "tag", patience=10_000))
    dialer = keep(MailboxConnector(Storage(tmp_path)))
    for _ in range(5):
        dialer.connect(Ear())
    wait_until(lambda: len(files_in(tmp_path)) == 8)
    calls.clear()
    wait_until(lambda: calls["listed"] >= 5)
    assert list(calls) == ["listed"]


def test_a_write_that_only_seemed_to_fail_repeats_no_frame(tmp_path, keep):
    class Doubtful(Storage):
        def write(self, name, data):
            super().write(name, data)
            if name.endswith("frames") and name not in seen:
                seen.add(name)
                wait_until(lambda: name not in self.names())
                raise OSError("the answer was lost")

    seen, ear = set(), Ear()
    keep(MailboxListener(Storage(tmp_path), Ear(echoes=True), "tag"))
    line = keep(MailboxConnector(Doubtful(tmp_path))).connect(ear)
    for count in range(1, 4):
        line.send(bytes([count]))
        ear.wait_for(line, count)
    assert (ear.frames[line], len(seen)) == ([b"\1", b"\2", b"\3"], 3)


def test_storage_that_hangs_loses_the_line_too(tmp_path, keep):
    class Hanging(Storage):
        def names(self, folder=""):
            answers.wait()
            return super().names(folder)

    answers, ear = threading.Event(), Ear()
    answers.set()
    keep(MailboxListener(Storage(tmp_path), Ear(), "tag", patience=1))
    line = keep(MailboxConnector(Hanging(tmp_path))).connect(ear)
    answers.clear()
    assert ear.cause(line) == "it fell silent"
    answers.set()


def test_a_mailbox_that_cannot_be_opened_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SweepError, match="mailbox could not be opened"):
        MailboxListener(Storage(tmp_path / "file"), Ear(), "tag")
