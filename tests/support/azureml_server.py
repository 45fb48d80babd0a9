"""Serves the fake Azure ML over TLS, with injected faults and an `az` that gives a dummy token."""

import json
import os
import re
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from support.azureml_rules import Refused
from support.azureml_service import SUBSCRIPTION, Service

TOKEN = "dummy-token"
IMAGE = "lab.azurecr.io/train:1"

_AZ = f"""#!/bin/sh
[ -z "$SIGNED_OUT" ] || {{ echo "Please run 'az login' to setup account." >&2; exit 1; }}
echo '{{"accessToken": "{TOKEN}", "expires_on": 4102444800}}'
"""


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: Any
    body: Any
    time: float

    def link(self, **query):
        return f"{self.path}?{urlencode(self.query | query)}"


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.service = Service(f"https://127.0.0.1:{self.server_port}", folder)
        self.arguments = {"subscription": SUBSCRIPTION, "resource_group": "lab"}
        self.arguments |= {"workspace": "desk", "endpoint": self.service.url}
        self.calls, self.faults, self.lock = [], [], threading.Lock()

    def fail(self, method, path, *faults):
        """Make the next matching calls fail, one for each fault.

        A fault is an HTTP status. Or the call takes effect, but its reply is empty, bare, cut or
        silent.
        """
        self.faults += [(method, path, fault) for fault in faults]

    def seen(self, method, path):
        return [call for call in self.calls if call.method == method and re.search(path, call.path)]

    def fault_for(self, call):
        for index, (method, path, _) in enumerate(self.faults):
            if call.method == method and re.search(path, call.path):
                return self.faults.pop(index)[2]
        return None

    def handle_error(self, request, address):
        """Ignore errors, such as those from a client that gave up."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, data = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        query, body = dict(parse_qsl(url.query)), data and json.loads(data)
        call = Call(self.command, url.path, query, self.headers, body, time.monotonic())
        with self.server.lock:
            self.server.calls.append(call)
            fault = self.server.fault_for(call)
            status, reply = self._outcome(call, fault)
        if fault == "silent":
            self.rfile.read()  # Until the client hangs up.
            return
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        data = {"empty": b"", "bare": b"{}", "cut": data[:9]}.get(fault, data)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_HEAD = do_PUT = do_POST = do_GET

    def _outcome(self, call, fault):
        try:
            if isinstance(fault, int):
                raise Refused(fault, "Injected", f"A fault of status {fault}, over {call.body}.")
            is_open = call.path.startswith(("/blobs/", "/discovery"))
            if not is_open and self.headers["Authorization"] != f"Bearer {TOKEN}":
                raise Refused(401, "AuthenticationFailed", "The token is missing or invalid.")
            return 200, self.server.service.answer(call) or b""
        except Refused as refused:
            return refused.status, {"error": {"code": refused.code, "message": refused.message}}

    def log_message(self, *arguments):
        pass


def credentials(folder):
    """Make a certificate and an `az`, and return an environment in which clients use only those."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    kind = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = "-subj /CN=fake -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *kind.split(), *names.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    (folder / "az").write_text(_AZ)
    (folder / "az").chmod(0o755)
    return {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "REQUESTS_CA_BUNDLE": str(certificate),
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
    }


@contextmanager
def fake_azureml(folder, monkeypatch):
    """Run the fake Azure ML. Its `IMAGE` has the working directory at /app."""
    routes = subprocess.run(
        ["ip", "route", "show", "table", "all"], capture_output=True, check=True
    ).stdout
    is_shut_in = all(b" dev lo " in route for route in routes.splitlines())
    assert is_shut_in, "the SDK runs only within `loopback_only`"
    for name, value in credentials(folder).items():
        monkeypatch.setenv(name, value)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    with Server(folder) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.service.images[IMAGE] = os.getcwd()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
            server.service.close()
