import surface
from surface_manual import shows_line

GONE = """These lines are gone from the code or the manual, or have changed. Put them back, unless
users gain from the break and CHANGELOG.md gives its upgrade step. A `record` line needs a migration
(docs/compatibility.md). Then run `python tests/compatibility/surface.py`."""
NEW = """The manual now shows these, so they are public. If that is meant, run
`python tests/compatibility/surface.py`."""


def test_what_the_manual_shows_is_what_was_pinned():
    pinned, present = surface.pinned(), surface.present()
    for advice, lines in ((GONE, pinned - present), (NEW, present - pinned)):
        if lines:
            raise AssertionError("\n    ".join([advice, *sorted(lines)]))


def test_a_name_that_the_manual_lacks_is_not_pinned():
    assert shows_line("file scheduler.asha.grace_period = 1")
    assert not shows_line("file scheduler.asha.unheard_of = 1")
    assert not shows_line("cli run --unheard-of VALUE")
