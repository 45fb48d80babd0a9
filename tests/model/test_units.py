"""Parsing and formatting durations, sizes and counts."""

import pytest

from tunery.model.errors import InputError
from tunery.model.units import counted, format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(90, 90), ("90", 90), ("90s", 90), ("10m", 600), ("2H", 7200), ("1h 30m", 5400), (0.5, 0.5)],
)
def test_durations(given, seconds):
    assert parse_duration(given) == seconds


@pytest.mark.parametrize("given", [0, -1, True, "", "m", "1,5h", "2 weeks", "1:30", float("nan")])
def test_an_invalid_duration_is_refused(given):
    with pytest.raises(InputError, match="90s, 10m or 2h"):
        parse_duration(given)


@pytest.mark.parametrize(("given", "size"), [("50GB", 5e10), ("1.5 g", 1.5e9), ("2Gi", 2**31)])
def test_sizes(given, size):
    assert parse_size(given) == size


def test_formats():
    seconds = [0.254, 3.21, 59.7, 3725]
    assert list(map(format_duration, seconds)) == ["0.25s", "3.2s", "1m 00s", "1h 02m"]
    assert list(map(format_size, [12, 999_999, 5e10])) == ["12 bytes", "1 MB", "50 GB"]


def test_a_count_keeps_all_of_its_figures():
    counts = [counted(count, "trial") for count in (1, 0.5, 2.0, 1_234_567)]
    assert counts == ["1 trial", "0.5 trials", "2 trials", "1,234,567 trials"]
    assert counted(10**400, "trial").endswith(",000 trials")
