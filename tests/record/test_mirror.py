"""The mirror of a record in `storage`: claims, takeovers and segments."""

import shutil
from contextlib import closing

import pytest

from tunery.model.errors import FolderError
from tunery.model.facts import Reported, Warned
from tunery.record import mirror
from tunery.record.mirror import Claim, MirrorReader, MirrorWriter, Superseded, is_claimed
from tunery.record.reader import RecordReader
from tunery.record.writer import RecordWriter
from tunery.storage.location import Storage


@pytest.fixture
def home(tmp_path):
    return Storage(tmp_path / "home")


@pytest.fixture
def take_over(tmp_path, home, request):
    """Return a function that takes over the mirror, as a controller on a new machine does."""

    def take(name, owner="launch", delay=0, is_fresh=False):
        claim, folder = Claim(home, owner), tmp_path / name
        request.addfinalizer(claim.release)
        folder.mkdir()
        if not is_fresh:
            MirrorReader(home, folder).pull()
        record = RecordWriter(folder)
        request.addfinalizer(record.close)
        return MirrorWriter(record, home, claim, delay)

    return take


def fact_texts(folder):
    facts = []
    RecordReader(folder).replay(facts.append)
    return [getattr(fact, "text", None) for fact in facts]


def mirrored_texts(home, tmp_path):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    MirrorReader(home, tmp_path / "copy").pull()
    return fact_texts(tmp_path / "copy")


def test_a_superseded_controller_cannot_commit(take_over, home, tmp_path):
    old = take_over("old")
    old.commit([Warned("a")])
    new = take_over("new")
    with pytest.raises(Superseded):
        old.commit([Warned("lost")])

    # A reader may see it for a moment, and then goes back.
    reader = MirrorReader(home, tmp_path / "read")
    reader.pull()
    new.commit([Warned("b")])
    reader.pull()
    assert fact_texts(tmp_path / "read") == mirrored_texts(home, tmp_path) == ["a", "b"]
    assert reader.rewinds == 1


def test_a_reader_keeps_up_while_segments_are_merged(take_over, home, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_SEGMENTS_PER_MERGE", 5)
    record, reader = take_over("own"), MirrorReader(home, tmp_path / "read")
    for number in range(42):
        record.commit([Warned(str(number))])
        if number % 8 == 0:
            reader.pull()
    reader.pull()
    assert (
        fact_texts(tmp_path / "read") == mirrored_texts(home, tmp_path) == list(map(str, range(42)))
    )
    assert len(home.names("record")) == 8 + 5 + 2


def test_plain_reports_wait_for_the_next_segment(take_over, home, tmp_path):
    record = take_over("own", delay=1000)
    record.commit([Warned("a")])
    record.commit([Reported(1, 1, 1, {"loss": 1})])
    assert mirrored_texts(home, tmp_path) == ["a"]
    assert 0 < record.maintain() <= 1000
    record.commit([Warned("b")])
    assert mirrored_texts(home, tmp_path) == ["a", None, "b"]


def test_a_fresh_start_keeps_the_old_record(take_over, home, tmp_path):
    take_over("old").commit([Warned("old")])
    take_over("new", is_fresh=True).commit([Warned("new")])
    assert mirrored_texts(home, tmp_path) == ["new"]
    assert mirrored_texts(home.below("earlier/1"), tmp_path) == ["old"]


def test_another_launch_is_refused_until_the_claim_is_released(home, monkeypatch):
    monkeypatch.setattr(mirror, "_HEARTBEAT_INTERVAL", 0.01)
    first = Claim(home, "first")
    with pytest.raises(FolderError, match="launch first is running this sweep"):
        Claim(home, "second")
    first.release()
    assert not is_claimed(home)
    second = Claim(home, "second")
    second.release()
    assert (second.epoch, first.is_held()) == (2, False)


def test_the_error_names_a_damaged_segment(take_over, home, tmp_path):
    take_over("own").commit([Warned("a")])
    [name] = home.names("record")
    home.write(f"record/{name}", b'{"format": 1, "comm')
    with pytest.raises(FolderError, match=f"{name} is damaged"):
        mirrored_texts(home, tmp_path)
    with closing(RecordWriter(tmp_path / "copy")) as record:
        assert record.last_commit == 0
