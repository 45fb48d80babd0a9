"""The REST API. One dashboard serves a folder of sweeps, and each test adds its own sweep."""

import json
import math
import os
import shutil
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import quote

import jsonschema
import numpy as np
import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.web.logs import CHUNK_BYTES

from support.project import Project, wait_until
from support.serving import serving

SPACE = {"x": tn.Float(0, 1), "kind": ["a", "b"]}
OPTIONS = {"minimize": "loss", "search": "sobol", "seed": 0}
LIMIT = 10 * 2**20


def simulate(path, trials=3, **options):
    def curve(config):
        return [(1, {"loss": config["x"] + 1 / step, "odd": math.nan}) for step in (1, 2, 3)]

    return tn.simulate(curve, SPACE, trials=trials, path=path, **OPTIONS, **options)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    simulate(folder / "ended", 30, max_steps=3)
    simulate(folder / "tunery-runs/other")
    return folder


@pytest.fixture(scope="module")
def api(registry):
    with serving(Project(registry), ".", "--port", 0) as served:
        yield served


@pytest.fixture
def oracle(registry, request):
    options = {"trials": 4, "scheduler": "fifo", "path": registry / request.node.name}
    with tn.Oracle(SPACE, **OPTIONS, **options) as oracle:
        yield oracle


@pytest.fixture
def live(api, oracle):
    return api.on(oracle.sweep.path.name)


def test_the_api_matches_the_command_line_and_its_own_schema(api, registry, capsys):
    def printed(command):
        assert main([command, str(registry / "ended"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    ended, trials = api.on("ended"), printed("trials")
    sweep = ended.call("GET", "/sweep")
    assert sweep == printed("status") | {"name": "ended", "settings": sweep["settings"]}
    assert sweep["settings"]["objectives"] == [{"metric": "loss", "goal": "minimize"}]
    assert ended.call("GET", "/trials") == {"trials": trials, "next": None}
    assert ended.call("GET", "/trials/2") == trials[1]
    history = ended.call("GET", f"/trials/{sweep['best']['id']}/history")["history"]
    assert [(at["step"], at["metrics"]["odd"]) for at in history] == [(n, None) for n in (1, 2, 3)]

    described = api.call("GET", "/openapi.json")
    for path, operations in described["paths"].items():
        path = path.removeprefix("/api/v1").replace("{id}", "1")
        for method, operation in operations.items():
            assert operation["description"]
            assert operation["security"] == [{"token": []}]
            ended.call(method.upper(), path, "not JSON", 401, Authorization=None)
        if "get" in operations:
            shape = operations["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            jsonschema.validate(ended.call("GET", path), described | shape)


def test_the_pages_routes_check_the_sender_and_the_body_and_its_key_is_a_token(api):
    ended, key = api.on("ended"), api.send("GET", "/page/key").json
    assert key != api.token
    star = json.dumps({"id": 1, "starred": True})
    for status, headers in [
        (401, {"Authorization": None}),
        (401, {"Authorization": f"Bearer {key}x"}),
        (401, {"Authorization": None, "Cookie": f"token={key}"}),
        (403, {"Authorization": f"Bearer {key}", "Origin": "http://127.0.0.1:1"}),
        (403, {"Authorization": f"Bearer {key}", "Host": "example.test"}),
    ]:
        assert ended.send("GET", "/page/key", **headers).status == status
        for route in ("star", "note", "export", "matching"):
            assert ended.send("POST", f"/page/{route}", star, **headers).status == status
    for status, route, body in [
        (404, "star", {"id": 0, "starred": True}),
        (404, "export", {"id": 99}),
        (422, "export", {"id": 1, "folder": "elsewhere"}),
        (422, "note", {"id": "../1", "text": "", "previous": ""}),
        (422, "note", {"id": 1, "text": "x" * 10_001, "previous": ""}),
        (409, "note", {"id": 1, "text": "new", "previous": "never there"}),
        (422, "timeline", {"since": -1}),
    ]:
        answer = ended.send("POST", f"/page/{route}", json.dumps(body))
        assert (answer.status, list(answer.json)) == (status, ["detail"])
    answer = ended.send("POST", "/page/changes", '{"cursor": ""}', Authorization=f"Bearer {key}")
    assert answer.json["annotations"] == {"stars": [], "notes": []}


def test_an_export_has_no_file_from_behind_a_link(api, registry, tmp_path):
    def train(config):
        tn.report({"loss": 1}, state={})

    best = tn.run(train, SPACE, **OPTIONS, trials=1, max_steps=1, path=registry / "linked").best
    (tmp_path / "private.txt").write_text("not the sweep's")
    export = partial(api.on("linked").send, "POST", "/page/export", '{"id": 1}')
    (best.checkpoint / "inner").symlink_to(min(best.checkpoint.iterdir()).name)
    (registry / "linked/trials/1/work").mkdir(exist_ok=True)
    (registry / "linked/trials/1/work/data").symlink_to(tmp_path)
    answer = export()
    assert (answer.status, b"not the sweep's" in answer.body) == (200, False)

    (registry / "linked/trials/1/log.txt").unlink(missing_ok=True)
    for link in (best.checkpoint / "outer", registry / "linked/trials/1/log.txt"):
        link.symlink_to(tmp_path / "private.txt")
        answer = export()
        assert (answer.status, link.name in answer.json["detail"]) == (403, True)
        link.unlink()


@pytest.mark.parametrize("status", ["", "completed", "stopped"])
def test_pages_hold_each_trial_once(api, registry, status):
    path, cursor, ids = f"/trials?limit=4{status and f'&status={status}'}", "0", []
    while cursor:
        page = api.on("ended").call("GET", f"{path}&cursor={cursor}")
        assert len(page["trials"]) == 4 or page["next"] is None
        ids, cursor = ids + [trial["id"] for trial in page["trials"]], page["next"]
    assert (
        ids == [t.id for t in tn.load(registry / "ended").trials if status in ("", t.status)] != []
    )


def test_a_running_sweep_is_steered_with_the_client(api, registry):
    def train(config):
        print("begun \N{SNOWMAN}", flush=True)
        for _ in range(6000):
            time.sleep(0.02)
            tn.report({"loss": config["x"]})

    options = {"trials": 2, "workers": 1, "path": registry / "running", "quiet": True}
    sweep, client = (
        tn.start(train, SPACE, **OPTIONS, **options),
        tn.Client(api.url, sweep="running"),
    )
    try:
        wait_until(lambda: "running" in client.get_sweep_names() and client.get_all_trials())
        wait_until(lambda: client.get_log(1) == "begun \N{SNOWMAN}\n" and client.get_history(1))
        assert [worker["trials"] for worker in client.get_workers()] == [[1]]
        added = client.add_trial({"x": np.float32(0.25)}, name="hunch")
        assert (added["id"], added["status"], added["config"]["x"]) == (2, "pending", 0.25)
        assert "Only an Oracle" in api.on("running").call("POST", "/ask", status=409)
        assert client.update_sweep(trials=3, workers=2)["settings"]["trials"] == 3
        client.stop_trial(1)
        wait_until(lambda: [t["id"] for t in client.get_all_trials("running")] == [2, 3])
        assert client.update_sweep(space={"y": [1, 2]})["settings"]["space"]["y"] == [1, 2]
        api.on("running").call("PATCH", "/sweep", {"space": {"y": {"int": [2]}}}, 422)
        unsafe = {"space": {"y": ["two words"]}}
        assert "REST API may not" in api.on("running").call("PATCH", "/sweep", unsafe, 422)
        assert client.get_trial(1)["reason"] == "stopped by the user"
        client.stop_sweep()
        assert sweep.wait().reason == "the sweep was stopped by the user"
    finally:
        sweep.stop()
    assert sweep.trials[1].notes == {"name": "hunch"}
    for path, body in [("/trials", {"config": {}}), ("/trials/2/stop", None), ("/ask", None)]:
        assert "is not running" in api.on("running").call("POST", path, body, 409)
    with pytest.raises(tn.TuneryError, match="is not running") as refused:
        client.stop_sweep()
    assert refused.value.status == 409


def test_any_language_can_ask_and_tell(live, oracle):
    first = live.call("POST", "/ask", {"tuner_id": "r"})
    assert live.call("POST", "/ask", {"tuner_id": "r"}) == first
    assert (first["trial"]["config"], first["reason"]) == (oracle.sweep.trials[0].config, None)
    assert live.call("POST", "/trials/1/report", {"metrics": 0.4, "step": 5}) == {"go_on": True}
    assert "can't go back" in live.call("POST", "/trials/1/report", {"metrics": 1, "step": 2}, 422)
    assert live.call("POST", "/trials/1/tell")["score"] == 0.4
    assert "already ended" in live.call("POST", "/trials/1/tell", {"metrics": 0.1}, 422)

    assert live.call("POST", "/trials", {"config": {"x": 0.5}}, 201)["id"] == 2
    assert [live.call("POST", "/ask")["trial"]["id"] for _ in range(3)] == [2, 3, 4]
    assert live.call("POST", "/ask") == {"trial": None, "reason": None}
    assert live.call("POST", "/trials/2/tell", {"metrics": {"loss": None}})["score"] is None
    assert live.call("POST", "/trials/3/fail", {"reason": "it broke"})["status"] == "failed"
    live.call("POST", "/trials/4/stop")
    assert live.call("POST", "/trials/4/report", {"metrics": 0.9}) == {"go_on": False}

    # The Oracle has gone with its last trial, and a plain loop still ends well.
    assert live.call("POST", "/trials/4/tell")["status"] == "stopped"
    assert live.call("POST", "/ask") == {"trial": None, "reason": oracle.sweep.wait().reason}
    live.call("POST", "/trials/1/tell", {"metrics": 0.1}, 409)
    assert math.isnan(oracle.sweep.trials[1].metrics["loss"])


def test_clients_share_an_oracle_and_bypass_a_proxy(live, oracle, monkeypatch):
    def work(name):
        while trial := client.ask(name):
            assert client.report(trial["id"], {"loss": np.float64(2), "norm": math.inf})
            if trial["id"] == 1:
                client.fail(1, ValueError("no good"))
            else:
                client.tell(trial["id"], math.nan if trial["id"] == 2 else trial["config"]["x"])

    # As a proxy, the dashboard itself would be sent whole URLs, and know none of them.
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{live.port}")
    monkeypatch.setenv("no_proxy", "")
    client = tn.Client(f"127.0.0.1:{live.port}/api/v1/", live.token, sweep=live.sweep)
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, "abc"))
    trials = oracle.sweep.wait().trials
    assert (trials[0].reason, trials[1].score) == ("ValueError: no good", None)
    assert [trial.score for trial in trials[2:]] == [trial.config["x"] for trial in trials[2:]]


def test_the_clients_errors_give_the_cause_and_never_the_token(api, monkeypatch):
    monkeypatch.delenv("TUNERY_TOKEN", raising=False)
    client = tn.Client(f"{api.url}&sweep=ended")
    for call, expected in [
        (lambda: client.get_trial(31), "no trial 31. The ids are 1 to 30"),
        (lambda: client.get_trial("1/stop"), "a whole number"),
        (lambda: client.add_trial({"x": object()}), "can be sent"),
        (lambda: client.add_trial({"x": math.nan}), "only finite numbers"),
        (lambda: client.add_trial([1]), "config: must be"),
        (lambda: tn.Client(api.url).get_sweep(), "Name one"),
        (lambda: tn.Client(api.url, "wrong").get_sweep(), "missing or wrong"),
        (lambda: tn.Client(api.url.partition("?")[0]), "give the token"),
        (lambda: tn.Client(api.url.replace("http", "file")), "URL is not like"),
    ]:
        with pytest.raises(tn.TuneryError, match=expected) as raised:
            call()
        assert api.token not in f"{raised.value} {client!r}"


def test_bad_requests_get_their_cause_and_change_nothing(live, oracle):
    def nested(depth):
        return '{"config": {"x": ' + "[" * (depth - 2) + "]" * (depth - 2) + "}}"

    before = oracle.ask(), live.call("GET", "/sweep")
    for request, body, status, expected in [
        ("POST /trials", {"config": {"x": 7}}, 422, "x: "),
        ("POST /trials", {"config": {"knid": "a"}}, 422, "Did you mean 'kind'"),
        ("POST /trials", {"config": {"kind": "\0" * 100_000}}, 422, "kind: "),
        ("POST /trials", {"config": {"x": 10**400}}, 422, "x: "),
        ("POST /trials", {"config": {}, "name": "a\nb"}, 422, "name: must be one line"),
        ("POST /trials", {"config": {}, "nmae": "a"}, 422, "nmae: is not a known key"),
        ("POST /trials", {"config": {"x": math.nan}}, 422, "not strict JSON"),
        ("POST /trials", {"config": {"\ud800": 1}}, 422, "not strict JSON"),
        ("POST /trials", b'{"config": {"kind": "\xff"}}', 422, "not strict JSON"),
        ("POST /trials", '{"config": {"x": ' + "9" * 5000 + "}}", 422, "not strict JSON"),
        ("POST /trials", '{"config":', 422, "not strict JSON"),
        ("POST /trials", "[]", 422, "the body: must be a JSON object"),
        ("POST /trials", None, 422, "the body: is missing"),
        ("POST /trials", nested(32), 422, "x: "),
        ("POST /trials", nested(33), 422, "limit of 32"),
        ("POST /trials", nested(100_000), 422, "limit of 32"),
        ("POST /trials", "{}".ljust(LIMIT), 422, "config: is missing"),
        ("POST /trials", "{}".ljust(LIMIT + 1), 413, "limit of 10 MB"),
        ("POST /trials", iter([b" " * 2**20] * 30), 413, "limit of 10 MB"),
        ("PATCH /sweep", {}, 422, "nothing to change"),
        ("PATCH /sweep", {"trials": 3}, 422, "only be raised"),
        ("PATCH /sweep", {"workers": True}, 422, "workers: must be a valid integer"),
        ("PATCH /sweep", {"trials": 10**30}, 422, "trials: must be less"),
        ("POST /ask", {"tuner_id": 2**63}, 422, "tuner_id: "),
        ("POST /trials/1/report", {"metrics": {"a": "." * 2**21}}, 422, "1 MB"),
        ("POST /trials/1/report", {"metrics": 1, "step": 10**400}, 422, "too large"),
        ("POST /trials/1/tell", {"metrics": {"los": 1}}, 422, "Is it 'los'"),
        ("POST /trials/2/tell", {"metrics": 1}, 404, "no trial 2"),
        ("POST /trials/0/stop", None, 404, "no trial 0"),
        ("GET /trials/-1", None, 404, "no trial -1"),
        (f"GET /trials/{10**40}/log", None, 404, "no trial 1000"),
        ("GET /trials/%00", None, 422, "id: must be a valid integer"),
        ("GET /trials?status=done", None, 422, "'completed'"),
        ("GET /trials?limit=0", None, 422, "limit: "),
        ("GET /trials?cursor=-1", None, 422, "cursor: "),
        ("GET /trails", None, 404, "openapi.json lists"),
        ("DELETE /trials/1", None, 405, "no DELETE"),
    ]:
        cause = live.call(*request.split(), body, status)
        assert expected in cause, request
        assert len(cause) < 2100
    live.call("POST", "/trials", {"config": {}}, 415, Content_Type="text/plain")
    live.call("POST", "/trials", None, 413, Content_Length=str(LIMIT + 1))
    assert (*oracle.sweep.trials, live.call("GET", "/sweep")) == before


def test_a_request_needs_the_token_and_an_allowed_host_and_origin(live, oracle):
    def add(status, **headers):
        live.call("POST", "/trials", {"config": {}}, status, **headers)

    for wrong in ("", "Bearer", live.token, f"Basic {live.token}", f"Bearer {live.token}\xe9"):
        add(401, Authorization=wrong)
    for path in (f"/api/v1/sweep?token={live.token}", "/page/any", "/api/v1/openapi.json"):
        assert live.send("GET", path, Authorization=None).status == 401
    for host in ("site.test", "localhost.site.test", "127.0.0.1@site.test", "192.0.2.1", ""):
        add(403, Host=host)
        assert live.send("GET", "/", Host=host).status == 403
    for origin in ("http://site.test", "null", f"http://127.0.0.1:{live.port + 1}"):
        add(403, Origin=origin)
    assert not oracle.sweep.trials
    for tunnel in ("localhost:9000", "127.0.0.1:9000", "[::1]:9000"):
        add(201, Host=tunnel, Origin=f"http://{tunnel}")

    page = live.send("GET", "/", Authorization=None)
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    assert page.headers["Content-Security-Policy"].startswith("default-src 'self';")
    for path in ("/docs", "/../routes.py", "/%2e%2e/routes.py", "/%00", "/" + "a" * 999):
        assert live.send("GET", path, Authorization=None).status == 404


def test_a_log_comes_in_whole_characters_and_only_from_the_sweep(api, registry, tmp_path):
    trials, logged = simulate(registry / "logged", 4).path / "trials", api.on("logged")
    for id in "123":
        (trials / id).mkdir(parents=True)
    assert logged.call("GET", "/trials/1/log") == {"text": "", "offset": 0, "next": 0, "size": 0}
    text = "\N{SNOWMAN}" * (CHUNK_BYTES // 2)
    (trials / "1/log.txt").write_bytes(text.encode())
    (trials / "1/log-1.txt").write_bytes(b"<b>\0\xff\xe2")
    tail, client = logged.call("GET", "/trials/1/log"), tn.Client(api.url, sweep="logged")
    assert (tail["text"], tail["next"]) == (text[-(CHUNK_BYTES // 3) :], tail["size"])
    assert (client.get_log(1), client.get_log(1, rank=1)) == (text, "<b>\0\ufffd\ufffd")
    assert logged.call("GET", f"/trials/1/log?offset={10**30}")["text"] == ""

    (tmp_path / "log.txt").write_text("not the sweep's")
    (trials / "2/log.txt").symlink_to(tmp_path / "log.txt")
    os.mkfifo(trials / "3/log.txt")
    (trials / "4").symlink_to(tmp_path)
    for id in "234":
        assert "sweep's own files" in logged.call("GET", f"/trials/{id}/log", status=403)


def test_a_sweep_is_found_only_by_its_name(api, registry, tmp_path):
    outside = simulate(tmp_path / "outside").path
    assert api.on("tunery-runs/other").call("GET", "/sweep")["name"] == "tunery-runs/other"
    assert "Name one" in api.call("GET", "/sweep", status=422)
    assert "Did you mean 'ended'" in api.on("endde").call("GET", "/sweep", status=404)
    for name in (str(outside), os.path.relpath(outside, registry), "ended/", "\0", "memory://a"):
        api.call("GET", f"/sweep?sweep={quote(name)}", status=404)
    if sys.platform == "linux":
        shutil.copytree(outside, registry / os.fsdecode(b"odd\xff"))
        assert len(api.on("odd\\xff").call("GET", "/trials")["trials"]) == 3


def test_the_dashboard_follows_a_sweep_that_is_extended_replaced_damaged_or_removed(api, registry):
    def count():
        return len(changing.call("GET", "/trials")["trials"])

    def tell(trials, **options):
        with tn.Oracle(SPACE, trials=trials, path=folder, **OPTIONS, **options) as oracle:
            while trial := oracle.ask():
                oracle.tell(trial.id, 1)

    changing, folder = api.on("changing"), registry / "changing"
    for trials, fresh in [(2, False), (3, False), (1, True)]:
        tell(trials, fresh=fresh)
        assert count() == trials
    with closing(sqlite3.connect(folder / "sweep.db")) as record, record:
        record.execute("UPDATE facts SET body = replace(body, '\"trial\":1', '\"trial\":9')")
    shutil.copytree(folder, registry / "crafted")
    assert "is damaged" in api.on("crafted").call("GET", "/sweep", status=503)
    (folder / "sweep.db").write_text("no record" * 100)
    assert "is damaged" in changing.call("GET", "/trials/1/history", status=503)
    shutil.rmtree(folder)
    assert "no sweep 'changing'" in changing.call("GET", "/sweep", status=404)
    tell(2)
    assert count() == 2
