"""What every kind of storage promises. As a script, it checks the URL that it is given."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tunery.storage.location import Storage
from tunery.transport.mailbox import MailboxConnector, MailboxListener

from support.connections import RecordingReceiver

FILES = {
    "model.pt": b"weights" * 1000,
    "nothing": b"",
    "run.sh": b"#!/bin/sh",
    "deep/er/é #1 [a]*?%41+.txt": b"odd",
    "@contents.json": b"the user's own",
}


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def files_are_written_listed_and_removed(storage, _):
    storage.check()
    other = Storage(storage.url)
    assert storage.names() == other.names("a") == []
    for name in ["a/1", "a/b/2", "a/b/c/3", "ab/4", "a/1"]:
        storage.write(name, name.encode())
    assert (other.names(), other.names("a"), other.names("a/1")) == (["a", "ab"], ["1", "b"], [])
    assert other.below("a").below("b").read("2") == b"a/b/2"
    storage.write("a/1", b"")
    assert other.read("a/1") == b""
    storage.remove("a/b", "absent", "absent/too")
    assert other.names("a") == ["1"]
    with pytest.raises(FileNotFoundError):
        other.read("a/b/2")
    storage.remove("a/1", "a")
    assert other.names() == ["ab"]
    storage.remove_files("ab/4", "ab/absent")
    assert other.names("ab") == []


def part_of_a_folder_is_removed(storage, scratch):
    kept, gone = {"a/kept": b"1"}, {"a/é #1": b"22", "b/c": b""}
    assert storage.contents("work").files == []
    storage.upload(fill(scratch / "source", kept | gone), "work")
    sizes = {file.path: file.size for file in storage.contents("work").files}
    assert sizes == {"a/kept": 1, "a/é #1": 2, "b/c": 0}
    storage.remove_within("work", {*gone, "b"})
    assert storage.download("work", scratch / "copy")
    assert files_in(scratch / "copy") == kept
    assert (storage.contents("work").folders, storage.names("work/a")) == (["a"], ["kept"])


def folders_travel_whole(storage, scratch):
    source, copy = fill(scratch / "source", FILES), scratch / "new" / "copy"
    (source / "empty").mkdir()
    (source / "run.sh").chmod(0o755)
    assert not storage.download("trials/1/checkpoints/a", copy)
    assert not copy.exists()
    storage.upload(source, "trials/1/checkpoints/a")
    assert storage.download("trials/1/checkpoints/a", copy)
    assert files_in(copy) == FILES
    assert (copy / "empty").is_dir()
    assert [name for name in FILES if os.access(copy / name, os.X_OK)] == ["run.sh"]

    storage.upload(fill(scratch / "second", {"deep": b"2"}), "trials/1/checkpoints/a")
    storage.upload(source / "empty", "trials/12/checkpoints/b")
    storage.write("trials/1/checkpoints/file", b"")
    assert storage.download("trials/1/checkpoints/a", copy)
    assert files_in(copy) == {"deep": b"2"}
    assert storage.folders("trials", 3) == ["1/checkpoints/a", "12/checkpoints/b"]
    assert storage.folders("absent", 3) == []
    assert storage.download("trials/12/checkpoints/b", copy)
    assert (os.listdir(copy), os.listdir(copy.parent)) == ([], ["copy"])
    storage.remove("trials/1")
    assert not storage.download("trials/1/checkpoints/a", copy)
    assert storage.folders("trials", 1) == ["12"]


def threads_share_it(storage, _):
    def use(number):
        storage.write(f"box/{number}", b"%d," % number)
        assert str(number) in storage.names("box")
        return storage.read(f"box/{number}")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(24))) == [b"%d," % number for number in range(24)]


def it_serves_as_a_mailbox(storage, _):
    listener, receiver = (
        MailboxListener(storage, RecordingReceiver(echoes=True), "tag"),
        RecordingReceiver(),
    )
    connectors = [MailboxConnector(Storage(storage.url), "tag") for _ in range(2)]
    connections = [connector.connect(receiver) for connector in connectors]
    sent = [b"", os.urandom(300_000), *(bytes([number]) for number in range(50)), b"\r"]
    for frame in sent:
        for connection in connections:
            connection.send(frame)
    assert [receiver.wait_for(connection, len(sent)) for connection in connections] == [sent, sent]
    connectors[0].close()
    listener.close()
    assert "closed" in receiver.cause(connections[1])
    connectors[1].close()
    assert storage.names() == []


CHECKS = [
    files_are_written_listed_and_removed,
    folders_travel_whole,
    part_of_a_folder_is_removed,
    threads_share_it,
    it_serves_as_a_mailbox,
]

if __name__ == "__main__":
    for check in CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            check(Storage(sys.argv[1]).below(check.__name__), Path(scratch))
        print(check.__name__)
