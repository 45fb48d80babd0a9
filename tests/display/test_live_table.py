"""The live table fits the terminal, and shows the scheduler's remarks in full."""

import re
from dataclasses import replace

import pytest

from tunery.display.live import LiveTable
from tunery.display.tracker import ProgressTracker
from tunery.space.parameters import Float
from tunery.testing.world import World

HEIGHT = 24


@pytest.fixture(scope="module")
def frame():
    """Return a frame of the default scheduler, with more active trials than a terminal fits."""

    def curve(config):
        for step in range(1, 11):
            yield 1, {"loss": config["x"] + 1 / step}

    options = {"minimize": "loss", "max_steps": 10, "trials": 8, "search": "sobol"}
    engine = World(curve, {"x": Float(0, 1)}, options).run()
    tracker = ProgressTracker("out", 0, 0, engine.scheduler)
    last = tracker.frame(engine.sweep_state, engine.sweep_state.time)
    return replace(last, active=[replace(last.best, status="running")] * 30, ended=[])


def drawn(frame, columns, monkeypatch, capsys):
    """Return the lines that the table draws for a frame on a terminal, after its title."""
    environment = {"TERM": "xterm", "FORCE_COLOR": "1", "COLUMNS": columns, "LINES": HEIGHT}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    table = LiveTable()
    table.show(frame)
    output = capsys.readouterr().err
    table.close()
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", output).splitlines()[1:]


@pytest.mark.parametrize("columns", [120, 100, 80, 45])
def test_the_remark_on_the_correlation_is_not_cut_off(frame, columns, monkeypatch, capsys):
    (remark,) = frame.remarks
    assert "correlation" in remark
    lines = drawn(frame, columns, monkeypatch, capsys)
    assert remark in " ".join(" ".join(lines).split())
    assert len(lines) < HEIGHT
    assert re.fullmatch(r"and \d+ more", lines[-1])


def test_many_long_remarks_leave_room_for_the_trials(frame, monkeypatch, capsys):
    remarks = [f"bracket {number}: {'word ' * 20}" for number in range(8)]
    lines = drawn(replace(frame, remarks=remarks), 45, monkeypatch, capsys)
    assert sum(line.startswith("bracket") for line in lines) == 8
    assert len(lines) < HEIGHT
    assert re.fullmatch(r"and \d+ more", lines[-1])
