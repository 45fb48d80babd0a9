"""`tunery dashboard`: where it listens, and what it refuses to start on."""

import shutil
import socket
import sqlite3
from contextlib import closing
from http.client import HTTPConnection

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.model import layout
from tunery.record.mirror import pack
from tunery.record.reader import RecordReader
from tunery.runtime.steering import RequestInbox
from tunery.storage.location import Storage
from tunery.web import listener as listening
from tunery.web.listener import Listener
from tunery.web.logs import ForeignFileError, read_log
from tunery.web.registry import SweepRegistry

from support.project import wait_until
from support.serving import serving


@pytest.fixture
def folder(project):
    options = {"minimize": "loss", "search": "sobol", "trials": 2, "path": "sweep"}
    return tn.simulate(lambda config: [(1, {"loss": 1})], {"x": tn.Float(0, 1)}, **options).path


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        yield holder.getsockname()[1]


def test_the_dashboard_serves_one_sweep_with_a_given_token_and_writes_nothing(project, folder):
    def files():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    before = files()
    with serving(project, "sweep", "--port", 0, env={"TUNERY_TOKEN": "a&b=c +d"}) as served:
        assert served.token == "a&b=c +d"
        client = tn.Client(served.url)
        assert (client.get_sweep_names(), len(client.get_all_trials())) == (["sweep"], 2)
        served.call("POST", "/sweep/stop", status=409)
        assert served.send("GET", f"/?{served.url.partition('?')[2]}").status == 200
        assert files() == before
        shutil.rmtree(folder)
        assert "there is no sweep in" in served.call("GET", "/trials", status=503)


def test_a_controller_that_never_answers_holds_up_neither_readers_nor_ctrl_c(project, monkeypatch):
    monkeypatch.setattr(RequestInbox, "_names", lambda _: [])
    with (
        tn.Oracle({"x": [1, 2]}, path="sweep"),
        serving(project, "sweep", "--port", 0) as served,
        closing(HTTPConnection("127.0.0.1", served.port)) as caller,
    ):
        caller.request("POST", "/api/v1/ask", headers={"Authorization": f"Bearer {served.token}"})
        wait_until(lambda: list(project.folder.glob("sweep/requests/*.asked")))
        assert served.call("GET", "/sweep")["live"]


def test_a_dashboard_that_hangs_in_a_read_does_not_hold_up_the_sweep(project):
    oracle = tn.Oracle({"x": tn.Float(0, 1)}, trials=20, path="sweep")
    with (
        serving(project, "sweep", "--port", 0) as served,
        closing(sqlite3.connect("sweep/sweep.db", isolation_level=None)) as hung,
    ):
        assert served.call("GET", "/sweep")["live"]
        hung.execute("BEGIN").execute("SELECT * FROM facts").fetchone()
        while trial := oracle.ask():
            oracle.tell(trial.id)
        sweep = served.call("GET", "/sweep")
    assert (sweep["live"], sweep["counts"]["completed"]) == (False, 20)
    assert len(tn.load("sweep").trials) == 20


def test_a_launched_sweep_is_read_from_its_mirror(project):
    url = f"memory://{project.marker}/sweep"
    with tn.Oracle({"x": [1, 2]}, path="sweep") as oracle:
        oracle.tell(oracle.ask().id)
    facts = []
    RecordReader(project / "sweep").replay(facts.append)
    log = f"{layout.storage_prefix_of(facts[0].sweep)}/{layout.log_of(1)}"
    for location in (url, str(project / "mirror")):
        segment, body = pack(1, 1, [facts])
        Storage(location).write(f"{layout.SEGMENTS}/{segment.name}", body)
        Storage(location).write(log, b"begun")
        registry = SweepRegistry(location)
        registry.check()
        assert registry.get() is registry.get(location.rpartition("/")[2])
        assert read_log(registry.get().source, layout.log_of(1), 2, False) == ("gun", 2, 5, 5)
        with pytest.raises(tn.TuneryError, match="stars and notes are kept in a sweep's own"):
            registry.get().annotation_folder()

    (project / "mirror" / log).unlink()
    (project / "mirror" / log).symlink_to(project / "sweep/sweep.db")
    with pytest.raises(ForeignFileError):
        read_log(registry.get().source, layout.log_of(1), 0, False)


def test_bad_input_is_one_error_and_no_server(project, folder, taken, capsys, monkeypatch):
    def refused(*arguments):
        assert main(["dashboard", *map(str, arguments)]) == 2
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        return printed.err

    project.write("broken/sweep.db", "no record" * 100)
    (project / "empty").mkdir()
    assert "there is no sweep in" in refused("swep")
    assert "there is no sweep in" in refused("empty")
    assert "there is no sweep at" in refused("memory://bucket/sweep")
    assert "is damaged" in refused("broken")
    assert f"--port: port {taken} is in use" in refused("sweep", "--port", taken)
    assert "--port: must be from 0" in refused("sweep", "--port", 70000)
    assert "--host: can't listen" in refused("sweep", "--host", "a..b")
    monkeypatch.setenv("TUNERY_TOKEN", "two\nlines")
    assert "TUNERY_TOKEN: " in refused("sweep")


def test_another_port_is_used_if_the_default_port_is_busy(taken, monkeypatch):
    monkeypatch.setattr(listening, "_DEFAULT_PORT", taken)
    listener = Listener("127.0.0.1", None)
    with listener.socket:
        assert listener.port != taken
        assert listener.url == f"http://127.0.0.1:{listener.socket.getsockname()[1]}/"


def test_the_client_loads_only_the_standard_library(project):
    code = """
import sys
before = set(sys.modules)
import tunery
tunery.Client("127.0.0.1:8642", "token")
print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert project.python("-c", code).stdout == "{'tunery'}\n"
