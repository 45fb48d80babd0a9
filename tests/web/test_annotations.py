"""Checks that stars and notes last, and that they leave the record alone."""

import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import tunery as tn
from tunery.results.annotations import AnnotationFolder, NoteConflictError
from tunery.web.page_data import changes_of
from tunery.web.registry import SweepRegistry

from support.project import wait_until

WRITER = """
from itertools import count
from pathlib import Path
from tunery.results.annotations import AnnotationFolder

folder, previous = AnnotationFolder(Path("."), "abc"), ""
for number in count():
    folder.set_note(1, text := str(number % 10) * 9000, previous)
    previous = text
"""


def oracle(**options):
    return tn.Oracle({"x": tn.Float(0, 1)}, minimize="loss", path="sweep", **options)


def test_they_reach_the_page_of_a_live_sweep_and_stay_with_it_when_it_is_set_aside(project):
    with oracle() as live:
        trial, sweep = live.ask().id, SweepRegistry("sweep").get()
        cursor = changes_of(sweep)["cursor"]
        sweep.annotation_folder().set_star(trial, True)
        sweep.annotation_folder().set_note(trial, "naïve\n<b>", "")
        update = changes_of(sweep, cursor)
        assert update["annotations"] == {"stars": [1], "notes": [(1, "naïve\n<b>")]}
        assert list(changes_of(sweep, update["cursor"])) == ["cursor", "now"]
        live.tell(trial, 1.0)
    with oracle() as resumed:
        assert resumed.ask().id == 2
    assert SweepRegistry("sweep").get().annotations().stars == [1]
    with oracle(fresh=True) as new:
        new.ask()
    assert SweepRegistry("sweep").get().annotations()[1:] == ([], {})
    assert SweepRegistry("sweep/earlier/1").get().annotations()[1:] == ([1], {1: "naïve\n<b>"})


def test_a_note_that_an_editor_made_too_long_is_not_cut_by_saving(tmp_path):
    folder = AnnotationFolder(tmp_path, "abc")
    folder.set_note(1, "short", "")
    (file := next(tmp_path.rglob("1.txt"))).write_text("x" * 10_001)
    with pytest.raises(tn.TuneryError, match="longer than the page shows"):
        folder.set_note(1, "shorter", folder.read().notes[1])
    assert file.read_text() == "x" * 10_001


def test_a_record_of_format_1_is_left_as_it_is(tmp_path):
    old = min((Path(__file__).parents[1] / "compatibility").glob("**/*1/*.zip"))
    with zipfile.ZipFile(old) as archive:
        archive.extractall(tmp_path)
    record = min(tmp_path.rglob("sweep.db"))
    before = record.read_bytes()
    assert int.from_bytes(before[60:64]) == 1  # This is SQLite's `user_version`.
    sweep = SweepRegistry(record.parent).get()
    sweep.annotation_folder().set_star(1, True)
    assert changes_of(sweep)["annotations"]["stars"] == [1]
    assert record.read_bytes() == before


def test_writers_at_once_lose_nothing(tmp_path):
    def append(letter):
        folder = AnnotationFolder(tmp_path, "abc")
        while True:
            previous = folder.read().notes.get(1, "")
            with suppress(NoteConflictError):
                return folder.set_note(1, previous + letter, previous)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, "abcdefghijkl"))
    assert sorted(AnnotationFolder(tmp_path, "abc").read().notes[1]) == list("abcdefghijkl")


def test_a_note_is_whole_while_it_is_written_and_after_a_kill(project):
    folder, seen = AnnotationFolder(project.folder, "abc"), set()
    writer = project.spawn(project.write("writer.py", WRITER))
    wait_until(lambda: seen.update(folder.read().notes.values()) or len(seen) > 3)
    writer.send_signal(signal.SIGKILL)
    writer.communicate()
    last = folder.read().notes[1]
    assert all(text == text[0] * 9000 for text in (*seen, last))
    folder.set_note(1, "", last)
    assert folder.read().notes == {}


def test_links_are_not_followed_and_files_from_an_editor_are_read(tmp_path):
    folder, outside = AnnotationFolder(tmp_path / "sweep", "abc"), tmp_path / "outside"
    folder.set_star(1, True)
    files = tmp_path / "sweep/annotations/abc"
    outside.mkdir()
    (outside / "2.txt").write_text("private")
    (files / "2.txt").symlink_to(outside / "2.txt")
    (files / "3.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo \xff")
    (files / "3.txt~").write_text("a backup")
    assert folder.read()[1:] == ([1], {3: "one\ntwo \ufffd"})
    folder.set_note(2, "mine", "")

    files.rename(tmp_path / "moved")
    files.symlink_to(outside)
    assert folder.read().notes == {}
    with pytest.raises(tn.TuneryError, match="behind a link"):
        folder.set_note(2, "mine", "private")
    assert (outside / "2.txt").read_text() == "private"
