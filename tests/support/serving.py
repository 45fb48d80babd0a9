"""A real `tunery dashboard`, and plain HTTP calls to it."""

import json
import signal
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPMessage
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit


class Answer(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.body.decode(), parse_constant=refuse)


class Served(NamedTuple):
    url: str
    sweep: str | None = None

    @property
    def port(self):
        return urlsplit(self.url).port

    @property
    def token(self):
        return parse_qs(urlsplit(self.url).query)["token"][0]

    def on(self, sweep):
        return self._replace(sweep=sweep)

    def send(self, method, path, data=None, **headers):
        """Send a request with the token. A header that is None is omitted."""
        usual = {"Authorization": f"Bearer {self.token}", "Content_Type": "application/json"}
        sent = {k.replace("_", "-"): v for k, v in (usual | headers).items() if v is not None}
        if self.sweep:
            path += f"{'&' if '?' in path else '?'}sweep={quote(self.sweep)}"
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=100)) as connection:
            connection.request(method, path, data, sent)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def call(self, method, path, body=None, status=200, **headers):
        """Call the API and check the status. Return the answer's JSON, or an error's cause.

        A dict is sent as JSON, and any other body as it is.
        """
        data = json.dumps(body) if isinstance(body, dict) else body
        answer = self.send(method, f"/api/v1{path}", data, **headers)
        assert answer.status == status, answer.body
        if status < 400:
            return answer.json
        assert list(answer.json) == ["detail"]
        return answer.json["detail"]


@contextmanager
def serving(project, *arguments, **options):
    """Run a dashboard. Check that it exits at Ctrl-C, and has printed only its URL."""
    server = project.spawn_tunery("dashboard", *arguments, **options)
    try:
        url = server.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), server.communicate()
        yield Served(url)
        server.send_signal(signal.SIGINT)
        assert (*server.communicate(timeout=60), server.returncode) == ("", "", 130)
    finally:
        server.kill()
        print(*server.communicate())
